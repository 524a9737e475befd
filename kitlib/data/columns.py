"""Which columns are predicted, and what kind of task they make. Where two answers fit, the user is asked."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.image_table import ImageTable
from kitlib.data.labels import (
    FEW,
    ROUNDING,
    UNSURE,
    Vocabulary,
    are_probabilities,
    as_digits,
    as_values,
    find_separator,
    split_cell,
    sum_to_one,
    whole,
)
from kitlib.data.rle import is_rle
from kitlib.data.schema import NO_CLASS, OwnTargets, Schema
from kitlib.data.split import CLASS, LABEL, MASK, Options, Split
from kitlib.data.tables import as_text, column, listed, numbers, stray, words

# Words in a column's name.
_USUAL = ("target", "label", "labels", "class")
_TELLING = frozenset({*_USUAL, "targets", "category", "diagnosis", "grade", "species", "tags", "y"})
_CLASSES = frozenset({"id", "class", "category", "label", "labels"})
_SOFT = frozenset({"prob", "proba", "probability", "pseudo", "soft"})

MOST_CLASSES = 2**20
WHO = "The targets of the recipe's task"
PROBE = 200  # cells that show whether a column holds boxes
_NUMBER = r"-?\d+(?:\.\d*)?(?:e-?\d+)?"
_CORNERS = (
    "x y w h",
    "x y width height",
    "xmin ymin xmax ymax",
    "xmin ymin width height",
    "x1 y1 x2 y2",
    "x0 y0 x1 y1",
    "left top right bottom",
    "left top width height",
    "cx cy w h",
    "xcenter ycenter width height",
)


def choose_schema(main: Split, options: Options, vocabulary: Vocabulary) -> Schema:
    """All but the classes. The task is None without labels, and where a recipe's own targets will tell it."""
    schema, stored = Schema(options.task, main.id, suffixed=main.suffixed), options.stored
    if stored:
        schema.literal, schema.photographs = stored.literal, stored.photographs
    if options.own_targets and (main.masks is not None or schema.kind.masks):
        raise UserError(
            f"{main.where} has masks, and the recipe's task defines targets.\n"
            "Make masks in the mask method of a kit.Competition, or set task= to what those targets are."
        )
    if main.masks is not None:
        if options.task not in (None, "segmentation"):
            raise UserError(f"{main.where} has masks and no other labels.\nSet labels= to a table, or leave task out.")
        schema.task, schema.targets = "segmentation", [MASK]
        return schema

    sample = vocabulary.sample
    group = column(main.table, options.group, main.where) if options.group else None
    free = _candidates(main.table, [main.id, group, CLASS], sample)
    schema.targets = _stated(main, options, free, sample)
    if options.own_targets:
        return schema
    if not stored:
        _refuse_detection(main, schema.targets, sample)
    schema.targets = schema.targets or _inferred(main.table, free, sample, main.where)
    if main.id in schema.targets:
        raise UserError(
            f"{main.where}: {brief(main.id)} is both the id and a target.\nSet id= or target= to another column."
        )
    if stored and stored.heads and stored.targets == schema.targets:  # also where a recipe's task builds on them
        schema.task = schema.task or stored.task
    if schema.targets:
        schema.task = schema.task or _choose_task(main, schema.targets, vocabulary)
        schema.separator = _separator(main, schema, stored, vocabulary)
    elif options.task:
        raise UserError(f"{main.where} has no labels.\nSet labels= to a table or to a folder of masks.")
    if CLASS in main.table.columns and not schema.kind.masks:
        raise UserError(
            f"{main.where}: the ids in {brief(main.id)} go on after the image's name.\nGive one row per image."
        )
    return schema


def shows_lists(cells: Sequence[str]) -> bool:
    """Whether the distinct cells show that a space stands between labels, and is no part of a name."""
    known, combined = _evidence([cell.split() for cell in cells])
    return any(known) or (combined and len({len(cell.split()) for cell in cells}) > 2)


# The target columns.


def _candidates(table: pd.DataFrame, taken: Sequence[str | None], sample: pd.DataFrame) -> list[str]:
    """`taken` are the id and group columns."""
    free = [name for name in table.columns if name not in taken and (table[name] != "").any()]
    return [
        name for name in free if name in sample or not any(word.endswith(("fold", "folds")) for word in words(name))
    ]


