"""From a row of the data to the small image that the cache holds."""

import functools
import hashlib
import os
import reprlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kitlib.base import report
from kitlib.base.compound import Size
from kitlib.base.errors import UserError
from kitlib.feed.dataset import Dataset
from kitlib.loading import codecs, decode
from kitlib.loading.fingerprint import Identified, fingerprint_items, function_identity, identify
from kitlib.loading.form import PHOTOGRAPHS, UNSETTLED, Form, compact, with_depth
from kitlib.loading.limits import MAX_CHANNELS
from kitlib.loading.pixels import Decoded
from kitlib.loading.resize import shrink_values
from kitlib.loading.source import Source, digest
from kitlib.loading.unreadable import Unreadable, reading

# A cache stores a type as its place in this list, so add only at the end.
DTYPES = [np.dtype(name) for name in ("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f2", "<f4", "<f8")]
MOST_SLICES = 4096


class Loaded(Source):
    """`load` reads and decodes in one, so it is called where images are decoded, and there is nothing to fetch."""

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


def as_image(values: np.ndarray, name: str, function: str) -> np.ndarray:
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
    return codecs.storable(np.atleast_3d(values).copy())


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


Preprocess = Callable[[np.ndarray], np.ndarray]


class Example(NamedTuple):
    pixels: np.ndarray  # a photograph is uint8, HxWx3 RGB or HxW grey; all else is HxWxC or a stack NxHxWxC
    masks: np.ndarray | None  # uint8, classes x H x W


