import errno
import fcntl
import functools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
from feed_helpers import BrightMasks, Pictures, builder_for, dataset, flowers, our_threads, psnr
from PIL import Image

import kitlib as kit
from kitlib.base import machine
from kitlib.base.errors import UserError
from kitlib.loading.prepare import prepare, shrink_for_all, stored_size_for, stream, survey

STORED = ("raw", "jpeg")
FILES = ["cache.json", "images.bin", "index.bin", "keys.bin"]


@pytest.fixture
def data(shared):
    """Sixty flowers, small already, so that building takes no time."""
    return dataset(Pictures(small_flowers(shared)))


@functools.cache
def small_flowers(shared):
    return [np.asarray(Image.open(path).resize((96, 64))) for path in flowers(shared, 60)]


def build(*arguments, **options):
    return builder_for(*arguments, **options).build()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stop_at(count):
    def tick(done, total, kept):
        if done >= count:
            raise TimeoutError

    return tick


def half_built(data, folder, count=40, **options):
    with pytest.raises(TimeoutError):
        build(data, 48, folder, tick=stop_at(count), **options)
    data.source.fetched.clear()


def flip_bit(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 4
    path.write_bytes(content)


@pytest.mark.parametrize(("storage", "decibels"), [("raw", 38), ("jpeg", 36), ("source", 38)])
def test_a_large_photograph_is_cached_as_full_decoding_would_give_it(shared, tmp_path, storage, decibels):
    path = shared / "retina/train/IDRiD_001.jpg"
    cache = prepare(dataset([path]), 256, tmp_path, storage=storage)
    assert (len(cache), cache.storage, cache.image(0).shape) == (1, storage, (256, 385, 3))
    assert psnr(cache.image(-1), Image.open(path).resize((385, 256), Image.Resampling.BOX)) > decibels


def test_shrinking_into_the_cache_averages_fine_stripes(tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (150, 75))
    assert abs(prepare(dataset(Pictures([stripes])), 22, tmp_path).image(0) - 127.0).max() < 35


def test_streaming_gives_the_pixels_of_a_raw_cache(shared, tmp_path):
    data = dataset(flowers(shared, 5))
    cache, streamed = prepare(data, (40, 56), tmp_path), stream(data, (40, 56))
    assert cache.image(0).shape == (40, 56, 3)
    assert all(np.array_equal(cache.image(row), streamed.image(row)) for row in range(5))


@pytest.mark.parametrize("storage", STORED)
def test_grey_is_stored_as_one_channel_also_when_it_comes_as_three(shared, tmp_path, storage):
    grey = np.asarray(Image.open(shared / "chest/images/006f3a8a.png").resize((64, 64)))
    cache = prepare(dataset(Pictures([grey, np.dstack([grey] * 3)])), 64, tmp_path, storage=storage)
    assert (cache.folder / "images.bin").stat().st_size <= 2 * 64 * 64
    assert cache.example(1).pixels.shape == (64, 64)
    assert psnr(cache.image(1), np.dstack([grey] * 3)) > 35


def test_each_image_is_decoded_once_and_the_bytes_do_not_depend_on_workers(data, tmp_path):
    prepare(data, 48, tmp_path / "a", workers=1)
    prepare(data, 48, tmp_path / "a")
    assert sorted(data.source.fetched) == list(range(60))
    prepare(data, 48, tmp_path / "b", workers=5)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert sorted(Path(name).name for name in contents(tmp_path / "a")) == FILES


def test_reads_overlap_even_with_one_decoder(data, tmp_path):
    together, fetch = threading.Barrier(12, timeout=20), data.source.fetch
    data = dataset(Pictures(data.source.pictures[:12]))
    data.source.fetch = lambda index: (together.wait(), fetch(index))[1]
    assert len(prepare(data, 48, tmp_path, workers=1)) == 12


def test_a_changed_source_never_gets_the_old_pictures(shared, tmp_path):
    first, second = flowers(shared, 2)
    path = Path(shutil.copyfile(first, tmp_path / "1.jpg"))
    before = prepare(dataset([path]), 32, tmp_path / "cache")
    shutil.copyfile(second, path)
    after = prepare(dataset([path]), 32, tmp_path / "cache")
    assert after.folder != before.folder
    assert np.array_equal(after.image(0), stream(dataset([second]), 32).image(0))


def test_train_and_test_files_of_one_name_and_length_get_their_own_pictures(tmp_path):
    for part, shade in ("train", 10), ("test", 200):
        (tmp_path / part).mkdir()
        Image.new("L", (16, 16), shade).save(tmp_path / part / "1.bmp")
        assert (prepare(kit.read(tmp_path / part), 16, tmp_path / "cache").image(0) == shade).all()


@pytest.mark.parametrize("storage", STORED)
def test_a_stopped_build_goes_on_where_it_was(data, tmp_path, storage):
    half_built(data, tmp_path / "cut", storage=storage)
    assert not our_threads()
    assert prepare(data, 48, tmp_path / "cut").storage == storage
    assert sorted(data.source.fetched) == list(range(40, 60))
    prepare(data, 48, tmp_path / "whole", storage=storage)
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


BUILD = """
import os, signal, sys
from pathlib import Path
from feed_helpers import builder_for, dataset, flowers
shared, folder, fatal = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
def tick(done, total, kept):
    if done >= fatal:
        os.kill(os.getpid(), signal.SIGKILL)
assert builder_for(dataset(flowers(shared, 80)), 48, folder, tick=tick).build().image(79).shape[2] == 3
"""


def builder(shared, folder, fatal=1000):
    command = [sys.executable, "-c", BUILD, shared, folder, str(fatal)]
    return subprocess.Popen(command, cwd=Path(__file__).parent)


def test_killed_and_simultaneous_builders_end_with_the_same_bytes(shared, tmp_path):
    assert builder(shared, tmp_path / "a", fatal=9).wait() == -signal.SIGKILL
    assert [process.wait() for process in [builder(shared, tmp_path / "a") for _ in range(2)]] == [0, 0]
    prepare(dataset(flowers(shared, 80)), 48, tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_second_builder_waits_for_the_first_and_can_be_stopped_meanwhile(data, tmp_path):
    ticks = []

    def second_tick(done, total, kept):
        ticks.append(done)
        if len(ticks) == 2:
            raise TimeoutError

    def first_tick(done, total, kept):
        if done == 40 and not ticks:
            with pytest.raises(TimeoutError):
                build(data, 48, tmp_path, tick=second_tick)

    build(data, 48, tmp_path, tick=first_tick)
    assert ticks == [0, 0]
    assert sorted(data.source.fetched) == list(range(60))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(folder / "images.bin", 100_001),
        lambda folder: os.truncate(folder / "index.bin", 1_001),
        lambda folder: flip_bit(folder / "index.bin", 1_216),
        lambda folder: (folder / "index.bin").write_bytes(bytes(2_400)),
        lambda folder: (folder / "images.bin").unlink(),
        lambda folder: flip_bit(folder / "keys.bin", 48),
    ],
)
def test_damaged_files_are_rebuilt(data, tmp_path, damage):
    folder = prepare(data, 48, tmp_path).folder
    whole = contents(tmp_path)
    damage(folder)
    prepare(data, 48, tmp_path)
    assert contents(tmp_path) == whole


