"""Multilabel targets that would be too large as a table of 0 and 1."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

MOST_DENSE = 2**27  # rows x labels; as float32 these are 512 MiB
BLOCK = 2**22  # cells that are made dense at a time


class LabelSets:
    """Each row's labels. Indexing by rows gives what the dense float32 table would."""

    ndim = 2

    def __init__(self, starts: np.ndarray, labels: np.ndarray, width: int) -> None:
        """Row i has `labels[starts[i] : starts[i + 1]]`, rising and without repeats."""
        self.starts, self.labels, self.width = starts, labels, width

    @classmethod
    def of_lists(cls, rows: Sequence[Sequence[int]], width: int) -> "LabelSets":
        distinct = [sorted(set(row)) for row in rows]
        labels = np.array([label for row in distinct for label in row], np.int32)
        return cls(np.cumsum([0, *map(len, distinct)]), labels, width)

    @classmethod
    def of_table(cls, targets: np.ndarray) -> "LabelSets":
        present = targets >= 0.5
        return cls(np.append(0, present.sum(axis=1).cumsum()), present.nonzero()[1].astype(np.int32), present.shape[1])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __repr__(self) -> str:
        return f"<{len(self):,} rows of {self.width:,} labels; index it by rows for an array of 0 and 1>"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, tuple):
            return self[rows[0]][..., rows[1]]
        if isinstance(rows, (int, np.integer)):
            return self[[rows]][0]
        part = self.take(rows)
        dense = np.zeros(part.shape, np.float32)
        dense[part.rows(), part.labels] = 1
        return dense

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def take(self, rows: Any) -> "LabelSets":
        first = self.starts[:-1][rows]
        sizes = self.starts[1:][rows] - first
        starts = np.append(0, sizes.cumsum())
        return LabelSets(starts, self.labels[np.repeat(first - starts[:-1], sizes) + np.arange(starts[-1])], self.width)

    def sizes(self) -> np.ndarray:
        """How many labels each row has."""
        return np.diff(self.starts)

    def counts(self) -> np.ndarray:
        """How many rows each label has."""
        return np.bincount(self.labels, minlength=self.width)

    def rows(self) -> np.ndarray:
        """The row of each entry of `labels`."""
        return np.repeat(np.arange(len(self)), self.sizes())

    def lists(self) -> list[np.ndarray]:
        return np.split(self.labels, self.starts[1:-1])

    def column(self, label: int) -> np.ndarray:
        dense = np.zeros(len(self), np.float32)
        dense[self.rows()[self.labels == label]] = 1
        return dense

    def least(self, values: np.ndarray, otherwise: int) -> np.ndarray:
        """For each row, the lowest of its labels' `values`, or `otherwise` if it has no label."""
        lowest, labelled = np.full(len(self), otherwise), self.sizes() > 0
        lowest[labelled] = np.minimum.reduceat(values[self.labels], self.starts[:-1][labelled])
        return lowest

    def blocks(self) -> Iterator[np.ndarray]:
        """The dense table, a few rows at a time."""
        step = max(1, BLOCK // self.width)
        return (self[first : first + step] for first in range(0, len(self), step))


def take(targets: np.ndarray | LabelSets, rows: Any) -> Any:
    """These rows, in the form that the targets have."""
    return targets.take(rows) if isinstance(targets, LabelSets) else targets[rows]
