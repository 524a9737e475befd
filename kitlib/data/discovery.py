"""The built-in reading: which table and which images make each split. Where two readings fit, the user is asked."""

import contextlib
import dataclasses
import functools
import itertools
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import formats, image_table, layout, tree
from kitlib.data.image_table import KEEP, LABEL, MASK, Finder, ImageSet, ImageTable, Split, join, open_images, stem
from kitlib.data.layout import Format, LayoutError, is_training, split_of
from kitlib.data.rle import order_of_files, rle_columns
from kitlib.data.schema import Options, Schema
from kitlib.data.tables import SUFFIXES, as_text, listed, read_table
from kitlib.data.targets import questions
from kitlib.loading.decode import stored_values
from kitlib.loading.source import Source, digest
from kitlib.runs import migrate

# NAME_mask, or a further one such as NAME_mask_1. The group is the ending without the number.
_MASK_ENDING = re.compile(r"([ _.-](?:masks?|seg|segmentation|gt|label|anno|annotation))(?:[ _-]?\(?\d+\)?)?$", re.I)
_NO_CLASS = re.compile(r"(test(ing)?|val(id|idation)?|unlabell?ed|masks)[ _-]?(\d|set|data|images)?", re.I)
_LABEL_AND_NUMBER = re.compile(r"([^\W\d_]+(?:[ _'-]+[^\W\d_]+)*)[ ._-]*\(?\d+\)?")  # cat.0, pug_3, dog (7)
Beside = dict[Path, pd.DataFrame]  # the tables that name a split's images, as `rows_naming` gives them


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

    if place is None and options.stored and "train" in map(split_of, options.stored.classes) and not certain:
        place = root if all(tree.exists(root / name) for name in options.stored.classes) else None  # "freight train"
    place = place or layout.find_images(root, "train")
    split = _read_split("train", tables, certain, root, layout.descend(place), options, main)
    if options.labels is not None:
        split.own_labels = not isinstance(table, Path) or table.parent not in layout.homes(options.data)
    return split


def find_validation(main: Split, options: Options) -> Split | None:
    root, own_place = main.root, main.images.place
    tables, place = layout.find_tables(root, "val")[0], layout.counterpart(root, own_place, "val")
    tables = [path for path in tables if layout.is_table(path.name) or main.where.endswith(path.suffix)]  # of Parquet
    if not tables and (place is None or own_place == root != place):
        return None
    split = _read_split("val", tables, True, root, layout.descend(place or own_place), options, main)
    split = as_one_class(split, main)
    if len(split.table.columns) == 1 < len(main.table.columns):
        main.problems.append(f"{split.where} has no labels and is left out.")
        return None
    if split.images.place == own_place and split.images.names:  # train.csv and val.csv share a folder
        main.unlisted, main.shares_images = np.setdiff1d(main.unlisted, split.found), True
        split.unlisted = split.unlisted[:0]
    if split.by_folder:  # train/ and val/ often use the same names
        split = split.assign({"id": split.where + "/" + split.table["id"]})
    return split


def as_one_class(split: Split, main: Split) -> Split:
    """Other data without labels may be a single class folder, under a name that the training data knows."""
    if not split.by_folder or len(split.table.columns) > 1:
        return split
    labelled = image_table.with_folders(split, LABEL)
    is_known = main.table.drop(columns=main.id).eq(labelled.table[LABEL].iloc[0]).any(axis=None)
    return labelled if is_known else split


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


