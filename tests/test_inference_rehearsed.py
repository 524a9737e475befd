"""The inference notebook in a real kernel, scored on a hidden set that is a hundred times the public one."""

import json
import shutil

import pandas as pd
import pytest
from kaggle_tools import command, shown
from PIL import Image
from runs import PLAIN_MODEL, settings, write_competition

import kitlib as kit
from kitlib.kaggle import bundle, rehearse
from kitlib.kaggle.notebook import Notebook

pytestmark = pytest.mark.slow

# In the kernel a forward pass takes three minutes by the clock, so that the limit is met alike on any machine.
COSTLY = """
import os

def forward(model, batch):
    os.environ["PASSES"] = str(int(os.environ.get("PASSES", 0)) + 1)
    return model(batch.images)
"""
CLOCK = """
import os, time
from kitlib.session.clock import Clock

Clock.now = staticmethod(lambda began=time.time(): began + 180 * int(os.environ.get("PASSES", 0)))
"""


def test_it_ends_in_time_with_a_whole_submission_and_with_enough_time_gives_the_blends_own(
    shared, tmp_path, monkeypatch
):
    monkeypatch.setenv("PASSES", "0")
    monkeypatch.chdir(tmp_path)
    files = sorted((shared / "flowers").glob("[dst]*/*.jpg"), key=lambda file: file.name)[:360]
    images = [Image.open(file).resize((56, 44)) for file in files]
    labels = [file.parent.name for file in files]
    data = write_competition(tmp_path / "flowers", images[:63], labels[:63], tests=3)
    (data / "sample_submission.csv").unlink()  # so that the file holds probabilities
    output = tmp_path / "output"
    given = {"tta": 2, "fold_seed": 0, "metric": "log_loss"}
    runs = [kit.train(settings(data, output / f"seed{at}", PLAIN_MODEL + COSTLY, seed=at, **given)) for at in (0, 1)]
    blend = kit.blend(runs, save=output / "blend.json")
    saved = json.loads(blend.path.read_text())  # models this small need not gain from each other
    blend.path.write_text(json.dumps(saved | {"runs": [part | {"weight": 0.5} for part in saved["runs"]]}))
    shutil.rmtree(data)
    write_competition(data, images, labels, tests=300)
    (data / "sample_submission.csv").unlink()
    expected = kit.predict(blend.path)
    monkeypatch.setenv("PASSES", "0")

    command(bundle, "inference", "--out", tmp_path)
    notebook = Notebook(tmp_path / "inference")
    at = next(at for at, cell in enumerate(notebook.cells) if "kit.predict(" in cell["source"])
    notebook.cells.insert(at, notebook.cells[at] | {"id": "clock", "source": CLOCK})
    notebook.cells.append(
        notebook.cells[at] | {"id": "hours", "source": "print('Hours:', int(os.environ['PASSES']) / 20)"}
    )
    notebook.write(tmp_path / "scored.ipynb")

    def scored(name, *options):
        inputs = f"--input=competitions/flowers={data}", f"--input=notebooks/you/trained={output}"
        assert command(rehearse, tmp_path / "scored.ipynb", "--out", name, "--scoring", *inputs, *options) == 0
        log = shown(tmp_path / name / "session-1/notebook.ipynb")
        written = pd.read_csv(tmp_path / name / "session-1/output/submission.csv", dtype={"id": str})
        return written, log, float(log.rpartition("Hours:")[2])

    whole, log, hours = scored("enough", "--hours=20")
    pd.testing.assert_frame_equal(whole, expected, check_exact=True)
    assert hours > 15 and "To end in time" not in log

    written, log, hours = scored("limited")  # the notebook's own 9 hours
    assert 6 < hours < 9 and "To end in time" in log and "time is over" not in log
    assert written["id"].equals(expected["id"]) and written.iloc[:, -1].nunique() == 300
