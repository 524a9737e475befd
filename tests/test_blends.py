"""Raw test predictions, weighted predictions and blends."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hosts import Notebook
from readings import reading, recipe, write_grades, write_spots
from sklearn.metrics import cohen_kappa_score, f1_score

import kitlib as kit
from kitlib import cli
from kitlib.data import rle
from kitlib.inference import blend as fitting
from kitlib.training import predictions as raw

slow = pytest.mark.slow
SHRUNK = "(grade - 1.5) * 0.35"  # a regression that stays close to the mean, as weak ones do
RAN = "about to run"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blends") / "data"
    truth = write_grades(folder)
    truth[["id"]].assign(grade=0)[::-1].to_csv(folder.parent / "sample.csv", index=False)
    truth.to_csv(folder.parent / "truth.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def three(data):
    return [reading(data, data.parent / name, at, group="patient") for at, name in enumerate(("red", "green", "blue"))]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chances(table):
    return table.filter(like="prob_").to_numpy(float)


def truth_for(data, submission):
    return pd.read_csv(data.parent / "truth.csv", dtype={"id": str}).set_index("id").loc[submission["id"]]


def assert_predict_repeats(blend):
    written = blend.write("blend.csv")
    pd.testing.assert_frame_equal(kit.predict(blend.path, out="again.csv"), written, check_exact=True)
    return written


def test_a_run_keeps_its_test_predictions_and_gives_its_models(three):
    run = three[0]
    submission = pd.read_csv(run.folder / "submission.csv", dtype={"id": str})
    assert run.predictions["id"].tolist() == submission["id"].tolist()
    assert list(run.predictions)[1:] == [name for name in run.oof if name.startswith(("prediction", "prob_"))]
    np.testing.assert_allclose(chances(run.predictions), chances(submission), atol=1e-7)
    model = run.model(1)
    assert type(model).__name__ == "Reading" and not model.training and model(torch.zeros(2, 3, 8, 8)).shape == (2, 4)
    with pytest.raises(kit.UserError, match=r"(?s)no weights of fold 2.*\[0, 1\]"):
        run.model(2)


def test_predict_weights_the_runs(three):
    red, green, blue = three
    weighted = kit.predict({red: 9, green.folder: 1, blue: 0})
    expected = 0.9 * chances(red.predictions) + 0.1 * chances(green.predictions)
    np.testing.assert_allclose(chances(weighted), expected, atol=1e-6)
    for weights in ({red: -1, green: 2}, {red: "1"}, {red: float("nan")}, {red: 0}, {}):
        with pytest.raises(kit.UserError, match="weight"):
            kit.predict(weights)


def test_a_blend_favours_the_better_runs_and_beats_each_without_running_a_recipe(three, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kitlib.training.recipe.Recipe.__init__", None)
        blend = kit.blend(three)
        written = blend.write("blend.csv")
    assert blend.weights["blue"] < min(blend.weights["red"], blend.weights["green"])
    assert sum(blend.weights.values()) == pytest.approx(1)
    assert blend.scores == pytest.approx({run.name: run.status["score"] for run in three})
    assert blend.score > max(blend.scores.values())
    expected = sum(blend.weights[run.name] * chances(run.predictions) for run in three)
    np.testing.assert_allclose(chances(written), expected, atol=1e-6)
    assert "Warning" not in "".join(capsys.readouterr())
    pd.testing.assert_frame_equal(kit.predict(blend), written, check_exact=True)
    shown = capsys.readouterr().out
    assert shown.count("def build_model") == 1 and "def fit" not in shown  # what the runs share, and the default


def test_a_blend_that_does_not_beat_its_best_run_becomes_that_run(three, data, tmp_path, capsys):
    useless = reading(data, tmp_path / "useless", 0, "near(4) * 0", group="patient")
    blend = kit.blend([useless, three[0]])
    assert "so it becomes that run alone" in capsys.readouterr().out
    assert blend.weights == {"useless": 0, "red": 1} and blend.score == blend.scores["red"] and not blend.tuning
    np.testing.assert_array_equal(chances(blend.write()), chances(kit.predict(three[0])))


def test_no_row_is_scored_by_what_was_fitted_on_it_or_on_its_group(three, monkeypatch):
    fitted_on, weights = [], fitting.Evidence.weights
    monkeypatch.setattr(fitting.Evidence, "weights", lambda *given: fitted_on.append(given[1]) or weights(*given))
    kit.blend(three)
    ids = three[0].oof.sort_values("fold", kind="stable")["id"].astype(int).to_numpy()
    held_out = [np.delete(ids, rows) for rows in fitted_on[:-1]]
    assert sorted(np.concatenate(held_out)) == sorted(ids) == sorted(ids[fitted_on[-1]])
    assert sum(len(set(part // 2)) for part in held_out) == 60


def test_the_command(three, tmp_path, capsys):
    folders = [str(run.folder) for run in three]
    assert cli.main(["blend", *folders, "--out", "out/mix.csv", "--metric", "log_loss", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["weights"]) == ["red", "green", "blue"] and report["score"] < min(report["scores"].values())
    assert cli.main(["predict", "out/mix.blend.json", str(three[0].config.data), "--out", "again.csv"]) == 0
    assert (tmp_path / "again.csv").read_text() == (tmp_path / "out/mix.csv").read_text()


def test_a_regression_goes_with_a_classifier_and_gets_cut_points(three, data, tmp_path):
    given = {"task": "regression", "metric": "kappa", "group": "patient", "sample": data.parent / "sample.csv"}
    values = reading(data, tmp_path / "values", 1, SHRUNK, **given)
    alone = kit.blend(values)
    assert alone.weights == {"values": 1} and len(alone.tuning["cuts"][0]) == 3
    assert alone.score > alone.scores["values"] + 0.1
    blend = kit.blend([three[0], values])
    assert blend.metric == "kappa" and min(blend.weights.values()) > 0.1 and blend.score > alone.score
    written = kit.predict(blend, sample=data.parent / "sample.csv")
    assert list(written) == ["id", "grade"] and set(written["grade"]) == {0, 1, 2, 3}
    assert cohen_kappa_score(truth_for(data, written)["grade"], written["grade"], weights="quadratic") > 0.7
    assert not kit.blend(values, tune=False).tuning


def test_what_cannot_be_blended_is_refused_by_name(three, data, tmp_path):
    words = reading(data, tmp_path / "words", 0, target="word", folds=1)
    with pytest.raises(kit.UserError, match=r"'words' cannot be blended with 'red': they predict word"):
        kit.blend([three[0], words])
    for given, message in (
        ({"runs": {three[0]: 1}}, "fits its own"),
        ({"runs": []}, "finished runs"),
        ({"runs": three, "metric": "dice"}, "cannot score"),
        ({"runs": three, "save": "mine.json"}, "end in blend.json"),
    ):
        with pytest.raises(kit.UserError, match=message):
            kit.blend(**given)
    blend = kit.blend(words)
    shutil.rmtree(words.folder)
    with pytest.raises(kit.UserError, match="needs the run 'words'"):
        kit.predict(blend.path)
    blend.path.write_text('{"version": 1, "runs": 3}')
    with pytest.raises(kit.UserError, match="not a saved blend"):
        kit.predict(blend.path)


def test_rows_go_by_id_and_those_that_all_runs_validated_count(three, data, tmp_path):
    pd.read_csv(data / "train.csv", dtype=str)[::-1][10:].to_csv(tmp_path / "reversed.csv", index=False)
    other = reading(data, tmp_path / "other", 0, labels=tmp_path / "reversed.csv")
    blend = kit.blend([three[0], other])
    assert "110 validation rows" in repr(blend)
    assert blend.scores["other"] == blend.scores["red"] == pytest.approx(other.status["score"])


def test_a_run_without_stored_predictions_makes_them(three, tmp_path, capsys):
    folder = shutil.copytree(three[0].folder, tmp_path / "old")
    for name in "test_predictions.ckpt", "truth.ckpt":  # as 0.1.0 left a run
        (folder / name).unlink()
    expected = kit.blend(three[:2]).write("new.csv")
    pd.testing.assert_frame_equal(kit.blend([folder, three[1]]).write("old.csv"), expected)
    assert "".join(capsys.readouterr()).count(RAN) >= 1
    with pytest.raises(kit.UserError, match="raw=True"):
        type(three[0])(folder).predictions  # noqa: B018
    pd.testing.assert_frame_equal(kit.resume(folder).predictions, three[0].predictions)


OWN_METRIC = """
def metric(targets, predictions, rows):
    return abs(predictions @ [0, 1, 2, 3] - rows["grade"]).mean()
