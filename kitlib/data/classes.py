"""Which cells of a label column are one class, which are no label, and the order of the classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import naming
from kitlib.data.schema import FIRST_RULES, SECOND_RULES
from kitlib.data.tables import BLANKS, listed, natural, numbers, stray

_TRUTH = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}
ALPHABET = 3  # so many single letters in both cases may be an alphabet, and not slips of the hand


@dataclass
class Classes:
    names: list[str]
    position: dict[str, int]  # of each label, in any of its spellings
    ordered: bool  # whether the order means something


class Vocabulary:
    """What the user's `classes` and the sample submission say about the labels."""

    def __init__(self, stated: Sequence[str], sample: pd.DataFrame, rules: int) -> None:
        self.stated, self.sample, self.rules = list(stated), sample, rules
        self.headings = list(sample.columns[1:]) if sample.shape[1] > 2 else []  # which may be a column for each class
        named = set(map(_composed, [*stated, *self.headings]))
        self.named = Counter(map(_folded, named))
        self.apart = {label for label in named if self.named[_folded(label)] > 1}  # such as a beside A

    def key(self, label: str) -> str:
        """What the spellings of one class have in common. A stored run keeps apart what it began with apart."""
        label = whole(label)
        if self.rules == FIRST_RULES:
            return label
        label = _composed(label)
        return label if self.rules == SECOND_RULES or label in self.apart else _folded(label)

    def missing(self, cells: Iterable[str]) -> set[str]:
        """Those of a column's distinct cells that say, as N/A does, that there is no label."""
        if self.rules <= SECOND_RULES:
            return set()
        cells = set(cells)
        marks = BLANKS - {"", "none"} - set(self.named)
        if "+" in cells:
            marks -= {"-", "--"}
        return {cell for cell in cells if cell.casefold() in marks}

    def classes(self, labels: Sequence[str], column: str, where: str, positive: bool = False) -> Classes:
        """The classes of the distinct `labels`, each in the sample's spelling or else in the first one given.

        With `positive`, of two classes the one that the name of a column asks for comes last.
        """
        self._ask_about_alphabet(labels, column, where)
        keys = {label: self.key(label) for label in labels}
        names: dict[str, str] = {}
        for label in labels:
            names.setdefault(keys[label], label)
        for label in reversed(self._in_sample()):
            if self.key(label) in names:
                names[self.key(label)] = label

        ordered = bool(self.stated)
        if self.stated:
            order = list(map(self.key, self.stated))
            self._require_stated([names[key] for key in names.keys() - set(order)], column, where)
            names = dict(zip(order, map(whole, self.stated), strict=True)) | names
        else:
            as_sorted = str if self.rules == FIRST_RULES else _composed
            order = sorted(names, key=lambda key: natural(as_sorted(names[key])))
            last = self._positive([names[key] for key in order], column) if positive else None
            if last is not None:
                order, ordered = [order[1 - last], order[last]], True
        position = {key: at for at, key in enumerate(order)}
        return Classes([names[key] for key in order], {label: position[keys[label]] for label in labels}, ordered)

    def columns_in_order(self, columns: list[str], where: str) -> list[str]:
        """Where each class has a column of its own."""
        if not self.stated:
            return columns
        by_key = {self.key(name): name for name in columns}
        if set(by_key) != set(map(self.key, self.stated)):
            raise UserError(
                f"{where}: the target columns are {listed(columns, 8)}, and `classes` has {listed(self.stated, 8)}.\n"
                "Name the same in both, or leave `classes` out."
            )
        return [by_key[self.key(label)] for label in self.stated]

    def _in_sample(self) -> list[str]:
        cells = list(pd.unique(self.sample.iloc[:, 1:4].to_numpy().ravel()))
        parts = [part for cell in cells for part in re.split(r"[ |;,]", cell)]
        return list(dict.fromkeys(map(whole, [*self.headings, *cells, *parts])))

    def _positive(self, names: list[str], column: str) -> int | None:
        if self.rules <= SECOND_RULES or len(names) != 2 or naming.are_numbers(names):
            return None
        return naming.positive_class(names, column, list(self.sample.columns[1:]))

    def _require_stated(self, others: list[str], column: str, where: str) -> None:
        if others:
            raise UserError(
                f"{where}: {brief(column)} holds {listed(sorted(others), 8)}, and `classes` has only "
                f"{listed(self.stated, 8)}.\nAdd what is missing to `classes`, or mend the labels."
            )

    def _ask_about_alphabet(self, labels: Sequence[str], column: str, where: str) -> None:
        letters = {label for label in labels if len(label) == 1}
        both = sorted(small for small in letters if small.islower() and small.upper() in letters)
        merged = [small for small in both if self.key(small) == self.key(small.upper())]
        if len(merged) >= ALPHABET and not self.stated:
            raise UserError(
                f"{where}: {brief(column)} has letters in both cases, such as {merged[0]} and {merged[0].upper()}. "
                "Are those one class or two?\n"
                f"For two, set classes={sorted(labels)}. For one, list each letter only once."
            )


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
    return cells.map({cell: _TRUTH.get(str(cell).lower(), str(cell)) for cell in pd.unique(cells)})


def as_values(table: pd.DataFrame, task: str | None, where: str) -> np.ndarray:
    """Target columns as float64, with NaN where there is no value."""
    return np.stack([_column_values(as_digits(table[name]), task, where) for name in table], axis=1)


def are_probabilities(cells: pd.Series, least: int = 3) -> bool:
    """Whether it holds at least so many different numbers from 0 to 1, and not only those two."""
    values = numbers(cells.drop_duplicates())
    if values is None:
        return False
    values = np.unique(values[np.isfinite(values)])
    return bool(len(values) >= least and values[0] >= 0 and values[-1] <= 1 and (values % 1).any())


def _column_values(cells: pd.Series, task: str | None, where: str) -> np.ndarray:
    values = numbers(cells)
    if values is None:
        odd = stray(cells) or next((cell for cell in cells if numbers(pd.Series([cell])) is None), cells.iloc[0])
        raise UserError(
            f"{where}: {brief(cells.name)} holds {brief(odd)!r}, which is not a plain number.\n"
            f"For {task}, write numbers as in 1234.5, or choose another task."
        )
    values = np.where(np.isfinite(values), values, np.nan)
    if (np.abs(values) > np.finfo(np.float32).max).any():
        largest = cells.iloc[int(np.nanargmax(np.abs(values)))]
        raise UserError(
            f"{where}: {brief(cells.name)} holds {brief(largest)!r}, which is too large to train on.\n"
            "Mend it, or scale the column down."
        )
    return values


def _composed(label: str) -> str:
    """The same for an accented letter and for that letter followed by its accent, as macOS names folders."""
    return unicodedata.normalize("NFC", label)


def _folded(label: str) -> str:
    return " ".join(label.casefold().split())
