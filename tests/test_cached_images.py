"""The cache as a sequence, for a Dataset of the user's own."""

import json
import math
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from feed_helpers import dataset, flowers
from PIL import Image

import kitlib as kit
from kitlib.base.errors import UserError
from kitlib.host.local import Host
from kitlib.loading import cached, source
from kitlib.loading.builder import StoreBuilder
from kitlib.loading.prepare import Builder, Shrinker, stream


@pytest.fixture
def paths(shared):
    return flowers(shared, 40)


def same(first, second):
    pairs = zip(first, second, strict=True)
    return all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs)


def stored_bytes(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("i*.bin")}


@pytest.fixture
def session(monkeypatch):
    """`kit.cached` with budgets and attached folders, in a session whose time is up after `stop` images."""

    def call(paths, size, folder, load=None, stop=math.inf, **budgets):
        builders = []
        clock = SimpleNamespace(interrupted=False, left=lambda: stop - builders[-1].done)

        def builder(*given, **options):
            builders.append(StoreBuilder(*given, **options | budgets))
            return builders[-1]

        with monkeypatch.context() as patch:
            patch.setattr(cached, "StoreBuilder", builder)
            patch.setattr(Host, "caches", lambda _: budgets.get("reuse", []))
            patch.setattr(cached, "start_clock", lambda *_: clock)
            return kit.cached(paths, size, folder, load)

    return call


def noise(seed, shape=(16, 24, 3), dtype="uint8"):
    return (np.random.default_rng(seed).random(shape) * 120).astype(dtype)


def test_it_is_a_sequence_of_fresh_rgb_arrays(paths, tmp_path):
    images, expected = kit.cached(paths, 32, tmp_path), stream(dataset(paths), 32)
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
    first = kit.cached(paths[:4], (16, 24), tmp_path / "cache")
    moved = [shutil.copy(path, tmp_path) for path in paths[:4]]
    capsys.readouterr()
    for given in pd.Series(moved, index=[9, 3, 3, 0]), np.array(moved), map(Path, moved):
        assert same(kit.cached(given, (16, 24), tmp_path / "cache"), first)
    assert first[0].shape == (16, 24, 3) and "Caching" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("train", "lists no images"),
        ([], "lists no images"),
        (["absent.jpg"], "absent.jpg cannot be read"),
        (["a.jpg", np.nan], r"paths\[1\] is nan"),
        (pd.DataFrame({"path": ["a.jpg"]}), "one column"),
    ],
)
def test_bad_paths_are_explained(given, message, tmp_path):
    with pytest.raises(UserError, match=message):
        kit.cached(given, 32, tmp_path)


@pytest.mark.parametrize("first_stop", [0, 5, 35])
@pytest.mark.parametrize(("memory", "later_memory", "storage"), [(0, None, "jpeg"), (None, 0, "raw")])
def test_stopped_sessions_give_the_pixels_and_bytes_of_one_build(
    paths, tmp_path, session, first_stop, memory, later_memory, storage
):
    whole = session(paths, 48, tmp_path / "whole", memory=memory)
    first = session(paths, 48, tmp_path / "1", memory=memory, stop=first_stop)
    late = session(paths, 48, tmp_path / "2", memory=later_memory, reuse=[tmp_path / "1"], stop=0)
    last = session(paths, 48, tmp_path / "3", memory=later_memory, reuse=[tmp_path / "2"])
    assert [images.stored for images in (first, late, last)] == [first_stop, first_stop, 40]
    assert all(same(images, whole) for images in (first, late, last, pickle.loads(pickle.dumps(first))))
    assert storage in repr(last) and stored_bytes(tmp_path / "3") == stored_bytes(tmp_path / "whole")


def test_images_read_in_place_are_not_compressed_in_a_later_session(tmp_path, session):
    paths = [str(tmp_path / f"{row}.png") for row in range(4)]
    for row, path in enumerate(paths):
        cv2.imwrite(path, noise(row, (64, 64, 3)))
    first = session(paths, 48, tmp_path / "1", disk=0)
    assert "source" in repr(first) and same(pickle.loads(pickle.dumps(first)), first)
    assert same(session(paths, 48, tmp_path / "2", memory=0, reuse=[tmp_path / "1"]), first)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_a_whole_cache_without_its_source_or_its_load(tmp_path, method):
    images = kit.cached(range(500), 16, tmp_path, lambda item: noise(item))
    assert len(pickle.dumps(images)) < 500
    loader = torch.utils.data.DataLoader(images, 100, num_workers=1, multiprocessing_context=method)
    assert same(torch.cat(list(loader)).numpy(), map(noise, range(500)))


