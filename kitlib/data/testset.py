"""The images to predict: where they lie, and under which ids the submission wants them."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import layout, matching, targets, tree
from kitlib.data.image_table import ImageTable
from kitlib.data.matching import ABSENT, Finder, ImageSet, find_id, locate, open_images, stem
from kitlib.data.schema import SECOND_RULES, Schema
from kitlib.data.split import CLASS, KEEP, Options, Split, from_images, from_pixels, join, named_by, share_with
from kitlib.data.tables import as_text, listed, read_table

GLANCE = 1000  # entries of a folder; one with more holds images, not splits


class NoTestImages(UserError):
    """There is a sample, but no test image yet. Some competitions add them only when a notebook is scored."""

    def __init__(self, sample: Path) -> None:
        super().__init__(f"No test images were found for {sample}.\nSet `test` to the folder that holds them.")
        self.sample = sample


# Where the test data lies


def find_test(main: Split) -> Path | None:
    """The test data that goes with the training split, as a path for `read_test`."""
    place, sample = _counterpart(main), layout.find_sample(main.root)
    if place is None and sample and (has_test_files(main.root) or _names_others(sample, main)):
        return main.root
    return place


def _counterpart(main: Split) -> Path | None:
    root, train = main.root, main.images.place
    try:
        place = None if layout.is_table(train) else layout.counterpart(root, train, "test")
        if place is None and not layout.is_table(train) and is_training(train, root):
            place = layout.find_arrays(root, "test", shared=False)
    except UserError:  # several places: only prediction has to choose
        return root
    if place is not None and layout.kind(place) is layout.Kind.TFRECORDS:
        shards = layout.shards(place, "test")
        place = shards[0] if len(shards) == 1 else root
    if place is not None and tree.is_folder(place) and place != root and not layout.kind(place):
        return place if layout.holds_arrays(place) else None
    if place is None and (layout.is_table(train) or not is_training(train, root)):
        place = next(iter(layout.find_tables(root, "test")[0]), None)
    zipped = place and tree.in_zip(place)
    return zipped[0] if zipped else place


def shares_folder(main: Split, test: Path | None) -> bool:
    """Whether the test images can only lie among the training images. `test` is what `find_test` gave."""
    if is_training(main.images.place, main.root):
        return False
    return test is None or test == main.root or not (tree.is_folder(test) or layout.kind(test))


def is_training(place: Path, root: Path) -> bool:
    return place.is_relative_to(root) and "train" in map(layout.split_of, place.relative_to(root).parts)


def named_test(data: Location, schema: Schema) -> Path | None:
    """A folder or file of the data that is called as test data is, whether or not it can be read as such."""
    root = layout.start(data, "data")[0]
    folders, files = tree.entries(root, GLANCE)
    names = [name for name in (*folders, *files) if layout.split_of(name) == "test" and name not in schema.classes]
    return next((root / name for name in names if name in folders or not tree.is_image(root, name)), None)


def has_test_files(root: Path) -> bool:
    """Whether anything that is named for the test holds more than tables and notes."""

    def is_data(name: str) -> bool:
        return not layout.is_table(Path(name)) and not name.lower().endswith((*layout.DOCUMENTS, ".md"))

    if any(is_data(name) for name in tree.entries(root, GLANCE)[1] if layout.split_of(name) == "test"):
        return True
    places = [root] if layout.split_of(root.name) == "test" else layout.named_for(root, "test")
    folders = filter(tree.is_folder, places)
    return any(is_data(name) for folder in folders for _, files in layout.glances(folder) for name in files)


def require_one_sample(folder: Path) -> None:
    """A sample that cannot be opened, or a second one, may ask for another form than the one that would be written."""
    samples, chosen = layout.find_samples(folder), layout.find_sample(folder)
    if samples and chosen is None:
        raise UserError(
            f"{samples[0]} cannot be opened, so the form of the submission is not known.\n"
            "Unpack it or save it as CSV, and set sample= to that file. To train without a submission, set test=False."
        )
    tables = {path.name.partition(".")[0]: path for path in samples if layout.is_table(path)}
    if len(tables) > 1:
        names = listed(path.name for path in tables.values())
        raise UserError(f'{folder} has several samples: {names}.\nChoose one: sample="{samples[-1]}".')


def _names_others(sample: Path, main: Split) -> bool:
    """Whether the sample names images in the training folder, and none of the training rows'."""
    if is_training(main.images.place, main.root):
        return False
    named = named_by(sample, main)
    return len(named) > 0 and not np.isin(main.found, named).any()


# Its rows and images


