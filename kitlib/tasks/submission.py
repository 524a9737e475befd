"""Predictions in a sample submission's form: its columns, its rows and their order."""

import copy
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.base.files import write_whole
from kitlib.base.report import warn
from kitlib.feed.dataset import Schema
from kitlib.readers.sample import Sample
from kitlib.readers.table import listed
from kitlib.tasks import mask_answers
from kitlib.tasks.classification import Binary, Classification, Multilabel
from kitlib.tasks.contract import Task
from kitlib.tasks.metrics import ON_LABELS
from kitlib.tasks.regression import Regression
from kitlib.tasks.segmentation import Segmentation


def task_for(task: Task, schema: Schema, ids: pd.Series, sample: Sample | None) -> Task:
    """A task of very many classes tabulates each one's probability only where the sample asks for that."""
    if not sample or not isinstance(task, Classification) or task.each_class:
        return task
    form = sample.cells
    key, columns = _key_and_columns(form, schema)
    if _class_columns(form[columns], task) or _class_rows(form, key, columns, pd.Index(ids), task)[1] is not None:
        task = copy.copy(task)
        task.each_class = True
    return task


def write_submission(path: Path, submission: pd.DataFrame) -> None:
    write_whole(path, submission.to_csv(index=False, lineterminator="\n").encode())


