"""SIGKILL real training processes at random moments, and check that every run still ends with the same bytes.

    python tests/crash.py --kills 300

Each session is a fork of this process, which has imported the libraries and nothing more, so a kill costs a second.
"""

import argparse
import collections
import contextlib
import functools
import mmap
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations  # noqa: F401
import sklearn.metrics
import sklearn.model_selection  # noqa: F401
import torch._dynamo  # noqa: F401
from runs import CASES, results, settings, write_digits

import kitlib as kit
from kitlib.inference.ensemble import Submitter
from kitlib.runs import checkpoint
from kitlib.training import fold, trainer

PHASES = ["other", "cache", "training", "validation", "save", "fold end to record", "prediction"]
# Slow enough that a kill can land between two images of the cache.
SLOWLY = "\nimport time\n\ndef preprocess(image):\n    time.sleep(0.002)\n    return image\n"


def announce_phases(board):
    """Byte 0 is the present phase. Byte n counts how often phase n was entered."""

    def watch(owner, name, phase):
        function, number = getattr(owner, name), PHASES.index(phase)

        @functools.wraps(function)
        def watched(*arguments, **options):
            before = board[0]
            if PHASES[before] != "fold end to record":  # its own save belongs to it
                board[0], board[number] = number, min(board[number] + 1, 255)
            try:
                return function(*arguments, **options)
            finally:
                board[0] = before

        setattr(owner, name, watched)

    watch(trainer.Trainer, "_build_cache", "cache")
    watch(fold.Fold, "step", "training")
    watch(fold.Fold, "validate", "validation")
    watch(checkpoint.Checkpoints, "save", "save")
    watch(fold.Fold, "finish", "fold end to record")
    watch(Submitter, "_predict", "prediction")


def session(config, aim=None, entry=1, delay=0.0):
    """The phase that the kill hit, or None if the run finished first."""
    board = mmap.mmap(-1, len(PHASES))
    if not (child := os.fork()):
        try:
            announce_phases(board)
            with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
                os._exit(0 if kit.train(config).state == "finished" else 1)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if aim and (aim == "other" or board[PHASES.index(aim)] >= entry):
            time.sleep(delay)
            os.kill(child, signal.SIGKILL)
            ended = os.waitpid(child, 0)
            break
        time.sleep(0.0005)
    code = os.waitstatus_to_exitcode(ended[1])
    assert code in (0, -signal.SIGKILL), f"a session of {config.out} failed"
    return PHASES[board[0]] if code else None


def crash(folder, kills, each, seed):
    chance, data = random.Random(seed), write_digits(folder / "data")
    counts, runs = collections.Counter(dict.fromkeys(PHASES, 0)), 0

    def wanting():
        return counts.total() < kills or min(counts.values()) < each

    while wanting():
        text, case = list(CASES.values())[runs % len(CASES)]
        whole, out, runs = folder / f"whole{runs % len(CASES)}" / "run", folder / "cut" / "run", runs + 1
        if not whole.exists():
            session(settings(data, whole, text + SLOWLY, **case))
        # The first kills of a run fall in its cache, later ones anywhere; the phase with the fewest is favoured.
        for number in range(1000):
            phases = PHASES[:2] if number < 3 else PHASES[2:] if number < 12 else PHASES[-2:]
            aim = min(chance.sample(phases, 2), key=counts.get) if wanting() and number < 18 else None
            longest = {"other": 0.1, "cache": 0.15, "prediction": 0.2, "fold end to record": 0.04}.get(aim, 0.015)
            entry = chance.randint(1, 3) if aim in ("training", "save") else 1
            changes = {"workers": chance.randint(0, 3), "save_minutes": chance.choice([0, 0, 0.001])}
            hit = session(settings(data, out, text + SLOWLY, **case, **changes), aim, entry, chance.uniform(0, longest))
            if hit is None:
                break
            counts[hit] += 1
        assert results(out) == results(whole), f"run {runs} ended with other bytes"
        shutil.rmtree(out.parent)
    for phase, count in counts.items():
        print(f"{phase:20}{count:5}")
    print(f"{counts.total()} kills in {runs} runs; each ended with the bytes of the uninterrupted run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--each", type=int, default=20, help="fewest kills in any one phase")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        crash(Path(temporary), args.kills, args.each, args.seed)
