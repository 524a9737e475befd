"""What every task offers to a recipe and to the loop. `kinds.py` chooses among the built-in ones."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kitlib import metric_names
from kitlib.base.errors import UserError
from kitlib.config import Config
from kitlib.data import naming
from kitlib.data.dataset import FIRST_RULES, SECOND_RULES, Dataset, Schema, likeliest
from kitlib.data.label_sets import LabelSets
from kitlib.data.meta import encode_meta, fit_meta, meta_width
from kitlib.tasks import metrics
from kitlib.tasks.answers.cells import Cells, Ranking
from kitlib.tasks.tuning import Tuner

Metric = Callable[..., float]  # of the targets, the predictions and perhaps the table's rows
Sizes = Sequence[tuple[int, int]] | None


class Task:
    """The loss, the score and the predictions. Work on tensors keeps static shapes and reads nothing back."""

    training = True  # in a loss, whether it is taken for a step or for validation
    balances = False  # whether there are classes for `balance` to even out
    each_class = True  # whether `table` has a column for each class
    ranking: Ranking | None = None  # one that `table` holds in their place
    heads: Mapping[str, "Task"] = {}
    rows: pd.DataFrame | None = None  # those that are being scored, for a recipe's metric that asks for them

    def __init__(self, schema: Schema, config: Config, fitted: dict[str, Any], metric: Metric | None = None) -> None:
        self.name, self.classes, self.separator = str(schema.task), list(schema.classes), schema.separator
        self.schema, self.grades = schema, grades_of(schema)
        self.config, self.fitted, self.own_metric = config, fitted, metric
        self.smoothing, self.balance = config.label_smoothing, config.balance
        self.meta_features = meta_width(fitted["meta"]) if "meta" in fitted else 0
        self.metric: str = fitted["metric"]
        self.ranks = metric_names.parse(self.metric).k  # how many ranked labels the metric scores
        self.higher_is_better = self.metric not in metric_names.LOWER_IS_BETTER
        if metric is not None:
            self.metric = getattr(metric, "__name__", "metric")
            self.higher_is_better = getattr(metric, "higher_is_better", True)
        self.constants = {key: torch.tensor(fitted[key]) for key in ("weights", "mean", "std") if key in fitted}

    @classmethod
    def fitted_to(cls, data: Dataset, rows: np.ndarray, config: Config) -> dict[str, Any]:
        """What the task needs to know of the training `rows`, as JSON. Each kind adds its own."""
        name = str(data.schema.task)
        fitted: dict[str, Any] = {"metric": metric_names.choose(name, config.metric)}
        fitted["columns"] = [column for column in data.table if column != data.schema.id]
        if config.balance != "none" and not cls.balances:
            raise UserError(
                f"balance={config.balance!r} needs a class for each image, and this is {name}.\nLeave it out."
            )
        if config.meta:
            fitted["meta"] = fit_meta(data.table.iloc[rows], list(config.meta))
        if isinstance(data.targets, np.ndarray) and data.schema.rules != FIRST_RULES:
            soft = not data.schema.kind.numbers and (data.targets % 1 > 0).any()
            fitted |= {key: True for key, holds in (("soft", soft), ("gaps", np.isnan(data.targets).any())) if holds}
        return fitted

    @property
    def width(self) -> int:
        """The numbers in one image's prediction, or in one pixel's."""
        return len(self.classes)

    @cached_property
    def outputs(self) -> int:
        """How many outputs the model needs."""
        return self.width

    def to(self, device: torch.device | str) -> Self:
        self.constants = {key: value.to(device) for key, value in self.constants.items()}
        return self

    def loss(self, outputs: Tensor, targets: Tensor, valid: Tensor | None = None) -> Tensor:
        """The mean over the rows. `valid` is 0 on those that only fill a batch, which may be given in several views."""
        return self.mean_of_real(self.losses(outputs, targets), valid)

    @staticmethod
    def mean_of_real(losses: Tensor, valid: Tensor | None) -> Tensor:
        if valid is None or len(losses) % len(valid):  # other rows than the batch's; padding only repeats real ones
            return losses.mean()
        valid = valid.repeat(len(losses) // len(valid))
        return (losses * valid).sum() / valid.sum().clamp(min=1)

    def validation_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.losses(outputs, targets)

    def soft(self, targets: Tensor) -> Tensor:
        """Targets as floats in the shape of the outputs, so that they can be blended."""
        return targets.float().reshape(len(targets), self.width)

    def meta(self, table: pd.DataFrame) -> np.ndarray | None:
        return encode_meta(self.fitted["meta"], table) if "meta" in self.fitted else None

    def sampling_weights(self, targets: np.ndarray | LabelSets) -> np.ndarray | None:
        """With balance="sampling", how likely each row is to be drawn: by its rarest class."""
        if self.balance != "sampling":
            return None
        if isinstance(targets, LabelSets):
            return 1 / targets.least(targets.counts(), int((targets.sizes() == 0).sum()))
        if targets.ndim == 1:
            targets = likeliest(targets)
            return 1 / np.bincount(targets)[targets]
        present = targets >= 0.5
        # Having no label is a class too. A row of which nothing is known teaches nothing, and is never drawn.
        present = np.column_stack([present, ~present.any(axis=1) & ~np.isnan(targets).all(axis=1)])
        return (present / np.maximum(present.sum(axis=0), 1)).max(axis=1)

    def record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """What validation keeps of each image, for `score` and `oof`."""
        return self._checked(outputs)

    def predictions_of(self, records: np.ndarray) -> np.ndarray | None:
        """The predictions that these records were made of, or None where a record keeps less, as of a mask."""
        return self._predicted(records)

    def _predicted(self, records: np.ndarray) -> np.ndarray:
        return self._guess(records.astype(np.float64), None).values.reshape(records.shape)

    def records_of(self, predictions: np.ndarray) -> np.ndarray:
        """The inverse of `predictions_of`, so that `score` and `oof` take averaged predictions too."""
        return self.outputs_for(torch.tensor(predictions)).numpy()

    def ideal(self, targets: np.ndarray) -> np.ndarray:
        """The predictions that would be just right, with NaN where that is not known."""
        return self.soft(torch.tensor(targets)).numpy()

    def tuner(self) -> Tuner | None:
        """What a blend tunes for the built-in metric."""
        return None

    def record_width(self) -> int:
        one_row = torch.zeros(1, self.width)
        return self.record(one_row, one_row).shape[1]

    def stored_targets(self, targets: Any) -> Any:
        """The truth for `oof`, in the smallest form that gives the same table."""
        return targets

    def blank(self) -> np.ndarray:
        """A prediction of nothing, as a batch of one."""
        return np.zeros((1, self.width), np.float32)

    def knows_blank(self) -> bool:
        """Whether the shape of a prediction is known without a model."""
        return True

    def answered(self, table: pd.DataFrame) -> pd.DataFrame:
        """From the ids and `table` of all test images to the ids and their answers."""
        return table

    def fills_by_name(self, table: pd.DataFrame) -> bool:
        """Whether what `answered` gave goes into the sample's columns as it is."""
        return False

    def without_recipe(self) -> "Task | None":
        """A built-in task that makes the same `oof`, if there is one."""
        return self

    def scoring(self, rows: Callable[[], pd.DataFrame]) -> Self:
        """The task that scores these rows of the table. A recipe's metric gets them if it needs a third argument."""
        if self.own_metric is None or not _needs_rows(self.own_metric):
            return self
        task = copy.copy(self)
        task.rows = rows()
        return task

    def score(self, records: np.ndarray, targets: Any, groups: np.ndarray | None = None) -> float:
        """The metric of a whole fold. Rows of one group count once, with their predictions averaged."""
        if not len(records) or not np.isfinite(records).all():
            return math.nan
        if isinstance(targets, LabelSets):
            targets = targets[:]
        if groups is not None:
            groups = np.unique(groups, return_inverse=True)[1]
            if targets is not None:
                targets = self.pool_targets(targets, groups)
        return self._score(records.astype(np.float64), targets, groups)

    def pool_targets(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return metrics.pool(targets, groups, np.fmax)  # a patient with one positive image is positive

    def _score(self, records: np.ndarray, targets: Any, groups: np.ndarray | None) -> float:
        guess = self._guess(records, groups)
        if self.own_metric is not None:
            firsts = slice(None) if groups is None else np.unique(groups, return_index=True)[1]
            return self._own_score(targets, guess.values, firsts)
        return self._named_score(targets, guess)

    def _named_score(self, targets: np.ndarray, guess: metrics.Guess) -> float:
        return metrics.compute(self.fitted["metric"], targets, guess, self.grades)

    def _mean_loss(self, loss: Callable[[Tensor], Tensor], targets: Tensor) -> Tensor:
        """For each row, the mean of `loss(targets)` over the columns whose target is known."""
        if "gaps" not in self.fitted:
            return loss(targets).mean(1)
        known = ~targets.isnan()
        return torch.where(known, loss(torch.where(known, targets, 0.0)), 0.0).sum(1) / known.sum(1).clamp(min=1)

    def _own_score(self, targets: Any, predictions: np.ndarray, rows: Any) -> float:
        assert self.own_metric is not None
        more = [] if self.rows is None else [self.rows.iloc[rows].reset_index(drop=True)]
        return float(self.own_metric(targets, predictions, *more))

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> metrics.Guess:
        raise NotImplementedError

    def _checked(self, outputs: Tensor) -> Tensor:
        """Outputs in fp32. A wrong shape is refused, because it would broadcast into a loss that means nothing."""
        outputs = self._tensor(outputs)
        return self._shaped(outputs[:, None] if outputs.ndim == 1 else outputs, 2, "image")

    def _tensor(self, outputs: Any) -> Tensor:
        if not isinstance(outputs, Tensor):
            raise UserError(
                f"The model's output is a {type(outputs).__name__}.\nLet the recipe's forward return the logits alone, "
                "or define both losses and predictions in a subclass of kit.Task (docs/tasks.md)."
            )
        return outputs

    def _shaped(self, outputs: Tensor, dimensions: int, unit: str) -> Tensor:
        if outputs.ndim != dimensions or outputs.shape[1] != self.width:
            raise UserError(
                f"The model's output has shape {tuple(outputs.shape)}, and this {self.name} task needs "
                f"{self.width} for each {unit}.\nGive the model's last layer task.outputs outputs, "
                "or define both losses and predictions in a subclass of kit.Task (docs/tasks.md)."
            )
        return outputs.float()

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each row's loss."""
        raise NotImplementedError

    def predictions(self, outputs: Tensor) -> Tensor:
        """Probabilities or real values, which can be averaged over folds and views."""
        raise NotImplementedError

    def outputs_for(self, predictions: Tensor) -> Tensor:
        """The inverse of `predictions`, by which the built-in metrics score those of a recipe's own task."""
        return predictions.double().logit(1e-15)

    def table(self, predictions: np.ndarray, mask_sizes: Sizes = None) -> pd.DataFrame:
        """Averaged predictions, a row each, as `as_submitted` takes them."""
        raise NotImplementedError

    def truth(self, targets: Any) -> pd.DataFrame:
        """The targets by name, as `oof` begins."""
        raise NotImplementedError

    def head_table(self, table: pd.DataFrame, head: str) -> pd.DataFrame:
        raise NotImplementedError

    def by_class(self, table: pd.DataFrame, cells: Cells) -> np.ndarray:
        """From `table`, a column for each class. `cells` are what the sample holds where they go."""
        for cell in cells.compounds():
            if any(map(str.isdigit, cell)):
                raise cells.refusal(cell, "one number in a cell")
        return table.iloc[:, -self.width :].to_numpy()

    def one_cell(self, table: pd.DataFrame, cells: Cells) -> Any:
        """Each image's whole answer, or None if one cell cannot hold it."""
        return self.by_class(table, cells)[:, 0] if len(self.classes) == 1 else None

    def ranking_for(self, cells: Cells) -> Ranking | None:
        return None

    def _wants_labels(self, cells: Cells) -> bool:
        """A sample full of zeros could mean either, and then the metric decides. One with 0.5 in it wants numbers."""
        return metric_names.on_labels(self.fitted["metric"]) and not cells.has_fractions

    def oof(self, records: np.ndarray, targets: Any) -> pd.DataFrame:
        """The truth beside the predictions."""
        raise NotImplementedError


def grades_of(schema: Schema) -> np.ndarray | None:
    """The classes' values, where they are numbers. Otherwise kappa goes by their positions, as older runs do."""
    if not schema.kind.one_class or schema.rules <= SECOND_RULES:
        return None
    if len(schema.classes) < 3 or not naming.are_numbers(schema.classes):
        return None
    values = np.array(schema.classes, np.float64)
    steps = np.diff(values)
    if schema.ordered and (steps < 0).any() and (steps > 0).any():  # the user's order says otherwise
        return None
    return values


def _needs_rows(metric: Metric) -> bool:
    """An optional third parameter is the metric's own affair, unless it is `rows=None`."""
    try:
        parameters = inspect.signature(metric).parameters.values()
    except ValueError:  # a function written in C
        return False
    third = [one for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD][2:3]
    return any(one.default is one.empty or (one.name == "rows" and one.default is None) for one in third)
