"""Segmentation targets from RLE cells or from mask files. Masks are sampled, never blended, so classes stay exact."""

import io
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from kitlib.base import machine, report
from kitlib.base.errors import UserError, brief
from kitlib.base.progress import Progress
from kitlib.base.threads import overlapped
from kitlib.feed.caching.unreadable import Unreadable, most_passed_over, reading, refusal
from kitlib.pictures import dicom, jpeg, limits
from kitlib.pictures.decode import decode, stored_values
from kitlib.pictures.pixels import channels
from kitlib.pictures.source import Masks, Source, digest
from kitlib.readers.formats import rle

COLOUR = 1 << 32  # added to a packed RGB value, so that it is never taken for a grey one
WHITE = 255
SOFT_SHADES = 32  # a mask with white and more shades than this has soft edges, not that many classes


def _sample(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The value under each pixel's centre, which keeps the mask in line with its resized image."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape, size, strict=False))
    return mask[rows[:, None], columns]


class RleMasks(Masks):
    def __init__(self, cells: list[list[str]], names: Sequence[str]) -> None:
        """`cells` has a row for each image and a column for each class. `names` has one entry for each image."""
        self.cells, self.names = cells, names
        self._fingerprint = ""

    def load(self, index: int, original: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        name = brief(self.names[index])
        return np.stack([_sample(rle.decode(cell, original, name), size) for cell in self.cells[index]], axis=-1)

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or digest(*(digest(*row) for row in self.cells))
        return self._fingerprint


class FileMasks(Masks):
    def __init__(self, source: Source, values: list[int], soft: bool) -> None:
        self.source, self.values, self.soft = source, np.array(values), soft

    def load(self, index: int, original: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        mask = _read(self.source.fetch(index), self.source.name(index))[0]
        (height, width), (image_height, image_width) = mask.shape[:2], original
        # The same shape at another scale is fine, give or take a pixel of the coarser one.
        if abs(height * image_width - width * image_height) > max(height, width, image_height, image_width):
            raise UserError(
                f"{self.source.name(index)} is {width} x {height}, but its image is {image_width} x {image_height} "
                "when upright.\nGive each mask the shape of its image, after any EXIF rotation."
            )
        mask = _sample(mask, size)[..., None]
        return (mask > WHITE // 2 if self.soft else mask == self.values).astype(np.uint8)

    def fingerprint(self) -> str:
        return digest(self.source.fingerprint(), self.values)


def mask_files(source: Source, missing: str | None = None) -> tuple[Masks, list[str]]:
    """Every value but 0 is a class. All masks are read, because a rare class may be in only one."""
    values: set[int] = set()
    softened, recoloured, shaded = [], [], 0
    legend: dict[int, bytes] = {}
    progress = Progress("Finding the classes in the masks", len(source))
    threads = min(machine.cores(), 8)  # each holds a mask at full size
    errors: list[Unreadable] = []
    for index, survey in enumerate(overlapped(lambda i: _try_survey(source, i), len(source), threads)):
        if isinstance(survey, Unreadable):  # if it is to be skipped, the cache does that
            errors.append(survey)
            if len(errors) > most_passed_over(len(source)):
                raise refusal(errors, index + 1, len(source), missing)
            continue
        found, soft, colours = survey
        values.update(found[found != 0][: limits.MAX_MASK_CLASSES + 1].tolist())
        if len(values) > limits.MAX_MASK_CLASSES:
            raise UserError(
                f"{source.name(index)} brings the masks to more than {limits.MAX_MASK_CLASSES} different values.\n"
                "Save the masks as PNG with one value a class, and resize them only by nearest neighbour."
            )
        softened += [index] * soft
        shaded += not set(found.tolist()) <= {0, WHITE}
        recoloured += [index] * any(legend.setdefault(value, colour) != colour for value, colour in colours.items())
        progress.update(index)
    progress.close()
    if errors and missing != "skip":
        raise refusal(errors, len(source), len(source), missing)
    if not values:
        raise UserError(f"All {len(source):,} masks are empty (first: {source.name(0)}).\nCheck that they are masks.")
    if softened:
        report.warn(
            f"{len(softened):,} masks are JPEGs or have soft edges (first: {source.name(softened[0])}). "
            "Their light half counts as the object."
        )
    if recoloured:
        report.warn(
            f"{len(recoloured):,} masks have another palette than the others (first: {source.name(recoloured[0])}). "
            "A class is a palette's index: if their colours are the classes, save the masks as RGB."
        )
    # The soft edge of a small object has too few shades to be told from classes, so the other masks decide.
    if all_soft := len(softened) > shaded > 0 and max(values) <= WHITE:
        values = {WHITE}
    classes = [f"#{value - COLOUR:06x}" if value >= COLOUR else str(value) for value in sorted(values)]
    return FileMasks(source, sorted(values), all_soft), classes


def _try_survey(source: Source, index: int) -> tuple[np.ndarray, bool, dict[int, bytes]] | Unreadable:
    try:
        with reading():
            return _survey(source, index)
    except Unreadable as error:
        return error


def _survey(source: Source, index: int) -> tuple[np.ndarray, bool, dict[int, bytes]]:
    """A mask's values, whether it is soft, and the values' colours if it has a palette."""
    payload = source.fetch(index)
    _, values, soft = _read(payload, source.name(index))
    if isinstance(payload, bytes) and payload.startswith((b"\x89PNG", b"GIF8")):
        with Image.open(io.BytesIO(payload)) as image:
            if image.mode == "P" and image.palette:
                palette = bytes(image.palette.palette)
                return values, soft, {value: palette[3 * value : 3 * value + 3] for value in values.tolist()}
    return values, soft, {}


def _read(payload: bytes | np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray, bool]:
    """A mask as HxW class values, those values, and whether it had to be made black and white."""
    lossy = isinstance(payload, bytes) and payload.startswith(jpeg.START)
    if isinstance(payload, np.ndarray):
        pixels = channels(payload, name)
    elif dicom.is_dicom(payload):
        pixels = dicom.decode_dicom(payload, name, None, window=False).pixels
    elif lossy:
        pixels = decode(payload, name).pixels
    else:
        pixels = stored_values(payload, name, indices=True)

    mask = pixels[..., 0]
    if lossy:
        mask = pixels.max(axis=2) if pixels.shape[2] == 3 else mask
    elif pixels.shape[2] == 3 and ((mask != pixels[..., 1]).any() or (mask != pixels[..., 2]).any()):
        packed = mask.astype(np.int64) << 16 | pixels[..., 1].astype(np.int64) << 8 | pixels[..., 2].astype(np.int64)
        mask = np.where(packed % 0x010101 == 0, packed // 0x010101, packed + COLOUR)  # greys stay greys
    flat = mask.ravel()
    values = np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))  # only where it changes: far fewer
    if not lossy and not (values[-1] == WHITE and len(values) > SOFT_SHADES and _is_two_tone(mask)):
        if values.dtype.kind == "f" and (values != np.rint(values)).any():
            raise UserError(f"{name} holds fractions.\nSave the masks with one whole number a class.")
        return mask, values.astype(np.int64), False
    if not _is_two_tone(mask):
        raise UserError(f"{name} is a JPEG, which has mixed up its class values.\nSave the masks as PNG.")
    light = mask > WHITE // 2
    return light * np.uint8(WHITE), np.array([WHITE * light.any()]), True


def _is_two_tone(mask: np.ndarray) -> bool:
    """Black and white, with greys only along the edges."""
    black, white = mask < 32, mask >= 224
    grey = (~black & ~white).astype(np.uint8)
    return bool(white.any() or not mask.any()) and not cv2.erode(grey, np.ones((15, 15), np.uint8)).any()
