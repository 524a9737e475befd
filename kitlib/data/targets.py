"""From the rows of the training data, and of any other data, to one table of images with their targets."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.columns import attach_own_targets, choose_schema, shows_lists
from kitlib.data.image_table import ImageTable
from kitlib.data.labels import Vocabulary, encode_labels, soften, unlabelled, with_shares
from kitlib.data.layout import find_sample, find_tables, split_of
from kitlib.data.masks import attach_files
from kitlib.data.rle import NO_MASK, attach_runs, is_rle, one_row_per_image
from kitlib.data.schema import Options, Schema
from kitlib.data.split import CLASS, MASK, Split, stem, with_folders
from kitlib.data.tables import listed, natural, read_table, words
from kitlib.loading.source import Joined, Source

PROBE = 1000  # rows that show a table's form
SPARSEST = 0.25  # in a long table, at least this share of the pairs of an image and a target has a row


def read_targets(splits: Sequence[Split], options: Options) -> tuple[ImageTable, list[Split]]:
    """The first split is the training data, and decides the schema. Returns the splits too, with the rows that stay."""
    widened = [_widened(split, options) for split in splits]
    main, options = widened[0]
    others = [split for split, _ in widened[1:]]
    stored, path = options.stored, options.sample or find_sample(main.root)
    sample = read_table(path, rows=PROBE, strict=stored is None) if path else pd.DataFrame()
    vocabulary = Vocabulary(options.classes, sample, stored.classes if stored else ())
    schema = choose_schema(main, options, vocabulary)
    schema.plain_labels = bool(stored and stored.plain_labels)
    if options.classes and (schema.kind.masks or schema.kind.numbers):
        raise UserError(f"`classes` is for classification, and {main.where} is read as {schema.task}.\nLeave it out.")
    if not schema.targets and not options.own_targets:
        main.problems.append(f"{main.where} has no labels: no class folders, table or masks were found.")
    if schema.kind.masks:
        return _with_masks([main, *(_renamed(split, main, schema) for split in others)], schema, options)

    kept = [_labelled_rows(main, schema, options, vocabulary)]
    for split in others:
        if not options.own_targets:
            split = with_shares(split, kept[0], schema, vocabulary)
        kept.append(_labelled_rows(_renamed(split, main, schema), schema, options, vocabulary))
    data = _stacked(kept, schema, options.missing)
    if options.own_targets:
        attach_own_targets(data, options.own_targets, lambda copy: _built_in(copy, main, options, vocabulary))
    elif schema.task:
        encode_labels(data, kept[0], vocabulary, options)
        soften(data, kept, vocabulary)
    return data, kept


def _renamed(split: Split, main: Split, schema: Schema) -> Split:
    """Other data under the training table's column names. A sole label column may have any new name."""
    if (split.masks is None) != (main.masks is None):
        has, lacks = (main, split) if split.masks is None else (split, main)
        raise UserError(f"{has.where} has mask files and {lacks.where} has none.\nGive their labels in the same form.")
    spelled = {"".join(words(name)) or name: name for name in main.table.columns if name not in split.table.columns}
    names = {name: spelled.get("".join(words(name)), name) for name in split.table.columns if name != main.id}
    rest = [name for name in split.table.columns if name != split.id]
    if not rest and split.by_folder and len(schema.targets) == 1:  # perhaps a single class folder
        target = schema.targets[0]
        labelled = with_folders(split, target)
        if labelled.table[target].isin(main.table[target]).all():
            return _renamed(labelled, main, schema)
    if len(rest) == len(schema.targets) == 1 and names.get(rest[0]) not in main.table.columns:
        names[rest[0]] = schema.targets[0]
    names[split.id] = main.id
    table = split.table[list(names)].rename(columns=names)
    table = table.loc[:, ~table.columns.duplicated()]
    lacking = [name for name in schema.targets if name not in table.columns]
    if lacking:
        raise UserError(
            f"{split.where} lacks the training data's {listed(lacking)}.\n"
            f"Its columns are: {listed(split.table.columns)}. Add or rename the labels."
        )
    return dataclasses.replace(split, table=table, id=main.id)


