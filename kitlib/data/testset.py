"""The images to predict: where they lie, and under which ids the submission wants them."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import layout, tree
from kitlib.data.image_table import ImageTable
from kitlib.data.layout import Format, is_training
from kitlib.data.schema import Options, Schema
from kitlib.data.split import (
    ABSENT,
    CLASS,
    KEEP,
    Finder,
    ImageSet,
    Split,
    find_id,
    from_images,
    from_pixels,
    join,
    locate,
    open_images,
    rows_naming,
    spans_folders,
    stem,
    unwrapped,
)
from kitlib.data.tables import listed, read_table
from kitlib.data.targets import questions

# Where the test data lies


def find_test(main: Split) -> Path | None:
    """The test data that goes with the training split, as a path for `find_test_split`."""
    root, train = main.root, main.images.place
    is_pixel_table, is_shared = layout.is_table(train.name), not is_training(train, root)
    try:
        place = None if is_pixel_table else layout.counterpart(root, train, "test")
    except layout.SeveralPlaces:  # only prediction has to choose
        return root
    if place and layout.format_of(place) is Format.TFRECORDS:
        shards = layout.shards(place, "test")
        return shards[0] if len(shards) == 1 else root
    if not (place and layout.format_of(place)):
        tables = layout.find_tables(root, "test")[0]
        place = tables[0] if tables and (is_pixel_table or is_shared) else None
        sample = layout.find_sample(root)
        # Where one folder serves all splits, the images that the test table or the sample names are the test's.
        listing = place or sample
        named = rows_naming(listing, main).index.tolist() if listing and is_shared else []
        main.unlisted = np.setdiff1d(main.unlisted, named)
        if not place and sample and (has_test_files(root) or (named and not np.isin(main.found, named).any())):
            return root
    zipped = place and tree.in_zip(place)
    return zipped[0] if zipped else place


def named_test(data: Location, schema: Schema) -> Path | None:
    """A folder or file of the data that is called as test data is, whether or not it can be read as such."""
    root = layout.start(data, "data")[0]
    folders, files = tree.entries(root, layout.GLANCE)
    names = [name for name in (*folders, *files) if layout.split_of(name) == "test" and name not in schema.classes]
    return next((root / name for name in names if name in folders or not tree.is_image(root, name)), None)


def has_test_files(root: Path) -> bool:
    """Whether anything that is named for the test holds more than tables and notes."""
    names = [name for name in tree.entries(root, layout.GLANCE)[1] if layout.split_of(name) == "test"]
    places = [root] if layout.split_of(root.name) == "test" else layout.named_for(root, "test")
    for folder in filter(tree.is_folder, places):
        names += [name for _, files in layout.glances(folder) for name in files]
    return any(not layout.is_table(name) and not name.lower().endswith((*layout.DOCUMENTS, ".md")) for name in names)


def require_one_sample(folder: Path) -> None:
    """A sample that cannot be opened, or a second one, may ask for another form than the one that would be written."""
    samples, chosen = layout.find_samples(folder), layout.find_sample(folder)
    if samples and chosen is None:
        raise UserError(
            f"{samples[0]} cannot be opened, so the form of the submission is not known.\n"
            "Unpack it or save it as CSV, and set sample= to that file. To train without a submission, set test=False."
        )
    tables = {path.name.partition(".")[0]: path for path in samples if layout.is_table(path.name)}
    if len(tables) > 1:
        names = listed(path.name for path in tables.values())
        raise UserError(f'{folder} has several samples: {names}.\nChoose one: sample="{samples[-1]}".')


# Its rows and images


def find_test_split(
    path: Location, schema: Schema, like: Location | None, rows: pd.DataFrame | None, asked: pd.DataFrame | None
) -> Split:
    """`path` is a folder, a file, a table, or a competition's root, and `like` is the setting `images`.

    `rows` stands in for test.csv. Without either, the ids that the sample has `asked` for help to find the images.
    """
    root, table, place = layout.start(path, "test")
    named = place or table
    name = (named and layout.split_of(named.name)) or "test"  # the user may want to predict val/
    if table is None and (place is None or layout.split_of(place.name)):
        table = next(iter(layout.find_tables(root, name)[0]), None)
    options, where, notes = _options(schema), "The test table", list[str]()
    if table and rows is None:
        rows, where = read_table(table, numbered=True), table.name

    split = None if rows is None else from_pixels(rows, where, root, options)
    if split is None:
        images = _find_images(root, place, name, like, schema, asked if rows is None else rows, notes)
        trained = Path(schema.layout.get("labels", ""))  # train/_classes.csv goes with test/_classes.csv
        if rows is None and len(trained.parts) > 1 and tree.exists(images.place / trained.name):
            rows, where = read_table(images.place / trained.name, numbered=True), trained.name
        split = from_images(images, options) if rows is None else join(rows, where, images, options)
    if split.by_folder and not schema.suffixed:
        stems = split.table["id"].map(stem)
        split = split.assign({"id": stems}) if stems.is_unique else split
    split.notes[:0] = notes
    return split


def _options(schema: Schema, id: str | None = None) -> Options:
    return Options(id=id, missing=KEEP, asked=(schema.id,), stored=schema)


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
        place = place or _find_place(root, split, like or schema.layout.get("images"), schema.array_files)
    except layout.SeveralPlaces as several:
        place, question = several.places[0], several
    if wanted is not None and spans_folders(wanted, root, place):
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
    """`like` is where the training images were."""
    if layout.split_of(root.name) == split and layout.is_a_class(root, split):
        return root
    # It may be a full path under another mount point, so only its end counts.
    ends = [root.joinpath(*Path(like).parts[-count:]) for count in (3, 2, 1)] if like else []
    for train in (end for end in ends if root in end.parents and tree.exists(end.parent)):
        twin = None if split == "train" else layout.counterpart(root, train, split)
        if twin:
            return twin
        if tree.exists(train) and (split == "train" or not is_training(train, root)):
            return train
    return layout.find_images(root, split, array_files=array_files)


def _other_folders(place: Path) -> list[Path]:
    """The test folders that lie with `place` beside the training data, as when a second stage came later."""
    while place.parent.stem == place.name != "":  # an archive is often unpacked into a folder of its own name
        place = place.parent
    if layout.split_of(place.name) != "test" or not layout.named_for(place.parent, "train"):
        return []
    others = [path for path in layout.named_for(place.parent, "test") if path.parent == place.parent and path != place]
    others = [path for path in others if tree.is_folder(path) and layout.format_of(path) == layout.format_of(place)]
    return sorted(others, key=lambda path: not path.name.startswith(place.stem))


def _with_wanted(images: ImageSet, other: Path, wanted: pd.DataFrame, likely_id: str) -> ImageSet:
    """With those images of the other folder that the `wanted` rows name and do not find."""
    finder = Finder(images.names or [])
    id = find_id(wanted, finder, [likely_id], "The test table")
    if id:
        wanted = wanted[[id]][locate(wanted[id], finder)[0] == ABSENT]
    if not len(wanted):
        return images
    more = open_images(images.root, layout.descend(other), "test")
    # Ids may tell the folders apart, as in test_stg2/1.jpg.
    names = [f"{other.name.removesuffix('.zip')}/{name}" for name in unwrapped(more.names or [])]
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


def as_table(split: Split, schema: Schema, sample: Path | None, asked: pd.DataFrame | None) -> ImageTable:
    """Each image once. With a sample, only those that its column `asked` names, and under its ids."""
    every_row, long_form, notes = split.table, None, split.notes
    split = split.first_rows()
    if sample and asked is not None:
        long_form = questions(every_row, split.id, asked.iloc[:, 0], schema)
        if long_form is None:
            split = _as_sampled(split, asked, sample.name, schema)
        else:
            ids = split.table[split.id]
            split = split.rows((ids.isin(long_form["image"]) & ~ids.duplicated()).to_numpy())
    table = split.table.drop(columns=[CLASS, *({schema.id} - {split.id})], errors="ignore")
    table = table.rename(columns={split.id: schema.id}).reset_index(drop=True)
    problems = notes + split.problems  # a test set has no summary of its own, only warnings
    is_shared = not layout.split_of(split.images.place.name) and layout.find_tables(split.root, "train")[0]
    if not is_shared:  # or else the other images are those of training
        problems += split.unlisted_warning()
    return ImageTable(table, split.source(), schema, problems=problems, sample=sample, questions=long_form)


def _as_sampled(split: Split, wanted: pd.DataFrame, where: str, schema: Schema) -> Split:
    """The sample's images under the sample's ids, each with its other columns from the test table."""
    name, images, found = wanted.columns[0], split.images, split.found
    other = _other_column(split, wanted[name], where)
    if other:
        # The sample goes by another column of test.csv, such as the patient. Rows that share an id are averaged.
        split = split.rows(split.table[other].isin(wanted[name]).to_numpy())
        return split.assign({split.id: split.table[other]}, unlisted=split.unlisted[:0], problems=[])
    if images.names is None:
        ids = split.table[split.id]
        # Row numbers count from 1 or from 0, as the sample's do. Other ids go by their position.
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
