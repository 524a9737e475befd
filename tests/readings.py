"""Runs to blend that cost almost nothing: each reads a noisy grade from its own colour channel, and learns nothing."""

import os

import numpy as np
import pandas as pd
from PIL import Image
from runs import settings

import kitlib as kit

RECIPE = """
import torch
import kitlib as kit

class Reading(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.outputs, self.idle = outputs, torch.nn.Parameter(torch.zeros(()))

    def forward(self, images):
        mean, std = ((0.485, 0.229), (0.456, 0.224), (0.406, 0.225))[CHANNEL]
        pixels = ((images[:, CHANNEL, None] * std + mean) * 255 - 70) / 30 + 0 * self.idle
        grade = pixels.mean((2, 3))
        near = lambda count: -(grade - torch.arange(count, device=grade.device)) ** 2
        return ANSWER

def build_model(config, task):
    return Reading(task.outputs)
"""
# What a forward pass does is told by variables, which reach other processes too.
WATCHED = """
import os
import time

def build_model(config, task):
    model = Reading(task.outputs)
    model.name = config.extra["name"]
    return model

def forward(model, batch):
    if "HOURS_A_PASS" in os.environ:
        os.environ["HOURS_SPENT"] = str(float(os.environ["HOURS_SPENT"]) + float(os.environ["HOURS_A_PASS"]))
    if os.environ.get("FAILS") in [f"{model.name} {name}" for name in batch.ids]:
        raise RuntimeError("out of luck")
    if "PASSES" in os.environ:
        with open(os.environ["PASSES"], "a") as file:
            print(os.getpid(), batch.images.device, batch.ids[0], sep=",", file=file)
    if os.environ.get("WAITS") == str(os.getpid()):  # or this one would be through before the other had begun
        for _ in range(3000):
            with open(os.environ["PASSES"]) as file:
                if sum(not line.startswith(f"{os.getpid()},") for line in file) > 12:
                    break
            time.sleep(0.1)
    return model(batch.images)
"""
NOISE = (0.6, 0.6, 1.5)  # of each channel, in grades


def write_grades(folder, train=120, test=30, seed=0):
    """Returns the test rows' truth."""
    random, count = np.random.default_rng(seed), train + test
    grade = random.integers(0, 4, count // 2).repeat(2)
    table = pd.DataFrame({"id": [f"{seed}{number:03d}" for number in range(count)], "grade": grade})
    table = table.assign(
        patient=np.arange(count) // 2,
        sick=(grade == 3).astype(int),
        tags=[" ".join(["any", "mild", "bad", "worst"][: one + 1]) for one in grade],
        word=np.array(["a", "b", "c", "d"])[grade],
        stage=np.array(["early", "mid", "late", "late"])[grade],
        chance=(grade + 0.5) / 4,
    )
    for at, row in table.iterrows():
        colour = (70 + 30 * (row.grade + random.normal(0, NOISE))).clip(0, 255)
        _save(np.full((8, 8, 3), colour, np.uint8), folder / ("train" if at < train else "test") / f"{row.id}.png")
    table[:train].to_csv(folder / "train.csv", index=False)
    return table[train:]


def write_spots(folder, train=40, test=10):
    """Half of the images have a faint square, and all have a few bright pixels that belong to no mask."""
    from kitlib.data import rle

    random, masks = np.random.default_rng(0), {}
    for number in range(train + test):
        mask = np.zeros((16, 16), np.uint8)
        top, left = random.integers(0, 8, 2)
        mask[top : top + 8, left : left + 8] = number % 2
        pixels = 70 + 30 * (mask[..., None] + random.normal(0, 0.1, (16, 16, 3)))
        pixels[random.integers(0, 16, 2), random.integers(0, 16, 2)] = 200
        _save(pixels.astype(np.uint8), folder / ("train" if number < train else "test") / f"{number}.png")
        masks[str(number)] = rle.encode(mask)
    table = pd.DataFrame({"id": masks.keys(), "rle": masks.values()})
    table[:train].to_csv(folder / "train.csv", index=False)
    table[train:].assign(rle="").to_csv(folder / "sample_submission.csv", index=False)
    return table[train:]


def recipe(channel, answer="near(self.outputs)", more=""):
    return RECIPE.replace("CHANNEL", str(channel)).replace("ANSWER", answer) + more


def reading(data, out, channel, answer="near(self.outputs)", more="", **changes):
    given = {"target": "grade", "size": 8, "batch_size": 64, "epochs": 1, "workers": 0, "storage": "raw"} | changes
    return kit.train(settings(data, out, recipe(channel, answer, more), **given))


def both_devices_predict(runs, folder, monkeypatch, devices, **options):
    """`runs` are WATCHED, and have many batches of test images."""
    expected = kit.predict(runs, raw=True, **options | {"processes": 1})
    monkeypatch.setenv("PASSES", str(folder / "passes.txt"))
    monkeypatch.setenv("WAITS", str(os.getpid()))
    pd.testing.assert_frame_equal(kit.predict(runs, raw=True, **options), expected)
    passes = pd.read_csv(folder / "passes.txt", names=["pid", "device", "id"])
    assert passes["pid"].nunique() == 2 and set(passes["device"]) == devices
    assert set(passes["id"]) > set(passes["id"][passes["pid"] == os.getpid()])  # the other's results were used


def _save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
