"""Which columns are predicted, and what kind of task they make. Where two answers fit, the user is asked."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.image_table import CLASS, LABEL, MASK, ImageTable, Options, Split
from kitlib.data.labels import FEW, UNSURE, Vocabulary, as_digits, find_separator, split_cell, sum_to_one
from kitlib.data.rle import is_rle, rle_columns
from kitlib.data.schema import NO_CLASS, OwnTargets, Schema
from kitlib.data.tables import as_text, column, listed, numbers, stray, typed, words

WHO = "The targets of the recipe's task"


def choose_schema(main: Split, options: Options, vocabulary: Vocabulary) -> Schema:
    """All but the classes. The task is None without labels, and where a recipe's own targets will tell it."""
    schema, stored = Schema(options.task, main.id, suffixed=main.suffixed), options.stored
    if stored:
        schema.literal, schema.photographs = stored.literal, stored.photographs
        schema.plain_labels = stored.plain_labels
    if main.masks is not None:
        if options.own_targets or options.task not in (None, "segmentation"):
            raise UserError(f"{main.where} has masks and no other labels.\nSet labels= to a table of those.")
        schema.task, schema.targets = "segmentation", [MASK]
        return schema

    table, group = main.table, options.group and column(main.table, options.group, main.where)
    free = [name for name in table if name not in (main.id, group, CLASS) and (table[name] != "").any()]
    schema.targets = list(dict.fromkeys(column(table, name, main.where) for name in options.targets))
    schema.targets = schema.targets or _sampled(table, free, vocabulary.sample)
    if options.own_targets:
        return schema
    boxes = [name for name in schema.targets or free if {"box", "bbox", "boxes"} & set(words(name))]
    if boxes and not options.task:
        raise UserError(f"{main.where}: {listed(boxes)} is for object detection.\nSee docs/own-loop.md for that.")
    schema.targets = schema.targets or _inferred(table, free, vocabulary.sample, main.where)
    if main.id in schema.targets or (options.task and not schema.targets):
        raise UserError(f"{main.where} has no labels beside its ids.\nSet labels= to a table or a folder of masks.")
    if stored and stored.targets == schema.targets and stored.heads:  # also where a recipe's task builds on them
        schema.task = schema.task or stored.task
    if schema.targets:
        schema.task = schema.task or _choose_task(main, schema.targets, vocabulary)
    if schema.kind.labels and len(schema.targets) == 1:
        cells = _distinct(table[schema.targets[0]], vocabulary)
        values = numbers(pd.Series(cells, dtype=object))
        is_one_label = values is not None and bool(((values >= 0) & (values <= 1)).all())  # or its probability
        schema.separator = None if is_one_label else find_separator(cells)
        if stored and stored.targets == schema.targets and stored.kind.labels:
            schema.separator = stored.separator
    if CLASS in table.columns and not schema.kind.masks:
        raise UserError(f"{main.where}: the ids go on after the image's name.\nGive one row for each image.")
    return schema


def _sampled(table: pd.DataFrame, free: list[str], sample: pd.DataFrame) -> list[str]:
    """The columns that the sample submission asks for by name, or those that hold run lengths."""
    by_name = {name.casefold(): name for name in free}
    sampled = [by_name[name.casefold()] for name in sample.columns if name.casefold() in by_name]
    masks = rle_columns(table[free])
    if set(sampled) & set(masks):
        return [name for name in sampled if name in masks]
    # The sample may share only its column of classes with the table, and call the run lengths otherwise.
    return sampled if sampled and len(sampled) >= sample.shape[1] - 1 else masks


def _inferred(table: pd.DataFrame, free: list[str], sample: pd.DataFrame, where: str) -> list[str]:
    """The only column, the one whose values are the sample's columns, or the one with a usual name."""
    free = [name for name in free if not name.lower().endswith("fold")]
    asked = set(sample.columns[1:])
    holding_classes = [name for name in free if len(asked) > 1 and asked <= set(table[name])]
    usual = [name for name in free if name.lower() in ("target", "label", "labels", "class")]
    for names in free, holding_classes, usual:
        if len(names) == 1 or not free:
            return names
    raise UserError(f'{where}: which column is to be predicted? The candidates are: {listed(free)}.\nSet target="...".')


