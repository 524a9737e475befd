"""Under default settings, no fold is validated on what it has trained on, and rows keep their folds."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from runs import plain, settings

import kitlib as kit
from kitlib.cli import main

ROWS = 60
# Each fold writes down the rows that it trains on.
TELLING = plain('open(fold.config.out + f"/trained{fold.index}", "a").write(f"{batch.rows.tolist()},")')


def save(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(number).integers(0, 255, (32, 32, 3), np.uint8)).save(path)


def competition(folder, images=range(ROWS), **columns):
    """`images` are numbers, and equal ones give equal images."""
    table = pd.DataFrame({"id": [f"n{row}" for row in range(len(images))], "label": np.arange(len(images)) // 2 % 2})
    for name, number in zip(table["id"], images, strict=True):
        save(folder / "train" / f"{name}.png", number)
    table.assign(**columns).to_csv(folder / "train.csv", index=False)
    return folder


def train(data, name="run", **changes):
    quick = {"folds": 3, "epochs": 1, "batch_size": 32, "workers": 0, "target": "label"}
    return kit.train(settings(data, data.parent / "runs" / name, TELLING, **quick | changes))


def folds(run):
    return run.oof.set_index("id")["fold"].sort_index()


def trained(run, fold):
    text = (run.folder / f"trained{fold}").read_text()
    return {int(row) for row in text.replace("[", "").replace("]", "").split(",") if row}


def most_folds(run, size):
    """The most folds that any `size` successive rows lie in."""
    found = folds(run)
    return found.groupby(found.index.str[1:].astype(int) // size).nunique().max()


@pytest.mark.parametrize("column", ["PatientID", "subjectid", "StudyInstanceUID", "lesion", "id_patient", "pat_id"])
def test_a_patient_column_is_the_group(column, tmp_path):
    assert most_folds(train(competition(tmp_path / "data", **{column: np.arange(ROWS) // 4})), 4) == 1


def test_group_false_splits_rows_singly(tmp_path, capsys):
    data = competition(tmp_path / "data", patient_id=np.arange(ROWS) // 30)
    with pytest.raises(kit.UserError, match=r"(?s)2 groups cannot make 3 folds.*group=False"):
        train(data)
    assert most_folds(train(data, group=False), 30) == 3
    assert main(["inspect", str(data), "--target=label", "--no-group"]) == 0
    assert "Folds:   12, 12, 12, 12, 12" in capsys.readouterr().out


@pytest.mark.parametrize("columns", [{"lesion": ["nevus", "wart"] * 30}, {"patient_id": ["-1"] * 58 + ["1", "2"]}])
def test_kinds_and_placeholders_are_no_patients(columns, tmp_path):
    assert folds(train(competition(tmp_path / "data", **columns))).value_counts().tolist() == [20] * 3


def test_identical_images_share_a_fold_even_without_groups(tmp_path):
    assert most_folds(train(competition(tmp_path / "data", np.arange(ROWS) // 3), group=False), 3) == 1


def test_lists_of_ids_share_a_fold_on_top_of_patients_and_other_rows_stay(tmp_path):
    data = competition(tmp_path / "data", patient_id=np.arange(ROWS) // 2)
    first = folds(train(data, "first"))
    one, two, three = (first.index[first == fold][0] for fold in range(3))
    run = kit.resume(train(data, group=[[one, two], [two, three], ["dropped", "n1"]], session_steps=1))
    assert folds(run)[[one, two, three]].nunique() == most_folds(run, 2) == 1 and (folds(run) != first).sum() == 4
    with pytest.raises(kit.UserError, match="lists ids such as x"):
        train(data, "other", group=[["x", "y"]])
    with pytest.raises(kit.UserError, match="lists of ids"):
        kit.Config(group=["n1", "n2"])


def test_copies_that_were_saved_in_another_way_share_a_fold(tmp_path):
    data = competition(tmp_path / "data", np.arange(ROWS) // 2)
    for row in range(0, ROWS, 2):
        Image.open(data / f"train/n{row}.png").copy().save(data / f"train/n{row}.png", compress_level=0)
    assert most_folds(train(data), 2) == 1


def test_blank_images_tie_no_patients_together(tmp_path):
    data = competition(tmp_path / "data", patient_id=np.arange(ROWS) // 4)
    for row in range(0, ROWS, 4):
        Image.new("RGB", (32, 32)).save(data / f"train/n{row}.png")
    run = train(data)
    assert most_folds(run, 4) == 1 and [len(trained(run, fold)) for fold in range(3)] == [40] * 3


def test_an_external_copy_or_patient_is_trained_on_only_where_it_is_not_validated(tmp_path):
    data = competition(tmp_path / "data", patient_id=np.arange(ROWS) // 2)
    # Its ids are those of other training images. The first is a copy of n7, and the second is of n20's patient.
    more = competition(tmp_path / "more", [7, 100, 101], patient_id=["x", "10", "y"])
    run = kit.resume(train(data, external=more, session_steps=1))
    found = folds(run)
    for fold in range(3):
        expected = [found["n7"] != fold, found["n20"] != fold, True]
        assert [row in trained(run, fold) for row in range(ROWS, ROWS + 3)] == expected


def test_a_given_split_is_kept_and_its_leaks_are_not_trained_on(tmp_path):
    data = competition(tmp_path / "data", [*range(ROWS - 1), 0], part=["train"] * 40 + ["val"] * 20)
    run = train(data, fold_column="part")
    assert len(run.oof) == 20 and trained(run, 0) == set(range(1, 40))
    mixed = competition(tmp_path / "mixed", part=["train", "val"] * 30, patient=np.arange(ROWS) // 4)
    with pytest.raises(kit.UserError, match="group=False"):
        train(mixed, "other", fold_column="part")


@pytest.mark.parametrize("name", ["run", "second"])
def test_rows_keep_their_folds_when_others_are_dropped_added_or_relabelled(name, tmp_path):
    data = competition(tmp_path / "data", patient_id=np.arange(ROWS) // 2)
    table = pd.read_csv(data / "train.csv")
    first = folds(train(data, labels=table[:42]))
    edited = table[3:].assign(label=np.where(table.index[3:] < 8, 1, table["label"][3:]))
    run = train(data, name, labels=edited, if_changed="new_run")
    second = folds(run)
    assert second.drop(table["id"][42:]).equals(first.drop(table["id"][:3]))
    assert most_folds(run, 2) == 1
    assert np.ptp(pd.crosstab(edited.set_index("id")["label"], second).to_numpy(), axis=1).max() <= 6
    assert folds(train(data, "third", labels=table))[second.index].equals(second)


def test_a_file_that_is_moved_to_another_class_keeps_its_fold(tmp_path):
    for number in range(30):
        save(tmp_path / "data" / "ab"[number % 2] / f"{number}.png", number)
    first = folds(train(tmp_path / "data"))
    for number in (0, 2, 4):
        (tmp_path / f"data/a/{number}.png").rename(tmp_path / f"data/b/{number}.png")
    second = folds(train(tmp_path / "data", if_changed="new_run"))
    before, after = ({id.split("/")[-1]: fold for id, fold in found.items()} for found in (first, second))
    assert before == after


@pytest.fixture
def first(tmp_path):
    return train(competition(tmp_path / "data"), "first")


def test_a_run_keeps_the_folds_of_the_weights_that_it_starts_from(first, tmp_path):
    data, fewer = tmp_path / "data", pd.read_csv(tmp_path / "data/train.csv")[5:]
    assert folds(train(data, seed=1, labels=fewer, weights=first.folder)).equals(folds(first)[fewer["id"]].sort_index())
    single = train(data, "single", folds=1, seed=2, weights=first.folder / "fold0/last.safetensors")
    assert set(single.oof["id"]) == set(first.oof.query("fold == 0")["id"])


def test_weights_are_never_validated_on_their_training_rows(first, tmp_path):
    data, file = tmp_path / "data", first.folder / "fold0/best.safetensors"
    whole = train(data, "whole", folds=0)
    column = pd.read_csv(data / "train.csv").assign(part=np.arange(ROWS) % 3)
    for changes in (
        {"weights": file},
        {"weights": first.folder / "fold2/last.safetensors", "folds": 1},
        {"weights": first.folder, "folds": 2},
        {"weights": first.folder, "labels": column, "fold_column": "part"},
        {"weights": whole.folder, "folds": 1},
    ):
        with pytest.raises(kit.UserError, match="images that this run would validate on"):
            train(data, **changes)
    assert len(train(data, weights=file, only_folds=[0]).oof) == 20
    with pytest.raises(kit.UserError, match="trained on all folds but 0"):
        kit.resume(tmp_path / "runs/run", only_folds=None)


def test_weights_from_other_data_leave_the_folds_free(first, tmp_path):
    for number in range(100, 120):
        save(tmp_path / "other" / "ab"[number % 2] / f"{number}.png", number)
    run = train(tmp_path / "other", folds=2, weights=first.folder / "fold0/best.safetensors")
    assert folds(run).value_counts().tolist() == [10, 10]
