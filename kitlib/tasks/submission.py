"""Filling a sample submission.

Its rows and columns say which image, and which class or head, each cell stands for (`Layout`). The cells that it comes
with show what to write there: a number, a label, a list of labels or a ranking (`Cells`).
"""

import copy
import itertools
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kitlib import metric_names
from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.base.files import write_whole
from kitlib.base.report import warn
from kitlib.data import naming
from kitlib.data.rle import empty_mark
from kitlib.data.schema import Schema
from kitlib.data.tables import Sample, listed, read_table
from kitlib.tasks.classification import Binary, Classification, Heads, Multilabel, Ranking
from kitlib.tasks.regression import Regression
from kitlib.tasks.segmentation import OBJECTS
from kitlib.tasks.task import Task

SHOWN_ROWS = 100  # these show how cells of several words are made
_FRACTION = re.compile(r"\d*\.\d+(e-\d+)?|\d+\.")
_FORMULA = re.compile(r"\s*[=+\-@].", re.DOTALL)
_SIGNED_NUMBER = re.compile(r"[+\-]\d*[.,]?\d+(e[+\-]?\d+)?", re.IGNORECASE)
Filled = dict[str, np.ndarray]  # the new cells, by the sample's column


def as_submitted(task: Task, schema: Schema, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
    """`table` is the ids, spelled as in the sample, and then the task's answers. Without a sample it is kept whole."""
    if not schema.kind.masks:
        return _in_form(task, schema, table, sample)
    # Each mask goes to its place as a tuple of run lengths, which then get a row each.
    ids, whole = table.iloc[:, :1], table.iloc[:, -task.width :]
    by_object = schema.row_per_object
    if by_object and task.width > 1 and (not sample or len(_class_columns(task, Layout(sample, schema))) > 1):
        warn("The submission has a column for each class, so the objects of an image share one row.")
        by_object = False
    if by_object:
        masks = table[[OBJECTS + name for name in task.classes]].map(tuple).set_axis(whole.columns, axis=1)
    else:
        masks = whole.map(lambda cell: () if cell == schema.rle_empty else (cell,))
    filled = _in_form(task, schema, pd.concat([ids, masks], axis=1), sample)
    if by_object:
        filled = filled.drop_duplicates()  # a sample, too, may have several rows for an image
    columns = [name for name in filled.columns if filled[name].map(type).eq(tuple).all()]
    shown = empty_mark(sample.cells[columns[0]]) if sample and not schema.photographs else ""
    filled[columns] = filled[columns].map(lambda runs: runs or (shown or schema.rle_empty,))
    return filled.explode(columns, ignore_index=True)


def task_for(task: Task, schema: Schema, ids: pd.Series, sample: Sample | None) -> Task:
    """A task of very many classes tabulates each one's probability, or a ranking, only where that is asked for."""
    if task.each_class or not isinstance(task, Classification):
        return task
    task = copy.copy(task)
    if not sample:
        task.ranking = Ranking(task.ranks) if task.ranks else None
        return task
    layout = Layout(sample, schema, ids)
    column = layout.answer_column(layout.columns)
    if _class_columns(task, layout) or layout.rows(task.classes).targets is not None:
        task.each_class = True
    elif column:
        task.ranking = _ranking_for(task, layout.cells([column]))
    return task


def target_mismatch(schema: Schema, sample: Sample, columns: Sequence[str]) -> str | None:
    """Why a run cannot fill the sample, if that asks for another of `columns`, those of the training table."""
    if schema.kind.masks or not schema.targets:
        return None
    others = [name for name in columns if name not in schema.targets]
    asked = Layout(sample, schema).columns
    for column in asked:
        alike = [name for name in others if naming.same_subject(column, name)]
        if not alike or (len(asked) > 1 and sample.cells[column].nunique() > 1):  # or it describes the row
            continue
        # Of `label` and `labels`, a sample means the one that it spells.
        predicted = schema.classes if column in others else [*schema.targets, *schema.classes]
        if not any(naming.same_subject(column, name) for name in predicted):
            return (
                f"{sample.name} asks for {brief(column)}, and the run predicts {listed(schema.targets, 4)}.\n"
                f"Let `target` name {brief(alike[0])!r}, or set test=False to train without a submission."
            )
    return None


def ranks_in_sample(path: Location, classes: list[str]) -> int:
    """How many labels a sample ranks without confidences. Otherwise 0."""
    try:
        ranking = Cells(read_table(str(path), rows=SHOWN_ROWS).iloc[:, 1:2]).ranking(classes)
    except UserError:  # the check of the submission says what is wrong with it
        return 0
    return ranking.length if ranking and not ranking.has_confidences else 0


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

    def answer_column(self, columns: list[str]) -> str | None:
        if len(columns) == 1:
            return columns[0]
        return _find(self.schema.targets[0], columns) if len(self.schema.targets) == 1 else None

    def cells(self, columns: Iterable[str], rows: Any = slice(None)) -> "Cells":
        return Cells(self.sample.cells.loc[rows, list(columns)], self.sample.name)


def _in_form(task: Task, schema: Schema, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
    if not sample:
        renamed = len(schema.targets) == 1 and schema.targets[0] not in table
        return table.rename(columns={"prediction": schema.targets[0]}) if renamed else table
    layout, answers = Layout(sample, schema, table.iloc[:, 0]), table.iloc[:, 1:]
    if not layout.columns:
        raise UserError(
            f"{sample.name} has only the column {brief(layout.key)!r}.\nGive one with a column for the predictions."
        )
    own_width = not task.knows_blank() and list(answers) != list(task.table(task.blank()))
    if "answers" in task.own_hooks or own_width:
        rows, filled = _fill_by_name(layout, answers)
    else:
        mismatch = target_mismatch(schema, sample, task.fitted.get("columns", []))
        if mismatch:
            raise UserError(mismatch)
        by_head = isinstance(task, Heads) and not _class_columns(task, layout)
        rows, filled = (_fill_heads if by_head else _fill_classes)(task, layout, answers)
    if not filled:
        raise _unfilled(layout, list(task.heads) or task.classes)
    others = [column for column in rows.columns if column not in filled]
    if others:
        warn(f"{sample.name}: the run does not predict {listed(others, 4)}; the sample's values stay there.")
    return pd.DataFrame({**sample.cells, **filled})


def _fill_by_name(layout: Layout, answers: pd.DataFrame) -> tuple[Rows, Filled]:
    """With the answers of a recipe's task."""
    rows, columns, names = layout.rows(), layout.columns, list(answers)
    named = {columns[0]: names[0]} if len(columns) == len(names) == 1 else _named_columns(columns, names)
    if not named:
        raise UserError(
            f"{layout.sample.name} has the columns {listed(columns, 4)}, and the task answers {listed(names, 4)}.\n"
            "Let the task's answers(self, predictions) return the sample's columns, under their names."
        )
    answers = answers.iloc[layout.positions(rows)]
    return rows, {column: answers[name].to_numpy() for column, name in named.items()}


def _fill_classes(task: Task, layout: Layout, answers: pd.DataFrame) -> tuple[Rows, Filled]:
    """A column for each class, a row for each class, or one cell for the whole answer."""
    named = _class_columns(task, layout)
    if named:
        rows, position = layout.rows(), {name: at for at, name in enumerate(task.classes)}
        values = _by_class(task, answers, layout.cells(named))[layout.positions(rows)]
        return rows, {column: values[:, position[name]] for column, name in named.items()}
    rows = layout.rows(task.classes)
    column = layout.answer_column(rows.columns)
    if column and rows.targets is not None:
        return rows, {column: _by_class(task, answers, layout.cells([column]))[layout.positions(rows), rows.targets]}
    if column and (task.width == 1 or isinstance(task, Classification)):
        return rows, {column: _one_cell(task, answers, layout.cells([column]))[layout.positions(rows)]}
    return rows, {}


def _fill_heads(task: Any, layout: Layout, answers: pd.DataFrame) -> tuple[Rows, Filled]:
    """A column for each head, or a row for each. Such a row has one cell, or a column for each class of any head."""
    heads, chances = task.heads, answers.iloc[:, -task.width :].to_numpy()
    tables = {name: head.answers(chances[:, task.head_spans[name]]) for name, head in heads.items()}
    named = _named_columns(layout.columns, list(heads))
    if named:
        rows = layout.rows()
        cells = {column: _one_cell(heads[name], tables[name], layout.cells([column])) for column, name in named.items()}
        return rows, {column: values[layout.positions(rows)] for column, values in cells.items()}
    rows = layout.rows(list(heads))
    if rows.targets is None:
        return _fill_classes(task, layout, answers)
    one_cell, positions = len(rows.columns) == 1, layout.positions(rows)
    classes = list(dict.fromkeys(name for head in heads.values() for name in head.classes))
    named = {rows.columns[0]: ""} if one_cell else _named_columns(rows.columns, classes)
    # A head gives no chance to a class that it never saw.
    filled = {column: np.zeros(len(positions), object if one_cell else np.float32) for column in named}
    for at, (name, head) in enumerate(heads.items()):
        own = rows.targets == at
        shown = layout.cells(named, own)
        for column, label in named.items() if own.any() else ():
            if one_cell:
                filled[column][own] = _one_cell(head, tables[name], shown)[positions[own]]
            elif label in head.classes:
                filled[column][own] = _by_class(head, tables[name], shown)[positions[own], head.classes.index(label)]
    return rows, filled


def _unfilled(layout: Layout, names: list[str]) -> UserError:
    first = layout.sample.cells[layout.columns[0]]
    cause = (
        f"{layout.sample.name} has the columns {listed(layout.columns, 4)}, and the run predicts {listed(names, 4)}."
    )
    if len(layout.columns) > 1 and 1 < first.nunique() == len(names):
        cause += f" Its {brief(first.name)} names the classes otherwise: {listed(first.unique(), 4)}."
    return UserError(
        f"{cause}\nGive a sample that says which class each cell is for: by the column's name, by ids that end in "
        f"_{brief(names[0])} and so on, or by a class column. Or define submission in a kit.Competition (docs/data.md)."
    )


def _class_columns(task: Task, layout: Layout) -> dict[str, str]:
    if len(layout.columns) == 1 and not task.schema.kind.masks and layout.cells(layout.columns).has_words:
        return {}  # a class may be called "label"
    return _named_columns(layout.columns, task.classes)


def _named_columns(columns: list[str], names: Sequence[str]) -> dict[str, str]:
    """The name that each column such as `cat`, `Cat` or `class_cat` stands for. Empty unless one side is used up."""
    spelled = set(columns)
    for plain in str.lower, _snake_case:
        alike = {plain(column): column for column in reversed(columns)}
        found = {name: name if name in spelled else alike.get(plain(name)) for name in names}
        named = {column: name for name, column in found.items() if column}
        if len(named) in (len(names), len(columns)):  # a run may learn more targets than the sample asks for
            return named
    for prefix in sorted(column.removesuffix(names[0]) for column in columns if column.endswith(names[0])):
        if len(names) > 1 and {prefix + name for name in names} <= spelled:
            return {prefix + name: name for name in names}
    return {}


def _snake_case(name: str) -> str:
    """Normal/Mild is normal_mild."""
    return re.sub(r"[\s/_-]+", "_", name.lower())


def _find(name: str, columns: list[str]) -> str | None:
    return name if name in columns else next((column for column in columns if column.lower() == name.lower()), None)


# What a cell holds.


class Cells:
    """Some columns of the sample that is called `where`."""

    def __init__(self, frame: pd.DataFrame, where: str = "") -> None:
        self.frame, self.where = frame, where

    @cached_property
    def numbers(self) -> pd.Series:
        """Each different cell as a number, or NaN, under its text."""
        distinct = pd.unique(self.frame.to_numpy().ravel())
        return pd.to_numeric(pd.Series(distinct, distinct), errors="coerce")

    @property
    def has_words(self) -> bool:
        return bool(self.numbers.drop("", errors="ignore").isna().any())

    @property
    def has_fractions(self) -> bool:
        return bool((self.numbers % 1 > 0).any())

    def compounds(self, classes: Sequence[str] = ()) -> list[str]:
        """The cells of several words that are no class's name and no number such as 0,5. The longest come first."""
        cells = pd.unique(self.frame.head(SHOWN_ROWS).to_numpy().ravel())
        names = set(map(str.casefold, classes))
        cells = [cell for cell in cells if cell.casefold() not in names and not re.fullmatch(r"-?\d+,\d+", cell)]
        return sorted((cell for cell in cells if len(_split(cell)[0]) > 1), key=lambda cell: -len(_split(cell)[0]))

    def ranking(self, classes: Sequence[str]) -> Ranking | None:
        """The one that the longest cell shows, as in `w_1 w_2 w_3` or `137790 0.1`."""
        compounds = self.compounds(classes)
        if not compounds:
            return None
        words, separator = _split(compounds[0])
        unknown, entry = _strangers(words, classes), "{label}"
        fractions = [word in unknown and bool(_FRACTION.fullmatch(word)) for word in words]
        if fractions == [False, True] * (len(words) // 2):
            words, entry = words[::2], "{label}" + separator + "{confidence}"
        elif fractions == [True, False] * (len(words) // 2):
            words, entry = words[1::2], "{confidence}" + separator + "{label}"
        unknown = _strangers(words, classes)
        if 1 < len(set(words)) < len(words) or not _could_be_labels(unknown):  # a box repeats some: 14 1 0 0 1 1
            return None
        # A sample may show classes that the training data lacks. Numbers and codes are known by their length.
        lengths = {len(name) for name in classes if re.search(r"\d", name)}
        odd = [word for word in unknown if not (len(word) in lengths and re.search(r"\d", word))]
        return Ranking(len(words), separator, entry) if 2 * len(odd) < len(words) or len(words) == 1 else None

    def refusal(self, cell: str, offered: str, fix: str = "") -> UserError:
        return UserError(
            f"{self.where} has cells such as {brief(cell)!r}, and this run can only write {offered}.\n{fix}"
            "To write another form, define submission(predictions, sample) in a kit.Competition (docs/data.md)."
        )


def _by_class(task: Task, answers: pd.DataFrame, cells: Cells) -> np.ndarray:
    """A column for each class. `cells` are what the sample holds where they go."""
    masks = task.schema.kind.masks
    for cell in cells.compounds():
        if re.search(r"\d", cell) and not (masks and re.fullmatch(r"[\d -]+", cell)):
            raise cells.refusal(cell, "run lengths such as '1 3 10 5'" if masks else "one number in a cell")
    values = _class_values(task, answers)
    if isinstance(task, Multilabel | Regression) and _wants_labels(task, cells):
        decided = task.decide(values)
        return decided.astype(np.int64) if decided.dtype == bool else decided
    return values


def _one_cell(task: Task, answers: pd.DataFrame, cells: Cells) -> np.ndarray:
    """Each image's whole answer."""
    ranking = _ranking_for(task, cells)
    if ranking and task.each_class:
        return np.array(ranking.cells(_class_values(task, answers), task.classes), object)
    if ranking:
        return answers[ranking.name].to_numpy()
    if isinstance(task, Multilabel) and (task.width > 1 or task.schema.separator):
        return _labels_that_apply(task, answers, cells)
    if not task.schema.kind.one_class:
        return _by_class(task, answers, cells)[:, 0]
    for cell in cells.compounds(task.classes):
        # Where classes have spaces in their names, a few more words may be one that the training data lacks.
        if re.search(r"\d", cell) or not any(" " in name for name in task.classes):
            fix = f'If these stand for ranked labels, set metric="map@{len(_split(cell)[0])}". '
            raise cells.refusal(cell, "a label, ranked labels, or labels with confidences", fix)
    if isinstance(task, Binary) or (task.width == 2 and _wants_probabilities(task, cells)):
        return _yes_or_no(task, answers, cells).to_numpy()
    _check_room_for_labels(task, cells)
    return answers["prediction"].to_numpy()


def _ranking_for(task: Task, cells: Cells) -> Ranking | None:
    """As the cells show it, and at least as long as the metric scores."""
    # Without a metric of ranks, a multilabel task's several labels in a cell are just those that apply.
    if not isinstance(task, Classification) or (isinstance(task, Multilabel) and not task.ranks):
        return None
    shown = cells.ranking(task.classes)
    if shown is None:
        return Ranking(task.ranks) if task.ranks else None
    return shown if shown.has_confidences else shown._replace(length=max(shown.length, task.ranks))


def _yes_or_no(task: Task, answers: pd.DataFrame, cells: Cells) -> pd.Series:
    """Of two classes: the label, or else the probability of the one that the column asks for, or that as 0 and 1."""
    labels, wants_labels = answers["prediction"], _wants_labels(task, cells)
    if cells.has_words or (wants_labels and cells.numbers.isna().any()):
        return labels
    column, yes = cells.frame.columns[0], naming.yes_of(task.classes)
    named = naming.named_class(column, task.classes, next(iter(task.schema.targets), ""))
    if named is not None:
        asked = named
    elif yes is not None and not task.schema.ordered:
        asked = yes
    elif task.schema.ordered or task.schema.literal:
        asked = 1
    else:
        raise which_is_positive(f"{cells.where} asks for a number in {brief(column)!r}", task.classes)
    if not wants_labels:
        return answers.iloc[:, -1] if asked == 1 else 1 - answers.iloc[:, -1]
    if _classes(task).has_words or named not in (None, yes):  # the latter as for not_cancer, of 0 and 1
        return (labels == task.classes[asked]).astype(int)
    return labels


def _labels_that_apply(task: Task, answers: pd.DataFrame, cells: Cells) -> np.ndarray:
    """Apart as in the sample, or else as in the training table."""
    separator = task.schema.separator or " "
    for cell in cells.compounds(task.classes):
        words, mark = _split(cell)
        unknown = _strangers(words, task.classes)
        if not _could_be_labels(unknown):
            raise cells.refusal(cell, "the labels that apply")
        if not unknown:
            separator = mark
    _check_room_for_labels(task, cells)
    return answers["prediction"].str.replace(task.schema.separator or "|", separator).to_numpy()


def _check_room_for_labels(task: Task, cells: Cells) -> None:
    """Whole numbers may only hold the place of a word. Fractions ask for something else than a label."""
    column, fractions = brief(cells.frame.columns[0]), _wants_probabilities(task, cells)
    cause = f"{cells.where} holds numbers in {column!r}, and the classes are {listed(task.classes, 4)}"
    if fractions and not task.schema.literal:
        raise UserError(
            f"{cause}: a label does not fit there.\n"
            'Set `target` to what the sample asks for, task="regression" for an amount, or test=False.'
        )
    if fractions or (_classes(task).has_words and cells.numbers.notna().all()):
        warn(f"{cause}. The submission holds labels there: check it.")


def _class_values(task: Task, answers: pd.DataFrame) -> np.ndarray:
    values = answers.iloc[:, -task.width :].to_numpy()
    return np.hstack([1 - values, values]) if isinstance(task, Binary) else values


def _wants_labels(task: Task, cells: Cells) -> bool:
    """A sample full of zeros could mean either, and then the metric decides. One with 0.5 in it wants numbers."""
    return metric_names.on_labels(task.fitted["metric"]) and not cells.has_fractions


def _wants_probabilities(task: Task, cells: Cells) -> bool:
    return cells.has_fractions and not _classes(task).has_fractions


def _classes(task: Task) -> Cells:
    return Cells(pd.DataFrame(task.classes))


def _split(cell: str) -> tuple[list[str], str]:
    """A cell's words, and what stands between them."""
    mark = re.search(r"[|;,] ?", cell)
    return (cell.split(mark[0]), mark[0]) if mark else (cell.split(), " ")


def _strangers(words: Sequence[str], classes: Sequence[str]) -> list[str]:
    """The words that name no class. Between spaces, a name has underscores for its own."""
    names = {*classes, *(name.replace(" ", "_") for name in classes)}
    return [word for word in words if word not in names]


def _could_be_labels(words: Sequence[str]) -> bool:
    """Unlike a confidence, a coordinate or a piece of JSON."""
    return all(re.fullmatch(r"[\w ./'-]+", word) and not _FRACTION.fullmatch(word) for word in words)
