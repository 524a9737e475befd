"""Targets that a recipe's task makes from the table. Their type and shape tell the kind of task."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.image_table import ImageTable
from kitlib.data.labels import ROUNDING
from kitlib.data.schema import NO_CLASS, SECOND_RULES, OwnTargets, Schema
from kitlib.data.tables import as_text, numbers

MOST_CLASSES = 2**20
WHO = "The targets of the recipe's task"


def attach(data: ImageTable, own: OwnTargets, built_in: Callable[[ImageTable], None]) -> None:
    """Fill in the targets and the schema. `built_in` does that as if the recipe had no task."""
    read: list[ImageTable] = []

    def usual(table: pd.DataFrame) -> np.ndarray:
        read.append(ImageTable(as_text(table, "The table"), data.source, copy.deepcopy(data.schema)))
        built_in(read[-1])
        return np.array(read[-1].targets)

    returned = own(_typed(data.table, data.schema), usual)
    values = _checked(returned, data)
    like = read[-1] if read else None
    if like and like.targets is not None and like.targets.shape == values.shape:
        was_whole = np.asarray(like.targets[:1]).dtype.kind == "i"
        if was_whole == (values.dtype.kind == "i"):  # a mended copy keeps the names of its classes
            data.schema, data.targets = like.schema, values
            data.problems += like.problems
            return _require_fit(data, values)
    schema = data.schema
    schema.task = schema.task or _task_of(values)
    if schema.kind.numbers or schema.kind.labels:
        values = values.reshape(len(values), -1).astype(np.float32)
    names = _names(returned, values)
    if schema.kind.heads:
        values = values.reshape(len(values), -1)
        schema.targets, schema.heads = names, [_counted(column) for column in values.T]
        schema.classes = [f"{name}_{label}" for name, head in zip(names, schema.heads, strict=True) for label in head]
    elif values.ndim == 1:
        schema.classes = ["0", "1"] if schema.task == "binary" else _counted(values)
    else:
        schema.classes = names
    data.targets = values
    _require_fit(data, values)


def _typed(table: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """Columns of numbers as numbers. The id stays text, and so do 001 and what a float would round."""

    def typed(cells: pd.Series) -> Any:
        values = None if cells.name == schema.id else numbers(cells)
        if values is None or (np.abs(values) >= 2**53).any():
            return cells
        if schema.rules > SECOND_RULES and cells.drop_duplicates().astype(str).str.match(r"\s*[+-]?0\d").any():
            return cells
        return values.astype(np.int64) if (values % 1 == 0).all() else values

    return pd.DataFrame({name: typed(table[name]) for name in table.columns})


def _checked(returned: Any, data: ImageTable) -> np.ndarray:
    """int64 or float32, with a row's numbers flattened."""
    fix = "Return an array with a row for each row of the table, each of the same shape."
    if isinstance(returned, pd.Series | pd.DataFrame) and len(returned) == len(data):
        if not returned.index.equals(data.table.index):
            raise UserError(f"{WHO} are in another order than the table.\n{fix}")
        if isinstance(returned, pd.Series):
            returned = returned.tolist()  # its cells may be lists
    try:
        values = np.asarray(returned)
        values = values.astype(np.int64 if values.dtype.kind in "biu" else np.float32)
    except (TypeError, ValueError) as error:
        raise UserError(f"{WHO} are not numbers of one shape ({brief(error)}).\n{fix}") from None
    if values.shape[:1] != (len(data),) or not values.size:
        raise UserError(f"{WHO} have the shape {values.shape}, and the table has {len(data):,} rows.\n{fix}")
    values = values.reshape(len(values), -1) if values.ndim > 1 else values
    rows = values.reshape(len(values), -1)
    bad = np.isinf(rows).any(axis=1) | np.isnan(rows).all(axis=1)
    if bad.any():
        raise UserError(
            f"{WHO} are infinite or all NaN in {bad.sum():,} rows (first: {brief(data.ids.iloc[bad.argmax()])}).\n"
            "Give each row a value, or leave those rows out of the labels."
        )
    return values


def _task_of(values: np.ndarray) -> str:
    if values.ndim == 1 and values.dtype.kind == "i":
        return "binary" if values.max() <= 1 else "multiclass"
    return "multilabel" if values.ndim > 1 and np.isin(values[~np.isnan(values)], (0, 1)).all() else "regression"


def _names(returned: Any, values: np.ndarray) -> list[str]:
    if isinstance(returned, pd.DataFrame):
        return [str(name) for name in returned.columns]
    return [str(at) for at in range(values[0].size)]


def _counted(classes: np.ndarray) -> list[str]:
    return [str(at) for at in range(min(max(int(np.nanmax(classes)), 1) + 1, MOST_CLASSES))]


def _require_fit(data: ImageTable, values: np.ndarray) -> None:
    schema, whole = data.schema, values.dtype.kind == "i"
    fits: bool | np.bool_
    probabilities = not ((values < 0) | (values > 1)).any()
    if schema.kind.heads:
        sizes = [len(head) for head in schema.heads]
        fits, needed = whole and ((values >= NO_CLASS) & (values < sizes)).all(), "integers from 0, or -1 if unknown"
    elif schema.kind.labels:
        fits, needed = probabilities, "numbers from 0 to 1"
    elif schema.task == "binary":
        fits, needed = values.ndim == 1 and probabilities, "one number from 0 to 1 for each row"
    elif schema.kind.one_class and values.ndim == 1:
        fits, needed = whole and values.min() >= 0 and values.max() < len(schema.classes), "classes as integers from 0"
    elif schema.kind.one_class:
        fits, needed = probabilities and (np.abs(values.sum(axis=1) - 1) <= ROUNDING).all(), "shares that sum to 1"
        data.targets = values.astype(np.float32)
    else:
        return
    if not fits:
        raise UserError(
            f"{WHO} run from {np.nanmin(values):g} to {np.nanmax(values):g}, and a {schema.task} task needs {needed}.\n"
            'Return those, or set task="regression" for any numbers.'
        )
