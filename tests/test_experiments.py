"""A starter's series of experiments, edits that train nothing, and comparing runs."""

import json
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from runs import PLAIN_MODEL, plain, results, settings

import kitlib as kit
from kitlib.cli import main
from kitlib.training.run import Run

EDITED = plain("loss = loss * 2")
SHOUTING = """
import kitlib as kit

class Loud(kit.Competition):
    def submission(self, predictions, sample):
        return super().submission(predictions, sample).assign(label="LOUD")
"""


def starter(data, folder, text=None, **changes):
    quick = {"folds": 1, "epochs": 1, "batch_size": 16, "if_changed": "new_run"}
    return settings(data, folder / "runs/first", text or plain(), **quick | changes)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def series(digits, tmp_path_factory):
    """first, first-exp2 with another setting, and first-exp3 with another recipe. Do not change it."""
    folder = tmp_path_factory.mktemp("series")
    for changes in ({}, {"label_smoothing": 0.2}, {"text": EDITED}):
        kit.train(starter(digits, folder, **changes))
    return folder


@pytest.fixture
def here(series, tmp_path, monkeypatch):
    """A copy of the series, as the working folder."""
    monkeypatch.chdir(shutil.copytree(series, tmp_path / "here"))
    return tmp_path / "here"


def test_a_change_starts_the_next_experiment_and_going_back_finds_the_earlier(digits, here, capsys):
    runs = {name: Run(here / "runs" / name) for name in ("first", "first-exp2", "first-exp3")}
    assert [run.recipe for run in runs.values()] == [plain(), plain(), EDITED]
    assert len({run.status["run_id"] for run in runs.values()}) == 3
    before = {name: results(run.folder) for name, run in runs.items()}
    for name, changes in {"first-exp2": {"label_smoothing": 0.2}, "first": {}, "first-exp3": {"text": EDITED}}.items():
        assert kit.train(starter(digits, here, accept_edits=True, **changes)).name == name
    assert "epoch 1" not in capsys.readouterr().out
    assert before == {name: results(run.folder) for name, run in runs.items()}


def test_more_epochs_extend_the_experiment_whose_rate_was_chosen(digits, here):
    run = kit.train(starter(digits, here, label_smoothing=0.2, epochs=2))
    assert (run.name, len(run.history), run.given_lr) == ("first-exp2", 2, None)
    assert kit.train(starter(digits, here, label_smoothing=0.2, epochs=2, lr=run.config.lr)).name == "first-exp2"
    assert kit.train(starter(digits, here, label_smoothing=0.2)).name == "first-exp4"  # fewer are another run
    assert kit.train(starter(digits, here, label_smoothing=0.2, epochs=2)).name == "first-exp2"


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"lr": 0.5}, "lr="),
        ({"batch_size": 8, "accumulate": 2}, "batch_size=16"),
        ({"extra": {"margin": 1}}, "extra={}"),
        ({"weights": "runs/first"}, "weights=None"),
        ({"text": plain("loss = loss * 3"), "accept_edits": True, "epochs": 2}, "another recipe"),
    ],
)
def test_whatever_bears_on_the_score_is_a_new_experiment(changes, told, digits, here, capsys):
    run = kit.train(starter(digits, here, session_steps=1, **changes))
    assert (run.name, run.status["step"]) == ("first-exp4", 1)
    first_line = capsys.readouterr().out.splitlines()[0]
    assert "new experiment, 'first-exp4'" in first_line and told in first_line


def test_another_metric_scores_a_run_again_and_trains_nothing(digits, here, capsys):
    straight = kit.train(starter(digits, here / "apart", metric="log_loss"))
    before = kit.find_run("first").score
    with pytest.raises(kit.UserError):
        kit.train(starter(digits, here, metric="dice"))
    assert (kit.find_run("first").score, kit.find_run("first").state) == (before, "finished")
    capsys.readouterr()
    run = kit.train(starter(digits, here, metric="log_loss"))
    assert (run.name, run.status["metric"], run.score) == ("first", "log_loss", straight.score)
    assert results(run.folder) == results(straight.folder) and "epoch 1" not in capsys.readouterr().out
    assert kit.train(starter(digits, here)).score == before


def test_a_metric_that_chose_the_epoch_is_part_of_the_experiment(digits, tmp_path):
    kit.train(starter(digits, tmp_path, patience=1))
    assert kit.train(starter(digits, tmp_path, patience=1, metric="log_loss")).name == "first-exp2"


