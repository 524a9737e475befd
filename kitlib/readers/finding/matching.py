"""The pictures in one place, whatever their format, and which of them each id names."""

import posixpath
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import tables as table
from kitlib.data.formats import arrays, bson, hdf5, tfrecord
from kitlib.loading.source import IMAGE_SUFFIXES, Source, Subset
from kitlib.readers.finding import layout, row_arrays, tree

ABSENT, SEVERAL = -1, -2
PROBE = 300  # rows tried in each column to find the ids
MOST_UNDERSCORES = 8  # in the part of an id that follows the image's name


class GaveUp(UserError):
    """The layout is none that the reader knows. `read_given` adds what the data holds, and code to start from."""


@dataclass
class Pictures:
    """Files and HDF5 datasets are known by name, records by an id among their features, and one array by position."""

    place: Path
    names: list[str] | None = None
    features: pd.DataFrame | None = None
    packed: Source | None = None
    ignored: Sequence[str] = ()  # other files in its subfolders, and folders that lie too deep

    def __len__(self) -> int:
        return len(self.packed if self.packed is not None else self.names or ())

    def take(self, rows: np.ndarray) -> Source:
        if self.packed is None:
            return tree.open_files(self.place, np.array(self.names, dtype=object)[rows].tolist())
        return self.packed if np.array_equal(rows, np.arange(len(self))) else Subset(self.packed, rows)


def open_pictures(place: Path, split: str, skip: Callable[[str], bool] | None = None) -> Pictures:
    kind = layout.kind(place)
    if kind in layout.PACKED and tree.in_zip(place):
        raise UserError(f"{place}: {kind.value} cannot be read inside an archive.\nUnpack it first.")
    if kind is layout.Kind.ARRAYS:
        return Pictures(place, packed=arrays.read_npy(place))
    if kind is layout.Kind.HDF5:
        if not len(datasets := hdf5.Datasets(place)):
            raise GaveUp(f"{place} is empty.\nGive a file with a dataset for each image, named by its id.")
        return Pictures(place, datasets.keys, packed=datasets)
    if kind is layout.Kind.BSON:
        return Pictures(place, None, *bson.read_bson(place))
    if kind is layout.Kind.TFRECORDS:
        features, source = tfrecord.read_tfrecords(layout.shards(place, split))
        return Pictures(place, None, features.astype(str).set_axis(features.index + 1), source)
    folder, files = (place, tree.walk(place, skip)) if tree.is_folder(place) else (place.parent, [place.name])
    names = [name for name in files if not name.endswith("/") and tree.is_picture(folder, name)]
    names = names or row_arrays.for_rows(files)
    if not names:
        raise GaveUp(f"{place} holds no images.\nGive the folder that does, or name it with images=.")
    return Pictures(folder, names, ignored=sorted(name for name in set(files) - set(names) if "/" in name))


def stem(name: str, suffixes: Collection[str] = IMAGE_SUFFIXES.union(tree.ARRAY_SUFFIXES)) -> str:
    """Without the extension of an image or an array. Other dots are part of the id."""
    start, suffix = posixpath.splitext(name)
    return start if suffix.lower() in suffixes else name


