"""A dataset's targets as plain classes and labels, for counting them and for spreading them over folds."""

from typing import Any

import numpy as np

from kitlib.feed.dataset import Dataset
from kitlib.feed.label_sets import LabelSets, take

NO_CLASS = -1  # of a head whose class is not known; among floats, that is NaN


def likeliest(targets: np.ndarray) -> np.ndarray:
    """Each row's class, also of soft labels: the second class's probability, or a share for each class."""
    if targets.ndim > 1:
        return targets.argmax(axis=1)
    return (targets >= 0.5).astype(np.int64) if targets.dtype.kind == "f" else targets


def of_heads(targets: np.ndarray, heads: list[list[str]]) -> np.ndarray:
    """Whether each row is of each class of each head."""
    return np.hstack([targets[:, [at]] == np.arange(len(classes)) for at, classes in enumerate(heads)])


def is_soft(data: Dataset) -> bool:
    """Whether rows of one class each give probabilities in its place."""
    return data.schema.kind.one_class and isinstance(data.targets, np.ndarray) and data.targets.dtype.kind == "f"


def plain(data: Dataset, rows: Any = slice(None)) -> Any:
    """A class for each row, or else a column for each of the schema's classes. None for masks that nobody counted."""
    if data.targets is None:
        return None if data.present is None else data.present[rows]
    targets = take(data.targets, rows)
    if data.schema.kind.heads:
        return of_heads(targets, data.schema.heads)
    return likeliest(targets) if is_soft(data) else targets


def class_counts(data: Dataset, rows: Any = slice(None)) -> np.ndarray | None:
    """The images of each class."""
    targets = plain(data, rows)
    if targets is None or isinstance(targets, LabelSets):
        return None if targets is None else targets.counts()
    return np.bincount(targets, minlength=len(data.schema.classes)) if targets.ndim == 1 else (targets > 0.5).sum(0)
