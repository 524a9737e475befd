"""Ids and labels that a spreadsheet would run. They are written as they are, since a submission must match."""

import itertools
import re
from collections.abc import Iterable

import pandas as pd

from kitlib.base.errors import brief
from kitlib.base.report import warn
from kitlib.data.dataset import Schema

_START = re.compile(r"\s*[=+\-@].", re.DOTALL)
_NUMBERS = re.compile(r"[+\-]\d*[.,]?\d+(e[+\-]?\d+)?", re.IGNORECASE)


def warn_of_formulas(schema: Schema, ids: Iterable[pd.Series], files: str) -> None:
    cells = itertools.chain([schema.id], schema.targets, schema.classes, *(part.tolist() for part in ids))
    found = dict.fromkeys(cell for cell in map(str, cells) if _START.match(cell) and not _NUMBERS.fullmatch(cell))
    if found:
        warn(
            f"{len(found):,} of the ids and labels would run as a formula in a spreadsheet "
            f"(first: {brief(next(iter(found)))!r}). They are kept exactly as they are in {files}.\n"
            "Read such a file with pandas, or import its columns as text."
        )
