"""Tasks whose answer is one number, or several."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from kitlib.config import Config
from kitlib.data.dataset import SECOND_RULES, Dataset
from kitlib.tasks import metrics, tuning
from kitlib.tasks.answers.cells import Cells
from kitlib.tasks.contract import Sizes, Task
from kitlib.tasks.metrics import Guess


class Regression(Task):
    """The model learns standardised targets; everything that leaves the task is in the targets' own units."""

    @classmethod
    def fitted_to(cls, data: Dataset, rows: np.ndarray, config: Config) -> dict[str, Any]:
        assert data.targets is not None
        values = data.targets[rows].astype(np.float64)
        values[:, np.isnan(values).all(axis=0)] = 0  # a column that only validation rows have
        deviation = np.nanstd(values, axis=0)
        fitted = super().fitted_to(data, rows, config)
        if config.metric == "kappa" and data.schema.rules > SECOND_RULES and (values % 1 > 0).any():
            grades = [np.unique(column[~np.isnan(column)]).tolist() for column in values.T]
            if max(map(len, grades)) <= tuning.MOST_GRADES:
                fitted["grades"] = grades
        return fitted | {
            "mean": np.nanmean(values, axis=0).tolist(),
            "std": np.where(deviation > 0, deviation, 1).tolist(),
            "low": np.nanmin(values, axis=0).tolist(),
            "high": np.nanmax(values, axis=0).tolist(),
        }

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs = self._checked(outputs)
        standardised = (self.soft(targets) - self.constants["mean"]) / self.constants["std"]
        return self._mean_loss(lambda known: (outputs - known).square(), standardised)

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs) * self.constants["std"] + self.constants["mean"]

    def outputs_for(self, predictions: Tensor) -> Tensor:
        return (predictions - self.constants["mean"].to(predictions)) / self.constants["std"].to(predictions)

    def record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.predictions(outputs)

    def records_of(self, predictions: np.ndarray) -> np.ndarray:
        return predictions

    def decide(self, values: np.ndarray) -> np.ndarray:
        """Whole numbers within the range of the training targets, or the nearest of grades such as 1.5."""
        if "grades" in self.fitted and self.fitted["metric"] == "kappa":
            columns = zip(values.T, map(np.array, self.fitted["grades"]), strict=True)
            return np.column_stack([own[np.abs(column[:, None] - own).argmin(axis=1)] for column, own in columns])
        return np.rint(values.clip(self.fitted["low"], self.fitted["high"])).astype(np.int64)

    def tuner(self) -> tuning.Tuner | None:
        low, high = (np.rint(self.fitted[end]).astype(np.int64) for end in ("low", "high"))
        if self.fitted["metric"] != "kappa" or ("grades" not in self.fitted and max(high - low) >= tuning.MOST_GRADES):
            return None
        grades = self.fitted.get("grades") or list(map(range, low, high + 1))
        return tuning.CutPoints([np.array(own) for own in grades]) if min(map(len, grades)) > 1 else None

    def table(self, predictions: np.ndarray, mask_sizes: Sizes = None) -> pd.DataFrame:
        return self._columns("prediction", predictions)

    def truth(self, targets: np.ndarray) -> pd.DataFrame:
        return self._columns("target", targets)

    def by_class(self, table: pd.DataFrame, cells: Cells) -> np.ndarray:
        values = super().by_class(table, cells)
        return self.decide(values) if self._wants_labels(cells) else values

    def oof(self, records: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
        return self.truth(targets).join(self.table(records))

    def _columns(self, word: str, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, columns=[f"{word}_{name}" if self.width > 1 else word for name in self.classes])

    def pool_targets(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        known = metrics.pool((~np.isnan(targets)).astype(np.float64), groups)
        return metrics.pool(np.nan_to_num(targets), groups) / np.where(known > 0, known, np.nan)

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        values = records if groups is None else metrics.pool_mean(records, groups)
        return Guess(self.decide(values), values, values)