def _stated(main: Split, options: Options, free: list[str], sample: pd.DataFrame) -> list[str]:
    """Those that the user names, that the sample submission asks for by name, or that hold run lengths."""
    if options.targets:
        return list(dict.fromkeys(column(main.table, name, main.where) for name in options.targets))
    by_name = {name.casefold(): name for name in free}
    sampled = [by_name[name.casefold()] for name in sample.columns if name.casefold() in by_name]
    complete = bool(sampled) and len(sampled) >= sample.shape[1] - 1
    masks = [name for name in free if is_rle(main.table[name])]
    if set(sampled) & set(masks):
        return [name for name in sampled if name in masks]
    if complete:
        return sampled
    # The sample may share only its column of classes with the table, and call the run lengths otherwise.
    return masks


def _inferred(table: pd.DataFrame, free: list[str], sample: pd.DataFrame, where: str) -> list[str]:
    if len(free) <= 1:
        return free
    asked = set(sample.columns[1:])
    holding_classes = [name for name in free if len(asked) > 1 and asked <= set(table[name])]
    usual = [name for name in free if name.lower() in _USUAL]
    for names in holding_classes, usual:
        if len(names) == 1:
            return names
    heads = _named_by_ids(free, sample)
    if len(heads) > 1:
        return heads
    raise UserError(
        f"{where}: which column is to be predicted? The candidates are: {listed(free)}.\n"
        f'Name one, as in target="{brief(_likeliest(table, free, sample))}", or give a list of them.'
    )


def _named_by_ids(names: list[str], sample: pd.DataFrame) -> list[str]:
    """The columns in whose names all the ids of a long sample end, as in Test_0_vowel."""
    if sample.empty:
        return []
    endings, longest_first = set(), sorted(names, key=len, reverse=True)
    for cell in sample.iloc[:, 0]:
        endings.add(next((name for name in longest_first if cell.endswith(f"_{name}")), None))
        if None in endings:
            return []
    return [name for name in names if name in endings]


def _likeliest(table: pd.DataFrame, free: list[str], sample: pd.DataFrame) -> str:
    """Only the example in a question: a column whose values vary and recur, and that has a telling name."""
    telling = _TELLING.union(*map(words, sample.columns[1:]))
    return max(free, key=lambda name: (1 < table[name].nunique() < len(table), len(telling & set(words(name)))))


# The task.


def _choose_task(main: Split, targets: list[str], vocabulary: Vocabulary) -> str:
    """Binary is told from multiclass later, once the classes are known."""
    column = main.table[targets[0]]
    if is_rle(column):
        return "segmentation"
    if len(targets) > 1:
        return _task_of_columns(main.table[targets], vocabulary, main.where)
    if main.classed and targets == [LABEL]:  # the folder "pine apple" is one class, even beside "pine"
        return "multiclass"
    if vocabulary.stated:
        return _task_of_stated(_distinct(column, vocabulary), vocabulary)
    if _plainly_soft(column):
        return "binary"
    return _task_of_cells(targets[0], _distinct(column, vocabulary), main.where)


def _distinct(column: pd.Series, vocabulary: Vocabulary) -> list[str]:
    """Without the cells that stand for no label."""
    cells = list(map(str, pd.unique(column)))
    missing = {""} | vocabulary.missing(cells)
    return [cell for cell in cells if cell not in missing]


def _separator(main: Split, schema: Schema, stored: Schema | None, vocabulary: Vocabulary) -> str | None:
    """What stands between the labels of a cell, where one column lists them."""
    if not schema.kind.labels or len(schema.targets) > 1:
        return None
    if stored and stored.kind.labels and stored.targets == schema.targets:
        return stored.separator
    column = main.table[schema.targets[0]]
    cells = _distinct(column, vocabulary)
    is_one_label = set(map(whole, cells)) <= {"0", "1"} or are_probabilities(column)
    return None if is_one_label else find_separator(cells)


def _task_of_stated(cells: list[str], vocabulary: Vocabulary) -> str:
    known, separator = set(map(vocabulary.key, vocabulary.stated)), find_separator(cells)
    lists = [split_cell(cell, separator) for cell in cells if vocabulary.key(cell) not in known]
    several = any(len(labels) > 1 and set(map(vocabulary.key, labels)) <= known for labels in lists)
    return "multilabel" if several else "multiclass"


