"""The sample submission as one value."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from kitlib.base.checks import Location
from kitlib.readers.tables.table import read_table


@dataclass(frozen=True)
class Sample:
    name: str  # for messages
    cells: pd.DataFrame  # all text, as `read_table` gives them
    questions: pd.DataFrame | None = None  # as a test Dataset has them

    @classmethod
    def read(cls, path: Location | None, questions: pd.DataFrame | None = None) -> Self | None:
        return cls(str(path), read_table(Path(path)), questions) if path else None
