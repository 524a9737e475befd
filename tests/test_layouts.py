"""Finding the files: arrays, HDF5, labels in names, shared folders, and layouts that must not pass in silence."""

import shutil

import numpy as np
import pandas as pd
import pytest
from laying import files, lay, names, pixels, read_again, read_test
from writers import encoded

import kitlib as kit
from kitlib.cli import main
from kitlib.data.image_table import VALIDATION
from kitlib.data.reader import NoTestImages
from kitlib.data.schema import Schema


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
    for path in root, root / "test":
        assert read_test(path, data.schema).ids.tolist() == ["c1"]


def test_arrays_in_zips_and_a_validation_folder(root):
    lay(root, "train/cat/1.npy", "train/dog/1.npy", "val/dog/2.npy", "val/cat/2.npy")
    for split in "train", "val":
        shutil.make_archive(root / split, "zip", root / split)
        shutil.rmtree(root / split)
    assert kit.read(root).roles.tolist() == [0, 0, VALIDATION, VALIDATION]


def test_two_folders_of_arrays_are_a_question(root):
    lay(root, "train_waves/7.npy", "train_waves/8.npy", "train_specs/a.npy", "train_specs/b.npy")
    lay(root, "test_waves/9.npy", "test_specs/c.npy", train="wave,spec,y\n7,a,0\n8,b,1\n", test="wave,spec\n9,c\n")
    lay(root, sample_submission="wave,y\n9,0\n")
    with pytest.raises(kit.UserError, match=r'several places: train_specs, train_waves.\nChoose one: images="train_'):
        kit.read(root)
    test = both_ways(root, kit.read(root, images="train_specs", target="y"), "train_specs")
    assert (test.ids.tolist(), files(test, root)) == (["9"], ["test_specs/c.npy"])


@pytest.mark.parametrize(
    "stray", ["train_embeddings/a1.npy", "val_features/a1.npy", "test_preds/c1.npy", "train.h5", "test.h5"]
)
def test_arrays_never_displace_images(root, stray):
    lay(root, "images/a1.png", "images/b1.png", "images/c1.png", stray, **TABLES)
    data = kit.read(root)
    assert (files(data, root), data.problems) == (["images/b1.png", "images/a1.png"], [])
    assert files(both_ways(root, data), root) == ["images/c1.png"]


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
    assert kit.read(lay(root, f"val/{pattern.format(classes[1], 3)}")).schema.task is None
    data = kit.read(root, target="label")
    assert names(read_again(root, data.schema)) == names(kit.read(root, classes=classes)) == names(data)
    assert names(data) == [classes[0]] * 2 + [classes[1]] * 3


# Folders that may be no classes

NESTED = [f"train/{top}/{inner}/{top}{inner}.png" for top in "ab" for inner in "xy"]
FLAT = ["train/a/ax.png", "train/a/ay.png", "train/b/bx.png", "train/b/by.png"]


@pytest.mark.parametrize("document", ["train.json", "train/metadata.json", "annotations/train2019.json", "labels.txt"])
def test_nested_folders_beside_a_document_of_labels_are_not_taken_for_classes(root, document):
    lay(root, *NESTED, document)
    (root / document).write_text('[["ax.png", 1], ["by.png", 2]]')
    with pytest.raises(kit.UserError, match=f"(?s){document.rpartition('/')[2]} may describe the images.*def table"):
        kit.read(root)
    assert names(kit.read(root, target="label")) == list("aabb")


