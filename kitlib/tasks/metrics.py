"""Scores by name, each over a whole fold. scikit-learn computes those that it has."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kitlib.metric_names import F_BETA, MAP, Name, parse

MOST_GRADES = 30  # with more, a column holds amounts
PARTIAL = 0.2  # pauc is the area above a true-positive rate of 80%, and at most this


class Guess(NamedTuple):
    """A fold's predictions in the forms that metrics ask for."""

    labels: np.ndarray  # the decision, shaped like the targets
    values: np.ndarray  # probabilities, or a regression's values
    odds: np.ndarray  # log odds: they keep their order where probabilities have all become 1

    def part(self, index: Any) -> "Guess":
        return Guess(*(array[index] for array in self))


def compute(name: str, truth: np.ndarray, guess: Guess) -> float:
    """NaN where the metric is undefined, such as AUC on a fold with one class. A NaN in `truth` is left out."""
    metric, missing = parse(name), np.isnan(truth)
    exclusive = guess.labels.ndim < guess.values.ndim  # one class out of several, or the shares of each
    if missing.any():
        rows = ~missing.reshape(len(truth), -1).all(axis=1)
        truth, guess, missing = truth[rows], guess.part(rows), missing[rows]
    if not len(truth):
        return math.nan
    if exclusive or not missing.any():
        return _without_gaps(metric, np.nan_to_num(truth), guess, exclusive)
    if metric.family == MAP or metric.average in ("micro", "samples"):  # a missing label is neither true nor said
        guess = Guess(np.where(missing, 0, guess.labels), guess.values, np.where(missing, -np.inf, guess.odds))
        return _without_gaps(metric, np.nan_to_num(truth), guess, exclusive)
    columns = [np.ix_(~missing[:, at], [at]) for at in np.flatnonzero(~missing.all(axis=0))]
    return defined_mean([_without_gaps(metric, truth[known], guess.part(known), exclusive) for known in columns])


def defined_mean(scores: list[float]) -> float:
    scores = [score for score in scores if not math.isnan(score)]
    return float(np.mean(scores)) if scores else math.nan


def f_beta(metric: Name, truth: Any, labels: Any, average: str = "macro") -> float:
    from sklearn.metrics import fbeta_score

    return float(fbeta_score(truth, labels, beta=metric.beta, average=metric.average or average, zero_division=0))


def quadratic_kappa(truth: np.ndarray, said: np.ndarray) -> float:
    """By the grades' values. scikit-learn's goes by their positions, so a grade that is absent would not count."""
    truth, said = truth.astype(np.float64), said.astype(np.float64)
    by_chance = np.sum(truth**2 + said**2) - 2 * truth.sum() * said.sum() / len(truth)
    return float(1 - np.sum((truth - said) ** 2) / by_chance) if by_chance > 1e-9 else math.nan


def ranked(scores: np.ndarray, count: int) -> np.ndarray:
    """Each row's highest columns, the best first."""
    count = min(count, scores.shape[1])
    best = np.sort(np.argpartition(-scores, count - 1, axis=1)[:, :count], axis=1)  # quicker than sorting them all
    order = np.argsort(-np.take_along_axis(scores, best, axis=1), axis=1, kind="stable")
    return np.take_along_axis(best, order, axis=1)


def average_precision(hits: np.ndarray, wanted: np.ndarray | int = 1) -> float:
    """Kaggle's MAP@k. `hits` says which of a row's k ranked labels are right, and `wanted` how many it truly has."""
    count = hits.shape[1]
    precisions = hits * hits.cumsum(axis=1) / np.arange(1, count + 1)
    return float(np.mean(precisions.sum(axis=1) / np.clip(wanted, 1, count)))


def _without_gaps(metric: Name, truth: np.ndarray, guess: Guess, exclusive: bool) -> float:
    from sklearn import metrics as sk  # it takes a second, which a process that only predicts is spared

    with warnings.catch_warnings(action="ignore"):  # about folds with a single class, or nearly as many as rows
        if metric.family in ("rmse", "mae", "r2"):
            score = {"rmse": sk.root_mean_squared_error, "mae": sk.mean_absolute_error, "r2": sk.r2_score}
            return float(np.mean(score[metric.family](truth, guess.values, multioutput="raw_values")))
        if metric.family in ("log_loss", "kl") and exclusive and truth.ndim == 1:
            return float(sk.log_loss(truth.astype(np.int64), guess.values, labels=np.arange(guess.values.shape[1])))
        if metric.family in ("log_loss", "kl"):
            return _of_likelihood(metric.family, truth, guess, exclusive)
        if metric.family == "pf1":
            return _column_mean(_probabilistic_f1, _shares(truth, guess, exclusive), guess.values)
        if exclusive and truth.ndim > 1:  # the others want one true class
            truth = truth.argmax(axis=1)
        if metric.family in ("auc", "pauc", MAP):
            return _of_order(metric, _shares(truth, guess, exclusive) >= 0.5, guess.odds)
        if metric.family == "kappa":
            # Only a regression on grades such as 1.5 decides on anything but whole numbers.
            grades = truth if guess.labels.dtype.kind == "f" else np.rint(truth)
            return _column_mean(quadratic_kappa, grades, guess.labels)
        truth, labels = np.rint(truth).astype(np.int64), guess.labels.astype(np.int64)
        if metric.family == "accuracy":
            return float(np.mean(truth.ravel() == labels.ravel()))
        if metric.family == F_BETA:
            return _f_score(metric, truth, labels, exclusive)
    raise NotImplementedError(f"{metric.family} is in metric_names.py, but nothing computes it")


