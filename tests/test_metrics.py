"""Each metric against a computation that shares nothing with it."""

import math

import numpy as np
import pytest
import torch
from scipy import special
from test_tasks import score, task_for

from kitlib import Config, UserError, cli
from kitlib.data.labels import LabelSets
from kitlib.tasks import metrics
from kitlib.tasks.classification import ManyLabels

ROWS, CLASSES = 60, "abcdef"
RNG = np.random.default_rng(0)
ONE = RNG.integers(0, 6, ROWS)
SEVERAL = (RNG.random((ROWS, 6)) < 0.4).astype(np.float32)
SHARES = RNG.dirichlet([0.3] * 6, ROWS)
LOGITS = (RNG.normal(0, 1.5, (ROWS, 6)) + np.eye(6)[ONE] + SEVERAL).astype(np.float32)
SOFTMAX, SIGMOID = special.softmax(LOGITS.astype(float), 1), special.expit(LOGITS.astype(float))


def f_score(beta, true, said):
    hits = np.sum(true * said)
    if not hits:
        return 0
    precision, recall = hits / np.sum(said), hits / np.sum(true)
    return (1 + beta**2) * precision * recall / (beta**2 * precision + recall)


def mean_of(function, *tables):
    return np.mean([function(*rows) for rows in zip(*tables, strict=True)])


def precision_at(k, true, scores):
    found, total = 0, 0
    for place, label in enumerate(sorted(range(len(scores)), key=lambda label: -scores[label])[:k], 1):
        found += true[label]
        total += true[label] * found / place
    return total / min(k, sum(true)) if found else 0


def area_above_80(true, scores):
    """The ROC curve is a staircase, with one step to the right for each negative."""
    rates = [np.mean(scores[true == 1] > negative) for negative in scores[true == 0]]
    return np.mean(np.maximum(np.array(rates) - 0.8, 0))


def expected_of_labels(true, said, chances):
    return {
        "f2": mean_of(lambda *pair: f_score(2, *pair), true.T, said.T),
        "f0.5_macro": mean_of(lambda *pair: f_score(0.5, *pair), true.T, said.T),
        "f1_micro": f_score(1, true, said),
        "f2_samples": mean_of(lambda *pair: f_score(2, *pair), true, said),
        "map@3": mean_of(lambda *pair: precision_at(3, *pair), true, chances),
        "map@10": mean_of(lambda *pair: precision_at(10, *pair), true, chances),
        "pauc": mean_of(area_above_80, true.T, chances.T),
        "pf1": mean_of(lambda *pair: f_score(1, *pair), true.T, chances.T),
    }


def expected_of_values(true, values):
    return {
        "mae": np.abs(true - values).mean(),
        "r2": np.mean(1 - ((true - values) ** 2).sum(0) / ((true - true.mean(0)) ** 2).sum(0)),
    }


def two_sided_kl(true, chances):
    return np.mean(special.rel_entr(true, chances) + special.rel_entr(1 - true, 1 - chances))


def test_multiclass():
    expected = expected_of_labels(np.eye(6)[ONE], np.eye(6)[LOGITS.argmax(1)], SOFTMAX)
    for name, value in (expected | {"kl": -np.log(SOFTMAX[np.arange(ROWS), ONE]).mean()}).items():
        assert score(task_for("multiclass", CLASSES, ONE, metric=name), LOGITS, ONE) == pytest.approx(value), name


def test_multilabel():
    expected = expected_of_labels(SEVERAL, LOGITS > 0, SIGMOID) | expected_of_values(SEVERAL, SIGMOID)
    for name, value in (expected | {"kl": two_sided_kl(SEVERAL, SIGMOID)}).items():
        task = task_for("multilabel", CLASSES, SEVERAL * 0, metric=name)
        assert score(task, LOGITS, SEVERAL) == pytest.approx(value, rel=1e-5), name
        assert task.higher_is_better == (name not in ("kl", "mae"))


def test_binary():
    true, said, chances = SEVERAL[:, 0].astype(int), LOGITS[:, 0] > 0, SIGMOID[:, 0]
    expected = {
        "f2": f_score(2, true, said),
        "f1_macro": (f_score(1, true, said) + f_score(1, 1 - true, ~said)) / 2,
        "f2_samples": np.mean(true == said),
        "pauc": area_above_80(true, chances),
        "pf1": f_score(1, true, chances),
        **expected_of_values(true, chances),
    }
    for name, value in expected.items():
        assert score(task_for("binary", "ab", true, metric=name), LOGITS[:, :1], true) == pytest.approx(value), name
    assert score(task_for("binary", "ab", true, metric="pauc"), true[:, None] * 1.0, true) == pytest.approx(0.2)


def test_regression():
    for name, value in expected_of_values(SHARES, SOFTMAX).items():
        assert task_for("regression", CLASSES, SHARES, metric=name).score(SOFTMAX, SHARES) == pytest.approx(value)


