"""A fold's two loaders, as this process and its device need them."""

import math
from typing import Any

import numpy as np

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.loading.cache import Cache
from kitlib.loading.loader import Loader
from kitlib.loading.pipeline import for_loader
from kitlib.session.devices import Device
from kitlib.training.experiment import Experiment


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
    # BatchNorm cannot train on one image, so a short last batch gives each process at least two.
    pads = (given.batch_size,) * 2 if device.static else (min(2 * ranks.world(), given.batch_size), ranks.world())
    weights, augment = task.sampling_weights(experiment.targets(train)), experiment.augment()
    training = Loader(cache, rows=train, pad=pads[0], weights=weights, augment=augment, shuffle=True, **shared)
    training.fold, training.block = fold, experiment.pinned.get("block", cache.block)
    validating = Loader(cache, rows=validation, pad=pads[1], augment=for_loader(recipe.transforms.valid), **shared)
    training.levels = validating.levels = experiment.levels(fold)
    return training, validating
