"""From a row of the data to the small image that the cache holds, and the fingerprint of that step."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from kitlib.base import report
from kitlib.base.checks import Size
from kitlib.base.errors import UserError
from kitlib.loading import codecs, decode
from kitlib.loading.fingerprint import Identified, identify
from kitlib.loading.form import FIRST_FORM, FIRST_REVISION, PHOTOGRAPHS, UNSETTLED, Form, compact, with_depth
from kitlib.loading.limits import MAX_CHANNELS
from kitlib.loading.pixels import Decoded, Span, to_uint8
from kitlib.loading.resize import shrink_values
from kitlib.loading.source import Masks, Source, checksum
from kitlib.loading.unreadable import Unreadable, reading

Preprocess = Callable[[np.ndarray], np.ndarray]

# A cache stores a type as its place in this list, so add only at the end.
DTYPES = [np.dtype(name) for name in ("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f2", "<f4", "<f8")]
MOST_SLICES = 4096


@runtime_checkable
class Data(Protocol):
    """All that the cache and the loader need of a data set. What `kit.read` returns is one."""

    source: Source
    masks: Masks | None
    missing: str | None  # "error" or "skip", for images that cannot be read; None where there is no choice
    targets: Any  # None, or whatever gives an array for an array of rows

    @property
    def ids(self) -> Any:
        """A pandas Series."""

    def __len__(self) -> int: ...


class Example(NamedTuple):
    pixels: np.ndarray  # a photograph is uint8, HxWx3 RGB or HxW grey; all else is HxWxC or a stack NxHxWxC
    masks: np.ndarray | None  # uint8, classes x H x W


class Shrunk(NamedTuple):
    """An example, and what was learned of its source on the way."""

    example: Example
    original: tuple[int, int]  # the image's height and width at full size
    span: Span | None  # of its values, if they were deeper than 8 bits
    source_bytes: int
    checksum: int


@dataclass
class Shrinker:
    """Training and prediction both get their pixels here, so they cannot differ.

    form: None for a run of kitlib 0.1.0, which stored none.
    """

    data: Data
    size: Size
    preprocess: Preprocess | None = None
    form: Form | None = None
    warned: bool = False

    def __post_init__(self) -> None:
        if self.preprocess and not isinstance(self.preprocess, Identified):
            self.preprocess = identify(self.preprocess)

    @property
    def rules(self) -> Form:
        return self.form or FIRST_FORM

    @property
    def user_function(self) -> str | None:
        """What the user calls the function of theirs that the pixels go through, if there is one."""
        if self.data.source.loads:
            return "load"
        return "preprocess" if self.preprocess else None

    @property
    def is_exclusive(self) -> bool:
        return isinstance(self.preprocess, Identified) and self.preprocess.exclusive

    def fetch(self, index: int) -> bytes | np.ndarray:
        with reading():
            return self.data.source.fetch(index)

    def load(self, index: int) -> Example:
        return self.shrink(index, self.fetch(index))[0]

    def shrink(self, index: int, payload: bytes | np.ndarray) -> tuple[Example, tuple[int, int]]:
        """The example, and the height and width that its image had."""
        return self._shrink(index, payload)[:2]

    def examine(self, index: int, payload: bytes | np.ndarray) -> Shrunk:
        return Shrunk(*self._shrink(index, payload), getattr(payload, "nbytes", len(payload)), checksum(payload))

    def _shrink(self, index: int, payload: bytes | np.ndarray) -> tuple[Example, tuple[int, int], Span | None]:
        name, span = self.data.source.name(index), None
        values = self.data.source.load(index)
        if values is None:
            with reading():
                (pixels, original), span = self._decoded(index, payload)
        elif self.rules.as_rgb:
            return Example(shrink_values(_as_it_is(values, name), self.size), None), values.shape[:2], None
        else:
            pixels = _as_image(values, name, "load")
            original = pixels.shape[-3], pixels.shape[-2]
        if self.preprocess:
            pixels = self._preprocessed(self.preprocess, pixels, name)
        pixels = np.ascontiguousarray(_grey_if_colourless(shrink_values(compact(pixels, name), self.size)))
        masks = self.masks(index, original, np.atleast_3d(pixels).shape[-3:-1])
        return self.conformed(index, Example(pixels, masks)), original, span

    def masks(self, index: int, original: tuple[int, int], size: tuple[int, int]) -> np.ndarray | None:
        if self.data.masks is None:
            return None
        with reading():
            return np.ascontiguousarray(self.data.masks.load(index, original, size).transpose(2, 0, 1))

    def conformed(self, index: int, example: Example) -> Example:
        form, found = self.rules, Form.of(example.pixels)
        if form.as_rgb or form is UNSETTLED:
            return example
        if not form.admits(found):
            raise Unreadable(
                f"{self.data.source.name(index)} is {found}, but {form.like} is {form}.\n"
                "Give all rows the same channels and type of values, in their files or in a kit.Competition's `load`."
            )
        return example._replace(pixels=with_depth(example.pixels, form.slices)) if form.slices else example

    def _decoded(self, index: int, payload: bytes | np.ndarray) -> tuple[Decoded, Span | None]:
        """`preprocess` takes grey and colour in 8 bits, and a stray image file is brought to the others' depth."""
        size, form, name = self.size, self.rules, self.data.source.name(index)
        if self.preprocess:  # it may crop, and what is left must still cover the stored size
            size = 2 * size if isinstance(size, int) else (2 * size[0], 2 * size[1])
        if form.as_rgb:
            return self._in_eight_bits(index, payload, size)
        keep_alpha, skip_padding = form.channels in (2, 4), form.revision != FIRST_REVISION
        image = decode.values(payload, name, size, keep_alpha, skip_padding)
        found = Form.of(image.pixels)
        if found == PHOTOGRAPHS:
            if form.white is None:
                return image, None
            self._warn_once(index, found, f"scaled to the 0 to {form.white} of the other images")
            pixels = image.pixels.mean(axis=2, keepdims=True) if form.channels == 1 else image.pixels
            return image._replace(pixels=np.rint(pixels * (form.white / 255)).astype(np.uint16)), None

        if self.preprocess and found.plain:
            reason = "that is what preprocess takes"
        elif form == PHOTOGRAPHS and found.channels <= 4 and not found.slices:
            reason = "other images are"
        else:
            return image, Span.of(image.pixels) if form is UNSETTLED and found.plain else None
        scale = f" from {form.span}" if form.span and found.deep else ""
        self._warn_once(index, found, f"read as 8-bit grey or colour{scale}, because {reason}")
        reduced, span = self._in_eight_bits(index, image.pixels, size)
        return image._replace(pixels=reduced.pixels), span

    def _in_eight_bits(self, index: int, payload: bytes | np.ndarray, size: Size) -> tuple[Decoded, Span | None]:
        form, name, of_array = self.rules, self.data.source.name(index), self.data.source.span(index)
        if of_array is not None:  # all the images of one array are on its scale
            return decode.decode(payload, name, size, of_array), None
        image = decode.plain(payload, name, size, skip_padding=form.revision != FIRST_REVISION)
        if image.pixels.dtype == np.uint8:
            return image, None
        if form.revision == FIRST_REVISION:
            return image._replace(pixels=to_uint8(image.pixels, name)), None
        own = Span.of(image.pixels)
        return image._replace(pixels=(form.span or own).to_uint8(image.pixels, name)), own

    def _warn_once(self, index: int, found: Form, fate: str) -> None:
        if not self.warned:
            self.warned = True
            report.warn(
                f"{self.data.source.name(index)} is {found}. It and any like it are {fate}.\n"
                "To keep their values, read all the files in the `load` of a kit.Competition."
            )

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
        return np.ascontiguousarray(result) if photograph else _as_image(result, name, "preprocess")

    @property
    def method(self) -> str:
        """A fingerprint of how an image becomes pixels, apart from the size. Caches that share it can share images."""
        form = self.rules
        only_resizes = form.as_rgb and self.data.source.loads
        return _hashed(self._identity, form.layout(), form.revision, form.span and list(form.span), only_resizes)

    def fingerprint(self, form: Form | None = None) -> str:
        """Of this very data, in this form or its own. It names the cache, so stored caches depend on each part."""
        form = form or self.rules
        fingerprint = _hashed(*self._data_parts, self._identity)
        if form != PHOTOGRAPHS:
            fingerprint = _hashed(fingerprint, form.layout())
        return _hashed(fingerprint, list(form.span)) if form.span else fingerprint

    def fingerprint_without_preprocess(self) -> str:
        return _hashed(*self._data_parts, None)

    @property
    def _identity(self) -> str | None:
        return getattr(self.preprocess, "identity", None)

    @functools.cached_property
    def _data_parts(self) -> tuple[int, str, str | None]:
        masks = None if self.data.masks is None else self.data.masks.fingerprint()
        return len(self.data), self.data.source.fingerprint(), masks


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _as_image(values: np.ndarray, name: str, function: str) -> np.ndarray:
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


def _as_it_is(values: np.ndarray, name: str) -> np.ndarray:
    """A copy with the same type and axes, for `kit.cached`."""
    problem = f"load returned {values.dtype} of shape {values.shape} for {name}."
    dtype = values.dtype.newbyteorder("<")
    if dtype not in DTYPES:
        raise UserError(f"{problem}\nConvert it with astype: to integers of 8, 16 or 32 bits, or to floats.")
    if values.ndim not in (2, 3) or not values.size or np.atleast_3d(values).shape[2] > MAX_CHANNELS:
        raise UserError(f"{problem}\nReturn HxW or HxWxC, with 1 to {MAX_CHANNELS} channels last.")
    return np.array(values, dtype, order="C")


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
