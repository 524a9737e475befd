"""Predicting for a code competition: every device, one decode, a time limit, failures, and single examples."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hosts import Simulated
from PIL import Image
from readings import WATCHED, both_devices_predict, reading, write_grades, write_spots

import kitlib as kit
from kitlib.host.kaggle import ROOT_VARIABLE

PREPROCESS = "\ndef preprocess(image):\n    return image // 2 + 40\n"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inference") / "data"
    write_grades(folder, train=60, test=200)
    return folder


@pytest.fixture(scope="module")
def runs(data):
    """Of two folds each, at two sizes. The 200 test images are 25 batches."""
    first = reading(data, data.parent / "first", 0, more=WATCHED, batch_size=8, tta=2, extra={"name": "first"})
    more = WATCHED + PREPROCESS
    return [first, reading(data, data.parent / "second", 1, more=more, batch_size=8, size=12, extra={"name": "second"})]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scoring(tmp_path, inject):
    inject(host=Simulated({ROOT_VARIABLE: str(tmp_path), "KAGGLE_IS_COMPETITION_RERUN": "1"}))


def chances(table):
    return table.filter(like="prob_").to_numpy(float)


def test_raw_predictions_are_those_that_a_run_keeps_and_no_submission(runs):
    pd.testing.assert_frame_equal(kit.predict(runs[0], raw=True), runs[0].predictions, check_exact=True)
    mean = (chances(runs[0].predictions) + chances(runs[1].predictions)) / 2
    np.testing.assert_allclose(chances(kit.predict(runs, raw=True)), mean, atol=1e-6)
    assert not Path("submission.csv").exists()


def test_each_image_is_read_and_decoded_once_for_all_runs_folds_and_views(runs, data, tmp_path, monkeypatch):
    other_size = reading(data, tmp_path / "small", 2, size=16, folds=1, test=False)
    opened, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *given, **more: opened.append(1) or real(*given, **more))
    kit.predict([runs[0], other_size], data / "test", tta=4)
    assert len(opened) == 200


@pytest.mark.slow
def test_two_processes_share_the_work_and_give_the_result_of_one(runs, tmp_path, monkeypatch):
    both_devices_predict(runs, tmp_path, monkeypatch, {"cpu"}, processes=2)


def test_the_first_device_does_the_work_of_one_that_fails(runs, monkeypatch):
    expected = kit.predict(runs, raw=True)
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    pd.testing.assert_frame_equal(kit.predict(runs, raw=True, processes=2), expected, check_exact=True)


@pytest.mark.parametrize(
    ("hours", "last_passes", "dropped"),
    [
        (4.0, 6, None),
        (1.4, 4, "1 of the 2 views of 'first'"),
        (0.95, 2, "1 of the 2 folds of 'first'"),
        (0.55, 1, "the run 'second'"),
    ],
)
def test_views_go_first_and_then_folds_and_runs_so_that_it_ends_in_time(
    hours, last_passes, dropped, runs, manual_clock, monkeypatch, capsys
):
    """The whole takes 1.5 hours."""
    weights = {runs[0]: 0.55, runs[1]: 0.45}
    whole = chances(kit.predict(weights))
    monkeypatch.setenv("HOURS_A_PASS", "0.01")
    monkeypatch.setenv("PASSES", "passes.txt")
    capsys.readouterr()
    written, shown = chances(kit.predict(weights, hours=hours)), capsys.readouterr()
    assert manual_clock.now() < 3600 * hours and "will take about" in shown.out and "time is over" not in shown.err
    assert len(np.unique(written, axis=0)) > 100 and np.allclose(written.sum(axis=1), 1)
    passes = pd.read_csv("passes.txt", names=["pid", "device", "id"])["id"].value_counts().sort_index()
    assert passes.iloc[0] == 6 and passes.min() == last_passes and len(passes) == 25
    assert dropped in shown.err if dropped else np.array_equal(written, whole) and "in time" not in shown.err


def test_where_not_even_one_model_fits_every_row_is_still_written(runs, manual_clock, monkeypatch, capsys):
    monkeypatch.setenv("HOURS_A_PASS", "0.01")
    written = kit.predict(runs, hours=0.2)
    assert manual_clock.now() <= 3600 * 0.2 and "time is over" in capsys.readouterr().err
    assert len(written) == 200 and np.allclose(chances(written).sum(axis=1), 1)


def test_a_failure_is_raised_unless_a_submission_is_being_scored(runs, tmp_path, monkeypatch, request, capsys):
    both, alone = (chances(kit.predict(some)) for some in (runs, runs[1]))
    monkeypatch.setenv("FAILS", "first 0100")
    with pytest.raises(RuntimeError, match="out of luck"):
        kit.predict(runs)
    request.getfixturevalue("scoring")
    written = chances(kit.predict(runs))
    np.testing.assert_array_equal(written, np.vstack([both[:40], alone[40:48], both[48:]]))
    assert "'first' has failed" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="out of luck"):
        kit.predict(runs[0])

    broken = shutil.copytree(runs[0].folder, tmp_path / "broken")
    (broken / "recipe.py").write_text("import nothing_of_the_kind")
    np.testing.assert_array_equal(chances(kit.predict([broken, runs[1]])), alone)


def test_a_predictor_agrees_with_predict_on_paths_and_arrays(runs, data, tmp_path):
    blend = kit.blend(runs, metric="kappa")
    assert blend.tuning
    expected, predictor = kit.predict(blend, raw=True)[:20], kit.Predictor()
    paths = [data / "test" / f"{name}.png" for name in expected["id"]]
    arrays = [np.asarray(Image.open(path)) for path in paths]
    for answers in predictor(paths), pd.concat([predictor([array]) for array in arrays]):
        np.testing.assert_allclose(chances(answers), chances(expected), atol=1e-5)
        assert list(answers) == list(expected) and answers["prediction"].tolist() == expected["prediction"].tolist()
    for wrong, message in (arrays[0], "list"), ([3], "paths or"), ([tmp_path / "absent.png"], "absent.png"):
        with pytest.raises(kit.UserError, match=message):
            predictor(wrong)


def test_a_predictor_takes_what_load_gives_and_the_meta_columns(data, tmp_path):
    more = """
