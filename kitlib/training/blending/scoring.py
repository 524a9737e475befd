"""Which metric a blend is fitted for, and the task that scores it."""

from typing import NamedTuple

from kitlib import metric_names
from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.tasks import kinds
from kitlib.tasks.contract import Task
from kitlib.tasks.tuning import Tuner
from kitlib.training.blending.member import Member


class Scoring(NamedTuple):
    task: Task
    tuner: Tuner | None  # a recipe's own metric or answers make their own decisions
    higher_is_better: bool


def choose(members: list[Member], lead: Member, metric: str | None) -> Scoring:
    """`metric` if it is given, else the recipe's own of `lead`, else the first that a run set and that suits `lead`."""
    name, chosen = str(lead.schema.task), metric
    if lead.truth.own_metric and metric is None:
        task = lead.own_task()
        found = Scoring(task.without_recipe() or task, None, task.higher_is_better)
    else:
        if lead.truth.own_metric and lead.truth.kind is None:
            raise UserError(f"Only the recipe of {lead.name!r} can score its predictions.\nLeave `metric` out.")
        if metric is None:
            named = filter(None, (member.run.config.metric for member in (lead, *members)))
            chosen = next((one for one in named if metric_names.parse(one).family in metric_names.ALLOWED[name]), None)
        task = lead.task(chosen and metric_names.choose(name, chosen), kinds.BUILT_IN[name])
        found = Scoring(task, task.tuner() if lead.truth.kind else None, task.higher_is_better)
    others = [f"{own} of {one.name!r}" for one in members if (own := one.run.status["metric"]) != task.metric]
    if others and metric is None:
        warn(f"The blend is fitted for {task.metric}, not for the {' or the '.join(others)}. `metric` sets another.")
    return found
