"""A queue of experiments: their names, their pauses and failures, and one GPU for each."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from runs import plain, results, settings

import kitlib as kit
from kitlib.host import cells
from kitlib.kaggle.outcome import read_status

BROKEN = "def forward(model, batch):\n    return 1 / 0"
ON_PRETEND_GPUS = """
import sys
from pathlib import Path
from runs import plain, settings
import kitlib as kit

note = "open(fold.config.out + '/gpu', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])"
config = settings(sys.argv[1], Path(sys.argv[2]), "import os\\n" + plain(note), device="cuda", folds=1, epochs=1)
assert list(kit.sweep(config, [{"name": "a"}, {"name": "b", "seed": 1}])["state"]) == ["finished"] * 2
"""


@pytest.fixture
def config(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text=None, **changes: settings(
        digits, tmp_path / "runs/a", text or plain(), **{"epochs": 1} | changes
    )


def states(table):
    return list(table.sort_values("experiment")["state"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_absent_gpu_is_one_error_before_any_experiment(config, tmp_path):
    with pytest.raises(kit.UserError, match="no GPU"):
        kit.sweep(config(device="cuda"), [{}, {"seed": 1}])
    assert not list(tmp_path.glob("runs/*/status.json"))


def test_experiments_share_their_folds_and_cache_and_are_ranked(config, capsys):
    doubled = "def forward(model, batch):\n    return 2 * model(batch.images)"
    experiments = [{}, {"name": "other", "seed": 1, "extra": {"b": True}}, {"name": "doubled", "recipe": doubled}]
    table = kit.sweep(config(extra={"a": 1}), experiments)
    assert list(table.sort_values("experiment")["name"]) == ["a", "other", "doubled"]
    assert table["score"].is_monotonic_decreasing and "error" not in table
    runs = [kit.find_run(name) for name in ("a", "other", "doubled")]
    assert all(run.oof["fold"].equals(runs[0].oof["fold"]) for run in runs)
    assert runs[1].config.extra == {"a": 1, "b": True} and runs[2].recipe.startswith(plain())
    assert not runs[2].oof["loss"].equals(runs[0].oof["loss"])
    assert len(list(Path("runs").rglob("images.bin"))) == 1
    shown = capsys.readouterr().out
    kit.inspect(config())
    assert shown.count(capsys.readouterr().out) == 1


def test_an_edited_list_trains_only_what_is_new(config):
    kit.sweep(config(folds=1), [{"seed": 1}, {"label_smoothing": 0.1}])
    table = kit.sweep(config(folds=1), [{"seed": 2}, {"label_smoothing": 0.1}, {"seed": 1}])
    assert set(table["name"]) == {"a-seed_1", "a-seed_2", "a-label_smoothing_0.1"} and states(table) == ["finished"] * 3
    assert [kit.find_run(name).status["sessions"] for name in kit.compare()["name"]] == [1, 1, 1]


@pytest.mark.parametrize(("screen", "whole"), [({"only_folds": [0]}, {}), ({"folds": 1}, {"folds": 5})])
def test_a_screens_winner_goes_on_from_its_fold_while_the_screen_stays_as_it_was(screen, whole, config):
    experiments = [{"seed": 1}, {"seed": 2}]
    first = kit.sweep(config(**screen), experiments)
    winner = [experiments[first["experiment"][0]]]
    run = kit.find_run(first["name"][0])
    step = run.step
    assert states(kit.sweep(config(**whole, session_steps=1), winner)) == ["paused"] and run.step == step + 1
    again = kit.sweep(config(**screen), experiments)
    assert list(again["name"]) == list(first["name"]) and states(again) == ["finished"] * 2
    assert states(kit.sweep(config(**whole), winner)) == ["finished"]
    straight = kit.train(config(**whole, **winner[0], fold_seed=0))
    assert results(run.folder) == results(straight.folder)


def test_other_shared_epochs_are_another_experiment_and_each_is_found_again(config):
    names = [kit.sweep(config(folds=1, epochs=epochs), [{}])["name"][0] for epochs in (1, 2, 1, 2)]
    assert names == ["a", "a-exp2", "a", "a-exp2"]


def test_saved_versions_finish_the_queue_past_its_failures(notebook, monkeypatch):
    shields = []
    monkeypatch.setattr(cells, "shield_later_cells", shields.append)
    experiments = [{"name": "broken", "recipe": BROKEN}, {"sise": 3}, {}, {"seed": 1}]
    seen = []
    for _ in range(3):
        notebook.next_version()
        table = kit.sweep(notebook.config(folds=1, epochs=1, session_steps=4), experiments)
        seen.append(states(table)[2:])
        assert read_status(notebook.working)["state"] == ("paused" if "paused" in seen[-1] else "finished")
    assert seen == [["paused", "waiting"], ["finished", "paused"], ["finished"] * 2]
    assert list(table["state"][2:]) == ["failed"] * 2 and shields
    assert "ZeroDivisionError" in table["error"][2] and "'size'" in table["error"][3]

    notebook.next_version()  # nothing is left to train, and still the output holds everything
    table = kit.sweep(notebook.config(folds=1, epochs=1), experiments[2:])
    assert {Path(folder).parent for folder in table["folder"]} == {notebook.working}
    best = [
        Path(folder, "submission.csv").read_text() for folder in table["folder"][table["score"] == table["score"][0]]
    ]
    assert Path("submission.csv").read_text() in best and list(notebook.working.rglob("images.bin"))

    notebook.next_version(KAGGLE_IS_COMPETITION_RERUN="1")
    sample = notebook.data / "sample_submission.csv"
    pd.read_csv(sample, dtype=str)[:4].to_csv(sample, index=False)
    kit.sweep(notebook.config(folds=1, epochs=1), experiments[2:])
    assert len(pd.read_csv("submission.csv")) == 4


def test_an_interrupt_pauses_the_whole_queue(config):
    text = "import signal\n" + plain("signal.raise_signal(signal.SIGINT)")
    assert states(kit.sweep(config(text), [{}, {"seed": 1}])) == ["paused", "waiting"]


def test_a_session_without_time_starts_nothing_and_counts_as_paused(notebook):
    assert states(kit.sweep(notebook.config(hours=1e-6), [{}, {"seed": 1}])) == ["waiting"] * 2
    assert read_status(notebook.working)["state"] == "paused" and not list(notebook.working.rglob("settings.json"))


@pytest.mark.parametrize(
    ("experiments", "told"),
    [
        ([], "a list"),
        ({"size": 64}, "a list"),
        ([{"hours": 1}], "whole sweep"),
        ([{}, {"only_folds": [0]}], "Two experiments"),
        ([{"name": "../up"}], "cannot name a folder"),
    ],
)
def test_a_list_that_cannot_be_meant_is_refused(experiments, told, config):
    with pytest.raises(kit.UserError, match=told):
        kit.sweep(config(), experiments)


@pytest.mark.parametrize("resume", ["require", "never"])
def test_a_first_sweep_can_neither_require_nor_forbid_resuming(resume, config):
    with pytest.raises(kit.UserError, match="resume"):
        kit.sweep(config(resume=resume), [{}])


@pytest.mark.slow
def test_two_processes_take_an_experiment_each_and_outlive_a_killed_one(config, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # Neither of the first two can pass its first step until the other has reached its own.
    meet = "open(f'met-{fold.config.name}', 'w').close()\n"
    meet += "while fold.config.processes and len(glob.glob('met-*')) < 2:\n    time.sleep(0.05)"
    text = "import glob, os, time\n" + plain(meet)
    killed = {"name": "killed", "recipe": "def forward(model, batch):\n    os.kill(os.getpid(), 9)"}
    table = kit.sweep(config(text, processes=2, hours=0.2), [{"name": "one"}, {"name": "two", "seed": 1}, killed])
    assert states(table) == ["finished", "finished", "failed"] and "SIGKILL" in table["error"][2]
    assert "\n[two] " in capsys.readouterr().out
    assert results(Path("runs/one")) == results(kit.train(config(text)).folder)


@pytest.mark.slow
def test_an_interrupt_reaches_both_processes(config):
    step = f"if fold.config.seed:\n    os.kill({os.getpid()}, {int(signal.SIGINT)})\n    time.sleep(1)"
    once = step.replace("seed:", "seed and not os.path.exists('sent'):\n    open('sent', 'w').close()")
    endless = config("import os, time\n" + plain(once), processes=2, epochs=10**5)
    assert states(kit.sweep(endless, [{}, {"seed": 1}, {"seed": 2}])) == ["paused", "paused", "waiting"]


@pytest.mark.slow
def test_each_experiment_is_given_one_of_the_visible_gpus(digits, tmp_path, monkeypatch):
    tests = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", f"{tests / 'pretend_gpu'}{os.pathsep}{tests}", prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    subprocess.run([sys.executable, "-c", ON_PRETEND_GPUS, digits, tmp_path / "run"], check=True)
    assert {(tmp_path / name / "gpu").read_text() for name in "ab"} == {"3", "5"}


def test_another_metric_also_ranks_the_winner_of_a_screen(config):
    ideas = [{"seed": 1}, {"seed": 2}]
    screen = [idea | {"only_folds": [0]} for idea in ideas]
    kit.sweep(config(), screen)
    kit.sweep(config(), ideas[:1])
    table = kit.sweep(config(metric="log_loss"), screen)
    assert set(table["metric"]) == {"log_loss"} and table["difference"].notna().all()
    assert kit.find_run("a-seed_1").oof["fold"].nunique() == 2


def test_finished_experiments_answer_a_new_test_set(config, digits, tmp_path):
    shared = config(folds=1)
    shared.data = data = shutil.copytree(digits, tmp_path / "data")
    for test in False, None, None:
        shared.test = test
        kit.sweep(shared, [{}])
    assert len(pd.read_csv("runs/a/submission.csv")) == 9 and kit.find_run("a").status["sessions"] == 2
    pd.read_csv(data / "sample_submission.csv", dtype=str)[:4].to_csv(data / "sample_submission.csv", index=False)
    kit.sweep(shared, [{}])
    assert len(pd.read_csv("runs/a/submission.csv")) == 4


def test_weights_that_name_an_experiment_are_those_of_this_sweep(config):
    for smoothing in 0.0, 0.1:
        kit.sweep(config(folds=1, label_smoothing=smoothing), [{"name": "base"}, {"name": "next", "weights": "base"}])
    assert [Path(kit.find_run(name).config.weights).name for name in ("next", "next-exp2")] == ["base", "base-exp2"]