@pytest.mark.parametrize("storage", STORED)
def test_a_flipped_bit_is_found_and_its_image_is_decoded_again(data, tmp_path, storage):
    cache = prepare(data, 48, tmp_path, storage=storage)
    expected = cache.image(59)
    flip_bit(cache.folder / "images.bin", -50)
    assert np.array_equal(prepare(data, 48, tmp_path).image(59), expected)


def test_a_full_disk_gives_a_message_and_a_cache_that_can_be_finished(data, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    half_built(data, tmp_path / "full")
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(UserError, match="The disk is full"):
            prepare(data, 48, tmp_path / "full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    prepare(data, 48, tmp_path / "full")
    prepare(data, 48, tmp_path / "whole")
    assert contents(tmp_path / "full") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    ("budgets", "storage"),
    [
        ({}, "raw"),
        ({"memory": 500_000}, "jpeg"),
        ({"disk": 500_000}, "jpeg"),
        ({"disk": 10_000}, "source"),
        ({"memory": 1, "storage": "raw"}, "raw"),
    ],
)
def test_storage_follows_the_budgets(data, tmp_path, budgets, storage):
    planned, cache = builder_for(data, 48, tmp_path, **budgets).plan(), build(data, 48, tmp_path, **budgets)
    assert planned.storage == cache.storage == storage
    assert sum(path.stat().st_size for path in cache.folder.glob("*.bin")) == pytest.approx(planned.bytes, rel=0.1)
    assert bool(cache.block) == (budgets.get("memory") == 1)


def test_a_small_container_gets_a_compressed_cache(data, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 1_000_000)  # the pixels take over half of that
    assert prepare(data, 48, tmp_path).storage == "jpeg"


def test_raw_pixels_are_read_in_place_and_cannot_be_changed(data, tmp_path):
    cache = prepare(data, 48, tmp_path, storage="raw")
    assert np.shares_memory(cache.example(3).pixels, cache.example(3).pixels)
    assert not cache.example(3).pixels.flags.writeable


def test_a_half_built_cache_needs_room_only_for_the_rest(data, tmp_path):
    half_built(data, tmp_path)  # 415 of 625 kB
    with pytest.raises(UserError, match="has room for"):
        build(data, 48, tmp_path, disk=150_000)
    assert builder_for(data, 48, tmp_path, disk=250_000).plan().storage == "raw"
    assert len(build(data, 48, tmp_path, disk=250_000)) == 60


def test_a_file_system_without_locks_still_holds_a_cache(data, tmp_path, monkeypatch):
    def flock(handle, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert len(prepare(data, 48, tmp_path)) == 60


@pytest.mark.parametrize("name", ["size", "storage", "preprocess", "workers", "memory"])
def test_a_bad_argument_is_named(data, tmp_path, name):
    with pytest.raises(UserError, match=f"^{name}"):
        prepare(data, folder=tmp_path, **{name: "8 GB"})


def test_a_source_that_is_slow_to_seek_is_not_read_in_place(data, tmp_path):
    data.source.seekable = False
    assert builder_for(data, 48, tmp_path, disk=10_000).plan().storage == "jpeg"


def test_a_cache_too_large_for_the_output_goes_to_scratch_or_is_refused(shared, tmp_path):
    data, kept = dataset(flowers(shared, 4)), set()
    with pytest.raises(UserError, match=r"needs about .* has room for 1.0 kB"):
        build(data, 48, tmp_path / "out", disk=1000)
    scratch = (tmp_path / "scratch", 10**9)
    cache = build(data, 48, tmp_path / "out", disk=1000, scratch=scratch, tick=lambda *a: a[0] and kept.add(a[2]))
    assert (cache.folder.parent, kept) == (tmp_path / "scratch", {False})
    assert not (tmp_path / "out").exists()


def test_an_attached_cache_is_carried_over_without_decoding(data, tmp_path):
    half_built(data, tmp_path / "first", storage="jpeg")
    attached = contents(tmp_path / "first")
    build(data, 48, tmp_path / "second", reuse=[tmp_path / "first"])
    build(data, 48, tmp_path / "third", reuse=[tmp_path / "first", tmp_path / "second"])
    assert sorted(data.source.fetched) == list(range(40, 60))
    assert contents(tmp_path / "second") == contents(tmp_path / "third")
    assert contents(tmp_path / "first") == attached
    no_room = build(data, 48, tmp_path / "fourth", reuse=[tmp_path / "third"], disk=0)
    assert no_room.folder.parent == tmp_path / "third"


@pytest.mark.parametrize("storage", STORED)
def test_a_cleaned_table_and_added_rows_decode_only_what_is_new(shared, tmp_path, storage):
    paths, seen = flowers(shared, 100), []

    def preprocess(image):
        seen.append(1)
        return image[1:]

    def cached(chosen, folder="cache"):
        seen.clear()
        cache = prepare(dataset(chosen), 16, tmp_path / folder, storage=storage, preprocess=preprocess)
        return cache, [cache.image(row).tobytes() for row in range(len(cache))]

    _, expected = cached(paths, "apart")
    cached(paths[:90])
    _, pixels = cached(paths[80:3:-1])
    assert pixels == expected[80:3:-1] and len(seen) <= 32 + 8  # the probes and the recheck
    _, pixels = cached(paths[5:])
    assert pixels == expected[5:] and len(seen) <= 32 + 10 + 8


def test_other_masks_keep_the_images_and_never_the_old_masks(tmp_path):
    images = list(np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), np.uint8))
    prepare(dataset(Pictures(images), masks=BrightMasks(images)), 8, tmp_path)
    relabelled = dataset(Pictures(images), masks=BrightMasks(images[::-1]))
    relabelled.masks.fingerprint = lambda: "reversed"
    cache = prepare(relabelled, 8, tmp_path)
    assert len(relabelled.source.fetched) == 32  # the probes
    assert np.array_equal([cache.image(row) for row in range(60)], images)
    assert np.array_equal([cache.mask(row) for row in range(60)], np.array(images[::-1]) > 127)


