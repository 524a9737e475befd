"""Which columns are predicted, what kind of task they make, and their cells as numbers."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.feed import label_sets
from kitlib.feed.dataset import Schema
from kitlib.feed.label_sets import LabelSets
from kitlib.readers.run_lengths import is_rle
from kitlib.readers.table import BLANKS, column, listed, natural, numbers, stray, words

FEW = 20  # whole numbers within this span are classes
_TRUTH = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}


def choose_targets(
    table: pd.DataFrame, given: Sequence[str], taken: Sequence[str | None], asked: Sequence[str], where: str
) -> list[str]:
    """`taken` are the id and group columns, and `asked` the columns of the sample submission."""
    if given:
        return list(dict.fromkeys(column(table, name, where) for name in given))
    free = [name for name in table.columns if name not in taken and (table[name] != "").any()]
    free = [name for name in free if name in asked or not any(word.endswith(("fold", "folds")) for word in words(name))]
    by_name = {name.casefold(): name for name in free}
    sampled = [by_name[name.casefold()] for name in asked if name.casefold() in by_name]
    if masks := [name for name in sampled or free if is_rle(table[name])]:
        return masks
    if sampled and len(sampled) >= len(asked) - 1:
        return sampled
    classes = [name for name in free if len(asked) > 2 and set(asked[1:]) <= set(table[name])]
    usual = [name for name in free if name.lower() in ("target", "label", "labels", "class")]
    for candidates in (free, classes, usual):
        if len(candidates) == 1:
            return candidates
    if not free:
        return []
    raise UserError(
        f"{where}: which column is to be predicted? The candidates are: {listed(free)}.\n"
        f'Name one, as in target="{brief(free[-1])}", or give a list of them.'
    )


def choose_task(table: pd.DataFrame, schema: Schema, where: str) -> None:
    """Fill in the task, unless the user gave it, and the separator. Binary is told apart once the classes are known."""
    if len(schema.targets) > 1:
        schema.task = schema.task or _task_of_columns(table[schema.targets], where)
        return
    name = schema.targets[0]
    cells = [cell for cell in map(str, pd.unique(table[name])) if cell]
    schema.task = schema.task or _task_of_cells(name, cells, where)
    if schema.task == "multilabel" and not set(map(_spelling, cells)) <= {"0", "1"}:
        schema.separator = _separator(cells)


def shows_lists(cells: Sequence[str]) -> bool:
    """Whether the distinct cells show that a space stands between labels, and is no part of a name."""
    known, combined = _evidence([cell.split() for cell in cells])
    return any(known) or (combined and len({len(cell.split()) for cell in cells}) > 2)


def unlabelled(table: pd.DataFrame, schema: Schema) -> np.ndarray:
    """The rows that lack a label. In a list of labels, a blank is an answer."""
    blank = np.zeros(len(table), bool)
    for name in [] if schema.separator else schema.targets:
        codes, cells = pd.factorize(table[name], use_na_sentinel=False)
        spelled = pd.Series([str(cell) for cell in cells], dtype=object)
        values = numbers(spelled.map(_digit) if len(schema.targets) > 1 else spelled)
        blank |= (spelled == "").to_numpy()[codes] if values is None else ~np.isfinite(values)[codes]
    return blank


def encode(table: pd.DataFrame, schema: Schema, where: str, problems: list[str]) -> np.ndarray | LabelSets:
    """The targets of a Dataset. Fills in the classes."""
    if schema.task == "regression" or len(schema.targets) > 1 or (schema.task == "multilabel" and not schema.separator):
        schema.classes = list(schema.targets)
        values = np.stack([_values(table[name], schema.task, where) for name in schema.targets], axis=1)
        if schema.task in ("regression", "multilabel"):
            return values.astype(np.float32)
        if not ((values.sum(axis=1) == 1) & (values.max(axis=1) == 1)).all():
            raise UserError(f'{where}: not every row has a 1 in just one target column.\nSet task="multilabel".')
        return values.argmax(axis=1).astype(np.int64)

    codes, cells = pd.factorize(table[schema.targets[0]])
    labels = [_split(str(cell), schema.separator) for cell in cells]
    schema.classes = sorted({label for cell in labels for label in cell}, key=natural)
    position = {label: at for at, label in enumerate(schema.classes)}
    _check_classes(schema, where, problems)
    if schema.task != "multilabel":
        return np.array([position[cell[0]] for cell in labels], np.int64)[codes]
    sets = LabelSets.of_lists([[position[label] for label in cell] for cell in labels], len(position)).take(codes)
    if empty := int((sets.sizes() == 0).sum()):
        problems.append(
            f"{where}: {empty:,} rows have a blank {brief(schema.targets[0])}. They count as having no label."
        )
    return sets if len(sets) * sets.width > label_sets.MOST_DENSE else sets[:]


def _check_classes(schema: Schema, where: str, problems: list[str]) -> None:
    name, classes = schema.targets[0], schema.classes
    if schema.task == "binary" and len(classes) != 2:
        raise UserError(
            f'{where}: task="binary" needs two classes, and {brief(name)} has: {listed(classes)}.\nLeave task out.'
        )
    if not classes:
        raise UserError(
            f"{where}: no row has a label in {brief(name)}.\nFill them in, or set target= to another column."
        )
    if len(classes) < 2 and not schema.separator:
        raise UserError(
            f"{where}: every row has the same {brief(name)}, {listed(classes)}.\nTraining needs two classes."
        )
    folded = pd.Series([" ".join(label.casefold().split()) for label in classes])
    if alike := [label for label, twin in zip(classes, folded.duplicated(keep=False), strict=True) if twin]:
        problems.append(f"{where}: these classes differ only in case or spacing, and are kept apart: {listed(alike)}.")
    if vague := [label for label in classes if label.lower() in BLANKS - {"none"}]:
        problems.append(
            f"{where}: {listed(vague)} in {brief(name)} counts as a class. Clear the cells if it means no label."
        )


def _values(cells: pd.Series, task: str | None, where: str) -> np.ndarray:
    cells = cells.map({cell: _digit(str(cell)) for cell in pd.unique(cells)})
    values = numbers(cells)
    if values is None:
        odd = stray(cells) or next((cell for cell in cells if numbers(pd.Series([cell])) is None), cells.iloc[0])
        raise UserError(
            f"{where}: {brief(cells.name)} holds {brief(odd)!r}, which is not a plain number.\n"
            f"For {task}, write numbers as in 1234.5, or choose another task."
        )
    if (np.abs(values[np.isfinite(values)]) > np.finfo(np.float32).max).any():
        largest = cells.iloc[int(np.nanargmax(np.abs(values)))]
        raise UserError(
            f"{where}: {brief(cells.name)} holds {brief(largest)!r}, which is too large to train on.\n"
            "Mend it, or scale the column down."
        )
    if task != "regression" and not ((values >= 0) & (values <= 1)).all():
        raise UserError(
            f'{where}: {brief(cells.name)} has values outside 0 to 1.\nMend them, or set task="regression".'
        )
    return values


def _task_of_columns(table: pd.DataFrame, where: str) -> str:
    values = np.concatenate([_values(table[name].drop_duplicates(), "regression", where) for name in table.columns])
    values = values[np.isfinite(values)]
    if np.isin(values, (0, 1)).all():
        return "multilabel"
    if (values % 1 != 0).any() or values.max() > 1:
        return "regression"
    raise _unclear(where, listed(table.columns), "holds -1 beside 0 or 1", "multilabel", "regression")


def _task_of_cells(name: str, cells: list[str], where: str) -> str:
    values = numbers(pd.Series(cells, dtype=object))
    separator = _separator(cells)
    lists = [_split(cell, separator) for cell in cells]
    several = [cell for cell in lists if len(cell) > 1]
    known, combined = _evidence(lists)
    if values is not None:
        if several and all(known):
            raise _unclear(
                where, brief(name), "may hold decimal commas or lists of classes", "regression", "multilabel"
            )
        values = np.unique(values[np.isfinite(values)])
        if len(values) <= 2:
            return "multiclass"
        if (values % 1 != 0).any():
            return "regression"
        if np.ptp(values) <= FEW or {"id", "class", "category", "label", "labels"} & set(words(name)):
            return "multiclass"
        if values[0] < 0:
            return "regression"
        raise _unclear(where, brief(name), f"holds {len(values):,} different whole numbers", "regression", "multiclass")
    if several:
        if separator in "|;" or cells[0].startswith("[") or all(known) or (combined and len({*map(len, lists)}) > 2):
            return "multilabel"
        if combined or any(known):
            raise _unclear(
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


def _unclear(where: str, name: str, cause: str, one: str, other: str) -> UserError:
    return UserError(f'{where}: the task is unclear, because {name} {cause}.\nSet task="{one}" or task="{other}".')


def _separator(cells: list[str]) -> str:
    return next((mark for mark in "|;," if any(mark in cell for cell in cells)), " ")


def _split(cell: str, separator: str | None) -> list[str]:
    if separator is None:
        return [_spelling(cell)]
    labels = [label.strip(" '\"") for label in cell.removeprefix("[").removesuffix("]").split(separator)]
    return [_spelling(label) for label in labels if label]


def _digit(cell: str) -> str:
    return _TRUTH.get(cell.lower(), cell)


def _spelling(label: str) -> str:
    """3.0 is the class 3: a column with a blank in it is often saved that way."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)
