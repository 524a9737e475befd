"""The one way to a submission: each run yields chunks of predictions, and a mean, a tuner and a writer follow."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch

from kitlib.base.errors import UserError, brief
from kitlib.base.report import say
from kitlib.data.image_table import ImageTable
from kitlib.data.tables import Sample
from kitlib.tasks.submission import as_submitted, task_for, write_submission
from kitlib.tasks.task import Task
from kitlib.tasks.thresholds import Tuning, tuner_for
from kitlib.training.experiment import averaging_groups
from kitlib.training.predictions import Raw

CHUNK_NUMBERS = 2**22  # that are taken from stored predictions at a time
MOST_CLASSES = 10_000  # whose probabilities a Competition's `submission` is given; more do not fit in memory


class Groups:
    """The test rows that share one answer: the images of a product, or of one `average_by`. Mostly a row each."""

    def __init__(self, test: ImageTable, average_by: str | None) -> None:
        shared = averaging_groups(test, average_by)
        self.ids = test.ids
        self.of_row = np.arange(len(test)) if shared is None else shared
        self.count = int(self.of_row.max()) + 1
        first = ~test.ids.duplicated().to_numpy()
        self.unique_ids, self.of_id = test.ids[first], self.of_row[first]

    def of_other_rows(self, ids: pd.Series, run: str) -> np.ndarray:
        """The group of each test row as another run lists them, or -1 for a row that is not asked for."""
        if ids.equals(self.ids):
            return self.of_row
        absent = self.unique_ids[~self.unique_ids.isin(ids)]
        if len(absent):
            raise UserError(
                f"The run {run!r} has no prediction for {len(absent):,} of the {len(self.unique_ids):,} test ids "
                f"(first: {brief(absent.iloc[0])}).\nCombine only runs whose recipes list the same test rows."
            )
        places = pd.Index(self.unique_ids).get_indexer(pd.Index(ids))
        return np.where(places < 0, -1, self.of_id[places])

    def with_ids(self, table: pd.DataFrame) -> pd.DataFrame:
        """From one row a group to one row an id."""
        table = table.iloc[self.of_id].reset_index(drop=True)
        table.insert(0, self.ids.name, self.unique_ids.to_numpy(), allow_duplicates=True)
        return table


class Chunk(NamedTuple):
    """The predictions for some groups that follow each other."""

    values: np.ndarray  # NaN for a group that has no readable image
    sizes: Sequence[tuple[int, int]] | None  # at which masks are submitted


class Stream(Protocol):
    """One run's predictions, group after group."""

    def next_stop(self, start: int) -> int:
        """Where a chunk that begins at this group should end at the latest."""

    def take(self, start: int, stop: int) -> Chunk: ...


class StoredStream:
    """From the predictions that a run has kept."""

    def __init__(self, raw: Raw, groups: Groups) -> None:
        first_ids = groups.ids.iloc[np.unique(groups.of_row, return_index=True)[1]]
        self.raw, self.places = raw, pd.Index(raw.ids).get_indexer(pd.Index(first_ids))

    def next_stop(self, start: int) -> int:
        if self.raw.masks is not None:
            return start + 1
        return start + max(CHUNK_NUMBERS // self.raw.values.shape[1], 1)

    def take(self, start: int, stop: int) -> Chunk:
        places = self.places[start:stop]
        return Chunk(self.raw.take(places), self.raw.sizes(places))


def chunks(streams: Sequence[Stream], count: int, start: int = 0) -> Iterator[list[Chunk]]:
    """A chunk from each stream, all for the same groups, until there are `count` of those."""
    while start < count:
        stop = min(count, *(stream.next_stop(start) for stream in streams))
        yield [stream.take(start, stop) for stream in streams]
        start = stop


def weighted_mean(weights: Sequence[float] | np.ndarray, predictions: Sequence[np.ndarray]) -> np.ndarray:
    """The weights sum to 1. Masks are brought to the size of the largest."""
    largest = max(own.shape[2:] for own in predictions)
    parts = (weight * resized(own, largest) for weight, own in zip(weights, predictions, strict=True))
    return np.asarray(sum(parts))


def resized(masks: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    if masks.shape[2:] == size:
        return masks
    return torch.nn.functional.interpolate(torch.tensor(masks), size, mode="bilinear").numpy()


class Writer:
    """Turns chunks into answers as they come, so that only those are held, and writes them in the sample's form.

    Nobody can mend a hidden test set, so a group with no readable image gets the mean of the others, or an empty mask.
    """

    def __init__(self, task: Task, test: ImageTable, groups: Groups, tuning: Tuning | None = None) -> None:
        self.test, self.groups, self.tuning = test, groups, tuning
        self.sample = Sample.read(test.sample, test.questions)
        if test.submission and task.width <= MOST_CLASSES:
            self.task = copy.copy(task)
            self.task.each_class = True
        else:
            self.task = task_for(task, test.schema, test.ids, self.sample)
        self.tables: list[dict[str, list[Any]]] = []
        self.done = 0  # groups
        self.waiting: list[int] = []  # the groups that get the fallback
        self.total, self.count = np.zeros(1), 0  # of the other groups' predictions

    def add(self, chunk: Chunk) -> None:
        unreadable = np.isnan(chunk.values.reshape(len(chunk.values), -1)[:, 0])
        self.waiting += (self.done + np.flatnonzero(unreadable)).tolist()
        if chunk.values.ndim == 2:
            self.total = self.total + chunk.values[~unreadable].sum(axis=0, dtype=np.float64)
            self.count += int((~unreadable).sum())
        self.tables.append(self._answers(np.nan_to_num(chunk.values), chunk.sizes))
        self.done += len(chunk.values)

    def fallback(self) -> np.ndarray:
        """As a batch of one."""
        if not self.count:
            return self.task.blank()
        return (self.total / self.count)[None].astype(np.float32)

    def write(self, out: Path) -> None:
        columns = {name: [cell for part in self.tables for cell in part[name]] for name in self.tables[0]}
        if self.waiting:
            for name, (cell,) in self._answers(self.fallback()).items():
                for group in self.waiting:
                    columns[name][group] = cell
        write_submission(out, self.submission(pd.DataFrame(columns)))
        form = f", in the form of {self.test.sample}" if self.test.sample and not self.test.submission else ""
        say(f"Wrote {out}{form}.")

    def submission(self, table: pd.DataFrame) -> pd.DataFrame:
        """From `task.table` with a row for each group."""
        table = self.task.answered(self.groups.with_ids(table))
        if self.test.submission:
            return self.test.submission(table, self.sample, self._filled)
        return self._filled(table, self.sample)

    def _filled(self, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
        return as_submitted(self.task, self.test.schema, table, sample)

    def _answers(self, values: np.ndarray, sizes: Sequence[tuple[int, int]] | None = None) -> dict[Any, list[Any]]:
        tuner = tuner_for(self.task) if self.tuning else None
        if tuner and self.tuning:
            values = tuner.apply(values, self.tuning)
        return self.task.table(values, sizes).to_dict("list")

    def restore(self, tables: list[dict[str, list[Any]]], fallback: dict[str, Any]) -> bool:
        """Go on from an earlier session's answers, unless they were made for a sample that needs other columns."""
        if tables and list(tables[0]) != list(self._answers(self.task.blank())):
            return False
        self.tables = tables
        self.done = sum(len(next(iter(part.values()))) for part in tables)
        self.waiting, self.total, self.count = fallback["waiting"], fallback["total"], fallback["count"]
        return True
