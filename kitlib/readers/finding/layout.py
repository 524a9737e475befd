"""Where the tables, pictures and masks of a data set lie, judged by names and a glance into the top folders."""

import enum
import glob
import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import tables as table
from kitlib.data.formats import hdf5, tfrecord
from kitlib.readers.finding import tree

GLANCE = 200  # entries looked at to tell what a folder holds
MANY = 10  # more files of a kind in one folder are a file for each row
_SPLITS = {"train": {"train", "training"}, "val": {"val", "valid", "validation"}, "test": {"test", "testing"}}
_IMAGES = {"images", "image", "img", "imgs", "jpeg", "jpg", "png", "pictures", "photos"}
_LABELS = {"mask", "masks", "segmentations", "gt", "truth", "groundtruth", "groundtruths"}
_LABELS |= {"label", "labels", "annotation", "annotations"}


class Kind(enum.Enum):
    """What a place holds, in order of preference. The values are for messages."""

    IMAGES = "image files"
    DICOM = "DICOM files"
    TFRECORDS = "TFRecords"
    BSON = "BSON"
    ARRAYS = "NumPy arrays"
    HDF5 = "HDF5"


PACKED = (Kind.TFRECORDS, Kind.BSON, Kind.ARRAYS, Kind.HDF5)  # many pictures in one file


class Several(UserError):
    """The question which of these places holds the pictures."""

    places: list[Path]


def split_of(name: str) -> str | None:
    found = [split for split, spellings in _SPLITS.items() if spellings & set(table.words(name))]
    return found[0] if len(found) == 1 else None


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(table.SUFFIXES)


def holds_labels(name: str) -> bool:
    words = set(table.words(name))
    return bool(_LABELS & words) or {"y", "npy"} <= words


def children(folder: Path, limit: int | None = None) -> list[Path]:
    """The folders, archives and record files in `folder`."""
    folders, files = tree.entries(folder, limit)
    packed = [name for name in files if name.lower().endswith(".zip") or _packed_kind(name)]
    return [folder / name for name in folders + packed if not is_table(Path(name))]


def resolve(location: Location, setting: str, *homes: Path) -> Path:
    """A path that the user gave, from one of `homes` or from the working folder. TFRecord shards may be a pattern."""
    paths = [Path(os.path.abspath(home / Path(location).expanduser())) for home in (*homes, Path())]
    for path in paths:
        if tree.exists(path) or (_packed_kind(path.name) is Kind.TFRECORDS and glob.glob(str(path))):
            return path
    near = next(folder for folder in paths[0].parents if tree.is_folder(folder))
    holds = table.listed([name for names in tree.entries(near, GLANCE) for name in names], 12) or "nothing"
    raise UserError(f"{setting}={brief(str(location))!r} does not exist.\nCheck the path: {near} holds {holds}.")


def start(location: Location, setting: str) -> tuple[Path, Path | None, Path | None]:
    """The data set's root, and the table or the pictures if the path names one of them."""
    path = resolve(location, setting)
    if not tree.is_folder(path) and not kind(path):
        own = set(table.words(path.stem))
        twins = [near for near in children(path.parent) if set(table.words(near.stem)) - _IMAGES == own]
        return path.parent, path, twins[0] if len(twins) == 1 and not split_of(path.name) else None
    # train/ and jpeg/train/ belong to the folder that holds train.csv
    if (split := split_of(path.name)) and not (tree.is_folder(path) and _is_root(path)):
        for home in path.parents[:2]:
            tables = [found for found in find_tables(home, split)[0] if is_table(found) or split == "test"]
            if any(split_of(found.name) == split for found in tables):
                return home, None, path
    return (unwrap(path), None, None) if tree.is_folder(path) else (path.parent, None, path)


def unwrap(root: Path) -> Path:
    """Step through folders that hold nothing but one other folder, as archives and Kaggle's data sets often do."""
    for _ in range(tree.DEPTH):
        inside, files = children(root, GLANCE), tree.entries(root, GLANCE)[1]
        if len(inside) != 1 or not tree.is_folder(inside[0]) or split_of(inside[0].name):
            break
        if any(is_table(Path(name)) or tree.is_picture(root, name) for name in files):
            break
        root = inside[0]
    return root


def kind(place: Path) -> Kind | None:
    """What `place` holds, if it holds pictures."""
    if not tree.is_folder(place):
        if place.suffix.lower() in hdf5.SUFFIXES:
            return Kind.HDF5
        return _packed_kind(place.name) or (Kind.IMAGES if tree.is_picture(place.parent, place.name) else None)
    for folder, files in glances(place):
        if first := next((name for name in files if tree.is_picture(folder, name)), None):
            return Kind.DICOM if first.lower().endswith((".dcm", ".dicom")) else Kind.IMAGES
        if folder == place and Kind.TFRECORDS in map(_packed_kind, files):
            return Kind.TFRECORDS
    return None


