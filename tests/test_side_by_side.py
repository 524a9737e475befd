"""Several processes with a fold each, and what a fold costs that they share."""

import pandas as pd
import pytest
import torch
from runs import RANDOM_MODEL, plain, results, settings, write_digits

import kitlib as kit
from benchmarks.devices import step_counts
from kitlib.training.launcher import Failed
from kitlib.training.run import Run
from kitlib.training.trainer import rounds_of

FIGURES = ["fold", "epoch", "step", "train_loss", "val_loss", "score"]


@pytest.fixture
def one_thread(monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.slow
def test_folds_move_between_one_device_and_two_and_end_with_the_bytes_of_one(digits, tmp_path, one_thread, capsys):
    whole = kit.train(settings(digits, tmp_path / "whole", RANDOM_MODEL, ema=0.9))
    kit.train(settings(digits, tmp_path / "moved", RANDOM_MODEL, ema=0.9, session_steps=4))
    capsys.readouterr()
    moved = kit.resume(tmp_path / "moved", processes=2, session_steps=4)  # in each process
    said = capsys.readouterr().out
    assert (moved.state, moved.status["step"]) == ("paused", 10)
    assert "Fold 0, epoch 2" in said and "Fold 1, epoch 1" in said
    assert moved.history.groupby("fold").size().tolist() == [2, 1]
    kit.resume(moved, processes=1)
    assert results(moved.folder) == results(whole.folder)
    pd.testing.assert_frame_equal(moved.history[FIGURES], whole.history[FIGURES])


@pytest.mark.slow
def test_an_error_in_the_second_fold_is_shown_and_its_steps_are_on_record(digits, tmp_path):
    text = plain("if fold.index == 1 and fold.config.epochs == 3 and epoch == 2:\n    1 / 0")
    with pytest.raises(Failed, match="ZeroDivisionError"):
        kit.train(settings(digits, tmp_path / "run", text, processes=2, epochs=3, save_minutes=0))
    run = Run(tmp_path / "run")
    assert run.status["step"] >= 6


@pytest.mark.parametrize(
    ("folds", "rounds"), [([0], [[0]]), ([1, 3], [[1, 3]]), ([0, 1, 2, 3, 4], [[0, 1], [2, 3], [4]])]
)
def test_a_run_keeps_its_rounds_and_a_released_one_shares_every_fold(folds, rounds, digits, tmp_path, monkeypatch):
    run = kit.train(settings(digits, tmp_path / "run", plain(), session_steps=1))
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert rounds_of(run, folds) == rounds
    assert rounds_of(run, folds[-1:]) == rounds
    (run.folder / "rounds.json").unlink()
    assert rounds_of(run, folds) == [[fold] for fold in folds]


@pytest.mark.slow
def test_a_shared_folds_steps_seldom_wait_add_few_operations_and_overlap(digits, tmp_path):
    data = write_digits(tmp_path / "digits", 400)
    flags = "--model=test_efficientnet", "--size=32", "--batch-size=4", "--hours=99"
    collectives, operations, overlapped = step_counts(data, tmp_path, *flags)
    assert 0 < collectives <= 1 / 20 and 0 < operations <= 10 and overlapped >= 1


@pytest.mark.slow
def test_the_doctor_compares_one_device_with_two(digits, tmp_path):
    text = plain() + "\nfrom kitlib.training import doctor\ndoctor.UNIT = 0.01\n"
    report = kit.doctor(settings(digits, tmp_path / "run", text, processes=2, epochs=10**6))  # dwarfs the start
    assert "processes" not in report["not_measured"]
    assert report["total_seconds"] == pytest.approx(10**6 * report["epoch_seconds"], rel=0.1)  # two folds at once
