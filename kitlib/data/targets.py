"""From the rows of the training data, and of any other data, to one table of images with their targets."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import labels
from kitlib.data.columns import attach_own_targets, choose_schema
from kitlib.data.image_table import CLASS, MASK, ImageTable, Split, stem
from kitlib.data.labels import UNSURE, LabelSets, Vocabulary, are_probabilities, as_values, split_cell
from kitlib.data.layout import find_sample
from kitlib.data.masks import attach_files
from kitlib.data.rle import NO_MASK, attach_runs, is_rle, one_row_per_image
from kitlib.data.schema import NO_CLASS, Options, Schema
from kitlib.data.tables import BLANKS, listed, natural, numbers, read_table, words
from kitlib.loading.views import Joined

PROBE = 1000  # rows that show a table's form


def read_targets(splits: Sequence[Split], options: Options) -> tuple[ImageTable, list[Split]]:
    """The first split is the training data, and decides the schema. Returns the splits too, with the rows that stay."""
    widened = [_widened(split, options) for split in splits]
    main, options = widened[0]
    others = [split for split, _ in widened[1:]]
    stored, path = options.stored, options.sample or find_sample(main.root)
    sample = read_table(path, rows=PROBE, strict=stored is None) if path else pd.DataFrame()
    vocabulary = Vocabulary(options.classes, sample, stored.classes if stored else ())
    schema = choose_schema(main, options, vocabulary)
    if options.classes and (schema.kind.masks or schema.kind.numbers):
        raise UserError(f"`classes` is for classification, and {main.where} is read as {schema.task}.\nLeave it out.")
    if schema.kind.masks:
        return _with_masks([main, *(_renamed(split, main, schema) for split in others)], schema, options)

    kept = [_labelled_rows(main, schema, options, vocabulary)]
    soft = {}  # the tables of soft labels, by their first row
    for split in others:
        if not options.own_targets and _has_soft_labels(split, kept[0], schema):
            soft[sum(len(own.table) for own in kept)] = split
            split = split.assign(dict(kept[0].table[schema.targets].iloc[0]))  # any hard label, until they are encoded
        kept.append(_labelled_rows(_renamed(split, main, schema), schema, options, vocabulary))
    data = _stacked(kept, schema, options.missing)
    if options.own_targets:
        attach_own_targets(data, options.own_targets, lambda copy: _built_in(copy, main, options, vocabulary))
    elif schema.task:
        _encode(data, kept[0], vocabulary, options)
        for start, split in soft.items():
            _soften(data, start, split)
    return data, kept


def _renamed(split: Split, main: Split, schema: Schema) -> Split:
    """Other data under the training table's column names. A sole label column may have any new name."""
    if (split.masks is None) != (main.masks is None):
        raise UserError(f"Only one of {main.where} and {split.where} has mask files.\nGive both in the same form.")
    spelled = {"".join(words(name)) or name: name for name in main.table.columns if name not in split.table.columns}
    names = {name: spelled.get("".join(words(name)), name) for name in split.table.columns if name != main.id}
    rest = [name for name in split.table.columns if name != split.id]
    if len(rest) == len(schema.targets) == 1 and names.get(rest[0]) not in main.table.columns:
        names[rest[0]] = schema.targets[0]
    names[split.id] = main.id
    table = split.table[list(names)].rename(columns=names)
    table = table.loc[:, ~table.columns.duplicated()]
    lacking = [name for name in schema.targets if name not in table.columns]
    if lacking:
        raise UserError(f"{split.where} lacks the training data's {listed(lacking)}.\nAdd or rename the labels.")
    return dataclasses.replace(split, table=table, id=main.id)


def _stacked(splits: list[Split], schema: Schema, missing: str) -> ImageTable:
    table, source = splits[0].table, splits[0].source()
    if len(splits) > 1:
        table = pd.concat([split.table.astype(str).reindex(columns=table.columns, fill_value="") for split in splits])
        source = Joined([source, *(split.source() for split in splits[1:])])
    problems = [problem for split in splits for problem in split.problems]
    return ImageTable(table.reset_index(drop=True), source, schema, problems=problems, missing=missing)