def glances(place: Path) -> Iterator[tuple[Path, list[str]]]:
    """A few of the folders at and under `place`, each with some of its files."""
    pending = [place]
    for folder in pending:
        folders, files = tree.entries(folder, GLANCE)
        yield folder, files
        if len(pending) < 20:
            pending += [folder / name for name in folders[:4]]


def named_for(root: Path, split: str) -> list[Path]:
    """The folders, archives and record files that are called as the pictures of a split are."""
    top = [path for path in children(root) if not holds_labels(path.name)]
    found = [path for path in top if split_of(path.name) == split]
    if len(top) <= 20:  # more than that are class folders
        for folder in (path for path in top if not split_of(path.name) and tree.is_folder(path)):
            found += [path for path in children(folder, GLANCE) if split_of(path.name) == split]
    return [path for path in found if not holds_labels(path.name)]


def find_images(root: Path, split: str, notes: list[str]) -> Path | None:
    """The best place for the pictures of a split: train/, train_images/, jpeg/train/, tfrecords/, train.bson."""
    found = named_for(root, split)
    shard_folders = [path.parent for path in found if _packed_kind(path.name) is Kind.TFRECORDS]
    return _best(root, [path for path in found if _packed_kind(path.name) is not Kind.TFRECORDS] + shard_folders, notes)


def is_a_class(root: Path, split: str) -> bool:
    """Whether the folders named like a split, such as "freight train" or "test tube", are classes among others."""
    folders = [root / name for name in tree.entries(root)[0]]

    def is_flat(folder: Path) -> bool:
        return not tree.entries(folder, GLANCE)[0] and kind(folder) in (Kind.IMAGES, Kind.DICOM)

    alike = [folder for folder in folders if split_of(folder.name) == split]
    if not alike or not all(is_flat(folder) and not find_masks(root, folder) for folder in alike):
        return False
    return any(is_flat(folder) for folder in folders if not split_of(folder.name))


def unsplit_images(root: Path, notes: list[str]) -> Path:
    """The place for pictures that are not sorted by split: images/, a single record file, or `root` itself."""
    top = [path for path in children(root) if not split_of(path.name) and not holds_labels(path.name)]
    named = [path for path in top if _IMAGES & set(table.words(path.name))]
    packed = [path for path in top if path.suffix.lower() in (".bson", ".npy", ".zip")]
    others = [path for path in top if path not in named and tree.is_folder(path)]
    if len(named) == 1 and not any(map(kind, others[:3])):
        return _best(root, named, notes) or root
    return root if kind(root) else _best(root, packed, notes) or root


def counterpart(root: Path, place: Path, split: str, notes: list[str]) -> Path | None:
    """The pictures of another split, in the same form as those at `place`: jpeg/train gives jpeg/test."""
    if place.is_relative_to(root) and place != root:
        name = str(place.relative_to(root))
        for spelling in sorted(_SPLITS[split]):
            twin = root / name.replace("train", spelling).replace("Train", spelling.title())
            if twin != place and (tree.exists(twin) or glob.glob(str(twin))):
                return twin
    if place.is_dir() and kind(place) is Kind.TFRECORDS and split_of(shards(place, split)[0].name) == split:
        return place
    return find_images(root, split, notes)


def shards(place: Path, split: str) -> list[Path]:
    """The TFRecord files of a split, from a folder, a pattern or a single file."""
    if not place.is_dir():
        return [place] if tree.exists(place) else sorted(map(Path, glob.glob(str(place))))
    names = sorted((name for name in tree.entries(place)[1] if _packed_kind(name) is Kind.TFRECORDS), key=table.natural)
    chosen = [name for name in names if split_of(name) == split] or [name for name in names if not split_of(name)]
    return [place / name for name in chosen or names]


def find_tables(root: Path, split: str) -> tuple[list[Path], bool]:
    """The tables that may label a split, and whether their names say that they do."""
    tables = [root / name for name in tree.entries(root)[1] if is_table(Path(name)) and not _is_sample(name)]
    named = [path for path in tables if split_of(path.name) == split]
    plain = [path for path in tables if not split_of(path.name) and split == "train"]
    filler = _SPLITS[split] | {"csv", "tsv", "gz", "zip"}
    for allowed in (filler, filler | {"labels", "label", "solution", "data"}):
        exact = [path for path in named or plain if set(table.words(path.name)) <= allowed]
        if exact and (named or any("labels" in table.words(path.name) for path in exact)):
            return exact, True
    if named or plain:
        return named or plain, bool(named)
    # Parquet holds pixels and features as often as labels. Numbered files are shards of those, or one for each row.
    files = [root / name for name in tree.entries(root)[1] if _is_parquet(name) and not _is_numbered(name)]
    labels = [path for path in files if split == "train" and holds_labels(path.name) and not split_of(path.name)]
    return [path for path in files if split_of(path.name) == split] + labels, False


