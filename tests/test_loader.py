import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from feed_helpers import Pictures, dataset, flowers, our_threads, psnr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kitlib as kit
from kitlib.base import machine
from kitlib.base.errors import UserError
from kitlib.host.local import Host
from kitlib.loading.augment import Augment, for_loader
from kitlib.loading.loader import Loader, _resample, _shuffled_blocks
from kitlib.loading.prepare import prepare, stream
from kitlib.loading.source import random_bits, random_key, shuffled
from kitlib.session import devices
from kitlib.training.experiment import Experiment
from kitlib.training.recipe import Recipe

AUGMENT = Augment(scale=(0.5, 1), hflip=0.5, rotate=20, brightness=0.2, cutout=0.5)


@pytest.fixture(scope="module")
def cache(shared, tmp_path_factory):
    return prepare(dataset(flowers(shared, 23)), 40, tmp_path_factory.mktemp("cache"))


def loader(cache, batch_size=5, fold=0, block=0, **options):
    made = Loader(cache, batch_size, 32, **{"augment": AUGMENT, "shuffle": True, **options})
    made.fold, made.block = fold, block
    return made


def samples(batches):
    """The real rows, each with its pixels."""
    return [
        (int(row), image.numpy().tobytes())
        for batch in batches
        for row, image, valid in zip(batch.rows, batch.images, batch.valid, strict=True)
        if valid
    ]


def test_a_batch_holds_matching_images_targets_ids_and_metadata(cache):
    meta = np.arange(46, dtype=np.float32).reshape(23, 2)
    first, last = Loader(cache, 3, (24, 32), rows=np.array([7, 2, 20, 4]), meta=meta)
    assert (first.images.shape, first.images.dtype, len(last.images)) == ((3, 3, 24, 32), torch.uint8, 1)
    assert first.images.is_contiguous(memory_format=torch.channels_last)
    assert (first.ids, first.targets.tolist()) == (["007", "002", "020"], [1, 2, 2])
    assert last.meta.tolist() == [[8, 9]]
    expected = cv2.resize(cache.image(2), (32, 24), interpolation=cv2.INTER_AREA)
    assert psnr(first.images[1].permute(1, 2, 0), expected) > 30


@pytest.mark.parametrize("augment", [None, Augment(scale=(0.8, 0.9)), Augment(rotate=2, scale=(0.5, 0.5))])
@pytest.mark.parametrize("size", [(20, 20), (200, 20)])
def test_fine_stripes_are_averaged_not_aliased(augment, size):
    stripes = np.tile(np.array([0, 255], np.uint8), (150, 75))
    (batch,) = Loader(stream(dataset(Pictures([stripes])), 150), 1, size, augment)
    assert (batch.images[..., 2:-2, 2:-2].float() - 127).abs().max() < 35


@pytest.mark.parametrize("width", [130, 152, 172, 200, 203, 222])
@pytest.mark.parametrize("upright", [False, True])
def test_a_whole_image_that_shrinks_a_little_is_smoothed_as_averaging_areas_would(shared, width, upright):
    def both(picture):
        picture = np.ascontiguousarray(picture.swapaxes(0, 1) if upright else picture)
        (batch,) = Loader(stream(dataset(Pictures([picture])), 999), 1, 100)
        return batch.images[0].permute(1, 2, 0).numpy(), cv2.resize(picture, (100, 100), interpolation=cv2.INTER_AREA)

    ours, averaged = both((np.indices((114, width, 3))[1] % 2 * 255).astype(np.uint8))
    assert ours.std() < averaged.std() + 2  # about 73 with no anti-aliasing
    assert psnr(*both(np.asarray(Image.open(flowers(shared)[9]).resize((width, 114))))) > 36


@given(st.integers(1, 6), st.integers(1, 3), st.integers(1, 3), st.integers(0, 4), st.sampled_from([0, 2]))
def test_samples_do_not_depend_on_batch_size_ranks_padding_or_workers(cache, part, world, pad, workers, block):
    expected = samples(loader(cache, 23, workers=0, block=block))
    options = {"world": world, "pad": pad * world, "workers": workers, "block": block}
    ranks = [list(loader(cache, part * world, rank=rank, **options)) for rank in range(world)]
    assert samples(itertools.chain(*zip(*ranks, strict=True))) == expected
    assert sorted(row for row, _ in expected) == list(range(23))
    (last,) = {len(batches[-1].images) for batches in ranks}
    assert last % pad == 0 or last == part


def test_padding_repeats_real_rows_and_is_marked(cache):
    last = list(Loader(cache, 20, 16, pad=8))[-1]
    assert last.rows.tolist() == [20, 21, 22, 20, 21, 22, 20, 21]
    assert last.valid.tolist() == [True] * 3 + [False] * 5


def test_epochs_seeds_and_folds_never_repeat_a_draw(cache):
    same_row = {"rows": np.zeros(20, int), "workers": 4}
    passes = loader(cache, **same_row)
    drawn = [*samples(passes), *samples(passes)]
    drawn += samples(loader(cache, seed=1, **same_row)) + samples(loader(cache, fold=1, **same_row))
    assert len(set(drawn)) == 80


