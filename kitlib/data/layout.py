"""Where the tables, images and masks of a data set lie, judged by names and a glance into the top folders."""

import enum
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import tree
from kitlib.data.formats import HDF5_SUFFIXES, TFRECORD_SUFFIXES
from kitlib.data.tables import SUFFIXES, listed, natural, words

GLANCE = 200  # entries looked at to tell what a folder holds
DOCUMENTS = (".json", ".jsonl", ".txt", ".xml", ".xlsx", ".md")
_SPLITS = {"train": {"train", "training"}, "val": {"val", "valid", "validation"}, "test": {"test", "testing"}}
_IMAGES = {"images", "image", "img", "imgs", "jpeg", "jpg", "png", "pictures", "photos"}
_LABELS = {"mask", "masks", "segmentations", "gt", "truth", "label", "labels", "annotation", "annotations"}
_FOR_TABLES = ("annot", "meta", "label", "csv")  # how the names of such folders begin


class Format(enum.IntEnum):
    """What a place holds, in order of preference."""

    IMAGES = 1
    DICOM = 2
    TFRECORDS = 3
    BSON = 4
    ARRAY = 5  # one for all rows
    # Embeddings, predictions and weights are kept in these two as well, so they count only where no images are.
    ARRAY_FILES = 6
    HDF5 = 7


class LayoutError(UserError):
    """No reading fits the files, or several do. The reader adds the files and a template to the message."""


def split_of(name: str) -> str | None:
    found = [split for split, spellings in _SPLITS.items() if spellings & set(words(name))]
    return found[0] if len(found) == 1 else None


def is_training(place: Path, root: Path) -> bool:
    return place.is_relative_to(root) and "train" in map(split_of, place.relative_to(root).parts)


