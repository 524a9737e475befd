"""The class above a recipe's task: it calls what the recipe defines, and checks what comes back."""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kitlib.base.errors import UserError, brief
from kitlib.base.report import warn
from kitlib.config import Config
from kitlib.data.dataset import Dataset, Schema
from kitlib.data.split import OwnTargets
from kitlib.tasks import metrics
from kitlib.tasks.contract import Metric, Sizes, Task
from kitlib.tasks.metrics import Guess
from kitlib.tasks.own import hooks
from kitlib.tasks.own.public import Layer

EMBEDDING = 16  # the fewest numbers that are taken for one


def combined(own: type[Task] | None, built_in: type[Task]) -> type[Task]:
    if own is None:
        return built_in
    return type(own.__name__, (Around, own, built_in), {"_own": own, "_kind": built_in})


def defines(own: type[Task] | None, *names: str) -> bool:
    return own is not None and not hooks.members(own).keys().isdisjoint(names)


def own_targets(own: type[Task] | None, config: Config) -> OwnTargets | None:
    """They decide the kind of task, so they are asked of an object that knows only the settings."""

    def targets(table: pd.DataFrame, built_in: Callable[[pd.DataFrame], np.ndarray]) -> Any:
        assert own is not None
        task: Any = object.__new__(own)
        task.config, task._read_targets = config, built_in
        return task.targets(table)

    return targets if defines(own, "targets") else None


