"""Six channels of floats: kitlib's loader against a DataLoader that reads the .npy files, with equal augmentation."""

import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch

import kitlib as kit
from benchmarks.common import Row, dataset, quietly, retina, spread, times
from benchmarks.contenders import BATCH, BRIGHTNESS, CORES, DEGREES, SCALE, SIZE
from kitlib.loading import decode
from kitlib.loading.source import Files

SIDE = 256  # of the files, and of the cache too: nothing is gained by shrinking
FILES, PASSES = 256, 6  # passes over the files in one turn
LEVELS = {0: "crop, flip and brightness", DEGREES: "also rotation"}


class Arrays(torch.utils.data.Dataset):
    def __init__(self, paths, degrees):
        import albumentations as A

        self.paths, self.random = paths, np.random.default_rng(0)
        steps = [A.RandomResizedCrop((SIZE, SIZE), SCALE, (1, 1)), A.HorizontalFlip()]
        self.geometry = A.Compose(steps + [A.Rotate(degrees, p=1)] * bool(degrees))

    def __len__(self):
        return len(self.paths) * PASSES

    def __getitem__(self, index):
        image = self.geometry(image=np.load(self.paths[index % len(self.paths)]))["image"]
        image *= self.random.uniform(1 - BRIGHTNESS, 1 + BRIGHTNESS)  # albumentations would clip it to 0..1
        return torch.from_numpy(image), index  # channels last, as in kitlib's batches


def write_files(data, folder):
    """Each holds two retina photographs."""
    source = Files(retina(data)[:16])
    pictures = [decode.load(source, index, (SIDE, SIDE)) / np.float32(255) for index in range(len(source))]
    paths = [folder / f"{number}.npy" for number in range(FILES)]
    for number, path in enumerate(paths):
        np.save(path, np.dstack([pictures[number % len(pictures)], pictures[number // len(pictures) % len(pictures)]]))
    return paths


def speed(loader):
    began = time.perf_counter()
    for _ in loader:
        pass
    return FILES * PASSES / (time.perf_counter() - began)


def rows(data: Path, repeats: int) -> list[Row]:
    cv2.setNumThreads(1)
    print("\n| six channels of float32, images a second | kitlib | DataLoader on .npy files |\n|---|---|---|")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        paths = write_files(data, Path(folder))
        with quietly():
            cache = kit.prepare(dataset(Files(paths)), SIDE, Path(folder, "cache"))
        for degrees, title in LEVELS.items():
            augment = kit.Augment(scale=SCALE, hflip=0.5, brightness=BRIGHTNESS, rotate=degrees)
            ours = kit.Loader(cache, BATCH, SIZE, augment, shuffle=True, rows=np.tile(np.arange(FILES), PASSES))
            options = {"shuffle": True, "num_workers": CORES, "persistent_workers": True}
            theirs = torch.utils.data.DataLoader(Arrays(paths, degrees), BATCH, **options)
            turns = [(speed(ours), speed(theirs)) for _ in range(repeats + 1)][1:]  # the first starts the workers
            our_speeds, their_speeds = zip(*turns, strict=True)
            print(f"| {title} | {spread(our_speeds, ',.0f')} | {spread(their_speeds, ',.0f')} |")
            results.append(times(f"six float channels against a DataLoader: {title}", our_speeds, their_speeds, 2))
    return results
