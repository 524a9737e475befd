"""From a path and what the user states to the training and the test data.

Every split takes one path: a table and a source of images, each from the recipe's Competition or else from the files,
and then the encoding of its labels.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd

from kitlib.base import checks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import hooks, layout, testset, trainset, tree
from kitlib.data.competition import Competition
from kitlib.data.image_table import ANY, TRAIN_ONLY, VALIDATION, ImageTable, plain
from kitlib.data.label_sets import LabelSets
from kitlib.data.layout import LayoutError
from kitlib.data.schema import MASK_CLASSES, MISSING, RLE_ORDERS, SECOND_RULES, TASKS, OwnTargets, Schema
from kitlib.data.split import Options, Split, share, share_with
from kitlib.data.tables import column, listed, read_table
from kitlib.data.targets import read_targets
from kitlib.data.testset import NoTestImages
from kitlib.loading.source import digest

T = TypeVar("T")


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
    missing: "error" refuses rows without a label or a readable image, and "skip" leaves them out.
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
        missing="skip" if checks.choice("missing", missing, MISSING) == "skip" else "error",
        unlisted_empty=missing == "empty",
        rle_order=None if rle_order is None else checks.choice("rle_order", rle_order, RLE_ORDERS),
        mask_classes=None if mask_classes is None else checks.choice("mask_classes", mask_classes, MASK_CLASSES),
    )
    return read_training(options)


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
        return hooks.defines(self.options, *names)

    def training(self, stored: Schema | None = None) -> ImageTable:
        return read_training(self.options, stored)

    def test(self, path: Location, schema: Schema, sample: Location | None) -> ImageTable | None:
        return read_test(self.options, path, schema, sample)


def advice(data: Location) -> str:
    """The files that were found, and a kit.Competition to start from."""
    return layout.advice(layout.start(data, "data")[0])


# Training data


def read_training(options: Options, stored: Schema | None = None) -> ImageTable:
    """The training, validation and external rows. With the `stored` schema of a run, they are read as it read them."""
    root = layout.start(options.data, "data")[0]
    if stored:
        options = dataclasses.replace(options, stored=stored, rules=stored.rules, rle_order=stored.rle_order)
    notes: list[str] = []
    options = _with_sample(hooks.with_class_settings(options), root, notes)
    try:
        main = hooks.training_split(options)
    except LayoutError as error:
        raise UserError(f"{error}\n{layout.advice(root)}") from None

    validation, test = _splits_beside(main, options)
    if hooks.defines(options, "table", "load"):
        test = hooks.folder_of(options)
    array_files = bool(main.images.names and layout.is_array(main.images.names[0]))

    def read_test_for_ids() -> ImageTable | None:
        like = Schema(None, main.id, suffixed=main.suffixed, rules=options.rules, array_files=array_files)
        path = options.test or test
        return read_test(options, path, like, options.sample) if path else None

    external = [trainset.find_external(extra, main, options, read_test_for_ids) for extra in options.external]
    targets = options.targets or trainset.stated_targets(main, options)
    data, splits = read_targets([main, *validation, *external], dataclasses.replace(options, targets=targets))
    data.notes += notes
    data.problems += [warning for split in splits for warning in split.unlisted_warning()]
    data.sample, data.test = layout.find_sample(root), test
    data.schema.array_files = array_files
    if stored:
        data.schema.literal, data.schema.photographs = stored.literal, stored.photographs
    if hooks.defines(options, "load"):  # an edit to it changes the pixels, but it is still the same data
        data.originals = digest("load", *(split.source().fingerprint() for split in external))
    else:
        data.schema.layout = trainset.chosen_layout(main, options)

    roles = [ANY] + [VALIDATION] * len(validation) + [TRAIN_ONLY] * len(external)
    if len(splits) > 1:
        data.roles = np.repeat(roles, [len(split.table) for split in splits]).astype(np.int8)
        _check_new_classes(data, options)
    data.groups = _groups(splits, data, options.group and column(data.table, options.group, main.where))
    return data


def _with_sample(options: Options, root: Path, notes: list[str]) -> Options:
    """The sample's columns hint at the id and the target."""
    sample = layout.resolve(options.sample, "sample") if options.sample else layout.find_sample(root)
    asked = (
        tuple(read_table(sample, rows=1, notes=notes, strict=options.rules > SECOND_RULES).columns) if sample else ()
    )
    return dataclasses.replace(options, sample=sample if options.sample else None, asked=asked)


