"""OpenCV 4's linear warp of colour images, to the same bytes, in loops that numba turns into vector instructions.

That holds only while each loop is this simple, and every result is cut back to 32 bits.
"""

from typing import Any

import cv2
import numba
import numpy as np
from numpy import int32, uint32, uint64

EVEN_BYTES, LOW_HALF = uint32(0x00FF00FF), uint32(0xFFFF)


@numba.njit(nogil=True)
def _locate(start: Any, steps: Any, length: Any, pixels: Any, shares: Any) -> None:
    """Along one axis of the framed image: the pixel before each place, and how far on it lies, in 32nds."""
    last = int32(32 * (length - 2))
    for at in range(len(steps)):
        place = int32((int32(start + steps[at]) >> int32(5)) + int32(32))
        place = int32(0) if place < int32(0) else place
        place = last if place > last else place
        pixels[at], shares[at] = place >> int32(5), place & int32(31)


@numba.njit(nogil=True)
def _gather(pairs: Any, width: Any, columns: Any, rows: Any, upper: Any, lower: Any) -> None:
    for at in range(len(rows)):
        rows[at] = rows[at] * uint32(width) + columns[at]
    for at in range(len(rows)):
        upper[at], lower[at] = pairs[uint64(rows[at])], pairs[uint64(rows[at]) + uint64(width)]


@numba.njit(inline="always")
def _across(pair: Any, share: Any) -> Any:
    """Two channels at once, in 16 bits each."""
    left, right = uint32(pair) & EVEN_BYTES, uint32(pair >> uint64(32)) & EVEN_BYTES
    return uint32(uint32(left * uint32(32 - share)) + uint32(right * share))


@numba.njit(inline="always")
def _down(upper: Any, lower: Any, share: Any) -> Any:
    return uint32(uint32(uint32(upper) * uint32(32 - share)) + uint32(uint32(lower) * share) + 512) >> uint32(10)


@numba.njit(nogil=True)
def _blend(upper: Any, lower: Any, rightwards: Any, downwards: Any, out: Any) -> None:
    for at in range(len(out)):
        right, down = rightwards[at], downwards[at]
        above, below = _across(upper[at], right), _across(lower[at], right)
        red, blue = _down(above & LOW_HALF, below & LOW_HALF, down), _down(above >> 16, below >> 16, down)
        above, below = _across(upper[at] >> uint64(8), right), _across(lower[at] >> uint64(8), right)
        out[at] = red | uint32(_down(above & LOW_HALF, below & LOW_HALF, down) << 8) | uint32(blue << 16)


@numba.njit("void(uint64[:], int64, int64, int32[:, ::1], int32[:, ::1], uint32[:, ::1])", nogil=True, cache=True)
def _warp(pairs: Any, height: int, width: int, of_rows: Any, of_columns: Any, out: Any) -> None:
    count = out.shape[1]
    columns, rightwards = np.empty(count, uint32), np.empty(count, uint32)
    rows, downwards = np.empty(count, uint32), np.empty(count, uint32)
    upper, lower = np.empty(count, uint64), np.empty(count, uint64)
    for row in range(len(out)):
        _locate(of_rows[0, row], of_columns[0], width, columns, rightwards)
        _locate(of_rows[1, row], of_columns[1], height, rows, downwards)
        _gather(pairs, width, columns, rows, upper, lower)
        _blend(upper, lower, rightwards, downwards, out[row])


def warp(pixels: np.ndarray, of_rows: np.ndarray, of_columns: np.ndarray) -> np.ndarray:
    """From RGB to RGBA. The places of the output's rows and columns are those of `augment._places`."""
    height, width = pixels.shape[0] + 3, pixels.shape[1] + 3
    framed = np.zeros((height, width, 4), np.uint8)  # what lies outside is moved onto this black frame
    cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA, framed[1:-2, 1:-2])
    pairs = np.ndarray(height * width - 1, uint64, framed, strides=(4,))  # each pixel with its right neighbour
    out = np.empty((of_rows.shape[1], of_columns.shape[1], 4), np.uint8)
    _warp(pairs, height, width, of_rows, of_columns, out.view(uint32)[..., 0])
    return out
