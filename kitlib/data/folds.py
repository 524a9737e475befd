"""Each row's validation fold: groups stay whole, labels are spread evenly, and rows stay where they were before."""

import dataclasses
import heapq
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.groups import UNKNOWN, first_of_each, in_sets, linked, patient_columns, same_value
from kitlib.data.image_table import TRAIN_ONLY, VALIDATION, ImageTable, plain
from kitlib.data.label_sets import LabelSets
from kitlib.data.tables import BLANKS, column, listed, natural, words

NEVER = -1  # the fold of a row that is only trained on
FREE = -2  # of one that has no fold yet
# scikit-learn takes time in proportion to groups x classes, and loops over the groups in Python.
MOST_CELLS, MOST_GROUPS = 20_000_000, 10_000
_TRAINED, _VALIDATED = {"train", "training"}, {"val", "valid", "validation"}


class Places(NamedTuple):
    """The folds of some rows, with keys by which a row is known again in another table."""

    ids: np.ndarray
    images: np.ndarray
    folds: np.ndarray

    def folds_of(self, rows: "Places") -> np.ndarray:
        """FREE for a row that is not among these. The image counts first: relabelling may move a file."""
        by_image = _look_up(self.images, self.folds, rows.images)
        return np.where(by_image != FREE, by_image, _look_up(self.ids, self.folds, rows.ids))

    def shares_an_image(self, rows: "Places") -> bool:
        return bool(np.isin(rows.images[rows.images != UNKNOWN], self.images).any())

    def after(self, earlier: "Places") -> "Places":
        """With the earlier rows that are not among these, so that they find their folds if they come back."""
        gone = self.folds_of(earlier) == FREE
        return Places(*(np.concatenate([own, old[gone]]) for own, old in zip(self, earlier, strict=True)))


def id_keys(ids: pd.Series) -> np.ndarray:
    texts = [str(id).encode(errors="surrogatepass") for id in ids.tolist()]
    return pd.util.hash_array(np.array(texts, object), categorize=False).view(np.int64)


