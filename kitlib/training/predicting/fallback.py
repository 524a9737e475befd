"""Test images that cannot be read. Nobody can mend a hidden test set, so a few of them get a stated answer."""

from typing import Any

import numpy as np

from kitlib.base.compound import Size, pair
from kitlib.base.report import warn
from kitlib.feed.dataset import Dataset
from kitlib.loading.cache import Cache
from kitlib.loading.form import Form
from kitlib.loading.shrinker import Example, Preprocess, Shrinker
from kitlib.loading.unreadable import LIMIT, Unreadable, cause, most_passed_over

NAMED = 10  # images that a message names


class TestImages(Cache):
    """Decoded on demand. An unreadable one is noted, and a blank picture holds its place in the batch."""

    def __init__(self, data: Dataset, size: Size, preprocess: Preprocess | None, form: Form | None) -> None:
        super().__init__(Shrinker(data, size if isinstance(size, int) else pair(size), preprocess, form))
        self.failed: dict[int, str] = {}
        self.originals: dict[int, tuple[int, int]] = {}
        self.shapes: dict[int, tuple[int, ...]] = {}  # as they are handed on

    def example(self, index: int) -> Example:
        try:
            example, self.originals[index] = self._shrinker.shrink(index, self._shrinker.fetch(index))
        except Unreadable as error:
            self.failed[index] = cause(error)
            stack = (self.form.slices,) if self.form.slices else ()
            example = Example(np.zeros((*stack, *pair(self.size), self.form.channels), np.uint8), None)
        self.shapes[index] = example.pixels.shape[-3:]
        return example

    def original(self, index: int) -> tuple[int, int]:
        """Its height and width at full size. It is decoded again only if an earlier session predicted it."""
        if index not in self.originals:
            self.example(index)
        return self.originals[index]


def require_few(failed: dict[int, str], count: int) -> None:
    """`count` is the number of test images that are tried in all."""
    if len(failed) > most_passed_over(count):
        raise Unreadable(
            f"At least {len(failed):,} of {count:,} test images cannot be read:\n{_causes(failed)}\n"
            "Download the test data again, or set `test` (for predict, `data`) to a sound copy. "
            f"A fallback covers up to {LIMIT}."
        )


def warn_of_fallback(failed: dict[int, str], masks: bool) -> None:
    if failed:
        answer = "an empty mask" if masks else "the mean prediction of the other test images"
        warn(
            f"{len(failed):,} of the test images cannot be read. The fallback for an id with no readable image is "
            f"{answer}:\n{_causes(failed)}"
        )


def _causes(failed: dict[int, str]) -> str:
    more = [f"... and {len(failed) - NAMED:,} more."] if len(failed) > NAMED else []
    return "\n".join([failed[row] for row in sorted(failed)[:NAMED]] + more)


class Fallback:
    """The rows of a prediction that wait for the fallback, and the sum that it is made from."""

    def __init__(self) -> None:
        self.failed: dict[int, str] = {}  # by the image's row
        self.waiting: list[int] = []  # rows of the table
        self.total, self.count = np.zeros(1), 0

    def learn(self, predictions: np.ndarray) -> None:
        if predictions.ndim == 2:
            self.total = self.total + predictions.sum(axis=0, dtype=np.float64)
            self.count += len(predictions)

    def prediction(self, blank: np.ndarray) -> np.ndarray:
        """As a batch of one. Masks are not learned from, and stay blank."""
        return (self.total / self.count)[None].astype(np.float32) if self.count else blank

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
