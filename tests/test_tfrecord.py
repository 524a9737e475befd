import gzip

import numpy as np
import pytest
from writers import example, framed, write_tfrecord

from kitlib.base.errors import UserError
from kitlib.data.formats import read_tfrecords
from kitlib.loading.decode import load


@pytest.fixture
def train(shared):
    return shared / "tfrecord/cifar10_train.tfrecord"


@pytest.fixture
def jpeg(shared):
    return (shared / "formats/pillow/hopper.jpg").read_bytes()


def test_shards_that_tensorflow_wrote_are_read_whole(shared, train):
    table, source = read_tfrecords([train, shared / "tfrecord/cifar10_test.tfrecord"])
    assert list(table.columns) == ["id", "label"] and table["id"].nunique() == len(source) == 256
    assert np.bincount(table["label"][:128]).tolist() == [13, 5, 10, 18, 14, 12, 9, 17, 16, 14]
    assert np.bincount(table["label"][128:]).tolist() == [17, 15, 18, 12, 11, 16, 5, 11, 17, 6]
    assert {load(source, i).shape for i in range(256)} == {(32, 32, 3)}
    assert source.name(130).count("cifar10_test.tfrecord") == 1


def test_features_keep_their_values(jpeg, tmp_path):
    records = [
        {"image": jpeg, "name": "BM007", "big": 2**62 + 1, "age": 0.1, "tags": [3, -1], "blob": b"\0\1"},
        {"image": jpeg, "name": "é", "age": -2.5, "tags": ["a", "b"]},
    ]
    table, source = read_tfrecords([write_tfrecord(tmp_path / "a.tfrec", records)])
    assert table.to_dict("list") == {
        "age": [0.1, -2.5],
        "big": [2**62 + 1, ""],
        "name": ["BM007", "é"],
        "tags": ["3 -1", "a b"],
    }
    assert source.fetch(1) == jpeg


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda record: record + record[:-1], "cut off"),
        (lambda record: gzip.compress(record), "uncompressed"),
        (lambda record: record + framed(b"plain text"), ""),
        (lambda record: record + framed(example({"id": "a"})), "image"),
        (lambda record: framed(example({"id": "a"})), "no single feature holds an image"),
        (lambda record: b"", "cut off"),
    ],
)
def test_faults_name_the_file(jpeg, tmp_path, spoil, message):
    (tmp_path / "a.tfrec").write_bytes(spoil(framed(example({"image": jpeg}))))
    with pytest.raises(UserError, match=rf"a\.tfrec.*{message}"):
        read_tfrecords([tmp_path / "a.tfrec"])


def test_the_fingerprint_notices_one_changed_bit(jpeg, tmp_path):
    changed = jpeg[:3000] + bytes([jpeg[3000] ^ 1]) + jpeg[3001:]
    first, second = (read_tfrecords([write_tfrecord(tmp_path / "a", [{"image": data}])]) for data in (jpeg, changed))
    assert first[1].fingerprint() != second[1].fingerprint() and len(first[0]) == 1
