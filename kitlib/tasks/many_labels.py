"""What validation keeps of an image that has thousands of labels, and the scores that follow from it.

A fold of 66,000 images by 10,000 logits is 2.6 GB, in memory and in every checkpoint. This is a thirtieth of that.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kitlib.config import Config
from kitlib.data.dataset import Dataset
from kitlib.data.label_sets import LabelSets
from kitlib.metric_names import F_BETA, MAP, parse
from kitlib.tasks import metrics

LIKELIEST = 64  # labels that an image can be given, or as many as any image truly has
SAMPLED = 128  # labels of each image that serve as negatives
NO_NEGATIVE = 1e30  # in the sample, where the image has that label; a record must be finite
METRICS = ("auc", "accuracy", F_BETA, "log_loss", "kl", MAP)
NOTE = (
    f"With so many labels, validation keeps each image's {LIKELIEST} likeliest, its true ones and a sample of the "
    f"others. auc is estimated from that sample, and accuracy and F scores give an image "
    f"at most its {LIKELIEST} likeliest."
)


def applies(data: Dataset, config: Config) -> bool:
    """Rows that are scored as one need all their probabilities, to average them."""
    averaged = config.average_by or not data.ids.is_unique
    metric = parse(config.metric or "auc")
    return isinstance(data.targets, LabelSets) and not averaged and metric.family in METRICS and metric.k <= LIKELIEST


class Kept(NamedTuple):
    """A record's parts, with a row for each image."""

    log_loss: np.ndarray
    likeliest: np.ndarray
    likeliest_odds: np.ndarray
    true: np.ndarray  # -1 where an image has fewer labels than the most
    true_odds: np.ndarray
    offset: np.ndarray  # the first sampled label; the others follow at the stride
    sampled_odds: np.ndarray


class Keeper:
    """`most` is the largest number of labels that an image has."""

    def __init__(self, outputs: int, most: int) -> None:
        self.outputs, self.most = outputs, most
        self.likeliest = min(max(LIKELIEST, most), outputs)
        self.stride = math.ceil(outputs / SAMPLED)

    def record(self, logits: Tensor, targets: Tensor) -> Tensor:
        loss = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1, keepdim=True)
        odds, likeliest = logits.topk(self.likeliest)
        present, true = targets.topk(self.most)
        # The logits' last digits choose the sample. Unlike a generator's draws, they are the same after a resume.
        digits = logits[:, :16].nan_to_num(0, 0, 0).sum(1, keepdim=True).abs().clamp(max=1e6) * 1009
        offset = digits.long() % self.stride
        sampled = (offset + self.stride * torch.arange(SAMPLED, device=logits.device)).clamp(max=self.outputs - 1)
        negatives = torch.where(targets.gather(1, sampled) > 0, NO_NEGATIVE, logits.gather(1, sampled))
        parts = loss, likeliest, odds, torch.where(present > 0, true, -1), logits.gather(1, true), offset, negatives
        return torch.cat([part.float() for part in parts], dim=1)

    def parts(self, records: np.ndarray) -> Kept:
        widths = [1, self.likeliest, self.likeliest, self.most, self.most, 1]
        return Kept(*np.split(records, np.cumsum(widths), axis=1))

    def decided(self, kept: Kept, never_empty: bool) -> LabelSets:
        chosen = kept.likeliest_odds > 0
        chosen[:, 0] |= never_empty
        labels = np.sort(np.where(chosen, kept.likeliest, self.outputs), axis=1)
        starts = np.append(0, chosen.sum(axis=1).cumsum())
        return LabelSets(starts, labels[labels < self.outputs].astype(np.int32), self.outputs)

    def score(self, metric: str, records: np.ndarray, truth: LabelSets, never_empty: bool) -> float:
        kept, name = self.parts(records), parse(metric)
        if metric in ("log_loss", "kl"):  # the same, as these labels are 0 or 1
            return float(kept.log_loss.mean(dtype=np.float64))
        if metric == "auc":
            return self._auc(kept)
        if name.family == MAP:
            hits = (kept.likeliest[:, : name.k, None] == kept.true[:, None, :]).any(axis=2)
            return metrics.average_precision(hits, truth.sizes())
        true, said = _sparse(truth), _sparse(self.decided(kept, never_empty))
        if name.family == F_BETA:
            return metrics.f_beta(name, true, said)
        return float(1 - (true != said).nnz / (len(truth) * self.outputs))

    def _auc(self, kept: Kept) -> float:
        """Each label's positives, all of them, against its sampled negatives."""
        labels, odds = kept.true[kept.true >= 0].astype(np.int64), kept.true_odds[kept.true >= 0]
        positives = np.split(odds[np.argsort(labels)], np.bincount(labels, minlength=self.outputs).cumsum()[:-1])
        areas = []
        for offset in range(self.stride):
            columns = np.sort(kept.sampled_odds[kept.offset[:, 0] == offset].T, axis=1)
            for own, column in zip(positives[offset :: self.stride], columns, strict=False):
                negatives = column[column < NO_NEGATIVE / 2]
                if len(own) and len(negatives):
                    below = negatives.searchsorted(own, "left") + negatives.searchsorted(own, "right")  # ties halve
                    areas.append(below.mean() / 2 / len(negatives))
        return float(np.mean(areas)) if areas else math.nan


def _sparse(sets: LabelSets) -> Any:
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(sets.labels), np.int64), sets.labels, sets.starts), shape=sets.shape)