def _splits_beside(main: Split, options: Options) -> tuple[list[Split], Path | None]:
    """The validation split, if there is one, and the place of the test data."""
    root, images = main.root, main.images
    if hooks.defines(options, "load", "mask"):
        names = [name for kind in tree.entries(root, layout.GLANCE) for name in kind if layout.split_of(name) == "val"]
        if names:
            main.problems.append(
                f"{names[0]} is read only if the recipe's table lists its rows. To validate on them, set fold_column."
            )
        return [], None if hooks.defines(options, "load") else testset.find_test(main)
    is_class_root = images.place == root and main.by_folder
    is_lone_file = not (images.names or tree.is_folder(images.place) or layout.split_of(images.place.name))
    if is_class_root or is_lone_file:
        return [], None

    validation, test = trainset.find_validation(main, options), testset.find_test(main)
    if validation and (validation.images.place, validation.images.names) == (images.place, images.names):
        share(main, validation.found, validation.where)
        validation.unlisted = validation.unlisted[:0]
    if testset.shares_folder(main, test):
        share_with(main, "test")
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
        if not options.classes and not options.stored and not options.own_targets and options.rules > SECOND_RULES:
            line = f"classes={classes!r}" if len(repr(classes)) < 200 else "`classes` to the list of all classes"
            raise UserError(f"{text}\nName them as the training data does. If they are new classes, set {line}.")
        data.problems.append(text)


def _groups(splits: list[Split], data: ImageTable, group: str | None) -> np.ndarray | None:
    """Rows belong together if they share an image, an id or a value of the group column, even through other rows."""
    same = _same_images(splits)
    if not group:
        return same.astype(np.int64) if same.max() + 1 < len(same) else None
    from scipy.sparse import coo_matrix, csgraph

    values, known = pd.factorize(data.table[group])[0], (data.table[group] != "").to_numpy()
    if blank := int((~known & (data.roles != TRAIN_ONLY)).sum()):
        data.problems.append(f"{blank:,} rows have a blank {brief(group)}. Each counts as a group of its own.")
    edges = (same[known], len(same) + values[known])
    graph = coo_matrix((np.ones(known.sum(), bool), edges), shape=(2 * len(same),) * 2)
    return pd.factorize(csgraph.connected_components(graph, directed=False)[1][same])[0].astype(np.int64)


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

    def text(cells: Any) -> bytes:
        return "\0".join(map(str, cells.tolist())).encode(errors="surrogateescape")

    def array(values: np.ndarray | None) -> bytes:
        return b"" if values is None else values.tobytes()

    def labels() -> Iterable[Any]:
        if isinstance(data.targets, LabelSets):  # the same bytes as if they were one table
            return (block.data for block in data.targets.blocks())
        return [data.masks.fingerprint().encode() if data.masks else array(data.targets)]

    def checksum(content: bytes | Iterable[Any]) -> str:
        total = hashlib.sha256()
        parts: Iterable[Any] = [content] if isinstance(content, bytes) else content
        for part in parts:
            total.update(part)
        return total.hexdigest()[:16]

    contents: dict[str, bytes | Iterable[Any]] = {
        "ids": text(data.ids),
        "images": (data.originals or data.source.fingerprint()).encode(),
        "labels": labels(),
        "classes": text(np.array([data.schema.task, *data.schema.classes], object)),
        "groups": array(data.groups) + b"\0" + array(data.roles),
    }
    contents |= {f"column {name}": text(data.table[column(data.table, name, "The table")]) for name in columns}
    return {name: checksum(content) for name, content in contents.items()}


# Test data


def read_test(options: Options, path: Location, schema: Schema, sample: Location | None = None) -> ImageTable | None:
    """Read without labels. A sample submission decides which images count, and how their ids are spelled.

    `path` is a folder, a file, a table, or a competition's root. None if the Competition has no test data.
    """
    root, table, place = layout.start(path, "test")
    home = _folder_holding(layout.resolve(path, "test"))
    is_own = hooks.defines(options, "table", "load", "submission")
    if sample:
        sample = layout.resolve(sample, "sample")
    elif is_own or not (table or place):
        sample = layout.find_sample(layout.start(home, "test")[0] if is_own else root)
    if not options.sample and not hooks.defines(options, "submission") and schema.rules > SECOND_RULES:
        for folder in root, home:
            if not sample or sample == layout.find_sample(folder):
                testset.require_one_sample(folder)

    sample = Path(sample) if sample else None
    notes: list[str] = []
    asked = testset.asked_ids(sample, schema, notes) if sample else None
    is_empty = sample is not None and not testset.has_test_files(root)
    try:
        data = hooks.test_data(dataclasses.replace(options, data=home, sample=sample), path, schema, asked, is_empty)
    except LayoutError as error:
        if sample and is_empty:
            raise NoTestImages(sample) from error
        raise
    if data is not None:
        data.problems += notes
    return data


def _folder_holding(test: Path) -> Path:
    """A Competition's `folder` is the whole data also when the user names only its test part."""
    if not test.is_dir():
        return test.parent
    names = [name for kind in tree.entries(test, layout.GLANCE) for name in kind]
    is_whole = any(layout.is_table(Path(name)) or name.lower() in ("test", "train") for name in names)
    return test.parent if layout.split_of(test.name) == "test" and not is_whole else test
