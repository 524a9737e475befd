"""From any depth, channel layout and orientation to upright 8-bit grey or RGB."""

import re
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from kitlib.base.errors import UserError
from kitlib.loading import limits

EXIF_BYTES = 1 << 16  # the most that a JPEG's block holds
# Pillow takes a third as long over a camera's tags as OpenCV over a small JPEG. So it is asked only if the bytes hold
# tag 0x0112 with a value from 2 to 8 somewhere, in either byte order.
MAY_BE_TURNED = re.compile(rb"\x12(\x01.{6}|\0.{5}\0{1,3})[\x02-\x08]", re.DOTALL)

# Pillow warns of damaged tags. The filter is set once, because `catch_warnings` is not safe in threads.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


class Decoded(NamedTuple):
    pixels: np.ndarray  # upright and contiguous: HxWxC, in RGB order if it has colours, or a stack NxHxWxC
    original: tuple[int, int]  # upright height and width at full size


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
        if not np.isfinite(pixels).all():
            raise _not_finite(name)
        return stretch(pixels, self.low, self.high)

    def __str__(self) -> str:
        return f"{self.low:,} to {self.high:,}"


def channels(pixels: np.ndarray, name: str) -> np.ndarray:
    """HxWx1 or HxWx3, from an array with its channels last, first or absent."""
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4 or pixels.dtype.kind not in "buif":
        raise UserError(
            f"{name} is not an image: it holds {pixels.dtype} of shape {pixels.shape}.\n"
            "Give numbers as height x width, with 1 to 4 channels first or last."
        )
    limits.check_pixels(name, *pixels.shape[:2])
    if pixels.shape[2] in (1, 3):
        return pixels
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    # Alpha is dropped, as other decoders do, unless it is all there is: a drawing in one colour on nothing.
    if (alpha.min() != alpha.max() or not alpha.any()) and (colour == colour[0, 0]).all():
        return alpha
    return colour


def to_uint8(pixels: np.ndarray, name: str, span: tuple[float, float] = (0, 0)) -> np.ndarray:
    """Scale to 8 bits by the values at hand, and those in `span`. A data set's files share a `Span` instead."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = min(float(pixels.min()), span[0]), max(float(pixels.max()), span[1])
    if not np.isfinite(high - low):
        raise _not_finite(name)
    if low < 0 or high >= 1 << 16:
        white = high
    elif high <= 1 and pixels.dtype.kind in "bf":
        white = 1
    else:  # 16-bit files often use only 10 or 12 of their bits
        white = next((1 << bits) - 1 for bits in (8, 10, 12, 14, 16) if high < 1 << bits)
    return stretch(pixels, low, white)


def _not_finite(name: str) -> UserError:
    return UserError(f"{name} has pixels that are blank, NaN or infinite.\nReplace them with numbers.")


def stretch(pixels: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled: np.ndarray = pixels.astype(np.float64 if max(abs(black), abs(white)) > 1 << 24 else np.float32)
    scaled -= black
    scaled *= 255 / max(white - black, 1e-12)
    return np.rint(np.clip(scaled, 0, 255, out=scaled), out=scaled).astype(np.uint8)


def orientation(exif: bytes) -> int:
    """The EXIF orientation, 1 to 8. A damaged block counts as upright, as it does in viewers."""
    tags = Image.Exif()
    try:
        if not MAY_BE_TURNED.search(exif):
            return 1
        # Pillow stops at a value that lies beyond the end, such as the camera's name in a block that was cut short.
        tags.load(exif.ljust(EXIF_BYTES, b"\0"))
        turn = tags.get(ExifTags.Base.Orientation)
    except Exception:  # Pillow raises many kinds
        return 1
    return turn if isinstance(turn, int) and 1 <= turn <= 8 else 1


def upright(pixels: np.ndarray, turn: int) -> np.ndarray:
    """Undo an EXIF orientation. OpenCV does it several times faster than a strided copy."""
    shape = pixels.shape[2:]
    if turn >= 5:
        pixels = cv2.transpose(pixels)
    if turn not in (1, 5):
        pixels = cv2.flip(pixels, {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}[turn])
    return pixels.reshape(pixels.shape[:2] + shape)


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
