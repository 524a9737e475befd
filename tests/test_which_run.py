"""Which run goes on, and which changes it accepts."""

import re
import shlex
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from runs import plain, results, settings

import kitlib as kit
from kitlib.loading.prepare import Shrinker
from kitlib.training.run import Run


@pytest.fixture(scope="module")
def first_session(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paused")
    kit.train(settings(digits, folder / "run", plain(), session_steps=4))
    return folder


@pytest.fixture
def paused(first_session, tmp_path):
    return Run(shutil.copytree(first_session, tmp_path, dirs_exist_ok=True) / "run")


@pytest.fixture
def kaggle(tmp_path, monkeypatch):
    """An interactive session. `attach` makes the output so far an input, and empties it."""
    root = tmp_path / "kaggle"
    (root / "input").mkdir(parents=True)
    (root / "working").mkdir()
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(root))
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")

    def attach(name):
        (root / "working").rename(root / "input" / name)
        (root / "working").mkdir()

    return root, attach


def on_kaggle(digits, **changes):
    config = settings(digits, None, **changes)
    config.out = None
    return config


def test_a_new_run_says_so_on_the_first_line(digits, tmp_path, capsys):
    kit.train(settings(digits, tmp_path / "run", plain(), session_steps=1))
    assert "new run" in capsys.readouterr().out.splitlines()[0]


def test_require_refuses_to_start_from_zero(digits, tmp_path):
    with pytest.raises(kit.UserError, match="no run named 'run'"):
        kit.train(settings(digits, tmp_path / "run", resume="require"))


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"resume": "never"}, "does not overwrite"),
        ({"name": "other"}, "holds the run 'run'"),
        ({"lr": 0.5, "seed": 3}, r"lr: .* then, 0.5 now\n    seed: 0 then, 3 now"),
        ({"epochs": 1}, "epochs: 2 then, 1 now"),
        ({"folds": 3}, "folds: 2 then, 3 now"),
        ({"batch_size": 4}, "batch_size: 8 then, 4 now"),
        ({"cache_size": 64}, "cache_size: None then, 64 now"),
        ({"storage": "jpeg"}, "storage: 'auto' then, 'jpeg' now"),
    ],
)
def test_what_changes_the_result_is_refused_and_nothing_is_touched(changes, told, digits, paused):
    before = {path: path.read_bytes() for path in paused.folder.rglob("*") if path.is_file()}
    with pytest.raises(kit.UserError, match=told):
        kit.train(settings(digits, paused.folder, plain(), **changes))
    assert before == {path: path.read_bytes() for path in paused.folder.rglob("*") if path.is_file()}


def test_harmless_changes_and_moved_data_pass(digits, paused, tmp_path):
    moved = shutil.copytree(digits, tmp_path / "moved")
    text = '"""A new docstring."""\n# and a comment\n' + plain().replace("lr=0.05", "lr = 0.05")
    changes = {"workers": 1, "hours": 2, "save_minutes": 0, "target": "label", "cache": tmp_path / "elsewhere"}
    run = kit.train(settings(moved, paused.folder, text, **changes))
    assert results(run.folder) == results(kit.train(settings(digits, tmp_path / "whole", plain())).folder)


def test_a_smaller_batch_with_more_accumulation_goes_on(paused):
    run = kit.resume(paused, batch_size=4, accumulate=2)
    assert (run.state, run.status["step"]) == ("finished", 12)


def test_an_edited_recipe_needs_consent(digits, paused):
    edited = plain("loss = loss * 2")
    with pytest.raises(kit.UserError, match=r"\+\s+loss = loss \* 2(.|\n)*accept_edits"):
        kit.train(settings(digits, paused.folder, edited))
    run = kit.train(settings(digits, paused.folder, edited, accept_edits=True))
    assert (run.state, run.status["sessions"], run.recipe) == ("finished", 2, edited)
    assert (run.folder / "recipe_until_session1.py").read_text() == plain()


@pytest.mark.parametrize("resume", ["auto", "never"])
def test_a_mistake_before_any_training_can_be_corrected(resume, digits, tmp_path):
    with pytest.raises(kit.UserError, match="no_such_net"):
        kit.train(settings(digits, tmp_path / "run", model="no_such_net", resume=resume))
    run = kit.train(settings(digits, tmp_path / "run", plain(), folds=3, epochs=1, resume=resume))
    assert run.oof["fold"].nunique() == 3


def test_a_run_copied_over_an_untrained_one_takes_nothing_from_it(digits, paused, tmp_path):
    start = paused.folder / "fold0" / "best.safetensors"
    untrained = kit.train(settings(digits, tmp_path / "next" / "run", plain(), weights=start, epochs=0, folds=1))
    assert results(kit.resume(paused, untrained.folder).folder) == results(kit.resume(paused).folder)


