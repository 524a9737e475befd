"""The split of a new run. Rows keep the folds of the weights that it starts from, or of an earlier experiment."""

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError
from kitlib.config import Config, seed_of_folds
from kitlib.data.folds import FREE, NEVER, Places, Split, Splitter, id_keys
from kitlib.data.groups import UNKNOWN
from kitlib.data.image_table import TRAIN_ONLY, ImageTable
from kitlib.data.reader import fingerprint
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.training.oof import read as read_oof
from kitlib.training.stored import StoredRun


class Followed(NamedTuple):
    """The folds of this run's rows, made to agree with those of an earlier run."""

    folds: np.ndarray
    earlier: Places
    only_fold: int | None = None


def new_split(data: ImageTable, config: Config, keys: np.ndarray, copies: np.ndarray) -> Split:
    """`keys` and `copies` are those of `groups.identical_images`."""
    sets = config.group if isinstance(config.group, tuple) else ()
    splitter = Splitter(data, copies, find_patients=_group_column(config) is None, sets=sets)
    assigned = splitter.assign(config.folds, seed_of_folds(config), config.fold_column)
    # External rows may have the ids of training rows, and other images.
    ids = np.where(splitter.roles == TRAIN_ONLY, UNKNOWN, id_keys(data.ids))
    rows = Places(ids, keys, assigned)
    followed = _follow_weights(splitter, config, rows) if config.folds else None
    followed = followed or _follow_experiment(splitter, config, rows)
    if followed is None:
        return dataclasses.replace(splitter.split(assigned), places=rows)
    places = rows._replace(folds=followed.folds).after(followed.earlier)
    return dataclasses.replace(splitter.split(followed.folds), places=places, only_fold=followed.only_fold)


def trained_folds(config: Config, assigned: np.ndarray) -> list[int]:
    """The folds that these settings train."""
    if config.folds == 0:  # the one model, of all rows
        return [0]
    present = np.unique(assigned[assigned >= 0]).tolist()
    if config.only_folds:
        wanted = list(config.only_folds)
    elif config.folds == 1:
        wanted = present[:1]
    else:
        wanted = present if config.fold_column else list(range(config.folds))
    if absent := set(wanted) - set(present):
        raise UserError(f"This run has no fold {min(absent)}: its folds are {present}.\nChoose among those.")
    return wanted


def _follow_experiment(splitter: Splitter, config: Config, rows: Places) -> Followed | None:
    """Of the runs beside this one that split the same images in the same way, the one with most of its rows."""
    if splitter.is_given(config.folds, config.fold_column):
        return None
    out = Path(config.out or "").resolve()
    folders = sorted(filter(status.is_run, out.parent.glob("*/"))) + [found.folder for found in current_host().runs()]
    best, most = None, 0
    for folder in folders:
        with contextlib.suppress(UserError):  # a damaged run has no folds to offer
            run = StoredRun(folder)
            if folder == out or not run.has_trained() or not _splits_alike(run, config, splitter.data):
                continue
            places = _places(run, splitter.data, rows)[0]
            same_data = Path(run.config.data or "").name == Path(config.data or "").name
            shared = int((places.folds_of(rows) >= 0).sum())
            related = places.shares_an_image(rows) if places.images.any() else same_data
            if related and shared > most and places.folds.max() == rows.folds.max():
                best, most = (run, places), shared
    if best is None:
        return None
    run, places = best
    assigned = splitter.assign(config.folds, seed_of_folds(config), earlier=places.folds_of(rows))
    # Dropping most of one fold, or a new way of grouping, can leave a fold too small to be worth keeping.
    if _smallest_fold(assigned, rows.folds.max() + 1) < _smallest_fold(rows.folds, rows.folds.max() + 1) / 3:
        splitter.notes.append(f"The folds of {run.name!r} would be lopsided on these rows, so they are dealt anew.")
        return None
    if not np.array_equal(assigned, rows.folds):
        splitter.notes.append(f"Rows keep the folds that they have in the run {run.name!r}.")
    return Followed(assigned, places)


def _splits_alike(run: StoredRun, config: Config, data: ImageTable) -> bool:
    old = run.config
    same_dealing = old.fold_column is None and seed_of_folds(old) == seed_of_folds(config)
    return same_dealing and _group_column(old) == _group_column(config) and run.schema.targets == data.schema.targets


