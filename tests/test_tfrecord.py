import gzip
import random
import zlib

import numpy as np
import pytest
from writers import example, framed, plain_crc32c, write_tfrecord

from kitlib.base.errors import UserError
from kitlib.data import shards
from kitlib.data.formats import read_tfrecords
from kitlib.loading.decode import decode, load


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
        (lambda record: gzip.compress(record)[:-3], "damaged gzip"),
        (lambda record: record[:500] + b"x" + record[501:], "record 1 does not match its checksum"),
        (lambda record: record + framed(b"plain text"), ""),
        (lambda record: record + framed(example({"id": "a"})), "image"),
        (lambda record: framed(example({"id": "a"})), "no single feature holds an image"),
        (lambda record: b"", "no records"),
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


def test_the_checksum_matches_the_plain_algorithm_at_every_kind_of_length():
    assert shards.crc32c(b"123456789") == 0xE3069283
    data = random.Random(0).randbytes(110_000)
    for length in [*range(0, 900, 7), *(209 * 2**k + step for k in range(10) for step in (-1, 0, 1))]:
        assert shards.crc32c(data[:length]) == plain_crc32c(data[:length])


@pytest.mark.parametrize(
    "pack", [gzip.compress, zlib.compress, lambda data: gzip.compress(data[:70_000]) + gzip.compress(data[70_000:])]
)
@pytest.mark.parametrize("block", [10_000, 1 << 22])
def test_compressed_shards_give_the_same_in_any_order(train, tmp_path, monkeypatch, pack, block):
    monkeypatch.setattr(shards, "BLOCK_BYTES", block)
    (tmp_path / "a.tfrec").write_bytes(pack(train.read_bytes()))
    (table, source), (plain_table, plain) = read_tfrecords([tmp_path / "a.tfrec"]), read_tfrecords([train])
    assert table.equals(plain_table) and source.fingerprint() == plain.fingerprint()
    assert all(source.fetch(i) == plain.fetch(i) for i in random.Random(0).sample(range(128), 128))


def test_bare_pixels_with_their_shape_are_read(jpeg, tmp_path):
    pixels = decode(jpeg, "x").pixels[:20, :30]
    path = write_tfrecord(tmp_path / "a.tfrec", [{"image_raw": pixels.tobytes(), "height": 20, "width": 30}])
    assert np.array_equal(load(read_tfrecords([path])[1], 0), pixels)
