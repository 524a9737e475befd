import shutil
import zipfile

import competitions
import numpy as np
import pandas as pd
import pytest
from laying import read_test
from PIL import Image
from writers import encoded, write_tfrecord

from kitlib.base.errors import UserError
from kitlib.config import Config
from kitlib.data.folds import Splitter
from kitlib.data.image_table import TRAIN_ONLY, VALIDATION
from kitlib.data.reader import describe, fingerprint, read, summarise
from kitlib.data.schema import Schema
from kitlib.loading.decode import load


@pytest.fixture
def lay(shared, tmp_path):
    """lay(names..., train="csv text") puts a different photograph at each name; lay.bytes[name] is its content."""
    photographs = iter(sorted((shared / "flowers").glob("*/*.jpg")))

    def lay(*names, **tables):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            lay.bytes[name] = next(photographs).read_bytes()
            (tmp_path / name).write_bytes(lay.bytes[name])
        for name, text in tables.items():
            (tmp_path / f"{name}.csv").write_text(text)
        return tmp_path

    lay.bytes = {}
    return lay


@pytest.fixture
def labelled(lay):
    """Read these rows of labels, each with an image of its own."""

    def labelled(header, *rows, **settings):
        text = f"id,{header}\n" + "".join(f"i{at},{row}\n" for at, row in enumerate(rows))
        return read(lay(*(f"train/i{at}.jpg" for at in range(len(rows))), train=text), **settings)

    return labelled


def contents(data):
    return [data.source.fetch(index) for index in range(len(data))]


def names(data):
    return [data.schema.classes[at] for at in data.targets]


def zipped(folder, path, prefix=""):
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(folder.rglob("*.*")):
            archive.writestr(prefix + str(file.relative_to(folder)), file.read_bytes())
    return path


# Layouts


def test_class_folders(shared):
    data = read(shared / "flowers")
    assert (data.schema.task, data.problems, data.test) == ("multiclass", [], None)
    assert data.schema.classes == ["daisy", "dandelion", "roses", "sunflowers", "tulips"]
    assert np.bincount(data.targets).tolist() == [160] * 5
    assert data.source.name(400) == str(shared / "flowers" / data.ids[400]) and names(data)[400] == "roses"


def test_junk_is_ignored_and_other_strays_are_counted(lay):
    root = lay("2/a.JPG", "2/no_extension", "10/b.jpg", "10/._b.jpg", "__MACOSX/2/a.jpg", ".ipynb_checkpoints/c.jpg")
    lay("banner.jpg")
    for name in ("2/Thumbs.db", ".DS_Store", "10/notes.txt"):
        (root / name).write_text("x")
    data = read(root)
    assert data.schema.classes == ["2", "10"]
    assert sorted(data.ids) == ["10/b.jpg", "2/a.JPG", "2/no_extension"]
    assert "no class folder" in data.problems[0]


@pytest.mark.parametrize(
    "classes",
    [
        ("bus", "train"),
        ("bullet train", "bus", "freight train"),
        ("test tube", "vase"),
        ("mask", "no_mask"),
        ("label_0", "label_1"),
        ("images", "text"),
        ("apple", "pine", "pine apple"),
        (
            "ace of clubs",
            "ace of hearts",
            "ace of spades",
            "ten of clubs",
            "ten of hearts",
            "ten of spades",
            "two of clubs",
            "two of hearts",
        ),
        ("a;b", "c"),
        ("0.5", "1.5", "2", "none"),
    ],
    ids=lambda classes: classes[0],
)
def test_a_folder_is_one_class_whatever_its_name(lay, classes):
    data = read(lay(*(f"{name}/{at}.jpg" for name in classes for at in range(2))), images=".")
    assert (data.schema.classes, len(data), data.test) == (list(classes), 2 * len(classes), None)


def test_settings_are_relative_to_the_given_folder_though_it_only_wraps_another(lay):
    root = lay("images/a.jpg", "images/b.jpg")
    (root / "labels.txt").write_text("id,y\na,0\nb,1\n")
    assert names(read(root, "labels.txt")) == names(read(root, "labels.txt", images="images")) == ["0", "1"]


@pytest.mark.parametrize("form", ["folder", "zip", "wrapped zip", "dotted zip"])
def test_train_val_and_test_folders(lay, tmp_path, form):
    files = ["train/cat/1.jpg", "train/dog/1.jpg", "val/cat/1.jpg", "val/dog/1.jpg", "test/1.jpg"]
    root = lay(*(f"pets/{name}" for name in files)) / "pets"
    if form != "folder":
        root = zipped(root, tmp_path / "pets.zip", {"zip": "", "wrapped zip": "pets/", "dotted zip": "./"}[form])
    data, expected = read(root), list(lay.bytes.values())
    assert names(data) == ["cat", "dog"] * 2 and data.roles.tolist() == [0, 0, VALIDATION, VALIDATION]
    assert contents(data) == expected[:4] and data.ids.is_unique and data.groups is None
    test = read_test(data.test, data.schema)
    assert (test.ids.tolist(), contents(test), test.targets) == (["1.jpg"], expected[4:], None)


