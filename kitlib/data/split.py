"""A table joined to its images. Training, validation, external and test data each come as one `Split`."""

import dataclasses
import functools
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import formats, layout, tree
from kitlib.data.layout import Format, LayoutError
from kitlib.data.schema import Options
from kitlib.data.tables import column, listed, natural, read_table, words
from kitlib.loading.decode import stored_values
from kitlib.loading.limits import most_passed_over
from kitlib.loading.source import IMAGE_SUFFIXES, Joined, Source, Subset, digest

CLASS = "class in id"  # the column that takes the second half of ids such as 0011165.jpg_Fish
LABEL = "label"  # the column for the names of class folders
MASK = "mask"  # the column that holds each row's position among the mask files
KEEP = "keep"  # as `missing`, for test data: a row without an image stays, and counts as unreadable
ABSENT, SEVERAL = -1, -2
PROBE = 300  # rows tried in each column to find the ids
MOST_UNDERSCORES = 8  # in the part of an id that follows the image's name
_MASK_ENDING = re.compile(r"[_.-](?:mask|seg|segmentation|gt|label)(?:[_-]?\d+)?$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(?:[_-]\d+| ?\(\d+\)|(?<=mask)\d+)")


# The images in one place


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
    format, is_folder = layout.format_of(place), tree.is_folder(place)
    if format not in (None, Format.IMAGES, Format.DICOM, Format.ARRAY_FILES) and tree.in_zip(place):
        raise UserError(f"{place}: records and whole arrays cannot be read inside an archive.\nUnpack it first.")
    if format is Format.ARRAY:
        return ImageSet(root, place, packed=formats.read_npy(place))
    if format is Format.HDF5:
        datasets = formats.Hdf5Images(place)
        if not len(datasets):
            raise LayoutError(f"{place} is empty.\nGive a file with a dataset for each image, named by its id.")
        return ImageSet(root, place, datasets.keys, packed=datasets)
    if format is Format.BSON:
        return ImageSet(root, place, None, *formats.read_bson(place))
    if format is Format.TFRECORDS:
        features, source = formats.read_tfrecords(layout.shards(place, split))
        return ImageSet(root, place, None, features.astype(str).set_axis(features.index + 1), source)
    folder, files = (place, tree.walk(place, skip)) if is_folder else (place.parent, [place.name])
    names = [name for name in files if not name.endswith("/") and tree.is_image(folder, name)]
    names = names or layout.row_arrays(files)
    if not names:
        raise LayoutError(f"{place} holds no images.\nGive the folder that does, or name it with images=.")
    return ImageSet(root, folder, names, ignored=sorted(name for name in set(files) - set(names) if "/" in name))


def unwrapped(names: list[str]) -> list[str]:
    """Without the folders that they all lie in."""
    wrapper = len(posixpath.commonprefix(names).rpartition("/")[0])
    return [name[wrapper:].lstrip("/") for name in names]


def stem(name: str, suffixes: Collection[str] = IMAGE_SUFFIXES.union(tree.ARRAY_SUFFIXES)) -> str:
    """Without the extension of an image or an array. Other dots are part of the id."""
    start, suffix = posixpath.splitext(name)
    return start if suffix.lower() in suffixes else name


# Which image an id stands for