def test_a_copy_that_was_cut_short_is_made_again_and_never_starts_a_new_run(digits, paused, tmp_path, monkeypatch):
    def copy_until_the_checkpoint(source, target, copy=shutil.copyfile):
        copy(source, target)
        if target.name.startswith("checkpoint"):
            raise KeyboardInterrupt

    out = tmp_path / "next" / "run"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfile", copy_until_the_checkpoint)
        kit.resume(paused, out)
    with pytest.raises(kit.UserError, match="cut short"):
        kit.train(settings(digits, out, plain(), seed=5))
    assert results(kit.resume(paused, out).folder) == results(kit.resume(paused).folder)


def test_more_epochs_extend_a_finished_run(digits, tmp_path):
    kit.train(settings(digits, tmp_path / "short", plain()))
    longer = kit.resume(tmp_path / "short", epochs=3)
    assert results(longer.folder) == results(kit.train(settings(digits, tmp_path / "long", plain(), epochs=3)).folder)


@pytest.mark.parametrize(("first", "then"), [({"folds": 1}, 5), ({"only_folds": [1]}, 2)])
def test_more_folds_extend_a_finished_run(first, then, digits, tmp_path):
    assert kit.train(settings(digits, tmp_path / "few", plain(), **first)).oof["fold"].nunique() == 1
    more = kit.resume(tmp_path / "few", folds=then, only_folds=None)
    assert results(more.folder) == results(kit.train(settings(digits, tmp_path / "all", plain(), folds=then)).folder)


def test_labels_from_a_dataframe_travel_with_the_run(digits, tmp_path):
    labels = pd.read_csv(digits / "train.csv", dtype=str).query("label != 'two'")
    kit.train(settings(digits / "train", tmp_path / "run", plain(), labels=labels, session_steps=1))
    run = kit.resume(kit.resume(tmp_path / "run", tmp_path / "next", session_steps=1))
    assert (run.schema.task, sorted(run.oof["id"])) == ("binary", sorted(labels["id"]))


def test_training_reads_a_dataframe_as_inspecting_does(digits, tmp_path):
    labels = pd.read_csv(digits / "train.csv", dtype=str).set_index("id", drop=False)
    labels["label"] = [np.array([label, "digit"]) for label in labels["label"]]
    run = kit.train(settings(digits / "train", tmp_path / "run", plain(), labels=labels, session_steps=1))
    assert run.schema == kit.read(digits / "train", labels).schema
    series = kit.train(settings(digits / "train", tmp_path / "other", plain(), labels=labels["label"], session_steps=1))
    assert series.schema == run.schema


def test_a_run_starts_from_each_fold_of_another_at_a_larger_size(digits, tmp_path):
    small = kit.train(settings(digits, tmp_path / "small"))
    kit.train(settings(digits, tmp_path / "large", size=48, weights=small.folder, lr=1e-9, session_steps=1))
    then = safetensors.torch.load_file(small.folder / "fold1" / "best.safetensors")
    shutil.rmtree(small.folder)
    now = safetensors.torch.load_file(kit.resume(tmp_path / "large").folder / "fold1" / "last.safetensors")
    torch.testing.assert_close(now["conv_stem.weight"], then["conv_stem.weight"], atol=1e-6, rtol=0)


