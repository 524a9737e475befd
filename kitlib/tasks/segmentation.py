"""Tasks whose answer is a mask for each class."""

from typing import Any

import cv2
import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from kitlib.base.errors import UserError
from kitlib.data import rle
from kitlib.tasks import metrics
from kitlib.tasks.task import Sizes, Task

WHOLE, OBJECTS = "rle_", "objects_"  # in a table, before the name of each class
TINY = 1e-9  # added above and below, so that empty against empty is 1


class Segmentation(Task):
    """A mask for each class; they may overlap. With `schema.void`, a last plane of the targets is "not labelled".

    A record is the image's score for each class. For the global Dice, the pixels that weigh each score follow.
    """

    @property
    def pools_pixels(self) -> bool:
        return self.own_metric is None and self.metric_name == "global_dice"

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

    def predictions_of(self, records: np.ndarray) -> None:
        return None

    def ideal(self, targets: np.ndarray) -> np.ndarray:
        truth, labelled = self._split(torch.tensor(targets))
        return (truth if labelled is None else torch.where(labelled > 0, truth, torch.nan)).numpy()

    def record_width(self) -> int:
        return 2 * self.width if self.pools_pixels else self.width

    def blank(self) -> np.ndarray:
        return np.zeros((1, self.width, 1, 1), np.float32)

    def table(self, predictions: np.ndarray, mask_sizes: Sizes = None) -> pd.DataFrame:
        """Each mask as run lengths. Where the submission has a row for each object, lists of those come first."""
        schema, sizes = self.schema, mask_sizes or [predictions.shape[2:]] * len(predictions)
        kinds = [OBJECTS, WHOLE] if schema.row_per_object else [WHOLE]
        columns: dict[str, list[Any]] = {kind + name: [] for kind in kinds for name in schema.classes}
        for chances, (height, width) in zip(predictions, sizes, strict=True):
            for name, plane in zip(schema.classes, chances, strict=True):
                mask = (cv2.resize(plane, (width, height)) > 0.5).view(np.uint8)
                runs = rle.encode(mask, schema.rle_order, schema.rle_relative)
                columns[WHOLE + name].append(runs or schema.rle_empty)
                if schema.row_per_object:
                    objects = cv2.connectedComponents(mask)[1]
                    columns[OBJECTS + name].append(rle.encode_objects(objects, schema.rle_order))
        return pd.DataFrame(columns)

    def _record(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.own_metric is not None:
            return self._own_scores(outputs, targets)
        truth, labelled = self._split(targets)
        masks = _within((self._checked(outputs) > 0).float(), labelled)
        dice = _dice(masks, truth, smooth=TINY)
        if self.pools_pixels:
            return torch.cat([dice, (masks + truth).sum((2, 3))], 1)
        return dice / (2 - dice) if self.metric_name == "iou" else dice

    def _score(self, records: np.ndarray, targets: Any, groups: np.ndarray | None) -> float:
        records = records.astype(np.float64)
        if self.pools_pixels:
            dice, pixels = np.hsplit(records, 2)
            return float(((dice * pixels).sum() + TINY) / (pixels.sum() + TINY))
        return float(metrics.pool_mean(records, groups).mean())

    def _record_table(self, records: np.ndarray) -> pd.DataFrame:
        """Masks are not kept, so the out-of-fold table holds each image's scores."""
        kinds = ["dice", "pixels"] if self.pools_pixels else [self.metric_name]
        return pd.DataFrame(records, columns=[f"{kind}_{name}" for kind in kinds for name in self.classes])

    def _split(self, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """The classes' planes, and one that is 1 where they are known, unless they are known everywhere."""
        targets = targets.float()
        if self.schema.void and targets.shape[1] > self.width:
            return targets[:, :-1], 1 - targets[:, -1:]
        return targets, None

    def _own_scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A fold's masks do not fit in memory, so the recipe's metric sees one mask at a time."""
        scores = []
        chances = self._checked(outputs).sigmoid().detach().cpu().numpy()
        for row, planes in enumerate(targets.cpu().numpy()):
            labelled = planes[-1] == 0 if self.schema.void else slice(None)
            pairs = zip(planes, chances[row], strict=False)
            scores.append([self._own_score(truth[labelled], guess[labelled], [row]) for truth, guess in pairs])
        return torch.tensor(scores).to(outputs.device)


def _within(masks: Tensor, labelled: Tensor | None) -> Tensor:
    return masks if labelled is None else masks * labelled


def _dice(masks: Tensor, targets: Tensor, smooth: float) -> Tensor:
    """For each image and class. Empty against empty is 1."""
    return (2 * (masks * targets).sum((2, 3)) + smooth) / ((masks + targets).sum((2, 3)) + smooth)
