"""The overnight notebook in real kernels, on real images."""

import filecmp

import competitions
import pandas as pd
import pytest
from kaggle_tools import command, sets, shown

import kitlib as kit
from kitlib.kaggle import bundle, rehearse
from kitlib.kaggle.notebook import Notebook

pytestmark = pytest.mark.slow

SETTINGS = dict(model="test_resnet", pretrained=False, size=32, batch_size=16, folds=2, workers=0)
# Small models, one epoch each, and an idea that raises in place of three sound ones.
EDITS = {
    "hours / 16": "1e-6",
    "vit_small_patch14_dinov2.lvd142m": "test_efficientnet",
    "augment = kit.Augment.strong()": "def forward(model, batch): return 1 / 0",
    '    dict(name="larger", size=config.size * 3 // 2),\n': "",
    '    dict(name="plain"),\n': "",
}


def test_three_saved_versions_survive_a_failed_idea_and_inference_repeats_their_submission(shared, tmp_path):
    data = competitions.siim_isic(shared, tmp_path / "siim").root
    command(bundle, "overnight", "--out", tmp_path, *sets(**SETTINGS))
    command(bundle, "inference", "--out", tmp_path)
    notebook = Notebook(tmp_path / "overnight")
    for old, new in EDITS.items():
        (cell,) = (cell for cell in notebook.code() if old in cell["source"])
        cell["source"] = cell["source"].replace(old, new)
    notebook.write(notebook.path)

    def session(name, number, *options):
        out = tmp_path / "rehearsal"
        command(rehearse, tmp_path / name, "--out", out, "--sessions=1", f"--input=competitions/siim={data}", *options)
        said = shown(out / f"session-{number}/notebook.ipynb")
        assert "THIS CELL FAILED" not in said and (out / f"session-{number}/output").is_dir(), said
        return out / f"session-{number}/output", said

    first, said = session("overnight", 1, *sets(session_steps=1))
    assert "The sweep is paused" in said
    best = kit.compare(first)["name"][0]
    assert best.startswith("probe") and filecmp.cmp(first / "submission.csv", first / best / "submission.csv", False)

    _, said = session("overnight", 2, *sets(session_steps=5))
    assert "The experiment 'strong' failed" in said and "The sweep is paused" in said

    last, said = session("overnight", 3)
    assert "The sweep is paused" not in said
    states = kit.compare(last).set_index("name")["state"]
    assert set(states[states == "finished"].index) == {"probe", "probe-large", "flip", "dino"}
    assert all(len(pd.read_csv(last / name / "history.csv")) == 2 for name in ("flip", "dino"))  # each fold once
    assert len(list(last.glob("kitlib-cache/*/images.bin"))) == 1 and (last / "blend.json").is_file()

    again, _ = session("inference", 4, "--scoring")
    pd.testing.assert_frame_equal(*(pd.read_csv(output / "submission.csv") for output in (last, again)), atol=1e-5)
