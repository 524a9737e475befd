"""`budget_hours` chooses the epochs once, and the run is then one that was given that many."""

import os

import pandas as pd
import pytest
from runs import PLAIN_MODEL, results, settings

import kitlib as kit

# A batch takes $PACE milliseconds on the manual timer. A fold has 21 images to train on and 21 to validate.
RECIPE = f"""{PLAIN_MODEL}
import os
import clocks

calls = []

def forward(model, batch):
    clocks.take(int(os.environ["PACE"]))
    calls.append(1)
    return model(batch.images) * (1 + 1 / len(calls) if os.environ.get("COUNTING") else 1)
"""
EPOCH_HOURS = 2 * (21 + 21 / 3) / 8 * 10 / 3600  # of both folds, at ten seconds a step and a third to validate


@pytest.fixture(autouse=True)
def paced(manual_clock, manual_timer, monkeypatch):
    monkeypatch.setenv("PACE", "10000")


def train(digits, out, **changes):
    return kit.train(settings(digits, out, RECIPE, workers=0, **changes))


def test_the_run_equals_one_that_was_given_the_epochs_that_fit(digits, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COUNTING", "1")  # the measurement must leave no trace, even in the recipe's variables
    run = train(digits, tmp_path / "budget", budget_hours=3.5 * EPOCH_HOURS)
    assert run.config.epochs == 3 and "Chose epochs=3" in capsys.readouterr().out
    given = train(digits, tmp_path / "given", epochs=3)
    assert results(run.folder) == results(given.folder)
    pd.testing.assert_series_equal(run.history["lr"], given.history["lr"])


def test_the_budget_is_for_all_folds_together(digits, tmp_path):
    run = train(digits, tmp_path / "run", budget_hours=3.7 * EPOCH_HOURS, only_folds=[1], session_steps=1)
    assert (run.config.epochs, run.status["step"], run.status["total_steps"]) == (7, 1, 21)


def test_later_sessions_and_reruns_keep_the_epochs_at_any_pace(digits, tmp_path, capsys):
    budget = {"budget_hours": 3.5 * EPOCH_HOURS}
    train(digits, tmp_path / "run", **budget, session_steps=2)
    capsys.readouterr()
    os.environ["PACE"] = "1"
    for _ in range(2):
        run = train(digits, tmp_path / "run", **budget)
        assert (run.state, run.config.epochs, len(run.history)) == ("finished", 3, 6)
    assert "Chose" not in capsys.readouterr().out
    with pytest.raises(kit.UserError, match="budget_hours"):
        train(digits, tmp_path / "run", budget_hours=1)
    assert len(kit.resume(run, epochs=4).history) == 8


def test_one_epoch_is_trained_although_it_does_not_fit(digits, tmp_path, capsys):
    run = train(digits, tmp_path / "run", budget_hours=EPOCH_HOURS / 2)
    assert (run.state, run.config.epochs) == ("finished", 1)
    assert "one epoch does not fit" in capsys.readouterr().err


def test_the_budget_covers_predicting_the_test_images(digits, tmp_path):
    epochs = [
        train(digits, tmp_path / name, budget_hours=10.05 * EPOCH_HOURS, session_steps=1, tta=8, **test).config.epochs
        for name, test in (("with", {}), ("without", {"test": False}))
    ]
    assert epochs[0] < epochs[1] == 10


def test_the_doctor_forecasts_the_budget(digits, tmp_path):
    report = kit.doctor(settings(digits, tmp_path / "run", RECIPE, workers=0, budget_hours=100.5 * EPOCH_HOURS))
    assert report["epochs"] == 100 and report["total_seconds"] == pytest.approx(3600 * 100 * EPOCH_HOURS, rel=0.01)


@pytest.mark.slow
def test_folds_side_by_side_share_one_choice(digits, tmp_path):
    config = settings(digits, tmp_path / "run", PLAIN_MODEL, budget_hours=0.001, processes=2, session_steps=2)
    run = kit.train(config)
    assert run.status["total_steps"] == 6 * run.config.epochs and run.status["step"] == 4