def test_a_competition_inside_a_zip_and_zips_inside_a_competition(lay, tmp_path):
    root = lay("train/a.jpg", "train/b.jpg", "test/a.jpg", train="id,y\nb,1\na,0\n", sample_submission="id,y\na,0\n")
    whole = zipped(root, tmp_path.with_suffix(".zip"))
    for split in ("train", "test"):
        zipped(root / split, root / f"{split}.zip", f"{split}/")
        shutil.rmtree(root / split)
    for data in map(read, (whole, root)):
        assert contents(data) == [lay.bytes["train/b.jpg"], lay.bytes["train/a.jpg"]]
        assert contents(read_test(data.test, data.schema, data.sample)) == [lay.bytes["test/a.jpg"]]


@pytest.mark.parametrize("entry", ["", "train", "train.csv"])
def test_retina_needs_only_its_target(shared, entry):
    data = read(shared / "retina" / entry, target="Retinopathy grade")
    assert (data.schema.task, data.schema.id, data.problems) == ("multiclass", "Image name", [])
    assert np.bincount(data.targets).tolist() == [25, 10, 30, 20, 15]
    assert data.test == shared / "retina" / "test"
    test = read_test(data.test, data.schema)
    assert len(test) == 20 and test.ids[0] == data.ids[0] == "IDRiD_001"
    assert test.source.fetch(0) == (data.test / "IDRiD_001.jpg").read_bytes() != data.source.fetch(0)


def test_an_unclear_target_lists_the_candidates(shared):
    with pytest.raises(UserError, match="candidates are: Retinopathy grade, Risk of macular edema"):
        read(shared / "retina")


def test_the_id_is_the_column_that_names_the_images(shared):
    data = read(shared / "chest", target="projection", group="patient_id")
    assert (data.schema.id, data.schema.task, data.schema.classes) == ("image_id", "binary", ["ap", "pa"])
    assert np.bincount(data.targets).tolist() == [86, 34] and data.groups.max() + 1 == 46
    frame = pd.read_csv(shared / "chest" / "data.csv", dtype={"image_id": str, "patient_id": str})
    assert fingerprint(read(shared / "chest", frame, target="projection", group="patient_id")) == fingerprint(data)


def test_several_candidates_are_listed_and_never_guessed(lay):
    root = lay("small/train/a.jpg", "small/train/b.jpg", "large/train/a.jpg", "large/train/b.jpg")
    lay(train_a="left,right,y\na,b,0\nb,a,1\n", train_b="id,y\na,0\n")
    with pytest.raises(UserError, match="several places: large/train, small/train"):
        read(root)
    with pytest.raises(UserError, match=r"several tables: train_a\.csv, train_b\.csv"):
        read(root, images="small/train")
    with pytest.raises(UserError, match="several columns name images: left, right"):
        read(root, "train_a.csv", images="small/train")
    data = read(root, "train_a.csv", "right", "y", images="small/train")
    assert contents(data)[0] == lay.bytes["small/train/b.jpg"]


def test_wrong_paths_and_tables_name_the_cause(lay):
    root = lay("train/a.jpg", "train/b.jpg", "train/c.jpg", other="id,y\nx,0\n", bare="a.jpg,0\nb.jpg,1\nc.jpg,0\n")
    with pytest.raises(UserError, match=r"trian.* does not exist"):
        read(root / "trian")
    with pytest.raises(UserError, match=r"no column names the images in train, such as a\.jpg"):
        read(root, "other.csv")
    with pytest.raises(UserError, match=r"bare\.csv has no header"):
        read(root, "bare.csv")
    (root / "empty").mkdir()
    with pytest.raises(UserError, match="holds no images"):
        read(root / "empty")


def test_one_folder_may_serve_the_training_and_the_test_table(lay):
    data = read(lay("images/a.jpg", "images/b.jpg", "images/c.jpg", train="id,y\na,0\nb,1\n", test="id,age\nc,30\n"))
    test = read_test(data.test, data.schema)
    assert test.table.to_numpy().tolist() == [["c", "30"]] and contents(test) == [lay.bytes["images/c.jpg"]]


def test_images_without_labels_are_read(lay):
    data = read(lay("a.jpg", "b.jpg"))
    assert (len(data), data.schema.task, data.targets) == (2, None, None)


def test_a_table_may_only_add_columns_to_class_folders(lay):
    data = read(lay("a/1.jpg", "a/2.jpg", "b/3.jpg", info="file,patient\n3,q\n1,p\n2,p\n"), group="patient")
    assert names(data) == ["b", "a", "a"] and data.groups.tolist() == [0, 1, 1]