def find_test_split(
    path: Location, schema: Schema, like: Location | None, rows: pd.DataFrame | None, asked: pd.DataFrame | None
) -> Split:
    """`path` is a folder, a file, a table, or a competition's root, and `like` is where the training images were.

    `rows` stands in for test.csv. Without either, the ids that the sample has `asked` for help to find the images.
    """
    root, table, place = layout.start(path, "test")
    named = place or table
    name = (named and layout.split_of(named.name)) or "test"
    if table is None and (place is None or layout.split_of(place.name)):
        table = next(iter(layout.find_tables(root, name)[0]), None)
    options, notes = _options(schema), list[str]()
    where = table.name if table and rows is None else "The test table"
    if rows is not None:
        rows = as_text(rows, where)
    elif table:
        rows = read_table(table, numbered=True, notes=notes)

    split = None if rows is None else from_pixels(rows, where, root, options)
    if split is None:
        images = _find_images(root, place, name, like, schema, asked if rows is None else rows, notes)
        inner = _inner_table(images, schema) if rows is None else None
        if inner:
            rows, where = read_table(inner, numbered=True, notes=notes), inner.name
        split = from_images(images, options) if rows is None else join(rows, where, images, options)
    if split.by_folder and not schema.suffixed:
        stems = split.table["id"].map(stem)
        split = split.assign({"id": stems}) if stems.is_unique else split
    split.notes[:0] = notes
    return split


def _options(schema: Schema, id: str | None = None) -> Options:
    return Options(id=id, missing=KEEP, asked=(schema.id,), rules=schema.rules)


def _inner_table(images: ImageSet, schema: Schema) -> Path | None:
    """The table in the test folder, where training read one of that name in its own."""
    trained = Path(schema.layout.get("labels", ""))
    table = images.place / trained.name
    return table if schema.rules > SECOND_RULES and len(trained.parts) > 1 and tree.exists(table) else None


def _find_images(
    root: Path,
    place: Path | None,
    split: str,
    like: Location | None,
    schema: Schema,
    wanted: pd.DataFrame | None,
    notes: list[str],
) -> ImageSet:
    """Those at `place` or at the root's place for the split, and any that the `wanted` rows name in folders beside."""
    question = None
    if schema.array_files and place and layout.is_array(place.name):
        return ImageSet(root, place.parent, [place.name])
    try:
        place = place or _find_place(root, split, like, schema.array_files)
    except layout.SeveralPlaces as several:
        place, question = several.places[0], several
    if wanted is not None and matching.spans_folders(wanted, root, place):
        place, question = root, None
    # Training and test files often have the same names, so a test id must never find a training image.
    apart = place == root and split == "test" and wanted is not None
    own = open_images(root, layout.descend(place), split, lambda name: apart and is_training(root / name, root))

    images = own
    others = _other_folders(place if layout.split_of(place.name) else root) if own.names else []
    if wanted is not None:
        for other in others:
            images = _with_wanted(images, other, wanted, schema.id)
    elif others:
        notes.append(
            f"Only {own.place.name} is predicted, not {listed(path.name for path in others)}. "
            "Set `sample` to a table that names all the images, or `test` (for predict, `data`) to another folder."
        )
    if question and images is own:  # the folders are copies or rivals, not parts of one set
        raise question
    return images


def _find_place(root: Path, split: str, like: Location | None, array_files: bool) -> Path:
    if layout.split_of(root.name) == split and layout.is_a_class(root, split):
        return root
    # `like` may be a full path under another mount point, so only its end counts.
    ends = [root.joinpath(*Path(like).parts[-count:]) for count in (3, 2, 1)] if like else []
    for train in (end for end in ends if end.is_relative_to(root) and tree.exists(end.parent)):
        twin = None if split == "train" else layout.counterpart(root, train, split)
        if twin:
            return twin
        if tree.exists(train) and (split == "train" or not is_training(train, root)):
            return train
    if array_files:
        return layout.find_arrays(root, split, shared=False) or root
    if place := layout.find_images(root, split):
        return place
    place = layout.unsplit_images(root)
    if layout.kind(place) and (place != root or not layout.named_for(root, "train")):
        return place
    return layout.find_arrays(root, split) or place


def _other_folders(place: Path) -> list[Path]:
    """The test folders that lie with `place` beside the training data, as when a second stage came later."""
    while place.parent.stem == place.name != "":  # an archive is often unpacked into a folder of its own name
        place = place.parent
    if layout.split_of(place.name) != "test" or not layout.named_for(place.parent, "train"):
        return []
    others = [path for path in layout.named_for(place.parent, "test") if path.parent == place.parent and path != place]
    others = [path for path in others if tree.is_folder(path) and layout.kind(path) == layout.kind(place)]
    others = [path for path in others if layout.kind(path) or layout.holds_arrays(path)]
    return sorted(others, key=lambda path: not path.name.startswith(place.stem))


