"""Target columns as numbers: which cells are one class, which are no label, and the order of the classes."""

import dataclasses
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import label_sets
from kitlib.data.image_table import ImageTable
from kitlib.data.label_sets import LabelSets
from kitlib.data.naming import are_numbers, positive_class
from kitlib.data.schema import NO_CLASS, Options, Schema
from kitlib.data.split import Split
from kitlib.data.tables import BLANKS, listed, natural, numbers, stray

FEW = 20  # whole numbers within this span are classes
ROUNDING = 0.03  # shares sum to 1 within this
UNSURE = -1
ALPHABET = 3  # so many single letters in both cases may be an alphabet, and not slips of the hand
TRUTH = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}
SHARE = "\0"  # before a class's name, the column that holds its share of a soft label


# Cells


def whole(label: str) -> str:
    """3.0 is the class 3: a column with a blank in it is often saved that way."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def find_separator(cells: Sequence[str]) -> str:
    """What stands between the labels of one cell."""
    return next((mark for mark in "|;," if any(mark in cell for cell in cells)), " ")


def split_cell(cell: str, separator: str | None) -> list[str]:
    if separator is None:
        return [whole(cell)]
    labels = [label.strip(" '\"") for label in cell.removeprefix("[").removesuffix("]").split(separator)]
    return [whole(label) for label in labels if label]


def as_digits(cells: pd.Series) -> pd.Series:
    """With 1 for yes and 0 for no."""
    return cells.map({cell: TRUTH.get(str(cell).lower(), str(cell)) for cell in pd.unique(cells)})


def as_values(table: pd.DataFrame, task: str | None, where: str) -> np.ndarray:
    """Target columns as float64, with NaN where there is no value."""
    columns = []
    for name in table:
        cells = as_digits(table[name])
        values = numbers(cells)
        if values is None:
            odd = stray(cells) or next((cell for cell in cells if numbers(pd.Series([cell])) is None), cells.iloc[0])
            raise UserError(
                f"{where}: {brief(name)} holds {brief(odd)!r}, which is not a plain number.\n"
                f"For {task}, write numbers as in 1234.5, or choose another task."
            )
        values = np.where(np.isfinite(values), values, np.nan)
        too_large = np.abs(values) > np.finfo(np.float32).max
        if too_large.any():
            raise UserError(
                f"{where}: {brief(name)} holds {brief(cells.iloc[too_large.argmax()])!r}, which is too large to train "
                "on.\nMend it, or scale the column down."
            )
        columns.append(values)
    return np.stack(columns, axis=1)


def are_probabilities(cells: pd.Series, least: int = 3) -> bool:
    """Whether it holds at least so many different numbers from 0 to 1, and not only those two."""
    values = numbers(cells.drop_duplicates())
    if values is None:
        return False
    values = np.unique(values[np.isfinite(values)])
    return bool(len(values) >= least and values[0] >= 0 and values[-1] <= 1 and (values % 1).any())


def sum_to_one(values: np.ndarray) -> bool:
    return bool((np.abs(values.sum(axis=1) - 1) <= ROUNDING).all())


# Classes


class Classes(NamedTuple):
    names: list[str]
    position: dict[str, int]  # of each label, in any of its spellings
    ordered: bool  # whether the order means something


class Vocabulary:
    """What the user's `classes`, the sample submission and the classes that a run has stored say about the labels.

    Labels that differ only in case, spacing or Unicode form are one class, and N/A is none, unless they are named.
    """

    def __init__(self, stated: Sequence[str], sample: pd.DataFrame, stored_classes: Sequence[str] = ()) -> None:
        self.stated, self.sample, self.stored = list(stated), sample, list(stored_classes)
        self.headings = list(sample.columns[1:]) if sample.shape[1] > 2 else []  # which may be a column for each class
        named = set(self.stored) or set(map(_composed, [*stated, *self.headings]))
        self.named = Counter(map(_folded, named))
        apart = sorted(label for label in named if self.named[_folded(label)] > 1)  # such as a beside A
        self.apart = {_composed(label): label for label in apart} | {label: label for label in apart}

    def key(self, label: str) -> str:
        """What the spellings of one class have in common."""
        label = whole(label)
        return self.apart.get(label) or self.apart.get(_composed(label)) or _folded(label)

    def missing(self, cells: Iterable[str]) -> set[str]:
        """Those of a column's distinct cells that say, as N/A does, that there is no label."""
        cells = set(cells)
        marks = BLANKS - {"", "none"} - set(self.named)
        if "+" in cells:
            marks -= {"-", "--"}
        return {cell for cell in cells if cell.casefold() in marks}

    def classes(self, counts: Mapping[str, int], column: str, where: str, positive: bool = False) -> Classes:
        """From the number of rows of each label. With `positive`, of two classes the one that is asked for is last."""
        keys = {label: self.key(label) for label in counts}
        found = set(keys.values())
        if self.stored and found == set(map(self.key, self.stored)):
            names, ordered = self.stored, False  # `ordered` is stored too
        else:
            self._ask_about_alphabet(keys, column, where)
            names, ordered = self._in_order(self._spellings(counts), column, where, positive)
        position = {self.key(name): at for at, name in enumerate(names)}
        return Classes(list(names), {label: position[key] for label, key in keys.items()}, ordered)

    def _spellings(self, counts: Mapping[str, int]) -> dict[str, str]:
        """The name of each class, by its key: as the sample spells it, or else as most rows do."""
        names: dict[str, str] = {}
        for label in sorted(counts, key=lambda label: -counts[label]):
            names.setdefault(self.key(label), label)
        cells = list(pd.unique(self.sample.iloc[:, 1:4].to_numpy().ravel()))
        parts = [part for cell in cells for part in re.split(r"[ |;,]", cell)]
        for label in reversed(dict.fromkeys([*self.headings, *cells, *parts])):
            if self.key(label) in names:
                names[self.key(label)] = whole(label)
        return names

    def _in_order(self, names: dict[str, str], column: str, where: str, positive: bool) -> tuple[list[str], bool]:
        if self.stated:
            others = sorted(names[key] for key in names.keys() - set(map(self.key, self.stated)))
            if others:
                raise UserError(
                    f"{where}: {brief(column)} holds {listed(others, 8)}, and `classes` has only "
                    f"{listed(self.stated, 8)}.\nAdd what is missing to `classes`, or mend the labels."
                )
            return [names.get(self.key(label), whole(label)) for label in self.stated], True
        order = sorted(names.values(), key=lambda name: natural(_composed(name)))
        if positive and len(order) == 2 and not are_numbers(order):
            last = positive_class(order, column, list(self.sample.columns[1:]))
            if last is not None:
                return [order[1 - last], order[last]], True
        return order, False

    def _ask_about_alphabet(self, keys: dict[str, str], column: str, where: str) -> None:
        letters = sorted(label for label in keys if len(label) == 1 and label.islower())
        merged = [small for small in letters if keys[small] == keys.get(small.upper())]
        if len(merged) >= ALPHABET and not self.stated:
            raise UserError(
                f"{where}: {brief(column)} has letters in both cases, such as {merged[0]} and {merged[0].upper()}. "
                "Are those one class or two?\n"
                f"For two, set classes={sorted(keys)}. For one, list each letter only once."
            )


