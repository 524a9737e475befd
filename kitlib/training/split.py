"""The split of a new run. Rows keep the folds of the weights that it starts from, or of an earlier experiment."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError
from kitlib.config import Config, seed_of_folds
from kitlib.data.folds import FREE, NEVER, UNKNOWN, Folds, Splitter
from kitlib.data.image_table import TRAIN_ONLY, ImageTable
from kitlib.data.reader import fingerprint
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.training.stored import StoredRun


def new_split(data: ImageTable, config: Config, image_keys: np.ndarray, copies: np.ndarray) -> Folds:
    """`image_keys` and `copies` are those of `identical_images`."""
    sets = config.group if isinstance(config.group, tuple) else ()
    splitter = Splitter(data, copies, find_patients=config.group is None or bool(sets), sets=sets)
    folds = splitter.assign(config.folds, seed_of_folds(config), config.fold_column)
    texts = np.array([str(id).encode(errors="surrogatepass") for id in data.ids.tolist()], object)
    id_keys = pd.util.hash_array(texts, categorize=False).view(np.int64)
    # By these a row is known again in another table. External rows may have the ids of training rows.
    keys = [np.where(splitter.roles == TRAIN_ONLY, UNKNOWN, id_keys), image_keys]

    run, only_fold = _origin(config)
    earlier = _folds_in(run, data, keys) if run else None
    if run and earlier is None and Path(run.config.data or "").name == Path(config.data or "").name:
        raise _leak(config)
    if earlier is not None and (earlier != FREE).any():
        folds = _follow_weights(splitter, config, folds, earlier, only_fold)
    else:
        only_fold = None  # any weights come from other data
        if not splitter.is_given(config.folds, config.fold_column):
            folds = _follow_experiment(splitter, config, folds, keys)
    split = splitter.split(folds)
    split.places, split.only_fold = [*keys, folds], only_fold
    if run and run.split.places:  # the weights have seen rows that are gone now, and that may come back later
        gone = ~np.isin(run.split.places[0], keys[0])
        split.places = [np.append(new, old[gone]) for new, old in zip(split.places, run.split.places, strict=True)]
    return split


def trained_folds(config: Config, assigned: np.ndarray) -> list[int]:
    """The folds that these settings train."""
    if config.folds == 0:  # the one model, of all rows
        return [0]
    present = np.unique(assigned[assigned >= 0]).tolist()
    every = present if config.fold_column else list(range(config.folds))
    wanted = list(config.only_folds or (present[:1] if config.folds == 1 else every))
    if not set(wanted) <= set(present):
        raise UserError(f"This run has no fold {min(set(wanted) - set(present))}.\nIts folds are {present}.")
    return wanted


def _folds_in(run: StoredRun, data: ImageTable, keys: list[np.ndarray]) -> np.ndarray | None:
    """Each row's fold in the run, or FREE. None for a run that holds its folds only by position, in other rows."""
    split = run.split
    if split.places is None:
        return split.folds if run.read("data")["fingerprint"]["ids"] == fingerprint(data)["ids"] else None
    found = np.full(len(data), FREE, np.int8)
    for known, wanted in zip(split.places, keys, strict=False):  # the image has the last word: files may be moved
        pairs = pd.DataFrame({"key": known, "fold": split.places[2]})[known != UNKNOWN]
        pairs = pairs.drop_duplicates().drop_duplicates("key", keep=False)  # a key in several folds tells nothing
        positions = pd.Index(pairs["key"]).get_indexer(wanted)
        found[positions >= 0] = pairs["fold"].to_numpy()[positions[positions >= 0]]
    return found


def _kept(groups: np.ndarray, fresh: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """A group stays where most of its rows were. A new one has its `fresh` fold."""
    votes = pd.DataFrame({"group": groups, "fold": earlier})[earlier >= 0].value_counts(sort=False).sort_index()
    winners = votes.sort_values(kind="stable").index.to_frame(index=False).drop_duplicates("group", keep="last")
    of_group = np.full(groups.max() + 1, FREE, np.int8)
    of_group[winners["group"].to_numpy()] = winners["fold"].to_numpy()
    return np.where((of_group[groups] == FREE) | (fresh == NEVER), fresh, of_group[groups])


def _follow_experiment(splitter: Splitter, config: Config, fresh: np.ndarray, keys: list[np.ndarray]) -> np.ndarray:
    """The folds of that run beside this one which is split in the same way and has most of its rows."""

    def way(config: Config) -> tuple:
        return None if isinstance(config.group, tuple) else config.group, config.fold_column, seed_of_folds(config)

    out, best, most = Path(config.out or "").resolve(), fresh, 0
    for folder in sorted(filter(status.is_run, out.parent.glob("*/"))) + [run.folder for run in current_host().runs()]:
        with contextlib.suppress(UserError):  # a damaged run has no folds to offer
            run = StoredRun(folder)
            if folder == out or not run.has_trained() or way(run.config) != way(config):
                continue
            alike = run.schema.targets == splitter.data.schema.targets and run.split.folds.max() == fresh.max()
            earlier = _folds_in(run, splitter.data, keys) if alike else None
            if earlier is None or (earlier >= 0).sum() <= most:
                continue
            kept = _kept(splitter.groups, fresh, earlier)
            # Dropping most of one fold can leave it too small to be worth keeping.
            if all((kept == fold).sum() >= (fresh == fold).sum() / 3 for fold in range(fresh.max() + 1)):
                best, most = kept, (earlier >= 0).sum()
    return best


def _origin(config: Config) -> tuple[StoredRun | None, int | None]:
    """The run that the starting weights are of, and for a file in it, the fold."""
    weights = Path(config.weights or "").resolve()
    fold = re.fullmatch(r"fold(\d+)", weights.parent.name) if weights.is_file() else None
    folder = weights.parent.parent if fold else weights
    if not (config.weights and config.folds and status.is_run(folder) and StoredRun(folder).has("data")):
        return None, None
    return StoredRun(folder), int(fold[1]) if fold else None


def _follow_weights(
    splitter: Splitter, config: Config, folds: np.ndarray, earlier: np.ndarray, only_fold: int | None
) -> np.ndarray:
    """Weights have been trained on every fold of their run but one, and only that one can validate them."""
    if not splitter.is_given(config.folds, config.fold_column) and config.folds in (1, earlier.max() + 1):
        folds = _kept(splitter.groups, folds, earlier)
        # A group that lay in several folds, or that was only trained on, has been seen by the weights of each.
        seen = (earlier != FREE) & (earlier != folds) & (splitter.roles != TRAIN_ONLY)
        folds[np.bincount(splitter.groups, seen)[splitter.groups] > 0] = NEVER
    for fold in trained_folds(config, folds) if config.only_folds or config.fold_column else range(config.folds):
        unseen = (FREE, fold if only_fold is None else only_fold)
        if fold not in folds or not np.isin(earlier[folds == fold], unseen).all():
            raise _leak(config)
    return folds


def _leak(config: Config) -> UserError:
    return UserError(
        f"weights={str(config.weights)!r} may have been trained on images that this run would validate on.\n"
        "Give their run's folder as `weights`, with the `folds` and the rows that it had, or set folds=0."
    )
