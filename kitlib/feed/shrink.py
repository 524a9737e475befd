"""From a row of the data to the small picture that the cache holds, and the fingerprint of that step."""

import functools
import hashlib
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kitlib.base.checks import Size
from kitlib.data import decode
from kitlib.data.dataset import Dataset
from kitlib.errors import UserError

Preprocess = Callable[[np.ndarray], np.ndarray]


class Example(NamedTuple):
    pixels: np.ndarray  # uint8, HxWx3 RGB or HxW grey
    masks: np.ndarray | None  # uint8, classes x H x W


@dataclass
class Shrinker:
    """Training and prediction both get their pixels here, so they cannot differ."""

    data: Dataset
    size: Size
    preprocess: Preprocess | None = None

    def shrink(self, index: int, payload: bytes | np.ndarray) -> tuple[Example, tuple[int, int]]:
        """The example, and the height and width that its picture had."""
        name, size = self.data.source.name(index), self.size
        if self.preprocess:  # it may crop, and what is left must still cover the stored size
            size = 2 * size if isinstance(size, int) else (2 * size[0], 2 * size[1])
        pixels, original = decode.decode(payload, name, size)
        if self.preprocess:
            pixels = self._preprocessed(self.preprocess, pixels, name)
        pixels = decode.shrink(pixels, self.size)
        # Radiographs often come as three equal channels. The strided look settles colour pictures at once.
        if all((part == part[..., :1]).all() for part in (pixels[::16, ::16], pixels)):
            pixels = pixels[..., 0]
        masks = None
        if self.data.masks is not None:
            masks = np.ascontiguousarray(self.data.masks.load(index, original, pixels.shape[:2]).transpose(2, 0, 1))
        return Example(np.ascontiguousarray(pixels), masks), original

    def load(self, index: int) -> Example:
        return self.shrink(index, self.data.source.fetch(index))[0]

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
        masks = self.data.masks.fingerprint() if self.data.masks is not None else None
        code = getattr(self.preprocess, "identity", None) or _describe(self.preprocess, set())
        return hashlib.sha256(repr((len(self.data), self.data.source.fingerprint(), masks, code)).encode()).hexdigest()


def rgb(pixels: np.ndarray) -> np.ndarray:
    """A copy with three channels."""
    pixels = np.atleast_3d(pixels)
    return pixels.copy() if pixels.shape[2] == 3 else np.repeat(pixels, 3, axis=2)


def size_name(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"


def _describe(thing: Any, seen: set[int]) -> Any:
    """A function's code and the values that it uses, without addresses, file names or line numbers."""
    if isinstance(thing, (np.ndarray, np.generic)):
        return thing.shape, hashlib.sha256(thing.tobytes()).hexdigest()
    if isinstance(thing, (str, bytes, int, float, slice, range)) or thing is None:
        return thing
    if isinstance(thing, (set, frozenset)):
        return sorted(repr(_describe(part, seen)) for part in thing)
    if id(thing) in seen:
        return "recursion"
    parts: Any
    if isinstance(thing, (list, tuple, dict)):
        parts = thing.items() if isinstance(thing, dict) else thing
    elif isinstance(thing, types.CodeType):
        parts = thing.co_code, thing.co_names, thing.co_consts
    elif isinstance(thing, types.FunctionType):
        # Helpers and constants of the function's own module count. Libraries count by name.
        used = [thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__]
        used = [part for part in used if not callable(part) or getattr(part, "__module__", 0) == thing.__module__]
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        parts = thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, used
    elif isinstance(thing, functools.partial):
        parts = thing.func, thing.args, thing.keywords
    elif isinstance(thing, types.MethodType):
        parts = thing.__func__, thing.__self__
    elif hasattr(thing, "__name__"):
        return thing.__name__
    else:
        parts = type(thing), type(thing).__call__, getattr(thing, "__dict__", None)
    return [_describe(part, seen | {id(thing)}) for part in parts]


def _names(code: types.CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names(part)]
    return [*code.co_names, *inner]
