"""Which task the data calls for, and what it learns from a fold's training rows."""

from typing import Any

import numpy as np

from kitlib.config import Config
from kitlib.feed.dataset import Dataset, Schema
from kitlib.metric_names import on_labels, parse
from kitlib.tasks.classification import Binary, ManyClasses, ManyLabels, Multiclass, Multilabel
from kitlib.tasks.contract import Metric, Task
from kitlib.tasks.heads import Heads
from kitlib.tasks.own.around import combined, defines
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


def fit_task(data: Dataset, train_rows: np.ndarray, config: Config, own: type[Task] | None = None) -> dict[str, Any]:
    """What a task needs to know of the training rows, as JSON. Validation rows never enter it."""
    return combined(own, BUILT_IN[data.schema.task]).fitted_to(data, train_rows, config)


def make_task(
    schema: Schema, config: Config, fitted: dict[str, Any], metric: Metric | None = None, own: type[Task] | None = None
) -> Task:
    """`metric` and `own` are the recipe's function and its subclass of kit.Task."""
    kind = BUILT_IN[schema.task] if keeps_all(metric, own) else _sparing(schema, fitted)
    return combined(own, kind)(schema, config, fitted, metric)


def keeps_all(metric: Metric | None, own: type[Task] | None) -> bool:
    """Whether the recipe is handed a validation's predictions, so that none can be spared."""
    return metric is not None or defines(own, "metric", "answers")


def _sparing(schema: Schema, fitted: dict[str, Any]) -> type[Task]:
    """With very many classes, the kind that keeps no more of a validation than the named metric needs."""
    kind = BUILT_IN[schema.task]
    likeliest_suffice = on_labels(fitted["metric"]) or parse(fitted["metric"]).k
    if kind is Multiclass and len(schema.classes) > MANY_CLASSES and likeliest_suffice:
        return ManyClasses
    return ManyLabels if "most_labels" in fitted else kind
