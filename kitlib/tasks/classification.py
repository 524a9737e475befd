"""Tasks whose answer is one class, several labels, or a class for each of several columns."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from kitlib import metric_names
from kitlib.config import Config
from kitlib.data.image_table import ImageTable, likeliest, of_heads
from kitlib.data.labels import LabelSets, take
from kitlib.data.schema import NO_CLASS, Schema, are_numbers
from kitlib.tasks import metrics
from kitlib.tasks.metrics import Guess
from kitlib.tasks.task import Metric, Task

# With thousands of classes or labels, records keep only what the metric needs. A fold of 66,000 images by 10,000
# logits would be 2.6 GB, in memory and in every checkpoint.
LIKELIEST_CLASSES = 5
LIKELIEST = 64  # labels that an image can be given, or as many as any image truly has
SAMPLED = 128  # labels of each image that serve as negatives
NO_NEGATIVE = 1e30  # in the sample, where the image has that label; a record must be finite


class TopClasses(NamedTuple):
    """The likeliest classes in one cell, the best first."""

    length: int
    with_confidence: bool = False
    confidence_first: bool = False

    @property
    def name(self) -> str:
        """Of its column in a task's table."""
        return f"top_{self.length}"

    def cells(self, chances: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        names = np.array([name.replace(" ", "_") for name in classes], object)
        best = metrics.ranked(chances, self.length)
        words = names[best]
        if self.with_confidence:
            rows = np.take_along_axis(chances, best, axis=1)
            numbers = np.array([[np.format_float_positional(one, trim="0") for one in row] for row in rows], object)
            words = numbers + " " + words if self.confidence_first else words + " " + numbers
        return np.array([" ".join(row) for row in words.tolist()], object)


class Classification(Task):
    """The answers are `prediction`, the class by name, and a `prob_<class>` for each output."""

    ranking: TopClasses | None = None  # what the answers hold where they have no column for each class

    @classmethod
    def fitted_to(cls, data: ImageTable, rows: np.ndarray, config: Config) -> dict[str, Any]:
        assert data.targets is not None
        if config.balance != "weights":
            return {}
        targets = take(data.targets, rows)
        if issubclass(cls, Multiclass):
            hard, classes = targets.ndim == 1, len(data.schema.classes)
            counts = np.bincount(targets, minlength=classes) if hard else targets.sum(axis=0, dtype=np.float64)
        elif isinstance(targets, LabelSets):
            counts = np.stack([len(targets) - targets.counts(), targets.counts()])
        else:  # each label's no and yes
            targets = targets.reshape(len(targets), -1)
            positives = np.nansum(targets, axis=0, dtype=np.float64)
            counts = np.stack([(~np.isnan(targets)).sum(axis=0) - positives, positives])
        return {"weights": _even_weights(counts)}

    def answers(self, predictions: np.ndarray) -> pd.DataFrame:
        chosen = self.label_names(self.decide(predictions))
        if not self.each_class:
            ranked = {self.ranking.name: self.ranking.cells(predictions, self.classes)} if self.ranking else {}
            return pd.DataFrame({"prediction": chosen, **ranked, "confidence": predictions.max(axis=1)})
        table = pd.DataFrame(predictions, columns=[f"prob_{name}" for name in self.classes[-self.width :]])
        table.insert(0, "prediction", chosen)
        return table

    def sampling_weights(self, targets: Any) -> np.ndarray | None:
        if self.config.balance != "sampling":
            return None
        if isinstance(targets, LabelSets):
            return 1 / targets.least(targets.counts(), int((targets.sizes() == 0).sum()))
        if self.schema.kind.labels:
            return _by_rarest_label(targets)
        classes = likeliest(targets)
        return 1 / np.bincount(classes)[classes]

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)

    def label_names(self, labels: Any) -> Any:
        return np.array(self.classes, dtype=object)[labels]

    def _truth_table(self, targets: Any) -> pd.DataFrame:
        table = pd.DataFrame({"target": self.label_names(targets if self.schema.kind.labels else likeliest(targets))})
        if not self.each_class or not self.fitted.keys() & {"soft", "gaps"}:
            return table
        # A name does not tell it all, so each class's own figure follows.
        columns = [f"true_{name}" for name in self.classes[-self.width :]]
        return table.join(pd.DataFrame(targets.reshape(len(targets), -1), columns=columns))

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        odds = metrics.pool_odds(records, groups)
        values = metrics.sigmoid(odds)
        return Guess(self.decide(values), values, odds)