def test_validation_rows_from_a_table(lay):
    root = lay("images/a.jpg", "images/b.jpg", "images/c.jpg", train="id,y\na,0\nb,1\n", val="id,y\nc,1\n")
    data = read(root)
    assert data.roles.tolist() == [0, 0, VALIDATION] and data.problems == []


def test_an_image_in_the_training_and_the_validation_table_stays_in_one_fold(lay):
    root = lay("images/a.jpg", "images/b.jpg", "images/c.jpg", train="id,y\na,0\nb,1\n", val="id,y\nb,1\nc,0\n")
    folds = Splitter(read(root)).assign(3, 0)
    assert folds[1] == folds[2] and len(set(folds)) == 3


def test_validation_classes_that_training_lacks_are_named(lay):
    root = lay("train/cat/1.jpg", "train/dog/1.jpg", "val/0/1.jpg", "val/dog/1.jpg")
    with pytest.raises(UserError, match="lacks the classes 0"):
        read(root)
    assert read(root, classes=["0", "cat", "dog"]).targets.tolist() == [1, 2, 0, 2]


def test_test_ids_never_find_training_images(lay):
    root = lay("train/a.jpg", "train/b.jpg", train="id,y\na,0\nb,1\n", test="id\na\n")
    data = read(root)
    assert data.test is None
    for like in (None, "train"):
        with pytest.raises(UserError, match="holds no images"):
            read_test(root, data.schema, like=like)


# Ids


def test_class_numbers_are_not_taken_for_the_names_of_numbered_files(lay):
    root = lay(*(f"train/{at}.jpg" for at in range(3)), train="id,label\n0,1\n1,2\n2,0\n", lost="n,y\nx,1\nz,0\n")
    assert read(root).schema.id == "id"
    with pytest.raises(UserError, match="no column names the images"):
        read(root, "lost.csv", target="y")


def test_ages_are_not_taken_for_the_names_of_numbered_files(lay):
    root = lay(*(f"train/{at}.jpg" for at in range(4)), train="key,label,age\nw,a,3\nx,b,3\ny,a,2\nz,b,2\n")
    with pytest.raises(UserError, match="no column names the images"):
        read(root)


def test_accents_match_however_they_are_composed(lay):
    data = read(lay("train/e\u0301.jpg", "train/b.jpg", train="id,y\n\u00e9,0\nb,1\n"))
    assert contents(data) == list(lay.bytes.values())


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "1.2.840", "x/NA"],
        ["007.jpg", "1.2.840.jpg", "NA.jpg"],
        ["007.png", "1.2.840.PNG", "X\\na"],
        ["train/007.jpg", "./train/1.2.840.jpg", "train/x/NA.jpg"],
        ["C:\\data\\train\\007.jpg", "C:\\data\\train\\1.2.840.jpg", "C:\\data\\train\\x\\NA.jpg"],
    ],
)
def test_ids_find_their_files_and_keep_their_spelling(lay, ids):
    table = "id,y\n" + "".join(f"{id},{at}\n" for at, id in enumerate(ids))
    data = read(lay("train/007.jpg", "train/1.2.840.jpg", "train/x/NA.jpg", train=table))
    assert data.ids.tolist() == ids and contents(data) == list(lay.bytes.values())


def test_an_id_never_takes_the_file_of_another_folder(lay):
    root = lay(
        "train/a/1.jpg", "train/b/1.jpg", "train/b/2.jpg", train="id,y\na/1,0\nb/1,1\na/2,0\n", t="id,y\n2,0\n1,1\n"
    )
    with pytest.raises(UserError, match=r"no image in train \(first: a/2, row 4\)"):
        read(root)
    with pytest.raises(UserError, match=r"several images in train \(first: 1, row 3\)"):
        read(root, "t.csv")


def test_gaps_and_repeats_are_refused_or_counted(lay):
    root = lay(*(f"train/{name}.jpg" for name in "abcd"), train="id,y\na,0\nb,1\ngone,1\nc,\na.jpg,1\n")
    with pytest.raises(
        UserError, match=r'train.csv: 1 of 5 ids have no image in train \(first: gone, row 4\).\n.*"skip"'
    ):
        read(root)
    data = read(root, missing="skip", task="binary")
    assert data.ids.tolist() == ["a", "b", "a.jpg"] and data.groups.tolist() == [0, 1, 0]
    assert "1 of 5 ids have no image" in data.problems[0] and "1 of 4 images have no row" in data.problems[-1]


def test_groups_join_through_repeated_ids_and_blanks_stand_alone(lay):
    table = "id,p,y\na,1,0\na,2,0\nb,2,1\nc,,1\nd,,0\n"
    data = read(lay(*(f"train/{name}.jpg" for name in "abcd"), train=table), group="p")
    assert data.groups.tolist() == [0, 0, 0, 1, 2]


# Tasks