def only_table(tables: list[Any], root: Path, options: Options) -> tuple[pd.DataFrame, str]:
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
        options = dataclasses.replace(options, task=options.task or "segmentation")
    if not tables and format is Format.ARRAY:  # y_train.npy goes with x_train.npy
        near = [path for path in layout.children(place.parent) if layout.holds_labels(path.name) and path != place]
        tables, certain = [path for path in near if split_of(path.name) == split_of(place.name)], True
    # Folders that are given as other data hold no training images.
    given = [path for path in (options.test, *options.external) if isinstance(path, (str, os.PathLike))]
    skip = [] if options.literal else [Path(os.path.abspath(os.path.expanduser(path))) for path in given]

    if not tables or (format and not certain):
        images, masks = _images_and_masks(open_images(root, place, name, skip), mask_folder, options)
        split, beside = _without_table(name, images, masks, options, main)
        is_labelled = masks is not None or len(split.table.columns) > 1
        lacks_columns = bool({options.id, options.group, *options.targets} - {None, *split.table.columns})
        follows_table = bool(beside) and main is not None and main.where != main.images.where
        needs_table = lacks_columns or follows_table or not is_labelled
        if not needs_table or not (beside or tables):
            if main is None and not options.stored:  # other splits follow `main`, and later sessions the first
                _ask(split, beside, masks, options)
            for columns in beside.values():  # such as the patient, for the folds and for `meta`
                more = columns[~columns.index.duplicated()].reindex(split.found, fill_value="")
                split = split.assign({name: more[name].to_numpy() for name in more if name not in split.table})
            if not masks or split.classed:
                return split
            split = _with_masks(split, masks, options)
            return dataclasses.replace(split, rle_order=order_of_files(split))
        tables = list(beside) or tables

    rows, where = only_table(tables, root, options)
    if main is None and options.stored and options.stored.id in rows:
        options = dataclasses.replace(options, id=options.id or options.stored.id)
    pixels = image_table.from_pixels(rows, where, root, options)
    if pixels:
        return pixels
    if options.images is None and _leads_into_several(rows, root, place):
        place = root
    if place == root:
        skip += layout.named_for(root, "test")
    images, masks = _images_and_masks(open_images(root, place, name, skip), mask_folder, options)
    return _with_table(join(rows, where, images, options), masks, options)


def _leads_into_several(rows: pd.DataFrame, root: Path, place: Path) -> bool:
    """Whether a column holds paths from the root into `place` and into other folders beside it."""
    for name in (name for name in rows if len(rows) and "/" in rows[name].iloc[0]):
        tops = {root / cell.partition("/")[0] for cell in rows[name]}
        if len(tops) > 1 and tops <= set(layout.children(root)) and any(map(place.is_relative_to, tops)):
            return True
    return False


def _with_table(split: Split, masks: ImageSet | None, options: Options) -> Split:
    """The table holds the labels, unless it only adds columns to mask files or to class folders."""
    others = split.table.drop(columns=[split.id, options.group], errors="ignore")
    if masks and not rle_columns(others):
        only_file_names = all(stem(cell) != cell for cell in others.iloc[0]) and set(options.targets) <= set(others)
        if options.task == "segmentation" or (not options.task and only_file_names):
            return _with_masks(split, masks, options)
    elif masks and not (options.stored or options.rle_order):
        with contextlib.suppress(UserError):  # the files are of something else
            paired = _with_masks(dataclasses.replace(split, problems=[]), masks, Options(missing="skip"))
            split = dataclasses.replace(split, rle_order=order_of_files(paired))
    wants_folders = others.columns.empty or options.targets == (LABEL,)
    if wants_folders and split.images.names and LABEL not in map(str.lower, others.columns):
        labelled = image_table.with_folders(split, LABEL)
        return labelled if labelled.table[LABEL].nunique() > 1 else split
    return split


def _without_table(
    name: str, images: ImageSet, masks: ImageSet | None, options: Options, main: Split | None
) -> tuple[Split, Beside]:
    """With the labels in records, folders or file names. Also the tables nearby that name these images."""
    has_id = images.features is None or options.id in images.features  # or else it is a table's
    split = image_table.from_images(images, options if has_id else Options())
    ids = split.table[split.id]
    among_classes = masks and masks.place == images.place and options.task != "segmentation"
    if split.by_folder and (not masks or among_classes) and ids.str.contains("/").any():
        folders = ids.str.partition("/")
        loose = (folders[1] == "").to_numpy()
        split = split.assign({LABEL: folders[0].astype(object)}, classed=True)
        split = split.without(loose, "no class folder", "Move them", "skip")
    elif split.by_folder and not masks:
        labels = _labels_in_names(ids)
        is_stored = options.stored and set(labels) <= set(options.stored.classes)
        is_stated = options.classes or options.targets == (LABEL,) or is_stored
        follows_main = main is not None and main.classed and set(labels) <= set(main.table[LABEL])
        if labels and (is_stated or follows_main or (main is None and _test_withholds(labels, images, options))):
            split = split.assign({LABEL: labels}, classed=True)
    suffixes = (*SUFFIXES, ".parquet") if images.packed is None and not images.are_array_files else SUFFIXES
    paths = [] if options.literal else layout.files_near(images.root, images.place, suffixes)
    found = {path: rows_naming(path, split) for path in paths if split_of(path.name) in (None, name)}
    # Where files are numbered, the index of a list of the classes names some of them too.
    fewest = split.table[LABEL].nunique() if split.classed and stem(posixpath.basename(ids.iloc[0])).isdigit() else 0
    return split, {path: columns for path, columns in found.items() if len(columns) > fewest}


