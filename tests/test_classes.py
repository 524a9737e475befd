"""Which classes a table's cells make, and in which order."""

import pandas as pd
import pytest
from PIL import Image

import kitlib as kit


def read(root, columns, sample=None, **settings):
    table = pd.DataFrame(columns if isinstance(columns, dict) else {"label": columns})
    if "id" not in table:
        table.insert(0, "id", [f"p{at}" for at in range(len(table))])
    (root / "train").mkdir(exist_ok=True)
    for at, name in enumerate(table["id"]):
        Image.new("L", (8, 8), at).save(root / "train" / f"{name}.png")
    table.to_csv(root / "train.csv", index=False)
    if sample:
        pd.DataFrame(sample).to_csv(root / "sample_submission.csv", index=False)
    return kit.read(root, **settings)


@pytest.mark.parametrize(
    ("labels", "classes", "task", "found", "targets"),
    [
        (["cancer", "normal"], ["normal", "cancer"], "binary", ["normal", "cancer"], [1, 0]),
        (["High", "Low"], ["low", "mid", "high"], "multiclass", ["Low", "mid", "High"], [2, 0]),
        ([10, 500, 90], [500, 90, 10], "multiclass", ["500", "90", "10"], [2, 0, 1]),
        (["a b", "a", "b"], ["b", "a b", "a"], "multiclass", ["b", "a b", "a"], [1, 2, 0]),
        (["a b", "a"], ["b", "a"], "multilabel", ["b", "a"], [[1, 1], [0, 1]]),
        ({"a": [1, 0], "b": [1, 1]}, ["b", "a"], "multilabel", ["b", "a"], [[1, 1], [1, 0]]),
    ],
)
def test_given_classes_keep_their_order(tmp_path, labels, classes, task, found, targets):
    data = read(tmp_path, labels, classes=classes, target=list(labels) if isinstance(labels, dict) else None)
    assert (data.schema.task, data.schema.classes, data.targets.tolist()) == (task, found, targets)


def test_given_classes_order_every_head(tmp_path):
    columns = {"left": ["severe", "mild", "normal"], "right": ["normal", "mild", "mild"]}
    data = read(tmp_path, columns, target=list(columns), classes=["normal", "mild", "severe"])
    assert data.targets.tolist() == [[2, 0], [1, 1], [0, 1]]


def test_a_label_outside_the_given_classes_is_named(tmp_path):
    with pytest.raises(kit.UserError, match="label holds bird, and `classes` has only cat, dog"):
        read(tmp_path, ["cat", "dog", "bird"], classes=["cat", "dog"])


@pytest.mark.parametrize("classes", ["cat", ["cat"], ["cat", "cat"], {"cat", "dog"}, ["cat", None], 5])
def test_classes_are_a_list_of_different_names(classes):
    with pytest.raises(kit.UserError, match="two or more different classes"):
        kit.Config(classes=classes)
