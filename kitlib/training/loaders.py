"""A fold's two loaders, as this process and its device need them."""

import copy
import hashlib
import math
from typing import Any

import numpy as np
import pandas as pd
import torch

from kitlib.base import checks, ranks
from kitlib.base.checks import pair
from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.loading.cache import Cache
from kitlib.loading.loader import Loader
from kitlib.loading.pipeline import for_loader, require_same_normalize
from kitlib.session import distributed as processes
from kitlib.session.devices import Device
from kitlib.training.experiment import Experiment
from kitlib.training.record import FoldRecord


def fold_loaders(
    experiment: Experiment, fold: int, cache: Cache, device: Device, rows: np.ndarray | None = None
) -> tuple[Loader, Loader]:
    """For training and for validation. `rows` stand in for the fold's own, in both."""
    given, task, recipe = experiment.settings, experiment.task(fold), experiment.recipe
    train, validation = experiment.rows(fold) if rows is None else (rows, rows)
    if given.batch_size % device.shards:
        better = math.ceil(given.batch_size / device.shards) * device.shards
        raise UserError(
            f"batch_size={given.batch_size} cannot be shared equally by {device.describe()}.\n"
            f"For a new run, use a multiple of {device.shards} such as {better}. One that has begun keeps its "
            "batch_size x accumulate, and otherwise needs fewer processes or its earlier device."
        )
    shared: dict[str, Any] = {
        "batch_size": given.batch_size,
        "size": given.size,
        "seed": given.seed,
        "workers": given.workers,
        "meta": task.meta(experiment.data.table),
        "rank": ranks.rank(),
        "world": ranks.world(),
        "pin": device.kind == "cuda",
    }
    if device.static:  # another shape would be compiled anew
        train_pad = validation_pad = given.batch_size
    else:  # BatchNorm cannot train on one image, so a short last batch gives each process at least two
        train_pad, validation_pad = min(2 * ranks.world(), given.batch_size), ranks.world()
    weights, augment = task.sampling_weights(experiment.targets(train)), experiment.augment()
    training = Loader(cache, rows=train, pad=train_pad, weights=weights, augment=augment, shuffle=True, **shared)
    training.fold, training.block = fold, experiment.pinned.get("block", cache.block)
    validating = Loader(
        cache, rows=validation, pad=validation_pad, augment=for_loader(recipe.transforms.valid), **shared
    )
    training.levels = validating.levels = experiment.levels(fold)
    return training, validating


class EpochLoaders:
    """The training loader of each epoch, with the size, augmentation and sampling weights that the recipe asks for."""

    def __init__(self, experiment: Experiment, fold: int, usual: Loader, record: FoldRecord) -> None:
        self.experiment, self.fold, self.usual, self.record = experiment, fold, usual, record
        self._warned = False

    def make(self, size: Any, augment: Any, weights: Any) -> Loader:
        """None, or `...` for `augment`, is as usual."""
        changes: dict[str, Any] = {}
        if size is not None:
            changes["size"] = self._size(size)
        recipe = self.experiment.recipe
        if augment is not ... and augment is not recipe.names["augment"]:
            require_same_normalize(augment, recipe.augment, "The augment of fold.batches")
            changes["augment"] = for_loader(augment)
        # The checkpoint holds those of an epoch under way: they may follow from what has changed since it began.
        if weights is not None and self.record.sampling is None:
            self.record.sampling = self._weights(weights)
        if not isinstance(self.usual, Loader):  # the doctor times one batch, of the settings' size
            return self.usual
        if self.record.sampling is not None:
            changes["weights"] = self.record.sampling[self.usual.rows]
            changes["weights"] *= 1 if self.usual.weights is None else self.usual.weights
        loader = copy.copy(self.usual)
        vars(loader).update(changes)
        return loader

    def _size(self, size: Any) -> tuple[int, int]:
        sides, stored = pair(checks.size("size", size)), self.experiment.cache_size
        enough = np.maximum(pair(stored), pair(self.experiment.config.size))
        if (sides > enough).any() and not self._warned:
            self._warned = True
            warn(
                f"fold.batches(size={size}) enlarges images that are cached at {stored}, and adds no detail.\n"
                "Make the setting `size` the largest that the recipe uses."
            )
        return sides

    def _weights(self, given: Any) -> np.ndarray:
        """One for each row of the table. Only those of training rows count."""
        count, rows = len(self.experiment.data), self.experiment.rows(self.fold)[0]
        wanted = f"Give a number for each of the {count:,} rows of fold.table."
        try:
            given = given.reindex(range(count)) if isinstance(given, pd.Series) else given
            weights = np.array(given.tolist() if torch.is_tensor(given) else given, np.float64)
        except (TypeError, ValueError) as error:
            raise UserError(f"The sampling weights cannot be used ({error}).\n{wanted}") from None
        if weights.shape != (count,):
            raise UserError(f"The sampling weights have the shape {weights.shape}.\n{wanted}")
        bad = rows[~(np.isfinite(weights[rows]) & (weights[rows] >= 0))]
        if len(bad):
            raise UserError(
                f"The sampling weight of row {bad[0]} is {weights[bad[0]]}.\n{wanted} None may be negative."
            )
        if not weights[rows].any():
            raise UserError("The sampling weights of this fold's training rows are all 0.\nLet some be above 0.")
        if len(set(processes.gather(hashlib.sha256(weights[rows]).digest()))) > 1:
            raise UserError(
                "The processes have different sampling weights, and each batch is shared out among them.\n"
                "Compute the weights from what all of them know, such as fold.table, or set processes=1."
            )
        return weights
