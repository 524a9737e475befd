"""Each row's validation fold. Patients and identical images stay together, and labels are spread evenly.

A kinship is an array with a number for every row, which related rows share.
"""

import contextlib
import dataclasses
import hashlib
import re
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.base.report import tracked
from kitlib.base.threads import READERS, overlapped
from kitlib.data.image_table import TRAIN_ONLY, VALIDATION, ImageTable, plain
from kitlib.data.labels import LabelSets
from kitlib.data.tables import BLANKS, column, listed, natural, words
from kitlib.loading.bands import values
from kitlib.loading.source import Source

NEVER = -1  # the fold of a row that is only trained on
FREE = -2  # of one that has no fold yet
UNKNOWN = 0  # the key of an image that cannot be read, or that only the user's code can
PATIENT = re.compile(
    r"(anon|id)?(patient|subject|subj|person|participant|user|case|lesion|study|(pat|exam)(?=id))"
    r"(u?id|idx|identifier|key|hash|no|nr|nbr|num|number|code|name|instanceuid)?"
)
# scikit-learn takes time in proportion to groups x classes, and loops over the groups in Python.
MOST_CELLS, MOST_GROUPS = 20_000_000, 10_000


@dataclasses.dataclass
class Folds:
    """Which rows each fold trains on and validates."""

    folds: np.ndarray  # int8, one for each row
    # For each fold, rows of other folds that it does not train on, as they are related to a row that it validates.
    withheld: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    groups: np.ndarray | None = None  # the rows that were kept together, if any were
    places: list[np.ndarray] | None = None  # keys of ids, keys of images, and their folds, for later experiments
    only_fold: int | None = None  # where the starting weights have been trained on all the others
    notes: list[str] = dataclasses.field(default_factory=list)

    def training_rows(self, fold: int) -> np.ndarray:
        trained = self.folds != fold
        trained[self.withheld.get(fold, [])] = False
        return np.flatnonzero(trained)


class Splitter:
    """Makes the split of some data. `copies` is the kinship of its identical images, and `sets` are lists of ids."""

    def __init__(
        self, data: ImageTable, copies: np.ndarray | None = None, find_patients: bool = True, sets: Sequence = ()
    ) -> None:
        self.data, self.notes = data, list[str]()
        self.roles = np.zeros(len(data), np.int8) if data.roles is None else data.roles
        self.copies = np.arange(len(data)) if copies is None else copies
        kinships = [np.arange(len(data)) if data.groups is None else data.groups]
        for name in patient_columns(data) if find_patients else ():
            kinships.append(kinship_of(_names_in(data.table[name])))
            self.notes.append(f"Rows with the same {brief(name)} stay in one fold. Set group=False to split them.")
        if sets:
            kinships.append(_in_sets(data.ids, sets))
        self.groups = linked(kinships)
        repeats = len(data) - self.copies.max() - 1
        if repeats:
            self.notes.append(f"{repeats:,} images are copies. No fold trains on a copy of an image that it validates.")
            joined = linked([self.groups, self.copies])
            # A placeholder image that many patients have would make one group of them. It is withheld instead.
            if np.bincount(joined).max() <= max(len(joined) / 2, np.bincount(self.copies).max()):
                self.groups = joined

    def is_given(self, folds: int, by: str | None) -> bool:
        """Whether the data or the user says which rows are validated."""
        return folds == 0 or by is not None or (folds == 1 and bool((self.roles == VALIDATION).any()))

    def assign(self, folds: int, seed: int, by: str | None = None) -> np.ndarray:
        """Each row's fold, perhaps `by` a column."""
        data, rows = self.data, np.flatnonzero(self.roles != TRAIN_ONLY)
        assigned = np.full(len(data), NEVER, np.int8)
        if folds and by is not None:
            assigned[rows] = _from_column(data.table[column(data.table, by, "The table")].iloc[rows])
        elif folds and self.is_given(folds, by):
            assigned[self.roles == VALIDATION] = 0
        elif folds:
            groups = pd.factorize(self.groups[rows])[0]
            units = int(groups.max()) + 1
            count = folds if folds > 1 else min(5, max(units, 2))  # a single split is the first of five folds
            if units < count:
                what = "images" if units == len(rows) and data.groups is None else "groups"
                fixes = "\n".join(["Use fewer folds, or add data.", *self.notes])
                raise UserError(f"{units} {what} cannot make {count} folds.\n{fixes}")
            assigned[rows] = _spread(_strata(data, rows, count), groups, count, seed)
        return assigned

    def split(self, folds: np.ndarray) -> Folds:
        """External rows, and those of a split that was given, may be related to rows of another fold."""
        withheld, notes, own = {}, list(self.notes), self.roles != TRAIN_ONLY
        for fold in np.unique(folds[folds >= 0]).tolist():
            validated, related = folds == fold, np.zeros(len(folds), bool)
            for kinship in (self.groups, self.copies):
                related |= np.bincount(kinship, validated)[kinship] > 0
            rows = np.flatnonzero(related & ~validated)
            if own[rows].sum() > (own & ~validated).sum() / 2:
                raise UserError(
                    f"Most training rows of fold {fold} share an image or a group with its validation rows.\n"
                    "Let kitlib make the folds (folds=5, no `fold_column`), or set group=False if groups may be split."
                )
            if len(rows):
                withheld[fold] = rows
                notes.append(f"Fold {fold} leaves out {len(rows):,} rows that share an image or a group with its own.")
        grouped = self.groups.max() + 1 < len(folds)
        return Folds(folds, withheld, self.groups.astype(np.int32) if grouped else None, notes=notes)


