"""Where the tables, images and masks of a data set lie, judged by names and a glance into the top folders."""

import enum
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import tree
from kitlib.data.formats import HDF5_SUFFIXES, TFRECORD_SUFFIXES
from kitlib.data.tables import SUFFIXES, listed, natural, words

GLANCE = 200  # entries looked at to tell what a folder holds
MANY = 10  # more files of a kind in one folder are a file for each row
DOCUMENTS = (".json", ".jsonl", ".txt", ".xml", ".xlsx", ".xls", ".ods")
_SPLITS = {"train": {"train", "training"}, "val": {"val", "valid", "validation"}, "test": {"test", "testing"}}
_IMAGES = {"images", "image", "img", "imgs", "jpeg", "jpg", "png", "pictures", "photos"}
_LABELS = {"mask", "masks", "segmentations", "gt", "truth", "groundtruth", "groundtruths"}
_LABELS |= {"label", "labels", "annotation", "annotations"}
_DESCRIBING = {"meta", "metadata", "data", "dataset", "instances", "list"}


class Format(enum.Enum):
    """What a place holds, the quickest to read first. The values are for messages."""

    IMAGES = "image files"
    DICOM = "DICOM files"
    TFRECORDS = "TFRecords"
    BSON = "BSON"
    ARRAY = "NumPy arrays"
    ARRAY_FILES = "an array file for each row"
    HDF5 = "HDF5"


# Embeddings, predictions and weights are kept in these formats too, so they count only where no others are found.
DOUBTFUL = (Format.ARRAY_FILES, Format.HDF5)
ORDINARY = tuple(format for format in Format if format not in DOUBTFUL)


class LayoutError(UserError):
    """No reading fits the files, or several do. The reader adds the files and a template to the message."""


class SeveralPlaces(LayoutError):
    def __init__(self, root: Path, places: list[Path]) -> None:
        names = listed(short(place, root) for place in places)
        choice = f'test="{places[0]}"' if split_of(places[0].name) == "test" else f'images="{short(places[0], root)}"'
        super().__init__(f"{root} has images in several places: {names}.\nChoose one: {choice}.")
        self.places = places


# Names


def split_of(name: str) -> str | None:
    found = [split for split, spellings in _SPLITS.items() if spellings & set(words(name))]
    return found[0] if len(found) == 1 else None


def is_training(place: Path, root: Path) -> bool:
    return place.is_relative_to(root) and "train" in map(split_of, place.relative_to(root).parts)


