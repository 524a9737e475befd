"""The bundled notebooks in real kernels, under rehearse. Kernels are slow to start, so tests share their sessions."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import clocks
import competitions
import hosting
import pandas as pd
import pytest
from kaggle_tools import command, pictures, sets, shown

from kitlib.kaggle import bundle, rehearse
from kitlib.kaggle.notebook import Notebook

pytestmark = pytest.mark.slow

SETTINGS = {"name": "first", "size": 32, "batch_size": 16, "epochs": 3, "lr": 3e-3}
FOLDS = {"folds": 2, "group": "patient_id"}
RECIPE = """
import os, signal, time
from pathlib import Path
import torch
import kitlib as kit

class Gated(torch.nn.Module):
    def __init__(self, config, task):
        super().__init__()
        self.body = kit.backbone(config, outputs=task.outputs, drop_rate=0.2, drop_path_rate=0.1)
        self.gate = torch.nn.Parameter(torch.ones(1))

    def forward(self, images):
        return self.body(images) * self.gate

def build_model(config, task):
    return Gated(config, task)

def preprocess(image):
    os.write(1, b"(decoded)")
    return image

steps = []

def forward(model, batch):
    steps.extend([1] * model.training)
    fault = os.environ.get("FAULT") if len(steps) == 3 else None
    if fault == "raises":
        raise ZeroDivisionError("a bug in hour eight")
    if fault == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hangs":
        Path(os.environ["HOURS_FILE"]).write_text("..")  # two of the nine hours pass
        time.sleep(900)
    return model(batch.images)
"""
ON_THE_SHARED_CLOCK = """
import sys
sys.path.append({folder!r})
import clocks
import hosting

with hosting.injected(clock=clocks.Shared):
    run = kit.resume(run, save_minutes=0, hours=9)
