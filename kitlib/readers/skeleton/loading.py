"""The skeleton's `load`: which files are a row's, judged by the cells that their paths hold, and how to open them."""

import math
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kitlib.loading.source import IMAGE_SUFFIXES, spread
from kitlib.readers.finding import tree
from kitlib.readers.skeleton.code import Field, Method, literal, template
from kitlib.readers.skeleton.survey import suffix

MOST_PARTS = 16  # files that may each be a channel of one picture
TRIED_FILES, TRIED_COLUMNS, LONGEST_NAME = 20, 40, 100
LOAD = "def load(self, row, split)"

_NUMPY, _PANDAS = "import numpy as np", "import pandas as pd"
_SOUND = [
    "sound, rate = soundfile.read(path, frames=160_000, always_2d=True, fill_value=0)",
    "np.log(signal.spectrogram(sound.mean(axis=1), rate)[2] + 1e-9)",
]
# Extensions, imports, and the lines that read `path`. The last is the array.
_OPENERS = [
    (".dcm .dicom", ["import pydicom"], ["pydicom.dcmread(path).pixel_array"]),
    (".tif .tiff", ["import tifffile"], ["tifffile.imread(path)"]),
    (" ".join(IMAGE_SUFFIXES), [_NUMPY, "from PIL import Image"], ["np.asarray(Image.open(path))"]),
    (".npy", [_NUMPY], ["np.load(path)"]),
    (".npz", [_NUMPY], ["next(iter(np.load(path).values()))"]),
    (".parquet", [_PANDAS], ['pd.read_parquet(path).select_dtypes("number").to_numpy()']),
    (".csv", [_PANDAS], ['pd.read_csv(path).select_dtypes("number").to_numpy()']),
    (".h5 .hdf5", ["import h5py"], ["file = h5py.File(path)", "file[list(file)[0]][()]"]),
    (".nii .nii.gz", ["import nibabel"], ["nibabel.load(path).get_fdata().T"]),
    (".mp4 .avi .mov", ["import cv2"], ["cv2.cvtColor(cv2.VideoCapture(str(path)).read()[1], cv2.COLOR_BGR2RGB)"]),
    (".ogg .wav .flac .mp3", [_NUMPY, "import soundfile", "from scipy import signal"], _SOUND),
]


class Match(NamedTuple):
    """A file whose path holds a row's cell."""

    file: str
    row: pd.Series
    column: str
    start: int
    end: int


def can_open(name: str) -> bool:
    return any(suffix(name) in endings.split() for endings, _, _ in _OPENERS)


def matches(rows: pd.DataFrame, files: Sequence[str]) -> list[Match]:
    """For some of the files, their row. Ids repeat less than labels do, and take up more of a path than numbers."""
    tried = [files[at] for at in spread(len(files), TRIED_FILES)]
    best: list[Match] = []
    best_rank = (False, False, 0)
    for column in _columns(rows):
        positions = {cell: at for at, cell in enumerate(rows[column])}
        found = [match for file in tried if (match := _match(file, rows, column, positions))]
        names_files = all(match.end - match.start > 2 and "/" not in match.file[match.end :] for match in found)
        rank = (2 * len(positions) > len(rows), names_files, sum(match.end - match.start for match in found))
        if 2 * len(found) > len(tried) and rank > best_rank:
            best, best_rank = found, rank
    return best


def from_cell(rows: pd.DataFrame) -> Method | None:
    """For a table that holds each picture as numbers in one cell."""
    for column in _columns(rows) if len(rows) else ():
        numbers = rows[column].iloc[0].split()
        side = math.isqrt(len(numbers))
        if side >= 8 and side * side == len(numbers) and set(numbers) <= set(map(str, range(256))):
            method = Method(imports={_NUMPY})
            method.lines.append(f"return np.array({method.cell(column)}.split(), np.uint8).reshape({side}, {side})")
            return method
    return None


def from_shards(file: str, id: str) -> dict[str, Method]:
    """For Parquet files with a row for each picture. They are read once, not once for each row."""
    before, train, _ = file.partition("train")
    pattern = template(before, Field("split"), "*.parquet") if train else literal("*.parquet")
    shards = Method([f"files = sorted(self.folder.glob({pattern}))"], {"import functools", _PANDAS})
    shards.lines.append(
        f"return pd.concat(map(pd.read_parquet, files)).astype({{{literal(id)}: str}}).set_index({literal(id)})"
    )
    load = Method(["height, width = ..., ...  # fill these in"])
    load.lines.append(f"return self.pixels(split).loc[{load.cell(id)}].to_numpy().reshape(height, width)")
    return {"@functools.cache\n    def pixels(self, split)": shards, LOAD: load}


def unmatched(root: Path, file: str) -> Method:
    method = Method()
    top, slash, rest = file.partition("/")
    path = template(*method.by_split(root, top), slash, rest)
    method.lines.append(f"path = self.folder / {path}  # change this to the row's file, or take its part of the file")
    return _returning(method, file)


