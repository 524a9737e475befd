"""The processes that fill the batches of a long pass."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import albumentations as A
import numpy as np
import psutil
import pytest
from feed_helpers import BrightMasks, Pictures, dataset, our_threads

import kitlib as kit
from kitlib.loading import loader as helpers

pytestmark = pytest.mark.filterwarnings("ignore:Using lambda")
PIPELINE = A.Compose([A.RandomResizedCrop((16, 16)), A.Rotate(30), A.GaussNoise()])
ROWS = np.tile(np.arange(8), 66)  # enough for two helpers, with a short last batch
PARENT = os.getpid()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    pictures = list(np.random.default_rng(0).integers(0, 256, (8, 20, 24, 3), np.uint8))
    return kit.prepare(dataset(Pictures(pictures), masks=BrightMasks(pictures)), 20, tmp_path_factory.mktemp("cache"))


def loader(cache, augment=PIPELINE, workers=2):
    return kit.Loader(cache, 50, 16, augment, shuffle=True, workers=workers, rows=ROWS)


def pixels(batches):
    """All batches are held until the end, so a buffer that was reused would show."""
    return [(batch.images.numpy().tobytes(), batch.targets.numpy().tobytes()) for batch in list(batches)]


def with_step(work):
    def step(image, **_):
        work()
        return image

    return A.Compose([*PIPELINE.transforms, A.Lambda(image=step)])


@pytest.fixture(scope="module")
def expected(cache):
    return pixels(loader(cache, with_step(lambda: None), workers=0))


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = set(psutil.Process().children())
    yield lambda: set(psutil.Process().children()) - before
    assert set(psutil.Process().children()) <= before and not our_threads()


def named_memory(*processes):
    return {item.path for process in processes for item in process.memory_maps() if item.path.startswith("/dev/shm/")}


def test_helpers_make_the_batches_of_threads_and_use_no_named_memory(cache, expected, nothing_is_left):
    inherited = named_memory(psutil.Process())  # a fork also holds what earlier tests left, such as tqdm's lock
    here = []
    with contextlib.closing(iter(loader(cache, with_step(lambda: here.append(1))))) as batches:
        first = next(batches)
        assert len(nothing_is_left()) == 2
        assert named_memory(*nothing_is_left()) <= inherited
        assert pixels(itertools.chain([first], batches)) == expected
    assert len(here) == 1  # one image is made here, for its imports and warnings


@pytest.mark.parametrize("batch_size", [pytest.param(3, marks=pytest.mark.slow), 20, 600])
def test_the_built_in_augmentation_gives_the_same_batches_from_any_position(cache, batch_size):
    apart, here = (
        kit.Loader(cache, batch_size, 16, kit.Augment.strong(), workers=count, rows=np.tile(ROWS, 7))
        for count in (3, 0)
    )
    assert pixels(apart.batches_from(2, 1)) == pixels(here.batches_from(2, 1))


@pytest.mark.parametrize(("images", "size", "processes"), [(1000, 16, 0), (1400, 16, 5), (300, 448, 4)])
def test_the_work_decides_how_many_there_are_on_a_large_host(
    cache, nothing_is_left, monkeypatch, images, size, processes
):
    monkeypatch.setattr("kitlib.base.machine.cores", lambda: 224)
    for _ in kit.Loader(cache, 8, size, A.Compose([A.HorizontalFlip()]), rows=np.zeros(images, int)):
        assert len(nothing_is_left()) == processes
        assert len(our_threads()) <= 5
        break


def test_a_loop_that_is_left_ends_them_and_an_interrupt_of_the_group_does_not(cache, nothing_is_left):
    for number, _ in enumerate(loader(cache)):
        if number == 3:  # both have been at work by now
            for child in nothing_is_left():
                child.send_signal(signal.SIGINT)
        if number == 9:
            assert len(nothing_is_left()) == 2
            break


def test_an_error_is_raised_in_the_loop_with_its_own_traceback(cache):
    calls = itertools.count()
    with pytest.raises(ZeroDivisionError) as raised:
        pixels(loader(cache, with_step(lambda: next(calls) and 1 / 0)))
    assert raised.traceback[-1].path.name == "test_helpers.py"


def test_a_helper_that_dies_is_done_without(cache, expected):
    assert pixels(loader(cache, with_step(lambda: os.getpid() == PARENT or os._exit(1)))) == expected


def test_a_lock_that_was_held_at_the_fork_costs_only_time(cache, expected, monkeypatch):
    monkeypatch.setattr(helpers, "PATIENCE_SECONDS", 0.2)
    lock = threading.Lock()
    with lock:
        assert pixels(loader(cache, with_step(lambda: os.getpid() == PARENT or lock.acquire()))) == expected


def test_a_transform_that_draws_from_a_global_generator_repeats_nothing(cache):
    made = loader(
        cache, A.Compose([A.Lambda(image=lambda image, **_: np.random.randint(256, size=image.shape, dtype="u1"))])
    )
    images = [image.numpy().tobytes() for _ in range(2) for batch in made for image in batch.images]
    assert len(set(images)) == 2 * len(ROWS)


@pytest.mark.slow
def test_they_follow_a_parent_that_is_killed(tmp_path):
    script = f"""
import albumentations as A, numpy as np, kitlib as kit
from feed_helpers import Pictures, dataset
cache = kit.prepare(dataset(Pictures([np.zeros((8, 8, 3), "u1")])), 8, {str(tmp_path)!r})
for batch in kit.Loader(cache, 16, 8, A.Compose([A.HorizontalFlip()]), workers=2, rows=np.zeros(600, int)):
    input("busy\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=os.path.dirname(__file__), **pipes) as parent:
        assert "busy\n" in parent.stdout
        children = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(children) == 2
    deadline = time.monotonic() + 60
    while not all(map(has_ended, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
