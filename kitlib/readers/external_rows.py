"""External data given as a DataFrame, such as pseudo-labels. Its rows name test images, or any files by their paths."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from kitlib.base.errors import UserError
from kitlib.data.tables import as_text, listed
from kitlib.feed.dataset import Dataset, Schema
from kitlib.readers import parts
from kitlib.readers.finding import row_arrays, tree
from kitlib.readers.finding.matching import GaveUp, Pictures
from kitlib.readers.parts import Part, Reading

WHERE = "The external DataFrame"
# The test data under the ids that its predictions have, or None if there is none.
ReadTest = Callable[[Schema], Dataset | None]


def part_of(frame: pd.DataFrame, main: Part, reading: Reading, read_test: ReadTest) -> Part:
    """Test images come before those beside the training images, since the two often have the same names."""
    if frame.empty:
        raise UserError(f"{WHERE} is empty.\nGive it a row for each image, or leave `external` out.")
    rows = as_text(frame, WHERE)
    own = Reading(reading.root, None, reading.missing, [main.id], reading.targets, rules=reading.rules)
    by_name = dataclasses.replace(own, id=main.id if main.id in rows else None)
    part = _by_path(rows, own) or _among_test(rows, main, by_name, read_test) or _join(rows, main.pictures, by_name)
    if part is None:
        raise UserError(
            f"{WHERE} names no image of the test data or of the training folder. Its columns are: {listed(rows)}.\n"
            "Give it a column with the ids that predictions have, or with the paths of the files."
        )
    reading.notes += own.notes
    reading.problems += [problem for problem in own.problems if not isinstance(problem, parts.Unused)]
    return part


def _by_path(rows: pd.DataFrame, reading: Reading) -> Part | None:
    """Paths are whole, or begin in the data's folder or in the working folder."""
    for name, cells in rows.items():
        cells = cells.str.replace("\\", "/")
        for home in (reading.root, Path.cwd()) if "/" in cells.iloc[0] else ():
            if any(tree.exists(home / cell) for cell in cells.head(100) if cell):
                paths = [os.path.abspath(home / cell) for cell in cells]
                place = Path(os.path.commonpath([os.path.dirname(path) for path in paths]))
                ids = [Path(path).relative_to(place).as_posix() for path in paths]
                files = [id for id in dict.fromkeys(ids) if tree.exists(place / id)]
                by_path = dataclasses.replace(reading, id=name)
                part = parts.join(rows.assign(**{name: ids}), Pictures(place, files), WHERE, by_path)
                # The whole path is the id, or 1.jpg would be taken for the training image of that name.
                return dataclasses.replace(part, table=part.table.assign(**{name: cells}))
    return None


def _among_test(rows: pd.DataFrame, main: Part, reading: Reading, read_test: ReadTest) -> Part | None:
    """The rows also get the test table's other columns, such as those of `meta`."""
    arrays = bool(main.pictures.names and row_arrays.is_array(main.pictures.names[0]))
    test = read_test(Schema(None, main.id, suffixed=parts.is_suffixed(main), rules=reading.rules, array_files=arrays))
    if test is None:
        return None
    place = reading.root / "the test data"
    if test.ids.is_unique:
        part = _join(rows, Pictures(place, test.ids.tolist(), packed=test.source), reading)
    else:  # an id has several pictures, and each becomes a row
        part = _join(rows, Pictures(place, None, test.ids.to_frame(), test.source), reading)
    if part is None:
        return None
    # A lone column of labels may have any name, which it keeps only while it is alone.
    lone = len(rows.columns) == 2 and not (set(rows) - {part.id}) & set(main.table)
    more = [name for name in test.table if name in main.table and name not in (main.id, *rows) and not lone]
    reading.notes.append(f"{WHERE} names {len(part.table):,} images of the test data.")
    columns = {name: test.table[name].to_numpy()[part.found] for name in more}
    return dataclasses.replace(part, table=part.table.assign(**columns))


def _join(rows: pd.DataFrame, pictures: Pictures, reading: Reading) -> Part | None:
    if pictures.names is None and pictures.features is None:  # known by position alone
        return None
    try:
        return parts.join(rows, pictures, WHERE, reading)
    except GaveUp:
        return None
