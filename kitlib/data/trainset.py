"""Finding the labelled splits among a data set's files. Where two readings fit, the user is asked."""

import contextlib
import dataclasses
import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import layout, matching, tree
from kitlib.data.formats import arrays
from kitlib.data.image_table import ImageTable
from kitlib.data.layout import LayoutError
from kitlib.data.matching import ABSENT, Finder, ImageSet, open_images, stem
from kitlib.data.rle import is_rle
from kitlib.data.schema import FIRST_RULES, SECOND_RULES
from kitlib.data.split import MASK, Options, Split, from_images, from_pixels, join, with_folders, with_masks
from kitlib.data.tables import as_text, listed, read_table, words

LABEL = "label"  # the column for the names of class folders
EXTERNAL_FRAME = "The external DataFrame"
HEAD_ROWS, HEAD_BYTES = 1000, 4 << 20  # of a table or document, to see whether it names the images
_CONFIRM = f'If the folders are the classes, set target="{LABEL}".'
_LABEL_WORDS = {"label", "labels", "class", "classes", "target", "category", "species", "diagnosis"}
_LABEL_AND_NUMBER = re.compile(r"([^\W\d_]+(?:[ _'-]+[^\W\d_]+)*)[ ._-]*\(?\d+\)?")  # cat.0, pug_3, dog (7)
# What cameras and scripts put before a number.
_NO_LABELS = {"img", "image", "images", "im", "pic", "picture", "photo", "file", "frame", "screenshot", "id", "sample"}
_NO_LABELS |= {"dsc", "dscn", "dscf", "dji", "gopr", "pxl", "imgp", "cimg", "pict", "mvimg", "vid", "video", "aug"}
_NO_LABELS |= {"scan", "slice", "tile", "patch", "patient", "subject", "case", "study", "mask", "gt", "copy"}


class _SideTable(NamedTuple):
    """A table that names a split's images, although nothing says that it holds their labels."""

    path: Path
    columns: pd.DataFrame  # all but the id, for the rows that name an image
    rows: np.ndarray  # each one's row of the split


# The splits


def find_training(options: Options, main: Split | None = None) -> Split:
    """Choose the table and the images, as far as they are not stated. For external data, `main` is given."""
    root, table, place = stated_places(options)
    tables, certain = ([table], True) if table is not None else layout.find_tables(root, "train")
    if not certain and options.rules == FIRST_RULES:  # which passed over tables in Parquet
        tables = list(filter(layout.is_table, tables))

    stored = options.stored.layout if options.stored and main is None else {}
    if place is None and "images" in stored and tree.exists(root / stored["images"]):
        place = root / stored["images"]
    if table is None and stored.get("labels") == "":
        certain = False
    elif table is None and "labels" in stored and tree.exists(root / stored["labels"]):
        tables, certain = [root / stored["labels"]], True
        options = dataclasses.replace(options, id=options.id or stored.get("id"))

    notes: list[str] = []
    if place is None and not certain and layout.is_a_class(root, "train"):
        place = root
    if place is None:
        place = layout.find_images(root, "train", notes) or layout.unsplit_images(root, notes)
        if not layout.kind(place):
            place = layout.find_arrays(root, "train") or place
    split = _read_split("train", tables, certain, root, layout.descend(place), options, main)
    split.notes[:0] = notes
    if options.task == "segmentation" and split.classed and split.masks is None:
        raise LayoutError(
            f"{split.where} has class folders and no masks.\nSet labels= to the masks, or leave task out."
        )
    if options.labels is not None:
        split.own_labels = not isinstance(table, Path) or table.parent not in layout.homes(options.data)
    return split


def stated_targets(split: Split, options: Options) -> tuple[str, ...]:
    """The targets that the layout itself names: the class folders, or every column of Roboflow's _classes.csv."""
    if split.classed and split.by_folder and not options.own_targets:
        return (LABEL,)
    if posixpath.basename(split.where) == "_classes.csv" and split.masks is None and len(split.table.columns) > 2:
        return tuple(split.table.columns.drop([split.id, options.group], errors="ignore"))
    return ()


def chosen_layout(split: Split, options: Options) -> dict[str, str]:
    """What `find_training` had to choose, as paths from the root. A run stores it, and later sessions keep to it."""
    chosen, place = {}, split.images.place
    if options.images is None and place.is_relative_to(split.root) and not layout.is_table(place):
        chosen["images"] = place.relative_to(split.root).as_posix()
    if options.labels is None and not split.own_labels:
        chosen["labels"] = "" if split.where == split.images.where and not layout.is_table(place) else split.where
        if options.id is None and not split.counted:
            chosen["id"] = split.id
    return chosen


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


