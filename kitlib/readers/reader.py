"""From a path and a few optional settings to a Dataset."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd

from kitlib.base import checks, compound
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.data.formats import arrays
from kitlib.data.tables import as_text, column, listed, read_table
from kitlib.feed.dataset import ANY, FIRST_RULES, MASK_CLASSES, RLE_ORDERS, TRAIN_ONLY, VALIDATION, Dataset
from kitlib.feed.kinds import TASKS
from kitlib.feed.label_sets import LabelSets
from kitlib.readers import assembly, external_rows, parts
from kitlib.readers.external_rows import ReadTest
from kitlib.readers.finding import layout, row_arrays, sharing, tree
from kitlib.readers.finding.matching import GaveUp, Pictures, open_pictures
from kitlib.readers.labelling import implied
from kitlib.readers.parts import Given, Part, Reading
from kitlib.readers.skeleton.advice import advice
from kitlib.readers.testset import find_test, read_test, shares_folder

T = TypeVar("T")

MISSING = ("error", "skip")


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
) -> Dataset:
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
    labels = _optional(compound.table, "labels", labels)
    given = Given(
        id=_optional(checks.text, "id", id),
        targets=_optional(compound.columns, "target", target) or (),
        task=None if task is None else checks.choice("task", task, TASKS),
        group=None if group is False else _optional(checks.text, "group", group),
        rle_order=None if rle_order is None else checks.choice("rle_order", rle_order, RLE_ORDERS),
        mask_classes=None if mask_classes is None else checks.choice("mask_classes", mask_classes, MASK_CLASSES),
        classes=_optional(compound.classes, "classes", classes) or (),
    )
    extras = _optional(compound.paths, "external", external) or ()
    return read_given(path, given, labels, images, extras, checks.choice("missing", missing, MISSING))


def read_given(
    path: Location,
    given: Given,
    labels: Any,
    images: Location | None,
    extras: Sequence[Any],
    missing: str,
    named_test: ReadTest | None = None,
) -> Dataset:
    """`read`, of arguments that are checked. `named_test` stands in for the test data that is found."""
    reading, table, place = begin(path, given, labels, images, missing)
    root, sample = reading.root, layout.find_sample(reading.root)
    try:
        main = training_part(table, place, reading, given)
    except GaveUp as error:
        raise UserError(f"{error}\n{advice(root, table)}") from None
    found, place = [(main, ANY)], main.pictures.place

    # Among class folders, test/ would be a class. A lone record file has no splits beside it.
    splits = not (place == root and main.by_folder) and (
        main.pictures.names or tree.is_folder(place) or layout.split_of(place.name)
    )
    if splits and (validation := _validation_part(main, reading, given)):
        found.append((validation, VALIDATION))
    test = find_test(root, place) if splits else None
    shared = bool(splits) and shares_folder(root, place, test)
    together = [part for part, _ in found if (part.pictures.place, part.pictures.names) == (place, main.pictures.names)]
    sharing.settle(together, sharing.tables_of(root, "test") if shared else [], reading)
    if shared and not test and sample and sharing.names_others(sample, main):
        test = root
    tested = named_test or (lambda schema: read_test(test, schema, sample, images) if test else None)
    found += [(external_part(extra, main, reading, given, tested), TRAIN_ONLY) for extra in extras]
    data = assembly.assemble(found, given, reading)
    data.sample, data.test = sample, test
    data.schema.array_files = bool(main.pictures.names and row_arrays.is_array(main.pictures.names[0]))
    return data


def begin(
    path: Location, given: Given, labels: Any, images: Location | None, missing: str
) -> tuple[Reading, Any, Path | None]:
    """A new reading, with the table and the place of the pictures as far as the user has named them."""
    root, table, place = layout.start(path, "data")
    sample = layout.find_sample(root)
    reading = Reading(root, given.id, missing, targets=given.targets, rules=given.rules)
    if sample and _is_read(sample, reading):
        reading.asked = list(read_table(sample, rows=1, notes=reading.notes).columns)
    homes = root, layout.resolve(path, "data")  # they differ where the data is wrapped in another folder
    if images is not None:
        place = layout.resolve(images, "images", *homes)
    if labels is not None:
        table = labels if isinstance(labels, pd.DataFrame) else layout.resolve(labels, "labels", *homes)
        reading.own_labels = isinstance(table, pd.DataFrame) or table.parent not in homes
    return reading, table, place


def fingerprint(data: Dataset, columns: Sequence[str] = ()) -> dict[str, str]:
    """What a run must find unchanged in a later session, in parts so that it can say which differs."""

    def text(cells: Any) -> bytes:
        return "\0".join(map(str, cells.tolist())).encode(errors="surrogateescape")

    def array(values: np.ndarray | None) -> bytes:
        return b"" if values is None else values.tobytes()

    def labels() -> Iterable[Any]:
        if isinstance(data.targets, LabelSets):  # the same bytes as if they were one table
            return (block.data for block in data.targets.blocks())
        return [data.masks.fingerprint().encode() if data.masks else array(data.targets)]

    def digest(content: bytes | Iterable[Any]) -> str:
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
    return {name: digest(content) for name, content in contents.items()}


def _optional(check: Callable[[str, Any], T | None], name: str, value: Any) -> T | None:
    return None if value is None else check(name, value)


def training_part(table: Any, place: Path | None, reading: Reading, given: Given) -> Part:
    """Choose the table and the pictures, as far as the user has not, and join them."""
    root = reading.root
    tables, certain = ([table], True) if table is not None else layout.find_tables(root, "train")
    tables = tables if certain else [path for path in tables if _is_read(path, reading)]
    if place is None and not certain and layout.is_a_class(root, "train"):
        place = root
    if place is None:
        place = layout.find_images(root, "train", reading.notes) or layout.unsplit_images(root, reading.notes)
        place = place if layout.kind(place) else row_arrays.find(root, "train") or place
    return _part(tables, certain, layout.descend(place), "train", reading, given)


def _validation_part(main: Part, reading: Reading, given: Given) -> Part | None:
    tables = layout.find_tables(reading.root, "val")[0]
    tables = [path for path in tables if layout.is_table(path) or main.where.endswith(path.suffix)]
    place = layout.counterpart(reading.root, main.pictures.place, "val", [])
    if not tables and (place is None or main.pictures.place == reading.root != place):
        return None
    part = _part(tables, True, layout.descend(place or main.pictures.place), "val", reading, given)
    if len(part.table.columns) == 1 < len(main.table.columns):
        if not (labelled := implied.like(main, part, reading)):
            reading.problems.append(f"{part.where} has no labels and is left out.")
            return None
        part = labelled
    if part.by_folder:  # train/ and val/ often use the same names
        part.table = part.table.assign(id=part.where + "/" + part.table["id"])
    return part


def external_part(extra: Any, main: Part, reading: Reading, given: Given, tested: ReadTest) -> Part:
    if isinstance(extra, pd.DataFrame):
        return external_rows.part_of(extra, main, reading, tested)
    root, table, place = layout.start(extra, "external")
    own = Reading(root, None, reading.missing, [main.id], reading.targets, rules=reading.rules)
    part = training_part(table, place, own, dataclasses.replace(given, id=None, group=None))
    reading.notes += own.notes
    reading.problems += [f"External data: {problem}" for problem in own.problems]
    return dataclasses.replace(part, where=str(root / part.where))


def _part(tables: list[Any], certain: bool, place: Path, split: str, reading: Reading, given: Given) -> Part:
    """A table that is not `certain` to hold the labels gives way to labels in records, folders or mask files."""
    root, masks = reading.root, layout.find_masks(reading.root, place)
    if tables and isinstance(tables[0], Path) and tree.is_folder(tables[0]):
        masks, tables = tables[0], []
    if not tables and layout.kind(place) is layout.Kind.ARRAYS:
        tables, certain = layout.find_label_arrays(place), True

    if tables and (certain or not (layout.kind(place) or (place != root and row_arrays.holds_arrays(place)))):
        rows, where = only_table(tables, reading)
        if pixels := parts.from_pixels(rows, root / where, reading):
            return pixels
        place = root if layout.spans_folders(rows, root, place) else place
        pictures = open_pictures(
            place, split, (lambda name: layout.split_of(name) == "test") if place == root else None
        )
        return _with_table(rows, where, pictures, masks, reading, given)

    pictures = open_pictures(place, split)
    trial = dataclasses.replace(reading, id=None if tables else reading.id, problems=[])
    part = parts.from_pictures(pictures, trial)
    if part.by_folder and not masks:
        part = parts.label_by_folder(part, trial)
    wanted = {given.id, given.group, *given.targets} - {None, *part.table.columns}
    if tables and (wanted or not (masks or len(part.table.columns) > 1)):
        return _with_table(*only_table(tables, reading), pictures, masks, reading, given)
    reading.problems += trial.problems
    if tables:
        reading.notes.append(f"Not reading {listed(path.name for path in tables)}. Set labels= to use a table.")
    if masks:
        return parts.with_masks(part, masks, reading)
    if split == "train" and part.by_folder and not part.classed:
        return implied.from_names(part, reading)
    if split == "train" and part.classed and given.targets != ("label",):
        implied.question_folders(part, tables, reading)
    return part


def _with_table(
    rows: pd.DataFrame, where: str, pictures: Pictures, masks: Path | None, reading: Reading, given: Given
) -> Part:
    """The table holds the labels, or only adds columns to mask files or class folders."""
    part = parts.join(rows, pictures, where, reading)
    if masks:
        return parts.with_masks(part, masks, reading) if assembly.wants_mask_files(part, given) else part
    bare = set(rows.columns) <= {part.id, given.group} or given.targets == ("label",)
    if bare and pictures.names and "label" not in map(str.lower, rows.columns):
        labelled = parts.with_folders(part, "label")
        return labelled if labelled.table["label"].nunique() > 1 else part
    return part


def only_table(tables: list[Any], reading: Reading) -> tuple[pd.DataFrame, str]:
    """The table as text, and its name for messages."""
    if len(tables) > 1:
        names = [path.name for path in tables]
        raise UserError(f'{reading.root} has several tables: {listed(names)}.\nChoose one: labels="{names[0]}".')
    (table,) = tables
    if isinstance(table, pd.DataFrame):
        return as_text(table, "The DataFrame"), "The DataFrame"
    if table.suffix.lower() == ".npy":
        return as_text(arrays.read_labels(table, set(reading.targets) <= {"label"}), table.name), table.name
    return read_table(table, numbered=True, notes=reading.notes, strict=reading.rules != FIRST_RULES), table.name


def _is_read(table: Path, reading: Reading) -> bool:
    """The first rules passed over tables in Parquet."""
    return layout.is_table(table) or reading.rules != FIRST_RULES
