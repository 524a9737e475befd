"""How a row of the cache gets into its place in a batch: in which type and shape, and slice by slice in a stack."""

from typing import Any, NamedTuple

import numpy as np

from kitlib.feed import warp
from kitlib.feed.augment import Augment
from kitlib.feed.caching.cache import Cache
from kitlib.feed.caching.shrink import Example
from kitlib.feed.form import PHOTOGRAPHS
from kitlib.feed.levels import Levels
from kitlib.feed.pipeline import Pipeline


class Share(NamedTuple):
    """Some neighbouring places of a batch, and what belongs in them."""

    rows: np.ndarray
    seeds: np.ndarray
    images: np.ndarray
    masks: np.ndarray | None

    def part(self, start: int, stop: int) -> "Share":
        return Share._make(None if field is None else field[start:stop] for field in self)


class Filler:
    """`levels` are a run's own. Without them, what is merely grey or colour comes as 8-bit RGB, whatever its depth."""

    def __init__(self, cache: Cache, augment: Augment | Pipeline, levels: Levels | None) -> None:
        self.cache, self.augment, form = cache, augment, cache.form
        self.photographs = form == PHOTOGRAPHS
        reduces = form.plain and form.deep and levels is None
        self.to_bytes = cache.levels.to_bytes if reduces else None
        self.levels = None if form.photographic or reduces else levels or cache.levels
        self.dtype = "uint8" if self.levels is None else "float32"
        self.channels = 3 if self.levels is None else form.channels
        self.stack = (form.slices,) if form.slices else ()

    def expect(self, images: int) -> None:
        if isinstance(self.augment, Augment) and self.augment.warps and self.levels is None:
            warp.expect(images)

    def __call__(self, share: Share) -> None:
        masks = [None] * len(share.rows) if share.masks is None else share.masks
        draws = self.augment.draw(share.seeds, share.images.shape[-3:-1])
        for job in zip(share.rows.tolist(), draws, share.images, masks, strict=True):
            self._fill(*job)

    def _fill(self, row: int, draw: Any, image: np.ndarray, masks: np.ndarray | None) -> None:
        """Every slice gets the same draw."""
        example = self.cache.example(row)
        if self.photographs:
            return self.augment.apply(example, draw, image, masks)
        for pixels, place in zip(example.pixels, image, strict=True) if self.stack else [(example.pixels, image)]:
            if self.levels is None:
                pixels = self.to_bytes(pixels) if self.to_bytes else pixels
                pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
                self.augment.apply(Example(pixels, example.masks), draw, place, masks)
            else:
                values = np.broadcast_to(pixels, (*pixels.shape[:2], self.channels))  # grey among colour
                values = np.ascontiguousarray(values, np.float32)
                self.augment.apply_to_values(Example(values, example.masks), draw, place, masks, self.levels)
