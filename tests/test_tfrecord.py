import gzip
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from writers import example, framed, plain_crc32c, write_tfrecord

from kitlib.base.errors import UserError
from kitlib.data.formats import tfrecord
from kitlib.data.formats.tfrecord import crc32c, read_tfrecords
from kitlib.loading.decode import decode, load


@pytest.fixture
def train(shared):
    return shared / "tfrecord/cifar10_train.tfrecord"


@pytest.fixture
def jpeg(shared):
    return (shared / "formats/pillow/hopper.jpg").read_bytes()


def test_the_checksum_matches_the_plain_algorithm_at_every_kind_of_length():
    assert crc32c(b"123456789") == 0xE3069283
    data = random.Random(0).randbytes(110_000)
    for length in [*range(0, 900, 7), *(209 * 2**k + step for k in range(10) for step in (-1, 0, 1))]:
        assert crc32c(data[:length]) == plain_crc32c(data[:length])


def test_shards_that_tensorflow_wrote_are_read_whole(shared, train):
    table, source = read_tfrecords([train, shared / "tfrecord/cifar10_test.tfrecord"])
    assert list(table.columns) == ["id", "label"] and table["id"].nunique() == len(source) == 256
    assert np.bincount(table["label"][:128]).tolist() == [13, 5, 10, 18, 14, 12, 9, 17, 16, 14]
    assert np.bincount(table["label"][128:]).tolist() == [17, 15, 18, 12, 11, 16, 5, 11, 17, 6]
    assert {load(source, i).shape for i in range(256)} == {(32, 32, 3)}
    assert source.name(130).endswith("cifar10_test.tfrecord, record 3")


@pytest.mark.parametrize(
    "pack", [gzip.compress, zlib.compress, lambda data: gzip.compress(data[:70_000]) + gzip.compress(data[70_000:])]
)
@pytest.mark.parametrize("block", [10_000, 1 << 22])
def test_compressed_shards_give_the_same_in_any_order(train, tmp_path, monkeypatch, pack, block):
    monkeypatch.setattr(tfrecord, "BLOCK_BYTES", block)
    (tmp_path / "a.tfrec").write_bytes(pack(train.read_bytes()))
    (table, source), (plain_table, plain) = read_tfrecords([tmp_path / "a.tfrec"]), read_tfrecords([train])
    assert table.equals(plain_table) and source.fingerprint() == plain.fingerprint()
    assert all(source.fetch(i) == plain.fetch(i) for i in random.Random(0).sample(range(128), 128))


def test_threads_inflate_each_part_of_a_gzip_shard_once(train, tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord, "BLOCK_BYTES", 20_000)
    (tmp_path / "a.tfrec").write_bytes(gzip.compress(train.read_bytes(), 1))
    source = read_tfrecords([tmp_path / "a.tfrec"])[1]
    blocks, inflate = [], tfrecord.Gzipped.inflate
    monkeypatch.setattr(
        tfrecord.Gzipped, "inflate", lambda file, number: blocks.append(number) or inflate(file, number)
    )
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(source.fetch, [i ^ 15 for i in range(128)]))
    assert sorted(blocks) == list(range(train.stat().st_size // 20_000 + 1))


def test_features_keep_their_values(jpeg, tmp_path, capsys):
    records = [
        {"jpg": jpeg, "name": "BM007", "big": 2**62 + 1, "age": 0.1, "tags": [3, -1], "blob": b"\0\1"},
        {"jpg": jpeg, "name": "é", "age": -2.5, "tags": ["a", "b"]},
    ]
    table, source = read_tfrecords([write_tfrecord(tmp_path / "a.tfrec", records)])
    assert table.to_dict("list") == {
        "age": [0.1, -2.5],
        "big": [2**62 + 1, ""],
        "name": ["BM007", "é"],
        "tags": ["3 -1", "a b"],
    }
    assert source.fetch(1) == jpeg and "blob" in capsys.readouterr().err


def test_bare_pixels_with_their_shape_are_read(jpeg, tmp_path):
    pixels = decode(jpeg, "x").pixels[:20, :30]
    path = write_tfrecord(tmp_path / "a.tfrec", [{"image_raw": pixels.tobytes(), "height": 20, "width": 30}])
    assert np.array_equal(load(read_tfrecords([path])[1], 0), pixels)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda record: record + record[:-1], "record 2 is cut off"),
        (lambda record: record + record[:500] + b"x" + record[501:], "record 2 does not match its checksum"),
        (lambda record: record + b"x" + record[1:], "record 2 has a bad header"),
        (lambda record: gzip.compress(record)[:-3], "damaged gzip"),
        (lambda record: record + framed(b"plain text"), "record 2 is not a tf.train.Example"),
        (lambda record: record + framed(example({"id": "a"})), "record 2 has no image"),
        (lambda record: framed(example({"id": "a"})), "no features that hold an image"),
        (lambda record: b"", "no records"),
    ],
)
def test_faults_name_the_file_and_the_record(jpeg, tmp_path, spoil, message):
    (tmp_path / "a.tfrec").write_bytes(spoil(framed(example({"image": jpeg}))))
    with pytest.raises(UserError, match=rf"a\.tfrec.*{message}"):
        read_tfrecords([tmp_path / "a.tfrec"])


def test_the_fingerprint_notices_one_changed_bit(jpeg, tmp_path):
    changed = jpeg[:3000] + bytes([jpeg[3000] ^ 1]) + jpeg[3001:]
    first, second = (read_tfrecords([write_tfrecord(tmp_path / "a", [{"image": data}])]) for data in (jpeg, changed))
    assert first[1].fingerprint() != second[1].fingerprint() and len(first[0]) == 1
