"""`kit.Task`: the hooks that a task defines, and how training and prediction call them.

The built-in tasks are subclasses that define the hooks. A recipe's subclass is put on top of the one that the data
calls for (`kinds.make_task`), so that `super()` reaches it.

Three forms of a model's result occur. *Outputs* are what it returns. *Predictions* are probabilities or values, which
can be averaged. A *record* is what validation keeps of an image: usually its logits, which lose nothing to rounding.
"""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kitlib import metric_names
from kitlib.base.errors import UserError
from kitlib.config import Config
from kitlib.data.image_table import ImageTable
from kitlib.data.meta import encode_meta, meta_width
from kitlib.data.schema import Schema
from kitlib.tasks import metrics
from kitlib.tasks.metrics import Guess

HOOKS = ("targets", "outputs", "losses", "loss", "predictions", "metric", "higher_is_better", "answers")
Metric = Callable[..., float]  # of the targets, the predictions and perhaps the table's rows
Sizes = Sequence[tuple[int, int]] | None


def own_members(kind: type | None) -> dict[str, Any]:
    """What a recipe's classes define, as against kitlib's own."""
    members: dict[str, Any] = {}
    for base in reversed(kind.__mro__[:-1] if kind else ()):
        if not base.__module__.startswith("kitlib."):
            members |= {name: value for name, value in vars(base).items() if not name.startswith("__")}
    return members


