"""Tables as people save them, read as text so that no id is ever taken for a number."""

import collections
import contextlib
import csv
import difflib
import gzip
import io
import re
import zlib
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.loading import limits
from kitlib.readers.finding import tree
from kitlib.readers.formats import archive, parquet
from kitlib.readers.tables import slips
from kitlib.readers.tables.text import table_text

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".csv.zip")
# These mean "no value" only where the other cells are numbers.
BLANKS = frozenset({"", "na", "n/a", "nan", "null", "none", "-", "?", "#n/a", "#div/0!", "#value!", "#ref!", "#num!"})


def read_table(
    path: str | Path,
    *,
    rows: int | None = None,
    numbered: bool = False,
    notes: list[str] | None = None,
    strict: bool = True,
) -> pd.DataFrame:
    """Every cell is text and a blank is "". With `numbered` the index holds the row numbers of a spreadsheet.

    An encoding other than UTF-8 is named in `notes`. Only if `strict` is a stray quote refused.
    """
    if Path(path).suffix.lower() == ".parquet":
        file = io.BytesIO(tree.read_bytes(Path(path))) if tree.in_zip(Path(path)) else Path(path)
        table = as_text(parquet.read_cells(file, str(path)).iloc[:rows], str(path))
        return table.set_axis(table.index + 1) if numbered else table.reset_index(drop=True)
    text = _text(Path(path), [] if notes is None else notes)
    try:
        separator, skipped, first = _shape(text)
        if strict:
            slips.refuse_stray_quotes(text, separator, len(first[0]), Path(path))
        if long := [at for at, row in enumerate(first) if "".join(row[len(first[0]) :]).strip()]:
            raise ValueError(f"row {skipped + long[0] + 1} has more cells than the header")
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=separator,
            header=None,
            names=range(max(map(len, first))),
            skiprows=skipped,
            nrows=rows and rows + 1,
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    except (ValueError, csv.Error) as error:
        cause = str(error).split("error: ")[-1].strip()
        raise UserError(f"{path} is not a regular table ({cause}).\nMend that row, or save it again as CSV.") from None
    cells.index += skipped + 1
    # Looking at every cell of a pixel table takes seconds, so first see whether there is anything to strip.
    if re.search(r"[^\S\n]", text.partition("\n")[2].replace(separator, "")):
        cells = cells.apply(lambda values: values.str.strip())
    table = _tidy(cells.iloc[1:], list(cells.iloc[0]), str(path))
    return table if numbered else table.reset_index(drop=True)


def as_text(frame: pd.DataFrame, where: str) -> pd.DataFrame:
    """A user's DataFrame in the form that `read_table` gives. A named index counts as a column."""
    frame = frame.reset_index(drop=frame.index.name is None or frame.index.name in frame.columns)
    cells = pd.DataFrame({place: frame.iloc[:, place].astype(object).map(_cell) for place in range(frame.shape[1])})
    return _tidy(cells.astype(object), [str(name) for name in frame.columns], where)


def column(table: pd.DataFrame, name: str, where: str) -> str:
    """The column that the user means, whatever its case and spacing."""
    if name in table.columns:
        return name
    alike = [real for real in table.columns if _plain(real) == _plain(name)]
    if len(alike) == 1:
        return alike[0]
    close = difflib.get_close_matches(name, list(table.columns), 1)
    hint = f"Did you mean {brief(close[0])!r}? " if close else ""
    raise UserError(f"{where} has no column {brief(name)!r}.\n{hint}Its columns are: {listed(table.columns)}.")


def numbers(values: pd.Series) -> np.ndarray | None:
    """The column as float64 with NaN for blanks. None if it holds other text, or 1,234 and no sign of what that is."""
    codes, distinct = pd.factorize(values)
    cells = [str(cell) for cell in distinct]
    readings = []
    for point in ".," if any("," in cell for cell in cells) else ".":
        with contextlib.suppress(ValueError):
            readings.append([_number(cell, point) for cell in cells])
    return np.array([*readings[0], np.nan])[codes] if len(readings) == 1 else None


def stray(values: pd.Series) -> str | None:
    """In a column that looks like measurements and that `numbers` refuses, the cell to blame."""
    cells = [cell for cell in map(str, pd.unique(values)[:1000]) if cell.lower() not in BLANKS]
    numeric = [cell for cell in cells if re.fullmatch(r"\W*\d[\d.,]*\W*", cell)]
    if len(numeric) * 2 <= len(cells) or (len(numeric) <= 20 and not re.search(r"\d[.,]\d", " ".join(numeric))):
        return None
    odd = (cell for cell in cells if numbers(pd.Series([cell])) is None)
    return next(odd, next((cell for cell in cells if "," in cell), cells[0]))


def natural(text: str) -> tuple[Any, ...]:
    """A sort key under which 2 comes before 10."""
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return 0, float(text), text
    pieces = re.split(r"(\d+)", text.casefold())
    return 1, [_whole(piece) if at % 2 else piece for at, piece in enumerate(pieces)], text


