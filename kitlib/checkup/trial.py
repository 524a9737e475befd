"""A run in miniature: a few real images held in memory, on which the recipe's own loop takes some steps."""

import contextlib
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kitlib.base import machine, ranks
from kitlib.base.errors import UserError
from kitlib.base.threads import READERS
from kitlib.checkup.paces import Pace, pace
from kitlib.config import changed
from kitlib.loading.cache import Cache
from kitlib.loading.loader import Batch, Loader
from kitlib.loading.normalize import Levels
from kitlib.loading.shrinker import Example, Shrinker
from kitlib.loading.store import pack, unpack
from kitlib.loading.unreadable import Unreadable, refusal
from kitlib.models.normalise import Normalise
from kitlib.session import processes
from kitlib.session.batches import Portion, Stretch
from kitlib.session.clock import Clock, Paused
from kitlib.session.devices import Device
from kitlib.training.experiment import Experiment
from kitlib.training.fold import Fold
from kitlib.training.loaders import fold_loaders

IMAGES, BATCHES = 128, 200  # at most


class Held(Cache):
    """A few of the images in memory, stored as the real cache will store them."""

    def __init__(self, experiment: Experiment, storage: str, seconds: float) -> None:
        data, form = experiment.data, experiment.surveyed.form
        super().__init__(Shrinker(data, experiment.cache_size, experiment.recipe.preprocess, form))
        self.storage = storage
        rows = np.random.default_rng(0).permutation(len(data))[:IMAGES].tolist()
        fetched, self.read_seconds = _timed(self._shrinker.fetch, rows, READERS, seconds)
        tried, self.decode_seconds = _timed(self._shrinker.load, rows[: len(fetched)], machine.cores(), seconds)
        errors = [result for result in tried if isinstance(result, Unreadable)]
        samples = {row: result for row, result in zip(rows, tried, strict=False) if isinstance(result, Example)}
        if errors and not (samples and data.missing == "skip"):
            raise refusal(errors, len(tried), len(data), data.missing)
        self.rows = np.array(list(samples))
        kind = "raw" if storage == "source" else storage
        self._records = {row: pack(sample, kind) for row, sample in samples.items()}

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
    """The experiment with some settings changed, on the held images over and over."""

    def __init__(self, real: Experiment, held: Held, device: Device, **changes: Any) -> None:
        quick = {"pretrained": False, "weights": None, "accumulate": 1, "save_minutes": math.inf}
        settings = changed(real.config, epochs=max(real.config.epochs, 1), **quick, **changes)
        super().__init__(settings, real.recipe, real.host)
        self.data, self.pinned, self.surveyed = real.data, real.pinned, real.surveyed
        self.real, self.held, self.device, self.fold = real, held, device, real.chosen_folds[0]

    def rows(self, fold: int) -> tuple[np.ndarray, np.ndarray]:
        return self.real.rows(fold)

    def loaders(self) -> tuple[Loader, Loader]:
        trained_on = self.held.rows[np.isin(self.held.rows, self.rows(self.fold)[0])]  # a recipe may look them up
        rows = np.resize(trained_on if len(trained_on) else self.held.rows, BATCHES * self.settings.batch_size)
        return fold_loaders(self, self.fold, self.held, self.device, rows)

    def fit_task(self, fold: int) -> dict[str, Any]:
        return self.real.fit_task(fold)

    def levels(self, fold: int) -> Levels | None:
        return None if self.held.form.photographic else self.held.levels

    def loader_paces(self, seconds: float) -> dict[str, Pace]:
        """As fields of `Paces`."""
        train, validation = self.loaders()
        return {"loading": pace(train, seconds), "validation_loading": pace(validation, seconds / 2)}

    def model_paces(self, seconds: float, clock: Clock) -> dict[str, float]:
        """As fields of `Paces`. The session is a real one, in a folder that is thrown away."""
        began = time.perf_counter()
        train, validation = self.loaders()
        watch: Any = Stopwatch(train, self.device, seconds / 2)
        with tempfile.TemporaryDirectory(prefix="kitlib-") as folder:
            session = self.session(self.fold, Path(folder), clock, self.device, lambda checkpoint: None)
            with contextlib.suppress(Paused):
                self.recipe.fit(Fold(self, self.fold, session, (watch, validation)))
        if len(watch.marks) < 2:
            raise UserError(
                "The doctor could not time a step.\nThe recipe's fit must loop over fold.batches(), with time left."
            )
        return {
            "step": watch.step,
            "start": max(watch.marks[0] - began - watch.warm * watch.step, 0),
            "validation_step": self._forward(session.placed[0], watch.batch, train.levels, seconds / 4),
        }

    @torch.no_grad()
    def _forward(self, model: torch.nn.Module, batch: Batch, levels: Levels | None, seconds: float) -> float:
        device, normalise = self.device, Normalise(model.eval(), self.recipe.augment, self.device, levels)
        task = self.task(self.fold).to(device.where)
        took: list[float] = []
        while len(took) < 2 or (sum(took) < seconds and len(took) < 10 and ranks.world() == 1):
            began = time.perf_counter()
            with device.autocast():
                outputs = self.recipe.forward(model, normalise(device.send(batch)))
            outputs = device.whole(task.predictions(outputs).mean(0))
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

    def portions(self, stretch: Stretch) -> Generator[Portion, None, None]:
        portion, self.marks = Portion(self.batch, 1 / ranks.world(), updates=True), []
        for count in (self.warm, 1, 1, 2, 4, 8, 16, 32, 64):
            yield from itertools.repeat(portion, count)
            self.device.wait()
            self.marks.append(time.perf_counter())
            if processes.agree(self.marks[-1] - self.marks[0] > self.seconds):
                break
        raise Paused("the steps are timed")