class Task:
    """Your own targets, loss, predictions, metric or answers: subclass it once in the recipe, under any name.

    A method that is left out is the built-in one for the data, which super() reaches too. The class may also set
    `outputs`, the width of the default model's last layer, and `higher_is_better = False` beside a metric.
    Methods may read self.classes, self.config, self.training and self.soft(targets). docs/recipes.md has more.

    Example:
        class Focal(kit.Task):
            def losses(self, outputs, targets):
                cross_entropy = super().losses(outputs, targets)
                return (1 - torch.exp(-cross_entropy)) ** 2 * cross_entropy
    """

    training = True  # in a loss, whether it is taken for a step or for validation
    each_class = True  # whether `table` has a column for each class
    heads: Mapping[str, "Task"] = {}
    rows: pd.DataFrame | None = None  # those that are being scored, for a recipe's metric that asks for them
    _valid: Tensor | None = None  # of the batch whose loss is being taken
    _tried = False  # whether a validation has shown that the recipe's predictions can be scored
    _read_targets: Callable[[pd.DataFrame], np.ndarray]

    def __init__(self, schema: Schema, config: Config, fitted: dict[str, Any], metric: Metric | None = None) -> None:
        """`fitted` is what `kinds.fit_task` learned from the training rows, and `metric` the recipe's function."""
        self.schema, self.config, self.fitted = schema, config, fitted
        self.name, self.classes = str(schema.task), list(schema.classes)
        self.smoothing = config.label_smoothing
        self.meta_features = meta_width(fitted["meta"]) if "meta" in fitted else 0
        self.constants = {key: torch.tensor(fitted[key]) for key in ("weights", "mean", "std") if key in fitted}
        self.ranks = metric_names.parse(fitted["metric"]).k  # how many ranked labels the metric scores

        self.own_hooks = own_members(type(self)).keys() & HOOKS
        self.own_metric: Metric | None = self.metric if "metric" in self.own_hooks else metric
        self.metric_name: str = fitted["metric"]
        higher_is_better = self.metric_name not in metric_names.LOWER_IS_BETTER
        if self.own_metric is not None:
            self.metric_name = getattr(self.own_metric, "__name__", "metric")
            higher_is_better = getattr(self.own_metric, "higher_is_better", True)
        if "higher_is_better" not in self.own_hooks:
            self.higher_is_better = higher_is_better
        # Predictions that only the recipe's metric or answers understand, such as embeddings, are their own records.
        read_by_recipe = "answers" in self.own_hooks or self.own_metric is not None
        self._raw = "predictions" in self.own_hooks and read_by_recipe and not schema.kind.masks

    # The hooks. Work on tensors keeps static shapes and reads nothing back from the device, as XLA needs.

    def targets(self, table: pd.DataFrame) -> Any:
        """The numbers to learn, a row for each row. Their type and shape tell the task, unless `task` is set.

        table: the training table, with numbers as numbers, and the id and codes such as 001 as text

        Example: def targets(self, table): return table["grade"] >= 2
        """
        return self._read_targets(table)

    @cached_property
    def outputs(self) -> int:
        """How many outputs the model needs."""
        return self.width

    def losses(self, outputs: Any, targets: Tensor) -> Tensor:
        """A loss for each image.

        outputs: whatever the model returned
        targets: the batch's, as they were read or as mixup blended them; self.soft(targets) evens that out

        Example: def losses(self, outputs, targets): return (outputs - self.soft(targets)).abs()
        """
        raise NotImplementedError

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """One number, for a loss that needs the whole batch. Built in, it is the mean of `losses`.

        outputs: whatever the model returned
        targets: the batch's, as in `losses`

        Example: def loss(self, outputs, targets): return super().loss(outputs, targets) + outputs.mean() ** 2
        """
        return _mean_of_real(self._by_row("losses", self.losses(outputs, targets), targets), self._valid)

    def predictions(self, outputs: Any) -> Tensor:
        """One tensor with a row for each image, to be averaged over folds and views. Built in: probabilities or values.

        outputs: whatever the model returned

        Example: def predictions(self, outputs): return super().predictions(outputs["logits"])
        """
        raise NotImplementedError

    def metric(self, targets: np.ndarray, predictions: np.ndarray) -> float:
        """The score of a whole fold. With a third parameter, `rows`, it also gets those rows of the table.

        targets: the fold's, as a NumPy array
        predictions: the fold's, as a NumPy array

        Example: def metric(self, targets, predictions): return np.mean(predictions.argmax(1) == targets)
        """
        return self._named_score(targets, self._guess_from(predictions.reshape(len(predictions), -1), None))

    def answers(self, predictions: np.ndarray) -> Any:
        """A DataFrame or a dict of columns, which fill the sample submission's columns of the same names.

        predictions: those of a whole fold or of all test images, as a NumPy array

        Example: def answers(self, predictions): return {"label": np.where(predictions[:, 0] > 0.3, "sick", "well")}
        """
        raise NotImplementedError

    # What else a built-in task may define.

    @classmethod
    def fitted_to(cls, data: ImageTable, rows: np.ndarray, config: Config) -> dict[str, Any]:
        """What this kind of task needs to know of the training `rows`, as JSON."""
        return {}

    @property
    def width(self) -> int:
        """The numbers in one image's prediction, or in one pixel's."""
        return len(self.classes)

    def soft(self, targets: Tensor) -> Tensor:
        """Targets as floats in the shape of the outputs, so that they can be blended."""
        return targets.float().reshape(len(targets), self.width)

    def ideal(self, targets: np.ndarray) -> np.ndarray:
        """The predictions that would be just right, with NaN where that is not known."""
        return self.soft(torch.tensor(targets)).numpy()

    def blank(self) -> np.ndarray:
        """A prediction of nothing, as a batch of one."""
        return np.zeros((1, self.width), np.float32)

    def outputs_for(self, predictions: Tensor) -> Tensor:
        """The inverse of the built-in `predictions`."""
        return predictions.double().logit(1e-15)

    def sampling_weights(self, targets: Any) -> np.ndarray | None:
        """With balance="sampling", how likely each row is to be drawn."""
        return None

    def pool_targets(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return metrics.pool(targets, groups, np.fmax)  # a patient with one positive image is positive

    def stored_targets(self, targets: Any) -> Any:
        """The targets in the smallest form that gives the same scores and tables."""
        return targets

    def _truth_table(self, targets: Any) -> pd.DataFrame:
        """The targets as the out-of-fold table shows them."""
        return pd.DataFrame()

    def _record_table(self, records: np.ndarray) -> pd.DataFrame:
        return self.answers(cast(np.ndarray, self.predictions_of(records)))

    def _loss_input(self, outputs: Any) -> Any:
        return outputs

    def _record(self, outputs: Any, targets: Tensor) -> Tensor:
        return self._checked(outputs)

    def _records_from(self, predictions: np.ndarray) -> np.ndarray:
        return self.outputs_for(torch.tensor(predictions)).numpy()

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        raise NotImplementedError

    def _named_score(self, targets: np.ndarray, guess: Guess) -> float:
        return metrics.compute(self.fitted["metric"], targets, guess)

    def _checked(self, outputs: Any) -> Tensor:
        """Outputs in fp32. A wrong shape is refused, because it would broadcast into a loss that means nothing."""
        if isinstance(outputs, Tensor) and outputs.ndim == 1:
            outputs = outputs[:, None]
        each, dimensions = ("pixel", 4) if self.schema.kind.masks else ("image", 2)
        if not isinstance(outputs, Tensor) or outputs.ndim != dimensions or outputs.shape[1] != self.width:
            raise UserError(
                f"The model returned {_described(outputs)}, and this {self.name} task needs one tensor with "
                f"{self.width} for each {each}.\nLet the recipe's forward return the logits alone, task.outputs of "
                "them, or define both losses and predictions in a subclass of kit.Task (docs/recipes.md)."
            )
        return outputs.float()

    def _mean_of_known(self, loss: Callable[[Tensor], Tensor], targets: Tensor) -> Tensor:
        """For each row, the mean of `loss(targets)` over the columns whose target is known."""
        if "gaps" not in self.fitted:
            return loss(targets).mean(1)
        known = ~targets.isnan()
        losses = loss(torch.where(known, targets, 0.0))
        return torch.where(known, losses, 0.0).sum(1) / known.sum(1).clamp(min=1)

    # What training calls. These call the hooks, and check what comes back.

    def to(self, device: torch.device | str) -> Self:
        self.constants = {key: value.to(device) for key, value in self.constants.items()}
        for name, value in (own_members(type(self)) | vars(self)).items():
            if isinstance(value, Tensor | torch.nn.Module):
                setattr(self, name, copy.deepcopy(value).to(device))  # the class's own is shared by all folds
        for head in self.heads.values():
            head.to(device)
        return self

    def meta(self, table: pd.DataFrame) -> np.ndarray | None:
        return encode_meta(self.fitted["meta"], table) if "meta" in self.fitted else None

    def step_loss(self, outputs: Any, targets: Tensor, valid: Tensor | None = None) -> Tensor:
        """`valid` is 0 on the rows that only fill a batch, which may be given in several views."""
        self._valid = valid
        try:
            loss = self.loss(self._loss_input(outputs), targets)
        finally:
            self._valid = None
        return loss if _is_number(loss) else _mean_of_real(self._by_row("loss", loss, targets), valid)

    def validation_losses(self, outputs: Any, targets: Tensor) -> Tensor:
        """Where the recipe gives only a batch's loss, each of its rows gets that."""
        hook = "loss" if "loss" in self.own_hooks else "losses"
        self.training = False
        try:
            losses = getattr(self, hook)(self._loss_input(outputs), targets)
        finally:
            self.training = True
        if hook == "loss" and _is_number(losses):
            losses = losses.expand(len(targets))
        return self._by_row(hook, losses, targets)

    def record(self, outputs: Any, targets: Tensor) -> Tensor:
        if "predictions" not in self.own_hooks:
            return self._record(outputs, targets)
        predictions = self.checked_predictions(outputs)
        if self._raw:
            return predictions
        if not self._tried:  # once, because it waits for the device
            self._require_usual(predictions.cpu())
            self._tried = True
        return self._record(self.outputs_for(predictions), targets)

    def record_width(self) -> int:
        """Of a recipe's own predictions, only an estimate."""
        one_row = torch.zeros(1, self.width)
        return self._record(one_row, one_row).shape[1]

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
        if groups is not None:
            groups = np.unique(groups, return_inverse=True)[1]
            if targets is not None:
                targets = self.pool_targets(targets[:], groups)
        return self._score(records, targets, groups)

    def _score(self, records: np.ndarray, targets: Any, groups: np.ndarray | None) -> float:
        records, targets = records.astype(np.float64), targets[:]  # indexing makes LabelSets a dense table
        if self.own_metric is None:
            guess = self._guess_from(records, groups) if self._raw else self._guess(records, groups)
            return self._named_score(targets, guess)
        values = metrics.pool_mean(records, groups) if self._raw else self._guess(records, groups).values
        if values.shape[1:] == (1,) and self.width < len(self.classes):  # flat, as a binary task's are
            values = values.ravel()
        firsts = slice(None) if groups is None else np.unique(groups, return_index=True)[1]
        return self._own_score(targets, values, firsts)

    def _own_score(self, targets: Any, predictions: np.ndarray, rows: Any) -> float:
        assert self.own_metric is not None
        more = [] if self.rows is None else [self.rows.iloc[rows].reset_index(drop=True)]
        return float(self.own_metric(targets, predictions, *more))

    def _guess_from(self, predictions: np.ndarray, groups: np.ndarray | None) -> Guess:
        self._require_usual(torch.tensor(predictions))
        return self._guess(self._records_from(predictions.astype(np.float64)), groups)

    def _require_usual(self, predictions: Tensor) -> None:
        outside = not self.schema.kind.numbers and ((predictions < -1e-3) | (predictions > 1 + 1e-3)).any()
        if predictions.shape[1] != self.width or outside:
            raise UserError(
                f"The built-in metric cannot score what {type(self).__name__}.predictions returns.\n"
                f"Return {self.width} probabilities or values for each image, or define metric and answers too."
            )

    def _by_row(self, hook: str, losses: Any, targets: Tensor) -> Tensor:
        if not isinstance(losses, Tensor) or losses.shape[:1] != targets.shape[:1]:
            raise UserError(
                f"{type(self).__name__}.{hook} returned {_described(losses)}, for {len(targets)} images.\n"
                'Return a loss for each image, as with reduction="none".'
            )
        return losses.float() if losses.ndim == 1 else losses.float().flatten(1).mean(1)

    # What prediction and blending call.

    def checked_predictions(self, outputs: Any) -> Tensor:
        predictions = self.predictions(outputs).float()
        return predictions if self.schema.kind.masks else predictions.reshape(len(predictions), -1)

    def predictions_of(self, records: np.ndarray) -> np.ndarray | None:
        """The predictions that these records were made of, or None where a record keeps less, as of a mask."""
        if self._raw:
            return records
        return self._guess(records.astype(np.float64), None).values.reshape(records.shape)

    def records_of(self, predictions: np.ndarray) -> np.ndarray:
        """The inverse of `predictions_of`, so that averaged predictions can be scored too."""
        return predictions if self._raw else self._records_from(predictions)

    def table(self, predictions: np.ndarray, mask_sizes: Sizes = None) -> pd.DataFrame:
        """Some images' predictions, a row each. The recipe's answers wait for `answered`, which has all the rows."""
        if "answers" in self.own_hooks or predictions.shape[1] != self.width:
            return pd.DataFrame(predictions).add_prefix("prediction_")
        return self.answers(predictions)

    def answered(self, table: pd.DataFrame) -> pd.DataFrame:
        """From the ids and `table` of all test images to the ids and their answers."""
        if "answers" not in self.own_hooks:
            return table
        return pd.concat([table.iloc[:, :1], self._own_answers(table.iloc[:, 1:].to_numpy())], axis=1)

    def knows_blank(self) -> bool:
        """Whether the shape of a prediction is known without a model."""
        return not self._raw

    def without_recipe(self) -> "Task | None":
        """A built-in task that reads the records and answers as this one does, if there is one."""
        if self._raw or "answers" in self.own_hooks:
            return None
        built_in = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("kitlib."))
        if built_in is type(self):
            return self
        plain = built_in(self.schema, self.config, self.fitted, self.own_metric)
        plain.higher_is_better = self.higher_is_better
        return plain

    def _own_answers(self, predictions: Any) -> pd.DataFrame:
        answers = self.answers(predictions.astype(np.float32))
        table = pd.DataFrame(answers if isinstance(answers, pd.DataFrame | dict) else {"prediction": answers})
        if len(table) != len(predictions):
            raise UserError(f"{type(self).__name__}.answers has {len(table):,} rows.\nReturn a row for each image.")
        return table.rename(columns=str).reset_index(drop=True)