def _strata(data: ImageTable, rows: np.ndarray, folds: int) -> np.ndarray:
    """One label per row to spread evenly: its class, its band of values, or the rarest of its labels."""
    targets = plain(data, rows)
    if targets is None:
        return np.zeros(len(rows), np.int64)
    if targets.ndim == 1:
        return targets
    if data.schema.kind.numbers:
        edges = np.sort(targets[:, 0])[:: max(folds, len(rows) // 20)]
        return np.searchsorted(np.unique(edges), targets[:, 0], side="right")
    sets = targets if isinstance(targets, LabelSets) else LabelSets.of_table(targets > 0.5)
    return sets.least(np.argsort(np.argsort(sets.counts(), kind="stable")), sets.width)


def _spread(strata: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    units, counts = int(groups.max()) + 1, np.bincount(strata)
    # The shuffle is ours, because scikit-learn's differs between its versions.
    groups = np.random.RandomState(seed).permutation(units)[groups]
    grouped = units < len(groups)
    if counts.max() >= folds and units * len(counts) <= MOST_CELLS and not (grouped and units > MOST_GROUPS):
        from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

        order, assigned = np.argsort(groups, kind="stable"), np.empty(len(groups), np.int8)
        splitter = StratifiedGroupKFold(folds) if grouped else StratifiedKFold(folds)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of classes with few rows
            for fold, (_, held) in enumerate(splitter.split(order, strata[order], groups[order])):
                assigned[order[held]] = fold
        if np.bincount(assigned, minlength=folds).all():
            return assigned
    # Sort the groups by their rarest label and their size, and deal them out like cards.
    sizes, rarest = np.bincount(groups), np.full(units, len(counts))
    np.minimum.at(rarest, groups, np.argsort(np.argsort(counts, kind="stable"))[strata])
    dealt = np.empty(units, np.int8)
    dealt[np.lexsort((-sizes, rarest))] = np.arange(units) % folds
    return dealt[groups]


def _from_column(cells: pd.Series) -> np.ndarray:
    """The values in their natural order are folds 0, 1, 2 and so on. Blanks, -1 and train are never validated."""
    codes, distinct = pd.factorize(cells)
    texts = [str(value).lower().removesuffix(".0") for value in distinct]
    named = sorted(set(texts) - {"-1", "train", "training", *BLANKS}, key=natural)
    fold = {text: at for at, text in enumerate(named)}
    if set(named) <= {"true", "false"}:
        fold = {"false" if {"train", "training"} & set(words(str(cells.name))) else "true": 0}  # is_train, or is_valid
    val_beside_others = len(named) > 1 and any(text.startswith("val") for text in named)
    if val_beside_others or len(named) > 100 or len(texts) < 2 or not set(fold) & set(texts):
        raise UserError(
            f"fold_column={brief(cells.name)!r} holds {listed(texts, 5)}, which cannot be folds.\n"
            "Give a column with 2 to 100 fold numbers, or with only train and val."
        )
    return np.array([fold.get(text, NEVER) for text in texts], np.int8)[codes]


# Kinships


def patient_columns(data: ImageTable) -> list[str]:
    """The columns that name a patient, a subject or an examination, going by their names."""
    found = []
    for name in data.table.columns.drop([data.schema.id, *data.schema.targets], errors="ignore"):
        spelled = "".join(words(str(name)))
        if PATIENT.fullmatch(spelled):
            names = pd.Series(_names_in(data.table[name]).dropna().unique()).astype(str)
            are_kinds = spelled in ("case", "lesion", "study") and not names.str.contains(r"\d").all()  # as "nevus" is
            if len(names) > 1 and not are_kinds:
                found.append(name)
    return found


def _names_in(cells: pd.Series) -> pd.Series:
    """With NaN where the cell names nobody."""
    text = cells.astype(str).str.strip()
    return text.mask(text.str.lower().isin(BLANKS | {"-1", "unknown"}))


def _in_sets(ids: pd.Series, sets: Sequence[Sequence[str]]) -> np.ndarray:
    """Lists of ids may overlap, and may name rows that have since been dropped."""
    members = pd.Series([id for own in sets for id in own], dtype=object)
    if not members.isin(ids).any():
        raise UserError(f"`group` lists ids such as {brief(members[0])}.\nThe data's are like {brief(ids.iloc[0])}.")
    of_member = linked([np.repeat(np.arange(len(sets)), list(map(len, sets))), pd.factorize(members)[0]])
    return kinship_of(ids.map(dict(zip(members, of_member, strict=True))))


def kinship_of(values: pd.Series) -> np.ndarray:
    """Rows with the same value are related, and a row with NaN stands alone."""
    codes = pd.factorize(values)[0]
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(codes)), codes))[0]


