"""Tasks whose answer is one class, or several labels."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from kitlib.config import Config
from kitlib.data.dataset import Dataset, likeliest
from kitlib.data.label_sets import LabelSets, take
from kitlib.metric_names import F_BETA, parse
from kitlib.tasks import many_labels, metrics, tuning
from kitlib.tasks.answers import labels as label_answers
from kitlib.tasks.answers.cells import Cells, Ranking
from kitlib.tasks.contract import Sizes, Task
from kitlib.tasks.metrics import Guess

LIKELIEST = 5


def even_weights(counts: np.ndarray) -> np.ndarray:
    """Weights under which each alternative gets the same share of the loss, and whose mean is 1."""
    met = counts > 0
    return np.where(met, counts.sum(axis=0) / np.maximum(met.sum(axis=0), 1) / np.maximum(counts, 1), 1)


class Classification(Task):
    """Tables hold `prediction`, the class by name, and a `prob_<class>` for each output."""

    balances = True

    @classmethod
    def fitted_to(cls, data: Dataset, rows: np.ndarray, config: Config) -> dict[str, Any]:
        assert data.targets is not None
        targets = take(data.targets, rows)
        fitted = super().fitted_to(data, rows, config) | cls._learned(data, targets, config)
        if config.balance == "weights":
            fitted["weights"] = even_weights(cls._counts(targets, len(data.schema.classes))).tolist()
        return fitted

    @classmethod
    def _learned(cls, data: Dataset, targets: Any, config: Config) -> dict[str, Any]:
        return {}

    @staticmethod
    def _counts(targets: Any, classes: int) -> np.ndarray:
        """The rows of each alternative, along the first axis."""
        raise NotImplementedError

    def table(self, predictions: np.ndarray, mask_sizes: Sizes = None) -> pd.DataFrame:
        if not self.each_class:
            chosen = self._names(self.decide(predictions))
            ranked = {self.ranking.name: self.ranking.cells(predictions, self.classes)} if self.ranking else {}
            return pd.DataFrame({"prediction": chosen, **ranked, "confidence": predictions.max(axis=1)})
        table = pd.DataFrame(predictions, columns=[f"prob_{name}" for name in self.classes[-self.width :]])
        table.insert(0, "prediction", self._names(self.decide(predictions)))
        return table

    def ranking_for(self, cells: Cells) -> Ranking | None:
        return cells.ranking(self.classes, self.ranks)

    def one_cell(self, table: pd.DataFrame, cells: Cells) -> Any:
        if ranking := self.ranking_for(cells):
            return label_answers.ranked(self, table, cells, ranking)
        return self._labels_cell(table, cells)

    def _labels_cell(self, table: pd.DataFrame, cells: Cells) -> Any:
        return label_answers.one_class(self, table, cells)

    def oof(self, records: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
        return self.truth(targets).join(self.table(self._predicted(records)))

    def truth(self, targets: Any) -> pd.DataFrame:
        """Where names do not tell it all, each class's own figure follows, as `true_<class>`."""
        table = pd.DataFrame({"target": self._names(self._hard(targets))})
        if not self.each_class or not self.fitted.keys() & {"soft", "gaps"}:
            return table
        names = [f"true_{name}" for name in self.classes[-self.width :]]
        return table.join(pd.DataFrame(targets.reshape(len(targets), -1), columns=names))

    def _hard(self, targets: Any) -> Any:
        return likeliest(targets)

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        odds = records if groups is None else metrics.pool_odds(records, groups)
        values = metrics.sigmoid(odds)
        return Guess(self.decide(values), values, odds)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)

    def _names(self, labels: np.ndarray) -> Any:
        return np.array(self.classes, dtype=object)[labels]


