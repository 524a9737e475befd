"""Which image, class or head each row and column of a sample stands for."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.dataset import Schema
from kitlib.data.tables import Sample, listed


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
        if len(lacking := np.flatnonzero(rows < 0)):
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


def named_columns(columns: list[str], names: Sequence[str]) -> dict[str, str]:
    """The name that each column such as `cat`, `Cat` or `class_cat` stands for. Empty unless one side is used up."""
    spelled = set(columns)
    for plain in str.lower, _plain:
        alike = {plain(column): column for column in reversed(columns)}
        named = {column: name for name in names if (column := name if name in spelled else alike.get(plain(name)))}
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