def test_a_run_gives_its_loader_the_fold_and_the_block_that_it_pinned(cache):
    job = Experiment(kit.Config(folds=2, size=32, batch_size=5, seed=0, device="cpu"), Recipe(""), Host())
    job.data, job.pinned = cache.data, {"block": 2}
    training, _ = job.loaders(1, cache, devices.select("cpu"))
    assert samples(training) == samples(loader(cache, fold=1, block=2, rows=training.rows, augment=job.recipe.augment))


def test_each_full_pass_is_the_next_epoch_and_a_preview_changes_nothing(cache):
    plain, other = loader(cache), loader(cache)
    epochs = [samples(plain) for _ in range(3)]
    next(iter(other))
    assert samples(other) == epochs[0]
    assert samples(itertools.islice(other, len(other))) == epochs[1]  # as frameworks do, never asking for the end
    assert samples(other) == epochs[2]
    other.set_epoch(1)
    assert samples(other) == epochs[1]


@pytest.mark.parametrize("position", [1, 4, 5])
@pytest.mark.parametrize("options", [{}, {"block": 2}, {"weights": np.arange(23)}])
def test_resuming_goes_on_at_the_next_batch(cache, position, options):
    whole, first, second = (loader(cache, workers=workers, **options) for workers in (1, 2, 3))
    whole.set_epoch(3)
    first.set_epoch(3)
    before = samples(itertools.islice(first, position))
    assert first.state_dict() == {"version": 1, "epoch": 3, "position": position}
    second.load_state_dict(first.state_dict())
    second.set_epoch(3)
    assert before + samples(second) + samples(second) == samples(whole) + samples(whole)


def test_resuming_reads_nothing_before_its_position():
    source = Pictures([np.zeros((8, 8), np.uint8)] * 100)
    resumed = Loader(stream(dataset(source), 8), 10, 8)
    source.fetched.clear()  # those that settled the form
    resumed.load_state_dict({"version": 1, "epoch": 0, "position": 8})
    assert len(list(resumed)) == 2
    assert sorted(source.fetched) == list(range(80, 100))
    with pytest.raises(UserError, match="does not fit"):
        resumed.load_state_dict({"version": 1, "epoch": 0, "position": 11})
    with pytest.raises(UserError, match="does not fit"):
        resumed.load_state_dict({"epoch": 0})


def test_a_batch_that_is_held_is_never_overwritten(cache):
    batches = loader(cache, 2)
    held = next(iter(batches)).images.numpy()[1:]
    copy = held.copy()
    for _ in itertools.chain(batches, batches):
        pass
    assert np.array_equal(held, copy)


@pytest.mark.parametrize("block", [0, 2])
def test_threads_end_when_the_loop_is_left_and_opencv_adds_none(cache, block):
    cv2.setNumThreads(4)
    for _ in loader(cache, 2, workers=3, block=block):
        assert our_threads()
        assert cv2.getNumThreads() == 1
        break
    assert not our_threads()


def test_an_interrupted_cell_leaves_no_thread_process_or_shared_memory(cache, monkeypatch):
    def cell():
        for batch in loader(cache, 2, workers=3, block=2):
            raise KeyboardInterrupt(batch)

    monkeypatch.delattr(os, "fork")
    with pytest.raises(KeyboardInterrupt) as kept:  # a notebook, too, keeps the traceback and its frames
        cell()
    assert not our_threads()
    assert not kept.value.args[0].images.is_shared()


def test_the_default_number_of_workers_is_the_containers(cache, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 3)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    assert Loader(cache).workers == 3


def test_making_a_batch_gives_torchs_own_threads_no_work(cache):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(loader(cache, workers=0, pin=False))
    views = {
        "aten::lift_fresh",
        "aten::permute",
        "aten::movedim",
        "aten::as_strided",
        "aten::detach",
        "detach",
        "aten::to",
    }
    assert {event.name for event in profile.events()} - views <= {"aten::resolve_conj", "aten::resolve_neg"}


