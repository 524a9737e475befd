"""Anti-aliased resizing: a filter against aliasing where a side shrinks far enough, then linear interpolation.

Caches and paused runs depend on the exact bytes, so a change to any figure here is a change of stored format.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from kitlib.base.checks import Size


class Filtering(NamedTuple):
    """The factors of shrinking above which an image is blurred first, and above which areas are averaged instead."""

    blur_above: float
    average_above: float


# Linear interpolation is six times as fast as averaging areas, but skips pixels when it shrinks by more than two.
STORED = Filtering(math.inf, 1)  # done once for each image, so speed matters least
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
    _resample(pixels, out, STORED)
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
    _resample(pixels, out, WHOLE if whole else CROP)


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
