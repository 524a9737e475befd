"""The pictures to predict: where they lie, and under which ids the submission wants them."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import long_tables
from kitlib.data.tables import as_text, listed, read_table
from kitlib.feed.dataset import Dataset, Schema
from kitlib.readers import parts
from kitlib.readers.finding import additions, layout, row_arrays, sharing, tree
from kitlib.readers.finding.matching import ABSENT, Finder, Pictures, open_pictures, stem
from kitlib.readers.parts import Part, Reading

GLANCE = 1000  # entries of a folder; one with more holds pictures, not splits


class NoTestImages(UserError):
    """There is a sample, but no test image yet. Some competitions add them only when a notebook is scored."""

    def __init__(self, sample: Path) -> None:
        super().__init__(f"No test images were found for {sample}.\nSet `test` to the folder that holds them.")
        self.sample = sample


def find_test(root: Path, train: Path) -> Path | None:
    """The test data that goes with the training pictures at `train`, as a path for `read_test`."""
    try:
        place = None if layout.is_table(train) else layout.counterpart(root, train, "test", [])
        if place is None and not layout.is_table(train) and _is_training(train, root):
            place = row_arrays.find(root, "test", shared=False)
    except UserError:  # several places: only prediction has to choose
        return root
    if place is not None and layout.kind(place) is layout.Kind.TFRECORDS:
        shards = layout.shards(place, "test")
        place = shards[0] if len(shards) == 1 else root
    if place is not None and tree.is_folder(place) and place != root and not layout.kind(place):
        return place if row_arrays.holds_arrays(place) else None
    if place is None and (layout.is_table(train) or not _is_training(train, root)):
        place = next(iter(layout.find_tables(root, "test")[0]), None)
    return zipped[0] if place and (zipped := tree.in_zip(place)) else place


def shares_folder(root: Path, train: Path, test: Path | None) -> bool:
    """Whether the test pictures can only lie among the training pictures. `test` is what `find_test` gave."""
    return not _is_training(train, root) and (test is None or not (tree.is_folder(test) or layout.kind(test)))


def named_test(data: Location, schema: Schema) -> Path | None:
    """A folder or file of the data that is called as test data is, whether or not it can be read as such."""
    root = layout.start(data, "data")[0]
    folders, files = tree.entries(root, GLANCE)
    names = [name for name in (*folders, *files) if layout.split_of(name) == "test" and name not in schema.classes]
    return next((root / name for name in names if name in folders or not tree.is_picture(root, name)), None)


def read_test(
    path: Location,
    schema: Schema,
    sample: Location | None = None,
    like: Location | None = None,
    rows: pd.DataFrame | None = None,
    sampled: bool = True,
) -> Dataset:
    """Read without labels. A sample submission decides which pictures count and how their ids are spelled.

    `path` is a folder, a file, a table, or a competition's root. `like` is where the training pictures were.
    `rows` stands in for test.csv: one of its columns names the pictures, by their ids or their paths.
    Unless `sampled`, no sample is looked for.
    """
    root, table, place = layout.start(path, "test")
    named = place or table
    split = (named and layout.split_of(named.name)) or "test"
    sample = layout.resolve(sample, "sample") if sample else layout.find_sample(root) if sampled and not named else None
    if table is None and (place is None or layout.split_of(place.name)):
        table = next(iter(layout.find_tables(root, split)[0]), None)
    reading = Reading(root, None, "refuse", [schema.id], rules=schema.rules)
    where = table.name if table and rows is None else "The test table"
    if rows is not None:
        rows = as_text(rows, where)
    elif table:
        rows = read_table(table, numbered=True, notes=reading.notes)

    asked = asked_ids(sample, schema, reading)

    part = parts.from_pixels(rows, root / where, reading) if rows is not None else None
    if part is None:
        pictures = _pictures(place, split, like, schema, asked if rows is None else rows, reading)
        if rows is not None:
            part = parts.join(rows, pictures, where, reading)
        else:
            part = parts.from_pictures(pictures, reading)
            if part.by_folder and not schema.suffixed and (stems := part.table["id"].map(stem)).is_unique:
                part.table["id"] = stems
    return as_test(part, schema, sample, asked, reading)


def key_of(sample: pd.DataFrame, schema: Schema) -> str:
    return next((name for name in sample if name.lower() == schema.id.lower()), sample.columns[0])


def asked_ids(sample: Path | None, schema: Schema, reading: Reading) -> pd.DataFrame | None:
    """The sample's column of ids."""
    if sample is None:
        return None
    form = read_table(sample, numbered=True, notes=reading.notes)
    return form[[key_of(form, schema)]]


