"""Masks that come as a file or an array for each image, and the classes in them."""

from dataclasses import dataclass

import numpy as np

from kitlib.base import machine, report
from kitlib.base.errors import UserError
from kitlib.base.progress import Progress
from kitlib.base.threads import overlapped
from kitlib.feed.dataset import FIRST_RULES, RULES
from kitlib.loading import limits
from kitlib.loading.source import Masks, Source, digest
from kitlib.loading.unreadable import Unreadable, most_passed_over, reading, refusal
from kitlib.readers.masking import mask_values
from kitlib.readers.masking.mask_meanings import void_value
from kitlib.readers.masking.mask_values import WHITE, Survey


@dataclass
class FileMasks(Masks):
    source: Source
    surveys: dict[int, Survey]  # of the masks that can be read
    values: list[int]  # that of each class; in planes it is always 1
    planes: int = 0
    soft: bool = False
    void: int | None = None  # the value for "not labelled"
    merged: bool = False  # whether all values are one class

    def load(self, index: int, original: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        mask = mask_values.read(self.source.fetch(index), self.source.name(index)).pixels
        (height, width), (image_height, image_width) = mask.shape[:2], original
        # The same shape at another scale is fine, give or take a pixel of the coarser one.
        if abs(height * image_width - width * image_height) > max(height, width, image_height, image_width):
            raise UserError(
                f"{self.source.name(index)} is {width} x {height}, but its image is {image_width} x {image_height} "
                "when upright.\nGive each mask the shape of its image, after any EXIF rotation."
            )
        mask = np.atleast_3d(mask_values.sample(mask, size))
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


def mask_files(
    source: Source, missing: str | None = None, classes: str | None = None, rules: int = RULES
) -> tuple[FileMasks, list[str]]:
    """The masks and the names of their classes. `classes` is the setting `mask_classes`."""
    surveys = _survey_all(source, missing, limited=classes != "one")
    values = sorted({value for survey in surveys.values() for value in survey.values})
    if not values:
        raise UserError(f"All {len(source):,} masks are empty (first: {source.name(0)}).\nCheck that they are masks.")
    _warn_of_palettes(source, surveys)
    if _are_soft(source, surveys) and values[-1] <= WHITE:
        return FileMasks(source, surveys, [WHITE], soft=True), [str(WHITE)]
    planes = max(survey.planes for survey in surveys.values())
    plain = rules == FIRST_RULES or (classes == "each" and not planes)
    void = None if plain else void_value(list(surveys.values()))
    values = [value for value in values if value != void]
    if planes:
        _require_planes(source, surveys, planes, void)
    if classes == "one":
        return FileMasks(source, surveys, [1], planes, void=void, merged=True), ["1"]
    if planes:
        return FileMasks(source, surveys, [1] * planes, planes, void=void), [str(at + 1) for at in range(planes)]
    return FileMasks(source, surveys, values, void=void), list(map(mask_values.value_name, values))


def _survey_all(source: Source, missing: str | None, limited: bool) -> dict[int, Survey]:
    """All masks are read, because a rare class may be in only one."""

    def attempt(index: int) -> Survey | Unreadable:
        try:
            with reading():
                return mask_values.survey(source, index)
        except Unreadable as error:
            return error

    surveys: dict[int, Survey] = {}
    values: set[int] = set()
    errors: list[Unreadable] = []
    progress = Progress("Finding the classes in the masks", len(source))
    threads = min(machine.cores(), 8)  # each holds a mask at full size
    for index, survey in enumerate(overlapped(attempt, len(source), threads)):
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


def _are_soft(source: Source, surveys: dict[int, Survey]) -> bool:
    """The soft edge of a small object has too few shades to be told from classes, so the other masks decide."""
    if softened := [index for index, survey in surveys.items() if survey.soft]:
        report.warn(
            f"{len(softened):,} masks are JPEGs or have soft edges (first: {source.name(softened[0])}). "
            "Their light half counts as the object."
        )
    return len(softened) > sum(survey.values not in ([], [WHITE]) for survey in surveys.values()) > 0


def _warn_of_palettes(source: Source, surveys: dict[int, Survey]) -> None:
    legend: dict[int, bytes] = {}
    if recoloured := [
        index
        for index, survey in surveys.items()
        if any(legend.setdefault(value, colour) != colour for value, colour in survey.palette.items())
    ]:
        report.warn(
            f"{len(recoloured):,} masks have another palette than the others (first: {source.name(recoloured[0])}). "
            "A class is a palette's index: if their colours are the classes, save the masks as RGB."
        )


def _require_planes(source: Source, surveys: dict[int, Survey], planes: int, void: int | None) -> None:
    """An empty mask needs none."""
    for index, survey in surveys.items():
        if (survey.values or survey.planes) and (survey.depth != planes or not set(survey.values) <= {1, void}):
            raise UserError(
                f"{source.name(index)} is not {planes} planes of 0 and 1, as the masks of {planes} classes have to be."
                "\nGive every mask as height x width x classes, and turn 0 and 255 into 0 and 1 with mask > 0."
            )