def _plainly_soft(cells: pd.Series) -> bool:
    """Probabilities by their name, or because most rows have a hard 0 or 1, and both occur."""
    values = numbers(cells) if are_probabilities(cells) else None
    if values is None:
        return False
    mostly_hard = np.isin(values, (0, 1)).mean() >= 0.5 and np.isin((0, 1), values).all()
    return bool(mostly_hard or _SOFT & set(words(str(cells.name))))


def _task_of_cells(name: str, cells: list[str], where: str) -> str:
    spelled = list(dict.fromkeys(" ".join(cell.casefold().split()) for cell in cells))
    separator = find_separator(spelled)
    lists = [split_cell(cell, separator) for cell in spelled]
    several = [labels for labels in lists if len(labels) > 1]
    known, combined = _evidence(lists)
    values = numbers(pd.Series(cells, dtype=object))
    if values is not None:
        if several and all(known):
            raise _unclear(where, name, "may hold decimal commas or lists of classes", "regression", "multilabel")
        return _task_of_numbers(name, np.unique(values[np.isfinite(values)]), where)
    if several:
        plainly_lists = separator in "|;" or cells[0].startswith("[") or all(known)
        if plainly_lists or (combined and len(set(map(len, lists))) > 2):
            return "multilabel"
        if combined or any(known):
            example = next(cell for cell in cells if len(split_cell(cell, separator)) > 1)
            raise _unclear(where, name, f"has cells such as {brief(example)!r}", "multilabel", "multiclass")
    odd = stray(pd.Series(cells))
    if odd:
        raise UserError(
            f"{where}: {brief(name)} holds numbers, and {brief(odd)!r}, which is not a plain one.\n"
            'Write it as in 1234.5, or set task="multiclass" or task="multilabel" if these are classes.'
        )
    return "multiclass"


def _task_of_numbers(name: str, distinct: np.ndarray, where: str) -> str:
    if len(distinct) <= 2:
        return "multiclass"
    if (distinct % 1 != 0).any():
        return "regression"
    if np.ptp(distinct) <= FEW or _CLASSES & set(words(name)):
        return "multiclass"
    if distinct[0] < 0:
        return "regression"
    raise _unclear(where, name, f"holds {len(distinct):,} different whole numbers", "regression", "multiclass")


def _evidence(lists: list[list[str]]) -> tuple[list[bool], bool]:
    """For each cell of several labels, whether they all occur alone too; and whether cells outnumber labels."""
    alone = {cell[0] for cell in lists if len(cell) == 1}
    known = [set(cell) <= alone for cell in lists if len(cell) > 1]
    return known, len(lists) > len({label for cell in lists for label in cell})


def _task_of_columns(table: pd.DataFrame, vocabulary: Vocabulary, where: str) -> str:
    """`table` holds the target columns alone."""
    if vocabulary.stated and not set(map(vocabulary.key, vocabulary.stated)) & set(map(vocabulary.key, table)):
        return "multihead"  # the classes are in the cells, not in the header
    if any(_holds_words(table[name]) for name in table):
        return "multihead"
    values = as_values(table, "regression", where)
    known = values[~np.isnan(values)]
    if _are_shares(values, table.columns, vocabulary.sample):
        return "multiclass"
    if (known % 1 != 0).any():
        return "regression"
    if np.isin(known, (0, 1)).all() or set(known) == {UNSURE, 0, 1}:
        return "multilabel"
    if known.max() <= 1:
        raise _unclear(where, listed(table.columns), "holds -1 beside 0 or 1", "multilabel", "regression")
    if known.min() < UNSURE or table.nunique().max() > len(table) / 2:  # classes would recur
        return "regression"
    if _named_by_ids(list(table.columns), vocabulary.sample):  # a row of the sample for each head
        return "multihead"
    raise UserError(
        f"{where}: the task is unclear, because {listed(table.columns, 5)} hold whole numbers.\n"
        'Set task="multihead" or task="regression" if they are classes or amounts, or task="multiclass" for votes.'
    )


def _holds_words(cells: pd.Series) -> bool:
    """Whether it holds names, and not numbers with a slip among them."""
    cells = as_digits(cells.drop_duplicates())
    if numbers(cells) is not None or stray(cells):
        return False
    return bool(pd.to_numeric(cells, errors="coerce").notna().mean() < 0.5)


