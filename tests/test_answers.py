"""Samples that want rankings, confidences, or a row for each target or head, and those that cannot be filled."""

import numpy as np
import pandas as pd
import pytest
import torch
from stand_ins import LAYOUTS
from test_tasks import score, task_for

import kitlib as kit
from kitlib.data.image_table import ImageTable
from kitlib.data.schema import Schema
from kitlib.data.tables import Sample
from kitlib.tasks import submission
from kitlib.tasks.kinds import fit_task, make_task

CHANCES = [[0.125, 0.5, 0.0625, 0.3125], [0.5, 0.125, 0.3125, 0.0625]]
TINY = {"model": "test_efficientnet", "pretrained": False, "size": 32, "folds": 1}


def filled(task, predictions, rows, questions=None, schema=None):
    """The cells after the first column, for the images a and b and a sample given as its rows."""
    schema = schema or Schema(task.name, "id", ["label"], task.classes, task.schema.separator)
    sample, ids = Sample("sample.csv", pd.DataFrame(rows[1:], columns=rows[0]), questions), pd.Series(["a", "b"])
    task = submission.task_for(task, schema, ids, sample)
    table = task.table(np.array(predictions, np.float32))
    table.insert(0, "id", ids)
    return submission.as_submitted(task, schema, table, sample).iloc[:, 1:].to_numpy().squeeze().tolist()


def showing(cell):
    return [["id", "answer"], ["a", cell], ["b", cell]]


@pytest.mark.parametrize(
    ("classes", "metric", "cell", "expected"),
    [
        ("wxyz", None, "w x y", ["x z w", "w y x"]),
        ("wxyz", None, "w w", ["x z", "w y"]),
        ("wxyz", None, "w x new_one", ["x z w", "w y x"]),
        ("wxyz", "map@3", "w", ["x z w", "w y x"]),
        ("wxyz", "map@2", "first second", ["x z", "w y"]),
        ("wxyz", "map@9", "", ["x z w y", "w y x z"]),
        ("wxyz", "map@2", "w x y", ["x z w", "w y x"]),
        (["a b", "c", "d e", "f"], None, "a_b c", ["c f", "a_b d_e"]),
        (["a b", "c", "d e", "f"], None, "d e", ["c", "a b"]),
        (["a b", "c", "d e", "f"], None, "not in training", ["c", "a b"]),
        ("1234", None, "137790 0.1", ["2 0.5", "1 0.5"]),
        ("wxyz", "map@3", "1.0 w", ["0.5 x", "0.5 w"]),
        ("wxyz", None, "w 0.9 x 0.1", ["x 0.5 z 0.3125", "w 0.5 y 0.3125"]),
    ],
)
def test_a_ranking_follows_the_sample_or_the_metric(classes, metric, cell, expected):
    assert filled(task_for("multiclass", classes, [0], metric=metric), CHANCES, showing(cell)) == expected


def test_numbers_for_classes_in_words_are_asked_about_unless_they_are_all_the_same():
    task, numbered = task_for("multiclass", "wxyz", [0]), [["id", "answer"], ["a", "0"], ["b", "3"]]
    task.schema.ordered = False
    assert filled(task, CHANCES, showing("0")) == ["x", "w"]
    with pytest.raises(kit.UserError, match="Which number is which class"):
        filled(task, CHANCES, numbered)
    task.schema.ordered = True  # as `classes` makes it
    assert filled(task, CHANCES, numbered) == [1, 0]
    with pytest.raises(kit.UserError, match="Which number is which class"):
        filled(task, CHANCES, [["id", "answer"], ["a", "1"], ["b", "2"]])


def test_two_classes_get_a_confidence_too():
    assert filled(task_for("binary", "xy", [0, 1]), [[0.25], [1]], showing("x 0.1")) == ["x 0.75", "y 1.0"]


def test_a_list_of_labels_is_no_ranking_and_takes_the_samples_separator():
    chances = [[0.75, 0.875, 0], [0, 0, 0.75]]
    assert filled(task_for("multilabel", "xyz", [[0] * 3], separator="|"), chances, showing("x y z")) == ["x y", "z"]
    task = task_for("multilabel", "xyz", [[0] * 3], separator=" ", metric="map@2")
    assert filled(task, [[0.25, 0.375, 0], [0.125, 0, 0.75]], showing("x")) == ["y x", "z x"]


def test_thousands_of_classes_are_ranked_and_scored_beyond_five():
    names, logits = [f"c{n}" for n in range(5000)], torch.zeros(2, 5000)
    logits[0, 10:20], logits[1, 19] = torch.arange(20, 10, -1), 30
    task = task_for("multiclass", names, [0], metric="map@8")
    assert task.record_width() == 16
    assert score(task, logits, [16, 19]) == pytest.approx((1 / 7 + 1) / 2)
    assert score(task, logits, [11, 11], np.array([0, 0])) == pytest.approx(1 / 3)
    chances = task.predictions(logits).numpy()
    assert filled(task, chances, showing(" ".join(names[:10])))[0] == " ".join(names[10:20])
    assert filled(task_for("multiclass", names, [0]), chances, showing("c1 0.1"))[1] == "c19 1.0"


