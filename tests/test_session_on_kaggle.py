"""`kit.Session` and `kit.cached` across saved versions."""

from pathlib import Path

import clocks
import numpy as np
import pytest
from own_loops import Noisy, Result, train
from torch.utils.data import DataLoader

import kitlib as kit
from kitlib.base.files import size_of
from kitlib.kaggle.outcome import read_status


def loader():
    return DataLoader(Noisy(), 4, shuffle=True)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), loader())


@pytest.mark.parametrize(("out", "zipped"), [("exp1", False), ("exp1", True), ("a/b/c/d/e/f", False), (".", False)])
def test_it_goes_on_from_the_attached_output_with_the_users_files(out, zipped, notebook, whole, capsys):
    result = train(out, loader(), session_steps=7)
    said = capsys.readouterr().out
    assert "a new run" in said.splitlines()[0] and "Add Input > Your Work" in said and "Copy & Edit" in said
    (notebook.working / out / "plots").mkdir()
    (notebook.working / out / "plots/loss.txt").write_text("mine")
    for _ in range(2):
        promised = said.split('must show "')[1].split('"')[0]
        notebook.next_version(zipped=zipped)
        train(out, loader(), result, session_steps=7)
        said = capsys.readouterr().out
        assert promised in said
    assert (result.paused, result.seen, result.weights) == (False, whole.seen, whole.weights)
    assert (notebook.working / out / "plots/loss.txt").read_text() == "mine"
    assert read_status(notebook.working / out)["state"] == "finished"


@pytest.mark.parametrize("pattern", ["exp/fold{}", "fold{}"])
def test_folds_that_this_version_never_opens_are_carried_too(pattern, notebook):
    train(pattern.format(0), loader())
    train(pattern.format(1), loader(), session_steps=2)
    (notebook.working / pattern.format(0)).with_name("oof.csv").write_text("beside the folds")
    for _ in range(2):
        notebook.next_version()
        train(pattern.format(2), loader())
    assert read_status(notebook.working)["state"] == "finished"  # that of the fold which the version worked on
    assert len(train(pattern.format(0), loader()).seen) == 0
    assert len(train(pattern.format(1), loader()).seen) == 16
    assert (notebook.working / "exp/oof.csv").exists() == pattern.startswith("exp")


@pytest.mark.parametrize("zipped", [False, True])
def test_the_users_files_travel_with_the_run_but_no_submission_or_code(zipped, notebook):
    travelling = ["best.pt", "log.txt", "models/epoch1.pt"]
    staying = ["submission.csv", "submission.zip", "torch.py", "__results__.html", *(f"train/{n}" for n in range(101))]
    train("exp", loader(), session_steps=1)
    for name in travelling + staying:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("first")
    for out in ("exp", "other"):  # the run goes on, and then it is only carried
        notebook.next_version(zipped=zipped)
        Path("log.txt").write_text(out)
        train(out, loader(), session_steps=1)
        assert [Path(name).read_text() for name in travelling] == ["first", out, "first"]
        assert not any(Path(name).exists() for name in staying)


def test_of_two_notebooks_that_take_turns_the_furthest_goes_on(notebook, whole):
    result = Result()
    for slug in "abab":
        train("exp", loader(), result, session_steps=5)
        notebook.next_version(slug)
    assert (result.paused, result.seen, result.weights) == (False, whole.seen, whole.weights)


def test_it_shares_the_starters_rules_for_which_run_goes_on(notebook, capsys):
    with pytest.raises(kit.UserError, match='resume="require", but no run named'):
        train("exp", loader(), resume="require")
    train("exp", loader(), session_steps=1)
    notebook.next_version("old")
    assert len(train("exp", loader(), session_steps=2, resume="never").seen) == 2
    assert "is not continued" in capsys.readouterr().err
    notebook.next_version("new")
    with pytest.raises(kit.UserError, match="Different runs are named 'exp'"):
        train("exp", loader())


def test_a_file_written_before_the_session_opens_and_the_attached_one_are_both_kept(notebook):
    for text in ("first", "second"):
        notebook.next_version()
        Path("exp").mkdir()
        Path("exp/log.txt").write_text(text)
        train("exp", loader(), session_steps=1)
    assert sorted(path.read_text() for path in Path("exp").glob("*.txt")) == ["first", "second"]


def test_a_folder_that_kaggle_will_not_keep_is_said(notebook, tmp_path, capsys):
    train(tmp_path / "elsewhere", loader(), session_steps=1)
    assert "gone when this session ends" in capsys.readouterr().err


def fail(epoch, notes):
    raise ZeroDivisionError("a bug in hour eight")


def test_an_error_after_trained_work_does_not_cost_the_version(notebook, whole, capsys):
    result = train("exp", loader(), validate=fail)
    assert result.paused and "a bug in hour eight" in capsys.readouterr().err
    assert read_status(notebook.working)["state"] == "failed"
    with kit.Session("another fold"):
        raise NameError("before this fold's first checkpoint")
    notebook.next_version()
    assert train("exp", loader(), result).seen == whole.seen


@pytest.mark.parametrize("variables", [{"kind": "Interactive"}, {"KAGGLE_IS_COMPETITION_RERUN": "1"}])
def test_an_interactive_kernel_and_a_scoring_rerun_raise_as_usual(variables, notebook):
    notebook.begin(**variables)
    with pytest.raises(ZeroDivisionError):
        train("exp", loader(), validate=fail)


def test_an_error_before_any_work_is_raised(notebook):
    with pytest.raises(NameError), kit.Session("exp"):
        raise NameError


def test_the_cache_is_found_among_the_inputs_also_when_it_is_half_built(notebook, manual_clock):
    loaded = []

    def load(row):
        clocks.spend(0.01)
        return np.full((8, 8), row % 256, np.uint8)

    for _ in range(5):
        images = kit.cached(range(600), 8, "cache", load=load, hours=3)
        loaded.append(images.stored)
        if images.stored == 600:
            break
        assert read_status(notebook.working)["state"] == "paused"
        notebook.next_version()
    assert len(loaded) > 1 and loaded == sorted(set(loaded)) and loaded[-1] == 600
    assert [int(image[0, 0]) for image in images] == [row % 256 for row in range(600)]
    assert read_status(notebook.working) == {}


def test_a_cache_makes_way_for_checkpoints_and_for_the_users_files(notebook, capsys):
    paths = sorted(notebook.data.glob("train/*"))
    images = kit.cached(paths, 40, "cache")
    notebook.begin(cap=size_of(notebook.working) + 60_000)
    Path("mine.bin").write_bytes(bytes(50_000))
    assert not train("exp", loader()).paused
    assert "is given up" in capsys.readouterr().out and not list(Path("cache").iterdir())
    assert images[3].shape == (40, 40, 3)


def test_a_starters_run_is_never_copied_over_folds_of_the_same_name(notebook, whole, capsys):
    kit.train(notebook.config("first", session_steps=1))
    notebook.next_version()
    assert train("first/fold0", loader()).weights == whole.weights
    assert "is taken" in capsys.readouterr().err