class Multilabel(Classification):
    @classmethod
    def _learned(cls, data: Dataset, targets: Any, config: Config) -> dict[str, Any]:
        labelled = targets.sizes() if isinstance(targets, LabelSets) else (targets >= 0.5).any(axis=1)
        learned: dict[str, Any] = {"never_empty": bool(labelled.all())}
        if isinstance(data.targets, LabelSets) and many_labels.applies(data, config):
            learned["most_labels"] = int(data.targets.sizes().max())
        return learned

    @staticmethod
    def _counts(targets: Any, classes: int) -> np.ndarray:
        if isinstance(targets, LabelSets):
            positives, known = targets.counts().astype(np.float64), len(targets)
        else:
            targets = targets.reshape(len(targets), -1)
            positives, known = np.nansum(targets, axis=0, dtype=np.float64), (~np.isnan(targets)).sum(axis=0)
        return np.stack([known - positives, positives])

    def stored_targets(self, targets: Any) -> Any:
        hard = isinstance(targets, np.ndarray) and targets.ndim == 2 and not self.fitted.keys() & {"soft", "gaps"}
        return LabelSets.of_table(targets) if hard else targets

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = self._checked(outputs)
        return self._mean_loss(lambda known: self._label_losses(logits, known), self.soft(targets))

    def _label_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        smoothed = targets * (1 - self.smoothing) + self.smoothing / 2
        losses = functional.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
        if "weights" in self.constants:
            negative, positive = self.constants["weights"]
            losses = losses * (negative + (positive - negative) * targets)
        return losses

    def _hard(self, targets: Any) -> Any:
        return targets

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs).sigmoid()

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        chosen = probabilities > 0.5
        if self.fitted.get("never_empty"):
            chosen[np.arange(len(chosen)), probabilities.argmax(axis=1)] = True
        return chosen

    def tuner(self) -> tuning.Tuner | None:
        metric = parse(self.fitted["metric"])
        two_sided = self.width < len(self.classes)
        return tuning.Thresholds(metric, two_sided) if metric.family in (F_BETA, "kappa") else None

    def by_class(self, table: pd.DataFrame, cells: Cells) -> np.ndarray:
        chances = super().by_class(table, cells)
        return self.decide(chances).astype(np.int64) if self._wants_labels(cells) else chances

    def ranking_for(self, cells: Cells) -> Ranking | None:
        """Without a metric of ranks, several labels in a cell are just those that apply."""
        return super().ranking_for(cells) if self.ranks else None

    def _labels_cell(self, table: pd.DataFrame, cells: Cells) -> Any:
        if len(self.classes) == 1 and not self.separator:
            return self.by_class(table, cells)[:, 0]
        return label_answers.several(self, table, cells)

    def _names(self, labels: np.ndarray | LabelSets) -> Any:
        names = np.array(self.classes, dtype=object)
        rows = labels.lists() if isinstance(labels, LabelSets) else labels >= 0.5
        return [(self.separator or "|").join(names[row]) for row in rows]


class ManyLabels(Multilabel):
    """A record is what `many_labels` keeps. Tables hold the labels that are predicted, with `confidence`."""

    each_class = False

    @property
    def _keeper(self) -> many_labels.Keeper:
        return many_labels.Keeper(self.width, self.fitted["most_labels"])

    def record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._keeper.record(self._checked(outputs), self.soft(targets))

    def predictions_of(self, records: np.ndarray) -> None:
        return None

    def score(self, records: np.ndarray, targets: Any, groups: np.ndarray | None = None) -> float:
        if not len(records) or not np.isfinite(records).all():
            return math.nan
        return self._keeper.score(self.metric, records, targets, self.fitted["never_empty"])

    def oof(self, records: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
        kept = self._keeper.parts(records)
        chosen = self._names(self._keeper.decided(kept, self.fitted["never_empty"]))
        confidence = metrics.sigmoid(kept.likeliest_odds[:, 0])
        return pd.DataFrame({"target": self._names(targets), "prediction": chosen, "confidence": confidence})


class Binary(Multilabel):
    """One logit, for the second class."""

    @classmethod
    def _learned(cls, data: Dataset, targets: Any, config: Config) -> dict[str, Any]:
        return {}

    @property
    def width(self) -> int:
        return 1

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        return Guess(*(part.ravel() for part in super()._guess(records, groups)))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities.ravel() > 0.5).astype(np.int64)

    def by_class(self, table: pd.DataFrame, cells: Cells) -> np.ndarray:
        second = Classification.by_class(self, table, cells)
        return np.hstack([1 - second, second])

    def ranking_for(self, cells: Cells) -> Ranking | None:
        return Classification.ranking_for(self, cells)

    def _labels_cell(self, table: pd.DataFrame, cells: Cells) -> Any:
        return label_answers.yes_or_no(self, table, cells, self._wants_labels(cells))

    def _names(self, labels: Any) -> Any:
        return Classification._names(self, labels)

    def _hard(self, targets: Any) -> Any:
        return likeliest(targets)


