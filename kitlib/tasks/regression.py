"""Tasks whose answer is one number, or several."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from kitlib.config import Config
from kitlib.data.image_table import ImageTable
from kitlib.tasks import metrics
from kitlib.tasks.metrics import Guess
from kitlib.tasks.task import Task, own_members


class Regression(Task):
    """The model learns standardised targets. Records, and all that leaves the task, are in the targets' own units."""

    @classmethod
    def fitted_to(cls, data: ImageTable, rows: np.ndarray, config: Config) -> dict[str, Any]:
        assert data.targets is not None
        values = data.targets[rows].astype(np.float64)
        values[:, np.isnan(values).all(axis=0)] = 0  # a column that only validation rows have
        mean, deviation = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
        if "predictions" in own_members(cls):  # the recipe says what the outputs mean
            mean, deviation = np.zeros_like(mean), np.ones_like(mean)
        fitted = {
            "mean": mean.tolist(),
            "std": np.where(deviation > 0, deviation, 1).tolist(),
            "low": np.nanmin(values, axis=0).tolist(),
            "high": np.nanmax(values, axis=0).tolist(),
        }
        if config.metric == "kappa" and not data.schema.literal and (values % 1 > 0).any():
            grades = [np.unique(column[~np.isnan(column)]).tolist() for column in values.T]
            if max(map(len, grades)) <= metrics.MOST_GRADES:
                fitted["grades"] = grades
        return fitted

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs = self._checked(self.outputs_for(outputs) if self._loss_in_units else outputs)
        standardised = (self.soft(targets) - self.constants["mean"]) / self.constants["std"]
        return self._mean_of_known(lambda known: (outputs - known).square(), standardised)

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._in_units(outputs)

    def answers(self, predictions: np.ndarray) -> pd.DataFrame:
        return self._columns("prediction", predictions)

    def outputs_for(self, predictions: Tensor) -> Tensor:
        return (predictions - self.constants["mean"].to(predictions)) / self.constants["std"].to(predictions)

    def decide(self, values: np.ndarray) -> np.ndarray:
        """Whole numbers within the range of the training targets, or the nearest of grades such as 1.5."""
        if "grades" in self.fitted and self.fitted["metric"] == "kappa":
            columns = zip(values.T, map(np.array, self.fitted["grades"]), strict=True)
            return np.column_stack([own[np.abs(column[:, None] - own).argmin(axis=1)] for column, own in columns])
        return np.rint(values.clip(self.fitted["low"], self.fitted["high"])).astype(np.int64)

    def pool_targets(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        known = metrics.pool((~np.isnan(targets)).astype(np.float64), groups)
        return metrics.pool(np.nan_to_num(targets), groups) / np.where(known > 0, known, np.nan)

    def _truth_table(self, targets: np.ndarray) -> pd.DataFrame:
        return self._columns("target", targets)

    def _record_table(self, records: np.ndarray) -> pd.DataFrame:
        return self._columns("prediction", records)

    def _columns(self, word: str, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, columns=[f"{word}_{name}" if self.width > 1 else word for name in self.classes])

    @property
    def _loss_in_units(self) -> bool:
        """A recipe's loss compares the outputs with the targets, and need not know that they were standardised."""
        return bool(self.own_hooks & {"losses", "loss"}) and "predictions" not in self.own_hooks

    def _loss_input(self, outputs: Any) -> Any:
        return self._in_units(outputs) if self._loss_in_units else outputs

    def _in_units(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs) * self.constants["std"] + self.constants["mean"]

    def _record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._in_units(outputs)

    def _records_from(self, predictions: np.ndarray) -> np.ndarray:
        return predictions

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        values = metrics.pool_mean(records, groups)
        return Guess(self.decide(values), values, values)
