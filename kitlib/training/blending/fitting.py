"""A blend's weights and decisions, and what they score on rows that they were not fitted on."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kitlib import metric_names
from kitlib.tasks.tuning import Tuner, Tuning
from kitlib.training.blending.evidence import Evidence

PARTS = 5
LEAST_WEIGHT = 0.01  # a run with less is not worth its time at inference
# The metric itself is searched only where that is quick.
SEARCH_WIDTH, SEARCH_NUMBERS, TRIES_A_RUN = 30, 200_000, 12


class Fitted(NamedTuple):
    weights: list[float]
    tuning: Tuning
    score: float
    untuned: float
    scores: list[float]  # of each run alone


def fit(evidence: Evidence, tuner: Tuner | None, higher_is_better: bool) -> Fitted:
    """Each part of the rows is predicted by a blend fitted on the other parts. The final one is fitted on all."""

    def mean(weights: Sequence[float], rows: np.ndarray) -> np.ndarray:
        return weighted(weights, (own[rows] for own in evidence.predictions))

    def on(rows: np.ndarray) -> tuple[list[float], Tuning]:
        weights = _weights(evidence, rows, 1 if higher_is_better else -1)
        return weights, tuner.fit(mean(weights, rows), evidence.targets[rows]) if tuner else {}

    every, parts = np.arange(len(evidence.units)), np.unique(evidence.units, return_inverse=True)[1] % PARTS
    untuned, tuned = np.empty_like(evidence.predictions[0]), np.empty_like(evidence.predictions[0])
    for part in np.unique(parts):
        weights, tuning = on(every[parts != part])
        untuned[parts == part] = held_out = mean(weights, every[parts == part])
        tuned[parts == part] = tuner.apply(held_out, tuning) if tuner else held_out
    score, before, *scores = (evidence.score(found, every) for found in (tuned, untuned, *evidence.predictions))
    return Fitted(*on(every), score, before, scores)


def weighted(weights: Iterable[float], predictions: Iterable[np.ndarray]) -> np.ndarray:
    return np.asarray(sum(weight * own for weight, own in zip(weights, predictions, strict=True)))


def _weights(evidence: Evidence, rows: np.ndarray, sign: int) -> list[float]:
    """Least squares, and from there a search for the metric, unless that counts decisions: its steps are noise."""
    task, count = evidence.task, len(evidence.predictions)
    if count == 1:
        return [1.0]
    products, shape = evidence.error_products, evidence.predictions[0].shape
    weights = np.full(count, 1 / count) if products is None else _least_squares(products[rows].mean(axis=0))
    counts_decisions = task.own_metric is None and (task.ranks or metric_names.on_labels(task.metric))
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
        return -sign * evidence.score(weighted(shares(point), predictions), rows)

    if np.isnan(before := cost(start)):  # as for auc without a positive row
        return start
    corners = np.vstack([start, (start + np.eye(len(start))) / 2])
    options = {"initial_simplex": corners, "maxfev": TRIES_A_RUN * len(start), "xatol": 0.01}
    found = minimize(cost, start, method="Nelder-Mead", options=options)
    return shares(found.x) if found.fun < before else start