def test_damage_is_not_carried_over(data, tmp_path):
    folder = prepare(data, 48, tmp_path / "old").folder
    whole = contents(tmp_path / "old")
    flip_bit(folder / "images.bin", 5)
    build(data, 48, tmp_path / "new", reuse=[tmp_path / "old"])
    assert contents(tmp_path / "new") == whole


@pytest.mark.parametrize("storage", STORED)
def test_a_cache_of_format_1_is_read_without_its_source(tmp_path, storage):
    ramp = np.arange(16 * 24, dtype=np.uint16).reshape(16, 24) * 2 // 3
    pictures = [np.dstack([ramp, 255 - ramp, ramp // 2]).astype(np.uint8), np.dstack([ramp] * 3).astype(np.uint8)]
    data = dataset(Pictures([b""] * 2), masks=BrightMasks(pictures))
    cache = build(data, 16, tmp_path, storage=storage, reuse=[Path(__file__).parent / "fixtures" / "cache-1"])
    for row, picture in enumerate(pictures):
        assert psnr(cache.image(row), picture) > 33
        assert np.array_equal(cache.mask(row), picture > 127)


@pytest.mark.parametrize("version", [2, 3])
def test_a_cache_with_a_gap_or_of_stacks_is_read_as_it_was_stored(tmp_path, version):
    pictures = [np.full((8, 8, 3), (9, 20, row), np.uint8) for row in range(3)]
    if version == 3:
        pictures = [np.arange(640, dtype=np.int16).reshape(2, 8, 8, 5) - row for row in range(3)]
    data = dataset(Pictures([b"", *pictures]), missing="skip")
    cache = build(data, 8, tmp_path, reuse=[Path(__file__).parent / "fixtures" / f"cache-{version}"])
    assert list(cache.unreadable) == [0]
    assert json.loads((cache.folder / "cache.json").read_text())["version"] == version
    assert np.array_equal([cache.example(row).pixels for row in (1, 2, 3)], pictures)


def test_a_cache_of_photographs_has_the_first_version_and_room_to_crop(data, tmp_path):
    cache = prepare(data, (16, 24), tmp_path)
    assert json.loads((cache.folder / "cache.json").read_text())["version"] == 1
    assert (stored_size_for(224), stored_size_for((224, 448))) == (256, (256, 512))


def test_preprocess_runs_before_the_shrink_and_its_code_and_constants_name_the_cache(data, tmp_path):
    def folder(text):
        scope = {}
        exec(text, scope)
        return prepare(data, 32, tmp_path, preprocess=scope["crop"]).folder

    text = "WIDTH = 64\ndef cut(image): return image[:, :WIDTH]\ndef crop(image): return cut(image)"
    assert folder(text) == folder("# a comment\n" + text)
    assert len({folder(text), folder(text.replace("64", "60")), folder(text.replace(":WIDTH", "WIDTH:"))}) == 3
    cache = prepare(data, 32, tmp_path, preprocess=lambda image: image[:, :64])
    expected = cv2.resize(data.source.pictures[7][:, :64], (32, 32), interpolation=cv2.INTER_AREA)
    assert np.array_equal(cache.image(7), expected)


def test_one_decoding_serves_several_sizes_and_preprocess_sees_its_own_scale(shared, monkeypatch):
    data, decoded, imdecode = dataset([shared / "retina/train/IDRiD_001.jpg"]), [], cv2.imdecode
    shrinkers = [survey(data, 64), survey(data, 400), survey(data, 64, lambda image: image[100:])]
    alone = [shrinker.load(0).pixels for shrinker in shrinkers]
    monkeypatch.setattr(cv2, "imdecode", lambda *given: decoded.append(1) or imdecode(*given))
    small, large, cropped = (shrunk.example.pixels for shrunk in shrink_for_all(shrinkers, 0))
    assert len(decoded) == 2 and psnr(small, alone[0]) > 45
    assert np.array_equal(large, alone[1]) and np.array_equal(cropped, alone[2])


def test_a_faulty_preprocess_names_the_image(data, tmp_path):
    with pytest.raises(UserError, match="picture 0: preprocess returned float64"):
        prepare(data, 32, tmp_path, preprocess=lambda image: image / 255)
    with pytest.raises(IndexError) as error:
        prepare(data, 32, tmp_path, preprocess=lambda image: image[999])
    assert error.value.__notes__ == ["preprocess raised this on picture 0"]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/box", {"pod/memory.max": "1000000", "pod/box/memory.max": "max", "cpu.max": "150000 100000"}),
        (
            "4:memory:/absent\n2:cpu,cpuacct:/",
            {"memory/memory.limit_in_bytes": "1000000", "cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"},
        ),
    ],
)
def test_cores_and_memory_are_the_containers(tmp_path, monkeypatch, membership, files):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)
    assert (machine.cores(), machine.memory()) == (2, 1_000_000)
