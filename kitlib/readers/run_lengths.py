"""Masks that a table holds as run lengths."""

import re
from collections.abc import Sequence

import pandas as pd

from kitlib.feed.dataset import Schema
from kitlib.readers.parts import CLASS, Part
from kitlib.readers.table import BLANKS, natural, words

_NO_MASK = BLANKS | {"-1"}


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


def one_row_per_image(part: Part, schema: Schema) -> tuple[Part, pd.DataFrame]:
    """Run lengths come in a column per class, or in a row per class or object. Gives a table of image x class."""
    named = [name for name in part.table.columns if name == CLASS or {"class", "category"} & set(words(name))]
    by = next((name for name in named if name not in schema.targets), None) if len(schema.targets) == 1 else None
    gathered: dict[str, dict[int, list[str]]] = {}
    for target in schema.targets:
        classes = part.table[by] if by else [target] * len(part.table)
        for picture, label, cell in zip(part.found, classes, part.table[target], strict=True):
            if label or cell:
                gathered.setdefault(label or target, {}).setdefault(picture, []).append(cell)
    part = part.rows(~pd.Series(part.found).duplicated().to_numpy())
    cells = {label: [merge_runs(own.get(at, ())) for at in part.found] for label, own in gathered.items()}
    part.table = part.table.drop(columns=[*schema.targets, *([by] if by else [])])
    return part, pd.DataFrame(cells, dtype=object)
