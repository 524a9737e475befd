"""Each kind of label through folds, mixup, balance and flipped views, to a submission that is right."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from runs import PLAIN_MODEL, results, settings
from test_label_kinds import NAN, ROWS, SHADES, lay

import kitlib as kit

pytestmark = [pytest.mark.slow, pytest.mark.long]

SHADE = ROWS % 3
LIT = np.where(ROWS % 4, SHADE // 2, -1)
# The training columns, the sample's row, settings, and the answers for an image of each kind.
CASES = {
    "soft binary": (
        {"pseudo": np.array([0.1, 0.3, 0.9])[SHADE]},
        {"pseudo": 0.5},
        {"metric": "kl"},
        [[0], [0], [1]],
    ),
    "votes": (
        {name: np.where(at == SHADE, 8 + ROWS % 4, 1) for at, name in enumerate(SHADES)},
        dict.fromkeys(SHADES, 0.333),
        {"metric": "kl"},
        np.eye(3).tolist(),
    ),
    "heads": (
        {"shade": np.array(SHADES)[SHADE], "lit": LIT},
        {"shade": "dark", "lit": 0},
        {"metric": "f1"},
        [["dark", 0], ["grey", 0], ["light", 1]],
    ),
    "gaps": (
        {"dark": np.where(ROWS % 5, SHADE == 0, NAN), "lit": LIT},
        {"dark": 0, "lit": 0},
        {"metric": "f2_micro"},
        [[1, 0], [0, 0], [0, 1]],
    ),
}


def with_test(root, sample_row):
    """In colours, since mixup would make a grey image of a dark and a light one."""
    (root / "test").mkdir()
    for file in [*root.glob("train/*"), *(root / "test" / f"t{at}.png" for at in range(3))]:
        Image.new("RGB", (8, 8), ("red", "green", "blue")[int(file.stem[1:]) % 3]).save(file)
    pd.DataFrame({"id": ["t0", "t1", "t2"], **sample_row}).to_csv(root / "sample_submission.csv", index=False)
    return root


def answers(run):
    return pd.read_csv(run.folder / "submission.csv").iloc[:, 1:].round().to_numpy().tolist()


@pytest.mark.parametrize("balance", ["weights", "sampling"])
@pytest.mark.parametrize(("columns", "sample_row", "given", "expected"), CASES.values(), ids=CASES)
def test_the_submission_is_right_also_after_a_pause(tmp_path, columns, sample_row, given, expected, balance):
    data, text = with_test(lay(tmp_path / "data", None, **columns), sample_row), PLAIN_MODEL + "augment = None"
    given = given | {"mixup": 0.2, "cutmix": 1.0, "balance": balance, "tta": 4, "epochs": 8}
    run = kit.train(settings(data, tmp_path / "whole", text, **given))
    assert answers(run) == expected and len(run.oof) == len(ROWS)
    assert kit.train(settings(data, tmp_path / "cut", text, session_steps=31, **given)).state == "paused"
    kit.resume(tmp_path / "cut")
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


def test_a_runs_predictions_serve_as_pseudo_labels_beside_hard_ones(tmp_path):
    data = with_test(lay(tmp_path / "data", None, y=np.array(["no", "no", "yes"])[SHADE]), {"y": 0.5})
    text = PLAIN_MODEL + "augment = None"
    first = kit.train(settings(data, tmp_path / "first", text, epochs=8))
    extra = shutil.copytree(data / "test", tmp_path / "extra" / "train").parent
    shutil.copy(first.folder / "submission.csv", extra / "train.csv")
    second = kit.train(settings(data, tmp_path / "second", text, epochs=8, external=extra, mixup=0.2))
    assert second.schema.classes == ["no", "yes"] and len(second.oof) == len(ROWS)
    assert answers(second) == [[0], [0], [1]]