class Finder:
    """Finds the name that an id stands for: exactly, else without the extension, else in any case."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.indexes: dict[int, dict[str, int]] = {}

    def find(self, ids: Sequence[str]) -> np.ndarray:
        """A position in the names for each id, or ABSENT or SEVERAL."""
        ids = [name.replace("\\", "/").removeprefix("./") for name in ids]
        # Ids may start with folders that lie above ours, or on the machine where the table was made.
        above = posixpath.commonprefix([name for name in ids if name]).split("/")[:-1]
        cuts = [sum(len(part) + 1 for part in above[:count]) for count in range(len(above) + 1)]
        cut = max(cuts, key=lambda cut: sum(self._one(name[cut:]) != ABSENT for name in ids[:PROBE]))
        return np.fromiter((self._one(name[cut:]) for name in ids), np.int64, len(ids))

    def _one(self, name: str) -> int:
        for level, spell in enumerate(_SPELLINGS):
            if level not in self.indexes:
                self.indexes[level] = self._index(spell)
            if (found := self.indexes[level].get(spell(name), ABSENT)) != ABSENT:
                return found
        return ABSENT

    def _index(self, spell: Callable[[str], str]) -> dict[str, int]:
        whole: dict[str, int] = {}
        bare: dict[str, int] = {}
        for position, name in enumerate(map(spell, self.names)):
            whole[name] = SEVERAL if name in whole else position
            if "/" in name:
                base = name.rpartition("/")[2]
                bare[base] = SEVERAL if base in bare else position
        return bare | whole


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()  # macOS stores accents apart from their letters


# Arrays come last, so that the id a.npy finds a.npy.png, and never a.png.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    lambda name: stem(name, IMAGE_SUFFIXES),
    lambda name: _loose(stem(name, IMAGE_SUFFIXES)),
    lambda name: _loose(stem(name, tree.ARRAY_SUFFIXES)),
)


def find_id(rows: pd.DataFrame, finder: Finder, preferred: Sequence[str], where: str) -> str | None:
    """The column whose cells name pictures, alone or followed by a class as in 0011165.jpg_Fish."""
    probe = rows.iloc[:: max(1, len(rows) // PROBE)]
    columns = [name for name in rows if not _is_measurement(probe[name], name in preferred)]
    found = {name: locate(probe[name], finder)[0] for name in columns}
    if all((at == ABSENT).all() for at in found.values()):
        found = {name: locate(probe[name], finder, anywhere=True)[0] for name in columns}
    scores = {name: len(set(at[at >= 0])) + int((at == SEVERAL).sum()) for name, at in found.items()}
    best = [name for name in scores if scores[name] == max(scores.values()) > 0]
    best = [name for name in best if name in preferred] or [name for name in best if name.lower() == "id"] or best
    if any(not np.array_equal(found[name], found[best[0]]) for name in best):
        raise UserError(
            f'{where}: several columns name images: {table.listed(best)}.\nChoose one: id="{brief(best[0])}".'
        )
    return best[0] if best else None


def _is_measurement(cells: pd.Series, expected: bool) -> bool:
    """Where files are numbered, classes and ages name some of them too. Ids repeat less, and are called so."""
    called = expected or {"id", "image", "img", "file", "filename", "name"} & set(table.words(str(cells.name)))
    return cells.str.isdigit().all() and cells.nunique() * (20 if called else 2) <= len(cells)


def locate(ids: pd.Series, finder: Finder, anywhere: bool = False) -> tuple[np.ndarray, pd.DataFrame | None]:
    """Each id's picture and, if the ids join an image and a class, those two halves.

    They part after an extension or at the last underscore, or with `anywhere` also as in Test_0_grapheme_root.
    """
    found = finder.find(ids.tolist())
    if len(ids) and (found == ABSENT).all() and all("_" in name for name in ids):
        for pattern in (r"^(.*?\.[A-Za-z]{3,4})_(.+)$", r"^(.*)_(.+)$"):
            halves = ids.str.extract(pattern).fillna("").astype(object)
            if ((again := finder.find(halves[0].tolist())) != ABSENT).any():
                return _cut_earlier(ids, finder, again, halves) if anywhere else (again, halves)
        if anywhere and ((cut := _cut_earlier(ids, finder, found, halves))[0] != ABSENT).any():
            return cut
    return found, None


def _cut_earlier(
    ids: pd.Series, finder: Finder, found: np.ndarray, halves: pd.DataFrame
) -> tuple[np.ndarray, pd.DataFrame]:
    """Ids that have no picture yet are cut after their longest start that names one."""
    found, cells = found.copy(), halves.to_numpy(object, copy=True)
    for count in range(1, MOST_UNDERSCORES + 1):
        pending = np.flatnonzero(found == ABSENT)
        starts = [name.rsplit("_", count)[0] for name in ids.iloc[pending]]
        found[pending] = finder.find(starts)
        for at, name, start in zip(pending, ids.iloc[pending], starts, strict=True):
            if found[at] != ABSENT:
                cells[at] = start, name[len(start) :].lstrip("_")
    return found, pd.DataFrame(cells, halves.index, dtype=object)


def pair_masks(images: Sequence[str], place: Path) -> tuple[Pictures, np.ndarray]:
    """The mask files, and each image's: the one of the same name, or of that name and an ending such as _mask."""
    masks = open_pictures(place, "train")
    names = [stem(name) for name in masks.names or ()]
    wanted = [stem(name) for name in images]
    best = np.full(len(images), ABSENT)
    shared = posixpath.commonprefix([name[::-1] for name in names])[::-1]
    for cut in range(len(shared) + 1):
        finder = Finder([name[: len(name) - cut] for name in names])
        for spelled in (wanted, [posixpath.basename(name) for name in wanted]):
            if ((found := finder.find(spelled)) != ABSENT).sum() > (best != ABSENT).sum():
                best = found
        if (best != ABSENT).any():
            break
    return masks, best