def find_validation(main: Split, options: Options) -> Split | None:
    root, own_place = main.root, main.images.place
    tables = layout.find_tables(root, "val")[0]
    tables = [path for path in tables if layout.is_table(path) or main.where.endswith(path.suffix)]
    place = layout.counterpart(root, own_place, "val")
    if not tables and (place is None or own_place == root != place):
        return None
    split = _read_split("val", tables, True, root, layout.descend(place or own_place), options, main)
    if len(split.table.columns) == 1 < len(main.table.columns):
        # It may be a single class folder, or have its labels in the file names.
        ways = [with_folders(split, LABEL), _label_by_name(split, options)] if main.by_folder else []
        fitting = [way for way in ways if way and way.table[LABEL].isin(main.table.get(LABEL, ())).all()]
        if not fitting:
            main.problems.append(f"{split.where} has no labels and is left out.")
            return None
        split = fitting[0]
    if split.by_folder:  # train/ and val/ often use the same names
        split = split.assign({"id": split.where + "/" + split.table["id"]})
    return split


def find_external(extra: Any, main: Split, options: Options, read_test: Callable[[], ImageTable | None]) -> Split:
    """`extra` is a path, or a DataFrame such as one of pseudo-labels."""
    options = dataclasses.replace(options, labels=None, images=None, id=None, group=None, asked=(main.id,))
    if isinstance(extra, pd.DataFrame):
        split = _join_frame(extra, main, options, read_test)
        return dataclasses.replace(split, unlisted=split.unlisted[:0])
    split = find_training(dataclasses.replace(options, data=layout.resolve(extra, "external")), main)
    problems = [f"External data: {problem}" for problem in split.problems]
    return dataclasses.replace(split, where=str(split.root / split.where), problems=problems)


def only_table(tables: list[Any], root: Path, options: Options, notes: list[str]) -> tuple[pd.DataFrame, str]:
    """The table as text, and its name for messages."""
    if isinstance(tables[0], pd.DataFrame):
        return as_text(tables[0], "The DataFrame"), "The DataFrame"
    names = [layout.short(path, root) if path.is_relative_to(root) else path.name for path in tables]
    if len(tables) > 1:
        raise LayoutError(f'{root} has several tables: {listed(names)}.\nChoose one: labels="{names[0]}".')
    (path,), (name,) = tables, names
    if path.suffix.lower() == ".npy":
        return as_text(arrays.read_labels(path, set(options.targets) <= {LABEL}), name), name
    return read_table(path, numbered=True, notes=notes, strict=options.rules > SECOND_RULES), name


def _read_split(
    name: str, tables: list[Any], certain: bool, root: Path, place: Path, options: Options, main: Split | None
) -> Split:
    """A table that is `certain` holds the labels. Any other competes with those in records, folders and mask files."""
    mask_folder = layout.find_masks(root, place)
    if tables and isinstance(tables[0], Path) and tree.is_folder(tables[0]):
        mask_folder, tables = tables[0], []
    if not tables and layout.kind(place) is layout.Kind.ARRAYS:
        tables, certain = layout.find_label_arrays(place), True
    holds_images = layout.kind(place) or (place != root and layout.holds_arrays(place))
    if not tables or (holds_images and not certain):
        images = open_images(root, place, name, _is_other_data(place, options))
        return _from_any_labels(name, tables, images, mask_folder, options, main)

    notes: list[str] = []
    rows, where = only_table(tables, root, options, notes)
    split = from_pixels(rows, where, root, options)
    if split is None:
        place = root if matching.spans_folders(rows, root, place) else place
        images = open_images(root, place, name, _is_other_data(place, options, test_folders=place == root))
        split = _from_table(rows, where, images, mask_folder, options)
    split.notes[:0] = notes
    return split


def _is_other_data(place: Path, options: Options, test_folders: bool = False) -> Callable[[str], bool]:
    """Tells the folders under `place` that are given as test or external data, and so hold no training images."""
    given = [path for path in (options.test, *options.external) if isinstance(path, (str, os.PathLike))]
    paths = [Path(path).expanduser().resolve() for path in given] if options.rules > SECOND_RULES else []
    home = place.resolve()
    inside = {path.relative_to(home).as_posix() for path in paths if path.is_relative_to(home)}
    return lambda name: name in inside or (test_folders and "/" not in name and layout.split_of(name) == "test")