def test_a_run_stored_without_a_newer_setting_has_its_default(digits, here):
    file = here / "runs/first/settings.json"
    stored = json.loads(file.read_text())
    del stored["config"]["budget_hours"], stored["config"]["cutmix"]
    file.write_text(json.dumps(stored))
    assert kit.train(starter(digits, here)).name == "first"


def test_other_labels_are_a_new_experiment_that_is_found_again(digits, here, capsys):
    labels = pd.read_csv(digits / "train.csv", dtype=str).query("label != 'two'")
    for _ in range(2):
        assert kit.train(starter(digits / "train", here, labels=labels)).name == "first-exp4"
    table = kit.compare().set_index("name")
    assert table.index[-1] == "first-exp4" and table["note"].iloc[-1] == "other metric"


def test_a_paused_experiment_refuses_a_change_first_and_accepts_an_edit(digits, here, capsys):
    kit.train(starter(digits, here, seed=1, session_steps=1))
    changed, before = starter(digits, here, seed=2), files(here)
    capsys.readouterr()
    for call in (kit.doctor, kit.train):
        with pytest.raises(kit.UserError, match=r"'first-exp4'(.|\n)*seed: 1 then, 2 now"):
            call(changed)
    assert capsys.readouterr().out == "" and files(here) == before
    run = kit.train(starter(digits, here, EDITED, seed=1, accept_edits=True))
    assert (run.name, run.state) == ("first-exp4", "finished")
    assert "recipe_until_session1.py" in run.summary()


def test_later_versions_find_each_experiment_in_the_last_output_alone(notebook):
    def save_a_version(**changes):
        run = kit.train(notebook.config(folds=1, epochs=1, if_changed="new_run", **changes))
        found = run.name, run.state, run.status["sessions"]
        notebook.next_version()
        return found

    assert save_a_version() == ("first", "finished", 1)
    with pytest.raises(kit.UserError, match='resume="require"'):
        save_a_version(seed=1, resume="require")
    assert save_a_version(seed=1, session_steps=1) == ("first-exp2", "paused", 1)
    assert save_a_version() == ("first", "finished", 2)
    assert save_a_version(seed=1, resume="require") == ("first-exp2", "finished", 2)
    assert set(kit.compare()["name"]) == {"first", "first-exp2"}


def test_elsewhere_a_finished_run_takes_an_edit_only_with_consent_and_predicts_again(digits, here):
    config, before = starter(digits, here, plain() + SHOUTING, if_changed="refuse"), files(here)
    with pytest.raises(kit.UserError, match="train nothing"):
        kit.train(config)
    assert files(here) == before
    config.accept_edits = True
    run = kit.train(config)
    assert (run.name, len(run.history)) == ("first", 1) and "recipe_until_session1.py" in run.summary()
    assert set(pd.read_csv(run.folder / "submission.csv")["label"]) == set(kit.predict(run)["label"]) == {"LOUD"}


def test_the_doctor_is_skipped_for_a_finished_experiment(digits, here, capsys):
    assert kit.doctor(starter(digits, here, label_smoothing=0.2)) == {}
    assert "has nothing to time" in capsys.readouterr().out


@pytest.mark.slow
def test_the_doctor_shows_its_own_progress_for_the_next_experiment(digits, here, capsys, monkeypatch):
    monkeypatch.setattr("kitlib.base.report.LOG_SECONDS", 0)
    assert kit.doctor(starter(digits, here, seed=1, hours=0.01))["sessions"] >= 1
    shown = capsys.readouterr().out
    assert "Timing" in shown and "epoch 1 of" not in shown


def test_compare_shows_the_scores_and_only_what_differs(here, capsys):
    table = kit.compare()
    ranking = ["difference", "uncertainty", "rows"]
    assert list(table) == ["name", "score", "metric", "state", *ranking, "label_smoothing", "recipe.fit", "folder"]
    assert list(table["score"]) == sorted((Run(folder).status["score"] for folder in table["folder"]), reverse=True)
    by_name = table.set_index("name").sort_index()
    assert list(by_name["label_smoothing"]) == [0, 0.2, 0]
    assert list(by_name["recipe.fit"]) == ["version 1", "version 1", "version 2"]
    shown = capsys.readouterr()
    assert shown.err == "" and "from version 1 to version 2" in shown.out and "loss = loss *" in shown.out
    assert table["folder"][0] in repr(table) and table["folder"][0] in table._repr_html_()
    assert table.equals(kit.compare(here / "runs"))
    assert list(kit.blend(table[:2]).weights) == list(table["name"][:2])
    assert list(kit.compare(["first", "runs/first"])["name"]) == ["first"]
    for wrong, told in (([], "empty"), (["nobody"], "No run named 'nobody'"), (3, "Expected a run")):
        with pytest.raises(kit.UserError, match=told):
            kit.compare(wrong)


