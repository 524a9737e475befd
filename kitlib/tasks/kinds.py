"""Which task the data calls for, and what it learns from a fold's training rows."""

from typing import Any

import numpy as np

from kitlib.base.errors import UserError
from kitlib.config import Config
from kitlib.data import naming
from kitlib.data.dataset import SECOND_RULES, Dataset, Schema
from kitlib.data.tables import listed
from kitlib.metric_names import F_BETA, on_labels, parse
from kitlib.tasks.answers.labels import which_is_positive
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
    fitted = combined(own, BUILT_IN[data.schema.task]).fitted_to(data, train_rows, config)
    require_order(data.schema, fitted["metric"])
    return fitted


def require_order(schema: Schema, metric: str) -> None:
    """Ask for `classes` where the metric depends on their order, and the data does not tell it."""
    if schema.ordered or schema.rules <= SECOND_RULES:
        return
    name = parse(metric)
    for classes in schema.heads or ([schema.classes] if schema.kind.one_class else []):
        if name.family == "kappa" and len(classes) > 2 and not naming.are_numbers(classes):
            raise UserError(
                f'metric="kappa" needs the order of the grades {listed(classes, 8)}.\n'
                f"List them from low to high in `classes`. In alphabetical order, that is classes={classes[:30]}."
            )
    of_one_class = name.family in ("pauc", "pf1") or (name.family == F_BETA and name.average is None)
    two_classes = BUILT_IN[schema.task] is Binary
    if of_one_class and two_classes and naming.yes_of(schema.classes) is None:
        raise which_is_positive(f"metric={metric!r} scores one of two classes", schema.classes)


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
