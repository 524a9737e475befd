"""Synthetic pictures whose labels are easy to learn, and their names."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

TRAIN, TEST = range(48), list(range(100, 110))  # a picture's number decides its label and its content
PUBLIC = len(TEST)
SHAPE = (32, 48)  # not square, so that a transposed mask shows
RATE = 32_000  # samples of sound in a second
COLOURS = np.array([(230, 40, 40), (40, 230, 40), (40, 40, 230), (230, 230, 40), (40, 230, 230), (230, 40, 230)])


@contextlib.contextmanager
def hidden_test_set() -> Iterator[None]:
    """Inside, a layout is written with more test pictures, as Kaggle swaps them in for scoring."""
    TEST.extend(range(TEST[-1] + 1, TEST[-1] + 7))
    try:
        yield
    finally:
        del TEST[PUBLIC:]


def is_scored() -> bool:
    """Some competitions have no test files at all until then."""
    return len(TEST) > PUBLIC


def hexed(number: int, length: int = 12) -> str:
    return hashlib.sha1(str(number).encode()).hexdigest()[:length]


def noisy(number: int, pixels: np.ndarray) -> np.ndarray:
    return (pixels + np.random.default_rng(number).integers(-20, 20, pixels.shape)).clip(0, 255).astype(np.uint8)


def colour(number: int, classes: int) -> np.ndarray:
    """The class, `number % classes`, is the colour."""
    return noisy(number, np.broadcast_to(COLOURS[number % classes], (*SHAPE, 3)))


def grey(number: int, classes: int, shape: tuple[int, ...] = SHAPE) -> np.ndarray:
    """The class is the brightness."""
    return noisy(number, np.full(shape, 30 + 200 * (number % classes) // (classes - 1)))


def song(number: int, classes: int) -> np.ndarray:
    """Five seconds of sound. The class is the pitch."""
    seconds = np.arange(5 * RATE) / RATE
    tone = np.sin(2 * np.pi * 1500 * (1 + 2 * (number % classes)) * seconds)
    return tone / 2 + np.random.default_rng(number).normal(0, 0.01, len(tone))


def flags(number: int) -> list[int]:
    """Three yes-or-no labels, of which at least one is yes."""
    return [(number % 7 + 1) >> bit & 1 for bit in range(3)]


def tags(number: int, names: Sequence) -> str:
    return " ".join(str(name) for name, flag in zip(names, flags(number), strict=True) if flag)


def tagged(number: int) -> np.ndarray:
    """Each of the three labels lights one colour channel."""
    return noisy(number, np.broadcast_to(30 + 200 * np.array(flags(number)), (*SHAPE, 3)))


def boxes(number: int) -> list[tuple[int, int, int, int]]:
    """Left, top, width and height of one or two separate objects."""
    return [(2 + 24 * at + number % 5, 2 + (number * 3 + 7 * at) % 11, 14, 16) for at in range(1 + number % 2)]


def mask(*objects: tuple[int, int, int, int]) -> np.ndarray:
    inside = np.zeros(SHAPE, bool)
    for left, top, width, height in objects:
        inside[top : top + height, left : left + width] = True
    return inside


def scene(number: int, classes: int = 1, empty: bool = False) -> np.ndarray:
    """The objects in the colour of their class, on a dark ground."""
    return noisy(number, np.where(mask(*([] if empty else boxes(number)))[..., None], COLOURS[number % classes], 30))


def rle(inside: np.ndarray, order: str = "F") -> str:
    """Down the columns, or with order="C" along the rows."""
    edges = np.flatnonzero(np.diff(np.r_[0, inside.ravel(order), 0])) + 1
    return " ".join(f"{start} {end - start}" for start, end in edges.reshape(-1, 2))


def jpg(number: int) -> str:
    return hexed(number) + ".jpg"


def png(number: int) -> str:
    return hexed(number) + ".png"


def parity(number: int) -> int:
    return number % 2