@pytest.mark.parametrize(
    ("images", "name", "text", "said"),
    [
        (NESTED, "notes.md", "", "may be ids"),
        (FLAT, "train.txt", "a/ax.png 1\nb/by.png 1\n", "train.txt may describe"),
        (FLAT, "train.jsonl", '{"pair": 1, "changed": 0}\n', "train.jsonl may describe"),
        (FLAT, "labels.xlsx", "PK", "labels.xlsx may describe"),
        (FLAT, "data.csv", "file,y\nax,0\nay,1\nbx,0\nby,1\n", "data.csv describes"),
        (FLAT, "meta/all.csv", "file,y\nax,0\nay,1\nbx,0\nby,1\n", "all.csv describes"),
        (FLAT, "data.csv", "file,site,dx\nax,p,0\nay,p,1\nbx,q,0\nby,q,1\n", "in site, dx"),
        (FLAT, "cases.csv", "case,ill\na,0\nb,1\n", "cases.csv may describe"),
        ([f"train/{number}/scan.png" for number in range(11)], "notes.md", "", "may be ids"),
        (["a/1.png", "b/1.png", "masks/1.png"], "notes.md", "", "masks may be no class"),
        (["a/1.png", "b/1.png", "Test/1.png"], "notes.md", "", "Test may be no class"),
    ],
)
def test_doubtful_class_folders_are_asked_about(root, images, name, text, said):
    lay(root, *images, name, sample_submission="case,ill\n")
    (root / name).write_text(text)
    with pytest.raises(kit.UserError, match=said) as asked:
        kit.read(root)
    assert 'set target="label"' in str(asked.value) and "class MyData(kit.Competition)" in str(asked.value)
    folders = sorted(image.removeprefix("train/").partition("/")[0] for image in images)
    answered = kit.read(root, target="label")
    assert sorted(names(answered)) == sorted(names(read_again(root, answered.schema))) == folders


def test_a_table_beside_part_folders_gives_the_target_or_only_its_other_columns(root):
    lay(root, "part_1/p.png", "part_1/q.png", "part_2/r.png", means="a,b\n1,2\n")
    lay(root, info="patient,image,dx\nA,r,nv\nB,q,mel\nA,p,nv\n")
    assert names(kit.read(root, target="dx")) == ["nv", "mel", "nv"]
    data = kit.read(root, target="label")
    assert (names(data), data.table["patient"].tolist()) == (["part_1", "part_1", "part_2"], ["A", "B", "A"])


@pytest.mark.parametrize("folder", ["Test", "unknown", "b/new"])
def test_a_folder_that_is_given_as_other_data_is_no_class(root, folder):
    lay(root, "a/1.png", "a/2.png", "b/3.png", "b/4.png", f"{folder}/5.png")
    data = kit.inspect(kit.Config(data=root, test=root / folder, folds=2, out=root.with_suffix(".run")))
    assert names(data) == list("aabb")


# A table in each split's folder


@pytest.mark.parametrize("labels", [None, "train/_classes.csv"])
@pytest.mark.parametrize("target", [None, ["x", "y", "z"]])
def test_a_table_inside_each_split(root, labels, target):
    for split, count in ("train", 6), ("valid", 3), ("test", 2):
        rows = [f"{at}.png, {at % 3 == 0:d}, {at % 3 == 1:d}, {at % 3 == 2:d}\n" for at in range(count)]
        lay(root, *(f"{split}/{at}.png" for at in range(count)))
        (root / split / "_classes.csv").write_text("filename, x, y, z\n" + "".join(rows))
    data = kit.read(root, labels, target=target)
    assert (data.schema.classes, data.roles.tolist(), data.problems) == (list("xyz"), [0] * 6 + [VALIDATION] * 3, [])
    assert files(both_ways(root, data), root) == ["test/0.png", "test/1.png"]


# Masks beside their images


def lay_masks(root, **rows):
    """A 5 x 6 mask with one white row at each name."""
    for name, row in rows.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / f"{name}.png").write_bytes(encoded(np.uint8(255) * (np.indices((5, 6))[0] == row)))


def masked_rows(data):
    return [np.flatnonzero(data.masks.load(at, (5, 6), (5, 6))[:, 0, 0]).tolist() for at in range(len(data))]


@pytest.mark.parametrize("images, masks", [("train/", "train/"), ("", ""), ("images/", "masks/")])
def test_each_image_gets_its_mask_and_any_second_one(root, images, masks):
    lay(root, *(f"{images}scan ({at}).png" for at in (1, 2, 3)))
    lay_masks(root, **{f"{masks}scan ({at})_mask": at for at in (1, 2, 3)}, **{f"{masks}scan (2)_mask_1": 4})
    data = kit.read(root)
    assert (masked_rows(data), data.problems) == ([[1], [2, 4], [3]], [])


def test_a_second_mask_for_every_image_may_be_a_second_class(root):
    lay_masks(lay(root, "a.png", "b.png"), a_mask_1=0, a_mask_2=1, b_mask_1=2, b_mask_2=3)
    with pytest.raises(kit.UserError, match='set mask_classes="one"'):
        kit.read(root)
    assert masked_rows(kit.read(root, mask_classes="one")) == [[0, 1], [2, 3]]


