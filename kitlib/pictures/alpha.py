"""A band that a file calls alpha. Many programs call every second or fourth band so, whatever it holds."""

import threading

import numpy as np

from kitlib.base import report
from kitlib.pictures.pixels import channels

_warned = threading.Lock()  # taken by the first warning and never given back, so that there is one for all files


def without_transparency(pixels: np.ndarray, name: str, tiff: bool) -> np.ndarray:
    """From HxWxC whose second or fourth band, if there is one, is declared as alpha."""
    if pixels.shape[2] in (1, 3):
        return pixels
    shown = channels(pixels, name)
    if _is_transparency(pixels[..., -1]):
        return shown
    if pixels.dtype != np.uint8:
        return pixels
    if np.shares_memory(shown[0, 0], pixels[0, 0, -1:]):  # a drawing in one colour: its alpha is the picture
        return shown
    if tiff:
        return pixels
    # Among photographs a translucent one is no rarity, and a fourth channel in it alone would stop the run.
    if _warned.acquire(blocking=False):
        report.warn(
            f"{name} has an alpha channel that looks like data, as little of it is opaque. "
            "It is dropped, here and in any other such file.\n"
            "If it is a stain or a band, define load(self, row, split) in a kit.Competition, "
            "and return np.asarray(PIL.Image.open(path))."
        )
    return shown


def _is_transparency(alpha: np.ndarray) -> bool:
    """A cut-out is opaque but for its edges, wherever it shows at all. A measurement seldom reaches its limit."""
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    return bool(2 * np.count_nonzero(alpha == opaque) > np.count_nonzero(alpha))
