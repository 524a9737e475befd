"""What only a look at the images can tell about their masks.

That is which way run lengths count, and whether the values of mask files number objects. A model learns a wrong
reading of either well enough to validate, so nothing later would show it.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from kitlib.data import rle
from kitlib.data.image_table import ImageTable
from kitlib.data.mask_files import FileMasks, read_mask, sample
from kitlib.data.schema import RLE_ORDERS
from kitlib.loading.form import UNSETTLED
from kitlib.loading.order import key, shuffled
from kitlib.loading.shrinker import Shrinker
from kitlib.loading.source import Source
from kitlib.loading.unreadable import Unreadable, reading

SIDE = 128  # of an image that is looked at
AT_A_TIME, MOST = 12, 60  # run-length masks that are looked at
STANDARD_ERRORS = 4  # by which one reading must follow the images' edges better
MANY_COUNTS = 5  # masks of 1 to n with this many different n can only count objects
FEWEST, LOOKED_AT = 3, 24  # masks of several objects


class Verdict(NamedTuple):
    order: str
    reason: str


EITHER_WAY = Verdict("columns", "no mask differs when read the other way")


class _Look(NamedTuple):
    """One mask in both readings. A vote is 1 for columns, -1 for rows, and 0 for neither."""

    file_vote: int
    coherence_vote: int
    symmetric: bool  # whether both readings give the same mask
    outline: np.ndarray  # that of the reading by columns, less that of the reading by rows
    edges: np.ndarray  # the image's


class Glance(NamedTuple):
    pixels: np.ndarray  # small, HxWx3 float32, in deviations from the image's mean
    original: tuple[int, int]


def find_order(data: ImageTable, cells: dict[int, str], files: Source | None) -> Verdict | None:
    """`cells` are the run lengths of those rows of the data that have some, and `files` all rows' mask files."""
    looks = []
    for look in _looks(data, cells, files):
        looks.append(look)
        verdict = _judge(looks) if len(looks) % AT_A_TIME == 0 else None
        if verdict:
            return verdict
    if all(look.symmetric for look in looks):  # also if none can be read, which is for the cache to report
        return EITHER_WAY
    return _judge(looks)


def number_objects(data: ImageTable, masks: FileMasks) -> bool:
    """Whether each mask counts from 1 without a gap, and not for the reason that class 2 needs class 1."""
    found = {row: [value for value in survey.values if value != masks.void] for row, survey in masks.surveys.items()}
    counts = {row: len(values) for row, values in found.items() if values and values[-1] == len(values)}
    different = len(set(counts.values()))
    if different < 2 or len(counts) < 0.9 * sum(map(bool, found.values())):
        return False
    several = [row for row, count in counts.items() if count > 1]
    return different >= MANY_COUNTS or _second_is_like_first(data, masks.source, _some(several, LOOKED_AT))


def _looks(data: ImageTable, cells: dict[int, str], files: Source | None) -> Iterator[_Look]:
    for row in _some(list(cells), MOST):
        with contextlib.suppress(Unreadable):
            pixels, original = _glance(data, row)
            with reading():
                down, along = (rle.decode(cells[row], original, order=order) for order in RLE_ORDERS)
            # A band across the whole image is in one piece either way, and shorter round if it is read wrongly.
            band = rle.pairs(cells[row])[:, 1].max(initial=0) >= max(original)
            coherence = 0 if band else _vote(_perimeter(along), _perimeter(down), factor=1.5)
            outline = _edges(down * np.uint8(255)) - _edges(along * np.uint8(255))
            file_vote = _file_vote(files, row, down, along) if files else 0
            yield _Look(file_vote, coherence, np.array_equal(down, along), outline, _edges(pixels))


def _judge(looks: list[_Look]) -> Verdict | None:
    if order := _majority([look.file_vote for look in looks]):
        return Verdict(order, "only then do they match the mask files")
    if order := _majority([look.coherence_vote for look in looks]):
        return Verdict(order, "the other way scatters the masks")
    # In a square image each reading is the other's transpose. Edges that all images share, such as those of
    # the ribs in radiographs, could favour either, so only what is an image's own counts.
    usual = np.mean([look.edges for look in looks], axis=0)
    leads = np.array([(look.outline * (look.edges - usual)).sum() for look in looks])
    leads = np.sign(leads) * np.sqrt(np.abs(leads))  # a few very clear masks must not count as noise
    if len(looks) >= AT_A_TIME // 2 and abs(leads.mean()) > STANDARD_ERRORS * leads.std(ddof=1) / len(looks) ** 0.5 > 0:
        return Verdict("columns" if leads.mean() > 0 else "rows", "only then do the masks follow the images' edges")
    return None


def _vote(for_columns: float, for_rows: float, factor: float) -> int:
    return int(for_columns > factor * for_rows) - int(for_rows > factor * for_columns)


def _majority(votes: Sequence[int]) -> str | None:
    for order, vote in zip(RLE_ORDERS, (1, -1), strict=True):
        if votes.count(vote) >= max(min(3, len(votes)), 4 * votes.count(-vote)):
            return order
    return None


def _file_vote(files: Source, row: int, down: np.ndarray, along: np.ndarray) -> int:
    with contextlib.suppress(Unreadable), reading():
        pixels = read_mask(files.fetch(row), files.name(row)).pixels
        truth = np.atleast_3d(sample(pixels, (down.shape[0], down.shape[1]))).any(axis=2)
        wrong_down, wrong_along = (int(np.count_nonzero(mask != truth)) for mask in (down, along))
        if min(wrong_down, wrong_along) < 0.2 * truth.sum():  # or else the files are of something else
            return _vote(wrong_along, wrong_down, factor=3)
    return 0


def _perimeter(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1]))


def _edges(pixels: np.ndarray) -> np.ndarray:
    """Where the values change, on a grid that is the same for all images. It sums to 1."""
    small = cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    down, across = np.gradient(np.atleast_3d(cv2.GaussianBlur(small, (0, 0), 1)), axis=(0, 1))
    strength = np.hypot(down, across).sum(axis=2, dtype=np.float64)
    return strength / (strength.sum() or 1)


def _second_is_like_first(data: ImageTable, files: Source, rows: list[int]) -> bool:
    """A tumour lies within its liver, and a class has a colour or a size of its own. A second person has neither."""
    enclosed, contrasts, sizes = [], [], []
    for row in rows:
        with contextlib.suppress(Unreadable):
            pixels = _glance(data, row).pixels
            mask = sample(read_mask(files.fetch(row), files.name(row)).pixels, pixels.shape[:2])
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


def _some(rows: Sequence[int], count: int) -> list[int]:
    """From all over the table, and the same each time."""
    return shuffled(np.array(rows, np.int64), key(0))[:count].tolist()


def _glance(data: ImageTable, row: int) -> Glance:
    """Raises `Unreadable`, which is for the cache to report."""
    shrinker = Shrinker(dataclasses.replace(data, masks=None), SIDE, form=UNSETTLED)
    example, original = shrinker.shrink(row, shrinker.fetch(row))
    pixels = np.atleast_3d(np.nan_to_num(example.pixels).astype(np.float64))
    pixels = pixels.mean(axis=0) if pixels.ndim == 4 else pixels
    pixels = pixels[..., np.linspace(0, pixels.shape[2] - 1, 3).round().astype(int)]
    return Glance(((pixels - pixels.mean()) / (pixels.std() or 1)).astype(np.float32), original)
