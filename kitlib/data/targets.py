"""From the rows of the training data, and of any other data, to one Dataset with its targets."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import labels, long_tables, masks, own_targets
from kitlib.data.classes import Vocabulary
from kitlib.data.schema import choose_schema, shows_lists
from kitlib.data.tables import listed, read_table, words
from kitlib.feed.dataset import SECOND_RULES, Dataset, Schema
from kitlib.loading.source import Joined, Source
from kitlib.readers.finding import layout
from kitlib.readers.parts import MASK, Given, Part, Reading, with_folders

SAMPLE_ROWS = 1000  # are enough to see its form


def read_targets(parts: Sequence[Part], given: Given, reading: Reading) -> tuple[Dataset, list[Part]]:
    """The first part is the training data, and decides the schema. Returns the parts too, with the rows that stay."""
    widened = [long_tables.widened(part, given, reading) for part in parts]
    main, given = widened[0]
    vocabulary = Vocabulary(given.classes, _sample_head(given, reading), given.rules)
    schema = choose_schema(main, given, vocabulary, reading.root)
    if given.classes and (schema.kind.masks or schema.kind.numbers):
        raise UserError(f"`classes` is for classification, and {main.where} is read as {schema.task}.\nLeave it out.")
    if not schema.targets and not given.own_targets:
        reading.problems.append(f"{main.where} has no labels: no class folders, table or masks were found.")
    others = [part for part, _ in widened[1:]]

    if schema.kind.masks:
        others = [_renamed(part, main, schema) for part in others]
        return _with_masks(main, others, schema, given, vocabulary, reading)
    kept = [_labelled_rows(main, schema, given, vocabulary, reading)]
    for part in others:
        if not given.own_targets:
            part = labels.with_shares(part, kept[0], schema, vocabulary)
        kept.append(_labelled_rows(_renamed(part, main, schema), schema, given, vocabulary, reading))
    data = _stacked(kept, schema, reading)
    if given.own_targets:
        own_targets.attach(data, given.own_targets, lambda copy: _built_in(copy, main, given, vocabulary, reading))
    elif schema.task:
        labels.encode_labels(data, kept[0], vocabulary, named_task=bool(given.task))
        labels.soften(data, kept, vocabulary)
    return data, kept


def _sample_head(given: Given, reading: Reading) -> pd.DataFrame:
    """The first rows of the sample submission, or an empty table."""
    if given.sample and given.rules > SECOND_RULES:
        return read_table(layout.resolve(given.sample, "sample"), rows=SAMPLE_ROWS)
    path = layout.find_sample(reading.root)
    return read_table(path, rows=SAMPLE_ROWS, strict=given.rules > SECOND_RULES) if path else pd.DataFrame()


def _with_masks(
    main: Part, others: list[Part], schema: Schema, given: Given, vocabulary: Vocabulary, reading: Reading
) -> tuple[Dataset, list[Part]]:
    asked = list(vocabulary.sample.columns)
    if main.masks is not None:
        kept = [main, *others]
        files = [part.masks.take(part.table[MASK].to_numpy()) for part in kept if part.masks is not None]
        data = _stacked(kept, schema, reading)
        data.table = data.table.drop(columns=MASK)
        masks.attach_files(data, _joined(files), main, given, reading, submits=len(asked) > 1)
        return data, kept
    main = masks.with_unlisted(main, schema.targets, reading)
    gathered = [masks.one_row_per_image(part, schema.targets, given, asked) for part in (main, *others)]
    kept = [part for part, _ in gathered]
    data = _stacked(kept, schema, reading)
    masks.attach_runs(data, [runs for _, runs in gathered], kept[0], given, reading)
    return data, kept


def _labelled_rows(part: Part, schema: Schema, given: Given, vocabulary: Vocabulary, reading: Reading) -> Part:
    named_by_folders = part.classed and not schema.kind.numbers  # a folder named NA is a class
    if schema.targets and not given.own_targets and not named_by_folders:
        blank = labels.unlabelled(part.table, schema, vocabulary, skip=reading.missing == "skip")
        fix = "Fill them in"
        marks = sorted(set(part.table[schema.targets[0]][blank]) - {""})
        if marks and not schema.kind.numbers:
            fix = f"If {brief(marks[0])} is a class, list all classes in classes=[...]. Otherwise fill them in"
        part = part.without(blank, f"no value for {listed(schema.targets, 3)}", fix, reading)
    if np.bincount(part.found).max() < 2:
        return part
    if schema.separator:
        return _join_lists(part, schema, reading)
    _check_repeats(part, schema, given, vocabulary, reading)
    return part


def _join_lists(part: Part, schema: Schema, reading: Reading) -> Part:
    """Several rows for one image, each with some of its labels."""
    assert schema.separator
    target, again = schema.targets[0], pd.Series(part.found).duplicated().to_numpy()
    merged = part.table[target].groupby(part.found, sort=False).agg(list)
    adds = any(len(set(cells)) > 1 for cells in merged)
    if schema.separator == " " and adds and not shows_lists(part.table[target].unique()):
        schema.separator = "|"  # one label a row, so spaces are part of the names
    part = part.rows(~again)
    part.table = part.table.assign(**{target: merged.map(schema.separator.join).to_numpy()})
    reading.notes.append(f"{part.where}: {again.sum():,} rows add labels to an image of an earlier row.")
    return part


def _check_repeats(part: Part, schema: Schema, given: Given, vocabulary: Vocabulary, reading: Reading) -> None:
    """An image with two classes may have both, or two people may disagree about it."""
    again = pd.Series(part.found).duplicated().to_numpy()
    cells = part.table[schema.targets].astype(str).map(vocabulary.key)
    differ = again & ~cells.assign(**{"": part.found}).duplicated().to_numpy()
    guessed = not given.task and not given.own_targets and given.rules > SECOND_RULES
    if guessed and schema.task == "multiclass" and len(schema.targets) == 1 and differ.any():
        first = differ.argmax()
        raise UserError(
            f"{part.where}: {differ.sum():,} rows give another label to an image of an earlier row "
            f"(first: {brief(part.table[part.id].iloc[first])}, row {part.table.index[first]}).\n"
            'If an image can have several, set task="multilabel". To train on each row as it is, set task="multiclass".'
        )
    first = again.argmax()
    reading.problems.append(
        f"{part.where}: {again.sum():,} rows repeat an id (first: {brief(part.table[part.id].iloc[first])}, row "
        f"{part.table.index[first]}), {differ.sum():,} with another label. They are kept, in the same fold."
    )


def _built_in(data: Dataset, main: Part, given: Given, vocabulary: Vocabulary, reading: Reading) -> None:
    """For a recipe's task that builds on the usual targets."""
    schema = choose_schema(main, dataclasses.replace(given, own_targets=None), vocabulary, reading.root)
    if schema.kind.masks or not schema.targets or labels.unlabelled(data.table, schema, vocabulary, False).any():
        raise UserError(
            f"{main.where} lacks a label in some rows, so super().targets cannot read it.\n"
            "Fill them in, or make the targets from the table alone."
        )
    data.schema = schema
    labels.encode_labels(data, main, vocabulary, named_task=bool(given.task))