def _choose_task(main: Split, targets: list[str], vocabulary: Vocabulary) -> str:
    """Binary is told from multiclass later, once the classes are known."""
    name, where = targets[0], main.where
    if is_rle(main.table[name]):
        return "segmentation"
    if len(targets) > 1:
        return _task_of_columns(main.table[targets], vocabulary.sample, where)
    if main.classed and name == LABEL:  # the folder "pine apple" is one class, even beside "pine"
        return "multiclass"
    cells = _distinct(main.table[name], vocabulary)
    if set(map(vocabulary.key, cells)) <= set(map(vocabulary.key, vocabulary.stated)):
        return "multiclass"

    separator = find_separator(cells)
    lists = {tuple(map(vocabulary.key, split_cell(cell, separator))) for cell in cells}
    alone = {labels[0] for labels in lists if len(labels) == 1} | set(map(vocabulary.key, vocabulary.stated))
    known = [set(labels) <= alone for labels in lists if len(labels) > 1]  # whether a cell's parts are labels too
    combined = len(lists) > len(set().union(*lists))  # more cells than words
    values = numbers(pd.Series(cells, dtype=object))
    if values is not None and not any(known):  # or else 1,2 may be a list
        return _task_of_numbers(name, np.unique(values[np.isfinite(values)]), where)
    is_marked = separator in "|;" or cells[0].startswith("[")
    if values is None and (is_marked or (known and all(known)) or (combined and len(set(map(len, lists))) > 2)):
        return "multilabel"
    odd = stray(pd.Series(cells))
    if odd or combined or any(known):
        example = odd or max(cells, key=len)
        raise _unclear(where, name, f"has cells such as {brief(example)!r}", "regression", "multilabel", "multiclass")
    return "multiclass"


def _distinct(column: pd.Series, vocabulary: Vocabulary) -> list[str]:
    """Without the cells that stand for no label."""
    cells = list(map(str, pd.unique(column)))
    missing = {""} | vocabulary.missing(cells)
    return [cell for cell in cells if cell not in missing]


def _task_of_numbers(name: str, distinct: np.ndarray, where: str) -> str:
    if len(distinct) <= 2:
        return "multiclass"
    if (distinct % 1 != 0).any():
        if distinct[0] >= 0 and distinct[-1] <= 1:
            if {"prob", "proba", "probability", "pseudo", "soft"} & set(words(name)):
                return "binary"
            raise _unclear(where, name, "may hold amounts or the probabilities of a class", "regression", "binary")
        return "regression"
    if np.ptp(distinct) <= FEW or {"id", "class", "category", "label", "labels"} & set(words(name)):
        return "multiclass"
    raise _unclear(where, name, f"holds {len(distinct):,} different whole numbers", "regression", "multiclass")


def _task_of_columns(table: pd.DataFrame, sample: pd.DataFrame, where: str) -> str:
    """`table` holds the target columns alone."""
    columns = [numbers(as_digits(table[name])) for name in table]
    if any(values is None and not stray(table[name]) for name, values in zip(table, columns, strict=True)):
        return "multihead"  # words are classes
    if all(values is not None for values in columns):
        values = np.stack([values for values in columns if values is not None], axis=1)
        known, rows = values[~np.isnan(values)], values[~np.isnan(values).all(axis=1)]
        are_shares = known.min(initial=0) >= 0 and sum_to_one(rows)
        if (known % 1 != 0).any():
            return "multiclass" if are_shares else "regression"
        # Columns with one 1 in each row are one class, if the sample's example is of shares too.
        example = sample.reindex(columns=table.columns).apply(pd.to_numeric, errors="coerce").to_numpy(float)
        if are_shares and len(example) and sum_to_one(example) and (example % 1 != 0).any():
            return "multiclass"
        if set(known) <= {0, 1} or set(known) == {UNSURE, 0, 1}:
            return "multilabel"
    cause = "may each hold a class, an amount, a label or the votes for a class"
    raise _unclear(where, listed(table.columns, 5), cause, "multihead", "regression", "multilabel", "multiclass")