class Multiclass(Classification):
    @classmethod
    def _learned(cls, data: Dataset, targets: Any, config: Config) -> dict[str, Any]:
        count = 0 if config.metric else label_answers.ranks_in_sample(config.sample or data.sample, data.schema)
        return {"metric": f"map@{count}"} if count else {}

    @staticmethod
    def _counts(targets: Any, classes: int) -> np.ndarray:
        return np.bincount(targets, minlength=classes) if targets.ndim == 1 else targets.sum(axis=0, dtype=np.float64)

    def sampling_weights(self, targets: Any) -> np.ndarray | None:
        return super().sampling_weights(likeliest(targets))

    def pool_targets(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return super().pool_targets(targets, groups) if targets.ndim == 1 else metrics.pool_mean(targets, groups)

    def soft(self, targets: Tensor) -> Tensor:
        if targets.ndim == 1:
            targets = targets[:, None] == torch.arange(self.width, device=targets.device)
        return targets.float()

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = self.soft(targets)
        smoothed = targets * (1 - self.smoothing) + self.smoothing / self.width
        losses = -(self._checked(outputs).log_softmax(1) * smoothed).sum(1)
        return losses * (targets * self.constants["weights"]).sum(1) if "weights" in self.constants else losses

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs).softmax(1)

    def outputs_for(self, predictions: Tensor) -> Tensor:
        return predictions.clamp(min=1e-30).log()

    def tuner(self) -> tuning.Tuner | None:
        metric = parse(self.fitted["metric"])
        if metric.family == "kappa" and 1 < self.width <= tuning.MOST_GRADES:
            return tuning.Grades(np.arange(self.width) if self.grades is None else self.grades)
        by_class = metric.family == F_BETA and metric.average in (None, "macro")  # the others are the accuracy
        return tuning.ClassThresholds(metric) if by_class else None

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        return super()._guess(metrics.odds_against_the_rest(records), groups)


class ManyClasses(Multiclass):
    """A record is the likeliest classes and then their probabilities. Tables hold the first, with `confidence`."""

    each_class = False

    @property
    def _kept(self) -> int:
        return min(max(LIKELIEST, self.ranks), self.width)

    def record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        probabilities, classes = self.predictions(outputs).topk(self._kept)
        return torch.cat([classes.float(), probabilities], dim=1)

    def predictions_of(self, records: np.ndarray) -> None:
        return None

    def oof(self, records: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
        chosen = self._names(records[:, 0].astype(np.int64))
        table = pd.DataFrame({"prediction": chosen, "confidence": records[:, self._kept]})
        return self.truth(targets).join(table)

    def _score(self, records: np.ndarray, targets: Any, groups: np.ndarray | None) -> float:
        if not self.ranks:
            return super()._score(records, likeliest(targets), groups)
        hits = self._ranked(records, groups)[:, : self.ranks] == likeliest(targets)[:, None]
        return metrics.average_precision(hits)

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        values = records[:, self._kept :]
        return Guess(self._ranked(records, groups)[:, 0], values, values)

    def _ranked(self, records: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        classes, values = records[:, : self._kept].astype(np.int64), records[:, self._kept :]
        if groups is None:
            return classes
        from scipy.sparse import csr_array  # sums the entries that share a group and a class

        sums = csr_array((values.ravel(), (groups.repeat(self._kept), classes.ravel())))
        by_chance = sums.indices[np.lexsort((-sums.data, sums.tocoo().row))]
        return by_chance[sums.indptr[:-1, None] + np.arange(self._kept)]
