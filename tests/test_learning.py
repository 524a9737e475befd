"""Each task learns on real images with the default recipe, judged on rows that it did not train on."""

import pandas as pd
import pytest
from sklearn import metrics

import kitlib as kit

pytestmark = pytest.mark.slow


@pytest.fixture
def train(tmp_path):
    def train(data, **settings):
        settings = {"model": "resnet18.a1_in1k", "device": "cpu", "batch_size": 16, **settings}
        run = kit.train(kit.Config(data=data, out=tmp_path / "run", **settings))
        assert run.state == "finished"
        return run

    return train


def last_epoch(run):
    """The mean over the folds, where the run's own score is of all rows together."""
    return run.history.groupby("fold").score.last().mean()


def test_binary_tells_the_projection_of_other_patients(train, shared):
    run = train(shared / "chest", target="projection", group="patient_id", size=64, epochs=5, folds=2)
    assert run.status["score"] == pytest.approx(
        metrics.roc_auc_score(run.oof.target == "pa", run.oof.prob_pa), abs=1e-3
    )
    assert len(run.oof) == 120 and min(run.status["score"], last_epoch(run)) >= 0.85


def test_multilabel_tells_projection_and_modality_together(train, shared):
    table = pd.read_csv(next((shared / "chest").glob("*.csv")), dtype=str)
    labels = table[["image_id", "patient_id"]].assign(
        pa=(table.projection == "pa") * 1, dx=(table.modality == "DX") * 1
    )
    run = train(shared / "chest", labels=labels, target=["pa", "dx"], group="patient_id", size=64, epochs=5, folds=2)
    assert run.schema.task == "multilabel" and min(run.status["score"], last_epoch(run)) >= 0.8


def test_multiclass_tells_flowers_with_mixup_an_average_and_frozen_layers(train, shared):
    run = train(shared / "flowers", size=64, epochs=2, folds=1, mixup=0.2, ema=0.9, freeze=0.5)
    assert last_epoch(run) >= 0.6


def test_regression_grades_retinas(train, shared):
    # With two folds, 50 images to train on are so few that a CPU's rounding moves kappa by a tenth.
    grading = {"target": "Retinopathy grade", "task": "regression", "metric": "kappa"}
    run = train(shared / "retina", **grading, size=96, epochs=6, folds=4, freeze=0.5)
    truth, grades = run.oof.target.astype(float).astype(int), run.oof.prediction.round().clip(0, 4).astype(int)
    assert run.status["score"] == pytest.approx(metrics.cohen_kappa_score(truth, grades, weights="quadratic"))
    assert len(run.oof) == 100 and run.status["score"] >= 0.5 and last_epoch(run) >= 0.4


def test_segmentation_finds_the_optic_disc(train, shared):
    run = train(shared / "segmentation", size=(64, 96), epochs=10, folds=2, batch_size=4)
    assert len(run.oof) == 40 and min(run.status["score"], last_epoch(run)) >= 0.8