def _unclear(where: str, name: str, cause: str, *tasks: str) -> UserError:
    choices = " or ".join(f'task="{task}"' for task in tasks)
    return UserError(f"{where}: the task is unclear, because {brief(name)} {cause}.\nSet {choices}.")


# Targets that a recipe's task makes from the table. Their type and shape tell the kind of task.


def attach_own_targets(data: ImageTable, own: OwnTargets, built_in: Callable[[ImageTable], None]) -> None:
    """Fill in the targets and the schema. `built_in` does that as if the recipe had no task."""
    read: list[ImageTable] = []

    def usual(table: pd.DataFrame) -> np.ndarray:
        read.append(ImageTable(as_text(table, "The table"), data.source, copy.deepcopy(data.schema)))
        built_in(read[-1])
        return np.array(read[-1].targets)

    returned = own(typed(data.table, data.schema.id), usual)
    values = _checked(returned, data)
    is_whole = values.dtype.kind == "i"
    usual_targets = np.asarray(read[-1].targets) if read else None
    if usual_targets is not None and (usual_targets.shape, usual_targets.dtype.kind == "i") == (values.shape, is_whole):
        data.schema, data.targets = read[-1].schema, values  # a mended copy keeps the names of its classes
        return _require_fit(data.schema, values)

    schema = data.schema
    if values.ndim == 1 and is_whole:
        schema.task = schema.task or ("binary" if values.max() <= 1 else "multiclass")
    are_labels = values.ndim > 1 and np.isin(values[~np.isnan(values)], (0, 1)).all()
    schema.task = schema.task or ("multilabel" if are_labels else "regression")
    if not schema.kind.one_class:
        values = values.reshape(len(values), -1)
    names = list(map(str, returned.columns if isinstance(returned, pd.DataFrame) else range(values[0].size)))
    if schema.kind.heads:
        schema.targets, schema.heads = names, [_counted(column) for column in values.T]
        schema.classes = [f"{name}_{label}" for name, head in zip(names, schema.heads, strict=True) for label in head]
    elif values.ndim == 1:
        schema.classes = ["0", "1"] if schema.task == "binary" else _counted(values)
    else:
        schema.classes, values = names, values.astype(np.float32)
    data.targets = values
    _require_fit(schema, values)


def _checked(returned: Any, data: ImageTable) -> np.ndarray:
    """int64 or float32, with a row's numbers flattened."""
    in_order = not isinstance(returned, pd.Series | pd.DataFrame) or returned.index.equals(data.table.index)
    try:
        values = np.asarray(returned.tolist() if isinstance(returned, pd.Series) else returned)  # cells may be lists
        values = values.astype(np.int64 if values.dtype.kind in "biu" else np.float32)
        rows = values.reshape(len(values), -1)
        fits = in_order and len(rows) == len(data) and not (np.isinf(rows).any() or np.isnan(rows).all(axis=1).any())
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise UserError(f"{WHO} do not fit the table.\nReturn finite numbers of one shape for each row, in order.")
    return rows if values.ndim > 1 else values


def _counted(classes: np.ndarray) -> list[str]:
    return [str(at) for at in range(min(max(int(np.nanmax(classes)), 1) + 1, 2**20))]


def _require_fit(schema: Schema, values: np.ndarray) -> None:
    is_whole, are_chances = values.dtype.kind == "i", not ((values < 0) | (values > 1)).any()
    if schema.kind.heads:
        fits = is_whole and bool(((values >= NO_CLASS) & (values < list(map(len, schema.heads)))).all())
    elif schema.task == "multiclass" and values.ndim == 1:
        fits = is_whole and values.min() >= 0 and values.max() < len(schema.classes)
    elif schema.kind.one_class:
        fits = are_chances and (values.ndim == 1 if schema.task == "binary" else sum_to_one(values))
    else:
        fits = schema.kind.numbers or (schema.kind.labels and are_chances)
    if not fits:
        raise UserError(f'{WHO} do not fit {schema.task}.\nReturn classes from 0 or chances, or set task="regression".')