def _are_shares(values: np.ndarray, names: pd.Index, sample: pd.DataFrame) -> bool:
    """Fractions that sum to 1, or votes where the sample submission holds such fractions."""
    complete = values[~np.isnan(values).all(axis=1)]
    if not (complete >= 0).all():
        return False
    if (complete % 1 != 0).any():
        return sum_to_one(complete)
    if not len(sample) or not set(names) <= set(sample.columns) or not complete.any(axis=1).all():
        return False
    example = sample[names].apply(pd.to_numeric, errors="coerce").to_numpy(float)
    several_labels = complete.max() == 1 and not sum_to_one(complete)
    undecided = len(names) == 2 and complete.max() > 1 and (example == 0.5).all()  # any two probabilities start so
    return sum_to_one(example) and bool((example % 1 != 0).any()) and not several_labels and not undecided


def _unclear(where: str, name: str, cause: str, *tasks: str) -> UserError:
    choices = " or ".join(f'task="{task}"' for task in tasks)
    return UserError(f"{where}: the task is unclear, because {brief(name)} {cause}.\nSet {choices}.")


# Object detection is recognised only to be refused: read as labels, boxes would train something else.


def _refuse_detection(split: Split, stated: list[str], sample: pd.DataFrame) -> None:
    """`stated` are the targets that the user or the sample submission names."""
    columns = stated or list(split.table.columns.drop(split.id))
    lists = [name for name in columns if _holds_boxes(split.table[name])]
    boxes = lists or _corners(columns)
    # One box for each image may be a regression, or may only come with a label.
    several = pd.Series(split.found).duplicated().any()
    asked = not stated and words(sample.columns[-1] if sample.shape[1] else "") == ["prediction", "string"]
    if boxes and (several or asked or lists == columns):
        raise UserError(
            f"{split.where} has boxes in {listed(boxes)}. That is object detection, which kit.train does not do.\n"
            'Train a detector in a loop of your own with kit.Session, as under "Detection" in docs/frameworks.md. '
            "To learn another column, name it as target; to regress one box for each image, name its four columns."
        )


def _corners(names: list[str]) -> list[str]:
    """The four that make a box."""
    plain = {re.sub(r"b?box|[\W_]", "", name.lower()): name for name in names}
    return next(([plain[key] for key in form.split()] for form in _CORNERS if set(form.split()) <= set(plain)), [])


def _holds_boxes(column: pd.Series) -> bool:
    """Lists of four numbers may be labels too, but those are whole, and not called boxes."""
    cells = [cell for cell in map(str, pd.unique(column)[:PROBE]) if re.search(r"\d", cell)]
    if not cells or min(len(re.findall(_NUMBER, cell)) for cell in cells) < 4:
        return False
    keys = re.findall(r"""["'](\w+)["']\s*:""", cells[0])  # of a dict
    if _corners(keys) or "box" in " ".join([str(column.name), *keys]).lower():
        return True
    return all(re.fullmatch(r"\[[-\d\s.,()\[\]]+", cell) and re.search(r"\.|.[\[(]", cell) for cell in cells)


# Targets that a recipe's task makes from the table. Their type and shape tell the kind of task.


def attach_own_targets(data: ImageTable, own: OwnTargets, built_in: Callable[[ImageTable], None]) -> None:
    """Fill in the targets and the schema. `built_in` does that as if the recipe had no task."""
    read: list[ImageTable] = []

    def usual(table: pd.DataFrame) -> np.ndarray:
        read.append(ImageTable(as_text(table, "The table"), data.source, copy.deepcopy(data.schema)))
        built_in(read[-1])
        return np.array(read[-1].targets)

    returned = own(_typed(data.table, data.schema), usual)
    values = _checked(returned, data)
    like = read[-1] if read else None
    if like and like.targets is not None and like.targets.shape == values.shape:
        was_whole = np.asarray(like.targets[:1]).dtype.kind == "i"
        if was_whole == (values.dtype.kind == "i"):  # a mended copy keeps the names of its classes
            data.schema, data.targets = like.schema, values
            data.problems += like.problems
            return _require_fit(data, values)
    schema = data.schema
    schema.task = schema.task or _task_of_array(values)
    if schema.kind.numbers or schema.kind.labels:
        values = values.reshape(len(values), -1).astype(np.float32)
    names = _names(returned, values)
    if schema.kind.heads:
        values = values.reshape(len(values), -1)
        schema.targets, schema.heads = names, [_counted(column) for column in values.T]
        schema.classes = [f"{name}_{label}" for name, head in zip(names, schema.heads, strict=True) for label in head]
    elif values.ndim == 1:
        schema.classes = ["0", "1"] if schema.task == "binary" else _counted(values)
    else:
        schema.classes = names
    data.targets = values
    _require_fit(data, values)


