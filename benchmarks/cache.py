"""Building the cache, keeping an accelerator fed, and growing the data."""

import contextlib
import statistics
import tempfile
import time
import timeit
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import Row, dataset, quietly, repeated, retina, spread, times
from benchmarks.contenders import BATCH, CORES, augment
from kitlib.loading import decode
from kitlib.loading.augment import WORTH_COMPILING, expect_warps
from kitlib.loading.cache import Store
from kitlib.loading.loader import Loader
from kitlib.loading.prepare import Builder, prepare, survey
from kitlib.loading.source import Files

ACCELERATOR = 2000  # images a second
MILLION = 1_000_000


def profile(data: Path, repeats: int) -> list[Row]:
    """Where one thread's time goes. It has no target: it explains the loaders' figures."""

    def one_pass(cache, size, changes):
        loader = Loader(cache, BATCH, size, changes, shuffle=True, workers=0)
        return lambda: [None for _ in loader]

    def warps():
        for _ in range(count):
            cv2.warpAffine(wide, matrix, (224, 224), out, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)

    expect_warps(WORTH_COMPILING)
    count, source = 640, Files(retina(data))
    pictures = [decode.load(source, index, 256) for index in range(len(source))]
    matrix, out = np.array([[1.53, -0.2, 40], [0.13, 1.01, 0]]), np.empty((224, 224, 4), np.uint8)
    wide = cv2.cvtColor(pictures[0], cv2.COLOR_RGB2RGBA)
    with tempfile.TemporaryDirectory() as folder, quietly():
        raw, jpeg, tiny = (
            prepare(repeated(pictures, count), size, folder, storage=storage)
            for size, storage in ((256, "raw"), (256, "jpeg"), (8, "raw"))
        )
        steps = {
            "crop and flip": one_pass(raw, 224, augment("crop")),
            "with rotation and brightness": one_pass(raw, 224, augment("full")),
            "what `cv2.warpAffine` alone would take": warps,
            "of that, Python and calls (the same at 8 px)": one_pass(tiny, 8, augment("full")),
            "with rotation and brightness, compressed cache": one_pass(jpeg, 224, augment("full")),
            "no augmentation (anti-aliased)": one_pass(raw, 224, None),
        }
        turns = [
            [timeit.timeit(step, timer=time.thread_time, number=1) for step in steps.values()] for _ in range(repeats)
        ]
    print("\n| one thread | microseconds an image |\n|---|---|")
    for name, seconds in zip(steps, np.transpose(turns), strict=True):
        print(f"| {name} | {spread(seconds * 1e6 / count, '.0f')} |")
    return []


