"""From the rows of the training data, and of any other data, to one ImageTable with its targets."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import labels, layout, long_tables, masks, own_targets
from kitlib.data.classes import Vocabulary
from kitlib.data.columns import choose_schema, shows_lists
from kitlib.data.image_table import ImageTable
from kitlib.data.schema import SECOND_RULES, Schema
from kitlib.data.split import MASK, Options, Split, with_folders
from kitlib.data.tables import listed, read_table, words
from kitlib.loading.source import Joined, Source

SAMPLE_ROWS = 1000  # are enough to see its form


def read_targets(splits: Sequence[Split], options: Options) -> tuple[ImageTable, list[Split]]:
    """The first split is the training data, and decides the schema. Returns the splits too, with the rows that stay."""
    widened = [long_tables.widened(split, options) for split in splits]
    main, options = widened[0]
    vocabulary = Vocabulary(options.classes, _sample_head(options, main.root), options.rules)
    schema = choose_schema(main, options, vocabulary, main.root)
    if options.classes and (schema.kind.masks or schema.kind.numbers):
        raise UserError(f"`classes` is for classification, and {main.where} is read as {schema.task}.\nLeave it out.")
    if not schema.targets and not options.own_targets:
        main.problems.append(f"{main.where} has no labels: no class folders, table or masks were found.")
    others = [split for split, _ in widened[1:]]

    if schema.kind.masks:
        others = [_renamed(split, main, schema) for split in others]
        return _with_masks(main, others, schema, options, vocabulary)
    kept = [_labelled_rows(main, schema, options, vocabulary)]
    for split in others:
        if not options.own_targets:
            split = labels.with_shares(split, kept[0], schema, vocabulary)
        kept.append(_labelled_rows(_renamed(split, main, schema), schema, options, vocabulary))
    data = _stacked(kept, schema, options.missing)
    if options.own_targets:
        own_targets.attach(data, options.own_targets, lambda copy: _built_in(copy, main, options, vocabulary))
    elif schema.task:
        labels.encode_labels(data, kept[0], vocabulary, named_task=bool(options.task))
        labels.soften(data, kept, vocabulary)
    return data, kept


def _sample_head(options: Options, root: Path) -> pd.DataFrame:
    """The first rows of the sample submission, or an empty table."""
    if options.sample and options.rules > SECOND_RULES:
        return read_table(Path(options.sample), rows=SAMPLE_ROWS)
    path = layout.find_sample(root)
    return read_table(path, rows=SAMPLE_ROWS, strict=options.rules > SECOND_RULES) if path else pd.DataFrame()


def _with_masks(
    main: Split, others: list[Split], schema: Schema, options: Options, vocabulary: Vocabulary
) -> tuple[ImageTable, list[Split]]:
    asked = list(vocabulary.sample.columns)
    if main.masks is not None:
        kept = [main, *others]
        files = [split.masks.take(split.table[MASK].to_numpy()) for split in kept if split.masks is not None]
        data = _stacked(kept, schema, options.missing)
        data.table = data.table.drop(columns=MASK)
        masks.attach_files(data, _joined(files), main, options, submits=len(asked) > 1)
        return data, kept
    main = masks.with_unlisted(main, schema.targets, options)
    gathered = [masks.one_row_per_image(split, schema.targets, options, asked) for split in (main, *others)]
    kept = [split for split, _ in gathered]
    data = _stacked(kept, schema, options.missing)
    masks.attach_runs(data, [runs for _, runs in gathered], kept[0], options)
    return data, kept


def _labelled_rows(split: Split, schema: Schema, options: Options, vocabulary: Vocabulary) -> Split:
    named_by_folders = split.classed and not schema.kind.numbers  # a folder named NA is a class
    if schema.targets and not options.own_targets and not named_by_folders:
        blank = labels.unlabelled(split.table, schema, vocabulary, skip=options.missing == "skip")
        fix = "Fill them in"
        marks = sorted(set(split.table[schema.targets[0]][blank]) - {""})
        if marks and not schema.kind.numbers:
            fix = f"If {brief(marks[0])} is a class, list all classes in classes=[...]. Otherwise fill them in"
        split = split.without(blank, f"no value for {listed(schema.targets, 3)}", fix, options.missing)
    if np.bincount(split.found).max() < 2:
        return split
    if schema.separator:
        return _join_lists(split, schema)
    _check_repeats(split, schema, options, vocabulary)
    return split


def _join_lists(split: Split, schema: Schema) -> Split:
    """Several rows for one image, each with some of its labels."""
    assert schema.separator
    target, again = schema.targets[0], pd.Series(split.found).duplicated().to_numpy()
    merged = split.table[target].groupby(split.found, sort=False).agg(list)
    adds = any(len(set(cells)) > 1 for cells in merged)
    if schema.separator == " " and adds and not shows_lists(split.table[target].unique()):
        schema.separator = "|"  # one label a row, so spaces are part of the names
    split = split.rows(~again)
    split.table = split.table.assign(**{target: merged.map(schema.separator.join).to_numpy()})
    split.notes.append(f"{split.where}: {again.sum():,} rows add labels to an image of an earlier row.")
    return split


def _check_repeats(split: Split, schema: Schema, options: Options, vocabulary: Vocabulary) -> None:
    """An image with two classes may have both, or two people may disagree about it."""
    again = pd.Series(split.found).duplicated().to_numpy()
    cells = split.table[schema.targets].astype(str).map(vocabulary.key)
    differ = again & ~cells.assign(**{"": split.found}).duplicated().to_numpy()
    guessed = not options.task and not options.own_targets and options.rules > SECOND_RULES
    if guessed and schema.task == "multiclass" and len(schema.targets) == 1 and differ.any():
        first = differ.argmax()
        raise UserError(
            f"{split.where}: {differ.sum():,} rows give another label to an image of an earlier row "
            f"(first: {brief(split.table[split.id].iloc[first])}, row {split.table.index[first]}).\n"
            'If an image can have several, set task="multilabel". To train on each row as it is, set task="multiclass".'
        )
    first = again.argmax()
    split.problems.append(
        f"{split.where}: {again.sum():,} rows repeat an id (first: {brief(split.table[split.id].iloc[first])}, row "
        f"{split.table.index[first]}), {differ.sum():,} with another label. They are kept, in the same fold."
    )


def _built_in(data: ImageTable, main: Split, options: Options, vocabulary: Vocabulary) -> None:
    """For a recipe's task that builds on the usual targets."""
    schema = choose_schema(main, dataclasses.replace(options, own_targets=None), vocabulary, main.root)
    if schema.kind.masks or not schema.targets or labels.unlabelled(data.table, schema, vocabulary, False).any():
        raise UserError(
            f"{main.where} lacks a label in some rows, so super().targets cannot read it.\n"
            "Fill them in, or make the targets from the table alone."
        )
    data.schema = schema
    labels.encode_labels(data, main, vocabulary, named_task=bool(options.task))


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
    if lacking := [name for name in schema.targets if name not in table.columns]:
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


def _joined(sources: Sequence[Source]) -> Source:
    return sources[0] if len(sources) == 1 else Joined(list(sources))
