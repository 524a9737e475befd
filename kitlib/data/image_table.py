"""A table joined to its images. Each split of the data is a `Split`, and together they make an `ImageTable`."""

import dataclasses
import itertools
import posixpath
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import formats, layout, tree
from kitlib.data.labels import LabelSets, take
from kitlib.data.layout import Format, LayoutError
from kitlib.data.schema import Options, Schema
from kitlib.data.tables import column, listed, natural, words
from kitlib.loading.limits import most_passed_over
from kitlib.loading.scanning import IMAGE_SUFFIXES
from kitlib.loading.source import Masks, Source
from kitlib.loading.views import Subset

CLASS = "class in id"  # the column that takes the second half of ids such as 0011165.jpg_Fish
LABEL = "label"  # the column for the names of class folders
MASK = "mask"  # the column that holds each row's position among the mask files
KEEP = "keep"  # as `missing`, for test data: a row without an image stays, and counts as unreadable
ABSENT, SEVERAL = -1, -2
PROBE = 300  # rows tried in each column to find the ids
_ID_WORDS = {"id", "uid", "name", "image", "img", "file", "filename", "study", "instance"}
ANY, TRAIN_ONLY, VALIDATION = 0, 1, 2


@dataclass
class ImageTable:
    """One row per image. Row i of the table is image i of the source."""

    table: pd.DataFrame  # the id column is text, and repeats where a product has several images
    source: Source
    schema: Schema
    # binary and multiclass: int64 (N,), positions in schema.classes; multilabel and regression: float32 (N, classes)
    targets: np.ndarray | LabelSets | None = None
    masks: Masks | None = None
    groups: np.ndarray | None = None  # int64 (N,): rows that must share a fold
    roles: np.ndarray | None = None  # int8 (N,): TRAIN_ONLY for external data, VALIDATION for a given val/ folder
    present: np.ndarray | None = None  # bool (N, classes): masks known not to be empty, to balance the folds
    notes: list[str] = field(default_factory=list)  # choices that were made in reading
    problems: list[str] = field(default_factory=list)
    test: Path | None = None  # test data found beside the training data
    sample: Path | None = None  # and a sample submission
    questions: pd.DataFrame | None = None  # of a long test table: the image and the target for each id of the sample
    missing: str | None = None  # "error" or "skip", for images that cannot be read; None where there is no choice
    # From a kit.Competition.
    originals: str | None = None  # what a run compares, where the source's fingerprint also covers code that may change
    submission: Callable[..., pd.DataFrame] | None = None  # of the predictions, the sample and the built-in filling

    def __len__(self) -> int:
        return len(self.table)

    @property
    def ids(self) -> pd.Series:
        return self.table[self.schema.id]


def likeliest(targets: np.ndarray) -> np.ndarray:
    """Each row's class, also of soft labels: the second class's probability, or a share for each class."""
    if targets.ndim > 1:
        return targets.argmax(axis=1)
    return (targets >= 0.5).astype(np.int64) if targets.dtype.kind == "f" else targets


def of_heads(targets: np.ndarray, heads: list[list[str]]) -> np.ndarray:
    """Whether each row is of each class of each head."""
    return np.hstack([targets[:, [at]] == np.arange(len(classes)) for at, classes in enumerate(heads)])


def is_soft(data: ImageTable) -> bool:
    """Whether rows of one class each give probabilities in its place."""
    return data.schema.kind.one_class and isinstance(data.targets, np.ndarray) and data.targets.dtype.kind == "f"


def plain(data: ImageTable, rows: Any = slice(None)) -> Any:
    """A class for each row, or else a column for each of the schema's classes. None for masks that nobody counted."""
    if data.targets is None:
        return None if data.present is None else data.present[rows]
    targets = take(data.targets, rows)
    if data.schema.kind.heads:
        return of_heads(targets, data.schema.heads)
    return likeliest(targets) if is_soft(data) else targets


