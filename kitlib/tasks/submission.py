"""Filling a sample submission.

Its rows and columns say which image, and which class or head, each cell stands for. The cells that it comes with show
what to write there: a number, a label, a list of labels or a ranking.
"""

import copy
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kitlib import metric_names
from kitlib.base.errors import UserError, brief
from kitlib.base.files import write_whole
from kitlib.base.report import warn
from kitlib.data.rle import empty_mark
from kitlib.data.schema import Schema, named_class, same_subject, yes_of
from kitlib.data.tables import Sample, listed
from kitlib.tasks.classification import Binary, Classification, Heads, Multilabel, TopClasses
from kitlib.tasks.regression import Regression
from kitlib.tasks.segmentation import OBJECTS
from kitlib.tasks.task import Task

_FRACTION = re.compile(r"\d*\.\d+(e-\d+)?|\d+\.")
_FORMULA = re.compile(r"\s*[=+\-@].", re.DOTALL)
_SIGNED_NUMBER = re.compile(r"[+\-]\d*[.,]?\d+(e[+\-]?\d+)?", re.IGNORECASE)
OWN_FORM = "To write another form, define submission(predictions, sample) in a kit.Competition (docs/data.md)."
Filled = dict[str, np.ndarray]  # the new cells, by the sample's column


def as_submitted(task: Task, schema: Schema, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
    """`table` is the ids, spelled as in the sample, and then the task's answers. Without a sample it is kept whole."""
    if not schema.kind.masks:
        return _in_form(task, schema, table, sample)
    # Each mask goes to its place as a tuple of run lengths, which then get a row each.
    ids, whole = table.iloc[:, :1], table.iloc[:, -task.width :]
    in_columns = task.width > 1 and (not sample or len(_class_columns(task, Layout(sample, schema))) > 1)
    if schema.row_per_object and not in_columns:
        masks = table[[OBJECTS + name for name in task.classes]].map(tuple).set_axis(whole.columns, axis=1)
        filled = _in_form(task, schema, pd.concat([ids, masks], axis=1), sample).drop_duplicates()
    else:
        masks = whole.map(lambda cell: () if cell == schema.rle_empty else (cell,))
        filled = _in_form(task, schema, pd.concat([ids, masks], axis=1), sample)
    columns = [name for name in filled.columns if filled[name].map(type).eq(tuple).all()]
    shown = empty_mark(sample.cells[columns[0]]) if sample else ""
    filled[columns] = filled[columns].map(lambda runs: runs or (shown or schema.rle_empty,))
    return filled.explode(columns, ignore_index=True)


def task_for(task: Task, schema: Schema, ids: pd.Series, sample: Sample | None) -> Task:
    """A task of very many classes tabulates each one's probability, or a ranking, only where that is asked for."""
    if task.each_class or not isinstance(task, Classification):
        return task
    task = copy.copy(task)
    if not sample:
        task.ranking = TopClasses(task.ranks) if task.ranks else None
        return task
    layout = Layout(sample, schema, ids)
    task.each_class = bool(_class_columns(task, layout)) or layout.rows(task.classes).targets is not None
    task.ranking = _ranking_for(task, sample.cells[layout.columns])
    return task


def target_mismatch(schema: Schema, sample: Sample, columns: Sequence[str]) -> str | None:
    """Why a run cannot fill the sample, if that asks for another of `columns`, those of the training table."""
    if schema.kind.masks or not schema.targets:
        return None
    others = [name for name in columns if name not in schema.targets]
    asked = Layout(sample, schema).columns
    for column in asked:
        alike = [name for name in others if same_subject(column, name)]
        if not alike or (len(asked) > 1 and sample.cells[column].nunique() > 1):  # or it describes the row
            continue
        # Of `label` and `labels`, a sample means the one that it spells.
        predicted = schema.classes if column in others else [*schema.targets, *schema.classes]
        if not any(same_subject(column, name) for name in predicted):
            return (
                f"{sample.name} asks for {brief(column)}, and the run predicts {listed(schema.targets, 4)}.\n"
                f"Let `target` name {brief(alike[0])!r}, or set test=False to train without a submission."
            )
    return None


def ranking_in(cells: pd.DataFrame, classes: Sequence[str]) -> TopClasses | None:
    """The one that a sample's cells show, as in `w_1 w_2 w_3` or `137790 0.1`."""
    words = _several_words(cells, classes)
    names = {name.replace(" ", "_") for name in classes}
    fractions = [word not in names and bool(_FRACTION.fullmatch(word)) for word in words]
    pairs = len(words) // 2
    if pairs and fractions in ([False, True] * pairs, [True, False] * pairs):
        return TopClasses(pairs, with_confidence=True, confidence_first=fractions[0])
    mostly_classes = 2 * sum(word in names for word in words) > len(words)
    is_box = 1 < len(set(words)) < len(words)  # as in 14 1 0 0 1 1
    return TopClasses(len(words)) if mostly_classes and not is_box else None


def which_is_positive(cause: str, classes: list[str]) -> UserError:
    first, second = classes
    return UserError(
        f"{cause}, and nothing says whether {brief(first)!r} or {brief(second)!r} is the positive one, the 1.\n"
        f"Put that one last: classes={[second, first]} or classes={[first, second]}. Or write the labels as 0 and 1."
    )


def write_submission(path: Path, submission: pd.DataFrame) -> None:
    write_whole(path, submission.to_csv(index=False, lineterminator="\n").encode())


def warn_of_formulas(schema: Schema, ids: Iterable[pd.Series], files: str) -> None:
    """Ids and labels that a spreadsheet would run are written as they are, since a submission must match."""
    texts = map(str, itertools.chain([schema.id], schema.targets, schema.classes, *(part.tolist() for part in ids)))
    found = dict.fromkeys(text for text in texts if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text))
    if found:
        warn(
            f"{len(found):,} of the ids and labels would run as a formula in a spreadsheet "
            f"(first: {brief(next(iter(found)))!r}). They are kept exactly as they are in {files}.\n"
            "Read such a file with pandas, or import its columns as text."
        )


