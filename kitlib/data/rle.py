"""Kaggle's run-length encoding: pairs of start and length. Pixels count from 1, by columns or by rows."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.schema import RULES, SECOND_RULES
from kitlib.data.tables import BLANKS, natural, words
from kitlib.loading import limits

EMPTY = ("", "-1", "nan")
NO_MASK = BLANKS | {"-1"}  # in a table
PROBE = 200  # cells that show what a column holds
DIGITS_AND_SPACES = re.compile(r"[0-9 \t\r\n]+")
FIX = "Give pairs of start and length, counted from 1 over the full-size image."
NUMPY_ORDER: dict[str, Literal["F", "C"]] = {"columns": "F", "rows": "C"}


def encode(mask: np.ndarray, order: str = "columns", relative: bool = False) -> str:
    """A `relative` run does not give its start, but the pixels that are skipped before it."""
    flat = np.asarray(mask).ravel(NUMPY_ORDER[order]) != 0
    edges = np.flatnonzero(np.diff(flat, prepend=False, append=False))
    return _text(np.diff(edges, prepend=0)) if relative else _between(edges[::2], edges[1::2])


def encode_objects(numbers: np.ndarray, order: str = "columns") -> list[str]:
    """The run lengths of each object, in a mask that numbers them from 1."""
    flat = numbers.ravel(NUMPY_ORDER[order])
    edges = np.flatnonzero(np.diff(flat, prepend=0, append=0))
    owners = flat[edges[:-1]]
    by_owner = np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum())
    return [_between(edges[runs], edges[runs + 1]) for runs in by_owner[1:-1]]


def pairs(text: str) -> np.ndarray:
    """A row for each run. Other text has none: it is for `decode` to say what is wrong with it."""
    text = text.strip()
    valid = len(text) <= limits.MAX_RLE_CHARACTERS and DIGITS_AND_SPACES.fullmatch(text)
    numbers = np.fromstring(text if valid else "", np.int64, sep=" ").clip(max=1 << 36)  # so that sums do not overflow
    return numbers.reshape(-1, 2) if len(numbers) % 2 == 0 else np.empty((0, 2), np.int64)


def from_relative(text: str) -> str:
    edges = pairs(text).cumsum()
    return _between(edges[::2], edges[1::2]) or text


def decode(text: str, shape: tuple[int, int], name: str = "", order: str = "columns") -> np.ndarray:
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

    edges = np.stack([starts, starts + lengths], axis=1)[starts.argsort(kind="stable")].ravel()
    stretches = np.diff(np.maximum.accumulate(edges), prepend=0, append=height * width)  # off, on, off, ...
    flat = np.repeat((np.arange(len(stretches)) % 2).astype(np.uint8), stretches)
    return flat.reshape(shape, order=NUMPY_ORDER[order])


def is_rle(values: pd.Series, rules: int = RULES) -> bool:
    """Whether a column holds pairs of start and length. Lists of class numbers look alike, but stay small."""
    filled = values[values != ""] if rules <= SECOND_RULES else values[~values.isin(["", "-1", "-", "nan"])]
    cells = [cell for cell in filled.iloc[:PROBE] if isinstance(cell, str) and cell.lower() not in NO_MASK]
    if not all(re.fullmatch(r"[\d\s]+", cell) for cell in cells):
        return False
    named = set(words(str(values.name)))
    if named & {"rle", "encoded", "encodedpixels"}:
        return not cells or " " in "".join(cells)
    runs = [cell.split() for cell in cells]
    if not runs or any(len(run) % 2 for run in runs):
        return False
    if any(len(run) > 20 or len(run[-2]) > 4 for run in runs):
        return True
    if rules <= SECOND_RULES:
        return False
    likely = named & {"mask", "masks", "segmentation", "pixels"} or any(len(run) >= 6 for run in runs)
    return bool(likely) and all(_follow_each_other(pairs(cell)) for cell in cells)


def merge_runs(cells: Sequence[str]) -> str:
    """One mask from the rows of its objects."""
    cells = [cell for cell in cells if cell.lower() not in NO_MASK]
    if len(cells) < 2:
        return "".join(cells)
    runs = [run for cell in cells for run in re.findall(r"\S+\s*\S*", cell)]
    return " ".join(sorted(runs, key=lambda run: natural(run.split()[0])))


def empty_mark(cells: pd.Series) -> str:
    """What stands for an empty mask, if it is more than a blank."""
    return next((mark for mark in ("-", "-1") if (cells == mark).any()), "")


def are_relative(cells: pd.Series) -> bool:
    """The gaps between an object's runs are all alike. Taken for starts, they put the runs on top of each other."""
    overlaps = []
    for cell in cells[cells.str.len() > 12].iloc[:PROBE]:
        runs = pairs(cell)
        if len(runs) >= 4:
            starts, lengths = runs[runs[:, 0].argsort()].T
            overlaps.append(np.mean(starts[1:] < (starts + lengths)[:-1]) > 0.6)
    return bool(overlaps and np.mean(overlaps) > 0.5)


def _follow_each_other(runs: np.ndarray) -> bool:
    starts, lengths = runs.T
    return bool(runs.all() and (starts[1:] >= (starts + lengths)[:-1]).all())


def _between(starts: np.ndarray, ends: np.ndarray) -> str:
    """Of positions from 0, where each end is the first pixel after its run."""
    return _text(np.column_stack([starts + 1, ends - starts]).ravel())


def _text(numbers: np.ndarray) -> str:
    return " ".join(map(str, numbers.tolist()))
