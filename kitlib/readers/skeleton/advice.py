"""The end of every message with which the reader gives up."""

import collections
import contextlib
from pathlib import Path

import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.tables import as_text, read_table
from kitlib.loading.source import IMAGE_SUFFIXES
from kitlib.readers.finding import layout, row_arrays
from kitlib.readers.labelling import implied
from kitlib.readers.skeleton import loading, survey, tables
from kitlib.readers.skeleton.code import Method
from kitlib.readers.skeleton.survey import Place, suffix

ARCHIVES = (".7z", ".rar", ".tar", ".tgz", ".tar.7z", ".tar.gz", ".tar.bz2", ".tar.xz")
_UNPACK = "Unpack {} first, in a cell above (on Kaggle into /kaggle/temp), and give that folder."


def advice(root: Path, labels: pd.DataFrame | Path | None = None) -> str:
    """What `root` holds, and a kit.Competition for it. `labels` is the table, if the user has named it."""
    places = survey.look(root)
    found = survey.describe(places)
    if not found:
        return "No files were found there."
    lines = ["These files were found:", *(f"    {line}" for line in found)]
    if archives := [name for place in places for name in place.files if suffix(name) in ARCHIVES]:
        archive = next((name for name in archives if layout.split_of(name) == "train"), archives[0])
        lines.append(f"Only zip files are read in place. {_UNPACK.format(brief(archive))}")
    if methods := _methods(root, _training_files(places), _rows(root, labels)):
        lines.append("To say how the data is laid out, start from this in the recipe (docs/competitions.md):")
        lines += ["", *_source(methods)]
    return "\n".join(lines)


def _rows(root: Path, labels: pd.DataFrame | Path | None) -> pd.DataFrame | None:
    with contextlib.suppress(UserError):
        if isinstance(labels, pd.DataFrame):
            return as_text(labels, "The DataFrame")
        for table in [labels] if labels else layout.find_tables(root, "train")[0][:1]:
            return read_table(table)
    return None


def _training_files(places: list[Place]) -> list[list[str]]:
    """Each folder's files of its commonest extension, the likeliest folder first. Loose files come last."""
    found = []
    for place in [*places[1:], places[0]]:
        names = [name for name in place.files if not name.lower().endswith(implied.DOCUMENTS)]
        if not place.name:
            names = [name for name in names if not layout.is_table(Path(name)) and layout.split_of(name) != "test"]
        if names and layout.split_of(place.name) in ("train", None) and not layout.holds_labels(place.name):
            ending = collections.Counter(map(suffix, names)).most_common(1)[0][0]
            found.append([name for name in names if suffix(name) == ending])
    return sorted(found, key=lambda names: not loading.can_open(names[0]))


def _methods(root: Path, groups: list[list[str]], rows: pd.DataFrame | None) -> dict[str, Method]:
    """Only those that the built-in reader cannot stand in for."""
    if rows is not None and (load := loading.from_cell(rows)):
        return {loading.LOAD: load}
    if not groups:
        return {}
    example = groups[0][0]
    if rows is not None:
        for files in groups:
            are_shards = "/" not in files[0] and len(files) <= layout.MANY
            if not are_shards and (found := loading.matches(rows, files)):
                return {loading.LOAD: loading.matched(root, found)}
        if "/" not in example and suffix(example) == ".parquet":
            return loading.from_shards(example, rows.columns[0][: loading.LONGEST_NAME])
    methods = {}
    is_read = suffix(example) in IMAGE_SUFFIXES or (row_arrays.is_array(example) and "/" in example)
    if table := tables.from_documents(root) or (tables.from_files(root, example) if rows is None else None):
        methods["def table(self, split)"] = table
    if not (table and is_read):
        methods[loading.LOAD] = loading.unmatched(root, example)
    return methods


def _source(methods: dict[str, Method]) -> list[str]:
    imports = {line for method in methods.values() for line in method.imports}
    lines = sorted(imports, key=lambda line: (line.startswith("from"), line))
    lines += ["import kitlib as kit", "", "class Data(kit.Competition):"]
    for signature, method in methods.items():
        lines += [f"    {signature}:", *(f"        {line}" for line in method.lines), ""]
    return lines[:-1]
