"""Arrays from the user's `load`. Their channels and values are kept."""

import os
import reprlib
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from kitlib.base.errors import UserError
from kitlib.feed.caching.fingerprint import fingerprint_items, identify
from kitlib.pictures import arrays
from kitlib.pictures.limits import MAX_CHANNELS
from kitlib.pictures.source import Source, digest

# A cache stores a type as its place in this list, so add only at the end.
DTYPES = [np.dtype(name) for name in ("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f2", "<f4", "<f8")]
MOST_SLICES = 4096


class Loaded(Source):
    """`load` reads and decodes in one, so it is called where pictures are decoded, and there is nothing to fetch."""

    seekable, loads = False, True

    def __init__(self, items: list[Any], load: Callable[[Any], Any]) -> None:
        self.items, self.function = items, identify(load)
        self.edition = 0  # tells caches apart that differ only in what no fingerprint sees
        self._items_fingerprint = fingerprint_items(items)

    def __len__(self) -> int:
        return len(self.items)

    def fetch(self, index: int) -> bytes:
        return b""

    def name(self, index: int) -> str:
        item = self.items[index]
        item = item.item() if isinstance(item, np.generic) else item
        shown = repr(os.fspath(item)[-200:]) if isinstance(item, (str, os.PathLike)) else reprlib.repr(item)
        return f"{shown} (item {index})"

    def fingerprint(self) -> str:
        return digest("load", self.function.identity, self._items_fingerprint, str(self.edition))

    def load(self, index: int) -> np.ndarray:
        try:
            result = self.function(self.items[index])
            values = np.asarray(result)
        except Exception as error:
            raise UserError(
                f"load failed on {self.name(index)}{_place(error)}: {type(error).__name__}: {error}\n"
                "Call it on that item to see why, then mend it or leave the item out."
            ) from error
        if result is None:
            raise UserError(f"load returned None for {self.name(index)}.\nReturn an array. Can that item be read?")
        return values


def as_picture(values: np.ndarray, name: str, function: str) -> np.ndarray:
    """A copy as HxWxC or NxHxWxC, of what the user's `function` returned. That may fill the same buffer again."""
    problem = f"{function} returned {values.dtype} of shape {values.shape} for {name}."
    if values.dtype.kind not in "buif":
        raise UserError(f"{problem}\nReturn an array of integers or floats. The slices of a stack need one size.")
    if values.ndim not in (2, 3, 4) or not values.size or np.atleast_3d(values).shape[-1] > MAX_CHANNELS:
        raise UserError(
            f"{problem}\nReturn HxW, HxWxC or a stack NxHxWxC, with 1 to {MAX_CHANNELS} channels last. From planes "
            "that come first, np.moveaxis(planes, 0, -1) makes channels, and planes[..., None] makes a stack."
        )
    if values.ndim == 4 and len(values) > MOST_SLICES:
        raise UserError(f"{problem}\nReturn a stack of at most {MOST_SLICES:,} slices.")
    return arrays.storable(np.atleast_3d(values).copy())


def as_it_is(values: np.ndarray, name: str) -> np.ndarray:
    """A copy with the same type and axes, for `kit.cached`."""
    problem = f"load returned {values.dtype} of shape {values.shape} for {name}."
    dtype = values.dtype.newbyteorder("<")
    if dtype not in DTYPES:
        raise UserError(f"{problem}\nConvert it with astype: to integers of 8, 16 or 32 bits, or to floats.")
    if values.ndim not in (2, 3) or not values.size or np.atleast_3d(values).shape[2] > MAX_CHANNELS:
        raise UserError(f"{problem}\nReturn HxW or HxWxC, with 1 to {MAX_CHANNELS} channels last.")
    return np.array(values, dtype, order="C")


def _place(error: Exception) -> str:
    """The line of `load` that raised. Errors are gathered from threads, and lose their tracebacks on the way."""
    here = os.path.dirname(__file__)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if os.path.dirname(frame.filename) != here]
    return f", at line {frames[0].lineno} of {os.path.basename(frames[0].filename)}" if frames else ""