class Finder:
    """Finds the name that an id stands for: exactly, else without the extension, else in any case."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.indexes: dict[int, dict[str, int]] = {}

    def find(self, ids: Sequence[str]) -> np.ndarray:
        """A position in the names for each id, or ABSENT or SEVERAL."""
        ids = [name.replace("\\", "/").removeprefix("./") for name in ids]
        # Ids may start with folders that lie above ours, or on the machine where the table was made.
        above = posixpath.commonprefix([name for name in ids if "/" in name]).split("/")[:-1]
        starts = ["".join(f"{folder}/" for folder in above[:count]) for count in range(len(above) + 1)]

        def hits(start: str) -> int:
            return sum(self._one(name.removeprefix(start)) != ABSENT for name in ids[:PROBE])

        start = max(starts, key=hits)
        return np.fromiter((self._one(name.removeprefix(start)) for name in ids), np.int64, len(ids))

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


def find_id(rows: pd.DataFrame, finder: Finder, preferred: Sequence[str | None], where: str) -> str | None:
    """The column whose cells name images: alone, or failing that followed by a class as in 0011165.jpg_Fish."""
    probe = rows.iloc[:: max(1, len(rows) // PROBE)]
    columns = [name for name in rows if not _is_measurement(probe[name], name in preferred)]
    found = {name: finder.find(probe[name].tolist()) for name in columns}
    if all((at == ABSENT).all() for at in found.values()):
        found = {name: locate(probe[name], finder)[0] for name in columns}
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


def locate(ids: pd.Series, finder: Finder) -> tuple[np.ndarray, list[str] | None]:
    """Each id's image. If the ids go on after the image's name, as Test_0_vowel does, also that start of each."""
    cells = ids.tolist()
    found = finder.find(cells)
    if not cells or (found != ABSENT).any() or not all("_" in cell for cell in cells):
        return found, None
    starts = list(cells)
    for count in range(1, MOST_UNDERSCORES + 1):  # the longest start that names an image
        pending = np.flatnonzero(found == ABSENT)
        shorter = [cells[at].rsplit("_", count)[0] for at in pending]
        found[pending] = finder.find(shorter)
        for at, start in zip(pending, shorter, strict=True):
            if found[at] != ABSENT:
                starts[at] = start
    return found, starts


def spans_folders(rows: pd.DataFrame, root: Path, place: Path) -> bool:
    """Whether the ids are paths from the root, into other folders than `place` too."""
    for name in rows.columns:
        if len(rows) and "/" in rows[name].iloc[0].replace("\\", "/"):
            tops = {cell.replace("\\", "/").removeprefix("./").partition("/")[0] for cell in rows[name]}
            if tops <= set(tree.entries(root)[0]) and tops != {layout.short(place, root).partition("/")[0]}:
                return True
    return False


# A table with its images


@dataclass
class Split:
    where: str  # the table, for messages
    table: pd.DataFrame  # all text; its index is the row number for messages
    id: str
    images: ImageSet
    found: np.ndarray  # each row's position among the images
    masks: ImageSet | None = None
    by_folder: bool = False  # whether the ids are file names, without a table
    classed: bool = False  # whether the labels are the names of folders or files
    counted: bool = False  # whether the ids are only row numbers
    own_labels: bool = False  # whether the table is the user's, and so perhaps a choice of the data's rows
    unlisted: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # the images that no table names
    listed_in: Sequence[str] = ()  # the tables of other splits that name some of its images
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def root(self) -> Path:
        return self.images.root

    @property
    def suffixed(self) -> bool:
        first = self.table[self.id].iloc[0]
        return stem(first) != first

    def source(self) -> Source:
        return self.images.take(self.found)

    def rows(self, keep: np.ndarray) -> "Split":
        return dataclasses.replace(self, table=self.table.iloc[keep], found=self.found[keep])

    def first_rows(self) -> "Split":
        """Each image once."""
        return self.rows(~pd.Series(self.found).duplicated().to_numpy())

    def assign(self, columns: Mapping[str, Any], **changes: Any) -> "Split":
        return dataclasses.replace(self, table=self.table.assign(**columns), **changes)

    def describe(self, bad: np.ndarray, lack: str) -> str:
        first = int(bad.argmax())
        id = brief(self.table[self.id].iloc[first] or "a blank id")
        return (
            f"{self.where}: {bad.sum():,} of {len(bad):,} ids have {lack} (first: {id}, row {self.table.index[first]})."
        )

    def without(self, bad: np.ndarray, lack: str, fix: str, missing: str) -> "Split":
        """Refuse the `bad` rows, or leave them out and say so."""
        if not bad.any():
            return self
        text = self.describe(bad, lack)
        if bad.all() or missing == KEEP:
            raise UserError(f"{text}\n{fix}.")
        if missing == "error":
            raise UserError(f'{text}\n{fix}, or set missing="skip" to train without them.')
        self.problems.append(f"{text} They are left out.")
        return self.rows(~bad)

    def unlisted_warning(self) -> list[str]:
        if not len(self.unlisted):
            return []
        first, images = int(self.unlisted[0]), self.images
        name = images.names[first] if images.names else images.take(self.unlisted[:1]).name(0)
        tables = " or ".join([self.where, *self.listed_in])
        return [
            f"{images.where}: {len(self.unlisted):,} of {len(images):,} images have no row in {tables} "
            f"and are left out (first: {brief(name)})."
        ]


# Without a table


def from_images(images: ImageSet, options: Options) -> Split:
    """Records bring their own features, and files have only their names."""
    everything = np.arange(len(images))
    if images.names is None:
        table = images.features if images.features is not None else pd.DataFrame(index=everything)
        return _by_position(table, images.where, images, options)
    table = pd.DataFrame({"id": unwrapped(images.names)}, index=everything + 1, dtype=object)
    split = Split(images.where, table, "id", images, everything, by_folder=True)
    others = [name for name in images.ignored if not name.endswith("/")]
    deep = [name for name in images.ignored if name.endswith("/")]
    for names, what in (others, "files are not images"), (deep, f"folders are over {tree.DEPTH} levels deep"):
        if names:
            split.problems.append(f"{images.where}: {len(names):,} {what} and are left out (first: {brief(names[0])}).")
    return split


def with_folders(split: Split, name: str) -> Split:
    """A column with the name of the folder that each file lies in."""
    files, place = split.images.names or [], split.images.place
    folders = [posixpath.basename(posixpath.dirname(files[at])) or place.name for at in split.found]
    return split.assign({name: folders}, classed=True)


# With a table


def from_pixels(table: pd.DataFrame, where: str, root: Path, options: Options) -> Split | None:
    """The split that a table of pixels makes by itself; None for any other table."""
    pixels = formats.pixel_columns(table.columns)
    if not pixels:
        return None
    source = formats.from_pixels(table, pixels, where, eight_bits=bool(options.stored and options.stored.photographs))
    return _by_position(table.drop(columns=pixels), where, ImageSet(root, root / where, packed=source), options)


def join(table: pd.DataFrame, where: str, images: ImageSet, options: Options) -> Split:
    """Give each row its image. Records keep their stored order, and an id may have several of them."""
    if not len(table):
        raise UserError(f"{where} has a header and no rows.\nIt needs a row for each image.")
    if images.names is not None:
        return _by_name(table, where, images, options)
    key = None if images.features is None else named_id(images.features, options)
    if images.features is None or key is None:
        return _by_position(table, where, images, options)

    # Join the distinct ids of the records as if they were file names, then give each record the rows of its id.
    owners, ids = pd.factorize(images.features[key])
    by_id = ImageSet(images.root, images.place, [str(id) for id in ids], packed=AbsentImages(list(ids), images.place))
    split = _by_name(table, where, by_id, options)
    absent = (split.images.names or [])[len(ids) :]
    if absent:
        images = images.extended(absent, AbsentImages(absent, images.place))
        owners = np.append(owners, len(ids) + np.arange(len(absent)))
    records = pd.DataFrame({"owner": owners, "record": np.arange(len(owners))})
    pairs = records.merge(pd.DataFrame({"owner": split.found, "row": np.arange(len(split.found))}))
    pairs = pairs.sort_values(["record", "row"])
    unlisted = np.flatnonzero(np.isin(owners, split.unlisted))
    split = split.rows(pairs["row"].to_numpy())
    return dataclasses.replace(split, images=images, found=pairs["record"].to_numpy(), unlisted=unlisted)


def named_id(table: pd.DataFrame, options: Options) -> str | None:
    """Among records and arrays there is no file name to try, so the id goes by the column's name."""
    for name in (options.id, *options.asked[:1]):
        if name in table.columns:
            return name
    usual = {"id", "uid", "name", "image", "img", "file", "filename", "study", "instance"}
    named = [name for name in table.columns if words(name) and set(words(name)) <= usual]
    if len(named) > 1:  # counting takes seconds among millions of records
        return min(named, key=lambda name: (-table[name].nunique(), natural(name)))
    return named[0] if named else None


