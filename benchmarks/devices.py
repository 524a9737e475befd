"""Two devices against one, with a process of one thread standing for each; and what sharing a fold costs a step."""

import collections
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import ROOT, Row, times
from kitlib.training.run import Run

# The default recipe, with the operations of some steps counted.
COUNTING = """
from benchmarks.devices import counted

default_fit = fit

def fit(fold):
    default_fit(counted(fold))
"""
HOST_COLLECTIVES = ("all_reduce", "all_gather_object", "broadcast", "barrier")
UNCOUNTED_STEPS = 4  # an epoch's first ones, in which the processes settle how long a step takes


class Operations(TorchDispatchMode):
    """Counts what a device would have to run."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.counts["operations"] += not operation.is_view
        return operation(*arguments, **options or {})


def counted(fold):
    """The fold, which leaves its counts for each step in counts.json."""
    batches, counts = fold.batches, collections.Counter()

    def spy(name):
        real = getattr(dist, name)

        def call(*arguments, **options):
            of_gradients = name == "all_reduce" and arguments[0].is_floating_point()
            counts["exchanges" if of_gradients else "host collectives"] += 1
            return real(*arguments, **options)

        return mock.patch.object(dist, name, call)

    def counting():
        with contextlib.ExitStack() as stack:
            for number, batch in enumerate(batches()):
                if number == UNCOUNTED_STEPS:
                    stack.enter_context(Operations(counts))
                    for name in HOST_COLLECTIVES:
                        stack.enter_context(spy(name))
                if number == fold.steps_per_epoch - 2:  # the last is short, and the epoch's end exchanges more
                    stack.close()
                    for_each = {name: count / (number - UNCOUNTED_STEPS) for name, count in counts.items()}
                    Path(fold.config.out, f"counts-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(for_each))
                yield batch

    fold.batches = counting
    return fold


def started(data, out, *flags):
    command = [sys.executable, "-m", "kitlib", "train", data, f"--out={out}", "--no-pretrained", "--device=cpu", *flags]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    return subprocess.Popen([*command, "--workers=0"], env=environment, stdout=subprocess.DEVNULL)


def finish(*processes):
    if any([process.wait() for process in processes]):
        sys.exit("A run failed.")


def step_counts(data, folder, *flags):
    """For each step of a shared fold: host collectives, added operations, and exchanges of gradients."""
    (folder / "counting.py").write_text(COUNTING)
    flags = f"--recipe={folder / 'counting.py'}", "--folds=1", "--epochs=1", *flags
    for count in 1, 2:
        finish(started(data, folder / f"counted{count}", f"--processes={count}", *flags))
    one, two = (json.loads((folder / f"counted{count}" / "counts-0.json").read_text()) for count in (1, 2))
    return two.get("host collectives", 0), two["operations"] - one["operations"], two.get("exchanges", 0)


def epochs_seconds(out):
    return Run(out).history.groupby("fold")["seconds"].sum()


def weights(out):
    return [(out / f"fold{fold}" / "last.safetensors").read_bytes() for fold in (0, 1)]


def rows(data: Path, repeats: int) -> list[Row]:
    flags, turns, same = ("--size=64", "--folds=2", "--epochs=1", "--batch-size=16"), [], True
    with tempfile.TemporaryDirectory() as name:
        folder, flowers = Path(name), data / "flowers"
        for turn in range(repeats):
            one, two, first, second = (folder / f"{part}{turn}" for part in ("one", "two", "first", "second"))
            finish(started(flowers, one, "--processes=1", *flags))
            finish(started(flowers, two, "--processes=2", *flags))
            finish(*(started(flowers, out, f"--only-folds={at}", *flags) for at, out in enumerate((first, second))))
            unrelated = max(epochs_seconds(out).max() for out in (first, second))
            turns.append([1 / epochs_seconds(one).sum(), 1 / epochs_seconds(two).max(), 1 / unrelated])
            same &= weights(one) == weights(two)
        collectives, operations, exchanges = step_counts(flowers, folder, "--size=32", "--batch-size=8")
    alone, together, unrelated = zip(*turns, strict=True)
    return [
        times("two folds on two devices against one", together, alone, 1.9, ".2f"),
        times("what this machine gives two unrelated runs of a fold each", unrelated, alone, 1.9, ".2f"),
        ("their weights", "the same bytes" if same else "other bytes", "the same bytes", same),
        ("a shared fold: host collectives in 20 steps", f"{20 * collectives:.2f}", "at most 1", collectives <= 0.05),
        ("added device operations a step", f"{operations:.1f}", "at most 10", operations <= 10),
        ("exchanges of gradients a step", f"{exchanges:.1f}", "one", exchanges == 1),
    ]