@pytest.mark.parametrize(
    ("kind", "classes", "cell"),
    [
        ("multiclass", "0123", "3 1 0 0 1 1"),
        ("multiclass", "wxyz", "w 0.5 10 10 20 20"),
        ("multiclass", "0123", "[0, 1, 2, 3, 4]"),
        ("multiclass", "wxyz", "first second"),
        ("binary", "01", "1.0 0 0 50 50"),
        ("multilabel", "wxyz", "w 0.5 x 0.5"),
        ("regression", "y", "10 20"),
        ("segmentation", "y", "0 1.0 eNoLCAgIsAEABJkBdQ=="),
    ],
)
def test_a_form_that_cannot_be_filled_is_refused(kind, classes, cell):
    targets = {"multilabel": [[0] * 4], "regression": [[0]], "segmentation": None}.get(kind, [0, 1])
    task = task_for(kind, classes, targets)
    with pytest.raises(kit.UserError, match=r"has cells such as .*\n.*kit.Competition"):
        filled(task, np.concatenate([task.blank()] * 2), showing(cell))


def test_the_default_metric_of_a_new_run_follows_a_ranked_sample(tmp_path):
    def metric(cell, given=None, **schema):
        (tmp_path / "s.csv").write_text(f"id,label\na,{cell}\n")
        schema = Schema("multiclass", "id", ["label"], list("wxyz"), **schema)
        data = ImageTable(pd.DataFrame({"id": ["a"]}), None, schema, np.array([0]), sample=tmp_path / "s.csv")
        return fit_task(data, np.array([0]), kit.Config(metric=given))["metric"]

    assert metric("w x y") == "map@3"
    assert metric("w x y", "f1") == "f1"
    assert metric("w") == metric("w 0.1") == metric("w x y", photographs=True) == "accuracy"


def test_a_row_says_its_target_by_its_id_a_column_or_the_test_table():
    task, values = task_for("regression", ["dry_g", "g"], [[0, 0]]), [[1, 2], [3, 4]]
    assert filled(task, values, [["id", "y"], ["b__dry_g", "0"], ["a__g", "0"]]) == [3, 2]
    rows = [["id", "what", "y"], ["b", "g", "0"], ["b", "dry_g", "0"]]
    assert filled(task, values, rows) == [["g", 4], ["dry_g", 3]]
    questions = pd.DataFrame({"image": ["a", "b"], "target": ["g", "dry_g"]}, ["7", "8"])
    assert filled(task, values, [["n", "y"], ["8", "0"], ["7", "0"]], questions) == [3, 2]


def test_heads_fill_rows_or_columns():
    heads = {"left_l1": ["Moderate", "Normal/Mild", "Severe"], "l1": ["Moderate", "Normal/Mild"]}
    flat = [f"{head}_{name}" for head, names in heads.items() for name in names]
    schema, config = Schema("multihead", "id", list(heads), flat, heads=list(heads.values())), kit.Config()
    schema.ordered = True
    data = ImageTable(pd.DataFrame({"id": ["a"]}), None, schema, np.array([[0, 0]]))
    task = make_task(schema, config, fit_task(data, np.array([0]), config))

    def cells(*rows):
        return filled(task, [[0.5, 0.125, 0.375, 0.25, 0.75], [0, 0, 1, 1, 0]], rows, schema=schema)

    assert cells(["row", "y"], ["b_left_l1", ""], ["a_l1", ""]) == ["Severe", "Normal/Mild"]
    assert cells(["id", "l1", "left_l1"], ["b", "", ""]) == ["Moderate", "Severe"]
    assert cells(["id", "l1", "left_l1"], ["a", "0.5", ""]) == [0.75, "Moderate"]
    assert cells(["id", *flat[::-1]], ["a", *"00000"]) == [0.75, 0.25, 0.375, 0.125, 0.5]
    by_class = cells(["row", "normal_mild", "moderate", "severe"], ["a_l1", *"000"], ["a_left_l1", *"000"])
    assert by_class == [[0.75, 0.25, 0], [0.125, 0.5, 0.375]]
    with pytest.raises(kit.UserError, match="the run predicts left_l1, l1"):
        cells(["id", "y"], ["a", "0"])


def test_a_metric_with_a_third_parameter_gets_each_groups_first_row():
    seen, table = [], pd.DataFrame({"site": list("pqr")}, [7, 8, 9])
    task = task_for("binary", "ab", [0, 1], own=lambda targets, predictions, rows: seen.append(rows) or 0)
    score(task.scoring(lambda: table), [[0.0]] * 3, [0, 1, 0], np.array([5, 2, 5]))
    assert seen[0].to_dict() == {"site": {0: "q", 1: "p"}}
    optional = task_for("binary", "ab", [0, 1], own=lambda targets, predictions, k=7, *more, **named: k)
    assert score(optional.scoring(lambda: table), [[0.0]] * 3, [0, 1, 0]) == 7
    asking = task_for("binary", "ab", [0, 1], own=lambda targets, predictions, rows=None: len(rows))
    assert score(asking.scoring(lambda: table), [[0.0]] * 3, [0, 1, 0]) == 3


def test_a_metric_of_masks_gets_its_images_row():
    task = task_for("segmentation", "ab", own=lambda truth, chances, rows: rows.weight.item())
    masks = torch.zeros(2, 2, 4, 4)
    assert task.scoring(lambda: pd.DataFrame({"weight": [3, 5]})).record(masks, masks).tolist() == [[3, 3], [5, 5]]


def test_a_sample_that_cannot_be_filled_stops_the_run_before_training(tmp_path):
    (tmp_path / "data").mkdir()
    answers = LAYOUTS["humpback-whale"](tmp_path / "data").answers
    answers.assign(Id="new_whale 0.5 0 0 9 9").to_csv(tmp_path / "boxes.csv", index=False)
    with pytest.raises(kit.UserError, match="has cells such as"):
        kit.train(kit.Config(data=tmp_path / "data", out=tmp_path / "run", sample=tmp_path / "boxes.csv", **TINY))
    assert not list(tmp_path.glob("run/fold*/*.ckpt"))
