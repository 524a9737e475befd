"""The loader of one epoch, with the size, augmentation and sampling weights that the recipe asks for."""

import copy
import hashlib
from typing import Any

import numpy as np
import pandas as pd
import torch

from kitlib.base import compound
from kitlib.base.compound import pair
from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.loading.loader import Loader
from kitlib.loading.pipeline import for_loader, require_same_normalize
from kitlib.session import processes
from kitlib.training.epochs.record import FoldRecord
from kitlib.training.experiment import Experiment


class Choices:
    def __init__(self, experiment: Experiment, fold: int, usual: Loader, record: FoldRecord) -> None:
        self.experiment, self.fold, self.usual, self.record = experiment, fold, usual, record
        self._warned = False

    def loader(self, size: Any, augment: Any, weights: Any) -> Loader:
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
        sides, stored = pair(compound.size("size", size)), self.experiment.cache_size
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
        if len(bad := rows[~(np.isfinite(weights[rows]) & (weights[rows] >= 0))]):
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
