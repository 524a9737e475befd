"""What a notebook's cells do on Kaggle, without a kernel: which run and sample they take, and what they say."""

import gc
import shutil
import sys
import traceback
import types
import weakref

import pandas as pd
import pytest
import torch
from PIL import Image
from runs import plain, settings

import kitlib as kit
from kitlib.base.report import Progress
from kitlib.host.kaggle import ROOT_VARIABLE
from kitlib.training import doctor


class Kaggle:
    """An interactive session with the digits attached as a competition."""

    def __init__(self, root, digits):
        self.root, self.working = root, root / "working"
        self.data = shutil.copytree(digits, root / "input/competitions/digits")
        self.working.mkdir()

    def config(self, name="run", recipe=None, **changes):
        config = settings(None, self.root / name, recipe or plain(), name=name, **{"folds": 1, **changes})
        config.out = None
        return config

    def attach(self, slug):
        """Begin a new session, with the output so far as an input."""
        self.working.rename(self.root / "input" / slug)
        self.working.mkdir()

    def predict(self, *runs, **options):
        return kit.predict(*runs, out=self.working / "predicted.csv", **options)


@pytest.fixture
def kaggle(tmp_path, digits, monkeypatch):
    monkeypatch.setenv(ROOT_VARIABLE, str(tmp_path))
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return Kaggle(tmp_path, digits)


def test_predict_takes_this_sessions_run_and_not_its_attached_past(kaggle, capsys):
    kit.train(kaggle.config(epochs=1))
    kaggle.attach("earlier")
    run = kit.train(kaggle.config(epochs=3))
    capsys.readouterr()
    kaggle.predict(data=kaggle.data / "train")
    assert capsys.readouterr().out.count("Predicting 42 images") == 1
    assert kaggle.predict(data=kaggle.data / "train").equals(kaggle.predict(run, data=kaggle.data / "train"))


def test_predict_passes_over_a_notebook_that_only_built_the_cache(kaggle):
    kit.train(kaggle.config("cache", epochs=0))
    kaggle.attach("cache")
    with pytest.raises(kit.UserError, match="has no weights yet"):
        kaggle.predict()
    kit.train(kaggle.config())
    kaggle.attach("trained")
    assert len(kaggle.predict()) == 9


def test_weights_named_after_a_run_are_those_of_its_furthest_session(kaggle):
    for slug, epochs in (("a", 1), ("b", 2)):
        kit.train(kaggle.config("small", epochs=epochs))
        kaggle.attach(slug)
    run = kit.train(kaggle.config("large", weights="small", session_steps=1))
    assert run.config.weights == str(kaggle.root / "input/b/small")


@pytest.mark.parametrize("cell", ["train", "predict"])
def test_scoring_predicts_the_hidden_pictures_and_not_the_public_ones(kaggle, monkeypatch, cell):
    public = pd.read_csv(kit.train(kaggle.config(epochs=4)).folder / "submission.csv", dtype=str)
    kaggle.attach("trained")
    # The hidden set is larger, in another order, and has other pictures under the public names.
    said = dict(public.itertuples(index=False))
    names = list(said)
    shown = dict(zip([*names, "900", "901"], names[1:] + names[:3], strict=True))
    pictures = {name: Image.open(kaggle.data / "test" / f"{source}.png").copy() for name, source in shown.items()}
    shutil.rmtree(kaggle.data / "test")
    (kaggle.data / "test").mkdir()
    for name, picture in pictures.items():
        picture.save(kaggle.data / "test" / f"{name}.png")
    order = list(shown)[1::2] + list(shown)[::2]
    pd.DataFrame({"id": order, "label": "zero"}).to_csv(kaggle.data / "sample_submission.csv", index=False)
    monkeypatch.setenv("KAGGLE_IS_COMPETITION_RERUN", "1")

    kit.train(kaggle.config(epochs=4)) if cell == "train" else kit.predict(out=kaggle.working / "submission.csv")
    hidden = pd.read_csv(kaggle.working / "submission.csv", dtype=str)
    assert list(hidden["id"]) == order
    assert list(hidden["label"]) == [said[shown[name]] for name in order]
    assert any(said.get(name, label) != label for name, label in hidden.itertuples(index=False))


