"""Tables as people save them, read as text so that no id is ever taken for a number."""

import contextlib
import csv
import gzip
import io
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

import charset_normalizer
import numpy as np
import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data.tree import Archive, in_zip, members, read_bytes
from kitlib.loading import limits

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".csv.zip")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Almost any bytes are valid Windows-1252, so other scripts show only by fitting better. kz1048 stands for Windows-1251,
# which would win every tie with Windows-1252. Shift JIS and Big5 are left out, as "°C" fits them better too.
REFUSED_ENCODINGS = ["kz1048", "gb2312", "euc_kr", "koi8_r", "cp1255"]
# What people and spreadsheets write for "no value". Among words, "none" is a value like any other.
BLANKS = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "<na>", "nan", "null", "none", "-", "--", "?"}
    | {"#n/a", "#na", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
# Only what a number gives back as it was written: 007 and a 19-digit id stay text.
PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)?")


@dataclass(frozen=True)
class Sample:
    """The sample submission."""

    name: str  # for messages
    cells: pd.DataFrame  # all text, as `read_table` gives them
    questions: pd.DataFrame | None = None  # as the test data has them

    @classmethod
    def read(cls, path: Location | None, questions: pd.DataFrame | None = None) -> Self | None:
        return cls(str(path), read_table(path), questions) if path else None


def read_table(path: Location, *, rows: int | None = None, numbered: bool = False, strict: bool = True) -> pd.DataFrame:
    """Every cell is text and a blank is "". With `numbered` the index holds the row numbers of a spreadsheet.

    A stored run does not read `strict`ly: stray quotes and doubtful letters pass, as they may have when it began.
    """
    path = Path(path)
    if path.suffix.lower() == ".parquet":
        table = as_text(_read_parquet(path).iloc[:rows], str(path))
        table.index += 1
    else:
        table = _parse_csv(_decode(_unpacked(path), path, strict), path, rows, strict)
    return table if numbered else table.reset_index(drop=True)


