"""Small runs for the tests of training: their data, their settings and their results."""

import hashlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import kitlib as kit

# An EfficientNet with dropout and stochastic depth, so that a wrong random state shows.
RANDOM_MODEL = """
import kitlib as kit

def build_model(config, task):
    return kit.backbone(config, outputs=task.outputs, drop_rate=0.3, drop_path_rate=0.2)
"""
# Without BatchNorm and dropout, the result does not depend on how a batch is cut up.
PLAIN_MODEL = """
import torch
from torch import nn

def build_model(config, task):
    return nn.Sequential(nn.Conv2d(3, 8, 5, 4), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 7 * 7, task.outputs))
"""
PLAIN_LOOP = """
def fit(fold):
    model = fold.place(build_model(fold.config, fold.task))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    fold.keep(model=model, optimizer=optimizer)
    for epoch in fold.epochs():
        model.train()
        for batch in fold.batches():
            with fold.autocast():
                loss = fold.task.loss(forward(model, batch), batch.targets)
            # EACH STEP
            fold.step(loss, optimizer)
        fold.validate(model)
"""
ALBUMENTATIONS = """
import albumentations as A
from albumentations.pytorch import ToTensorV2

augment = A.Compose([A.RandomResizedCrop((32, 32)), A.ColorJitter(p=0.8), A.Normalize(), ToTensorV2()])
"""
OWN_LOOP = """
import random
import numpy as np
import torch

def fit(fold):
    model = fold.place(build_model(fold.config, fold.task))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    steps = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
    at_the_top = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    fold.keep(model=model, optimizer=optimizer, steps=steps, plateau=plateau, at_the_top=at_the_top)
    for epoch in fold.epochs():
        if epoch:
            at_the_top.step()
        alpha = random.uniform(0.2, 1)
        model.train()
        for batch in fold.batches():
            share, partner = np.random.beta(alpha, alpha), torch.randperm(len(batch.images))
            batch.images = share * batch.images + (1 - share) * batch.images[partner]
            outputs = forward(model, batch)
            loss = share * fold.task.loss(outputs, batch.targets)
            loss += (1 - share) * fold.task.loss(outputs, batch.targets[partner])
            fold.step(loss, optimizer)
        steps.step()
        plateau.step(np.float64(fold.validate(model)))
        optimizer.param_groups[0]["lr"] *= random.uniform(0.9, 1)
"""
WINNERS = {
    "ema": 0.9,
    "mixup": 0.4,
    "cutmix": 1.0,
    "label_smoothing": 0.1,
    "balance": "sampling",
    "freeze": 0.3,
    "tta": 2,
}
CASES = {
    "built-in": (RANDOM_MODEL, {}),
    "albumentations": (RANDOM_MODEL + ALBUMENTATIONS, {}),
    "scaler": (RANDOM_MODEL, {"precision": "fp16"}),
    "own loop": (RANDOM_MODEL + OWN_LOOP, {"batch_size": 4, "accumulate": 4, "epochs": 3}),
    "winners' methods": (RANDOM_MODEL, WINNERS),
}


def plain(each_step=""):
    return PLAIN_MODEL + PLAIN_LOOP.replace("# EACH STEP", each_step.replace("\n", "\n" + " " * 12))


def write_competition(folder, pictures, labels, tests=9):
    """train.csv, train/, test/ and a sample submission. The last pictures are the test set."""
    ids = [f"{number:03d}" for number in range(len(pictures))]
    for number, (name, picture) in enumerate(zip(ids, pictures, strict=True)):
        part = folder / ("test" if number >= len(ids) - tests else "train")
        part.mkdir(parents=True, exist_ok=True)
        picture.save(part / f"{name}.png")
    table = pd.DataFrame({"id": ids, "label": labels})
    table[:-tests].to_csv(folder / "train.csv", index=False)
    table[-tests:][::-1].assign(label=labels[0]).to_csv(folder / "sample_submission.csv", index=False)
    return folder


def write_digits(folder, count=51):
    from sklearn.datasets import load_digits

    digits = load_digits(n_class=3)
    pictures = [Image.fromarray((image * 15).astype(np.uint8)).resize((40, 40)) for image in digits.images[:count]]
    return write_competition(folder, pictures, [("zero", "one", "two")[target] for target in digits.target[:count]])


def write_flowers(shared, folder, each=17):
    kinds = ("daisy", "roses", "sunflowers")
    files = [sorted((shared / "flowers" / kind).glob("*.jpg"))[number] for number in range(each) for kind in kinds]
    return write_competition(
        folder, [Image.open(file).resize((56, 44)) for file in files], [f.parent.name for f in files]
    )


def settings(data, out, text=None, **changes):
    """Two folds of 21 training images: three steps an epoch, the last one short."""
    given = {"model": "test_efficientnet", "pretrained": False, "size": 32, "batch_size": 8, "epochs": 2, "folds": 2}
    if text:
        out.parent.mkdir(parents=True, exist_ok=True)
        given["recipe"] = out.with_suffix(".py")
        given["recipe"].write_text(text)
    return kit.Config(data=data, out=out, **{**given, "device": "cpu", **changes})


def flags(config):
    default, result = kit.Config(), [config.data]
    for name in config.__slots__:
        value, flag = getattr(config, name), name.replace("_", "-")
        if name != "data" and value != getattr(default, name):
            value = ",".join(map(str, value)) if isinstance(value, tuple) else value
            result.append(f"--{'' if value else 'no-'}{flag}" if isinstance(value, bool) else f"--{flag}={value}")
    return result


def command(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "kitlib", *map(str, arguments)], capture_output=True, text=True, **options
    )


def torchrun(*arguments, nodes=1):
    """As one launcher with two processes, or as two launchers that stand for two machines."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launcher += [f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[*launcher, f"--node-rank={node}", *map(str, arguments)] for node in range(nodes)]
    assert [process.wait() for process in [subprocess.Popen(line, env=environment) for line in commands]] == [0] * nodes


def results(out):
    """What has to be the same, byte for byte, however a run was cut up."""
    files = [out / "oof.csv", *out.glob("submission.csv"), *out.glob("fold*/best.*"), *out.glob("fold*/last.*")]
    return {str(Path(file).relative_to(out)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
