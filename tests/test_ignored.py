"""Nothing is ignored in silence, and a sound recipe raises no alarm."""

import itertools

import pandas as pd
import pytest
from runs import PLAIN_MODEL, plain, settings

import kitlib as kit

METHODS = {"mixup": 0.2, "cutmix": 1.0, "ema": 0.9, "freeze": 0.5, "lr": 1e-3, "weight_decay": 0.1}
NO_STEP = "fold.step(loss, optimizer)"
USUAL_MODEL = kit.Config().model


@pytest.fixture
def warnings(digits, tmp_path, capsys):
    numbers = itertools.count()
    labels = pd.read_csv(digits / "train.csv", dtype=str).assign(age=range(42))

    def warnings(text, **given):
        given = {"model": USUAL_MODEL, "epochs": 1, "folds": 1, "workers": 0, "test": False, **given}
        kit.train(settings(digits, tmp_path / f"run{next(numbers)}", text, labels=labels, target="label", **given))
        return capsys.readouterr().err.split("Warning: ")[1:]

    return warnings


def named(warnings):
    assert all("has no effect" in warning for warning in warnings)
    return {warning.split("=")[0].split()[0] for warning in warnings}


def test_settings_that_fit_never_reads(warnings):
    said = warnings(plain("fold.config.cutmix"), **METHODS)
    assert named(said) == METHODS.keys() - {"cutmix"} and len(said) == 5


@pytest.mark.parametrize(
    ("text", "given", "unread"),
    [
        (plain(), {"model": "resnet18"}, {"model"}),
        (
            plain().replace("fold.task.loss", "nn.functional.cross_entropy"),
            {"label_smoothing": 0.1},
            {"label_smoothing"},
        ),
        (plain().replace(NO_STEP, "loss.backward(); optimizer.step()"), {"accumulate": 2}, {"accumulate"}),
    ],
    ids=["model", "loss", "step"],
)
def test_other_settings_that_have_no_effect(warnings, text, given, unread):
    assert named(warnings(text, **given)) == unread


@pytest.mark.parametrize(
    "reading",
    [
        "import dataclasses; dataclasses.asdict(fold.config)",
        "import pickle; assert pickle.loads(pickle.dumps(fold.config)).extra == {'margin': 1}",
        "getattr(fold.config, 'mix' + 'up'), dict(**fold.config.extra)",
    ],
)
def test_any_way_of_reading_counts(warnings, reading):
    assert not warnings(plain(reading), mixup=0.2, extra={"margin": 1})


def test_the_default_recipe_reads_every_setting(warnings):
    more = {"meta": "age", "label_smoothing": 0.1, "balance": "weights", "accumulate": 2, "clip": 3, "patience": 3}
    assert not warnings(None, **METHODS, **more, model="test_efficientnet")


def test_a_name_that_nearly_is_a_hooks(warnings):
    own = "augments = None\naugment = augments\ndef show_some(): ...\nCLASSES = 3"
    (warning,) = warnings(f"\ndef build_modle(config, task): ...\n{own}{PLAIN_MODEL}")
    assert "`build_modle` (line 2) has no effect" in warning and "recipe's `build_model`" in warning


@pytest.mark.parametrize(("instead", "epochs"), [("pass", 1), ("loss.backward()", 9)])
def test_a_loop_that_never_steps_does_not_finish(digits, tmp_path, capsys, instead, epochs):
    with pytest.raises(kit.UserError, match="never steps"):
        kit.train(settings(digits, tmp_path / "run", plain().replace(NO_STEP, instead), epochs=epochs))
    assert "epoch 2" not in capsys.readouterr().out


def test_a_loop_that_updates_by_hand_passes_in_every_session(digits, tmp_path, capsys):
    by_hand = "loss.backward()\n            for p in model.parameters(): p.data -= 0.01 * p.grad"
    config = settings(digits, tmp_path / "run", plain().replace(NO_STEP, by_hand), only_folds=[0], session_steps=4)
    while kit.train(config).state != "finished":
        pass
    assert "step" not in capsys.readouterr().err
