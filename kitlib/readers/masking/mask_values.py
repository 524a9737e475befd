"""What one mask file or array holds. Masks are sampled, never blended, so classes stay exact."""

import io
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from kitlib.base.errors import UserError
from kitlib.loading import codecs as jpeg
from kitlib.loading import dicom, limits
from kitlib.loading.decode import decode, stored_values
from kitlib.loading.source import Source

COLOUR = 1 << 32  # added to a packed RGB value, so that it is never taken for a grey one
WHITE = 255
SOFT_SHADES = 32  # a mask with white and more shades than this has soft edges, not that many classes


class Mask(NamedTuple):
    pixels: np.ndarray  # HxW class values, or HxWxK with a plane for each class
    values: np.ndarray  # those that occur, in order
    soft: bool = False  # whether it had to be made black and white


class Survey(NamedTuple):
    """What is kept of each mask while the classes are found."""

    values: list[int]  # those other than 0
    background: bool  # whether 0 occurs
    soft: bool
    planes: int  # 0 for a mask of class values
    depth: int  # the channels of an array
    palette: dict[int, bytes]  # the colour of each value


def sample(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The value under each pixel's centre, which keeps the mask in line with its resized image."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape, size, strict=False))
    return mask[rows[:, None], columns]


def value_name(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def survey(source: Source, index: int) -> Survey:
    payload = source.fetch(index)
    pixels, values, soft = read(payload, source.name(index))
    found = values[values != 0][: limits.MAX_MASK_CLASSES + 1].tolist()
    planes = pixels.shape[2] if pixels.ndim == 3 else 0
    depth = np.atleast_3d(payload).shape[2] if isinstance(payload, np.ndarray) else planes
    return Survey(found, 0 in values, soft, planes, depth, _palette(payload, [0] * (0 in values) + found))


def read(payload: bytes | np.ndarray, name: str) -> Mask:
    lossy = isinstance(payload, bytes) and payload.startswith(jpeg.START)
    if isinstance(payload, np.ndarray):
        pixels = _checked(payload, name)
        if pixels.shape[2] > 1 and (values := _values_of_planes(pixels, name)) is not None:
            return Mask(pixels, values)
    elif dicom.is_dicom(payload):
        pixels = dicom.decode_dicom(payload, name, None, window=False).pixels
    elif lossy:
        pixels = decode(payload, name).pixels
    else:
        pixels = stored_values(payload, name, indices=True)

    mask = pixels[..., 0]
    if lossy:
        mask = pixels.max(axis=2) if pixels.shape[2] == 3 else mask
    elif pixels.shape[2] == 3 and not _is_grey(pixels):
        packed = mask.astype(np.int64) << 16 | pixels[..., 1].astype(np.int64) << 8 | pixels[..., 2].astype(np.int64)
        mask = np.where(packed % 0x010101 == 0, packed // 0x010101, packed + COLOUR)  # greys stay greys
    values = _distinct(mask)
    if not lossy and not (values[-1] == WHITE and len(values) > SOFT_SHADES and _is_two_tone(mask)):
        if values.dtype.kind == "f" and (values != np.rint(values)).any():
            raise UserError(f"{name} holds fractions.\nSave the masks with one whole number a class.")
        return Mask(mask, values.astype(np.int64))
    if not _is_two_tone(mask):
        raise UserError(f"{name} is a JPEG, which has mixed up its class values.\nSave the masks as PNG.")
    light = mask > WHITE // 2
    return Mask(light * np.uint8(WHITE), np.array([WHITE * light.any()]), soft=True)


def _checked(array: np.ndarray, name: str) -> np.ndarray:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= limits.MAX_MASK_CLASSES or pixels.dtype.kind not in "buif":
        raise UserError(
            f"{name} is not a mask: it holds {array.dtype} of shape {array.shape}.\n"
            f"Give height x width class values, or height x width x classes of 0 and 1, "
            f"for up to {limits.MAX_MASK_CLASSES} classes."
        )
    limits.check_pixels(name, *pixels.shape[:2])
    return pixels


def _values_of_planes(pixels: np.ndarray, name: str) -> np.ndarray | None:
    """None for three channels that are an image's: colours, or one grey three times."""
    values = _distinct(pixels)
    if pixels.dtype == bool:
        return values.astype(np.int64)
    plain = np.isin(values, (-1, 0, 1, WHITE)).all()
    if pixels.shape[2] == 3 and (not plain or (values.min() >= 0 and 1 not in values) or _is_grey(pixels)):
        return None
    if not plain:
        raise UserError(
            f"{name} has {pixels.shape[2]} planes, with other values than 0 and 1.\n"
            "Give height x width class values, or height x width x classes of 0 and 1."
        )
    return values.astype(np.int64)


def _distinct(mask: np.ndarray) -> np.ndarray:
    flat = mask.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))  # only where it changes: far fewer


def _is_grey(pixels: np.ndarray) -> bool:
    return not ((pixels[..., 0] != pixels[..., 1]).any() or (pixels[..., 0] != pixels[..., 2]).any())


def _is_two_tone(mask: np.ndarray) -> bool:
    """Black and white, with greys only along the edges."""
    black, white = mask < 32, mask >= 224
    grey = (~black & ~white).astype(np.uint8)
    return bool(white.any() or not mask.any()) and not cv2.erode(grey, np.ones((15, 15), np.uint8)).any()


def _palette(payload: bytes | np.ndarray, values: list[int]) -> dict[int, bytes]:
    if isinstance(payload, bytes) and payload.startswith((b"\x89PNG", b"GIF8")):
        with Image.open(io.BytesIO(payload)) as image:
            if image.mode == "P" and image.palette:
                palette = bytes(image.palette.palette)
                return {value: palette[3 * value : 3 * value + 3] for value in values}
    return {}
