"""The second week in real kernels: three saved versions of one starter, a blend, and the inference notebook."""

import json

import pandas as pd
import pytest
from kaggle_tools import command, pictures, sets, shown
from runs import write_flowers

from kitlib.kaggle import bundle, rehearse
from kitlib.kaggle.notebook import Notebook

pytestmark = pytest.mark.slow

SMALL = {"model": "test_resnet", "pretrained": False, "size": 32, "batch_size": 8, "epochs": 3, "folds": 2}
LOOKING = ("kit.doctor(", "kit.plots.samples(", "kit.plots.balance(", "kit.plots.mistakes(")
NAMES = ["first", "first-exp2", "first-exp3"]


def test_three_versions_are_compared_and_blended_and_inference_repeats_the_blend(shared, tmp_path):
    data, out = write_flowers(shared, tmp_path / "data"), tmp_path / "rehearsal"
    command(bundle, "gpu_starter", "inference", "--out", tmp_path)
    starter = Notebook(tmp_path / "gpu_starter")
    starter.cells[:] = [cell for cell in starter.cells if not any(call in cell["source"] for call in LOOKING)]

    def save_a_version(notebook, *options):
        """Of the earlier versions, only the last one's output is attached."""
        notebook.write(tmp_path / "next.ipynb")
        attached = f"--input=competitions/flowers={data}"
        assert command(rehearse, tmp_path / "next.ipynb", "--out", out, "--sessions=1", attached, *options) == 0
        return max(out.glob("session-*"))

    save_a_version(starter, *sets(**SMALL))
    second = save_a_version(starter, *sets(**SMALL | {"model": "test_efficientnet"}))
    assert "new experiment, 'first-exp2'" in shown(second / "notebook.ipynb")

    (recipe,) = (cell for cell in starter.code() if cell["source"].startswith("%%recipe"))
    recipe["source"] = recipe["source"].replace("brightness=0.2)", "brightness=0.2, rotate=30)")
    starter.cells.append(starter.cells[-1] | {"id": "blend", "source": "kit.blend()"})
    third = save_a_version(starter, *sets(**SMALL))
    log = shown(third / "notebook.ipynb")
    assert "new experiment, 'first-exp3'" in log and "recipe.augment" in log
    assert pictures(third / "notebook.ipynb") == 3  # this run's curves and confusion, and the curves of all three
    blend = json.loads((third / "output/blend.json").read_text())
    assert sorted(run["name"] for run in blend["runs"]) == NAMES
    blended = pd.read_csv(third / "output/submission.csv")

    scored = save_a_version(Notebook(tmp_path / "inference"), "--scoring")
    assert "is from the" in shown(scored / "notebook.ipynb") and "Predicting" in shown(scored / "notebook.ipynb")
    pd.testing.assert_frame_equal(pd.read_csv(scored / "output/submission.csv"), blended, check_exact=True)
