"""A run in miniature: a few real images held in memory, on which the recipe's own loop takes some steps."""

import contextlib
import itertools
import math
import os
import tempfile
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kitlib.base import machine, ranks
from kitlib.base.errors import UserError
from kitlib.base.threads import READERS
from kitlib.config import changed
from kitlib.loading.cache import Cache
from kitlib.loading.loader import Batch, Loader
from kitlib.loading.normalize import Levels
from kitlib.loading.shrinker import Example, Shrinker
from kitlib.loading.store import pack, unpack
from kitlib.loading.unreadable import Unreadable, refusal
from kitlib.models.backbones import Normalise
from kitlib.session import distributed as processes
from kitlib.session.clock import Clock, Paused
from kitlib.session.dataloader import EpochSlice, MicroBatch
from kitlib.session.devices import Device
from kitlib.training.experiment import Experiment
from kitlib.training.fold import Fold
from kitlib.training.loaders import fold_loaders

IMAGES, BATCHES = 128, 200  # at most


class Pace(NamedTuple):
    """Seconds for one batch."""

    wall: float
    cpu: float = 0.0


class Paces(NamedTuple):
    """Each stage alone. A loop whose validation is not known has only the first three."""

    batch_size: int
    loading: Pace
    step: float  # seconds, on a batch that is in memory
    validation_loading: Pace = Pace(0)
    validation_step: float = 0.0
    start: float = 0.0  # seconds before a fold's first steps run at their pace
    folds_at_once: int = 1  # if each device has a fold of its own


def _cpu_seconds() -> float:
    """With those of workers that have ended, as they do when a loop over batches is left."""
    return time.process_time() + os.times().children_user + os.times().children_system


def pace(batches: Iterable[Any], seconds: float) -> Pace:
    """Without the time that it takes to start."""
    began, used, count = time.perf_counter(), _cpu_seconds(), 0
    for count, _ in enumerate(batches):
        if count == 0:
            first, began, used = time.perf_counter() - began, time.perf_counter(), _cpu_seconds()
        elif time.perf_counter() - began > seconds and (count >= 8 or time.perf_counter() - began > 5 * seconds):
            break
    if count == 0:
        return Pace(first)
    # Batches that were made side by side with the first come at once, so the start is never left out altogether.
    wall = time.perf_counter() - began
    return Pace(max(wall / count, min(first + wall, 2 * wall) / (count + 1)), (_cpu_seconds() - used) / count)


class SampleCache(Cache):
    """A few of the images in memory, stored as the real cache will store them."""

    def __init__(self, experiment: Experiment, storage: str, seconds: float) -> None:
        data, form = experiment.data, experiment.surveyed.form
        super().__init__(Shrinker(data, experiment.cache_size, experiment.recipe.preprocess, form))
        self.storage = storage
        rows = np.random.default_rng(0).permutation(len(data))[:IMAGES].tolist()
        fetched, self.read_seconds = _timed(self._shrinker.fetch, rows, READERS, seconds)
        tried, self.decode_seconds = _timed(self._shrinker.load, rows[: len(fetched)], machine.cores(), seconds)
        errors = [result for result in tried if isinstance(result, Unreadable)]
        examples = {row: result for row, result in zip(rows, tried, strict=False) if isinstance(result, Example)}
        if errors and not (examples and data.missing == "skip"):
            raise refusal(errors, len(tried), len(data), data.missing)
        self.rows = np.array(list(examples))
        kind = "raw" if storage == "source" else storage
        self._records = {row: pack(example, kind) for row, example in examples.items()}

    @cached_property
    def levels(self) -> Levels:
        return self.levels_of(self.rows)

    def example(self, index: int) -> Example:
        return super().example(index) if self.storage == "source" else unpack(self._records[index])


def _timed(work: Callable[[int], Any], rows: list[int], threads: int, seconds: float) -> tuple[list[Any], float]:
    def attempt(row: int) -> Any:
        try:
            return work(row)
        except Unreadable as error:
            return error

    results: list[Any] = []
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        while len(results) < len(rows) and (not results or time.perf_counter() - began < seconds):
            results += pool.map(attempt, rows[len(results) : len(results) + 4 * threads])
    return results, (time.perf_counter() - began) / len(results)


