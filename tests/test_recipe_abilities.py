"""What a recipe can ask of its fold: the table, figures of its own, other batches, and the last epoch's predictions."""

import numpy as np
import pandas as pd
import pytest
from runs import PLAIN_MODEL, command, flags, plain, results, settings
from safetensors.torch import load_file

import kitlib as kit

# The sampling weights follow from state that changes within the epoch, and so does the figure at its top.
EVERYTHING = (
    PLAIN_MODEL
    + """
import numpy as np

def build_model(config, task):
    layers = nn.Conv2d(3, 8, 5, 4), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, task.outputs))

def fit(fold):
    model = fold.place(build_model(fold.config, fold.task))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    notes = {"batches": 0}
    fold.keep(model=model, optimizer=optimizer, notes=notes)
    for epoch in fold.epochs():
        fold.log(before=notes["batches"])
        weights = (fold.table["label"] != "two") * (1 + (fold.table.index + notes["batches"]) % 3)
        chosen = {"size": 16, "augment": None} if epoch == 0 else {"weights": weights}
        for batch in fold.batches(**chosen):
            loss = fold.task.loss(forward(model, batch), batch.targets) * fold.config.extra["scale"]
            fold.step(loss, optimizer)
            notes["batches"] += 1
            rows = fold.table.iloc[batch.rows]
            assert list(rows["id"]) == batch.ids and set(batch.rows) <= set(fold.train_rows)
            fold.log(side=batch.images.shape[-1], twos=(rows["label"] == "two").any(), own_loss=loss)
        fold.log(again=fold.validate(model, keep="last"), held_out=len(fold.validation_rows))
"""
)


def everything(digits, out, **changes):
    return settings(digits, out, EVERYTHING, **{"only_folds": [1], "epochs": 3, "extra": {"scale": 2}, **changes})


@pytest.fixture(scope="module")
def whole(digits, tmp_path_factory):
    return kit.train(everything(digits, tmp_path_factory.mktemp("abilities") / "whole"))


def figures(run):
    return run.history.iloc[:, 9:]


def test_the_history_has_the_mean_of_each_logged_figure(whole):
    history = whole.history
    assert list(history["before"]) == [0, 3, 6] and list(history["held_out"]) == [21] * 3
    assert list(history["again"]) == list(history["score"])
    np.testing.assert_allclose(history["own_loss"], history["train_loss"], rtol=0.1)


def test_size_and_sampling_weights_hold_for_the_epoch_that_asks(whole):
    assert list(whole.history["side"]) == [16, 32, 32]
    assert whole.history["twos"][0] > 0 and list(whole.history["twos"][1:]) == [0, 0]


def test_all_of_it_resumes_bit_for_bit(whole, digits, tmp_path):
    config = everything(digits, tmp_path / "cut", session_steps=2)
    while (run := kit.train(config)).state != "finished":
        assert run.status["sessions"] < 8
    assert results(run.folder) == results(whole.folder)
    pd.testing.assert_frame_equal(figures(run), figures(whole), check_exact=True)


def test_the_curves_show_the_figures(whole, monkeypatch):
    import matplotlib.pyplot as plt

    titles = []
    monkeypatch.setattr(plt, "show", lambda: titles.extend(axes.get_title() for axes in plt.gcf().axes))
    kit.plots.curves(whole)
    assert set(figures(whole)) <= set(titles)


def test_own_settings_are_stored_and_a_change_is_refused(whole, digits):
    assert whole.config.extra == {"scale": 2}
    with pytest.raises(kit.UserError, match=r"scale.*2.*3"):
        kit.train(everything(digits, whole.folder, extra={"scale": 3}))


@pytest.mark.parametrize("extra", [{"loss": print}, {1: 2}, {"margin": float("nan")}, [1]])
def test_own_settings_that_cannot_be_stored_are_refused(extra):
    with pytest.raises(kit.UserError, match="extra="):
        kit.Config(extra=extra)


