"""Tasks whose answer is a mask for each class."""

import re
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from kitlib.base.errors import UserError
from kitlib.config import Config
from kitlib.data.dataset import Schema
from kitlib.tasks import metrics, tuning
from kitlib.tasks.answers import masks as mask_answers
from kitlib.tasks.answers.cells import Cells
from kitlib.tasks.contract import Metric, Sizes, Task

TINY = 1e-9  # added above and below, so that empty against empty is 1


class Segmentation(Task):
    """A mask for each class; they may overlap. With `schema.void`, a last plane of the targets is "not labelled".

    A record is the image's score for each class. For the global Dice, the pixels that weigh each score follow.
    """

    def __init__(self, schema: Schema, config: Config, fitted: dict[str, Any], metric: Metric | None = None) -> None:
        super().__init__(schema, config, fitted, metric)
        self._schema = schema
        self._pooled = metric is None and self.metric == "global_dice"

    def soft(self, targets: Tensor) -> Tensor:
        return targets.float()

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits, (truth, labelled) = self._checked(outputs), self._split(targets)
        if logits.shape != truth.shape:
            raise UserError(
                f"The model's masks have the size {tuple(logits.shape[2:])}, and the images {tuple(truth.shape[2:])}."
                "\nResize them in the recipe's forward, with torch.nn.functional.interpolate."
            )
        # Dice keeps a small object from drowning in background.
        dice = _dice(_within(logits.sigmoid(), labelled), truth, smooth=1.0)
        if labelled is None:
            cross_entropy = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean((1, 2, 3))
        else:  # linear in both planes, and so also right where mixup has blended them
            total = (labelled * functional.softplus(logits) - truth * logits).sum((2, 3))
            cross_entropy = (total / labelled.sum((2, 3)).clamp(min=1)).mean(1)
        return cross_entropy + 1 - dice.mean(1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs).sigmoid()

    def record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.own_metric is not None:
            return self._own_scores(outputs, targets)
        truth, labelled = self._split(targets)
        masks = _within((self._checked(outputs) > 0).float(), labelled)
        dice = _dice(masks, truth, smooth=TINY)
        if self._pooled:
            return torch.cat([dice, (masks + truth).sum((2, 3))], 1)
        return dice / (2 - dice) if self.metric == "iou" else dice

    def predictions_of(self, records: np.ndarray) -> None:
        return None

    def ideal(self, targets: np.ndarray) -> np.ndarray:
        truth, labelled = self._split(torch.tensor(targets))
        return (truth if labelled is None else torch.where(labelled > 0, truth, torch.nan)).numpy()

    def tuner(self) -> tuning.Tuner | None:
        def score(common: np.ndarray, pixels: np.ndarray) -> np.ndarray:
            if self._pooled:
                common, pixels = common.sum(axis=0, keepdims=True), pixels.sum(axis=0, keepdims=True)
            dice = (2 * common + TINY) / (pixels + TINY)
            return (dice / (2 - dice) if self.metric == "iou" else dice).mean(axis=0)

        return tuning.MaskCuts(score)

    def record_width(self) -> int:
        return 2 * self.width if self._pooled else self.width

    def blank(self) -> np.ndarray:
        return np.zeros((1, self.width, 1, 1), np.float32)

    def table(self, predictions: np.ndarray, mask_sizes: Sizes = None) -> pd.DataFrame:
        return mask_answers.table(predictions, mask_sizes or [predictions.shape[2:]] * len(predictions), self._schema)

    def by_class(self, table: pd.DataFrame, cells: Cells) -> np.ndarray:
        for cell in cells.compounds():
            if re.search(r"\d", cell) and not re.fullmatch(r"[\d -]+", cell):
                raise cells.refusal(cell, "run lengths such as '1 3 10 5'")
        return table.iloc[:, -self.width :].to_numpy()

    def oof(self, records: np.ndarray, targets: None = None) -> pd.DataFrame:
        kinds = ["dice", "pixels"] if self._pooled else [self.metric]
        return pd.DataFrame(records, columns=[f"{kind}_{name}" for kind in kinds for name in self.classes])

    def _score(self, records: np.ndarray, targets: Any, groups: np.ndarray | None) -> float:
        if self._pooled:
            dice, pixels = np.hsplit(records, 2)
            return float(((dice * pixels).sum() + TINY) / (pixels.sum() + TINY))
        return float((records if groups is None else metrics.pool_mean(records, groups)).mean())

    def _checked(self, outputs: Tensor) -> Tensor:
        return self._shaped(self._tensor(outputs), 4, "pixel")

    def _split(self, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """The classes' planes, and one that is 1 where they are known, unless they are known everywhere."""
        targets = targets.float()
        if self._schema.void and targets.shape[1] > self.width:
            return targets[:, :-1], 1 - targets[:, -1:]
        return targets, None

    def _own_scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A fold's masks do not fit in memory, so the recipe's metric sees one mask at a time."""
        scores = []
        chances = self.predictions(outputs).detach().cpu().numpy()
        for row, planes in enumerate(targets.cpu().numpy()):
            labelled = planes[-1] == 0 if self._schema.void else slice(None)
            pairs = zip(planes, chances[row], strict=False)
            scores.append([self._own_score(truth[labelled], guess[labelled], [row]) for truth, guess in pairs])
        return torch.tensor(scores).to(outputs.device)


def _within(masks: Tensor, labelled: Tensor | None) -> Tensor:
    return masks if labelled is None else masks * labelled


def _dice(masks: Tensor, targets: Tensor, smooth: float) -> Tensor:
    """For each image and class. Empty against empty is 1."""
    return (2 * (masks * targets).sum((2, 3)) + smooth) / ((masks + targets).sum((2, 3)) + smooth)
