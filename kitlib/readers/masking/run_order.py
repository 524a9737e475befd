"""Whether run lengths go down the columns or along the rows.

A model learns either reading well enough to validate, so nothing later would show a wrong one.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from kitlib.data import rle
from kitlib.feed.dataset import RLE_ORDERS, Dataset
from kitlib.loading.source import Source
from kitlib.loading.unreadable import Unreadable, reading
from kitlib.readers.masking import mask_values
from kitlib.readers.masking.glances import SIDE, glance, some

PHRASES = {"columns": "down the columns", "rows": "along the rows"}
AT_A_TIME, MOST = 12, 60  # masks that are looked at
STANDARD_ERRORS = 4  # by which one reading must follow the pictures' edges better


class Verdict(NamedTuple):
    order: str
    reason: str


class _Look(NamedTuple):
    """One mask in both readings. A vote is 1 for columns, -1 for rows, and 0 for neither."""

    file_vote: int
    coherence_vote: int
    outline: np.ndarray  # that of the reading by columns, less that of the reading by rows
    edges: np.ndarray  # the picture's


def find_order(data: Dataset, cells: dict[int, str], files: Source | None) -> Verdict | None:
    """`cells` are the run lengths of those rows of the data that have some, and `files` all rows' mask files."""
    looks = []
    for look in _looks(data, cells, files):
        looks.append(look)
        if len(looks) % AT_A_TIME == 0 and (verdict := _judge(looks)):
            return verdict
    return _judge(looks) if looks else None


def _looks(data: Dataset, cells: dict[int, str], files: Source | None) -> Iterator[_Look]:
    for row in some(list(cells), MOST):
        with contextlib.suppress(Unreadable):
            pixels, original = glance(data, row)
            with reading():
                down, along = (rle.decode(cells[row], original, order=order) for order in RLE_ORDERS)
            # A band across the whole picture is in one piece either way, and shorter round if it is read wrongly.
            band = rle.pairs(cells[row])[:, 1].max(initial=0) >= max(original)
            coherence = 0 if band else _vote(_perimeter(along), _perimeter(down), factor=1.5)
            outline = _edges(down * np.uint8(255)) - _edges(along * np.uint8(255))
            yield _Look(_file_vote(files, row, down, along) if files else 0, coherence, outline, _edges(pixels))


def _judge(looks: list[_Look]) -> Verdict | None:
    if order := _majority([look.file_vote for look in looks]):
        return Verdict(order, "only then do they match the mask files")
    if order := _majority([look.coherence_vote for look in looks]):
        return Verdict(order, "the other way scatters the masks")
    # In a square picture each reading is the other's transpose. Edges that all pictures share, such as those of
    # the ribs in radiographs, could favour either, so only what is a picture's own counts.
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
        pixels = mask_values.read(files.fetch(row), files.name(row)).pixels
        truth = np.atleast_3d(mask_values.sample(pixels, (down.shape[0], down.shape[1]))).any(axis=2)
        wrong_down, wrong_along = (int(np.count_nonzero(mask != truth)) for mask in (down, along))
        if min(wrong_down, wrong_along) < 0.2 * truth.sum():  # or else the files are of something else
            return _vote(wrong_along, wrong_down, factor=3)
    return 0


def _perimeter(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1]))


def _edges(pixels: np.ndarray) -> np.ndarray:
    """Where the values change, on a grid that is the same for all pictures. It sums to 1."""
    small = cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    down, across = np.gradient(np.atleast_3d(cv2.GaussianBlur(small, (0, 0), 1)), axis=(0, 1))
    strength = np.hypot(down, across).sum(axis=2, dtype=np.float64)
    return strength / (strength.sum() or 1)
