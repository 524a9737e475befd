"""From a row of the data to the small picture that the cache holds, and the fingerprint of that step."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kitlib.base.compound import Size
from kitlib.base.errors import UserError
from kitlib.feed.caching import released
from kitlib.feed.caching.fingerprint import Identified, identify
from kitlib.feed.caching.loaded import shrink_values
from kitlib.feed.caching.unreadable import reading
from kitlib.feed.dataset import Dataset
from kitlib.pictures import decode
from kitlib.pictures.resize import shrink

Preprocess = Callable[[np.ndarray], np.ndarray]


class Example(NamedTuple):
    pixels: np.ndarray  # uint8, HxWx3 RGB or HxW grey; from a `load`, any channels and depth
    masks: np.ndarray | None  # uint8, classes x H x W


@dataclass
class Shrinker:
    """Training and prediction both get their pixels here, so they cannot differ."""

    data: Dataset
    size: Size
    preprocess: Preprocess | None = None

    def __post_init__(self) -> None:
        if self.preprocess and not isinstance(self.preprocess, Identified):
            earlier = released.function_identity(self.preprocess)
            self.preprocess = identify(self.preprocess)
            self.preprocess.released = earlier

    @property
    def user_function(self) -> str | None:
        """What the user calls the function of theirs that the pixels go through, if there is one."""
        if self.data.source.loads:
            return "load"
        return "preprocess" if self.preprocess else None

    def shrink(self, index: int, payload: bytes | np.ndarray) -> tuple[Example, tuple[int, int]]:
        """The example, and the height and width that its picture had."""
        if (values := self.data.source.load(index)) is not None:
            return Example(shrink_values(values, self.size), None), values.shape[:2]
        name, size = self.data.source.name(index), self.size
        if self.preprocess:  # it may crop, and what is left must still cover the stored size
            size = 2 * size if isinstance(size, int) else (2 * size[0], 2 * size[1])
        with reading():
            pixels, original = decode.decode(payload, name, size)
        if self.preprocess:
            pixels = self._preprocessed(self.preprocess, pixels, name)
        pixels = shrink(pixels, self.size)
        # Radiographs often come as three equal channels. The strided look settles colour pictures at once.
        if all((part == part[..., :1]).all() for part in (pixels[::16, ::16], pixels)):
            pixels = pixels[..., 0]
        masks = None
        if self.data.masks is not None:
            with reading():
                masks = self.data.masks.load(index, original, pixels.shape[:2])
            masks = np.ascontiguousarray(masks.transpose(2, 0, 1))
        return Example(np.ascontiguousarray(pixels), masks), original

    def fetch(self, index: int) -> bytes | np.ndarray:
        with reading():
            return self.data.source.fetch(index)

    def load(self, index: int) -> Example:
        return self.shrink(index, self.fetch(index))[0]

    def _preprocessed(self, preprocess: Preprocess, pixels: np.ndarray, name: str) -> np.ndarray:
        try:
            result = np.atleast_3d(preprocess(rgb(pixels)))
        except Exception as error:
            error.add_note(f"preprocess raised this on {name}")
            raise
        if result.dtype != np.uint8 or result.shape[2:] not in ((1,), (3,)) or not result.size:
            raise UserError(
                f"{name}: preprocess returned {result.dtype} of shape {result.shape}.\n"
                "Return a uint8 array, HxWx3 or HxW, that is not empty."
            )
        if self.data.masks is not None and result.shape[:2] != pixels.shape[:2]:
            raise UserError(
                f"{name}: preprocess changed the image's shape, so its mask would no longer fit.\n"
                "In segmentation, change only the colours."
            )
        return np.ascontiguousarray(result)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of everything that decides the pixels, apart from the size."""
        return self._fingerprint_with(getattr(self.preprocess, "identity", None))

    @functools.cached_property
    def released_fingerprint(self) -> str:
        """What kitlib 0.1.0 had in its place. Without a `preprocess` it is the same."""
        earlier = getattr(self.preprocess, "released", None)
        return self.fingerprint if earlier is None else self._fingerprint_with(earlier)

    def _fingerprint_with(self, code: Any) -> str:
        masks = self.data.masks.fingerprint() if self.data.masks is not None else None
        return hashlib.sha256(repr((len(self.data), self.data.source.fingerprint(), masks, code)).encode()).hexdigest()


def rgb(pixels: np.ndarray) -> np.ndarray:
    """A copy with three channels."""
    pixels = np.atleast_3d(pixels)
    return pixels.copy() if pixels.shape[2] == 3 else np.repeat(pixels, 3, axis=2)


def size_name(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"
