"""Which classes a table's cells make, and in which order."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kitlib as kit
from kitlib.cli import main
from kitlib.data.schema import Schema
from kitlib.training.experiment import read_data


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


def labels_of(data):
    return [data.schema.classes[at] for at in data.targets]


def test_spellings_of_a_class_are_one_class_in_its_commonest_spelling(tmp_path):
    data = read(tmp_path, ["CAT", "cat", "cat ", "Sea  lion", "Sea lion", "Sea lion", "sea\xa0lion"])
    assert labels_of(data) == ["cat"] * 3 + ["Sea lion"] * 4
    assert data.schema.task == "binary" and not data.problems


@pytest.mark.parametrize("sample", [{"id": ["t"], "label": "Cat"}, {"id": ["t"], "Cat": 0.5, "dog": 0.5}])
def test_the_sample_decides_the_spelling(tmp_path, sample):
    assert read(tmp_path, ["cat", "cat", "dog"], sample).schema.classes == ["Cat", "dog"]


def test_spellings_are_one_in_lists_heads_and_folders(tmp_path):
    lists = read(tmp_path, ["rust", "scab", "Scab rust", "scab"])
    assert lists.schema.classes == ["rust", "scab"] and lists.targets.tolist() == [[1, 0], [0, 1], [1, 1], [0, 1]]
    heads = read(tmp_path, {"a": ["x", "X", "y", "x"], "b": ["u", "N/A", "v", "V"]}, target=["a", "b"])
    assert heads.targets.tolist() == [[0, 0], [0, -1], [1, 1], [0, 1]]
    for name in "cat/1", "cat/2", "Cat/3", "NA/4":
        (path := tmp_path / "folders" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(path)
    assert sorted(labels_of(kit.read(tmp_path / "folders"))) == ["NA", "cat", "cat", "cat"]


def test_an_alphabet_in_both_cases_is_asked_about(tmp_path):
    with pytest.raises(kit.UserError, match=r"classes=\['A', 'B', 'C', 'a', 'b', 'c'\]"):
        read(tmp_path, list("aAbBcC"))
    assert labels_of(read(tmp_path, list("aAbBcC"), classes=list("ABCabc"))) == list("aAbBcC")
    assert labels_of(read(tmp_path, list("aAbBcC"), classes=list("abc"))) == list("aabbcc")


@pytest.mark.parametrize("mark", ["N/A", "n/a", "NA", "#N/A", "NaN", "NULL", "<NA>", "?", "-"])
@pytest.mark.parametrize("labels", [["cat", "none"], ["0", "1"], ["a|b", "a"]])
def test_a_mark_for_no_label_is_no_class(tmp_path, mark, labels):
    columns = {"id": ["NA", "None", "p"], "label": [*labels, mark]}
    with pytest.raises(kit.UserError, match=r"1 of 3 ids have no value for label \(first: p, row 4\)"):
        read(tmp_path, columns)
    data = read(tmp_path, columns, missing="skip")
    assert data.ids.tolist() == ["NA", "None"] and len(data.schema.classes) == 2


def test_such_a_mark_is_a_class_where_something_says_so(tmp_path):
    assert labels_of(read(tmp_path, ["+", "-"])) == ["+", "-"]
    assert labels_of(read(tmp_path, ["EU", "NA"], classes=["EU", "NA"])) == ["EU", "NA"]
    assert labels_of(read(tmp_path, ["EU", "NA"], {"id": ["t"], "EU": 0.5, "NA": 0.5})) == ["EU", "NA"]


def test_an_image_with_two_classes_is_asked_about(tmp_path):
    columns = {"id": ["p", "p", "q", "r"], "label": ["cat", "dog", "cat", "bird"]}
    with pytest.raises(kit.UserError, match=r'(?s)first: p, row 3.*task="multilabel"'):
        read(tmp_path, columns)
    assert read(tmp_path, columns, task="multilabel").targets.tolist() == [[0, 1, 1], [0, 1, 0], [1, 0, 0]]
    assert len(read(tmp_path, columns, task="multiclass")) == 4


def organs(column):
    rows = [(f"p{at}", organ, "10 2 18 2" if at % 2 else "") for at in range(4) for organ in ("liver", "colon")]
    rows[0] = "p0", "Liver", "10 2 18 2"
    return pd.DataFrame(rows, columns=["id", column, "segmentation"]).to_dict("list")


@pytest.mark.parametrize("column", ["class", "organ"])
def test_run_lengths_are_the_target_whatever_the_sample_calls_them(tmp_path, column):
    data = read(tmp_path, organs(column), {"id": "t", column: ["liver", "colon"], "predicted": "1 1"})
    assert (data.schema.task, data.schema.classes) == ("segmentation", ["colon", "liver"])
    assert data.present.tolist() == [[False, True], [True, True], [False, False], [True, True]]


def test_a_column_that_may_hold_the_classes_of_masks_is_asked_about(tmp_path):
    with pytest.raises(kit.UserError, match=r'(?s)a row for each organ.*mask_classes="each"'):
        read(tmp_path, organs("organ"))
    assert read(tmp_path, organs("organ"), mask_classes="each").schema.classes == ["colon", "liver"]
    assert read(tmp_path, organs("organ"), mask_classes="one").schema.classes == ["segmentation"]


def test_a_run_keeps_the_classes_that_it_stored_until_the_labels_change(tmp_path):
    labels = ["cat", "Cat", "N/A", "caf\xe9", "cafe\u0301"]
    stored = Schema("multiclass", "id", ["label"], labels[::-1])
    read(tmp_path, labels, missing="skip")
    data = read_data(kit.Config(data=tmp_path), stored)
    assert labels_of(data) == labels and data.schema.classes == stored.classes
    read(tmp_path, [*labels, "dog"], missing="skip")
    assert labels_of(read_data(kit.Config(data=tmp_path), stored)) == [*labels, "dog"]


def test_the_command_line_exports_arrays(tmp_path):
    (root := tmp_path / "data").mkdir()
    read(root, ["cat", "dog"])
    values = np.arange(64, dtype=np.uint16).reshape(8, 8) * 1000
    for name in "p0", "p1":
        Image.fromarray(values).save(root / "train" / f"{name}.png")
    main(["export", str(root), "--size", "8", "--out", str(tmp_path / "small"), "--format", "npy"])
    assert np.array_equal(np.load(tmp_path / "small/dog/p1.npy").squeeze(), values)
