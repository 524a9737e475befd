"""The task of several class columns, each with a head of its own."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kitlib.base.errors import UserError
from kitlib.config import Config
from kitlib.data.dataset import NO_CLASS, Dataset, Schema, of_heads
from kitlib.data.tables import listed
from kitlib.tasks import metrics, tuning
from kitlib.tasks.classification import Multiclass, even_weights
from kitlib.tasks.contract import Metric, Sizes, Task
from kitlib.tasks.metrics import Guess


class Heads(Task):
    """The heads' outputs stand side by side. Tables hold `prediction_<column>` and `prob_<column>_<class>`."""

    balances = True

    def __init__(self, schema: Schema, config: Config, fitted: dict[str, Any], metric: Metric | None = None) -> None:
        super().__init__(schema, config, fitted, metric)
        self.heads: dict[str, Multiclass] = {}
        self._spans: dict[str, slice] = {}
        end = 0
        for column, classes, own in zip(schema.targets, schema.heads, fitted["heads"], strict=True):
            alone = Schema("multiclass", schema.id, [column], classes, ordered=schema.ordered, rules=schema.rules)
            self.heads[column] = Multiclass(alone, config, {"metric": fitted["metric"], **own})
            self._spans[column] = slice(end, end := end + len(classes))

    @classmethod
    def fitted_to(cls, data: Dataset, rows: np.ndarray, config: Config) -> dict[str, Any]:
        assert data.targets is not None
        heads = []
        for column, classes in zip(data.targets[rows].T, data.schema.heads, strict=True):
            counts = np.bincount(column[column != NO_CLASS], minlength=len(classes))
            heads.append({"weights": even_weights(counts).tolist()} if config.balance == "weights" else {})
        return super().fitted_to(data, rows, config) | {"heads": heads}

    def to(self, device: torch.device | str) -> Self:
        for head in self.heads.values():
            head.to(device)
        return super().to(device)

    def soft(self, targets: Tensor) -> Tensor:
        """A head whose class is not known gets only zeros."""
        if targets.is_floating_point():
            return targets.float()
        return torch.cat([head.soft(targets[:, at]) for at, head in enumerate(self.heads.values())], dim=1)

    def losses(self, outputs: Any, targets: Tensor) -> Tensor:
        """The mean over the heads that are known. Mixup can leave one known in part."""
        logits, targets = self._checked(outputs), self.soft(targets)
        losses, shares = [], []
        for column, span in self._spans.items():
            shares.append(targets[:, span].sum(1))
            truth = targets[:, span] / shares[-1][:, None].clamp(min=1e-12)
            losses.append(self.heads[column].losses(logits[:, span], truth))
        known = torch.stack(shares)
        return (torch.stack(losses) * known).sum(0) / known.sum(0).clamp(min=1)

    def predictions(self, outputs: Any) -> Tensor:
        logits = self._checked(outputs)
        return torch.cat([logits[:, span].softmax(1) for span in self._spans.values()], dim=1)

    def outputs_for(self, predictions: Tensor) -> Tensor:
        return predictions.clamp(min=1e-30).log()

    def ideal(self, targets: np.ndarray) -> np.ndarray:
        unknown = (targets == NO_CLASS).repeat([head.width for head in self.heads.values()], axis=1)
        return np.where(unknown, np.nan, super().ideal(targets))

    def tuner(self) -> tuning.Tuner | None:
        heads = {column: (self._spans[column], head.tuner()) for column, head in self.heads.items()}
        return tuning.EachHead(heads) if any(tuner for _, tuner in heads.values()) else None

    def sampling_weights(self, targets: Any) -> np.ndarray | None:
        present = of_heads(targets, [head.classes for head in self.heads.values()])
        return super().sampling_weights(np.where(present.any(axis=1, keepdims=True), present, np.nan))

    def table(self, predictions: np.ndarray, mask_sizes: Sizes = None) -> pd.DataFrame:
        chosen = {
            f"prediction_{column}": self.heads[column].table(predictions[:, span])["prediction"]
            for column, span in self._spans.items()
        }
        return pd.DataFrame(chosen).join(pd.DataFrame(predictions, columns=[f"prob_{name}" for name in self.classes]))

    def head_table(self, table: pd.DataFrame, head: str) -> pd.DataFrame:
        """One head's part of `table`, as that head alone would give it."""
        return self.heads[head].table(table.iloc[:, -self.width :].to_numpy()[:, self._spans[head]])

    def truth(self, targets: np.ndarray) -> pd.DataFrame:
        names = {column: np.array([*head.classes, None], object) for column, head in self.heads.items()}
        return pd.DataFrame({f"target_{column}": names[column][targets[:, at]] for at, column in enumerate(names)})

    def oof(self, records: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
        return self.truth(targets).join(self.table(self._predicted(records)))

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        guesses = [self.heads[column]._guess(records[:, span], groups) for column, span in self._spans.items()]
        return Guess(*(np.column_stack(parts) for parts in zip(*guesses, strict=True)))

    def _named_score(self, targets: np.ndarray, guess: Guess) -> float:
        scores = []
        for at, (column, span) in enumerate(self._spans.items()):
            own, known = Guess(guess.labels[:, at], guess.values[:, span], guess.odds[:, span]), targets[:, at] >= 0
            scores.append(self.heads[column]._named_score(targets[known, at], own.part(known)))
        return metrics.defined_mean(scores)

    def _checked(self, outputs: Any) -> Tensor:
        """Also a tensor for each head: in the columns' order, or in a dict under their names."""
        if isinstance(outputs, Mapping) and set(outputs) == set(self.heads):
            outputs = [outputs[column] for column in self.heads]
        if isinstance(outputs, Mapping | tuple | list):
            widths = [head.width for head in self.heads.values()]
            if [getattr(part, "shape", ())[1:] for part in outputs] != [(width,) for width in widths]:
                raise UserError(
                    f"The model's outputs do not fit the heads {listed(self.heads)}, of {listed(widths)} classes.\n"
                    "Return a tensor for each, in that order or under those names, or one of task.outputs columns."
                )
            outputs = torch.cat([part.float() for part in outputs], dim=1)
        return super()._checked(outputs)
