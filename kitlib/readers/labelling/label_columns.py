"""Targets in several columns: labels, numbers, the shares of classes, or a class in each. Some may be missing."""

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.tables import BLANKS, column, listed, natural, numbers, stray, words
from kitlib.feed.dataset import FIRST_RULES, Dataset
from kitlib.feed.targets import NO_CLASS
from kitlib.readers.labelling import label_cells
from kitlib.readers.labelling.label_cells import CLASS_WORDS, FEW
from kitlib.readers.labelling.target_choice import named_by_ids

ROUNDING = 0.03  # shares sum to 1 within this
UNSURE = -1
_AMOUNTS = frozenset({"count", "counts", "n", "num", "number", "total", "vote", "votes", "x", "y"})


def task_of(table: pd.DataFrame, sample: pd.DataFrame, rules: int, where: str) -> str:
    """`table` holds the target columns alone."""
    if rules != FIRST_RULES and any(_worded(table[name]) for name in table):
        return "multihead"
    values = _matrix(table, "regression", where)
    known = values[~np.isnan(values)]
    if rules != FIRST_RULES and _are_shares(values, table.columns, sample):
        return "multiclass"
    if np.isin(known, (0, 1)).all():
        return "multilabel"
    if (known % 1 != 0).any():
        return "regression"
    if known.max() > 1:
        return "regression" if rules == FIRST_RULES else _task_of_whole_numbers(table.columns, values, sample, where)
    if rules != FIRST_RULES and set(known) == {UNSURE, 0, 1}:
        return "multilabel"
    raise label_cells.unclear(where, listed(table.columns), "holds -1 beside 0 or 1", "multilabel", "regression")


def encode(data: Dataset, sample: pd.DataFrame, where: str, given: tuple[str, ...]) -> np.ndarray:
    """The targets of a Dataset. Fills in the classes."""
    schema, table = data.schema, data.table[data.schema.targets]
    if schema.kind.heads:
        return _heads(data, sample, where, given)
    if given:
        ordered = label_cells.in_order(schema.targets, given, "target", where)
        schema.targets = [column(table, name, where) for name in ordered]
        table = table[schema.targets]
    schema.classes = list(schema.targets)
    values = _matrix(table, schema.task, where)
    if schema.kind.one_class:
        return _one_class(data, values, where)
    blank, unsure = np.isnan(values), np.zeros(values.shape, bool)
    if schema.rules != FIRST_RULES and table.shape[1] > 1 and (schema.kind.labels or _stands_apart(values)):
        unsure = values == UNSURE
    values[unsure] = np.nan
    if schema.kind.labels and (outside := ((values < 0) | (values > 1)).any(axis=0)).any():
        raise UserError(
            f"{where}: {brief(table.columns[outside.argmax()])} has values outside 0 to 1.\n"
            'Mend them, or set task="regression".'
        )
    if schema.kind.labels and np.isnan(values).any() and not (values < 0.5).any():
        raise UserError(
            f"{where}: {listed(table.columns, 3)} hold no 0, and a blank or -1 counts as not known.\n"
            'If those mean "no", write 0 there, as in labels=table.fillna(0).replace(-1, 0).'
        )
    _tell_of_gaps(data, blank, unsure, where)
    return values.astype(np.float32)


def _matrix(table: pd.DataFrame, task: str | None, where: str) -> np.ndarray:
    return np.stack([label_cells.values(table[name], task, where) for name in table], axis=1)


def _worded(cells: pd.Series) -> bool:
    """Whether it holds names, and not numbers with a slip among them."""
    cells = label_cells.digits(cells.drop_duplicates())
    if numbers(cells) is not None or stray(cells):
        return False
    return bool(pd.to_numeric(cells, errors="coerce").notna().mean() < 0.5)


def _are_shares(values: np.ndarray, names: pd.Index, sample: pd.DataFrame) -> bool:
    """Fractions that sum to 1, or votes where the sample submission holds such fractions."""
    complete = values[~np.isnan(values).all(axis=1)]
    if not (complete >= 0).all():
        return False
    if (complete % 1 != 0).any():
        return _sum_to_one(complete)
    if not len(sample) or not set(names) <= set(sample.columns) or not complete.any(axis=1).all():
        return False
    example = sample[names].apply(pd.to_numeric, errors="coerce").to_numpy(float)
    several_labels = complete.max() == 1 and not _sum_to_one(complete)
    undecided = len(names) == 2 and complete.max() > 1 and (example == 0.5).all()  # any two probabilities start so
    return _sum_to_one(example) and bool((example % 1 != 0).any()) and not several_labels and not undecided


