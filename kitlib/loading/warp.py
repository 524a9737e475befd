"""Resampling into a place in the batch. Masks take the nearest pixel, so their values survive."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from kitlib.loading.resize import AT_ONCE, CROP, resize, shrink_values
from kitlib.loading.shrinker import Example

WORTH_COMPILING = 2000  # warps in this process, for which a few seconds are spent on making them faster
_expected = 0


class Bends(NamedTuple):
    """A distortion: where each row and each column of the output would lie without it, in pixels."""

    rows: np.ndarray
    columns: np.ndarray


def resize_image(pixels: np.ndarray, out: np.ndarray, whole: bool = True) -> None:
    """`resize`, also for more channels than OpenCV can average together."""
    if pixels.ndim == 3 and pixels.shape[2] > AT_ONCE:
        factor = max(pixels.shape[0] / out.shape[0], pixels.shape[1] / out.shape[1])
        if factor > CROP.average_above:
            pixels = shrink_values(pixels, (out.shape[0], out.shape[1]))
    resize(pixels, out, whole)


def resize_masks(masks: np.ndarray, out: np.ndarray) -> None:
    for mask, plane in zip(masks, out, strict=True):
        cv2.resize(mask, plane.shape[::-1], plane, interpolation=cv2.INTER_NEAREST_EXACT)


def expect(count: int) -> None:
    """Before a pass of so many warps, and before any fork, whose children would each compile again."""
    global _expected
    _expected += count
    if _expected >= WORTH_COMPILING:
        _fastest_colour_warp()


def warp(
    example: Example, matrix: list[float], bends: Bends | None, image: np.ndarray, masks: np.ndarray | None
) -> None:
    """`matrix` is 2x3, flat. It leads from a pixel of the output to shares of the example's width and height."""
    pixels, size = example.pixels, image.shape[1::-1]
    down, across = math.hypot(*matrix[3:5]) * pixels.shape[0], math.hypot(*matrix[:2]) * pixels.shape[1]
    if max(down, across) > CROP.average_above:
        height = max(1, round(pixels.shape[0] / max(down, 1)))
        width = max(1, round(pixels.shape[1] / max(across, 1)))
        pixels = shrink_values(pixels, (height, width))
    fitted = _in_pixels(matrix, pixels)
    if pixels.dtype != np.uint8:
        _resample(pixels, fitted, bends, size, image, cv2.INTER_LINEAR)
    elif pixels.ndim == 2:  # slanted reads would each wait for memory, so a copy brings it into the processor's cache
        _resample(pixels.copy(), fitted, bends, size, image, cv2.INTER_LINEAR)
    else:
        colour_warp = _fastest_colour_warp() if _expected >= WORTH_COMPILING else _by_opencv
        cv2.cvtColor(colour_warp(pixels, fitted, bends, size), cv2.COLOR_RGBA2RGB, image)
    if example.masks is not None and masks is not None:
        exact = _in_pixels(matrix, example.pixels)
        for mask, plane in zip(example.masks, masks, strict=True):
            _resample(mask, exact, bends, size, plane, cv2.INTER_NEAREST)


def _in_pixels(matrix: list[float], pixels: np.ndarray) -> np.ndarray:
    (a, b, c, d, e, f), (height, width) = matrix, pixels.shape[:2]
    return np.array([[a * width, b * width, c * width - 0.5], [d * height, e * height, f * height - 0.5]])


def _places(matrix: np.ndarray, bends: Bends | None, size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """What each row and each column of the output adds to its x and y in the image, as OpenCV 4 counts them.

    That is in 1024ths of a pixel. The rows' part has 16 more, so that cutting the sum to 32nds rounds it.
    """
    rows, columns = bends or (np.arange(size[1]), np.arange(size[0]))
    of_rows, of_columns = (matrix[:, 1:2] * rows + matrix[:, 2:]) * 1024, matrix[:, :1] * columns * 1024
    return np.rint(of_rows).astype(np.int32) + 16, np.rint(of_columns).astype(np.int32)


def _resample(
    pixels: np.ndarray, matrix: np.ndarray, bends: Bends | None, size: Sequence[int], out: np.ndarray | None, how: int
) -> np.ndarray:
    if bends is None:
        return cv2.warpAffine(pixels, matrix, size, out, how | cv2.WARP_INVERSE_MAP)
    of_rows, of_columns = (part.astype(np.float32) / 1024 for part in _places(matrix, bends, size))
    x, y = (of_rows - 15.5 / 1024)[:, :, None] + of_columns[:, None]  # `remap` rounds by itself, and meets no tie
    return cv2.remap(pixels, x, y, how, out)


def _by_opencv(pixels: np.ndarray, matrix: np.ndarray, bends: Bends | None, size: Sequence[int]) -> np.ndarray:
    """To RGBA: four channels are warped faster than three."""
    return _resample(cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA), matrix, bends, size, None, cv2.INTER_LINEAR)


@functools.cache
def _fastest_colour_warp() -> Callable[..., np.ndarray]:
    """OpenCV 4's takes twice as long as ours. Ours needs numba, and serves only where it gives OpenCV's bytes."""
    try:
        from kitlib.loading import compiled_warp
    except (ImportError, RuntimeError):  # no numba, or no folder in which it may keep what it compiles
        return _by_opencv

    def compiled(pixels: np.ndarray, matrix: np.ndarray, bends: Bends | None, size: Sequence[int]) -> np.ndarray:
        return compiled_warp.warp(pixels, *_places(matrix, bends, size))

    pixels, rows = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8), np.arange(32.0) ** 1.1
    trials = [
        (pixels, np.array([[1.21, -0.37, 5.3], [0.29, 1.13, -4.7]]), bends, (32, 32))
        for bends in (None, Bends(rows, rows))
    ]
    same = all(np.array_equal(compiled(*trial)[..., :3], _by_opencv(*trial)[..., :3]) for trial in trials)
    return compiled if same else _by_opencv
