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
from PIL import Image

from kitlib.kaggle import bundle, rehearse
from kitlib.kaggle.notebook import Notebook

MODEL = "test_efficientnet.r160_in1k"
SETTINGS = {"model": MODEL, "size": 32, "batch_size": 12, "epochs": 2, "folds": 2, "lr": 3e-3}
RUNS = ("first-run", "first-exp2-run")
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
    *cells, _optional = Notebook(ROOT / "notebooks/own_loop.ipynb").code()
    lines = [line for cell in cells for line in cell["source"].split("\n")]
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
    for name in ("submission.csv", "first/fold0/model.pt", "first/fold1/model.pt"):
        assert (versions[-1] / "output" / name).read_bytes() == (whole / "output" / name).read_bytes(), name

    for version in versions:
        assert "FAILED" not in shown(version / "notebook.ipynb")
    for paused in versions[:-1]:
        assert "Add Input > Your Work" in shown(paused / "notebook.ipynb")
        assert not (paused / "output/submission.csv").exists()
    submission = pd.read_csv(whole / "output/submission.csv")
    assert list(submission.columns) == ["image_name", "target"]
    assert list(submission["image_name"]) == list(pd.read_csv(melanoma / "siim/sample_submission.csv")["image_name"])


@pytest.mark.slow
def test_after_a_pause_a_finish_and_another_rate_the_output_holds_two_experiments(melanoma, tmp_path):
    code, versions = rehearsed(melanoma, tmp_path, "--set=session_steps=7", "--set=folds=1", "--set=meta=None")
    assert (code, [len(steps(version)) for version in versions]) == (0, [7, 5])
    first = versions[-1] / "output"
    changed = ["--set=lr=0.01", "--set=folds=1", "--set=meta=None", f"--input=last={first}"]
    code, (version,) = rehearsed(melanoma, tmp_path / "changed", *changed)
    second, text = version / "output", shown(version / "notebook.ipynb")
    assert (code, len(steps(version))) == (0, 12) and "lr was 0.003, and is now 0.01" in text
    for name in ("first/fold0/model.pt", "first/predictions.csv"):
        assert (second / name).read_bytes() == (first / name).read_bytes()
    assert (second / "first-exp2/predictions.csv").read_bytes() != (first / "first/predictions.csv").read_bytes()
    assert "was not entered" not in text and "FAILED" not in text
    scores = {name: json.loads((second / name / "status.json").read_text())["score"] for name in RUNS}
    own = [json.loads((second / name.removesuffix("-run") / "fold0/result.json").read_text())["score"] for name in RUNS]
    assert list(scores.values()) == pytest.approx(own, abs=0.02)  # stored probabilities are rounded
    assert (second / "submission.csv").read_bytes() == (
        second / max(RUNS, key=scores.get) / "submission.csv"
    ).read_bytes()
    assert re.search(r"first +AUC .* 0\.003\nfirst-exp2 +AUC .* 0\.010", text)
    assert re.search(r"Fold 0, epoch 2: loss \d", text)


def run_cells(folder, **changes):
    """The notebook's code in this process, on a few small images. Returns its variables."""
    rows = pd.DataFrame({"image_name": list("abcdefghijkl"), "target": [0, 1] * 6, "age": range(12)})
    rows.to_csv(folder / "train.csv", index=False)
    for name, target in zip(rows["image_name"], rows["target"], strict=True):
        Image.new("RGB", (32, 32), (200 * target, 50, 50)).save(folder / f"{name}.png")
    own = {"data": folder, "picture": "{id}.png", "meta": "age", "group": None, "pretrained": False}
    variables = {}
    for cell in Notebook(ROOT / "notebooks/own_loop.ipynb").code():
        exec(cell["source"].replace("num_workers=2", "num_workers=0").replace("plt.show()", "plt.close()"), variables)
        if cell["source"].startswith("settings = "):
            variables["settings"] |= SETTINGS | own | {"batch_size": 3, "epochs": 1} | changes
    return variables


def test_without_test_data_it_trains_and_a_changed_setting_starts_the_next_experiment(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_cells(tmp_path, meta=None)
    table = run_cells(tmp_path, meta=None, folds=3)["table"]
    assert table["finished_folds"].to_dict() == {"first": 2, "first-exp2": 3}
    said = capsys.readouterr().out
    assert "makes no submission" in said and "was not entered" not in said, said
    assert not (tmp_path / "submission.csv").exists()


@pytest.mark.parametrize(
    ("changes", "told"),
    [({"target": "label"}, "setting target"), ({"meta": ["sex"]}, "setting meta"), ({"batch_size": 64}, "batch_size")],
)
def test_a_wrong_setting_is_named(changes, told, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=told):
        run_cells(tmp_path, **changes)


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
    assert float(re.search(r"mean accuracy of ([\d.]+\d)", text)[1]) > 0.4
    assert pictures(version / "notebook.ipynb") == 2
    assert len(pd.read_csv(version / "output/submission.csv")) == 297
    assert json.loads((version / "output/practice/fold0/kitlib-status.json").read_text())["state"] == "finished"
