import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from writers import encoded, write_bson

from kitlib.base.errors import UserError
from kitlib.data import formats, tree
from kitlib.data.formats import read_bson
from kitlib.loading import scanning
from kitlib.loading import source as disk
from kitlib.loading.decode import decode
from kitlib.loading.source import Files
from kitlib.loading.views import Joined, Subset


@pytest.fixture
def photos(shared):
    return sorted((shared / "flowers/daisy").iterdir())[:10]


def fetched(source):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(source.fetch, range(len(source))))


def flip_bit(path, at):
    """Changes neither the size nor the modification time."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_zip(path, contents, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as file:
        for name, data in contents.items():
            file.writestr(name, data)
    return path


def opened(path):
    return tree.Archive(path, tree.members(path))


def test_junk_is_recognised_at_any_depth():
    junk = [".DS_Store", "a/._x.jpg", "THUMBS.DB", "__MACOSX/a/x.jpg", "a/.ipynb_checkpoints/x.jpg"]
    assert all(map(scanning.is_junk, junk))
    assert not any(map(scanning.is_junk, ["a/x.jpg", "1.2.826.jpg", "thumbs/_x.jpg"]))


def test_subsets_and_joins_keep_pictures_and_names_together(photos):
    joined = Joined([Files(photos[:3]), Files([]), Subset(Files(photos), np.array([9, 4]))])
    expected = [*photos[:3], photos[9], photos[4]]
    assert fetched(joined) == [path.read_bytes() for path in expected]
    assert [joined.name(i) for i in range(5)] == list(map(str, expected))
    assert len({Subset(joined, np.array(rows)).fingerprint() for rows in ([0, 1], [1, 0], [0], [])}) == 4


def test_a_missing_file_is_named_when_it_is_read_and_until_then_counts_as_empty(tmp_path):
    source = Files([tmp_path / "gone.jpg"])
    with pytest.raises(UserError, match=r"gone\.jpg cannot be read"):
        source.fetch(0)
    missing = source.fingerprint()
    (tmp_path / "gone.jpg").touch()
    assert Files([tmp_path / "gone.jpg"]).fingerprint() == missing


def test_a_fingerprint_follows_content_and_order_but_not_the_mount(photos, tmp_path):
    copies = [tmp_path / path.name for path in photos]
    for path, copy in zip(photos, copies, strict=True):
        shutil.copyfile(path, copy)
    before = Files(photos).fingerprint()
    assert Files(copies).fingerprint() == before != Files(copies[::-1]).fingerprint()
    flip_bit(copies[4], 5000)
    assert Files(copies).fingerprint() != before


def test_train_and_test_files_with_the_same_names_differ(shared):
    train, test = (Files([shared / "retina" / part / "IDRiD_001.jpg"]) for part in ("train", "test"))
    assert train.fingerprint() != test.fingerprint()


def test_a_large_set_is_sampled_once_but_every_size_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "WHOLE_FILES", 10)
    monkeypatch.setattr(disk, "SAMPLED_FILES", 4)
    paths, reads, read_at = [tmp_path / str(i) for i in range(50)], [], disk.read_at
    for path in paths:
        path.write_bytes(b"abc")
    monkeypatch.setattr(disk, "read_at", lambda *place: reads.append(place) or read_at(*place))
    source = Files(paths)
    before = source.fingerprint()
    assert source.fingerprint() == before and len(reads) == 4
    paths[1].write_bytes(b"abcd")
    resized = Files(paths).fingerprint()
    flip_bit(paths[-1], 1)
    assert len({before, resized, Files(paths).fingerprint()}) == 3


@given(st.lists(st.binary(min_size=1, max_size=9)), st.lists(st.integers(0, 20)))
def test_a_stream_reads_across_chunks(parts, lengths):
    stream, rest = scanning.Stream(part for part in parts), b"".join(parts)
    for length in lengths:
        assert stream.read(length) == rest[:length]
        rest = rest[length:]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_zip_is_read_by_threads_without_its_junk(photos, tmp_path, method):
    contents = {f"set/daisy/é{path.name}": path.read_bytes() for path in photos}
    junk = dict.fromkeys(["set/", "__MACOSX/set/._a.jpg", "set\\.ipynb_checkpoints\\a.jpg", "set/daisy/Thumbs.db"], b"")
    path = write_zip(tmp_path / "a.zip", junk | contents, method)
    assert tree.members(path) == list(contents)
    assert fetched(tree.open_files(path, list(contents) * 3)) == list(contents.values()) * 3


def test_member_names_never_decide_where_anything_is_written(tmp_path):
    (tmp_path / "in").mkdir()
    path = write_zip(tmp_path / "in/a.zip", {"../out.jpg": b"a", str(tmp_path / "b.jpg"): b"a", "c\\d.jpg": b"a"})
    assert fetched(opened(path)) == [b"a"] * 3
    assert tree.read_bytes(path / "c/d.jpg") == b"a"
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_a_zip_is_listed_once_however_many_members_are_looked_into(photos, tmp_path, monkeypatch):
    path = write_zip(tmp_path / "a.zip", {path.stem: path.read_bytes() for path in photos})
    listings, infolist = [], zipfile.ZipFile.infolist
    monkeypatch.setattr(zipfile.ZipFile, "infolist", lambda file: listings.append(file) or infolist(file))
    assert all(tree.is_image(path, photo.stem) for photo in photos) and len(listings) == 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000", "AVIF"])
def test_a_picture_without_an_extension_is_known_by_its_content(tmp_path, format):
    (tmp_path / "a").write_bytes(encoded(np.zeros((16, 16, 3), np.uint8), format))
    assert tree.is_image(tmp_path, "a")


@pytest.mark.parametrize(
    "content", [b"RIFF\0\0\0\0WAVEfmt ", b"BMI of each patient", b""], ids=["sound", "text", "empty"]
)
def test_other_content_is_no_picture(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    assert not tree.is_image(tmp_path, "a")


def test_a_zip_fingerprint_follows_the_members(tmp_path):
    prints = [
        opened(write_zip(tmp_path / "a.zip", {"a": data}, method)).fingerprint()
        for data, method in [(b"one", zipfile.ZIP_STORED), (b"one", zipfile.ZIP_DEFLATED), (b"two", zipfile.ZIP_STORED)]
    ]
    assert prints[0] == prints[1] != prints[2]


def test_zip_faults_are_named(photos, tmp_path):
    path = write_zip(tmp_path / "a.zip", {"x.jpg": photos[0].read_bytes()}, zipfile.ZIP_STORED)
    flip_bit(path, 500)
    with pytest.raises(UserError, match=r"a\.zip/x\.jpg is damaged"):
        tree.read_bytes(path / "x.jpg")
    with pytest.raises(UserError, match=r"y\.jpg is missing"):
        tree.read_bytes(path / "y.jpg")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"a\.zip is not a whole zip"):
        tree.members(path)
    with pytest.raises(UserError, match="two different files named a/b"):
        tree.members(write_zip(path, {"a/b": b"1", "a\\b": b"2"}))
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("a", b"1")
        file.getinfo("a").compress_type = 9  # Deflate64, which Windows writes
    with pytest.raises(UserError, match="damaged or encrypted"):
        opened(path).fetch(0)


def test_bson_gives_a_row_for_each_picture(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "CHUNK_BYTES", 10_000)
    pictures = [{"picture": path.read_bytes()} for path in photos[:6]]
    products = [
        {"_id": 0, "imgs": pictures[:1], "category_id": 1000010653},
        {"category_id": 7, "note": "other", "imgs": pictures[1:5], "_id": 2**62 + 1},
        {"_id": "007", "category_id": 7, "imgs": pictures[5:]},
    ]
    path = write_bson(tmp_path / "train.bson", products)
    table, source = read_bson(path)
    assert table.to_dict("list") == {
        "_id": ["0", *["4611686018427387905"] * 4, "007"],
        "category_id": ["1000010653", *["7"] * 5],
    }
    assert fetched(source) == [path.read_bytes() for path in photos[:6]]
    assert source.offsets.nbytes + source.lengths.nbytes == 12 * 6
    before = source.fingerprint()
    flip_bit(path, 5000)
    assert read_bson(path)[1].fingerprint() != before


def test_unlabelled_bson_from_pymongo_is_read(tmp_path):
    bson = pytest.importorskip("bson")
    product = {
        "_id": bson.ObjectId("ab" * 12),
        "new": True,
        "price": 1.5,
        "imgs": [{"url": None, "picture": b"jpeg"}],
    }
    (tmp_path / "test.bson").write_bytes(bson.encode(product) * 2)
    table, source = read_bson(tmp_path / "test.bson")
    assert table.to_dict("list") == {"_id": ["ab" * 12] * 2} and fetched(source) == [b"jpeg"] * 2


def test_a_large_file_is_indexed_again_only_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "REMEMBERED_BYTES", 0)
    product = {"_id": 1, "imgs": [{"picture": b"jpeg"}]}
    table, source = read_bson(path := write_bson(tmp_path / "a.bson", [product]))
    table.loc[0, "_id"] = "edited"
    assert len(source) == 1 and read_bson(path)[0]["_id"].tolist() == ["1"]
    assert len(read_bson(write_bson(path, [product] * 2))[1]) == 2


def test_bson_faults_are_named(tmp_path):
    whole = {"_id": 1, "imgs": [{"picture": b"jpeg"}]}
    with pytest.raises(UserError, match=r"a\.bson.* at byte 51 "):
        read_bson(write_bson(tmp_path / "a.bson", [whole, {"_id": 2, "imgs": []}]))
    path = write_bson(tmp_path / "a.bson", [whole] * 2)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"a\.bson.* is cut off"):
        read_bson(path)


@pytest.fixture(scope="module")
def digits():
    pictures = (load_digits().images[:20] * 15).astype(np.uint8)
    pictures[3] //= 200  # a dark picture must stay dark
    return pictures


@pytest.mark.parametrize(
    "stored",
    [
        lambda a: a,
        lambda a: a.reshape(20, 64),
        lambda a: a[:, None],
        lambda a: np.asfortranarray(a[..., None]),
        lambda a: a.astype(np.int64),
        lambda a: a.astype(np.float32),
        lambda a: (a / 255).astype(np.float16),
        lambda a: (a.astype(np.uint16) * 257).astype(">u2"),
    ],
)
def test_an_array_gives_the_same_pictures_in_any_layout_and_type(digits, tmp_path, stored):
    np.save(tmp_path / "a.npy", stored(digits))
    source = formats.read_npy(tmp_path / "a.npy")
    pictures = [decode(source.fetch(row), "x", span=source.span(row)).pixels for row in range(len(source))]
    assert np.array_equal(pictures, digits[..., None])


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([{}, {}]), "an array of numbers"),
        (np.zeros(5), "has shape"),
        (np.zeros((2, 10)), "no square"),
        (np.zeros((2, 2, 2, 8, 8, 3)), "not an image"),
        (np.full((2, 4, 4), "a"), "not an image"),
    ],
)
def test_an_array_that_holds_no_pictures_is_named(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(UserError, match=rf"a\.npy.*{cause}"):
        fetched(formats.read_npy(tmp_path / "a.npy"))


def test_a_pixel_table_is_read_in_the_order_of_its_numbers(digits):
    names = [f"pixel{i}" for i in range(64)]
    table = pd.DataFrame(digits.reshape(20, 64), columns=names).astype(str)[sorted(names)].assign(label="1")
    assert formats.pixel_columns(table.columns) == names
    assert formats.pixel_columns(["id", "pixel1", "pixel_spacing"]) == []
    assert np.array_equal(fetched(formats.from_pixels(table, names, "train.csv")), digits[..., None])
    table.loc[4, "pixel9"] = ""
    with pytest.raises(UserError, match=r"train\.csv: pixel9 does not hold a number"):
        formats.from_pixels(table, names, "train.csv")
