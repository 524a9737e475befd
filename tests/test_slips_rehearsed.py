"""The slips that used to cost a whole session, one after another, in real kernels of two notebooks that take turns."""

import json

import pytest
from kaggle_tools import command, sets, shown, write_notebook
from runs import results, settings, write_flowers
from test_slips import MODEL_BYTES, WIDE_MODEL

import kitlib as kit
from kitlib.kaggle import bundle, rehearse
from kitlib.runs.quota import GIB

pytestmark = pytest.mark.slow

SHARED = {"pretrained": False, "size": 32, "epochs": 2, "batch_size": 64, "folds": 5, "ema": 0.99, "storage": "raw"}
CELLS = [
    "import kitlib as kit",
    f"config = kit.Config(name='first', {', '.join(f'{name}={value!r}' for name, value in SHARED.items())})",
    f"%%recipe{WIDE_MODEL}",
    "run = kit.train(config)",
    "print(run.oof.nonsense)",
    "this is no Python",
    "import sys; sys.exit(1)",
    "print('THE', 'LAST CELL RAN')",
]
# A fold keeps 7 models with EMA, and Kaggle's 20 GiB hold 27 ConvNeXt-Ls.
CAP = {"output_gb": 27 * MODEL_BYTES / GIB, "save_minutes": 0}


def test_an_unreadable_image_a_failing_cell_a_second_name_and_the_cap_lose_nothing(shared, tmp_path):
    data = write_flowers(shared, tmp_path / "data")
    for broken in ("train/040.png", "test/045.png"):
        (data / broken).write_bytes(b"")
    command(bundle, write_notebook(tmp_path / "mine.ipynb", *CELLS), "--out", tmp_path)
    outputs = []

    def save_a_version(*options, **changes):
        """Each notebook has the other's last output attached, and by rehearse's rule its own older one too."""
        out = tmp_path / ("original", "copy")[len(outputs) % 2]
        inputs = [
            f"--input=competitions/flowers={data}",
            *(f"--input=notebooks/you/other={last}" for last in outputs[-1:]),
        ]
        command(
            rehearse, tmp_path / "mine", "--out", out, "--sessions=1", *inputs, *options, *sets(device="cpu", **changes)
        )
        session = max(out.glob("session-*"))
        outputs.append(session / "output")
        return shown(session / "notebook.ipynb")

    def status(name):
        return json.loads((outputs[-1] / name / "status.json").read_text())

    log = save_a_version()
    assert "040.png" in log and 'missing="skip"' in log and status("first")["state"] == "failed"
    assert log.count("THIS CELL FAILED") == 3 and "THE LAST CELL RAN" in log

    log = save_a_version(missing="skip", session_steps=3)
    assert (status("first")["state"], status("first")["step"]) == ("paused", 3)
    assert "nonsense" in log and "THE LAST CELL RAN" in log
    promised = log.split('must show "')[1].split('"')[0]

    save_a_version(missing="skip", name="second", session_steps=1, ema=0.0, folds=1, **CAP)
    assert (status("first")["step"], status("second")["step"]) == (3, 1)

    log = save_a_version(missing="skip", **CAP)
    assert promised in log and "is given up" in log and "045" in log
    assert (status("first")["state"], status("second")["step"]) == ("finished", 1)
    whole = kit.train(settings(data, tmp_path / "whole/run", WIDE_MODEL, missing="skip", **SHARED))
    assert results(outputs[-1] / "first") == results(whole.folder) and len(results(whole.folder)) == 12
    assert (outputs[-1] / "submission.csv").read_bytes() == (whole.folder / "submission.csv").read_bytes()