def _stacked(splits: list[Split], schema: Schema, missing: str) -> ImageTable:
    table = splits[0].table
    if len(splits) > 1:
        table = pd.concat([split.table.astype(str).reindex(columns=table.columns, fill_value="") for split in splits])
    source = _joined([split.source() for split in splits])
    notes = [note for split in splits for note in split.notes]
    problems = [problem for split in splits for problem in split.problems]
    return ImageTable(table.reset_index(drop=True), source, schema, notes=notes, problems=problems, missing=missing)


def _joined(sources: list[Source]) -> Source:
    return sources[0] if len(sources) == 1 else Joined(sources)


# Labels


def _labelled_rows(split: Split, schema: Schema, options: Options, vocabulary: Vocabulary) -> Split:
    named_by_folders = split.classed and not schema.kind.numbers  # a folder named NA is a class
    if schema.targets and not options.own_targets and not named_by_folders:
        blank = unlabelled(split.table, schema, vocabulary, skip=options.missing == "skip")
        marks = sorted(set(split.table[schema.targets[0]][blank]) - {""})
        fix = "Fill them in"
        if marks and not schema.kind.numbers:
            fix = f"If {brief(marks[0])} is a class, list all classes in classes=[...]. Otherwise fill them in"
        split = split.without(blank, f"no value for {listed(schema.targets, 3)}", fix, options.missing)
    if np.bincount(split.found).max() < 2:
        return split
    again = pd.Series(split.found).duplicated().to_numpy()
    if not schema.separator:
        _check_repeats(split, again, schema, options, vocabulary)
        return split

    # Several rows for one image, each with some of its labels.
    target = schema.targets[0]
    lists = split.table[target].groupby(split.found, sort=False).agg(list)
    adds = any(len(set(cells)) > 1 for cells in lists)
    if schema.separator == " " and adds and not shows_lists(split.table[target].unique()):
        schema.separator = "|"  # one label a row, so spaces are part of the names
    split = split.rows(~again)
    split.table = split.table.assign(**{target: lists.map(schema.separator.join).to_numpy()})
    split.notes.append(f"{split.where}: {again.sum():,} rows add labels to an image of an earlier row.")
    return split


def _check_repeats(split: Split, again: np.ndarray, schema: Schema, options: Options, vocabulary: Vocabulary) -> None:
    """An image with two classes may have both, or two people may disagree about it."""

    def first(rows: np.ndarray) -> str:
        return f"(first: {brief(split.table[split.id].iloc[rows.argmax()])}, row {split.table.index[rows.argmax()]})"

    cells = split.table[schema.targets].astype(str).map(vocabulary.key)
    differ = again & ~cells.assign(**{"": split.found}).duplicated().to_numpy()
    is_settled = options.task or options.own_targets or options.stored
    if not is_settled and schema.task == "multiclass" and len(schema.targets) == 1 and differ.any():
        raise UserError(
            f"{split.where}: {differ.sum():,} rows give another label to an image of an earlier row {first(differ)}.\n"
            'If an image can have several, set task="multilabel". To train on each row as it is, set task="multiclass".'
        )
    split.problems.append(
        f"{split.where}: {again.sum():,} rows repeat an id {first(again)}, {differ.sum():,} with another label. "
        "They are kept, in the same fold."
    )


def _built_in(data: ImageTable, main: Split, options: Options, vocabulary: Vocabulary) -> None:
    """For a recipe's task that builds on the usual targets."""
    data.schema = choose_schema(main, dataclasses.replace(options, own_targets=None), vocabulary)
    schema = data.schema
    if schema.kind.masks or not schema.targets or unlabelled(data.table, schema, vocabulary, skip=False).any():
        raise UserError(
            f"{main.where} lacks a label in some rows, so super().targets cannot read it.\n"
            "Fill them in, or make the targets from the table alone."
        )
    encode_labels(data, main, vocabulary, options)


