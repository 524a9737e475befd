"""What a hand or a spreadsheet leaves in a table, and would pass for data: stray quotes, and a row of totals."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief

TOTAL = re.compile(r"\W*((grand|sub)[ -]?)?(totals?|totale|sum|summe|gesamt|average|mean)\b", re.IGNORECASE)


def refuse_stray_quotes(text: str, separator: str, width: int, path: Path) -> None:
    """A quote at the start of a cell makes one cell of all that follows, up to the next quote."""
    if '"' not in text or not any(line.count('"') % 2 for line in text.split("\n")):
        return
    mark, inside = re.escape(separator), 0  # line breaks in the sound cells so far, which start no row
    for cell in re.finditer(rf'(?:^|(?<={mark})) *"([^"]*+(?:""[^"]*+)*+)("?)([^{mark}\n]*)', text, re.MULTILINE):
        quoted, closing, after = cell.groups()
        if closing and "\n" not in quoted:
            continue
        start, end = text.rfind("\n", 0, cell.start()) + 1, text.find("\n", cell.end())
        lines = text[start : end if end >= 0 else None].rstrip().split("\n")
        if not closing or after.strip() or _are_rows(lines, separator, width):
            row, shown = text.count("\n", 0, start) + 1 - inside, brief('"' + quoted.partition("\n")[0])
            effect = f"swallows the next {len(lines) - 1:,} row(s)" if closing else "is never closed"
            raise UserError(
                f"{path}: a stray quote in row {row:,}, at {shown!r}, {effect}.\n"
                'Delete that quote, or close it in the same cell. A quote that belongs in a cell is written "a ""b""".'
            )
        inside += quoted.count("\n")


def ends_in_total(table: pd.DataFrame) -> bool:
    """Whether the last row is called a total, or has no words and holds the sum of a column."""
    if len(table) < 3:
        return False
    last = table.iloc[-1].astype(str)
    filled = last[last != ""]
    if len(filled) and TOTAL.match(filled.iloc[0]):
        return True
    figures = pd.to_numeric(filled, errors="coerce")
    if last.iloc[0] or figures.isna().any():
        return False
    sums = [pd.to_numeric(table[name].iloc[:-1], errors="coerce").sum() for name in figures.index]
    return bool((np.isclose(sums, figures, rtol=1e-3) & (figures != 0)).any())


def _are_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether each line would be a whole row without the quotes, and starts as the first does. Prose does neither."""
    rows = [line.replace('"', "").split(separator) for line in lines if line.strip()]
    shapes = {(" " in row[0].strip(), bool(re.search(r"\d", row[0])), "." in row[0]) for row in rows}
    spaced = {any(cell.startswith(" ") for cell in row) for row in rows}
    return len(rows) > 1 and {len(row) for row in rows} == {width} and len(shapes) == len(spaced) == 1
