"""What a Competition's methods do when they are left out, or reached through `super()`."""

import dataclasses
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.competition.rows import for_reader, typed
from kitlib.config import Config
from kitlib.data import long_tables
from kitlib.data.tables import Sample, as_text, column, read_table
from kitlib.feed.dataset import ANY, Dataset, Schema
from kitlib.loading import decode
from kitlib.readers import parts, reader, testset
from kitlib.readers.finding import layout
from kitlib.readers.parts import Given, Reading

Fill = Callable[[pd.DataFrame, Sample | None], pd.DataFrame]


def given_in(config: Config) -> Given:
    group = config.group or config.average_by  # rows that are scored as one must not be split between folds
    masks: dict[str, Any] = {"rle_order": config.rle_order, "mask_classes": config.mask_classes}
    classes = tuple(map(str, config.classes or ()))
    return Given(
        config.id, tuple(config.target or ()), group, config.task, classes=classes, sample=config.sample, **masks
    )


class BuiltIn:
    """The reader, for one folder of data. `schema` is the run's, once there is one."""

    def __init__(self, config: Config, schema: Schema | None = None) -> None:
        self.config, self.given = config, given_in(config)
        self.root = layout.start(config.data or "", "data")[0]
        self.sample = Path(config.sample) if config.sample else layout.find_sample(self.root)
        self.schema = schema or Schema(None, config.id or "id")
        self.own_table: pd.DataFrame | None = None  # the recipe's, which then names the pictures
        self.filling: tuple[Fill, Sample | None] | None = None  # once there are predictions
        self.labels_read = False
        self._lock = threading.Lock()
        self._found: dict[tuple[str, bool], tuple[Dataset, str, dict[str, int]]] = {}

    def text(self, split: str) -> tuple[pd.DataFrame, str] | None:
        """The table as the files have it, and its name. Without a file, the pictures or the sample stand for one."""
        if split not in ("train", "test"):
            raise UserError(f'There is no split {brief(split)!r}.\nUse "train" or "test".')
        if split == "train":
            self.labels_read = True
            reading, table, _ = reader.begin(self.config.data or "", self.given, self.config.labels, None, "error")
            tables = layout.find_tables(self.root, split)[0] if table is None else [table]
            if tables:
                return reader.only_table(tables, reading)
            data = self._read(None)
            return data.table if data.roles is None else data.table[data.roles == ANY], str(self.root)
        if tables := layout.find_tables(self.root, split)[0]:
            return read_table(tables[0], numbered=True), tables[0].name
        if self.sample:
            ids = read_table(self.sample, numbered=True)[self.sample_key].drop_duplicates()
            return long_tables.examples_in(ids, self.schema.classes).to_frame(), self.sample.name
        if testset.named_test(self.root, self.schema):
            return testset.read_test(self.root, self.schema, None, self.config.images).table, str(self.root)
        return None

    @property
    def sample_key(self) -> str | None:
        return testset.key_of(read_table(self.sample, rows=1), self.schema) if self.sample else None

    def id_of(self, table: pd.DataFrame, where: str) -> str:
        """Where no picture files say which column is the id: the one that is called so, or else the first."""
        if self.config.id and self.schema.task is None:
            return column(table, self.config.id, where)
        known = self.schema.id if self.schema.task else None
        reading = Reading(self.root, known, asked=[key] if (key := self.sample_key) else [])
        return parts.named_id(table, reading) or table.columns[0]

    def table(self, split: str) -> pd.DataFrame | None:
        found = self.text(split)
        return None if found is None else self.as_table(*found)

    def as_table(self, text: pd.DataFrame, where: str) -> pd.DataFrame:
        id = self.id_of(text, where)
        table = typed(text, id)
        if self.sample and where == self.sample.name and self.schema.task:  # `load` finds it under training's name
            table[self.schema.id] = table[id]
        return table

    def load(self, row: pd.Series, split: str) -> np.ndarray:
        data, position = self._find(row, split, labelled=False)
        pixels = decode.values(data.source.fetch(position), data.source.name(position)).pixels
        return pixels.repeat(3, axis=2) if pixels.dtype == np.uint8 and pixels.shape[2:] == (1,) else pixels

    def mask(self, row: pd.Series) -> np.ndarray:
        data, position = self._find(row, "train", labelled=True)
        if data.masks is None:
            raise UserError(f"{self.root} has no masks that kitlib finds.\nRead them in `mask` yourself.")
        size = decode.values(data.source.fetch(position), data.source.name(position), 32).original
        return data.masks.load(position, size, size)[..., : len(data.schema.classes)]

    def submission(self, predictions: pd.DataFrame, sample: pd.DataFrame | None) -> pd.DataFrame:
        if self.filling is None:
            raise UserError("The built-in submission needs a run.\nIt is made by kit.train and kit.predict.")
        fill, stored = self.filling
        if sample is None:
            return fill(predictions, None)
        if stored and sample.equals(typed(stored.cells, self.sample_key)):  # as numbers, 0.0 would become 0
            return fill(predictions, stored)
        return fill(predictions, Sample("The recipe's sample", as_text(sample, "The recipe's sample")))

    def _read(self, labels: Any) -> Dataset:
        config = self.config
        return reader.read_given(config.data or "", self.given, labels, config.images, (), config.missing)

    def _find(self, row: pd.Series, split: str, labelled: bool) -> tuple[Dataset, int]:
        with self._lock:
            if (split, labelled) not in self._found:
                self._found[split, labelled] = self._index(split, labelled)
        data, id, positions = self._found[split, labelled]
        cell = as_text(pd.DataFrame({id: [row[id]]}), "The row").iloc[0, 0]
        if cell not in positions:
            raise UserError(f"No picture in {self.root} has the id {brief(cell)}.")
        return data, positions[cell]

    def _index(self, split: str, labelled: bool) -> tuple[Dataset, str, dict[str, int]]:
        """The pictures that the table names, the column that does, and the position of each of its cells."""
        own = None if self.own_table is None else for_reader(self.own_table, "The recipe's table")
        if split == "test":
            text = own if own is not None else (self.text(split) or [None])[0]
            data = testset.read_test(self.root, self.schema, None, self.config.images, text, sampled=False)
            id = next(name for name in text if data.ids.isin(text[name]).all()) if text is not None else data.schema.id
        elif labelled:
            data = self._read(self.config.labels)
            id = data.schema.id
        else:
            config, labels = self.config, self.config.labels if own is None else own
            reading, table, place = reader.begin(config.data or "", self.given, labels, config.images, config.missing)
            part = reader.training_part(table, place, dataclasses.replace(reading, own_labels=True), self.given)
            data, id = Dataset(part.table, part.pictures.take(part.found), Schema(None, part.id)), part.id
        return data, id, {cell: position for position, cell in enumerate(data.ids)}