def test_shares_of_classes_count_as_they_are_or_by_the_largest():
    guess = metrics.Guess(LOGITS.argmax(1), SOFTMAX, special.logit(SOFTMAX))
    expected = expected_of_labels(np.eye(6)[SHARES.argmax(1)], np.eye(6)[guess.labels], SOFTMAX)
    expected["kl"] = special.rel_entr(SHARES, SOFTMAX).sum(1).mean()
    expected["log_loss"] = -(SHARES * np.log(SOFTMAX)).sum(1).mean()
    expected["pf1"] = mean_of(lambda *pair: f_score(1, *pair), SHARES.T, SOFTMAX.T)
    for name, value in expected.items():
        assert metrics.compute(name, SHARES, guess) == pytest.approx(value), name


def test_missing_labels_are_left_out():
    truth = np.where(np.random.default_rng(1).random(SEVERAL.shape) < 0.3, np.nan, SEVERAL)
    truth[0], truth[:, 5] = np.nan, np.nan
    known, guess = ~np.isnan(truth), metrics.Guess(LOGITS > 0, SIGMOID, LOGITS)

    def over(axis, function, said):
        lines = zip(*(np.moveaxis(table, axis, 0) for table in (truth, said, known)), strict=True)
        return np.mean([function(true[kept], own[kept]) for true, own, kept in lines if kept.any()])

    expected = {
        "f2": over(1, lambda *pair: f_score(2, *pair), LOGITS > 0),
        "f2_micro": f_score(2, truth[known], LOGITS[known] > 0),
        "f2_samples": over(0, lambda *pair: f_score(2, *pair), LOGITS > 0),
        "map@2": over(0, lambda *pair: precision_at(2, *pair), LOGITS),
        "accuracy": over(1, lambda true, said: np.mean(true == said), LOGITS > 0),
        "pauc": over(1, area_above_80, LOGITS),
        "kl": over(1, two_sided_kl, SIGMOID),
        "mae": over(1, lambda true, said: np.abs(true - said).mean(), SIGMOID),
    }
    for name, value in expected.items():
        assert metrics.compute(name, truth, guess) == pytest.approx(value, rel=1e-5), name
    one_class = metrics.Guess(LOGITS.argmax(1), SOFTMAX, LOGITS)
    halved = np.where(np.arange(ROWS) < 30, ONE, np.nan)
    assert metrics.compute("accuracy", halved, one_class) == np.mean(LOGITS.argmax(1)[:30] == ONE[:30])
    assert math.isnan(metrics.compute("kl", halved * np.nan, one_class))


def test_what_is_kept_of_very_many_labels_gives_the_same_scores():
    expected = expected_of_labels(SEVERAL, LOGITS > 0, SIGMOID) | {"kl": two_sided_kl(SEVERAL, SIGMOID)}
    for name in expected.keys() - {"pauc", "pf1"}:
        whole = task_for("multilabel", CLASSES, SEVERAL * 0, metric=name)
        task = ManyLabels(whole.schema, whole.config, whole.fitted | {"most_labels": int(SEVERAL.sum(1).max())})
        records = task.record(torch.tensor(LOGITS), torch.tensor(SEVERAL)).numpy()
        assert task.score(records, LabelSets.of_table(SEVERAL)) == pytest.approx(expected[name]), name


def test_names_are_checked_in_config_and_on_the_command_line():
    assert Config(metric="MAP@3").metric == "map@3"
    assert cli.parser().parse_args(["train", "data", "--metric", "f0.5_micro"]).metric == "f0.5_micro"
    for name in "map", "map@0", "f0", "f2_weighted", "fbeta":
        with pytest.raises(UserError, match=r"(?s)is not known.*map@5 \(or map@3.*in the recipe"):
            Config(metric=name)
    with pytest.raises(UserError, match=r"'map@5' cannot score a regression task.\nUse one of: rmse, mae, r2"):
        task_for("regression", "y", [[1]], metric="map@5")


@pytest.mark.parametrize(
    ("kind", "classes", "truth", "metric"),
    [
        ("multiclass", CLASSES, ONE, "log_loss"),
        ("multilabel", CLASSES, SEVERAL, "kl"),
        ("binary", "ab", ONE % 2, "pf1"),
        ("regression", CLASSES, SHARES, "mae"),
    ],
)
def test_records_give_back_their_predictions_and_those_the_same_score(kind, classes, truth, metric):
    task = task_for(kind, classes, truth, metric=metric)
    outputs = torch.tensor(LOGITS[:, : task.outputs])
    records = task.record(outputs, torch.tensor(truth)).numpy()
    predictions = task.predictions_of(records)
    np.testing.assert_allclose(predictions, task.predictions(outputs), rtol=1e-5)
    assert task.score(task.records_of(predictions), truth) == pytest.approx(task.score(records, truth))
