"""Target columns as numbers: classes, lists of labels, amounts, shares of classes, or a class in each column."""

import dataclasses

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import label_sets
from kitlib.data.classes import Classes, Vocabulary, are_probabilities, as_digits, as_values, split_cell, whole
from kitlib.data.image_table import ImageTable
from kitlib.data.label_sets import LabelSets
from kitlib.data.schema import FIRST_RULES, NO_CLASS, SECOND_RULES, Schema
from kitlib.data.split import Split
from kitlib.data.tables import BLANKS, listed, numbers

FEW = 20  # whole numbers within this span are classes
ROUNDING = 0.03  # shares sum to 1 within this
UNSURE = -1
SHARE = "\0"  # before a class's name, the column that holds its share


def unlabelled(table: pd.DataFrame, schema: Schema, vocabulary: Vocabulary, skip: bool) -> np.ndarray:
    """The rows that lack a label. In a list of labels, a blank is an answer and N/A is not.

    Where some rows lack only a part of their labels, blanks are usual, and a row of them counts only to `skip` it.
    """
    blank = np.zeros((len(table), len(schema.targets)), bool)
    for at, name in enumerate(schema.targets):
        codes, distinct = pd.factorize(table[name], use_na_sentinel=False)
        cells = pd.Series([str(cell) for cell in distinct], dtype=object)
        lacking = cells.isin(vocabulary.missing(cells)).to_numpy()
        if not schema.separator:
            values = numbers(as_digits(cells) if len(schema.targets) > 1 else cells)
            lacking = lacking | ((cells == "").to_numpy() if values is None else ~np.isfinite(values))
        if vocabulary.stated:
            lacking = lacking & ~cells.isin(vocabulary.stated).to_numpy()
        blank[:, at] = lacking[codes]
    partly, wholly = np.any(blank, axis=1), np.all(blank, axis=1)
    if schema.rules == FIRST_RULES or schema.kind.one_class:
        return np.asarray(partly)
    return np.asarray(wholly & (skip or np.array_equal(partly, wholly)))


def encode_labels(data: ImageTable, main: Split, vocabulary: Vocabulary, named_task: bool) -> None:
    """Fill in the targets and the classes. Two classes make a binary task, unless the user has named the task."""
    schema, where = data.schema, main.where
    cells = data.table[schema.targets[0]]
    schema.ordered = bool(vocabulary.stated)
    if schema.kind.heads:
        data.targets = _encode_heads(data, vocabulary, where)
    elif _in_columns(schema):
        data.targets = _encode_columns(data, vocabulary, where)
        if not named_task and schema.kind.numbers and len(schema.targets) == 1 and are_probabilities(cells):
            data.notes.append(f'If {brief(cells.name)} holds the probabilities of a class, set task="binary".')
    elif schema.task == "binary" and are_probabilities(cells):
        schema.classes = vocabulary.stated if len(vocabulary.stated) == 2 else ["0", "1"]
        data.targets = as_values(cells.to_frame(), schema.task, where)[:, 0].astype(np.float32)
        other = "" if named_task else ' If they are amounts, set task="regression".'
        data.notes.append(f"{where}: the values of {brief(cells.name)} are soft labels, the probabilities of 1.{other}")
    else:
        data.targets = _encode_names(data, len(main.table), vocabulary, where)
    if not named_task and schema.task == "multiclass" and len(schema.classes) == 2 and data.targets.ndim == 1:
        schema.task = "binary"


def sum_to_one(values: np.ndarray) -> bool:
    return bool((np.abs(values.sum(axis=1) - 1) <= ROUNDING).all())


def _in_columns(schema: Schema) -> bool:
    """Whether each target column is read by itself, rather than one column as the names of classes."""
    return len(schema.targets) > 1 or not (schema.kind.one_class or schema.separator)


# One column of names.


