"""Tuned decisions against scikit-learn's scores of every other choice."""

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score, fbeta_score

from kitlib.metric_names import parse
from kitlib.tasks.thresholds import CutPoints, Thresholds

SCORES = {
    "f2": lambda true, said: fbeta_score(true, said, beta=2),
    "f1_macro": lambda true, said: fbeta_score(true, said, beta=1, average="macro"),
    "kappa": cohen_kappa_score,
}


@pytest.mark.parametrize("metric", SCORES)
def test_no_threshold_beats_the_tuned_one(metric):
    random = np.random.default_rng(0)
    true = (random.random(40) < 0.3).astype(int)
    chances = (0.2 + 0.1 * true + random.normal(0, 0.08, 40)).round(2)[:, None]
    tuner = Thresholds(parse(metric), two_sided=True)
    moved = tuner.apply(chances, tuner.fit(chances, true))
    best = max(SCORES[metric](true, chances[:, 0] >= cut) for cut in np.unique(chances))
    assert SCORES[metric](true, moved[:, 0] > 0.5) == pytest.approx(best)


def test_a_label_that_is_not_known_moves_no_threshold():
    chances = np.linspace(0, 0.4, 40)[:, None].repeat(2, axis=1)
    targets = (chances > [0.1, 0.2]).astype(float)
    targets[30:, 1], targets[:5, 0] = np.nan, np.nan
    assert Thresholds(parse("f1")).fit(chances, targets)["thresholds"] == pytest.approx([0.1, 0.2], abs=0.01)


def test_cut_points_undo_a_shrunken_scale_of_grades_that_begin_anywhere():
    grades = np.random.default_rng(0).integers(-1, 4, (500, 1))
    tuner = CutPoints([np.arange(-1, 4)])
    tuning = tuner.fit(5 + 0.1 * grades, grades.astype(float))
    np.testing.assert_array_equal(np.rint(tuner.apply(5 + 0.1 * grades, tuning)), grades)
    assert tuner.fit(np.ones((9, 1)), grades[:9].astype(float)) == {"cuts": [[-0.5, 0.5, 1.5, 2.5]]}
