"""Each row's validation fold: groups stay whole, and labels are spread evenly."""

import warnings

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import tables as table
from kitlib.feed.dataset import TRAIN_ONLY, VALIDATION, Dataset
from kitlib.feed.label_sets import LabelSets
from kitlib.feed.targets import plain

NEVER = -1
# scikit-learn takes time in proportion to groups x classes, and loops over the groups in Python.
MOST_CELLS, MOST_GROUPS = 20_000_000, 10_000
_TRAINED, _VALIDATED = {"train", "training"}, {"val", "valid", "validation"}


def assign_folds(data: Dataset, folds: int, seed: int, column: str | None = None) -> np.ndarray:
    """int8, one per row; -1 is never validated. With folds=1 the caller trains fold 0 only."""
    roles = np.zeros(len(data), np.int8) if data.roles is None else data.roles
    rows = np.flatnonzero(roles != TRAIN_ONLY)
    assigned = np.full(len(data), NEVER, np.int8)
    if folds == 0:
        return assigned
    if column is not None:
        assigned[rows] = _from_column(data.table[table.column(data.table, column, "The table")].iloc[rows])
    elif folds == 1 and (roles == VALIDATION).any():
        assigned[roles == VALIDATION] = 0
    else:
        groups = np.arange(len(rows)) if data.groups is None else pd.factorize(data.groups[rows])[0]
        units = int(groups.max()) + 1
        count = folds if folds > 1 else min(5, units)
        if units < max(count, 2):
            what = "images" if data.groups is None else "groups"
            raise UserError(f"{units} {what} cannot make {max(count, 2)} folds.\nUse fewer folds, or add data.")
        assigned[rows] = _split(_strata(data, rows, count), groups, count, seed)
    return assigned


def _strata(data: Dataset, rows: np.ndarray, folds: int) -> np.ndarray:
    """One label per row to spread evenly: its class, its band of values, or the rarest of its labels."""
    targets = plain(data, rows)
    if targets is None:
        return np.zeros(len(rows), np.int64)
    if isinstance(targets, LabelSets):
        return targets.least(np.argsort(np.argsort(targets.counts(), kind="stable")), targets.width)
    if targets.ndim == 1:
        return targets
    if data.schema.kind.numbers:
        edges = np.sort(targets[:, 0])[:: max(folds, len(rows) // 20)]
        return np.searchsorted(np.unique(edges), targets[:, 0], side="right")
    present = targets > 0.5
    present = present[:, np.argsort(present.sum(axis=0), kind="stable")]
    return np.where(present.any(axis=1), present.argmax(axis=1), present.shape[1])


def _split(strata: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    units, counts = int(groups.max()) + 1, np.bincount(strata)
    # The shuffle is ours, because scikit-learn's differs between its versions.
    groups = np.random.RandomState(seed).permutation(units)[groups]
    grouped = units < len(groups)
    if counts.max() >= folds and units * len(counts) <= MOST_CELLS and not (grouped and units > MOST_GROUPS):
        from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

        order, assigned = np.argsort(groups, kind="stable"), np.empty(len(groups), np.int8)
        splitter = StratifiedGroupKFold(folds) if grouped else StratifiedKFold(folds)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # inspect names the rare classes
            for fold, (_, held) in enumerate(splitter.split(order, strata[order], groups[order])):
                assigned[order[held]] = fold
        if np.bincount(assigned, minlength=folds).all():
            return assigned
    return _deal(strata, groups, folds)


def _deal(strata: np.ndarray, groups: np.ndarray, folds: int) -> np.ndarray:
    """Sort the groups by their rarest label and their size, and deal them out like cards."""
    rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))
    sizes = np.bincount(groups)
    rarest = np.full(len(sizes), len(rarity))
    np.minimum.at(rarest, groups, rarity[strata])
    dealt = np.empty(len(sizes), np.int8)
    dealt[np.argsort(rarest * (sizes.max() + 1) - sizes, kind="stable")] = np.arange(len(sizes)) % folds
    return dealt[groups]


def _from_column(cells: pd.Series) -> np.ndarray:
    """The values in their natural order are folds 0, 1, 2 and so on. Blanks, -1 and train are never validated."""
    codes, distinct = pd.factorize(cells)
    values = [str(value).lower().removesuffix(".0") for value in distinct]
    named = sorted(set(values) - {"-1", *table.BLANKS, *_TRAINED}, key=table.natural)
    fold = {value: at for at, value in enumerate(named)}
    if set(named) <= {"true", "false"}:
        fold = {"false" if _TRAINED & set(table.words(str(cells.name))) else "true": 0}  # is_train, or is_valid
    elif set(named) <= _VALIDATED:
        fold = dict.fromkeys(named, 0)
    elif set(named) & _VALIDATED:
        raise UserError(
            f"fold_column={brief(cells.name)!r} holds {table.listed(named, 5)}, and "
            "a row is either trained on or validated.\n"
            "Keep only the rows of train and val, and pass that table as labels."
        )
    if len(named) > 100 or len(values) < 2 or max(fold.get(value, NEVER) for value in values) < 0:
        raise UserError(
            f"fold_column={brief(cells.name)!r} holds {table.listed(values, 5)}, which cannot be folds.\n"
            "Give a column with 2 to 100 fold numbers, or with train and val."
        )
    return np.array([fold.get(value, NEVER) for value in values], np.int8)[codes]