class Around(Layer):
    """Where the recipe's metric or answers take its own predictions, validation keeps those as they are: raw."""

    _own: type[Task]
    _kind: type[Task]
    answers: Callable[[np.ndarray], Any]

    def __init__(self, schema: Schema, config: Config, fitted: dict[str, Any], metric: Metric | None = None) -> None:
        own, self._holds = self._own, schema.kind
        if defines(own, "metric"):
            if metric is not None:
                raise UserError(f"The recipe has a metric, and so has {own.__name__}.\nKeep one.")
            metric = self.metric  # type: ignore[assignment]  # the method, until the metric's name hides it
        if schema.kind.masks and defines(own, "answers"):
            raise UserError(f"{own.__name__}.answers cannot take masks.\nDefine submission in a kit.Competition.")
        self._plain = self._kind(schema, config, fitted, metric)
        super().__init__(schema, config, fitted, metric)
        hooks.check_made(own, self, self._plain)
        if defines(own, "higher_is_better") and metric is None:
            raise UserError(f"{own.__name__}.higher_is_better is set, without a metric.\nDefine one, or leave it out.")
        self.higher_is_better = getattr(own, "higher_is_better", self.higher_is_better)
        self._answering, self._predicts = defines(own, "answers"), defines(own, "predictions")
        self._raw = self._predicts and not schema.kind.masks and (self._answering or metric is not None)
        self._in_units = schema.kind.numbers and not self._predicts and defines(own, "losses", "loss")
        self._in_loss = False
        self._tried = False  # whether a validation has shown that the predictions and answers can be used
        outputs = self.outputs() if callable(self.outputs) else self.outputs
        if not isinstance(outputs, int | np.integer) or outputs < 1:
            raise UserError(f"{own.__name__}.outputs is {brief(outputs)}.\nGive the number of the model's outputs.")
        vars(self)["outputs"] = operator.index(outputs)

    @classmethod
    def fitted_to(cls, data: Dataset, rows: np.ndarray, config: Config) -> dict[str, Any]:
        """Where a recipe's own predictions say what the outputs mean, a regression is not standardised."""
        fitted = cls._kind.fitted_to(data, rows, config)
        if data.schema.kind.numbers and defines(cls._own, "predictions"):
            fitted |= {"mean": [0.0] * len(fitted["mean"]), "std": [1.0] * len(fitted["std"])}
        if defines(cls._own, "targets", "answers"):  # the recipe decides what the sample's column gets
            del fitted["columns"]
        return fitted

    def to(self, device: torch.device | str) -> Self:
        self._plain.to(device)
        for name, value in (hooks.members(self._own) | vars(self)).items():
            if isinstance(value, Tensor | torch.nn.Module):
                setattr(self, name, copy.deepcopy(value).to(device))  # the class's own is shared by all folds
        return super().to(device)

    @contextlib.contextmanager
    def _for_loss(self, outputs: Any) -> Iterator[Any]:
        """The outputs as the recipe's loss gets them. One of its losses may call the other with those."""
        nested, self._in_loss = self._in_loss, True
        try:
            yield self._plain.predictions(outputs) if self._in_units and not nested else outputs
        finally:
            self._in_loss = nested

    def losses(self, outputs: Any, targets: Tensor) -> Tensor:
        with self._for_loss(outputs) as given:
            return self._by_row("losses", super().losses(given, targets), targets)

    def loss(self, outputs: Any, targets: Tensor, valid: Tensor | None = None) -> Tensor:
        self._valid = valid
        with self._for_loss(outputs) as given:
            loss = super().loss(given, targets)
        whole = isinstance(loss, Tensor) and loss.ndim == 0
        return loss if whole else self.mean_of_real(self._by_row("loss", loss, targets), valid)

    def validation_losses(self, outputs: Any, targets: Tensor) -> Tensor:
        """Where the recipe gives only a batch's loss, each of its rows gets that."""
        self.training, self._valid = False, None
        try:
            if not defines(self._own, "loss"):
                return self.losses(outputs, targets)
            with self._for_loss(outputs) as given:
                loss = super().loss(given, targets)
        finally:
            self.training = True
        whole = isinstance(loss, Tensor) and loss.ndim == 0
        return self._by_row("loss", loss.expand(len(targets)) if whole else loss, targets)

    def _by_row(self, method: str, losses: Any, targets: Tensor) -> Tensor:
        if not isinstance(losses, Tensor) or losses.shape[:1] != targets.shape[:1]:
            raise UserError(
                f"{type(self).__name__}.{method} returned {_described(losses)}, for {len(targets)} images.\n"
                'Return a loss for each image, as with reduction="none".'
            )
        return losses.float().reshape(len(losses), -1).mean(1)

    def predictions(self, outputs: Any) -> Tensor:
        predictions = super().predictions(outputs)
        if not isinstance(predictions, Tensor) or not predictions.ndim:
            raise UserError(
                f"{type(self).__name__}.predictions returned {_described(predictions)}.\n"
                "Return one tensor, with a row for each image."
            )
        return predictions.float() if self._holds.masks else predictions.float().reshape(len(predictions), -1)

    def record(self, outputs: Any, targets: Tensor) -> Tensor:
        if not self._predicts:
            return super().record(outputs, targets)
        predictions = self.predictions(outputs)
        if self._raw:
            return predictions
        if not self._tried:  # once, because it waits for the device
            self._require_usual(predictions.cpu())
            self._tried = True
        self._plain.rows = self.rows
        return self._plain.record(self._plain.outputs_for(predictions), targets)

    def record_width(self) -> int:
        return self._plain.record_width()  # of raw predictions, only an estimate

    def knows_blank(self) -> bool:
        return not self._raw

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        if (self._raw or self._answering) and not self._tried:
            self._try_out(self._predicted(records))
            self._tried = True
        if not self._raw:
            return super()._guess(records, groups)
        if self.own_metric is None:
            return self._guess_from(records, groups)
        values = records if groups is None else metrics.pool_mean(records, groups)
        values = values.ravel() if values.shape[1] == self.width < len(self.classes) else values  # as a binary task's
        return Guess(values, values, values)

    def _try_out(self, predictions: np.ndarray) -> None:
        """So that a slip shows after one epoch, not after the last."""
        if self._answering:
            self._answers(predictions)
        width, folds = predictions.shape[1], len(self.config.only_folds or range(self.config.folds))
        if folds > 1 and width >= EMBEDDING and width != self.width and (predictions < 0).any():
            warn(
                f"{type(self).__name__}.predictions look like embeddings, and a submission averages those of {folds} "
                "folds.\nEach fold learns a space of its own, so use folds=1, or return probabilities."
            )

    def _predicted(self, records: np.ndarray) -> np.ndarray:
        return records if self._raw else self._plain._predicted(records)

    def records_of(self, predictions: np.ndarray) -> np.ndarray:
        return predictions if self._raw else self._plain.records_of(predictions)

    def table(self, predictions: np.ndarray, mask_sizes: Sizes = None) -> pd.DataFrame:
        """The recipe's answers wait for `answered`, which has all the rows."""
        if self._answering or predictions.shape[1] != self.width:
            return pd.DataFrame(predictions).add_prefix("prediction_")
        return super().table(predictions, mask_sizes)

    def answered(self, table: pd.DataFrame) -> pd.DataFrame:
        if not self._answering:
            return table
        return pd.concat([table.iloc[:, :1], self._answers(table.iloc[:, 1:].to_numpy(np.float32))], axis=1)

    def fills_by_name(self, table: pd.DataFrame) -> bool:
        return self._answering or (self._raw and list(table)[1:] != list(self._plain.table(self._plain.blank())))

    def _answers(self, predictions: np.ndarray) -> pd.DataFrame:
        answers = self.answers(predictions.astype(np.float32))
        if not isinstance(answers, pd.DataFrame | dict) and np.ndim(answers) == 1:
            answers = {"prediction": answers}
        table = pd.DataFrame(answers) if isinstance(answers, pd.DataFrame | dict) else None
        if table is None or len(table) != len(predictions):
            raise UserError(
                f"{type(self).__name__}.answers returned {_described(answers)}, for {len(predictions):,} images.\n"
                "Return a DataFrame or a dict of columns, with a row for each image."
            )
        return table.rename(columns=str).reset_index(drop=True)

    def without_recipe(self) -> Task | None:
        return None if self._raw or self._answering else self._plain

    def oof(self, records: np.ndarray, targets: Any) -> pd.DataFrame:
        if plain := self.without_recipe():
            return plain.oof(records, targets)
        table = (self._answers if self._answering else self.table)(self._predicted(records))
        names = [name if name.startswith(("prediction", "prob_")) else f"prediction_{name}" for name in table.columns]
        return pd.concat([self._plain.truth(targets), table.set_axis(names, axis=1)], axis=1)


def _described(value: Any) -> str:
    return f"the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