def matched(root: Path, found: list[Match]) -> Method:
    """A row has a folder of files, a file for each channel, any number of files, or just one."""
    method, first = Method(), found[0]
    file, folder_end = first.file, first.file.find("/", first.end)
    if folder_end > 0 and len(tree.walk(root / file[:folder_end])) > 1:
        folder = template(*_pieces(method, root, first, 0, folder_end))
        return _stack(method, f"(self.folder / {folder}).rglob({literal('*' + suffix(file))})", file)
    endings = _endings(root, first)
    if len(endings) > MOST_PARTS or (len(endings) > 1 and endings != _endings(root, found[-1])):
        pattern = template(*_pieces(method, root, first, 0, first.end), endings[0][0], "*", suffix(file))
        return _stack(method, f"self.folder.glob({pattern})", file)
    if len(endings) > 1:
        return _channels(method, [*_pieces(method, root, first, 0, first.end), Field("part")], endings, file)
    folder = posixpath.dirname(file)
    above = posixpath.dirname(folder)
    twins = [name for name in tree.entries(root / above, MOST_PARTS)[0] if above and len(folder) < first.start]
    twins = [name for name in twins if tree.exists(root / above / name / posixpath.basename(file))]
    if len(twins) > 1:
        start, end = _pieces(method, root, first, 0, len(above)), _pieces(method, root, first, len(folder), len(file))
        return _channels(method, [*start, "/", Field("part"), *end], twins, file)
    path = template(*_pieces(method, root, first, 0, len(file)))
    method.lines.append(f"path = self.folder / {path}")
    return _returning(method, file)


def _columns(rows: pd.DataFrame) -> list[str]:
    return [name for name in rows.columns[:TRIED_COLUMNS] if len(name) <= LONGEST_NAME]


def _match(file: str, rows: pd.DataFrame, column: str, positions: dict[str, int]) -> Match | None:
    """The longest run of whole words that is a cell, also with zeros before it."""
    words = list(re.finditer(r"[^\W_]+", file))[-24:]
    spans = [(first.start(), last.end()) for at, first in enumerate(words) for last in words[at:]]
    for start, end in sorted(spans, key=lambda span: span[0] - span[1]):
        text = file[start:end]
        for cell in (text, text.lstrip("0") or "0") if text.isdigit() else (text,):
            if cell in positions:
                return Match(file, rows.iloc[positions[cell]], column, start, end)
    return None


def _endings(root: Path, match: Match) -> list[str]:
    """What follows the id in the names of the files beside this one."""
    folder, _, start = match.file[: match.end].rpartition("/")
    if "/" in match.file[match.end :]:
        return []
    endings = [name[len(start) :] for name in tree.entries(root / folder)[1] if name.startswith(start)]
    return [ending for ending in endings if ending and not ending[0].isalnum() and suffix(ending) == suffix(match.file)]


def _pieces(method: Method, root: Path, match: Match, start: int, end: int) -> list[str]:
    """A stretch of the file's path that holds the id or ends before it, with the row's cells as fields."""
    if end <= match.start:
        return _folders(method, root, match, start, end)
    cell, text = method.cell(match.column), match.file[match.start : match.end]
    field = cell if text == match.row[match.column] else Field(f"{cell}:0>{len(text)}")
    after = [
        field if piece == text else piece for piece in re.split(f"({re.escape(text)})", match.file[match.end : end])
    ]
    return [*_folders(method, root, match, start, match.start), field, *after]


def _folders(method: Method, root: Path, match: Match, start: int, end: int) -> list[str]:
    """A folder may be named for the split, for another cell, or for one of the id's first characters."""
    pieces, letters = [], 0
    columns = {cell: name for name, cell in match.row.iloc[:TRIED_COLUMNS].items() if len(str(name)) <= LONGEST_NAME}
    for at, name in enumerate(re.split("(/)", match.file[start:end])):
        if not at and not start:
            pieces += method.by_split(root, name)
        elif name and name == match.row[match.column][letters : letters + 1]:
            pieces.append(Field(f"{method.cell(match.column)}[{letters}]"))
            letters += 1
        else:
            pieces.append(method.cell(str(columns[name])) if name.strip("/") and name in columns else name)
    return pieces


def _opening(method: Method, file: str) -> tuple[list[str], str]:
    """The statements that open `path`, and the expression for its array."""
    for endings, imports, lines in _OPENERS:
        if suffix(file) in endings.split():
            method.imports.update(imports)
            return lines[:-1], lines[-1]
    return ["pixels = ...  # read the file at `path`"], "pixels"


def _returning(method: Method, file: str) -> Method:
    statements, array = _opening(method, file)
    method.lines += [*statements, f"return {array}"]
    return method


def _channels(method: Method, path: list[str], parts: list[str], file: str) -> Method:
    statements, array = _opening(method, file)
    method.imports.add(_NUMPY)
    loop = [f"path = self.folder / {template(*path)}", *statements, f"planes.append({array})"]
    method.lines += ["planes = []", f"for part in {', '.join(map(literal, parts))}:"]
    method.lines += [*(f"    {line}" for line in loop), "return np.dstack(planes)"]
    return method


def _stack(method: Method, files: str, file: str) -> Method:
    statements, array = _opening(method, file)
    method.imports.update([_NUMPY, "import cv2"])
    loop = ["path = files[at]", *statements, f"slices.append(np.atleast_3d(cv2.resize({array}, (256, 256))))"]
    method.lines += [f"files = list({files})", "files.sort(key=lambda path: (path.parent, len(path.name), path))"]
    method.lines += ["slices = []"]
    method.lines += ["for at in np.linspace(0, len(files) - 1, 8).astype(int):  # as many for every row"]
    method.lines += [*(f"    {line}" for line in loop), "return np.stack(slices)"]
    return method
