"""One run of a blend. Its recipe and its data are opened only if something is needed that the run has not stored."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError
from kitlib.config import Config, changed
from kitlib.data.tables import listed
from kitlib.feed.dataset import FIRST_RULES, Schema
from kitlib.session.checkpoint import read_state
from kitlib.tasks import kinds
from kitlib.tasks.contract import Task
from kitlib.training.blending import truth
from kitlib.training.experiment import Experiment
from kitlib.training.recipes.recipe import Recipe
from kitlib.training.run import Run


class Member:
    """`locate` gives a run's settings for this machine."""

    def __init__(self, name: str, run: Run, locate: Callable[[Run], Config]) -> None:
        self.name, self.run, self.schema, self._locate = name, run, run.schema, locate
        self.folds, self.run_id = run.folds_with("result.ckpt"), run.read("settings")["run_id"]

    @cached_property
    def config(self) -> Config:
        return self._locate(self.run)

    @cached_property
    def recipe(self) -> Recipe:
        self.run.show_recipe()
        return self.run.load_recipe()

    @cached_property
    def experiment(self) -> Experiment:
        # Under the first rules a recipe had no say in the data, and its metric was a function of that name.
        needless = self.schema.rules == FIRST_RULES and "metric" not in self.run.recipe
        experiment = Experiment(self.config, Recipe(None) if needless else self.recipe, self.run.host, self.run)
        now = experiment.identity()["fingerprint"]
        if any(now.get(part) != value for part, value in self.run.read("data")["fingerprint"].items()):
            raise UserError(
                f"{self.config.data} is not the data that the run {self.name!r} trained on.\nBring back that data."
            )
        return experiment

    @cached_property
    def truth(self) -> truth.Truth:
        return truth.read(self.run) or truth.of(self.experiment, self.folds)

    def task(self, metric: str | None = None, kind: type[Task] | None = None) -> Task:
        """A built-in one where that reads and answers as the run does. `metric` replaces the run's built-in one."""
        if self.truth.kind is None:
            return self.own_task(metric)
        return (kind or kinds.BY_NAME[self.truth.kind])(*self._arguments(metric))

    def own_task(self, metric: str | None = None) -> Task:
        return kinds.make_task(*self._arguments(metric), self.recipe.metric, self.recipe.task)

    def _arguments(self, metric: str | None) -> tuple[Schema, Config, dict[str, Any]]:
        fitted = self.run.read(f"fold{self.folds[0]}/task")["fitted"] | ({"metric": metric} if metric else {})
        return self.schema, changed(self.run.config, task=self.schema.task), fitted

    def records(self) -> np.ndarray:
        results = (read_state(self.run.folder / f"fold{fold}" / "result.ckpt") for fold in self.folds)
        return np.concatenate([result["best"]["records"][:, 1:] for result in results])

    def as_of(self, lead: "Member", predictions: np.ndarray) -> np.ndarray:
        """In the columns of `lead`: by the classes' names, or as the expected value if that is a regression."""
        classes, wanted = self.schema.classes, lead.schema.classes
        if (self.schema.task, classes) == (lead.schema.task, wanted):
            return predictions
        if predictions.shape[1] == 1 and len(classes) == 2:  # two classes share one output
            predictions = np.hstack([1 - predictions, predictions])
        if predictions.shape[1] != len(classes):
            raise unlike(self, lead, "the predictions of its own task do not go by class")
        if self.schema.kind != lead.schema.kind:
            return predictions @ _numbers(classes)[:, None].astype(np.float32)
        return predictions[:, pd.Index(classes).get_indexer(pd.Index(wanted))[-lead.task().width :]]


def lead_of(members: list[Member]) -> Member:
    """The member whose task the blend takes. Runs that predict something else are refused."""
    lead = next((member for member in members if member.schema.kind.numbers), members[0])
    for member in members:
        own, other = member.schema, lead.schema
        if own.kind.one_class and other.kind.numbers and len(other.classes) == 1:
            if np.isnan(_numbers(own.classes)).any():
                raise unlike(
                    member, lead, f"that is a regression, and the classes {listed(own.classes, 4)} are no numbers"
                )
        elif own.kind != other.kind:
            raise unlike(member, lead, f"its task is {own.task}, and the other's is {other.task}")
        elif odd := sorted(set(own.classes) ^ set(other.classes)):
            raise unlike(member, lead, f"only one of them predicts {listed(odd, 4)}")
        if member.run.config.average_by != lead.run.config.average_by:
            raise unlike(member, lead, "they differ in `average_by`")
    return lead


def unlike(member: Member, lead: Member, cause: str) -> UserError:
    return UserError(
        f"The run {member.name!r} cannot be blended with {lead.name!r}: {cause}.\nLeave one of them out of `runs`."
    )


def _numbers(classes: list[str]) -> np.ndarray:
    return pd.to_numeric(pd.Series(classes), errors="coerce").to_numpy(np.float64)