def _read_parquet(path: Path) -> pd.DataFrame:
    """Without the columns that hold files or records. Whole numbers stay exact beside blanks."""
    try:
        from pyarrow import parquet, types

        with parquet.ParquetFile(io.BytesIO(read_bytes(path)) if in_zip(path) else path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            limits.check_record(str(path), sum(group.total_byte_size for group in groups))
            kinds = types.is_binary, types.is_large_binary, types.is_struct
            plain = [field.name for field in file.schema_arrow if not any(kind(field.type) for kind in kinds)]
            return file.read(plain).to_pandas(integer_object_nulls=True)
    except UserError:
        raise
    except (ImportError, OSError, ValueError, NotImplementedError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({brief(error)}).\nSave the labels as CSV.") from error


def _unpacked(path: Path) -> bytes:
    names = members(path) if path.name.lower().endswith(".csv.zip") else []
    if names:
        name = min(names, key=lambda name: (not name.lower().endswith(".csv"), name))  # a README may come first
        return Archive(path, [name]).fetch(0)
    content = read_bytes(path)
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(limits.MAX_RECORD_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{path} is damaged ({error}).\nCopy it again.") from None
        limits.check_record(str(path), len(content))
    return content


def _decode(content: bytes, path: Path, strict: bool) -> str:
    fits = charset_normalizer.from_bytes(
        content,
        cp_isolation=ENCODINGS + REFUSED_ENCODINGS if strict else ENCODINGS,
        threshold=np.inf,  # a few labels are no prose, and may look like a mess in any encoding
        steps=20,
        chunk_size=128,
        preemptive_behaviour=False,
    )
    # Not `fits.best()`, which goes by the likeliest language and so garbles some sound UTF-8.
    fit = min(fits, key=lambda fit: (not fit.encoding.startswith("utf"), fit.chaos, len(str(fit))), default=None)
    if fit is None or fit.encoding not in ENCODINGS or "\0" in str(fit):
        raise UserError(
            f"{path} is not a text table in UTF-8, UTF-16 or Windows-1252, as far as can be told.\n"
            'Save it as "CSV UTF-8", or pass labels=pd.read_csv(path, dtype=str, encoding=...) with its encoding.'
        )
    return str(fit)


def _parse_csv(text: str, path: Path, rows: int | None, strict: bool) -> pd.DataFrame:
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if not text.strip():
        raise UserError(f"{path} is empty.\nIt needs a header and a row for each image.")
    try:
        separator, skipped, first_rows = _find_header(text)
        width = len(first_rows[0])
        for number, row in enumerate(first_rows, skipped + 1):
            if "".join(row[width:]).strip():
                raise ValueError(f"row {number} has more cells than the header")
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=separator,
            header=None,
            names=range(max(map(len, first_rows))),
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
    if strict and text.count("\n") > skipped + len(cells) and '"' in text:  # some cells may span lines
        # A stray quote makes one cell of all up to the next quote. That cell holds a row's separators for each line.
        swallows = cells.map(lambda cell: 0 < cell.count("\n") * (width - 1) <= cell.count(separator)).any(axis=1)
        if swallows.any():
            raise UserError(
                f"{path}: a stray quote in row {swallows.idxmax():,} seems to swallow the next rows.\n"
                "Delete that quote. If the table is right, pass labels=pd.read_csv(path, dtype=str)."
            )
    # Looking at every cell of a pixel table takes seconds, so first see whether there is anything to strip.
    if re.search(r"[^\S\n]", text.partition("\n")[2].replace(separator, "")):
        cells = cells.apply(lambda values: values.str.strip())
    return _tidy(cells.iloc[1:], list(cells.iloc[0]), str(path))


def _find_header(text: str) -> tuple[str, int, list[list[str]]]:
    """The separator, the number of rows above the header, and the first rows from the header on."""
    lines = [line.group() for line in itertools.islice(re.finditer(r".*\n|.+", text), 40)]
    lines = [re.sub(r'[^,;\t|"\n]{999,}', "x", line) for line in lines]  # long masks would exceed csv's field limit
    parsed = {mark: list(csv.reader(lines, delimiter=mark, skipinitialspace=True)) for mark in "\t;,|"}

    def rows_of_one_width(mark: str) -> int:
        return max(Counter(len(row) for row in parsed[mark] if len(row) > 1).values(), default=0)

    separator = max(parsed, key=rows_of_one_width)
    rows = parsed[separator]
    widths = [max((at + 1 for at, cell in enumerate(row) if cell.strip()), default=0) for row in rows]
    if not any(widths):
        raise ValueError("its first rows are blank")
    usual = Counter(filter(None, widths)).most_common(1)[0][0]
    for at, width in enumerate(widths):
        is_lone_cell = width < 2 <= max(widths)
        is_title = 0 < width < usual and (rows[at][0].startswith("#") or 0 in widths[at + 1 : at + 4])
        if width and not is_lone_cell and not is_title:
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
    commonest, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UserError(f"{where} has several columns named {brief(commonest)!r}.\nRename all but one.")
    return cells.iloc[:, keep].set_axis(names, axis=1)


# To and from a user's DataFrame


def as_text(frame: pd.DataFrame, where: str) -> pd.DataFrame:
    """In the form that `read_table` gives. A named index counts as a column."""
    frame = frame.reset_index(drop=frame.index.name is None or frame.index.name in frame.columns)
    cells = pd.DataFrame({at: frame.iloc[:, at].astype(object).map(_cell) for at in range(frame.shape[1])})
    return _tidy(cells.astype(object), [str(name) for name in frame.columns], where)


def _cell(value: Any) -> str:
    if isinstance(value, (list, tuple, np.ndarray)):
        return "|".join(map(_cell, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if pd.isna(value):
        return ""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()


def typed(text: pd.DataFrame, id: str | None) -> pd.DataFrame:
    """Columns of plain numbers become numbers, with NaN for a blank. The id stays text."""
    columns = dict(text.items())
    for name, cells in columns.items():
        distinct = [cell for cell in cells.unique() if cell != ""]
        if name != id and distinct and all(map(PLAIN_NUMBER.fullmatch, distinct)):
            columns[name] = pd.to_numeric(cells, errors="coerce")
    return pd.DataFrame(columns).reset_index(drop=True)


# Cells and names


def numbers(values: pd.Series) -> np.ndarray | None:
    """The column as float64 with NaN for blanks. None if it holds other text, or 1,234 and no sign of what that is."""
    codes, distinct = pd.factorize(values)
    cells = [str(cell) for cell in distinct]
    readings = []
    for point in ".," if any("," in cell for cell in cells) else ".":
        with contextlib.suppress(ValueError):
            readings.append([_number(cell, point) for cell in cells])
    return np.array([*readings[0], np.nan])[codes] if len(readings) == 1 else None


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


def stray(values: pd.Series) -> str | None:
    """In a column that looks like measurements and that `numbers` refuses, the cell to blame."""
    cells = [cell for cell in map(str, pd.unique(values)[:1000]) if cell.lower() not in BLANKS]
    numeric = [cell for cell in cells if re.fullmatch(r"\W*\d[\d.,]*\W*", cell)]
    if len(numeric) * 2 <= len(cells) or (len(numeric) <= 20 and not re.search(r"\d[.,]\d", " ".join(numeric))):
        return None
    odd = (cell for cell in cells if numbers(pd.Series([cell])) is None)
    return next(odd, next((cell for cell in cells if "," in cell), cells[0]))


def column(table: pd.DataFrame, name: str, where: str) -> str:
    """The column that the user means, whatever its case and spacing."""
    if name in table.columns:
        return name
    wanted = re.sub(r"[\s_]+", "", name.casefold())
    alike = [real for real in table.columns if re.sub(r"[\s_]+", "", real.casefold()) == wanted]
    if len(alike) == 1:
        return alike[0]
    raise UserError(f"{where} has no column {brief(name)!r}.\nIts columns are: {listed(table.columns)}.")


def natural(text: str) -> tuple[Any, ...]:
    """A sort key under which 2 comes before 10."""
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return 0, float(text), text
    pieces = re.split(r"(\d+)", text.casefold())
    # A Decimal, because `int` refuses thousands of digits.
    return 1, [Decimal(piece) if at % 2 else piece for at, piece in enumerate(pieces)], text


def words(name: str) -> list[str]:
    """PatientID, patient_id and "patient id" all give ["patient", "id"]."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def listed(names: Iterable[object], most: int = 30) -> str:
    names = list(names)
    return ", ".join(map(brief, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")