def building(data: Path, repeats: int) -> list[Row]:
    def in_full(path):
        return cv2.resize(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), (385, 256), interpolation=cv2.INTER_AREA)

    cv2.setNumThreads(1)
    paths, ours, theirs = retina(data), [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder, quietly(), ThreadPoolExecutor(CORES) as pool:
            started = time.perf_counter()
            cache = prepare(dataset(Files(paths)), 256, folder)
            built = time.perf_counter()
            references = list(pool.map(in_full, paths))
            ours.append(len(paths) / (built - started))
            theirs.append(len(paths) / (time.perf_counter() - built))
            worst = min(cv2.PSNR(cache.image(row), reference) for row, reference in enumerate(references))
    print(f"\nImages a second: building the cache {spread(ours, '.0f')}, full decoding {spread(theirs, '.0f')}")
    return [
        times("building the cache against full decoding and resizing", ours, theirs, 5),
        ("its worst picture against full decoding", f"{worst:.1f} dB", "38 dB", worst >= 38),
    ]


def accelerator(data: Path, repeats: int) -> list[Row]:
    shares, starts = [], []
    with tempfile.TemporaryDirectory() as folder, quietly():
        cache = prepare(dataset(Files(retina(data))), 256, folder)
        loader = Loader(cache, BATCH, 224, augment("full"), shuffle=True, rows=np.arange(6400) % len(cache))
        expect_warps(WORTH_COMPILING)  # once in a process, and not in each pass
        for _ in range(repeats):
            started = time.perf_counter()
            for number, batch in enumerate(loader):
                if not number:
                    starts.append(loader.waited)
                time.sleep(len(batch.images) / ACCELERATOR)
            shares.append((loader.waited - starts[-1]) / (time.perf_counter() - started - starts[-1]))
    print(f"\nA pass's first batch takes {spread(starts, '.2f')} s.")
    name = f"waiting of a simulated accelerator that takes {ACCELERATOR:,} images a second, after that"
    return [(name, spread(shares, ".1%"), "under 2%", statistics.median(shares) < 0.02)]


def million(data: Path, repeats: int) -> list[Row]:
    pictures = thumbnails(data, 32)
    many = repeated(pictures, MILLION)

    def stop(done, total, kept):
        if done >= len(pictures):
            raise TimeoutError

    def open_and_seek(position):
        started = time.perf_counter()
        loader = Loader(prepare(many, 32, folder, memory=10**8), BATCH, 32, augment("full"), shuffle=True)
        loader.load_state_dict({"version": 1, "epoch": 7, "position": position})
        next(iter(loader))
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder, quietly():
        # The pictures repeat, so each is encoded once and its record is appended again and again.
        with contextlib.suppress(TimeoutError):
            Builder(survey(many, 32), folder, storage="jpeg", tick=stop).build()
        store = Store(next(Path(folder).iterdir()), "jpeg")
        records, stamps = [store.read(row) for row in range(len(pictures))], many.source.stamps().tolist()
        with store.appending() as append:
            for first in range(len(store), MILLION, 10_000):
                rows = range(first, min(first + 10_000, MILLION))
                append([(records[row % len(records)], (stamps[row], 0, 0, 0)) for row in rows])
        seconds = [open_and_seek(int(step)) for step in np.linspace(MILLION // BATCH - 1, 0, repeats)]
        each = peak_memory(lambda: open_and_seek(9000)) / MILLION
    return [
        ("a million images, compressed: peak memory", f"{each:.0f} bytes an image", "under 200", each < 200),
        ("the same: opening and seeking to a step", f"{spread(seconds, '.2f')} s", "under 2 s", max(seconds) < 2),
    ]


def growth(data: Path, repeats: int) -> list[Row]:
    pictures = [cv2.imencode(".jpg", picture)[1].tobytes() for picture in thumbnails(data, 128)]

    def epoch(cache):
        for _ in Loader(cache, BATCH, 112, augment("full"), shuffle=True):
            pass

    seconds, memory = {1000: [], 10_000: []}, {}
    for _ in range(repeats):
        for count in seconds:
            with tempfile.TemporaryDirectory() as folder, quietly():
                rows, started = repeated(pictures, count), time.perf_counter()
                epoch(cache := prepare(rows, 128, folder))
                seconds[count].append(time.perf_counter() - started)
                memory[count] = memory.get(count) or peak_memory(lambda: epoch(cache))
    ratios, (few, many) = np.divide(seconds[10_000], seconds[1000]), memory.values()
    return [
        (
            "ten times the images: building and one epoch",
            f"{spread(ratios)} times",
            "at most 11",
            np.median(ratios) <= 11,
        ),
        (
            "the same: the loader's peak memory",
            f"{few / 1e6:.1f} MB, then {many / 1e6:.1f} MB",
            "flat",
            many < 1.3 * few,
        ),
    ]


def thumbnails(data, side):
    paths = sorted((data / "flowers").glob("*/*.jpg"))[::4]
    return [cv2.resize(cv2.imread(str(path)), (side, side), interpolation=cv2.INTER_AREA) for path in paths]


def peak_memory(work):
    """Bytes that Python and NumPy allocate. The page cache, which the system takes back at need, is not counted."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
