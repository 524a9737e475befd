"""Kaggle's run-length encoding: pairs of start and length. Pixels count from 1, down each column in turn."""

import re

import numpy as np

from kitlib.base.errors import UserError, brief
from kitlib.pictures import limits

EMPTY = ("", "-1", "nan")
DIGITS_AND_SPACES = re.compile(r"[0-9 \t\r\n]+")
FIX = "Give pairs of start and length, counted from 1 down the columns of the full-size image."


def encode(mask: np.ndarray) -> str:
    flat = np.asarray(mask).ravel(order="F") != 0
    edges = np.flatnonzero(np.diff(flat, prepend=False, append=False)) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges.tolist()))


def decode(text: str, shape: tuple[int, int], name: str = "") -> np.ndarray:
    """A uint8 mask of 0 and 1. Runs may come in any order and may overlap."""
    name, (height, width) = name or "A mask", shape
    limits.check_pixels(name, height, width)
    if len(text) > limits.MAX_RLE_CHARACTERS:
        raise UserError(
            f"{name}: the RLE has {len(text):,} characters, and the limit is {limits.MAX_RLE_CHARACTERS:,}.\n"
            "Give such masks as image files."
        )
    text = text.strip()
    if len(text) < 4 and text.lower() in EMPTY:
        return np.zeros(shape, np.uint8)
    if not DIGITS_AND_SPACES.fullmatch(text):
        raise UserError(f"{name}: the RLE {brief(text)!r} holds more than digits and spaces.\n{FIX}")
    numbers = np.fromstring(text, np.int64, sep=" ")  # a number that is too long becomes the largest int64
    if len(numbers) % 2:
        raise UserError(f"{name}: the RLE has an odd count of numbers ({len(numbers):,}).\n{FIX}")
    starts, lengths = numbers[::2] - 1, numbers[1::2]
    outside = (starts < 0) | (lengths > height * width - starts)
    if outside.any():
        start, length = numbers.reshape(-1, 2)[outside.argmax()]
        raise UserError(f"{name}: the run '{start} {length}' lies outside its {width} x {height} image.\n{FIX}")

    order = starts.argsort(kind="stable")
    edges = np.stack([starts[order], (starts + lengths)[order]], axis=1).ravel()
    stretches = np.diff(np.maximum.accumulate(edges), prepend=0, append=height * width)  # off, on, off, ...
    return np.repeat((np.arange(len(stretches)) % 2).astype(np.uint8), stretches).reshape(width, height).T
