"""Parts put together as one Dataset, with their labels as numbers and the rows that must share a fold."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.tables import column, listed, read_table, words
from kitlib.feed.dataset import ANY, FIRST_RULES, SECOND_RULES, TRAIN_ONLY, VALIDATION, Dataset, Schema
from kitlib.feed.targets import plain
from kitlib.loading.source import Joined, Source
from kitlib.readers.finding import layout
from kitlib.readers.finding.matching import stem
from kitlib.readers.labelling import boxes, label_cells, labels, naming, own_targets, soft_labels, target_choice
from kitlib.readers.masking import masks, run_lengths
from kitlib.readers.parts import CLASS, MASK, Given, Part, Reading, is_suffixed, with_folders
from kitlib.readers.tables import long_tables


def assemble(found: list[tuple[Part, int]], given: Given, reading: Reading) -> Dataset:
    """The first part is the training data, and decides the schema."""
    wide = [long_tables.widened(part, given, reading) for part, _ in found]
    found = [(part, role) for (part, _), (_, role) in zip(wide, found, strict=True)]
    main, given = wide[0]
    own = given.own_targets
    group = column(main.table, given.group, main.where) if given.group else None
    sample = target_choice.sample_head(reading.root)
    schema = _schema(main, given, group, sample, reading, bool(own))
    if given.classes and (schema.kind.masks or schema.kind.numbers):
        raise UserError(f"`classes` is for classification, and {main.where} is read as {schema.task}.\nLeave it out.")
    if not given.classes and not own and given.rules > SECOND_RULES:
        given = dataclasses.replace(given, classes=_positive_last(main, schema, given, sample))
    parts, runs = [], []
    for part, _ in found:
        if part is not main:
            part = _renamed(part if own else soft_labels.with_shares(part, main, schema, given.classes), main, schema)
        if schema.kind.masks and main.masks is None:
            if part is main:
                part = run_lengths.with_unlisted(main, schema.targets, reading)
            part, cells = run_lengths.one_row_per_image(part, schema.targets, schema.rules)
            runs.append(cells)
        elif not schema.kind.masks:
            # A folder named "none" is a class.
            if schema.targets and not own and (not part.classed or schema.kind.numbers):
                blank = labels.unlabelled(part.table, schema, skip=reading.missing == "skip")
                part = part.without(blank, f"no value for {listed(schema.targets, 3)}", "Fill them in", reading)
            part = _merge_repeats(part, schema, reading)
        parts.append(part)

    table = parts[0].table
    if len(parts) > 1:
        table = pd.concat([part.table.astype(str).reindex(columns=table.columns, fill_value="") for part in parts])
    source = _joined([part.pictures.take(part.found) for part in parts])
    data = Dataset(table.reset_index(drop=True), source, schema, notes=reading.notes, problems=reading.problems)
    data.missing = reading.missing
    if runs:
        masks.attach_runs(data, runs, run_lengths.files_beside(parts[0], reading), given)
    elif main.masks is not None:
        files = [part.masks.take(part.table[MASK].to_numpy()) for part in parts if part.masks is not None]
        data.table, data.sample = data.table.drop(columns=MASK), layout.find_sample(reading.root)
        masks.attach(data, _joined(files), given, run_lengths.beside(main, reading))
    elif own:
        own_targets.attach(data, own, lambda data: _attach_built_in(data, main, given, sample, reading))
    elif schema.task:
        labels.attach(data, sample, main.where, given)
        soft_labels.soften(data, parts)
    roles = np.repeat([role for _, role in found], [len(part.table) for part in parts]).astype(np.int8)
    data.roles = roles if (roles != ANY).any() else None
    data.groups = _groups(parts, data, group)
    _check_new_classes(data)
    return data


def _positive_last(main: Part, schema: Schema, given: Given, sample: pd.DataFrame) -> tuple[str, ...]:
    """Two classes in words, in order, where the name of a column says which is the positive one."""
    if not schema.kind.one_class or len(schema.targets) != 1:
        return ()
    target = schema.targets[0]
    distinct = main.table[[target]].drop_duplicates()
    if not main.classed:
        distinct = distinct[~labels.unlabelled(distinct, schema, skip=True)]
    classes = list({label_cells.folded(label): label for label in labels.classes_of(distinct[target], None)}.values())
    if len(classes) != 2 or naming.are_numbers(classes):
        return ()
    if given.sample:
        sample = read_table(layout.resolve(given.sample, "sample"), rows=1)
    positive = naming.positive_class(classes, target, [name for name in sample.columns if name != schema.id])
    return () if positive is None else (classes[1 - positive], classes[positive])


def wants_mask_files(part: Part, given: Given) -> bool:
    """Beside a table, mask files are the target only if it holds no run lengths, and no other target is named."""
    if any(run_lengths.is_rle(part.table[name]) for name in part.table.columns):
        return False
    if given.task:
        return given.task == "segmentation"
    others = {name: part.table[name].iloc[0] for name in part.table.columns if name not in (part.id, given.group)}
    # A column of file names is no label: it names the masks.
    return all(stem(cell) != cell for cell in others.values()) and set(given.targets) <= set(others)


def _schema(
    main: Part, given: Given, group: str | None, sample: pd.DataFrame, reading: Reading, own: bool = False
) -> Schema:
    """With a recipe's `own` targets, the task is told later, from those."""
    schema = Schema(given.task, main.id, suffixed=is_suffixed(main), rules=given.rules)
    if own and (main.masks is not None or schema.kind.masks):
        raise UserError(
            f"{main.where} has masks, and the recipe's task defines targets.\n"
            "Make masks in the mask method of a kit.Competition, or set task= to what those targets are."
        )
    if main.masks is not None:
        if given.task not in (None, "segmentation"):
            raise UserError(f"{main.where} has masks and no other labels.\nSet labels= to a table, or leave task out.")
        return dataclasses.replace(schema, task="segmentation", targets=[MASK])
    free = target_choice.candidates(main.table, [main.id, group, CLASS], sample)
    schema.targets = target_choice.stated(main.table, given.targets, free, sample, main.where)
    if own:
        return schema
    if given.rules != FIRST_RULES:
        boxes.refuse_detection(main, schema.targets, sample)
    schema.targets = schema.targets or target_choice.inferred(main.table, free, sample, reading.root, main.where)
    if main.id in schema.targets:
        raise UserError(
            f"{main.where}: {brief(main.id)} is both the id and a target.\nSet id= or target= to another column."
        )
    if not schema.targets:
        if given.task:
            raise UserError(f"{main.where} has no labels.\nSet labels= to a table or to a folder of masks.")
        reading.problems.append(f"{main.where} has no labels: no class folders, table or masks were found.")
    elif given.task == "segmentation" or (not given.task and run_lengths.is_rle(main.table[schema.targets[0]])):
        schema.task = "segmentation"
    else:
        if main.classed and schema.targets == ["label"]:  # "pine apple" is one class, even beside "pine" and "apple"
            schema.task = given.task or "multiclass"
        labels.choose_task(main.table, schema, sample, main.where, given.classes)
    if CLASS in main.table.columns and not schema.kind.masks:
        raise UserError(
            f"{main.where}: the ids in {brief(main.id)} go on after the image's name.\nGive one row per image."
        )
    return schema


