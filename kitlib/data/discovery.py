"""The built-in reading: which table and which images make each split. Where two readings fit, the user is asked."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import formats, layout, tree
from kitlib.data.layout import Format, LayoutError
from kitlib.data.rle import is_rle
from kitlib.data.schema import Options
from kitlib.data.split import (
    LABEL,
    MASK,
    Finder,
    ImageSet,
    Split,
    find_id,
    from_images,
    from_pixels,
    join,
    open_images,
    rows_naming,
    separate_masks,
    spans_folders,
    stem,
    with_folders,
    with_masks,
)
from kitlib.data.tables import SUFFIXES, as_text, listed, read_table, words

HEAD_BYTES = 4 << 20  # of a document, to see whether it names the images
_CONFIRM = f'If the folders are the classes, set target="{LABEL}".'
_CONFIRM_MASKS = 'To predict the masks, set task="segmentation".'
_LABEL_WORDS = {"label", "labels", "class", "classes", "target", "category", "species", "diagnosis"}
_LABEL_AND_NUMBER = re.compile(r"([^\W\d_]+(?:[ _'-]+[^\W\d_]+)*)[ ._-]*\(?\d+\)?")  # cat.0, pug_3, dog (7)
# What cameras and scripts put before a number.
_NO_LABELS = {"img", "image", "images", "im", "pic", "picture", "photo", "file", "frame", "screenshot", "id", "sample"}
_NO_LABELS |= {"dsc", "dscn", "dscf", "dji", "gopr", "pxl", "imgp", "cimg", "pict", "mvimg", "vid", "video", "aug"}
_NO_LABELS |= {"scan", "slice", "tile", "patch", "patient", "subject", "case", "study", "mask", "gt", "copy"}


# The labelled splits


def find_training(options: Options, main: Split | None = None) -> Split:
    """Choose the table and the images, as far as they are not stated. For external data, `main` is given."""
    root, table, place = stated_places(options)
    tables, certain = layout.find_tables(root, "train") if table is None else ([table], True)
    stored = options.stored.layout if options.stored and main is None else {}
    if place is None and "images" in stored and tree.exists(root / stored["images"]):
        place = root / stored["images"]
    if table is None and stored.get("labels") == "":
        certain = False
    elif table is None and "labels" in stored and tree.exists(root / stored["labels"]):
        tables, certain = [root / stored["labels"]], True

    notes: list[str] = []
    if place is None:
        place = root if not certain and layout.is_a_class(root, "train") else layout.find_images(root, "train", notes)
    split = _read_split("train", tables, certain, root, layout.descend(place), options, main)
    split.notes[:0] = notes
    if options.task == "segmentation" and split.classed and split.masks is None:
        raise LayoutError(
            f"{split.where} has class folders and no masks.\nSet labels= to the masks, or leave task out."
        )
    if options.labels is not None:
        split.own_labels = not isinstance(table, Path) or table.parent not in layout.homes(options.data)
    return split


def find_validation(main: Split, options: Options) -> Split | None:
    root, own_place = main.root, main.images.place
    tables = layout.find_tables(root, "val")[0]
    tables = [path for path in tables if layout.is_table(path.name) or main.where.endswith(path.suffix)]
    place = layout.counterpart(root, own_place, "val")
    if not tables and (place is None or own_place == root != place):
        return None
    split = _read_split("val", tables, True, root, layout.descend(place or own_place), options, main)
    if len(split.table.columns) == 1 < len(main.table.columns):
        # It may be a single class folder, or have its labels in the file names.
        ways = [with_folders(split, LABEL), _label_by_name(split)] if main.by_folder else []
        fitting = [way for way in ways if way and way.table[LABEL].isin(main.table.get(LABEL, ())).all()]
        if not fitting:
            main.problems.append(f"{split.where} has no labels and is left out.")
            return None
        split = fitting[0]
    if split.by_folder:  # train/ and val/ often use the same names
        split = split.assign({"id": split.where + "/" + split.table["id"]})
    return split


def stated_places(options: Options) -> tuple[Path, Any, Path | None]:
    """The data's root, and its table and images as far as the user has named them."""
    root, table, place = layout.start(options.data, "data")
    if options.images is not None:
        place = layout.resolve(options.images, "images", *layout.homes(options.data))
    if isinstance(options.labels, pd.DataFrame):
        return root, options.labels, place
    if options.labels is not None:
        table = layout.resolve(options.labels, "labels", *layout.homes(options.data))
    return root, table, place


