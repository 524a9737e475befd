"""Whether the user's function still gives the pixels that a cache holds."""

import enum
import itertools

import numpy as np

from kitlib.base import report
from kitlib.base.errors import UserError
from kitlib.feed.caching.records import Store, is_intact, pack, unpack
from kitlib.feed.caching.shrink import Shrinker
from kitlib.pictures.disk import spread

RECHECKED = 8  # images on which `preprocess` or `load` is run again, to compare with a cache
REPEATS = 48  # further calls in which chance may show itself, before a cache is called stale
# The mean and the largest difference in grey levels that another OpenCV's rounding explains. JPEG magnifies it.
ROUNDING = {"raw": (0.5, 16), "jpeg": (1.0, 40)}


class Stale(UserError):
    """A cache holds other pixels than its function gives, and stands where the new one would."""


class Verdict(enum.Enum):
    SAME = enum.auto()
    STALE = enum.auto()
    UNKNOWN = enum.auto()  # the function is random or fails, or threads raced; the user has been warned


def compare(shrinker: Shrinker, store: Store, count: int, raced: bool = False) -> Verdict:
    """Look at `count` rows, one at a time, so that threads cannot be what makes them differ.

    raced: threads may have spoiled some rows as they were stored. Any row that is the same then speaks for the cache.
    """

    def fresh(row: int) -> np.ndarray:
        return unpack(pack(shrinker.load(row), store.storage)).pixels

    records = {row: store.read(row) for row in spread(len(store), count)}
    held = {row: unpack(record).pixels for row, record in records.items() if record.payload and is_intact(record)}
    try:
        now = {row: fresh(row) for row in held}
        spoiled = sum(not _alike(now[row], held[row], store.storage) for row in held)
        if not spoiled:
            return Verdict.SAME
        if raced and any(np.array_equal(now[row], held[row]) for row in held):
            report.warn(
                f"{spoiled} of {len(held)} images in {store.folder} are not what preprocess gives: an earlier kitlib "
                "let threads share its OpenCV object.\nThe cache is used, so that a paused run goes on unchanged. "
                "Delete or detach that folder to get sound images."
            )
            return Verdict.UNKNOWN
        repeated = itertools.islice(itertools.cycle(now), REPEATS)
        if all(_alike(fresh(row), now[row], store.storage) for row in repeated):
            return Verdict.STALE
    except Exception as error:  # a cache is of use without its source, and a fault shows when an image is needed
        cause = str(error).partition("\n")[0] or type(error).__name__
        report.warn(
            f"{store.folder} is used without being compared with {shrinker.user_function}, which failed: {cause}\n"
            "If something that it uses has changed, delete that folder."
        )
        return Verdict.UNKNOWN
    report.warn(
        f"{shrinker.user_function} gives other pixels each time, and one draw is frozen in {store.folder}.\n"
        "Take what is random out of it, and move it to `augment` or to your Dataset."
    )
    return Verdict.UNKNOWN


def _alike(first: np.ndarray, second: np.ndarray, storage: str) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.dtype.kind == "f":
        typical = np.abs(second[np.isfinite(second)], dtype=np.float64)
        rounding = 8 * float(np.finfo(first.dtype).eps)
        floor = rounding * float(np.median(typical)) if typical.size else 0
        return np.allclose(first, second, rtol=rounding, atol=floor, equal_nan=True)
    difference = np.abs(first.astype(np.int64) - second)
    mean, largest = ROUNDING[storage]
    return bool(difference.mean() <= mean and difference.max() <= largest)