@pytest.mark.parametrize(
    ("cells", "task", "classes", "targets"),
    [
        (["10", "2", "2.0", "3"], "multiclass", ["2", "3", "10"], [2, 0, 0, 1]),
        (["True", "False"], "binary", ["False", "True"], [1, 0]),
        (["None", "mild", "severe"], "multiclass", ["mild", "None", "severe"], [1, 0, 2]),
        (["red fox", "arctic fox", "wolf"], "multiclass", ["arctic fox", "red fox", "wolf"], [1, 0, 2]),
        (['"tench, Tinca tinca"', "shark"], "binary", ["shark", "tench, Tinca tinca"], [1, 0]),
        (["scab eye_spot", "scab", "eye_spot"], "multilabel", ["eye_spot", "scab"], [[1, 1], [0, 1], [1, 0]]),
        (["No Finding", "Mass|No Finding", ""], "multilabel", ["Mass", "No Finding"], [[0, 1], [1, 1], [0, 0]]),
        (["\"['a b', 'c']\"", "['c']"], "multilabel", ["a b", "c"], [[1, 1], [0, 1]]),
        (["16 0", "16", "0"], "multilabel", ["0", "16"], [[1, 1], [0, 1], [1, 0]]),
        (["0.5", "2", '"1,200.5"'], "regression", ["y"], [[0.5], [2], [1200.5]]),
        (['"0,5"', '"2,25"', "7"], "regression", ["y"], [[0.5], [2.25], [7]]),
    ],
)
def test_the_task_of_one_column(labelled, cells, task, classes, targets):
    data = labelled("y", *cells)
    assert (data.schema.task, data.schema.classes, data.targets.tolist()) == (task, classes, targets)
    assert data.targets.dtype == (np.int64 if task in ("binary", "multiclass") else np.float32)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["18", "45", "71"], 'task="regression" or task="multiclass"'),
        (["a b", "a", "b", "c d"], 'task="multilabel" or task="multiclass"'),
        (['"1,2"', "1", "2"], 'task="regression" or task="multilabel"'),
        (["0.5", "2.5", "about 3"], "'about 3'"),
        (["1", "1"], "same y"),
        (["0.5", "inf", "2", "3"], r"no value for y \(first: i1"),
    ],
)
def test_unclear_labels_name_the_cause(labelled, cells, cause):
    with pytest.raises(UserError, match=cause):
        labelled("y", *cells)


def test_the_user_settles_the_task(labelled):
    assert labelled("y", "18", "45", "71", task="regression").targets.tolist() == [[18], [45], [71]]
    assert labelled("y", "a b", "c d", "a", task="multilabel").schema.classes == ["a", "b", "c", "d"]
    with pytest.raises(UserError, match=r"'cat'.* not a plain number"):
        labelled("y", "1", "cat", "dog", task="regression")
    with pytest.raises(UserError, match="needs two classes"):
        labelled("y", "a", "b", "c", task="binary")


def test_several_target_columns(labelled):
    flags = labelled("b,a", "1,no", "0,yes", target=["b", "a"])
    assert (flags.schema.task, flags.schema.classes, flags.targets.tolist()) == (
        "multilabel",
        ["b", "a"],
        [[1, 0], [0, 1]],
    )
    assert labelled("b,a", "1,0", "0,1", target=["b", "a"], task="multiclass").targets.tolist() == [0, 1]
    assert labelled("b,a", "1,0.5", "9,1", target=["b", "a"]).schema.task == "regression"


def test_a_row_for_each_label(lay):
    root = lay("train/a.jpg", "train/b.jpg", train="id,y\na,Lung Mass\nb,Edema\na,Edema\n")
    data = read(root, task="multilabel")
    assert (data.schema.classes, data.targets.tolist()) == (["Edema", "Lung Mass"], [[1, 1], [1, 0]])


@pytest.mark.parametrize("again", ["clear road", "haze"])
def test_a_repeated_id_does_not_turn_lists_of_labels_into_classes(lay, again):
    cells = ["clear road", "clear road water", "haze road", "haze", "haze water", "clear water", again]
    table = "id,tags\n" + "".join(f"i{at % 6},{cell}\n" for at, cell in enumerate(cells))
    data = read(lay(*(f"train/i{at}.jpg" for at in range(6)), train=table))
    assert data.schema.classes == ["clear", "haze", "road", "water"]
    assert data.targets[0].tolist() == [1, again == "haze", 1, 0]


def test_a_column_of_folds_is_no_target_unless_the_sample_asks_for_it(lay, labelled):
    assert labelled("folded,kfold", "0,0", "1,1").schema.targets == ["folded"]
    lay(sample_submission="id,fold,tear\n")
    assert labelled("fold,tear", "0,1", "1,0").schema.targets == ["fold", "tear"]


