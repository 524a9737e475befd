"""An image's classes in one cell of a sample: a label, a list of them, or a ranking."""

import contextlib
from typing import Any

import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.base.report import warn
from kitlib.data import naming
from kitlib.data.dataset import FIRST_RULES, SECOND_RULES, Schema
from kitlib.data.tables import listed, read_table
from kitlib.metric_names import MOST_RANKS
from kitlib.tasks.answers.cells import PROBE, Cells, Ranking, are_plain, split, strangers
from kitlib.tasks.contract import Task


def one_class(task: Task, table: pd.DataFrame, cells: Cells) -> Any:
    if len(task.classes) == 2 and cells.has_fractions and not _classes(task).has_fractions:
        return yes_or_no(task, table, cells, wants_labels=False)
    _require_one_label(task, cells)
    _warn_of_numbers(task, cells)
    return table["prediction"]


def yes_or_no(task: Task, table: pd.DataFrame, cells: Cells, wants_labels: bool) -> Any:
    """The probability of the class that the column asks for, or the label."""
    _require_one_label(task, cells)
    labels, in_words = table["prediction"], _classes(task).has_words
    if cells.has_words or (wants_labels and not cells.all_numbers):
        return labels
    asked = _asked_class(task, cells)
    if not wants_labels:
        return table.iloc[:, -1] if asked == 1 else 1 - table.iloc[:, -1]
    return (labels == task.classes[asked]).astype(int) if in_words or asked == 0 else labels


def _asked_class(task: Task, cells: Cells) -> int:
    """Of two classes, the position of the one for which a 1 stands in this column."""
    schema, column = task.schema, cells.frame.columns[0]
    named = naming.named_class(column, task.classes, schema.targets[0] if schema.targets else "")
    if named is not None:
        return named
    yes = naming.yes_of(task.classes)
    if schema.ordered or yes is not None:
        return 1 if schema.ordered or yes is None else yes
    if schema.rules > SECOND_RULES:
        raise which_is_positive(f"{cells.where} asks for a number in {brief(column)!r}", task.classes)
    warn(f"{_holds_numbers(task, cells)}. In the submission, 1 stands for {brief(task.classes[1])!r}.")
    return 1


def which_is_positive(cause: str, classes: list[str]) -> UserError:
    first, second = classes
    return UserError(
        f"{cause}, and nothing says whether {brief(first)!r} or {brief(second)!r} is the positive one, the 1.\n"
        f"Put that one last: classes={[second, first]} or classes={[first, second]}. Or write the labels as 0 and 1."
    )


def several(task: Task, table: pd.DataFrame, cells: Cells) -> Any:
    """The labels that apply, apart as in the sample or else as in the training table."""
    separator = task.separator or " "
    for cell in cells.compounds(task.classes):
        words, mark = split(cell)
        if not are_plain(unknown := strangers(words, task.classes)):
            raise cells.refusal(cell, "the labels that apply")
        separator = separator if unknown else mark
    _warn_of_numbers(task, cells)
    return table["prediction"].str.replace(task.separator or "|", separator)


def ranked(task: Task, table: pd.DataFrame, cells: Cells, ranking: Ranking) -> Any:
    for cell in cells.compounds(task.classes)[:1]:
        unknown = strangers(split(cell)[0], task.classes)
        if labels := [word for word in unknown if are_plain([word])]:
            warn(f"{cells.where} ranks {listed(labels, 4)}, which no training image has. The run never predicts that.")
    if not task.each_class:
        return table[ranking.name]
    chances = table.iloc[:, -task.width :].to_numpy()
    if task.width < len(task.classes):  # two classes share one output
        chances = pd.concat([1 - table.iloc[:, -1], table.iloc[:, -1]], axis=1).to_numpy()
    return ranking.cells(chances, task.classes)


def ranks_in_sample(path: Location | None, schema: Schema) -> int:
    """How many labels a sample ranks without confidences, for the default metric. Otherwise 0."""
    if not path or schema.rules == FIRST_RULES:
        return 0
    with contextlib.suppress(UserError):  # the dry submission says what is wrong with it
        ranking = Cells(read_table(str(path), rows=PROBE).iloc[:, 1:2], str(path)).ranking(schema.classes)
        return min(ranking.length, MOST_RANKS) if ranking and ranking == Ranking(*ranking[:2]) else 0
    return 0


def _require_one_label(task: Task, cells: Cells) -> None:
    """Where classes have spaces in their names, a few more words are taken for one that the training data lacks."""
    for cell in cells.compounds(task.classes):
        if any(map(str.isdigit, cell)) or not any(" " in name for name in task.classes):
            fix = f'If these stand for ranked labels, set metric="map@{len(split(cell)[0])}". '
            raise cells.refusal(cell, "a label, ranked labels, or labels with confidences", fix)


def _warn_of_numbers(task: Task, cells: Cells) -> None:
    classes = _classes(task)
    probabilities = cells.has_fractions and not classes.has_fractions
    if probabilities and task.schema.rules > SECOND_RULES:
        raise UserError(
            f"{_holds_numbers(task, cells)}: a label does not fit there.\n"
            'Set `target` to what the sample asks for, task="regression" for an amount, or test=False.'
        )
    if probabilities or (classes.has_words and cells.all_numbers):
        warn(f"{_holds_numbers(task, cells)}. The submission holds labels there: check it.")


def _holds_numbers(task: Task, cells: Cells) -> str:
    column = brief(cells.frame.columns[0])
    return f"{cells.where} holds numbers in {column!r}, and the classes are {listed(task.classes, 4)}"


def _classes(task: Task) -> Cells:
    return Cells(pd.DataFrame(task.classes), "")