# Which image, class or head a cell stands for.


class Rows(NamedTuple):
    images: pd.Series
    targets: np.ndarray | None  # where a row stands for one class or head: its position among them
    columns: list[str]  # those that are left to fill


class Layout:
    """The rows and columns of a sample. `ids` are those of the predictions."""

    def __init__(self, sample: Sample, schema: Schema, ids: Any = ()) -> None:
        self.sample, self.schema, self.ids = sample, schema, pd.Index(ids)
        self.key = _find(schema.id, sample.cells) or sample.cells.columns[0]
        self.columns = [column for column in sample.cells if column != self.key]

    def rows(self, names: Sequence[str] = ()) -> Rows:
        """A row stands for one of `names` by the test table, by a column, or by an id such as 0011165.jpg_Fish."""
        form, known, questions = self.sample.cells, pd.Index(names), self.sample.questions
        keys, columns = form[self.key], self.columns
        if questions is not None and questions["target"].isin(known).all() and keys.isin(questions.index).all():
            asked = questions.loc[keys]
            return Rows(asked["image"], known.get_indexer(asked["target"]), columns)
        masks = self.schema.kind.masks  # those of one image may have several rows, or only one
        if names and len(columns) > 1 and (masks or not keys.is_unique):
            for column in columns:
                if form[column].isin(known).all() and (masks or not form.duplicated([self.key, column]).any()):
                    return Rows(keys, known.get_indexer(form[column]), [name for name in columns if name != column])
        if names and not keys.isin(self.ids).all():
            for joint in "_", "_+":  # an image's own id may end in an underscore
                halves = keys.str.extract(f"^(.+?){joint}({'|'.join(map(re.escape, names))})$")
                if halves[0].notna().all() and (halves[0].isin(self.ids).any() or joint != "_"):
                    return Rows(halves[0], known.get_indexer(halves[1]), columns)
        return Rows(keys, None, columns)

    def positions(self, rows: Rows) -> np.ndarray:
        """Of each row's prediction."""
        found = self.ids.get_indexer(rows.images)
        lacking = np.flatnonzero(found < 0)
        if len(lacking):
            raise UserError(
                f"{self.sample.name}: {len(lacking):,} of {len(found):,} ids have no prediction "
                f"(first: {brief(rows.images.iloc[lacking[0]])}, row {lacking[0] + 2}). "
                f"The test data's ids are {listed(self.ids, 4)}.\n"
                "Predict the data that this sample belongs to, or give that data's own sample."
            )
        return found


