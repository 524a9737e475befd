"""Predictions in a sample submission's form: its columns, its rows and their order."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib import report
from kitlib.data.dataset import Schema
from kitlib.data.files import IMAGE_SUFFIXES
from kitlib.data.table import read_table
from kitlib.errors import UserError
from kitlib.files import write_whole
from kitlib.training.metrics import ON_LABELS
from kitlib.training.task import Task
from kitlib.training.tasks import Multilabel, Regression

_SUFFIX = "(?:" + "|".join(map(re.escape, sorted(IMAGE_SUFFIXES))) + ")$"


def write_submission(path: Path, task: Task, schema: Schema, table: pd.DataFrame, sample: Path | None) -> pd.DataFrame:
    """`table` is an id column and then `Task.table`'s. Without a sample it is written whole."""
    if sample is None:
        named = len(schema.targets) == 1 and schema.targets[0] not in table
        submission = table.rename(columns={"prediction": schema.targets[0]} if named else {})
    else:
        submission = _fill(read_table(sample), Path(sample), task, schema, table)
    write_whole(Path(path), submission.to_csv(index=False, lineterminator="\n").encode())
    return submission


def _fill(form: pd.DataFrame, sample: Path, task: Task, schema: Schema, table: pd.DataFrame) -> pd.DataFrame:
    key = _find(schema.id, list(form)) or form.columns[0]
    columns = [column for column in form if column != key]
    if not columns:
        raise UserError(f"{sample} has only the column {key!r}.\nGive a sample with a column for the predictions.")
    own = _class_columns(task.classes, columns)
    ids, classes = form[key], None
    if task.name == "segmentation" and not own:
        ids, classes, columns = _mask_rows(form, key, columns, sample, task)
    table = table.iloc[_rows(ids, table.iloc[:, 0], sample)].set_axis(form.index)

    filled: dict[str, Any]
    if own:
        filled = {column: _class_values(name, form[column], task, table, sample) for name, column in own.items()}
    else:
        column = columns[0] if len(columns) == 1 else _find(schema.targets[0] if schema.targets else "", columns)
        if column is None or (task.name == "regression" and task.outputs > 1):
            raise UserError(
                f"{sample} has the columns {_some(columns)}, and the run predicts {_some(task.classes)}.\n"
                "Give a sample with one column for the prediction, or a column named after each of these."
            )
        if classes is None:
            filled = {column: _one_column(form[column], task, table, sample)}
        else:
            masks = table[[f"rle_{name}" for name in task.classes]].to_numpy()
            filled = {column: masks[np.arange(len(masks)), classes]}
    if others := [column for column in columns if column not in filled]:
        report.warn(f"{sample}: the run does not predict {_some(others)}; the sample's values stay there.")
    form = form.copy()
    form[list(filled)] = pd.DataFrame(filled, index=form.index)
    return form


def _rows(wanted: pd.Series, ids: pd.Series, sample: Path) -> np.ndarray:
    """Each sample row's prediction: by the id as it is, else without extension and case, else without folder too."""
    if ids.duplicated().any():
        raise UserError(f"The test data has the id {ids[ids.duplicated()].iloc[0]} twice.\nGive each image its own id.")
    rows, known, asked = pd.Index(ids).get_indexer(wanted), ids, wanted
    for pattern in (_SUFFIX, r"^.*[/\\]"):
        if (rows < 0).any():
            known, asked = (names.str.lower().str.replace(pattern, "", regex=True) for names in (known, asked))
            clear = np.flatnonzero(~known.duplicated(keep=False))
            found = np.append(clear, -1)[pd.Index(known.iloc[clear]).get_indexer(asked)]
            rows = np.where(rows < 0, found, rows)
    if len(lacking := np.flatnonzero(rows < 0)):
        raise UserError(
            f"{sample}: {len(lacking):,} of {len(rows):,} ids have no prediction (first: {wanted.iloc[lacking[0]]}, "
            f"row {lacking[0] + 2}). The test data's ids are {_some(list(ids[:5]))}.\n"
            "Predict the data that this sample belongs to, or give that data's own sample."
        )
    if unused := len(ids) - len(np.unique(rows)):
        report.warn(f"{sample} has no row for {unused:,} of the {len(ids):,} test images; they are left out.")
    return rows


