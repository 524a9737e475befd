"""Tasks whose answer is a mask for each class."""

from typing import Any

import cv2
import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from kitlib.base.errors import UserError
from kitlib.readers.formats.rle import encode
from kitlib.tasks import metrics
from kitlib.tasks.contract import Sizes, Task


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
        cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return cross_entropy.mean((1, 2, 3)) + 1 - dice.mean(1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return self._checked(outputs).sigmoid()

    def record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.own_metric is None:
            return _dice((self._checked(outputs) > 0).float(), self.soft(targets), smooth=1e-9)
        # A fold's masks do not fit in memory, so the recipe's metric sees one mask at a time.
        truth, guess = (masks.detach().flatten(0, 1).cpu().numpy() for masks in (targets, self.predictions(outputs)))
        scores = [float(self.own_metric(*pair)) for pair in zip(truth, guess, strict=True)]
        return torch.tensor(scores).reshape(len(targets), -1).to(outputs.device)

    def record_width(self) -> int:
        return self.width

    def blank(self) -> np.ndarray:
        return np.zeros((1, self.width, 1, 1), np.float32)

    def _checked(self, outputs: Tensor) -> Tensor:
        return self._shaped(self._tensor(outputs), 4, "pixel")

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


def _dice(masks: Tensor, targets: Tensor, smooth: float) -> Tensor:
    """For each image and class. Empty against empty is 1."""
    return (2 * (masks * targets).sum((2, 3)) + smooth) / ((masks + targets).sum((2, 3)) + smooth)
