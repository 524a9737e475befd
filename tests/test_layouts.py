"""Finding the files: arrays, HDF5, labels in names, shared folders, and layouts that must not pass in silence."""

import json
import shutil

import pandas as pd
import pytest
from laying import files, lay, names, under_first_rules

import kitlib as kit
from kitlib.feed.dataset import VALIDATION, Schema
from kitlib.readers.testset import read_test


def both_ways(root, data, like=None):
    """The test set, which training and prediction must find alike."""
    test = read_test(data.test, data.schema, data.sample, like)
    again = read_test(root, data.schema, like=like)
    assert files(again, root) == files(test, root)
    assert again.problems == test.problems
    return test


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


# A test table of the user's own


@pytest.mark.parametrize("above", ["", "test/", "{root}/test/"])
def test_rows_stand_in_for_the_test_table(root, above):
    lay(root, "train/0/a.png", "test/0/a.png", "test/0/b.png", test="x\ny\n", sample_submission="Id,y\n1,0\n0,0\n")
    paths = [above.format(root=root) + name for name in ("0/b.png", "0/a.png")]
    rows = pd.DataFrame({"number": [0, 1], "file": paths, "licence": 0})
    test = read_test(root, Schema("binary", "file"), rows=rows)
    assert test.ids.tolist() == ["0", "1"]
    assert files(test, root) == ["test/0/b.png", "test/0/a.png"]


def test_a_sample_whose_ids_fit_two_columns_is_refused(root):
    lay(root, "test/a.png", "test/b.png", sample_submission="Id,y\n1,0\n0,0\n", test="file,p,q\na,0,1\nb,1,0\n")
    with pytest.raises(kit.UserError, match=r"several columns of test\.csv: p, q"):
        read_test(root, Schema("binary", "file"))


def test_paths_in_the_test_table_may_lead_into_several_folders(root):
    lay(root, "train/1.png", "test/1.png", "late/1.png")
    rows = pd.DataFrame({"file": ["late/1.png", "test/1.png"]})
    assert files(read_test(root, Schema("binary", "file"), rows=rows), root) == rows.file.tolist()


# An array file for each row

TABLES = {"train": "id,y\nb1,1\na1,0\n", "sample_submission": "id,y\nc1,0\n"}


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".parquet"])
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train/", "test/"),
        ("train/0/1/", "test/2/0/"),
        ("data/train_specs/", "data/test_specs/"),
        ("signals/",) * 2,
        ("", ""),
    ],
)
def test_an_array_file_for_each_row(root, train, test, suffix):
    more = [f"{train}x{number}{suffix}" for number in range(10)]
    tables = TABLES | {"train": TABLES["train"] + "".join(f"x{number},0\n" for number in range(10))}
    lay(root, f"{train}a1{suffix}", f"{train}b1{suffix}", f"{test}c1{suffix}", *more, **tables)
    data = kit.read(root)
    assert files(data, root)[:2] == [f"{train}b1{suffix}", f"{train}a1{suffix}"]
    assert (data.targets[:2].tolist(), data.problems) == ([1, 0], [])
    assert files(both_ways(root, data), root) == [f"{test}c1{suffix}"]


@pytest.mark.parametrize("above", ["", "train/"])
def test_arrays_in_class_folders(root, above):
    data = kit.read(lay(root, f"{above}cat/1.npy", f"{above}dog/1.npy"))
    assert names(data) == ["cat", "dog"]


def test_one_array_file_is_one_test_picture_if_training_had_one_for_each_row(root):
    data = kit.read(lay(root, "train/a1.npy", "train/b1.npy", "test/c1.npy", train=TABLES["train"]))
    for path in root, root / "test", root / "test/c1.npy":
        assert read_test(path, data.schema).ids.tolist() == ["c1"]


def test_arrays_in_zips_and_a_validation_folder(root):
    lay(root, "train/cat/1.npy", "train/dog/1.npy", "val/dog/2.npy")
    for split in "train", "val":
        shutil.make_archive(root / split, "zip", root / split)
        shutil.rmtree(root / split)
    assert kit.read(root).roles.tolist() == [0, 0, VALIDATION]


def test_two_folders_of_arrays_are_a_question(root):
    lay(root, "train_waves/7.npy", "train_waves/8.npy", "train_specs/a.npy", "train_specs/b.npy")
    lay(root, "test_waves/9.npy", "test_specs/c.npy", train="wave,spec,y\n7,a,0\n8,b,1\n", test="wave,spec\n9,c\n")
    lay(root, sample_submission="wave,y\n9,0\n")
    with pytest.raises(kit.UserError, match=r'several places: train_specs, train_waves.\nChoose one: images="train_'):
        kit.read(root)
    test = both_ways(root, kit.read(root, images="train_specs"), "train_specs")
    assert (test.ids.tolist(), files(test, root)) == (["9"], ["test_specs/c.npy"])


