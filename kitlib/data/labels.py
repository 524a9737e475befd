"""What label cells mean: which are one class, which are no label, the order of the classes, and lists of labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.schema import are_numbers, positive_class
from kitlib.data.tables import BLANKS, listed, natural, numbers

FEW = 20  # whole numbers within this span are classes
ROUNDING = 0.03  # shares sum to 1 within this
UNSURE = -1
TRUTH = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}
MOST_DENSE = 2**27  # rows x labels; as float32 these are 512 MiB
BLOCK = 2**22  # cells that are made dense at a time


def whole(label: str) -> str:
    """3.0 is the class 3: a column with a blank in it is often saved that way."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def find_separator(cells: Sequence[str]) -> str:
    """What stands between the labels of one cell."""
    return next((mark for mark in "|;," if any(mark in cell for cell in cells)), " ")


def split_cell(cell: str, separator: str | None) -> list[str]:
    if separator is None:
        return [whole(cell)]
    labels = [label.strip(" '\"") for label in cell.removeprefix("[").removesuffix("]").split(separator)]
    return [whole(label) for label in labels if label]


def as_digits(cells: pd.Series) -> pd.Series:
    """With 1 for yes and 0 for no."""
    return cells.map({cell: TRUTH.get(str(cell).lower(), str(cell)) for cell in pd.unique(cells)})


def as_values(table: pd.DataFrame, task: str | None, where: str) -> np.ndarray:
    """Target columns as float64, with NaN where there is no value."""
    columns = []
    for name in table:
        values = numbers(as_digits(table[name]))
        if values is None or (np.isfinite(values) & (np.abs(values) > np.finfo(np.float32).max)).any():
            odd = next((cell for cell in table[name] if numbers(pd.Series([cell])) is None), table[name].iloc[0])
            raise UserError(
                f"{where}: {brief(name)} holds {brief(odd)!r}, or another cell that is not a plain number.\n"
                f"For {task}, write numbers as in 1234.5, or choose another task."
            )
        columns.append(np.where(np.isfinite(values), values, np.nan))
    return np.stack(columns, axis=1)


def are_probabilities(cells: pd.Series, least: int = 3) -> bool:
    """Whether it holds at least so many different numbers from 0 to 1, and not only those two."""
    values = numbers(cells.drop_duplicates())
    if values is None:
        return False
    values = np.unique(values[np.isfinite(values)])
    return bool(len(values) >= least and values[0] >= 0 and values[-1] <= 1 and (values % 1).any())


def sum_to_one(values: np.ndarray) -> bool:
    return bool((np.abs(values.sum(axis=1) - 1) <= ROUNDING).all())


class Vocabulary:
    """What the user's `classes`, the sample submission and the classes that a run has stored say about the labels.

    Labels that differ only in case, spacing or Unicode form are one class, and N/A is none, unless they are named.
    """

    def __init__(self, stated: Sequence[str], sample: pd.DataFrame, stored_classes: Sequence[str] = ()) -> None:
        self.stated, self.sample, self.stored = list(stated), sample, list(stored_classes)
        self.headings = list(sample.columns[1:]) if sample.shape[1] > 2 else []  # which may be a column for each class
        named = set(self.stored) or set(map(_composed, [*stated, *self.headings]))
        self.named = Counter(map(_folded, named))
        apart = sorted(label for label in named if self.named[_folded(label)] > 1)  # such as a beside A
        self.apart = {_composed(label): label for label in apart} | {label: label for label in apart}

    def key(self, label: str) -> str:
        """What the spellings of one class have in common."""
        label = whole(label)
        return self.apart.get(label) or self.apart.get(_composed(label)) or _folded(label)

    def missing(self, cells: Iterable[str]) -> set[str]:
        """Those of a column's distinct cells that say, as N/A does, that there is no label."""
        cells = set(cells)
        marks = BLANKS - {"", "none"} - set(self.named)
        if "+" in cells:
            marks -= {"-", "--"}
        return {cell for cell in cells if cell.casefold() in marks}

    def classes(self, counts: Mapping[str, int], column: str, where: str, one_class: bool) -> tuple[list[str], bool]:
        """The classes, from the number of rows of each label, and whether their order means something."""
        names: dict[str, str] = {}  # by key: as the sample spells it, or else as most rows do
        for label in sorted(counts, key=lambda label: -counts[label]):
            names.setdefault(self.key(label), label)
        if self.stored and names.keys() == set(map(self.key, self.stored)):
            return self.stored, False  # whether they are in order is stored too
        cells = list(pd.unique(self.sample.iloc[:, 1:4].to_numpy().ravel()))
        for label in reversed([*self.headings, *cells, *re.split(r"[ |;,]", " ".join(cells))]):
            if self.key(label) in names:
                names[self.key(label)] = whole(label)

        if self.stated:
            others = sorted(names[key] for key in names.keys() - set(map(self.key, self.stated)))
            if others:
                raise UserError(
                    f"{where}: {brief(column)} holds {listed(others, 8)}, and `classes` has only "
                    f"{listed(self.stated, 8)}.\nAdd what is missing to `classes`, or mend the labels."
                )
            return [names.get(self.key(label), whole(label)) for label in self.stated], True
        letters = [self.key(label) for label in counts if len(label) == 1]
        if len(letters) - len(set(letters)) >= 3:  # an alphabet, and not slips of the hand
            raise UserError(
                f"{where}: {brief(column)} has letters in both cases. Are a and A one class or two?\n"
                f"For two, set classes={sorted(counts)}. For one, list each letter only once."
            )
        order = sorted(names.values(), key=lambda name: natural(_composed(name)))
        if one_class and len(order) == 2 and not are_numbers(order):
            last = positive_class(order, column, list(self.sample.columns[1:]))
            if last is not None:
                return [order[1 - last], order[last]], True
        return order, False


def _composed(label: str) -> str:
    """The same for an accented letter and for that letter followed by its accent, as macOS names folders."""
    return unicodedata.normalize("NFC", label)


def _folded(label: str) -> str:
    visible = _composed(label).casefold().replace("\N{ZERO WIDTH SPACE}", "")
    return " ".join(re.sub(r"(?<=[a-z])[_-](?=[a-z])", " ", visible).split())  # sea_lion is sea lion


class LabelSets:
    """Each row's labels, where a table of 0 and 1 would be too large. Indexing gives that table's float32 rows."""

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
        dense[np.arange(len(part)).repeat(part.sizes()), part.labels] = 1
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

    def lists(self) -> list[np.ndarray]:
        return np.split(self.labels, self.starts[1:-1])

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
