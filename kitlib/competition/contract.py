"""The class that a recipe fills in."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.checks import Location
from kitlib.competition.built_in import BuiltIn
from kitlib.config import Config

HOOKS = ("table", "load", "mask", "submission")


class Competition:
    """How a competition's files become examples, and its predictions a submission.

    Define one subclass in the recipe, under any name. Each method that is left out is the built-in behaviour, which
    `super()` reaches too. kitlib makes one object for the training data and another for the test data.

    folder: the data, kept as the Path `self.folder`. On a hidden test set it is the folder that holds that set.

    Example:
        class Proteins(kit.Competition):
            def load(self, row, split):
                stains = "red", "green", "blue", "yellow"
                return np.dstack([cv2.imread(f"{self.folder}/{split}/{row.Id}_{stain}.png", 0) for stain in stains])
    """

    def __init__(self, folder: Location) -> None:
        self.folder = Path(folder)

    @cached_property
    def _built_in(self) -> BuiltIn:
        """A run puts one with its own settings here."""
        return BuiltIn(Config(data=self.folder))

    def table(self, split: str) -> pd.DataFrame | None:
        """A row for each example: its id, its labels in training, and whatever else `load` needs.

        split: "train" or "test". Return None if there is no test data.

        Example:
            def table(self, split):
                return pd.read_csv(self.folder / f"{split}.csv")
        """
        return self._built_in.table(split)

    def load(self, row: pd.Series, split: str) -> np.ndarray:
        """One example's pixels: HxW, HxWxC with up to 16 channels, or a stack NxHxWxC; integers or floats.

        It runs once for each row, in several threads, and its result is shrunk and cached. So leave out what is random.

        row: a row of `table(split)`, read as `row.image_id` or `row["Image name"]`.
        split: "train" or "test".

        Example:
            def load(self, row, split):
                return np.load(self.folder / split / f"{row.image_id}.npy")
        """
        return self._built_in.load(row, split)

    def mask(self, row: pd.Series) -> np.ndarray:
        """For segmentation: HxW class numbers with 0 for the background, or HxWxK with a plane of 0 and 1 a class.

        row: a row of `table("train")`.

        Example:
            def mask(self, row):
                return np.load(self.folder / "masks" / f"{row.image_id}.npy")
        """
        return self._built_in.mask(row)

    def submission(self, predictions: pd.DataFrame, sample: pd.DataFrame | None) -> pd.DataFrame:
        """The table that is written as submission.csv. It is tried on blank predictions before training starts.

        predictions: a row for each test id. After the id come `prediction` and a `prob_<class>` for each class, or
            `prediction_<target>` for each of several targets, or the run lengths `rle_<class>` of each mask.
        sample: the sample submission, if there is one.

        Example:
            def submission(self, predictions, sample):
                return super().submission(predictions, sample).round(3)
        """
        return self._built_in.submission(predictions, sample)
