import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from runs import flags, plain, settings

import kitlib as kit
from kitlib.cli import main
from kitlib.training import launcher


@pytest.fixture(scope="module")
def trained(digits, tmp_path_factory):
    return kit.train(settings(digits, tmp_path_factory.mktemp("trained") / "run", plain(), epochs=4))


def test_import_and_help_load_nothing_heavy():
    code = "import sys, kitlib.cli; kitlib.cli.parser(); print({'torch', 'pandas', 'numpy', 'cv2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_train_pauses_and_resume_finishes(digits, tmp_path, capsys):
    assert main(["train", *flags(settings(digits, tmp_path / "run", plain(), session_steps=2))]) == 0
    assert json.loads((tmp_path / "run" / "status.json").read_text())["state"] == "paused"
    assert main(["resume", str(tmp_path / "run")]) == 0
    status = json.loads((tmp_path / "run" / "status.json").read_text())
    assert [status[key] for key in ("state", "step", "sessions", "metric")] == ["finished", 12, 2, "accuracy"]
    assert "nn.Conv2d(3, 8, 5, 4)" in capsys.readouterr().out  # the saved recipe is shown before it runs


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["train", "nowhere"], "nowhere"),
        (["train", "DATA", "--epochs=-1"], "epochs=-1"),
        (["train", "DATA", "--lr=nan"], "lr=nan"),
        (["train", "DATA", "--only-folds=0,5"], "only_folds"),
        (["train", "DATA", "--name=../x"], "cannot name a folder"),
        (["train", "DATA", "--recipe=none.py"], "none.py"),
        (["train", "DATA", "--target=lable"], "label"),
        (["resume", "some/where"], "holds no run"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(arguments, told, digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([str(digits) if word == "DATA" else word for word in arguments]) == 2
    assert told in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("train data --batch_size 8", "Did you mean --batch-size?\nSee kitlib train --help"),
        ("inspect --target label data", "Give it before the flags"),
        ("relay folder --poll-seconds=-1", "-1 is not a number from 0"),
        ("rehearse notebook --sessions=0", "0 is not a number from 1"),
    ],
    ids=["misspelt", "swallowed", "poll-seconds", "sessions"],
)
def test_a_wrong_flag_is_explained(arguments, told, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert told in capsys.readouterr().err


def test_a_killed_training_process_is_one_message_and_status_1(digits, tmp_path, monkeypatch, capsys):
    def supervise(*arguments):
        raise launcher.Failed("The training process was ended by SIGKILL.")

    monkeypatch.setattr(launcher, "work_apart", supervise)
    assert main(["train", *flags(settings(digits, tmp_path / "run", processes=2))]) == 1
    assert capsys.readouterr().err == "The training process was ended by SIGKILL.\n"


def test_a_typo_leaves_a_finished_run_finished(trained, tmp_path):
    folder = shutil.copytree(trained.folder, tmp_path / "run")
    assert main(["resume", str(folder), "--data=nowhere"]) == 2
    assert json.loads((folder / "status.json").read_text()) == {"version": 1, **trained.status}


def test_a_tilde_is_the_home_folder(digits, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert main(["train", *flags(settings(digits, tmp_path / "home/x", plain(), epochs=1)), "--out=~/run"]) == 0
    assert main(["predict", "~/run", str(digits), "--out=~/out.csv"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert (tmp_path / "home/out.csv").is_file()


def test_the_demo_leaves_the_users_recipe_alone(tmp_path, monkeypatch):
    (tmp_path / "recipe.py").write_text("mine")
    monkeypatch.setattr("kitlib.data.reader.write_practice_data", lambda folder: folder)
    monkeypatch.setattr(subprocess, "run", lambda command: subprocess.CompletedProcess(command, 0))
    assert main(["demo", f"--out={tmp_path}"]) == 0
    assert (tmp_path / "recipe.py").read_text() == "mine"


def test_inspect_prints_only_json(digits, capsys):
    assert main(["inspect", str(digits), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["images"], found["task"], found["targets"], found["problems"]) == (42, "multiclass", ["label"], [])
    assert sum(found["classes"].values()) == 42


def test_train_uses_the_cache_that_prepare_built(digits, tmp_path, capsys):
    assert main(["prepare", str(digits), "--size=40", f"--out={tmp_path / 'cache'}"]) == 0
    capsys.readouterr()
    run = kit.train(settings(digits, tmp_path / "run", plain(), cache=tmp_path / "cache", session_steps=1))
    assert "Caching" not in capsys.readouterr().out and run.read("cache-used")["size"] == 40


def test_export_writes_class_folders(digits, tmp_path):
    assert main(["export", str(digits), "--size=16", f"--out={tmp_path / 'small'}"]) == 0
    assert kit.read(tmp_path / "small").schema.classes == ["one", "two", "zero"]
    assert sorted(path.name for path in (tmp_path / "small").iterdir()) == ["one", "two", "zero"]
    files = pd.read_csv(tmp_path / "small_test" / "files.csv", dtype=str)
    assert list(files["id"]) == list(pd.read_csv(digits / "sample_submission.csv", dtype=str)["id"])
    assert sorted(files["file"]) == sorted(path.name for path in (tmp_path / "small_test").glob("*.jpg"))


def test_export_puts_test_images_inside_where_they_cannot_pass_for_a_class(digits, tmp_path, capsys):
    data = shutil.copytree(digits, tmp_path / "data")
    pd.read_csv(data / "train.csv", dtype=str).assign(label=np.linspace(0, 9, 42)).to_csv(
        data / "train.csv", index=False
    )
    assert main(["export", str(data), "--size=16", f"--out={tmp_path / 'small'}"]) == 0
    exported = kit.read(tmp_path / "small")
    assert (len(exported), len(list(exported.test.glob("*.jpg")))) == (42, 9)
    (data / "test" / "045.png").write_bytes(b"broken")
    assert main(["export", str(data), "--size=16", f"--out={tmp_path / 'again'}"]) == 0
    assert "045.png" in capsys.readouterr().err


def test_predict_follows_the_sample_and_is_right(trained, digits, tmp_path):
    from sklearn.datasets import load_digits

    sample = shutil.copy(digits / "sample_submission.csv", tmp_path / "form.csv")
    arguments = [trained.folder, digits / "test", "--out", tmp_path / "out.csv", "--sample", sample]
    assert main(["predict", *map(str, arguments)]) == 0
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert list(written["id"]) == list(pd.read_csv(sample, dtype=str)["id"])
    truth = np.array(["zero", "one", "two"])[load_digits(n_class=3).target[written["id"].astype(int)]]
    assert (written["label"] == truth).mean() > 0.85
    assert (tmp_path / "out.csv").read_bytes() == (trained.folder / "submission.csv").read_bytes()


@pytest.mark.parametrize("setting", ["sample", "test"])
def test_predict_follows_the_sample_that_training_followed(digits, tmp_path, setting):
    pd.read_csv(digits / "sample_submission.csv", dtype=str)[::-1].to_csv(tmp_path / "form.csv", index=False)
    given = {"sample": tmp_path / "form.csv", "test": shutil.copytree(digits / "test", tmp_path / "elsewhere")}
    run = kit.train(settings(digits, tmp_path / "run", plain(), folds=1, epochs=1, **{setting: given[setting]}))
    kit.predict(run, out=tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == (run.folder / "submission.csv").read_text()


@pytest.mark.parametrize(
    ("pictures", "sample"), [("test", "sampleSubmission.csv"), ("jpeg/test", "sample_submission.csv")]
)
def test_predict_finds_the_sample_of_a_competition(trained, digits, tmp_path, pictures, sample):
    shutil.copytree(digits / "test", tmp_path / pictures)
    form = pd.read_csv(shutil.copy(digits / "sample_submission.csv", tmp_path / sample), dtype=str)
    form[["id"]].to_csv(tmp_path / "test.csv", index=False)
    assert list(kit.predict(trained, tmp_path / pictures, tmp_path / "out.csv")) == list(form)


@pytest.mark.parametrize(
    ("runs", "told"), [([], "Name some runs"), (kit.Config(), "got a Config")], ids=["none", "settings"]
)
def test_predict_says_what_is_no_run(runs, told):
    with pytest.raises(kit.UserError, match=told):
        kit.predict(runs)


def test_prediction_sees_the_pixels_that_validation_saw(digits, tmp_path):
    run = kit.train(settings(digits, tmp_path / "run", plain(), folds=1))
    table = kit.predict(run, digits / "train", tmp_path / "out.csv")
    table = table.set_index(table["id"].str.removesuffix(".png"))
    np.testing.assert_allclose(table.loc[run.oof["id"], "prob_one"], run.oof["prob_one"], atol=1e-5)


def test_runs_and_views_are_averaged(trained, digits, tmp_path):
    from PIL import Image, ImageOps

    other = kit.train(settings(digits, tmp_path / "other", size=48, folds=1, epochs=1))
    pictures, mirrored = shutil.copytree(digits / "test", tmp_path / "a" / "pictures"), tmp_path / "b" / "pictures"
    mirrored.mkdir(parents=True)
    for path in pictures.iterdir():
        ImageOps.mirror(Image.open(path)).save(mirrored / path.name)

    def predict(runs, folder=pictures, **options):
        return kit.predict(runs, folder, tmp_path / "out.csv", **options)["prob_one"]

    np.testing.assert_allclose(predict([trained, other]), (predict(trained) + predict(other)) / 2, atol=1e-5)
    np.testing.assert_allclose(predict(trained, tta=2), (predict(trained) + predict(trained, mirrored)) / 2, atol=0.01)
    assert abs(predict(trained, tta=2) - predict(trained)).max() > 0.02


def test_the_retina_set_trains_as_it_is(shared, tmp_path):
    config = settings(shared / "retina", tmp_path / "run", target="Retinopathy grade", epochs=1, folds=1)
    submission = pd.read_csv(kit.train(config).folder / "submission.csv")
    assert list(submission["Image name"]) == list(pd.read_csv(shared / "retina" / "test.csv")["Image name"])
    assert submission["Retinopathy grade"].isin(range(5)).all()


def test_importing_kitlib_turns_off_the_update_check_of_albumentations(monkeypatch):
    monkeypatch.delenv("NO_ALBUMENTATIONS_UPDATE")
    code = "import os, kitlib; print(os.environ['NO_ALBUMENTATIONS_UPDATE'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "1"
