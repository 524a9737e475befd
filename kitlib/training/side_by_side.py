"""Several processes with a fold each. Nothing is exchanged, so each fold is what a single device would train."""

import ast
import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import TextIO

from kitlib.base import ranks
from kitlib.base.progress import Progress, is_live
from kitlib.base.report import warn
from kitlib.training.recipes.recipe import Recipe
from kitlib.training.run import Run

# A recipe that imports or calls one of these counts on other processes at the same step.
TALKS_TO_OTHERS = re.compile(r"\bdistributed\b|Distributed|SyncBatchNorm|sync_batchnorm")
WIPE = f"\r{'':120}\r"

Rounds = list[list[int]]  # each has a fold for every process, or one that all of them share


def suits(recipe: Recipe) -> bool:
    """Only code counts: not a comment, a docstring or a printed text."""
    for node in ast.walk(ast.parse(recipe.text)):
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                if TALKS_TO_OTHERS.search(name):
                    return False
            case ast.Constant("RANK" | "WORLD_SIZE"):
                return False
    return True


def rounds_of(run: Run, left: list[int], apart: bool) -> Rounds:
    """A run keeps its rounds while it has as many processes, so that a pause changes no result."""
    if not run.has_trained():
        return pin_rounds(run, left, apart)
    if not run.has("rounds"):  # it began under a kitlib that shared every fold
        return [[fold] for fold in left]
    stored = run.read("rounds")
    if stored["processes"] == ranks.world() and set(left) <= {fold for folds in stored["rounds"] for fold in folds}:
        if apart or all(len(folds) == 1 for folds in stored["rounds"] if set(folds) & set(left)):
            return stored["rounds"]
        warn("The recipe or the output's room no longer allows a fold for each device, so the devices share each fold.")
    return pin_rounds(run, left, apart)


def pin_rounds(run: Run, left: list[int], apart: bool) -> Rounds:
    width = ranks.world() if apart else 1
    whole = len(left) - len(left) % width
    rounds = [left[first : first + width] for first in range(0, whole, width)] + [[fold] for fold in left[whole:]]
    run.write("rounds", {"processes": ranks.world(), "rounds": rounds})
    return rounds


def share_of_steps(steps: int | None, place: int, places: int) -> int | None:
    """`session_steps` counts those of all folds together."""
    return None if steps is None else len(range(place, steps, places))


@contextlib.contextmanager
def alone(leads: bool) -> Iterator[None]:
    """Only the process that `leads` shows progress. The others print their lines over its bar."""
    with ranks.alone(), contextlib.ExitStack() as stack:
        if not leads:
            if is_live():
                stack.enter_context(contextlib.redirect_stdout(_OverTheBar(sys.stdout)))
            Progress.hidden = True
            stack.callback(setattr, Progress, "hidden", False)
        yield


class _OverTheBar(io.TextIOBase):
    """Writes whole lines, each after wiping what is on the screen's last one."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.begun = stream, ""

    def write(self, text: str) -> int:
        lines, ended, self.begun = (self.begun + text).rpartition("\n")
        if ended:
            print(WIPE + lines + ended, end="", file=self.stream, flush=True)
        return len(text)
