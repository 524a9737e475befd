"""Values in mask files that are no classes: "not labelled", and the numbers of an image's objects."""

import contextlib
from collections.abc import Sequence

import cv2
import numpy as np

from kitlib.feed.dataset import Dataset
from kitlib.loading.source import Source
from kitlib.loading.unreadable import Unreadable
from kitlib.readers.masking import mask_values
from kitlib.readers.masking.glances import glance, some
from kitlib.readers.masking.mask_values import COLOUR, WHITE, Survey

VOIDS = (WHITE, 65535, -1, -100)
PASCAL_VOID = COLOUR + 0xE0E0C0  # the colour of index 255 in Pascal VOC's palette
FEW_CLASSES = 40  # values up to this count classes, even with gaps between them
MANY_COUNTS = 5  # masks of 1 to n with this many different n can only count objects
FEWEST, LOOKED_AT = 3, 24  # masks of several objects


def void_value(surveys: Sequence[Survey]) -> int | None:
    """The value that stands far apart from the numbers of the classes. In 0, 128, 255 it is one grey among others."""
    values = {value for survey in surveys for value in survey.values}
    if PASCAL_VOID in values and len(values) > 1:
        return PASCAL_VOID
    void = next((value for value in VOIDS if value in values), None)
    classes = values - {void}
    if void is None or not classes:
        return None
    if void < 0:  # beside 1 alone, -1 is the background
        return void if len(classes) > 1 or any(survey.background for survey in surveys) else None
    if max(classes) > min(max(FEW_CLASSES, 2 * len(classes)), void - 2):
        return None
    # If some masks hold 1 and the others 255, that may be one class saved in two ways.
    together = any(void in survey.values and len(survey.values) > 1 for survey in surveys)
    return void if len(classes) > 1 or together else None


def number_objects(data: Dataset, files: Source, surveys: dict[int, Survey], void: int | None) -> bool:
    """Whether each mask counts from 1 without a gap, and not for the reason that class 2 needs class 1."""
    found = {row: [value for value in survey.values if value != void] for row, survey in surveys.items()}
    counts = {row: len(values) for row, values in found.items() if values and values[-1] == len(values)}
    different = len(set(counts.values()))
    if different < 2 or len(counts) < 0.9 * sum(map(bool, found.values())):
        return False
    several = [row for row, count in counts.items() if count > 1]
    return different >= MANY_COUNTS or _second_is_like_first(data, files, some(several, LOOKED_AT))


def _second_is_like_first(data: Dataset, files: Source, rows: list[int]) -> bool:
    """A tumour lies within its liver, and a class has a colour or a size of its own. A second person has neither."""
    enclosed, contrasts, sizes = [], [], []
    for row in rows:
        with contextlib.suppress(Unreadable):
            pixels = glance(data, row).pixels
            mask = mask_values.sample(mask_values.read(files.fetch(row), files.name(row)).pixels, pixels.shape[:2])
            first, second = mask == 1, mask == 2
            if first.any() and second.any():
                around = cv2.dilate(second.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool) & ~second
                enclosed.append(first[around].mean())
                contrasts.append(pixels[first].mean(axis=0) - pixels[second].mean(axis=0))
                sizes.append(np.log(first.sum() / second.sum()))
    if len(enclosed) < FEWEST:
        return False
    own_colour = np.abs(np.mean(contrasts, axis=0)) > np.maximum(1.5 * np.std(contrasts, axis=0), 0.1)
    own_size = abs(np.mean(sizes)) > max(2 * float(np.std(sizes)), np.log(3))
    return bool(np.mean(enclosed) < 0.5 and not own_colour.any() and not own_size)
