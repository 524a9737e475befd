"""How fast each stage is, and the one formula that turns that into a forecast."""

import math
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kitlib.base import machine


@dataclass(frozen=True)
class Pace:
    """Seconds for one batch."""

    wall: float
    cpu: float = 0.0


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


@dataclass(frozen=True)
class Paces:
    """Each stage alone. A loop whose validation is not known has only the first three."""

    batch_size: int
    loading: Pace
    step: float  # seconds, on a batch that is in memory
    validation_loading: Pace = Pace(0)
    validation_step: float = 0.0
    start: float = 0.0  # seconds before a fold's first steps run at their pace
    folds_at_once: int = 1  # if each device has a fold of its own


class Forecast(NamedTuple):
    loader_per_second: float
    model_per_second: float
    epoch_seconds: float
    total_seconds: float


@dataclass(frozen=True)
class Workload:
    """All that is to be done, and on what."""

    device: str  # in words
    kind: str  # "cpu", "cuda" or "xla"
    splits: list[tuple[int, int]]  # the training and the validation images of each fold
    epochs: int
    padded: bool = False  # a short batch costs as much as a whole one
    build_seconds: float = 0.0  # for the cache

    def forecast(self, paces: Paces) -> Forecast:
        size, count = paces.batch_size, math.ceil if self.padded else float
        step = self._together(paces.loading, paces.step)
        check = self._together(paces.validation_loading, paces.validation_step)
        epochs = [count(train / size) * step + count(rest / size) * check for train, rest in self.splits]
        rounds = sum(
            divmod(len(epochs), paces.folds_at_once)
        )  # an odd fold is shared, and is at worst as slow as alone
        total = self.build_seconds + sum(epoch * self.epochs + paces.start for epoch in epochs) * rounds / len(epochs)
        return Forecast(size / paces.loading.wall, size / paces.step, epochs[0], total)

    def _together(self, loading: Pace, model: float) -> float:
        """An accelerator works beside the loader. On the CPU, the two share the cores."""
        return max(loading.wall, model + (loading.cpu / machine.cores() if self.kind == "cpu" else 0))
