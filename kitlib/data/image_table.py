"""What was understood of the user's data: a table, and a way to get each row's image."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.data.labels import LabelSets, take
from kitlib.data.schema import Schema
from kitlib.loading.source import Masks, Source

ANY, TRAIN_ONLY, VALIDATION = 0, 1, 2


@dataclass
class ImageTable:
    """One row per image. Row i of the table is image i of the source."""

    table: pd.DataFrame  # the id column is text, and repeats where a product has several images
    source: Source
    schema: Schema
    # binary and multiclass: int64 (N,), positions in schema.classes; multilabel and regression: float32 (N, classes)
    targets: np.ndarray | LabelSets | None = None
    masks: Masks | None = None
    groups: np.ndarray | None = None  # int64 (N,): rows that must share a fold
    roles: np.ndarray | None = None  # int8 (N,): TRAIN_ONLY for external data, VALIDATION for a given val/ folder
    present: np.ndarray | None = None  # bool (N, classes): masks known not to be empty, to balance the folds
    notes: list[str] = field(default_factory=list)  # choices that were made in reading
    problems: list[str] = field(default_factory=list)
    test: Path | None = None  # test data found beside the training data
    sample: Path | None = None  # and a sample submission
    questions: pd.DataFrame | None = None  # of a long test table: the image and the target for each id of the sample
    missing: str | None = None  # "error" or "skip", for images that cannot be read; None where there is no choice
    # From a kit.Competition.
    originals: str | None = None  # what a run compares, where the source's fingerprint also covers code that may change
    submission: Callable[..., pd.DataFrame] | None = None  # of the predictions, the sample and the built-in filling

    def __len__(self) -> int:
        return len(self.table)

    @property
    def ids(self) -> pd.Series:
        return self.table[self.schema.id]


# The targets as plain classes and labels, for counting them and for spreading them over folds


def likeliest(targets: np.ndarray) -> np.ndarray:
    """Each row's class, also of soft labels: the second class's probability, or a share for each class."""
    if targets.ndim > 1:
        return targets.argmax(axis=1)
    return (targets >= 0.5).astype(np.int64) if targets.dtype.kind == "f" else targets


def of_heads(targets: np.ndarray, heads: list[list[str]]) -> np.ndarray:
    """Whether each row is of each class of each head."""
    return np.hstack([targets[:, [at]] == np.arange(len(classes)) for at, classes in enumerate(heads)])


def is_soft(data: ImageTable) -> bool:
    """Whether rows of one class each give probabilities in its place."""
    return data.schema.kind.one_class and isinstance(data.targets, np.ndarray) and data.targets.dtype.kind == "f"


def plain(data: ImageTable, rows: Any = slice(None)) -> Any:
    """A class for each row, or else a column for each of the schema's classes. None for masks that nobody counted."""
    if data.targets is None:
        return None if data.present is None else data.present[rows]
    targets = take(data.targets, rows)
    if data.schema.kind.heads:
        return of_heads(targets, data.schema.heads)
    return likeliest(targets) if is_soft(data) else targets


def class_counts(data: ImageTable, rows: Any = slice(None)) -> np.ndarray | None:
    """The images of each class."""
    targets = plain(data, rows)
    if targets is None or isinstance(targets, LabelSets):
        return None if targets is None else targets.counts()
    return np.bincount(targets, minlength=len(data.schema.classes)) if targets.ndim == 1 else (targets > 0.5).sum(0)