def _encode_names(data: ImageTable, own_rows: int, vocabulary: Vocabulary, where: str) -> np.ndarray | LabelSets:
    """The first `own_rows` are the training data's, whose spelling counts before that of other data."""
    schema, name = data.schema, data.schema.targets[0]
    codes, cells = pd.factorize(data.table[name])
    lists = [split_cell(str(cell), schema.separator) for cell in cells]
    labels = _commonest_first(lists, codes[:own_rows], schema.rules)
    _require_classes(name, list({vocabulary.key(label): label for label in labels}.values()), schema, where)
    classes = vocabulary.classes(labels, name, where, positive=schema.kind.one_class)
    schema.classes, schema.ordered = classes.names, classes.ordered
    _note_spellings(data, classes, where)
    if schema.task == "binary" and len(classes.names) != 2:
        raise UserError(
            f'{where}: task="binary" needs two classes, and {brief(name)} has: {listed(classes.names)}.\n'
            "Leave task out."
        )
    positions = [[classes.position[label] for label in cell] for cell in lists]
    if schema.kind.one_class:
        return np.array(positions, np.int64)[codes, 0]
    sets = LabelSets.of_lists(positions, len(classes.names)).take(codes)
    if empty := int((sets.sizes() == 0).sum()):
        data.problems.append(f"{where}: {empty:,} rows have a blank {brief(name)}. They count as having no label.")
    return sets if len(sets) * sets.width > label_sets.MOST_DENSE else sets[:]


def _commonest_first(lists: list[list[str]], codes: np.ndarray, rules: int) -> list[str]:
    """The distinct labels of the cells `lists`, where `codes` gives each row's cell."""
    counts: dict[str, int] = {}
    for labels, rows in zip(lists, np.bincount(codes, minlength=len(lists)).tolist(), strict=True):
        for label in labels:
            counts[label] = counts.get(label, 0) + rows
    return list(counts) if rules <= SECOND_RULES else sorted(counts, key=lambda label: -counts[label])


def _require_classes(name: str, classes: list[str], schema: Schema, where: str) -> None:
    if not classes:
        raise UserError(
            f"{where}: no row has a label in {brief(name)}.\nFill them in, or set target= to another column."
        )
    if len(classes) < 2 and not schema.separator:
        raise UserError(
            f"{where}: every row has the same {brief(name)}, {listed(classes)}.\nTraining needs two classes."
        )


def _note_spellings(data: ImageTable, classes: Classes, where: str) -> None:
    respelled = [
        f"{label} as {classes.names[at]}" for label, at in classes.position.items() if label != classes.names[at]
    ]
    if respelled:
        data.notes.append(f"{where}: spellings of one class are read alike: {listed(respelled, 5)}.")


# Several columns.


def _encode_columns(data: ImageTable, vocabulary: Vocabulary, where: str) -> np.ndarray:
    schema = data.schema
    schema.targets = vocabulary.columns_in_order(schema.targets, where)
    schema.classes = list(schema.targets)
    values = as_values(data.table[schema.targets], schema.task, where)
    if schema.kind.one_class:
        return _one_class(data, values, where)
    blank, unsure = np.isnan(values), np.zeros(values.shape, bool)
    if schema.rules != FIRST_RULES and values.shape[1] > 1 and (schema.kind.labels or _stands_apart(values)):
        unsure = values == UNSURE
    values[unsure] = np.nan
    outside = ((values < 0) | (values > 1)).any(axis=0)
    if schema.kind.labels and outside.any():
        raise UserError(
            f"{where}: {brief(schema.targets[outside.argmax()])} has values outside 0 to 1.\n"
            'Mend them, or set task="regression".'
        )
    if schema.kind.labels and np.isnan(values).any() and not (values < 0.5).any():
        raise UserError(
            f"{where}: {listed(schema.targets, 3)} hold no 0, and a blank or -1 counts as not known.\n"
            'If those mean "no", write 0 there, as in labels=table.fillna(0).replace(-1, 0).'
        )
    _tell_of_gaps(data, blank, unsure, where)
    return values.astype(np.float32)


def _stands_apart(values: np.ndarray) -> bool:
    """Whether -1 is a mark among measurements that are never negative, and not a step on a scale such as -1 to 3."""
    others = values[~np.isnan(values) & (values != UNSURE)]
    return bool(len(others) and others.min() >= 0 and ((others % 1 != 0).any() or others.max() > FEW))