def class_counts(data: ImageTable) -> np.ndarray | None:
    """The images of each class."""
    targets = plain(data)
    if targets is None:
        return None
    if isinstance(targets, LabelSets):
        return targets.counts()
    return np.bincount(targets, minlength=len(data.schema.classes)) if targets.ndim == 1 else (targets > 0.5).sum(0)


@dataclass
class ImageSet:
    """Files and HDF5 datasets are known by name, records by an id among their features, and one array by position."""

    root: Path  # of the data set
    place: Path
    names: list[str] | None = None
    features: pd.DataFrame | None = None
    packed: Source | None = None  # unless they are files

    def __len__(self) -> int:
        return len(self.packed if self.packed is not None else self.names or ())

    @property
    def where(self) -> str:
        return layout.short(self.place, self.root)

    @property
    def are_array_files(self) -> bool:
        return any(name.lower().endswith(tree.ARRAY_SUFFIXES) for name in (self.names or [])[:1])

    def take(self, rows: np.ndarray) -> Source:
        if self.packed is None:
            return tree.open_files(self.place, np.array(self.names, dtype=object)[rows].tolist())
        return self.packed if np.array_equal(rows, np.arange(len(self))) else Subset(self.packed, rows)


def open_images(root: Path, place: Path, split: str, skip: Collection[Path] = ()) -> ImageSet:
    format = layout.format_of(place)
    if format is Format.ARRAY:
        return ImageSet(root, place, packed=formats.read_npy(place))
    if format is Format.HDF5:
        datasets = formats.Hdf5Images(place)
        return ImageSet(root, place, datasets.keys, packed=datasets)
    if format is Format.BSON:
        return ImageSet(root, place, None, *formats.read_bson(place))
    if format is Format.TFRECORDS:
        features, source = formats.read_tfrecords(layout.shards(place, split))
        return ImageSet(root, place, None, features.astype(str).set_axis(features.index + 1), source)
    folder, files = (place, tree.walk(place, skip)) if tree.is_folder(place) else (place.parent, [place.name])
    names = [name for name in files if tree.is_image(folder, name)]
    names = names or [name for name in files if name.lower().endswith(tree.ARRAY_SUFFIXES)]
    if not names:
        raise LayoutError(f"{place} holds no images.\nGive the folder that does, or name it with images=.")
    return ImageSet(root, folder, names)


def stem(name: str) -> str:
    """Without the extension of an image or an array. Other dots are part of the id."""
    start, suffix = posixpath.splitext(name)
    return start if suffix.lower() in IMAGE_SUFFIXES or suffix.lower() in tree.ARRAY_SUFFIXES else name