@pytest.mark.parametrize(
    "stray", ["train_embeddings/a1.npy", "val_features/a1.npy", "test_preds/c1.npy", "train.h5", "test.h5"]
)
def test_arrays_never_displace_images(root, stray):
    lay(root, "images/a1.png", "images/b1.png", "images/c1.png", stray, **TABLES)
    data = kit.read(root)
    assert (files(data, root), data.problems) == (["images/b1.png", "images/a1.png"], [])
    assert files(both_ways(root, data), root) == ["images/c1.png"]


def test_an_id_with_the_extension_of_an_array_finds_the_picture_made_of_it(root):
    lay(root, "train/a.npy.png", "train/b.npy.png", "train/a.png", train="id,y\na.npy,0\nb.npy,1\n")
    assert files(kit.read(root), root) == ["train/a.npy.png", "train/b.npy.png"]


# Labels at the start of file names


@pytest.mark.parametrize(
    ("pattern", "classes"),
    [
        ("{}.{}.jpg", ["cat", "dog"]),
        ("{}_{}.jpg", ["Abyssinian", "great_pyrenees"]),
        ("{} ({}).png", ["glioma", "no tumor"]),
        ("{}{}.jpg", ["cloudy", "été"]),
    ],
)
def test_labels_in_file_names(root, pattern, classes):
    lay(root, *(f"train/{pattern.format(name, number)}" for name in classes for number in (0, 12)))
    data = kit.read(lay(root, f"val/{pattern.format(classes[1], 3)}"))
    assert names(data) == [classes[0]] * 2 + [classes[1]] * 3
    assert "labels are read from the start of the file names" in data.notes[0]
    assert under_first_rules(root).schema.task is None


@pytest.mark.parametrize(
    "stems",
    [
        "IMG_0001 IMG_0002 DSC_0001 DSC_0002",
        "Train_1 Train_2 Test_1 Test_2",
        "cat.1 cat.2 cat.3 cat.4",
        "cat.1 cat.2 dog.1 dog.2 17",
        "ab1 cd2 ef3 ab4",
        "0a_1 0a_2 1b_1 1b_2",
        "image_1 image_2 mask_1 mask_2",
    ],
)
def test_names_that_are_no_labels(root, stems):
    assert kit.read(lay(root, *(f"{stem}.jpg" for stem in stems.split()))).schema.task is None


def test_any_other_label_comes_before_the_names(root):
    stems = ["cat.1", "cat.2", "dog.1", "dog.2"]
    lay(root, *(f"train/{stem}.jpg" for stem in stems))
    (root / "train.json").write_text(json.dumps(dict.fromkeys(stems, "old")))
    assert kit.read(root).schema.task is None
    lay(root, ages="id,y\n" + "".join(f"{stem},{stem[-1]}\n" for stem in stems))
    assert names(kit.read(root)) == ["1", "2"] * 2


# Folders that may be no classes

NESTED = [f"train/{top}/{inner}/{top}{inner}.png" for top in "ab" for inner in "xy"]
FLAT = ["train/a/ax.png", "train/a/ay.png", "train/b/bx.png", "train/b/by.png"]


@pytest.mark.parametrize("document", ["train.json", "train/metadata.json", "annotations/train2019.json", "labels.txt"])
def test_nested_folders_beside_a_document_of_labels_are_not_taken_for_classes(root, document):
    lay(root, *NESTED, document)
    (root / document).write_text('[["ax.png", 1], ["by.png", 2]]')
    with pytest.raises(kit.UserError, match=f"(?s){document.rpartition('/')[2]} describes the images.*def table"):
        kit.read(root)
    assert names(kit.read(root, target="label")) == names(under_first_rules(root)) == list("aabb")


@pytest.mark.parametrize(
    ("pictures", "name", "text", "said"),
    [
        (NESTED, "notes.md", "", "there are folders inside them"),
        (FLAT, "train.txt", "a/ax.png 1\nb/by.png 1\n", "train.txt may hold the labels"),
        (FLAT, "train.jsonl", '{"pair": 1, "changed": 0}\n', "train.jsonl may hold the labels"),
        (FLAT, "data.csv", "file,y\nax,0\nay,1\nbx,0\nby,1\n", "data.csv may hold the labels"),
        (FLAT, "cases.csv", "case,ill\na,0\nb,1\n", "cases.csv may hold the labels"),
        ([f"train/{number}/scan.png" for number in range(11)], "notes.md", "", "as if they were ids"),
        (FLAT, "data.csv", "file,y\nax,p\nay,p\nbx,q\nby,q\n", None),
        (FLAT, "labels.txt", "a\nb\n", None),
        (FLAT, "LICENSE.txt", "ax.png by someone\nby.png by another\n", None),
    ],
)
def test_doubtful_class_folders_draw_a_warning(root, pictures, name, text, said):
    lay(root, *pictures, sample_submission="case,ill\n")
    (root / name).write_text(text)
    assert [said in problem for problem in kit.read(root).problems] == ([True] if said else [])
    assert kit.read(root, target="label").problems == []


