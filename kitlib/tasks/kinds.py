"""Which task the data calls for, and what it learns from a fold's training rows."""

from typing import Any

import numpy as np

from kitlib.config import Config
from kitlib.feed.dataset import Dataset, Schema
from kitlib.metric_names import on_labels, parse
from kitlib.tasks.classification import Binary, ManyClasses, ManyLabels, Multiclass, Multilabel
from kitlib.tasks.contract import Metric, Task
from kitlib.tasks.heads import Heads
from kitlib.tasks.regression import Regression
from kitlib.tasks.segmentation import Segmentation

MANY_CLASSES = 300  # above this, an image's record holds only its likeliest classes


BUILT_IN: dict[str | None, type[Task]] = {
    "binary": Binary,
    "multiclass": Multiclass,
    "multihead": Heads,
    "multilabel": Multilabel,
    "regression": Regression,
    "segmentation": Segmentation,
}
BY_NAME = {kind.__name__: kind for kind in (*BUILT_IN.values(), ManyClasses, ManyLabels)}  # as oof.ckpt names them


def fit_task(data: Dataset, train_rows: np.ndarray, config: Config) -> dict[str, Any]:
    """What a task needs to know of the training rows, as JSON. Validation rows never enter it."""
    return BUILT_IN[data.schema.task].fitted_to(data, train_rows, config)


def make_task(schema: Schema, config: Config, fitted: dict[str, Any], metric: Metric | None = None) -> Task:
    kind = BUILT_IN[schema.task] if metric else _sparing(schema, fitted)
    return kind(schema, config, fitted, metric)


def _sparing(schema: Schema, fitted: dict[str, Any]) -> type[Task]:
    """With very many classes, the kind that keeps no more of a validation than the named metric needs."""
    kind = BUILT_IN[schema.task]
    likeliest_suffice = on_labels(fitted["metric"]) or parse(fitted["metric"]).k
    if kind is Multiclass and len(schema.classes) > MANY_CLASSES and likeliest_suffice:
        return ManyClasses
    return ManyLabels if "most_labels" in fitted else kind
