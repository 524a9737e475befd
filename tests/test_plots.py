import competitions
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from runs import plain, settings

import kitlib as kit
from kitlib.loading import decode
from kitlib.training.diff import open_run
from kitlib.training.run import Run

TINY = dict(model="test_resnet", pretrained=False, size=32, batch_size=16, epochs=2, folds=1, workers=1)


@pytest.fixture
def drawn(monkeypatch):
    """Calls a plot and returns the visible axes of the figure that it showed."""
    figures = []
    monkeypatch.setattr(plt, "show", lambda: figures.append(plt.gcf()) or plt.gcf().canvas.draw())

    def drawn(plot, *arguments):
        plt.close("all")
        figures.clear()
        assert plot(*arguments) is None  # a notebook would show anything else beside the picture
        assert not plt.get_fignums()
        return [axes for figure in figures for axes in figure.axes if axes.get_visible()]

    return drawn


def test_samples_vary_by_epoch_and_build_no_cache(shared, tmp_path, drawn):
    config = kit.Config(data=shared / "flowers", out=tmp_path / "run", **TINY)
    grid = np.reshape(drawn(kit.plots.samples, config, 5), (4, 5))
    assert [axes.get_title() for axes in grid[0]] == ["daisy", "dandelion", "roses", "sunflowers", "tulips"]
    assert len({axes.images[0].get_array().tobytes() for axes in grid.ravel()}) == 20
    assert grid[1, 0].images[0].get_array().shape == (32, 32, 3)
    assert not list(tmp_path.iterdir())


def test_balance_counts_each_class(shared, drawn):
    (axes,) = drawn(kit.plots.balance, kit.Config(data=shared / "retina", target="Retinopathy grade"))
    assert [bar.get_width() for bar in axes.patches] == [25, 10, 30, 20, 15]


def test_balance_keeps_to_the_commonest_and_the_rarest_of_many_classes(shared, drawn, monkeypatch):
    monkeypatch.setattr(kit.plots, "MAX_BARS", 2)
    (axes,) = drawn(kit.plots.balance, kit.Config(data=shared / "retina", target="Retinopathy grade"))
    assert [name.get_text() for name in axes.get_yticklabels()] == ["2", "1"]
    assert [bar.get_width() for bar in axes.patches] == [30, 10]


def test_dollar_signs_in_a_name_are_no_formula(digits, tmp_path, drawn):
    labels = pd.read_csv(digits / "train.csv", dtype=str).assign(**{"$_$": np.linspace(0, 1, 42)})
    (axes,) = drawn(
        kit.plots.balance, kit.Config(data=digits, labels=labels, target="$_$", task="regression", out=tmp_path)
    )
    assert axes.get_legend().get_texts()[0].get_text() == "$_$"


def test_a_count_below_one_is_refused(digits, tmp_path):
    with pytest.raises(kit.UserError, match="count=0"):
        kit.plots.samples(kit.Config(data=digits, out=tmp_path), 0)


def test_a_picture_never_runs_a_saved_recipe(digits, tmp_path, drawn):
    run = kit.train(settings(digits, tmp_path / "run", plain(), folds=1, epochs=1))
    for path in (run.folder / "recipe.py", tmp_path / "run.py"):
        path.write_text("raise SystemExit")
    assert len(drawn(kit.plots.mistakes, run, 3)) == 3


