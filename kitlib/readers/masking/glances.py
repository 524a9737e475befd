"""A look at a few pictures, where only they can tell what their masks mean."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kitlib.feed.dataset import Dataset
from kitlib.loading import order
from kitlib.loading.form import UNSETTLED
from kitlib.loading.shrinker import Shrinker

SIDE = 128


class Glance(NamedTuple):
    pixels: np.ndarray  # small, HxWx3 float32, in deviations from the picture's mean
    original: tuple[int, int]


def some(rows: Sequence[int], count: int) -> list[int]:
    """From all over the table, and the same each time."""
    return order.shuffled(np.array(rows, np.int64), order.key(0))[:count].tolist()


def glance(data: Dataset, row: int) -> Glance:
    """Raises `Unreadable`, which is for the cache to report."""
    shrinker = Shrinker(dataclasses.replace(data, masks=None), SIDE, form=UNSETTLED)
    example, original = shrinker.shrink(row, shrinker.fetch(row))
    pixels = np.atleast_3d(np.nan_to_num(example.pixels).astype(np.float64))
    pixels = pixels.mean(axis=0) if pixels.ndim == 4 else pixels
    pixels = pixels[..., np.linspace(0, pixels.shape[2] - 1, 3).round().astype(int)]
    return Glance(((pixels - pixels.mean()) / (pixels.std() or 1)).astype(np.float32), original)
