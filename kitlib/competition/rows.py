"""A table's rows as the recipe's methods get them."""

import re

import numpy as np
import pandas as pd

from kitlib.data.tables import as_text

# Only what a number gives back as it was written: 007 and a 19-digit id stay text.
NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)?")
LONGEST_LABELS = 1000  # items in a cell; more are pixels


def typed(text: pd.DataFrame, id: str | None) -> pd.DataFrame:
    """From a table of text. Columns of plain numbers become numbers, with NaN for a blank. The id stays text."""
    columns = {name: cells if name == id else _numbers_or_text(cells) for name, cells in text.items()}
    return pd.DataFrame(columns).reset_index(drop=True)


def for_reader(table: pd.DataFrame, where: str) -> pd.DataFrame:
    """The user's table as text, without the columns that hold the pictures themselves."""
    return as_text(table.loc[:, [not _holds_pixels(cell) for cell in table.iloc[0]]], where)


class Rows:
    """Each row is made anew, so threads share nothing and a method may change the row that it gets."""

    def __init__(self, table: pd.DataFrame) -> None:
        named = table.index.name is not None and table.index.name not in table.columns
        self.table = table.reset_index() if named else table
        self.cells = self.table.astype(object).to_numpy()  # so that an int beside a float stays an int
        self.columns = list(self.table.columns)

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, position: int) -> pd.Series:
        row = pd.Series(self.cells[position].copy(), self.columns, dtype=object)
        row.name = row.get("name", self.table.index[position])  # or `row.name` would hide a column of that name
        return row


def _numbers_or_text(cells: pd.Series) -> pd.Series:
    distinct = [cell for cell in cells.unique() if cell != ""]
    if distinct and all(NUMBER.fullmatch(cell) for cell in distinct):
        return pd.to_numeric(cells, errors="coerce")
    return cells


def _holds_pixels(cell: object) -> bool:
    if isinstance(cell, np.ndarray):
        return cell.ndim > 1 or cell.size > LONGEST_LABELS
    return isinstance(cell, bytes) and len(cell) > LONGEST_LABELS
