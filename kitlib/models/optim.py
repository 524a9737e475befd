"""How a model is optimised: its learning rate and schedule, and what winning solutions add to a plain loop.

Each method resumes exactly, and none changes XLA's graph between steps.
"""

import copy
import dataclasses
import importlib
import math
from typing import Any

import numpy as np
import torch
from timm.optim import param_groups_layer_decay
from torch import nn

from kitlib.base import checks
from kitlib.config import USUAL_LR, Config
from kitlib.loading.loader import Batch
from kitlib.models.weights import body, timm_parts, unwrap
from kitlib.tasks.task import Task

BLOCKS = 12  # of a body whose own are not known: as many as a usual transformer has

# The rate of each family of pretrained models, for STEPS steps of BATCH images. benchmarks/README.md has the evidence.
RESNETS, MOBILE, CONVNEXTS, TRANSFORMERS = 1.6e-3, 1.1e-3, 3e-4, 1.2e-4
DINO = 1.2e-5  # it loses what it knows at rates that other transformers are given
STEPS, BATCH = 100, 16
# Beyond these the rate stays as it is, so that it never lies far from one that was measured.
FEWEST_STEPS, MOST_STEPS, LARGEST_BATCH = 10, 3000, 256


def family_rate(model: nn.Module) -> float | None:
    """Told from the model itself, not from the `model` setting, since a recipe may build any."""
    parts = timm_parts(model)
    layers = [layer for part in parts or [model] for layer in part.modules()]
    kinds = [type(layer).__name__.lower() for layer in layers]
    batch_norms = sum(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers)
    if sum("layernorm" in kind or "rmsnorm" in kind for kind in kinds) > batch_norms:
        names = kinds + [part.pretrained_cfg.get("architecture", "") for part in parts]
        if any("dinov" in name for name in names):
            return DINO
        return CONVNEXTS if any("convnext" in name for name in names) else TRANSFORMERS
    if batch_norms:
        depthwise = any(isinstance(layer, nn.Conv2d) and 1 < layer.groups == layer.in_channels for layer in layers)
        return MOBILE if depthwise else RESNETS
    return None


def _has_learned(model: nn.Module) -> bool:
    """A new norm layer scales all channels alike, and a trained one does not."""
    scales = (getattr(layer, "weight", None) for layer in body(model))
    return any(isinstance(scale, nn.Parameter) and scale.ndim == 1 and scale.min() < scale.max() for scale in scales)


def default_lr(model: nn.Module, config: Config, steps: int) -> float:
    """The peak rate for a fold of `steps` optimizer steps. `model` is as the recipe's build_model left it."""
    usual, batch = family_rate(model), config.batch_size * config.accumulate
    if usual is None or config.freeze == 1 or not (config.weights or _has_learned(model)):
        return USUAL_LR  # nothing that is trained has anything to forget
    # A longer run has time for smaller moves, and a larger batch has a steadier gradient.
    length = min(max(steps, FEWEST_STEPS), MOST_STEPS) / STEPS
    rate = usual * (min(batch, LARGEST_BATCH) / BATCH / length) ** (1 / 3)
    return float(f"{min(rate, USUAL_LR):.1e}")