def _labels_in_names(names: Iterable[str]) -> list[str]:
    """The words before the number, if every name is made so."""
    matches = [_LABEL_AND_NUMBER.fullmatch(stem(name)) for name in names]
    return [match[1] for match in matches if match] if all(matches) else []


def _test_withholds(labels: list[str], images: ImageSet, options: Options) -> bool:
    """Words in the names are the labels if a sample asks for one thing, and the test files have bare numbers."""
    if len(options.asked) < 2 or len(set(labels)) < 2 or not is_training(images.place, images.root):
        return False
    tests = layout.named_for(images.root, "test")
    names = [name for test in filter(tree.is_folder, tests) for _, files in layout.glances(test) for name in files]
    return bool(names) and all(stem(name).isdigit() for name in names)


def rows_naming(path: Path, split: Split) -> pd.DataFrame:
    """The rows of another table that name the split's images: without the id, and indexed by the image's position."""
    try:
        rows = read_table(path)
        if not split.images.names:  # among millions of records, only the name of the column is tried
            return rows.drop(columns=split.id).set_axis([-1] * len(rows)) if split.id in rows else pd.DataFrame()
        finder = Finder(split.images.names)
        id = image_table.find_id(rows, finder, [split.id], path.name)
    except UserError:  # nobody has asked for this table yet
        id = None
    if id is None:
        return pd.DataFrame()
    found = finder.find(rows[id].tolist())
    return rows.drop(columns=id).set_axis(found)[found >= 0]


def _ask(split: Split, beside: Beside, masks: ImageSet | None, options: Options) -> None:
    """Folders also sort images by split, patient or source, and a table or a document may hold the real labels."""
    if options.targets or (masks and options.task == "segmentation"):
        return
    ids = split.table[split.id]
    doubts = [f"{path.name} describes the images, in {listed(columns)}" for path, columns in beside.items()]
    if split.classed:
        folders = split.table[LABEL].unique()
        near = layout.files_near(split.root, split.images.place, layout.DOCUMENTS + SUFFIXES)
        doubts += [f"{path.name} may describe the images" for path in near if _may_describe(path, ids)]
        doubts += [
            f"{name} may be no class (give test data as `test`)" for name in filter(_NO_CLASS.fullmatch, folders)
        ]
        if masks:
            doubts.append("there are masks beside the images")
        if len(set(map(posixpath.dirname, ids))) > len(folders) or len(folders) == len(ids) > 10:
            doubts.append(f"the folders may be ids, as in {brief(ids.iloc[-1])}")
    if doubts:
        raise LayoutError(
            f"{split.where}: what is to be predicted? {doubts[0]}.\n"
            f'For the folders set target="{LABEL}", for the masks task="segmentation", or else name a column in target.'
        )


def _may_describe(path: Path, ids: pd.Series) -> bool:
    """Whether a file is called as labels are, or mentions many of the images."""
    name = path.name
    if split_of(name):
        return split_of(name) == "train"
    if layout.is_table(name) or layout.holds_labels(name) or "meta" in name or name.endswith(".xlsx"):
        return True
    if re.search("licen[cs]e|readme|credit|attribution", name.lower()):  # these list the photographers
        return False
    mentioned = re.findall(r"[\w.-]+", tree.read_bytes(path, 1 << 20).decode(errors="replace"))
    images = {stem(posixpath.basename(id)) for id in ids}
    return len(images & {stem(word) for word in mentioned if not word.isdigit()}) > min(len(ids) / 2, 100)


