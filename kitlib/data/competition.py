"""kit.Competition. Its methods are the built-in reading, and a recipe overrides those that do not fit its data."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import layout, testset, trainset
from kitlib.data.image_table import ImageTable
from kitlib.data.schema import Schema
from kitlib.data.split import MASK, Options, named_id
from kitlib.data.tables import Sample, as_text, column, read_table, typed
from kitlib.data.targets import examples_in, read_targets
from kitlib.loading import bands

Fill = Callable[[pd.DataFrame, Sample | None], pd.DataFrame]


class Competition:
    """How a competition's files become examples, and its predictions a submission.

    Define one subclass in the recipe, under any name. Each method that is left out is the built-in behaviour, which
    `super()` reaches too. kitlib makes one object for the training data and another for the test data. The class may
    also state `target` and `task`, which hold wherever the settings leave them out.

    folder: the data, kept as the Path `self.folder`. On a hidden test set it is the folder that holds that set.

    Example:
        class Proteins(kit.Competition):
            def load(self, row, split):
                stains = "red", "green", "blue", "yellow"
                return np.dstack([cv2.imread(f"{self.folder}/{split}/{row.Id}_{stain}.png", 0) for stain in stains])
    """

    target: str | Sequence[str] | None = None
    task: str | None = None

    def __init__(self, folder: Location) -> None:
        self.folder = Path(folder)

    @cached_property
    def _context(self) -> "Context":
        """A run puts one with its own settings here."""
        return Context(Options(data=self.folder))

    def table(self, split: str) -> pd.DataFrame | None:
        """A row for each example: its id, its labels in training, and whatever else `load` needs.

        split: "train" or "test". Return None if there is no test data.

        Example:
            def table(self, split):
                return pd.read_csv(self.folder / f"{split}.csv")
        """
        found = self._context.find_table(split)
        return None if found is None else self._context.typed(*found)

    def load(self, row: pd.Series, split: str) -> np.ndarray:
        """One example's pixels: HxW, HxWxC with up to 16 channels, or a stack NxHxWxC; integers or floats.

        It runs once for each row, in several threads, and its result is shrunk and cached. So leave out what is random.

        row: a row of `table(split)`, read as `row.image_id` or `row["Image name"]`.
        split: "train" or "test".

        Example:
            def load(self, row, split):
                return np.load(self.folder / split / f"{row.image_id}.npy")
        """
        data, position = self._context.locate(row, split)
        pixels = bands.values(data.source.fetch(position), data.source.name(position)).pixels
        return pixels.repeat(3, axis=2) if pixels.dtype == np.uint8 and pixels.shape[2:] == (1,) else pixels

    def mask(self, row: pd.Series) -> np.ndarray:
        """For segmentation: HxW class numbers with 0 for the background, or HxWxK with a plane of 0 and 1 a class.

        row: a row of `table("train")`.

        Example:
            def mask(self, row):
                return np.load(self.folder / "masks" / f"{row.image_id}.npy")
        """
        data, position = self._context.locate(row, "masks")
        if data.masks is None:
            raise UserError(f"{self.folder} has no masks that kitlib finds.\nRead them in `mask` yourself.")
        size = bands.values(data.source.fetch(position), data.source.name(position), 32).original
        return data.masks.load(position, size, size)[..., : len(data.schema.classes)]

    def submission(self, predictions: pd.DataFrame, sample: pd.DataFrame | None) -> pd.DataFrame:
        """The table that is written as submission.csv. It is tried on blank predictions before training starts.

        predictions: a row for each test id. After the id come `prediction` and a `prob_<class>` for each class, or
            `prediction_<target>` for each of several targets, or the run lengths `rle_<class>` of each mask.
        sample: the sample submission, if there is one.

        Example:
            def submission(self, predictions, sample):
                return super().submission(predictions, sample).round(3)
        """
        fill, original = self._context.fill, self._context.filled_sample
        if fill is None:
            raise UserError("The built-in submission needs a run.\nIt is made by kit.train and kit.predict.")
        if sample is None:
            return fill(predictions, None)
        if original and sample.equals(typed(original.cells, self._context.sample_key)):
            return fill(predictions, original)  # as a number, its 0.0 would become 0
        return fill(predictions, Sample("The recipe's sample", as_text(sample, "The recipe's sample")))


class Context:
    """What the built-in methods know of one folder. It is kept apart, so that a subclass may use any name."""

    def __init__(self, options: Options, schema: Schema | None = None) -> None:
        """`schema` is the run's, for the test data."""
        self.options, self.schema = options, schema or Schema(None, options.id or "id")
        self.root = layout.start(options.data, "data")[0]
        self.sample = Path(options.sample) if options.sample else layout.find_sample(self.root)
        self.own_table: pd.DataFrame | None = None  # the subclass's, as text, which then names the images
        self.labels_read = False
        self.fill: Fill | None = None  # once there are predictions
        self.filled_sample: Sample | None = None
        self._lock = threading.Lock()
        self._indexes: dict[str, tuple[ImageTable, str, dict[str, int]]] = {}

    @cached_property
    def sample_key(self) -> str | None:
        return testset.key_of(read_table(self.sample, rows=1), self.schema) if self.sample else None

    def find_table(self, split: str) -> tuple[pd.DataFrame, str] | None:
        """The table as the files have it, and its name. Without a file, the images or the sample stand for one."""
        if split not in ("train", "test"):
            raise UserError(f'There is no split {brief(split)!r}.\nUse "train" or "test".')
        tables = layout.find_tables(self.root, split)[0]
        if split == "train":
            self.labels_read = True
            stated = trainset.stated_places(self.options)[1]
            if stated is not None or tables:
                return trainset.only_table(tables if stated is None else [stated], self.root, self.options, [])
            return self._without_file(), str(self.root)
        if tables:
            return read_table(tables[0], numbered=True), tables[0].name
        if self.sample:
            ids = read_table(self.sample, numbered=True)[self.sample_key].drop_duplicates()
            return examples_in(ids, self.schema.classes).to_frame(), self.sample.name
        if testset.named_test(self.root, self.schema):
            return self._read_test(None).table, str(self.root)
        return None

    def id_of(self, table: pd.DataFrame, where: str) -> str:
        """Where no image files say which column is the id: the one that is called so, or else the first."""
        if self.options.id and self.schema.task is None:
            return column(table, self.options.id, where)
        hints = Options(id=self.schema.id if self.schema.task else None, asked=(self.sample_key or "",))
        return named_id(table, hints) or table.columns[0]

    def typed(self, text: pd.DataFrame, where: str) -> pd.DataFrame:
        id = self.id_of(text, where)
        table = typed(text, id)
        if self.sample and where == self.sample.name and self.schema.task:  # `load` finds it under training's name
            table[self.schema.id] = table[id]
        return table

    def locate(self, row: pd.Series, what: str) -> tuple[ImageTable, int]:
        """The built-in reading of "train", "test" or "masks", and the row's position in it."""
        with self._lock:
            if what not in self._indexes:
                data, id = self._read(what)
                self._indexes[what] = data, id, {cell: position for position, cell in enumerate(data.ids)}
        data, id, positions = self._indexes[what]
        cell = as_text(pd.DataFrame({id: [row[id]]}), "The row").iloc[0, 0]
        if cell not in positions:
            raise UserError(f"No image in {self.root} has the id {brief(cell)}.")
        return data, positions[cell]

    def _read(self, what: str) -> tuple[ImageTable, str]:
        """Also gives the column of a row that names its image."""
        if what == "test":
            found = self.find_table("test") if self.own_table is None else (self.own_table, "")
            data = self._read_test(found[0] if found else None)
            if found is None:
                return data, data.schema.id
            return data, next(name for name in found[0] if data.ids.isin(found[0][name]).all())
        if what == "masks":  # the run's stored classes are those of the subclass's masks, not of these
            options = dataclasses.replace(self.options, stored=None, own_targets=None)
            data = read_targets([trainset.find_training(options)], options)[0]
            return data, data.schema.id
        labels = self.options.labels if self.own_table is None else self.own_table
        split = trainset.find_training(dataclasses.replace(self.options, labels=labels))
        return ImageTable(split.table, split.source(), Schema(None, split.id)), split.id

    def _without_file(self) -> pd.DataFrame:
        split = trainset.find_training(self.options)
        return split.table if split.masks is None else split.table.drop(columns=MASK)

    def _read_test(self, rows: pd.DataFrame | None) -> ImageTable:
        split = testset.find_test_split(self.root, self.schema, self.options.images, rows, None)
        return testset.as_data(split, self.schema, None, None)