def test_masks_in_class_folders_are_asked_about_and_never_images_of_a_class(root):
    lay_masks(lay(root, "a/1.png", "b/2.png"), **{"a/1_mask": 1, "b/2_mask": 2})
    with pytest.raises(kit.UserError, match=r'target="label".*task="segmentation"'):
        kit.read(root)
    assert masked_rows(kit.read(root, task="segmentation")) == [[1], [2]]
    assert files(kit.read(root, target="label"), root) == ["a/1.png", "b/2.png"]
    released = Schema("binary", "id", ["label"], ["a", "b"], literal=True)  # such a run trained on the masks too
    assert len(read_again(root, released)) == 4


# Samples, and test images that are not there


def test_a_sample_that_cannot_be_opened_or_has_a_rival_is_named(root):
    lay(root, "train/a1.png", "train/b1.png", "test/c1.png", train=TABLES["train"])
    (root / "sample_submission.csv.7z").write_bytes(b"7z")
    data = kit.read(root)
    with pytest.raises(kit.UserError, match=r"no single sample.*\.7z"):
        read_test(data.test, data.schema)
    assert both_ways(root, kit.read(lay(root, **TABLES))).ids.tolist() == ["c1"]
    with pytest.raises(kit.UserError, match="no single sample"):
        both_ways(root, kit.read(lay(root, stage2_sample_submission="id,y\nd1,0\n")))


@pytest.mark.parametrize("tables", [{}, {"test": "id,age\nc,1\ngone,2\nd,3\n"}])
def test_a_missing_test_image_is_a_row_that_cannot_be_read(root, tables):
    lay(root, "test/c.png", "test/d.png", sample_submission="id,y\nc,0\ngone,0\nd,0\n", **tables)
    test = read_test(root, Schema("binary", "id"))
    assert test.ids.tolist() == ["c", "gone", "d"] and test.source.fetch(2) == (root / "test/d.png").read_bytes()
    with pytest.raises(kit.UserError, match="test/gone"):
        test.source.fetch(1)


@pytest.mark.parametrize("folder", ["train", "images"])
def test_a_sample_without_any_test_image_is_told_from_images_that_cannot_be_read(root, folder):
    data = kit.read(lay(root, f"{folder}/a1.png", f"{folder}/b1.png", "test/readme.txt", **TABLES))
    with pytest.raises(NoTestImages):
        read_test(root, data.schema)
    with pytest.raises(kit.UserError) as refusal:
        read_test(lay(root, "test.7z"), data.schema)
    assert not isinstance(refusal.value, NoTestImages)


def test_a_relative_table_is_the_datas_own_before_that_of_the_working_folder(root, tmp_path, monkeypatch):
    lay(root, "train/a.png", "train/b.png", "train/c.png", "train/d.png", mine="id,y\na,p\nb,q\nc,p\nd,q\n")
    monkeypatch.chdir(lay(tmp_path, mine="id,y\na,old\nb,stale\nc,old\nd,stale\n"))
    assert names(kit.inspect(kit.Config(data=root, labels="mine.csv", folds=2, out="run"))) == list("pqpq")


# Later sessions


def test_a_later_session_keeps_to_the_table_the_images_and_the_columns_of_the_first(root):
    first = kit.read(lay(root, "train_a/p.png", "train_a/q.png", "train_a/r.png", info="id,y\np,0\nq,1\nr,1\n"))
    lay(root, "train/p.png", "train/q.png", "train/r.png", train="id,y\np,1\nq,0\nr,0\n")
    lay(root, info="id,twin,y,label\np,q,0,a\nq,r,1,b\nr,p,1,c\n")
    later = read_again(root, first.schema)
    assert files(later, root) == files(first, root) != files(kit.read(root), root)
    assert (later.schema, names(later)) == (first.schema, ["0", "1", "1"])


def test_prediction_takes_the_test_images_of_the_form_that_training_chose(root):
    first = kit.read(lay(root, "small/train/a1.png", "small/train/b1.png", "small/test/c1.png", **TABLES))
    assert files(read_test(lay(root, "large/test/c1.png"), first.schema), root) == ["small/test/c1.png"]


# When the reader gives up