class Trial(Experiment):
    """The experiment with some settings changed, on the sampled images over and over."""

    def __init__(self, real: Experiment, sample: SampleCache, device: Device, **changes: Any) -> None:
        quick = {"pretrained": False, "weights": None, "accumulate": 1, "save_minutes": math.inf}
        settings = changed(real.config, epochs=max(real.config.epochs, 1), **quick, **changes)
        super().__init__(settings, real.recipe, real.host)
        self.as_given = not changes
        self.data, self.pinned, self.surveyed = real.data, real.pinned, real.surveyed
        self.real, self.sample, self.device, self.fold = real, sample, device, real.chosen_folds[0]

    def rows(self, fold: int) -> tuple[np.ndarray, np.ndarray]:
        return self.real.rows(fold)

    def loaders(self) -> tuple[Loader, Loader]:
        trained_on = self.sample.rows[np.isin(self.sample.rows, self.rows(self.fold)[0])]  # a recipe may look them up
        rows = np.resize(trained_on if len(trained_on) else self.sample.rows, BATCHES * self.settings.batch_size)
        return fold_loaders(self, self.fold, self.sample, self.device, rows)

    def fit_task(self, fold: int) -> dict[str, Any]:
        return self.real.fit_task(fold)

    def levels(self, fold: int) -> Levels | None:
        return None if self.sample.form.photographic else self.sample.levels

    def measure(self, seconds: float, clock: Clock) -> Paces:
        """Times the loaders, and then the recipe's loop. Its session is a real one, in a folder that is thrown away."""
        train, validation = self.loaders()
        loading, validation_loading = pace(train, seconds / 5), pace(validation, seconds / 10)
        began = time.perf_counter()
        train, validation = self.loaders()
        watch: Any = Stopwatch(train, self.device, seconds / 2)
        with tempfile.TemporaryDirectory(prefix="kitlib-") as folder:
            session = self.session(self.fold, Path(folder), clock, self.device, lambda checkpoint: None)
            fold = Fold(self, self.fold, session, (watch, validation))
            with contextlib.suppress(Paused):
                self.recipe.fit(fold)
        if len(watch.marks) < 2:
            raise UserError(
                "The doctor could not time a step.\nThe recipe's fit must loop over fold.batches(), with time left."
            )
        if self.as_given:
            fold.warn_of_unread_settings(unless=["patience"])  # the loop was left before its first validation
        validation_step = self._forward(session.placed[0], watch.batch, train.levels, seconds / 4)
        start = max(watch.marks[0] - began - watch.warm * watch.step, 0)
        return Paces(self.settings.batch_size, loading, watch.step, validation_loading, validation_step, start)

    @torch.no_grad()
    def _forward(self, model: torch.nn.Module, batch: Batch, levels: Levels | None, seconds: float) -> float:
        device, normalise = self.device, Normalise(model.eval(), self.recipe.augment, self.device, levels)
        task = self.task(self.fold).to(device.where)
        took: list[float] = []
        while len(took) < 2 or (sum(took) < seconds and len(took) < 10 and ranks.world() == 1):
            began = time.perf_counter()
            with device.autocast():
                outputs = self.recipe.forward(model, normalise(device.send(batch)))
            outputs = device.whole(task.checked_predictions(outputs).mean(0))
            device.flush()
            outputs.cpu()
            took.append(time.perf_counter() - began)
        return float(np.median(took[1:]))


class Stopwatch:
    """Stands for the training loader and costs nothing: one batch, again and again, until the steps are timed."""

    def __init__(self, loader: Loader, device: Device, seconds: float) -> None:
        self.batch, self.device, self.seconds = next(iter(loader)), device, seconds
        self.warm = 3 if device.static else 1  # steps that compile or tune
        self.marks: list[float] = []  # after 0, 1, 2, 4, 8... further steps: each mark makes the device catch up

    def __len__(self) -> int:
        return BATCHES

    @property
    def step(self) -> float:
        return (self.marks[-1] - self.marks[0]) / 2 ** (len(self.marks) - 2)

    def micro_batches(self, stretch: EpochSlice) -> Generator[MicroBatch, None, None]:
        portion, self.marks = MicroBatch(self.batch, 1 / ranks.world(), updates=True), []
        for count in (self.warm, 1, 1, 2, 4, 8, 16, 32, 64):
            yield from itertools.repeat(portion, count)
            self.device.wait()
            self.marks.append(time.perf_counter())
            if processes.agree(self.marks[-1] - self.marks[0] > self.seconds):
                break
        raise Paused("the steps are timed")