def chosen_layout(split: Split, options: Options) -> dict[str, str]:
    """What `find_training` had to choose, as paths from the root. A run stores it, and later sessions keep to it."""
    chosen, place = {}, split.images.place
    is_pixel_table = layout.is_table(place.name)
    if options.images is None and place.is_relative_to(split.root) and not is_pixel_table:
        chosen["images"] = place.relative_to(split.root).as_posix()
    if options.labels is None and not split.own_labels:
        chosen["labels"] = "" if split.where == split.images.where and not is_pixel_table else split.where
    return chosen


def stated_targets(split: Split, options: Options) -> tuple[str, ...]:
    """The targets that the layout itself names: the class folders, or every column of Roboflow's _classes.csv."""
    if split.classed and split.by_folder and not options.own_targets:
        return (LABEL,)
    if posixpath.basename(split.where) == "_classes.csv" and split.masks is None and len(split.table.columns) > 2:
        return tuple(split.table.columns.drop([split.id, options.group], errors="ignore"))
    return ()


def only_table(tables: list[Any], root: Path, options: Options, notes: list[str]) -> tuple[pd.DataFrame, str]:
    """The table as text, and its name for messages."""
    if isinstance(tables[0], pd.DataFrame):
        return as_text(tables[0], "The DataFrame"), "The DataFrame"
    names = [layout.short(path, root) if path.is_relative_to(root) else path.name for path in tables]
    if len(tables) > 1:
        raise LayoutError(f'{root} has several tables: {listed(names)}.\nChoose one: labels="{names[0]}".')
    if tables[0].suffix.lower() == ".npy":
        return as_text(formats.read_labels(tables[0], set(options.targets) <= {LABEL}), names[0]), names[0]
    return read_table(tables[0], numbered=True, strict=not options.stored), names[0]


def _read_split(
    name: str, tables: list[Any], certain: bool, root: Path, place: Path, options: Options, main: Split | None
) -> Split:
    """A table that is `certain` holds the labels. Any other competes with those in records, folders and mask files."""
    format, mask_folder = layout.format_of(place), layout.find_masks(root, place)
    if tables and isinstance(tables[0], Path) and tree.is_folder(tables[0]):
        mask_folder, tables = tables[0], []
    if not tables and format is Format.ARRAY:
        tables, certain = layout.find_label_arrays(place), True
    if not tables or (format and not certain):
        images = open_images(root, place, name, _is_other_data(place, options))
        chosen = _without_table(name, tables, images, mask_folder, options, main)
        if isinstance(chosen, Split):
            return chosen
        tables = chosen

    notes: list[str] = []
    rows, where = only_table(tables, root, options, notes)
    if main is None and options.stored and options.stored.id in rows:
        options = dataclasses.replace(options, id=options.id or options.stored.id)
    split = from_pixels(rows, where, root, options)
    if split is None:
        place = root if spans_folders(rows, root, place) else place
        images = open_images(root, place, name, _is_other_data(place, options, test_folders=place == root))
        split = _with_table(rows, where, images, mask_folder, options)
    split.notes[:0] = notes
    return split


