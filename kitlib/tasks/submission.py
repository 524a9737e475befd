"""Predictions in a sample submission's form. `answers/` says where each goes, and the task what is written there."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.base.files import write_whole
from kitlib.base.report import warn
from kitlib.data import naming
from kitlib.data.dataset import Schema
from kitlib.data.tables import Sample, listed
from kitlib.tasks.answers import masks as mask_answers
from kitlib.tasks.answers.cells import Cells, Ranking
from kitlib.tasks.answers.places import Places, Rows, named_columns
from kitlib.tasks.contract import Task

Filled = dict[str, np.ndarray]  # by the sample's column


def task_for(task: Task, schema: Schema, ids: pd.Series, sample: Sample | None) -> Task:
    """A task of very many classes tabulates each one's probability, or a ranking, only where that is asked for."""
    if task.each_class:
        return task
    task = copy.copy(task)
    if not sample:
        task.ranking = Ranking(task.ranks) if task.ranks else None
        return task
    places = Places(sample, schema, ids)
    if _class_columns(places, task) or places.rows(task.classes).targets is not None:
        task.each_class = True
    elif column := places.answer_column(places.columns):
        task.ranking = task.ranking_for(_cells(sample, [column]))
    return task


def target_mismatch(schema: Schema, sample: Sample, columns: Sequence[str]) -> str | None:
    """Why a run cannot fill the sample, if that asks for another of `columns`, those of the training table."""
    if schema.kind.masks or not schema.targets:
        return None
    answers = Places(sample, schema, pd.Series([])).columns
    for column in answers:
        if len(answers) > 1 and sample.cells[column].nunique() > 1:  # it says something about the row
            continue
        if any(naming.same_subject(column, name) for name in _predicted(schema, column, columns)):
            continue
        for other in columns:
            if other not in schema.targets and naming.same_subject(column, other):
                return (
                    f"{sample.name} asks for {brief(column)}, and the run predicts {listed(schema.targets, 4)}.\n"
                    f"Let `target` name {brief(other)!r}, or set test=False to train without a submission."
                )
    return None


def _predicted(schema: Schema, column: str, columns: Sequence[str]) -> list[str]:
    """What the run predicts. Of `label` and `labels`, a sample means the one that it spells."""
    exact = column in columns and column not in schema.targets
    return schema.classes if exact else [*schema.targets, *schema.classes]


def write_submission(path: Path, submission: pd.DataFrame) -> None:
    write_whole(path, submission.to_csv(index=False, lineterminator="\n").encode())


