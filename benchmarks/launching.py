"""A step that is bound by launching kernels, as on a fast GPU: how much does the loader beside it slow it down?

The step trains a narrow EfficientNet on a tiny tensor, on one thread, and takes a real batch that it does not use.
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import timm
import torch

import kitlib as kit
from benchmarks import contenders
from benchmarks.common import Row, quietly, repeated, retina, spread, times
from kitlib.loading import decode
from kitlib.loading.augment import WORTH_COMPILING, expect_warps
from kitlib.loading.cache import JPEG_QUALITY
from kitlib.loading.source import Files

BATCH, STEPS, ROUNDS = 16, 10, 6  # a turn takes its steps in rounds, because the machine's speed drifts


class Discarding(torch.utils.data.IterableDataset):
    """Shows what the machine itself takes from one core while the other works."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (0 for _ in self.loader)


def stepper():
    model = timm.models.efficientnet._gen_efficientnet("efficientnet_b0", channel_multiplier=0.1, num_classes=2)
    optimizer, images = kit.adamw(model, 1e-4), torch.rand(2, 3, 32, 32)

    def step():
        model(images).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds(step, batches):
    began = time.perf_counter()
    for _ in itertools.islice(batches, STEPS):
        step()
    took = time.perf_counter() - began
    time.sleep(0.1)  # it refills what it has prefetched
    return took


def rows(data: Path, repeats: int) -> list[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    source, step, pipeline = Files(retina(data)), stepper(), contenders.compose("full")
    pictures = [decode.load(source, index, 256) for index in range(len(source))]
    with tempfile.TemporaryDirectory() as folder, quietly():
        paths = [f"{folder}/{number}.jpg" for number in range(len(pictures))]
        for path, picture in zip(paths, pictures, strict=True):
            cv2.imwrite(path, picture[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
        cache = kit.prepare(repeated(pictures, 10 * len(pictures)), 256, Path(folder, "cache"))
        endless = {"shuffle": True, "rows": np.tile(np.arange(len(cache)), 100)}
        expect_warps(WORTH_COMPILING)  # now, not amid a turn
        feeds = {
            "no loader": itertools.repeat(None),
            "albumentations in a DataLoader": contenders.data_loader(
                paths, lambda path: pipeline(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"], BATCH
            ),
            "albumentations in kitlib": iter(kit.Loader(cache, BATCH, 224, pipeline, **endless)),
            "kit.Augment": iter(kit.Loader(cache, BATCH, 224, contenders.augment("full"), **endless)),
        }
        elsewhere = kit.Loader(cache, BATCH, 224, contenders.augment("full"), workers=0, **endless)
        feeds["no loader, and kit.Augment's work in another process"] = iter(
            torch.utils.data.DataLoader(Discarding(elsewhere), None, num_workers=1)
        )
        rounds = [[seconds(step, feed) for feed in feeds.values()] for _ in range(1 + repeats * ROUNDS)][1:]
    torch.set_num_threads(threads)
    speeds = dict(zip(feeds, STEPS * ROUNDS / np.reshape(rounds, (repeats, ROUNDS, -1)).sum(1).T, strict=True))
    print("\n| fed by | steps a second |\n|---|---|")
    for name, values in speeds.items():
        print(f"| {name} | {spread(values)} |")
    pasted = speeds["albumentations in kitlib"], speeds["albumentations in a DataLoader"]
    results = [times("a launch-bound step, albumentations in kitlib against a DataLoader", *pasted, 1.05, ".2f")]
    for name in list(feeds)[-2:]:
        cost = 100 * (speeds["no loader"] / speeds[name] - 1)
        results.append((f"its time with {name}", f"{spread(cost, '+.1f')}%", "within 3%", statistics.median(cost) <= 3))
    return results