def test_a_blank_among_yes_and_no_is_a_missing_label(labelled):
    np.testing.assert_equal(labelled("p,q", "yes,no", "NA,yes", target=["p", "q"]).targets, [[1, 0], [np.nan, 1]])
    with pytest.raises(UserError, match=r"no value for p, q \(first: i1"):
        labelled("p,q", "yes,no", "NA,", "no,no", target=["p", "q"])


def test_labels_that_are_all_empty_are_refused(labelled):
    with pytest.raises(UserError, match="needs two classes"):
        labelled("y", "[]", "[]", task="multilabel")
    with pytest.raises(UserError, match=r"train\.csv"):
        labelled("ClassId,rle", ",", ",", target="rle")


def test_mask_files_in_a_zip_pair_by_name(shared):
    data = read(shared / "segmentation")
    assert (len(data), data.schema.task, len(data.schema.classes), data.problems) == (40, "segmentation", 1, [])
    with zipfile.ZipFile(shared / "segmentation" / "masks.zip") as archive:
        expected = np.asarray(Image.open(archive.open("masks/IDRiD_07_OD.tif")).resize((536, 356), Image.NEAREST))
    mask = data.masks.load(data.ids.tolist().index("IDRiD_07.jpg"), (2848, 4288), (356, 536))[..., 0]
    assert (mask & expected).sum() / (mask | expected).sum() > 0.95


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("train", "train_masks"),
        ("train/images", "train/masks"),
        ("train/image", "train/label"),
        ("images/train", "masks/train"),
        ("images", "ground_truth"),
        ("ISIC_Training_Input", "ISIC_Training_GroundTruth"),
    ],
)
def test_mask_folders(lay, images, masks):
    root = lay(f"{images}/1.jpg", f"{images}/11.jpg", f"{images}/2.jpg")
    (root / masks).mkdir(parents=True)
    for name, rows in (("1", 1), ("11", 3)):
        Image.fromarray((np.arange(16).reshape(4, 4) < 4 * rows).astype(np.uint8) * 255).save(
            root / masks / f"{name}_m.png"
        )
    with pytest.raises(UserError, match=r"1 of 3 ids have no single mask .*first: 2\.jpg"):
        read(root)
    data = read(root, missing="skip")
    assert [data.masks.load(at, (4, 4), (4, 4)).sum() for at in range(2)] == [4, 12]


@pytest.fixture
def masked(lay):
    """Two images with mask files, in the folder masked/."""
    root = lay("masked/images/a.jpg", "masked/images/b.jpg") / "masked"
    (root / "masks").mkdir()
    for name in "ab":
        (root / f"masks/{name}_m.png").write_bytes(encoded(np.eye(4, dtype=np.uint8)))
    return root


@pytest.mark.parametrize(
    ("table", "settings", "task"),
    [
        ("id,patient\na,p\nb,q\n", {"group": "patient"}, "segmentation"),
        ("id,mask\na,a_m.png\nb,b_m.png\n", {}, "segmentation"),
        ("id,mask\na,a_m.png\nb,b_m.png\n", {"target": "mask"}, "segmentation"),
        ("id,y\na,0\nb,1\n", {}, "binary"),
        ("id,y\na,0\nb,1\n", {"task": "segmentation"}, "segmentation"),
    ],
)
def test_mask_files_are_the_target_beside_a_table_without_labels(masked, table, settings, task):
    (masked / "train.csv").write_text(table)
    assert read(masked, **settings).schema.task == task


@pytest.mark.parametrize("table", ["id,rle\nc,1 2\nd,\n", "id,y\nc,0\nd,1\n"], ids=["run lengths", "classes"])
def test_mask_files_are_not_mixed_with_other_labels(lay, masked, table):
    other = lay("other/train/c.jpg", "other/train/d.jpg") / "other"
    (other / "train.csv").write_text(table)
    for main, external in (masked, other), (other, masked):
        with pytest.raises(UserError, match="has mask files"):
            read(main, external=external)


@pytest.mark.parametrize(
    ("table", "classes", "areas"),
    [
        ("k,EncodedPixels\na.jpg_x_1,1 2\na.jpg_y,2 3\nb.jpg_x_1,\nb.jpg_y,5 1\n", ["x_1", "y"], [[2, 3], [0, 1]]),
        ("k,ClassId,EncodedPixels\na.jpg,10,2 3\na.jpg,2,1 2\nb.jpg,10,5 1\n", ["2", "10"], [[2, 3], [0, 1]]),
        ("k,rle\na,9 3\na,1 2\nb,-1\n", ["rle"], [[5], [0]]),
    ],
)
def test_run_length_tables(lay, table, classes, areas):
    data = read(lay("train/a.jpg", "train/b.jpg", train=table))
    assert (data.schema.task, data.schema.classes, data.problems) == ("segmentation", classes, [])
    assert [data.masks.load(at, (4, 4), (4, 4)).sum(axis=(0, 1)).tolist() for at in range(2)] == areas


# Records and arrays


