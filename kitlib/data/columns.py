"""Which columns are predicted, and what kind of task they make. Where two answers fit, the user is asked."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import layout
from kitlib.data.labels import (
    FEW,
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
from kitlib.data.schema import FIRST_RULES, SECOND_RULES, Schema
from kitlib.data.split import CLASS, MASK, Options, Split
from kitlib.data.tables import column, listed, numbers, read_table, stray, words

# Words in a column's name.
_USUAL = ("target", "label", "labels", "class")
_TELLING = frozenset({*_USUAL, "targets", "category", "diagnosis", "grade", "species", "tags", "y"})
_CLASSES = frozenset({"id", "class", "category", "label", "labels"})
_AMOUNTS = frozenset({"count", "counts", "n", "num", "number", "total", "vote", "votes", "x", "y"})
_SOFT = frozenset({"prob", "proba", "probability", "pseudo", "soft"})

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


def choose_schema(main: Split, options: Options, vocabulary: Vocabulary, root: Path) -> Schema:
    """All but the classes. The task is None without labels, and where a recipe's own targets will tell it."""
    schema = Schema(options.task, main.id, suffixed=main.suffixed, rules=options.rules)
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
    if options.rules != FIRST_RULES:
        _refuse_detection(main, schema.targets, sample)
    schema.targets = schema.targets or _inferred(main.table, free, sample, root, main.where)
    if main.id in schema.targets:
        raise UserError(
            f"{main.where}: {brief(main.id)} is both the id and a target.\nSet id= or target= to another column."
        )
    if schema.targets:
        _choose_task(main, schema, vocabulary)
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
    if sampled_masks := [name for name in sampled if name in masks]:
        return sampled_masks
    if complete:
        return sampled
    # The sample may share only its column of classes with the table, and call the run lengths otherwise.
    return [] if sampled and options.rules <= SECOND_RULES else masks


def _inferred(table: pd.DataFrame, free: list[str], sample: pd.DataFrame, root: Path, where: str) -> list[str]:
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
        f'Name one, as in target="{brief(_likeliest(table, free, sample, root))}", or give a list of them.'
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


def _likeliest(table: pd.DataFrame, free: list[str], sample: pd.DataFrame, root: Path) -> str:
    """A target is not in the test table, has a telling name, and is neither constant nor different in every row."""
    tested = {name for path in layout.find_tables(root, "test")[0] if path.is_file() for name in _header(path)}
    asked = {word for name in sample.columns[1:] for word in words(name)}
    examples = set(sample.iloc[:, 1:].to_numpy().ravel())

    def likelihood(name: str) -> tuple[bool, ...]:
        cells, spelled = set(table[name]), set(words(name))
        named, recurs = bool(spelled & (_TELLING | asked)), len(cells) <= len(table) / 2
        return name not in tested, len(cells) > 1, named, bool(cells & examples), recurs, "" not in cells

    return max(free, key=likelihood)


def _header(path: Path) -> list[str]:
    try:
        return list(read_table(path, rows=1).columns)
    except UserError:  # it is told when the test data is read
        return []


# The task.


def _choose_task(main: Split, schema: Schema, vocabulary: Vocabulary) -> None:
    """Fill in the task, unless the user gave it, and the separator. Binary is told apart once the classes are known."""
    name = schema.targets[0]
    if not schema.task and is_rle(main.table[name]):
        schema.task = "segmentation"
    if schema.kind.masks:
        return
    if len(schema.targets) > 1:
        schema.task = schema.task or _task_of_columns(main.table[schema.targets], vocabulary, main.where, schema.rules)
        return

    distinct = list(map(str, pd.unique(main.table[name])))
    missing = {""} | vocabulary.missing(distinct)
    cells = [cell for cell in distinct if cell not in missing]
    if not schema.task and main.classed and name == "label":  # "pine apple" is one class, even beside "pine"
        schema.task = "multiclass"
    if not schema.task and vocabulary.stated:
        schema.task = _task_of_stated(cells, vocabulary)
    if not schema.task and schema.rules != FIRST_RULES and _plainly_soft(main.table[name]):
        schema.task = "binary"
    schema.task = schema.task or _task_of_cells(name, cells, vocabulary, main.where)
    if schema.kind.labels and not set(map(whole, cells)) <= {"0", "1"}:
        soft = schema.rules != FIRST_RULES and are_probabilities(main.table[name])
        schema.separator = None if soft else find_separator(cells)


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


def _task_of_cells(name: str, cells: list[str], vocabulary: Vocabulary, where: str) -> str:
    if not vocabulary.stored:
        spelled = list(dict.fromkeys(" ".join(cell.casefold().split()) for cell in cells))
    else:
        spelled = cells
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
    if odd := stray(pd.Series(cells)):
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


def _task_of_columns(table: pd.DataFrame, vocabulary: Vocabulary, where: str, rules: int) -> str:
    """`table` holds the target columns alone."""
    if vocabulary.stated and not set(map(vocabulary.key, vocabulary.stated)) & set(map(vocabulary.key, table)):
        return "multihead"  # the classes are in the cells, not in the header
    if rules == FIRST_RULES:  # which knew only these two
        values = as_values(table, "regression", where)
        return "multilabel" if np.isin(values[~np.isnan(values)], (0, 1)).all() else "regression"
    if any(_holds_words(table[name]) for name in table):
        return "multihead"
    values = as_values(table, "regression", where)
    known = values[~np.isnan(values)]
    if _are_shares(values, table.columns, vocabulary.sample):
        return "multiclass"
    if np.isin(known, (0, 1)).all() or set(known) == {UNSURE, 0, 1}:
        return "multilabel"
    if (known % 1 != 0).any():
        return "regression"
    if known.max() > 1:
        return _task_of_whole_numbers(table.columns, values, vocabulary.sample, where)
    raise _unclear(where, listed(table.columns), "holds -1 beside 0 or 1", "multilabel", "regression")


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


