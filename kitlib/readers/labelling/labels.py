"""What kind of task the target columns make, and their cells as targets. Several columns are `label_columns`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.tables import listed, natural, numbers, stray, words
from kitlib.feed import label_sets
from kitlib.feed.dataset import FIRST_RULES, Dataset, Schema
from kitlib.feed.label_sets import LabelSets
from kitlib.readers.labelling import label_cells, label_columns
from kitlib.readers.labelling.label_cells import CLASS_WORDS, FEW, composed, spelling, unclear
from kitlib.readers.parts import Given

_SOFT_WORDS = frozenset({"prob", "proba", "probability", "pseudo", "soft"})


def choose_task(
    table: pd.DataFrame, schema: Schema, sample: pd.DataFrame, where: str, classes: tuple[str, ...]
) -> None:
    """Fill in the task, unless the user gave it, and the separator. Binary is told apart once the classes are known."""
    known = set(map(label_cells.folded, classes))
    if len(schema.targets) > 1:
        if classes and not known & set(map(label_cells.folded, schema.targets)):
            schema.task = schema.task or "multihead"
        schema.task = schema.task or label_columns.task_of(table[schema.targets], sample, schema.rules, where)
        return
    name = schema.targets[0]
    cells = [cell for cell in map(str, pd.unique(table[name])) if cell]
    if not schema.task and schema.rules != FIRST_RULES and _plainly_soft(table[name]):
        schema.task = "binary"
    if classes and not schema.task:
        parts = {label_cells.folded(label) for cell in cells for label in _split(cell, _separator(cells))}
        schema.task = (
            "multilabel" if parts <= known and not set(map(label_cells.folded, cells)) <= known else "multiclass"
        )
    schema.task = schema.task or _task_of_cells(name, cells, where)
    if schema.kind.labels and not set(map(spelling, cells)) <= {"0", "1"}:
        soft = schema.rules != FIRST_RULES and are_probabilities(table[name])
        schema.separator = None if soft else _separator(cells)


def in_columns(schema: Schema) -> bool:
    """Whether each target column is read by itself, rather than one column as the names of classes."""
    return len(schema.targets) > 1 or not (schema.kind.one_class or schema.separator)


def are_probabilities(cells: pd.Series, least: int = 3) -> bool:
    """Whether it holds at least so many different numbers from 0 to 1, and not only those two."""
    values = numbers(cells.drop_duplicates())
    if values is None:
        return False
    values = np.unique(values[np.isfinite(values)])
    return bool(len(values) >= least and values[0] >= 0 and values[-1] <= 1 and (values % 1).any())


def classes_of(cells: pd.Series, separator: str | None) -> list[str]:
    labels = {composed(label): label for cell in pd.unique(cells) if cell for label in _split(str(cell), separator)}
    return [labels[key] for key in sorted(labels, key=natural)]


def shows_lists(cells: Sequence[str]) -> bool:
    """Whether the distinct cells show that a space stands between labels, and is no part of a name."""
    known, combined = _evidence([cell.split() for cell in cells])
    return any(known) or (combined and len({len(cell.split()) for cell in cells}) > 2)


def unlabelled(table: pd.DataFrame, schema: Schema, skip: bool) -> np.ndarray:
    """The rows that lack a label. In a list of labels, a blank is an answer.

    Where some rows lack only a part of their labels, blanks are usual, and a row of them counts only to `skip` it.
    """
    blank = np.zeros((len(table), len(schema.targets)), bool)
    for at, name in enumerate([] if schema.separator else schema.targets):
        codes, cells = pd.factorize(table[name], use_na_sentinel=False)
        spelled = pd.Series([str(cell) for cell in cells], dtype=object)
        values = numbers(label_cells.digits(spelled) if len(schema.targets) > 1 else spelled)
        blank[:, at] = (spelled == "").to_numpy()[codes] if values is None else ~np.isfinite(values)[codes]
    partly, wholly = np.any(blank, axis=1), np.all(blank, axis=1)
    if schema.rules == FIRST_RULES or schema.kind.one_class:
        return np.asarray(partly)
    return np.asarray(wholly & (skip or np.array_equal(partly, wholly)))


def attach(data: Dataset, sample: pd.DataFrame, where: str, given: Given) -> None:
    """Fill in the targets and the classes. Two classes make a binary task, unless the user has named the task."""
    schema, cells = data.schema, data.table[data.schema.targets[0]]
    named_task, schema.ordered = bool(given.task), bool(given.classes)
    if in_columns(schema):
        data.targets = label_columns.encode(data, sample, where, given.classes)
        if not named_task and schema.kind.numbers and len(schema.targets) == 1 and are_probabilities(cells):
            data.notes.append(f'If {brief(cells.name)} holds the probabilities of a class, set task="binary".')
    elif schema.task == "binary" and are_probabilities(cells):
        schema.classes = list(given.classes) if len(given.classes) == 2 else ["0", "1"]
        data.targets = label_cells.values(cells, schema.task, where).astype(np.float32)
        other = "" if named_task else ' If they are amounts, set task="regression".'
        data.notes.append(f"{where}: the values of {brief(cells.name)} are soft labels, the probabilities of 1.{other}")
    else:
        data.targets = _encode_names(cells, schema, sample, where, data.problems, given.classes)
    if not named_task and schema.task == "multiclass" and len(schema.classes) == 2 and data.targets.ndim == 1:
        schema.task = "binary"


def _encode_names(
    column: pd.Series, schema: Schema, sample: pd.DataFrame, where: str, problems: list[str], given: tuple[str, ...]
) -> np.ndarray | LabelSets:
    name, (codes, cells) = schema.targets[0], pd.factorize(column)
    labels = [_split(str(cell), schema.separator) for cell in cells]
    if schema.rules != FIRST_RULES:
        forms = label_cells.one_form([label for cell in labels for label in cell], sample)
        labels = [[forms[label] for label in cell] for cell in labels]
    order = natural if schema.rules == FIRST_RULES else lambda label: natural(composed(label))
    schema.classes = sorted({label for cell in labels for label in cell}, key=order)
    label_cells.check_classes(name, schema.classes, where, problems, least=1 if schema.separator else 2)
    if given:
        schema.classes = label_cells.in_order(schema.classes, given, name, where)
    position = {label: at for at, label in enumerate(schema.classes)}
    if schema.task == "binary" and len(position) != 2:
        raise UserError(
            f'{where}: task="binary" needs two classes, and {brief(name)} has: {listed(position)}.\nLeave task out.'
        )
    if schema.kind.one_class:
        return np.array([position[cell[0]] for cell in labels], np.int64)[codes]
    sets = LabelSets.of_lists([[position[label] for label in cell] for cell in labels], len(position)).take(codes)
    if empty := int((sets.sizes() == 0).sum()):
        problems.append(f"{where}: {empty:,} rows have a blank {brief(name)}. They count as having no label.")
    return sets if len(sets) * sets.width > label_sets.MOST_DENSE else sets[:]


def _plainly_soft(cells: pd.Series) -> bool:
    """Probabilities by their name, or because most rows have a hard 0 or 1, and both occur."""
    values = numbers(cells) if are_probabilities(cells) else None
    if values is None:
        return False
    mostly_hard = np.isin(values, (0, 1)).mean() >= 0.5 and np.isin((0, 1), values).all()
    return bool(mostly_hard or _SOFT_WORDS & set(words(str(cells.name))))


def _task_of_cells(name: str, cells: list[str], where: str) -> str:
    values = numbers(pd.Series(cells, dtype=object))
    separator = _separator(cells)
    lists = [_split(cell, separator) for cell in cells]
    several = [cell for cell in lists if len(cell) > 1]
    known, combined = _evidence(lists)
    if values is not None:
        if several and all(known):
            raise unclear(where, brief(name), "may hold decimal commas or lists of classes", "regression", "multilabel")
        values = np.unique(values[np.isfinite(values)])
        if len(values) <= 2:
            return "multiclass"
        if (values % 1 != 0).any():
            return "regression"
        if np.ptp(values) <= FEW or CLASS_WORDS & set(words(name)):
            return "multiclass"
        if values[0] < 0:
            return "regression"
        raise unclear(where, brief(name), f"holds {len(values):,} different whole numbers", "regression", "multiclass")
    if several:
        if separator in "|;" or cells[0].startswith("[") or all(known) or (combined and len({*map(len, lists)}) > 2):
            return "multilabel"
        if combined or any(known):
            raise unclear(
                where,
                brief(name),
                f"has cells such as {brief(separator.join(several[0]))!r}",
                "multilabel",
                "multiclass",
            )
    if odd := stray(pd.Series(cells)):
        raise UserError(
            f"{where}: {brief(name)} holds numbers, and {brief(odd)!r}, which is not a plain one.\n"
            'Write it as in 1234.5, or set task="multiclass" or task="multilabel" if these are classes.'
        )
    return "multiclass"


def _evidence(lists: list[list[str]]) -> tuple[list[bool], bool]:
    """For each cell of several labels, whether they all occur alone too; and whether cells outnumber labels."""
    alone = {cell[0] for cell in lists if len(cell) == 1}
    known = [set(cell) <= alone for cell in lists if len(cell) > 1]
    return known, len(lists) > len({label for cell in lists for label in cell})


def _separator(cells: list[str]) -> str:
    return next((mark for mark in "|;," if any(mark in cell for cell in cells)), " ")


def _split(cell: str, separator: str | None) -> list[str]:
    if separator is None:
        return [spelling(cell)]
    labels = [label.strip(" '\"") for label in cell.removeprefix("[").removesuffix("]").split(separator)]
    return [spelling(label) for label in labels if label]