def join_external(frame: pd.DataFrame, main: Split, test: ImageTable | None, options: Options) -> Split:
    """A DataFrame names files by their paths, or else test images, or else those of the training folder."""
    rows, where = as_text(frame, "The external DataFrame"), "The external DataFrame"
    for home, name in itertools.product((main.root, Path()), rows.columns):
        paths = [Path(os.path.abspath(home / cell)) for cell in rows[name] if "/" in cell]
        if paths and len(paths) == len(rows) and all(map(tree.exists, paths)):
            images = ImageSet(main.root, Path("/"), [str(path).lstrip("/") for path in paths])
            return Split(where, rows, name, images, np.arange(len(rows)))
    options = dataclasses.replace(options, id=main.id if main.id in rows else None)
    if test is not None:
        names = test.ids.tolist() if test.ids.is_unique else None  # or else each image of an id becomes a row
        images = ImageSet(main.root, main.root / "the test data", names, test.ids.to_frame(), test.source)
        with contextlib.suppress(LayoutError):
            split = join(rows, where, images, options)
            more = [name for name in test.table if name in main.table and name not in (main.id, *rows)]  # for `meta`
            return split.assign({name: test.table[name].to_numpy()[split.found] for name in more})
    if main.images.names is None and main.images.features is None:
        raise UserError(f"{where} names no test image.\nGive it the ids that predictions have, or paths.")
    return join(rows, where, main.images, options)


def _images_and_masks(images: ImageSet, folder: Path | None, options: Options) -> tuple[ImageSet, ImageSet | None]:
    """Masks lie in their own folder, or among the images as NAME_mask.png beside NAME.jpg."""
    if options.literal and images.names and images.packed is None:
        names = [name for name in images.names if name.count("/") < migrate.SEARCH_DEPTH]
        images = dataclasses.replace(images, names=names)
    if folder:
        return images, open_images(images.root, folder, "train")
    if images.names is None or images.packed is not None or options.literal:
        return images, None
    stems = set(map(stem, images.names))
    plain, masks = list[str](), list[str]()
    for name in images.names:
        owner = _owner(name)
        (masks if owner != stem(name) and owner in stems else plain).append(name)
    return dataclasses.replace(images, names=plain), ImageSet(images.root, images.place, masks) if masks else None


def _owner(name: str) -> str:
    """The stem of the image that this would be the mask of: a/1 for a/1_mask.png, and a/images/1 for a/masks/1.png."""
    return _MASK_ENDING.sub("", stem(name)).replace("/masks/", "/images/")


def _mask_groups(masks: ImageSet, images: ImageSet, options: Options) -> dict[str, list[int]]:
    """The positions of the files that make each mask, by its name. NAME_mask_1 counts as a second NAME_mask."""
    stems = list(map(stem, masks.names or []))
    of_masks, of_images = set(stems), {stem(posixpath.basename(name)) for name in images.names or []}
    groups: dict[str, list[int]] = {}
    for position, name in enumerate(stems):
        if masks.place == images.place and not options.literal:
            name = _owner(name)
        elif posixpath.basename(name) not in of_images and not options.literal:
            name = _MASK_ENDING.sub(r"\1", name)
            shorter = re.sub(r"[ _.-]+\(?[^\W_]+\)?$", "", name)  # NAME_b may belong to NAME, or to an absent image
            if shorter != name and shorter in of_masks:
                if options.mask_classes != "one":
                    raise LayoutError(
                        f"{masks.where}: is {brief(name)} a second mask of {brief(shorter)}?\n"
                        'To join them as one class, set mask_classes="one". Otherwise move it away.'
                    )
                name = shorter
        groups.setdefault(name, []).append(position)
    return groups


