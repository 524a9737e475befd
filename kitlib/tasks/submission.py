"""Filling a sample submission: which image, class or head each row and column stands for. `cells.py` has the cells."""

import copy
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.base.files import write_whole
from kitlib.base.report import warn
from kitlib.data import naming
from kitlib.data.rle import empty_mark
from kitlib.data.schema import FIRST_RULES, Schema
from kitlib.data.tables import Sample, listed
from kitlib.tasks.cells import Cells, by_class, one_cell, ranking_for
from kitlib.tasks.classification import Classification, Heads, Ranking
from kitlib.tasks.segmentation import OBJECTS
from kitlib.tasks.task import Task

Filled = dict[str, np.ndarray]  # by the sample's column
_FORMULA = re.compile(r"\s*[=+\-@].", re.DOTALL)
_SIGNED_NUMBER = re.compile(r"[+\-]\d*[.,]?\d+(e[+\-]?\d+)?", re.IGNORECASE)


class Rows(NamedTuple):
    images: pd.Series
    targets: np.ndarray | None  # each row's position among the names, where a row stands for one
    columns: list[str]  # those that are left to fill


class Places:
    """`ids` are those of the predictions."""

    def __init__(self, sample: Sample, schema: Schema, ids: pd.Series) -> None:
        self.sample, self.schema, self.ids = sample, schema, pd.Index(ids)
        self.key = _find(schema.id, list(sample.cells)) or sample.cells.columns[0]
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
            for joint in "_", "_+":
                halves = keys.str.extract(f"^(.+?){joint}({'|'.join(map(re.escape, names))})$")
                if halves[0].notna().all() and (halves[0].isin(self.ids).any() or joint != "_"):
                    return Rows(halves[0], known.get_indexer(halves[1]), columns)
        return Rows(keys, None, columns)

    def predictions_of(self, images: pd.Series) -> np.ndarray:
        rows = self.ids.get_indexer(images)
        lacking = np.flatnonzero(rows < 0)
        if len(lacking):
            raise UserError(
                f"{self.sample.name}: {len(lacking):,} of {len(rows):,} ids have no prediction "
                f"(first: {brief(images.iloc[lacking[0]])}, row {lacking[0] + 2}). "
                f"The test data's ids are {listed(self.ids, 4)}.\n"
                "Predict the data that this sample belongs to, or give that data's own sample."
            )
        return rows

    def answer_column(self, columns: list[str]) -> str | None:
        if len(columns) == 1:
            return columns[0]
        return _find(self.schema.targets[0], columns) if len(self.schema.targets) == 1 else None

    def cells(self, *columns: str) -> Cells:
        return Cells(self.sample.cells[list(columns)], self.sample.name)


