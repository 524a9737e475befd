"""Training the folds that are left, round by round: one that all processes share, or a fold for each."""

import functools
import gc
from collections.abc import Callable
from typing import NamedTuple

import torch

from kitlib.base import ranks
from kitlib.base.report import say, warn
from kitlib.loading.cache import Cache
from kitlib.session import devices, processes
from kitlib.session.clock import OUT_OF_STEPS, Clock, Paused
from kitlib.session.core import Checkpoint
from kitlib.session.devices import Device
from kitlib.training import side_by_side
from kitlib.training.fold import Fold
from kitlib.training.loaders import fold_loaders
from kitlib.training.record import SavedFold
from kitlib.training.results import Results

SMALL_MODEL_BYTES = 10**7


class Outcome(NamedTuple):
    """Of one process's part in a round."""

    saved: dict[int, SavedFold]
    steps: int = 0
    pause: str | None = None
    out_of_memory: bool = False


class Folds:
    """`published` is called when the run's files have been brought up to date."""

    def __init__(
        self, results: Results, clock: Clock, device: Device, cache: Cache, published: Callable[[], None]
    ) -> None:
        self.results, self.experiment, self.run = results, results.experiment, results.run
        self.clock, self.device, self.cache, self.published = clock, device, cache, published

    def train(self, left: list[int], has_room: bool) -> None:
        apart = has_room and side_by_side.suits(self.experiment.recipe)
        rounds = processes.on_first(lambda: side_by_side.rounds_of(self.run, left, apart))
        while left:
            if processes.agree(bool(reason := self.clock.objection("fold start"))):
                raise processes.shared_pause(reason)
            folds = next(folds for folds in rounds if set(folds) & set(left))
            if len(folds) == 1:
                self._train(folds[0], self.device, beside_others=False)
            elif not self._train_apart([index for index in folds if index in left]):
                warn("A whole batch does not fit on one device, so the devices share each fold from here on.")
                rounds = processes.on_first(functools.partial(side_by_side.pin_rounds, self.run, left, apart=False))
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
        if not self.run.has(name := f"fold{index}/levels"):
            self.run.write(name, self.cache.levels_of(self.experiment.rows(index)[0]).stored())

    def _train_apart(self, folds: list[int]) -> bool:
        """Returns whether the devices had the memory for it."""
        if len(folds) > 1:
            say(f"Folds {' and '.join(map(str, folds))} train side by side, each in a process of its own.")
        known = self.results.folds
        known |= processes.gather({index: known[index] for index in folds if index in known})[0]
        steps_left = self.clock.steps_left
        self.clock.steps_left = side_by_side.share_of_steps(steps_left, ranks.rank(), len(folds))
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
            with side_by_side.alone(leads=ranks.is_first()):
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