def _with_masks(split: Split, masks: ImageSet, options: Options) -> Split:
    """Give each row the mask of its name, or of that name and an ending that all masks share."""
    groups = _mask_groups(masks, split.images, options)
    several = [name for name, files in groups.items() if len(files) > 1]
    if len(several) * 2 > len(groups) and options.mask_classes != "one":
        raise LayoutError(f'{masks.where}: most images have several masks.\nTo join them, set mask_classes="one".')
    if several:
        source = JoinedMasks(masks.take(np.arange(len(masks))), list(groups.values()))
        masks = dataclasses.replace(masks, names=list(groups), packed=source)

    wanted = [stem((split.images.names or [])[at]) for at in split.found] if split.images.names else []
    found = np.full(len(split.found), -1)
    ending = posixpath.commonprefix([name[::-1] for name in groups])
    for length in range(len(ending) + 1):
        if wanted and (found < 0).all():
            finder = Finder([name[: len(name) - length] for name in groups])
            found = np.maximum(finder.find(wanted), finder.find(list(map(posixpath.basename, wanted))))
    split = split.assign({MASK: found}, masks=masks)
    return split.without(found < 0, f"no single mask in {masks.where}", "Give each image its mask", options.missing)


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


def find_test(main: Split) -> Path | None:
    """The test data that goes with the training split, as a path for `find_test_split`."""
    root, train = main.root, main.images.place
    try:
        place = None if layout.is_table(train.name) else layout.counterpart(root, train, "test")
    except LayoutError:  # of several places, only prediction has to choose
        return root
    listing = next(iter(layout.find_tables(root, "test")[0]), None) or layout.find_sample(root)
    if place and _test_folders_joined(root, listing, main.id):
        return root
    if place and layout.format_of(place) is Format.TFRECORDS:
        shards = layout.shards(place, "test")
        return shards[0] if len(shards) == 1 else root
    if place and layout.format_of(place):
        zipped = tree.in_zip(place)
        return zipped[0] if zipped else place
    if listing and not is_training(train, root):  # one folder serves all splits
        named = rows_naming(listing, main).index
        if len(named) and not np.isin(main.found, named).any():
            main.unlisted = np.setdiff1d(main.unlisted, named)
            return root
    has_test = bool(listing) if layout.is_table(train.name) else has_test_files(root) and is_training(train, root)
    return root if has_test else None


def _test_folders_joined(root: Path, listing: pd.DataFrame | Path | None, id: str) -> ImageSet | None:
    """The images of all test folders, if the listing needs more than one, as when a second stage came later."""
    folders = [path for path in layout.named_for(root, "test") if path.parent == root and path.is_dir()]
    folders = [path for path in folders if layout.format_of(path) in (Format.IMAGES, Format.DICOM)]
    if listing is None or len(folders) < 2:
        return None
    names = [f"{path.name}/{name}" for path in folders for name in open_images(root, path, "test").names or []]
    rows, finder = read_table(listing) if isinstance(listing, Path) else listing, Finder(names)
    key = image_table.find_id(rows, finder, [id], "The test table")
    found = finder.find(rows[key].tolist() if key else [])
    needed = {names[at].partition("/")[0] for at in found[found >= 0]}
    return ImageSet(root, root, names) if len(needed) > 1 else None


def has_test_files(root: Path) -> bool:
    """Whether anything that is named for the test holds more than tables and notes."""
    names = [name for name in tree.entries(root, layout.GLANCE)[1] if split_of(name) == "test"]
    places = [root] if split_of(root.name) == "test" else layout.named_for(root, "test")
    for folder in filter(tree.is_folder, places):
        names += [name for _, files in layout.glances(folder) for name in files]
    return any(not layout.is_table(name) and not name.lower().endswith(layout.DOCUMENTS) for name in names)