# Masks


def _with_masks(splits: list[Split], schema: Schema, options: Options) -> tuple[ImageTable, list[Split]]:
    if splits[0].masks is not None:
        files = [split.masks.take(split.table[MASK].to_numpy()) for split in splits if split.masks is not None]
        data = _stacked(splits, schema, options.missing)
        data.table = data.table.drop(columns=MASK)
        attach_files(data, _joined(files), options)
        return data, splits
    splits[0] = _with_unlisted(splits[0], schema, options)
    gathered = [one_row_per_image(split, schema.targets, options) for split in splits]
    kept = [split for split, _ in gathered]
    data = _stacked(kept, schema, options.missing)
    attach_runs(data, [table for _, table in gathered], options)
    return data, kept


def _with_unlisted(split: Split, schema: Schema, options: Options) -> Split:
    """A table in which no mask is empty may list only what was found, so that the other images have nothing in them."""
    images, unlisted = split.images, split.unlisted
    schema.listed_only = options.stored.listed_only if options.stored else not options.unlisted_empty
    if images.names is None or not len(unlisted):
        return split
    ids = [images.names[at] if split.suffixed else stem(images.names[at]) for at in unlisted]
    text = f"{images.where}: {len(ids):,} of {len(images):,} images have no row in {split.where}"
    if not options.unlisted_empty:
        for_training = any(split_of(folder) == "train" for folder in images.where.split("/")[-2:])
        is_empty = split.table[schema.targets].map(lambda cell: cell[:10].lower() in NO_MASK).all(axis=1)
        if split.own_labels or split.listed_in or not for_training or is_empty.any():
            return split
        if not options.stored and options.missing != "skip":
            raise UserError(
                f"{text} (first: {brief(ids[0])}), and no mask there is empty. Is there nothing in those images?\n"
                'If so, set missing="empty". If they are only not labelled, set missing="skip".'
            )
        if schema.listed_only:
            return split
    split.notes.append(f"{text}, and count as images with empty masks.")
    added = pd.DataFrame({split.id: ids}, index=split.table.index.max() + 1 + np.arange(len(ids)), dtype=object)
    table = pd.concat([split.table, added.reindex(columns=split.table.columns, fill_value="")])
    return dataclasses.replace(split, table=table, found=np.append(split.found, unlisted), unlisted=unlisted[:0])


# Long tables have a row for each image and target. One column names the target, and another holds its value.


def _widened(split: Split, options: Options) -> tuple[Split, Options]:
    """A row for each image and a column for each target, and those targets. Any other table stays as it is."""
    table, images = split.table, pd.factorize(split.found)[0]
    if images.max() + 1 == len(images):  # a recipe's own `load` gives every row its own image
        images = pd.factorize(table[split.id])[0]
    if images.max() + 1 == len(images) or options.task == "segmentation" or split.masks is not None:
        return split, options
    first = ~pd.Series(images).duplicated().to_numpy()
    varying = [name for name in table if (table[name].to_numpy() != table[name].to_numpy()[first][images]).any()]
    if options.stored and set(options.stored.targets) & set(varying):  # the run has read it row by row
        return split, options
    names = next((name for name in varying if _names_targets(table, name, first.sum(), options, split.root)), None)
    value = names and _value_column(table[varying], names, first.sum(), options)
    if not names or not value or is_rle(table[value]):
        return split, options

    targets = sorted(table[names].unique(), key=natural)
    places, values = pd.Index(targets).get_indexer(table[names]), table[value].to_numpy(object)
    cells = np.full((first.sum(), len(targets)), "", object)
    cells[images, places] = values
    differs = cells[images, places] != values
    if differs.any():
        at = differs.argmax()
        rows = table.index[(images == images[at]) & (places == places[at])]
        raise UserError(
            f"{split.where}: rows {listed(rows, 4)} give {brief(table[split.id].iloc[at])} different values "
            f"in {brief(value)!r} for the same target.\nKeep one row for each image and target."
        )
    wide = split.rows(first)
    kept = wide.table.drop(columns=[name for name in table if name != split.id and name in {*varying, *targets}])
    wide.table = pd.concat([kept, pd.DataFrame(cells, kept.index, targets)], axis=1)
    split.notes.append(f"{split.where} has a row for each image and target. The targets are: {listed(targets, 8)}.")
    return wide, options if _chooses_among(targets, options) else dataclasses.replace(options, targets=tuple(targets))