def adamw(
    model: nn.Module, lr: float, weight_decay: float = 0.01, boost: float = 10.0, layer_decay: float = 1.0
) -> torch.optim.AdamW:
    """AdamW with a rate for each part of the model, and no decay on norms and biases.

    model: the module to train; frozen parameters are left out.
    lr: the learning rate of the pretrained layers.
    weight_decay: AdamW's decay, per unit of the rate.
    boost: the factor on the rate of layers that timm did not pretrain, such as a new head.
    layer_decay: the factor, above 0 and up to 1, by which each block of the body learns slower than the one above it.

    Example: kit.adamw(model, lr=config.lr, layer_decay=0.75)
    """
    old = {id(p) for layer in body(model) for p in layer.parameters(recurse=False)} if timm_parts(model) else None
    scales = _layer_scales(model, layer_decay) if checks.number("layer_decay", layer_decay, 1e-9, 1) < 1 else {}
    groups: dict[tuple[bool, float, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            new = old is not None and id(parameter) not in old
            factor = boost if new else scales.get(id(parameter), 1)
            groups.setdefault((new, factor, parameter.ndim > 1), []).append(parameter)
    # The history shows the first group's rate, which is that of the body's top.
    ordered = sorted(groups.items(), key=lambda group: (group[0][0], -group[0][1], group[0][2]))
    device, kind = next(model.parameters()).device.type, torch.optim.AdamW
    if device == "xla":
        kind = importlib.import_module("kitlib.session.xla").AdamW
    return kind(
        [
            {"params": parameters, "lr": lr * factor, "weight_decay": weight_decay if decays else 0.0}
            for (_, factor, decays), parameters in ordered
        ],
        lr=lr,
        fused=device in ("cpu", "cuda"),
    )


def _layer_scales(model: nn.Module, decay: float) -> dict[int, float]:
    """By each parameter's id. timm knows the blocks of its whole models. Any other body is cut into equal parts."""
    parts = timm_parts(model)
    if parts and all(hasattr(part, "group_matcher") for part in parts):
        groups = [group for part in parts for group in param_groups_layer_decay(part, layer_decay=decay)]
        return {id(parameter): group["lr_scale"] for group in groups for parameter in group["params"]}
    layers = body(model)[::-1]
    return {
        id(parameter): decay ** (1 + depth * min(BLOCKS, len(layers)) // len(layers))
        for depth, layer in enumerate(layers)
        for parameter in layer.parameters(recurse=False)
    }


def cosine(optimizer: torch.optim.Optimizer, total_steps: int, warmup: float = 0.1) -> "Cosine":
    """A schedule for the learning rate: a linear rise, then half a cosine down to 1%. Step it after each update.

    optimizer: its rates are the peak.
    total_steps: optimizer steps in the whole run; usually `fold.total_steps`.
    warmup: the share of those steps that the rise takes, from 0 to 1.

    Example: schedule = kit.cosine(optimizer, fold.total_steps, warmup=0.05)
    """
    return Cosine(optimizer, total_steps, warmup)


class Cosine(torch.optim.lr_scheduler.LRScheduler):
    """Its state is the step alone, so that a run given more epochs goes on along the longer curve."""

    def __init__(self, optimizer: torch.optim.Optimizer, total_steps: int, warmup: float) -> None:
        self.total, self.rise = total_steps, round(warmup * total_steps)
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        if self.last_epoch < self.rise:
            share = (self.last_epoch + 1) / (self.rise + 1)
        else:
            done = min((self.last_epoch - self.rise) / max(self.total - self.rise, 1), 1)
            share = 0.01 + 0.99 * (1 + math.cos(math.pi * done)) / 2  # XLA compiles anew for a rate of 0
        return [lr * share for lr in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.last_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last_epoch = state["step"]
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr


class EMA:
    """A moving average of a model's weights, in `module`. Step it after each optimizer step, and validate `module`.

    model: the model that is trained.
    decay: the share of the average that each step keeps, below 1. At 0.999 it spans about 1,000 steps.

    Example: ema = kit.EMA(model, decay=0.99)
    """

    def __init__(self, model: nn.Module, decay: float = 0.999) -> None:
        self.model, self.decay, self.steps = unwrap(model), decay, 0
        self.module: nn.Module = copy.deepcopy(self.model).eval().requires_grad_(False)

    @torch.no_grad()
    def step(self) -> None:
        """Move the average towards the model. `fold.step` calls it for its followers. Example: ema.step()"""
        self.steps += 1
        share = 1 - min(self.decay, self.steps / (self.steps + 9))  # the untrained start fades, also in a short run
        averages, latest = [], []
        for average, new in zip(self.module.state_dict().values(), self.model.state_dict().values(), strict=True):
            if average.is_floating_point():
                averages.append(average)
                latest.append(new)
        if averages[0].device.type == "xla":  # a number that happens to equal another in the graph would recompile it
            torch._foreach_lerp_(averages, latest, [torch.tensor([share]).to(averages[0].device)[0]] * len(latest))
        else:
            torch._foreach_lerp_(averages, latest, share)

    def state_dict(self) -> dict[str, Any]:
        """The averaged weights and the count of steps. Example: state = ema.state_dict()"""
        return {"steps": self.steps, "module": self.module.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the average. `fold.keep` does it for you.

        state: what `state_dict` returned.

        Example: ema.load_state_dict(state)
        """
        self.steps = state["steps"]
        self.module.load_state_dict(state["module"])


def mix(batch: Batch, task: Task, mixup: float = 0.0, cutmix: float = 0.0) -> Batch:
    """Blend each image with another of its batch, and the targets alike. Given both alphas, a batch gets either.

    batch: one of `fold.batches()`.
    task: `fold.task`, which knows how to blend the targets.
    mixup: alpha for blending whole images. 0 is off, 0.2 is mild, and at 1 every share is equally likely.
    cutmix: alpha for pasting in a box of the other image. 0 is off, and 1 is usual.

    Example: batch = kit.mix(batch, fold.task, mixup=0.2)
    """
    if not mixup and not cutmix:
        return batch
    assert batch.targets is not None
    height, width = batch.images.shape[-2:]
    # The partner's share of a pixel is rows x columns. They travel as data: a box as a slice would recompile XLA.
    rows, columns = np.zeros(height, np.float32), np.zeros(width, np.float32)
    if cutmix and (not mixup or np.random.rand() < 0.5):
        side = math.sqrt(np.random.beta(cutmix, cutmix))
        for line in (rows, columns):
            length = round(side * len(line))
            start = np.random.randint(len(line) - length + 1)
            line[start : start + length] = 1
    else:
        rows[:], columns[:] = np.random.beta(mixup, mixup), 1
    lines = torch.from_numpy(np.concatenate([rows, columns])).to(batch.images.device, non_blocking=True)
    pixels = lines[:height, None] * lines[None, height:]

    def blend(values: torch.Tensor) -> torch.Tensor:
        values = values if values.is_floating_point() else values.float()
        return torch.lerp(values, values.flip(0), (pixels if values.ndim >= 4 else pixels.mean()).to(values.dtype))

    meta = None if batch.meta is None else blend(batch.meta)
    return dataclasses.replace(batch, images=blend(batch.images), targets=blend(task.soft(batch.targets)), meta=meta)


def adapt_batchnorm(model: nn.Module, total_steps: int) -> None:
    """Let BatchNorm's statistics span at most a fifth of the run. Else a short one validates with stale ones.

    model: is changed in place.
    total_steps: optimizer steps in the whole run; usually `fold.total_steps`.

    Example: kit.adapt_batchnorm(model, fold.total_steps)
    """
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.momentum:
            layer.momentum = max(layer.momentum, 5 / max(total_steps, 10))


def freeze(model: nn.Module, share: float) -> nn.Module:
    """Stop training the model's lowest layers, and return it. Call it before `fold.place`.

    model: is changed in place.
    share: of the body's layers, from 0 to 1. At 1 only the head is trained.

    Example: model = kit.freeze(model, 0.5)
    """
    layers = body(model)
    for layer in layers[: round(share * len(layers))]:
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad_(False)
        if getattr(layer, "track_running_stats", False):
            layer.register_forward_pre_hook(_keep_statistics)
    return model


def _keep_statistics(layer: nn.Module, inputs: Any) -> None:
    layer.training = False  # at every call, because model.train() sets it again