def test_a_worker_says_why_it_cannot_make_an_image_that_is_not_stored(tmp_path, session):
    images = pickle.loads(pickle.dumps(session(range(9), 16, tmp_path, lambda item: noise(item), stop=4)))
    assert same(images[:4], map(noise, range(4)))
    with pytest.raises(UserError, match=r"Image 4 is missing.*spawned worker"):
        images[4]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", ">i2", "i4", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (5,), (16,)])
def test_load_keeps_channels_type_and_values(tmp_path, session, dtype, channels):
    scale = 1 if dtype[-1] == "1" else 200
    small = (noise(0, (8, 10, *channels), "f8") * scale).astype(dtype)
    arrays = [small, small.repeat(3, 0).repeat(3, 1)]
    kept, shrunk = session([0, 1], 8, tmp_path, arrays.__getitem__, memory=0)
    assert same([kept], [small.astype(small.dtype.newbyteorder("="))])
    assert (shrunk.dtype, shrunk.shape, shrunk.flags.writeable) == (kept.dtype, kept.shape, True)
    np.testing.assert_allclose(shrunk, kept, rtol=1e-6)


def test_many_channels_are_averaged_each_on_its_own(tmp_path):
    values = noise(0, (37, 50, 7), "f4") * 1e-20
    (image,) = kit.cached([0], (8, 12), tmp_path, lambda item: values)
    expected = [cv2.resize(values[..., plane].copy(), (12, 8), interpolation=cv2.INTER_AREA) for plane in range(7)]
    np.testing.assert_allclose(image, np.dstack(expected), rtol=1e-5)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned object"),
        (np.zeros((3, 32, 32), "u1"), "channels last"),
        (np.zeros((2, 8, 8, 3), "u1"), "HxWxC"),
        (np.zeros((0, 8), "u1"), "HxWxC"),
        (np.zeros((8, 8), "i8"), "astype"),
        (np.zeros((8, 8), "c8"), "astype"),
    ],
)
def test_what_cannot_be_held_is_refused_by_item(tmp_path, result, message):
    with pytest.raises(UserError, match=message) as error:
        kit.cached(["a", "b"], 8, tmp_path, lambda key: result if key == "b" else noise(0))
    assert "(item 1)" in str(error.value)


