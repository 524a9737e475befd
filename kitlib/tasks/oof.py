"""A fold's out-of-fold table: the truth beside the predictions."""

from typing import Any

import numpy as np
import pandas as pd

from kitlib.data.image_table import likeliest
from kitlib.tasks.classification import Classification, Multilabel
from kitlib.tasks.regression import Regression
from kitlib.tasks.segmentation import Segmentation
from kitlib.tasks.task import Task
from kitlib.tasks.wide import ManyClasses, ManyLabels


def oof_table(task: Task, records: np.ndarray, targets: Any = None) -> pd.DataFrame:
    """Masks are not kept, so a segmentation's table holds each image's scores."""
    plain = task.without_recipe()
    if isinstance(plain, Segmentation):
        kinds = ["dice", "pixels"] if plain.pools_pixels else [plain.metric_name]
        return pd.DataFrame(records, columns=[f"{kind}_{name}" for kind in kinds for name in plain.classes])
    answers = _built_in_answers(plain, records) if plain else _own_answers(task, records)
    return pd.concat([_truth(task, targets), answers], axis=1)


def _built_in_answers(task: Task, records: np.ndarray) -> pd.DataFrame:
    if isinstance(task, ManyClasses | ManyLabels):
        return task.kept_answers(records)
    predictions = records if isinstance(task, Regression) else task.predictions_of(records)
    assert predictions is not None
    return task.answers(predictions)


def _own_answers(task: Task, records: np.ndarray) -> pd.DataFrame:
    predictions = task.predictions_of(records)
    assert predictions is not None
    table = task.checked_answers(predictions) if "answers" in task.own_hooks else task.table(predictions)
    return table.rename(columns=lambda name: name if name.startswith(("prediction", "prob_")) else f"prediction_{name}")


def _truth(task: Task, targets: Any) -> pd.DataFrame:
    if isinstance(task, Regression):
        return task.as_columns("target", targets)
    if not isinstance(task, Classification):
        names = {column: np.array([*head.classes, None], object) for column, head in task.heads.items()}
        return pd.DataFrame({f"target_{column}": names[column][targets[:, at]] for at, column in enumerate(names)})
    table = pd.DataFrame({"target": task.label_names(targets if isinstance(task, Multilabel) else likeliest(targets))})
    if not task.each_class or not task.fitted.keys() & {"soft", "gaps"}:
        return table
    # A name does not tell it all, so each class's own figure follows.
    columns = [f"true_{name}" for name in task.classes[-task.width :]]
    return table.join(pd.DataFrame(targets.reshape(len(targets), -1), columns=columns))
