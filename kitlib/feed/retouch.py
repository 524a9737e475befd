"""What `Augment` does to an image that is in its place: colour, local contrast, blur and noise. All of it in place.

Each change has a form for 8-bit photographs, and one for float32 values whose `Levels` are known.
"""

import functools
from typing import NamedTuple

import cv2
import numpy as np

from kitlib.feed import order
from kitlib.feed.levels import Levels, rescaled

LUMA = np.array([0.299, 0.587, 0.114])
TILES = (8, 8)  # that CLAHE equalises apart
NOISE_STARTS = 2**18  # places in the pool at which an image's noise may begin
POOL_MEAN, POOL_DEVIATION = 128, 32


class Retouch(NamedTuple):
    """One image's draws. From `hue` on, a 0 leaves that change out."""

    brightness: float
    contrast: float
    saturation: float
    hue: float  # radians
    clahe: float  # the clip limit
    blur: float  # the box's side in pixels
    noise: float  # the deviation, as a share of the range of values
    noise_start: float  # from 0 to 1

    @property
    def recolours(self) -> bool:
        return self[:4] != (1, 1, 1, 0)


def retouch_bytes(image: np.ndarray, draw: Retouch, colour: np.ndarray) -> None:
    """`image` is grey, or else it is `colour` itself. Either way `colour` holds the result."""
    if draw.recolours:
        _recolour(image, draw)
    if draw.clahe:
        _equalise(image, draw.clahe)
    if draw.blur:
        _blur(image, int(draw.blur))
    if image is not colour:
        cv2.cvtColor(image, cv2.COLOR_GRAY2RGB, colour)
    if draw.noise:
        gain = 255 * draw.noise / POOL_DEVIATION
        cv2.addWeighted(colour, 1, _noise(colour, draw.noise_start), gain, -gain * POOL_MEAN, colour)


def retouch_values(image: np.ndarray, draw: Retouch, levels: Levels) -> None:
    if draw.recolours:
        _relevel(image, draw, levels)
    if draw.clahe:
        _equalise_values(image, levels, draw.clahe)
    if draw.blur:
        np.clip(image, *levels.limits, out=image)  # or an outlier would flood its neighbours
        _blur(image, int(draw.blur))
    if draw.noise:
        gain = levels.span * draw.noise / POOL_DEVIATION
        image += rescaled(_noise(image, draw.noise_start), gain, -gain * POOL_MEAN)


def _recolour(image: np.ndarray, draw: Retouch) -> None:
    gain, offset = draw.brightness * draw.contrast, 0.0
    if draw.contrast != 1:
        means = cv2.mean(image[::4])
        offset = (draw.brightness - gain) * (means[0] if image.ndim == 2 else float(LUMA @ means[:3]))
    if (draw.saturation != 1 or draw.hue) and image.ndim == 3:
        matrix = np.full((3, 4), offset)
        matrix[:, :3] = gain * (1 - draw.saturation) * LUMA
        matrix.flat[::5] += gain * draw.saturation
        cv2.transform(image, _hue_turn(draw.hue) @ matrix if draw.hue else matrix, image)
    elif offset < 0:
        cv2.addWeighted(image, gain, image, 0, offset, image)
    else:  # the quickest of the three, but it would mirror negative values
        cv2.convertScaleAbs(image, image, gain, offset)


def _relevel(image: np.ndarray, draw: Retouch, levels: Levels) -> None:
    """Contrast turns about each channel's own mean, since channels need share no unit."""
    gain = draw.brightness * draw.contrast
    offset = (1 - draw.brightness) * levels.black
    if draw.contrast != 1:
        means = image[::8, ::8].clip(*levels.limits).mean(axis=(0, 1))
        offset = offset + (draw.brightness - gain) * means
    rescaled(image, gain, offset, image)
    if (draw.saturation != 1 or draw.hue) and image.shape[2] == 3:
        matrix = (1 - draw.saturation) * LUMA + draw.saturation * np.eye(3)
        matrix = _hue_turn(draw.hue) @ matrix if draw.hue else matrix
        cv2.transform(image, np.column_stack([matrix, levels.black - matrix @ levels.black]), image)


def _hue_turn(angle: float) -> np.ndarray:
    """A turn of the colours about the axis of greys."""
    return cv2.Rodrigues(np.full(3, angle / 3**0.5))[0]


def _equalise(image: np.ndarray, limit: float) -> None:
    clahe = cv2.createCLAHE(limit, TILES)  # it has state, so threads cannot share one
    if image.ndim == 2:
        clahe.apply(image, image)
        return
    parted = cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb)
    cv2.insertChannel(clahe.apply(cv2.extractChannel(parted, 0)), parted, 0)
    cv2.cvtColor(parted, cv2.COLOR_YCrCb2RGB, image)


def _equalise_values(image: np.ndarray, levels: Levels, limit: float) -> None:
    """Each channel moves as its 8-bit picture does, and so keeps its finer steps."""
    clahe, coarse = cv2.createCLAHE(limit, TILES), levels.to_bytes(image)
    for channel, width in enumerate(levels.window[1]):
        before = np.ascontiguousarray(coarse[..., channel])
        image[..., channel] += (clahe.apply(before).astype(np.float32) - before) * np.float32(width / 255)


def _blur(image: np.ndarray, side: int) -> None:
    cv2.blur(image, (side, side), image)


def _noise(image: np.ndarray, start: float) -> np.ndarray:
    """Cut from a pool, since drawing it anew would take longer than all other changes together."""
    first = int(start * NOISE_STARTS)
    return _pool(image.size)[first : first + image.size].reshape(image.shape)


@functools.lru_cache(maxsize=2)
def _pool(size: int) -> np.ndarray:
    counters = np.arange(size + NOISE_STARTS)
    radius, turn = (order.uniform(order.key("noise", part), counters) for part in (0, 1))
    normal = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * turn)
    return np.rint(POOL_MEAN + POOL_DEVIATION * normal).clip(0, 255).astype(np.uint8)
