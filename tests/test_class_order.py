"""Which class is the positive one, how far apart grades are, and whether a run predicts what the sample asks for."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from runs import PLAIN_MODEL, settings
from sklearn.metrics import cohen_kappa_score, f1_score
from test_tasks import score, task_for

import kitlib as kit
from kitlib.tasks.thresholds import tuner_for

ROWS = np.arange(24)
ILL = ROWS % 2


def lay(root, sample, **columns):
    """Odd rows are red and even ones blue. The test images are t0 and t1."""
    for folder, names in ("train", [f"a{row}" for row in ROWS]), ("test", ["t0", "t1"]):
        (root / folder).mkdir(parents=True)
        for row, name in enumerate(names):
            Image.new("RGB", (8, 8), (200 * (row % 2), row, 200 * (1 - row % 2))).save(root / folder / f"{name}.png")
    pd.DataFrame({"id": [f"a{row}" for row in ROWS], **columns}).to_csv(root / "train.csv", index=False)
    pd.DataFrame({"id": ["t0", "t1"], **sample}).to_csv(root / "sample_submission.csv", index=False)
    return root


def train(data, **given):
    given = {"epochs": 4, "test": data / "test"} | given
    return kit.train(settings(data, data.parent / "run", PLAIN_MODEL + "augment = None", **given))


@pytest.mark.parametrize(
    ("column", "negative", "positive"),
    [
        ("is_cancer", "normal", "cancer"),
        ("cancer", "normal", "Cancer"),
        ("cancer_prob", "no_cancer", "cancer"),
        ("not_cancer", "cancer", "healthy"),
        ("hasCactus", "no cactus", "cactus"),
        ("has_finding", "No Finding", "Effusion"),
        ("is_abnormal", "normal", "abnormal"),
        ("p_cat", "dogs", "cats"),
        ("has_mask", "without_mask", "with_mask"),
        ("is_cancer", "pre-cancer", "cancer"),
        ("label", "no", "Yes"),
        ("label", "FALSE", "TRUE"),
    ],
)
def test_the_class_that_the_sample_names_comes_last(tmp_path, column, negative, positive):
    data = lay(tmp_path, {column: 0.5}, label=np.where(ILL, positive, negative))
    assert kit.read(data).schema.classes == [negative, positive]


@pytest.mark.parametrize(
    ("column", "labels", "given"),
    [
        ("is_cancer", ("normal", "cancer"), {}),
        ("label", ("normal", "cancer"), {"classes": ["normal", "cancer"]}),
        ("is_cancer", ("normal", "cancer"), {"classes": ["cancer", "normal"]}),
        ("not_well", (1, 0), {}),
    ],
)
def test_the_submission_holds_the_probability_that_is_asked_for(tmp_path, column, labels, given):
    run = train(lay(tmp_path / "data", {column: 0.5}, well=np.array(labels)[ILL]), **given)
    healthy, ill = pd.read_csv(run.folder / "submission.csv")[column]
    assert healthy < 0.5 < ill


def test_a_metric_of_one_class_scores_that_of_a_sample_given_by_hand(tmp_path):
    data = lay(tmp_path / "data", {"label": 0}, label=np.where(ILL & (ROWS > 6), "cancer", "normal"))
    pd.DataFrame({"id": ["t0", "t1"], "has_cancer": 0}).to_csv(tmp_path / "asked.csv", index=False)
    run = train(data, metric="f1", sample=tmp_path / "asked.csv")
    assert run.status["score"] == pytest.approx(f1_score(run.oof.target, run.oof.prediction, pos_label="cancer"))
    assert pd.read_csv(run.folder / "submission.csv").has_cancer.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("sample", "labels", "metric", "message"),
    [
        ({"label": 0.5}, ["cancer", "normal"], None, r"classes=\['normal', 'cancer'\] or"),
        ({"noncancer": 0.5}, ["benign", "cancer"], None, "positive one"),
        ({"cat_or_dog": 0}, ["cat", "dog"], "accuracy", "positive one"),
        ({"label": "cat"}, ["cat", "dog"], "f1", "positive one"),
        ({"label": "mild"}, ["none", "mild", "severe"], "kappa", "order of the grades"),
    ],
)
def test_an_order_that_nothing_settles_is_asked_for_before_training(tmp_path, sample, labels, metric, message):
    with pytest.raises(kit.UserError, match=message):
        train(lay(tmp_path / "data", sample, label=np.array(labels)[ROWS % len(labels)]), metric=metric)
    assert not list(tmp_path.glob("run/fold*/*.ckpt"))


@pytest.mark.parametrize("sample", [{"cancer": 0.5}, {"cancer_prob": 0}, {"cancer": 0, "implant": 0}])
def test_a_run_of_another_target_does_not_fill_the_sample(tmp_path, sample):
    with pytest.raises(kit.UserError, match=r"asks for cancer.*the run predicts implant"):
        train(lay(tmp_path / "data", sample, cancer=ILL, implant=ROWS // 12), target="implant")


@pytest.mark.parametrize(
    ("labels", "values", "given"),
    [
        ([0, 1, 2, 9], [0, 1, 2, 9], {}),
        ([-2, -1, 0, 3], [0, 1, 2, 5], {}),
        (["none", "mild", "bad", "severe"], [0, 1, 2, 3], {"classes": ["none", "mild", "bad", "severe"]}),
        ([0, 0.5, 1, 2], [0, 1, 2, 4], {"task": "multiclass"}),
    ],
)
def test_kappa_measures_grades_by_their_values(tmp_path, labels, values, given):
    data = lay(tmp_path / "data", {"label": labels[0]}, label=np.array(labels)[ROWS % 4])
    run = train(data, metric="kappa", **given)
    true, said = (run.oof[name].map(dict(zip(labels, values, strict=True))) for name in ("target", "prediction"))
    assert run.status["score"] == pytest.approx(cohen_kappa_score(true, said, labels=range(10), weights="quadratic"))


def test_a_regression_on_half_grades_is_scored_on_those():
    truth = np.array([[0], [0.5], [1], [2.5]])
    task = task_for("regression", "y", truth, metric="kappa")
    expected = cohen_kappa_score([0, 1, 2, 5], [0, 1, 1, 5], labels=range(6), weights="quadratic")
    assert task.score(np.array([[-1], [0.4], [0.7], [2]]), truth) == pytest.approx(expected)


def test_tuned_cut_points_go_by_the_grades_values():
    classes, truth = ["0", "1", "9", "2"], np.arange(400) % 4
    task = task_for("multiclass", classes, truth, metric="kappa", ordered=False)
    timid = 0.1 * np.eye(4)[truth] + [0.9, 0, 0, 0]
    tuner = tuner_for(task)
    tuned = tuner.apply(timid, tuner.fit(timid, truth))
    assert score(task, np.log(timid + 1e-9), truth) == 0
    assert score(task, np.log(tuned + 1e-9), truth) > 0.98


def test_a_run_of_an_earlier_release_keeps_its_kappa():
    truth, said = np.array([0, 1, 2, 2]), [0, 2, 1, 2]
    task = task_for("multiclass", ["0", "1", "9"], truth, metric="kappa", literal=True)
    assert score(task, np.eye(3)[said], truth) == pytest.approx(cohen_kappa_score(truth, said, weights="quadratic"))
