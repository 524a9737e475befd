"""Resampling into a place in the batch. Masks take the nearest pixel, so their values survive."""

import math

import cv2
import numpy as np

from kitlib.feed.shrink import Example

# Linear interpolation is six times as fast as averaging areas, but skips pixels when it shrinks by more than two.
# A whole image is what validation sees, so there a blur comes first, from a stricter limit up to what three taps cover.
LINEAR_UP_TO = 2.0
BLUR_FROM, BLUR_UP_TO = 1.25, 2.25


def resize(pixels: np.ndarray, out: np.ndarray, whole: bool = True) -> None:
    height, width = out.shape[:2]
    down, across = pixels.shape[0] / height, pixels.shape[1] / width
    if max(down, across) > (BLUR_UP_TO if whole else LINEAR_UP_TO):
        if min(down, across) >= 1:
            cv2.resize(pixels, (width, height), out, interpolation=cv2.INTER_AREA)
            return
        pixels = _shrunk(pixels, down, across)  # OpenCV averages only where neither side grows
    elif whole and max(down, across) > BLUR_FROM:
        (wide, sigma_x), (high, sigma_y) = _blur(across), _blur(down)
        pixels = cv2.GaussianBlur(pixels, (wide, high), sigma_x, sigmaY=sigma_y)
    cv2.resize(pixels, (width, height), out)


def _blur(factor: float) -> tuple[int, float]:
    """Taps and sigma for a side that shrinks by `factor`. They damp the finest detail as much as averaging areas."""
    if factor <= BLUR_FROM or factor == 2:  # halving averages pairs by itself
        return 1, 1.0
    neighbour = min(factor, 2) ** 2 / 16
    return 3, math.sqrt(0.5 / math.log(1 / neighbour - 2))


def resize_masks(masks: np.ndarray, out: np.ndarray) -> None:
    for mask, plane in zip(masks, out, strict=True):
        cv2.resize(mask, plane.shape[::-1], plane, interpolation=cv2.INTER_NEAREST_EXACT)


def warp(example: Example, matrix: list[float], image: np.ndarray, masks: np.ndarray | None) -> None:
    """`matrix` is 2x3, flat. It leads from a pixel of the output to shares of the example's width and height."""
    pixels, size = example.pixels, image.shape[1::-1]
    down, across = math.hypot(*matrix[3:5]) * pixels.shape[0], math.hypot(*matrix[:2]) * pixels.shape[1]
    if max(down, across) > LINEAR_UP_TO:
        pixels = _shrunk(pixels, down, across)
    # The warp's slanted reads would each wait for memory, so a quick copy first brings the picture into the
    # processor's cache. Colour gains a fourth channel on the way, which OpenCV warps faster than three.
    fitted, linear = _in_pixels(matrix, pixels), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    if pixels.ndim == 2:
        cv2.warpAffine(pixels.copy(), fitted, size, image, linear)
    else:
        wide = cv2.warpAffine(cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA), fitted, size, flags=linear)
        cv2.cvtColor(wide, cv2.COLOR_RGBA2RGB, image)
    if example.masks is not None and masks is not None:
        exact = _in_pixels(matrix, example.pixels)
        for mask, plane in zip(example.masks, masks, strict=True):
            cv2.warpAffine(mask, exact, size, plane, cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP)


def _in_pixels(matrix: list[float], pixels: np.ndarray) -> np.ndarray:
    (a, b, c, d, e, f), (height, width) = matrix, pixels.shape[:2]
    return np.array([[a * width, b * width, c * width - 0.5], [d * height, e * height, f * height - 0.5]])


def _shrunk(pixels: np.ndarray, down: float, across: float) -> np.ndarray:
    height, width = pixels.shape[:2]
    size = max(1, round(width / max(across, 1))), max(1, round(height / max(down, 1)))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
