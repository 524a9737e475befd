"""Probabilities in place of a class: a column of them, and pseudo-labels beside the training data's hard labels."""

import dataclasses

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.tables import listed
from kitlib.feed.dataset import FIRST_RULES, Dataset, Schema
from kitlib.readers.labelling import label_cells, labels
from kitlib.readers.labelling.label_columns import ROUNDING
from kitlib.readers.parts import Part

SHARE = "\0"  # before a class's name, the column that holds its share


def with_shares(part: Part, main: Part, schema: Schema, given: tuple[str, ...]) -> Part:
    """Other data than `main`. If its labels are soft, it gets a hard one too, and is then read like any other."""
    if schema.rules == FIRST_RULES or not (schema.kind.one_class or schema.kind.labels):
        return part
    table, target = part.table, schema.targets[0]
    if labels.in_columns(schema):  # probabilities may stand where the 0 and 1 would
        names = {f"prob_{name}": name for name in schema.targets if name not in table}
        return dataclasses.replace(part, table=table.rename(columns=names))
    if labels.are_probabilities(main.table[target]):
        return part
    classes = labels.classes_of(main.table[target], schema.separator)
    classes = label_cells.in_order(classes, given, target, main.where) if given else classes
    if not (columns := _columns(part, classes, target, schema.kind.one_class)):
        return part
    shares = np.stack([label_cells.values(table[name], schema.task, part.where) for name in columns], axis=1)
    shares = np.hstack([1 - shares, shares]) if len(columns) < len(classes) else shares
    sound = ((shares >= 0) & (shares <= 1)).all(axis=1)
    if schema.kind.one_class:
        sound &= np.abs(shares.sum(axis=1) - 1) <= ROUNDING
    if not sound.all():
        raise UserError(
            f"{part.where}: row {table.index[sound.argmin()]} of {listed(columns, 3)} holds no probabilities.\n"
            f"Give numbers from 0 to 1{' that sum to 1' * schema.kind.one_class}."
        )
    named = np.array(classes, object)
    hard = [schema.separator.join(named[row >= 0.5]) for row in shares] if schema.separator else named[shares.argmax(1)]
    added = pd.DataFrame(shares, table.index, [SHARE + label_cells.composed(name) for name in classes])
    table = pd.concat([table.drop(columns=columns).assign(**{target: hard}), added], axis=1)
    return dataclasses.replace(part, table=table)


def soften(data: Dataset, parts: list[Part]) -> None:
    """Put in the shares that `with_shares` found."""
    schema, end = data.schema, 0
    columns = [SHARE + label_cells.composed(name) for name in schema.classes]
    for part in parts:
        end += len(part.table)
        if not any(name.startswith(SHARE) for name in part.table.columns):
            continue
        assert data.targets is not None
        targets, shares = data.targets[:], part.table.reindex(columns=columns, fill_value=0).to_numpy(np.float32)
        if schema.task == "binary":
            shares = shares[:, 1]
        elif targets.ndim == 1:
            targets = targets[:, None] == np.arange(len(columns))
        data.targets = targets.astype(np.float32)
        data.targets[end - len(shares) : end] = shares
        meaning = f", as probabilities of {brief(schema.classes[1])}" if shares.ndim == 1 else ""
        data.notes.append(f"{part.where}: its {len(shares):,} labels are soft{meaning}.")


def _columns(part: Part, classes: list[str], target: str, one_class: bool) -> list[str]:
    """One for each class, as a submission or a prediction has them, or of two classes one for the second."""
    table, others = part.table, [name for name in part.table.columns if name != part.id]
    for prefix in "prob_", "":
        if {prefix + name for name in classes} <= set(others):
            return [prefix + name for name in classes]
    two = one_class and len(classes) == 2
    if two and f"prob_{classes[1]}" in others:
        return [f"prob_{classes[1]}"]
    name = others[0] if len(others) == 1 else target
    if name not in table or not labels.are_probabilities(table[name], least=1):
        return []
    if set(map(label_cells.spelling, table[name])) <= set(classes):
        return []
    if not two:
        raise UserError(
            f"{part.where}: {brief(name)} holds probabilities, and the classes are {listed(classes, 4)}.\n"
            f"Give soft labels in a column for each class, as in prob_{brief(classes[0])}."
        )
    return [name]