def _with_wanted(images: ImageSet, other: Path, wanted: pd.DataFrame, likely_id: str) -> ImageSet:
    """With those images of the other folder that the `wanted` rows name and do not find."""
    finder = Finder(images.names or [])
    if id := find_id(wanted, finder, [likely_id], "The test table"):
        wanted = wanted[[id]][locate(wanted[id], finder)[0] == ABSENT]
    if not len(wanted):
        return images
    more = open_images(images.root, layout.descend(other), "test")
    # Ids may tell the folders apart, as in test_stg2/1.jpg.
    names = [f"{other.name.removesuffix('.zip')}/{name}" for name in matching.unwrapped(more.names or [])]
    finder = Finder(names)
    id = find_id(wanted, finder, [likely_id], "The test table")
    if id is None:
        return images
    found = locate(wanted[id], finder)[0]
    found = np.unique(found[found >= 0])
    return images.extended([names[at] for at in found], more.take(found))


# The sample's ids


def key_of(sample: pd.DataFrame, schema: Schema) -> str:
    return next((name for name in sample if name.lower() == schema.id.lower()), sample.columns[0])


def asked_ids(sample: Path, schema: Schema, notes: list[str]) -> pd.DataFrame:
    """The sample's column of ids."""
    form = read_table(sample, numbered=True, notes=notes)
    return form[[key_of(form, schema)]]


def as_data(split: Split, schema: Schema, sample: Path | None, asked: pd.DataFrame | None) -> ImageTable:
    """Each image once. With a sample, only those that it asks for, under its ids."""
    every_row, questions, notes = split.table, None, split.notes
    split = split.first_rows()
    if sample and asked is not None:
        questions = targets.questions(every_row, split.id, asked.iloc[:, 0], schema)
        if questions is None:
            split = _as_sampled(split, asked, sample.name, schema)
        else:
            ids = split.table[split.id]
            split = split.rows((ids.isin(questions["image"]) & ~ids.duplicated()).to_numpy())
    if not layout.split_of(split.images.place.name) or split.images.place == split.root:
        share_with(split, "train", "val")
    table = split.table.drop(columns=[CLASS, *({schema.id} - {split.id})], errors="ignore")
    table = table.rename(columns={split.id: schema.id}).reset_index(drop=True)
    problems = notes + split.problems + split.unlisted_warning()  # a test set has no report of its own, only warnings
    return ImageTable(table, split.source(), schema, problems=problems, sample=sample, questions=questions)


def _as_sampled(split: Split, wanted: pd.DataFrame, where: str, schema: Schema) -> Split:
    """The sample's images under the sample's ids, each with its other columns from the test table."""
    name, images, found = wanted.columns[0], split.images, split.found
    if other := _other_column(split, wanted[name], where):
        # The sample goes by another column of test.csv, such as the patient. Rows that share an id are averaged.
        split = split.rows(split.table[other].isin(wanted[name]).to_numpy())
        return split.assign({split.id: split.table[other]}, unlisted=split.unlisted[:0], problems=[])
    if images.names is None:
        ids = split.table[split.id]
        if split.counted and len(wanted) == len(ids) and not ids.isin(wanted[name]).all():
            from_zero = (ids.astype(int) - 1).astype(str)
            ids = from_zero if from_zero.isin(wanted[name]).all() else wanted[name]
        images = ImageSet(split.root, images.place, None, pd.DataFrame({name: ids.to_numpy()}), split.source())
        found = np.arange(len(ids))
    sampled = join(wanted, where, images, _options(schema, name)).first_rows()
    rows = split.table.set_axis(found).reindex(sampled.found, fill_value="")
    rows[split.id] = sampled.table[name].to_numpy()
    return dataclasses.replace(sampled, table=rows, id=split.id)


def _other_column(split: Split, ids: pd.Series, where: str) -> str | None:
    """The column of the test table that holds the sample's ids, unless those are the images' own."""
    holding = [name for name in split.table.columns if name != split.id and ids.isin(split.table[name]).all()]
    if ids.name in holding:
        return str(ids.name)
    if not holding or split.counted or (Finder(split.table[split.id].tolist()).find(ids.tolist()) != ABSENT).all():
        return None
    if any(not split.table[name].equals(split.table[holding[0]]) for name in holding):
        raise UserError(
            f"{where}: its ids are in several columns of {split.where}: {listed(holding)}.\n"
            f"Name the right one {brief(ids.name)!r}, as the sample does."
        )
    return holding[0]