metric.higher_is_better = False
"""
OWN_SUBMISSION = """
class Own(kit.Competition):
    def submission(self, predictions, sample):
        return predictions[["id"]].assign(worst=predictions["prob_3"])
"""
OWN_TASK = """
class Own(kit.Task):
    outputs = 1
    higher_is_better = False
    def losses(self, outputs, targets):
        return (outputs[:, 0] - targets) ** 2
    def predictions(self, outputs):
        return outputs
    def metric(self, targets, predictions):
        return abs(predictions[:, 0] - targets).mean()
    def answers(self, predictions):
        return {"guess": predictions[:, 0].round()}
"""
TAGS = {"target": "tags", "task": "multilabel"}
KINDS = {  # the answer, more of the recipe, the settings, and what is tuned
    "binary auc": ("grade - 2.5", "", {"target": "sick"}, None),
    "binary f1": ("grade - 4", "", {"target": "sick", "metric": "f1"}, "thresholds"),
    "multilabel": ("grade - torch.tensor([0, 3, 2, 4])", "", TAGS | {"metric": "f2_samples"}, "thresholds"),
    "multilabel macro": ("grade - torch.tensor([0, 3, 2, 4])", "", TAGS | {"metric": "f1"}, "thresholds"),
    "multiclass f1": ("near(4)", "", {"metric": "f1_macro"}, "thresholds"),
    "multiclass kappa": ("near(4) / 4", "", {"metric": "kappa"}, "cuts"),
    "regression": ("(grade - 1.5) / 1.1", "", {"task": "regression"}, None),
    "soft": ("grade - 1.5", "", {"target": "chance", "task": "binary", "metric": "log_loss"}, None),
    "heads": (
        "torch.cat([near(4), near(3)[:, [0, 2, 1]]], 1)",
        "",
        {"target": ["word", "stage"], "metric": "f1"},
        "word",
    ),
    "average_by": ("near(4)", "", {"average_by": "patient", "group": "patient", "metric": "kappa"}, "cuts"),
    "own metric": ("near(4)", OWN_METRIC, {}, None),
    "own submission": ("near(4)", OWN_SUBMISSION, {}, None),
    "own task": ("grade", OWN_TASK, {}, None),
}


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_run_blends(kind, data, tmp_path):
    answer, more, given, tuned = KINDS[kind]
    if kind == "average_by":
        data = shutil.copytree(data, tmp_path / "data")
        test = pd.DataFrame({"id": [f"0{n}" for n in range(120, 150)], "patient": np.arange(30) // 2})
        test.to_csv(data / "test.csv", index=False)
    runs = [reading(data, tmp_path / name, at, answer, more, **given) for at, name in enumerate("ab")]
    blend = kit.blend(runs)
    assert blend.scores == pytest.approx({run.name: run.status["score"] for run in runs}, abs=1e-5)
    sign = 1 if runs[0].status["higher_is_better"] else -1
    assert all(sign * blend.score > sign * score for score in blend.scores.values())
    assert min(blend.weights.values()) > 0.2
    assert tuned in blend.tuning if tuned else not blend.tuning
    written = assert_predict_repeats(blend)
    assert list(written) == list(pd.read_csv(runs[0].folder / "submission.csv")) and len(written) == 30
    if kind == "binary f1":
        truth, before = truth_for(data, written)["sick"], runs[0].predictions["prediction"].astype(int)
        assert f1_score(truth, written["sick"]) > f1_score(truth, before) + 0.2


@slow
def test_columns_go_by_name(data, tmp_path):
    answer = "(grade - 1.5) / 1.1 * torch.tensor({})"
    given = {"task": "regression", "folds": 1}
    one = reading(data, tmp_path / "one", 0, answer.format([1, 0]), target=["grade", "patient"], **given)
    other = reading(data, tmp_path / "other", 0, answer.format([0, 1]), target=["patient", "grade"], **given)
    blend = kit.blend([one, other])
    assert blend.scores["one"] == pytest.approx(blend.scores["other"], rel=0.1)  # their folds have other means
    names = ["prediction_grade", "prediction_patient"]
    expected = sum(blend.weights[run.name] * run.predictions[names] for run in (one, other))
    assert blend.weights["other"] > 0
    np.testing.assert_allclose(blend.write()[names], expected, rtol=1e-5)


@slow
def test_masks_get_a_threshold_and_a_least_area(tmp_path):
    truth = write_spots(tmp_path / "data")
    given = {"answer": "pixels * 2 - 2.23", "target": None, "rle_order": "columns", "cache_size": 16}
    runs = [reading(tmp_path / "data", tmp_path / f"at{size}", size // 32, size=size, **given) for size in (16, 32)]
    kept = np.asarray(runs[0].predictions.iloc[1, 1])
    submitted = pd.read_csv(runs[0].folder / "submission.csv")["rle"][1]
    np.testing.assert_array_equal(kept > 0.5, rle.decode(submitted, (16, 16)))
    blend = kit.blend(runs)
    assert blend.scores["at16"] == pytest.approx(runs[0].status["score"], abs=1e-4)
    assert max(blend.scores.values()) < 0.5 and blend.score > 0.9
    assert blend.tuning["thresholds"][0] < 0.45 and blend.tuning["least_areas"][0] > 0.01
    written = assert_predict_repeats(blend)
    for cell, true in zip(written["rle"], truth["rle"], strict=True):
        assert (rle.decode(cell, (16, 16)) != rle.decode(true, (16, 16))).sum() <= (8 if true else 0)


@slow
def test_very_many_classes_are_kept_compact_and_validated_again(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("kitlib.tasks.kinds.MANY_CLASSES", 3)
    monkeypatch.setattr(raw, "WIDE", 3)
    monkeypatch.setattr(fitting, "MOST_NUMBERS", 400)
    runs = [reading(data, tmp_path / name, at) for at, name in enumerate("ab")]
    assert raw.read(runs[0]).values.dtype == np.float16 and chances(runs[0].predictions).shape == (30, 4)
    blend = kit.blend(runs)
    assert "100 validation rows" in capsys.readouterr().out and blend.score > max(blend.scores.values())
    pd.testing.assert_frame_equal(kit.predict(blend), blend.write(), atol=1e-3)


@slow
def test_predictions_without_room_are_left_out(data, tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "MOST_BYTES", 100)
    run = reading(data, tmp_path / "a", 0)
    assert run.state == "finished" and not (run.folder / "test_predictions.ckpt").exists()
    assert len(kit.blend(run).write()) == 30


@slow
@pytest.mark.parametrize("zipped", [False, True])
def test_a_blend_is_carried_forward_and_applied_to_a_hidden_test_set(zipped, data, tmp_path, inject, monkeypatch):
    notebook = Notebook(tmp_path / "kaggle", data, inject, monkeypatch)

    def train(name, channel):
        given = {"target": "grade", "size": 8, "batch_size": 64, "epochs": 1, "workers": 0, "tta": channel + 1}
        return kit.train(notebook.config(name, recipe(channel), **given))

    train("a", 0)
    train("b", 1)
    notebook.next_version(zipped=zipped)
    expected = kit.blend(metric="kappa").write()  # a version that only blends
    notebook.next_version(zipped=zipped)
    train("b", 1)  # and one that does not
    notebook.next_version(zipped=zipped)
    pd.testing.assert_frame_equal(kit.predict(), expected, check_exact=True)

    shutil.rmtree(notebook.data / "test")
    hidden = write_grades(tmp_path / "hidden", train=0, test=50, seed=1)
    shutil.move(tmp_path / "hidden/test", notebook.data / "test")
    for submit in (kit.predict, kit.blend(metric="kappa").write):
        written = submit()
        assert written["id"].tolist() == hidden["id"].tolist()
        assert cohen_kappa_score(hidden["grade"], written["grade"], weights="quadratic") > 0.8