def test_tfrecords_bring_their_labels_or_take_them_from_a_table(shared):
    data = read(shared / "tfrecord")
    assert np.bincount(data.targets).tolist() == [13, 5, 10, 18, 14, 12, 9, 17, 16, 14]
    assert len(read_test(data.test, data.schema)) == 128 and data.test.name == "cifar10_test.tfrecord"
    frame = pd.DataFrame({"key": data.ids, "high": data.targets > 4})[:100][::-1]
    joined = read(shared / "tfrecord" / "*_train.tfrecord", frame)
    assert joined.targets.tolist() == (data.targets[:100] > 4).tolist() and contents(joined) == contents(data)[:100]
    assert "28 of 128 images have no row" in joined.problems[0]


def test_long_numbers_in_records_stay_exact_ids(tmp_path):
    ids = [2**62 + 1, 2**62 + 2]
    write_tfrecord(tmp_path / "train.tfrec", [{"image": encoded(np.zeros((4, 4), np.uint8)), "id": id} for id in ids])
    data = read(tmp_path, pd.DataFrame({"id": ids[::-1], "y": ["b", "a"]}))
    assert data.ids.tolist() == ["4611686018427387905", "4611686018427387906"] and names(data) == ["a", "b"]


@pytest.fixture
def greys(shared):
    return np.stack(
        [Image.open(path).convert("L").resize((8, 8)) for path in sorted(shared.glob("flowers/roses/*"))[:6]]
    )


@pytest.mark.parametrize("labels", ["y_train.npy", "train_label.npy", "train.csv"])
def test_arrays_with_labels(tmp_path, greys, labels):
    np.save(tmp_path / "x_train.npy", greys[:4])
    np.save(tmp_path / "x_test.npy", greys[4:])
    if labels.endswith("npy"):
        np.save(tmp_path / labels, [2, 0, 1, 0])
    else:
        (tmp_path / labels).write_text("label\n2\n0\n1\n0\n")
    data = read(tmp_path)
    assert data.targets.tolist() == [2, 0, 1, 0] and (load(data.source, 2)[..., 0] == greys[2]).all()
    assert (load(read_test(data.test, data.schema).source, 1)[..., 0] == greys[5]).all()
    with pytest.raises(UserError, match=r"has 2 rows for 4 images"):
        read(tmp_path, pd.DataFrame({"label": [0, 1]}))


def test_a_label_array_may_be_one_hot_but_holds_no_masks(tmp_path, greys):
    np.save(tmp_path / "x_train.npy", greys[:4])
    np.save(tmp_path / "y_train.npy", np.eye(3)[[2, 0, 1, 0]])
    assert read(tmp_path).targets.tolist() == [2, 0, 1, 0]
    assert read(tmp_path, target="label_0").targets.tolist() == [0, 1, 0, 1]
    np.save(tmp_path / "y_train.npy", greys[:4] > 99)
    with pytest.raises(UserError, match=r"y_train\.npy cannot be read as an array of labels"):
        read(tmp_path)


@pytest.mark.parametrize("first", [0, 1])
def test_pixel_tables_count_their_ids_as_the_sample_does(tmp_path, greys, first):
    pixels = pd.DataFrame(greys.reshape(6, -1)).add_prefix("pixel")
    pixels[:4].assign(label=[2, 0, 1, 0]).to_csv(tmp_path / "train.csv", index=False)
    pixels[4:].to_csv(tmp_path / "test.csv", index=False)
    (tmp_path / "sample_submission.csv").write_text(f"ImageId,Label\n{first + 1},0\n{first},0\n")
    data = read(tmp_path)
    assert list(data.table.columns) == ["ImageId", "label"] and (load(data.source, 3)[..., 0] == greys[3]).all()
    test = read_test(data.test, data.schema, data.sample)
    assert test.ids.tolist() == [str(first), str(first + 1)] and (load(test.source, 0)[..., 0] == greys[4]).all()


# External data, test data and fingerprints


def test_external_data_in_any_layout(lay):
    root = lay("main/train/a.jpg", "main/train/b.jpg", "folders/dog/c.jpg", "folders/fox/a")
    (root / "main/train.csv").write_text("id,age,kind\na,3,cat\nb,4,dog\n")
    settings = {"target": "kind", "external": [root / "folders"]}
    with pytest.raises(UserError, match="lacks the classes fox"):
        read(root / "main", **settings)
    data = read(root / "main", classes=["cat", "dog", "fox"], **settings)
    assert names(data) == ["cat", "dog", "dog", "fox"] and contents(data) == list(lay.bytes.values())
    assert data.roles.tolist() == [0, 0] + [TRAIN_ONLY] * 2 and data.table.age.tolist() == ["3", "4", "", ""]