"""


class Kaggle:
    """The competition, the weights as a Kaggle Model holds them, and one rehearsal."""

    def __init__(self, folder, shared, model, recipe=None):
        import timm
        import torch

        self.folder, self.out, self.settings = folder, folder / "rehearsal", {**SETTINGS, "model": model}
        self.competition = competitions.siim_isic(shared, folder / "siim")
        self.weights = folder / "weights" / f"{model}.pth"
        self.weights.parent.mkdir()
        torch.manual_seed(0)
        torch.save(timm.create_model(model).state_dict(), self.weights)
        self.recipe = ["--recipe", folder / "recipe.py"] if recipe else []
        (folder / "recipe.py").write_text(recipe or "")
        command(bundle, "--out", folder, *self.recipe, *sets(**self.settings))

    def session(self, name, /, *options, out=None, root=None, weights=False, quick=False, **settings):
        """Run one session, which must complete. `quick` leaves out the cells that only look at the data."""
        out, notebook = out or self.out, Notebook(self.folder / name)
        if quick:
            looking = ("kit.doctor(", "kit.plots.samples(", "kit.plots.balance(", "kit.inspect(")
            notebook.cells[:] = [cell for cell in notebook.cells if not any(map(cell["source"].__contains__, looking))]
        notebook.write(self.folder / "next.ipynb")
        inputs = [f"--input=competitions/siim-isic={root or self.competition.root}"]
        inputs += [f"--input=models/timm/tiny/pytorch/default/1={self.weights.parent}"] * weights
        command(
            rehearse, self.folder / "next.ipynb", "--out", out, "--sessions=1", *inputs, *options, *sets(**settings)
        )
        session = max(out.glob("session-*"))
        assert (session / "output").is_dir(), shown(session / "notebook.ipynb")
        return session

    def uninterrupted(self, **settings):
        """The same run in one go, with no notebook. It takes the weights from where a run keeps them."""
        out = self.folder / "uninterrupted"
        shutil.copytree(self.out / "session-1/output/first/pretrained", out / "pretrained")
        kitlib("train", self.competition.root, *self.recipe, out=out, **self.settings, **settings)
        return out

    def branch(self, session, out):
        """Another rehearsal, which goes on from that session."""
        shutil.copytree(session, out / "session-1")
        return out


def kitlib(*arguments, **settings):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    subprocess.run([sys.executable, "-m", "kitlib", *arguments, *flags], check=True)


def status(session, name="first"):
    return json.loads((session / "output" / name / "status.json").read_text())


def assert_same_result(run, reference):
    names = ["oof.csv", "submission.csv", *(path.relative_to(reference) for path in reference.glob("fold*/best.*"))]
    assert len(names) > 2
    for name in names:
        assert (run / name).read_bytes() == (reference / name).read_bytes(), name


@pytest.fixture(scope="module")
def kaggle(tmp_path_factory, shared):
    return Kaggle(tmp_path_factory.mktemp("kaggle"), shared, "test_efficientnet.r160_in1k", RECIPE)


@pytest.fixture(scope="module")
def first(kaggle):
    return kaggle.session("gpu_starter", weights=True, session_steps=4, hours=0.1, **FOLDS)  # a short doctor


@pytest.fixture(scope="module")
def last(kaggle, first):
    """The starter attaches itself, with its data named in the other layout. Then the resume notebook takes over."""
    second = kaggle.session("gpu_starter", quick=True, session_steps=9, data="/kaggle/input/siim-isic", **FOLDS)
    assert (status(second)["state"], status(second)["step"]) == ("paused", 13)
    return kaggle.session("resume")


@pytest.fixture(scope="module")
def reference(kaggle, first):
    return kaggle.uninterrupted(**FOLDS)


def test_the_gpu_starter_runs_as_it_stands_with_nothing_attached(tmp_path):
    command(bundle, "gpu_starter", "--out", tmp_path)
    assert command(rehearse, tmp_path / "gpu_starter", "--out", tmp_path, "--set=epochs=1") == 0
    executed = tmp_path / "session-1/notebook.ipynb"
    assert "built-in sample" in shown(executed)
    assert "is finished, with validation accuracy" in shown(executed)
    assert status(executed.parent)["device"] == "cuda" or "The accelerator is off" in shown(executed)
    assert "could not be drawn" not in shown(executed)
    assert (pictures(executed), pictures(executed, ["image/jpeg"])) == (5, 2)
    assert executed.stat().st_size < 1_000_000
    assert {path.name for path in executed.parent.glob("output/*")} == {"first", "kitlib-cache", "submission.csv"}


def test_the_starter_pauses_and_gives_the_clicks(first):
    assert (status(first)["state"], status(first)["step"]) == ("paused", 4)
    assert "Add Input > Your Work > this notebook" in shown(first / "notebook.ipynb")
    assert "\r" not in shown(first / "notebook.ipynb")  # in a saved version's log, each redraw would be a line
    assert pictures(first / "notebook.ipynb") == 3


def test_three_sessions_with_the_users_own_module_equal_one(last, reference):
    from safetensors.torch import load_file

    assert (status(last)["state"], status(last)["sessions"]) == ("finished", 3)
    assert_same_result(last / "output/first", reference)
    assert load_file(last / "output/first/fold1/best.safetensors")["gate"] != 1
    assert "class Gated" in shown(last / "notebook.ipynb")
    assert sum(path.is_file() for path in (last / "output").rglob("*")) < 50


def test_inference_turns_the_last_output_into_a_submission_for_a_larger_hidden_set(kaggle, last, shared, tmp_path):
    hidden = competitions.siim_isic(shared, tmp_path / "hidden", test=48)
    session = kaggle.session("inference", "--scoring", root=hidden.root, out=kaggle.branch(last, tmp_path))
    submission = pd.read_csv(session / "output/submission.csv")
    sample = pd.read_csv(hidden.root / "sample_submission.csv")
    assert list(submission.columns) == ["image_name", "target"]
    assert list(submission["image_name"]) == list(sample["image_name"])
    assert submission["target"].between(0, 1).all()
    assert submission["target"].nunique() == 48


def test_a_second_experiment_starts_fresh_and_reuses_the_cache(kaggle, first, last, tmp_path):
    out = kaggle.branch(last, tmp_path)
    session = kaggle.session("gpu_starter", out=out, quick=True, name="second", lr=1e-4, session_steps=2)
    assert (status(session, "second")["step"], status(session, "second")["sessions"]) == (2, 1)
    assert "Starting the new run 'second'" in shown(session / "notebook.ipynb")
    assert status(session)["state"] == "finished"  # the first experiment is carried forward
    # A few are compared with the cache, and a few test images make the dry submission.
    decoded = [shown(one / "notebook.ipynb").count("(decoded)") for one in (session, first)]
    assert decoded[0] <= 8 + 8 < decoded[1] / 2


def test_a_recipe_that_raises_is_killed_or_hangs_loses_only_its_last_step(
    kaggle, first, reference, tmp_path, monkeypatch
):
    out, step = kaggle.branch(first, tmp_path), status(first)["step"]
    monkeypatch.setenv("HOURS_FILE", str(tmp_path / "hours"))
    (tmp_path / "hours").touch()
    shutil.copy(clocks.__file__, tmp_path)
    shutil.copy(hosting.__file__, tmp_path)
    notebook = Notebook(kaggle.folder / "resume")
    (training,) = (cell for cell in notebook.code() if cell["source"].startswith("run = kit.resume("))
    training["source"] = ON_THE_SHARED_CLOCK.format(folder=str(tmp_path))
    notebook.write(kaggle.folder / "faulty.ipynb")
    for fault, error in {"raises": "a bug in hour eight", "is killed": "memory ran out", "hangs": "hung"}.items():
        monkeypatch.setenv("FAULT", fault)
        session = kaggle.session("faulty.ipynb", out=out)
        step += 2
        assert (status(session)["state"], status(session)["step"]) == ("failed", step)
        assert error in status(session)["error"]
        assert "TRAINING FAILED" in shown(session / "notebook.ipynb")
    monkeypatch.delenv("FAULT")
    kitlib("resume", session / "output/first", out=tmp_path / "finished", data=kaggle.competition.root)
    assert_same_result(tmp_path / "finished", reference)


@pytest.mark.xla
@pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch_xla")
def test_the_tpu_starter_pauses_and_resumes_on_eight_virtual_devices(tmp_path, shared):
    kaggle = Kaggle(tmp_path, shared, "test_resnet.r160_in1k")  # the quickest to compile
    first = kaggle.session("tpu_starter", weights=True, quick=True, session_steps=7)  # the doctor compiles too
    assert (status(first)["state"], status(first)["device"]) == ("paused", "xla")
    assert f"Compilations in this session: {status(first)['compilations']}" in shown(first / "notebook.ipynb")
    last = kaggle.session("tpu_starter", quick=True)
    reference = kaggle.uninterrupted(device="xla", folds=1)
    assert_same_result(last / "output/first", reference)
    # The first session ended in the second epoch. The whole run adds only what predicting the test images needs.
    whole = json.loads((reference / "status.json").read_text())["compilations"]
    assert 0 < status(first)["compilations"] <= whole <= status(first)["compilations"] + 2
    losses = pd.read_csv(reference / "history.csv")["train_loss"]
    assert losses.iloc[-1] < losses.iloc[0]


def test_two_processes_from_a_notebook_run_its_recipe_and_resume_bit_for_bit(kaggle, tmp_path):
    two = {"processes": 2, "device": "cpu", "folds": 1}
    paused = kaggle.session("gpu_starter", out=tmp_path / "two", weights=True, quick=True, session_steps=7, **two)
    assert "Training on the CPU in 2 processes" in shown(paused / "notebook.ipynb")
    assert "Epoch 1 of 3" in shown(paused / "notebook.ipynb")
    kitlib("resume", paused / "output/first", out=tmp_path / "cut", data=kaggle.competition.root)
    shutil.copytree(paused / "output/first/pretrained", tmp_path / "whole/pretrained")
    kitlib("train", kaggle.competition.root, *kaggle.recipe, out=tmp_path / "whole", **kaggle.settings, **two)
    assert_same_result(tmp_path / "cut", tmp_path / "whole")


def test_the_comparison_runs_as_a_command_and_reports_its_checks_and_both_starters(digits, tmp_path):
    script = (Path(__file__).parent.parent / "notebooks/comparison.py").read_text()
    for old, new in (
        ("size=224", "size=32"),
        ("epochs=None", "epochs=2"),
        ("tf_efficientnet_b0.aa_in1k", "test_efficientnet"),
    ):
        script = script.replace(old, new)
    (tmp_path / "comparison.py").write_text(script)
    said = subprocess.check_output([sys.executable, "comparison.py", digits], cwd=tmp_path, text=True)
    figures = re.findall(r"^(kitlib|typical starter) +([\d.]+) +([\d.]+) +[\d.]+$", said, re.MULTILINE)
    assert [name for name, speed, waiting in figures if float(speed) > 0 and float(waiting) < 100] == [
        "kitlib",
        "typical starter",
    ]
    assert len(re.findall(r"^[a-z16 ]+  +pass$", said, re.MULTILINE)) == 5, said
    assert "42 images at 32 px" in said and [path.name for path in tmp_path.iterdir()] == ["comparison.py"]
