"""What goes into a sample's cells. The cells that it comes with show the form: a number, a label, a list, a ranking."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kitlib import metric_names
from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.base.report import warn
from kitlib.data import naming
from kitlib.data.schema import SECOND_RULES
from kitlib.data.tables import listed, read_table
from kitlib.tasks.classification import Binary, Classification, Multilabel, Ranking
from kitlib.tasks.regression import Regression
from kitlib.tasks.segmentation import Segmentation
from kitlib.tasks.task import Task

PROBE = 100  # rows that show how cells of several words are made
_FRACTION = re.compile(r"\d*\.\d+(e-\d+)?|\d+\.")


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
        several = [cell for cell in cells if len(_split(cell)[0]) > 1 and not re.fullmatch(r"-?\d+,\d+", cell)]
        names = set(map(str.casefold, classes)) if several else set()
        return sorted(
            (cell for cell in several if cell.casefold() not in names), key=lambda cell: -len(_split(cell)[0])
        )

    def ranking(self, classes: Sequence[str], count: int = 0) -> Ranking | None:
        """The ranking that the cells show, or else one of the `count` labels that the metric scores."""
        longest = self.compounds(classes)[:1]
        shown = _shown_ranking(longest[0], classes) if longest else None
        if shown is None:
            return Ranking(count) if count else None
        return shown if shown.has_confidences else shown._replace(length=max(shown.length, count))

    def refusal(self, cell: str, offered: str, fix: str = "") -> UserError:
        return UserError(
            f"{self.where} has cells such as {brief(cell)!r}, and this run can only write {offered}.\n{fix}"
            "To write another form, define submission(predictions, sample) in a kit.Competition (docs/data.md)."
        )


def by_class(task: Task, table: pd.DataFrame, cells: Cells) -> np.ndarray:
    """From the task's table, a column for each class. `cells` are what the sample holds where they go."""
    for cell in cells.compounds():
        if not any(map(str.isdigit, cell)):
            continue
        if not isinstance(task, Segmentation):
            raise cells.refusal(cell, "one number in a cell")
        if not re.fullmatch(r"[\d -]+", cell):
            raise cells.refusal(cell, "run lengths such as '1 3 10 5'")
    values = _class_values(task, table)
    if isinstance(task, Multilabel) and _wants_labels(task, cells):
        return task.decide(values).astype(np.int64)
    if isinstance(task, Regression) and _wants_labels(task, cells):
        return task.decide(values)
    return values


def one_cell(task: Task, table: pd.DataFrame, cells: Cells) -> Any:
    """Each image's whole answer, or None if one cell cannot hold it."""
    ranking = ranking_for(task, cells)
    if ranking:
        return _ranked(task, table, cells, ranking)
    if isinstance(task, Multilabel) and (len(task.classes) > 1 or task.schema.separator):
        return _labels_that_apply(task, table, cells)
    if not task.schema.kind.one_class:
        return by_class(task, table, cells)[:, 0] if len(task.classes) == 1 else None
    _require_one_label(task, cells)
    if isinstance(task, Binary):
        return _yes_or_no(task, table, cells, _wants_labels(task, cells))
    if len(task.classes) == 2 and _wants_probabilities(task, cells):
        return _yes_or_no(task, table, cells, wants_labels=False)
    _check_room_for_labels(task, cells)
    return table["prediction"]


def ranking_for(task: Task, cells: Cells) -> Ranking | None:
    """Without a metric of ranks, a multilabel task's several labels in a cell are just those that apply."""
    if not isinstance(task, Classification) or (isinstance(task, Multilabel) and not task.ranks):
        return None
    return cells.ranking(task.classes, task.ranks)


def ranks_in_sample(path: Location, classes: list[str]) -> int:
    """How many labels a sample ranks without confidences. Otherwise 0."""
    try:
        ranking = Cells(read_table(str(path), rows=PROBE).iloc[:, 1:2], str(path)).ranking(classes)
    except UserError:  # the check of the submission says what is wrong with it
        return 0
    return ranking.length if ranking and not ranking.has_confidences else 0


def which_is_positive(cause: str, classes: list[str]) -> UserError:
    first, second = classes
    return UserError(
        f"{cause}, and nothing says whether {brief(first)!r} or {brief(second)!r} is the positive one, the 1.\n"
        f"Put that one last: classes={[second, first]} or classes={[first, second]}. Or write the labels as 0 and 1."
    )


def _class_values(task: Task, table: pd.DataFrame) -> np.ndarray:
    values = table.iloc[:, -task.width :].to_numpy()
    return np.hstack([1 - values, values]) if isinstance(task, Binary) else values


def _wants_labels(task: Task, cells: Cells) -> bool:
    """A sample full of zeros could mean either, and then the metric decides. One with 0.5 in it wants numbers."""
    return metric_names.on_labels(task.fitted["metric"]) and not cells.has_fractions


def _wants_probabilities(task: Task, cells: Cells) -> bool:
    return cells.has_fractions and not _classes(task).has_fractions


def _yes_or_no(task: Task, table: pd.DataFrame, cells: Cells, wants_labels: bool) -> Any:
    """The probability of the class that the column asks for, or the label."""
    labels = table["prediction"]
    if cells.has_words or (wants_labels and not cells.all_numbers):
        return labels
    asked = _asked_class(task, cells)
    if not wants_labels:
        return table.iloc[:, -1] if asked == 1 else 1 - table.iloc[:, -1]
    if _classes(task).has_words:
        return (labels == task.classes[asked]).astype(int)
    if asked != naming.yes_of(task.classes) and _named_class(task, cells) is not None:  # not_cancer, of 0 and 1
        return (labels == task.classes[asked]).astype(int)
    return labels


