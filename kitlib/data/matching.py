"""The images in one place, whatever their format, and which of them an id or a mask's name stands for."""

import dataclasses
import functools
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import layout, tree
from kitlib.data.formats import arrays, bson, tfrecord
from kitlib.data.layout import Kind, LayoutError
from kitlib.data.tables import listed, words
from kitlib.loading.decode import stored_values
from kitlib.loading.source import IMAGE_SUFFIXES, Joined, Source, Subset, digest

ABSENT, SEVERAL = -1, -2
PROBE = 300  # rows tried in each column to find the ids
MOST_UNDERSCORES = 8  # in the part of an id that follows the image's name
_MASK_ENDING = re.compile(r"[_.-](?:mask|seg|segmentation|gt|label)(?:[_-]?\d+)?$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(?:[_-]\d+| ?\(\d+\)|(?<=mask)\d+)")


@dataclass
class ImageSet:
    """Files and HDF5 datasets are known by name, records by an id among their features, and one array by position."""

    root: Path  # of the data set
    place: Path
    names: list[str] | None = None
    features: pd.DataFrame | None = None
    packed: Source | None = None  # unless they are files
    ignored: Sequence[str] = ()  # other files in its subfolders, and folders that lie too deep

    def __len__(self) -> int:
        return len(self.packed if self.packed is not None else self.names or ())

    @property
    def where(self) -> str:
        return layout.short(self.place, self.root)

    def take(self, rows: np.ndarray) -> Source:
        if self.packed is None:
            return tree.open_files(self.place, np.array(self.names, dtype=object)[rows].tolist())
        return self.packed if np.array_equal(rows, np.arange(len(self))) else Subset(self.packed, rows)

    def extended(self, names: list[str], source: Source) -> "ImageSet":
        """With more images after its own."""
        joined = Joined([self.take(np.arange(len(self))), source])
        return dataclasses.replace(self, names=self.names and self.names + names, packed=joined)


class AbsentImages(Source):
    """Test ids that have no file. Reading one fails, so it gets the answer that any unreadable image gets."""

    def __init__(self, ids: list[str], place: Path) -> None:
        self.ids, self.place = ids, place

    def __len__(self) -> int:
        return len(self.ids)

    def fetch(self, index: int) -> bytes:
        raise UserError(f"{self.name(index)} is missing.\nCheck that the data is attached and whole.")

    def name(self, index: int) -> str:
        return f"{self.place}/{brief(self.ids[index])}"

    def fingerprint(self) -> str:
        return digest(*self.ids)


def open_images(root: Path, place: Path, split: str, skip: Callable[[str], bool] | None = None) -> ImageSet:
    """`skip` is asked about each folder, by its path from `place`."""
    kind = layout.kind(place)
    if kind in layout.PACKED and tree.in_zip(place):
        raise UserError(f"{place}: {kind.value} cannot be read inside an archive.\nUnpack it first.")
    if kind is Kind.ARRAYS:
        return ImageSet(root, place, packed=arrays.read_npy(place))
    if kind is Kind.HDF5:
        datasets = arrays.Hdf5Images(place)
        if not len(datasets):
            raise LayoutError(f"{place} is empty.\nGive a file with a dataset for each image, named by its id.")
        return ImageSet(root, place, datasets.keys, packed=datasets)
    if kind is Kind.BSON:
        return ImageSet(root, place, None, *bson.read_bson(place))
    if kind is Kind.TFRECORDS:
        features, source = tfrecord.read_tfrecords(layout.shards(place, split))
        return ImageSet(root, place, None, features.astype(str).set_axis(features.index + 1), source)
    folder, files = (place, tree.walk(place, skip)) if tree.is_folder(place) else (place.parent, [place.name])
    names = [name for name in files if not name.endswith("/") and tree.is_image(folder, name)] or _row_arrays(files)
    if not names:
        raise LayoutError(f"{place} holds no images.\nGive the folder that does, or name it with images=.")
    return ImageSet(root, folder, names, ignored=sorted(name for name in set(files) - set(names) if "/" in name))


def _row_arrays(files: list[str]) -> list[str]:
    """The array files among these. A few such as train.parquet or y.npy, beside other files, are no row's."""
    found = list(filter(layout.is_array, files))
    loose = [name for name in found if "/" not in name]
    whole = [name for name in loose if layout.holds_labels(name) or layout.split_of(name) or "submission" in name]
    if len(whole) > layout.MANY or len(whole) == len(files):
        return found
    return [name for name in found if name not in whole]


def unwrapped(names: list[str]) -> list[str]:
    """Without the folders that they all lie in."""
    wrapper = len(posixpath.commonprefix(names).rpartition("/")[0])
    return [name[wrapper:].lstrip("/") for name in names]


def stem(name: str, suffixes: Collection[str] = IMAGE_SUFFIXES.union(tree.ARRAY_SUFFIXES)) -> str:
    """Without the extension of an image or an array. Other dots are part of the id."""
    start, suffix = posixpath.splitext(name)
    return start if suffix.lower() in suffixes else name


