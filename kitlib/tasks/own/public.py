"""`kit.Task`. At run time the data's built-in task stands beneath it, and `around.py` above the recipe's class."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kitlib.base.errors import UserError
from kitlib.data.kinds import Kind
from kitlib.tasks import contract
from kitlib.tasks.metrics import Guess


class Layer(contract.Task):
    """What the classes above and beneath a recipe's share."""

    _plain: contract.Task  # the built-in task alone, whose methods never come back to the recipe's
    _holds: Kind
    _valid: Tensor | None = None  # of the batch whose loss is being taken
    _in_units = False  # whether the recipe's loss gets a regression's outputs in the targets' units

    def _guess_from(self, predictions: np.ndarray, groups: np.ndarray | None) -> Guess:
        self._require_usual(torch.tensor(predictions))
        return self._plain._guess(self._plain.records_of(predictions.astype(np.float64)), groups)

    def _require_usual(self, predictions: Tensor) -> None:
        name, fix = f"{type(self).__name__}.predictions", "or define metric and answers too."
        if predictions.shape[1] != self.width:
            raise UserError(
                f"{name} has {predictions.shape[1]} for each image, and the built-in metric needs {self.width}.\n"
                f"Return as many as this {self.name} task has, {fix}"
            )
        if not self._holds.numbers and ((predictions < -1e-3) | (predictions > 1 + 1e-3)).any():
            raise UserError(f"{name} has numbers outside 0 to 1.\nReturn probabilities, {fix}")


class Task(Layer):
    """Your own targets, loss, predictions, metric or answers: subclass it once in the recipe, under any name.

    A method that is left out is the built-in one for the data, which super() reaches too. The class may also set
    `outputs`, the width of the default model's last layer, and `higher_is_better = False` beside a metric.
    Methods may read self.classes, self.config, self.training and self.soft(targets). docs/tasks.md has more.

    Example:
        class Focal(kit.Task):
            def losses(self, outputs, targets):
                cross_entropy = super().losses(outputs, targets)
                return (1 - torch.exp(-cross_entropy)) ** 2 * cross_entropy
    """

    _read_targets: Callable[[pd.DataFrame], np.ndarray]

    def targets(self, table: pd.DataFrame) -> Any:
        """The numbers to learn, a row for each row. Their type and shape tell the task, unless `task` is set.

        table: the training table, with numbers as numbers and the id as text

        Example:
            def targets(self, table):
                return table["grade"] >= 2
        """
        return self._read_targets(table)

    def losses(self, outputs: Any, targets: Tensor) -> Tensor:
        """A loss for each image.

        outputs: whatever the model returned
        targets: the batch's, as they were read or as mixup blended them; self.soft(targets) evens that out

        Example:
            def losses(self, outputs, targets):
                return (outputs - self.soft(targets)).abs()
        """
        return super().losses(self._plain.outputs_for(outputs) if self._in_units else outputs, targets)

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:  # type: ignore[override]  # `Around` keeps `valid`
        """One number, for a loss that needs the whole batch. Built in, it is the mean of `losses`.

        outputs: whatever the model returned
        targets: the batch's, as in `losses`

        Example:
            def loss(self, outputs, targets):
                return super().loss(outputs, targets) + 0.01 * outputs.mean(0).square().sum()
        """
        return super().loss(outputs, targets, self._valid)

    def predictions(self, outputs: Any) -> Tensor:
        """One tensor with a row for each image, to be averaged over folds and views. Built in: probabilities or values.

        outputs: whatever the model returned

        Example:
            def predictions(self, outputs):
                return super().predictions(outputs["logits"])
        """
        return super().predictions(outputs)

    def metric(self, targets: np.ndarray, predictions: np.ndarray) -> float:  # type: ignore[override]
        """The score of a whole fold. With a third parameter, `rows`, it also gets those rows of the table.

        targets: the fold's, as a NumPy array
        predictions: the fold's, as a NumPy array

        Example:
            def metric(self, targets, predictions, rows):
                return np.average(predictions.argmax(1) == targets, weights=rows["weight"])
        """
        return self._plain._named_score(targets, self._guess_from(predictions.reshape(len(predictions), -1), None))

    def answers(self, predictions: np.ndarray) -> Any:
        """A DataFrame or a dict of columns, which fill the sample submission's columns of the same names.

        predictions: those of a whole fold or of all test images, as a NumPy array

        Example:
            def answers(self, predictions):
                return {"label": np.where(predictions[:, 0] > 0.3, "sick", "well")}
        """
        return self._plain.table(predictions)