def test_external_data_has_its_own_images_and_needs_the_target(lay):
    root = lay("train/a.jpg", "train/b.jpg", "more/a.jpg", train="id,y\na,0\nb,1\n", more="name,Y,z\na,0,1\n")
    data = read(root, external=root / "more.csv")
    assert contents(data)[2] == lay.bytes["more/a.jpg"]
    with pytest.raises(UserError, match=r"more\.csv lacks the training data's y"):
        read(lay(more="name,w,z\na,0,1\n"), external=root / "more.csv")


def test_an_external_column_never_stands_in_for_another_of_the_training_table(lay):
    root = lay("train/a.jpg", "train/b.jpg", "more/c.jpg", train="id,y,z\na,0,1\nb,1,0\n", more="id,y\nc,1\n")
    with pytest.raises(UserError, match=r"more\.csv lacks the training data's z"):
        read(root, target="z", external=root / "more.csv")


def test_a_sample_may_go_by_another_column_of_the_test_table(lay):
    root = lay(*(f"test/{at}.jpg" for at in range(4)), test="id,side\n0,L\n1,R\n2,L\n3,X\n", form="side,y\nR,0\nL,0\n")
    test = read_test(root / "test", Schema("binary", "id"), root / "form.csv")
    assert test.ids.tolist() == ["L", "R", "L"] and contents(test) == list(lay.bytes.values())[:3]


def test_the_sample_decides_the_test_ids(lay):
    root = lay(
        "test/007.jpg", "test/1e5.jpg", "test/spare.jpg", form="y,id\n0,1e5\n0,007\n", wrong="id,y\n7,0\n8,0\n007,0\n"
    )
    schema = Schema("binary", "id", suffixed=False)
    assert read_test(root / "test", schema).ids.tolist() == ["007", "1e5", "spare"]
    test = read_test(root / "test", schema, root / "form.csv")
    assert test.ids.tolist() == ["1e5", "007"] and contents(test)[0] == lay.bytes["test/1e5.jpg"]
    with pytest.raises(UserError, match=r"wrong\.csv: 2 of 3 ids have no image .*first: 7, row 2"):
        read_test(root / "test", schema, root / "wrong.csv")


def test_the_fingerprint_says_what_changed_and_ignores_the_mount(lay, tmp_path):
    root = lay("train/a.jpg", "train/b.jpg", train="id,y\na,0\nb,1\n")
    before = fingerprint(read(root))
    assert before["ids"] == "59b271ae1bbcb1d3"
    assert fingerprint(read(shutil.copytree(root, tmp_path.with_suffix(".moved")))) == before

    def changed():
        return [part for part, value in fingerprint(read(root)).items() if value != before[part]]

    lay(train="id,y\na,1\nb,0\n")
    assert changed() == ["labels"]
    lay("train/a.jpg", train="id,y\na,0\nb,1\n")
    assert changed() == ["images"]


# The five competitions


def opened(competition, **more):
    settings = {name: value for name, value in competition.settings.items() if name in ("group", "external")}
    data = read(competition.root, **settings, **more)
    assert data.problems == [] and data.sample == competition.root / "sample_submission.csv"
    test = read_test(data.test, data.schema, data.sample, more.get("images"))
    from_root = read_test(competition.root, data.schema, like=more.get("images"))
    assert test.table.equals(from_root.table) and contents(test) == contents(from_root)
    return data, test


@pytest.mark.parametrize(("images", "place"), [(None, "jpeg/train"), ("train", ".dcm"), ("tfrecords", "train00")])
def test_siim_isic_in_each_of_its_forms(shared, tmp_path, images, place):
    competition = competitions.siim_isic(shared, tmp_path, 12, 8)
    data, test = opened(competition, images=images)
    assert (data.schema.task, data.schema.id, data.schema.targets) == ("binary", "image_name", ["target"])
    assert place in data.source.name(0) and place.replace("train", "test") in test.source.name(0)
    assert sorted(test.ids) == sorted(competition.truth.image_name)
    table = pd.read_csv(tmp_path / "test.csv", index_col=0)
    assert test.table.patient_id.tolist() == table.patient_id[test.ids].tolist()
    for part, folder in ((data, "train"), (test, "test")):
        expected = np.asarray(Image.open(tmp_path / "jpeg" / folder / f"{part.ids[5]}.jpg"), float)
        assert abs(load(part.source, 5) - expected).mean() < 8


def test_only_the_chosen_images_are_listed_in_full(shared, tmp_path, monkeypatch):
    from kitlib.data import tree

    competitions.siim_isic(shared, tmp_path, 12, 8)
    listed, entries = set(), tree.entries
    monkeypatch.setattr(tree, "entries", lambda at, limit=None: (limit or listed.add(at), entries(at, limit))[1])
    read(tmp_path)
    assert listed <= {tmp_path, tmp_path / "jpeg", tmp_path / "jpeg" / "train"}


