"""Nothing is ignored in silence, and a sound recipe raises no alarm."""

import sys
from pathlib import Path

import pytest
from runs import CASES, OWN_LOOP, PLAIN_LOOP, PLAIN_MODEL, plain, settings

import kitlib as kit
from kitlib.training.recipes.heeding import warn_of_the_ignored
from kitlib.training.recipes.recipe import Recipe

TESTS = Path(__file__).parent
METHODS = {"mixup": 0.2, "cutmix": 1.0, "ema": 0.9, "freeze": 0.5, "lr": 1e-3, "weight_decay": 0.1}
LOOP = "import torch\n" + PLAIN_LOOP
NO_STEP = "fold.step(loss, optimizer)"


@pytest.fixture
def said(capsys):
    def said(text, defaults=None, **given):
        warn_of_the_ignored(Recipe(text, defaults), kit.Config(**given))
        return capsys.readouterr().err

    return said


@pytest.mark.parametrize("name", METHODS)
def test_a_setting_that_fit_never_reads(said, name):
    assert f"{name}={METHODS[name]} has no effect" in said(LOOP, **{name: METHODS[name]})
    assert not said(LOOP)
    assert not said(LOOP.replace("# EACH STEP", f"if epoch > 5: print(fold.config.{name})"), **{name: METHODS[name]})


@pytest.mark.parametrize(
    ("text", "given"),
    [
        (LOOP.replace("# EACH STEP", "kit.freeze(model, 0.1)  # not config.freeze"), {"freeze": 0.5}),
        (PLAIN_MODEL, {"model": "resnet18"}),
        ("def forward(model, batch):\n    return model(batch.images)", {"meta": "age"}),
        (LOOP.replace("fold.task.loss", "torch.nn.functional.cross_entropy"), {"label_smoothing": 0.1}),
        (LOOP.replace("fold.task.loss", "torch.nn.functional.cross_entropy"), {"balance": "weights"}),
        (LOOP.replace(NO_STEP, "loss.backward(); optimizer.step()"), {"accumulate": 2}),
        (LOOP.replace("fold.validate(model)", ""), {"patience": 2}),
        (LOOP.replace("# EACH STEP", "loss *= fold.config.extra['margin']"), {"extra": {"margin": 1, "magrin": 2}}),
    ],
)
def test_other_settings_that_have_no_effect(said, text, given):
    (warning,) = said(text, **given).split("Warning: ")[1:]
    assert warning.startswith(*given)


@pytest.mark.parametrize(
    "text",
    [
        "usual = fit\ndef fit(fold):\n    usual(fold)",
        "from operator import call as fit",
        "import copy\ndef fit(fold):\n    copy.copy(fold)",
        "import dataclasses\ndef fit(f):\n    c, t = f.config, f.task\n    dataclasses.asdict(c)",
        "def get(c, name):\n    return getattr(c, name)\ndef fit(fold):\n    get(fold.config, 'mix' + 'up')",
        "class Loop:\n    def __init__(self, c):\n        self.all = vars(c)\ndef fit(fold):\n    Loop(fold.config)",
    ],
)
def test_nothing_is_claimed_of_code_that_cannot_be_seen(said, text):
    assert not said(text, **METHODS)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("transform = None", "recipe's `augment`"),
        ("def build_modle(config, task): ...", "recipe's `build_model`"),
        ("def train(fold): ...", "recipe's `fit`"),
        ("val_transform = None", '"valid": ...'),
        ("def loss_fn(outputs, targets): ...", "kit.Task"),
        ("EPOCHS = 3", "kit.Config(epochs=...)"),
    ],
)
def test_a_name_that_looks_like_a_hook(said, line, advice):
    warning = said(f"\n{line}")
    assert "(line 2) has no effect" in warning and advice in warning


def test_names_that_are_used_or_plainly_the_users_own_pass(said):
    assert not said("transform = kit.Augment(hflip=0.5)\naugment = transform\ndef show_some(): ...\nCLASSES = 3")
    assert not said("class Table(kit.Competition): ...")


def test_the_recipes_that_are_known_raise_no_alarm(said):
    released = TESTS / "fixtures/version-1/run"
    assert not said((released / "recipe.py").read_text(), (released / "recipe_defaults.py").read_text(), **METHODS)
    assert not said(None, **METHODS, model="resnet18", meta="age", label_smoothing=0.1, accumulate=2, patience=3)
    assert not said(OWN_LOOP)
    for text, given in CASES.values():
        assert not said(text, **given)


def test_training_says_it_before_the_cache_is_built(digits, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr", sys.stdout)
    kit.train(settings(digits, tmp_path / "run", plain(), mixup=0.2, session_steps=1))
    said = capsys.readouterr().out
    assert said.index("mixup=0.2 has no effect") < said.index("Caching")
    assert "Chose the learning rate" not in said  # this recipe has its own


@pytest.mark.parametrize(("instead", "epochs"), [("pass", 1), ("loss.backward()", 9)])
def test_a_loop_that_never_steps_does_not_finish(digits, tmp_path, capsys, instead, epochs):
    with pytest.raises(kit.UserError, match="never steps"):
        kit.train(settings(digits, tmp_path / "run", plain().replace(NO_STEP, instead), epochs=epochs))
    said = capsys.readouterr()
    assert "has not stepped in an epoch" in said.err and "epoch 3" not in said.out
    assert ("computes a loss and never steps" in said.err) == (instead == "pass")


def test_a_loop_that_updates_by_hand_passes_in_every_session(digits, tmp_path, capsys):
    by_hand = "loss.backward()\n            for p in model.parameters(): p.data -= 0.01 * p.grad"
    config = settings(digits, tmp_path / "run", plain().replace(NO_STEP, by_hand), only_folds=[0], session_steps=3)
    while kit.train(config).state != "finished":
        pass
    assert "step" not in capsys.readouterr().err