class Finder:
    """Finds the name that an id stands for: exactly, else without the extension, else in any case."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.indexes: dict[Callable[[str], str], dict[str, int]] = {}  # each is made when it is first needed

    def find(self, ids: Sequence[str]) -> np.ndarray:
        """A position in the names for each id, or ABSENT or SEVERAL."""
        ids = [name.replace("\\", "/").removeprefix("./") for name in ids]
        # Ids may start with folders that lie above ours, or on the machine where the table was made.
        above = posixpath.commonprefix([name for name in ids if "/" in name]).split("/")[:-1]
        starts = itertools.accumulate((f"{folder}/" for folder in above), initial="")

        def hits(start: str) -> int:
            return sum(self._one(name.removeprefix(start)) != ABSENT for name in ids[:PROBE])

        start = max(starts, key=hits)
        return np.fromiter((self._one(name.removeprefix(start)) for name in ids), np.int64, len(ids))

    def _one(self, name: str) -> int:
        for spell in str, stem, _loose:
            if spell not in self.indexes:
                self.indexes[spell] = self._index(spell)
            index = self.indexes[spell]
            found = index[name] if name in index else index.get(spell(name), ABSENT)  # a.npy may name a.npy.png
            if found != ABSENT:
                break
        return found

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
    return unicodedata.normalize("NFC", stem(name)).casefold()  # macOS stores accents apart from their letters


def find_id(rows: pd.DataFrame, finder: Finder, preferred: Sequence[str | None], where: str) -> str | None:
    """The column whose cells name the most images."""
    probe = rows.iloc[:: max(1, len(rows) // PROBE)]
    found = {name: finder.find(probe[name].tolist()) for name in rows if not _is_measurement(probe[name], preferred)}
    if all((at == ABSENT).all() for at in found.values()):
        found = {name: locate(probe[name], finder)[0] for name in found}
    scores = {name: len(set(at[at >= 0])) + int((at == SEVERAL).sum()) for name, at in found.items()}
    best = [name for name in scores if scores[name] == max(scores.values()) > 0]
    best = [name for name in best if name in preferred] or [name for name in best if name.lower() == "id"] or best
    if any(not np.array_equal(found[name], found[best[0]]) for name in best):
        raise LayoutError(f'{where}: several columns name images: {listed(best)}.\nChoose one: id="{brief(best[0])}".')
    return best[0] if best else None


def _is_measurement(cells: pd.Series, ids: Sequence[str | None]) -> bool:
    """Where files are numbered, classes and ages name some of them too. Ids repeat less, and are called so."""
    called = cells.name in ids or _ID_WORDS & set(words(str(cells.name)))
    return cells.str.isdigit().all() and cells.nunique() * (20 if called else 2) <= len(cells)


def locate(ids: pd.Series, finder: Finder) -> tuple[np.ndarray, pd.DataFrame | None]:
    """Each id's image and, if the ids join an image and a class as 0011165.jpg_Fish does, those two halves."""
    found = finder.find(ids.tolist())
    if not len(ids) or (found != ABSENT).any():
        return found, None
    halves = pd.DataFrame({0: ids, 1: ""}, dtype=object)
    for count in range(4):  # of underscores in the class
        pending = np.flatnonzero(found == ABSENT)
        parts = ids.iloc[pending].str.extract(rf"^(.*[^_])_+((?:[^_]+_){{{count}}}[^_]+)$").fillna("")
        found[pending] = finder.find(parts[0].tolist())
        halves.iloc[pending[found[pending] != ABSENT]] = parts[found[pending] != ABSENT].to_numpy(object)
    return found, halves if (found != ABSENT).any() else None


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
    rle_order: str | None = None  # where mask files beside the table's run lengths show it
    unlisted: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # the images that no table names
    shares_images: bool = False  # whether the table of another split names some of its images
    problems: list[str] = field(default_factory=list)

    @property
    def root(self) -> Path:
        return self.images.root

    @property
    def suffixed(self) -> bool:
        first = self.table[self.id].iloc[0]
        return stem(first) != first

    @property
    def repeated(self) -> np.ndarray:
        """For each row, whether an earlier row has its image."""
        return pd.Series(self.found).duplicated().to_numpy()

    def source(self) -> Source:
        return self.images.take(self.found)

    def rows(self, keep: np.ndarray) -> "Split":
        return dataclasses.replace(self, table=self.table.iloc[keep], found=self.found[keep])

    def assign(self, columns: Mapping[str, Any], **changes: Any) -> "Split":
        return dataclasses.replace(self, table=self.table.assign(**columns), **changes)

    def describe(self, bad: np.ndarray, lack: str) -> str:
        first = f"{brief(self.table[self.id].iloc[bad.argmax()] or 'a blank id')}, row {self.table.index[bad.argmax()]}"
        return f"{self.where}: {bad.sum():,} of {len(bad):,} ids have {lack} (first: {first})."

    def without(self, bad: np.ndarray, lack: str, fix: str, missing: str) -> "Split":
        """Refuse the `bad` rows, or leave them out and say so."""
        if not bad.any():
            return self
        text = self.describe(bad, lack)
        if bad.all():
            raise LayoutError(f"{text}\n{fix}.")
        if missing != "skip":
            raise UserError(f'{text}\n{fix}. To train without such rows, set missing="skip".')
        self.problems.append(f"{text} They are left out.")
        return self.rows(~bad)