def _look_up(keys: np.ndarray, folds: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A key that occurs in several folds tells nothing."""
    pairs = pd.DataFrame({"key": keys, "fold": folds})[keys != UNKNOWN]
    pairs = pairs.drop_duplicates().drop_duplicates("key", keep=False)
    return np.append(pairs["fold"].to_numpy(), np.int8(FREE))[pd.Index(pairs["key"]).get_indexer(wanted)]


@dataclasses.dataclass
class Split:
    """Which rows each fold trains on and validates."""

    folds: np.ndarray  # int8, one for each row
    # For each fold, rows of other folds that it does not train on, as they are related to a row that it validates.
    withheld: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    groups: np.ndarray | None = None  # the rows that were kept together, if any were
    places: Places | None = None  # for the experiments that follow
    only_fold: int | None = None  # where the starting weights have been trained on all the others
    notes: list[str] = dataclasses.field(default_factory=list)

    def training_rows(self, fold: int) -> np.ndarray:
        trained = self.folds != fold
        trained[self.withheld.get(fold, [])] = False
        return np.flatnonzero(trained)

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"places": self.places and list(self.places)}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Split":
        split = cls(**stored)
        split.places = split.places and Places(*split.places)
        return split


class Splitter:
    """Makes the split of some data. `copies` is the kinship of its identical images.

    The ids in each of the `sets` stay together too, as those of look-alike images should.
    """

    def __init__(
        self,
        data: ImageTable,
        copies: np.ndarray | None = None,
        find_patients: bool = True,
        sets: Sequence[Sequence[str]] = (),
    ) -> None:
        self.data, self.notes = data, list[str]()
        self.roles = np.zeros(len(data), np.int8) if data.roles is None else data.roles
        self.patients = patient_columns(data) if find_patients else []
        alone = np.arange(len(data))
        self.copies = alone if copies is None else copies
        kinships = [alone if data.groups is None else data.groups]
        kinships += [same_value(data.table[name]) for name in self.patients]
        if sets:
            kinships.append(in_sets(data.ids, sets))
        self.groups = linked(kinships)
        if self.patients:
            names = " or ".join(map(brief, self.patients))
            self.notes.append(f"Rows with the same {names} stay in one fold. Set group=False to split them singly.")
        if self.copies.max() + 1 < len(data):
            self._join_copies()

    def _join_copies(self) -> None:
        first = first_of_each(self.copies)
        again = np.flatnonzero(first != np.arange(len(first)))
        one, other = (brief(self.data.ids.iloc[row]) for row in (again[0], first[again[0]]))
        self.notes.append(
            f"{len(again):,} images are identical to an earlier one (first: {one} and {other}). "
            "No fold trains on a copy of an image that it validates."
        )
        joined = linked([self.groups, self.copies])
        # A placeholder image that many patients have would make one group of them. It is withheld instead.
        if np.bincount(joined).max() <= max(len(joined) / 2, np.bincount(self.copies).max()):
            self.groups = joined

    def is_given(self, folds: int, by: str | None) -> bool:
        """Whether the data or the user says which rows are validated."""
        return folds == 0 or by is not None or (folds == 1 and bool((self.roles == VALIDATION).any()))

    def assign(self, folds: int, seed: int, by: str | None = None, earlier: np.ndarray | None = None) -> np.ndarray:
        """Each row's fold, perhaps `by` a column. Rows keep their `earlier` folds, as far as groups allow."""
        data, rows = self.data, np.flatnonzero(self.roles != TRAIN_ONLY)
        assigned = np.full(len(data), NEVER, np.int8)
        if folds == 0:
            return assigned
        if by is not None:
            assigned[rows] = _from_column(data.table[column(data.table, by, "The table")].iloc[rows])
        elif self.is_given(folds, by):
            assigned[self.roles == VALIDATION] = 0
        else:
            groups = pd.factorize(self.groups[rows])[0]
            count = self._count(folds, int(groups.max()) + 1, len(rows))
            strata = _strata(data, rows, count)
            if earlier is None:
                assigned[rows] = _split(strata, groups, count, seed)
            else:
                count = max(count if folds > 1 else 2, int(earlier.max()) + 1)
                assigned[rows] = _around(earlier[rows], strata, groups, count, seed)
        return assigned

    def _count(self, folds: int, groups: int, rows: int) -> int:
        count = folds if folds > 1 else min(5, max(groups, 2))  # a single split is the first of five folds
        if groups >= count:
            return count
        what = "images" if groups == rows and self.data.groups is None else "groups"
        fix = ", or set group=False" if self.patients else ""
        why = "".join(f"\n{note}" for note in self.notes)
        raise UserError(f"{groups} {what} cannot make {count} folds.\nUse fewer folds, or add data{fix}.{why}")

    def split(self, folds: np.ndarray) -> Split:
        """External rows, and those of a split that was given, may be related to rows of another fold."""
        withheld, notes = {}, list(self.notes)
        for fold in np.unique(folds[folds >= 0]).tolist():
            validated = folds == fold
            related = np.zeros(len(folds), bool)
            for kinship in (self.groups, self.copies):
                related |= np.bincount(kinship, validated)[kinship] > 0
            rows = np.flatnonzero(related & ~validated)
            if len(rows):
                self._require_training_rows(fold, rows, ~validated)
                withheld[fold] = rows
        if withheld:
            left_out = len(np.unique(np.concatenate(list(withheld.values()))))
            notes.append(
                f"{left_out:,} rows share an image or a group with rows of another fold, which does not train on them."
            )
        grouped = self.groups.max() + 1 < len(folds)
        return Split(folds, withheld, self.groups.astype(np.int32) if grouped else None, notes=notes)

    def _require_training_rows(self, fold: int, withheld: np.ndarray, others: np.ndarray) -> None:
        own = self.roles != TRAIN_ONLY
        lost, total = int(own[withheld].sum()), int((own & others).sum())
        if lost > total / 2:
            names = f" ({listed(self.patients)})" if self.patients else ""
            raise UserError(
                f"{lost:,} of the {total:,} training rows of fold {fold} share an image or a group{names} with its "
                "validation rows, so its score would be too good.\n"
                "Let kitlib make the folds (folds=5, without `fold_column`), or set group=False if groups may be split."
            )


def assign_folds(data: ImageTable, folds: int, seed: int, column: str | None = None) -> np.ndarray:
    """From the table alone: no image is read."""
    return Splitter(data).assign(folds, seed, column)


def _around(earlier: np.ndarray, strata: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """A group stays where most of its rows were. A new one joins the fold with the fewest rows of its rarest label."""
    units, known = int(groups.max()) + 1, earlier >= 0
    of_group = np.full(units, FREE, np.int8)
    votes = pd.DataFrame({"group": groups[known], "fold": earlier[known]}).groupby(["group", "fold"]).size()
    winners = votes.sort_values(ascending=False, kind="stable").index.to_frame(index=False).drop_duplicates("group")
    of_group[winners["group"].to_numpy()] = winners["fold"].to_numpy()

    (ranks, rarest), sizes = _rarity(strata, groups), np.bincount(groups)
    placed = of_group[groups] >= 0
    held = np.zeros((strata.max() + 1, folds), np.int64)
    np.add.at(held, (ranks[placed], of_group[groups[placed]]), 1)
    totals = held.sum(axis=0).tolist()

    new = np.random.RandomState(seed).permutation(np.flatnonzero(of_group == FREE))
    new = new[np.lexsort((-sizes[new], rarest[new]))]
    emptiest: list[tuple[int, int, int]] = []
    last_label = None
    for group, label, size in zip(new.tolist(), rarest[new].tolist(), sizes[new].tolist(), strict=True):
        if label != last_label:
            emptiest, last_label = sorted(zip(held[label].tolist(), totals, range(folds), strict=True)), label
        count, _, fold = emptiest[0]
        of_group[group] = fold
        totals[fold] += size
        heapq.heapreplace(emptiest, (count + size, totals[fold], fold))
    return of_group[groups]


def _rarity(strata: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rank of each row's label, from the rarest, and the lowest such rank in each group."""
    ranks = np.argsort(np.argsort(np.bincount(strata), kind="stable"))[strata]
    rarest = np.full(groups.max() + 1, ranks.max())
    np.minimum.at(rarest, groups, ranks)
    return ranks, rarest


def _strata(data: ImageTable, rows: np.ndarray, folds: int) -> np.ndarray:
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
    rarest, sizes = _rarity(strata, groups)[1], np.bincount(groups)
    dealt = np.empty(len(sizes), np.int8)
    dealt[np.argsort(rarest * (sizes.max() + 1) - sizes, kind="stable")] = np.arange(len(sizes)) % folds
    return dealt[groups]


def _from_column(cells: pd.Series) -> np.ndarray:
    """The values in their natural order are folds 0, 1, 2 and so on. Blanks, -1 and train are never validated."""
    codes, distinct = pd.factorize(cells)
    values = [str(value).lower().removesuffix(".0") for value in distinct]
    named = sorted(set(values) - {"-1", *BLANKS, *_TRAINED}, key=natural)
    fold = {value: at for at, value in enumerate(named)}
    if set(named) <= {"true", "false"}:
        fold = {"false" if _TRAINED & set(words(str(cells.name))) else "true": 0}  # is_train, or is_valid
    elif set(named) <= _VALIDATED:
        fold = dict.fromkeys(named, 0)
    elif set(named) & _VALIDATED:
        raise UserError(
            f"fold_column={brief(cells.name)!r} holds {listed(named, 5)}, and "
            "a row is either trained on or validated.\n"
            "Keep only the rows of train and val, and pass that table as labels."
        )
    if len(named) > 100 or len(values) < 2 or max(fold.get(value, NEVER) for value in values) < 0:
        raise UserError(
            f"fold_column={brief(cells.name)!r} holds {listed(values, 5)}, which cannot be folds.\n"
            "Give a column with 2 to 100 fold numbers, or with train and val."
        )
    return np.array([fold.get(value, NEVER) for value in values], np.int8)[codes]
