"""What kit.Session costs a DataLoader of the user's, and what kit.cached gains for the user's Dataset."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import kitlib as kit
from benchmarks.common import Row, quietly, retina, spread, times

BATCH, SIZE = 32, 224
# A shared machine's speed drifts by more than the target within seconds, so a turn is many short epochs, alternating.
EPOCH_BATCHES, EPOCHS_IN_A_TURN = 10, 16
SEEK_TO = 30_000
SEEDS = itertools.count()  # one seed would repeat one mix of cheap and dear transforms


class Images(Dataset):
    """A Dataset as a competitor writes it. `images[i]` is an array; they repeat up to `count`."""

    def __init__(self, images, count):
        import albumentations as A  # after kitlib, which stops it from looking for an update
        from albumentations.pytorch import ToTensorV2

        changes = [A.RandomResizedCrop((SIZE, SIZE), scale=(0.6, 1.0)), A.HorizontalFlip(), A.Rotate(15)]
        self.transform = A.Compose([*changes, A.RandomBrightnessContrast(), A.Normalize(), ToTensorV2()])
        self.images, self.count = images, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.transform(image=self.images[index % len(self.images)])["image"], index % 2


class Originals:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return cv2.imread(str(self.paths[index]), cv2.IMREAD_COLOR_RGB)


class Switched(Dataset):
    """Costs nothing until `real` is set, so that getting to a far batch for the first time takes seconds.

    The first batch is always real, because a session compares it with the stored run's.
    """

    def __init__(self, images):
        self.images, self.real, self.begun = images, False, False

    def __len__(self):
        return len(self.images)

    def __getitems__(self, indices):
        real, self.begun = self.real or not self.begun, True
        return [self.images[index] for index in indices] if real else [0]


def seconds_of(batches):
    began = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - began


def seconds_in_session(loader):
    with tempfile.TemporaryDirectory() as folder, kit.Session(folder, seed=next(SEEDS)) as session:
        session.keep(notes={})
        seconds = [seconds_of(session.batches(loader)) for _ in session.epochs(1)]
    return seconds[0]


def overhead(images, workers, repeats) -> Row:
    loader = DataLoader(Images(images, EPOCH_BATCHES * BATCH), BATCH, shuffle=True, num_workers=workers)
    seconds_of(loader)  # warms up
    extra = []
    for _ in range(repeats):
        seconds = dict.fromkeys((seconds_of, seconds_in_session), 0.0)
        for epoch in range(EPOCHS_IN_A_TURN):
            for way in list(seconds) if epoch % 2 else reversed(list(seconds)):
                seconds[way] += way(loader)
        extra.append(100 * (seconds[seconds_in_session] / seconds[seconds_of] - 1))
    name = f"a DataLoader with {workers} workers under `session.batches`, against it alone"
    return name, f"{spread(extra, '+.1f')}%", "within 3%", statistics.median(extra) <= 3


def first_batch_seconds(folder, loader, steps):
    """From opening the session to holding its first batch."""
    began, arrived = time.perf_counter(), None
    with kit.Session(folder, session_steps=steps) as session:
        session.keep(notes={})
        for _ in session.epochs(1):
            for _ in session.batches(loader):
                arrived = arrived or time.perf_counter()
    return arrived - began


def seek(images, repeats) -> Row:
    dataset = Switched(Images(images, (SEEK_TO + repeats + 10) * BATCH))
    with tempfile.TemporaryDirectory() as folder:
        first_batch_seconds(folder, DataLoader(dataset, BATCH, shuffle=True), SEEK_TO)
        dataset.real = True
        loader = DataLoader(dataset, BATCH, shuffle=True, num_workers=2)
        seconds = [first_batch_seconds(folder, loader, 1) for _ in range(repeats)]
    name = f"opening a session, seeking to batch {SEEK_TO:,} and loading it"
    return name, f"{spread(seconds, '.2f')} s", "under 2 s", max(seconds) < 2


def gain(images, paths, repeats) -> Row:
    """In one process, so that the start of workers does not count against the few originals."""
    datasets = Images(images, 20 * BATCH), Images(Originals(paths), BATCH)
    turns = [
        [len(dataset) / seconds_of(DataLoader(dataset, BATCH, shuffle=True)) for dataset in datasets]
        for _ in range(repeats)
    ]
    return times("your Dataset on `kit.cached`, against the 12-megapixel originals", *np.transpose(turns), 30)


def rows(data: Path, repeats: int) -> list[Row]:
    paths, threads = retina(data), (cv2.getNumThreads(), torch.get_num_threads())
    cv2.setNumThreads(0)  # as in a worker
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as folder, quietly():
            images = kit.cached(paths, size=256, folder=folder)
            overheads = [overhead(images, workers, repeats) for workers in (0, 2)]
            return [*overheads, seek(images, repeats), gain(images, paths, repeats)]
    finally:
        cv2.setNumThreads(threads[0])
        torch.set_num_threads(threads[1])
