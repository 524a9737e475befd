"""The five tasks, and what they learn from a fold's training rows."""

import math
from typing import Any

import cv2
import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from kitlib.base.errors import UserError
from kitlib.config import Config
from kitlib.feed.dataset import Dataset, Schema
from kitlib.feed.label_sets import LabelSets, take
from kitlib.readers.formats.rle import encode
from kitlib.readers.meta import fit_meta
from kitlib.tasks import many_labels, metrics
from kitlib.tasks.contract import Metric, Sizes, Task
from kitlib.tasks.metrics import Guess

MANY_CLASSES = 300  # above this, an image's record holds only its likeliest classes
LIKELIEST = 5


def fit_task(data: Dataset, train_rows: np.ndarray, config: Config) -> dict[str, Any]:
    """What a task needs to know of the training rows, as JSON. Validation rows never enter it."""
    kind = str(data.schema.task)
    fitted: dict[str, Any] = {"metric": metrics.choose(kind, config.metric)}
    if config.balance != "none" and kind in ("regression", "segmentation"):
        raise UserError(f"balance={config.balance!r} needs a class for each image, and this is {kind}.\nLeave it out.")
    if config.meta:
        fitted["meta"] = fit_meta(data.table.iloc[train_rows], list(config.meta))
    if data.targets is None:
        return fitted
    targets = take(data.targets, train_rows)
    if kind == "regression":
        values = targets.astype(np.float64)
        fitted.update(mean=values.mean(0).tolist(), std=np.where(values.std(0) > 0, values.std(0), 1).tolist())
        fitted.update(low=values.min(0).tolist(), high=values.max(0).tolist())
    if kind == "multilabel":
        labelled = targets.sizes() if isinstance(targets, LabelSets) else (targets >= 0.5).any(axis=1)
        fitted["never_empty"] = bool(labelled.all())
    if isinstance(data.targets, LabelSets) and many_labels.applies(data, config):
        fitted["most_labels"] = int(data.targets.sizes().max())
    if config.balance == "weights":  # each class gets the same share of the loss, and the mean weight is 1
        if kind == "multiclass":
            counts = np.bincount(targets, minlength=len(data.schema.classes))
        else:
            if isinstance(targets, LabelSets):
                positives = targets.counts().astype(np.float64)
            else:
                positives = targets.reshape(len(targets), -1).sum(axis=0, dtype=np.float64)
            counts = np.stack([len(targets) - positives, positives])
        fitted["weights"] = np.where(counts > 0, len(targets) / (counts > 0).sum(0) / np.maximum(counts, 1), 1).tolist()
    return fitted


def make_task(schema: Schema, config: Config, fitted: dict[str, Any], metric: Metric | None = None) -> Task:
    many = len(schema.classes) > MANY_CLASSES and metric is None and fitted["metric"] in metrics.ON_LABELS
    kinds: dict[str | None, type[Task]] = {
        "binary": Binary,
        "multiclass": ManyClasses if many else Multiclass,
        "multilabel": ManyLabels if "most_labels" in fitted and metric is None else Multilabel,
        "regression": Regression,
        "segmentation": Segmentation,
    }
    return kinds[schema.task](schema, config, fitted, metric)


class Classification(Task):
    """Tables hold `prediction`, the class by name, and a `prob_<class>` for each output."""

    each_class = True  # otherwise only the highest probability, as `confidence`

    def table(self, predictions: np.ndarray, mask_sizes: Sizes = None) -> pd.DataFrame:
        if not self.each_class:
            chosen = self._names(self.decide(predictions))
            return pd.DataFrame({"prediction": chosen, "confidence": predictions.max(axis=1)})
        table = pd.DataFrame(predictions, columns=[f"prob_{name}" for name in self.classes[-self.outputs :]])
        table.insert(0, "prediction", self._names(self.decide(predictions)))
        return table

    def oof(self, records: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
        table = self.table(self._guess(records.astype(np.float64), None).values.reshape(records.shape))
        table.insert(0, "target", self._names(targets))
        return table

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        odds = records if groups is None else metrics.pool_odds(records, groups)
        values = metrics.sigmoid(odds)
        return Guess(self.decide(values), values, odds)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)

    def _names(self, labels: np.ndarray) -> Any:
        return np.array(self.classes, dtype=object)[labels]


class Multilabel(Classification):
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = self.soft(targets)
        losses = _cross_entropy(self._checked(outputs), targets * (1 - self.smoothing) + self.smoothing / 2)
        if "weights" in self.constants:
            negative, positive = self.constants["weights"]
            losses = losses * (negative + (positive - negative) * targets)
        return losses.mean(1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs).sigmoid()

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        chosen = probabilities > 0.5
        if self.fitted.get("never_empty"):
            chosen[np.arange(len(chosen)), probabilities.argmax(axis=1)] = True
        return chosen

    def _names(self, labels: np.ndarray | LabelSets) -> Any:
        names = np.array(self.classes, dtype=object)
        rows = labels.lists() if isinstance(labels, LabelSets) else labels >= 0.5
        return [(self.separator or "|").join(names[row]) for row in rows]


class ManyLabels(Multilabel):
    """A record is what `many_labels` keeps. Tables hold the labels that are predicted, with `confidence`."""

    each_class = False

    @property
    def _keeper(self) -> many_labels.Keeper:
        return many_labels.Keeper(self.outputs, self.fitted["most_labels"])

    def record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._keeper.record(self._checked(outputs), self.soft(targets))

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

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        return Guess(*(part.ravel() for part in super()._guess(records, groups)))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities.ravel() > 0.5).astype(np.int64)

    def _names(self, labels: Any) -> Any:
        return Classification._names(self, labels)