def test_the_last_epoch_can_be_kept_although_an_earlier_was_better(digits, tmp_path):
    spoiled = plain("if epoch: loss = -loss").replace("fold.validate(model)", 'fold.validate(model, keep="last")')
    run = kit.train(settings(digits, tmp_path / "run", spoiled, only_folds=[0], epochs=5, patience=2))
    history, fold = run.history, run.folder / "fold0"
    assert len(history) == history["score"].idxmax() + 3  # patience still counts from the best
    assert (
        run.status["score"] == pytest.approx(history["score"].iloc[-1]) and run.status["score"] < history["score"].max()
    )
    assert run.oof["loss"].mean() == pytest.approx(history["val_loss"].iloc[-1])
    best, last = load_file(fold / "best.safetensors"), load_file(fold / "last.safetensors")
    assert all(best[name].equal(last[name]) for name in last)


def test_another_augmentation_from_an_epoch_on(digits, tmp_path):
    recipe = plain("fold.log(flat=batch.images.flatten(2).std(2).max() < 1e-4)").replace(
        "fold.batches()", "fold.batches(augment=kit.Augment(cutout=1, cutout_size=1) if epoch >= 1 else augment)"
    )
    assert list(kit.train(settings(digits, tmp_path / "run", recipe, only_folds=[0])).history["flat"]) == [0, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fold.batches()", "fold.batches(weights=[1] * 21)", "42 rows of fold.table"),
        ("fold.batches()", "fold.batches(weights=[-1] * 42)", "0 or more"),
        ("fold.batches()", "fold.batches(size='small')", "size='small'"),
        ("fold.step(", "fold.log(lr=1); fold.step(", "a plain name"),
        ("fold.step(", "fold.log(rows=batch.targets); fold.step(", "needs one number"),
        ("fold.validate(model)", "fold.validate(model, keep='latest')", "best, last"),
    ],
)
def test_mistakes_are_explained(digits, tmp_path, old, new, message):
    with pytest.raises(kit.UserError, match=message):
        kit.train(settings(digits, tmp_path / "run", plain().replace(old, new)))


@pytest.mark.slow
def test_the_doctor_times_such_a_recipe(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("kitlib.training.doctor.UNIT", 0.02)
    assert kit.doctor(everything(digits, tmp_path / "run", model=kit.Config().model))["model_per_second"] > 0
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_two_processes_give_the_same_figures(whole, digits, tmp_path):
    config = everything(digits, tmp_path / "two", processes=2, extra={}, session_steps=4)
    for _ in range(3):
        done = command("train", *flags(config), "--extra", "scale=2")
        assert done.returncode == 0, done.stderr
    run = kit.resume(config.out, processes=1)
    same = ["before", "side", "held_out", "again"]
    pd.testing.assert_frame_equal(figures(run)[same], figures(whole)[same])
    np.testing.assert_allclose(run.oof["loss"], whole.oof["loss"], atol=1e-4)


def test_folds_stay_put_under_a_fold_seed(whole, digits, tmp_path):
    def folds(name, **changes):
        return kit.train(settings(digits, tmp_path / name, plain(), epochs=0, **changes)).split.folds.tolist()

    assert folds("kept", seed=1, fold_seed=0) == whole.split.folds.tolist()
    assert folds("released", seed=1) == folds("named", fold_seed=1) != whole.split.folds.tolist()
    assert kit.train(everything(digits, whole.folder, fold_seed=0)).state == "finished"  # the same folds, now by name
    with pytest.raises(kit.UserError, match="fold_seed"):
        kit.train(everything(digits, whole.folder, fold_seed=1))


def test_training_on_all_rows(digits, tmp_path, capsys):
    counting = plain("fold.log(rows=len(fold.train_rows), held_out=len(fold.validation_rows))")
    run = kit.train(settings(digits, tmp_path / "all", counting, folds=0))
    assert (run.state, run.oof, run.status.get("score")) == ("finished", None, None)
    assert figures(run).to_dict("list") == {"held_out": [0, 0], "rows": [42, 42]}
    assert "nan" not in capsys.readouterr().out.lower().replace("returns nan", "")
    config = settings(digits, tmp_path / "cut", counting, folds=0, session_steps=7)
    assert [kit.train(config).state for _ in range(2)] == ["paused", "finished"]
    submission = (run.folder / "submission.csv").read_bytes()
    assert (config.out and (tmp_path / "cut/submission.csv").read_bytes()) == submission
    weights = [(tmp_path / name).read_bytes() for name in ("all/fold0/last.safetensors", "cut/fold0/best.safetensors")]
    assert weights[0] == weights[1]
    kit.predict(run, out=tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_bytes() == submission
    with pytest.raises(kit.UserError, match="patience"):
        kit.Config(folds=0, patience=2)
