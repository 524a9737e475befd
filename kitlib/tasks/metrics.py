"""Scores by name, each over a whole fold. scikit-learn computes them."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from kitlib.base.errors import UserError

# The first of each task is its default.
ALLOWED = {
    "binary": ("auc", "accuracy", "f1", "kappa", "log_loss", "rmse"),
    "multiclass": ("accuracy", "auc", "f1", "kappa", "log_loss"),
    "multilabel": ("auc", "accuracy", "f1", "log_loss", "rmse"),
    "regression": ("rmse", "kappa", "accuracy"),
    "segmentation": ("dice",),
}
LOWER_IS_BETTER = ("log_loss", "rmse")
ON_LABELS = ("accuracy", "f1", "kappa")


class Guess(NamedTuple):
    """A fold's predictions in the forms that metrics ask for."""

    labels: np.ndarray  # the decision, shaped like the targets
    values: np.ndarray  # probabilities, or a regression's values
    odds: np.ndarray  # log odds: they keep their order where probabilities have all become 1


def choose(task: str, name: str | None) -> str:
    if name is not None and name not in ALLOWED[task]:
        raise UserError(
            f"metric={name!r} cannot score a {task} task.\n"
            f"Use one of: {', '.join(ALLOWED[task])}; or define metric(targets, predictions) in the recipe."
        )
    return name or ALLOWED[task][0]


def compute(name: str, truth: np.ndarray, guess: Guess) -> float:
    """NaN where the metric is undefined, such as AUC on a fold with one class."""
    from sklearn import metrics

    exclusive = truth.ndim < guess.values.ndim  # one class a row, out of several
    if name == "auc":
        positive = truth[:, None] == np.arange(guess.odds.shape[1]) if exclusive else truth >= 0.5
        columns = zip(positive.reshape(len(truth), -1).T, guess.odds.reshape(len(truth), -1).T, strict=True)
        areas = [metrics.roc_auc_score(column, odds) for column, odds in columns if column.any() and not column.all()]
        return float(np.mean(areas)) if areas else math.nan
    if name == "rmse":
        return float(np.mean(metrics.root_mean_squared_error(truth, guess.values, multioutput="raw_values")))
    if name == "log_loss":
        if exclusive:
            return float(metrics.log_loss(truth, guess.values, labels=np.arange(guess.values.shape[1])))
        return float(np.mean(np.logaddexp(0, guess.odds) - truth * guess.odds))  # scikit-learn takes no soft labels

    truth, labels = np.rint(truth).astype(np.int64), guess.labels.astype(np.int64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about folds with a single class, or with nearly as many classes as rows
        if name == "accuracy":
            return float(metrics.accuracy_score(truth.ravel(), labels.ravel()))
        if name == "f1":
            average = "macro" if exclusive or truth.size > len(truth) else "binary"
            return float(metrics.f1_score(truth, labels, average=average, zero_division=0))
        # Every grade in the range is listed, or a grade that is absent would bring its neighbours closer.
        grades = np.arange(min(truth.min(), labels.min()), max(truth.max(), labels.max()) + 1)
        pairs = zip(truth.reshape(len(truth), -1).T, labels.reshape(len(truth), -1).T, strict=True)
        return float(np.mean([metrics.cohen_kappa_score(*pair, labels=grades, weights="quadratic") for pair in pairs]))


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


def pool_mean(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return pool(values, groups) / np.bincount(groups)[:, None]


def pool_odds(odds: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The log odds of each group's mean probability."""
    yes, no = (pool(-np.logaddexp(0, sign * odds), groups, np.logaddexp) for sign in (-1, 1))
    return yes - no