# Several test folders


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "id"),
    [
        ("test-jpg", "test-jpg-additional", "d"),
        ("test-jpg/test-jpg", "test-jpg-additional/test-jpg-additional", "d"),
        ("test_a", "test_b", "d"),
        ("test_stg1", "test_stg2", "test_stg2/d.png"),
    ],
)
def test_the_sample_may_need_several_test_folders(root, first, second, id, zipped):
    lay(root, "train-jpg/a1.png", "train-jpg/b1.png", f"{first}/c.png", f"{second}/d.png", f"{second}/c.png")
    lay(root, train=TABLES["train"], sample_submission=f"id,y\n{id},0\nc,0\n")
    expected = [(root / name).read_bytes() for name in (f"{second}/d.png", f"{first}/c.png")]
    for top in {first.partition("/")[0], second.partition("/")[0]} if zipped else ():
        shutil.make_archive(root / top, "zip", root / top)
        shutil.rmtree(root / top)
    test = both_ways(root, kit.read(root))
    assert (test.ids.tolist(), test.problems) == ([id, "c"], [])
    assert [test.source.fetch(at) for at in range(2)] == expected


def test_rival_test_folders_are_a_question_and_unused_ones_are_named(root):
    lay(root, "train/a1.png", "train/b1.png", "test_small/c1.png", "test_large/c1.png", **TABLES)
    data = kit.read(root)
    with pytest.raises(kit.UserError, match=r"several places: test_large, test_small.\nChoose one: test="):
        read_test(data.test, data.schema, data.sample)
    (problem,) = read_test(root / "test_small", data.schema).problems
    assert "Only test_small is predicted, not test_large" in problem


# One folder for all splits


@pytest.mark.parametrize(
    "tables", [{"test": "id\nc1\n"}, {"sample_submission": "id,y\nc1,0\n"}, {"test": "id\nc1\n", "val": "id,y\nv,1\n"}]
)
def test_a_shared_folder_warns_only_of_images_that_no_table_names(root, tables):
    lay(root, *(f"images/{name}.png" for name in ["a1", "b1", "c1", *["v"] * ("val" in tables)]))
    data = kit.read(lay(root, train=TABLES["train"], **tables))
    test = both_ways(root, data)
    assert (data.problems, test.problems, test.ids.tolist()) == ([], [], ["c1"])
    lay(root, "images/stray.png")
    for (problem,) in kit.read(root).problems, both_ways(root, data).problems:
        assert "images: 1 of" in problem
        assert "first: stray.png" in problem


def test_a_test_id_does_not_excuse_a_training_image_of_the_same_name(root):
    lay(root, "images/a1.png", "images/b1.png", "images/c1.png", "test/c1.png", **TABLES)
    assert "1 of 3 images have no row" in kit.read(root).problems[0]


def test_a_sample_that_names_training_images_is_no_test_set(root):
    lay(root, "images/a1.png", "images/b1.png", train=TABLES["train"], sample_submission="id,y\na1,0\n")
    assert kit.read(root).test is None


# Tables in Parquet


def test_parquet_tables(root):
    big = 2**62 + 1
    lay(root, f"train/{big}.png", "train/7.png", "test/8.png")
    pd.DataFrame({"id": [big, 7], "age": pd.array([None, 3]), "y": [1, 0]}).to_parquet(root / "train.parquet")
    pd.DataFrame({"id": [8], "age": [4]}).to_parquet(root / "test.parquet")
    pd.DataFrame({"id": [8], "y": [0.5]}).to_parquet(root / "sample_submission.parquet")
    data = kit.read(root)
    assert data.table.to_numpy().tolist() == [[str(big), "", "1"], ["7", "3", "0"]]
    assert both_ways(root, data).table.to_numpy().tolist() == [["8", "4"]]
    (root / "train.parquet").write_bytes(b"PAR1")
    with pytest.raises(kit.UserError, match=r"train\.parquet cannot be read as Parquet"):
        kit.read(root)


def test_parquet_files_do_not_displace_class_folders(root):
    data = kit.read(lay(root, "train/a/1.png", "train/b/1.png", "val/a/2.png", "train.parquet", "val.parquet"))
    assert names(data) == names(under_first_rules(root)) == ["a", "b", "a"]
