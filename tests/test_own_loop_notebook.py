"""The own_loop notebook in real kernels, under rehearse."""

import json
import re

import competitions
import pandas as pd
import pytest
import timm
import torch
from conftest import ROOT
from kaggle_tools import command, pictures, sets, shown

from kitlib.kaggle import bundle, rehearse
from kitlib.kaggle.notebook import Notebook

MODEL = "test_efficientnet.r160_in1k"
SETTINGS = {"model": MODEL, "size": 32, "batch_size": 12, "epochs": 2, "folds": 2, "lr": 3e-3}
STEPS = 2 * 2 * 4  # folds, epochs, and batches in half of 96 images
# Reports each optimizer step without kitlib's help, by the weights that it leaves.
WITNESS = """
import hashlib
from torch.optim.optimizer import register_optimizer_step_post_hook

def witness(optimizer, *arguments):
    print("STEP", hashlib.sha1(optimizer.param_groups[0]["params"][-1].detach().cpu().numpy()).hexdigest())

register_optimizer_step_post_hook(witness);
"""


def test_at_most_ten_lines_use_kitlib_and_each_is_marked():
    lines = [line for cell in Notebook(ROOT / "notebooks/own_loop.ipynb").code() for line in cell["source"].split("\n")]
    using = [line for line in lines if re.search(r"\bkit\b|\bsession\.\w", line)]
    assert using == [line for line in lines if line.endswith("# kitlib")]
    assert 0 < len(using) <= 10


@pytest.fixture(scope="module")
def melanoma(tmp_path_factory, shared):
    """The bundled notebook, the competition and the weights, as Kaggle would hold them."""
    folder = tmp_path_factory.mktemp("melanoma")
    competitions.siim_isic(shared, folder / "siim")
    torch.manual_seed(0)
    torch.save(timm.create_model(MODEL).state_dict(), folder / f"{MODEL}.pth")
    command(bundle, "own_loop", "--out", folder, *sets(**SETTINGS))
    notebook = Notebook(folder / "own_loop")
    notebook.code()[1]["source"] += WITNESS
    notebook.write(notebook.path)
    return folder


def rehearsed(folder, out, *options, weights=True):
    """The exit status, and the saved versions."""
    inputs = [f"--input=competitions/siim-isic={folder / 'siim'}"]
    inputs += [f"--input=models/timm/tiny/pytorch/default/1={folder / MODEL}.pth"] * weights
    return command(rehearse, folder / "own_loop", "--out", out, *inputs, *options), sorted(out.glob("session-*"))


def steps(version):
    return re.findall(r"STEP (\w+)", shown(version / "notebook.ipynb"))


@pytest.mark.slow
def test_two_folds_over_three_saved_versions_end_with_the_bytes_of_one(melanoma, tmp_path):
    code, (whole,) = rehearsed(melanoma, tmp_path / "whole")
    assert (code, len(set(steps(whole)))) == (0, STEPS)
    assert rehearsed(melanoma, tmp_path / "cut", "--set=session_steps=5", "--sessions=1")[0] == 0
    code, versions = rehearsed(melanoma, tmp_path / "cut", "--set=session_steps=5", "--set=resume=require")  # as relay
    assert (code, [len(steps(version)) for version in versions]) == (0, [5, 3 + 5, 3])
    assert [step for version in versions for step in steps(version)] == steps(whole)
    for name in ("submission.csv", "first/fold0/best.pt", "first/fold1/best.pt"):
        assert (versions[-1] / "output" / name).read_bytes() == (whole / "output" / name).read_bytes(), name

    for version in versions:
        assert "FAILED" not in shown(version / "notebook.ipynb")
    for paused in versions[:-1]:
        assert "Add Input > Your Work" in shown(paused / "notebook.ipynb")
        assert not (paused / "output/submission.csv").exists()
    submission = pd.read_csv(whole / "output/submission.csv")
    assert list(submission.columns) == ["image_name", "target"]
    assert list(submission["image_name"]) == list(pd.read_csv(melanoma / "siim/test.csv")["image_name"])


@pytest.mark.slow
def test_without_the_pretrained_weights_it_stops_before_the_first_step(melanoma, tmp_path):
    code, (version,) = rehearsed(melanoma, tmp_path, weights=False)
    assert (code, steps(version)) == (1, [])
    assert f"No input holds {MODEL}.pth" in shown(version / "notebook.ipynb")


@pytest.mark.slow
@pytest.mark.long
def test_it_runs_as_it_stands_with_nothing_attached(tmp_path):
    command(bundle, "own_loop", "--out", tmp_path)
    assert command(rehearse, tmp_path / "own_loop", "--out", tmp_path, "--hours=1", *sets(folds=1, epochs=3)) == 0
    version = tmp_path / "session-1"
    text = shown(version / "notebook.ipynb")
    assert "PRACTISING on scikit-learn's digits, at 32 pixels and from scratch" in text
    assert float(re.search(r"mean best score of ([\d.]+\d)", text)[1]) > 0.4
    assert pictures(version / "notebook.ipynb") == 2
    assert len(pd.read_csv(version / "output/submission.csv")) == 297
    assert json.loads((version / "output/practice/fold0/kitlib-status.json").read_text())["state"] == "finished"