# Ids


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
    """The column whose cells name images, alone or followed by a class as in 0011165.jpg_Fish."""
    probe = rows.iloc[:: max(1, len(rows) // PROBE)]
    columns = [name for name in rows if not _is_measurement(probe[name], name in preferred)]
    found = {name: locate(probe[name], finder)[0] for name in columns}
    if all((at == ABSENT).all() for at in found.values()):
        found = {name: locate(probe[name], finder, anywhere=True)[0] for name in columns}
    scores = {name: len(set(at[at >= 0])) + int((at == SEVERAL).sum()) for name, at in found.items()}
    best = [name for name in scores if scores[name] == max(scores.values()) > 0]
    best = [name for name in best if name in preferred] or [name for name in best if name.lower() == "id"] or best
    if any(not np.array_equal(found[name], found[best[0]]) for name in best):
        raise LayoutError(f'{where}: several columns name images: {listed(best)}.\nChoose one: id="{brief(best[0])}".')
    return best[0] if best else None


def _is_measurement(cells: pd.Series, expected: bool) -> bool:
    """Where files are numbered, classes and ages name some of them too. Ids repeat less, and are called so."""
    called = expected or {"id", "image", "img", "file", "filename", "name"} & set(words(str(cells.name)))
    return cells.str.isdigit().all() and cells.nunique() * (20 if called else 2) <= len(cells)


def locate(ids: pd.Series, finder: Finder, anywhere: bool = False) -> tuple[np.ndarray, pd.DataFrame | None]:
    """Each id's image and, if the ids join an image and a class, those two halves.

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
    """Ids that have no image yet are cut after their longest start that names one."""
    found, cells = found.copy(), halves.to_numpy(object, copy=True)
    for count in range(1, MOST_UNDERSCORES + 1):
        pending = np.flatnonzero(found == ABSENT)
        starts = [name.rsplit("_", count)[0] for name in ids.iloc[pending]]
        found[pending] = finder.find(starts)
        for at, name, start in zip(pending, ids.iloc[pending], starts, strict=True):
            if found[at] != ABSENT:
                cells[at] = start, name[len(start) :].lstrip("_")
    return found, pd.DataFrame(cells, halves.index, dtype=object)


def spans_folders(rows: pd.DataFrame, root: Path, place: Path) -> bool:
    """Whether the ids are paths from the root, into other folders than `place` too."""
    for name in rows.columns:
        if len(rows) and "/" in rows[name].iloc[0].replace("\\", "/"):
            tops = {cell.replace("\\", "/").removeprefix("./").partition("/")[0] for cell in rows[name]}
            if tops <= set(tree.entries(root)[0]) and tops != {layout.short(place, root).partition("/")[0]}:
                return True
    return False


# Masks


class JoinedMasks(Source):
    """Masks that may each come in several files, such as one for each lesion."""

    def __init__(self, files: Source, groups: list[list[int]]) -> None:
        self.files, self.groups = files, groups

    def __len__(self) -> int:
        return len(self.groups)

    def fetch(self, index: int) -> bytes | np.ndarray:
        group = self.groups[index]
        if len(group) == 1:
            return self.files.fetch(group[0])
        masks = [stored_values(bytes(self.files.fetch(at)), self.files.name(at), indices=True) for at in group]
        if len({mask.shape[:2] for mask in masks}) > 1:
            raise UserError(f"{self.name(index)} differ in size.\nGive the masks of one image the same size.")
        joined = functools.reduce(np.maximum, masks)
        # As an array, three channels would be read as a plane for each of three classes.
        return cv2.imencode(".png", joined[..., 2::-1])[1].tobytes()

    def name(self, index: int) -> str:
        return " and ".join(map(self.files.name, self.groups[index]))

    def fingerprint(self) -> str:
        return digest(self.files.fingerprint(), repr(self.groups))


def separate_masks(images: ImageSet) -> tuple[ImageSet, ImageSet | None]:
    """The images, and the masks that lie among them as NAME_mask.png beside NAME.jpg."""
    if images.names is None or images.packed is not None:
        return images, None
    stems = [stem(name) for name in images.names]
    owners = [_MASK_ENDING.sub("", name) for name in stems]
    plain = [name for name, own, owner in zip(images.names, stems, owners, strict=True) if own == owner]
    masked = {owner for own, owner in zip(stems, owners, strict=True) if own != owner}
    if not masked or masked.isdisjoint(map(stem, plain)):
        return images, None
    masks = [name for name, own, owner in zip(images.names, stems, owners, strict=True) if own != owner]
    return dataclasses.replace(images, names=plain), ImageSet(images.root, images.place, masks)


def group_masks(masks: Sequence[str], images: Sequence[str]) -> dict[str, list[int]]:
    """The positions of the mask files by their name, in which NAME_mask_1 counts as a second NAME_mask."""
    stems = [stem(name) for name in masks]
    known, own = set(stems), {posixpath.basename(stem(name)) for name in images}
    groups: dict[str, list[int]] = {}
    for position, name in enumerate(stems):
        numbered = _NUMBERED.fullmatch(name)
        if numbered and posixpath.basename(name) not in own and (numbered[1] in known or _MASK_ENDING.search(name)):
            name = numbered[1]
        groups.setdefault(name, []).append(position)
    return groups


def pair_masks(images: Sequence[str], masks: Sequence[str]) -> np.ndarray:
    """Each image's mask: the one of the same name, or of that name and an ending that all share, such as _mask."""
    names, wanted = [stem(name) for name in masks], [stem(name) for name in images]
    best = np.full(len(images), ABSENT)
    ending = posixpath.commonprefix([name[::-1] for name in names])
    for cut in range(len(ending) + 1):
        finder = Finder([name[: len(name) - cut] for name in names])
        for spelled in (wanted, [posixpath.basename(name) for name in wanted]):
            found = finder.find(spelled)
            if (found != ABSENT).sum() > (best != ABSENT).sum():
                best = found
        if (best != ABSENT).any():
            break
    return best