def test_siim_isic_with_an_earlier_year(shared, tmp_path):
    data, _ = opened(competitions.siim_isic_external(shared, tmp_path, 12, 4, 6))
    assert (data.roles == TRAIN_ONLY).tolist() == [False] * 12 + [True] * 6
    assert data.targets[12:].tolist() == [0, 0, 1] * 2 and set(data.table.patient_id[12:]) == {""}


def test_cdiscount(shared, tmp_path):
    competition = competitions.cdiscount(shared, tmp_path, 12, 4)
    data, test = opened(competition)
    assert (len(data), data.groups.max() + 1, data.schema.id) == (30, 12, "_id")
    assert names(data)[:3] == ["1000010653", "1000004079", "1000004079"]
    assert len(test) == 10 and set(test.ids) == set(competition.truth["_id"])


def test_clouds(shared, tmp_path):
    competition = competitions.clouds(shared, tmp_path, 6, 3)
    data, test = opened(competition)
    assert (len(data), data.schema.classes) == (6, competitions.CLOUDS)
    masks = data.masks.load(2, (140, 210), (140, 210))
    table = pd.read_csv(tmp_path / "train.csv", keep_default_na=False, index_col=0).EncodedPixels
    for at, name in enumerate(competitions.CLOUDS):
        assert competitions.run_lengths(masks[..., at]) == table[f"{data.ids[2]}_{name}"]
    assert sorted(test.ids) == sorted(path.name for path in (tmp_path / "test_images").iterdir())


def test_ranzcr(shared, tmp_path):
    competition = competitions.ranzcr(shared, tmp_path, side=32)
    table = pd.read_csv(tmp_path / "train.csv", index_col=0)[competitions.CATHETERS]
    for images in (None, "train_tfrecords"):
        data, test = opened(competition, images=images)
        assert (data.schema.task, data.schema.classes) == ("multilabel", competitions.CATHETERS)
        assert len(data) == len(table) and (data.targets == table.loc[data.ids].to_numpy()).all()
        assert sorted(test.ids) == sorted(competition.truth.StudyInstanceUID)


# Arguments and messages


@pytest.mark.parametrize(
    "wrong",
    [{"labels": 3}, {"id": 3}, {"target": [3]}, {"task": "boxes"}, {"external": 3}, {"missing": None}],
)
def test_a_wrong_argument_is_refused_in_the_words_of_the_settings(tmp_path, wrong):
    with pytest.raises(UserError) as by_settings:
        Config(**wrong)
    with pytest.raises(UserError) as by_reader:
        read(tmp_path, **wrong)
    assert str(by_reader.value) == str(by_settings.value)


def test_two_tables_that_share_a_folder_lose_only_the_warning_of_unused_images(lay):
    train = "id,y\na,cat\nb,dog\nimages have no row,cat\n"
    root = lay("images/a.jpg", "images/b.jpg", "images/c.jpg", train=train, val="id,y\nc,cat\n")
    (problem,) = read(root, missing="skip").problems
    assert "1 of 3 ids have no image" in problem


def test_a_label_may_hold_thousands_of_digits(labelled):
    assert labelled("y", "c" + "9" * 5000, "c10").schema.classes == ["c10", "c" + "9" * 5000]


LONG = "x" * 1_000_000


@pytest.mark.parametrize(
    ("table", "settings", "cause"),
    [
        (f"id,y\na,0\nb,1\n{LONG},1\n", {}, "have no image"),
        (f"id,y\na,0\nb,1\n{LONG},1\n", {"missing": "skip"}, "are left out"),
        (f"id,y\na,0\nb,{LONG}\n", {}, "Classes"),
        (f"id,y\na,0.5\nb,{LONG}\n", {"task": "regression"}, "not a plain number"),
        (f"id,{LONG},{LONG}\na,0,0\n", {}, "several columns named"),
        (f"id,p,{LONG}\na,0,1\nb,1,0\n", {}, "which column"),
        (f"id,{LONG}\na,1\nb,1\n", {}, "every row has the same"),
        (f"{LONG},y\na,0\nb,1\n", {}, "Id:"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_very_long_cell_is_cut_in_every_message(lay, table, settings, cause):
    try:
        said = describe(summarise(read(lay("train/a.jpg", "train/b.jpg", train=table), **settings)))
    except UserError as error:
        said = str(error)
    assert cause in said
    assert " characters)" in said
    assert len(said) < 1000


def test_validation_rows_from_a_single_class_folder(lay):
    data = read(lay("pets/train/a/1.jpg", "pets/train/b/1.jpg", "pets/val/b/1.jpg") / "pets")
    assert names(data) == ["a", "b", "b"] and data.roles.tolist() == [0, 0, VALIDATION]


def test_ids_may_lead_into_several_folders(lay):
    data = read(lay("train/1.jpg", "extra/1.jpg", train="path,y\ntrain/1.jpg,a\nextra/1.jpg,b\n"))
    assert contents(data) == list(lay.bytes.values())