def _renamed(part: Part, main: Part, schema: Schema) -> Part:
    """Other data under the training table's column names. A sole label column may have any new name."""
    if (part.masks is None) != (main.masks is None):
        has, lacks = (main, part) if part.masks is None else (part, main)
        raise UserError(f"{has.where} has mask files and {lacks.where} has none.\nGive their labels in the same form.")
    spelled = {"".join(words(name)) or name: name for name in main.table.columns if name not in part.table.columns}
    names = {name: spelled.get("".join(words(name)), name) for name in part.table.columns if name != main.id}
    rest = [name for name in part.table.columns if name != part.id]
    if not rest and part.by_folder and len(schema.targets) == 1:  # perhaps a single class folder
        target = schema.targets[0]
        labelled = with_folders(part, target)
        if labelled.table[target].isin(main.table[target]).all():
            return _renamed(labelled, main, schema)
    if len(rest) == len(schema.targets) == 1 and names.get(rest[0]) not in main.table.columns:
        names[rest[0]] = schema.targets[0]
    names[part.id] = main.id
    table = part.table[list(names)].rename(columns=names)
    table = table.loc[:, ~table.columns.duplicated()]
    if lacking := [name for name in schema.targets if name not in table.columns]:
        raise UserError(
            f"{part.where} lacks the training data's {listed(lacking)}.\n"
            f"Its columns are: {listed(part.table.columns)}. Add or rename the labels."
        )
    return dataclasses.replace(part, table=table, id=main.id)


def _stacked(parts: list[Part], schema: Schema, reading: Reading) -> Dataset:
    table = parts[0].table
    if len(parts) > 1:
        table = pd.concat([part.table.astype(str).reindex(columns=table.columns, fill_value="") for part in parts])
    source = _joined([part.pictures.take(part.found) for part in parts])
    data = Dataset(table.reset_index(drop=True), source, schema, notes=reading.notes, problems=reading.problems)
    data.missing = reading.missing
    return data


def _joined(sources: Sequence[Source]) -> Source:
    return sources[0] if len(sources) == 1 else Joined(list(sources))
