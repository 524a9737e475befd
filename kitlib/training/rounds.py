"""Training the folds that are left, round by round: one that all processes share, or a fold for each.

With a fold each nothing is exchanged, so each fold is what a single device would train.
"""

import ast
import contextlib
import functools
import gc
import io
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

import torch

from kitlib.base import ranks
from kitlib.base.report import Progress, is_live, say, warn
from kitlib.loading.cache import Cache
from kitlib.runs.checkpoint import Checkpoint
from kitlib.session import devices
from kitlib.session import distributed as processes
from kitlib.session.clock import OUT_OF_STEPS, Clock, Paused
from kitlib.session.devices import Device
from kitlib.training.fold import Fold
from kitlib.training.loaders import fold_loaders
from kitlib.training.recipe import Recipe
from kitlib.training.record import SavedFold
from kitlib.training.results import Results
from kitlib.training.run import Run

SMALL_MODEL_BYTES = 10**7
# A recipe that imports or calls one of these counts on other processes at the same step.
TALKS_TO_OTHERS = re.compile(r"\bdistributed\b|Distributed|SyncBatchNorm|sync_batchnorm")
WIPE = f"\r{'':120}\r"

Rounds = list[list[int]]  # each has a fold for every process, or one that all of them share


class Outcome(NamedTuple):
    """Of one process's part in a round."""

    saved: dict[int, SavedFold]
    steps: int = 0
    pause: str | None = None
    out_of_memory: bool = False


class FoldRunner:
    """`published` is called when the run's files have been brought up to date."""

    def __init__(
        self, results: Results, clock: Clock, device: Device, cache: Cache, published: Callable[[], None]
    ) -> None:
        self.results, self.experiment, self.run = results, results.experiment, results.run
        self.clock, self.device, self.cache, self.published = clock, device, cache, published

    def train(self, left: list[int], has_room: bool) -> None:
        apart = has_room and can_train_alone(self.experiment.recipe)
        rounds = processes.on_first(lambda: rounds_of(self.run, left, apart))
        while left:
            reason = self.clock.objection("fold start")
            if processes.agree(bool(reason)):
                raise processes.shared_pause(reason)
            folds = next(folds for folds in rounds if set(folds) & set(left))
            if len(folds) == 1:
                self._train(folds[0], self.device, beside_others=False)
            elif not self._train_apart([index for index in folds if index in left]):
                warn("A whole batch does not fit on one device, so the devices share each fold from here on.")
                rounds = processes.on_first(functools.partial(_pin_rounds, self.run, left, apart=False))
            left = processes.gather([index for index in left if not self.results.is_done(index)])[0]
            if left and ranks.is_first() and any(fold.record.ended for fold in self.results.folds.values()):
                self.results.write_oof(self.clock)

    def _train(self, index: int, device: Device, beside_others: bool) -> None:
        experiment = self.experiment

        def written(checkpoint: Checkpoint) -> None:
            self.results.publish(index, checkpoint, beside_others)
            if not beside_others:
                self.published()

        if not self.cache.form.photographic:
            processes.on_first(lambda: self._pin_levels(index))
        session = experiment.session(index, self.run.folder / f"fold{index}", self.clock, device, written)
        try:
            Fold(experiment, index, session, fold_loaders(experiment, index, self.cache, device)).run_recipe()
        finally:
            del session
            # A fold, its session and its optimizer refer to each other, and hold their memory until they are collected.
            if device.kind != "cpu" or self.run.status.get("model_bytes", 0) > SMALL_MODEL_BYTES:
                gc.collect()

    def _pin_levels(self, index: int) -> None:
        name = f"fold{index}/levels"
        if not self.run.has(name):
            self.run.write(name, self.cache.levels_of(self.experiment.rows(index)[0]).stored())

    def _train_apart(self, folds: list[int]) -> bool:
        """Returns whether the devices had the memory for it."""
        if len(folds) > 1:
            say(f"Folds {' and '.join(map(str, folds))} train side by side, each in a process of its own.")
        known = self.results.folds
        known |= processes.gather({index: known[index] for index in folds if index in known})[0]
        steps_left = self.clock.steps_left
        self.clock.steps_left = _share_of_steps(steps_left, ranks.rank(), len(folds))
        own = folds[ranks.rank() :]
        outcomes = processes.gather(self._train_alone(own[0]) if own else Outcome({}))
        self.clock.steps_left = None if steps_left is None else steps_left - sum(each.steps for each in outcomes)
        for outcome in outcomes:
            known |= outcome.saved
        if ranks.is_first():
            self.results.report()
            self.published()
        for outcome in outcomes:
            if outcome.pause not in (None, OUT_OF_STEPS):  # steps that one fold did not need go to the others
                raise Paused(outcome.pause)
        return not any(outcome.out_of_memory for outcome in outcomes)

    def _train_alone(self, index: int) -> Outcome:
        config, granted, outcome = self.experiment.settings, self.clock.steps_left or 0, Outcome({})
        try:
            with _alone(leads=ranks.is_first()):
                self.clock.require("fold start")
                self._train(index, devices.select(config.device, config.precision, config.compile), beside_others=True)
        except Paused as pause:
            outcome = outcome._replace(pause=str(pause))
        except torch.OutOfMemoryError:
            outcome = outcome._replace(out_of_memory=True)
        gc.collect()  # the error has held on to the fold until now
        self.clock.begin(None)  # waiting for the others is no part of any work
        saved = {index: self.results.folds[index]} if index in self.results.folds else {}
        return outcome._replace(saved=saved, steps=granted - (self.clock.steps_left or 0))


def can_train_alone(recipe: Recipe) -> bool:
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
        return _pin_rounds(run, left, apart)
    if not run.has("rounds"):  # it began under a kitlib that shared every fold
        return [[fold] for fold in left]
    stored = run.read("rounds")
    if stored["processes"] == ranks.world() and set(left) <= {fold for folds in stored["rounds"] for fold in folds}:
        if apart or all(len(folds) == 1 for folds in stored["rounds"] if set(folds) & set(left)):
            return stored["rounds"]
        warn("The recipe or the output's room no longer allows a fold for each device, so the devices share each fold.")
    return _pin_rounds(run, left, apart)


def _pin_rounds(run: Run, left: list[int], apart: bool) -> Rounds:
    width = ranks.world() if apart else 1
    whole = len(left) - len(left) % width
    rounds = [left[first : first + width] for first in range(0, whole, width)] + [[fold] for fold in left[whole:]]
    run.write("rounds", {"processes": ranks.world(), "rounds": rounds})
    return rounds


def _share_of_steps(steps: int | None, place: int, places: int) -> int | None:
    """`session_steps` counts those of all folds together."""
    return None if steps is None else len(range(place, steps, places))


@contextlib.contextmanager
def _alone(leads: bool) -> Iterator[None]:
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
