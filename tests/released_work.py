"""Run as a script with a released kitlib first on the path: leaves runs and sessions, whole and paused.

test_released.py imports it too, and goes on with the same functions under today's kitlib.
"""

import importlib.util
import itertools
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from PIL import Image
from runs import CASES, plain, settings, write_competition

import kitlib as kit

NEVER_BETTER = plain() + "\ndef metric(targets, predictions):\n    return 0.5\n"
RUNS = CASES | {"early stop": (NEVER_BETTER, {"epochs": 5, "patience": 2})}
# One session after the other ends before this kind of work, when it comes to it for the given time.
PAUSES = {
    "between folds": ("fold start", 2),
    "mid-epoch": ("step", 2),
    "after the batches": ("epoch end", 1),
    "inside a validation": ("validation", 2),
    "between epochs": ("epoch start", 1),
}
EXTENDED = {"built-in": 3, "early stop": 7}  # to this many epochs, once they have finished
SESSION_STEPS = {"mid-epoch": 8, "epoch's end": 6, "last step": 18, "finished": None}
NO_PHOTOGRAPHS = ("16 bits", "four bands", "one array")  # which 0.1.0 read as photographs all the same
FIRST, SECOND = "7d24f4d", "fadab91"  # 0.1.0 and 0.2.0
RUNS_OF = {FIRST: list(RUNS), SECOND: ["built-in", "winners' methods", "early stop"]}

OWN_IMAGES = """
import cv2
import kitlib as kit

class Digits(kit.Competition):
    def load(self, row, split):
        return cv2.imread(f"{self.folder}/{split}/{row.id}.png")[2:-2]
"""
OWN_MASKS = (
    OWN_IMAGES
    + """
    def table(self, split):
        return super().table(split)[["id"]]

    def mask(self, row):
        return (self.load(row, "train")[..., 0] > 99).astype("uint8")

    def submission(self, predictions, sample):
        return predictions
"""
)
WIDE_ANSWERS = """
import kitlib as kit

class Wide(kit.Task):
    def answers(self, predictions):
        return {"label": predictions.argmax(1)} | {f"times{n}": predictions[:, 0] * n for n in range(120)}
"""
# What only 0.2.0 could store, and data that later releases read or split in another way: a recipe, and settings.
SINCE_SECOND = {
    "load": (plain() + OWN_IMAGES, {}),
    "mask": (OWN_MASKS, {}),
    "wide answers": (plain() + WIDE_ANSWERS, {}),
    "patients": (plain(), {}),
    "spellings": (plain(), {}),
    "deep folders": (plain(), {}),
    "grades": (plain(), {"metric": "kappa"}),
}


def train(data, folder, case, name, **more):
    text, changes = RUNS[case]
    return kit.train(settings(data, folder / case / name, text, **changes | more))