import cv2

class Own(kit.Competition):
    def load(self, row, split):
        return cv2.imread(f"{self.folder}/{split}/{row.id}.png").astype("float32") - 300

def forward(model, batch):
    return model(batch.images) + batch.meta[:, :1] * torch.arange(4)
"""
    data = shutil.copytree(data, tmp_path / "data")
    table = pd.DataFrame({"id": ["0100", "0101", "0102"], "age": [3, 6, 1]})
    pd.read_csv(data / "train.csv", dtype=str).assign(age=np.arange(60) % 7).to_csv(data / "train.csv", index=False)
    table.to_csv(data / "test.csv", index=False)
    run = reading(data, tmp_path / "run", 0, more=more, meta="age", folds=1)
    arrays = [
        np.asarray(Image.open(data / "test" / f"{name}.png"), np.float32)[..., ::-1] - 300 for name in table["id"]
    ]
    shutil.rmtree(data)
    predictor = kit.Predictor(run)
    np.testing.assert_allclose(chances(predictor(arrays, table)), chances(run.predictions), atol=1e-6)
    for arguments, message in ((arrays,), "Give `meta`"), ((["a.png"], table[:1]), "`load` would return"):
        with pytest.raises(kit.UserError, match=message):
            predictor(*arguments)


def test_masks_come_raw_and_from_a_predictor(tmp_path):
    write_spots(tmp_path / "data", train=10, test=2)
    run = reading(
        tmp_path / "data", tmp_path / "run", 0, "pixels * 2 - 1", target=None, rle_order="columns", size=16, folds=1
    )
    kept = np.asarray(run.predictions.iloc[1, 1])
    assert 0 < (kept > 0.5).mean() < 1
    np.testing.assert_array_equal(np.asarray(kit.predict(run, raw=True).iloc[1, 1]), kept)
    np.testing.assert_array_equal(np.asarray(kit.Predictor(run)([tmp_path / "data/test/11.png"]).iloc[0, 1]), kept)
