"""From a path and what the user states to the training and the test data.

Every split takes one path: a table and a source of images, each from the recipe's Competition or else from the files,
and then the encoding of its labels.
"""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd

from kitlib.base import checks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import discovery, layout, testset, tree
from kitlib.data.competition import LOOKED_AT, Competition, Context, defines, open_competition, with_class_settings
from kitlib.data.folds import linked
from kitlib.data.image_table import ANY, TRAIN_ONLY, VALIDATION, ImageTable, plain
from kitlib.data.labels import LabelSets
from kitlib.data.layout import LayoutError
from kitlib.data.schema import MASK_CLASSES, MISSING, RLE_ORDERS, TASKS, Options, OwnTargets, Schema
from kitlib.data.split import ImageSet, Split, join
from kitlib.data.tables import as_text, column, listed, read_table
from kitlib.data.targets import read_targets
from kitlib.loading.limits import Unreadable
from kitlib.loading.source import Source, digest, spread

T = TypeVar("T")
EXTERNAL_FRAME = "The external DataFrame"
ARCHIVES = (".7z", ".rar", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")  # that cannot be read in place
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


class NoTestImages(UserError):
    """There is a sample, but no test image yet. Some competitions add them only when a notebook is scored."""

    def __init__(self, sample: Path) -> None:
        super().__init__(f"No test images were found for {sample}.\nSet `test` to the folder that holds them.")
        self.sample = sample


def read(
    path: Location,
    labels: Any = None,
    id: str | None = None,
    target: str | Sequence[str] | None = None,
    group: str | Literal[False] | None = None,
    *,
    task: str | None = None,
    classes: Sequence[str | int] | None = None,
    images: Location | None = None,
    external: Any = None,
    missing: str = "error",
    rle_order: str | None = None,
    mask_classes: str | None = None,
) -> ImageTable:
    """Read a folder, archive, table or record file. What is left out is worked out; docs/data.md shows how.

    path: the folder or file with the data.
    labels: the table of labels: a CSV file or a DataFrame.
    id: the column that names each image.
    target: the column or columns to predict.
    group: a column whose rows stay in one fold, such as the patient.
    task: the kind of problem, such as "binary", "multiclass", "multilabel", "regression" or "segmentation".
    classes: the classes in order: grades from low to high, and of two the positive one last.
    images: where the images are, if there are several places.
    external: more data, used in the training folds only.
    missing: "error" refuses rows without a label or a readable image, and "skip" leaves them out. With "empty", an
        image that has no row in a table of run lengths has an empty mask.
    rle_order: the direction of run lengths, "columns" or "rows".
    mask_classes: "each" value in the mask files is a class, or all are "one".

    Example: data = kit.read("images")
    """
    options = Options(
        data=path,
        labels=_optional(checks.table, "labels", labels),
        images=images,
        external=_optional(checks.paths, "external", external) or (),
        id=_optional(checks.text, "id", id),
        targets=_optional(checks.columns, "target", target) or (),
        group=None if group is False else _optional(checks.text, "group", group),
        task=None if task is None else checks.choice("task", task, TASKS),
        classes=_optional(checks.classes, "classes", classes) or (),
        rle_order=None if rle_order is None else checks.choice("rle_order", rle_order, RLE_ORDERS),
        mask_classes=None if mask_classes is None else checks.choice("mask_classes", mask_classes, MASK_CLASSES),
    )
    return read_training(options.with_missing(checks.choice("missing", missing, MISSING)))


def _optional(check: Callable[[str, Any], T | None], name: str, value: Any) -> T | None:
    return None if value is None else check(name, value)


@dataclasses.dataclass(frozen=True)
class Reader:
    """A run's training and test data, as its settings and its recipe state them."""

    config: Any  # a kit.Config
    kind: type[Competition] | None = None
    texts: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the recipe's source, by file name
    own_targets: OwnTargets | None = None  # of the recipe's task

    @property
    def options(self) -> Options:
        return Options.of(self.config, competition=self.kind, sources=self.texts, own_targets=self.own_targets)

    def defines(self, *names: str) -> bool:
        return defines(self.options, *names)

    def training(self, stored: Schema | None = None) -> ImageTable:
        return read_training(self.options, stored)

    def test(self, path: Location, schema: Schema, sample: Location | None) -> ImageTable | None:
        return read_test(self.options, path, schema, sample)


# Training data


def read_training(options: Options, stored: Schema | None = None) -> ImageTable:
    """The training, validation and external rows. With the `stored` schema of a run, nothing is worked out again."""
    options, notes = with_class_settings(options), list[str]()
    root = layout.start(options.data, "data")[0]
    is_settled = stored is not None and not options.own_targets  # a task's own targets are made anew
    if stored:
        task = options.task or (stored.task if is_settled else None)
        options = dataclasses.replace(options, stored=stored, task=task, rle_order=stored.rle_order)
    sample = layout.resolve(options.sample, "sample") if options.sample else layout.find_sample(root)
    if sample:  # its columns hint at the id and the target
        asked = tuple(read_table(sample, rows=1, strict=not stored).columns)
        options = dataclasses.replace(options, sample=options.sample and sample, asked=asked)

    context = open_competition(options)
    try:
        main = context.split("train")
    except LayoutError as error:
        raise UserError(f"{error}\n{advice(options.data)}") from None
    assert main
    validation, test = _splits_beside(main, options)
    if defines(options, "table", "load"):
        test = context.competition.folder
    array_files = bool(main.images.names and layout.is_array(main.images.names[0]))
    like = Schema(None, main.id, suffixed=main.suffixed, array_files=array_files)
    external = [_external(extra, main, options, options.test or test, like) for extra in options.external]

    targets = options.targets or discovery.stated_targets(main, options)
    if stored and is_settled and main.masks is None:
        targets = targets or tuple(stored.targets)
    data, splits = read_targets([main, *validation, *external], dataclasses.replace(options, targets=targets))
    data.notes += notes
    data.problems += [warning for split in splits for warning in split.unlisted_warning()]
    data.sample, data.test = layout.find_sample(root), test
    data.schema.array_files = array_files
    if defines(options, "load"):  # an edit to it changes the pixels, but it is still the same data
        data.originals = digest("load", *(split.source().fingerprint() for split in external))
    else:
        data.schema.layout = discovery.chosen_layout(main, options)
    if len(splits) > 1:
        roles = [ANY] + [VALIDATION] * len(validation) + [TRAIN_ONLY] * len(external)
        data.roles = np.repeat(roles, [len(split.table) for split in splits]).astype(np.int8)
        _check_new_classes(data, options)
    data.groups = _groups(splits, data, options.group and column(data.table, options.group, main.where))
    return data


def _splits_beside(main: Split, options: Options) -> tuple[list[Split], Path | None]:
    """The validation split, if there is one, and the place of the test data."""
    root, images = main.root, main.images
    if defines(options, "load", "mask"):
        names = [name for kind in tree.entries(root, layout.GLANCE) for name in kind if layout.split_of(name) == "val"]
        if names:
            main.problems.append(
                f"{names[0]} is read only if the recipe's table lists its rows. To validate on them, set fold_column."
            )
        return [], None if defines(options, "load") else testset.find_test(main)
    is_class_root = images.place == root and main.by_folder
    is_lone_file = not (images.names or tree.is_folder(images.place) or layout.split_of(images.place.name))
    if is_class_root or is_lone_file:
        return [], None

    validation, test = discovery.find_validation(main, options), testset.find_test(main)
    if validation and (validation.images.place, validation.images.names) == (images.place, images.names):
        main.unlisted, main.listed_in = np.setdiff1d(main.unlisted, validation.found), [validation.where]
        validation.unlisted = validation.unlisted[:0]
    return [validation] if validation else [], test


def _check_new_classes(data: ImageTable, options: Options) -> None:
    """A class that the training data lacks is usually one of its classes under another name."""
    if not data.schema.kind.one_class:
        return
    for role, name in (TRAIN_ONLY, "external"), (VALIDATION, "validation"):
        new = np.setdiff1d(plain(data, data.roles == role), plain(data, data.roles == ANY))
        if not len(new):
            continue
        classes = data.schema.classes
        text = f"Only the {name} data has these classes: {listed(classes[at] for at in new)}."
        if not options.classes and not options.stored and not options.own_targets:
            line = f"classes={classes!r}" if len(repr(classes)) < 200 else "`classes` to the list of all classes"
            raise UserError(f"{text}\nName them as the training data does. If they are new classes, set {line}.")
        data.problems.append(text)


def _groups(splits: list[Split], data: ImageTable, group: str | None) -> np.ndarray | None:
    """Rows belong together if they share an image, an id or a value of the group column, even through other rows."""
    same = _same_images(splits)
    if not group:
        return same.astype(np.int64) if same.max() + 1 < len(same) else None
    blank = (data.table[group] == "").to_numpy()
    own_blanks = int((blank & (data.roles != TRAIN_ONLY)).sum())
    if own_blanks:
        data.problems.append(f"{own_blanks:,} rows have a blank {brief(group)}. Each counts as a group of its own.")
    codes = np.where(blank, -1 - np.arange(len(blank)), pd.factorize(data.table[group])[0])
    return linked([same, pd.factorize(codes)[0]]).astype(np.int64)


def _same_images(splits: list[Split]) -> np.ndarray:
    """A number for each row, shared by the rows of one file or one record id. train.csv and val.csv may share files."""
    folders, keys = [(split.images.place, split.images.names) for split in splits], []
    for at, split in enumerate(splits):
        if split.images.names:
            keys.append(split.found * len(splits) + folders.index((split.images.place, split.images.names)))
        else:
            keys.append(pd.factorize(split.table[split.id])[0] * len(splits) + at)
    return pd.factorize(np.concatenate(keys))[0]


def fingerprint(data: ImageTable, columns: Sequence[str] = ()) -> dict[str, str]:
    """What a run must find unchanged in a later session, in parts so that it can say which differs."""

    def text(cells: Iterable[object]) -> list[bytes]:
        return ["\0".join(map(str, cells)).encode(errors="surrogateescape")]

    def array(values: np.ndarray | None) -> bytes:
        return b"" if values is None else values.tobytes()

    def checksum(blocks: Iterable[Any]) -> str:
        total = hashlib.sha256()
        for block in blocks:
            total.update(block)
        return total.hexdigest()[:16]

    labels: Iterable[Any]
    if isinstance(data.targets, LabelSets):  # the same bytes as if they were one table
        labels = (block.data for block in data.targets.blocks())
    else:
        labels = [data.masks.fingerprint().encode() if data.masks else array(data.targets)]
    parts = {
        "ids": text(data.ids.tolist()),
        "images": text([data.originals or data.source.fingerprint()]),
        "labels": labels,
        "classes": text([data.schema.task, *data.schema.classes]),
        "groups": [array(data.groups), b"\0", array(data.roles)],
    }
    for name in columns:
        parts[f"column {name}"] = text(data.table[column(data.table, name, "The table")].tolist())
    return {name: checksum(blocks) for name, blocks in parts.items()}


# External data


def _external(extra: Any, main: Split, options: Options, test: Location | None, like: Schema) -> Split:
    """`extra` is a path, or a DataFrame such as one of pseudo-labels. `like` is how to read the `test` data."""
    own = dataclasses.replace(options, labels=None, images=None, id=None, group=None, asked=(main.id,))
    if not isinstance(extra, pd.DataFrame):
        split = discovery.find_training(dataclasses.replace(own, data=layout.resolve(extra, "external")), main)
        problems = [f"External data: {problem}" for problem in split.problems]
        return dataclasses.replace(split, where=str(split.root / split.where), problems=problems)
    if extra.empty:
        raise UserError(f"{EXTERNAL_FRAME} is empty.\nGive it a row for each image, or leave `external` out.")

    rows = as_text(extra, EXTERNAL_FRAME)
    by_id = dataclasses.replace(own, id=main.id if main.id in rows else None)
    joined = _join_paths(rows, main.root, own)
    if joined is None and test:  # before the training folder, since the two often have the same names
        joined = _join_test(rows, main, by_id, read_test(options, test, like, options.sample))
    joined = joined or _try_join(rows, main.images, by_id)
    if joined is None:
        raise UserError(
            f"{EXTERNAL_FRAME} names no image of the test data or of the training folder. "
            f"Its columns are: {listed(rows)}.\n"
            "Give it a column with the ids that predictions have, or with the paths of the files."
        )
    return dataclasses.replace(joined, unlisted=joined.unlisted[:0])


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


# Test data


def read_test(options: Options, path: Location, schema: Schema, sample: Location | None = None) -> ImageTable | None:
    """Read without labels. A sample submission decides which images count, and how their ids are spelled.

    `path` is a folder, a file, a table, or a competition's root. None if the Competition has no test data.
    """
    root, table, place = layout.start(path, "test")
    home = _folder_holding(layout.resolve(path, "test"))
    if sample:
        sample = layout.resolve(sample, "sample")
    elif defines(options, "table", "load", "submission"):
        sample = layout.find_sample(layout.start(home, "test")[0])
    else:
        sample = None if table or place else layout.find_sample(root)
    if not options.sample and not defines(options, "submission") and not schema.literal:
        for folder in root, home:
            if not sample or sample == layout.find_sample(folder):
                testset.require_one_sample(folder)

    notes: list[str] = []
    form = read_table(sample, numbered=True) if sample else None
    asked = None if form is None else form[[testset.key_of(form, schema)]]
    context = open_competition(dataclasses.replace(options, data=home, sample=sample), schema)
    may_come_later = sample is not None and not testset.has_test_files(root)
    try:
        data = _test_rows(context, path, sample, asked, may_come_later)
    except LayoutError as error:
        if sample and may_come_later:
            raise NoTestImages(sample) from error
        raise
    if data is not None:
        data.problems += notes
        data.submission = context.submission if defines(options, "submission") else None
    return data


def _test_rows(
    context: Context, path: Location, sample: Path | None, asked: pd.DataFrame | None, may_come_later: bool
) -> ImageTable | None:
    options = context.options
    if defines(options, "submission") and defines(options, "table"):
        asked = None  # the recipe lists the rows and fills the sample
    try:
        split = context.split("test", path, asked)
        if split and may_come_later and defines(options, "load"):
            _require_any_image(split.source())
    except UserError as error:
        if sample and may_come_later and defines(options, "table", "load"):  # the recipe fails in a way of its own
            raise NoTestImages(sample) from error
        raise
    if split is None:
        return None
    try:
        return testset.as_table(split, context.schema, sample, asked)
    except UserError:
        if not defines(options, "submission"):
            raise
        return testset.as_table(split, context.schema, sample, None)  # its sample's ids need not name images


def _require_any_image(source: Source) -> None:
    errors = []
    for index in spread(len(source), LOOKED_AT):
        try:
            source.load(index)
            return
        except Unreadable as error:
            errors.append(error)
    raise errors[0]


def _folder_holding(test: Path) -> Path:
    """A Competition's `folder` is the whole data also when the user names only its test part."""
    if not test.is_dir():
        return test.parent
    names = [name for kind in tree.entries(test, layout.GLANCE) for name in kind]
    is_whole = any(layout.is_table(name) or name.lower() in ("test", "train") for name in names)
    return test.parent if layout.split_of(test.name) == "test" and not is_whole else test


# When the reader gives up, or asks


def advice(data: Location) -> str:
    """The files that were found, and a kit.Competition to start from."""
    root = layout.start(data, "data")[0]
    folders, files = tree.entries(root, layout.GLANCE)
    if not folders and not files:
        return "No files were found there."
    folders.sort(key=lambda name: (layout.split_of(name) != "train", not layout.split_of(name)))
    lines = ["These files were found:"]
    if files:
        lines.append(f"    {listed(files, 12)}")
    lines += [f"    {_first_files(root, name)}" for name in folders[:8]]
    if len(folders) > 8:
        lines.append("    and more folders")
    archives = [name for name in files if name.lower().endswith(ARCHIVES)]
    if archives:
        archive = next((name for name in archives if layout.split_of(name) == "train"), archives[0])
        lines.append(
            f"Only zip files are read in place. Unpack {brief(archive)} first, in a cell above "
            "(on Kaggle into /kaggle/temp), and give that folder."
        )
    lines.append("For a layout that kitlib does not know, start from this in the recipe (docs/data.md):")
    return "\n".join([*lines, "", TEMPLATE])


def _first_files(root: Path, folder: str) -> str:
    """Inputs are network-backed and may hold millions of files, so this follows one path down."""
    try:
        folders, files = tree.entries(root / folder, layout.GLANCE)
        while folders and not files and folder.count("/") < 2 * tree.DEPTH:
            folder += f"/{folders[0]}"
            folders, files = tree.entries(root / folder, layout.GLANCE)
    except UserError:  # a closed folder must not hide the message that this look is for
        return f"{brief(folder)}/ cannot be read"
    return f"{brief(folder)}/: {listed(files[:3]) or 'no files'}{', ...' if len(files) > 3 else ''}"
