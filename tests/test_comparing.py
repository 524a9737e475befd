"""Runs with different validation rows, ranked and submitted; and predictions from elsewhere as runs."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hosts import Notebook
from PIL import Image, ImageOps
from readings import reading, recipe, write_grades
from sklearn.metrics import roc_auc_score

import kitlib as kit

GOOD, ALSO_GOOD, POOR = range(3)  # the channel that a run reads
SICK = {"answer": "grade - 2.5", "target": "sick"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparing") / "data"
    truth = write_grades(folder, train=200)
    truth[["id"]].assign(sick=0.5).to_csv(folder / "sample_submission.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def trained(data):
    runs = data.parent / "runs"
    reading(data, runs / "good", GOOD, folds=5, **SICK)
    reading(data, runs / "poor", POOR, folds=5, **SICK)
    return runs


@pytest.fixture
def runs(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "runs")


def auc_of(name, ids):
    rows = kit.find_run(name).oof.set_index("id").loc[ids]
    return roc_auc_score(rows["target"], rows["prob_1"])


def test_a_screen_and_a_cleaned_table_are_ranked_on_the_rows_that_all_share(runs, data, capsys):
    table = pd.read_csv(data / "train.csv", dtype=str)
    relabelled = table["id"].isin(kit.find_run("good").oof.query("fold == 0")["id"][-2:])
    table.loc[relabelled, "sick"] = table["sick"].map({"0": "1", "1": "0"})
    cleaned = reading(data, runs / "cleaned", GOOD, folds=5, labels=table[10:], **SICK)
    screen = reading(data, runs / "screen", ALSO_GOOD, folds=1, **SICK)
    shared = sorted(set(screen.oof["id"]) & set(cleaned.oof["id"]) - set(table["id"][relabelled]))
    capsys.readouterr()
    compared = kit.compare().set_index("name")
    assert not capsys.readouterr().err and "note" not in compared and set(compared["rows"]) == {len(shared)}
    expected = np.array([auc_of(name, shared) for name in compared.index])
    np.testing.assert_allclose(compared["difference"], expected - expected.max(), atol=1e-9)
    assert compared["difference"].is_monotonic_decreasing and compared.loc["screen", "score"] == screen.score

    same = kit.compare(["good", "cleaned"])  # the same model, so chance decides nothing between them
    assert same["rows"][0] == 188 and same["difference"][1] == same["uncertainty"][1] == 0


def test_the_uncertainty_is_that_of_a_paired_bootstrap_over_groups(runs):
    ids = kit.find_run("good").oof["id"].to_numpy().reshape(-1, 2)  # a patient has two rows
    good, poor = (kit.find_run(name).oof.set_index("id") for name in ("good", "poor"))
    differences = []
    for drawn in np.random.default_rng(0).integers(len(ids), size=(100, len(ids))):
        rows = ids[drawn].ravel()
        differences.append(np.diff([roc_auc_score(one["target"][rows], one["prob_1"][rows]) for one in (good, poor)]))
    table = kit.compare()
    assert table["name"].tolist() == ["good", "poor"]
    assert table["difference"][1] == pytest.approx(table["score"][1] - table["score"][0])
    assert table["uncertainty"][1] == pytest.approx(2 * np.std(differences), rel=0.35)


def test_rows_of_one_group_count_as_one_in_the_uncertainty(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.read_csv(data / "train.csv", dtype=str)[["id", "sick"]].assign(site=np.arange(200) // 10)
    truth, wrong = table["sick"].astype(int), table["site"] % 2
    found = {}
    for group in "site", False:
        like = kit.Config(data=data, labels=table, target="sick", metric="accuracy", group=group, folds=2)
        kit.add_run(f"right-{group}", like, table[["id"]].assign(guess=truth))
        kit.add_run(f"wrong-{group}", like, table[["id"]].assign(guess=truth ^ wrong))
        found[group] = kit.compare([f"right-{group}", f"wrong-{group}"])["uncertainty"][1]
    assert found["site"] == pytest.approx(2 * wrong[::10].sem()) and found[False] < found["site"] / 2


def frames(name="good"):
    run = kit.find_run(name)
    return run.oof[["id", "fold", "target", "prob_1"]], run.predictions[["id", "prob_1"]]


def test_a_screen_is_submitted_only_if_it_is_clearly_better(runs, data, capsys):
    oof, test = frames()
    fold = oof.query("fold == 0").copy()
    fold.loc[fold.query("target == 1")["prob_1"].idxmin(), "prob_1"] = 1  # one lucky row
    like = kit.find_run("good").config
    assert kit.add_run("lucky", like, fold, test.assign(prob_1=0.25)).score > kit.find_run("good").score
    assert kit.compare()["name"][0] == "lucky"
    assert kit.predict()["sick"].nunique() > 1 and "is from the run 'good'" in capsys.readouterr().out
    assert set(kit.blend().weights) == {"good", "poor"}
    kit.blend(["lucky"])
    assert kit.predict()["sick"].nunique() > 1

    shutil.rmtree(runs / "good")
    kit.add_run("lucky", like, fold.assign(prob_1=fold["target"]), test.assign(prob_1=0.25))
    assert set(kit.predict()["sick"]) == {0.25}


def test_added_predictions_are_compared_blended_and_submitted(runs, data, tmp_path):
    other = reading(data, tmp_path / "elsewhere/other", ALSO_GOOD, folds=5, **SICK)
    other.oof[::-1].to_csv("oof.csv", index=False)
    added = kit.add_run("lgbm", like="good", oof="oof.csv", predictions=other.folder / "submission.csv")
    assert added.score == pytest.approx(other.score) and added.state == "finished"
    pd.testing.assert_frame_equal(added.predictions, other.predictions)
    pd.testing.assert_frame_equal(added.oof.drop(columns="loss"), other.oof.drop(columns="loss"), atol=1e-6)
    assert kit.compare().set_index("name").loc["lgbm", "uncertainty"] >= 0
    expected, blend = kit.blend(["good", other], save="other.blend.json"), kit.blend(["good", "lgbm"])
    assert list(blend.weights.values()) == pytest.approx(list(expected.weights.values()), abs=1e-3)
    assert min(blend.weights.values()) > 0.2
    pd.testing.assert_frame_equal(kit.predict(), expected.write(), atol=1e-3)
    with pytest.raises(kit.UserError, match="no model"):
        kit.Predictor()


@pytest.mark.parametrize("names", [{0: 0, 1: 1}, {0: "prob_0"}, {1: 0}, {1: "lgbm"}, {0: "prob_0", 1: "prob_1"}])
def test_of_two_classes_either_may_have_a_column(names, runs):
    good = kit.find_run("good")
    chances = good.oof.set_index("id")["prob_1"]
    oof = pd.DataFrame({name: chances if label else 1 - chances for label, name in names.items()})
    assert kit.add_run("other", like=good, oof=oof).score == pytest.approx(good.score)


@pytest.mark.parametrize(
    ("target", "task", "columns"),
    [("word", None, list("abcd")), (["grade", "chance"], "regression", ["grade", "chance"])],
)
def test_columns_may_be_named_after_the_classes_in_any_order(target, task, columns, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.read_csv(data / "train.csv", dtype={"id": str}).set_index("id")
    right = table.join(pd.get_dummies(table["word"], dtype=float))[columns[::-1]]
    run = kit.add_run("right", kit.Config(data=data, target=target, task=task), right)
    assert run.score == pytest.approx(0 if task else 1, abs=1e-6) and run.predictions is None


def test_what_does_not_fit_is_named(runs):
    oof, test = frames()
    for name, given, message in (
        ("new", {"oof": oof[2:]}, r"2 of the ids are missing \(000[01], 000[01]\)"),
        ("new", {"oof": pd.concat([oof, oof[:1]])}, r"repeated \(0000\)"),
        ("new", {"oof": oof.astype({"id": int})}, r"(?s)unknown \(0, 1, .*dtype=str"),
        ("new", {"oof": oof.assign(prob_1=7)}, "probability from 0 to 1"),
        ("new", {"oof": oof.assign(prob_1=np.nan)}, "with a number"),
        ("new", {"oof": oof[["id"]].assign(a=0, b=0)}, "needs the columns prob_1"),
        ("new", {"like": None}, "needs `like` and `oof`"),
        ("lgbm", {"predictions": test[1:]}, r"`predictions`: 1 of the ids are missing \(0200\)"),
        ("poor", {}, "is taken"),
        ("../up", {}, "cannot name a folder"),
    ):
        with pytest.raises(kit.UserError, match=message):
            kit.add_run(name, **{"like": "good", "oof": oof, "predictions": test} | given)
    assert not (runs / "new").exists()


def test_an_added_run_is_carried_forward_and_supplied_again_for_a_hidden_test_set(data, tmp_path, inject, monkeypatch):
    notebook = Notebook(tmp_path / "kaggle", data, inject, monkeypatch)
    given = {"target": "sick", "size": 8, "batch_size": 64, "epochs": 1, "workers": 0}
    kit.train(notebook.config("poor", recipe(POOR, "grade - 2.5"), **given))
    notebook.next_version()
    oof, test = frames("poor")
    noisy = (oof["target"] + np.random.default_rng(0).normal(0, 0.7, len(oof))).clip(0, 1)
    run = kit.add_run("lgbm", "poor", oof.assign(prob_1=noisy), test.assign(prob_1=0.25))
    assert "is from the run 'lgbm'" in repr(run) and set(pd.read_csv("submission.csv")["sick"]) == {0.25}
    weight = kit.blend().weights["lgbm"]
    public = Path("submission.csv").read_text()
    notebook.next_version(zipped=True)
    kit.predict()
    assert 0.1 < weight < 0.9 and Path("submission.csv").read_text() == public

    for path in (notebook.data / "test").iterdir():  # other images, under the same names
        ImageOps.invert(Image.open(path)).save(path)
    with pytest.raises(kit.UserError, match=r"kit.add_run\('lgbm', predictions="):
        kit.predict()
    notebook.begin(KAGGLE_IS_COMPETITION_RERUN="1")
    alone = kit.predict("poor", raw=True)
    np.testing.assert_allclose(kit.predict()["sick"], alone["prob_1"], atol=1e-6)
    kit.add_run("lgbm", predictions=alone.assign(prob_1=0.75))
    np.testing.assert_allclose(kit.predict()["sick"], weight * 0.75 + (1 - weight) * alone["prob_1"], atol=1e-6)


def test_predictions_are_read_as_people_save_them(runs):
    good = kit.find_run("good")
    oof = good.oof[["prob_1", "id"]].rename(columns={"prob_1": "guess", "id": "ID"})
    oof.to_csv("oof.csv", sep=";", decimal=",", index=False)
    for given in "oof.csv", pd.Series(oof["guess"].to_numpy(), oof["ID"].to_numpy()):
        assert kit.add_run("other", like=good, oof=given).score == pytest.approx(good.score)


def test_the_truth_beside_several_predictions_is_not_taken_for_them(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    oof = pd.read_csv(data / "train.csv", dtype=str)[["id", "grade", "chance"]].assign(pred_grade=1, pred_chance=0.5)
    with pytest.raises(kit.UserError, match="needs the columns prediction_grade"):
        kit.add_run("other", kit.Config(data=data, target=["grade", "chance"], task="regression"), oof)


def test_a_row_with_other_labels_is_not_shared(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.read_csv(data / "train.csv", dtype=str)[["id"]].assign(a=np.arange(200) % 2, b=np.arange(200) // 2 % 2)
    cleaned = table.assign(b=table["b"] ^ (table.index < 10))
    for name, labels in ("first", table), ("cleaned", cleaned):
        kit.add_run(name, kit.Config(data=data, labels=labels, target=["a", "b"], task="multilabel"), table)
    compared = kit.compare()
    assert set(compared["rows"]) == {190} and set(compared["difference"]) == {0}
