"""What is done to arrays of pixels: anti-aliased resizing, and the reduction to 8 bits.

Caches and paused runs depend on the exact bytes, so a change to any figure here is a change of stored format.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from kitlib.base.checks import Size
from kitlib.base.errors import UserError


class Filtering(NamedTuple):
    """The factors of shrinking above which an image is blurred first, and above which areas are averaged instead."""

    blur_above: float
    average_above: float


# Linear interpolation is six times as fast as averaging areas, but skips pixels when it shrinks by more than two.
FOR_CACHE = Filtering(math.inf, 1)  # done once for each image, so speed matters least
WHOLE = Filtering(1.25, 2.25)  # what validation sees: a stricter limit, then a blur as far as three taps cover
CROP = Filtering(math.inf, 2)

RESIZED_AS = {"int8": "int16", "uint32": "float64", "int32": "float64", "float16": "float32"}  # which OpenCV lacks
AT_ONCE = 4  # channels that OpenCV can average together


def shrink(pixels: np.ndarray, size: Size) -> np.ndarray:
    """A number is the shorter side, keeps the aspect and never enlarges; (height, width) is exact."""
    height, width = pixels.shape[:2]
    if not isinstance(size, tuple | list):
        scale = min(size / min(height, width), 1)
        size = round(height * scale), round(width * scale)
    if (height, width) == tuple(size):
        return pixels
    out = np.empty((*size, *pixels.shape[2:]), pixels.dtype)
    _resample(pixels, out, FOR_CACHE)
    return out


def shrink_values(values: np.ndarray, size: Size) -> np.ndarray:
    """`shrink` for HxW, HxWxC or a stack NxHxWxC, whatever the channels and the type. Both are kept."""
    if values.ndim == 4:
        return np.stack([shrink_values(image, size) for image in values])
    if values.dtype == np.uint8 and values.shape[-1] <= AT_ONCE:  # for a small photograph, the rest would take longer
        return shrink(values, size)
    planes = np.atleast_3d(values).astype(RESIZED_AS.get(values.dtype.name, values.dtype), copy=False)
    groups = [
        shrink(np.ascontiguousarray(planes[..., first : first + AT_ONCE]), size)
        for first in range(0, planes.shape[2], AT_ONCE)
    ]
    small = groups[0] if len(groups) == 1 else np.concatenate(groups, axis=2)
    if small.dtype.kind == "f" and values.dtype.kind != "f":
        limits = np.iinfo(values.dtype)
        small = np.rint(small).clip(limits.min, limits.max)
    return small.astype(values.dtype, copy=False).reshape(small.shape[:2] + values.shape[2:])


def resize(pixels: np.ndarray, out: np.ndarray, whole: bool = True) -> None:
    """Fill `out`, a place in a batch, with a `whole` image or with a random crop of one."""
    if pixels.ndim == 3 and pixels.shape[2] > AT_ONCE:
        factor = max(pixels.shape[0] / out.shape[0], pixels.shape[1] / out.shape[1])
        if factor > CROP.average_above:
            pixels = shrink_values(pixels, (out.shape[0], out.shape[1]))
    _resample(pixels, out, WHOLE if whole else CROP)


def resize_masks(masks: np.ndarray, out: np.ndarray) -> None:
    """They take the nearest pixel, so their values survive."""
    for mask, plane in zip(masks, out, strict=True):
        cv2.resize(mask, plane.shape[::-1], plane, interpolation=cv2.INTER_NEAREST_EXACT)


def _resample(pixels: np.ndarray, out: np.ndarray, filtering: Filtering) -> None:
    height, width = out.shape[:2]
    down = pixels.shape[0] / height
    across = pixels.shape[1] / width
    if max(down, across) > filtering.average_above:
        if min(down, across) >= 1:
            cv2.resize(pixels, (width, height), out, interpolation=cv2.INTER_AREA)
            return
        # OpenCV averages only if no side grows, so growing is a step of its own.
        smaller = min(width, pixels.shape[1]), min(height, pixels.shape[0])
        pixels = cv2.resize(pixels, smaller, interpolation=cv2.INTER_AREA)
    elif max(down, across) > filtering.blur_above:
        taps_x, sigma_x = _blur(across, filtering)
        taps_y, sigma_y = _blur(down, filtering)
        pixels = cv2.GaussianBlur(pixels, (taps_x, taps_y), sigma_x, sigmaY=sigma_y)
    cv2.resize(pixels, (width, height), out, interpolation=cv2.INTER_LINEAR)


def _blur(factor: float, filtering: Filtering) -> tuple[int, float]:
    """Taps and sigma for a side that shrinks by `factor`. They damp the finest detail as much as averaging areas."""
    if factor <= filtering.blur_above or factor == 2:  # halving averages pairs by itself
        return 1, 1.0
    neighbour = min(factor, 2) ** 2 / 16
    return 3, math.sqrt(0.5 / math.log(1 / neighbour - 2))


class Span(NamedTuple):
    """The values that become black and white in 8 bits. Both are round, so that similar data gets the same."""

    low: int
    high: int
    floats: bool

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Span":
        floats, finite = pixels.dtype.kind in "bf", np.isfinite(pixels)
        least, greatest = float(pixels.min(initial=0, where=finite)), float(pixels.max(initial=0, where=finite))
        # Steps of two bits, because 16-bit files often use only 10 or 12 of theirs.
        high = 1 if floats else 255
        while high < greatest:
            high = (high + 1) * 4 - 1 if high > 1 else 3
        low = 0
        while low > least:
            low = 4 * low or -1
        return cls(low, high, floats)

    @classmethod
    def covering(cls, spans: Iterable["Span | None"]) -> "Span | None":
        given = [span for span in spans if span is not None]
        if not given:
            return None
        lows, highs, floats = zip(*given, strict=True)
        return cls(min(lows), max(highs), any(floats))

    def to_uint8(self, pixels: np.ndarray, name: str) -> np.ndarray:
        return stretch(_finite(pixels, name), self.low, self.high)


def to_uint8(pixels: np.ndarray, name: str, span: tuple[float, float] = (0, 0)) -> np.ndarray:
    """Scale to 8 bits by the values at hand, and those in `span`. A data set's files share a `Span` instead."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = min(float(_finite(pixels, name).min()), span[0]), max(float(pixels.max()), span[1])
    if low < 0 or high >= 1 << 16:
        white = high
    elif high <= 1 and pixels.dtype.kind in "bf":
        white = 1
    else:  # 16-bit files often use only 10 or 12 of their bits
        white = next((1 << bits) - 1 for bits in (8, 10, 12, 14, 16) if high < 1 << bits)
    return stretch(pixels, low, white)


