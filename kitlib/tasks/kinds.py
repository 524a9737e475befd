"""Making a task: the built-in one that the data calls for, with the recipe's subclass of kit.Task on top."""

import contextlib
import difflib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from kitlib import metric_names
from kitlib.base.errors import UserError
from kitlib.config import Config
from kitlib.data.image_table import ImageTable
from kitlib.data.labels import LabelSets
from kitlib.data.meta import fit_meta
from kitlib.data.schema import Schema, are_numbers, yes_of
from kitlib.data.tables import listed, read_table
from kitlib.tasks import submission
from kitlib.tasks.classification import LIKELIEST, Binary, Heads, ManyClasses, ManyLabels, Multiclass, Multilabel
from kitlib.tasks.regression import Regression
from kitlib.tasks.segmentation import Segmentation
from kitlib.tasks.task import HOOKS, Metric, Task, own_members

MANY_CLASSES = 300  # above this, an image's record holds only its likeliest classes
BUILT_IN: dict[str | None, type[Task]] = {
    "binary": Binary,
    "multiclass": Multiclass,
    "multihead": Heads,
    "multilabel": Multilabel,
    "regression": Regression,
    "segmentation": Segmentation,
}
# oof.ckpt and truth.ckpt store these names, so a class that is renamed must keep its entry.
BY_NAME = {kind.__name__: kind for kind in (*BUILT_IN.values(), ManyClasses, ManyLabels)}


def fit_task(data: ImageTable, train_rows: np.ndarray, config: Config, own: type[Task] | None = None) -> dict[str, Any]:
    """What a task needs to know of the training rows, as JSON. Validation rows never enter it."""
    schema, kind = data.schema, BUILT_IN[data.schema.task]
    fitted: dict[str, Any] = {"metric": _metric_name(data, config)}
    require_order(schema, fitted["metric"])
    if config.balance != "none" and (schema.kind.numbers or schema.kind.masks):
        raise UserError(
            f"balance={config.balance!r} needs a class for each image, and this is {schema.task}.\nLeave it out."
        )
    if not own_members(own).keys() & {"targets", "answers"}:  # otherwise the recipe decides what a sample gets
        fitted["columns"] = [column for column in data.table if column != schema.id]
    if config.meta:
        fitted["meta"] = fit_meta(data.table.iloc[train_rows], list(config.meta))
    if isinstance(data.targets, np.ndarray) and not schema.photographs:
        if not schema.kind.numbers and (data.targets % 1 > 0).any():
            fitted["soft"] = True
        if np.isnan(data.targets).any():
            fitted["gaps"] = True
    if isinstance(data.targets, LabelSets) and _spares_labels(data, config):
        fitted["most_labels"] = int(data.targets.sizes().max())
    return fitted | _on_top(own, kind).fitted_to(data, train_rows, config)


def make_task(
    schema: Schema, config: Config, fitted: dict[str, Any], metric: Metric | None = None, own: type[Task] | None = None
) -> Task:
    """`metric` and `own` are the recipe's function and its subclass of kit.Task."""
    sees_predictions = metric is not None or own_members(own).keys() & {"metric", "answers"}  # so none can be spared
    kind = BUILT_IN[schema.task] if sees_predictions else _sparing(schema, fitted)
    task = _on_top(own, kind)(schema, config, fitted, metric)
    if own:
        _check_made(task, kind(schema, config, fitted, metric))
    return task


def own_targets(own: type[Task] | None, config: Config) -> Callable[..., Any] | None:
    """For the reader. They decide the kind of task, so they are asked of an object that knows only the settings."""
    if own is None or "targets" not in own_members(own):
        return None

    def targets(table: pd.DataFrame, built_in: Callable[[pd.DataFrame], np.ndarray]) -> Any:
        task = object.__new__(own)
        task.config, task._read_targets = config, built_in
        return task.targets(table)

    return targets