def _is_other_data(place: Path, options: Options, test_folders: bool = False) -> Callable[[str], bool]:
    """Tells the folders under `place` that are given as test or external data, and so hold no training images."""
    given = [path for path in (options.test, *options.external) if isinstance(path, (str, os.PathLike))]
    paths = [] if options.literal else [Path(path).expanduser().resolve() for path in given]
    home = place.resolve()
    inside = {path.relative_to(home).as_posix() for path in paths if path.is_relative_to(home)}
    return lambda name: name in inside or (test_folders and "/" not in name and layout.split_of(name) == "test")


# Labels in a table


def _with_table(rows: pd.DataFrame, where: str, images: ImageSet, mask_folder: Path | None, options: Options) -> Split:
    """The table holds the labels, or only adds columns to mask files or class folders."""
    plain, masks = (images, None) if mask_folder or options.literal else separate_masks(images)
    if masks:
        id = find_id(rows, Finder(plain.names or []), [options.id, *options.asked[:1]], where)
        if id is None or (Finder(masks.names or []).find(rows[id].tolist()) >= 0).any():
            plain, masks = images, None  # a file that has a row of its own is an image, whatever its name
    split = join(rows, where, plain, options)
    if mask_folder or masks:
        if not _wants_mask_files(split, options):
            return split
        return with_masks(split, masks or open_images(images.root, mask_folder or images.place, "train"), options)
    is_bare = set(rows.columns) <= {split.id, options.group} or options.targets == (LABEL,)
    if is_bare and images.names and LABEL not in map(str.lower, rows.columns):
        labelled = with_folders(split, LABEL)
        return labelled if labelled.table[LABEL].nunique() > 1 else split
    return split


def _wants_mask_files(split: Split, options: Options) -> bool:
    """Beside a table, mask files are the target only if it holds no run lengths, and no other target is named."""
    if any(is_rle(split.table[name]) for name in split.table.columns):
        return False
    if options.task:
        return options.task == "segmentation"
    others = split.table.drop(columns=[split.id, options.group], errors="ignore").iloc[0]
    # A column of file names is no label: it names the masks.
    return all(stem(cell) != cell for cell in others) and set(options.targets) <= set(others.index)


# Labels in records, folders, file names or mask files


def _without_table(
    name: str, tables: list[Path], images: ImageSet, mask_folder: Path | None, options: Options, main: Split | None
) -> Split | list[Path]:
    """The split as the files label it, or else the tables that have to be read after all."""
    asks = main is None and options.stored is None  # other splits follow `main`, and later sessions the first
    if mask_folder:
        masks: ImageSet | None = open_images(images.root, mask_folder, "train")
    else:
        images, masks = (images, None) if options.literal else separate_masks(images)
    split = from_images(images, dataclasses.replace(options, id=None))
    if masks and not mask_folder and not _takes_masks_among(split, masks, options, main):
        masks = None
    if split.by_folder and not masks:
        split = _label_by_folder(split)

    is_labelled = masks is not None or len(split.table.columns) > 1
    beside = {} if options.literal else _tables_naming(split, name, tables, options)
    if is_labelled and asks and not (options.targets or options.id or (masks and options.task)):
        for path, columns in beside.items():
            _ask_about_table(path, columns, split, masks, options)
    lacks_columns = bool({options.id, options.group, *options.targets} - {None, *split.table.columns})
    follows_table = bool(beside) and main is not None and main.where != main.images.where
    if (beside or tables) and (lacks_columns or follows_table or not is_labelled):
        return list(beside) or tables

    unread = [path for path in tables if path not in beside]
    if options.id and not split.by_folder:
        split = from_images(images, options)
    if split.classed and asks and options.targets != (LABEL,):
        _ask_about_folders(split, unread, options)
    if beside and split.by_folder:
        split = _with_columns(split, next(iter(beside.values())))
    if unread:
        split.notes.append(f"Not reading {listed(path.name for path in unread)}. Set labels= to use a table.")
    if masks:
        return with_masks(split, masks, options)
    return _from_file_names(split) if name == "train" and split.by_folder and not split.classed else split