def test_an_error_in_load_names_the_item(tmp_path):
    with pytest.raises(ZeroDivisionError, match=r"load raised this on 0 \(item 1\)"):
        kit.cached([1, 0], 8, tmp_path, lambda item: noise(1 // item))


def test_load_gets_each_item_once_as_it_was_given(tmp_path, capsys):
    calls, items = [], [*range(50), "key", Path("a/b"), ("scan", 2)]

    def load(item):
        calls.append(item)
        return noise(0)

    kit.cached(items, 8, tmp_path, load)
    assert sorted(calls, key=items.index) == items
    kit.cached(items, 8, tmp_path, load)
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
        return kit.cached(items, 16, tmp_path / "cache", load)

    write(tmp_path / "here", 1)
    cached(tmp_path / "here")
    cached((tmp_path / "here").rename(tmp_path / "there"))
    assert capsys.readouterr().out.count("Caching") == 1
    write(tmp_path / "there", 99)
    assert same([cached(tmp_path / "there")[1]], [noise(99)])


def test_a_change_that_only_pixels_show_gets_a_cache_beside_the_first(tmp_path, monkeypatch, capsys):
    def cached(seed):
        monkeypatch.setenv("SEED", str(seed))
        return kit.cached(range(3), 16, tmp_path, lambda item: noise(int(os.environ["SEED"]), dtype="f4"))

    results = [cached(seed) for seed in (1, 2, 1, 2)]
    assert same([images[0] for images in results], [noise(seed, dtype="f4") for seed in (1, 2, 1, 2)])
    assert capsys.readouterr().out.count("Caching") == 2


def write_flat(folder, levels, dtype=np.uint16, suffix=".png"):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{row:04}{suffix}" for row in range(len(levels))]
    for path, level in zip(paths, levels, strict=True):
        cv2.imwrite(str(path), np.full((8, 8), level, dtype))
    return paths


def shades(images):
    return [int(image.max()) for image in images]


@pytest.mark.parametrize(
    ("levels", "dtype", "suffix", "expected"),
    [
        ([100, 1000, 1030, 4000], np.uint16, ".png", [6, 62, 64, 249]),
        ([-1000, 0, 3000], np.int16, ".tif", [1, 51, 200]),
        ([0.5, 1.0, 1.2], np.float32, ".tif", [42, 85, 102]),
    ],
)
def test_deep_files_share_one_scale(tmp_path, levels, dtype, suffix, expected):
    assert shades(kit.cached(write_flat(tmp_path, levels, dtype, suffix), 8, tmp_path / "cache")) == expected


def test_a_bright_file_that_no_probe_saw_sets_the_scale_for_all_and_for_later_calls(tmp_path, capsys):
    paths = write_flat(tmp_path / "train", [1000] * 98 + [4000, 1000])
    for _ in range(2):
        assert shades(kit.cached(paths, 8, tmp_path / "cache")) == [62] * 98 + [249, 62]
    assert len(list(tmp_path.rglob("images.bin"))) == 1
    for others in paths[:3], write_flat(tmp_path / "test", [1000] * 3):
        assert shades(kit.cached(others, 8, tmp_path / "cache")) == [62] * 3
    assert not capsys.readouterr().err
    bright = write_flat(tmp_path / "bright", [60000])
    with pytest.raises(UserError, match="another scale"):
        kit.cached(bright, 8, tmp_path / "cache")
    assert shades(kit.cached(bright, 8, tmp_path / "unrelated")) == [233]


def test_a_cache_that_an_earlier_kitlib_began_keeps_its_pixels(tmp_path, session, capsys):
    paths = write_flat(tmp_path, [1000, 1030, 1000, 4000])
    folder = Builder(Shrinker(dataset(paths), 8), tmp_path / "old").build().folder
    described = json.loads((folder / "cache.json").read_text())
    released = {key: described[key] for key in ("version", "fingerprint", "images", "size", "storage")}
    (folder / "cache.json").write_text(json.dumps(released))
    (folder / "keys.bin").unlink()
    os.truncate(folder / "index.bin", 80)
    for earlier, later in ("old", "next"), ("next", "next"):
        assert shades(session(paths, 8, tmp_path / later, reuse=[tmp_path / earlier])) == [249, 64, 249, 249]
        assert "an earlier kitlib" in capsys.readouterr().err


@pytest.fixture
def sampled(monkeypatch, tmp_path):
    """Files of one size, of which the fingerprint reads only the first and the last, as in a large data set."""
    monkeypatch.setattr(source, "WHOLE_FILES", 0)
    monkeypatch.setattr(source, "SAMPLED_FILES", 2)
    return write_flat(tmp_path / "data", range(100), np.uint8, ".bmp")


def read_grey(path):
    return cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)


def read_only_file(folder):
    return read_grey(next(folder.iterdir()))


@pytest.mark.parametrize("load", [None, read_grey])
def test_a_file_that_was_edited_in_place_is_noticed_even_under_its_old_time(sampled, tmp_path, load):
    before, times = kit.cached(sampled, 8, tmp_path / "cache", load), sampled[2].stat()
    cv2.imwrite(str(sampled[2]), np.full((8, 8), 200, np.uint8))
    os.utime(sampled[2], ns=(times.st_atime_ns, times.st_mtime_ns))
    for _ in range(2):
        assert shades(kit.cached(sampled, 8, tmp_path / "cache", load)) == [0, 1, 200, *range(3, 100)]
    assert shades(before) == list(range(100)) and len(list(tmp_path.rglob("images.bin"))) == 2


@pytest.mark.parametrize(
    ("item_of", "load"),
    [(lambda path: (path, 0), lambda item: read_grey(item[0])), (lambda path: path.parent, read_only_file)],
    ids=["tuple", "folder"],
)
def test_an_edit_is_noticed_in_any_file_that_an_item_names(tmp_path, item_of, load):
    paths = [write_flat(tmp_path / f"study{shade}", [shade], np.uint8)[0] for shade in range(100)]
    paths = [path.rename(path.with_stem(path.parent.name)) for path in paths]
    items = list(map(item_of, paths))
    kit.cached(items, 8, tmp_path / "cache", load)
    cv2.imwrite(str(paths[2]), np.full((8, 8), 200, np.uint8))
    assert shades(kit.cached(items, 8, tmp_path / "cache", load)) == [0, 1, 200, *range(3, 100)]


def test_items_with_one_file_name_in_two_folders_keep_their_own_images(tmp_path):
    paths = write_flat(tmp_path / "first", range(100), np.uint8)
    twin = shutil.copytree(tmp_path / "first", tmp_path / "second") / paths[2].name
    cv2.imwrite(str(twin), np.full((8, 8), 200, np.uint8))
    items = [(path, 0) for path in [*paths, twin]]
    for count in 101, 100:
        images = kit.cached(items[:count], 8, tmp_path / "cache", lambda item: read_grey(item[0]))
        assert shades(images) == [*range(100), 200][:count]


def test_a_change_is_noticed_in_an_array_that_items_share(tmp_path):
    volume = np.zeros((100, 8, 8), np.uint8)
    items = [(volume, index) for index in range(100)]
    for shade in 0, 200:
        volume[2] = shade
        assert kit.cached(items, 8, tmp_path, lambda item: item[0][item[1]])[2].max() == shade


def test_on_another_mount_an_attached_cache_is_used_and_an_edit_is_still_noticed(
    sampled, tmp_path, session, monkeypatch
):
    kit.cached(sampled, 8, tmp_path / "attached")
    moved = sorted(shutil.copytree(tmp_path / "data", tmp_path / "mount", copy_function=shutil.copy).iterdir())
    decoded, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *given, **more: decoded.append(1) or open_image(*given, **more))

    def cached(paths, folder):
        decoded.clear()
        return shades(session(paths, 8, tmp_path / folder, reuse=[tmp_path / "attached"]))

    assert cached(moved, "same") == list(range(100)) and not decoded
    assert cached(moved[10:], "fewer") == list(range(10, 100)) and len(decoded) == 32  # the probes
    cv2.imwrite(str(moved[2]), np.full((8, 8), 200, np.uint8))
    assert cached(moved, "edited") == [0, 1, 200, *range(3, 100)] and len(decoded) == 33