def _class_columns(classes: list[str], columns: list[str]) -> dict[str, str]:
    """The sample's column for each class, named `cat`, or `class_cat` and the like. Empty if it has no such columns."""
    exact = {name: column for name in classes if (column := _find(name, columns))}
    if len(exact) == len(classes) or (len(classes) == 2 and len(columns) == 1):
        return exact
    for prefix in {column.removesuffix(classes[0]) for column in columns if column.endswith(classes[0])}:
        if len(classes) > 1 and {prefix + name for name in classes} <= set(columns):
            return {name: prefix + name for name in classes}
    return {}


def _class_values(name: str, cells: pd.Series, task: Task, table: pd.DataFrame, sample: Path) -> Any:
    if task.name == "segmentation":
        return table[f"rle_{name}"]
    if isinstance(task, Regression):
        return _regression(cells, task, table)[:, task.classes.index(name)]
    if task.name == "binary" and name == task.classes[0]:
        return 1 - table[f"prob_{task.classes[1]}"]
    if f"prob_{name}" not in table:
        raise UserError(
            f"{sample} asks for the probability of each of {len(task.classes):,} classes, and with metric="
            f'{task.metric!r} the run keeps only the likeliest.\nTrain with metric="log_loss".'
        )
    if isinstance(task, Multilabel) and task.name == "multilabel" and _wants_labels(cells, task):
        return task.decide(table.iloc[:, -task.outputs :].to_numpy())[:, task.classes.index(name)].astype(int)
    return table[f"prob_{name}"]


def _one_column(cells: pd.Series, task: Task, table: pd.DataFrame, sample: Path) -> Any:
    if isinstance(task, Regression):
        return _regression(cells, task, table)[:, 0]
    if task.name == "multilabel":
        return table["prediction"] if task.separator else table["prediction"].str.replace("|", " ")
    numbers = _numbers(cells)
    named = _numbers(pd.Series(task.classes)).isna().any()
    if task.name == "binary":
        worded = (numbers.isna() & (cells != "")).any()
        if not worded and not _wants_labels(cells, task):
            return table[f"prob_{task.classes[1]}"]
        if named and numbers.notna().all():  # the classes are cat and dog, and the sample wants 0 and 1
            return (table["prediction"] == task.classes[1]).astype(int)
    elif named and numbers.notna().all():
        report.warn(f"{sample} holds numbers in {cells.name!r}, and the classes are {_some(task.classes)}. Check it.")
    return table["prediction"]


def _regression(cells: pd.Series, task: Regression, table: pd.DataFrame) -> np.ndarray:
    values = table.iloc[:, 1:].filter(regex="^prediction").to_numpy()
    return task.grades(values) if _wants_labels(cells, task) else values


def _wants_labels(cells: pd.Series, task: Task) -> bool:
    """A sample full of zeros could mean either, and then the metric decides. One with 0.5 in it wants numbers."""
    return task.fitted["metric"] in ON_LABELS and not (_numbers(cells) % 1 > 0).any()


def _mask_rows(
    form: pd.DataFrame, key: str, columns: list[str], sample: Path, task: Task
) -> tuple[pd.Series, np.ndarray, list[str]]:
    """Each row's image and class, from a class column or an id such as `0011165.jpg_Fish`; and the other columns."""
    known = pd.Index(task.classes)
    for column in columns if len(columns) > 1 else ():
        if form[column].isin(known).all():
            return form[key], known.get_indexer(form[column]), [other for other in columns if other != column]
    parts = form[key].str.extract("^(.+?)_(" + "|".join(map(re.escape, task.classes)) + ")$")
    if parts[0].notna().all():
        return parts[0], known.get_indexer(parts[1]), columns
    if len(known) > 1:
        raise UserError(
            f"{sample}: the id {form[key][parts[0].isna()].iloc[0]} does not say which class its mask is for.\n"
            f"Give a sample whose ids end in _{known[0]} and so on, or that has a class column."
        )
    return form[key], np.zeros(len(form), np.int64), columns


def _find(name: str, columns: list[str]) -> str | None:
    return name if name in columns else next((column for column in columns if column.lower() == name.lower()), None)


def _numbers(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells, errors="coerce")


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