@pytest.mark.parametrize(
    ("make", "changes", "word"),
    [
        (competitions.siim_isic, {"meta": None}, "said"),
        (competitions.siim_isic, {"meta": None, "target": "target", "task": "regression", "metric": None}, "said"),
        (competitions.cdiscount, {}, "said"),
        (competitions.ranzcr, {}, "missed"),
        (competitions.clouds, {}, "dice_"),
    ],
    ids=["binary", "regression", "multiclass", "multilabel", "segmentation"],
)
@pytest.mark.slow
def test_every_task_has_its_plots(shared, tmp_path, drawn, make, changes, word):
    competition = make(shared, tmp_path / "data")
    config = kit.Config(out=tmp_path / "run", **{**TINY, **competition.settings, **changes})
    assert len(drawn(kit.plots.samples, config)) == 24
    assert drawn(kit.plots.balance, config)[0].patches
    run = kit.train(config)
    losses, scores = drawn(kit.plots.curves, run)
    assert list(losses.lines[1].get_ydata()) == list(run.history["val_loss"])
    assert list(scores.lines[0].get_ydata()) == list(run.history["score"])

    (axes,) = drawn(kit.plots.confusion, run)
    assert axes.patches or axes.collections

    cells, data = drawn(kit.plots.mistakes, run), kit.inspect(config)
    worst = run.oof["loss"].idxmax()
    row = np.flatnonzero(run.split.folds == 0)[worst]
    assert word in cells[0].get_title()
    assert (np.atleast_3d(cells[0].images[0].get_array()) == decode.load(data.source, row, 256)).all()


def finished_with(run, **columns):
    oof = pd.DataFrame(columns)
    oof.insert(0, "id", range(len(oof)))
    oof.insert(1, "fold", 0)
    oof.assign(loss=0.0).to_csv(run.folder / "oof.csv", index=False)
    return run


def test_confusion_counts_each_pair_and_scores_each_class(digits, tmp_path, drawn, monkeypatch):
    run = kit.train(settings(digits, tmp_path / "run", plain(), folds=1, epochs=1))
    (axes,) = drawn(kit.plots.confusion, run)
    assert sum(int(text.get_text() or 0) for text in axes.texts) == len(run.oof)

    a, b, c = run.schema.classes[:3]
    finished_with(run, target=[a, a, a, b, b, c], prediction=[a, a, b, b, b, c])
    (axes,) = drawn(kit.plots.confusion, run)
    assert [text.get_text() for text in axes.texts] == ["2", "1", "", "", "2", "", "", "", "1"]
    assert [name.get_text() for name in axes.get_yticklabels()] == [f"{a}, F1 0.80", f"{b}, F1 0.80", f"{c}, F1 1.00"]
    monkeypatch.setattr(kit.plots, "MAX_CONFUSED", 2)
    assert len(drawn(kit.plots.confusion, run)[0].texts) == 4


@pytest.fixture
def stopped(tmp_path):
    config = kit.Config(name="stopped", out=tmp_path)
    open_run(config, None)
    return Run(tmp_path)


@pytest.mark.parametrize("state", ["paused", "failed"])
def test_a_run_that_stopped_early_gives_a_line_in_place_of_a_picture(stopped, drawn, capsys, state):
    stopped.note(state=state)
    capsys.readouterr()
    assert drawn(kit.plots.curves, stopped) == drawn(kit.plots.mistakes, stopped) == []
    assert drawn(kit.plots.confusion, stopped) == []
    assert len(capsys.readouterr().out.splitlines()) == 3


def test_a_picture_cannot_fail_a_saved_version(stopped, monkeypatch, capsys):
    stopped.write_table("history.csv", pd.DataFrame({"damaged": [1]}))
    with pytest.raises(KeyError):
        kit.plots.curves(stopped)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    kit.plots.curves(stopped)
    assert "could not be drawn" in capsys.readouterr().err
    assert not plt.get_fignums()


def test_confusion_matches_numbered_classes_where_some_are_unknown(digits, tmp_path, drawn):
    table = pd.read_csv(digits / "train.csv", dtype=str)
    table["number"] = table["label"].map({"zero": "0", "one": "1", "two": "2"}).mask(table.index % 7 == 0, "")
    given = {"labels": table, "target": ["number", "label"], "task": "multihead", "probe": True, "test": False}
    axes, _ = drawn(kit.plots.confusion, kit.train(settings(digits, tmp_path / "run", **given)))
    assert [name.get_text() for name in axes.get_xticklabels()] == ["0", "1", "2"]