def _composed(label: str) -> str:
    """The same for an accented letter and for that letter followed by its accent, as macOS names folders."""
    return unicodedata.normalize("NFC", label)


def _folded(label: str) -> str:
    return " ".join(_composed(label).casefold().split())


def _counted(lists: list[list[str]], codes: np.ndarray) -> Counter[str]:
    """The rows of each label. `lists` are the labels of the distinct cells, and `codes` gives each row's cell."""
    counts: Counter[str] = Counter()
    for labels, rows in zip(lists, np.bincount(codes, minlength=len(lists)).tolist(), strict=True):
        for label in labels:
            counts[label] += rows
    return counts


# Targets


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
        blank[:, at] = (lacking & ~cells.isin(vocabulary.stated).to_numpy())[codes]
    partly, wholly = np.asarray(blank.any(axis=1)), np.asarray(blank.all(axis=1))
    if schema.plain_labels or schema.kind.one_class:
        return partly
    return wholly & (skip or np.array_equal(partly, wholly))


def encode_labels(data: ImageTable, main: Split, vocabulary: Vocabulary, options: Options) -> None:
    """Fill in the targets and the classes. Two classes make a binary task, unless the user has named the task."""
    schema, where = data.schema, main.where
    cells = data.table[schema.targets[0]]
    schema.ordered = bool(vocabulary.stated)
    if schema.kind.heads:
        data.targets = _encode_heads(data, vocabulary, options.stored.heads if options.stored else [], where)
    elif _in_columns(schema):
        data.targets = _encode_columns(data, vocabulary, where)
        if not options.task and schema.kind.numbers and len(schema.targets) == 1 and are_probabilities(cells):
            data.notes.append(f'If {brief(cells.name)} holds the probabilities of a class, set task="binary".')
    elif schema.task == "binary" and are_probabilities(cells):
        schema.classes = vocabulary.stated if len(vocabulary.stated) == 2 else ["0", "1"]
        data.targets = as_values(cells.to_frame(), schema.task, where)[:, 0].astype(np.float32)
        other = "" if options.task else ' If they are amounts, set task="regression".'
        data.notes.append(f"{where}: the values of {brief(cells.name)} are soft labels, the probabilities of 1.{other}")
    else:
        data.targets = _encode_names(data, len(main.table), vocabulary, where)
    if not options.task and schema.task == "multiclass" and len(schema.classes) == 2 and data.targets.ndim == 1:
        schema.task = "binary"
    if options.stored and options.stored.classes == schema.classes:
        schema.ordered |= options.stored.ordered