def as_submitted(task: Task, schema: Schema, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
    """`table` is the ids, spelled as in the sample, and then the task's answers. Without a sample it is kept whole."""
    if schema.kind.masks:
        return _masks_in_form(task, schema, table, sample)
    return _in_form(task, schema, table, sample)


def task_for(task: Task, schema: Schema, ids: pd.Series, sample: Sample | None) -> Task:
    """A task of very many classes tabulates each one's probability, or a ranking, only where that is asked for."""
    if task.each_class or not isinstance(task, Classification):
        return task
    task = copy.copy(task)
    if not sample:
        task.ranking = Ranking(task.ranks) if task.ranks else None
        return task
    places = Places(sample, schema, ids)
    column = places.answer_column(places.columns)
    if _class_columns(places, task) or places.rows(task.classes).targets is not None:
        task.each_class = True
    elif column:
        task.ranking = ranking_for(task, places.cells(column))
    return task


def target_mismatch(schema: Schema, sample: Sample, columns: Sequence[str]) -> str | None:
    """Why a run cannot fill the sample, if that asks for another of `columns`, those of the training table."""
    if schema.kind.masks or not schema.targets:
        return None
    others = [name for name in columns if name not in schema.targets]
    answers = Places(sample, schema, pd.Series([])).columns
    for column in answers:
        alike = [name for name in others if naming.same_subject(column, name)]
        if not alike or (len(answers) > 1 and sample.cells[column].nunique() > 1):  # or it describes the row
            continue
        # Of `label` and `labels`, a sample means the one that it spells.
        predicted = schema.classes if column in others else [*schema.targets, *schema.classes]
        if not any(naming.same_subject(column, name) for name in predicted):
            return (
                f"{sample.name} asks for {brief(column)}, and the run predicts {listed(schema.targets, 4)}.\n"
                f"Let `target` name {brief(alike[0])!r}, or set test=False to train without a submission."
            )
    return None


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


def _in_form(task: Task, schema: Schema, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
    if not sample:
        renamed = len(schema.targets) == 1 and schema.targets[0] not in table
        return table.rename(columns={"prediction": schema.targets[0]}) if renamed else table
    places, answers = Places(sample, schema, table.iloc[:, 0]), table.iloc[:, 1:]
    if not places.columns:
        raise UserError(
            f"{sample.name} has only the column {brief(places.key)!r}.\nGive one with a column for the predictions."
        )
    if _are_the_recipes(task, answers):
        return pd.DataFrame({**sample.cells, **_own_columns(places, answers)})
    mismatch = target_mismatch(schema, sample, task.fitted.get("columns", []))
    if mismatch:
        raise UserError(mismatch)
    filled = _columns_of_classes(places, task, answers)
    if not filled and isinstance(task, Heads):
        filled = _columns_of_heads(places, task, answers) or _rows_of_heads(places, task, answers)
    filled = filled or _one_column(places, task, answers)
    if not filled:
        raise _unfilled(places, list(task.heads) or task.classes)
    return pd.DataFrame({**sample.cells, **filled})


def _masks_in_form(task: Task, schema: Schema, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
    """Each mask goes to its place as a tuple of run lengths, which then get a row each."""
    whole = table.iloc[:, -len(schema.classes) :]

    def place(tuples: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
        """The submission, and the columns that hold masks."""
        answers = pd.concat([table.iloc[:, :1], tuples.set_axis(whole.columns, axis=1)], axis=1)
        filled = _in_form(task, schema, answers, sample)
        return filled, [name for name in filled.columns if filled[name].map(type).eq(tuple).all()]

    by_object = schema.row_per_object
    if by_object:
        filled, columns = place(table[[OBJECTS + name for name in schema.classes]].map(tuple))
        filled, by_object = filled.drop_duplicates(), len(columns) == 1  # a sample, too, may repeat its images
        if not by_object:
            warn("The submission has a column for each class, so the objects of an image share one row.")
    if not by_object:
        filled, columns = place(whole.map(lambda cell: () if cell == schema.rle_empty else (cell,)))
    empty = schema.rle_empty
    if sample and columns and schema.rules != FIRST_RULES:
        empty = empty_mark(sample.cells[columns[0]]) or empty
    filled[columns] = filled[columns].map(lambda cells: cells or (empty,))
    return filled.explode(columns, ignore_index=True) if columns else filled


def _are_the_recipes(task: Task, answers: pd.DataFrame) -> bool:
    """Whether they come from its `answers`, or are its own predictions, of another width than the built-in ones."""
    return "answers" in task.own_hooks or (not task.knows_blank() and list(answers) != list(task.table(task.blank())))


def _own_columns(places: Places, answers: pd.DataFrame) -> Filled:
    columns, names = places.columns, list(answers)
    named = {columns[0]: names[0]} if len(columns) == len(names) == 1 else _named_columns(columns, names)
    if not named:
        raise UserError(
            f"{places.sample.name} has the columns {listed(columns, 4)}, and the task answers {listed(names, 4)}.\n"
            "Let the task's answers(self, predictions) return the sample's columns, under their names."
        )
    rows = places.rows()
    answers = answers.iloc[places.predictions_of(rows.images)]
    return _all_of(rows, {column: answers[name].to_numpy() for column, name in named.items()}, places)


def _columns_of_classes(places: Places, task: Task, table: pd.DataFrame) -> Filled:
    named = _class_columns(places, task)
    if not named:
        return {}
    rows, position = places.rows(), {name: at for at, name in enumerate(task.classes)}
    values = by_class(task, table, places.cells(*named))[places.predictions_of(rows.images)]
    return _all_of(rows, {column: values[:, position[name]] for column, name in named.items()}, places)


def _columns_of_heads(places: Places, task: Heads, table: pd.DataFrame) -> Filled:
    named = _named_columns(places.columns, list(task.heads))
    if not named:
        return {}
    rows, filled = places.rows(), {}
    for column, head in named.items():
        answers = one_cell(task.heads[head], _head_table(task, table, head), places.cells(column))
        filled[column] = np.asarray(answers)[places.predictions_of(rows.images)]
    return _all_of(rows, filled, places)


def _rows_of_heads(places: Places, task: Heads, table: pd.DataFrame) -> Filled:
    """With a column for each class, or one for the answer. A head that never saw a class gives it no chance."""
    rows = places.rows(list(task.heads))
    if rows.targets is None:
        return {}
    classes = list(dict.fromkeys(name for head in task.heads.values() for name in head.classes))
    named = _named_columns(rows.columns, classes) if len(rows.columns) > 1 else {}
    filled = {column: np.zeros(len(rows.images), np.float32) for column in named}
    if len(rows.columns) == 1:
        filled = {rows.columns[0]: np.empty(len(rows.images), object)}
    predictions = places.predictions_of(rows.images)
    for at, (name, head) in enumerate(task.heads.items()):
        own, own_table = rows.targets == at, _head_table(task, table, name)
        if not own.any():
            continue
        cells = Cells(places.sample.cells.loc[own, list(filled)], places.sample.name)
        for column, values in filled.items():
            if not named:
                values[own] = np.asarray(one_cell(head, own_table, cells))[predictions[own]]
            elif named[column] in head.classes:
                values[own] = by_class(head, own_table, cells)[predictions[own], head.classes.index(named[column])]
    return _all_of(rows, filled, places) if filled else {}


def _head_table(task: Heads, table: pd.DataFrame, head: str) -> pd.DataFrame:
    """One head's part of the answers, as that head alone would give it."""
    return task.heads[head].answers(table.iloc[:, -task.width :].to_numpy()[:, task.head_spans[head]])


def _one_column(places: Places, task: Task, table: pd.DataFrame) -> Filled:
    """With a row for each image, or for each image and class."""
    rows = places.rows(task.classes)
    column = places.answer_column(rows.columns)
    if not column:
        return {}
    if rows.targets is not None:
        values = by_class(task, table, places.cells(column))[places.predictions_of(rows.images), rows.targets]
        return _all_of(rows, {column: values}, places)
    answers = one_cell(task, table, places.cells(column))
    if answers is None:
        return {}
    return _all_of(rows, {column: np.asarray(answers)[places.predictions_of(rows.images)]}, places)


def _all_of(rows: Rows, filled: Filled, places: Places) -> Filled:
    others = [column for column in rows.columns if column not in filled]
    if others:
        warn(f"{places.sample.name}: the run does not predict {listed(others, 4)}; the sample's values stay there.")
    return filled


def _unfilled(places: Places, names: list[str]) -> UserError:
    sample = places.sample
    refusal = f"{sample.name} has the columns {listed(places.columns, 4)}, and the run predicts {listed(names, 4)}."
    first = sample.cells[places.columns[0]]
    if len(places.columns) > 1 and 1 < first.nunique() == len(names):
        return UserError(
            f"{refusal} Its {brief(first.name)} names the classes otherwise: {listed(first.unique(), 4)}.\n"
            "Say which is which in the submission of a kit.Competition (docs/data.md)."
        )
    return UserError(
        f"{refusal}\n"
        "Give a sample that says which class each cell is for: by the column's name, by ids that end in "
        f"_{brief(names[0])} and so on, or by a class column. Or define submission in a kit.Competition."
    )


def _class_columns(places: Places, task: Task) -> dict[str, str]:
    columns = places.columns
    if len(columns) == 1 and not places.schema.kind.masks and places.cells(*columns).has_words:
        return {}  # a class may be called "label"
    return _named_columns(columns, task.classes)


def _named_columns(columns: list[str], names: Sequence[str]) -> dict[str, str]:
    """The name that each column such as `cat`, `Cat` or `class_cat` stands for. Empty unless one side is used up."""
    spelled = set(columns)
    for plain in str.lower, _plain:
        alike = {plain(column): column for column in reversed(columns)}
        found = {name: name if name in spelled else alike.get(plain(name)) for name in names}
        named = {column: name for name, column in found.items() if column}
        if len(named) in (len(names), len(columns)):  # a run may learn more targets than the sample asks for
            return named
    for prefix in sorted(column.removesuffix(names[0]) for column in columns if column.endswith(names[0])):
        if len(names) > 1 and {prefix + name for name in names} <= spelled:
            return {prefix + name: name for name in names}
    return {}


def _plain(name: str) -> str:
    """Normal/Mild is normal_mild."""
    return re.sub(r"[\s/_-]+", "_", name.lower())


def _find(name: str, columns: list[str]) -> str | None:
    return name if name in columns else next((column for column in columns if column.lower() == name.lower()), None)
