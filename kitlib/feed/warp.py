"""Resampling into a place in the batch. Masks take the nearest pixel, so their values survive."""

import math

import cv2
import numpy as np

from kitlib.feed.caching.shrink import Example
from kitlib.pictures.resize import AT_ONCE, CROP, resize, shrink_values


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


def warp(example: Example, matrix: list[float], image: np.ndarray, masks: np.ndarray | None) -> None:
    """`matrix` is 2x3, flat. It leads from a pixel of the output to shares of the example's width and height."""
    pixels, size = example.pixels, image.shape[1::-1]
    down, across = math.hypot(*matrix[3:5]) * pixels.shape[0], math.hypot(*matrix[:2]) * pixels.shape[1]
    if max(down, across) > CROP.average_above:
        height = max(1, round(pixels.shape[0] / max(down, 1)))
        width = max(1, round(pixels.shape[1] / max(across, 1)))
        pixels = shrink_values(pixels, (height, width))
    # The warp's slanted reads would each wait for memory, so a quick copy first brings the picture into the
    # processor's cache. Colour gains a fourth channel on the way, which OpenCV warps faster than three.
    fitted, linear = _in_pixels(matrix, pixels), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    if pixels.dtype != np.uint8:
        cv2.warpAffine(pixels, fitted, size, image, linear)
    elif pixels.ndim == 2:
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