def _attach_built_in(data: Dataset, main: Part, given: Given, sample: pd.DataFrame, reading: Reading) -> None:
    """For a recipe's task that builds on the usual targets."""
    data.schema = _schema(main, given, given.group, sample, reading)
    if data.schema.kind.masks or not data.schema.targets or labels.unlabelled(data.table, data.schema, False).any():
        raise UserError(
            f"{main.where} lacks a label in some rows, so super().targets cannot read it.\n"
            "Fill them in, or make the targets from the table alone."
        )
    labels.attach(data, sample, main.where, given)


def _renamed(part: Part, main: Part, schema: Schema) -> Part:
    """Other data under the training table's column names. A sole label column may have any new name."""
    if (part.masks is None) != (main.masks is None):
        has, lacks = (main, part) if part.masks is None else (part, main)
        raise UserError(f"{has.where} has mask files and {lacks.where} has none.\nGive their labels in the same form.")
    spelled = {"".join(words(name)) or name: name for name in main.table.columns if name not in part.table.columns}
    names = {name: spelled.get("".join(words(name)), name) for name in part.table.columns if name != main.id}
    rest = [name for name in part.table.columns if name != part.id]
    if not rest and part.by_folder and len(schema.targets) == 1:  # perhaps a single class folder
        labelled = with_folders(part, target := schema.targets[0])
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


