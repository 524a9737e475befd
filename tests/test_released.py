"""What each release left half done goes on under this code, to the bytes that the release would have reached."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from released_work import (
    EXTENDED,
    FIRST,
    NO_PHOTOGRAPHS,
    PAUSES,
    RUNS_OF,
    SECOND,
    SESSION_STEPS,
    SINCE_SECOND,
    loop_on_a_dataloader,
    own_loop,
    train,
    train_on_values,
    train_variant,
)
from runs import results

import kitlib as kit
from kitlib.host.kaggle import ROOT_VARIABLE, Kaggle
from kitlib.training.run import Run

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parent
HISTORY = ["fold", "epoch", "step", "train_loss", "val_loss", "score", "lr"]
PAUSED = [
    (release, case, place)
    for release, cases in RUNS_OF.items()
    for case in cases
    for place in PAUSES
    if case == "early stop" or not place.startswith("between")
]
every_release = pytest.mark.parametrize("release", [FIRST, SECOND])
second_release = pytest.mark.parametrize("release", [SECOND])


def work_of(release, digits, folders):
    archive = shutil.which("git") and subprocess.run(
        ["git", "archive", release, "kitlib"], cwd=TESTS.parent, capture_output=True
    )
    if not archive or archive.returncode:
        pytest.skip(f"needs git, and a clone whose history holds the release {release}")
    code, folder = folders.mktemp("release"), folders.mktemp(f"work-{release}-")
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    script = [sys.executable, TESTS / "released_work.py", release, digits, folder]
    done = subprocess.run(script, env=os.environ | {"PYTHONPATH": str(code)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def first_work(digits, tmp_path_factory):
    return work_of(FIRST, digits, tmp_path_factory)


@pytest.fixture(scope="module")
def second_work(digits, tmp_path_factory):
    return work_of(SECOND, digits, tmp_path_factory)


@pytest.fixture
def released(release, request):
    """The folder in which the release has worked. Its caches serve as they are."""
    folder = request.getfixturevalue("first_work" if release == FIRST else "second_work")

    def caches():
        return {path: path.stat().st_mtime_ns for path in folder.rglob("images.bin")}

    before = caches()
    assert before
    yield folder
    assert caches() == before


def assert_same(run, expected):
    assert run.state == "finished"
    assert len(results(expected)) == 6
    assert results(run.folder) == results(expected)
    pd.testing.assert_frame_equal(run.history[HISTORY], Run(expected).history[HISTORY], rtol=1e-5)


@pytest.mark.parametrize(("release", "case", "place"), PAUSED)
def test_a_paused_run_goes_on(case, place, released, digits):
    whole = Run(released / case / "whole")
    left = whole.status["step"] - Run(released / case / place).status["step"]
    assert 0 < left <= whole.status["step"] / 2
    run = train(digits, released, case, place, session_steps=left + 1)  # too few to repeat any work
    assert_same(run, whole.folder)


@every_release
@pytest.mark.parametrize("case", NO_PHOTOGRAPHS)
def test_a_run_keeps_the_pixels_that_it_began_with_and_a_new_one_takes_the_values(case, release, released, tmp_path):
    shutil.copytree(released / case, tmp_path / case)
    assert_same(train_on_values(tmp_path, case, "cut", session_steps=5), released / case / "whole")
    assert not train_on_values(tmp_path, case, "new", epochs=0).form.photographic
    assert len(list(tmp_path.rglob("images.bin"))) == (2 if release == FIRST else 1)


@every_release
def test_photographs_are_cached_to_the_same_bytes(released, digits, tmp_path):
    ours = kit.prepare(kit.read(digits), 20, tmp_path).folder
    for name in "images.bin", "index.bin":
        assert (ours / name).read_bytes() == (released / "own cache" / ours.name / name).read_bytes()


@every_release
@pytest.mark.parametrize("case", EXTENDED)
def test_a_finished_run_stays_as_it_is_and_can_be_extended(case, released, digits):
    assert_same(train(digits, released, case, "finished"), released / case / "whole")
    run = train(digits, released, case, "finished", epochs=EXTENDED[case])
    assert_same(run, released / case / "extended")
    assert len(run.history) == 2 * 3  # one was given a third epoch, and the other stays stopped after its third


@every_release
@pytest.mark.parametrize("epochs", [3, 4])
@pytest.mark.parametrize("place", SESSION_STEPS)
def test_a_session_goes_on(place, epochs, released, digits, tmp_path):
    out = shutil.copytree(released / "sessions" / place, tmp_path / "session")
    weights, steps = own_loop(digits, released, out, epochs)
    assert steps == 6 * epochs - (SESSION_STEPS[place] or 18)
    assert weights == (released / f"{epochs}-epochs.safetensors").read_bytes()


@every_release
@pytest.mark.parametrize("mount", ["earlier", "notebooks/someone/earlier"])
def test_an_attached_session_is_found_and_goes_on(mount, release, released, digits, tmp_path, inject):
    attached = shutil.copytree(released / "sessions" / "mid-epoch", tmp_path / "input" / mount / "exp1")
    assert (attached / "kitlib-status.json").exists() == (release != FIRST)
    inject(host=Kaggle({ROOT_VARIABLE: str(tmp_path), "KAGGLE_KERNEL_RUN_TYPE": "Batch"}))
    weights, steps = own_loop(digits, released, tmp_path / "working" / "exp1")
    assert steps == 18 - SESSION_STEPS["mid-epoch"]
    assert weights == (released / "3-epochs.safetensors").read_bytes()


@second_release
@pytest.mark.parametrize("case", SINCE_SECOND)
def test_a_run_keeps_its_folds_classes_and_tables(case, released):
    stored = Run(released / case / "whole")
    tables = io.StringIO(stored.oof.to_csv(index=False)), released / case / "oof.csv"
    pd.testing.assert_frame_equal(*map(pd.read_csv, tables), rtol=1e-6)  # the text has the digits of a float32
    run = train_variant(released, case, "cut", session_steps=5)
    assert_same(run, stored.folder)
    assert run.status["score"] == stored.status["score"]


@second_release
def test_a_blend_and_stored_predictions_give_what_they_gave(released, tmp_path):
    folder = released / "blend"
    assert Run(folder / "lr0.01").predictions.to_csv(index=False) == (folder / "predictions.csv").read_text()
    kit.predict(folder / "blend.json", out=tmp_path / "blended.csv")
    assert (tmp_path / "blended.csv").read_text() == (folder / "blended.csv").read_text()
    again = kit.blend([folder / "lr0.01", folder / "lr0.02"], save=tmp_path / "blend.json")
    assert again.scores == pytest.approx({name: Run(folder / name).status["score"] for name in again.scores})


@second_release
def test_a_session_on_a_dataloader_goes_on(released, digits):
    weights = loop_on_a_dataloader(digits, released, released / "cut loop", session_steps=6)
    assert weights == (released / "dataloader.safetensors").read_bytes()
