"""Which epoch gives the score and the submission, and that no default flips an image."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from runs import PLAIN_MODEL, plain, results, settings

import kitlib as kit

WORSENING = plain("if epoch: loss = -loss")
DEFAULT_OF_0_2 = (Path(__file__).parent / "fixtures/version-3/run/recipe_defaults.py").read_text()


def train(digits, out, text, **changes):
    return kit.train(settings(digits, out, text, **{"folds": 1, "epochs": 3, **changes}))


def has_the_last_weights(run):
    kept, last = run.model(0).state_dict(), run.model(0, "last").state_dict()
    return all(torch.equal(kept[name], last[name]) for name in last)


def test_the_last_epoch_counts_although_an_earlier_one_scored_better(digits, tmp_path):
    run = train(digits, tmp_path / "run", WORSENING, metric="log_loss")
    scores = run.history["score"]
    assert run.status["score"] == pytest.approx(scores.iloc[-1]) and scores.idxmin() < 2
    assert run.oof["loss"].mean() == pytest.approx(run.history["val_loss"].iloc[-1])
    assert has_the_last_weights(run) and "picked" not in run.summary()


@pytest.mark.parametrize(("keep", "changes"), [("None", {"patience": 5}), ("'best'", {})])
def test_a_picked_epoch_is_named(keep, changes, digits, tmp_path):
    text = WORSENING.replace("validate(model)", f"validate(model, keep={keep})")
    run = train(digits, tmp_path / "run", text, metric="log_loss", **changes)
    scores = run.history["score"]
    assert run.status["score"] == pytest.approx(scores.min()) and not has_the_last_weights(run)
    assert f"picked as the best of the epochs (epoch {scores.idxmin() + 1})" in run.summary()


def test_an_average_that_was_validated_only_earlier_is_validated_at_the_end_also_after_a_pause(digits, tmp_path):
    text = (
        plain()
        .replace("fold.keep(", "ema = kit.EMA(model, 0.9)\n    fold.keep(ema=ema, ")
        .replace("(loss, optimizer)", "(loss, optimizer, ema)")
        .replace("fold.validate(model)", "if epoch == 0: fold.validate(ema.module)")
    )
    whole = train(digits, tmp_path / "whole", text)
    assert has_the_last_weights(whole)
    train(digits, tmp_path / "cut", text, session_steps=7)
    assert results(train(digits, tmp_path / "cut", text).folder) == results(whole.folder)


def test_a_run_from_before_this_rule_goes_on_keeping_its_best_epoch(digits, tmp_path):
    run = train(digits, tmp_path / "run", WORSENING, metric="log_loss", session_steps=1)
    (run.folder / "validation.json").unlink()
    run = train(digits, tmp_path / "run", WORSENING, metric="log_loss")
    assert run.status["score"] == pytest.approx(run.history["score"].min()) and not has_the_last_weights(run)
    assert "picked" in run.summary()


@pytest.mark.parametrize("recipe", [None, PLAIN_MODEL], ids=["no recipe", "own model"])
def test_a_run_that_began_with_the_default_flip_keeps_it_in_the_next_version(recipe, notebook):
    flipping = DEFAULT_OF_0_2 + (recipe or "")
    expected = results(kit.train(notebook.config("flipping", recipe=flipping)).folder)
    run = kit.train(notebook.config(recipe=flipping, session_steps=1))
    (run.folder / "recipe_defaults.py").write_text(DEFAULT_OF_0_2)
    (run.folder / "recipe.py").write_text(recipe or DEFAULT_OF_0_2)
    notebook.next_version()
    config = notebook.config(recipe=recipe)
    config.recipe = recipe and config.recipe
    assert results(kit.train(config).folder) == expected


@pytest.mark.slow
def test_the_default_recipe_learns_on_which_side_a_marker_is(shared, tmp_path):
    for number, file in enumerate(sorted((shared / "flowers").glob("*/*.jpg"))[::2]):
        pixels = np.array(Image.open(file).convert("RGB").resize((32, 32)))
        top, left = np.random.default_rng(number).integers((8, 5), (18, 9))
        pixels[top : top + 6, left : left + 6] = 0, 255, 255
        folder = tmp_path / "data" / ("right", "left")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels if number % 2 else pixels[:, ::-1]).save(folder / f"{number}.png")
    run = train(tmp_path / "data", tmp_path / "run", None, epochs=10, batch_size=32, lr=3e-3, metric="accuracy")
    assert run.status["score"] > 0.9