def _shares(truth: np.ndarray, guess: Guess, exclusive: bool) -> np.ndarray:
    """The truth with a column for each class."""
    return truth[:, None] == np.arange(guess.values.shape[1]) if exclusive and truth.ndim == 1 else truth


def _column_mean(score: Callable[[np.ndarray, np.ndarray], float], truth: np.ndarray, said: np.ndarray) -> float:
    return defined_mean(list(map(score, truth.reshape(len(truth), -1).T, said.reshape(len(truth), -1).T)))


def _of_likelihood(family: str, truth: np.ndarray, guess: Guess, exclusive: bool) -> float:
    """KL is the log loss less the truth's own entropy. scikit-learn takes no soft labels."""
    from scipy.special import entr

    if exclusive:
        loss, entropy = (truth * np.logaddexp(0, -guess.odds)).sum(axis=1), entr(truth).sum(axis=1)
    else:
        loss, entropy = np.logaddexp(0, guess.odds) - truth * guess.odds, entr(truth) + entr(1 - truth)
    return float(np.mean(loss - entropy if family == "kl" else loss))


def _probabilistic_f1(truth: np.ndarray, chances: np.ndarray) -> float:
    return 2 * (truth * chances).sum() / (truth.sum() + chances.sum()) if truth.any() else math.nan


def _of_order(metric: Name, positive: np.ndarray, odds: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    def area(column: np.ndarray, odds: np.ndarray) -> float:
        if column.all() or not column.any():
            return math.nan
        if metric.family == "auc":
            return roc_auc_score(column, odds)
        # scikit-learn bounds the false-positive rate, so the classes change places. It maps chance to 0.5.
        scaled, chance = roc_auc_score(~column, -odds, max_fpr=PARTIAL), PARTIAL**2 / 2
        return chance + (2 * scaled - 1) * (PARTIAL - chance)

    if metric.family == MAP:
        return average_precision(np.take_along_axis(positive, ranked(odds, metric.k), axis=1), positive.sum(axis=1))
    return _column_mean(area, positive, odds)


def _f_score(metric: Name, truth: np.ndarray, labels: np.ndarray, exclusive: bool) -> float:
    if truth.size > len(truth):  # several labels
        return f_beta(metric, truth, labels)
    if truth.ndim > 1:  # one label of a multilabel task: only its yes counts
        return f_beta(metric._replace(average="binary"), truth, labels)
    if metric.average == "samples":  # the same, where each image has one class
        return f_beta(metric._replace(average="micro"), truth, labels)
    return f_beta(metric, truth, labels, "macro" if exclusive else "binary")


def sigmoid(odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -odds))


def odds_against_the_rest(logits: np.ndarray) -> np.ndarray:
    """Each class's log odds under a softmax, exact also where its probability rounds to 1."""
    others = np.pad(logits, ((0, 0), (1, 1)), constant_values=-np.inf)
    before = np.logaddexp.accumulate(others[:, :-2], axis=1)
    after = np.logaddexp.accumulate(others[:, :1:-1], axis=1)[:, ::-1]
    return logits - np.logaddexp(before, after)


def pool(values: np.ndarray, groups: np.ndarray, how: np.ufunc = np.add) -> np.ndarray:
    """Reduce the rows of each group. Groups are numbered from 0, without gaps."""
    order = np.argsort(groups, kind="stable")
    return how.reduceat(values[order], np.flatnonzero(np.diff(groups[order], prepend=-1)))


def pool_mean(values: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    return values if groups is None else pool(values, groups) / np.bincount(groups)[:, None]


def pool_odds(odds: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """The log odds of each group's mean probability."""
    if groups is None:
        return odds
    yes, no = (pool(-np.logaddexp(0, sign * odds), groups, np.logaddexp) for sign in (-1, 1))
    return yes - no