def _task_of_whole_numbers(names: pd.Index, values: np.ndarray, sample: pd.DataFrame, where: str) -> str:
    """Classes recur, and are few or numbered without a gap. Counts may look the same."""
    plain = []
    for name, cells in zip(names, values.T, strict=True):
        known = cells[cells >= 0]
        distinct, named = np.unique(known), bool(_CLASSES & set(words(name)))
        if (cells < UNSURE).any() or not 2 <= len(distinct) <= len(known) / 2:
            return "regression"
        few, gapless = np.ptp(distinct) <= FEW, distinct[0] <= 1 and np.ptp(distinct) == len(distinct) - 1
        if not (few or gapless or named):
            return "regression"
        plain.append((few or named) and not _AMOUNTS & set(words(name)))
    example = pd.to_numeric(sample.iloc[:, 1:].to_numpy().ravel(), errors="coerce")
    per_class = not set(names) & set(sample.columns)  # then fractions in the sample are probabilities
    wants_fractions = (example % 1 > 0).any() and not (per_class and sample.shape[1] > 2)
    votes = len(np.unique(values.sum(axis=1))) == 1
    if (all(plain) or _named_by_ids(list(names), sample)) and not wants_fractions and not votes:
        return "multihead"
    cause = "hold whole numbers, which may be classes, amounts or votes"
    error = _unclear(where, listed(names, 5), cause, "multihead", "regression", "multiclass")
    raise UserError(f"{error} They stand for these three, in that order.")


def _unclear(where: str, name: str, cause: str, *tasks: str) -> UserError:
    choices = " or ".join(f'task="{task}"' for task in tasks)
    return UserError(f"{where}: the task is unclear, because {brief(name)} {cause}.\nSet {choices}.")


# Object detection is recognised only to be refused: read as labels, boxes would train something else.


def _refuse_detection(split: Split, stated: list[str], sample: pd.DataFrame) -> None:
    """`stated` are the targets that the user or the sample submission names."""
    table = split.table
    corners = _corners(list(table.columns))
    cells = [name for name in stated or table.columns.drop(split.id) if _holds_boxes(table[name])]
    if stated and not set(stated) & {*corners, *cells}:
        return
    several = pd.Series(split.found).duplicated().any() or any(_several_in_a_cell(table[name]) for name in cells)
    asked = not stated and _asks_for_boxes(sample)
    only_boxes = set(stated or table.columns.drop(split.id)) <= set(cells)  # no one would mean these as labels
    if not (asked or ((corners or cells) and several) or (cells and only_boxes)):
        return
    sign = f"{split.where} has boxes in {listed(cells or corners)}"
    if not corners and not cells:
        sign = f"The sample submission asks for boxes in {brief(sample.columns[-1])}"
    raise UserError(
        f"{sign}. That is object detection, which kit.train does not do.\n"
        'Train a detector in a loop of your own with kit.Session, as under "Detection" in docs/frameworks.md. '
        "To learn another column, name it as target; to regress one box for each image, name its four columns."
    )


def _corners(names: list[str]) -> list[str]:
    """The four that make a box."""
    plain = {re.sub(r"b?box|[\W_]", "", name.lower()): name for name in names}
    return next(([plain[key] for key in form.split()] for form in _CORNERS if set(form.split()) <= set(plain)), [])


def _filled(cells: pd.Series) -> list[str]:
    return [cell for cell in map(str, pd.unique(cells)[:PROBE]) if re.search(r"\d", cell)]


def _holds_boxes(column: pd.Series) -> bool:
    """Lists of four numbers may be labels too, but those are whole, and vary in length."""
    cells = _filled(column)
    named = bool({"box", "boxes", "bbox", "bboxes"} & set(words(str(column.name))))
    if not cells:
        return False
    if all("{" in cell for cell in cells):
        keys = re.findall(r"""["'](\w+)["']\s*:""", cells[0])
        return bool(_corners(keys)) or any("box" in key.lower() for key in keys)
    if not named and not all(re.fullmatch(r"[\[(][-\d\s.,;()\[\]]+", cell) for cell in cells):
        return False
    counts = [len(re.findall(_NUMBER, cell)) for cell in cells]
    unlike_labels = any("." in cell or cell.startswith(("[[", "[(")) for cell in cells)
    return min(counts) >= 4 and (named or (unlike_labels and all(count % 4 == 0 for count in counts)))


def _several_in_a_cell(column: pd.Series) -> bool:
    return any(cell.count("{") > 1 or len(re.findall(_NUMBER, cell)) >= 8 for cell in _filled(column))


def _asks_for_boxes(sample: pd.DataFrame) -> bool:
    """Each box is perhaps a label, then a confidence and four numbers."""
    if sample.shape[1] < 2 or words(sample.columns[-1]) != ["prediction", "string"]:
        return False
    cells = [cell.split() for cell in _filled(sample.iloc[:, -1])]
    whole = all(len(cell) % 5 == 0 or len(cell) % 6 == 0 for cell in cells)
    return bool(cells) and whole and all(re.fullmatch(_NUMBER, word) for cell in cells for word in cell[-5:])