def _in_columns(schema: Schema) -> bool:
    """Whether each target column is read by itself, rather than one column as the names of classes."""
    return len(schema.targets) > 1 or not (schema.kind.one_class or schema.separator)


def _classes_of(data: ImageTable, name: str, counts: Counter[str], vocabulary: Vocabulary, where: str) -> Classes:
    distinct = {vocabulary.key(label): label for label in counts}
    if not distinct:
        raise UserError(
            f"{where}: no row has a label in {brief(name)}.\nFill them in, or set target= to another column."
        )
    if len(distinct) < 2 and not data.schema.separator:
        only = listed(distinct.values())
        raise UserError(f"{where}: every row has the same {brief(name)}, {only}.\nTraining needs two classes.")
    classes = vocabulary.classes(counts, name, where, positive=data.schema.kind.one_class)
    names = classes.names
    respelled = [f"{label} as {names[at]}" for label, at in classes.position.items() if label != names[at]]
    if respelled:
        data.notes.append(f"{where}: spellings of one class are read alike: {listed(respelled, 5)}.")
    return classes


def _encode_names(data: ImageTable, own_rows: int, vocabulary: Vocabulary, where: str) -> np.ndarray | LabelSets:
    """The first `own_rows` are the training data's, whose spelling counts before that of other data."""
    schema, name = data.schema, data.schema.targets[0]
    codes, cells = pd.factorize(data.table[name])
    lists = [split_cell(str(cell), schema.separator) for cell in cells]
    classes = _classes_of(data, name, _counted(lists, codes[:own_rows]), vocabulary, where)
    schema.classes, schema.ordered = classes.names, classes.ordered
    _require_two_if_binary(schema, where)
    positions = [[classes.position[label] for label in labels] for labels in lists]
    if schema.kind.one_class:
        return np.array(positions, np.int64)[codes, 0]
    sets = LabelSets.of_lists(positions, len(classes.names)).take(codes)
    empty = (sets.sizes() == 0).sum()
    if empty:
        data.problems.append(f"{where}: {empty:,} rows have a blank {brief(name)}. They count as having no label.")
    return sets if len(sets) * sets.width > label_sets.MOST_DENSE else sets[:]


def _require_two_if_binary(schema: Schema, where: str) -> None:
    if schema.task == "binary" and len(schema.classes) != 2:
        raise UserError(f'{where}: task="binary" needs two classes, not {listed(schema.classes)}.\nLeave task out.')