def as_test(part: Part, schema: Schema, sample: Path | None, asked: pd.DataFrame | None, reading: Reading) -> Dataset:
    """Each picture once. With a sample, only those that it asks for, under its ids."""
    every_row, questions = part.table, None
    part = part.rows(~pd.Series(part.found).duplicated().to_numpy())
    if sample and asked is not None:
        reading.problems.clear()  # the sample decides what is left out
        if (questions := long_tables.questions(every_row, part.id, asked.iloc[:, 0], schema)) is None:
            part = _as_sampled(part, asked, sample.name, reading)
        else:
            ids = part.table[part.id]
            part = part.rows((ids.isin(questions["image"]) & ~ids.duplicated()).to_numpy())
    if not layout.split_of(part.pictures.place.name) or part.pictures.place == reading.root:
        sharing.settle([part], sharing.tables_of(reading.root, "train", "val"), reading)
    frame = part.table.drop(columns=[parts.CLASS, *({schema.id} - {part.id})], errors="ignore")
    frame = frame.rename(columns={part.id: schema.id}).reset_index(drop=True)
    problems = reading.notes + reading.problems  # a test set has no report of its own, only warnings
    return Dataset(frame, part.pictures.take(part.found), schema, problems=problems, sample=sample, questions=questions)


def _pictures(
    place: Path | None, split: str, like: Location | None, schema: Schema, wanted: pd.DataFrame | None, reading: Reading
) -> Pictures:
    """Those at `place` or at the root's place for the split, and any that the `wanted` rows name in folders beside."""
    root, question = reading.root, None
    if schema.array_files and place and row_arrays.is_array(place.name):
        return Pictures(place.parent, [place.name])
    try:
        place = place or _place(root, split, like, schema.array_files)
    except layout.Several as several:
        place, question = several.places[0], several
    if wanted is not None and layout.spans_folders(wanted, root, place):
        place, question = root, None
    # Training and test files often have the same names, so a test id must never find a training picture.
    apart = place == root and split == "test" and wanted is not None
    own = open_pictures(layout.descend(place), split, (lambda name: _is_training(root / name, root)) if apart else None)
    folder = place if layout.split_of(place.name) else root
    pictures = additions.completed(own, additions.other_folders(folder), wanted, reading)
    if question and pictures is own:  # the folders are copies or rivals, not parts of one set
        raise question
    return pictures


def _place(root: Path, split: str, like: Location | None, array_files: bool) -> Path:
    if layout.split_of(root.name) == split and layout.is_a_class(root, split):
        return root
    # `like` may be a full path under another mount point, so only its end counts.
    ends = [root.joinpath(*Path(like).parts[-count:]) for count in (3, 2, 1)] if like else []
    for train in (end for end in ends if end.is_relative_to(root) and tree.exists(end.parent)):
        if split != "train" and (twin := layout.counterpart(root, train, split, [])):
            return twin
        if tree.exists(train) and (split == "train" or not _is_training(train, root)):
            return train
    if array_files:
        return row_arrays.find(root, split, shared=False) or root
    if place := layout.find_images(root, split, []):
        return place
    place = layout.unsplit_images(root, [])
    if layout.kind(place) and (place != root or not layout.named_for(root, "train")):
        return place
    return row_arrays.find(root, split) or place


def _is_training(place: Path, root: Path) -> bool:
    return place.is_relative_to(root) and "train" in map(layout.split_of, place.relative_to(root).parts)


def _as_sampled(part: Part, wanted: pd.DataFrame, where: str, reading: Reading) -> Part:
    """The sample's pictures under the sample's ids, each with its other columns from `part`."""
    name, pictures = wanted.columns[0], part.pictures
    if other := _other_column(part, wanted[name], where):
        # The sample goes by another column of test.csv, such as the patient. Rows that share an id are averaged.
        part = part.rows(part.table[other].isin(wanted[name]).to_numpy())
        return dataclasses.replace(part, table=part.table.assign(**{part.id: part.table[other]}))
    if pictures.names is None:
        ids = part.table[part.id]
        if part.counted and len(wanted) == len(ids) and not ids.isin(wanted[name]).all():
            from_zero = (ids.astype(int) - 1).astype(str)
            ids = from_zero if from_zero.isin(wanted[name]).all() else wanted[name]
        pictures = Pictures(pictures.place, None, pd.DataFrame({name: ids.to_numpy()}), pictures.take(part.found))
        part = dataclasses.replace(part, found=np.arange(len(ids)))
    sampled = parts.join(wanted, pictures, where, dataclasses.replace(reading, id=name))
    sampled = sampled.rows(~pd.Series(sampled.found).duplicated().to_numpy())
    rows = part.table.set_axis(part.found).reindex(sampled.found, fill_value="")
    rows[part.id] = sampled.table[name].to_numpy()
    return Part(where, rows, part.id, pictures, sampled.found)


def _other_column(part: Part, ids: pd.Series, where: str) -> str | None:
    """The column of the test table that holds the sample's ids, unless those are the pictures' own."""
    holding = [name for name in part.table.columns if name != part.id and ids.isin(part.table[name]).all()]
    if ids.name in holding:
        return str(ids.name)
    if not holding or part.counted or (Finder(part.table[part.id].tolist()).find(ids.tolist()) != ABSENT).all():
        return None
    if any(not part.table[name].equals(part.table[holding[0]]) for name in holding):
        raise UserError(
            f"{where}: its ids are in several columns of {part.where}: {listed(holding)}.\n"
            f"Name the right one {brief(ids.name)!r}, as the sample does."
        )
    return holding[0]
