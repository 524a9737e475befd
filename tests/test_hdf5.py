"""HDF5 files with a dataset for each id."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from laying import content, files, lay, pixels, read_test

import kitlib as kit
from kitlib.data.formats import Hdf5Images
from kitlib.loading import source as disk

h5py = pytest.importorskip("h5py")

FILE = content("a.png") + b"\0\0"  # a TIFF may end so, and text loses its last zeros


def store(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)
    return path


@pytest.mark.parametrize(
    "value", [np.void(FILE), np.bytes_(FILE), np.frombuffer(FILE, np.uint8)], ids=str.split("void text numbers")
)
@pytest.mark.parametrize("group", ["", "images/"])
def test_the_bytes_of_a_file_come_back_whole(tmp_path, value, group):
    source = Hdf5Images(store(tmp_path / "a.h5", **{f"{group}007": value}))
    assert (source.keys, source.fetch(0)) == (["007"], FILE)


def test_bytes_of_varying_length_and_arrays(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (1,), h5py.vlen_dtype(np.uint8))[0] = np.frombuffer(FILE, np.uint8)
        file.create_dataset("b", data=pixels("b").astype(np.float16), compression="gzip")
    source = Hdf5Images(tmp_path / "a.h5")
    assert source.fetch(0) == FILE
    np.testing.assert_array_equal(source.fetch(1), pixels("b").astype(np.float16), strict=True)


@pytest.mark.parametrize("layout", ["a file each", "one file", "training files"])
def test_a_competition(tmp_path_factory, layout):
    root = lay(tmp_path_factory.mktemp("data"), train="id,y\nb,1\na,0\n", sample_submission="id,y\nc,0\n")
    a, b, c = map(pixels, "abc")
    if layout == "one file":
        store(root / "images.h5", a=a, b=b, c=c)
    else:
        store(root / "train-image.hdf5", a=a, b=b)
        store(root / "test-image.hdf5", c=c, a=c)
    if layout == "training files":
        lay(root, "train-image/image/a.png", "train-image/image/b.png")
    data = kit.read(root)
    assert (data.targets.tolist(), data.problems) == ([1, 0], [])
    assert files(data, root)[0].endswith("image/b.png" if layout == "training files" else "5/b")
    for path in data.test, root:
        test = read_test(path, data.schema, data.sample)
        assert test.ids.tolist() == ["c"]
        assert (test.source.fetch(0) == c).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_other_processes_read_the_same(tmp_path):
    source = Hdf5Images(store(tmp_path / "a.h5", **{f"{at:02}": np.full((2, 2), at) for at in range(50)}))

    def is_right(source):
        with ThreadPoolExecutor(4) as threads:
            return [array[0, 0] for array in threads.map(source.fetch, range(50))] == list(range(50))

    assert is_right(source)
    if not (child := os.fork()):
        try:
            os._exit(0 if is_right(source) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_fingerprint_follows_the_content_and_reads_a_bounded_part(tmp_path, monkeypatch):
    prints = [Hdf5Images(store(tmp_path / "a.h5", a=pixels(name))).fingerprint() for name in "aab"]
    assert prints[0] == prints[1] != prints[2]
    os.truncate(tmp_path / "a.h5", 1 << 30)
    lengths, read_at = [], disk.read_at
    monkeypatch.setattr(disk, "read_at", lambda path, at, length: lengths.append(length) or read_at(path, at, length))
    Hdf5Images(tmp_path / "a.h5").fingerprint()
    assert 0 < sum(lengths) <= 16 << 20


@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual"])
def test_data_in_other_files_is_not_followed(tmp_path, way):
    other = str(store(tmp_path / "other.h5", a=pixels("a")))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["z"] = h5py.ExternalLink(other, "/")
        if way == "storage":
            file.create_dataset("a", (5, 6), np.uint8, external=[(other, 0, 30)])
        elif way == "virtual":
            virtual = h5py.VirtualLayout((5, 6), np.uint8)
            virtual[:] = h5py.VirtualSource(other, "a", (5, 6))
            file.create_virtual_dataset("a", virtual)
        else:
            file["a"] = h5py.ExternalLink(other, "a") if way == "link" else h5py.SoftLink("/z/a")
    with pytest.raises(kit.UserError, match=r"a\.h5/a is a group or a link"):
        Hdf5Images(tmp_path / "a.h5").fetch(0)


def test_bad_files_are_named(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (1 << 20, 1 << 20), np.uint8, chunks=(8, 8))
        file["b/band"] = pixels("b")
    for at, cause in enumerate(["claims 1,099,511,627,776 bytes", "is a group"]):
        with pytest.raises(kit.UserError, match=cause):
            Hdf5Images(tmp_path / "a.h5").fetch(at)
    (tmp_path / "b.h5").write_bytes((tmp_path / "a.h5").read_bytes()[:900])
    with pytest.raises(kit.UserError, match=r"b\.h5 cannot be read as HDF5"):
        kit.read(tmp_path / "b.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(kit.UserError, match="h5py"):
        kit.read(tmp_path / "a.h5")