def test_a_run_that_is_named_like_a_folder_is_found_and_its_command_is_quoted(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my data").mkdir()
    run = kit.train(settings(digits, tmp_path / "runs/my data", plain(), folds=1, session_steps=1))
    assert shlex.split(run.summary().splitlines()[-1])[-2:] == ["resume", str(run.folder)]
    assert kit.resume("my data").state == "finished" and list(kit.compare("my data")["name"]) == ["my data"]
    following = kit.train(settings(digits, tmp_path / "runs/next", plain(), folds=1, epochs=0, weights="my data"))
    assert following.config.weights == str(run.folder)


def test_a_folder_with_the_users_own_files_is_not_written_over(digits, tmp_path):
    (tmp_path / "submission.csv").write_text("mine")
    with pytest.raises(kit.UserError, match="would overwrite"):
        kit.train(settings(digits, tmp_path))


def test_the_furthest_attached_session_goes_on(digits, kaggle, capsys):
    root, attach = kaggle
    for name in ("session-9", "session-10"):
        kit.train(on_kaggle(digits, session_steps=2))
        attach(name)
    assert kit.find_run().status["step"] == 4
    run = kit.resume()
    assert (run.folder, run.state, run.status["sessions"]) == (root / "working" / "run", "finished", 3)
    assert (root / "working" / "submission.csv").read_bytes() == (run.folder / "submission.csv").read_bytes()
    assert "Save & Run All" in capsys.readouterr().err

    attach("session-11")
    again = kit.train(on_kaggle(digits))
    assert "epoch" not in capsys.readouterr().out
    assert results(again.folder) == results(root / "input" / "session-11" / "run")
    assert list((root / "working").glob("kitlib-cache/*/cache.json"))

    other = kit.train(on_kaggle(digits, name="second", session_steps=1))
    assert (other.status["sessions"], other.status["step"]) == (1, 1)
    assert kit.find_run().name == "second"  # the only one that is paused
    kit.train(on_kaggle(digits, name="third", session_steps=1))
    with pytest.raises(kit.UserError, match=r"several runs(.|\n)*'second': paused"):
        kit.find_run()


def test_a_session_without_epochs_builds_the_cache_for_the_next(digits, kaggle):
    assert kit.train(on_kaggle(digits, epochs=0, pretrained=True)).state == "paused"
    kaggle[1]("cache")
    with mock.patch.object(Shrinker, "shrink", autospec=True, side_effect=Shrinker.shrink) as shrink:
        assert kit.train(on_kaggle(digits, test=False)).state == "finished"
    assert shrink.call_count == 0


def test_an_accelerator_that_is_off_is_said_before_training(digits, kaggle, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(kit.UserError, match="Settings > Accelerator > GPU"):
        kit.train(on_kaggle(digits, device="cuda"))
    kit.train(on_kaggle(digits, device="auto", session_steps=1))
    assert "accelerator is off" in capsys.readouterr().err


def test_a_starter_never_runs_an_attached_runs_code(digits, kaggle, tmp_path):
    run = kit.train(on_kaggle(digits, session_steps=1))
    with open(run.folder / "recipe_defaults.py", "a") as file:
        file.write(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    kaggle[1]("stranger")
    for _ in range(2):  # the second time it has been copied into the output
        with pytest.raises(kit.UserError, match="resume notebook"):
            kit.train(on_kaggle(digits))
        with pytest.raises(kit.UserError, match="resume notebook"):
            kit.train(on_kaggle(digits, if_changed="new_run"))
    assert not (tmp_path / "ran").exists()


def test_different_runs_of_one_name_are_not_guessed_between(digits, kaggle):
    for name in ("old", "new"):
        kit.train(on_kaggle(digits, session_steps=1, resume="never"))
        kaggle[1](name)
    with pytest.raises(kit.UserError, match="Different runs are named 'run'"):
        kit.train(on_kaggle(digits))


def test_the_best_attached_run_predicts_even_among_runs_of_one_name(digits, kaggle, capsys):
    scores = []
    for seed in (0, 1):
        scores.append(kit.train(on_kaggle(digits, seed=seed, fold_seed=0, folds=1, epochs=1, resume="never")).score)
        kaggle[1](f"seed-{seed}")
    capsys.readouterr()
    assert len(kit.predict(out=kaggle[0] / "working" / "submission.csv")) == 9
    assert f"with accuracy {max(scores):.4f}" in capsys.readouterr().out


def test_hours_cannot_exceed_kaggles_limit(digits, kaggle, capsys):
    kit.train(on_kaggle(digits, session_steps=1, hours=100))
    assert re.search(r"with 11\.\d h left", capsys.readouterr().out)


def test_an_old_kernel_is_told_to_restart(digits, tmp_path):
    assert "restart it" in kit.train(settings(digits, tmp_path / "run", hours=1e-6, processes=2)).summary()


@pytest.mark.slow
def test_a_saved_version_that_fails_early_still_hands_on_the_cache(digits, kaggle, monkeypatch):
    kit.train(on_kaggle(digits, session_steps=1))
    kaggle[1]("first")
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    assert kit.train(on_kaggle("not/attached")).state == "failed"
    assert list(kaggle[0].glob("working/kitlib-cache/*/images.bin"))


def test_a_refused_session_leaves_the_stored_settings_and_labels(digits, tmp_path):
    labels = pd.read_csv(digits / "train.csv", dtype=str)
    run = kit.train(settings(digits / "train", tmp_path / "run", plain(), labels=labels, session_steps=1))
    for mistake in ({"labels": labels[:-3]}, {"target": "lable", "epochs": 9}):
        with pytest.raises(kit.UserError):
            kit.resume(run, **mistake)
    moved = kit.resume(run, tmp_path / "next", session_steps=1)
    shutil.rmtree(run.folder)
    assert (len(kit.resume(moved).oof), len(moved.history)) == (42, 4)


def test_starting_weights_are_never_swapped_or_left_out(digits, tmp_path):
    small = kit.train(settings(digits, tmp_path / "small", plain(), folds=1, epochs=1))
    run = kit.train(settings(digits, tmp_path / "run", plain(), folds=1, epochs=1, weights=small.folder))
    with pytest.raises(kit.UserError, match="no weights for fold 1"):
        kit.resume(run, folds=5)
    with pytest.raises(kit.UserError, match="weights: "):
        kit.resume(run, weights=small.folder / "fold0" / "last.safetensors")


def test_a_sample_that_cannot_be_filled_shows_before_training(digits, tmp_path):
    pd.read_csv(digits / "sample_submission.csv", dtype=str)[["id"]].assign(a=0, b=0).to_csv(
        tmp_path / "form.csv", index=False
    )
    with pytest.raises(kit.UserError, match=r"form\.csv"):
        kit.train(settings(digits, tmp_path / "run", sample=tmp_path / "form.csv"))
    assert not list((tmp_path / "run").glob("fold*/*.ckpt"))
