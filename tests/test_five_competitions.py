"""Each competition, from its files as Kaggle ships them to a scored submission, by changing only the settings."""

import contextlib
import sys
from pathlib import Path

import competitions
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

pytestmark = pytest.mark.slow
QUICK = {"model": "resnet18.a1_in1k", "size": 64, "batch_size": 16, "epochs": 4, "folds": 1, "device": "cpu"}


def pixels(cell):
    mask, numbers = np.zeros(350 * 525, bool), list(map(int, cell.split()))
    for start, length in zip(numbers[::2], numbers[1::2], strict=True):
        assert 1 <= start <= start + length - 1 <= mask.size
        mask[start - 1 : start - 1 + length] = True
    return mask


def dice(truth, given):
    pairs = [(pixels(a), pixels(b)) for a, b in zip(truth.iloc[:, 1], given.iloc[:, 1], strict=True)]
    return np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) if (a | b).any() else 1 for a, b in pairs])


def auc(truth, given):
    return roc_auc_score(truth.iloc[:, 1:].astype(int).squeeze(), given.iloc[:, 1:].astype(float).squeeze())


def accuracy(truth, given):
    return (truth.iloc[:, 1] == given.iloc[:, 1]).mean()


@pytest.fixture
def run_starter(tmp_path, monkeypatch):
    """Runs the starter's cells in a new IPython shell, as an interactive session whose last output is attached."""
    import jupytext
    from IPython.core.interactiveshell import InteractiveShell

    import kitlib as kit
    from kitlib.api import kernel
    from kitlib.training import recipe

    root = tmp_path / "kaggle"
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(root))
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setattr("kitlib.training.doctor.UNIT", 0.05)
    monkeypatch.setattr(recipe, "_cell", None)
    cells = jupytext.read(Path(__file__).parent.parent / "notebooks" / "gpu_starter.ipynb").cells

    def run(**settings):
        (root / "input").mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            (root / "working").rename(root / "input" / "last-version")
        (root / "working").mkdir()
        shell = InteractiveShell.instance()
        shell.reset()
        kernel.install()
        for source in (cell.source for cell in cells if cell.cell_type == "code"):
            if "kit.Config(" in source:
                shell.user_ns["config"] = kit.Config(**settings)
            else:
                shell.run_cell(source).raise_error()
        return shell.user_ns["run"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", sys.modules["__main__"])
        yield run
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    ("layout", "changes", "score", "least"),
    [
        ("siim_isic", {}, auc, 0.8),
        ("siim_isic_external", {}, auc, 0.8),
        ("cdiscount", {"epochs": 3}, accuracy, 0.65),
        ("cdiscount", {"epochs": 3, "output_gb": 0.55}, accuracy, 0.65),  # room for checkpoints, and no cache
        ("clouds", {"size": (64, 96), "batch_size": 8}, dice, 0.6),
        ("ranzcr", {}, auc, 0.85),
    ],
)
def test_two_sessions_give_a_good_submission(layout, changes, score, least, shared, tmp_path, run_starter):
    competition = getattr(competitions, layout)(shared, tmp_path / "kaggle" / "input" / "competitions" / layout)
    settings = {**QUICK, **competition.settings, **changes}
    assert run_starter(**settings, session_steps=7).state == "paused"
    run = run_starter(**settings)
    assert (run.state, run.status["sessions"]) == ("finished", 2)
    given = pd.read_csv(run.folder.parent / "submission.csv", dtype=str, keep_default_na=False)
    assert list(given.columns) == list(competition.truth.columns)
    assert list(given.iloc[:, 0]) == list(competition.truth.iloc[:, 0])
    assert score(competition.truth, given) >= least
    if "output_gb" in changes:
        assert not list(run.folder.parent.glob("kitlib-cache/*/images.bin"))
    if layout == "siim_isic_external":
        assert len(pd.read_csv(competition.root / "train.csv").merge(run.oof["image_name"])) == len(run.oof)
