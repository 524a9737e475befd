"""Masks that come as a file or an array for each image, and the classes in them.

Masks are sampled, never blended, so classes stay exact.
"""

import io
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from kitlib.base import machine
from kitlib.base.errors import UserError
from kitlib.base.report import tracked
from kitlib.base.threads import overlapped
from kitlib.data.image_table import ImageTable
from kitlib.data.schema import Options, Schema
from kitlib.loading import limits
from kitlib.loading.decode import decode, decode_dicom, is_dicom, stored_values
from kitlib.loading.limits import Unreadable, most_passed_over, reading, refusal
from kitlib.loading.source import Masks, Source, digest

COLOUR = 1 << 32  # added to a packed RGB value, so that it is never taken for a grey one
WHITE = 255
SOFT_SHADES = 32  # a mask with white and more shades than this has soft edges, not that many classes
OBJECT_VALUES = [[], [1], [WHITE], [65535]]  # what tools write for a mask of one class
VOIDS = (COLOUR + 0xE0E0C0, WHITE, 65535, -1, -100)  # and for "not labelled"; the first is Pascal VOC's colour
FEW_CLASSES = 40  # values up to this count classes, even with gaps between them
ARRAY_FIX = "Give height x width class values, or height x width x classes of 0 and 1, the same for every mask."
ORDER_QUESTION = (
    'Set rle_order="columns", as most competitions count, or rle_order="rows". The competition\'s pages say which.'
)


class Mask(NamedTuple):
    pixels: np.ndarray  # HxW class values, or HxWxK with a plane for each class
    values: np.ndarray  # those that occur, in order
    soft: bool = False  # whether it had to be made black and white


def read_mask(payload: bytes | np.ndarray, name: str) -> Mask:
    is_jpeg = isinstance(payload, bytes) and payload.startswith(b"\xff\xd8\xff")
    if isinstance(payload, np.ndarray):
        pixels = np.atleast_3d(payload)
        depth = pixels.shape[2]
        if payload.ndim not in (2, 3) or payload.dtype.kind not in "buif" or not 0 < depth <= limits.MAX_MASK_CLASSES:
            raise UserError(f"{name} is not a mask: it holds {payload.dtype} of shape {payload.shape}.\n{ARRAY_FIX}")
        limits.check_pixels(name, *pixels.shape[:2])
        # Three channels may be an image's instead: colours, or one grey three times.
        is_image = depth == 3 and pixels.dtype != bool and (_has_colours(pixels) or _is_grey(pixels))
        if depth > 1 and not is_image:
            return Mask(pixels, _distinct(pixels).astype(np.int64))
    elif is_jpeg:
        pixels = decode(payload, name).pixels.max(axis=2, keepdims=True)
    elif is_dicom(payload):
        pixels = decode_dicom(payload, name, None, window=False).pixels
    else:
        pixels = stored_values(payload, name, indices=True)

    mask = pixels[..., 0]
    if pixels.shape[2] == 3 and not _is_grey(pixels):
        packed = mask.astype(np.int64) << 16 | pixels[..., 1].astype(np.int64) << 8 | pixels[..., 2].astype(np.int64)
        mask = np.where(packed % 0x010101 == 0, packed // 0x010101, packed + COLOUR)  # greys stay greys
    values = _distinct(mask)
    if (is_jpeg or (values[-1] == WHITE and len(values) > SOFT_SHADES)) and _is_two_tone(mask):
        light = mask > WHITE // 2
        return Mask(light * np.uint8(WHITE), np.array([WHITE if light.any() else 0]), soft=True)
    if is_jpeg or (values != np.rint(values)).any():
        raise UserError(f"{name} is a JPEG, or holds fractions.\nSave the masks as PNG, with one whole number a class.")
    return Mask(mask, values.astype(np.int64))


def sample(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The value under each pixel's centre, which keeps the mask in line with its resized image."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape, size, strict=False))
    return mask[rows[:, None], columns]


def _distinct(mask: np.ndarray) -> np.ndarray:
    flat = mask.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))  # only where it changes: far fewer