def _group_column(config: Config) -> object:
    """Lists of ids come on top of the patients, and move only the rows that they name."""
    return None if isinstance(config.group, tuple) else config.group


def _smallest_fold(assigned: np.ndarray, count: int) -> int:
    return int(np.bincount(assigned[assigned >= 0], minlength=count).min())


def _follow_weights(splitter: Splitter, config: Config, rows: Places) -> Followed | None:
    """Weights have been trained on every fold of their run but one, and only that one can validate them."""
    origin = _origin(Path(config.weights)) if config.weights else None
    if origin is None:
        return None
    run, only = origin
    places, has_every_row = _places(run, splitter.data, rows)
    earlier = places.folds_of(rows)
    if (earlier == FREE).all():  # they come from other data
        return None
    refusal = f"weights={str(config.weights)!r} were trained on images that this run would validate on"
    if only and config.folds == 1:  # the single split is the fold that these weights have not seen
        swapped = np.select([places.folds == only, places.folds == 0], [0, only], places.folds)
        places, only = places._replace(folds=swapped.astype(np.int8)), 0
        earlier = places.folds_of(rows)
    count = int(places.folds.max()) + 1
    if count == 0:
        raise UserError(f"{refusal}: the run {run.name!r} has no folds.\nSet folds=0, or start from a run that has.")
    if splitter.is_given(config.folds, config.fold_column):
        assigned = rows.folds
    elif config.folds in (1, count):
        assigned = splitter.assign(config.folds, seed_of_folds(config), earlier=earlier)
        # A group that lay in several folds, or that was only trained on, has been seen by the weights of each.
        seen = (earlier != FREE) & (earlier != assigned) & (splitter.roles != TRAIN_ONLY)
        if not has_every_row:
            seen |= earlier == FREE
        assigned[np.bincount(splitter.groups, seen)[splitter.groups] > 0] = NEVER
        splitter.notes.append(f"Rows keep the folds of the run {run.name!r}, whose weights this one starts from.")
    else:
        fitting = 1 if run.config.folds == 1 else count
        raise UserError(f"{refusal}: the run {run.name!r} has other folds.\nSet folds={fitting}, to keep its folds.")

    present = set(assigned.tolist())
    wanted = range(config.folds) if not (config.only_folds or config.fold_column) else trained_folds(config, assigned)
    for fold in wanted:
        unseen = fold if only is None else only
        if fold not in present or not np.isin(earlier[assigned == fold], (FREE, unseen)).all():
            if only is not None and fold != only:
                fix = f"Set weights={str(run.folder)!r} to start each fold from its own, or set folds=1."
            else:
                fix = f"Split the rows as the run {run.name!r} did (`folds`, `fold_column`, `group`), or train it anew."
            raise UserError(f"{refusal} in fold {fold}.\n{fix}")
    return Followed(assigned, places, only)


def _origin(weights: Path) -> tuple[StoredRun, int | None] | None:
    """The run that these weights are of, and for a file in it, the fold."""
    weights = weights.resolve()
    fold = re.fullmatch(r"fold(\d+)", weights.parent.name) if weights.is_file() else None
    folder = weights.parent.parent if fold else weights
    if not (status.is_run(folder) and StoredRun(folder).has("data")):
        return None
    return StoredRun(folder), int(fold[1]) if fold else None


def _places(run: StoredRun, data: ImageTable, rows: Places) -> tuple[Places, bool]:
    """The folds of a run's rows, and whether those are all of its rows."""
    split = run.split
    if split.places:
        return split.places, True
    # Some runs hold their folds by position alone, and the ids only of the rows that they validated.
    if run.read("data")["fingerprint"]["ids"] == fingerprint(data)["ids"]:
        return Places(rows.ids, np.zeros_like(rows.images), split.folds), True
    oof = read_oof(run)
    if oof is None:
        return Places(rows.ids[:0], rows.images[:0], rows.folds[:0]), False
    ids = id_keys(pd.Series(oof.iloc[:, 0]))
    all_validated = set(split.folds.tolist()) <= set(run.folds_with("result.ckpt"))
    return Places(ids, np.zeros_like(ids), oof["fold"].to_numpy(np.int8)), all_validated