def _names_targets(table: pd.DataFrame, name: str, images: int, options: Options, root: Path) -> bool:
    """Only where something says so, for a column of annotators looks just the same."""
    targets = set(table[name].unique())
    if name in options.targets or "" in targets or len(table) < SPARSEST * images * len(targets):
        return False
    if name == CLASS or targets <= set(options.asked) or _chooses_among(list(targets), options):
        return True
    if any(_is_key(table, other, name) for other in table):
        return True
    endings = tuple(f"_{target}" for target in targets)
    with contextlib.suppress(UserError):  # what is wrong with these files is said when they are needed
        for path in filter(None, [find_sample(root), *find_tables(root, "test")[0]]):
            test = read_table(path)
            if set(test.get(name, ())) == targets or (len(test) and test.iloc[:, 0].str.endswith(endings).all()):
                return True
    return False


def _chooses_among(targets: list[str], options: Options) -> bool:
    return bool(options.targets) and set(options.targets) <= set(targets)


def _is_key(table: pd.DataFrame, column: str, names: str) -> bool:
    """Whether its cells end in their row's target, as ID1__Dry_Total_g does."""
    rows = table.head(PROBE)
    return all(str(cell).endswith(f"_{name}") for cell, name in zip(rows[column], rows[names], strict=True))


def _value_column(varying: pd.DataFrame, names: str, images: int, options: Options) -> str | None:
    """Among the columns that differ between the rows of an image."""
    free = [name for name in varying if name not in (names, *options.asked[:1]) and not _is_key(varying, name, names)]
    targets = list(varying[names].unique())
    if options.targets and not _chooses_among(targets, options):
        return next((name for name in free if [name.casefold()] == list(map(str.casefold, options.targets))), None)
    sampled = [name for name in free if name.casefold() in map(str.casefold, options.asked)]
    usual = [name for name in free if name.casefold() in ("target", "label", "value")]
    # With gaps, the last column may as well describe each of an image's labels, as a box's area does.
    complete = names == CLASS or len(varying) >= images * len(targets)
    return next((found[0] for found in (sampled, usual, free if complete else []) if len(found) == 1), None)


def questions(table: pd.DataFrame, id: str, asked: pd.Series, schema: Schema) -> pd.DataFrame | None:
    """What each of a sample's ids asks for, where a test table says so: an `image` and a `target`, by that id."""
    if table[id].is_unique:
        return None
    others, known = table.drop(columns=id), {*schema.classes, *schema.targets}
    keys = [name for name in others if others[name].is_unique and asked.isin(others[name]).all()]
    names = [name for name in others if others[name].isin(known).all() and not table.duplicated([id, name]).any()]
    if not keys or not names:
        return None
    key = str(asked.name) if asked.name in keys else keys[0]
    rows = table[table[key].isin(asked)]
    return pd.DataFrame({"image": rows[id], "target": rows[names[0]]}).set_axis(pd.Index(rows[key]))


def examples_in(ids: pd.Series, names: Sequence[str]) -> pd.Series:
    """A sample's ids; or, where those are a grid of examples and `names`, as clip_040_fire is, the examples."""
    if 1 < len(names) <= len(ids):
        examples = ids.str.extract(f"^(.+?)_+(?:{'|'.join(map(re.escape, names))})$")[0].rename(ids.name)
        if examples.notna().all() and examples.nunique() * len(names) == len(ids):
            return examples.drop_duplicates()
    return ids