# Labels


def _labelled_rows(split: Split, schema: Schema, options: Options, vocabulary: Vocabulary) -> Split:
    named_by_folders = split.classed and not schema.kind.numbers  # a folder named NA is a class
    if schema.targets and not options.own_targets and not named_by_folders:
        blank = _unlabelled(split.table, schema, vocabulary, skip=options.missing == "skip")
        fix = "Fill them in (if N/A is a class, list all classes in `classes`)"
        split = split.without(blank, f"no value for {listed(schema.targets, 3)}", fix, options.missing)
    if np.bincount(split.found).max() < 2:
        return split
    again = split.repeated
    if not schema.separator:
        cells = split.table[schema.targets].astype(str).map(vocabulary.key)
        differ = again & ~cells.assign(**{"": split.found}).duplicated().to_numpy()
        if differ.any() and not (options.task or options.own_targets or options.stored):
            raise UserError(
                f"{split.describe(differ, 'another label in an earlier row')}\nIf an image can have several, set "
                f'task="multilabel". If a column names targets, list those in `target`. Or set task="{schema.task}".'
            )
        split.problems.append(f"{split.describe(again, 'an earlier row')} They are kept, in the same fold.")
        return split

    # Several rows for one image, each with some of its labels.
    target = schema.targets[0]
    lists = split.table[target].groupby(split.found, sort=False).agg(list)
    adds = any(len(set(cells)) > 1 for cells in lists)
    distinct = set(split.table[target])
    shows_lists = any(" " in cell and distinct & set(cell.split()) for cell in distinct)  # "scab rust" beside "scab"
    if schema.separator == " " and adds and not shows_lists:
        schema.separator = "|"  # one label a row, so spaces are part of the names
    split = split.rows(~again)
    split.table = split.table.assign(**{target: lists.map(schema.separator.join).to_numpy()})
    return split


def _built_in(data: ImageTable, main: Split, options: Options, vocabulary: Vocabulary) -> None:
    """For a recipe's task that builds on the usual targets."""
    data.schema = choose_schema(main, dataclasses.replace(options, own_targets=None), vocabulary)
    schema = data.schema
    if schema.kind.masks or not schema.targets or _unlabelled(data.table, schema, vocabulary, skip=False).any():
        raise UserError(f"{main.where} lacks labels in some rows.\nFill them in, or do without super().targets.")
    _encode(data, main, vocabulary, options)


def _unlabelled(table: pd.DataFrame, schema: Schema, vocabulary: Vocabulary, skip: bool) -> np.ndarray:
    """The rows that lack a label. In a list of labels, a blank is an answer and N/A is not.

    Where some rows lack only a part of their labels, blanks are usual, and a row of them counts only to `skip` it.
    """
    blank = np.zeros((len(table), len(schema.targets)), bool)
    for at, name in enumerate(schema.targets):
        codes, distinct = pd.factorize(table[name], use_na_sentinel=False)
        cells = pd.Series([str(cell) for cell in distinct], dtype=object)
        lacking = cells.isin(vocabulary.missing(cells)).to_numpy()
        if not schema.separator:
            values = numbers(labels.as_digits(cells) if len(schema.targets) > 1 else cells)
            lacking = lacking | ((cells == "").to_numpy() if values is None else ~np.isfinite(values))
        blank[:, at] = (lacking & ~cells.isin(vocabulary.stated).to_numpy())[codes]
    partly, wholly = np.asarray(blank.any(axis=1)), np.asarray(blank.all(axis=1))
    if schema.plain_labels or schema.kind.one_class:
        return partly
    return wholly & (skip or np.array_equal(partly, wholly))