def _by_name(table: pd.DataFrame, where: str, images: ImageSet, options: Options) -> Split:
    names, place = images.names or [], images.where
    finder = Finder(names)
    others = table.drop(columns=list(options.targets), errors="ignore")
    id = column(table, options.id, where) if options.id else find_id(others, finder, options.asked[:1], where)
    if id is None:
        raise LayoutError(
            f"{where}: no column names the images in {place}, such as {brief(names[0])}.\n"
            f"Its columns are: {listed(table.columns)}. Set id= to the right one, or images= to the right folder."
        )
    found, starts = locate(table[id], finder)
    header = finder.find([id])[0]
    if header >= 0 and header not in found:
        raise UserError(
            f"{where} has no header: its first row names the image {brief(id)}.\nAdd a row of column names."
        )
    if (found < 0).all():  # as when ids name folders, or a file in each of several
        lack = "several images" if (found == SEVERAL).any() else "no image"
        first = brief(table[id].iloc[int(found.argmin())] or "a blank id")
        raise LayoutError(
            f"{where}: the ids in {brief(id)} have {lack} in {place} (first: {first}), "
            f"which holds files such as {brief(names[0])}.\n"
            "Set id= to the right column, or images= to the right folder."
        )
    if starts:
        ends = [cell[len(start) :].lstrip("_") for cell, start in zip(table[id], starts, strict=True)]
        table = table.assign(**{id: np.array(starts, object), CLASS: np.array(ends, object)})
    unlisted = np.flatnonzero(np.bincount(found[found >= 0], minlength=len(names)) == 0)
    split = Split(where, table, id, images, found, unlisted=unlisted)
    fix = "Put the folder and extension in the id"
    split = split.without(found == SEVERAL, f"several images in {place}", fix, options.missing)
    if options.missing == KEEP:
        split = _with_absent(split)
    fix = "Attach the data that holds them"
    return split.without(split.found == ABSENT, f"no image in {place}", fix, options.missing)