def _masks_of(images: ImageSet, folder: Path | None, options: Options) -> tuple[ImageSet, ImageSet | None]:
    """The images, and the mask files in their own folder or among them."""
    if folder:
        return images, open_images(images.root, folder, "train")
    return matching.separate_masks(images) if options.rules > SECOND_RULES else (images, None)


# Labels in a table


def _from_table(rows: pd.DataFrame, where: str, images: ImageSet, mask_folder: Path | None, options: Options) -> Split:
    """The table holds the labels, or only adds columns to mask files or class folders."""
    plain, masks = (images, None) if mask_folder else _masks_of(images, None, options)
    if masks and _has_rows_for(rows, plain, masks, options):
        plain, masks = images, None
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


def _has_rows_for(rows: pd.DataFrame, images: ImageSet, masks: ImageSet, options: Options) -> bool:
    """A file that has a row of its own is an image, whatever its name."""
    id = matching.find_id(rows, Finder(images.names or []), [options.id or "", *options.asked[:1]], "The table")
    return id is None or bool((Finder(masks.names or []).find(rows[id].tolist()) >= 0).any())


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


def _from_any_labels(
    name: str, tables: list[Path], images: ImageSet, mask_folder: Path | None, options: Options, main: Split | None
) -> Split:
    """Other splits follow `main`, and a run that goes on keeps to its first reading. So only the first asks."""
    asks = main is None and options.stored is None and options.rules > SECOND_RULES
    plain, masks = _masks_of(images, mask_folder, options)
    split = from_images(plain, dataclasses.replace(options, id=None))
    if masks and not mask_folder and not _takes_masks_among(split, masks, options, main):
        masks = None
    if split.by_folder and not masks:
        split = _label_by_folder(split)

    side_tables = []
    if options.rules > SECOND_RULES:
        candidates = [*tables, *layout.inner_tables(images.root, images.place, name)]
        side_tables = [found for path in candidates if (found := _side_table(path, split, options))]
    is_labelled = masks is not None or len(split.table.columns) > 1
    if is_labelled and asks:
        for side_table in side_tables:
            _ask_about_table(side_table, split, masks, options)
    lacks_columns = bool({options.id, options.group, *options.targets} - {None, *split.table.columns})
    follows_table = bool(side_tables) and main is not None and main.where != main.images.where
    to_read = [side_table.path for side_table in side_tables] or tables
    if to_read and (lacks_columns or follows_table or not is_labelled):
        notes: list[str] = []
        split = _from_table(*only_table(to_read, images.root, options, notes), images, mask_folder, options)
        split.notes[:0] = notes
        return split

    if options.id and not split.by_folder:
        split = from_images(plain, options)
    if split.classed and asks and options.targets != (LABEL,):
        _ask_about_folders(split, tables, options)
    if side_tables and split.by_folder:
        split = _with_columns(split, side_tables[0])
        tables = [path for path in tables if path != side_tables[0].path]
    if tables:
        split.notes.append(f"Not reading {listed(path.name for path in tables)}. Set labels= to use a table.")
    if masks:
        return with_masks(split, masks, options)
    if name == "train" and split.by_folder and not split.classed:
        return _from_file_names(split, options)
    return split