def _finite(pixels: np.ndarray, name: str) -> np.ndarray:
    if not np.isfinite(pixels).all():
        raise UserError(f"{name} has pixels that are blank, NaN or infinite.\nReplace them with numbers.")
    return pixels


def stretch(pixels: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled: np.ndarray = pixels.astype(np.float64 if max(abs(black), abs(white)) > 1 << 24 else np.float32)
    scaled -= black
    scaled *= 255 / max(white - black, 1e-12)
    return np.rint(np.clip(scaled, 0, 255, out=scaled), out=scaled).astype(np.uint8)


def grey_if_colourless(pixels: np.ndarray) -> np.ndarray:
    """Contiguous, and with one channel if three are equal, as in many radiographs. For HxWxC or a stack."""
    if pixels.dtype == np.uint8 and pixels.shape[-1] in (1, 3):
        parts = pixels[..., ::16, ::16, :], pixels  # the strided look settles colour images at once
        if pixels.shape[-1] == 1 or all((part == part[..., :1]).all() for part in parts):
            pixels = pixels[..., 0] if pixels.ndim == 3 else pixels[..., :1]
    return np.ascontiguousarray(pixels)


def rgb(pixels: np.ndarray) -> np.ndarray:
    """A copy with three channels."""
    pixels = np.atleast_3d(pixels)
    return pixels.copy() if pixels.shape[2] == 3 else np.repeat(pixels, 3, axis=2)