def _named_class(task: Task, cells: Cells) -> int | None:
    target = task.schema.targets[0] if task.schema.targets else ""
    return naming.named_class(cells.frame.columns[0], task.classes, target)


def _asked_class(task: Task, cells: Cells) -> int:
    """Of two classes, the position of the one for which a 1 stands in this column."""
    named, yes = _named_class(task, cells), naming.yes_of(task.classes)
    if named is not None:
        return named
    if task.schema.ordered:
        return 1
    if yes is not None:
        return yes
    if task.schema.rules > SECOND_RULES:
        raise which_is_positive(f"{cells.where} asks for a number in {brief(cells.frame.columns[0])!r}", task.classes)
    warn(f"{_holds_numbers(task, cells)}. In the submission, 1 stands for {brief(task.classes[1])!r}.")
    return 1


def _labels_that_apply(task: Task, table: pd.DataFrame, cells: Cells) -> Any:
    """Apart as in the sample, or else as in the training table."""
    separator = task.schema.separator or " "
    for cell in cells.compounds(task.classes):
        words, mark = _split(cell)
        unknown = _strangers(words, task.classes)
        if not _are_plain(unknown):
            raise cells.refusal(cell, "the labels that apply")
        if not unknown:
            separator = mark
    _check_room_for_labels(task, cells)
    return table["prediction"].str.replace(task.schema.separator or "|", separator)


def _ranked(task: Task, table: pd.DataFrame, cells: Cells, ranking: Ranking) -> Any:
    for cell in cells.compounds(task.classes)[:1]:
        labels = [word for word in _strangers(_split(cell)[0], task.classes) if _are_plain([word])]
        if labels:
            warn(f"{cells.where} ranks {listed(labels, 4)}, which no training image has. The run never predicts that.")
    return ranking.cells(_class_values(task, table), task.classes) if task.each_class else table[ranking.name]


def _require_one_label(task: Task, cells: Cells) -> None:
    """Where classes have spaces in their names, a few more words are taken for one that the training data lacks."""
    for cell in cells.compounds(task.classes):
        if any(map(str.isdigit, cell)) or not any(" " in name for name in task.classes):
            fix = f'If these stand for ranked labels, set metric="map@{len(_split(cell)[0])}". '
            raise cells.refusal(cell, "a label, ranked labels, or labels with confidences", fix)


def _check_room_for_labels(task: Task, cells: Cells) -> None:
    """Whole numbers may only hold the place of a word. Fractions ask for something else than a label."""
    if _wants_probabilities(task, cells) and task.schema.rules > SECOND_RULES:
        raise UserError(
            f"{_holds_numbers(task, cells)}: a label does not fit there.\n"
            'Set `target` to what the sample asks for, task="regression" for an amount, or test=False.'
        )
    if _wants_probabilities(task, cells) or (_classes(task).has_words and cells.all_numbers):
        warn(f"{_holds_numbers(task, cells)}. The submission holds labels there: check it.")


def _holds_numbers(task: Task, cells: Cells) -> str:
    column = brief(cells.frame.columns[0])
    return f"{cells.where} holds numbers in {column!r}, and the classes are {listed(task.classes, 4)}"


def _classes(task: Task) -> Cells:
    return Cells(pd.DataFrame(task.classes), "")


def _split(cell: str) -> tuple[list[str], str]:
    """A cell's words, and what stands between them."""
    mark = re.search(r"[|;,] ?", cell)
    return (cell.split(mark[0]), mark[0]) if mark else (cell.split(), " ")


def _strangers(words: Sequence[str], classes: Sequence[str]) -> list[str]:
    """The words that name no class. Between spaces, a name has underscores for its own."""
    names = {*classes, *(name.replace(" ", "_") for name in classes)}
    return [word for word in words if word not in names]


def _are_plain(words: Sequence[str]) -> bool:
    """Whether they could be labels, unlike a confidence, a coordinate or a piece of JSON."""
    return all(re.fullmatch(r"[\w ./'-]+", word) and not _FRACTION.fullmatch(word) for word in words)


def _shown_ranking(cell: str, classes: Sequence[str]) -> Ranking | None:
    words, separator = _split(cell)
    unknown, entry = set(_strangers(words, classes)), "{label}"
    fractions = [word in unknown and bool(_FRACTION.fullmatch(word)) for word in words]
    if fractions in ([False, True] * (len(words) // 2), [True, False] * (len(words) // 2)):
        entry = separator.join(["{label}", "{confidence}"][:: 1 if fractions[1] else -1])
        words = [word for word, fraction in zip(words, fractions, strict=True) if not fraction]
    # A sample may show classes that the training data lacks. Numbers and codes are known by their length.
    lengths = {len(name) for name in classes if re.search(r"\d", name)}
    odd = [word for word in words if word in unknown and not (len(word) in lengths and re.search(r"\d", word))]
    repeats = 1 < len(set(words)) < len(words)  # as in the box 14 1 0 0 1 1
    if repeats or not _are_plain([word for word in words if word in unknown]):
        return None
    return Ranking(len(words), separator, entry) if 2 * len(odd) < len(words) or len(words) == 1 else None
