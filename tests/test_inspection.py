"""Metadata, the warnings of inspect, export and the built-in sample."""

import json
import os
import shutil

import competitions
import numpy as np
import pandas as pd
import pytest
from laying import read_test
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from kitlib.base.errors import UserError
from kitlib.data.export import export
from kitlib.data.meta import check_meta, encode_meta, fit_meta, meta_width
from kitlib.data.reader import describe, examine, read, write_practice_data
from kitlib.loading.decode import load


def test_metadata_is_fitted_on_the_training_rows_with_blanks_and_unseen_values():
    train = pd.DataFrame({"age": ["20", "40", "", "inf"], "sex": ["m", "F", "f", ""]})
    fitted = json.loads(json.dumps(fit_meta(train, ["age", "Sex"])))
    encoded = encode_meta(fitted, pd.DataFrame({"age": ["50", "", "30"], "sex": ["M", "other", ""]}))
    assert encoded.dtype == np.float32 and meta_width(fitted) == 5
    assert encoded.tolist() == [[2, 0, 0, 1, 0], [0, 1, 0, 0, 1], [0, 0, 0, 0, 1]]
    with pytest.raises(UserError, match="has no column 'sex'"):
        encode_meta(fitted, train[["age"]])


def test_columns_that_give_the_label_away_are_refused(shared, tmp_path):
    settings = competitions.siim_isic_external(shared, tmp_path, 48, 4, 24).settings
    data = read(settings["data"], group="patient_id", external=settings["external"])
    check_meta(data, settings["meta"])
    for name, cause in (("diagnosis", "gives the label away"), ("target", "gives the label away")):
        with pytest.raises(UserError, match=cause):
            check_meta(data, ["sex", name])


def test_the_summary_says_what_was_understood(shared):
    summary = json.loads(json.dumps(examine(read(shared / "chest", target="projection"))))
    assert (summary["images"], summary["task"], summary["classes"]) == (120, "binary", {"ap": 86, "pa": 34})
    assert summary["problems"] == [] and "the same patient_id stay in one fold" in describe(summary)
    assert "Id:      image_id\nTarget:  projection\nClasses: 2: ap (86), pa (34)" in describe(summary)


def test_real_identical_images_are_found(shared):
    summary = examine(read(shared / "retina", target="Retinopathy grade"))
    assert summary["groups"] < 100


def test_export_writes_class_folders_that_no_id_or_class_can_leave(shared, tmp_path):
    frame = pd.DataFrame({"id": ["IDRiD_001", "IDRiD_002", "IDRiD_001"], "y": ["../up", "a/b", "../up"]})
    data, out = read(shared / "retina", frame), tmp_path / "out"
    assert export(data, 64, out, "png") == 3
    files = sorted(str(path.relative_to(out)) for path in tmp_path.rglob("*.png"))
    assert files == ["_._up/IDRiD_001.png", "_._up/IDRiD_001_2.png", "a_b/IDRiD_002.png"]
    assert (np.asarray(Image.open(out / files[2])) == load(data.source, 1, 64)).all()
    with pytest.raises(UserError, match="not an empty folder"):
        export(data, 64, out)


def test_export_takes_file_names_that_are_not_utf8(tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "in" / os.fsdecode(b"caf\xe9.png"))
    export(read(tmp_path / "in"), 8, tmp_path / "out")
    assert os.listdir(tmp_path / "out/images") == ["caf_.jpg"]


def test_export_of_other_tasks_keeps_labels_and_masks(shared, tmp_path):
    frame = pd.read_csv(shared / "chest" / "data.csv", dtype=str)[:4]
    data = read(shared / "chest", frame, target="admission_offset", task="regression")
    export(data, 32, tmp_path / "values")
    again = read(tmp_path / "values", target="admission_offset", task="regression")
    assert (again.targets == data.targets).all() and Image.open(again.source.name(0)).mode == "L"

    data = read(competitions.clouds(shared, tmp_path / "clouds", 2, 1).root)
    export(data, 70, tmp_path / "out")
    for at, name in enumerate(data.schema.classes):
        mask = np.asarray(Image.open(tmp_path / "out" / "masks" / name / data.ids[1].replace("jpg", "png")))
        assert (mask == 255 * data.masks.load(1, (140, 210), (70, 105))[..., at]).all()


def test_the_sample_is_a_learnable_competition_with_the_same_bytes_each_time(tmp_path):
    root = write_practice_data(tmp_path / "sample")
    data = read(root)
    test = read_test(data.test, data.schema, data.sample)
    assert (len(data), len(test), data.schema.classes, data.problems) == (1497, 300, list("0123456789"), [])
    known, asked = ([load(part.source, at)[::2, ::2, 0].ravel() for at in range(len(part))] for part in (data, test))
    truth = load_digits().target[[int(id[-4:]) for id in test.ids]]
    assert KNeighborsClassifier(1).fit(known, data.targets).score(asked, truth) > 0.97

    written, before = (root / "train.csv").stat().st_mtime_ns, data.source.fingerprint()
    assert (write_practice_data(root) / "train.csv").stat().st_mtime_ns == written
    shutil.rmtree(root)
    assert read(write_practice_data(root)).source.fingerprint() == before