def is_table(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_array(name: str) -> bool:
    return name.lower().endswith(tree.ARRAY_SUFFIXES)


def holds_labels(name: str) -> bool:
    spelled = set(words(name))
    return bool(_LABELS & spelled) or {"y", "npy"} <= spelled


def describes(name: str) -> bool:
    return holds_labels(name) or bool(_DESCRIBING & set(words(name)))


def short(path: Path, root: Path) -> str:
    """A path as messages show it."""
    return path.relative_to(root).as_posix() if path.is_relative_to(root) and path != root else str(path)


def row_arrays(files: list[str]) -> list[str]:
    """The files that each hold one row's array. A few such as train.parquet or y.npy, beside others, do not."""
    found = list(filter(is_array, files))
    loose = [name for name in found if "/" not in name]
    whole = [name for name in loose if holds_labels(name) or split_of(name) or _is_sample(name)]
    if len(whole) > MANY or len(whole) == len(files):
        return found
    return [name for name in found if name not in whole]


def _is_numbered(name: str) -> bool:
    return any(map(str.isdigit, name))


def _is_sample(name: str) -> bool:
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


# The paths that the user gives


def resolve(location: Location, setting: str, *homes: Path) -> Path:
    """A path from one of `homes`, or else from the working folder. TFRecord shards may be a pattern."""
    paths = [Path(os.path.abspath(home / Path(location).expanduser())) for home in (*homes, Path())]
    for path in paths:
        if tree.exists(path) or (_packed_format(path.name) is Format.TFRECORDS and glob.glob(str(path))):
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
    if not is_folder and not format_of(path):  # a table: more.csv goes with more/ or more_images/
        twins = [near for near in children(path.parent) if set(words(near.stem)) - _IMAGES == set(words(path.stem))]
        return path.parent, path, twins[0] if len(twins) == 1 and not split else None
    has_own_table = is_folder and any(map(is_table, tree.entries(path, GLANCE)[1]))
    if split and not has_own_table:
        for home in path.parents[:2]:  # train/ and jpeg/train/ belong to the folder that holds train.csv
            names = [table.name for table in find_tables(home, split)[0]]
            if any(split_of(name) == split and (is_table(name) or split == "test") for name in names):
                return home, None, path
    return (_unwrap(path), None, None) if is_folder else (path.parent, None, path)


def _unwrap(root: Path) -> Path:
    """Step through folders that hold nothing but one other folder, as archives and Kaggle's data sets often do."""
    for _ in range(tree.DEPTH):
        inside, files = children(root, GLANCE), tree.entries(root, GLANCE)[1]
        if len(inside) != 1 or not tree.is_folder(inside[0]) or split_of(inside[0].name):
            break
        if any(is_table(name) or tree.is_image(root, name) for name in files):
            break
        root = inside[0]
    return root


# What a place holds


def children(folder: Path, limit: int | None = None) -> list[Path]:
    """The folders, zip files, record files and whole arrays in `folder`."""
    folders, files = tree.entries(folder, limit)
    packed = [name for name in files if name.lower().endswith(".zip") or _packed_format(name) in ORDINARY]
    numbered = {name for name in packed if is_array(name) and _is_numbered(name)}
    if len(numbered) > MANY:  # each is one image, not a data set
        packed = [name for name in packed if name not in numbered]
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
        packed = _packed_format(place.name)
        if packed or not tree.exists(place):
            return packed
        return Format.IMAGES if tree.is_image(place.parent, place.name) else None
    arrays = None
    for folder, files in glances(place):
        first = next((name for name in files if tree.is_image(folder, name)), None)
        if first:
            return Format.DICOM if first.lower().endswith((".dcm", ".dicom")) else Format.IMAGES
        if folder == place and Format.TFRECORDS in map(_packed_format, files):
            return Format.TFRECORDS
        if row_arrays(files):
            arrays = Format.ARRAY_FILES
    return arrays


def shards(place: Path, split: str) -> list[Path]:
    """The TFRecord files of a split, from a folder, a pattern or a single file."""
    if not place.is_dir():
        return [place] if tree.exists(place) else sorted(map(Path, glob.glob(str(place))))
    names = sorted((name for name in tree.entries(place)[1] if _packed_format(name) is Format.TFRECORDS), key=natural)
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


def find_images(root: Path, split: str, notes: list[str] | None = None, array_files: bool = False) -> Path:
    """The best place for a split's images: train/, jpeg/train/, train.bson, or else images/, or `root` itself."""
    for formats in [DOUBTFUL] if array_files else [ORDINARY, DOUBTFUL]:
        place = _named_images(root, split, formats, notes) or _unsplit_images(root, formats, notes)
        only_training = place == root and split != "train" and named_for(root, "train")
        if place and not only_training:
            return place
    return root


def counterpart(root: Path, place: Path, split: str) -> Path | None:
    """The images of another split, in the same form as those at `place`: jpeg/train gives jpeg/test."""
    if place.is_relative_to(root) and place != root:
        name = str(place.relative_to(root))
        for spelling in sorted(_SPLITS[split]):
            twin = root / name.replace("train", spelling).replace("Train", spelling.title())
            if twin != place and (tree.exists(twin) or glob.glob(str(twin))):
                return twin
    format = format_of(place)
    if place.is_dir() and format is Format.TFRECORDS and split_of(shards(place, split)[0].name) == split:
        return place
    found = _named_images(root, split, DOUBTFUL if format in DOUBTFUL else ORDINARY)
    if found is None and split == "test" and is_training(place, root):  # as test-image.hdf5 beside train-image/
        return _named_images(root, split, DOUBTFUL)
    return found


def _named_images(root: Path, split: str, formats: Sequence[Format], notes: list[str] | None = None) -> Path | None:
    found = named_for(root, split) + [path for path in _hdf5_files(root) if split_of(path.name) == split]
    places = [path.parent if _packed_format(path.name) is Format.TFRECORDS else path for path in found]
    return _best(root, places, formats, notes)


def _unsplit_images(root: Path, formats: Sequence[Format], notes: list[str] | None) -> Path | None:
    top = children(root) + _hdf5_files(root)
    top = [path for path in top if not split_of(path.name) and not holds_labels(path.name)]
    named = [path for path in top if _IMAGES & set(words(path.name))]
    others = [path for path in top if path not in named and tree.is_folder(path)]
    is_alone = len(named) == 1 and not any(
        format_of(path) in formats for path in others[:3]
    )  # beside others, "images" is a class
    if is_alone and format_of(named[0]) in formats:
        return named[0]
    if format_of(root) in formats:
        return root
    return _best(root, [path for path in top if not path.is_dir()], formats, notes)


def _hdf5_files(root: Path) -> list[Path]:
    names = [name for name in tree.entries(root)[1] if name.lower().endswith(HDF5_SUFFIXES)]
    return [root / name for name in names if not holds_labels(name)]


def _best(root: Path, places: list[Path], formats: Sequence[Format], notes: list[str] | None) -> Path | None:
    """Prefer what is quickest to read, then the plainest name: train.bson before train_example.bson."""
    held = {place: format_of(place) for place in places}
    found = {place: format for place, format in held.items() if format and format in formats}
    usual = _IMAGES.union(*_SPLITS.values(), {"bson", "npy", "zip", "x"})
    rank = {
        place: (formats.index(format), not set(words(place.name)) <= usual, place.suffix == ".zip")
        for place, format in found.items()
    }
    best = [place for place in rank if rank[place] == min(rank.values())]
    if len(best) > 1:
        raise SeveralPlaces(root, best)
    if len(found) > 1 and notes is not None:
        others = listed(f"{short(place, root)} ({found[place].value})" for place in found if place not in best)
        notes.append(f"Using {short(best[0], root)} ({found[best[0]].value}), not {others}. Set images= to choose.")
    return best[0] if best else None


def is_a_class(root: Path, split: str) -> bool:
    """Whether the folders named like a split, such as "freight train" or "test tube", are classes among others."""
    folders = [root / name for name in tree.entries(root)[0]]

    def is_flat(folder: Path) -> bool:
        return not tree.entries(folder, GLANCE)[0] and format_of(folder) in (Format.IMAGES, Format.DICOM)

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
    return next((path for path in near if format_of(path) in ORDINARY), None)


# Tables and other documents


def find_tables(root: Path, split: str) -> tuple[list[Path], bool]:
    """The tables that may label a split, and whether their names say that they do."""
    names = [name for name in tree.entries(root)[1] if not _is_sample(name)]
    tables = [root / name for name in names if is_table(name)]
    named = [path for path in tables if split_of(path.name) == split]
    plain = [path for path in tables if not split_of(path.name) and split == "train"]
    filler = _SPLITS[split] | {"csv", "tsv", "gz", "zip"}
    for allowed in filler, filler | {"labels", "label", "solution", "data"}:  # train.csv before train_labels.csv
        exact = [path for path in named or plain if set(words(path.name)) <= allowed]
        if exact and (named or any("labels" in words(path.name) for path in exact)):
            return exact, True
    if named or plain:
        return named or plain, bool(named)
    # Parquet holds pixels and features as often as labels. Numbered files are shards of those, or one for each row.
    files = [root / name for name in names if name.lower().endswith(".parquet") and not _is_numbered(name)]
    labels = [path for path in files if split == "train" and holds_labels(path.name) and not split_of(path.name)]
    return [path for path in files if split_of(path.name) == split] + labels, False


def files_near(root: Path, place: Path, split: str, suffixes: tuple[str, ...]) -> list[Path]:
    """The files below the root that may describe the images at `place`: train/_classes.csv, annotations/train.json."""
    folders = [folder for folder in (place, place.parent) if folder != root and folder.is_relative_to(root)]
    # One that holds images is a class or the masks, and too large to list.
    folders += [folder for folder in children(root, GLANCE) if describes(folder.name) and not format_of(folder)]
    found = []
    for folder in filter(tree.is_folder, dict.fromkeys(folders)):
        names = [name for name in tree.entries(folder)[1] if name.lower().endswith(suffixes)]
        if len(names) <= MANY:
            found += [folder / name for name in names if split_of(name) in (None, split) and not _is_sample(name)]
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
    readable = [path for path in samples if is_table(path.name)]
    readable += [path for path in samples if path.suffix.lower() == ".parquet"]
    return readable[0] if readable else None
