"""What cannot end in a submission is said before training, and what looks like a formula is announced."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from runs import plain, settings

import kitlib as kit
from kitlib.base.errors import UserError
from kitlib.data.schema import Schema
from kitlib.tasks.submission import warn_of_formulas


@pytest.fixture
def root(digits, tmp_path):
    return shutil.copytree(digits, tmp_path / "data")


def without_test_folder(root):
    shutil.rmtree(root / "test")


def with_unreadable_test_images(root):
    for path in (root / "test").iterdir():
        path.write_bytes(b"")


@pytest.mark.slow
def test_it_is_said_before_the_first_step_and_in_the_summary(root, tmp_path, capsys):
    without_test_folder(root)
    cause = "sample_submission.csv"
    kit.train(settings(root, tmp_path / "run", plain(), epochs=0, folds=1))
    assert "There will be no submission" in (said := capsys.readouterr().err) and cause in said
    run = kit.train(settings(root, tmp_path / "run", plain(), epochs=1, folds=1))
    assert run.state == "finished"
    assert cause in run.status["no_submission"]
    assert "There is no submission, because" in run.summary()


@pytest.mark.slow
def test_data_without_any_sign_of_a_test_set_draws_no_word(root, tmp_path, capsys):
    without_test_folder(root)
    (root / "sample_submission.csv").unlink()
    run = kit.train(settings(root, tmp_path / "run", plain(), epochs=1, folds=1))
    assert "no submission" not in capsys.readouterr().err + run.summary()


def with_a_sample_of_other_columns(root):
    (root / "sample_submission.csv").write_text("id,a,b\n042,0,0\n")


def with_a_sample_that_cannot_be_opened(root):
    (root / "sample_submission.csv").unlink()
    (root / "sample_submission.csv.7z").write_bytes(b"7z\xbc\xaf\x27\x1c" + bytes(26))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (with_unreadable_test_images, "test images cannot be read"),
        (with_a_sample_of_other_columns, "has the columns a, b"),
        (with_a_sample_that_cannot_be_opened, r"\.7z"),
    ],
)
def test_what_cannot_be_submitted_stops_the_run_before_its_first_step_unless_told(root, tmp_path, spoil, cause):
    spoil(root)
    with pytest.raises(UserError, match=f"(?s){cause}.*test=False"):
        kit.train(settings(root, tmp_path / "run", plain("raise SystemExit")))
    run = kit.train(settings(root, tmp_path / "run", plain(), test=False, epochs=1, folds=1))
    assert run.state == "finished" and not (run.folder / "submission.csv").exists()


def test_a_missing_test_image_is_answered_as_an_unreadable_one(root, tmp_path):
    (root / "test/044.png").unlink()
    run = kit.train(settings(root, tmp_path / "run", plain(), epochs=1, folds=1))
    missing = kit.predict(run, out=tmp_path / "out.csv")
    (root / "test/044.png").write_bytes(b"")
    assert len(missing) == 9 and missing.equals(kit.predict(run, out=tmp_path / "out.csv"))


def test_without_test_images_a_saved_version_writes_the_sample_and_scoring_needs_them(notebook, tmp_path, capsys):
    hidden = (notebook.data / "test").rename(tmp_path / "hidden")
    sample = (notebook.data / "sample_submission.csv").read_text()
    kit.train(notebook.config(epochs=1, folds=1))
    assert Path("submission.csv").read_text() == sample and "only a copy" in capsys.readouterr().err
    notebook.next_version()
    kit.predict()
    assert Path("submission.csv").read_text() == sample and "only a copy" in capsys.readouterr().err

    Path("submission.csv").unlink()
    notebook.begin(KAGGLE_IS_COMPETITION_RERUN="1")
    for cell in kit.predict, lambda: kit.train(notebook.config(epochs=1, folds=1)):
        with pytest.raises(UserError, match="test image"):
            cell()
    assert not Path("submission.csv").exists()
    hidden.rename(notebook.data / "test")
    assert kit.train(notebook.config(epochs=1, folds=1)).state == "finished"
    assert Path("submission.csv").read_text() != sample


@pytest.mark.parametrize("form", ["columns", "rows"])
@pytest.mark.slow
def test_over_300_classes_fill_a_sample_of_probabilities(root, tmp_path, form):
    classes, tests = [f"c{number}" for number in range(301)], [f"0{number}" for number in range(42, 51)]
    for number, name in enumerate(classes):
        Image.new("RGB", (32, 32), (number // 2, number % 2, 0)).save(root / "train" / f"{name}.png")
    pd.DataFrame({"id": classes, "label": classes}).to_csv(root / "train.csv", index=False)
    sample = pd.DataFrame({"id": tests} | dict.fromkeys(classes[::-1], 0))
    if form == "rows":
        sample = pd.DataFrame({"id": [f"{image}_{name}" for image in tests for name in classes], "label": 0.5})
    sample.to_csv(root / "sample_submission.csv", index=False)
    run = kit.train(settings(root, tmp_path / "run", plain(), epochs=1, folds=1, batch_size=64))
    written = pd.read_csv(run.folder / "submission.csv", dtype={"id": str})
    assert list(written) == list(sample) and written["id"].tolist() == sample["id"].tolist()
    assert np.allclose(written.iloc[:, 1:].to_numpy().reshape(9, 301).sum(axis=1), 1)
    assert "confidence" in run.oof


def test_a_formula_is_kept_exactly_and_announced_once(root, tmp_path, capsys):
    table = pd.read_csv(root / "train.csv", dtype=str).replace({"000": "=1+1", "two": "@SUM(A1)"})
    table.to_csv(root / "train.csv", index=False)
    (root / "train" / "000.png").rename(root / "train" / "=1+1.png")
    run = kit.train(settings(root, tmp_path / "run", plain(), epochs=1))
    assert capsys.readouterr().err.count("spreadsheet") == 1
    assert "\n=1+1," in (run.folder / "oof.csv").read_text() and "@SUM(A1)" in set(run.oof["target"])
    kit.predict(run, out=tmp_path / "submission.csv")
    assert capsys.readouterr().err.count("spreadsheet") == 1


def test_numbers_are_no_formulas_and_a_long_id_is_shortened(capsys):
    schema = Schema("multiclass", "id", ["label"], ["-1", "+2.5", "-", "A+", "-1e-3"])
    warn_of_formulas(schema, [pd.Series(["a=b"])], "oof.csv")
    assert not capsys.readouterr().err
    warn_of_formulas(schema, [pd.Series(["=" + "x" * 20_000_000])], "oof.csv")
    assert 0 < len(capsys.readouterr().err) < 500
