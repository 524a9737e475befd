"""What a right submission is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from stand_ins.drawing import SHAPE


@dataclass
class Form:
    """What a submission's values must look like, and how nearly one row of them matches the answer (0 to 1)."""

    name: str
    fits: Callable[[list[str]], bool]
    agrees: Callable[[list[str], list[str]], float] = lambda row, answer: float(row == answer)


@dataclass
class Expected:
    answers: pd.DataFrame  # a perfect submission
    form: Form
    settings: dict = field(default_factory=dict)  # those that it needs, if it needs no recipe
    row_per_object: bool = False

    def check(self, path: Path) -> str | None:
        """The first thing that is wrong with a submission."""
        got, want = pd.read_csv(path, dtype=str, keep_default_na=False), self.answers.astype(str)
        if list(got) != list(want):
            return f"columns {list(got)[:4]}, not {list(want)[:4]}"
        ids, wanted = (frame.iloc[:, :1] for frame in (got, want))
        if self.row_per_object:
            ids, wanted = ids.drop_duplicates(), wanted.drop_duplicates()
        if ids.to_numpy().tolist() != wanted.to_numpy().tolist():
            return "other ids, or another order, than the sample's"
        for row in got.iloc[:, 1:].to_numpy().tolist():
            if not self.form.fits(row):
                return f"{','.join(row)[:30]!r} is not {self.form.name}"
        return None

    def agreement(self, path: Path) -> float:
        """How nearly a valid submission matches the answers. It means something only after enough epochs."""
        frames = pd.read_csv(path, dtype=str, keep_default_na=False), self.answers.astype(str)
        if self.row_per_object:
            frames = [frame.groupby(frame.columns[0], sort=False).agg(" ".join).reset_index() for frame in frames]
        got, want = (frame.iloc[:, 1:].to_numpy().tolist() for frame in frames)
        return float(np.mean(list(map(self.form.agrees, got, want))))


def floats(row: Sequence[str]) -> np.ndarray:
    return pd.to_numeric(pd.Series(row, dtype=object), errors="coerce").to_numpy(float)


def are_chances(row: list[str]) -> bool:
    return bool(((floats(row) >= 0) & (floats(row) <= 1)).all()) and not set(row) <= {"0", "1"}


def overlap(one: set, other: set) -> float:
    return len(one & other) / len(one | other) if one | other else 1.0


def covered(cell: str) -> set[int]:
    runs = [int(word) for word in cell.split() if word != "-"]
    return {
        pixel for start, length in zip(runs[::2], runs[1::2], strict=False) for pixel in range(start, start + length)
    }


CHANCES = Form("a probability", are_chances, lambda row, answer: (floats(row).round() == floats(answer)).mean())
SHARES = Form(
    "probabilities that sum to 1",
    lambda row: are_chances(row) and abs(floats(row).sum() - 1) < 1e-3,
    lambda row, answer: float(floats(row).argmax() == floats(answer).argmax()),
)
NUMBER = Form(
    "a number",
    lambda row: bool(np.isfinite(floats(row)).all()),
    lambda row, answer: float(np.allclose(floats(row), floats(answer), atol=15)),
)
WITH_CONFIDENCE = Form(
    "a label and its confidence",
    lambda row: len(row[0].split()) == 2 and 0 < float(row[0].split()[1]) <= 1,
    lambda row, answer: float(row[0].split()[0] == answer[0].split()[0]),  # the metric only ranks by the confidence
)


def one_of(classes: Sequence) -> Form:
    return Form("one label", lambda row: row[0] in map(str, classes))


def some_of(classes: Sequence) -> Form:
    return Form(
        "labels between spaces",
        lambda row: set(row[0].split()) <= set(map(str, classes)),
        lambda row, answer: overlap(set(row[0].split()), set(answer[0].split())),
    )


def top_five(classes: Sequence) -> Form:
    return Form(
        "five ranked labels",
        lambda row: len(set(row[0].split()) & set(map(str, classes))) == len(row[0].split()) == 5,
        lambda row, answer: float(row[0].split()[0] == answer[0]),
    )


def groups_of(count: int, name: str) -> Form:
    return Form(name, lambda row: len(row[0].split()) % count == 0 and bool(np.isfinite(floats(row[0].split())).all()))


def run_lengths(empty: str = "") -> Form:
    def fits(row: list[str]) -> bool:
        words = row[0].split()
        if not words or not all(map(str.isdigit, words)) or len(words) % 2:
            return row[0] == empty
        starts, lengths = np.array(words, int).reshape(-1, 2).T
        ends = starts + lengths
        return bool(starts[0] >= 1 and (starts[1:] >= ends[:-1]).all() and ends[-1] - 1 <= np.prod(SHAPE))

    return Form("run lengths", fits, lambda row, answer: overlap(covered(row[0]), covered(answer[0])))
