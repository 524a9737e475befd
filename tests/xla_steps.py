"""Trains a tiny model with every method, on the CPU and on XLA, and prints the losses and XLA's counters."""

import json
from types import SimpleNamespace

import numpy as np
import torch
import torch_xla
import torch_xla.debug.metrics as counters
from test_methods import batch_of
from test_tasks import task_for
from torch import nn

import kitlib as kit
from kitlib.models.backbones import UNet

STEPS = 40


class Encoder(nn.ModuleList):
    feature_info = SimpleNamespace(channels=lambda: [3, 4], reduction=lambda: [2, 4])

    def forward(self, images):
        return [fine := self[0](images), self[1](fine)]


def setup(kind):
    if kind == "segmentation":
        model = UNet(Encoder([nn.Conv2d(3, 3, 3, 2, 1), nn.Conv2d(3, 4, 3, 2, 1)]), 2)
        return task_for(kind, "ab"), model, (torch.rand(8, 2, 10, 14) > 0.5).to(torch.uint8)
    targets = torch.arange(8) // 5 if kind in ("binary", "multiclass", "many") else (torch.rand(8, 2) > 0.5).float()
    classes = map(str, range({"multiclass": 3, "many": 400}.get(kind, 2)))
    settings = {} if kind == "regression" else {"balance": "weights", "label_smoothing": 0.1}
    task = task_for(kind.replace("many", "multiclass"), classes, targets, **settings)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten())
    model.pretrained_cfg = {}  # counts as timm's part, so that the optimizer has all four of its groups
    return task, nn.Sequential(model, nn.Linear(384, task.outputs)), targets


def train(kind, device):
    torch.manual_seed(0)
    np.random.seed(0)
    task, model, targets = setup(kind)
    task, model = task.to(device), model.to(device)
    optimizer = kit.adamw(model, 1e-3, 0.01)
    schedule, ema = kit.cosine(optimizer, STEPS), kit.EMA(model, 0.9)
    losses, compilations = [], []
    for step in range(STEPS):
        torch_xla.sync()
        batch = batch_of(torch.randn(8, 3, 10, 14).to(device), targets.to(device))
        valid = (torch.arange(8) < 8 - step % 3).float().to(device)
        mixed = kit.mix(batch, task, mixup=0.4, cutmix=1.0)
        loss = task.step_loss(model(mixed.images), mixed.targets, valid)
        loss.backward()
        for thing in (optimizer, schedule, ema):
            thing.step()
        optimizer.zero_grad()
        outputs = ema.module(batch.images)
        kept = task.losses(outputs, batch.targets), task.record(outputs, batch.targets), task.predictions(outputs)
        torch_xla.sync()
        losses += [loss.detach().cpu().item(), kept[0].cpu().mean().item()]
        compilations.append((counters.metric_data("CompileTime") or [0])[0])
    return losses, compilations


if __name__ == "__main__":
    seen = {}
    for kind in ("binary", "multiclass", "many", "multilabel", "regression", "segmentation"):
        (cpu, _), (xla, compilations) = (train(kind, device) for device in ("cpu", torch_xla.device()))
        fallbacks = [name for name in counters.counter_names() if name.startswith("aten::")]
        seen[kind] = {"cpu": cpu, "xla": xla, "compilations": compilations, "fallbacks": fallbacks}
    print(json.dumps(seen))