def from_images(images: ImageSet, options: Options) -> Split:
    """Without a table. Records bring their own features, and files have only their names."""
    everything = np.arange(len(images))
    if images.names is None:
        table = images.features if images.features is not None else pd.DataFrame(index=everything)
        return _by_position(table, images.where, images, options)
    wrapper = len(posixpath.commonprefix(images.names).rpartition("/")[0])  # the folders that they all lie in
    ids = [name[wrapper:].lstrip("/") for name in images.names]
    table = pd.DataFrame({"id": ids}, index=everything + 1, dtype=object)
    return Split(images.where, table, "id", images, everything, by_folder=True)


def with_folders(split: Split, name: str) -> Split:
    """A column with the name of the folder that each file lies in."""
    files, place = split.images.names or [], split.images.place
    folders = [posixpath.basename(posixpath.dirname(files[at])) or place.name for at in split.found]
    return split.assign({name: folders}, classed=True)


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
    split = _by_name(table, where, ImageSet(images.root, images.place, [str(id) for id in ids]), options, records=True)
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
    named = [name for name in table.columns if words(name) and set(words(name)) <= _ID_WORDS]
    if len(named) > 1:  # counting takes seconds among millions of records
        named.sort(key=lambda name: (-table[name].nunique(), natural(name)))
    return named[0] if named else None


def _by_name(table: pd.DataFrame, where: str, images: ImageSet, options: Options, records: bool = False) -> Split:
    names, place = images.names or [], images.where
    finder = Finder(names)
    others = table.drop(columns=list(options.targets), errors="ignore")
    id = column(table, options.id, where) if options.id else find_id(others, finder, options.asked[:1], where)
    if id is None:
        raise LayoutError(f"{where}: no column names the images in {place}, such as {names[0]}.\nSet id= or images=.")
    found, halves = locate(table[id], finder)
    header = finder.find([id])[0]
    if header >= 0 and header not in found:
        raise UserError(f"{where} has no header: its first row names an image.\nAdd a row of column names.")
    if halves is not None:
        table = table.assign(**{id: halves[0], CLASS: halves[1]})
    unlisted = np.flatnonzero(np.bincount(found[found >= 0], minlength=len(names)) == 0)

    # A few test ids may lack their file. More are a broken download, or ids that are spelled otherwise.
    numbers, absent = pd.factorize(table[id][found == ABSENT])
    are_files = images.packed is None and not records
    if options.missing == KEEP and are_files and 0 < len(absent) <= most_passed_over(table[id].nunique()):
        found[found == ABSENT] = len(images) + numbers
        images = dataclasses.replace(images, names=[*names, *map(posixpath.basename, absent)])
    split = Split(where, table, id, images, found, unlisted=unlisted)
    fix = "Put the folder and extension in the id"
    split = split.without(found == SEVERAL, f"several images in {place}", fix, options.missing)
    fix = "Attach the data that holds them, or name their folder with images="
    return split.without(split.found == ABSENT, f"no image in {place}", fix, options.missing)


def _by_position(table: pd.DataFrame, where: str, images: ImageSet, options: Options) -> Split:
    """Row i is image i. Without an id column the ids count from 1, as Kaggle's pixel tables do."""
    if len(table) != len(images):
        raise UserError(f"{where} has {len(table):,} rows for {len(images):,} images.\nGive one for each, in order.")
    id = column(table, options.id, where) if options.id else named_id(table, options)
    counted = id is None
    if id is None:
        id = options.asked[0] if options.asked else "id"
        table = table.assign(**{id: np.arange(1, len(table) + 1).astype(str).astype(object)})[[id, *table.columns]]
    return Split(where, table, id, images, np.arange(len(table)), counted=counted)
