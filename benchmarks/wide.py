"""The memory of a run with very many labels. Alone: python -m benchmarks.wide [ROWS [LABELS [FOLDS]]]"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import kitlib as kit

ROWS, LABELS, FOLDS = 330_000, 10_000, 5
TARGET_GB = 4
# One step a fold: it is reading, splitting, validating and storing that are measured.
RECIPE = """
import torch

def build_model(config, task):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 8), torch.nn.Linear(8, task.outputs))

def fit(fold):
    model = fold.place(build_model(fold.config, fold.task))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fold.keep(model=model, optimizer=optimizer)
    for epoch in fold.epochs():
        for batch in fold.batches():
            fold.step(fold.task.loss(model(batch.images), batch.targets), optimizer)
            break
        fold.validate(model)
"""


def write_data(folder, rows, labels):
    """Noise of 8 x 8 pixels, with one to five labels a row."""
    random = np.random.default_rng(0)
    folder.mkdir()
    np.save(folder / "x_train.npy", random.integers(0, 256, (rows, 8, 8, 3), np.uint8))
    drawn = random.integers(0, labels, (rows, 5))
    drawn[:, 0] = np.arange(rows) % labels
    cells = [" ".join(f"l{label}" for label in row[: 1 + at % 5]) for at, row in enumerate(drawn.tolist())]
    pd.DataFrame({"labels": cells}).to_csv(folder / "train.csv", index=False)
    return folder


def train(rows=ROWS, labels=LABELS, folds=FOLDS):
    """Prints the peak resident memory in GB, and the seconds."""
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "recipe.py").write_text(RECIPE)
        data = write_data(folder / "data", rows, labels)
        settings = {"size": 8, "batch_size": 256, "epochs": 1, "folds": folds, "pretrained": False, "device": "cpu"}
        config = kit.Config(data=data, task="multilabel", out=folder / "run", recipe=folder / "recipe.py", **settings)
        run = kit.train(config)
        assert run.state == "finished" and run.oof is not None
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, time.perf_counter() - began)


def memory(data, repeats):
    """In a process of its own, whose peak is not that of the other parts."""
    said = subprocess.run([sys.executable, "-m", "benchmarks.wide"], capture_output=True, text=True, check=True)
    peak, seconds = map(float, said.stdout.split()[-2:])
    name = f"Peak memory to read, split and validate {ROWS:,} rows of {LABELS:,} labels"
    return [(name, f"{peak:.1f} GB, in {seconds:.0f} s", f"under {TARGET_GB} GB", peak < TARGET_GB)]


if __name__ == "__main__":
    train(*map(int, sys.argv[1:]))
