"""Which task the data calls for, and what it learns from a fold's training rows."""

from typing import Any

import numpy as np

from kitlib.base.errors import UserError
from kitlib.config import Config
from kitlib.feed.dataset import Dataset, Schema
from kitlib.feed.label_sets import LabelSets, take
from kitlib.readers.meta import fit_meta
from kitlib.tasks import many_labels, metrics
from kitlib.tasks.classification import Binary, ManyClasses, ManyLabels, Multiclass, Multilabel
from kitlib.tasks.contract import Metric, Task
from kitlib.tasks.regression import Regression
from kitlib.tasks.segmentation import Segmentation

MANY_CLASSES = 300  # above this, an image's record holds only its likeliest classes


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


BY_NAME: dict[str, type[Task]] = {
    kind.__name__: kind for kind in (Binary, Multiclass, ManyClasses, Multilabel, ManyLabels, Regression, Segmentation)
}