def _has_colours(pixels: np.ndarray) -> bool:
    """Planes hold 0 and 1, and perhaps -1 or 255 for "not labelled"."""
    values = set(_distinct(pixels).tolist())
    return not values <= {-1, 0, 1, WHITE} or values == {0, WHITE}


def _is_grey(pixels: np.ndarray) -> bool:
    return not ((pixels[..., 0] != pixels[..., 1]).any() or (pixels[..., 0] != pixels[..., 2]).any())


def _is_two_tone(mask: np.ndarray) -> bool:
    """Black and white, with greys only along the edges."""
    black, white = mask < 32, mask >= 224
    grey = (~black & ~white).astype(np.uint8)
    return bool(white.any() or not mask.any()) and not cv2.erode(grey, np.ones((15, 15), np.uint8)).any()


# All masks


class Survey(NamedTuple):
    """What is kept of each mask while the classes are found."""

    values: list[int]  # those other than 0
    background: bool  # whether 0 occurs
    soft: bool
    planes: int  # 0 for a mask of class values
    palette: dict[int, bytes]  # the colour of each value


@dataclass
class FileMasks(Masks):
    source: Source
    values: list[int]  # that of each class; in planes it is always 1
    soft: bool = False
    void: int | None = None  # the value for "not labelled"
    merged: bool = False  # whether all values are one class

    def load(self, index: int, original: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        mask = read_mask(self.source.fetch(index), self.source.name(index)).pixels
        (height, width), (image_height, image_width) = mask.shape[:2], original
        # The same shape at another scale is fine, give or take a pixel of the coarser one.
        if abs(height * image_width - width * image_height) > max(height, width, image_height, image_width):
            raise UserError(
                f"{self.source.name(index)} is {width} x {height}, but its image is {image_width} x {image_height} "
                "when upright.\nGive each mask the shape of its image, after any EXIF rotation."
            )
        mask = np.atleast_3d(sample(mask, size))
        if self.soft:
            planes = mask > WHITE // 2
        elif self.merged:
            planes = (mask != 0).any(axis=2, keepdims=True)
        else:
            planes = mask == np.array(self.values)
        if self.void is not None:
            void = (mask == np.array(self.void)).any(axis=2, keepdims=True)
            planes = np.dstack([planes & ~void, void])
        return planes.astype(np.uint8)

    def fingerprint(self) -> str:
        meanings = [repr((self.void, self.merged))] if self.void is not None or self.merged else []
        return digest(self.source.fingerprint(), np.array(self.values), *meanings)


def attach_files(data: ImageTable, source: Source, options: Options) -> None:
    """Give the data a mask file or array for each row."""
    masks, data.schema.classes = mask_files(source, data.missing, options.mask_classes, options.stored)
    data.masks, data.schema.void = masks, masks.void is not None
    if masks.void is not None:
        value = _value_name(masks.void)
        data.notes.append(f'Pixels of {value} in the masks count as not labelled, unless mask_classes="each".')
    if not options.stored:
        if len(options.asked) > 1 and not options.rle_order:
            raise UserError(f"The sample asks for run lengths, and mask files do not show their way.\n{ORDER_QUESTION}")
        data.schema.rle_order = options.rle_order or "columns"


def mask_files(
    source: Source, missing: str | None = None, classes: str | None = None, stored: Schema | None = None
) -> tuple[FileMasks, list[str]]:
    """The masks and the names of their classes. `classes` is the setting `mask_classes`."""
    surveys = _survey_all(source, missing)
    values = sorted({value for survey in surveys for value in survey.values})
    if not values or (len(values) > limits.MAX_MASK_CLASSES and classes != "one"):
        raise UserError(
            f"The masks, such as {source.name(0)}, are all empty or hold over {limits.MAX_MASK_CLASSES} values.\n"
            'Save them as PNG with one value a class. If each object has its own value, set mask_classes="one".'
        )
    if stored and stored.classes == list(map(_value_name, values)) and not stored.void:
        classes = classes or "each"  # as the run has read them
    planes = max(survey.planes for survey in surveys)
    if planes:
        void = next((value for value in (WHITE, -1) if value in values), None)
        # Three planes that are alike were taken for a grey image, and mean the same as such.
        if set(values) - {void} != {1} or any(own.values and (own.planes or 3) != planes for own in surveys):
            raise UserError(
                f"The masks, such as {source.name(0)}, are not all {planes} planes of 0 and 1.\n{ARRAY_FIX}"
            )
        count = 1 if classes == "one" else planes
        return FileMasks(source, [1] * count, void=void, merged=classes == "one"), [str(at + 1) for at in range(count)]
    if classes != "each" and len(values) > 1 and all(survey.values in OBJECT_VALUES for survey in surveys):
        return FileMasks(source, [1], merged=True), ["1"]
    # The soft edge of a small object has too few shades to be told from classes, so the other masks decide.
    with_greys = [survey.values for survey in surveys if survey.values not in ([], [WHITE])]
    if 0 < len(with_greys) < sum(survey.soft for survey in surveys) and values[-1] <= WHITE and [1] not in with_greys:
        return FileMasks(source, [WHITE], soft=True), [str(WHITE)]

    void = None if classes == "each" else _void_value(set(values), any(own.background for own in surveys))
    if classes == "one":
        return FileMasks(source, [1], void=void, merged=True), ["1"]
    if classes is None and stored is None and _are_in_doubt(surveys, void):
        raise UserError(
            f"The values in the masks, such as {source.name(0)}, may number the objects, or mean other colours from "
            'file to file.\nFor one class, set mask_classes="one". If each value is a class, set mask_classes="each".'
        )
    values = [value for value in values if value != void]
    return FileMasks(source, values, void=void), list(map(_value_name, values))


def _void_value(values: set[int], has_zero: bool) -> int | None:
    """The value that stands far apart from the numbers of the classes. In 0, 128, 255 it is one grey among others."""
    void = next((value for value in VOIDS if value in values), 0)
    classes = values - {void}
    if not void or not classes or (void < 0 and len(classes) == 1 and not has_zero):  # in -1, 1 it is the background
        return None
    are_numbered = max(classes) <= min(max(FEW_CLASSES, 2 * len(classes)), void - 2)
    return void if void < 0 or void > COLOUR or are_numbered else None


def _are_in_doubt(surveys: list[Survey], void: int | None) -> bool:
    """Whether palettes differ, or nearly every mask holds 1 to n, and not all the same n. Classes come and go."""
    colours = {pair for survey in surveys for pair in survey.palette.items()}
    masks = [set(survey.values) - {void} for survey in surveys]
    counts = [len(values) for values in masks if values and values == set(range(1, len(values) + 1))]
    # Beside unlabelled pixels only a clear case is asked about, as mask_classes="each" would make those a class.
    are_numbered = len(set(counts)) >= (2 if void is None else 5) and len(counts) >= 0.9 * sum(map(bool, masks))
    return are_numbered or len(dict(colours)) < len(colours)


def _value_name(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def _survey_all(source: Source, missing: str | None) -> list[Survey]:
    """All masks are read, because a rare class may be in only one."""
    threads = min(machine.cores(), 8)  # each holds a mask at full size
    surveys = overlapped(lambda index: _survey(source, index), len(source), threads)
    found = list(tracked("Finding the classes in the masks", surveys, len(source)))
    errors = [own for own in found if isinstance(own, Unreadable)]  # if they are to be skipped, the cache does that
    if len(errors) > (most_passed_over(len(source)) if missing == "skip" else 0):
        raise refusal(errors, len(source), len(source), missing)
    return [own for own in found if isinstance(own, Survey)]


def _survey(source: Source, index: int) -> Survey | Unreadable:
    try:
        with reading():
            payload = source.fetch(index)
            pixels, values, soft = read_mask(payload, source.name(index))
    except Unreadable as error:
        return error
    found = values[values != 0][: limits.MAX_MASK_CLASSES + 1].tolist()
    planes = pixels.shape[2] if pixels.ndim == 3 else 0
    palette = {}
    if isinstance(payload, bytes) and payload.startswith((b"\x89PNG", b"GIF8")):
        with Image.open(io.BytesIO(payload)) as image:
            if image.mode == "P" and image.palette:
                colours = bytes(image.palette.palette)
                palette = {value: colours[3 * value : 3 * value + 3] for value in values.tolist()}
    return Survey(found, 0 in values, soft, planes, palette)