def _takes_masks_among(split: Split, masks: ImageSet, options: Options, main: Split | None) -> bool:
    """Whether the masks that lie beside their images are the target. If not, they are left out."""
    task = options.task or (options.stored and options.stored.task)
    if main is not None:
        return main.masks is not None
    if task or options.targets:
        return task == "segmentation"
    folders = pd.unique(pd.Series([id.partition("/")[0] for id in split.table[split.id] if "/" in id], dtype=object))
    if len(folders) > 1:
        first = brief((masks.names or [])[0])
        raise LayoutError(
            f"{split.where} has both folders ({listed(folders, 3)}) and masks, such as {first}.\n"
            f'To predict the masks, set task="segmentation". {_CONFIRM}'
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


def _label_by_name(split: Split, options: Options) -> Split | None:
    """With a column of labels, if every file's name is a label and then a number."""
    matches = [_LABEL_AND_NUMBER.fullmatch(stem(id)) for id in split.table[split.id]]
    labels = [match[1] for match in matches if match]
    if len(labels) < len(matches) or options.rules == FIRST_RULES:
        return None
    if any(set(words(label)) & _NO_LABELS or layout.split_of(label) for label in set(labels)):
        return None
    return split.assign({LABEL: labels}, classed=True)


def _from_file_names(split: Split, options: Options) -> Split:
    """For training files that have no other label."""
    labelled = _label_by_name(split, options)
    if labelled is None or _documents_naming(split):
        return split
    labels = pd.unique(labelled.table[LABEL])
    if not 2 <= len(labels) <= len(split.table) // 2:
        return split
    labelled.notes.append(
        f"{split.where}: the labels are read from the start of the file names, as in "
        f"{brief(split.table[split.id].iloc[0])}: {listed(labels, 5)}. Set labels= to use a table."
    )
    return labelled


def _side_table(path: Path, split: Split, options: Options) -> _SideTable | None:
    """None unless the table names the split's images."""
    ids = split.table[split.id]
    try:
        head = read_table(path, rows=HEAD_ROWS)
        if split.by_folder:
            finder = Finder([(split.images.names or [])[at] for at in split.found])
            id = matching.find_id(head, finder, [options.id or "", *options.asked[:1]], path.name)
        else:  # there may be millions of records, so only the column of the same name is tried
            id = split.id if split.id in head and not split.counted else None
        if id is None:
            return None
        table = read_table(path)
    except UserError:  # the user has not asked for this table
        return None
    if split.by_folder:
        rows = finder.find(table[id].tolist())
    else:
        first_rows = pd.Series(np.arange(len(ids)), ids.to_numpy()).groupby(level=0).first()
        rows = first_rows.reindex(table[id], fill_value=ABSENT).to_numpy()
    # Where files are numbered, the index of a list of classes names some of them too.
    is_class_list = split.classed and table[id].str.isdigit().all() and len(table) <= split.table[LABEL].nunique()
    if is_class_list or not (rows >= 0).any():
        return None
    return _SideTable(path, table.drop(columns=id)[rows >= 0], rows[rows >= 0])


def _repeating_labels(side_table: _SideTable, split: Split) -> list[str]:
    """Its columns that sort the images just as a column of the split does."""
    own = [
        pd.factorize(cells.to_numpy()[side_table.rows])[0] for _, cells in split.table.drop(columns=split.id).items()
    ]
    columns = {name: pd.factorize(cells)[0] for name, cells in side_table.columns.items()}
    return [name for name, codes in columns.items() if any(np.array_equal(codes, labels) for labels in own)]


def _ask_about_table(side_table: _SideTable, split: Split, masks: ImageSet | None, options: Options) -> None:
    """Unless the user has chosen, or the table agrees with the other labels, or it has none to offer."""
    if options.targets or options.id or (masks and options.task):
        return
    varying = [name for name, cells in side_table.columns.items() if cells.nunique() > 1 and name != options.group]
    candidates = [
        name for name in varying if stem(side_table.columns[name].iloc[0]) == side_table.columns[name].iloc[0]
    ]
    repeating = _repeating_labels(side_table, split)
    likely = [name for name in candidates if name in options.asked[1:]]
    likely = likely or [name for name in candidates if _LABEL_WORDS & set(words(name))]
    if set(candidates) <= set(repeating) or set(likely) & set(repeating):
        return
    table = layout.short(side_table.path, split.root)
    if masks:
        rival, confirm = f"{masks.where} holds masks", 'To predict the masks, set task="segmentation".'
    elif split.classed:
        rival, confirm = f"they lie in folders ({listed(pd.unique(split.table[LABEL]), 3)})", _CONFIRM
    else:
        own = list(split.table.columns.drop(split.id))
        rival, confirm = "the records have labels too", f"For those, set target= alone to one of: {listed(own)}."
    raise LayoutError(
        f"{table} describes the images, and {rival}. Its columns are: {listed(candidates)}.\n"
        f'To predict one of those, name it, as in labels="{table}", target="{brief((likely or candidates)[0])}". '
        + confirm
    )


def _with_columns(split: Split, side_table: _SideTable) -> Split:
    """The table's other columns, such as the patient, for the folds and for `meta`."""
    taken = {*_repeating_labels(side_table, split), *split.table.columns, MASK}
    columns = side_table.columns[[name for name in side_table.columns if name not in taken]].set_axis(side_table.rows)
    columns = columns[~columns.index.duplicated()].reindex(range(len(split.table)), fill_value="")
    return split.assign({name: cells.to_numpy() for name, cells in columns.items()})


def _ask_about_folders(split: Split, tables: list[Path], options: Options) -> None:
    """Folders also sort images by split, by patient, by source or by their first digits."""
    ids, labels = split.table[split.id], split.table[LABEL]
    folders = pd.unique(labels)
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
    with contextlib.suppress(UserError):  # the user has not asked for this table
        return len(columns) > 1 and set(columns) <= set(read_table(path, rows=1).columns)
    return False


def _documents_naming(split: Split) -> list[Path]:
    """Unlike a list of the classes, labels name the images. No such list is very long, or called train.json."""
    names = {posixpath.basename(id) for id in split.table[split.id]}
    names |= {name for name in map(stem, names) if not name.isdigit() or len(name) > 4}
    found = []
    for path in layout.find_documents(split.root, split.images.place):
        head = tree.read_bytes(path, HEAD_BYTES)[:HEAD_BYTES]
        named = names.intersection(re.findall(r"[\w.-]+", head.decode(errors="replace")))
        cannot_tell = len(head) == HEAD_BYTES or path.suffix.lower() in layout.SPREADSHEETS
        if len(named) > 1 or cannot_tell or words(path.stem) == ["train"]:
            found.append(path)
    return found


# External rows in a DataFrame


def _join_frame(
    frame: pd.DataFrame, main: Split, options: Options, read_test: Callable[[], ImageTable | None]
) -> Split:
    """Test images come before those beside the training images, since the two often have the same names."""
    if frame.empty:
        raise UserError(f"{EXTERNAL_FRAME} is empty.\nGive it a row for each image, or leave `external` out.")
    rows = as_text(frame, EXTERNAL_FRAME)
    by_id = dataclasses.replace(options, id=main.id if main.id in rows else None)
    split = _join_paths(rows, main.root, options) or _join_test(rows, main, by_id, read_test())
    split = split or _try_join(rows, main.images, by_id)
    if split is None:
        raise UserError(
            f"{EXTERNAL_FRAME} names no image of the test data or of the training folder. "
            f"Its columns are: {listed(rows)}.\n"
            "Give it a column with the ids that predictions have, or with the paths of the files."
        )
    return split


def _join_paths(rows: pd.DataFrame, root: Path, options: Options) -> Split | None:
    """Paths are whole, or begin in the data's folder or in the working folder."""
    for name in rows.columns:
        cells = rows[name].str.replace("\\", "/")
        for home in (root, Path.cwd()) if "/" in cells.iloc[0] else ():
            if any(tree.exists(home / cell) for cell in cells.head(100) if cell):
                paths = [os.path.abspath(home / cell) for cell in cells]
                place = Path(os.path.commonpath([os.path.dirname(path) for path in paths]))
                ids = [Path(path).relative_to(place).as_posix() for path in paths]
                images = ImageSet(root, place, [id for id in dict.fromkeys(ids) if tree.exists(place / id)])
                split = join(rows.assign(**{name: ids}), EXTERNAL_FRAME, images, dataclasses.replace(options, id=name))
                # The whole path is the id, or 1.jpg would be taken for the training image of that name.
                return split.assign({name: cells})
    return None


def _join_test(rows: pd.DataFrame, main: Split, options: Options, test: ImageTable | None) -> Split | None:
    """The rows also get the test table's other columns, such as those of `meta`."""
    if test is None:
        return None
    images = ImageSet(main.root, main.root / "the test data", packed=test.source)
    if test.ids.is_unique:
        images.names = test.ids.tolist()
    else:  # an id has several images, and each becomes a row
        images.features = test.ids.to_frame()
    split = _try_join(rows, images, options)
    if split is None:
        return None
    split.notes.append(f"{EXTERNAL_FRAME} names {len(split.table):,} images of the test data.")
    # A lone column of labels may have any name, which it keeps only while it is alone.
    if len(rows.columns) == 2 and not (set(rows) - {split.id}) & set(main.table):
        return split
    more = [name for name in test.table if name in main.table and name not in (main.id, *rows)]
    return split.assign({name: test.table[name].to_numpy()[split.found] for name in more})


def _try_join(rows: pd.DataFrame, images: ImageSet, options: Options) -> Split | None:
    if images.names is None and images.features is None:  # known by position alone
        return None
    try:
        return join(rows, EXTERNAL_FRAME, images, options)
    except LayoutError:
        return None
