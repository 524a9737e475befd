"""Which columns are predicted."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.tables import column, listed, read_table, words
from kitlib.readers.finding import layout
from kitlib.readers.masking.run_lengths import is_rle

SAMPLE_ROWS = 1000  # are enough to see its form
_USUAL = ("target", "label", "labels", "class")
_TELLING = frozenset({*_USUAL, "targets", "category", "diagnosis", "grade", "species", "tags", "y"})


def sample_head(root: Path) -> pd.DataFrame:
    """The first rows of the sample submission, or an empty table."""
    path = layout.find_sample(root)
    return read_table(path, rows=SAMPLE_ROWS) if path else pd.DataFrame()


def candidates(table: pd.DataFrame, taken: Sequence[str | None], sample: pd.DataFrame) -> list[str]:
    """`taken` are the id and group columns."""
    free = [name for name in table.columns if name not in taken and (table[name] != "").any()]
    return [
        name for name in free if name in sample or not any(word.endswith(("fold", "folds")) for word in words(name))
    ]


def stated(table: pd.DataFrame, given: Sequence[str], free: list[str], sample: pd.DataFrame, where: str) -> list[str]:
    """Those that the user names, that hold masks, or that the sample submission asks for by name."""
    if given:
        return list(dict.fromkeys(column(table, name, where) for name in given))
    by_name = {name.casefold(): name for name in free}
    sampled = [by_name[name.casefold()] for name in sample.columns if name.casefold() in by_name]
    if masks := [name for name in sampled or free if is_rle(table[name])]:
        return masks
    return sampled if len(sampled) >= sample.shape[1] - 1 else []


def inferred(table: pd.DataFrame, free: list[str], sample: pd.DataFrame, root: Path, where: str) -> list[str]:
    asked = list(sample.columns)
    classes = [name for name in free if len(asked) > 2 and set(asked[1:]) <= set(table[name])]
    usual = [name for name in free if name.lower() in _USUAL]
    if len(classes) != 1 and len(usual) != 1 and len(heads := named_by_ids(free, sample)) > 1:
        return heads
    for names in (free, classes, usual):
        if len(names) == 1:
            return names
    if not free:
        return []
    raise UserError(
        f"{where}: which column is to be predicted? The candidates are: {listed(free)}.\n"
        f'Name one, as in target="{brief(_likeliest(table, free, sample, root))}", or give a list of them.'
    )


def named_by_ids(names: list[str], sample: pd.DataFrame) -> list[str]:
    """The columns in whose names all the ids of a long sample end, as in Test_0_vowel."""
    if sample.empty:
        return []
    endings, longest_first = set(), sorted(names, key=len, reverse=True)
    for cell in sample.iloc[:, 0]:
        endings.add(next((name for name in longest_first if cell.endswith(f"_{name}")), None))
        if None in endings:
            return []
    return [name for name in names if name in endings]


def _likeliest(table: pd.DataFrame, free: list[str], sample: pd.DataFrame, root: Path) -> str:
    """A target is not in the test table, has a telling name, and is neither constant nor different in every row."""
    tested = {name for path in layout.find_tables(root, "test")[0] if path.is_file() for name in _header(path)}
    asked = {word for name in sample.columns[1:] for word in words(name)}
    examples = set(sample.iloc[:, 1:].to_numpy().ravel())

    def likelihood(name: str) -> tuple[bool, ...]:
        cells, spelled = set(table[name]), set(words(name))
        named, recurs = bool(spelled & (_TELLING | asked)), len(cells) <= len(table) / 2
        return name not in tested, len(cells) > 1, named, bool(cells & examples), recurs, "" not in cells

    return max(free, key=likelihood)


def _header(path: Path) -> list[str]:
    try:
        return list(read_table(path, rows=1).columns)
    except UserError:  # it is told when the test data is read
        return []