def find_test_split(path: Location, schema: Schema, like: Location | None, rows: pd.DataFrame | None) -> Split:
    """`path` is a folder, a file, a table, or a competition's root, and `like` is the setting `images`.

    `rows` stands in for test.csv.
    """
    root, table, place = layout.start(path, "test")
    named = place or table
    name = (named and split_of(named.name)) or "test"  # the user may want to predict val/
    if table is None and (place is None or split_of(place.name)):
        table = next(iter(layout.find_tables(root, name)[0]), None)
    options, where = Options(missing=KEEP, asked=(schema.id,), stored=schema), "The test table"
    if table and rows is None:
        rows, where = read_table(table, numbered=True), table.name
    pixels = None if rows is None else image_table.from_pixels(rows, where, root, options)
    if pixels:
        return pixels

    listing = layout.find_sample(root) if rows is None else rows
    images = None if place else _test_folders_joined(root, listing, schema.id)
    if images is None:
        trained = like or schema.layout.get("images")
        place = place or (_test_place(root, trained, schema) if name == "test" else layout.find_images(root, name))
        if rows is not None and _leads_into_several(rows, root, place):
            place = root
        # Training and test files often have the same names, so a test id must never find a training image.
        has_test = listing is not None or has_test_files(root)
        skip = layout.named_for(root, "train") if place == root and name == "test" and has_test else []
        images = open_images(root, layout.descend(place), name, skip)
    labels = Path(schema.layout.get("labels", ""))  # train/info.csv goes with test/info.csv
    if rows is None and len(labels.parts) > 1 and tree.exists(images.place / labels.name):
        rows, where = read_table(images.place / labels.name, numbered=True), labels.name
    split = image_table.from_images(images, options) if rows is None else join(rows, where, images, options)
    if split.by_folder and not schema.suffixed and split.table["id"].map(stem).is_unique:
        return split.assign({"id": split.table["id"].map(stem)})
    return split


def _test_place(root: Path, like: Location | None, schema: Schema) -> Path:
    """`like` is where the training images were, perhaps under another mount point, so only its end counts."""
    is_whole = layout.find_tables(root, "train")[0] or layout.named_for(root, "test")
    if root.name.lower() == "test" or (schema.array_files and not is_whole):
        return root
    ends = [root.joinpath(*Path(like).parts[-count:]) for count in (3, 2, 1)] if like else []
    for train in (end for end in ends if root in end.parents and tree.exists(end.parent)):
        twin = layout.counterpart(root, train, "test")
        if twin or (tree.exists(train) and not is_training(train, root)):
            return twin or train
    return layout.find_images(root, "test")


def as_table(split: Split, schema: Schema, sample: Path | None, asked: pd.Series | None) -> ImageTable:
    """Each image once. With a sample, only those that its column `asked` names, and under its ids."""
    long_form = None if asked is None else questions(split.table, split.id, asked, schema)
    split = split.rows(~split.repeated)
    if long_form is not None:
        ids = split.table[split.id]
        split = split.rows((ids.isin(long_form["image"]) & ~ids.duplicated()).to_numpy())
    elif sample and asked is not None:
        split = _as_sampled(split, asked, sample.name)
    table = split.table.drop(columns=[image_table.CLASS, *({schema.id} - {split.id})], errors="ignore")
    table = table.rename(columns={split.id: schema.id}).reset_index(drop=True)
    return ImageTable(table, split.source(), schema, sample=sample, questions=long_form)


def _as_sampled(split: Split, asked: pd.Series, where: str) -> Split:
    """The sample's images under the sample's ids, each with its other columns from the test table."""
    name, images, found, ids = str(asked.name), split.images, split.found, split.table[split.id]
    holding = [other for other in split.table if asked.isin(split.table[other]).all()]
    holding = [name] if name in holding else holding
    if len(holding) == 1 and holding != [split.id] and not split.counted:
        # The sample goes by another column of test.csv, such as the patient. Rows that share an id are averaged.
        split = split.rows(split.table[holding[0]].isin(asked).to_numpy())
        return split.assign({split.id: split.table[holding[0]]})
    if images.names is None:
        # Row numbers count from 1 or from 0, as the sample's do. Other ids go by their position.
        if split.counted and len(asked) == len(ids) and not ids.isin(asked).all():
            from_zero = (ids.astype(int) - 1).astype(str)
            ids = from_zero if from_zero.isin(asked).all() else asked
        images = ImageSet(split.root, images.place, None, pd.DataFrame({name: ids.to_numpy()}), split.source())
        found = np.arange(len(ids))
    sampled = join(asked.to_frame(), where, images, Options(id=name, missing=KEEP))
    sampled = sampled.rows(~sampled.repeated)
    rows = split.table.set_axis(found).reindex(sampled.found, fill_value="")
    rows[split.id] = sampled.table[name].to_numpy()
    return dataclasses.replace(sampled, table=rows, id=split.id)