def oof_table(task: Task, records: np.ndarray, targets: Any = None) -> pd.DataFrame:
    """A fold's out-of-fold table: the truth beside the predictions."""
    built_in = task.without_recipe()
    if built_in:
        answers = built_in._record_table(records)
    else:
        tabulate: Callable[[Any], pd.DataFrame] = task._own_answers if "answers" in task.own_hooks else task.table
        answers = tabulate(task.predictions_of(records))
        # A recipe's column may have the name of another in this table, such as `target`.
        answers.columns = [
            name if name.startswith(("prediction", "prob_")) else f"prediction_{name}" for name in answers
        ]
    return pd.concat([task._truth_table(targets), answers], axis=1)


def _mean_of_real(losses: Tensor, valid: Tensor | None) -> Tensor:
    if valid is None or len(losses) % len(valid):  # other rows than the batch's; padding only repeats real ones
        return losses.mean()
    valid = valid.repeat(len(losses) // len(valid))
    return (losses * valid).sum() / valid.sum().clamp(min=1)


def _is_number(loss: Any) -> bool:
    return isinstance(loss, Tensor) and loss.ndim == 0


def _needs_rows(metric: Metric) -> bool:
    """An optional third parameter is the metric's own affair, unless it is `rows`."""
    third = [one for one in inspect.signature(metric).parameters.values() if one.kind <= one.POSITIONAL_OR_KEYWORD][2:3]
    return any(one.default is one.empty or one.name == "rows" for one in third)


def _described(value: Any) -> str:
    return f"the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