def _merge_repeats(part: Part, schema: Schema, reading: Reading) -> Part:
    """Several rows for one picture: its labels if the task is multilabel, and otherwise worth a warning."""
    if np.bincount(part.found).max() < 2:
        return part
    again = pd.Series(part.found).duplicated().to_numpy()
    if schema.separator:
        merged = part.table[schema.targets[0]].groupby(part.found, sort=False).agg(list)
        adds = any(len(set(cells)) > 1 for cells in merged)
        if schema.separator == " " and adds and not labels.shows_lists(part.table[schema.targets[0]].unique()):
            schema.separator = "|"  # one label a row, so spaces are part of the names
        part = part.rows(~again)
        part.table = part.table.assign(**{schema.targets[0]: merged.map(schema.separator.join).to_numpy()})
        reading.notes.append(f"{part.where}: {again.sum():,} rows add labels to an image of an earlier row.")
        return part
    differ = again & ~part.table[schema.targets].assign(**{"": part.found}).duplicated().to_numpy()
    reading.problems.append(
        f"{part.where}: {again.sum():,} rows repeat an id "
        f"(first: {brief(part.table[part.id].iloc[again.argmax()])}, row "
        f"{part.table.index[again.argmax()]}), {differ.sum():,} with another label. They are kept, in the same fold."
    )
    return part


def _groups(parts: list[Part], data: Dataset, group: str | None) -> np.ndarray | None:
    """Rows belong together if they share a picture, an id or a value of the group column, even through other rows."""
    same = _same_pictures(parts)
    if group is None:
        return same.astype(np.int64) if same.max() + 1 < len(same) else None
    from scipy.sparse import coo_matrix, csgraph

    values, known = pd.factorize(data.table[group])[0], (data.table[group] != "").to_numpy()
    if blank := int((~known & (data.roles != TRAIN_ONLY)).sum()):
        data.problems.append(f"{blank:,} rows have a blank {brief(group)}. Each counts as a group of its own.")
    edges = (same[known], len(same) + values[known])
    graph = coo_matrix((np.ones(known.sum(), bool), edges), shape=(2 * len(same),) * 2)
    return pd.factorize(csgraph.connected_components(graph, directed=False)[1][same])[0].astype(np.int64)


def _same_pictures(parts: list[Part]) -> np.ndarray:
    """A number for each row, shared by the rows of one file or one record id. train.csv and val.csv may share files."""
    folders, keys = [(part.pictures.place, part.pictures.names) for part in parts], []
    for at, part in enumerate(parts):
        if part.pictures.names:
            keys.append(part.found * len(parts) + folders.index((part.pictures.place, part.pictures.names)))
        else:
            keys.append(pd.factorize(part.table[part.id])[0] * len(parts) + at)
    return pd.factorize(np.concatenate(keys))[0]


def _check_new_classes(data: Dataset) -> None:
    if data.roles is None or not data.schema.kind.one_class:
        return
    for role, name in (TRAIN_ONLY, "external"), (VALIDATION, "validation"):
        new = np.setdiff1d(plain(data, data.roles == role), plain(data, data.roles == ANY))
        if len(new):
            classes = listed(data.schema.classes[at] for at in new)
            data.problems.append(f"Only the {name} data has these classes: {classes}.")


def _joined(sources: Sequence[Source]) -> Source:
    return sources[0] if len(sources) == 1 else Joined(list(sources))