def test_an_image_is_found_by_its_path_in_any_spelling_also_in_a_worker(tmp_path, monkeypatch):
    paths = write_flat(tmp_path / "data", [5, 6, 7], np.uint8)
    monkeypatch.chdir(tmp_path)
    kit.cached(paths, 8, "cache")
    images = kit.cached(["data/0002.png", paths[1]], 8, "cache")
    monkeypatch.chdir(tmp_path / "data")
    for held in images, pickle.loads(pickle.dumps(images)):
        assert shades([held[paths[2]], held["./data/0001.png"], held[np.str_(paths[1])], held[0]]) == [7, 6, 6, 7]
    assert paths[1] in images and paths[0] not in images
    with pytest.raises(KeyError, match=r"0000\.png is not among the 2 paths"):
        images[paths[0]]
    assert kit.cached(["b", "c"], 8, tmp_path, lambda key: np.full((8, 8), ord(key), "u1"))["c"].max() == 99


def test_arrays_that_do_not_fit_are_refused_rather_than_compressed(tmp_path, session):
    with pytest.raises(UserError, match=r"has room for 2.0 kB"):
        session(range(3), 16, tmp_path, noise, disk=2000)


def test_an_absurd_size_is_refused_at_once(paths, tmp_path):
    cache = stream(dataset(paths[:1]), 8)
    for attempt in (
        lambda: kit.cached(paths, 22400, tmp_path),
        lambda: kit.cached(paths, (22400, 22400), tmp_path),
        lambda: kit.prepare(cache.data, 22400, tmp_path),
        lambda: kit.Loader(cache, size=22400),
        lambda: kit.Config(size=22400),
    ):
        with pytest.raises(UserError, match=r"size=.*22400.* is too large"):
            attempt()


def test_it_loads_only_the_base():
    unwanted = [
        "pandas",
        "kitlib.config",
        *(f"kitlib.loading.{name}" for name in ("prepare", "bands", "dicom")),
    ]
    code = f"import sys, kitlib.loading.cached; assert not sys.modules.keys() & {unwanted}"
    subprocess.run([sys.executable, "-c", code], check=True)