def find_label_arrays(place: Path) -> list[Path]:
    """y_train.npy or train_labels.npy, beside the images' array."""
    near = [path for path in children(place.parent) if path.suffix == ".npy" and path != place]
    return [path for path in near if holds_labels(path.name) and split_of(path.name) == split_of(place.name)]


def find_sample(root: Path) -> Path | None:
    samples = [root / name for name in tree.entries(root)[1] if _is_sample(name)]
    return next(filter(is_table, samples), None) or next((path for path in samples if _is_parquet(path.name)), None)


def find_masks(root: Path, place: Path) -> Path | None:
    """Masks lie beside the images (masks/, masks.zip, train_masks/) or one level up (masks/train/)."""
    if place == root or not place.is_relative_to(root):
        return None
    near = [path for path in children(place.parent) if holds_labels(path.name)]
    if place.parent != root:
        near += [path / place.name for path in children(place.parent.parent) if holds_labels(path.name)]
    near = [path for path in near if split_of(path.name) in (None, split_of(place.name)) and tree.is_folder(path)]
    return next(filter(kind, near), None)


def descend(place: Path) -> Path:
    """train/ may hold images/ beside masks/."""
    if tree.is_folder(place):
        inside = children(place, GLANCE)
        named = [path for path in inside if not holds_labels(path.name)]
        if len(named) == 1 < len(inside) and _IMAGES & set(table.words(named[0].name)):
            return named[0]
    return place


def spans_folders(rows: pd.DataFrame, root: Path, place: Path) -> bool:
    """Whether the ids are paths from the root, into other folders than `place` too."""
    for name in rows.columns:
        if len(rows) and "/" in rows[name].iloc[0].replace("\\", "/"):
            tops = {cell.replace("\\", "/").removeprefix("./").partition("/")[0] for cell in rows[name]}
            if tops <= set(tree.entries(root)[0]) and tops != {short(place, root).partition("/")[0]}:
                return True
    return False


def short(path: Path, root: Path) -> str:
    """A path as messages show it."""
    return path.relative_to(root).as_posix() if path.is_relative_to(root) and path != root else str(path)


def only(root: Path, places: list[Path]) -> Path | None:
    """The one place, or else the question which it is to be."""
    if len(places) > 1:
        names = table.listed(short(place, root) for place in places)
        is_test = split_of(places[0].name) == "test"
        choice = f'test="{places[0]}"' if is_test else f'images="{short(places[0], root)}"'
        question = Several(f"{root} has images in several places: {names}.\nChoose one: {choice}.")
        question.places = places
        raise question
    return places[0] if places else None


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def _is_numbered(name: str) -> bool:
    return any(map(str.isdigit, name))


def _is_root(folder: Path) -> bool:
    return any(is_table(Path(name)) for name in tree.entries(folder, GLANCE)[1])


def _is_sample(name: str) -> bool:
    return "submission" in name.lower() and ("sample" in name.lower() or "example" in name.lower())


def _packed_kind(name: str) -> Kind | None:
    name = name.lower()
    if name.endswith(tfrecord.SUFFIXES) or ".tfrecord-" in name:
        return Kind.TFRECORDS
    return {".bson": Kind.BSON, ".npy": Kind.ARRAYS}.get(Path(name).suffix)


def _best(root: Path, places: list[Path], notes: list[str]) -> Path | None:
    """Prefer what is quickest to read, then the plainest name: train.bson before train_example.bson."""
    numbered = {place for place in places if _packed_kind(place.name) is Kind.ARRAYS and _is_numbered(place.name)}
    for_rows = numbered if len(numbered) > MANY else set()  # each is one picture, not a data set
    kinds = {place: found for place in places if place not in for_rows and (found := kind(place))}
    usual = _IMAGES.union(*_SPLITS.values(), {"bson", "npy", "zip", "x"})
    rank = {
        place: (list(Kind).index(found), not set(table.words(place.name)) <= usual, place.suffix == ".zip")
        for place, found in kinds.items()
    }
    best = only(root, [place for place in rank if rank[place] == min(rank.values())])
    if best and len(kinds) > 1:
        others = table.listed(f"{short(place, root)} ({kinds[place].value})" for place in kinds if place != best)
        notes.append(f"Using {short(best, root)} ({kinds[best].value}), not {others}. Set images= to choose.")
    return best