def words(name: str) -> list[str]:
    """PatientID, patient_id and "patient id" all give ["patient", "id"]."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def listed(names: Iterable[object], most: int = 30) -> str:
    names = list(names)
    return ", ".join(map(brief, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _whole(digits: str) -> int | Decimal:
    """`int` refuses thousands of digits. A Decimal takes any number of them, and compares with an int exactly."""
    return int(digits) if len(digits) < 100 else Decimal(digits)


def _number(cell: str, point: str) -> float:
    """Also as spreadsheets show them: 1,200.5 or 1.200,5, and (4) or 4- for a negative."""
    if cell.lower() in BLANKS:
        return np.nan
    if not re.fullmatch(r"-?\d+", cell):
        cell = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", cell.replace("\N{MINUS SIGN}", "-"))
        other = "," if point == "." else "."
        if re.fullmatch(rf"-?[1-9]\d{{0,2}}([{other}'\xa0\u202f]\d{{3}})+([{point}]\d+)?", cell):
            cell = re.sub(rf"[^-\d{point}]", "", cell)
        if other in cell or "_" in cell:
            raise ValueError(cell)
    return float(cell.replace(",", "."))


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", "", name.casefold())


def _cell(value: Any) -> str:
    if isinstance(value, (list, tuple, np.ndarray)):
        return "|".join(map(_cell, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if type(value) is int:
        return str(Decimal(value))  # `str` alone refuses thousands of digits
    if pd.isna(value):
        return ""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()


def _text(path: Path, notes: list[str]) -> str:
    content = tree.read_bytes(path)
    if path.name.lower().endswith(".csv.zip") and (members := archive.members(path)):
        name = min(members, key=lambda name: (not name.lower().endswith(".csv"), name))  # a README may come first
        content = archive.Archive(path, [members[name]]).fetch(0)
    elif content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(limits.MAX_RECORD_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{path} is damaged ({error}).\nCopy it again.") from None
        if len(content) > limits.MAX_RECORD_BYTES:
            raise UserError(f"{path} unpacks to more than {limits.MAX_RECORD_BYTES:,} bytes.\nUnpack it yourself.")
    text = table_text(content, path, notes)
    if not text.strip():
        raise UserError(f"{path} is empty.\nIt needs a header and a row for each image.")
    return text


def _shape(text: str) -> tuple[str, int, list[list[str]]]:
    """The separator, the number of rows above the header, and the first rows from the header on."""
    lines = [line.group() for line, _ in zip(re.finditer(r".*\n|.+", text), range(40), strict=False)]
    lines = [re.sub(r'[^,;\t|"\n]{999,}', "x", line) for line in lines]  # long masks would exceed csv's field limit
    parsed = {mark: list(csv.reader(lines, delimiter=mark, skipinitialspace=True)) for mark in "\t;,|"}

    def evenness(mark: str) -> int:
        widths = collections.Counter(len(row) for row in parsed[mark] if len(row) > 1)
        return max(widths.values(), default=0)

    separator = max(parsed, key=evenness)
    rows = parsed[separator]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    extent = [max((at + 1 for at, cell in enumerate(row) if cell.strip()), default=0) for row in rows]
    usual = collections.Counter(size for size in extent if size).most_common(1)
    if not usual:
        raise ValueError("its first rows are blank")
    for at, row in enumerate(rows):
        comment = row and row[0].startswith("#") and extent[at] < usual[0][0]
        title = extent[at] < 2 <= max(extent) or (extent[at] < usual[0][0] and 0 in filled[at + 1 : at + 4])
        if filled[at] and not comment and not title:
            return separator, at, rows[at:]
    raise ValueError("it has no header")


def _tidy(cells: pd.DataFrame, header: list[str], where: str) -> pd.DataFrame:
    """Name the columns, and drop blank rows, repeated headers, blank unnamed columns and a saved index."""
    names = ["" if re.fullmatch(r"Unnamed: [\d.]+", name) else " ".join(name.split()) for name in header]
    keep = [at for at, name in enumerate(names) if name or (cells.iloc[:, at] != "").any()]
    if not keep:
        raise UserError(f"{where} is empty.\nIt needs a header and a row for each image.")
    doubtful = cells[cells.iloc[:, keep[0]].isin(["", header[keep[0]]])]
    if len(doubtful):
        cells = cells.drop(doubtful.index[(doubtful == "").all(axis=1) | (doubtful == header).all(axis=1)])
    if len(keep) > 2 and not names[keep[0]] and all(map(str.isdigit, cells.iloc[:, keep[0]])):
        keep = keep[1:]
    names = [names[at] or f"column_{at + 1}" for at in keep]
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UserError(f"{where} has several columns named {brief(twice[0])!r}.\nRename all but one.")
    return cells.iloc[:, keep].set_axis(names, axis=1)
