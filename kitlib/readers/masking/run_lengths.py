"""Masks that a table holds as run lengths."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import rle
from kitlib.data.tables import BLANKS, natural, read_table, words
from kitlib.feed.dataset import FIRST_RULES
from kitlib.loading.source import Source
from kitlib.readers import parts
from kitlib.readers.finding import layout
from kitlib.readers.finding.matching import stem
from kitlib.readers.parts import CLASS, MASK, Part, Reading

_NO_MASK = BLANKS | {"-1"}
ROWS_BESIDE = 2000  # are read of a table that only shows how masks are written


class Runs(NamedTuple):
    """A table's masks, and how it writes them."""

    where: str
    cells: pd.DataFrame  # image x class, with starts that count from the image's first pixel
    relative: bool
    empty: str
    split: int  # how many of the masks take several rows


def is_rle(values: pd.Series) -> bool:
    """Pairs of start and length. Lists of class numbers look alike, but stay small."""
    cells = [cell for cell in values[values != ""].iloc[:200] if isinstance(cell, str) and cell.lower() not in _NO_MASK]
    if not all(re.fullmatch(r"[\d\s]+", cell) for cell in cells):
        return False
    if {"rle", "encoded", "encodedpixels"} & set(words(str(values.name))):
        return not cells or " " in "".join(cells)
    runs = [cell.split() for cell in cells]
    return (
        bool(runs) and all(len(run) % 2 == 0 for run in runs) and any(len(run) > 20 or len(run[-2]) > 4 for run in runs)
    )


def merge_runs(cells: Sequence[str]) -> str:
    """One mask from the rows of its objects."""
    cells = [cell for cell in cells if cell.lower() not in _NO_MASK]
    if len(cells) < 2:
        return "".join(cells)
    runs = [run for cell in cells for run in re.findall(r"\S+\s*\S*", cell)]
    return " ".join(sorted(runs, key=lambda run: natural(run.split()[0])))


def empty_mark(cells: pd.Series) -> str:
    """What stands for an empty mask, if it is more than a blank."""
    return next((mark for mark in ("-", "-1") if (cells == mark).any()), "")


def one_row_per_image(part: Part, targets: list[str], rules: int) -> tuple[Part, Runs]:
    """Run lengths come in a column per class, or in a row per class or object."""
    named = [name for name in part.table.columns if name == CLASS or {"class", "category"} & set(words(name))]
    by = next((name for name in named if name not in targets), None) if len(targets) == 1 else None
    written = pd.concat([part.table[target] for target in targets])
    relative = rules != FIRST_RULES and _are_relative(written)
    gathered: dict[str, dict[int, list[str]]] = {}
    for target in targets:
        classes = part.table[by] if by else [target] * len(part.table)
        for picture, label, cell in zip(part.found, classes, part.table[target], strict=True):
            if label or (cell if rules == FIRST_RULES else cell.lower() not in _NO_MASK):
                own = gathered.setdefault(label or target, {}).setdefault(picture, [])
                own.append(rle.from_relative(cell) if relative else cell)
    split = sum(len(set(rows) - _NO_MASK) > 1 for own in gathered.values() for rows in own.values())
    part = part.rows(~pd.Series(part.found).duplicated().to_numpy())
    cells = {label: [merge_runs(own.get(at, ())) for at in part.found] for label, own in gathered.items()}
    part.table = part.table.drop(columns=[*targets, *([by] if by else [])])
    table = pd.DataFrame(cells, index=range(len(part.table)), dtype=object)
    return part, Runs(part.where, table, relative, empty_mark(written), split)


def with_unlisted(part: Part, targets: list[str], reading: Reading) -> Part:
    """A table in which no mask is empty lists only what was found: the other training pictures have nothing in them."""
    pictures, place = part.pictures, layout.short(part.pictures.place, reading.root)
    if reading.rules == FIRST_RULES or reading.own_labels or pictures.names is None:
        return part
    has_row = np.bincount(part.found, minlength=len(pictures)) > 0
    # The warning reads otherwise if another split shares the folder.
    left_out = [text for text in parts.unused(pictures.names, has_row, place, part.where) if text in reading.problems]
    for_training = any(layout.split_of(folder) == "train" for folder in place.split("/")[-2:])
    is_empty = part.table[targets].map(lambda cell: len(cell) < 10 and cell.lower() in _NO_MASK).all(axis=1)
    if not left_out or not for_training or is_empty.any():
        return part
    unlisted, suffixed = np.flatnonzero(~has_row), parts.is_suffixed(part)
    ids = [pictures.names[at] if suffixed else stem(pictures.names[at]) for at in unlisted]
    added = pd.DataFrame({part.id: ids}, index=part.table.index.max() + 1 + np.arange(len(ids)), dtype=object)
    reading.problems.remove(left_out[0])
    reading.problems.append(
        f"{place}: {len(ids):,} of {len(pictures):,} images have no row in {part.where} (first: {brief(ids[0])}). "
        "No mask there is empty, so they count as images with empty masks. "
        "If they are only not labelled, give the table as a DataFrame in labels=, and they are left out."
    )
    table = pd.concat([part.table, added.reindex(columns=part.table.columns, fill_value="")])
    return dataclasses.replace(part, table=table, found=np.append(part.found, unlisted))


def beside(part: Part, reading: Reading) -> Runs | None:
    """The run lengths that a competition gives as well as mask files, in the order of the part's rows."""
    for path in layout.find_tables(reading.root, "train")[0]:
        with contextlib.suppress(UserError):  # a table of something else
            rows = read_table(path, rows=ROWS_BESIDE, numbered=True)
            if targets := [name for name in rows.columns if is_rle(rows[name])]:
                listed = parts.join(rows, part.pictures, path.name, Reading(reading.root, missing="skip"))
                listed, runs = one_row_per_image(listed, targets, reading.rules)
                cells = runs.cells.set_axis(listed.found).reindex(part.found, fill_value="")
                return runs._replace(cells=cells.reset_index(drop=True))
    return None


def files_beside(part: Part, reading: Reading) -> Source | None:
    """The mask files that a competition gives as well as run lengths, if every row has one."""
    with contextlib.suppress(UserError):
        if place := layout.find_masks(reading.root, part.pictures.place):
            paired = parts.with_masks(dataclasses.replace(part), place, Reading(reading.root))
            return paired.masks.take(paired.table[MASK].to_numpy()) if paired.masks else None
    return None


def _are_relative(cells: pd.Series) -> bool:
    """The gaps between an object's runs are all alike. Taken for starts, they put the runs on top of each other."""
    overlaps = []
    for cell in cells[cells.str.len() > 12].iloc[:200]:
        if len(runs := rle.pairs(cell)) >= 4:
            starts, lengths = runs[runs[:, 0].argsort()].T
            overlaps.append(np.mean(starts[1:] < (starts + lengths)[:-1]) > 0.6)
    return bool(overlaps and np.mean(overlaps) > 0.5)
