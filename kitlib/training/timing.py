"""The doctor's measurements. Each stage is timed alone on a few real images; the recipe's own loop steps."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kitlib import machine
from kitlib.config import Config
from kitlib.errors import UserError
from kitlib.feed.cache import Cache
from kitlib.feed.loader import Batch, Loader
from kitlib.feed.shrink import Example, Shrinker
from kitlib.feed.store import pack, unpack
from kitlib.threads import READERS
from kitlib.training.clock import Clock, Paused
from kitlib.training.devices import Device
from kitlib.training.fold import Fold
from kitlib.training.job import Job

IMAGES, BATCHES = 128, 200  # at most


@dataclass
class Pace:
    """Seconds for one batch."""

    wall: float
    cpu: float = 0.0


def pace(batches: Iterable[Any], seconds: float) -> Pace:
    """Of a loader alone, without the time that it takes to start."""
    began, used, count = time.perf_counter(), time.process_time(), 0
    for count, _ in enumerate(batches):
        if count == 0:
            first, began, used = time.perf_counter() - began, time.perf_counter(), time.process_time()
        elif time.perf_counter() - began > seconds and (count >= 8 or time.perf_counter() - began > 5 * seconds):
            break
    if count == 0:
        return Pace(first)
    # Batches that were made side by side with the first come at once, so the start is never left out altogether.
    wall = time.perf_counter() - began
    return Pace(max(wall / count, min(first + wall, 2 * wall) / (count + 1)), (time.process_time() - used) / count)


class Held(Cache):
    """A few of the images in memory, stored as the real cache will store them."""

    def __init__(self, job: Job, storage: str, seconds: float) -> None:
        super().__init__(Shrinker(job.data, job.cache_size, job.recipe.preprocess))
        self.storage, data = storage, job.data
        rows = np.random.default_rng(0).permutation(len(data))[:IMAGES].tolist()
        fetched, self.read_seconds = _timed(data.source.fetch, rows, READERS, seconds)
        samples, self.decode_seconds = _timed(self._shrinker.load, rows[: len(fetched)], machine.cores(), seconds)
        self.rows = np.array(rows[: len(samples)])
        kind = "raw" if storage == "source" else storage
        self._records = {row: pack(sample, kind) for row, sample in zip(rows, samples, strict=False)}

    def example(self, index: int) -> Example:
        return super().example(index) if self.storage == "source" else unpack(self._records[index])


def _timed(work: Callable[[int], Any], rows: list[int], threads: int, seconds: float) -> tuple[list[Any], float]:
    results: list[Any] = []
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        while len(results) < len(rows) and (not results or time.perf_counter() - began < seconds):
            results += pool.map(work, rows[len(results) : len(results) + 4 * threads])
    return results, (time.perf_counter() - began) / len(results)


class Trial(Job):
    """The job with other settings, on the held images over and over."""

    def __init__(self, job: Job, settings: Config, cache: Held, device: Device) -> None:
        super().__init__(settings, job.recipe, job.run)
        self.data, self.real, self.cache, self.device = job.data, job, cache, device

    def rows(self, fold: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.resize(self.cache.rows, BATCHES * self.settings.batch_size)
        return rows, rows

    def fit_task(self, fold: int) -> dict[str, Any]:
        return self.real.fit_task(fold)

    def loader_paces(self, seconds: float) -> tuple[Pace, Pace]:
        fold = self.real.chosen_folds[0]
        train, validation = self.loaders(fold, self.task(fold), self.cache, self.device)
        return pace(train, seconds), pace(validation, seconds / 2)

    def model_paces(self, seconds: float, clock: Clock) -> dict[str, float]:
        """Seconds for a training batch and a validation batch that are already in memory, and for starting a fold."""
        fold = _TimedFold(self, self.real.chosen_folds[0], self.cache, clock, self.device, lambda state: None)
        fold.seconds, fold.began = seconds, time.perf_counter()
        try:
            self.recipe.fit(fold)
        except Paused:
            if fold.paces:
                return fold.paces
        raise UserError(
            "The doctor could not time a step.\nThe recipe's fit must loop over fold.batches(), with time left."
        )


class Repeating:
    """A loader that costs nothing: its first batch, again and again."""

    def __init__(self, loader: Loader) -> None:
        self.rows, self.state_dict, self.load_state_dict = loader.rows, loader.state_dict, loader.load_state_dict
        self.batch, self.count = next(iter(loader)), len(loader)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        return itertools.repeat(self.batch, self.count)


class _TimedFold(Fold):
    seconds: float
    began: float
    paces: dict[str, float] | None = None

    def batches(self) -> Iterator[Batch]:
        self._train = source = Repeating(self._train)  # type: ignore[assignment]
        marks: list[float] = []
        warm = 3 if self._device.static else 1  # steps that compile or tune
        with contextlib.closing(super().batches()) as batches:  # type: ignore[type-var]
            for number, batch in enumerate(batches):
                # Reading from the device makes it catch up, so it is done after ever longer stretches.
                if number >= warm and (number - warm) & (number - warm - 1) == 0:
                    self._losses.cpu()
                    marks.append(time.perf_counter())
                    if self._device.agree(len(marks) > 1 and marks[-1] - marks[0] > self.seconds / 2):
                        break
                yield batch
        step = (marks[-1] - marks[0]) / 2 ** (len(marks) - 2)
        self.paces = {
            "step": step,
            "start": max(marks[0] - self.began - warm * step, 0),
            "validation": self._forward(source),
        }
        raise Paused

    @torch.no_grad()
    def _forward(self, source: Repeating) -> float:
        assert self._model is not None
        self._model.eval()
        took: list[float] = []
        while len(took) < 2 or (sum(took) < self.seconds / 4 and len(took) < 10 and self._device.world == 1):
            began = time.perf_counter()
            with self.autocast():
                outputs = self._job.recipe.forward(self._model, self._normalise(self._device.send(source.batch)))
            outputs = self._device.whole(outputs.float().mean(0))
            self._device.flush()
            outputs.cpu()
            took.append(time.perf_counter() - began)
        return float(np.median(took[1:]))

    def _boundary(self, work: str) -> None:
        """Nothing is saved."""
