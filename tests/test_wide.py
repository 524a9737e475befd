"""Thousands of labels: targets that stay sparse, a validation that keeps little, and oof.ckpt."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from runs import plain, results, settings

import kitlib as kit
from benchmarks.wide import write_data
from kitlib import plots
from kitlib.base.errors import UserError
from kitlib.config import changed
from kitlib.data import labels, reader
from kitlib.data import reader as inspect
from kitlib.data.folds import Folds, Splitter
from kitlib.data.labels import LabelSets
from kitlib.host.local import Host
from kitlib.runs.checkpoint import read_state, write_state
from kitlib.runs.quota import OutputFull
from kitlib.tasks.classification import ManyLabels
from kitlib.tasks.kinds import fit_task, make_task
from kitlib.training import oof
from kitlib.training.stored import StoredRun


def read_csv(path):
    return pd.read_csv(path, converters={0: str}, keep_default_na=False)


def both_forms(folder, monkeypatch):
    dense = kit.read(folder, task="multilabel")
    monkeypatch.setattr(labels, "MOST_DENSE", 0)
    monkeypatch.setattr(labels, "BLOCK", 5000)
    return dense, kit.read(folder, task="multilabel")


@pytest.mark.slow
def test_label_sets_give_what_the_dense_table_gives(tmp_path, monkeypatch):
    folder = write_data(tmp_path / "data", 600, 40)
    table = pd.read_csv(folder / "train.csv").assign(site=np.arange(600) % 7)
    table.loc[[0, 17, 599], "labels"] = ""
    table.to_csv(folder / "train.csv", index=False)
    dense, sparse = both_forms(folder, monkeypatch)
    assert type(dense.targets) is np.ndarray and isinstance(sparse.targets, LabelSets)
    assert np.array_equal(sparse.targets, dense.targets)
    assert np.array_equal(sparse.targets[-2], dense.targets[-2])
    assert reader.fingerprint(sparse) == reader.fingerprint(dense)
    folds = Splitter(dense).assign(5, 0)
    assert np.array_equal(Splitter(sparse).assign(5, 0), folds)
    assert inspect.examine(sparse) == inspect.examine(dense)

    rows, config = np.flatnonzero(folds), kit.Config(balance="weights")
    assert fit_task(sparse, rows, config) == fit_task(dense, rows, config) | {"most_labels": 5}
    task = make_task(dense.schema, changed(config, balance="sampling"), fit_task(dense, rows, config))
    assert np.array_equal(task.sampling_weights(sparse.targets.take(rows)), task.sampling_weights(dense.targets[rows]))
    first = [
        next(iter(kit.Loader(kit.prepare(data, 8, tmp_path / "c"), 9, 8, shuffle=True))) for data in (dense, sparse)
    ]
    assert first[1].targets.dtype == torch.float32 and torch.equal(first[0].targets, first[1].targets)


@pytest.mark.parametrize(("metric", "within"), [("auc", 0.003), ("f1", 1e-9), ("accuracy", 1e-9), ("log_loss", 1e-6)])
def test_the_little_that_validation_keeps_gives_the_score(tmp_path, monkeypatch, metric, within):
    dense, sparse = both_forms(write_data(tmp_path / "data", 1500, 300), monkeypatch)
    targets = torch.from_numpy(dense.targets)
    noise = torch.randn(targets.shape, generator=torch.Generator().manual_seed(0))
    logits = noise + 1.5 * targets + torch.linspace(-4, -1.5, 300)
    scores = []
    for data in dense, sparse:
        config = kit.Config(metric=metric)
        task = make_task(data.schema, config, fit_task(data, np.arange(1500), config))
        scores.append(task.score(task.record(logits, targets).numpy(), data.targets))
    assert isinstance(task, ManyLabels)
    assert scores[1] == pytest.approx(scores[0], abs=within)


@pytest.mark.slow
def test_reading_and_splitting_hold_no_dense_table(tmp_path):
    folder = write_data(tmp_path / "data", 14_000, 10_000)
    tracemalloc.start()
    try:
        data = kit.read(folder, task="multilabel")
        folds = Splitter(data).assign(5, 0)
        inspect.summarise(data, Folds(folds))
        reader.fingerprint(data)
        fit_task(data, np.flatnonzero(folds), kit.Config(balance="weights"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 14_000 * 10_000  # a quarter of the table as float32


@pytest.fixture
def wide(digits, tmp_path):
    """42 rows of 126 labels."""
    table = pd.read_csv(digits / "train.csv", dtype=str)
    table["label"] = [f"a{row}|b{row}|c{row}" for row in range(42)]
    table.to_csv(tmp_path / "labels.csv", index=False)
    return settings(digits, tmp_path / "run", plain(), labels=tmp_path / "labels.csv", epochs=1, metric="log_loss")


@pytest.mark.slow
def test_a_run_of_many_labels_resumes_exactly_and_submits(wide, tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "MOST_DENSE", 0)
    run = kit.train(wide)
    assert list(run.oof) == ["id", "fold", "target", "prediction", "confidence", "loss"]
    assert run.oof["target"][5] == "a5|b5|c5"
    assert len(pd.read_csv(run.folder / "submission.csv")) == 9
    blend = kit.blend(run, save=tmp_path / "blend.json")
    assert blend.score == pytest.approx(run.status["score"], rel=1e-4)
    blend.write(tmp_path / "blend.csv")
    assert (tmp_path / "blend.csv").read_text() == (run.folder / "submission.csv").read_text()
    while kit.train(changed(wide, out=tmp_path / "cut", session_steps=4)).state != "finished":
        pass
    assert results(tmp_path / "cut") == results(run.folder)


def test_the_store_gives_the_table_of_oof_csv_without_running_the_recipe(wide, monkeypatch):
    run = kit.train(wide)
    expected = run.oof
    monkeypatch.setattr(oof, "MOST_CELLS", 0)
    assert not (kit.train(wide).folder / "oof.csv").exists()
    (run.folder / "recipe.py").write_text("raise SystemExit")
    pd.testing.assert_frame_equal(run.oof, expected, rtol=1e-5, check_dtype=False)
    plots.mistakes(run)

    write_state(run.folder / "oof.ckpt", read_state(run.folder / "oof.ckpt") | {"version": oof.VERSION + 1})
    with pytest.raises(UserError, match="newer kitlib"):
        run.oof  # noqa: B018


@pytest.mark.slow
def test_an_oof_csv_over_the_limit_is_left_out_and_none_stays_stale(wide, monkeypatch, capsys):
    monkeypatch.setattr(oof, "MOST_CELLS", 30 * 128)
    run = kit.train(changed(wide, only_folds=[0]))
    assert len(read_csv(run.folder / "oof.csv")) == 21
    run = kit.train(wide)
    assert "oof.csv would be too large" in capsys.readouterr().out
    assert not (run.folder / "oof.csv").exists() and run.oof.shape == (42, 131)


@pytest.mark.slow
def test_a_full_output_keeps_the_table_in_less_room(wide, tmp_path, inject, monkeypatch):
    host = Host()
    host.output = tmp_path / "output"
    inject(host=host)
    config = changed(wide, out=host.output / "run")
    run = kit.train(config)
    real = StoredRun.write_table

    def write_table(run, name, table):
        if name == "oof.csv":
            raise OutputFull("It does not fit.")
        real(run, name, table)

    monkeypatch.setattr(StoredRun, "write_table", write_table)
    run = kit.train(config)
    assert run.state == "finished" and len(run.oof) == 42 and not (run.folder / "oof.csv").exists()
