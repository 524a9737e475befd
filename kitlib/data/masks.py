"""Masks that come as a file or an array for each image, and the classes in them.

Masks are sampled, never blended, so classes stay exact.
"""

import io
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from kitlib.base import machine
from kitlib.base.errors import UserError
from kitlib.base.report import Progress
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
VOIDS = (WHITE, 65535, -1, -100)  # and for "not labelled"
PASCAL_VOID = COLOUR + 0xE0E0C0  # the colour of index 255 in Pascal VOC's palette
FEW_CLASSES = 40  # values up to this count classes, even with gaps between them
ORDER_QUESTION = (
    'Set rle_order="columns", as most competitions count, or rle_order="rows". The competition\'s pages say which.'
)


# One mask


class Mask(NamedTuple):
    pixels: np.ndarray  # HxW class values, or HxWxK with a plane for each class
    values: np.ndarray  # those that occur, in order
    soft: bool = False  # whether it had to be made black and white


def read_mask(payload: bytes | np.ndarray, name: str) -> Mask:
    if isinstance(payload, np.ndarray):
        pixels = _checked(payload, name)
        if _are_planes(pixels, name):
            return Mask(pixels, _distinct(pixels).astype(np.int64))
    elif is_dicom(payload):
        pixels = decode_dicom(payload, name, None, window=False).pixels
    elif payload.startswith(b"\xff\xd8\xff"):
        brightest = decode(payload, name).pixels.max(axis=2)
        if not _is_two_tone(brightest):
            raise UserError(f"{name} is a JPEG, which has mixed up its class values.\nSave the masks as PNG.")
        return _light_half(brightest)
    else:
        pixels = stored_values(payload, name, indices=True)

    mask = pixels[..., 0]
    if pixels.shape[2] == 3 and not _is_grey(pixels):
        packed = mask.astype(np.int64) << 16 | pixels[..., 1].astype(np.int64) << 8 | pixels[..., 2].astype(np.int64)
        mask = np.where(packed % 0x010101 == 0, packed // 0x010101, packed + COLOUR)  # greys stay greys
    values = _distinct(mask)
    if values[-1] == WHITE and len(values) > SOFT_SHADES and _is_two_tone(mask):
        return _light_half(mask)
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        raise UserError(f"{name} holds fractions.\nSave the masks with one whole number a class.")
    return Mask(mask, values.astype(np.int64))


def sample(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The value under each pixel's centre, which keeps the mask in line with its resized image."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape, size, strict=False))
    return mask[rows[:, None], columns]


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


def _are_planes(pixels: np.ndarray, name: str) -> bool:
    """Three channels may be an image's instead: colours, or one grey three times."""
    if pixels.shape[2] == 1 or pixels.dtype == bool:
        return pixels.shape[2] > 1
    values = _distinct(pixels)
    plain = np.isin(values, (-1, 0, 1, WHITE)).all()
    if pixels.shape[2] == 3 and (not plain or (values.min() >= 0 and 1 not in values) or _is_grey(pixels)):
        return False
    if not plain:
        raise UserError(
            f"{name} has {pixels.shape[2]} planes, with other values than 0 and 1.\n"
            "Give height x width class values, or height x width x classes of 0 and 1."
        )
    return True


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


def _light_half(mask: np.ndarray) -> Mask:
    light = mask > WHITE // 2
    return Mask(light * np.uint8(WHITE), np.array([WHITE if light.any() else 0]), soft=True)


# All masks


class Survey(NamedTuple):
    """What is kept of each mask while the classes are found."""

    values: list[int]  # those other than 0
    background: bool  # whether 0 occurs
    soft: bool
    planes: int  # 0 for a mask of class values
    depth: int  # the channels of an array
    palette: dict[int, bytes]  # the colour of each value


@dataclass
class FileMasks(Masks):
    source: Source
    surveys: dict[int, Survey]  # of the masks that can be read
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
            of_ones = self.merged and index in self.surveys and self.surveys[index].values == [1]
            planes = mask > (0 if of_ones else WHITE // 2)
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
    schema, stored = data.schema, options.stored
    masks, schema.classes = mask_files(source, data.missing, options.mask_classes, stored)
    data.masks, schema.void = masks, masks.void is not None
    if masks.void is not None:
        data.notes.append(
            f"Pixels of the value {_value_name(masks.void)} in the masks count as not labelled, and are left out of "
            'the loss and the score. If they are a class, set mask_classes="each".'
        )
    soft = [index for index, survey in masks.surveys.items() if survey.soft]
    if soft:
        data.notes.append(
            f"{len(soft):,} masks are JPEGs or have soft edges (first: {source.name(soft[0])}). "
            "Their light half counts as the object."
        )
    if stored:
        schema.rle_order, schema.rle_relative = stored.rle_order, stored.rle_relative
        schema.rle_empty, schema.row_per_object = stored.rle_empty, stored.row_per_object
    elif options.rle_order:
        schema.rle_order = options.rle_order
    elif len(options.asked) > 1:
        raise UserError(
            f"The sample submission asks for run lengths, and mask files do not show how those count.\n{ORDER_QUESTION}"
        )
    else:
        data.notes.append('Predicted run lengths count down the columns. For the other way, set rle_order="rows".')


def mask_files(
    source: Source, missing: str | None = None, classes: str | None = None, stored: Schema | None = None
) -> tuple[FileMasks, list[str]]:
    """The masks and the names of their classes. `classes` is the setting `mask_classes`."""
    surveys = _survey_all(source, missing, limited=classes != "one")
    each = surveys.values()
    values = sorted({value for survey in each for value in survey.values})
    if not values:
        raise UserError(f"All {len(source):,} masks are empty (first: {source.name(0)}).\nCheck that they are masks.")
    planes = max(survey.planes for survey in each)
    if stored and stored.classes == list(map(_value_name, values)) and not stored.void:
        classes = classes or "each"  # as the run has read them
    may_ask = classes is None and stored is None
    if may_ask:
        _require_one_palette(source, surveys)
    if classes is None and len(values) > 1 and not planes and all(survey.values in OBJECT_VALUES for survey in each):
        return FileMasks(source, surveys, [1], merged=True), ["1"]
    # The soft edge of a small object has too few shades to be told from classes, so the other masks decide.
    with_greys = sum(survey.values not in ([], [WHITE]) for survey in each)
    if 0 < with_greys < sum(survey.soft for survey in each) and values[-1] <= WHITE:
        of_ones = any(survey.values == [1] for survey in each) and not (stored and stored.classes == [str(WHITE)])
        return FileMasks(source, surveys, [WHITE], soft=True, merged=of_ones), ["1" if of_ones else str(WHITE)]

    void = None if classes == "each" and not planes else _void_value(each, set(values))
    if planes:
        _require_planes(source, surveys, planes, void)
    if classes == "one":
        return FileMasks(source, surveys, [1], void=void, merged=True), ["1"]
    if planes:
        return FileMasks(source, surveys, [1] * planes, void=void), [str(at + 1) for at in range(planes)]
    values = [value for value in values if value != void]
    if may_ask and _count_from_one(each, void):
        raise UserError(
            f"The masks, such as {source.name(0)}, may number the objects of each image 1, 2, 3.\n"
            f'For one class, set mask_classes="one". If they are {len(values)} classes, set mask_classes="each".'
        )
    return FileMasks(source, surveys, values, void=void), list(map(_value_name, values))


def _value_name(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def _survey_all(source: Source, missing: str | None, limited: bool) -> dict[int, Survey]:
    """All masks are read, because a rare class may be in only one."""
    surveys: dict[int, Survey] = {}
    values: set[int] = set()
    errors: list[Unreadable] = []
    progress = Progress("Finding the classes in the masks", len(source))
    threads = min(machine.cores(), 8)  # each holds a mask at full size
    for index, survey in enumerate(overlapped(lambda index: _survey(source, index), len(source), threads)):
        if isinstance(survey, Unreadable):  # if it is to be skipped, the cache does that
            errors.append(survey)
            if len(errors) > most_passed_over(len(source)):
                raise refusal(errors, index + 1, len(source), missing)
            continue
        surveys[index] = survey
        values.update(survey.values)
        if limited and len(values) > limits.MAX_MASK_CLASSES:
            raise UserError(
                f"{source.name(index)} brings the masks to more than {limits.MAX_MASK_CLASSES} different values.\n"
                "Save the masks as PNG with one value a class, and resize them only by nearest neighbour. "
                'If each object has a value of its own, set mask_classes="one".'
            )
        progress.update(index)
    progress.close()
    if errors and missing != "skip":
        raise refusal(errors, len(source), len(source), missing)
    return surveys


def _survey(source: Source, index: int) -> Survey | Unreadable:
    try:
        with reading():
            payload = source.fetch(index)
            pixels, values, soft = read_mask(payload, source.name(index))
    except Unreadable as error:
        return error
    found = values[values != 0][: limits.MAX_MASK_CLASSES + 1].tolist()
    planes = pixels.shape[2] if pixels.ndim == 3 else 0
    depth = np.atleast_3d(payload).shape[2] if isinstance(payload, np.ndarray) else planes
    palette = {}
    if isinstance(payload, bytes) and payload.startswith((b"\x89PNG", b"GIF8")):
        with Image.open(io.BytesIO(payload)) as image:
            if image.mode == "P" and image.palette:
                colours = bytes(image.palette.palette)
                palette = {value: colours[3 * value : 3 * value + 3] for value in values.tolist()}
    return Survey(found, 0 in values, soft, planes, depth, palette)


def _void_value(surveys: Collection[Survey], values: set[int]) -> int | None:
    """The value that stands far apart from the numbers of the classes. In 0, 128, 255 it is one grey among others."""
    if PASCAL_VOID in values and len(values) > 1:
        return PASCAL_VOID
    void = next((value for value in VOIDS if value in values), 0)
    classes = values - {void}
    if not void or not classes:
        return None
    if void < 0:  # beside 1 alone, -1 is the background
        return void if len(classes) > 1 or any(survey.background for survey in surveys) else None
    if max(classes) > min(max(FEW_CLASSES, 2 * len(classes)), void - 2):
        return None
    # If some masks hold 1 and the others 255, that may be one class saved in two ways.
    together = any(void in survey.values and len(survey.values) > 1 for survey in surveys)
    return void if len(classes) > 1 or together else None


def _count_from_one(surveys: Collection[Survey], void: int | None) -> bool:
    """Whether nearly every mask holds 1 to n without a gap, and not all the same n. Classes come and go instead."""
    masks = [set(survey.values) - {void} for survey in surveys]
    counts = [len(values) for values in masks if values and values == set(range(1, len(values) + 1))]
    # Beside unlabelled pixels only a clear case is asked about, as mask_classes="each" would make those a class.
    fewest = 2 if void is None else 5
    return len(set(counts)) >= fewest and len(counts) >= 0.9 * sum(map(bool, masks))


def _require_one_palette(source: Source, surveys: dict[int, Survey]) -> None:
    legend: dict[int, bytes] = {}
    for index, survey in surveys.items():
        if any(legend.setdefault(value, colour) != colour for value, colour in survey.palette.items()):
            raise UserError(
                f"{source.name(index)} has another palette than the masks before it. Are the classes its indices, or "
                'its colours?\nFor the indices, set mask_classes="each". For the colours, save the masks as RGB.'
            )


def _require_planes(source: Source, surveys: dict[int, Survey], planes: int, void: int | None) -> None:
    """An empty mask needs none."""
    for index, survey in surveys.items():
        if (survey.values or survey.planes) and (survey.depth != planes or not set(survey.values) <= {1, void}):
            raise UserError(
                f"{source.name(index)} is not {planes} planes of 0 and 1, as the masks of {planes} classes have to be."
                "\nGive every mask as height x width x classes, and turn 0 and 255 into 0 and 1 with mask > 0."
            )