def _typed(table: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """Columns of numbers as numbers. The id stays text, and so do 001 and what a float would round."""

    def typed(cells: pd.Series) -> Any:
        values = None if cells.name == schema.id else numbers(cells)
        if values is None or (np.abs(values) >= 2**53).any():
            return cells
        if not schema.literal and cells.drop_duplicates().astype(str).str.match(r"\s*[+-]?0\d").any():
            return cells
        return values.astype(np.int64) if (values % 1 == 0).all() else values

    return pd.DataFrame({name: typed(table[name]) for name in table.columns})


def _checked(returned: Any, data: ImageTable) -> np.ndarray:
    """int64 or float32, with a row's numbers flattened."""
    fix = "Return an array with a row for each row of the table, each of the same shape."
    if isinstance(returned, pd.Series | pd.DataFrame) and len(returned) == len(data):
        if not returned.index.equals(data.table.index):
            raise UserError(f"{WHO} are in another order than the table.\n{fix}")
        if isinstance(returned, pd.Series):
            returned = returned.tolist()  # its cells may be lists
    try:
        values = np.asarray(returned)
        values = values.astype(np.int64 if values.dtype.kind in "biu" else np.float32)
    except (TypeError, ValueError) as error:
        raise UserError(f"{WHO} are not numbers of one shape ({brief(error)}).\n{fix}") from None
    if values.shape[:1] != (len(data),) or not values.size:
        raise UserError(f"{WHO} have the shape {values.shape}, and the table has {len(data):,} rows.\n{fix}")
    values = values.reshape(len(values), -1) if values.ndim > 1 else values
    rows = values.reshape(len(values), -1)
    bad = np.isinf(rows).any(axis=1) | np.isnan(rows).all(axis=1)
    if bad.any():
        raise UserError(
            f"{WHO} are infinite or all NaN in {bad.sum():,} rows (first: {brief(data.ids.iloc[bad.argmax()])}).\n"
            "Give each row a value, or leave those rows out of the labels."
        )
    return values


def _task_of_array(values: np.ndarray) -> str:
    if values.ndim == 1 and values.dtype.kind == "i":
        return "binary" if values.max() <= 1 else "multiclass"
    return "multilabel" if values.ndim > 1 and np.isin(values[~np.isnan(values)], (0, 1)).all() else "regression"


def _names(returned: Any, values: np.ndarray) -> list[str]:
    if isinstance(returned, pd.DataFrame):
        return [str(name) for name in returned.columns]
    return [str(at) for at in range(values[0].size)]


def _counted(classes: np.ndarray) -> list[str]:
    return [str(at) for at in range(min(max(int(np.nanmax(classes)), 1) + 1, MOST_CLASSES))]


def _require_fit(data: ImageTable, values: np.ndarray) -> None:
    schema, is_whole = data.schema, values.dtype.kind == "i"
    fits: bool | np.bool_
    probabilities = not ((values < 0) | (values > 1)).any()
    if schema.kind.heads:
        sizes = [len(head) for head in schema.heads]
        fits, needed = is_whole and ((values >= NO_CLASS) & (values < sizes)).all(), "integers from 0, or -1 if unknown"
    elif schema.kind.labels:
        fits, needed = probabilities, "numbers from 0 to 1"
    elif schema.task == "binary":
        fits, needed = values.ndim == 1 and probabilities, "one number from 0 to 1 for each row"
    elif schema.kind.one_class and values.ndim == 1:
        fits, needed = (
            is_whole and values.min() >= 0 and values.max() < len(schema.classes),
            "classes as integers from 0",
        )
    elif schema.kind.one_class:
        fits, needed = probabilities and (np.abs(values.sum(axis=1) - 1) <= ROUNDING).all(), "shares that sum to 1"
        data.targets = values.astype(np.float32)
    else:
        return
    if not fits:
        raise UserError(
            f"{WHO} run from {np.nanmin(values):g} to {np.nanmax(values):g}, and a {schema.task} task needs {needed}.\n"
            'Return those, or set task="regression" for any numbers.'
        )