def _encode_columns(data: ImageTable, vocabulary: Vocabulary, where: str) -> np.ndarray:
    """Where each class or amount has a column of its own."""
    schema = data.schema
    if vocabulary.stated:
        by_key = {vocabulary.key(name): name for name in schema.targets}
        if set(by_key) != set(map(vocabulary.key, vocabulary.stated)):
            raise UserError(
                f"{where}: the target columns are {listed(schema.targets, 8)}, and `classes` has "
                f"{listed(vocabulary.stated, 8)}.\nName the same in both, or leave `classes` out."
            )
        schema.targets = [by_key[vocabulary.key(label)] for label in vocabulary.stated]
    schema.classes = list(schema.targets)
    values = as_values(data.table[schema.targets], schema.task, where)
    if schema.kind.one_class:
        return _one_class(data, values, where)

    blank, unsure = np.isnan(values), values == UNSURE
    if schema.plain_labels or values.shape[1] == 1 or not (schema.kind.labels or _are_sizes(values[~blank & ~unsure])):
        unsure[:] = False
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
    _report_gaps(data, blank, unsure, where)
    return values.astype(np.float32)


def _are_sizes(values: np.ndarray) -> bool:
    """Beside measurements that are never negative, -1 is a mark. On a scale such as -1 to 3, it is a step."""
    return bool(len(values) and values.min() >= 0 and ((values % 1 != 0).any() or values.max() > FEW))


def _one_class(data: ImageTable, values: np.ndarray, where: str) -> np.ndarray:
    """The class that has the 1, or else each class's share of the row."""
    _require_two_if_binary(data.schema, where)
    totals = values.sum(axis=1, keepdims=True)
    if np.isin(values, (0, 1)).all() and (totals == 1).all():
        return values.argmax(axis=1).astype(np.int64)
    sound = (values >= 0).all(axis=1) & (totals[:, 0] > 0)
    if not (values > 1).any():  # or else they are votes or percentages
        sound &= np.abs(totals[:, 0] - 1) <= ROUNDING
    if not sound.all():
        raise UserError(
            f"{where}: not every row has a 1 in just one target column, shares that sum to 1, or votes "
            f"(first: {brief(data.ids.iloc[sound.argmin()])}).\n"
            'Set task="multilabel", or task="multihead" if each column holds a class.'
        )
    data.notes.append(f"{where}: each row's shares of {listed(data.schema.classes, 3)} are its soft label.")
    shares = (values / totals).astype(np.float32)
    return shares[:, 1] if data.schema.task == "binary" else shares


def _encode_heads(data: ImageTable, vocabulary: Vocabulary, stored: list[list[str]], where: str) -> np.ndarray:
    schema, columns, marks = data.schema, [], []
    schema.heads, schema.classes = [], []
    for at, name in enumerate(schema.targets):
        own = Vocabulary(vocabulary.stated, vocabulary.sample, stored[at] if at < len(stored) else ())
        codes, cells = pd.factorize(data.table[name])
        labels = [whole(str(cell)) for cell in cells]
        absent = _absent_in_head(labels, own, name, where) - set(own.stated)
        counts = _counted([[] if label in absent else [label] for label in labels], codes)
        classes = _classes_of(data, name, counts, own, where)
        columns.append(np.array([classes.position.get(label, NO_CLASS) for label in labels])[codes])
        marks.append(np.array([label == str(UNSURE) for label in labels])[codes])
        schema.heads.append(classes.names)
        schema.classes += [f"{name}_{label}" for label in classes.names]
    targets, marked = np.stack(columns, axis=1).astype(np.int64), np.stack(marks, axis=1)
    _report_gaps(data, (targets == NO_CLASS) & ~marked, (targets == NO_CLASS) & marked, where)
    return targets