def test_a_lower_loss_ranks_first_and_unlike_scores_are_named(digits, here, capsys):
    own = (
        PLAIN_MODEL
        + "def metric(targets, predictions):\n    return float(predictions.max())\nmetric.higher_is_better = False\n"
    )
    for lr in (1e-2, 1e-6):
        kit.train(starter(digits, here, own, lr=lr))
    table = kit.compare(["first-exp4", "first-exp5"])
    assert list(table["lr"]) == [1e-6, 1e-2] and table["score"].is_monotonic_increasing

    kit.train(starter(digits, here, folds=2, extra={"tag": "<script>$x$"}))
    kit.train(starter(digits, here, epochs=2, seed=1, session_steps=4))
    table = kit.compare()
    assert list(table["note"]) == ["", "", "", "", "other metric", "other metric", ""]
    assert "&lt;script&gt;" in table._repr_html_() and "<script>" not in table._repr_html_()

    capsys.readouterr()
    assert main(["compare", "runs", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [(row["name"], row["score"]) for row in listed] == list(zip(table["name"], table["score"], strict=True))


def test_comparing_runs_no_recipe_and_passes_over_a_damaged_run(here, capsys):
    (here / "runs/first/recipe.py").write_text("open('ran', 'w')")
    (here / "runs/first-exp2/settings.json").write_text("{")
    (here / "runs/first-exp3/data.json").write_text("{")
    assert main(["compare", "runs"]) == 0
    shown = capsys.readouterr()
    assert "accuracy" in shown.out and "first-exp2" in shown.err and "first-exp3" in shown.err
    assert not (here / "ran").exists()


def test_the_curves_of_several_runs_share_their_axes(here, monkeypatch):
    figures, table = [], kit.compare()
    monkeypatch.setattr(plt, "show", lambda: figures.append(plt.gcf()))
    kit.plots.curves(table)
    assert [text.get_text().strip() for text in figures[0].legends[0].texts] == list(table["name"])
    assert [line.get_ydata()[0] for line in figures[0].axes[2].lines] == pytest.approx(list(table["score"]))


def test_of_several_local_runs_resume_takes_the_paused_one_and_inference_the_best(digits, here, capsys):
    with pytest.raises(kit.UserError, match="several runs"):
        kit.resume()
    kit.train(starter(digits, here, seed=1, session_steps=1))
    assert kit.resume().name == "first-exp4"
    chosen = kit.predict()
    assert capsys.readouterr().out.count("Predicting 9 images") == 1 + 1
    table = kit.compare()
    assert any(chosen.equals(kit.predict(folder)) for folder in table["folder"][table["score"] == table["score"].max()])


@pytest.mark.parametrize("layout", ["table", "table and sample", "class folders", "pixels"])
def test_without_test_images_the_training_images_are_no_submission(layout, digits, tmp_path):
    data, labels = tmp_path / "data", pd.read_csv(digits / "train.csv", dtype=str)
    if layout.startswith("table"):
        shutil.copytree(digits, data, ignore=shutil.ignore_patterns("test", "sample*"))
        if "sample" in layout:  # test files are often numbered as the training files are
            labels[:9].to_csv(data / "sample_submission.csv", index=False)
    elif layout == "class folders":
        for name, label in labels.itertuples(index=False):
            (data / label).mkdir(parents=True, exist_ok=True)
            shutil.copy(digits / "train" / f"{name}.png", data / label)
    else:
        data = shutil.copy(Path(__file__).parent / "fixtures/version-1/digits.csv", tmp_path)
    run, out = kit.train(starter(data, tmp_path)), tmp_path / "submission.csv"
    with pytest.raises(kit.UserError, match="test"):
        kit.predict(run, out=out)
    assert not out.exists()
    assert len(kit.predict(run, digits / "test", out)) == 9
