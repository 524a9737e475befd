"""A large input is scanned and listed once, not by every process of every session."""

import os
import shutil
import threading

import numpy as np
import pytest
from writers import encoded, write_bson, write_tfrecord

from benchmarks import inputs
from kitlib.base import listings
from kitlib.data import formats, tree

PICTURES = [encoded(np.full((4, 4, 3), shade, np.uint8)) for shade in range(6)]


def write(kind, folder, label=1):
    if kind == "bson":
        products = [{"_id": at, "category_id": label, "imgs": [{"picture": data}]} for at, data in enumerate(PICTURES)]
        return write_bson(folder / "train.bson", products)
    records = [
        {"image": data, "id": f"00{at}".encode(), "label": label, "age": 0.1} for at, data in enumerate(PICTURES)
    ]
    return write_tfrecord(folder / "train.tfrec", records)


@pytest.fixture
def read(monkeypatch, tmp_path):
    """As a new process would: returns what it found, and how many scans that took."""
    monkeypatch.setattr(formats, "REMEMBERED_BYTES", 0)
    scans = []
    for name in "_scan_bson", "_scan_tfrecords":
        scan = getattr(formats, name)
        monkeypatch.setattr(formats, name, lambda *paths, scan=scan: scans.append(1) or scan(*paths))

    def read(path, cache="cache", attached=(), goes_on=True):
        formats._remembered.cache_clear()
        scans.clear()
        with formats.kept_in(tmp_path / cache, lambda: [tmp_path / name for name in attached], lambda: goes_on):
            table, source = formats.read_bson(path) if path.suffix == ".bson" else formats.read_tfrecords([path])
        assert [source.fetch(at) for at in reversed(range(len(source)))] == PICTURES[::-1]
        return (table.to_dict("list"), list(table.dtypes), source.fingerprint()), len(scans)

    return read


@pytest.mark.parametrize("kind", ["bson", "tfrecord"])
def test_an_index_serves_other_processes_and_is_handed_from_session_to_session(kind, read, tmp_path):
    found, scans = read(path := write(kind, tmp_path))
    assert scans == 1 and read(path) == (found, 0)
    os.utime(path, (1, 1))  # another mount
    assert read(path, "second", ["cache"]) == (found, 0)
    shutil.rmtree(tmp_path / "cache")
    assert read(path, "third", ["second"]) == (found, 0)


def test_a_new_run_takes_no_index_of_files_that_may_have_been_corrected(read, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "fingerprint_files", lambda paths: "the same")
    old, _ = read(path := write("bson", tmp_path))
    assert read(path, "same mount", ["cache"], goes_on=False) == (old, 0)
    os.utime(write("bson", tmp_path, label=2), (1, 1))
    assert read(path, "borrowed", ["cache"])[0][0] == old[0]
    for cache in "new", "borrowed":
        found, scans = read(path, cache, ["cache"], goes_on=False)
        assert (scans, found[0]["category_id"]) == (1, ["2"] * 6)


def test_an_edit_that_the_fingerprint_misses_or_a_damaged_index_means_a_new_scan(read, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "fingerprint_files", lambda paths: "the same")
    read(write("bson", tmp_path))
    os.utime(path := write("bson", tmp_path, label=2), (1, 1))
    found, scans = read(path, goes_on=False)
    assert (scans, found[0]["category_id"]) == (1, ["2"] * 6)
    (stored,) = (tmp_path / "cache/indexes").iterdir()
    for damaged in stored.read_bytes()[:-30], b"", stored.read_bytes().replace(b"json", b"josn"):
        stored.write_bytes(damaged)
        assert read(path) == (found, 1)


def test_class_folders_are_listed_side_by_side_once_and_again_after_a_change(tmp_path, monkeypatch):
    for name in "cat", "dog":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
    listed, together, scandir = [], threading.Barrier(2, timeout=60), os.scandir

    def watched(path):
        listed.append(os.path.basename(path))
        if len(listed) in (2, 3):
            together.wait()
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", watched)
        patch.setattr(listings, "SETTLED_SECONDS", -1)
        assert tree.walk(tmp_path) == tree.walk(tmp_path) == ["cat/1.png", "dog/1.png"] and len(listed) == 3
        (tmp_path / "dog" / "2.png").touch()
        os.utime(tmp_path / "dog", (1, 1))
        assert tree.walk(tmp_path)[-1] == "dog/2.png" and listed[3:] == ["dog"]


def test_a_folder_that_has_just_changed_is_not_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(listings, "SETTLED_SECONDS", 1000)
    assert listings.entries(tmp_path) == [] and str(tmp_path) not in listings.known


@pytest.mark.slow
@pytest.mark.long
def test_saved_versions_of_the_starter_scan_a_large_file_once(digits, tmp_path):
    products = inputs.write_products(sorted(digits.glob("train/*.png")), tmp_path / "data")
    tables = inputs.reads(products, tmp_path / "work")
    assert [sum(table["kind"] == "scan") for table in tables] == [1, 0]


@pytest.mark.slow
@pytest.mark.long
def test_saved_versions_of_the_starter_list_a_folder_at_most_twice(digits, tmp_path):
    tables = inputs.reads(digits, tmp_path)
    assert all(1 <= inputs.most_listings(table, digits / "train") <= 2 for table in tables)