class Multiclass(Classification):
    def soft(self, targets: Tensor) -> Tensor:
        if targets.ndim == 1:
            targets = targets[:, None] == torch.arange(self.outputs, device=targets.device)
        return targets.float()

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = self.soft(targets)
        smoothed = targets * (1 - self.smoothing) + self.smoothing / self.outputs
        losses = -(self._checked(outputs).log_softmax(1) * smoothed).sum(1)
        return losses * (targets * self.constants["weights"]).sum(1) if "weights" in self.constants else losses

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs).softmax(1)

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        return super()._guess(metrics.odds_against_the_rest(records), groups)


class ManyClasses(Multiclass):
    """A record is the likeliest classes and then their probabilities. Tables hold the first, with `confidence`."""

    each_class = False

    def record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        probabilities, classes = self.predictions(outputs).topk(LIKELIEST)
        return torch.cat([classes.float(), probabilities], dim=1)

    def oof(self, records: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
        chosen = self._names(records[:, 0].astype(np.int64))
        return pd.DataFrame({"target": self._names(targets), "prediction": chosen, "confidence": records[:, LIKELIEST]})

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        classes, values = records[:, :LIKELIEST].astype(np.int64), records[:, LIKELIEST:]
        if groups is None:
            return Guess(classes[:, 0], values, values)
        from scipy.sparse import csr_array  # sums the entries that share a group and a class

        sums = csr_array((values.ravel(), (groups.repeat(LIKELIEST), classes.ravel())))
        return Guess(np.ravel(sums.argmax(axis=1)), values, values)


class Regression(Task):
    """The model learns standardised targets; everything that leaves the task is in the targets' own units."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        standardised = (self.soft(targets) - self.constants["mean"]) / self.constants["std"]
        return (self._checked(outputs) - standardised).square().mean(1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs) * self.constants["std"] + self.constants["mean"]

    def record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.predictions(outputs)

    def decide(self, values: np.ndarray) -> np.ndarray:
        """Whole numbers within the range of the training targets."""
        return np.rint(values.clip(self.fitted["low"], self.fitted["high"])).astype(np.int64)

    def table(self, predictions: np.ndarray, mask_sizes: Sizes = None) -> pd.DataFrame:
        return self._columns("prediction", predictions)

    def oof(self, records: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
        return self._columns("target", targets).join(self.table(records))

    def _columns(self, word: str, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, columns=[f"{word}_{name}" if self.outputs > 1 else word for name in self.classes])

    def _pool_targets(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return metrics.pool_mean(targets, groups)

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        values = records if groups is None else metrics.pool_mean(records, groups)
        return Guess(self.decide(values), values, values)


class Segmentation(Task):
    """A mask for each class; they may overlap. A record is the image's score for each class."""

    def soft(self, targets: Tensor) -> Tensor:
        return targets.float()

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits, targets = self._checked(outputs), self.soft(targets)
        if logits.shape != targets.shape:
            raise UserError(
                f"The model's masks have the size {tuple(logits.shape[2:])}, and the images {tuple(targets.shape[2:])}."
                "\nResize them in the recipe's forward, with torch.nn.functional.interpolate."
            )
        dice = _dice(logits.sigmoid(), targets, smooth=1.0)  # keeps a small object from drowning in background
        return _cross_entropy(logits, targets).mean((1, 2, 3)) + 1 - dice.mean(1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs).sigmoid()

    def record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.own_metric is None:
            return _dice((self._checked(outputs) > 0).float(), self.soft(targets), smooth=1e-9)
        # A fold's masks do not fit in memory, so the recipe's metric sees one mask at a time.
        truth, guess = (masks.detach().flatten(0, 1).cpu().numpy() for masks in (targets, self.predictions(outputs)))
        scores = [float(self.own_metric(*pair)) for pair in zip(truth, guess, strict=True)]
        return torch.tensor(scores).reshape(len(targets), -1).to(outputs.device)

    def table(self, predictions: np.ndarray, mask_sizes: Sizes = None) -> pd.DataFrame:
        sizes = mask_sizes or [predictions.shape[2:]] * len(predictions)
        cells = [
            [encode((cv2.resize(mask, (width, height)) > 0.5).view(np.uint8)) for mask in masks]
            for masks, (height, width) in zip(predictions, sizes, strict=True)
        ]
        return pd.DataFrame(cells, columns=[f"rle_{name}" for name in self.classes])

    def oof(self, records: np.ndarray, targets: None = None) -> pd.DataFrame:
        return pd.DataFrame(records, columns=[f"{self.metric}_{name}" for name in self.classes])

    def _score(self, records: np.ndarray, targets: Any, groups: np.ndarray | None) -> float:
        return float((records if groups is None else metrics.pool_mean(records, groups)).mean())


BY_NAME: dict[str, type[Task]] = {
    kind.__name__: kind for kind in (Binary, Multiclass, ManyClasses, Multilabel, ManyLabels, Regression, Segmentation)
}


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def _dice(masks: Tensor, targets: Tensor, smooth: float) -> Tensor:
    """For each image and class. Empty against empty is 1."""
    return (2 * (masks * targets).sum((2, 3)) + smooth) / ((masks + targets).sum((2, 3)) + smooth)
