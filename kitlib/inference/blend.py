"""A blend's weights and decisions, and what they score on rows that they were not fitted on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kitlib import metric_names
from kitlib.base.errors import UserError
from kitlib.base.report import say, warn
from kitlib.inference.ensemble import weighted_mean
from kitlib.inference.evidence import Evidence, gather
from kitlib.inference.member import Member
from kitlib.tasks import kinds
from kitlib.tasks.task import Task
from kitlib.tasks.thresholds import Tuner, Tuning, tuner_for

PARTS = 5
LEAST_WEIGHT = 0.01  # a run with less is not worth its time at inference
# The metric itself is searched only where that is quick.
SEARCH_WIDTH, SEARCH_NUMBERS, TRIES_A_RUN = 30, 200_000, 12


class Scoring(NamedTuple):
    task: Task
    tuner: Tuner | None  # a recipe's own metric or answers make their own decisions
    higher_is_better: bool


class Fitted(NamedTuple):
    task: Task
    rows: int
    weights: list[float]
    tuning: Tuning
    score: float
    untuned: float
    scores: list[float]  # of each run alone


def fit(members: list[Member], lead: Member, metric: str | None, tune: bool) -> Fitted:
    """A blend that does not beat its best member becomes that member."""
    task, tuner, higher_is_better = _scoring(members, lead, metric)
    evidence = gather(members, lead, task)
    say(f"Fitting a blend for {task.metric_name} on {len(evidence.units):,} validation rows.")
    sign = 1 if higher_is_better else -1
    fitted = _cross_fit(evidence, tuner if tune else None, sign)
    merits = np.nan_to_num(sign * np.array(fitted.scores), nan=-np.inf)
    best = int(merits.argmax())
    nothing_fitted = len(members) == 1 and not fitted.tuning
    if nothing_fitted or not sign * fitted.score <= merits[best]:  # also where the metric is undefined
        return fitted
    score = fitted.scores[best]
    say(
        f"The blend's {task.metric_name} of {fitted.score:.4f} does not beat the {score:.4f} "
        f"of {members[best].name!r}, "
        "so it becomes that run alone."
    )
    weights = [float(at == best) for at in range(len(members))]
    return fitted._replace(weights=weights, tuning={}, score=score, untuned=score)


def _scoring(members: list[Member], lead: Member, metric: str | None) -> Scoring:
    """`metric` if it is given, else the recipe's own of `lead`, else the first that a run set and that suits `lead`."""
    kind = str(lead.schema.task)
    if lead.truth.own_metric and metric is None:
        task = lead.own_task()
        found = Scoring(task.without_recipe() or task, None, task.higher_is_better)
    elif lead.truth.own_metric and lead.truth.kind is None:
        raise UserError(f"Only the recipe of {lead.name!r} can score its predictions.\nLeave `metric` out.")
    else:
        named = filter(None, (member.run.config.metric for member in (lead, *members)))
        suiting = (name for name in named if metric_names.parse(name).family in metric_names.ALLOWED[kind])
        chosen = metric or next(suiting, None)
        if metric:
            kinds.require_order(lead.schema, metric)
        task = lead.task(chosen and metric_names.choose(kind, chosen), kinds.BUILT_IN[kind])
        found = Scoring(task, tuner_for(task) if lead.truth.kind else None, task.higher_is_better)
    metrics = {member.name: member.run.status["metric"] for member in members}
    others = [f"{own} of {name!r}" for name, own in metrics.items() if own != task.metric_name]
    if others and metric is None:
        warn(
            f"The blend is fitted for {task.metric_name}, not for the {' or the '.join(others)}. `metric` sets another."
        )
    return found


def _cross_fit(evidence: Evidence, tuner: Tuner | None, sign: int) -> Fitted:
    """Each part of the rows is predicted by a blend fitted on the other parts. The final one is fitted on all."""

    def mean(weights: Sequence[float], rows: np.ndarray) -> np.ndarray:
        return weighted_mean(weights, [own[rows] for own in evidence.predictions])

    def fitted_on(rows: np.ndarray) -> tuple[list[float], Tuning]:
        weights = _weights(evidence, rows, sign)
        return weights, tuner.fit(mean(weights, rows), evidence.targets[rows]) if tuner else {}

    every = np.arange(len(evidence.units))
    parts = np.unique(evidence.units, return_inverse=True)[1] % PARTS
    untuned, tuned = np.empty_like(evidence.predictions[0]), np.empty_like(evidence.predictions[0])
    for part in np.unique(parts):
        weights, tuning = fitted_on(every[parts != part])
        untuned[parts == part] = held_out = mean(weights, every[parts == part])
        tuned[parts == part] = tuner.apply(held_out, tuning) if tuner else held_out
    score, before, *scores = (evidence.score(found, every) for found in (tuned, untuned, *evidence.predictions))
    return Fitted(evidence.task, len(every), *fitted_on(every), score, before, scores)


def _weights(evidence: Evidence, rows: np.ndarray, sign: int) -> list[float]:
    """Least squares, and from there a search for the metric, unless that counts decisions: its steps are noise."""
    task, count = evidence.task, len(evidence.predictions)
    if count == 1:
        return [1.0]
    products, shape = evidence.error_products, evidence.predictions[0].shape
    weights = np.full(count, 1 / count) if products is None else _least_squares(products[rows].mean(axis=0))
    counts_decisions = task.own_metric is None and (task.ranks or metric_names.on_labels(task.metric_name))
    if products is None or (len(shape) == 2 and shape[1] <= SEARCH_WIDTH and not counts_decisions):
        some = rows[np.argsort(evidence.units[rows], kind="stable")[: SEARCH_NUMBERS // shape[1]]]
        weights = _searched(evidence, np.sort(some), weights, sign)
    weights = np.where(weights < min(LEAST_WEIGHT, weights.max()), 0, weights)
    return (weights / weights.sum()).tolist()


def _least_squares(products: np.ndarray) -> np.ndarray:
    """Weights of at least 0 that sum to 1. A slight ridge lets runs that are alike share theirs."""
    from scipy.optimize import minimize

    count = len(products)
    products = products / max(products.diagonal().min(), 1e-6 * products.max(), 1e-30) + 1e-4 * np.eye(count)
    whole = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    start = np.eye(count)[products.diagonal().argmin()]
    options = {"method": "SLSQP", "bounds": [(0, 1)] * count, "constraints": whole, "tol": 1e-10}
    return minimize(
        lambda weights: (weights @ products @ weights, 2 * products @ weights), start, jac=True, **options
    ).x


def _searched(evidence: Evidence, rows: np.ndarray, start: np.ndarray, sign: int) -> np.ndarray:
    from scipy.optimize import minimize

    predictions = [own[rows] for own in evidence.predictions]

    def shares(point: np.ndarray) -> np.ndarray:
        return (point.clip(min=0) + 1e-12) / (point.clip(min=0) + 1e-12).sum()

    def cost(point: np.ndarray) -> float:
        return -sign * evidence.score(weighted_mean(shares(point), predictions), rows)

    before = cost(start)
    if np.isnan(before):  # as for auc without a positive row
        return start
    corners = np.vstack([start, (start + np.eye(len(start))) / 2])
    options = {"initial_simplex": corners, "maxfev": TRIES_A_RUN * len(start), "xatol": 0.01}
    found = minimize(cost, start, method="Nelder-Mead", options=options)
    return shares(found.x) if found.fun < before else start