def _sum_to_one(values: np.ndarray) -> bool:
    return bool((np.abs(values.sum(axis=1) - 1) <= ROUNDING).all())


def _task_of_whole_numbers(names: pd.Index, values: np.ndarray, sample: pd.DataFrame, where: str) -> str:
    """Classes recur, and are few or numbered without a gap. Counts may look the same."""
    plain = []
    for name, cells in zip(names, values.T, strict=True):
        known = cells[cells >= 0]
        distinct, named = np.unique(known), bool(CLASS_WORDS & set(words(name)))
        if (cells < UNSURE).any() or not 2 <= len(distinct) <= len(known) / 2:
            return "regression"
        few, gapless = np.ptp(distinct) <= FEW, distinct[0] <= 1 and np.ptp(distinct) == len(distinct) - 1
        if not (few or gapless or named):
            return "regression"
        plain.append((few or named) and not _AMOUNTS & set(words(name)))
    example = pd.to_numeric(sample.iloc[:, 1:].to_numpy().ravel(), errors="coerce")
    per_class = not set(names) & set(sample.columns)  # then fractions in the sample are probabilities
    wants_fractions = (example % 1 > 0).any() and not (per_class and sample.shape[1] > 2)
    votes = len(np.unique(values.sum(axis=1))) == 1
    if (all(plain) or named_by_ids(list(names), sample)) and not wants_fractions and not votes:
        return "multihead"
    cause = "hold whole numbers, which may be classes, amounts or votes"
    error = label_cells.unclear(where, listed(names, 5), cause, "multihead", "regression", "multiclass")
    raise UserError(f"{error} They stand for these three, in that order.")


def _stands_apart(values: np.ndarray) -> bool:
    """Whether -1 is a mark among measurements that are never negative, and not a step on a scale such as -1 to 3."""
    others = values[~np.isnan(values) & (values != UNSURE)]
    return bool(len(others) and others.min() >= 0 and ((others % 1 != 0).any() or others.max() > FEW))


def _one_class(data: Dataset, values: np.ndarray, where: str) -> np.ndarray:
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


def _heads(data: Dataset, sample: pd.DataFrame, where: str, given: tuple[str, ...]) -> np.ndarray:
    schema, columns, unsure = data.schema, [], []
    for name in schema.targets:
        codes, cells = pd.factorize(data.table[name])
        labels = [label_cells.spelling(str(cell)) for cell in cells]
        values = numbers(pd.Series(labels, dtype=object))
        if values is not None and (values % 1 > 0).sum() > FEW:
            raise UserError(
                f"{where}: {brief(name)} holds fractions, and each head needs classes.\n"
                "Leave it out of target, or define targets and losses in a subclass of kit.Task (docs/tasks.md)."
            )
        absent = {""} if values is None else BLANKS
        if values is None or not (values < UNSURE).any():
            absent = absent | {str(UNSURE)}
        forms = label_cells.one_form([label for label in labels if label.lower() not in absent], sample)
        classes = sorted(set(forms.values()), key=lambda label: natural(label_cells.composed(label)))
        label_cells.check_classes(name, classes, where, data.problems)
        classes = label_cells.in_order(classes, given, name, where) if given else classes
        position = {label: at for at, label in enumerate(classes)}
        columns.append(np.array([position[forms[label]] if label in forms else NO_CLASS for label in labels])[codes])
        unsure.append(np.array([label == str(UNSURE) and label not in forms for label in labels])[codes])
        schema.heads.append(classes)
        schema.classes += [f"{name}_{label}" for label in classes]
    targets, marked = np.stack(columns, axis=1).astype(np.int64), np.stack(unsure, axis=1)
    _tell_of_gaps(data, (targets == NO_CLASS) & ~marked, marked, where)
    return targets


def _tell_of_gaps(data: Dataset, blank: np.ndarray, unsure: np.ndarray, where: str) -> None:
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
        text += " If -1 is a true value, return these columns from targets in a subclass of kit.Task (docs/tasks.md)."
    data.problems.append(text)