def _encode(data: ImageTable, main: Split, vocabulary: Vocabulary, options: Options) -> None:
    """Fill in the targets and the classes. Two classes make a binary task, unless the user has named the task."""
    schema, stored, cells = data.schema, options.stored, data.table[data.schema.targets[0]]
    schema.ordered = bool(vocabulary.stated)
    if schema.kind.heads:
        data.targets = _encode_heads(data, vocabulary, stored.heads if stored else [], main.where)
    elif len(schema.targets) > 1 or not (schema.kind.one_class or schema.separator):
        data.targets = _encode_columns(data, vocabulary, main.where)
    elif schema.task == "binary" and are_probabilities(cells):
        schema.classes = vocabulary.stated if len(vocabulary.stated) == 2 else ["0", "1"]
        data.targets = as_values(cells.to_frame(), schema.task, main.where)[:, 0].astype(np.float32)
    else:
        codes, distinct = pd.factorize(cells)
        lists = [split_cell(str(cell), schema.separator) for cell in distinct]
        # The training data's spelling counts, not that of other data.
        own_codes = codes[: len(main.table)]
        schema.classes, schema.ordered, positions = _classes(cells, lists, own_codes, schema, vocabulary, main.where)
        if schema.kind.one_class:
            data.targets = np.array(positions, np.int64)[codes, 0]
        else:
            sets = LabelSets.of_lists(positions, len(schema.classes)).take(codes)
            data.targets = sets if len(sets) * sets.width > labels.MOST_DENSE else sets[:]
    if schema.task == "binary" and len(schema.classes) != 2:
        raise UserError(f'task="binary" needs two classes, not {listed(schema.classes)}.\nLeave task out.')
    if not options.task and schema.task == "multiclass" and len(schema.classes) == 2 and data.targets.ndim == 1:
        schema.task = "binary"
    if stored and stored.classes == schema.classes:
        schema.ordered |= stored.ordered


def _classes(
    cells: pd.Series, lists: list[list[str]], codes: np.ndarray, schema: Schema, vocabulary: Vocabulary, where: str
) -> tuple[list[str], bool, list[list[int]]]:
    """The classes, whether they are ordered, and the positions of `lists`. `codes` gives each row's list."""
    counts: Counter[str] = Counter()
    for own, rows in zip(lists, np.bincount(codes, minlength=len(lists)).tolist(), strict=True):
        counts.update(dict.fromkeys(own, rows))
    keys = {label: vocabulary.key(label) for label in counts}
    if len(set(keys.values())) < (1 if schema.separator else 2):
        raise UserError(f"{where}: every row has the same {brief(cells.name)}.\nTraining needs two classes.")
    names, ordered = vocabulary.classes(counts, str(cells.name), where, schema.kind.one_class)
    position = {vocabulary.key(name): at for at, name in enumerate(names)}
    return list(names), ordered, [[position[keys[label]] for label in own] for own in lists]


def _encode_heads(data: ImageTable, vocabulary: Vocabulary, stored: list[list[str]], where: str) -> np.ndarray:
    schema, columns = data.schema, []
    schema.heads, schema.classes = [], []
    for at, name in enumerate(schema.targets):
        own = Vocabulary(vocabulary.stated, vocabulary.sample, stored[at] if at < len(stored) else ())
        codes, distinct = pd.factorize(data.table[name])
        cells = [labels.whole(str(cell)) for cell in distinct]
        values = numbers(pd.Series(cells, dtype=object))
        absent = {"", *own.missing(cells)} if values is None else {cell for cell in cells if cell.lower() in BLANKS}
        if values is None or not (values < UNSURE).any():  # beside -2, -1 is a step on a scale
            absent.add(str(UNSURE))
        lists = [[] if cell in absent and cell not in own.stated else [cell] for cell in cells]
        names, _, positions = _classes(data.table[name], lists, codes, schema, own, where)
        columns.append(np.array([found[0] if found else NO_CLASS for found in positions], np.int64)[codes])
        schema.heads.append(names)
        schema.classes += [f"{name}_{label}" for label in names]
    return np.stack(columns, axis=1)