@pytest.mark.slow
def test_python_exits_although_an_iterator_is_still_open():
    script = """
import numpy as np
from feed_helpers import Pictures, dataset
from kitlib.loading.prepare import stream
from kitlib.loading.loader import Loader
cache = stream(dataset(Pictures([np.zeros((8, 8), np.uint8)] * 999)), 8)
cache.block = 2
batches = iter(Loader(cache, 4, 8, shuffle=True))
next(batches)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, timeout=100, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_error_in_a_worker_is_raised_in_the_loop_at_its_batch(shared):
    paths = [*flowers(shared, 4), shared / "formats/pillow/truncated_jpeg.jpg"]
    batches = iter(Loader(stream(dataset(paths), 32), 2, 32))
    assert [next(batches).ids for _ in range(2)] == [["000", "001"], ["002", "003"]]
    with pytest.raises(UserError, match="truncated_jpeg"):
        next(batches)
    assert not our_threads()


def test_waiting_for_data_is_counted():
    slow = Loader(stream(dataset(Pictures([np.zeros((8, 8), np.uint8)] * 3)), 8), 1, 8, workers=0)
    slow.cache.data.source.fetch = lambda index: time.sleep(0.01) or np.zeros((8, 8), np.uint8)
    list(slow)
    assert slow.waited >= 0.03


def test_a_grey_cache_gives_three_equal_channels(shared):
    path = shared / "chest/images/006f3a8a.png"
    (batch,) = Loader(stream(dataset([path]), 64), 1, 48, Augment(hflip=1))
    expected = np.fliplr(Image.open(path).resize((48, 48), Image.Resampling.BOX))
    assert psnr(batch.images[0], np.stack([expected] * 3)) > 33


def test_balanced_sampling_draws_rare_rows_as_often_as_common_ones(cache):
    weights = np.array([1 / 2] * 2 + [1 / 20] * 20 + [0])
    drawn = samples(loader(cache, weights=weights))
    assert sum(row < 2 for row, _ in drawn) in (11, 12)
    assert len(set(drawn)) == 23 and 22 not in dict(drawn)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=50).filter(any), st.integers(0, 99))
def test_resampling_gives_each_row_its_share(weights, seed):
    weights = np.array(weights, float)
    counts = np.bincount(_resample(np.arange(len(weights)), weights, random_key(seed)), minlength=len(weights))
    assert (abs(counts - weights / weights.sum() * len(weights)) < 2).all()
    assert not counts[weights == 0].any()


@given(st.integers(1, 3000), st.integers(1, 9), st.integers(0, 99))
def test_blocks_are_read_in_sequence_and_used_within_a_window(count, block, seed):
    reading, training, window = _shuffled_blocks(np.arange(count), block, random_key(seed))
    assert sorted(reading) == sorted(training) == list(range(count))
    assert (np.diff(reading) != 1).sum() <= count // block
    assert abs(np.argsort(reading) - np.argsort(training)).max() < window


def test_blocks_are_read_in_sequence_before_their_turn():
    cache, warmed = stream(dataset(Pictures([np.zeros((8, 8), np.uint8)] * 2048)), 8), []
    cache.warm = warmed.append
    for number, batch in enumerate(loader(cache, 64, block=4, workers=0)):
        assert number < 4 or set(batch.rows) <= set(warmed)  # after the first window of 64 blocks
    assert (np.diff(np.reshape(warmed, (-1, 4))) == 1).all()


def test_shuffled_blocks_mix_data_that_is_sorted_by_class():
    def classes_in_a_batch(rows):
        return np.mean([len(set(batch)) for batch in (rows // 2000).reshape(-1, 64)])

    rows = np.arange(128_000)
    _, training, window = _shuffled_blocks(rows, 20, random_key(0))
    assert window <= len(rows) / 8
    assert classes_in_a_batch(training) > 0.95 * classes_in_a_batch(shuffled(rows, random_key(0)))


def test_the_generator_is_splitmix64_and_the_order_is_pinned():
    assert random_bits(np.uint64(1234567), np.arange(1, 3)).tolist() == [6457827717110365317, 3203168211198807973]
    assert shuffled(np.arange(8), random_key(0, 0, 0)).tolist() == [5, 3, 0, 7, 2, 6, 1, 4]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"size": "big"},
        {"world": 3},
        {"world": 0},
        {"pad": 0},
        {"rows": [23]},
        {"rows": ["007"]},
        {"weights": [1]},
        {"weights": ["a"] * 23},
        {"rows": [1, 0], "meta": np.eye(2)},
        {"meta": ["male"] * 23},
        {"pin": True},
        {"augment": lambda image: image},
    ],
)
def test_bad_arguments_are_refused_at_once(cache, options, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError):
        Loader(cache, **options)


def test_rows_may_be_a_mask_or_empty_and_meta_a_table(cache):
    (batch,) = Loader(cache, size=8, rows=np.arange(23) > 20, meta=pd.DataFrame({"age": np.arange(23) * 2}))
    assert batch.meta.tolist() == [[42], [44]]
    assert not list(Loader(cache, rows=[]))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_are_pinned_where_there_is_a_gpu(cache):
    batch = next(iter(loader(cache)))
    assert batch.images.is_pinned() and batch.targets.is_pinned()
    assert samples(loader(cache)) == samples(loader(cache, pin=False))


NORMALISING = "import albumentations as A\naugment = A.Compose([A.Normalize(mean=(0.1, 0.2, 0.3), std=0.5)])"


def test_a_bare_loader_says_once_that_it_leaves_out_normalize(cache, capsys):
    batches = list(Loader(cache, 8, 16, Recipe(NORMALISING).augment))
    assert batches[0].images.dtype == torch.uint8
    assert capsys.readouterr().err.count("leaves out the pipeline's Normalize") == 1


def test_a_recipes_loader_gives_the_same_batches_without_that_warning(cache, capsys):
    recipe = Recipe(NORMALISING)
    quiet = samples(Loader(cache, 8, 16, for_loader(recipe.augment)))
    Loader(cache, 8, 16, Recipe("import albumentations as A\naugment = A.Compose([A.ToGray()])").augment)
    assert capsys.readouterr().err == ""
    assert quiet == samples(Loader(cache, 8, 16, recipe.augment))
