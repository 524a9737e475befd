"""Run as a script with the released kitlib first on the path: leaves runs and sessions, whole and paused.

test_released.py imports it too, and goes on with the same functions under today's kitlib.
"""

import itertools
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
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
NO_PHOTOGRAPHS = ("16 bits", "four bands", "one array")  # which the release read as photographs all the same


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
    """The release takes no clock from outside."""
    from kitlib.training.clock import Clock

    real, times = Clock.objection, itertools.count(1)

    def objection(clock, work):
        if work.removeprefix("first ") == kind and next(times) == time:
            clock.deadline = 0
        return real(clock, work)

    return mock.patch.object(Clock, "objection", objection)


def leave_runs(data, folder):
    for case in RUNS:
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
    return kit.train(settings(folder / case / "data", folder / case / name, plain(), **more))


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


if __name__ == "__main__":
    leave_sessions(*map(Path, sys.argv[1:]))
    leave_runs(*map(Path, sys.argv[1:]))
    leave_runs_on_values(Path(sys.argv[2]))