def _encode_columns(data: ImageTable, vocabulary: Vocabulary, where: str) -> np.ndarray:
    """Where each class or amount has a column of its own."""
    schema = data.schema
    if vocabulary.stated:
        by_key = {vocabulary.key(name): name for name in schema.targets}
        if set(by_key) != set(map(vocabulary.key, vocabulary.stated)):
            raise UserError(f"{where}: the target columns are {listed(schema.targets, 8)}.\nList those in `classes`.")
        schema.targets = [by_key[vocabulary.key(label)] for label in vocabulary.stated]
    schema.classes = list(schema.targets)
    values = as_values(data.table[schema.targets], schema.task, where)
    if schema.kind.one_class:
        totals = values.sum(axis=1, keepdims=True)
        if np.isin(values, (0, 1)).all() and (totals == 1).all():
            return values.argmax(axis=1).astype(np.int64)
        are_votes = (values > 1).any()
        if not (((values >= 0) & (totals > 0)).all() and (are_votes or labels.sum_to_one(values))):
            raise UserError(f'{where}: not every row holds votes, or sums to 1.\nMend that, or set task="multilabel".')
        shares = (values / totals).astype(np.float32)
        return shares[:, 1] if schema.task == "binary" else shares

    # Beside measurements that are never negative, -1 means "not known". On a scale such as -1 to 3, it is a step.
    others = values[~np.isnan(values) & (values != UNSURE)]
    are_sizes = (others >= 0).all() and ((others % 1 != 0) | (others > labels.FEW)).any()
    if not schema.plain_labels and values.shape[1] > 1 and (schema.kind.labels or are_sizes):
        values[values == UNSURE] = np.nan
    gaps = np.isnan(values)
    if schema.kind.labels and ((values < 0) | (values > 1)).any():
        raise UserError(f'{where}: its labels go outside 0 to 1.\nMend them, or set task="regression".')
    if gaps.any():
        text = f"{where}: {gaps.sum():,} of {gaps.size:,} target cells are blank or -1, and count as not known."
        fix = "If they mean 0, write that, as in labels=table.fillna(0)."
        if gaps.all(axis=0).any() or (schema.kind.labels and not (values < 0.5).any()):
            raise UserError(f"{text} That leaves nothing to learn.\n{fix}")
        data.problems.append(f"{text} {fix}")
    return values.astype(np.float32)


def _has_soft_labels(split: Split, main: Split, schema: Schema) -> bool:
    """Whether other data holds probabilities, as pseudo-labels do, beside the training data's hard labels."""
    if schema.plain_labels or not (schema.kind.one_class or schema.kind.labels):
        return False
    columns, target = split.table.columns.drop(split.id), schema.targets[0]
    if len(schema.targets) > 1 or are_probabilities(main.table[target]):  # these take probabilities as they are
        return target not in columns and f"prob_{target}" in columns
    known = {label for cell in main.table[target].unique() for label in split_cell(cell, schema.separator)}
    if known <= set(columns) or any(f"prob_{label}" in columns for label in known):
        return True
    name = columns[0] if len(columns) == 1 else target
    return name in columns and are_probabilities(split.table[name], 1) and not set(split.table[name]) <= known


def _soften(data: ImageTable, start: int, split: Split) -> None:
    """From a column for each class, as a prediction has them, or of two classes from one for the second."""
    schema, table = data.schema, split.table.drop(columns=split.id)
    wanted = schema.classes[1:] if schema.task == "binary" else schema.classes
    choices = [[f"prob_{name}" for name in wanted], wanted]
    choices += [schema.targets, list(table.columns)] if schema.task == "binary" else []
    columns = next((names for names in choices if len(names) == len(wanted) and set(names) <= set(table)), None)
    shares = as_values(table[columns], schema.task, split.where) if columns else np.full((1, 1), np.nan)
    if not ((shares >= 0) & (shares <= 1)).all() or (schema.task == "multiclass" and not labels.sum_to_one(shares)):
        raise UserError(f"{split.where} holds no soft labels.\nGive each class its share, as in prob_{wanted[0]}.")
    targets = np.asarray(data.targets)
    if schema.task == "multiclass" and targets.ndim == 1:
        targets = targets[:, None] == np.arange(len(wanted))
    data.targets, rows = targets.astype(np.float32), slice(start, start + len(shares))
    data.targets[rows] = shares[:, 0] if targets.ndim == 1 else shares
    data.table.iloc[rows, data.table.columns.get_indexer(schema.targets)] = ""


# Masks