def as_submitted(task: Task, schema: Schema, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
    """`table` is the ids, spelled as in the sample, and then `Task.table`. Without a sample it is kept whole."""
    if schema.kind.masks:
        return mask_answers.submitted(lambda cells: _in_form(task, schema, cells, sample), table, schema, sample)
    return _in_form(task, schema, table, sample)


def _in_form(task: Task, schema: Schema, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
    if sample:
        return _fill(sample.cells, sample.name, task, schema, table)
    if len(schema.targets) == 1 and schema.targets[0] not in table:
        return table.rename(columns={"prediction": schema.targets[0]})
    return table


def _key_and_columns(form: pd.DataFrame, schema: Schema) -> tuple[str, list[str]]:
    key = _find(schema.id, list(form)) or form.columns[0]
    return key, [column for column in form if column != key]


def _fill(form: pd.DataFrame, sample: str, task: Task, schema: Schema, table: pd.DataFrame) -> pd.DataFrame:
    """A sample has a column for each class, a row for each image and class, or one cell for each image."""
    key, columns = _key_and_columns(form, schema)
    if not columns:
        raise UserError(
            f"{sample} has only the column {brief(key)!r}.\nGive a sample with a column for the predictions."
        )
    ids, table = pd.Index(table.iloc[:, 0]), table.iloc[:, 1:]

    if named := _class_columns(form[columns], task):
        values = _by_class(table, form[list(named)], task)[_rows(form[key], ids, sample)]
        position = {name: at for at, name in enumerate(task.classes)}
        filled = {column: values[:, position[name]] for column, name in named.items()}
    else:
        images, classes, columns = _class_rows(form, key, columns, ids, task)
        column = _prediction_column(columns, schema)
        if column is None or (classes is None and isinstance(task, Regression | Segmentation)):
            raise UserError(
                f"{sample} has the columns {listed(columns, 4)}, and the run predicts {listed(task.classes, 4)}.\n"
                "Give a sample that says which class each cell is for: by the column's name, by ids that end in "
                f"_{brief(task.classes[0])} and so on, or for masks by a class column."
            )
        rows = _rows(images, ids, sample)
        if classes is None:
            filled = {column: np.asarray(_one_cell(table, form[[column]], task, sample))[rows]}
        else:
            filled = {column: _by_class(table, form[[column]], task)[rows, classes]}
    if others := [column for column in columns if column not in filled]:
        warn(f"{sample}: the run does not predict {listed(others, 4)}; the sample's values stay there.")
    return pd.DataFrame({**form, **filled})


def _rows(wanted: pd.Series, ids: pd.Index, sample: str) -> np.ndarray:
    """Each sample row's prediction."""
    rows = ids.get_indexer(wanted)
    if len(lacking := np.flatnonzero(rows < 0)):
        raise UserError(
            f"{sample}: {len(lacking):,} of {len(rows):,} ids have no prediction "
            f"(first: {brief(wanted.iloc[lacking[0]])}, row {lacking[0] + 2}). "
            f"The test data's ids are {listed(ids, 4)}.\n"
            "Predict the data that this sample belongs to, or give that data's own sample."
        )
    return rows


def _class_columns(cells: pd.DataFrame, task: Task) -> dict[str, str]:
    """The class of each column named `cat`, or `class_cat` and the like. Empty if the sample is not of that kind."""
    columns, classes = list(cells), task.classes
    if not isinstance(task, Segmentation) and len(columns) == 1 and _has_words(cells):  # a class may be called "label"
        return {}
    spelled, lower = set(columns), {column.lower(): column for column in reversed(columns)}
    named = {column: name for name in classes if (column := name if name in spelled else lower.get(name.lower()))}
    if len(named) in (len(classes), len(columns)):  # a run may learn more targets than the sample asks for
        return named
    for prefix in sorted(column.removesuffix(classes[0]) for column in columns if column.endswith(classes[0])):
        if len(classes) > 1 and {prefix + name for name in classes} <= set(columns):
            return {prefix + name: name for name in classes}
    return {}


def _class_rows(
    form: pd.DataFrame, key: str, columns: list[str], ids: pd.Index, task: Task
) -> tuple[pd.Series, np.ndarray | None, list[str]]:
    """Each row's image; its class, if a row stands for one; and the columns that are left to fill."""
    known = pd.Index(task.classes)
    for column in columns if isinstance(task, Segmentation) and len(columns) > 1 else ():
        if form[column].isin(known).all():
            return form[key], known.get_indexer(form[column]), [other for other in columns if other != column]
    if not form[key].isin(ids).all():  # as in 0011165.jpg_Fish
        parts = form[key].str.extract("^(.+?)_(" + "|".join(map(re.escape, task.classes)) + ")$")
        if parts[0].notna().all():
            return parts[0], known.get_indexer(parts[1]), columns
    return form[key], np.zeros(len(form), np.int64) if len(known) == 1 and not task.separator else None, columns


def _prediction_column(columns: list[str], schema: Schema) -> str | None:
    if len(columns) == 1:
        return columns[0]
    return _find(schema.targets[0], columns) if len(schema.targets) == 1 else None


def _by_class(table: pd.DataFrame, cells: pd.DataFrame, task: Task) -> np.ndarray:
    """A column for each class, in the run's order. `cells` are what the sample holds where they go."""
    values = table.iloc[:, -task.outputs :].to_numpy()
    if isinstance(task, Binary):
        return np.hstack([1 - values, values])
    if isinstance(task, Multilabel | Regression) and _wants_labels(cells, task):
        return task.decide(values).astype(np.int64)
    return values


def _one_cell(table: pd.DataFrame, cells: pd.DataFrame, task: Task, sample: str) -> Any:
    """A classification's labels, or a binary one's probability."""
    labels, worded = table["prediction"], _has_words(cells)
    named = _has_words(pd.DataFrame(task.classes))
    where = f"{sample} holds numbers in {brief(cells.columns[0])!r}, and the classes are {listed(task.classes, 4)}"
    if isinstance(task, Binary):
        if named and not worded:
            warn(f"{where}. In the submission, 1 stands for {brief(task.classes[1])!r}.")
        if not worded and not _wants_labels(cells, task):
            return table.iloc[:, -1]
        return (labels == task.classes[1]).astype(int) if named and _numbers(cells).notna().all() else labels
    if named and _numbers(cells).notna().all():
        warn(f"{where}. Check it.")
    return labels.str.replace("|", " ") if isinstance(task, Multilabel) and not task.separator else labels


def _wants_labels(cells: pd.DataFrame, task: Task) -> bool:
    """A sample full of zeros could mean either, and then the metric decides. One with 0.5 in it wants numbers."""
    return task.fitted["metric"] in ON_LABELS and not (_numbers(cells) % 1 > 0).any()


def _numbers(cells: pd.DataFrame) -> pd.Series:
    """Each different cell as a number, or NaN, under its text."""
    distinct = pd.unique(cells.to_numpy().ravel())
    return pd.to_numeric(pd.Series(distinct, distinct), errors="coerce")


def _has_words(cells: pd.DataFrame) -> bool:
    return bool(_numbers(cells).drop("", errors="ignore").isna().any())


def _find(name: str, columns: list[str]) -> str | None:
    return name if name in columns else next((column for column in columns if column.lower() == name.lower()), None)