def test_the_files_are_listed_with_a_template_that_runs(root, capsys):
    lay(root, "train/a/b/1.png", "train/a/b/2.png", "extra.tar.7z")
    assert main(["inspect", str(root)]) == 0
    said = capsys.readouterr().out
    assert "no labels" in said and "1.png, 2.png" in said and "extra.tar.7z" in said
    recipe = root / "recipe.py"
    recipe.write_text(said.partition("(docs/data.md):\n")[2])
    lay(root, *(f"train/{at}.png" for at in range(4)), train="id,label,age\n0,x,1\n1,y,2\n2,x,3\n3,y,4\n")
    data = kit.inspect(kit.Config(data=root, recipe=recipe, folds=2, out=root.with_suffix(".run")))
    assert names(data) == list("xyxy") and (data.source.load(1)[..., 0] == pixels("train/1.png")).all()


# Several test folders


def test_rival_test_folders_are_a_question(root):
    lay(root, "train/a1.png", "train/b1.png", "test_small/c1.png", "test_large/c1.png", **TABLES)
    data = kit.read(root)
    with pytest.raises(kit.UserError, match=r"several places: test_large, test_small.\nChoose one: test="):
        read_test(data.test, data.schema, data.sample)
    assert files(read_test(root / "test_small", data.schema), root) == ["test_small/c1.png"]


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
    (problem,) = kit.read(root).problems
    assert "images: 1 of" in problem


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


def test_paths_in_the_test_table_may_lead_into_several_folders(root):
    lay(root, "train/1.png", "test/1.png", "late/1.png")
    rows = pd.DataFrame({"file": ["late/1.png", "test/1.png"]})
    assert files(read_test(root, Schema("binary", "file"), rows=rows), root) == rows.file.tolist()


def test_the_table_in_the_test_folder_gives_its_columns(root):
    lay(root, "train/a.png", "train/b.png", "test/c.png")
    lay(root, **{"train/info": "id,age,y\na,1,0\nb,2,1\n", "test/info": "id,age\nc,3\n"})
    assert both_ways(root, kit.read(root, target="y")).table["age"].tolist() == ["3"]


@pytest.mark.parametrize(
    ("first", "second", "id"),
    [("test", "test-additional", "d"), ("test_a", "test_b", "d"), ("test_stg1", "test_stg2", "test_stg2/d.png")],
)
def test_the_sample_may_need_several_test_folders(root, first, second, id):
    lay(root, "train/a1.png", "train/b1.png", f"{first}/c.png", f"{second}/d.png")
    lay(root, train=TABLES["train"], sample_submission=f"id,y\n{id},0\nc,0\n")
    test = both_ways(root, kit.read(root))
    assert (test.ids.tolist(), files(test, root)) == ([id, "c"], [f"{second}/d.png", f"{first}/c.png"])


@pytest.mark.parametrize(("test", "classes"), [("1", ["cat", "dog"]), ("cat.1", [])])
def test_words_in_file_names_are_labels_if_the_test_files_lack_them(root, test, classes):
    lay(root, "train/cat.0.jpg", "train/dog.0.jpg", f"test/{test}.jpg", sample_submission=f"id,label\n{test},0.5\n")
    assert kit.read(root).schema.classes == classes


def test_external_data_may_be_a_single_class_folder(root):
    lay(root, "main/a/1.png", "main/b/1.png", "more/b/2.png")
    assert names(kit.read(root / "main", external=root / "more/b")) == list("abb")


def test_parquet_files_do_not_displace_class_folders(root):
    data = kit.read(lay(root, "train/a/1.png", "train/b/1.png", "val/a/2.png", "train.parquet", "val.parquet"))
    assert names(data) == ["a", "b", "a"]


def test_an_id_with_the_extension_of_an_array_finds_the_image_made_of_it(root):
    lay(root, "train/a.npy.png", "train/b.npy.png", "train/a.png", train="id,y\na.npy,0\nb.npy,1\n")
    assert files(kit.read(root), root) == ["train/a.npy.png", "train/b.npy.png"]


def test_a_released_run_keeps_its_table_though_the_file_names_hold_words(root):
    lay(root, "train/cat.1.jpg", "train/dog.1.jpg", ages="id,y\ncat.1,old\ndog.1,young\n")
    stored = Schema("binary", "id", ["y"], ["old", "young"], literal=True)
    assert names(read_again(root, stored)) == ["old", "young"]
