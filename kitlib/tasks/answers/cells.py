"""What a sample holds where the answers go, and so which form it wants them in."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.tasks.metrics import ranked

PROBE = 100  # rows that show how cells of several words are made
_FRACTION = re.compile(r"\d*\.\d+(e-\d+)?|\d+\.")


class Ranking(NamedTuple):
    """The likeliest classes in one cell, the best first."""

    length: int
    separator: str = " "
    entry: str = "{label}"  # or with {confidence} before or after it

    @property
    def name(self) -> str:
        """Of its column in a task's table."""
        return f"top_{self.length}" + "_with_confidence" * (self.entry != "{label}")

    def cells(self, chances: np.ndarray, classes: Sequence[str]) -> list[str]:
        def entry(row: np.ndarray, at: int) -> str:
            label = classes[at].replace(" ", "_") if self.separator == " " else classes[at]
            return self.entry.format(label=label, confidence=np.format_float_positional(row[at], trim="0"))

        rows = zip(chances, ranked(chances, self.length), strict=True)
        return [self.separator.join(entry(row, at) for at in best) for row, best in rows]


class Cells:
    """Some columns of the sample that is called `where`."""

    def __init__(self, frame: pd.DataFrame, where: str) -> None:
        self.frame, self.where = frame, where

    @cached_property
    def _numbers(self) -> pd.Series:
        """Each different cell as a number, or NaN, under its text."""
        distinct = pd.unique(self.frame.to_numpy().ravel())
        return pd.to_numeric(pd.Series(distinct, distinct), errors="coerce")

    @property
    def has_words(self) -> bool:
        return bool(self._numbers.drop("", errors="ignore").isna().any())

    @property
    def has_fractions(self) -> bool:
        return bool((self._numbers % 1 > 0).any())

    @property
    def all_numbers(self) -> bool:
        return bool(self._numbers.notna().all())

    def compounds(self, classes: Sequence[str] = ()) -> list[str]:
        """The cells of several words that are no class's name, the longest first."""
        cells = pd.unique(self.frame.head(PROBE).to_numpy().ravel())
        several = [cell for cell in cells if len(split(cell)[0]) > 1 and not re.fullmatch(r"-?\d+,\d+", cell)]
        names = set(map(str.casefold, classes)) if several else set()
        return sorted((cell for cell in several if cell.casefold() not in names), key=lambda cell: -len(split(cell)[0]))

    def ranking(self, classes: Sequence[str], count: int = 0) -> Ranking | None:
        """The ranking that the cells show, or else one of the `count` labels that the metric scores."""
        shown = next((_ranking(cell, classes) for cell in self.compounds(classes)), None)
        if shown and shown.entry != "{label}":
            return shown
        return shown._replace(length=max(shown.length, count)) if shown else Ranking(count) if count else None

    def refusal(self, cell: str, offered: str, fix: str = "") -> UserError:
        return UserError(
            f"{self.where} has cells such as {brief(cell)!r}, and this run can only write {offered}.\n{fix}"
            "To write another form, define submission(predictions, sample) in a kit.Competition (docs/submissions.md)."
        )


def split(cell: str) -> tuple[list[str], str]:
    """A cell's words, and what stands between them."""
    mark = re.search(r"[|;,] ?", cell)
    return (cell.split(mark[0]), mark[0]) if mark else (cell.split(), " ")


def strangers(words: Sequence[str], classes: Sequence[str]) -> list[str]:
    """The words that name no class. Between spaces, a name has underscores for its own."""
    names = {*classes, *(name.replace(" ", "_") for name in classes)}
    return [word for word in words if word not in names]


def are_plain(words: Sequence[str]) -> bool:
    """Whether they could be labels, unlike a confidence, a coordinate or a piece of JSON."""
    return all(re.fullmatch(r"[\w ./'-]+", word) and not _FRACTION.fullmatch(word) for word in words)


def _ranking(cell: str, classes: Sequence[str]) -> Ranking | None:
    words, separator = split(cell)
    unknown, entry = set(strangers(words, classes)), "{label}"
    fractions = [word in unknown and bool(_FRACTION.fullmatch(word)) for word in words]
    if fractions in ([False, True] * (len(words) // 2), [True, False] * (len(words) // 2)):
        entry = separator.join(["{label}", "{confidence}"][:: 1 if fractions[1] else -1])
        words = [word for word, fraction in zip(words, fractions, strict=True) if not fraction]
    # A sample may show classes that the training data lacks. Numbers and codes are known by their length.
    lengths = {len(name) for name in classes if re.search(r"\d", name)}
    odd = [word for word in words if word in unknown and not (len(word) in lengths and re.search(r"\d", word))]
    repeats = 1 < len(set(words)) < len(words)  # as in the box 14 1 0 0 1 1
    if repeats or not are_plain([word for word in words if word in unknown]):
        return None
    return Ranking(len(words), separator, entry) if 2 * len(odd) < len(words) or len(words) == 1 else None
