"""Every stand-in ends in a right submission, with what the manual says it needs, or is refused before training."""

import ast
import re
import shutil
from pathlib import Path

import pytest
from stand_ins import LAYOUTS
from stand_ins.drawing import hidden_test_set

import kitlib as kit

ROOT = Path(__file__).parent.parent
RECIPES = {path.stem.replace("_", "-"): path for path in sorted(ROOT.glob("notebooks/recipes/*.py"))}
DETECTION = "global-wheat"
ONLY_WHEN_SCORED = ("panda", "birdclef-2024")  # until then they have a sample, but no test files
NO_CODE = [name for name in LAYOUTS if name not in (*RECIPES, DETECTION)]
TINY = {"model": "test_efficientnet", "pretrained": False, "size": 32, "epochs": 30, "folds": 1, "device": "cpu"}


def laid_out(name, tmp_path):
    (folder := tmp_path / "input").mkdir()
    return folder, LAYOUTS[name](folder)


def needs(name):
    """The last cell of its row in the manual's table."""
    rows = re.findall(r"^\| (.*?) \|.*\| (.*) \|$", (ROOT / "docs/data.md").read_text(), re.MULTILINE)
    (cell,) = [needed for names, needed in rows if name in names.split(", ")]
    return cell


def settings_in(cell):
    return {name: ast.literal_eval(value) for name, value in re.findall(r"`(\w+)=([^`]*)`", cell)}


def assert_right(expected, submission):
    assert expected.check(submission) is None
    assert expected.agreement(submission) >= 0.8


def assert_right_when_scored(name, run, tmp_path):
    assert ("no test images" in run.summary()) == (name in ONLY_WHEN_SCORED)
    shutil.rmtree(tmp_path / "input")
    with hidden_test_set():
        hidden = laid_out(name, tmp_path)[1]
    kit.predict(run, out=tmp_path / "hidden.csv")
    assert_right(hidden, tmp_path / "hidden.csv")


def test_the_manual_and_the_readme_count_what_is_tested():
    for name in LAYOUTS:
        assert (f"{name.replace('-', '_')}.py" in needs(name)) == (name in RECIPES)
    assert set(RECIPES) <= set(LAYOUTS)
    readme = " ".join((ROOT / "README.md").read_text().split())
    assert f"stand-ins for {len(LAYOUTS)} competitions, {len(NO_CODE)} need no code and {len(RECIPES)}" in readme


@pytest.mark.slow
@pytest.mark.parametrize("name", NO_CODE)
def test_what_the_files_state_needs_no_code(name, tmp_path):
    data, expected = laid_out(name, tmp_path)
    given = TINY | settings_in(needs(name))
    run = kit.train(kit.Config(data=data, out=tmp_path / "run", **given))
    if name in ONLY_WHEN_SCORED:
        assert_right_when_scored(name, run, tmp_path)
    else:
        assert_right(expected, run.folder / "submission.csv")


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_serves_a_later_session_and_a_hidden_test_set(name, tmp_path):
    data, public = laid_out(name, tmp_path)
    recipe = shutil.copy(RECIPES[name], tmp_path)
    assert (
        kit.train(kit.Config(data=data, out=tmp_path / "run", recipe=recipe, session_steps=5, **TINY)).state == "paused"
    )
    Path(recipe).unlink()
    run = kit.resume(tmp_path / "run")
    if name not in ONLY_WHEN_SCORED:
        assert_right(public, run.folder / "submission.csv")
    assert_right_when_scored(name, run, tmp_path)


@pytest.mark.parametrize("name", LAYOUTS)
def test_without_what_it_needs_a_stand_in_is_refused_and_with_nothing_needed_it_is_read(name, tmp_path):
    config = kit.Config(data=laid_out(name, tmp_path)[0], out=tmp_path / "run", **TINY)
    if needs(name) == "nothing":
        assert len(kit.inspect(config))
    else:
        ask = kit.train if "classes" in needs(name) else kit.inspect
        with pytest.raises(kit.UserError):  # in reading, or where the sample is tried before the first step
            ask(config)