@dataclass
class Shrinker:
    """Training and prediction both get their pixels here, so they cannot differ.

    Without a `form` the first rules hold: every file becomes a photograph, and what `load` gives is only resized.
    """

    data: Dataset
    size: Size
    preprocess: Preprocess | None = None
    form: Form | None = None
    warned: bool = False

    def __post_init__(self) -> None:
        if self.preprocess and not isinstance(self.preprocess, Identified):
            earlier = function_identity(self.preprocess)
            self.preprocess = identify(self.preprocess)
            self.preprocess.released = earlier

    @property
    def user_function(self) -> str | None:
        """What the user calls the function of theirs that the pixels go through, if there is one."""
        if self.data.source.loads:
            return "load"
        return "preprocess" if self.preprocess else None

    def shrink(self, index: int, payload: bytes | np.ndarray) -> tuple[Example, tuple[int, int]]:
        """The example, and the height and width that its image had."""
        name = self.data.source.name(index)
        if (values := self.data.source.load(index)) is None:
            pixels, original = self._decoded(index, payload)
        elif self.form is None:
            return Example(shrink_values(as_it_is(values, name), self.size), None), values.shape[:2]
        else:
            pixels = as_image(values, name, "load")
            original = pixels.shape[-3], pixels.shape[-2]
        if self.preprocess:
            pixels = self._preprocessed(self.preprocess, pixels, name)
        pixels = _grey_if_colourless(shrink_values(compact(pixels, name), self.size))
        masks = None
        if self.data.masks is not None:
            with reading():
                masks = self.data.masks.load(index, original, np.atleast_3d(pixels).shape[-3:-1])
            masks = np.ascontiguousarray(masks.transpose(2, 0, 1))
        return self.conformed(index, Example(np.ascontiguousarray(pixels), masks)), original

    def conformed(self, index: int, example: Example) -> Example:
        if (form := self.form) is None or form is UNSETTLED:
            return example
        if not form.admits(found := Form.of(example.pixels)):
            raise Unreadable(
                f"{self.data.source.name(index)} is {found}, but {form.like} is {form}.\n"
                "Give all rows the same channels and type of values, in their files or in a kit.Competition's `load`."
            )
        return example._replace(pixels=with_depth(example.pixels, form.slices)) if form.slices else example

    def _decoded(self, index: int, payload: bytes | np.ndarray) -> Decoded:
        size, form, source = self.size, self.form, self.data.source
        if self.preprocess:  # it may crop, and what is left must still cover the stored size
            size = 2 * size if isinstance(size, int) else (2 * size[0], 2 * size[1])
        with reading():
            if form is None:
                return decode.decode(payload, source.name(index), size, source.span(index))
            image = decode.values(payload, source.name(index), size, keep_alpha=form.channels in (2, 4))
            return image._replace(pixels=self._at_the_needed_depth(index, image.pixels, form))

    def _at_the_needed_depth(self, index: int, pixels: np.ndarray, form: Form) -> np.ndarray:
        """`preprocess` takes grey and colour in 8 bits, and a stray image file is brought to the others' depth."""
        found = Form.of(pixels)
        if found == PHOTOGRAPHS:
            if form.white is None:
                return pixels
            self._warn_once(index, found, f"scaled to the 0 to {form.white} of the other images")
            pixels = pixels.mean(axis=2, keepdims=True) if form.channels == 1 else pixels
            return np.rint(pixels * (form.white / 255)).astype(np.uint16)
        if self.preprocess and found.plain:
            self._warn_once(index, found, "read as 8-bit grey or colour, because that is what preprocess takes")
        elif form == PHOTOGRAPHS and found.channels <= 4 and not found.slices:
            self._warn_once(index, found, "read as 8-bit grey or colour, because other images are")
        else:
            return pixels
        return decode.decode(pixels, self.data.source.name(index), span=self.data.source.span(index)).pixels

    def _warn_once(self, index: int, found: Form, fate: str) -> None:
        if not self.warned:
            self.warned = True
            report.warn(
                f"{self.data.source.name(index)} is {found}. It and any like it are {fate}.\n"
                "To keep their values, read all the files in the `load` of a kit.Competition."
            )

    def fetch(self, index: int) -> bytes | np.ndarray:
        with reading():
            return self.data.source.fetch(index)

    def load(self, index: int) -> Example:
        return self.shrink(index, self.fetch(index))[0]

    def _preprocessed(self, preprocess: Preprocess, pixels: np.ndarray, name: str) -> np.ndarray:
        if pixels.ndim == 4:
            slices = [self._preprocessed(preprocess, image, name) for image in pixels]
            if len({image.shape for image in slices}) > 1:
                raise UserError(f"{name}: preprocess gave its slices different shapes.\nCrop a stack whole, in `load`.")
            return np.stack(slices)
        photograph = Form.of(pixels) == PHOTOGRAPHS
        try:
            result = np.atleast_3d(preprocess(rgb(pixels) if photograph else pixels))
        except Exception as error:
            error.add_note(f"preprocess raised this on {name}")
            raise
        if photograph and (result.dtype != np.uint8 or result.shape[2:] not in ((1,), (3,)) or not result.size):
            raise UserError(
                f"{name}: preprocess returned {result.dtype} of shape {result.shape}.\n"
                "Return a uint8 array, HxWx3 or HxW, that is not empty."
            )
        if self.data.masks is not None and result.shape[:2] != pixels.shape[:2]:
            raise UserError(
                f"{name}: preprocess changed the image's shape, so its mask would no longer fit.\n"
                "In segmentation, change only the colours."
            )
        return np.ascontiguousarray(result) if photograph else as_image(result, name, "preprocess")

    @property
    def fingerprint(self) -> str:
        """Of everything that decides the pixels, apart from the size."""
        return self.fingerprints(self.form)[0]

    def fingerprints(self, form: Form | None) -> list[str]:
        """Today's, and then what kitlib 0.1.0 had in its place if that differs. Its caches hold only photographs."""
        if form is None or form == PHOTOGRAPHS:
            return self._of_photographs
        return [_hashed(self._of_photographs[0], form.stored())]

    @functools.cached_property
    def _of_photographs(self) -> list[str]:
        masks = self.data.masks.fingerprint() if self.data.masks is not None else None
        data = len(self.data), self.data.source.fingerprint(), masks
        today, earlier = (getattr(self.preprocess, name, None) for name in ("identity", "released"))
        return [_hashed(*data, code) for code in [today, *([] if earlier is None else [earlier])]]


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _grey_if_colourless(pixels: np.ndarray) -> np.ndarray:
    """Radiographs often come as three equal channels. The strided look settles colour images at once."""
    if not Form.of(pixels).photographic:
        return pixels
    parts = pixels[..., ::16, ::16, :], pixels
    if pixels.shape[-1] == 1 or all((part == part[..., :1]).all() for part in parts):
        return pixels[..., 0] if pixels.ndim == 3 else pixels[..., :1]
    return pixels


def rgb(pixels: np.ndarray) -> np.ndarray:
    """A copy with three channels."""
    pixels = np.atleast_3d(pixels)
    return pixels.copy() if pixels.shape[2] == 3 else np.repeat(pixels, 3, axis=2)


def size_name(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"