def _absent_in_head(cells: list[str], vocabulary: Vocabulary, name: str, where: str) -> set[str]:
    """Those of a head's distinct cells that are no class."""
    values = numbers(pd.Series(cells, dtype=object))
    if values is None:
        return {"", str(UNSURE)} | vocabulary.missing(cells)
    if (values % 1 > 0).sum() > FEW:
        raise UserError(
            f"{where}: {brief(name)} holds fractions, and each head needs classes.\n"
            "Leave it out of target, or define targets and losses in a subclass of kit.Task (docs/recipes.md)."
        )
    blanks = {cell for cell in cells if cell.lower() in BLANKS}
    return blanks if (values < UNSURE).any() else blanks | {str(UNSURE)}  # beside -2, -1 is a step on a scale


def _report_gaps(data: ImageTable, blank: np.ndarray, unsure: np.ndarray, where: str) -> None:
    gaps = blank | unsure
    if not gaps.any():
        return
    if gaps.all(axis=0).any():
        name = brief(data.schema.targets[gaps.all(axis=0).argmax()])
        raise UserError(f"{where}: no row has a label in {name}.\nFill them in, or leave it out of target.")
    meaning = '"no"' if data.schema.kind.labels else "0"
    data.problems.append(
        f"{where}: of {gaps.size:,} target cells, {blank.sum():,} are blank and {unsure.sum():,} are -1. They are left "
        f"out of loss and metric, which leaves {gaps.all(axis=1).sum():,} rows without any. "
        f"To make blanks mean {meaning}, fill them in, as in labels=table.fillna(0)."
    )


# Soft labels in other data, such as pseudo-labels, beside the training data's hard ones


def with_shares(split: Split, main: Split, schema: Schema, vocabulary: Vocabulary) -> Split:
    """If the labels of `split` are soft, it gets a hard one too, and is then read like any other."""
    if schema.plain_labels or not (schema.kind.one_class or schema.kind.labels):
        return split
    table, target = split.table, schema.targets[0]
    if _in_columns(schema):  # probabilities may stand where the 0 and 1 would
        names = {f"prob_{name}": name for name in schema.targets if name not in table}
        return dataclasses.replace(split, table=table.rename(columns=names))
    if are_probabilities(main.table[target]):
        return split
    codes, cells = pd.factorize(main.table[target])
    counts = _counted([split_cell(str(cell), schema.separator) if cell else [] for cell in cells], codes)
    classes = vocabulary.classes(counts, target, main.where, positive=schema.kind.one_class).names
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
        row = table.index[sound.argmin()]
        raise UserError(f"{split.where}: row {row} of {listed(columns, 3)} holds no probabilities.\n{fix}.")
    named = np.array(classes, object)
    hard = [schema.separator.join(named[row >= 0.5]) for row in shares] if schema.separator else named[shares.argmax(1)]
    added = pd.DataFrame(shares, table.index, [SHARE + vocabulary.key(name) for name in classes])
    table = pd.concat([table.drop(columns=columns).assign(**{target: hard}), added], axis=1)
    return dataclasses.replace(split, table=table)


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
    if name not in table or not are_probabilities(table[name], least=1) or set(map(whole, table[name])) <= set(classes):
        return []
    if not two:
        raise UserError(
            f"{split.where}: {brief(name)} holds probabilities, and the classes are {listed(classes, 4)}.\n"
            f"Give soft labels in a column for each class, as in prob_{brief(classes[0])}."
        )
    return [name]


def soften(data: ImageTable, splits: list[Split], vocabulary: Vocabulary) -> None:
    """Put in the shares that `with_shares` found."""
    schema, end = data.schema, 0
    columns = [SHARE + vocabulary.key(name) for name in schema.classes]
    for split in splits:
        end += len(split.table)
        if data.targets is None or not any(name.startswith(SHARE) for name in split.table.columns):
            continue
        targets, shares = data.targets[:], split.table.reindex(columns=columns, fill_value=0).to_numpy(np.float32)
        if schema.task == "binary":
            shares = shares[:, 1]
        elif targets.ndim == 1:
            targets = targets[:, None] == np.arange(len(columns))
        data.targets = targets.astype(np.float32)
        data.targets[end - len(shares) : end] = shares
        meaning = f", as probabilities of {brief(schema.classes[1])}" if shares.ndim == 1 else ""
        data.notes.append(f"{split.where}: its {len(shares):,} labels are soft{meaning}.")