def _takes_masks_among(split: Split, masks: ImageSet, options: Options, main: Split | None) -> bool:
    """Whether the masks that lie beside their images are the target. If not, they are left out."""
    if main is not None:
        return main.masks is not None
    if options.task or options.targets:
        return options.task == "segmentation"
    folders = sorted({id.partition("/")[0] for id in split.table[split.id] if "/" in id})
    if len(folders) > 1:
        first = brief((masks.names or [])[0])
        raise LayoutError(
            f"{split.where} has both folders ({listed(folders, 3)}) and masks, such as {first}.\n"
            f"{_CONFIRM_MASKS} {_CONFIRM}"
        )
    return True


def _label_by_folder(split: Split) -> Split:
    ids = split.table[split.id]
    loose = np.array(["/" not in id for id in ids])
    if loose.all():
        return split
    if loose.any():
        first = brief(ids.iloc[int(loose.argmax())])
        split.problems.append(
            f"{split.where}: {loose.sum():,} images in no class folder are left out (first: {first})."
        )
    return split.assign({LABEL: [id.partition("/")[0] for id in ids]}, classed=True).rows(~loose)


def _label_by_name(split: Split) -> Split | None:
    """With a column of labels, if every file's name is a label and then a number."""
    matches = [_LABEL_AND_NUMBER.fullmatch(stem(id)) for id in split.table[split.id]]
    labels = [match[1] for match in matches if match]
    if len(labels) < len(matches) or any(set(words(one)) & _NO_LABELS or layout.split_of(one) for one in set(labels)):
        return None
    return split.assign({LABEL: labels}, classed=True)


def _from_file_names(split: Split) -> Split:
    """For training files that have no other label."""
    labelled = _label_by_name(split)
    labels = [] if labelled is None else list(labelled.table[LABEL].unique())
    if labelled is None or not 2 <= len(labels) <= len(split.table) // 2 or _documents_naming(split):
        return split
    labelled.notes.append(
        f"{split.where}: the labels are read from the start of the file names, as in "
        f"{brief(split.table[split.id].iloc[0])}: {listed(labels, 5)}. Set labels= to use a table."
    )
    return labelled


# Tables and documents beside such labels


def _tables_naming(split: Split, name: str, tables: list[Path], options: Options) -> dict[Path, pd.DataFrame]:
    """The tables near the images that name them, each as `rows_naming` gives it."""
    paths = [*tables, *layout.files_near(split.root, split.images.place, name, SUFFIXES)]
    found = {path: rows_naming(path, split, options.id or next(iter(options.asked), None)) for path in paths}
    # Where files are numbered, the index of a list of the classes names some of them too.
    is_numbered = split.classed and stem(posixpath.basename(split.table[split.id].iloc[0])).isdigit()
    fewest = split.table[LABEL].nunique() if is_numbered else 0
    return {path: columns for path, columns in found.items() if len(columns) > fewest}


def _repeating_labels(columns: pd.DataFrame, split: Split) -> list[str]:
    """Those of a table's columns that sort the images just as a column of the split does."""
    own = split.table.drop(columns=split.id).set_axis(split.found).reindex(columns.index)
    sortings = [pd.factorize(own[name])[0] for name in own]
    codes = {name: pd.factorize(columns[name])[0] for name in columns}
    return [name for name in codes if any(np.array_equal(codes[name], sorting) for sorting in sortings)]


def _with_columns(split: Split, columns: pd.DataFrame) -> Split:
    """A table's other columns, such as the patient, for the folds and for `meta`."""
    columns = columns.drop(columns=[*_repeating_labels(columns, split), *split.table.columns, MASK], errors="ignore")
    columns = columns[~columns.index.duplicated()].reindex(split.found, fill_value="")
    return split.assign({name: columns[name].to_numpy() for name in columns})


