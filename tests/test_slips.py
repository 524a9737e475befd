"""Ordinary slips in a starter's saved versions. Once there is trained work, every version hands all of it on."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import clocks
import pandas as pd
import pytest
import torch
from runs import PLAIN_MODEL, plain, results, settings

import kitlib as kit
from kitlib.base.errors import Failed
from kitlib.base.files import size_of
from kitlib.host import cells
from kitlib.host.current import current_host
from kitlib.runs.quota import GIB, DiskQuota

WIDE_MODEL = """
from torch import nn

def build_model(config, task):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 16), nn.Linear(16, task.outputs))
"""
MODEL_BYTES = 4 * (3 * 32 * 32 * 16 + 16 + 16 * 3 + 3)
FIVE_FOLDS = {"recipe": WIDE_MODEL, "folds": 5, "ema": 0.99, "batch_size": 64}


@pytest.fixture(scope="module")
def whole(digits, tmp_path_factory):
    return results(kit.train(settings(digits, tmp_path_factory.mktemp("whole") / "run", plain())).folder)


@pytest.fixture
def peak(notebook, monkeypatch):
    """The most that the output has held: at the moment when a new file takes the place of an old one."""
    sizes, replace = [0], os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: sizes.append(size_of(notebook.working)) or replace(*paths))
    return lambda: max(sizes)


@pytest.mark.parametrize("parts", [[None], [[0, 1], [2, 3], [4]]], ids=["at once", "only_folds"])
def test_five_folds_finish_under_a_cap_of_27_models(parts, notebook, peak, capsys):
    for folds in parts:
        notebook.next_version()
        run = kit.train(
            notebook.config(**FIVE_FOLDS, only_folds=folds, output_gb=27 * MODEL_BYTES / GIB, save_minutes=0)
        )
    assert (run.state, len(run.oof), len(list(run.folder.glob("fold*/*.safetensors")))) == ("finished", 42, 10)
    assert 20 * MODEL_BYTES < peak() <= 27 * MODEL_BYTES
    assert "optimizer's state of the finished first/fold0 is given up" in capsys.readouterr().out

    notebook.next_version()
    longer = kit.train(notebook.config(**FIVE_FOLDS, epochs=3))
    assert longer.state == "failed" and "given up for room" in longer.status["error"]
    assert len(kit.predict(longer, out="again.csv")) == 9


def test_the_users_own_files_count_and_the_cache_goes_first(notebook, peak, capsys):
    kit.train(notebook.config(session_steps=1))
    cap = size_of(notebook.working) + 10**6
    (notebook.working / "mine.bin").write_bytes(bytes(10**6 - 40_000))
    assert kit.train(notebook.config(output_gb=cap / GIB, folds=2)).state == "finished"
    said = [line for line in capsys.readouterr().out.splitlines() if "given up" in line]
    assert "the cache" in said[0] and peak() <= cap and (notebook.working / "mine.bin").exists()


def test_what_cannot_fit_is_said_before_training_and_by_the_doctor(notebook, capsys):
    config = notebook.config(**FIVE_FOLDS, output_gb=12 * MODEL_BYTES / GIB, hours=0.002)
    notebook.begin(kind="Interactive")
    assert not kit.doctor(config)["output"]["fits"] and "does not fit" in capsys.readouterr().out
    config.hours = 9
    with pytest.raises(kit.UserError, match=r"need about(.|\n)*only_folds"):
        kit.train(config)
    assert not list(notebook.working.rglob("checkpoint*"))


def test_an_output_that_fills_up_stops_the_training_and_keeps_what_is_saved(notebook, peak, capsys):
    run = kit.train(notebook.config(**FIVE_FOLDS, output_gb=16 * MODEL_BYTES / GIB, save_minutes=0))
    assert run.state == "failed" and "does not fit" in run.status["error"]
    assert peak() <= 16 * MODEL_BYTES and len(kit.predict(run, out="so far.csv")) == 9


def test_a_version_under_a_second_name_carries_the_first_run(notebook, whole, capsys):
    kit.train(notebook.config(session_steps=4))
    notebook.next_version()
    kit.train(notebook.config("second", session_steps=1, seed=1))
    notebook.next_version()
    assert kit.find_run().name == "second"
    capsys.readouterr()
    first = kit.train(notebook.config())
    assert "session 2, step 4" in capsys.readouterr().out and results(first.folder) == whole
    notebook.next_version()
    assert kit.resume("second").state == "finished"


def test_unfinished_runs_are_carried_first_and_what_does_not_fit_is_said(notebook, capsys):
    small = {"recipe": WIDE_MODEL, "batch_size": 64}
    kit.train(notebook.config("a finished one", **small, folds=5))
    kit.train(notebook.config("paused", **small, session_steps=1))
    notebook.next_version()
    kit.train(notebook.config("new", output_gb=12 * MODEL_BYTES / GIB, session_steps=1))
    assert {path.parent.name for path in notebook.working.glob("*/settings.json")} == {"new", "paused"}
    assert "will not hold the run 'a finished one'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_predictions_in_checkpoints_count_before_training(notebook):
    table = pd.read_csv(notebook.data / "train.csv", dtype=str)[["id"]]
    targets = pd.DataFrame(torch.rand(len(table), 2000).numpy()).add_prefix("y")
    table.join(targets).to_csv(notebook.data / "train.csv", index=False)
    (notebook.data / "sample_submission.csv").unlink()
    tiny = "from torch import nn\ndef build_model(config, task):\n    return nn.Sequential("
    tiny += "nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, task.outputs))"
    config = notebook.config(recipe=tiny, task="regression", target=list(targets), output_gb=900_000 / GIB)
    with pytest.raises(kit.UserError, match="need about"):  # the weights need 256 kB, and the predictions 670 kB
        kit.train(config)
    assert not list(notebook.working.rglob("checkpoint*"))


@pytest.mark.slow
def test_weights_may_name_a_carried_run_in_a_zipped_output_and_count_against_the_cap(notebook):
    small = {"recipe": WIDE_MODEL, "batch_size": 64, "folds": 5, "epochs": 1}
    kit.train(notebook.config(**small))
    notebook.next_version(zipped=True)
    with pytest.raises(kit.UserError, match="need about"):  # 5 to start from, 10 at the end and two checkpoints of 2
        kit.train(notebook.config("second", **small, weights="first", output_gb=17 * MODEL_BYTES / GIB))
    kit.train(notebook.config("second", **small, weights="first", session_steps=1))
    notebook.next_version(zipped=True)
    assert kit.resume().state == "finished" and kit.find_run("first").folder == notebook.working / "first"


def test_a_submission_that_fits_only_once_is_where_kaggle_looks(notebook, peak):
    for number in range(300):
        shutil.copyfile(notebook.data / "test/042.png", notebook.data / f"test/{number:0200d}.png")
    ids = sorted(path.stem for path in (notebook.data / "test").iterdir())
    pd.DataFrame({"id": ids, "label": "zero"}).to_csv(notebook.data / "sample_submission.csv", index=False)
    tiny = PLAIN_MODEL.replace("nn.Flatten(), nn.Linear(8 * 7 * 7", "nn.MaxPool2d(7), nn.Flatten(), nn.Linear(8")
    with pytest.raises(kit.UserError, match="need about"):
        kit.train(notebook.config(recipe=tiny, folds=1, output_gb=80_000 / GIB))
    assert kit.train(notebook.config(recipe=tiny, folds=1, output_gb=130_000 / GIB)).state == "finished"
    assert list(notebook.working.rglob("submission.csv")) == [notebook.working / "submission.csv"]
    assert len(pd.read_csv("submission.csv")) == len(ids) and peak() <= 130_000


def test_a_file_that_leaves_no_reserve_still_pushes_the_cache_out(notebook):
    kit.train(notebook.config(session_steps=1))
    cap = 10**7
    (notebook.working / "mine.bin").write_bytes(bytes(cap - size_of(notebook.working) + 1000))
    DiskQuota(current_host(), cap / GIB).settle()
    assert size_of(notebook.working) <= cap


def test_a_version_that_only_builds_the_cache_shields_its_later_cells(notebook, monkeypatch):
    shields = []
    monkeypatch.setattr(cells, "shield_later_cells", shields.append)  # test_slips_rehearsed.py has a real kernel
    kit.train(notebook.config(epochs=0, storage="raw"))
    assert shields


def test_a_run_in_a_folder_of_runs_is_found_there_and_its_cache_is_not_doubled(notebook):
    config = notebook.config(session_steps=4, storage="raw")
    config.out = "runs/first"
    kit.train(config)
    notebook.next_version()
    config.session_steps = None
    kit.train(config)
    assert kit.find_run().state == "finished" and len(list(notebook.working.rglob("images.bin"))) == 1


def test_a_saved_version_trains_outside_the_output_only_in_a_temporary_folder(notebook, capsys):
    config = notebook.config(session_steps=1)
    config.out = notebook.root / "temp/first"
    with pytest.raises(kit.UserError, match="would be gone"):
        kit.train(config)
    with tempfile.TemporaryDirectory() as folder:
        config.out = Path(folder, "first")
        assert kit.train(config).step == 1
    assert "is gone when this session ends" in capsys.readouterr().err


def test_the_files_beside_a_loops_folds_are_carried_out_of_a_zip(notebook):
    with kit.Session("own/fold0") as session:
        session.keep(model=torch.nn.Linear(1, 1))
        list(session.epochs(1))
    Path("own/oof.csv").write_text("id")
    notebook.next_version(zipped=True)
    kit.train(notebook.config(session_steps=1))
    assert Path("own/oof.csv").read_text() == "id" and list(Path("own/fold0").glob("checkpoint-*"))


@pytest.mark.parametrize("name", ["first", "second"], ids=["goes on", "is carried"])
def test_a_file_written_into_a_runs_folder_before_training_is_not_overwritten(name, notebook):
    kit.train(notebook.config(session_steps=1))
    Path("first/notes.txt").write_text("old")
    notebook.next_version()
    Path("first").mkdir()
    Path("first/notes.txt").write_text("new")
    kit.train(notebook.config(name, session_steps=1))
    assert {path.read_text() for path in Path("first").glob("notes*")} == {"old", "new"}


def test_two_training_cells_go_on_side_by_side(notebook, whole):
    for steps in (4, None):
        if steps is None:
            notebook.next_version(zipped=True)
        runs = [kit.train(notebook.config(name, session_steps=steps)) for name in ("first", "second")]
    assert [results(run.folder) for run in runs] == [whole, whole]
    assert not any(run.status["carried"] for run in runs)


def test_files_that_cannot_be_opened_are_skipped_or_get_the_fallback(notebook, capsys):
    for name in ("train/003.png", "test/045.png"):
        (notebook.data / name).unlink()
        (notebook.data / name).symlink_to("gone.png")
    assert 'missing="skip"' in kit.train(notebook.config()).status["error"]
    run = kit.train(notebook.config(missing="skip"))
    assert (len(run.oof), len(pd.read_csv("submission.csv"))) == (41, 9)
    assert "045.png cannot be read" in capsys.readouterr().err


def test_a_version_that_starts_after_its_deadline_hands_on_the_cache_and_the_run(notebook, inject):
    kit.train(notebook.config(session_steps=4))
    (before,) = notebook.next_version().glob("kitlib-cache/*/images.bin")
    inject(clock=clocks.Late)
    assert kit.train(notebook.config()).status["step"] == 4
    assert [path.read_bytes() for path in notebook.working.glob("kitlib-cache/*/images.bin")] == [before.read_bytes()]


@pytest.mark.parametrize("content", ['{"theme": "dark"}', "[" * 100_000, "no JSON"], ids=["other", "deep", "text"])
def test_somebody_elses_settings_json_blocks_nothing(content, notebook, capsys):
    for folder, names in (("tool", ["status.json"]), ("damaged", ["status.json", "recipe_defaults.py"])):
        (place := notebook.root / "input/datasets/bob/tools" / folder).mkdir(parents=True)
        for name in ("settings.json", *names):
            (place / name).write_text(content)
    assert kit.train(notebook.config(session_steps=1)).status["step"] == 1
    assert "damaged/settings.json" in capsys.readouterr().err
    with pytest.raises(kit.UserError, match=r"damaged/settings\.json"):
        kit.train(notebook.config("damaged"))


def test_resuming_tries_the_only_data_when_its_slug_has_changed(notebook, whole, capsys):
    config = notebook.config(session_steps=4)
    config.data, config.labels = notebook.data / "train", notebook.data / "train.csv"
    config.test, config.sample = notebook.data / "test", notebook.data / "sample_submission.csv"
    kit.train(config)
    notebook.next_version()
    notebook.data.rename(notebook.root / "input/renamed")
    assert results(kit.resume().folder) == whole
    assert "the only data that is attached" in capsys.readouterr().out


def test_a_run_trained_at_home_goes_on_and_predicts(digits, tmp_path, request, whole):
    data = shutil.copytree(digits, tmp_path / "home/pictures")
    home = kit.train(settings(data, tmp_path / "home/run", plain(), session_steps=8, cache=tmp_path / "home/cache"))
    notebook = request.getfixturevalue("notebook")
    shutil.copytree(home.folder, notebook.root / "input/datasets/ada/my-run")
    shutil.rmtree(tmp_path / "home")
    assert len(kit.predict(out="early.csv")) == 9
    assert results(kit.resume().folder) == whole and not (tmp_path / "home").exists()
    assert len(list(notebook.working.glob("*/settings.json"))) == 1


@pytest.mark.parametrize("cell", ["train", "inspect", "resume"])
def test_data_that_is_no_longer_attached_is_called_that(cell, notebook):
    kit.train(notebook.config(session_steps=1))
    notebook.next_version()
    shutil.rmtree(notebook.data)
    with pytest.raises(kit.UserError, match=r"trains on .*digits, and no data is attached"):
        kit.resume() if cell == "resume" else getattr(kit, cell)(notebook.config())


SCHEDULES = {
    "one cycle": "S.OneCycleLR(optimizer, 0.05, total_steps=total)",
    "cosine": "S.CosineAnnealingLR(optimizer, total)",
    "linear": "S.LinearLR(optimizer, 1.0, 0.0, total)",
    "warm-up, then cosine": "S.SequentialLR(optimizer, [S.LinearLR(optimizer, 0.1, 1, 2), "
    "S.CosineAnnealingLR(optimizer, total - 2)], [2])",
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_more_epochs_go_on_along_the_longer_curve_of_pytorchs_schedules(schedule, digits, tmp_path):
    making = f"S, total = torch.optim.lr_scheduler, fold.total_steps\n    schedule = {SCHEDULES[schedule]}\n    "
    text = (
        plain()
        .replace("fold.keep(", making + "fold.keep(schedule=schedule, ")
        .replace("loss, optimizer)", "loss, optimizer, schedule)")
    )
    kit.train(settings(digits, tmp_path / "short", text, only_folds=[0]))
    longer = kit.resume(tmp_path / "short", epochs=5).history["lr"]
    from_the_start = kit.train(settings(digits, tmp_path / "long", text, only_folds=[0], epochs=5)).history["lr"]
    assert list(longer[2:]) == pytest.approx(list(from_the_start[2:])) and longer[2] > 0


def test_the_loss_takes_two_views_of_a_padded_batch_or_a_part_of_it(digits, tmp_path):
    both = "outputs = forward(model, batch)\nfold.task.loss(outputs[:3], batch.targets[:3])\n"
    both += "loss = fold.task.loss(torch.cat([outputs, outputs]), torch.cat([batch.targets, batch.targets]))"
    changes = {"batch_size": 10, "only_folds": [0]}  # the last batch is one image and its repeat
    runs = [
        kit.train(settings(digits, tmp_path / name, plain(text), **changes)) for name, text in (("a", ""), ("b", both))
    ]
    assert list(runs[1].history["train_loss"]) == pytest.approx(list(runs[0].history["train_loss"]), rel=1e-5)


def test_a_break_in_a_recipes_batch_loop_counts_its_step(digits, tmp_path):
    text = plain().replace("fold.step(loss, optimizer)", "fold.step(loss, optimizer)\n            break")
    assert list(kit.train(settings(digits, tmp_path / "run", text, only_folds=[0])).history["step"]) == [1, 2]


@pytest.mark.slow
def test_a_hang_is_ended_by_its_heartbeat(digits, tmp_path, inject, monkeypatch):
    monkeypatch.setenv("HOURS_FILE", str(hours := tmp_path / "hours"))
    hours.touch()
    inject(clock=clocks.Shared)
    hang = "if epoch and os.environ['RANK'] == '0':\n"
    hang += "    open(os.environ['HOURS_FILE'], 'a').write('..')\n    time.sleep(3600)"
    config = settings(digits, tmp_path / "run", "import os, time\n" + plain(hang), processes=2, only_folds=[0])
    with pytest.raises(Failed, match="no sign of life"):
        kit.train(config)


@pytest.mark.slow
def test_one_process_out_of_memory_in_the_doctor_leaves_none_waiting(digits, tmp_path):
    text = "import os\n" + plain(
        "if fold.config.batch_size > 8 and os.environ['RANK'] == '1':\n    raise torch.OutOfMemoryError"
    )
    report = kit.doctor(settings(digits, tmp_path / "run", text, processes=2))
    assert "batch_size" in report["not_measured"] and report["epoch_seconds"] > 0


@pytest.mark.slow
def test_chains_of_saved_versions_lose_nothing():
    output = subprocess.check_output([sys.executable, Path(__file__).with_name("chains.py"), "--chains=12"], text=True)
    counts = json.loads(output)
    assert counts["chains"] >= 12 and len(counts) == 10 and all(counts.values())
