"""Where the tables, images and masks of a data set lie, judged by names and a glance into the top folders."""

import enum
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import tree
from kitlib.data.formats import arrays, tfrecord
from kitlib.data.tables import SUFFIXES, listed, natural, words

GLANCE = 200  # entries looked at to tell what a folder holds
MANY = 10  # more files of a kind in one folder are a file for each row
DOCUMENTS = (".json", ".jsonl", ".txt", ".xml")
SPREADSHEETS = (".xlsx", ".xls", ".ods")
ARCHIVES = (".7z", ".rar", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")  # that cannot be read in place
_SPLITS = {"train": {"train", "training"}, "val": {"val", "valid", "validation"}, "test": {"test", "testing"}}
_IMAGES = {"images", "image", "img", "imgs", "jpeg", "jpg", "png", "pictures", "photos"}
_LABELS = {"mask", "masks", "segmentations", "gt", "truth", "groundtruth", "groundtruths"}
_LABELS |= {"label", "labels", "annotation", "annotations"}
_DESCRIBING = {"meta", "metadata", "data", "dataset", "instances", "list"}

TEMPLATE = """\
import numpy as np
import pandas as pd
from PIL import Image

import kitlib as kit

class MyData(kit.Competition):  # keep only what you need
    target = "label"

    def table(self, split):  # a row for each example; split is "train" or "test"
        return pd.read_csv(self.folder / f"{split}.csv", dtype={"id": str})

    def load(self, row, split):  # the pixels of one row
        return np.array(Image.open(self.folder / split / f"{row.id}.png").convert("RGB"))"""


class Kind(enum.Enum):
    """What a place holds, in order of preference. The values are for messages."""

    IMAGES = "image files"
    DICOM = "DICOM files"
    TFRECORDS = "TFRecords"
    BSON = "BSON"
    ARRAYS = "NumPy arrays"
    HDF5 = "HDF5"


PACKED = (Kind.TFRECORDS, Kind.BSON, Kind.ARRAYS, Kind.HDF5)  # many images in one file


class LayoutError(UserError):
    """No reading fits the files, or several do. The reader adds `advice` to the message."""


class SeveralPlaces(LayoutError):
    places: list[Path]


# Names


def split_of(name: str) -> str | None:
    found = [split for split, spellings in _SPLITS.items() if spellings & set(words(name))]
    return found[0] if len(found) == 1 else None


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def is_array(name: str) -> bool:
    return name.lower().endswith(tree.ARRAY_SUFFIXES)


def holds_labels(name: str) -> bool:
    spelled = set(words(name))
    return bool(_LABELS & spelled) or {"y", "npy"} <= spelled


def short(path: Path, root: Path) -> str:
    """A path as messages show it."""
    return path.relative_to(root).as_posix() if path.is_relative_to(root) and path != root else str(path)


def _describes(name: str) -> bool:
    return holds_labels(name) or bool(_DESCRIBING & set(words(name)))


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def _is_numbered(name: str) -> bool:
    return any(map(str.isdigit, name))


def _is_sample(name: str) -> bool:
    name = name.lower()
    return "submission" in name and ("sample" in name or "example" in name)


def _packed_kind(name: str) -> Kind | None:
    name = name.lower()
    if name.endswith(tfrecord.SUFFIXES) or ".tfrecord-" in name:
        return Kind.TFRECORDS
    return {".bson": Kind.BSON, ".npy": Kind.ARRAYS}.get(Path(name).suffix)


# The paths that the user gives


def resolve(location: Location, setting: str, *homes: Path) -> Path:
    """A path from one of `homes`, or else from the working folder. TFRecord shards may be a pattern."""
    paths = [Path(os.path.abspath(home / Path(location).expanduser())) for home in (*homes, Path())]
    for path in paths:
        if tree.exists(path) or (_packed_kind(path.name) is Kind.TFRECORDS and glob.glob(str(path))):
            return path
    near = next(folder for folder in paths[0].parents if tree.is_folder(folder))
    holds = listed([name for names in tree.entries(near, GLANCE) for name in names], 12) or "nothing"
    raise UserError(f"{setting}={brief(str(location))!r} does not exist.\nCheck the path: {near} holds {holds}.")


def homes(data: Location) -> tuple[Path, Path]:
    """Where a relative `labels` or `images` begins. The two differ if the data is wrapped in another folder."""
    return start(data, "data")[0], resolve(data, "data")


def lies_in_data(data: Location, path: Location) -> bool:
    """Whether a relative `labels` or `images` is found in the data, which comes before the working folder."""
    try:
        return not os.path.isabs(path) and any(tree.exists(home / path) for home in homes(data))
    except UserError:  # it is reported when the data is read
        return False


def start(location: Location, setting: str) -> tuple[Path, Path | None, Path | None]:
    """The data set's root, and the table or the images if the path names one of them."""
    path = resolve(location, setting)
    is_folder, split = tree.is_folder(path), split_of(path.name)
    if not is_folder and not kind(path):  # more.csv goes with more/ or more_images/
        twins = [near for near in children(path.parent) if set(words(near.stem)) - _IMAGES == set(words(path.stem))]
        return path.parent, path, twins[0] if len(twins) == 1 and not split else None
    if split and not (is_folder and any(is_table(Path(name)) for name in tree.entries(path, GLANCE)[1])):
        for home in path.parents[:2]:  # train/ and jpeg/train/ belong to the folder that holds train.csv
            tables = [found for found in find_tables(home, split)[0] if is_table(found) or split == "test"]
            if any(split_of(found.name) == split for found in tables):
                return home, None, path
    return (_unwrap(path), None, None) if is_folder else (path.parent, None, path)


def _unwrap(root: Path) -> Path:
    """Step through folders that hold nothing but one other folder, as archives and Kaggle's data sets often do."""
    for _ in range(tree.DEPTH):
        inside, files = children(root, GLANCE), tree.entries(root, GLANCE)[1]
        if len(inside) != 1 or not tree.is_folder(inside[0]) or split_of(inside[0].name):
            break
        if any(is_table(Path(name)) or tree.is_image(root, name) for name in files):
            break
        root = inside[0]
    return root


# What a place holds


def children(folder: Path, limit: int | None = None) -> list[Path]:
    """The folders, archives and record files in `folder`."""
    folders, files = tree.entries(folder, limit)
    packed = [name for name in files if name.lower().endswith(".zip") or _packed_kind(name)]
    return [folder / name for name in folders + packed if not is_table(Path(name))]


def glances(place: Path) -> Iterator[tuple[Path, list[str]]]:
    """A few of the folders at and under `place`, each with some of its files."""
    pending = [place]
    for folder in pending:
        folders, files = tree.entries(folder, GLANCE)
        yield folder, files
        if len(pending) < 20:
            pending += [folder / name for name in folders[:4]]


def kind(place: Path) -> Kind | None:
    """What `place` holds, if it holds images."""
    if not tree.is_folder(place):
        if place.suffix.lower() in arrays.HDF5_SUFFIXES:
            return Kind.HDF5
        return _packed_kind(place.name) or (Kind.IMAGES if tree.is_image(place.parent, place.name) else None)
    for folder, files in glances(place):
        first = next((name for name in files if tree.is_image(folder, name)), None)
        if first:
            return Kind.DICOM if first.lower().endswith((".dcm", ".dicom")) else Kind.IMAGES
        if folder == place and Kind.TFRECORDS in map(_packed_kind, files):
            return Kind.TFRECORDS
    return None


def holds_arrays(place: Path) -> bool:
    return tree.is_folder(place) and any(any(map(is_array, files)) for _, files in glances(place))


def shards(place: Path, split: str) -> list[Path]:
    """The TFRecord files of a split, from a folder, a pattern or a single file."""
    if not place.is_dir():
        return [place] if tree.exists(place) else sorted(map(Path, glob.glob(str(place))))
    names = sorted((name for name in tree.entries(place)[1] if _packed_kind(name) is Kind.TFRECORDS), key=natural)
    chosen = [name for name in names if split_of(name) == split] or [name for name in names if not split_of(name)]
    return [place / name for name in chosen or names]


# Images and masks


def named_for(root: Path, split: str) -> list[Path]:
    """The folders, archives and record files that are called as the images of a split are."""
    top = [path for path in children(root) if not holds_labels(path.name)]
    found = [path for path in top if split_of(path.name) == split]
    if len(top) <= 20:  # more than that are class folders
        for folder in top:
            if not split_of(folder.name) and tree.is_folder(folder):
                found += [path for path in children(folder, GLANCE) if split_of(path.name) == split]
    return [path for path in found if not holds_labels(path.name)]


def find_images(root: Path, split: str, notes: list[str] | None = None) -> Path | None:
    """The best place for the images of a split: train/, train_images/, jpeg/train/, tfrecords/, train.bson."""
    places = [path.parent if _packed_kind(path.name) is Kind.TFRECORDS else path for path in named_for(root, split)]
    return _best(root, places, notes)


def unsplit_images(root: Path, notes: list[str] | None = None) -> Path:
    """The place for images that are not sorted by split: images/, a single record file, or `root` itself."""
    top = [path for path in children(root) if not split_of(path.name) and not holds_labels(path.name)]
    named = [path for path in top if _IMAGES & set(words(path.name))]
    packed = [path for path in top if path.suffix.lower() in (".bson", ".npy", ".zip")]
    others = [path for path in top if path not in named and tree.is_folder(path)]
    if len(named) == 1 and not any(map(kind, others[:3])):
        return _best(root, named, notes) or root
    return root if kind(root) else _best(root, packed, notes) or root


def find_arrays(root: Path, split: str, shared: bool = True) -> Path | None:
    """A folder of arrays or an HDF5 file that is named for the split, or else, if `shared`, one for all splits.

    Embeddings, predictions and weights are kept in the same formats, so look for these only where no images are.
    """
    files = [root / name for name in tree.entries(root)[1] if name.lower().endswith(arrays.HDF5_SUFFIXES)]
    files = [path for path in files if not holds_labels(path.name)]
    places = [place for place in named_for(root, split) if holds_arrays(place)]
    places += [path for path in files if split_of(path.name) == split]
    if shared and not places and not any(map(holds_arrays, children(root, GLANCE))):
        places = [path for path in files if not split_of(path.name)]
    return _only(root, places)


def counterpart(root: Path, place: Path, split: str) -> Path | None:
    """The images of another split, in the same form as those at `place`: jpeg/train gives jpeg/test."""
    if place.is_relative_to(root) and place != root:
        name = str(place.relative_to(root))
        for spelling in sorted(_SPLITS[split]):
            twin = root / name.replace("train", spelling).replace("Train", spelling.title())
            if twin != place and (tree.exists(twin) or glob.glob(str(twin))):
                return twin
    if place.is_dir() and kind(place) is Kind.TFRECORDS and split_of(shards(place, split)[0].name) == split:
        return place
    return find_images(root, split)


def is_a_class(root: Path, split: str) -> bool:
    """Whether the folders named like a split, such as "freight train" or "test tube", are classes among others."""
    folders = [root / name for name in tree.entries(root)[0]]

    def is_flat(folder: Path) -> bool:
        return not tree.entries(folder, GLANCE)[0] and kind(folder) in (Kind.IMAGES, Kind.DICOM)

    alike = [folder for folder in folders if split_of(folder.name) == split]
    if not alike or not all(is_flat(folder) and not find_masks(root, folder) for folder in alike):
        return False
    return any(is_flat(folder) for folder in folders if not split_of(folder.name))


def descend(place: Path) -> Path:
    """train/ may hold images/ beside masks/."""
    if tree.is_folder(place):
        inside = children(place, GLANCE)
        named = [path for path in inside if not holds_labels(path.name)]
        if len(named) == 1 < len(inside) and _IMAGES & set(words(named[0].name)):
            return named[0]
    return place


def find_masks(root: Path, place: Path) -> Path | None:
    """A folder of masks beside the images (masks/, masks.zip, train_masks/) or one level up (masks/train/)."""
    if place == root or not place.is_relative_to(root):
        return None
    near = [path for path in children(place.parent) if holds_labels(path.name)]
    if place.parent != root:
        near += [path / place.name for path in children(place.parent.parent) if holds_labels(path.name)]
    near = [path for path in near if split_of(path.name) in (None, split_of(place.name)) and tree.is_folder(path)]
    return next(filter(kind, near), None)


def _best(root: Path, places: list[Path], notes: list[str] | None) -> Path | None:
    """Prefer what is quickest to read, then the plainest name: train.bson before train_example.bson."""
    numbered = {place for place in places if _packed_kind(place.name) is Kind.ARRAYS and _is_numbered(place.name)}
    if len(numbered) > MANY:  # each is one image, not a data set
        places = [place for place in places if place not in numbered]
    kinds = {place: found for place in dict.fromkeys(places) if (found := kind(place))}
    usual = _IMAGES.union(*_SPLITS.values(), {"bson", "npy", "zip", "x"})
    rank = {
        place: (list(Kind).index(found), not set(words(place.name)) <= usual, place.suffix == ".zip")
        for place, found in kinds.items()
    }
    best = _only(root, [place for place in rank if rank[place] == min(rank.values())])
    if best and len(kinds) > 1 and notes is not None:
        others = listed(f"{short(place, root)} ({kinds[place].value})" for place in kinds if place != best)
        notes.append(f"Using {short(best, root)} ({kinds[best].value}), not {others}. Set images= to choose.")
    return best


def _only(root: Path, places: list[Path]) -> Path | None:
    """The one place, or else the question which it is to be."""
    if len(places) > 1:
        names = listed(short(place, root) for place in places)
        is_test = split_of(places[0].name) == "test"
        choice = f'test="{places[0]}"' if is_test else f'images="{short(places[0], root)}"'
        question = SeveralPlaces(f"{root} has images in several places: {names}.\nChoose one: {choice}.")
        question.places = places
        raise question
    return places[0] if places else None


# Tables and other documents


def find_tables(root: Path, split: str) -> tuple[list[Path], bool]:
    """The tables that may label a split, and whether their names say that they do."""
    tables = _tables_in(root)
    named = [path for path in tables if split_of(path.name) == split]
    plain = [path for path in tables if not split_of(path.name) and split == "train"]
    filler = _SPLITS[split] | {"csv", "tsv", "gz", "zip"}
    for allowed in (filler, filler | {"labels", "label", "solution", "data"}):
        exact = [path for path in named or plain if set(words(path.name)) <= allowed]
        if exact and (named or any("labels" in words(path.name) for path in exact)):
            return exact, True
    if named or plain:
        return named or plain, bool(named)
    # Parquet holds pixels and features as often as labels. Numbered files are shards of those, or one for each row.
    files = [root / name for name in tree.entries(root)[1] if _is_parquet(name) and not _is_numbered(name)]
    labels = [path for path in files if split == "train" and holds_labels(path.name) and not split_of(path.name)]
    return [path for path in files if split_of(path.name) == split] + labels, False


def inner_tables(root: Path, place: Path, split: str) -> list[Path]:
    """The tables below the root that may label the images at `place`: train/_classes.csv, annotations/train.csv."""
    folders = [folder for folder in (place, place.parent) if folder != root and folder.is_relative_to(root)]
    found = []
    for folder in dict.fromkeys([*folders, *_describing_folders(root)]):
        tables = _tables_in(folder) if tree.is_folder(folder) else []
        if len(tables) <= MANY:
            found += [path for path in tables if split_of(path.name) in (None, split)]
    return found


def find_documents(root: Path, place: Path) -> list[Path]:
    """JSON, text, XML and spreadsheet files that are named as labels are, in the root or with the training images."""
    found = []
    for folder in dict.fromkeys([root, place, *named_for(root, "train"), *_describing_folders(root)]):
        files = tree.entries(folder, GLANCE)[1] if tree.is_folder(folder) else []
        names = [name for name in files if name.lower().endswith(DOCUMENTS + SPREADSHEETS)]
        own = [name for name in names if split_of(name) == "train" or "train" in words(name)]
        own += [name for name in names if _describes(name) and not split_of(name) and name not in own]
        if len(own) <= MANY:
            found += [folder / name for name in own]
    return found


def find_label_arrays(place: Path) -> list[Path]:
    """y_train.npy or train_labels.npy, beside the images' array."""
    near = [path for path in children(place.parent) if path.suffix == ".npy" and path != place]
    return [path for path in near if holds_labels(path.name) and split_of(path.name) == split_of(place.name)]


def find_samples(root: Path) -> list[Path]:
    """The files that are called as a sample submission is, whether or not they can be read."""
    return [root / name for name in tree.entries(root)[1] if _is_sample(name)]


def find_sample(root: Path) -> Path | None:
    samples = find_samples(root)
    return next(filter(is_table, samples), None) or next((path for path in samples if _is_parquet(path.name)), None)


def _tables_in(folder: Path) -> list[Path]:
    names = [name for name in tree.entries(folder)[1] if name.lower().endswith(SUFFIXES)]
    return [folder / name for name in names if not _is_sample(name)]


def _describing_folders(root: Path) -> list[Path]:
    """Such as annotations/ and meta/. One that holds images is a class or the masks, and too large to list."""
    named = [folder for folder in children(root, GLANCE) if _describes(folder.name)]
    return [folder for folder in named if tree.is_folder(folder) and not kind(folder)]


# When the reader gives up, or asks


def advice(root: Path) -> str:
    """What `root` holds, and a kit.Competition to start from."""
    folders, files = tree.entries(root, GLANCE)
    if not folders and not files:
        return "No files were found there."
    folders.sort(key=lambda name: (split_of(name) != "train", not split_of(name)))
    lines = ["These files were found:"]
    if files:
        lines.append(f"    {listed(files, 12)}")
    lines += [f"    {_first_files(root, name)}" for name in folders[:8]]
    if len(folders) > 8:
        lines.append("    and more folders")
    archives = [name for name in files if name.lower().endswith(ARCHIVES)]
    if archives:
        archive = next((name for name in archives if split_of(name) == "train"), archives[0])
        lines.append(
            f"Only zip files are read in place. Unpack {brief(archive)} first, in a cell above "
            "(on Kaggle into /kaggle/temp), and give that folder."
        )
    lines.append("For a layout that kitlib does not know, start from this in the recipe (docs/data.md):")
    return "\n".join([*lines, "", TEMPLATE])


def _first_files(root: Path, folder: str) -> str:
    """Inputs are network-backed and may hold millions of files, so this follows one path down."""
    try:
        folders, files = tree.entries(root / folder, GLANCE)
        while folders and not files and folder.count("/") < 2 * tree.DEPTH:
            folder += f"/{folders[0]}"
            folders, files = tree.entries(root / folder, GLANCE)
    except UserError:  # a closed folder must not hide the message that this look is for
        return f"{brief(folder)}/ cannot be read"
    return f"{brief(folder)}/: {listed(files[:3]) or 'no files'}{', ...' if len(files) > 3 else ''}"