def require_order(schema: Schema, metric: str) -> None:
    """Ask for `classes` where the metric depends on their order, and the data does not tell it."""
    if schema.ordered or schema.literal:
        return
    name = metric_names.parse(metric)
    for classes in [schema.classes] if schema.kind.one_class else schema.heads:
        if name.family == "kappa" and len(classes) > 2 and not are_numbers(classes):
            raise UserError(
                f'metric="kappa" needs the order of the grades {listed(classes, 8)}.\n'
                f"List them from low to high in `classes`. In alphabetical order, that is classes={classes[:30]}."
            )
    of_one_class = name.family in ("pauc", "pf1") or (name.family == metric_names.F_BETA and name.average is None)
    if of_one_class and BUILT_IN[schema.task] is Binary and yes_of(schema.classes) is None:
        raise submission.which_is_positive(f"metric={metric!r} scores one of two classes", schema.classes)


def check_subclass(own: type[Task], recipe: str) -> None:
    """Refuse a near miss of a hook's name that the recipe does not use: the built-in one would run in its place."""
    for name in own_members(own).keys() - HOOKS:
        within = ["losses"] if "loss" in name else [hook for hook in HOOKS if hook in name]
        meant = within or difflib.get_close_matches(name, HOOKS, 1, 0.7)
        if meant and not name.startswith("_") and not re.search(rf"\.{name}\b", recipe):
            raise UserError(
                f"kitlib would never use {own.__name__}.{name}.\n"
                f"Name it {meant[0]!r}, or begin its name with _ if it is a helper of your own."
            )


def _on_top(own: type[Task] | None, built_in: type[Task]) -> type[Task]:
    return type(own.__name__, (own, built_in), {"__module__": own.__module__}) if own else built_in


def _metric_name(data: ImageTable, config: Config) -> str:
    """Unless it is set, a sample that ranks several classes calls for map@k."""
    sample, schema = config.sample or data.sample, data.schema
    if sample and not config.metric and BUILT_IN[schema.task] is Multiclass and not schema.photographs:
        with contextlib.suppress(UserError):  # the check of the submission says what is wrong with it
            ranking = submission.ranking_in(read_table(str(sample), rows=100).iloc[:, 1:2], schema.classes)
            if ranking and not ranking.with_confidence:
                return f"map@{ranking.length}"
    return metric_names.choose(str(schema.task), config.metric)


def _spares_labels(data: ImageTable, config: Config) -> bool:
    """Whether `ManyLabels` can give the score. Rows that are scored as one need all their probabilities."""
    averaged = config.average_by or not data.ids.is_unique
    metric = metric_names.parse(config.metric or "auc")
    known = metric.family in ("auc", "accuracy", "log_loss", "kl", metric_names.F_BETA, metric_names.MAP)
    return known and metric.k <= LIKELIEST and not averaged


def _sparing(schema: Schema, fitted: dict[str, Any]) -> type[Task]:
    """With very many classes, the kind that keeps no more of a validation than the named metric needs."""
    kind = BUILT_IN[schema.task]
    likeliest_suffice = metric_names.on_labels(fitted["metric"]) or metric_names.parse(fitted["metric"]).k
    if kind is Multiclass and len(schema.classes) > MANY_CLASSES and likeliest_suffice:
        return ManyClasses
    return ManyLabels if "most_labels" in fitted else kind


def _check_made(task: Task, built_in: Task) -> None:
    """What would pass unnoticed in a recipe's task."""
    name, members = type(task).__name__, own_members(type(task))
    taken = [member for member in members if member in dir(built_in) and member not in HOOKS]
    taken += ["metric"] if "metric" in members and built_in.own_metric else []  # the recipe has one of its own
    taken += ["answers"] if "answers" in members and task.schema.kind.masks else []
    taken += ["higher_is_better"] if "higher_is_better" in members and not task.own_metric else []
    if taken:
        raise UserError(f"{name}.{taken[0]} cannot be defined here.\nRemove it, or rename it. See docs/recipes.md.")
    for member, value in (members | vars(task)).items():
        parameters = value.parameters() if isinstance(value, nn.Module) else [value]
        if any(isinstance(one, nn.Parameter) and one.requires_grad for one in parameters):
            raise UserError(
                f"{name}.{member} has weights, which a task neither trains nor saves.\n"
                "Make it a part of the model, and let the model return what the loss needs."
            )
    if callable(task.outputs):  # written as a method
        vars(task)["outputs"] = task.outputs()
