"""The cache as a sequence, for a Dataset of the user's own."""

import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from feed_helpers import dataset, flowers

from kitlib.base.errors import UserError
from kitlib.loading.builder import stream
from kitlib.loading.cached import cache_images


@pytest.fixture
def paths(shared):
    return flowers(shared, 40)


def same(first, second):
    pairs = zip(first, second, strict=True)
    return all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs)


def stored_bytes(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.bin")}


def after(count):
    return lambda done, total: done >= count


def noise(seed, shape=(16, 24, 3), dtype="uint8"):
    return (np.random.default_rng(seed).random(shape) * 120).astype(dtype)


def test_it_is_a_sequence_of_fresh_rgb_arrays(paths, tmp_path):
    images, expected = cache_images(paths, 32, tmp_path), stream(dataset(paths), 32)
    assert isinstance(images, Sequence) and images.stored == len(images) == 40
    assert same(images, map(expected.image, range(40)))
    images[3][:] = 0
    assert same([images[np.int64(3)], images[torch.tensor(3)], images[-37]], [expected.image(3)] * 3)
    assert same(images[38::-30], [images[38], images[8]])
    assert repr(images) == "<40 cached images at 32 px, raw>"
    for index in 40, -41:
        with pytest.raises(IndexError):
            images[index]


def test_any_iterable_of_paths_and_another_mount_find_the_same_cache(paths, tmp_path, capsys):
    first = cache_images(paths[:4], (16, 24), tmp_path / "cache")
    moved = [shutil.copy(path, tmp_path) for path in paths[:4]]
    capsys.readouterr()
    for given in pd.Series(moved, index=[9, 3, 3, 0]), np.array(moved), map(Path, moved):
        assert same(cache_images(given, (16, 24), tmp_path / "cache"), first)
    assert first[0].shape == (16, 24, 3) and "Caching" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("train", "single path"),
        ([], "is empty"),
        (["absent.jpg"], "absent.jpg cannot be read"),
        (["a.jpg", np.nan], r"paths\[1\] is nan"),
        (pd.DataFrame({"path": ["a.jpg"]}), "one column"),
    ],
)
def test_bad_paths_are_explained(given, message, tmp_path):
    with pytest.raises(UserError, match=message):
        cache_images(given, 32, tmp_path)


@pytest.mark.parametrize("first_stop", [0, 5, 35])
@pytest.mark.parametrize(("memory", "later_memory", "storage"), [(0, None, "jpeg"), (None, 0, "raw")])
def test_stopped_sessions_give_the_pixels_and_bytes_of_one_build(
    paths, tmp_path, first_stop, memory, later_memory, storage
):
    whole = cache_images(paths, 48, tmp_path / "whole", memory=memory)
    first = cache_images(paths, 48, tmp_path / "1", memory=memory, stop=after(first_stop))
    late = cache_images(paths, 48, tmp_path / "2", memory=later_memory, reuse=[tmp_path / "1"], stop=after(0))
    last = cache_images(paths, 48, tmp_path / "3", memory=later_memory, reuse=[tmp_path / "2"])
    assert [images.stored for images in (first, late, last)] == [first_stop, first_stop, 40]
    assert all(same(images, whole) for images in (first, late, last, pickle.loads(pickle.dumps(first))))
    assert storage in repr(last) and stored_bytes(tmp_path / "3") == stored_bytes(tmp_path / "whole")


def test_images_read_in_place_are_not_compressed_in_a_later_session(tmp_path):
    paths = [str(tmp_path / f"{row}.png") for row in range(4)]
    for row, path in enumerate(paths):
        cv2.imwrite(path, noise(row, (64, 64, 3)))
    first = cache_images(paths, 48, tmp_path / "1", disk=0)
    assert "source" in repr(first) and same(pickle.loads(pickle.dumps(first)), first)
    assert same(cache_images(paths, 48, tmp_path / "2", memory=0, reuse=[tmp_path / "1"]), first)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_a_whole_cache_without_its_source_or_its_load(tmp_path, method):
    images = cache_images(range(500), 16, tmp_path, lambda item: noise(item))
    assert len(pickle.dumps(images)) < 500
    loader = torch.utils.data.DataLoader(images, 100, num_workers=1, multiprocessing_context=method)
    assert same(torch.cat(list(loader)).numpy(), map(noise, range(500)))


def test_a_worker_says_why_it_cannot_make_an_image_that_is_not_stored(tmp_path):
    images = pickle.loads(pickle.dumps(cache_images(range(9), 16, tmp_path, lambda item: noise(item), stop=after(4))))
    assert same(images[:4], map(noise, range(4)))
    with pytest.raises(UserError, match=r"Image 4 is missing.*spawned worker"):
        images[4]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", ">i2", "i4", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (5,), (16,)])