def _one_class(data: ImageTable, values: np.ndarray, where: str) -> np.ndarray:
    """The class that has the 1, or else each class's share of the row."""
    schema, totals = data.schema, values.sum(axis=1, keepdims=True)
    if schema.task == "binary" and values.shape[1] != 2:
        raise UserError(f'{where}: task="binary" needs two classes, not {listed(schema.classes)}.\nLeave task out.')
    if np.isin(values, (0, 1)).all() and (totals == 1).all():
        return values.argmax(axis=1).astype(np.int64)
    votes = (values % 1 == 0).all() and values.max() > 1
    sound = (values >= 0).all(axis=1) & (totals[:, 0] > 0)
    if not votes and not (values > 1).any():  # percentages are votes too
        sound &= np.abs(totals[:, 0] - 1) <= ROUNDING
    if not sound.all():
        raise UserError(
            f"{where}: not every row has a 1 in just one target column, shares that sum to 1, or votes "
            f"(first: {brief(data.ids.iloc[sound.argmin()])}).\n"
            'Set task="multilabel", or task="multihead" if each column holds a class.'
        )
    data.notes.append(f"{where}: each row's shares of {listed(schema.classes, 3)} are its soft label.")
    shares = (values / totals).astype(np.float32)
    return shares[:, 1] if schema.task == "binary" else shares


def _encode_heads(data: ImageTable, vocabulary: Vocabulary, where: str) -> np.ndarray:
    schema, columns, unsure = data.schema, [], []
    for name in schema.targets:
        codes, cells = pd.factorize(data.table[name])
        spelled = [whole(str(cell)) for cell in cells]
        absent = _absent_in_head(spelled, vocabulary, name, where)
        labels = _commonest_first([[] if label in absent else [label] for label in spelled], codes, schema.rules)
        _require_classes(name, list({vocabulary.key(label): label for label in labels}.values()), schema, where)
        classes = vocabulary.classes(labels, name, where)
        _note_spellings(data, classes, where)
        columns.append(np.array([classes.position.get(label, NO_CLASS) for label in spelled])[codes])
        unsure.append(np.array([label == str(UNSURE) and label in absent for label in spelled])[codes])
        schema.heads.append(classes.names)
        schema.classes += [f"{name}_{label}" for label in classes.names]
    targets, marked = np.stack(columns, axis=1).astype(np.int64), np.stack(unsure, axis=1)
    _tell_of_gaps(data, (targets == NO_CLASS) & ~marked, marked, where)
    return targets


def _absent_in_head(cells: list[str], vocabulary: Vocabulary, name: str, where: str) -> set[str]:
    """Those of a head's distinct cells that are no class."""
    values = numbers(pd.Series(cells, dtype=object))
    if values is None:
        return ({"", str(UNSURE)} | vocabulary.missing(cells)) - set(vocabulary.stated)
    if (values % 1 > 0).sum() > FEW:
        raise UserError(
            f"{where}: {brief(name)} holds fractions, and each head needs classes.\n"
            "Leave it out of target, or define targets and losses in a subclass of kit.Task (docs/recipes.md)."
        )
    absent = {cell for cell in cells if cell.lower() in BLANKS}
    if not (values < UNSURE).any():  # or else -1 is a step on a scale
        absent.add(str(UNSURE))
    return absent - set(vocabulary.stated)


def _tell_of_gaps(data: ImageTable, blank: np.ndarray, unsure: np.ndarray, where: str) -> None:
    gaps = blank | unsure
    if not gaps.any():
        return
    if (empty := gaps.all(axis=0)).any():
        name = brief(data.schema.targets[empty.argmax()])
        raise UserError(f"{where}: no row has a label in {name}.\nFill them in, or leave it out of target.")
    counts = [f"{cells.sum():,} {word}" for cells, word in ((blank, "are blank"), (unsure, "are -1")) if cells.any()]
    text = f"{where}: of {gaps.size:,} target cells, {' and '.join(counts)}. They are left out of loss and metric."
    if rows := int(gaps.all(axis=1).sum()):
        text += f" That leaves {rows:,} rows without any."
    if blank.any():
        meaning = '"no"' if data.schema.kind.labels else "0"
        text += f" To make blanks mean {meaning}, fill them in, as in labels=table.fillna(0)."
    if unsure.any() and data.schema.kind.numbers:
        text += " If -1 is a true value, return these columns from targets in a subclass of kit.Task (docs/recipes.md)."
    data.problems.append(text)