def own_loop(data, folder, out, epochs=3, **options):
    """Returns the bytes of the weights, and the number of steps that were taken here."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(0.3), torch.nn.Linear(3 * 16 * 16, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    cache = kit.prepare(kit.read(data), 20, folder / "own cache")
    loader = kit.Loader(cache, 8, 16, kit.Augment(rotate=10), shuffle=True, seed=5)
    steps = 0
    with kit.Session(out, seed=3, **options) as session:
        session.keep(model=model, optimizer=optimizer, schedule=schedule)
        for _ in session.epochs(epochs):
            brightness = torch.rand(()) + 0.5
            for batch in session.batches(loader):
                outputs = model(batch.images / 255 * brightness)
                torch.nn.functional.cross_entropy(outputs, batch.targets).backward()
                optimizer.step()
                optimizer.zero_grad()
                steps += 1
            schedule.step()
    return safetensors.torch.save(model.state_dict()), steps


def pausing_before(kind, time):
    """0.1.0 takes no clock from outside."""
    package = "session" if importlib.util.find_spec("kitlib.session") else "training"
    Clock = importlib.import_module(f"kitlib.{package}.clock").Clock
    real, times = Clock.objection, itertools.count(1)

    def objection(clock, work, *then):
        if work.removeprefix("first ") == kind and next(times) == time:
            clock.deadline = 0
        return real(clock, work, *then)

    return mock.patch.object(Clock, "objection", objection)


def leave_runs(data, folder, cases):
    for case in cases:
        train(data, folder, case, "whole")
        for place, moment in PAUSES.items():
            with pausing_before(*moment):
                run = train(data, folder, case, "cut")
            assert run.state == "paused"
            shutil.copytree(run.folder, folder / case / place)
    for case, epochs in EXTENDED.items():
        for name in ("finished", "extended"):
            shutil.copytree(folder / case / "whole", folder / case / name)
        train(data, folder, case, "extended", epochs=epochs)


def write_values(case, folder):
    noise, labels = np.random.default_rng(0).random((51, 24, 24, 4)), np.arange(51) % 2
    noise *= np.resize([250, 1000, 4000, 16000], 51)[:, None, None, None]
    if case == "one array":
        folder.mkdir(parents=True)
        for name, array in ("x_train", noise[:42]), ("y_train", labels[:42]), ("x_test", noise[42:] / 9):
            np.save(folder / f"{name}.npy", array)
    else:
        arrays = noise[..., 0].astype(np.uint16) if case == "16 bits" else (noise % 200).astype(np.uint8)
        write_competition(folder, list(map(Image.fromarray, arrays)), labels)


def train_on_values(folder, case, name, **more):
    text = plain().replace("Conv2d(3,", 'Conv2d(getattr(config, "channels", 3),')
    return kit.train(settings(folder / case / "data", folder / case / name, text, **more))


def leave_runs_on_values(folder):
    """Without their caches, so that going on has to decode the same pixels again."""
    for case in NO_PHOTOGRAPHS:
        write_values(case, folder / case / "data")
        train_on_values(folder, case, "whole")
        train_on_values(folder, case, "cut", session_steps=8)
        shutil.rmtree(folder / case / "kitlib-cache")


def leave_sessions(data, folder):
    for place, steps in SESSION_STEPS.items():
        own_loop(data, folder, folder / "sessions" / place, session_steps=steps)
    for epochs in (3, 4):
        weights, _ = own_loop(data, folder, folder / "sessions" / f"whole{epochs}", epochs)
        (folder / f"{epochs}-epochs.safetensors").write_bytes(weights)


def write_variant(case, digits, folder):
    shutil.copytree(digits, folder)
    table = pd.read_csv(folder / "train.csv", dtype=str)
    if case == "patients":
        table["patient_id"] = [f"P{row // 4}" for row in table.index]
        shutil.copy(folder / "train/000.png", folder / "train/009.png")
    elif case == "spellings":
        table.loc[::4, "label"] = table["label"].str.title()
    table.to_csv(folder / "train.csv", index=False)
    if case == "deep folders":  # class folders, with one image further down than 0.2.0 looked
        (folder / "train.csv").unlink()
        for row in table.itertuples():
            place = folder / "train" / row.label / ("" if row.Index else "a/b/c/d")
            place.mkdir(parents=True, exist_ok=True)
            shutil.move(folder / "train" / f"{row.id}.png", place)


def train_variant(folder, case, name, **more):
    text, changes = SINCE_SECOND[case]
    return kit.train(settings(folder / case / "data", folder / case / name, text, **changes | more))


def leave_variants(data, folder):
    for case in SINCE_SECOND:
        write_variant(case, data, folder / case / "data")
        train_variant(folder, case, "whole").oof.to_csv(folder / case / "oof.csv", index=False)
        train_variant(folder, case, "cut", session_steps=8)


def leave_blend(data, folder):
    runs = [kit.train(settings(data, folder / f"lr{lr}", lr=lr, metric="f1")) for lr in (0.01, 0.02)]
    runs[0].predictions.to_csv(folder / "predictions.csv", index=False)
    kit.blend(runs, save=folder / "blend.json").write(folder / "blended.csv")


def read_grey(path):
    return np.asarray(Image.open(path), np.float32)


def loop_on_a_dataloader(data, folder, out, **options):
    """Returns the bytes of the weights."""
    images = kit.cached(sorted(data.glob("train/*.png")), 8, folder / "loaded cache", load=read_grey)
    loader = torch.utils.data.DataLoader(images, 8, shuffle=True)
    with kit.Session(out, **options) as session:
        torch.manual_seed(0)
        model = session.place(torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(8, 8)))
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
        session.keep(model=model, optimizer=optimizer, schedule=schedule, notes={"best": 0.0})
        for _ in session.epochs(3):
            for x in session.batches(loader, accumulate=2):
                session.step((model(x / 255) - x / 255).square().mean(), optimizer, schedule)
    return safetensors.torch.save(model.state_dict())


if __name__ == "__main__":
    release, data, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    leave_sessions(data, folder)
    leave_runs(data, folder, RUNS_OF[release])
    leave_runs_on_values(folder)
    if release == SECOND:
        leave_variants(data, folder)
        leave_blend(data, folder / "blend")
        (folder / "dataloader.safetensors").write_bytes(loop_on_a_dataloader(data, folder, folder / "whole loop"))
        loop_on_a_dataloader(data, folder, folder / "cut loop", session_steps=4)
