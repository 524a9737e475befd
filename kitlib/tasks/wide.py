"""Tasks of thousands of classes or labels, whose records keep only what the metric needs.

A fold of 66,000 images by 10,000 logits is 2.6 GB, in memory and in every checkpoint. This is a thirtieth of that.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from kitlib.config import Config
from kitlib.data.image_table import ImageTable, likeliest
from kitlib.data.label_sets import LabelSets
from kitlib.metric_names import F_BETA, MAP, parse
from kitlib.tasks import metrics
from kitlib.tasks.classification import Multiclass, Multilabel
from kitlib.tasks.metrics import Guess

LIKELIEST_CLASSES = 5
LIKELIEST = 64  # labels that an image can be given, or as many as any image truly has
SAMPLED = 128  # labels of each image that serve as negatives
NO_NEGATIVE = 1e30  # in the sample, where the image has that label; a record must be finite
METRICS = ("auc", "accuracy", F_BETA, "log_loss", "kl", MAP)
NOTE = (
    f"With so many labels, validation keeps each image's {LIKELIEST} likeliest, its true ones and a sample of the "
    f"others. auc is estimated from that sample, and accuracy and F scores give an image "
    f"at most its {LIKELIEST} likeliest."
)


def applies(data: ImageTable, config: Config) -> bool:
    """Whether labels are spared. Rows that are scored as one need all their probabilities, to average them."""
    averaged = config.average_by or not data.ids.is_unique
    metric = parse(config.metric or "auc")
    return isinstance(data.targets, LabelSets) and not averaged and metric.family in METRICS and metric.k <= LIKELIEST


class ManyClasses(Multiclass):
    """A record is the likeliest classes and then their probabilities. Answers hold the first, with `confidence`."""

    each_class = False

    def predictions_of(self, records: np.ndarray) -> None:
        return None

    def kept_answers(self, records: np.ndarray) -> pd.DataFrame:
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
        from scipy.sparse import csr_array  # sums the entries that share a group and a class

        sums = csr_array((values.ravel(), (groups.repeat(self._kept), classes.ravel())))
        by_chance = sums.indices[np.lexsort((-sums.data, sums.tocoo().row))]
        return by_chance[sums.indptr[:-1, None] + np.arange(self._kept)]


class Kept(NamedTuple):
    """A record's parts, with a row for each image."""

    log_loss: np.ndarray
    likeliest: np.ndarray
    likeliest_odds: np.ndarray
    true: np.ndarray  # -1 where an image has fewer labels than the most
    true_odds: np.ndarray
    offset: np.ndarray  # the first sampled label; the others follow at the stride
    sampled_odds: np.ndarray


class ManyLabels(Multilabel):
    """A record is a `Kept`. Answers hold the labels that are predicted, with `confidence`."""

    each_class = False

    def predictions_of(self, records: np.ndarray) -> None:
        return None

    def kept_answers(self, records: np.ndarray) -> pd.DataFrame:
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

    def _parts(self, records: np.ndarray) -> Kept:
        most = self.fitted["most_labels"]
        widths = [1, self._kept, self._kept, most, most, 1]
        return Kept(*np.split(records, np.cumsum(widths), axis=1))

    def _decided(self, kept: Kept) -> LabelSets:
        chosen = kept.likeliest_odds > 0
        chosen[:, 0] |= self.fitted["never_empty"]
        labels = np.sort(np.where(chosen, kept.likeliest, self.width), axis=1)
        starts = np.append(0, chosen.sum(axis=1).cumsum())
        return LabelSets(starts, labels[labels < self.width].astype(np.int32), self.width)

    def _score(self, records: np.ndarray, targets: LabelSets, groups: np.ndarray | None) -> float:
        kept, name = self._parts(records), parse(self.metric_name)
        if name.family in ("log_loss", "kl"):  # the same, as these labels are 0 or 1
            return float(kept.log_loss.mean(dtype=np.float64))
        if name.family == "auc":
            return self._auc(kept)
        if name.family == MAP:
            hits = (kept.likeliest[:, : name.k, None] == kept.true[:, None, :]).any(axis=2)
            return metrics.average_precision(hits, targets.sizes())
        true, said = _sparse(targets), _sparse(self._decided(kept))
        if name.family == F_BETA:
            return metrics.f_beta(name, true, said)
        return float(1 - (true != said).nnz / (len(targets) * self.width))

    def _auc(self, kept: Kept) -> float:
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


def _sparse(sets: LabelSets) -> Any:
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(sets.labels), np.int64), sets.labels, sets.starts), shape=sets.shape)