def _ask_about_table(path: Path, columns: pd.DataFrame, split: Split, masks: ImageSet | None, options: Options) -> None:
    """Unless the table agrees with the other labels, or has none to offer."""
    file_names = [name for name, cell in columns.iloc[0].items() if stem(cell) != cell]
    candidates = [name for name in columns if columns[name].nunique() > 1 and name not in (options.group, *file_names)]
    repeating = _repeating_labels(columns, split)
    likely = [name for name in candidates if name in options.asked[1:]]
    likely = likely or [name for name in candidates if _LABEL_WORDS & set(words(name))]
    if set(candidates) <= set(repeating) or set(likely) & set(repeating):
        return
    if masks:
        rival, confirm = f"{masks.where} holds masks", _CONFIRM_MASKS
    elif split.classed:
        rival, confirm = f"they lie in folders ({listed(split.table[LABEL].unique(), 3)})", _CONFIRM
    else:
        own = listed(split.table.columns.drop(split.id))
        rival, confirm = "the records have labels too", f"For those, set target= alone to one of: {own}."
    table, target = layout.short(path, split.root), brief((likely or candidates)[0])
    raise LayoutError(
        f"{table} describes the images, and {rival}. Its columns are: {listed(candidates)}.\n"
        f'To predict one of those, name it, as in labels="{table}", target="{target}". {confirm}'
    )


def _ask_about_folders(split: Split, tables: list[Path], options: Options) -> None:
    """Folders also sort images by split, by patient, by source or by their first digits."""
    ids, folders = split.table[split.id], split.table[LABEL].unique()
    splits = [name for name in folders if name.lower() in ("test", "testing", "val", "valid", "validation")]
    documents = _documents_naming(split) + [path for path in tables if _has_columns(path, options.asked)]
    own_way = "Otherwise set labels= to a table, or make one in a kit.Competition."
    if splits:
        doubt = f"{splits[0]} is named like a split"
        own_way = f'Otherwise set test="{split.images.place / splits[0]}", or put the classes in train/.'
    elif "masks" in map(str.lower, folders):
        doubt, own_way = "one seems to hold masks", "Otherwise put the images in images/ and the masks in masks/."
    elif documents:
        doubt = f"{documents[0].name} describes the images"
    elif len(set(map(posixpath.dirname, ids))) > len(folders):
        doubt = f"there are folders inside them, as in {brief(ids.iloc[-1])}"
    elif len(folders) == len(ids) > layout.MANY:
        doubt = "each holds one image, as if they were ids"
    else:
        return
    raise LayoutError(
        f"{split.where}: the top folders ({listed(folders, 3)}) may be the classes, but {doubt}.\n{_CONFIRM} {own_way}"
    )


def _has_columns(path: Path, columns: tuple[str, ...]) -> bool:
    try:
        return len(columns) > 1 and set(columns) <= set(read_table(path, rows=1).columns)
    except UserError:  # nobody has asked for this table
        return False


def _documents_naming(split: Split) -> list[Path]:
    """JSON, text and spreadsheet files that may hold the labels. Unlike a list of classes, those name the images."""
    root = split.root
    paths = [root / name for name in tree.entries(root, layout.GLANCE)[1] if name.lower().endswith(layout.DOCUMENTS)]
    paths += layout.files_near(root, split.images.place, "train", layout.DOCUMENTS)
    names = {posixpath.basename(id) for id in split.table[split.id]}
    names |= {name for name in map(stem, names) if not name.isdigit() or len(name) > 4}

    def may_hold_labels(path: Path) -> bool:
        if "train" not in words(path.name) and (layout.split_of(path.name) or not layout.describes(path.name)):
            return False
        head = tree.read_bytes(path, HEAD_BYTES)[:HEAD_BYTES]
        named = names.intersection(re.findall(r"[\w.-]+", head.decode(errors="replace")))
        cannot_tell = len(head) == HEAD_BYTES or path.suffix.lower() in (".xlsx", ".xls", ".ods")
        return len(named) > 1 or cannot_tell or words(path.stem) == ["train"]

    return list(filter(may_hold_labels, paths[:100]))