def _with_absent(split: Split) -> Split:
    """A few test ids may lack their image. More are a broken download, or ids that are spelled otherwise."""
    absent, ids = split.found == ABSENT, split.table[split.id]
    numbers, names = pd.factorize(ids[absent])
    if not 0 < len(names) <= most_passed_over(ids.nunique()) or "" in names:
        return split
    found = split.found.copy()
    found[absent] = len(split.images) + numbers
    images = split.images.extended(list(names), AbsentImages(list(names), split.images.place))
    return dataclasses.replace(split, images=images, found=found)


def _by_position(table: pd.DataFrame, where: str, images: ImageSet, options: Options) -> Split:
    """Row i is image i. Without an id column the ids count from 1, as Kaggle's pixel tables do."""
    if len(table) != len(images):
        raise UserError(
            f"{where} has {len(table):,} rows and {images.place} has {len(images):,} images, with no id to join by.\n"
            "Give one row for each image, in the same order."
        )
    id = column(table, options.id, where) if options.id else named_id(table, options)
    counted = id is None
    if id is None:
        id = options.asked[0] if options.asked else "id"
        table = table.assign(**{id: np.arange(1, len(table) + 1).astype(str).astype(object)})[[id, *table.columns]]
    return Split(where, table, id, images, np.arange(len(table)), counted=counted)


def rows_naming(path: Path, split: Split, id: str | None = None) -> pd.DataFrame:
    """The rows of another table that name the split's images: without the id, and indexed by the image's position."""
    try:
        rows = read_table(path)
        if split.images.names:
            finder = Finder(split.images.names)
            id = find_id(rows, finder, [id, split.id], path.name)
            found = locate(rows[id], finder)[0] if id else None
        elif split.id in rows and not split.counted:  # among millions of records, only the column of that name is tried
            id, first = split.id, pd.Series(split.found).groupby(split.table[split.id].to_numpy()).first()
            found = first.reindex(rows[id], fill_value=ABSENT).to_numpy()
        else:
            found = None
    except UserError:  # nobody has asked for this table yet
        return pd.DataFrame()
    return pd.DataFrame() if found is None else rows.drop(columns=id).set_axis(found)[found >= 0]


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


def with_masks(split: Split, masks: ImageSet, options: Options) -> Split:
    """Give each row its mask file. Several files of one image, such as one for each lesion, are joined."""
    if split.images.names is None:
        raise UserError(
            f"{masks.place}: mask files go with image files only.\nGive the masks as run lengths in a table."
        )
    images = [split.images.names[at] for at in split.found]
    groups = group_masks(masks.names or [], split.images.names)
    if not options.literal and len(groups) != len(set(map(stem, masks.names or []))):
        several = [name for name, files in groups.items() if len(files) > 1]
        if len(several) * 2 > len(groups) and options.mask_classes != "one":
            raise LayoutError(
                f"{masks.where}: most images have several mask files (first: {brief(several[0])}).\n"
                'If they are objects of one class, set mask_classes="one". '
                "If each is a class, stack them in the `mask` method of a kit.Competition."
            )
        joined = JoinedMasks(masks.take(np.arange(len(masks))), list(groups.values()))
        masks = dataclasses.replace(masks, names=list(groups), packed=joined)
    found = pair_masks(images, masks.names or [])
    split = split.assign({MASK: found}, masks=masks)
    unused = len(masks) - len(set(found[found >= 0]))
    if 0 < unused < len(masks):
        split.problems.append(f"{masks.where}: {unused:,} of {len(masks):,} masks have no image and are left out.")
    fix = "Give each image one mask of its name"
    return split.without(found < 0, f"no single mask in {masks.where}", fix, options.missing)