def is_table(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def holds_labels(name: str) -> bool:
    spelled = set(words(name))
    return bool(_LABELS & spelled) or {"y", "npy"} <= spelled


def short(path: Path, root: Path) -> str:
    """A path as messages show it."""
    return path.relative_to(root).as_posix() if path.is_relative_to(root) and path != root else str(path)


def is_sample(name: str) -> bool:
    name = name.lower()
    return "submission" in name and ("sample" in name or "example" in name)


def _packed_format(name: str) -> Format | None:
    """Of a file that holds many images."""
    name = name.lower()
    if name.endswith(TFRECORD_SUFFIXES) or ".tfrecord-" in name:
        return Format.TFRECORDS
    if name.endswith(HDF5_SUFFIXES):
        return Format.HDF5
    return {".bson": Format.BSON, ".npy": Format.ARRAY}.get(Path(name).suffix)


def resolve(location: Location, setting: str, *homes: Path) -> Path:
    """A path from one of `homes`, or else from the working folder. TFRecord shards may be a pattern."""
    paths = [Path(os.path.abspath(home / Path(location).expanduser())) for home in (*homes, Path())]
    for path in paths:
        if tree.exists(path) or (_packed_format(path.name) is Format.TFRECORDS and glob.glob(str(path))):
            return path
    raise UserError(f"{setting}={brief(str(location))!r} does not exist.\nCheck the path: {paths[0]} was tried.")


def homes(data: Location) -> tuple[Path, Path]:
    """Where a relative `labels` or `images` begins. The two differ if the data is wrapped in another folder."""
    return start(data, "data")[0], resolve(data, "data")


def lies_in_data(data: Location, path: Location) -> bool:
    """Whether a relative `labels` or `images` is found in the data, which comes before the working folder."""
    return tree.exists(Path(data)) and not os.path.isabs(path) and any(tree.exists(home / path) for home in homes(data))


def start(location: Location, setting: str) -> tuple[Path, Path | None, Path | None]:
    """The data set's root, and the table or the images if the path names one of them."""
    path = resolve(location, setting)
    is_folder, split = tree.is_folder(path), split_of(path.name)
    if not is_folder and not format_of(path):  # a table: more.csv goes with more/ or more_images/
        twins = [near for near in children(path.parent) if set(words(near.stem)) - _IMAGES == set(words(path.stem))]
        return path.parent, path, twins[0] if len(twins) == 1 and not split else None
    if split and not (is_folder and any(map(is_table, tree.entries(path, GLANCE)[1]))):
        for home in path.parents[:2]:  # train/ and jpeg/train/ belong to the folder that holds train.csv
            if any(split_of(table.name) == split for table in find_tables(home, split)[0]):
                return home, None, path
    if not is_folder:
        return path.parent, None, path
    # Archives and Kaggle's data sets are often wrapped in folders that hold nothing else.
    for _ in range(tree.DEPTH):
        inside, files = children(path, GLANCE), tree.entries(path, GLANCE)[1]
        has_data = any(is_table(name) or tree.is_image(path, name) for name in files)
        if has_data or len(inside) != 1 or not tree.is_folder(inside[0]) or split_of(inside[0].name):
            break
        path = inside[0]
    return path, None, None


def children(folder: Path, limit: int | None = None) -> list[Path]:
    """The folders, zip files and files of many images in `folder`."""
    folders, files = tree.entries(folder, limit)
    packed = [name for name in files if name.lower().endswith(".zip") or _packed_format(name)]
    return [folder / name for name in folders + packed if not is_table(name)]


def glances(place: Path) -> Iterator[tuple[Path, list[str]]]:
    """A few of the folders at and under `place`, each with some of its files."""
    pending = [place]
    for folder in pending:
        folders, files = tree.entries(folder, GLANCE)
        yield folder, files
        if len(pending) < 20:
            pending += [folder / name for name in folders[:4]]


def format_of(place: Path) -> Format | None:
    """None unless `place` holds images."""
    if not tree.is_folder(place):
        is_image = tree.exists(place) and tree.is_image(place.parent, place.name)
        return _packed_format(place.name) or (Format.IMAGES if is_image else None)
    arrays = None
    for folder, files in glances(place):
        first = next((name for name in files if tree.is_image(folder, name)), None)
        if first:
            return Format.DICOM if first.lower().endswith((".dcm", ".dicom")) else Format.IMAGES
        if folder == place and Format.TFRECORDS in map(_packed_format, files):
            return Format.TFRECORDS
        if any(name.lower().endswith(tree.ARRAY_SUFFIXES) for name in files):
            arrays = Format.ARRAY_FILES
    return arrays


def shards(place: Path, split: str) -> list[Path]:
    """The TFRecord files of a split, from a folder, a pattern or a single file."""
    if not place.is_dir():
        return [place] if tree.exists(place) else sorted(map(Path, glob.glob(str(place))))
    names = sorted((name for name in tree.entries(place)[1] if _packed_format(name) is Format.TFRECORDS), key=natural)
    chosen = [name for name in names if split_of(name) == split] or [name for name in names if not split_of(name)]
    return [place / name for name in chosen or names]


def named_for(root: Path, split: str) -> list[Path]:
    """The folders, archives and record files that are called as the images of a split are."""
    top = [path for path in children(root) if not holds_labels(path.name)]
    found = [path for path in top if split_of(path.name) == split]
    if len(top) <= 20:  # more than that are class folders
        for folder in top:
            if not split_of(folder.name) and tree.is_folder(folder):
                found += [path for path in children(folder, GLANCE) if split_of(path.name) == split]
    return [path for path in found if not holds_labels(path.name)]


def find_images(root: Path, split: str) -> Path:
    """The best place for a split's images: train/, jpeg/train/, train.bson, or else images/, one file, or `root`."""
    named = named_for(root, split)
    place = _best(root, named, Format.ARRAY)
    if place:
        return place
    unsplit = [path for path in children(root) if not split_of(path.name) and not holds_labels(path.name)]
    folders = [path for path in unsplit if tree.is_folder(path)][:4]
    folders = [path for path in folders if format_of(path) in (Format.IMAGES, Format.DICOM)]
    if len(folders) == 1 and _IMAGES & set(words(folders[0].name)):  # beside others, "images" would be a class
        return folders[0]
    loose = any(tree.is_image(root, name) for name in tree.entries(root, GLANCE)[1])
    has_array_files = not named and sum(path.suffix == ".npy" for path in unsplit) > 2  # one for each row
    if folders or loose or has_array_files:
        return root
    return _best(root, named) or _best(root, [path for path in unsplit if not tree.is_folder(path)]) or root


def counterpart(root: Path, place: Path, split: str) -> Path | None:
    """The images of another split, in the same form as those at `place`: jpeg/train gives jpeg/test."""
    if place.is_relative_to(root) and place != root:
        name = str(place.relative_to(root))
        for spelling in sorted(_SPLITS[split]):
            twin = root / name.replace("train", spelling).replace("Train", spelling.title())
            if twin != place and (tree.exists(twin) or glob.glob(str(twin))):
                return twin
    has_shards = place.is_dir() and format_of(place) is Format.TFRECORDS
    may_be_arrays = is_training(place, root) and (split == "test" or format_of(place) is Format.ARRAY_FILES)
    named = (named_for(place, split) if has_shards else []) or named_for(root, split)
    return _best(root, named, Format.HDF5 if may_be_arrays else Format.ARRAY)


def _best(root: Path, places: list[Path], worst: Format = Format.HDF5) -> Path | None:
    """Prefer what is quickest to read, then the plainest name: train.bson before train_example.bson."""
    usual = _IMAGES.union(*_SPLITS.values(), {"bson", "npy", "zip", "x"})
    ranks = {}
    for place in places:
        format = format_of(place)
        if format is Format.TFRECORDS and not tree.is_folder(place):
            place = place.parent  # with the other shards
        if format and format <= worst:
            ranks[place] = format, not set(words(place.name)) <= usual, place.suffix == ".zip"
    best = [place for place in ranks if ranks[place] == min(ranks.values())]
    if len(best) > 1:
        names = listed(short(place, root) for place in best)
        choice = f'test="{best[0]}"' if split_of(best[0].name) == "test" else f'images="{short(best[0], root)}"'
        raise LayoutError(f"{root} has images in several places: {names}.\nChoose one: {choice}.")
    return best[0] if best else None


def descend(place: Path) -> Path:
    """train/ may hold images/ beside masks/."""
    inside = children(place, GLANCE) if tree.is_folder(place) else []
    named = [path for path in inside if not holds_labels(path.name)]
    return named[0] if len(named) == 1 < len(inside) and _IMAGES & set(words(named[0].name)) else place


def find_masks(root: Path, place: Path) -> Path | None:
    """A folder of masks beside the images (masks/, masks.zip, train_masks/) or one level up (masks/train/)."""
    if place == root or not place.is_relative_to(root):
        return None
    near = [path for path in children(place.parent) if holds_labels(path.name)]
    if place.parent != root:
        near += [path / place.name for path in children(place.parent.parent) if holds_labels(path.name)]
    near = [path for path in near if split_of(path.name) in (None, split_of(place.name)) and tree.is_folder(path)]
    return next((path for path in near if format_of(path) in (Format.IMAGES, Format.DICOM)), None)


def find_tables(root: Path, split: str) -> tuple[list[Path], bool]:
    """The tables that may label a split, and whether their names say that they do."""
    names = [name for name in tree.entries(root)[1] if not is_sample(name)]
    tables = [root / name for name in names if is_table(name)]
    named = [path for path in tables if split_of(path.name) == split]
    plain = [path for path in tables if not split_of(path.name) and split == "train"]
    filler = _SPLITS[split] | {"csv", "tsv", "gz", "zip"}
    for allowed in filler, filler | {"labels", "label", "solution", "data"}:  # train.csv before train_labels.csv
        exact = [path for path in named or plain if set(words(path.name)) <= allowed]
        if exact and (named or any("labels" in words(path.name) for path in exact)):
            return exact, True
    return named or plain or [root / name for name in names if name == f"{split}.parquet"], bool(named)


def files_near(root: Path, place: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The files that may describe the images at `place`: in the root, with the images, or in a folder such as meta/."""
    folders = [folder for folder in (root, place.parent, place) if folder.is_relative_to(root)]
    folders += [folder for folder in children(root, GLANCE) if folder.name.lower().startswith(_FOR_TABLES)]
    if tree.is_folder(place):  # each of a few part folders may have its own
        folders += [folder for folder in children(place, GLANCE)[:4] if not split_of(folder.name)]
    found = []
    for folder in filter(tree.is_folder, dict.fromkeys(folders)):
        names = [name for name in tree.entries(folder)[1] if name.lower().endswith(suffixes) and not is_sample(name)]
        if len(names) <= 10:  # more are a file for each image
            found += [folder / name for name in names]
    return found


def find_sample(root: Path) -> Path | None:
    names = filter(is_sample, tree.entries(root)[1])
    return next((root / name for name in names if is_table(name) or name.endswith(".parquet")), None)
