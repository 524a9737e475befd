"""A band that a file calls alpha. Many programs call every second or fourth band so, whatever it holds."""

import numpy as np

from kitlib.pictures.pixels import channels

OPAQUE = 0.98  # of the greatest value; resampling and editors leave 254


def without_transparency(pixels: np.ndarray, name: str) -> np.ndarray:
    """From HxWxC whose second or fourth band, if there is one, is declared as alpha. One that holds data stays."""
    if pixels.shape[2] in (1, 3):
        return pixels
    shown = channels(pixels, name)
    is_drawing = pixels.dtype == np.uint8 and np.shares_memory(shown[0, 0], pixels[0, 0, -1:])  # in one colour
    return shown if is_drawing or _is_transparency(pixels[..., -1]) else pixels


def _is_transparency(alpha: np.ndarray) -> bool:
    """A cut-out is opaque but for its edges, wherever it shows at all. A measurement seldom stays at its limit."""
    greatest = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    opaque = (alpha >= OPAQUE * greatest) & (alpha <= greatest)
    return bool(2 * np.count_nonzero(opaque) >= np.count_nonzero(alpha))