def _with_masks(splits: list[Split], schema: Schema, options: Options) -> tuple[ImageTable, list[Split]]:
    if options.stored:
        schema.rle_order, schema.rle_relative = options.stored.rle_order, options.stored.rle_relative
        schema.rle_empty, schema.row_per_object = options.stored.rle_empty, options.stored.row_per_object
    options = dataclasses.replace(options, rle_order=options.rle_order or splits[0].rle_order)
    if splits[0].masks is not None:
        files = [split.masks.take(split.table[MASK].to_numpy()) for split in splits if split.masks is not None]
        data = _stacked(splits, schema, options.missing)
        data.table = data.table.drop(columns=MASK)
        attach_files(data, files[0] if len(files) == 1 else Joined(files), options)
        return data, splits
    splits[0] = _with_unlisted(splits[0], schema, options)
    gathered = [one_row_per_image(split, schema, options, is_main=split is splits[0]) for split in splits]
    kept = [split for split, _ in gathered]
    data = _stacked(kept, schema, options.missing)
    attach_runs(data, pd.concat([cells for _, cells in gathered]).fillna(""), splits[0].where, options)
    return data, kept


def _with_unlisted(split: Split, schema: Schema, options: Options) -> Split:
    """A table in which no mask is empty may list only what was found, so that the other images have nothing in them."""
    images, unlisted = split.images, split.unlisted
    schema.listed_only = options.stored.listed_only if options.stored else not options.unlisted_empty
    if images.names is None or not len(unlisted):
        return split
    ids = [images.names[at] if split.suffixed else stem(images.names[at]) for at in unlisted]
    if not options.unlisted_empty:
        for_training = "train" in images.where.lower()
        is_empty = split.table[schema.targets].map(lambda cell: cell[:10].lower() in NO_MASK).all(axis=1)
        if split.own_labels or split.shares_images or not for_training or is_empty.any():
            return split
        if not options.stored and options.missing != "skip":
            raise UserError(
                f"{len(ids):,} of {len(images):,} images have no row in {split.where}, and no mask there is empty.\n"
                'If there is nothing in them, set missing="empty". If they are not labelled, set missing="skip".'
            )
        if schema.listed_only:
            return split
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
    columns = _long_columns(table[varying], options)
    if columns is None:
        return split, options
    names, value = columns

    targets = sorted(table[names].unique(), key=natural)
    places, values = pd.Index(targets).get_indexer(table[names]), table[value].to_numpy(object)
    cells = np.full((first.sum(), len(targets)), "", object)
    cells[images, places] = values
    differs = cells[images, places] != values
    if differs.any():
        raise UserError(f"{split.describe(differs, 'two values for one target')}\nKeep one row for each.")
    wide = split.rows(first)
    kept = wide.table.drop(columns=[name for name in table if name != split.id and name in {*varying, *targets}])
    wide.table = pd.concat([kept, pd.DataFrame(cells, kept.index, targets)], axis=1)
    chooses = options.targets and set(options.targets) <= set(targets)
    return wide, options if chooses else dataclasses.replace(options, targets=tuple(targets))


def _long_columns(varying: pd.DataFrame, options: Options) -> tuple[str, str] | None:
    """The column of names and that of values. Something has to say so, for a column of annotators looks the same."""
    head = varying.head(PROBE)
    for names in varying.columns.drop(list(options.targets), errors="ignore"):
        targets = set(varying[names].unique())
        # Columns whose cells end in their row's target, as ID1__Dry_Total_g does.
        keys = [name for name in head if all(map(str.endswith, head[name].astype(str), "_" + head[names].astype(str)))]
        chosen = bool(options.targets) and set(options.targets) <= targets
        free = [name for name in varying if name not in (names, *keys, *options.asked[:1])]
        values = [name for name in free if name in (*options.targets, *options.asked, "target", "label", "value")]
        is_complete = varying[names].value_counts().nunique() == 1  # or else a number may describe each label
        if names == CLASS or keys or chosen or (targets <= set(options.asked) and is_complete):
            values = values or free
            if len(values) == 1 and "" not in targets and not is_rle(varying[values[0]]):
                return names, values[0]
    return None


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
