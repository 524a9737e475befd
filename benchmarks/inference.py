"""Predicting with many models: against the usual notebook, on two devices, one array at a time, and in flat memory."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import torch

import kitlib as kit
from benchmarks.common import Row, quietly, retina, spread, times

SMALL, B0 = "test_efficientnet", "efficientnet_b0"
# Test images: of 12 megapixels for the small models and for B0, and of 256 pixels for two devices and for memory.
PHOTOS, PHOTOS_FOR_B0, TILES, TILES_FOR_MEMORY = 96, 32, 320, 100
SIZES = (160, 192, 224)
# Notes when each forward pass of any process began and ended.
TIMED = """
import os
import time

def forward(model, batch):
    began = time.time()
    outputs = model(batch.images)
    if "FORWARD_TIMES" in os.environ:
        with open(os.environ["FORWARD_TIMES"], "a") as file:
            print(os.getpid(), began, time.time(), len(batch.ids), file=file)
    return outputs
"""


def write_images(folder, sources, count, shape):
    """Real photographs at this width and height. Beyond the first few they are links, which are read all the same."""
    folder.mkdir(parents=True)
    for number in range(count):
        path = folder / f"{number:05d}.jpg"
        if number < len(sources):
            cv2.imwrite(str(path), cv2.resize(cv2.imread(str(sources[number])), shape, interpolation=cv2.INTER_CUBIC))
        else:
            os.link(folder / f"{number % len(sources):05d}.jpg", path)
    return folder


def trained(folder, name, model, size, folds=5):
    """The weights do not matter, so each fold takes one step."""
    (folder / "timed.py").write_text(TIMED)
    given = {"pretrained": False, "epochs": 1, "batch_size": 8, "recipe": folder / "timed.py"}
    return kit.train(kit.Config(data=folder / "train", out=folder / name, model=model, size=size, folds=folds, **given))


class Originals(torch.utils.data.Dataset):
    def __init__(self, folder, size):
        self.paths, self.size = sorted(folder.iterdir()), size

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = cv2.cvtColor(cv2.imread(str(self.paths[index])), cv2.COLOR_BGR2RGB)
        return torch.from_numpy(cv2.resize(image, (self.size, self.size))).permute(2, 0, 1) / 255


@torch.no_grad()
def usual_notebook(runs, folder):
    """A DataLoader on the original files for each run, with a worker for each core, and all its folds on each batch."""
    for run in runs:
        models = [run.model(fold) for fold in range(run.config.folds)]
        images = Originals(folder, run.config.size)
        for batch in torch.utils.data.DataLoader(images, run.config.batch_size, num_workers=2):
            torch.stack([model(batch).sigmoid() for model in models]).mean(0)


def seconds(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def forward_times(folder, work):
    """For each forward pass of `work`: its process, its start, its end and its images."""
    os.environ["FORWARD_TIMES"] = str(folder / "times.txt")
    try:
        work()
    finally:
        del os.environ["FORWARD_TIMES"]
    passes = np.loadtxt(folder / "times.txt")
    (folder / "times.txt").unlink()
    return passes


def share_outside_models(folder, runs, images):
    """From the first forward pass to the last. Loading the models is a fixed cost that a hidden test set dwarfs."""
    _, began, ended, _ = forward_times(folder, lambda: kit.predict(runs, images, raw=True)).T
    return 100 * (1 - (ended - began).sum() / (ended.max() - began.min()))


def pace_of_two(passes):
    """Images a second while both processes are at work."""
    each = [passes[passes[:, 0] == process] for process in np.unique(passes[:, 0])]
    assert len(each) == 2
    start, stop = max(own[0, 2] for own in each), min(own[-1, 2] for own in each)
    done = [np.interp([start, stop], own[:, 2], own[:, 3].cumsum()) for own in each]
    return sum(after - before for before, after in done) / (stop - start)


def two_unrelated(run, images):
    code = f"import kitlib as kit; kit.predict({str(run.folder)!r}, {str(images)!r}, raw=True)"
    options = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "stdout": subprocess.DEVNULL}
    assert [child.wait() for child in [subprocess.Popen([sys.executable, "-c", code], **options) for _ in "ab"]] == [
        0,
        0,
    ]


@torch.no_grad()
def predictor_ratio(run, array, calls=10):
    predictor = kit.Predictor(run)
    models = [run.model(fold).to(memory_format=torch.channels_last) for fold in range(run.config.folds)]
    batch = torch.rand(1, 3, run.config.size, run.config.size).contiguous(memory_format=torch.channels_last)
    turns = [(seconds(predictor, [array]), seconds(lambda: [model(batch) for model in models])) for _ in range(calls)]
    ours, bare = np.median(turns, axis=0)
    return ours / bare


def peak_megabytes(run, images, out):
    """Of Python and NumPy, which hold the decoded images and the answers."""
    tracemalloc.start()
    try:
        kit.predict(run, images, out)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def rows(data: Path, repeats: int) -> list[Row]:
    sources = retina(data)
    with tempfile.TemporaryDirectory() as name, quietly():
        folder = Path(name)
        for label in range(2):
            write_images(folder / "train" / str(label), sources[5 * label : 5 * label + 5], 5, (256, 256))
        photos = write_images(folder / "photos", sources[:8], PHOTOS, (4000, 3000))
        few_photos = write_images(folder / "few-photos", sources[:8], PHOTOS_FOR_B0, (4000, 3000))
        counts = TILES, 2 * TILES, TILES_FOR_MEMORY, 10 * TILES_FOR_MEMORY
        half, tiles, few, many = (
            write_images(folder / f"tiles{at}", sources[:8], n, (256, 256)) for at, n in enumerate(counts)
        )
        small = [trained(folder, f"small{size}", SMALL, size) for size in SIZES]
        large = [trained(folder, f"large{size}", B0, size) for size in SIZES]
        array = cv2.imread(str(tiles / "00000.jpg"))

        ours, usual, outside, together, apart, calls = [], [], [], [], [], []
        for _ in range(repeats):
            ours.append(1 / seconds(kit.predict, small, photos, raw=True))
            usual.append(1 / seconds(usual_notebook, small, photos))
            outside.append(share_outside_models(folder, large, few_photos))
            both = forward_times(folder, lambda: kit.predict(small[-1], tiles, raw=True, processes=2))
            together.append(pace_of_two(both))
            apart.append(pace_of_two(forward_times(folder, lambda: two_unrelated(small[-1], half))))
            calls.append(predictor_ratio(large[-1], array))
        # The lower of two, since one pass may also pay for something that Python allocates only once.
        before, after = (min(peak_megabytes(small[0], one, folder / "out.csv") for _ in "ab") for one in (few, many))
    grown = (after - before) * 1000 / (9 * TILES_FOR_MEMORY)
    return [
        times("15 small models on 12-megapixel photographs, against the usual notebook", ours, usual, 10),
        (
            "the same with EfficientNet-B0: time outside the models",
            f"{spread(outside)}%",
            "10%",
            np.median(outside) < 10,
        ),
        times("two processes of one thread, against two unrelated ones", together, apart, 0.95, ".2f"),
        (
            "a Predictor call, against its forward passes",
            f"{spread(calls, '.2f')} times",
            "1.2",
            np.median(calls) <= 1.2,
        ),
        ("memory for ten times the test images", f"{before:.1f} to {after:.1f} MB", "2 kB an image", grown <= 2),
    ]