class Multiclass(Classification):
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = self.soft(targets)
        smoothed = targets * (1 - self.smoothing) + self.smoothing / self.width
        losses = -(self._checked(outputs).log_softmax(1) * smoothed).sum(1)
        return losses * (targets * self.constants["weights"]).sum(1) if "weights" in self.constants else losses

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs).softmax(1)

    def outputs_for(self, predictions: Tensor) -> Tensor:
        return predictions.clamp(min=1e-30).log()

    def soft(self, targets: Tensor) -> Tensor:
        if targets.ndim == 1:
            targets = targets[:, None] == torch.arange(self.width, device=targets.device)
        return targets.float()

    def pool_targets(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return super().pool_targets(targets, groups) if targets.ndim == 1 else metrics.pool_mean(targets, groups)

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        return super()._guess(metrics.odds_against_the_rest(records), groups)

    def _named_score(self, targets: np.ndarray, guess: Guess) -> float:
        if self.fitted["metric"] != "kappa" or not len(targets):
            return super()._named_score(targets, guess)
        grades = grades_of(self.schema)
        return metrics.quadratic_kappa(grades[likeliest(targets)], grades[guess.labels])


class YesOrNo(Classification):
    """Each output is a question of its own."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = self._checked(outputs)

        def label_losses(known: Tensor) -> Tensor:
            smoothed = known * (1 - self.smoothing) + self.smoothing / 2
            losses = functional.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
            if "weights" not in self.constants:
                return losses
            negative, positive = self.constants["weights"]
            return losses * (negative + (positive - negative) * known)

        return self._mean_of_known(label_losses, self.soft(targets))

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs).sigmoid()


class Binary(YesOrNo):
    """One logit, for the second class."""

    @property
    def width(self) -> int:
        return 1

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities.ravel() > 0.5).astype(np.int64)

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        return Guess(*(part.ravel() for part in super()._guess(records, groups)))


class Multilabel(YesOrNo):
    @classmethod
    def fitted_to(cls, data: ImageTable, rows: np.ndarray, config: Config) -> dict[str, Any]:
        assert data.targets is not None
        targets = take(data.targets, rows)
        labelled = targets.sizes() if isinstance(targets, LabelSets) else (targets >= 0.5).any(axis=1)
        return {"never_empty": bool(labelled.all())} | super().fitted_to(data, rows, config)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        chosen = probabilities > 0.5
        if self.fitted.get("never_empty"):
            chosen[np.arange(len(chosen)), probabilities.argmax(axis=1)] = True
        return chosen

    def label_names(self, labels: np.ndarray | LabelSets) -> Any:
        names = np.array(self.classes, dtype=object)
        rows = labels.lists() if isinstance(labels, LabelSets) else labels >= 0.5
        return [(self.schema.separator or "|").join(names[row]) for row in rows]

    def stored_targets(self, targets: Any) -> Any:
        hard = isinstance(targets, np.ndarray) and targets.ndim == 2 and not self.fitted.keys() & {"soft", "gaps"}
        return LabelSets.of_table(targets) if hard else targets


class Heads(Task):
    """The heads' outputs stand side by side. The answers are `prediction_<column>` and `prob_<column>_<class>`."""

    def __init__(self, schema: Schema, config: Config, fitted: dict[str, Any], metric: Metric | None = None) -> None:
        super().__init__(schema, config, fitted, metric)
        self.heads: dict[str, Multiclass] = {}
        self.head_spans: dict[str, slice] = {}
        start = 0
        for column, classes, own in zip(schema.targets, schema.heads, fitted["heads"], strict=True):
            alone = dataclasses.replace(schema, task="multiclass", targets=[column], classes=classes, heads=[])
            self.heads[column] = Multiclass(alone, config, {"metric": fitted["metric"], **own})
            self.head_spans[column] = slice(start, start + len(classes))
            start += len(classes)

    @classmethod
    def fitted_to(cls, data: ImageTable, rows: np.ndarray, config: Config) -> dict[str, Any]:
        assert data.targets is not None
        heads = []
        for column, classes in zip(data.targets[rows].T, data.schema.heads, strict=True):
            counts = np.bincount(column[column != NO_CLASS], minlength=len(classes))
            heads.append({"weights": _even_weights(counts)} if config.balance == "weights" else {})
        return {"heads": heads}

    def losses(self, outputs: Any, targets: Tensor) -> Tensor:
        """The mean over the heads that are known. Mixup can leave one known in part."""
        logits, targets = self._checked(outputs), self.soft(targets)
        losses, shares = [], []
        for column, span in self.head_spans.items():
            shares.append(targets[:, span].sum(1))
            truth = targets[:, span] / shares[-1][:, None].clamp(min=1e-12)
            losses.append(self.heads[column].losses(logits[:, span], truth))
        known = torch.stack(shares)
        return (torch.stack(losses) * known).sum(0) / known.sum(0).clamp(min=1)

    def predictions(self, outputs: Any) -> Tensor:
        logits = self._checked(outputs)
        return torch.cat([logits[:, span].softmax(1) for span in self.head_spans.values()], dim=1)

    def answers(self, predictions: np.ndarray) -> pd.DataFrame:
        chosen = {
            f"prediction_{column}": self.heads[column].answers(predictions[:, span])["prediction"]
            for column, span in self.head_spans.items()
        }
        return pd.DataFrame(chosen).join(pd.DataFrame(predictions, columns=[f"prob_{name}" for name in self.classes]))

    def outputs_for(self, predictions: Tensor) -> Tensor:
        return predictions.clamp(min=1e-30).log()

    def soft(self, targets: Tensor) -> Tensor:
        """A head whose class is not known gets only zeros."""
        if targets.is_floating_point():
            return targets.float()
        return torch.cat([head.soft(targets[:, at]) for at, head in enumerate(self.heads.values())], dim=1)

    def ideal(self, targets: np.ndarray) -> np.ndarray:
        unknown = (targets == NO_CLASS).repeat([head.width for head in self.heads.values()], axis=1)
        return np.where(unknown, np.nan, super().ideal(targets))

    def sampling_weights(self, targets: Any) -> np.ndarray | None:
        if self.config.balance != "sampling":
            return None
        present = of_heads(targets, self.schema.heads)
        return _by_rarest_label(np.where(present.any(axis=1, keepdims=True), present, np.nan))

    def _truth_table(self, targets: np.ndarray) -> pd.DataFrame:
        names = {column: np.array([*head.classes, None], object) for column, head in self.heads.items()}
        return pd.DataFrame({f"target_{column}": names[column][targets[:, at]] for at, column in enumerate(names)})

    def _guess(self, records: np.ndarray, groups: np.ndarray | None) -> Guess:
        guesses = [self.heads[column]._guess(records[:, span], groups) for column, span in self.head_spans.items()]
        return Guess(*(np.column_stack(parts) for parts in zip(*guesses, strict=True)))

    def _named_score(self, targets: np.ndarray, guess: Guess) -> float:
        scores = []
        for at, (column, span) in enumerate(self.head_spans.items()):
            own = Guess(guess.labels[:, at], guess.values[:, span], guess.odds[:, span])
            known = targets[:, at] != NO_CLASS
            scores.append(self.heads[column]._named_score(targets[known, at], own.part(known)))
        return metrics.defined_mean(scores)

    def _checked(self, outputs: Any) -> Tensor:
        """Also a tensor for each head: in the columns' order, or in a dict under their names."""
        if isinstance(outputs, Mapping) and set(outputs) == set(self.heads):
            outputs = [outputs[column] for column in self.heads]
        widths = [(head.width,) for head in self.heads.values()]
        if isinstance(outputs, tuple | list) and [part.shape[1:] for part in outputs] == widths:
            outputs = torch.cat([part.float() for part in outputs], dim=1)
        return super()._checked(outputs)


class ManyClasses(Multiclass):
    """A record is the likeliest classes and then their probabilities. Answers hold the first, with `confidence`."""

    each_class = False

    def predictions_of(self, records: np.ndarray) -> None:
        return None

    def _record_table(self, records: np.ndarray) -> pd.DataFrame:
        chosen = self.label_names(records[:, 0].astype(np.int64))
        return pd.DataFrame({"prediction": chosen, "confidence": records[:, self._kept]})

    @property
    def _kept(self) -> int:
        return min(max(LIKELIEST_CLASSES, self.ranks), self.width)

    def _record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        probabilities, classes = self._checked(outputs).softmax(1).topk(self._kept)
        return torch.cat([classes.float(), probabilities], dim=1)

    def _score(self, records: np.ndarray, targets: Any, groups: np.ndarray | None) -> float:
        records, truth = records.astype(np.float64), likeliest(targets)
        ranked, chances = self._ranked(records, groups), records[:, self._kept :]
        if self.ranks:
            return metrics.average_precision(ranked[:, : self.ranks] == truth[:, None])
        return self._named_score(truth, Guess(ranked[:, 0], chances, chances))

    def _ranked(self, records: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        classes, values = records[:, : self._kept].astype(np.int64), records[:, self._kept :]
        if groups is None:
            return classes
        # A sparse array sums the entries that share a group and a class.
        sums = csr_array((values.ravel(), (groups.repeat(self._kept), classes.ravel())))
        by_chance = sums.indices[np.lexsort((-sums.data, sums.tocoo().row))]
        return by_chance[sums.indptr[:-1, None] + np.arange(self._kept)]


class LabelRecords(NamedTuple):
    """A record's parts, with a row for each image."""

    log_loss: np.ndarray
    likeliest: np.ndarray
    likeliest_odds: np.ndarray
    true: np.ndarray  # -1 where an image has fewer labels than the most
    true_odds: np.ndarray
    offset: np.ndarray  # the first sampled label; the others follow at the stride
    sampled_odds: np.ndarray


class ManyLabels(Multilabel):
    """A record is a `LabelRecords`. Answers hold the labels that are predicted, with `confidence`."""

    each_class = False

    def predictions_of(self, records: np.ndarray) -> None:
        return None

    def _record_table(self, records: np.ndarray) -> pd.DataFrame:
        kept = self._parts(records)
        chosen = self.label_names(self._decided(kept))
        return pd.DataFrame({"prediction": chosen, "confidence": metrics.sigmoid(kept.likeliest_odds[:, 0])})

    @property
    def _kept(self) -> int:
        return min(max(LIKELIEST, self.fitted["most_labels"]), self.width)

    @property
    def _stride(self) -> int:
        return math.ceil(self.width / SAMPLED)

    def _record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits, targets = self._checked(outputs), self.soft(targets)
        loss = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1, keepdim=True)
        odds, best = logits.topk(self._kept)
        present, true = targets.topk(self.fitted["most_labels"])
        # The logits' last digits choose the sample. Unlike a generator's draws, they are the same after a resume.
        digits = logits[:, :16].nan_to_num(0, 0, 0).sum(1, keepdim=True).abs().clamp(max=1e6) * 1009
        offset = digits.long() % self._stride
        sampled = (offset + self._stride * torch.arange(SAMPLED, device=logits.device)).clamp(max=self.width - 1)
        negatives = torch.where(targets.gather(1, sampled) > 0, NO_NEGATIVE, logits.gather(1, sampled))
        parts = loss, best, odds, torch.where(present > 0, true, -1), logits.gather(1, true), offset, negatives
        return torch.cat([part.float() for part in parts], dim=1)

    def _parts(self, records: np.ndarray) -> LabelRecords:
        most = self.fitted["most_labels"]
        widths = [1, self._kept, self._kept, most, most, 1]
        return LabelRecords(*np.split(records, np.cumsum(widths), axis=1))

    def _decided(self, kept: LabelRecords) -> LabelSets:
        chosen = kept.likeliest_odds > 0
        chosen[:, 0] |= self.fitted["never_empty"]
        labels = np.sort(np.where(chosen, kept.likeliest, self.width), axis=1)
        starts = np.append(0, chosen.sum(axis=1).cumsum())
        return LabelSets(starts, labels[labels < self.width].astype(np.int32), self.width)

    def _score(self, records: np.ndarray, targets: LabelSets, groups: np.ndarray | None) -> float:
        kept, name = self._parts(records), metric_names.parse(self.metric_name)
        if name.family in ("log_loss", "kl"):  # the same, as these labels are 0 or 1
            return float(kept.log_loss.mean(dtype=np.float64))
        if name.family == "auc":
            return self._auc(kept)
        if name.family == metric_names.MAP:
            hits = (kept.likeliest[:, : name.k, None] == kept.true[:, None, :]).any(axis=2)
            return metrics.average_precision(hits, targets.sizes())
        true, said = _sparse(targets), _sparse(self._decided(kept))
        if name.family == metric_names.F_BETA:
            return metrics.f_beta(name, true, said)
        return float(1 - (true != said).nnz / (len(targets) * self.width))

    def _auc(self, kept: LabelRecords) -> float:
        """Each label's positives, all of them, against its sampled negatives."""
        labels, odds = kept.true[kept.true >= 0].astype(np.int64), kept.true_odds[kept.true >= 0]
        positives = np.split(odds[np.argsort(labels)], np.bincount(labels, minlength=self.width).cumsum()[:-1])
        areas = []
        for offset in range(self._stride):
            columns = np.sort(kept.sampled_odds[kept.offset[:, 0] == offset].T, axis=1)
            for own, column in zip(positives[offset :: self._stride], columns, strict=False):
                negatives = column[column < NO_NEGATIVE / 2]
                if len(own) and len(negatives):
                    below = negatives.searchsorted(own, "left") + negatives.searchsorted(own, "right")  # ties halve
                    areas.append(below.mean() / 2 / len(negatives))
        return float(np.mean(areas)) if areas else math.nan


def grades_of(schema: Schema) -> np.ndarray:
    """What kappa measures each class by: its value if all are numbers, and else its position, as older runs do."""
    positions = np.arange(len(schema.classes))
    if schema.literal or not are_numbers(schema.classes):
        return positions
    values = np.array(schema.classes, np.float64)
    steps = np.diff(values)
    reordered = schema.ordered and (steps < 0).any() and (steps > 0).any()  # then `classes` says otherwise
    return positions if reordered else values


def _even_weights(counts: np.ndarray) -> Any:
    """Weights under which each alternative gets the same share of the loss, and whose mean is 1."""
    met = counts > 0
    return np.where(met, counts.sum(axis=0) / np.maximum(met.sum(axis=0), 1) / np.maximum(counts, 1), 1).tolist()


def _by_rarest_label(targets: np.ndarray) -> np.ndarray:
    present = targets >= 0.5
    # Having no label is a class too. A row of which nothing is known teaches nothing, and is never drawn.
    present = np.column_stack([present, ~present.any(axis=1) & ~np.isnan(targets).all(axis=1)])
    return (present / np.maximum(present.sum(axis=0), 1)).max(axis=1)


def _sparse(sets: LabelSets) -> Any:
    return csr_array((np.ones(len(sets.labels), np.int64), sets.labels, sets.starts), shape=sets.shape)
