"""Tuned decisions against scikit-learn's scores of every other choice."""

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score, fbeta_score
from test_tasks import task_for

from kitlib.tasks.thresholds import tuner_for

SCORES = {
    "f2": lambda true, said: fbeta_score(true, said, beta=2),
    "f1_macro": lambda true, said: fbeta_score(true, said, beta=1, average="macro"),
    "kappa": cohen_kappa_score,
}


@pytest.mark.parametrize("metric", SCORES)
def test_no_threshold_is_much_better_than_the_tuned_one(metric):
    random = np.random.default_rng(0)
    true = (random.random(200) < 0.3).astype(int)
    chances = (0.2 + 0.1 * true + random.normal(0, 0.05, 200)).round(2)[:, None]
    tuner = tuner_for(task_for("binary", "ab", true, metric=metric))
    moved = tuner.apply(chances, tuner.fit(chances, true))
    best = max(SCORES[metric](true, chances[:, 0] >= cut) for cut in np.unique(chances))
    assert SCORES[metric](true, moved[:, 0] > 0.5) == pytest.approx(best, abs=0.02)


def test_each_label_gets_its_own_threshold_from_the_rows_where_it_is_known():
    chances = np.linspace(0, 0.4, 60)[:, None].repeat(2, axis=1)
    targets = (chances > [0.1, 0.2]).astype(np.float32)
    targets[45:, 1], targets[:5, 0] = np.nan, np.nan
    tuner = tuner_for(task_for("multilabel", "ab", targets, metric="f1"))
    assert tuner.fit(chances, targets)["thresholds"] == pytest.approx([0.1, 0.2], abs=0.01)


def test_cut_points_undo_a_shrunken_scale_of_grades_that_begin_anywhere():
    grades = np.random.default_rng(0).integers(-1, 4, (500, 1))
    tuner = tuner_for(task_for("regression", "y", grades, metric="kappa"))
    tuning = tuner.fit(5 + 0.1 * grades, grades.astype(float))
    np.testing.assert_array_equal(np.rint(tuner.apply(5 + 0.1 * grades, tuning)), grades)
    assert tuner.fit(np.ones((9, 1)), grades[:9].astype(float)) == {"cuts": [[-0.5, 0.5, 1.5, 2.5]]}
