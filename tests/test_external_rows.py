"""`external` as a DataFrame: which images it names, and that a run keeps it."""

import shutil

import numpy as np
import pandas as pd
import pytest
from runs import plain, results, settings

import kitlib as kit

PSEUDO = pd.DataFrame({"id": ["044", "042", "050"], "label": ["two", "zero", "two"]})


def external_files(data):
    return [data.source.name(row).split("/")[-2:] for row in range(len(data)) if data.roles[row] == 1]


def test_ids_name_test_images_even_where_training_images_have_the_same_names(digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "data")
    (data / "sample_submission.csv").unlink()
    (data / "test/042.png").rename(data / "test/001.png")
    read = kit.read(data, external=pd.DataFrame({"id": ["044", "001"], "label": ["two", "zero"]}))
    assert external_files(read) == [["test", "044.png"], ["test", "001.png"]]
    assert [read.schema.classes[target] for target in read.targets[-2:]] == ["two", "zero"]


@pytest.mark.parametrize("whole", [True, False])
def test_paths_name_any_files(digits, tmp_path, whole):
    data = shutil.copytree(digits, tmp_path / "data")
    folder = shutil.copytree(digits / "test", (tmp_path if whole else data) / "more" / "earlier")
    paths = [f"{folder if whole else 'more/earlier'}/{name}.png" for name in PSEUDO["id"]]
    read = kit.read(data, images="train", external=[pd.DataFrame({"file": paths, "label": PSEUDO["label"]})])
    assert external_files(read) == [["earlier", f"{name}.png"] for name in PSEUDO["id"]] and not read.problems


def test_ids_may_name_unlabelled_images_of_the_training_folder(digits):
    table = pd.read_csv(digits / "train.csv", dtype=str)
    assert external_files(kit.read(digits, table[:-2], external=table[-2:])) == [
        ["train", "040.png"],
        ["train", "041.png"],
    ]


def test_soft_labels_and_the_test_tables_columns_come_along(digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "data")
    pd.read_csv(data / "train.csv", dtype=str).assign(age=1).to_csv(data / "train.csv", index=False)
    pd.DataFrame({"id": [f"0{n}" for n in range(42, 51)], "age": range(42, 51)}).to_csv(data / "test.csv", index=False)
    read = kit.read(data, external=PSEUDO[["id"]].assign(prob_one=0.5, prob_two=0.25, prob_zero=0.25))
    np.testing.assert_array_equal(read.targets[-1], [0.5, 0.25, 0.25])
    assert list(read.table["age"][-3:]) == ["44", "42", "50"]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (PSEUDO.assign(id=["a", "b", "c"]), "have no image"),
        (PSEUDO.assign(id=["044", "042", "x"]), "1 of 3 ids have no image"),
        (PSEUDO[["id"]], "lacks the training data's label"),
        (PSEUDO[:0], "no rows"),
    ],
)
def test_a_table_that_cannot_be_used_is_explained(digits, frame, message):
    with pytest.raises(kit.UserError, match=f"external DataFrame.*{message}"):
        kit.read(digits, external=frame)


def test_a_recipes_competition_loads_the_test_rows(digits, tmp_path):
    recipe = """
import cv2

class Digits(kit.Competition):
    def load(self, row, split):
        return cv2.imread(f"{self.folder}/{split}/{row.id}.png")
"""
    data = kit.inspect(settings(digits, tmp_path / "run", recipe, external=PSEUDO))
    assert len(data) == 45 and data.source.fetch(44) is not None


def test_a_run_keeps_the_table_for_later_sessions(digits, tmp_path):
    given = {"external": PSEUDO, "only_folds": [0], "epochs": 1}
    counting = plain("assert len(fold.train_rows) == 21 + 3")
    whole = kit.train(settings(digits, tmp_path / "whole", counting, **given))
    kit.train(settings(digits, tmp_path / "cut", counting, session_steps=1, **given))
    with pytest.raises(kit.UserError, match="labels"):
        kit.train(settings(digits, tmp_path / "cut", counting, **given | {"external": PSEUDO.assign(label="one")}))
    assert results(kit.resume(tmp_path / "cut", out=tmp_path / "later").folder) == results(whole.folder)
    assert len(whole.oof) == 21


@pytest.mark.slow
@pytest.mark.long
def test_child_processes_get_the_table(digits, tmp_path):
    counting = plain("assert len(fold.train_rows) == 21 + 3")
    run = kit.train(settings(digits, tmp_path / "run", counting, external=PSEUDO, only_folds=[0], processes=2))
    assert run.state == "finished"