def linked(kinships: list[np.ndarray]) -> np.ndarray:
    """One kinship, of the rows that are related in any of these ways, also through other rows."""
    if len(kinships) == 1:
        return kinships[0]
    from scipy.sparse import coo_matrix, csgraph

    count = len(kinships[0])
    rows = np.tile(np.arange(count), len(kinships))
    first_relatives = np.concatenate([first_of_each(kinship) for kinship in kinships])
    graph = coo_matrix((np.ones(len(rows), bool), (rows, first_relatives)), shape=(count, count))
    return pd.factorize(csgraph.connected_components(graph, directed=False)[1])[0]


def first_of_each(kinship: np.ndarray) -> np.ndarray:
    """For each row, the first row that it is related to."""
    _, first, inverse = np.unique(kinship, return_index=True, return_inverse=True)
    return first[inverse]


def identical_images(source: Source, load: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A key that names each image in any table, and the kinship of those whose stored bytes are the same.

    Only images whose glimpses are alike are read whole. With `load`, a user's function is called on every row too.
    """

    def whole(row: int) -> bytes | np.ndarray:
        loaded = source.load(row) if load else None
        return source.fetch(row) if loaded is None else loaded

    def pixels(row: int) -> np.ndarray:
        content = whole(row)
        return values(content, source.name(row)).pixels if isinstance(content, bytes) else content

    keys = _hashes(whole if load and source.loads else source.glimpse, np.arange(len(source)))
    suspects = np.flatnonzero(pd.Series(keys).duplicated(keep=False).to_numpy() & (keys != UNKNOWN))
    exact = keys.copy()
    exact[suspects] = _hashes(whole, suspects)
    return keys, copies_among(exact, pixels)


def copies_among(keys: np.ndarray, pixels_of: Callable[[int], np.ndarray]) -> np.ndarray:
    """The kinship of rows with one key. Blank images are left out: they would tie unrelated patients together."""
    codes = np.where(keys == UNKNOWN, -1, pd.factorize(keys)[0])
    counts = pd.Series(codes[codes >= 0]).value_counts()
    for code in counts.index[counts > 1][:200]:  # those that are repeated most often
        rows = np.flatnonzero(codes == code)
        with contextlib.suppress(UserError):  # it is reported, or skipped, when the cache is built
            codes[rows] = -1
            pixels = np.atleast_3d(pixels_of(int(rows[0])))
            if (pixels != pixels[..., :1, :1, :]).any():
                codes[rows] = code
    return kinship_of(pd.Series(codes).mask(codes < 0))


def _hashes(read: Callable[[int], bytes | np.ndarray], rows: np.ndarray) -> np.ndarray:
    def one(row: int) -> int:
        with contextlib.suppress(UserError):
            content = read(row)
            if len(content):
                digest = hashlib.sha256(content if isinstance(content, bytes) else content.tobytes()).digest()
                return int.from_bytes(digest[:8], signed=True)
        return UNKNOWN

    # In batches, because handing a thread its work costs more than hashing a small record.
    batches = np.array_split(rows, max(READERS, len(rows) // 256))
    hashes = overlapped(lambda at: np.array(list(map(one, batches[at].tolist())), np.int64), len(batches))
    return np.concatenate(list(tracked("Looking for identical images", hashes, len(batches))))