# Soft labels in other data, such as pseudo-labels, beside the training data's hard ones.


def with_shares(split: Split, main: Split, schema: Schema, vocabulary: Vocabulary) -> Split:
    """If the labels of `part` are soft, it gets a hard one too, and is then read like any other."""
    if schema.rules == FIRST_RULES or not (schema.kind.one_class or schema.kind.labels):
        return split
    table, target = split.table, schema.targets[0]
    if _in_columns(schema):  # probabilities may stand where the 0 and 1 would
        names = {f"prob_{name}": name for name in schema.targets if name not in table}
        return dataclasses.replace(split, table=table.rename(columns=names))
    if are_probabilities(main.table[target]):
        return split
    codes, cells = pd.factorize(main.table[target])
    lists = [split_cell(str(cell), schema.separator) if cell else [] for cell in cells]
    labels = _commonest_first(lists, codes, schema.rules)
    classes = vocabulary.classes(labels, target, main.where, positive=schema.kind.one_class).names
    columns = _share_columns(split, classes, target, schema.kind.one_class)
    if not columns:
        return split

    shares = as_values(table[columns], schema.task, split.where)
    if len(columns) < len(classes):
        shares = np.hstack([1 - shares, shares])
    sound, fix = ((shares >= 0) & (shares <= 1)).all(axis=1), "Give numbers from 0 to 1"
    if schema.kind.one_class:
        sound &= np.abs(shares.sum(axis=1) - 1) <= ROUNDING
        fix += " that sum to 1"
    if not sound.all():
        raise UserError(
            f"{split.where}: row {table.index[sound.argmin()]} of {listed(columns, 3)} holds no probabilities.\n{fix}."
        )
    named = np.array(classes, object)
    hard = [schema.separator.join(named[row >= 0.5]) for row in shares] if schema.separator else named[shares.argmax(1)]
    added = pd.DataFrame(shares, table.index, [SHARE + vocabulary.key(name) for name in classes])
    table = pd.concat([table.drop(columns=columns).assign(**{target: hard}), added], axis=1)
    return dataclasses.replace(split, table=table)


def soften(data: ImageTable, splits: list[Split], vocabulary: Vocabulary) -> None:
    """Put in the shares that `with_shares` found."""
    schema, end = data.schema, 0
    columns = [SHARE + vocabulary.key(name) for name in schema.classes]
    for split in splits:
        end += len(split.table)
        if not any(name.startswith(SHARE) for name in split.table.columns):
            continue
        assert data.targets is not None
        targets, shares = data.targets[:], split.table.reindex(columns=columns, fill_value=0).to_numpy(np.float32)
        if schema.task == "binary":
            shares = shares[:, 1]
        elif targets.ndim == 1:
            targets = targets[:, None] == np.arange(len(columns))
        data.targets = targets.astype(np.float32)
        data.targets[end - len(shares) : end] = shares
        meaning = f", as probabilities of {brief(schema.classes[1])}" if shares.ndim == 1 else ""
        data.notes.append(f"{split.where}: its {len(shares):,} labels are soft{meaning}.")


def _share_columns(split: Split, classes: list[str], target: str, one_class: bool) -> list[str]:
    """One for each class, as a submission or a prediction has them, or of two classes one for the second."""
    table, others = split.table, [name for name in split.table.columns if name != split.id]
    for prefix in "prob_", "":
        if {prefix + name for name in classes} <= set(others):
            return [prefix + name for name in classes]
    two = one_class and len(classes) == 2
    if two and f"prob_{classes[1]}" in others:
        return [f"prob_{classes[1]}"]
    name = others[0] if len(others) == 1 else target
    if name not in table or not are_probabilities(table[name], least=1):
        return []
    if set(map(whole, table[name])) <= set(classes):
        return []
    if not two:
        raise UserError(
            f"{split.where}: {brief(name)} holds probabilities, and the classes are {listed(classes, 4)}.\n"
            f"Give soft labels in a column for each class, as in prob_{brief(classes[0])}."
        )
    return [name]