def test_load_keeps_channels_type_and_values(tmp_path, dtype, channels):
    scale = 1 if dtype[-1] == "1" else 200
    small = (noise(0, (8, 10, *channels), "f8") * scale).astype(dtype)
    arrays = [small, small.repeat(3, 0).repeat(3, 1)]
    kept, shrunk = cache_images([0, 1], 8, tmp_path, arrays.__getitem__, memory=0)
    assert same([kept], [small.astype(small.dtype.newbyteorder("="))])
    assert (shrunk.dtype, shrunk.shape, shrunk.flags.writeable) == (kept.dtype, kept.shape, True)
    np.testing.assert_allclose(shrunk, kept, rtol=1e-6)


def test_many_channels_are_averaged_each_on_its_own(tmp_path):
    values = noise(0, (37, 50, 7), "f4") * 1e-20
    (image,) = cache_images([0], (8, 12), tmp_path, lambda item: values)
    expected = [cv2.resize(values[..., plane].copy(), (12, 8), interpolation=cv2.INTER_AREA) for plane in range(7)]
    np.testing.assert_allclose(image, np.dstack(expected), rtol=1e-5)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned None"),
        (np.zeros((3, 32, 32), "u1"), "channels last"),
        (np.zeros((2, 8, 8, 3), "u1"), "HxWxC"),
        (np.zeros((0, 8), "u1"), "HxWxC"),
        (np.zeros((8, 8), "i8"), "astype"),
        (np.zeros((8, 8), "c8"), "astype"),
    ],
)
def test_what_cannot_be_held_is_refused_by_item(tmp_path, result, message):
    with pytest.raises(UserError, match=message) as error:
        cache_images(["a", "b"], 8, tmp_path, lambda key: result if key == "b" else noise(0))
    assert "'b' (item 1)" in str(error.value)


def test_an_error_in_load_names_the_item_and_the_line(tmp_path):
    with pytest.raises(UserError, match=r"on 0 \(item 1\), at line \d+ of test_cached_images.py: ZeroDivisionError"):
        cache_images([1, 0], 8, tmp_path, lambda item: noise(1 // item))


def test_load_gets_each_item_once_as_it_was_given(tmp_path, capsys):
    calls, items = [], [*range(50), "key", Path("a/b"), ("scan", 2)]

    def load(item):
        calls.append(item)
        return noise(0)

    cache_images(items, 8, tmp_path, load)
    assert sorted(calls, key=items.index) == items
    cache_images(items, 8, tmp_path, load)
    assert capsys.readouterr().out.count("Caching") == 1


@pytest.mark.parametrize("given", ["files", "folders", "keys"])
def test_loads_files_may_move_and_an_edit_to_one_makes_a_new_cache(tmp_path, capsys, given):
    def write(root, odd):
        arrays = [noise(odd if row == 1 else row) for row in range(30)]  # row 1 is not among those compared
        for row, array in enumerate(arrays):
            (root / str(row)).mkdir(parents=True, exist_ok=True)
            np.save(root / f"{row}/slice.npy", array)
        np.save(root / "all.npy", arrays)

    def cached(root):
        archive = root / "all.npy"
        items, load = {
            "files": ([root / f"{row}/slice.npy" for row in range(30)], np.load),
            "folders": ([root / str(row) for row in range(30)], lambda folder: np.load(folder / "slice.npy")),
            "keys": (range(30), lambda row: np.load(archive)[row]),
        }[given]
        return cache_images(items, 16, tmp_path / "cache", load)

    write(tmp_path / "here", 1)
    cached(tmp_path / "here")
    cached((tmp_path / "here").rename(tmp_path / "there"))
    assert capsys.readouterr().out.count("Caching") == 1
    write(tmp_path / "there", 99)
    assert same([cached(tmp_path / "there")[1]], [noise(99)])


def test_a_change_that_only_pixels_show_gets_a_cache_beside_the_first(tmp_path, monkeypatch, capsys):
    def cached(seed):
        monkeypatch.setenv("SEED", str(seed))
        return cache_images(range(3), 16, tmp_path, lambda item: noise(int(os.environ["SEED"]), dtype="f4"))

    results = [cached(seed) for seed in (1, 2, 1, 2)]
    assert same([images[0] for images in results], [noise(seed, dtype="f4") for seed in (1, 2, 1, 2)])
    assert capsys.readouterr().out.count("Caching") == 2


def test_arrays_that_do_not_fit_are_refused_rather_than_compressed(tmp_path):
    with pytest.raises(UserError, match=r"has room for 2.0 kB.\nFree some space, or choose a smaller size"):
        cache_images(range(3), 16, tmp_path, noise, disk=2000)


def test_it_needs_no_torch():
    code = "import sys, kitlib.loading.cached; assert not {'torch', 'kitlib.config'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