def test_scoring_never_hands_in_the_public_submission_when_the_hidden_set_cannot_be_read(kaggle, monkeypatch):
    kit.train(kaggle.config())
    kaggle.attach("trained")
    (kaggle.data / "sample_submission.csv").write_text("id,label\nunknown,zero\n")
    monkeypatch.setenv("KAGGLE_IS_COMPETITION_RERUN", "1")
    with pytest.raises(kit.UserError, match="unknown"):
        kit.train(kaggle.config())
    assert not (kaggle.working / "submission.csv").exists()


def test_running_the_training_cell_again_goes_on_and_then_trains_no_more(kaggle, capsys):
    config = kaggle.config(session_steps=6)
    seen = [kit.train(config).status for _ in range(2)]
    capsys.readouterr()
    seen.append(kit.train(config).status)
    assert [(status["state"], status["step"]) for status in seen] == [("paused", 6), ("finished", 10), ("finished", 10)]
    assert len({status["run_id"] for status in seen}) == 1
    assert "epoch" not in capsys.readouterr().out


def test_a_notebook_gets_the_closing_lines_once_from_the_run_that_it_shows(kaggle, capsys, monkeypatch):
    for module in "kernel", "train":
        monkeypatch.setattr(f"kitlib.api.{module}.current_shell", lambda: types.SimpleNamespace(user_ns={}))
    run = kit.train(kaggle.config(session_steps=1))
    assert "paused" in (printed := capsys.readouterr().out) and "Add Input" not in printed
    assert "Add Input" in repr(run)


@pytest.fixture
def models(monkeypatch):
    """The models that recipes put on the device and that are still alive."""
    from kitlib.training.fold import Fold

    alive, place = weakref.WeakSet(), Fold.place
    monkeypatch.setattr(Fold, "place", lambda fold, model: alive.add(model) or place(fold, model))
    monkeypatch.setattr(doctor, "UNIT", 0.02)
    return alive


def test_no_cell_keeps_its_model(kaggle, models):
    config = kaggle.config(session_steps=6)
    kept = [kit.doctor(config), kit.train(config), kit.train(config)]  # as a notebook's variables do
    gc.collect()
    assert (kept[-1].state, len(models)) == ("finished", 0)


def test_the_model_of_a_cell_that_failed_is_let_go_before_the_next_try(kaggle, models, monkeypatch):
    with pytest.raises(kit.UserError, match="out of memory") as failure:
        kit.train(kaggle.config(recipe=plain("raise torch.OutOfMemoryError")))
    monkeypatch.setattr(sys, "last_value", failure.value, raising=False)  # IPython keeps it, and looks at its frames
    traceback.TracebackException.from_exception(failure.value, capture_locals=True)
    gc.collect()
    (failed,) = map(weakref.ref, models)
    kit.train(kaggle.config(session_steps=1))
    assert failed() is None


def test_predicting_with_the_accelerator_off_is_said(kaggle, capsys):
    run = kit.train(kaggle.config(epochs=1))
    assert "accelerator is off" not in capsys.readouterr().err  # the CPU was asked for
    kaggle.predict(run)
    assert "The accelerator is off, so this predicts on the CPU" in capsys.readouterr().err


def test_a_model_that_is_not_on_the_device_is_refused(kaggle):
    with pytest.raises(kit.UserError, match=r"The loss is on meta(.|\n)*fold\.place"):
        kit.train(kaggle.config(recipe=plain('loss = loss.to("meta")')))


@pytest.mark.parametrize(("kind", "lines", "redrawn"), [("Batch", 60, False), ("Interactive", 0, True)])
def test_an_hour_of_progress_is_a_line_a_minute_in_a_saved_version(monkeypatch, capsys, kind, lines, redrawn):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", kind)
    monkeypatch.delenv("KITLIB_LIVE", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    second = 0
    progress = Progress("Training", 3600, now=lambda: second)
    for second in range(3601):
        progress.update(second)
    progress.close()
    log = capsys.readouterr().out
    assert (log.count("\n"), "\r" in log) == (lines, redrawn)