def as_submitted(task: Task, schema: Schema, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
    """`table` is the ids, spelled as in the sample, and then `Task.table`. Without a sample it is kept whole."""
    if schema.kind.masks:
        return mask_answers.submitted(lambda cells: _in_form(task, schema, cells, sample), table, schema, sample)
    return _in_form(task, schema, table, sample)


def _in_form(task: Task, schema: Schema, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
    if not sample:
        renamed = len(schema.targets) == 1 and schema.targets[0] not in table
        return table.rename(columns={"prediction": schema.targets[0]}) if renamed else table
    by_name = task.fills_by_name(table)
    places, table = Places(sample, schema, table.iloc[:, 0]), table.iloc[:, 1:]
    if not places.columns:
        raise UserError(
            f"{sample.name} has only the column {brief(places.key)!r}.\nGive one with a column for the predictions."
        )
    if by_name:
        return pd.DataFrame({**sample.cells, **_own_columns(places, table)})
    if mismatch := target_mismatch(schema, sample, task.fitted.get("columns", [])):
        raise UserError(mismatch)
    for fill in _columns_of_classes, _columns_of_heads, _rows_of_heads, _one_column:
        if filled := fill(places, task, table):
            return pd.DataFrame({**sample.cells, **filled})
    names = list(task.heads) or task.classes
    refusal = f"{sample.name} has the columns {listed(places.columns, 4)}, and the run predicts {listed(names, 4)}."
    first = sample.cells[places.columns[0]]
    if len(places.columns) > 1 and 1 < first.nunique() == len(names):
        raise UserError(
            f"{refusal} Its {brief(first.name)} names the classes otherwise: {listed(first.unique(), 4)}.\n"
            "Say which is which in the submission of a kit.Competition (docs/competitions.md)."
        )
    raise UserError(
        f"{refusal}\n"
        "Give a sample that says which class each cell is for: by the column's name, by ids that end in "
        f"_{brief(names[0])} and so on, or by a class column. Or define submission in a kit.Competition."
    )


def _own_columns(places: Places, answers: pd.DataFrame) -> Filled:
    """The answers of a recipe's task."""
    columns, names = places.columns, list(answers)
    named = {columns[0]: names[0]} if len(columns) == len(names) == 1 else named_columns(columns, names)
    if not named:
        raise UserError(
            f"{places.sample.name} has the columns {listed(columns, 4)}, and the task answers {listed(names, 4)}.\n"
            "Let the task's answers(self, predictions) return the sample's columns, under their names."
        )
    rows = places.rows()
    answers = answers.iloc[places.predictions_of(rows.images)]
    return _all_of(rows, {column: answers[name].to_numpy() for column, name in named.items()}, places)


def _columns_of_classes(places: Places, task: Task, table: pd.DataFrame) -> Filled:
    if not (named := _class_columns(places, task)):
        return {}
    rows, position = places.rows(), {name: at for at, name in enumerate(task.classes)}
    values = task.by_class(table, _cells(places.sample, list(named)))[places.predictions_of(rows.images)]
    return _all_of(rows, {column: values[:, position[name]] for column, name in named.items()}, places)


def _columns_of_heads(places: Places, task: Task, table: pd.DataFrame) -> Filled:
    if not task.heads or not (named := named_columns(places.columns, list(task.heads))):
        return {}
    rows, filled = places.rows(), {}
    for column, head in named.items():
        answers = task.heads[head].one_cell(task.head_table(table, head), _cells(places.sample, [column]))
        filled[column] = np.asarray(answers)[places.predictions_of(rows.images)]
    return _all_of(rows, filled, places)


def _rows_of_heads(places: Places, task: Task, table: pd.DataFrame) -> Filled:
    """With a column for each class, or one for the answer. A head that never saw a class gives it no chance."""
    if not task.heads or (rows := places.rows(list(task.heads))).targets is None:
        return {}
    classes = list(dict.fromkeys(name for head in task.heads.values() for name in head.classes))
    named = named_columns(rows.columns, classes) if len(rows.columns) > 1 else {}
    filled = {column: np.zeros(len(rows.images), np.float32) for column in named}
    if not named and len(rows.columns) == 1:
        filled = {rows.columns[0]: np.empty(len(rows.images), object)}
    predictions = places.predictions_of(rows.images)
    for at, (name, head) in enumerate(task.heads.items()):
        own, own_table = rows.targets == at, task.head_table(table, name)
        cells = Cells(places.sample.cells.loc[own, list(filled)], places.sample.name)
        for column, values in filled.items() if own.any() else ():
            if not named:
                values[own] = np.asarray(head.one_cell(own_table, cells))[predictions[own]]
            elif named[column] in head.classes:
                values[own] = head.by_class(own_table, cells)[predictions[own], head.classes.index(named[column])]
    return filled and _all_of(rows, filled, places)


def _one_column(places: Places, task: Task, table: pd.DataFrame) -> Filled:
    """With a row for each image, or for each image and class."""
    rows = places.rows(task.classes)
    if not (column := places.answer_column(rows.columns)):
        return {}
    cells = _cells(places.sample, [column])
    if rows.targets is not None:
        values = task.by_class(table, cells)[places.predictions_of(rows.images), rows.targets]
    elif (answers := task.one_cell(table, cells)) is not None:
        values = np.asarray(answers)[places.predictions_of(rows.images)]
    else:
        return {}
    return _all_of(rows, {column: values}, places)


def _class_columns(places: Places, task: Task) -> dict[str, str]:
    columns = places.columns
    if len(columns) == 1 and not places.schema.kind.masks and _cells(places.sample, columns).has_words:
        return {}  # a class may be called "label"
    return named_columns(columns, task.classes)


def _all_of(rows: Rows, filled: Filled, places: Places) -> Filled:
    if others := [column for column in rows.columns if column not in filled]:
        warn(f"{places.sample.name}: the run does not predict {listed(others, 4)}; the sample's values stay there.")
    return filled


def _cells(sample: Sample, columns: list[str]) -> Cells:
    return Cells(sample.cells[columns], sample.name)
