"""What was understood of the user's data: a table, and a way to get each row's picture."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.feed.kinds import Kind, kind_of
from kitlib.feed.label_sets import LabelSets
from kitlib.loading.source import Masks, Source

RLE_ORDERS = ("columns", "rows")
MASK_CLASSES = ("each", "one")
ANY, TRAIN_ONLY, VALIDATION = 0, 1, 2
# The rules by which files become pixels and targets. A run keeps to those that it began under.
FIRST_RULES, SECOND_RULES, RULES = 1, 2, 3


@dataclass
class Schema:
    """What is predicted. A run stores it as JSON, so that the class order is the same in prediction."""

    task: str | None  # one of TASKS; None without labels
    id: str  # the id column of the table
    targets: list[str] = field(default_factory=list)  # the target columns
    classes: list[str] = field(default_factory=list)  # in output order; for regression, the target columns
    separator: str | None = None  # between several labels in one cell
    suffixed: bool = True  # whether ids end in the file's extension
    rules: int = RULES
    array_files: bool = False  # whether a .npy file holds one picture, not a whole split
    # Segmentation.
    void: bool = False  # whether masks have a last plane, after those of the classes, for pixels that are not labelled
    rle_order: str = "columns"  # one of RLE_ORDERS
    rle_relative: bool = False  # whether each run's start counts from the end of the last
    rle_empty: str = ""  # the cell of an empty mask
    row_per_object: bool = False  # in the submission
    heads: list[list[str]] = field(default_factory=list)  # the classes of each target column, where each has its own
    ordered: bool = False  # whether the order of the classes is known: from `classes`, or from a column's name

    @property
    def kind(self) -> Kind:
        return kind_of(self.task)


@dataclass
class Dataset:
    """One row per picture. Row i of the table is picture i of the source."""

    table: pd.DataFrame  # the id column is text, and repeats where a product has several pictures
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
    missing: str | None = None  # "error" or "skip", for pictures that cannot be read; None where there is no choice
    # From a kit.Competition.
    originals: str | None = None  # what a run compares, where the source's fingerprint also covers code that may change
    submission: Callable[..., pd.DataFrame] | None = None  # of the predictions, the sample and the built-in filling

    def __len__(self) -> int:
        return len(self.table)

    @property
    def ids(self) -> pd.Series:
        return self.table[self.schema.id]