def _in_form(task: Task, schema: Schema, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
    if not sample:
        renamed = len(schema.targets) == 1 and schema.targets[0] not in table
        return table.rename(columns={"prediction": schema.targets[0]}) if renamed else table
    layout, answers = Layout(sample, schema, table.iloc[:, 0]), table.iloc[:, 1:]
    own_width = not task.knows_blank() and list(answers) != list(task.table(task.blank()))
    by_name = "answers" in task.own_hooks or own_width
    if by_name:
        rows, filled = _fill_by_name(layout, answers)
    else:
        mismatch = target_mismatch(schema, sample, task.fitted.get("columns", []))
        if mismatch:
            raise UserError(mismatch)
        by_head = isinstance(task, Heads) and not _class_columns(task, layout)
        rows, filled = (_fill_heads if by_head else _fill_classes)(task, layout, answers)
    if not filled:
        names = list(answers) if by_name else list(task.heads) or task.classes
        raise UserError(
            f"{sample.name} has the columns {listed(layout.columns, 4)}, and the run predicts {listed(names, 4)}.\n"
            "Give a sample that says which class each cell is for: by the column's name, by ids that end in "
            f"_{brief(names[0])} and so on, or by a class column. {OWN_FORM}"
        )
    others = [column for column in rows.columns if column not in filled]
    if others:
        warn(f"{sample.name}: the run does not predict {listed(others, 4)}; the sample's values stay there.")
    return pd.DataFrame({**sample.cells, **filled})


def _fill_by_name(layout: Layout, answers: pd.DataFrame) -> tuple[Rows, Filled]:
    """With the answers of a recipe's task."""
    rows, columns, names = layout.rows(), layout.columns, list(answers)
    named = {columns[0]: names[0]} if len(columns) == len(names) == 1 else _named_columns(columns, names)
    answers = answers.iloc[layout.positions(rows)]
    return rows, {column: answers[name].to_numpy() for column, name in named.items()}


def _fill_classes(task: Task, layout: Layout, answers: pd.DataFrame) -> tuple[Rows, Filled]:
    """A column for each class, a row for each class, or one cell for the whole answer."""
    form, named = layout.sample.cells, _class_columns(task, layout)
    if named:
        rows, position = layout.rows(), {name: at for at, name in enumerate(task.classes)}
        values = _by_class(task, answers, form[list(named)])[layout.positions(rows)]
        return rows, {column: values[:, position[name]] for column, name in named.items()}
    rows, targets = layout.rows(task.classes), layout.schema.targets
    named_as_target = _find(targets[0], rows.columns) if len(targets) == 1 else None
    column = rows.columns[0] if len(rows.columns) == 1 else named_as_target
    if column and rows.targets is not None:
        return rows, {column: _by_class(task, answers, form[[column]])[layout.positions(rows), rows.targets]}
    if column and (task.width == 1 or isinstance(task, Classification)):
        return rows, {column: _one_cell(task, answers, form[[column]])[layout.positions(rows)]}
    return rows, {}


def _fill_heads(task: Any, layout: Layout, answers: pd.DataFrame) -> tuple[Rows, Filled]:
    """A column for each head, or a row for each. Such a row has one cell, or a column for each class of any head."""
    form, chances = layout.sample.cells, answers.iloc[:, -task.width :].to_numpy()

    def cells_of(name: str, shown: pd.DataFrame) -> np.ndarray:
        head = task.heads[name]
        return _one_cell(head, head.answers(chances[:, task.head_spans[name]]), shown)

    named = _named_columns(layout.columns, list(task.heads))
    rows = layout.rows([] if named else list(task.heads))
    if rows.targets is None:
        return rows, {column: cells_of(name, form[[column]])[layout.positions(rows)] for column, name in named.items()}
    if len(rows.columns) != 1:
        classes = pd.Index([name for head in task.heads.values() for name in head.classes]).unique()
        # A head gives no chance to a class that it never saw.
        table = np.zeros((len(task.heads), len(chances), len(classes)), chances.dtype)
        for at, (name, head) in enumerate(task.heads.items()):
            own = _by_class(head, head.answers(chances[:, task.head_spans[name]]), form[rows.columns])
            table[at][:, classes.get_indexer(head.classes)] = own
        values, named = table[rows.targets, layout.positions(rows)], _named_columns(rows.columns, list(classes))
        return rows, {column: values[:, classes.get_loc(name)] for column, name in named.items()}
    each = [cells_of(name, form.loc[rows.targets == at, rows.columns]) for at, name in enumerate(task.heads)]
    return rows, {rows.columns[0]: np.array(each, object)[rows.targets, layout.positions(rows)]}


def _class_columns(task: Task, layout: Layout) -> dict[str, str]:
    if len(layout.columns) == 1 and not task.schema.kind.masks and _has_words(layout.sample.cells[layout.columns]):
        return {}  # a class may be called "label"
    return _named_columns(layout.columns, task.classes)


def _named_columns(columns: list[str], names: Sequence[str]) -> dict[str, str]:
    """The name that each column such as `cat`, `Cat` or `class_cat` stands for. Empty unless one side is used up."""
    for plain in str, _snake_case:
        alike = {plain(column): column for column in reversed(columns)}
        named = {alike[plain(name)]: name for name in names if plain(name) in alike}
        if len(named) in (len(names), len(columns)):  # a run may learn more targets than the sample asks for
            return named
    for prefix in sorted(column.removesuffix(names[0]) for column in columns if column.endswith(names[0])):
        if len(names) > 1 and {prefix + name for name in names} <= set(columns):
            return {prefix + name: name for name in names}
    return {}


def _snake_case(name: str) -> str:
    """Normal/Mild is normal_mild."""
    return re.sub(r"[\s/_-]+", "_", name.lower())


def _find(name: str, columns: Any) -> Any:
    return name if name in columns else next((column for column in columns if column.lower() == name.lower()), None)


# What a cell holds. `cells` are what the sample has where the answers go.


def _by_class(task: Task, answers: pd.DataFrame, cells: pd.DataFrame) -> np.ndarray:
    """A column for each class."""
    _require_form(cells, task.classes, r"[\d -]+" if task.schema.kind.masks else r"\D+")
    values = _class_values(task, answers)
    if isinstance(task, Multilabel | Regression) and _wants_labels(task, cells):
        decided = task.decide(values)
        return decided.astype(np.int64) if decided.dtype == bool else decided
    return values


def _one_cell(task: Task, answers: pd.DataFrame, cells: pd.DataFrame) -> np.ndarray:
    """Each image's whole answer."""
    ranking, classes = _ranking_for(task, cells), task.classes
    if ranking:
        if task.each_class:
            return ranking.cells(_class_values(task, answers), classes)
        return np.array(answers[ranking.name])
    several = isinstance(task, Multilabel) and (task.width > 1 or task.schema.separator)
    if not (several or task.schema.kind.one_class):
        return _by_class(task, answers, cells)[:, 0]
    # Where classes have spaces in their names, a few more words may be one that the training data lacks.
    spaced = r"\D+" if any(" " in name for name in classes) else ""
    _require_form(cells, classes, r"(?!.*\d\.\d)[^\[{]+" if several else spaced)
    wants_numbers = _has_fractions(cells) and not _has_fractions(pd.DataFrame(classes))
    if isinstance(task, Binary) or (wants_numbers and task.width == 2 and not several):
        return _yes_or_no(task, answers, cells).to_numpy()
    cause = f"The sample holds numbers in {brief(cells.columns[0])!r}, and the classes are {listed(classes, 4)}"
    if wants_numbers and not task.schema.literal:
        raise UserError(
            f"{cause}: a label does not fit there.\n"
            'Set `target` to what the sample asks for, task="regression" for an amount, or test=False.'
        )
    labels, numbers = answers["prediction"], _numbers(cells)
    # One whole number in every row only holds the place of a label. Several stand for classes.
    is_numbered = _has_words(pd.DataFrame(classes)) and numbers.notna().all() and numbers.nunique() > 1
    if task.schema.literal and (wants_numbers or is_numbered):  # a run that began so goes on
        warn(f"{cause}. The submission holds labels there: check it.")
    elif is_numbered:
        if task.schema.ordered and not several and numbers.min() == 0 and numbers.max() < len(classes):
            return pd.Index(classes).get_indexer(labels)
        raise UserError(
            f"{cause}. Which number is which class?\n"
            "If an image has one class and they count from 0, list them in that order: classes=[...]. Otherwise give "
            "`labels` with those numbers, or a `sample` with a class's name in its cells."
        )
    if several:  # apart as in the sample, or else as in the training table
        shown = (mark for mark in "|;, " for cell in _first(cells) if len(set(cell.split(mark)) & set(classes)) > 1)
        labels = labels.str.replace(task.schema.separator or "|", next(shown, task.schema.separator or " "))
    return labels.to_numpy()


def _ranking_for(task: Task, cells: pd.DataFrame) -> TopClasses | None:
    """As the cells show it, and at least as long as the metric scores."""
    # Without a metric of ranks, a multilabel task's several labels in a cell are just those that apply.
    if not isinstance(task, Classification) or (isinstance(task, Multilabel) and not task.ranks):
        return None
    shown = ranking_in(cells, task.classes)
    if shown and (shown.with_confidence or shown.length > task.ranks):
        return shown
    return TopClasses(task.ranks) if task.ranks else None


def _yes_or_no(task: Task, answers: pd.DataFrame, cells: pd.DataFrame) -> pd.Series:
    """Of two classes: the label, or else the probability of the one that the column asks for, or that as 0 and 1."""
    labels, wants_labels = answers["prediction"], _wants_labels(task, cells)
    if _has_words(cells) or (wants_labels and _numbers(cells).isna().any()):
        return labels
    column, yes = cells.columns[0], yes_of(task.classes)
    named = named_class(column, task.classes, next(iter(task.schema.targets), ""))
    if named is not None:
        asked = named
    elif yes is not None and not task.schema.ordered:
        asked = yes
    elif task.schema.ordered or task.schema.literal:
        asked = 1
    else:
        raise which_is_positive(f"The sample asks for a number in {brief(column)!r}", task.classes)
    if not wants_labels:
        return answers.iloc[:, -1] if asked == 1 else 1 - answers.iloc[:, -1]
    if _has_words(pd.DataFrame(task.classes)) or named not in (None, yes):  # the latter as for not_cancer, of 0 and 1
        return (labels == task.classes[asked]).astype(int)
    return labels


def _require_form(cells: pd.DataFrame, classes: Sequence[str], allowed: str) -> None:
    """A cell of several words, such as a box, must match the pattern of what can be written."""
    cell = " ".join(_several_words(cells, classes))
    if cell and not re.fullmatch(allowed, cell):
        raise UserError(
            f"The sample submission has cells such as {brief(cell)!r}, which this run cannot write.\n"
            f'If these stand for ranked labels, set metric="map@{len(cell.split())}". {OWN_FORM}'
        )


def _class_values(task: Task, answers: pd.DataFrame) -> np.ndarray:
    values = answers.iloc[:, -task.width :].to_numpy()
    return np.hstack([1 - values, values]) if isinstance(task, Binary) else values


def _wants_labels(task: Task, cells: pd.DataFrame) -> bool:
    """A sample full of zeros could mean either, and then the metric decides. One with 0.5 in it wants numbers."""
    return metric_names.on_labels(task.fitted["metric"]) and not _has_fractions(cells)


def _first(cells: pd.DataFrame) -> np.ndarray:
    """The different cells of the first rows, which are enough to show a form."""
    return pd.unique(cells.head(100).to_numpy().ravel())


def _several_words(cells: pd.DataFrame, classes: Sequence[str]) -> list[str]:
    """Those of the longest cell that is no class's name, or none if each cell is one word."""
    names = set(map(str.casefold, classes))
    others = [cell.split() for cell in _first(cells) if cell.casefold() not in names]
    words: list[str] = max(others, key=len, default=[])
    return words if len(words) > 1 else []


def _numbers(cells: pd.DataFrame) -> pd.Series:
    """Each different cell as a number, or NaN, under its text."""
    distinct = pd.unique(cells.to_numpy().ravel())
    return pd.to_numeric(pd.Series(distinct, distinct), errors="coerce")


def _has_words(cells: pd.DataFrame) -> bool:
    return bool(_numbers(cells).drop("", errors="ignore").isna().any())


def _has_fractions(cells: pd.DataFrame) -> bool:
    return bool((_numbers(cells) % 1 > 0).any())
