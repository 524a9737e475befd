"""One folder for several splits. An image that another split names is not left out, so it draws no warning."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kitlib.base.errors import UserError
from kitlib.data.tables import read_table
from kitlib.readers.finding import layout
from kitlib.readers.finding.matching import Finder, Pictures, find_id, locate
from kitlib.readers.parts import Part, Reading, Unused, unused


def tables_of(root: Path, *splits: str) -> list[Path]:
    """The tables that list the images of these splits. The sample submission lists those of the test."""
    tables = [table for split in splits for table in layout.find_tables(root, split)[0][:1]]
    sample = layout.find_sample(root) if "test" in splits else None
    return [*tables, sample] if sample else tables


def named_by(tables: Sequence[Path], pictures: Pictures, id: str) -> np.ndarray:
    """Whether any of the tables names each picture. `id` is the likeliest column."""
    named, finder = np.zeros(len(pictures), bool), Finder(pictures.names or [])
    for table in tables if pictures.names else ():
        try:
            rows = read_table(table)
            column = find_id(rows, finder, [id], table.name)
        except UserError:  # it is reported when that split is read
            continue
        if column:
            found = locate(rows[column], finder)[0]
            named[found[found >= 0]] = True
    return named


def names_others(table: Path, part: Part) -> bool:
    """Whether the table names pictures in the part's folder, and none of the part's own."""
    named = named_by([table], part.pictures, part.id)
    return bool(named.any() and not named[part.found].any())


def settle(sharing: Sequence[Part], tables: Sequence[Path], reading: Reading) -> None:
    """Let the warning of images without a row count only those that neither the parts nor the tables name."""
    pictures = sharing[0].pictures
    place = layout.short(pictures.place, reading.root)
    warnings = [text for text in reading.problems if isinstance(text, Unused) and text.startswith(f"{place}: ")]
    if not warnings:
        return
    named = named_by(tables, pictures, sharing[0].id)
    wheres = [part.where for part in sharing] + [table.name for table in tables if named.any()]
    for part in sharing:
        named[part.found] = True
    if named.all() or (pictures.names and len(wheres) > 1):
        reading.problems[:] = [text for text in reading.problems if text not in warnings]
        reading.problems += unused(pictures.names or [], named, place, " or ".join(wheres))
