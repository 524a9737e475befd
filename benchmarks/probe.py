"""Five folds of a probe against one bare pass of its backbone, and how embedding and the search for duplicates grow."""

import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch

import kitlib as kit
from benchmarks.common import quietly, spread
from kitlib.config import changed
from kitlib.training.features import CELLS, most_alike

MODELS = {"DINOv2-small": "vit_small_patch14_dinov2.lvd142m", "EfficientNet-B0": "tf_efficientnet_b0.ns_jft_in1k"}
PROBES = ("DINOv2-small", 112), ("EfficientNet-B0", 112), ("EfficientNet-B0", 224)
FEW, MANY = 2_000, 20_000


def timed(work, *arguments):
    began = time.perf_counter()
    with quietly():
        work(*arguments)
    return time.perf_counter() - began


def bare_pass(config, count):
    """The backbone alone, on a batch that is ready: no reading, and no building of the model."""
    model = kit.backbone(config, 0).eval().to(memory_format=torch.channels_last)
    images = torch.randn(config.batch_size, 3, config.size, config.size).to(memory_format=torch.channels_last)
    with torch.no_grad():
        model(images)
        return timed(lambda: [model(images[: count - first]) for first in range(0, count, config.batch_size)])


def five_folds(data, model, size, repeats):
    """The whole of kit.train, from a cache of the images that holds no features yet."""
    ratios = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            config = kit.Config(data=data / "flowers", model=MODELS[model], size=size, probe=True, device="cpu")
            with quietly():
                kit.train(changed(config, out=Path(folder, "cache-only"), epochs=0))
            bare = bare_pass(config, len(kit.read(config.data)))
            ratios.append(timed(kit.train, changed(config, out=Path(folder, "run"))) / bare)
    name = f"Five folds of a probe on the flowers, against one bare pass of {model} at {size} px ({bare:.1f} s)"
    return name, f"{spread(ratios, '.2f')} times", "at most 1.3 times", statistics.median(ratios) <= 1.3


def embedding(folder, count):
    """Seconds, and the most that NumPy and Python held for each byte of features. The model is tiny."""
    (data := folder / str(count)).mkdir()
    np.save(data / "x_train.npy", np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8))
    np.save(data / "y_train.npy", np.arange(count) % 2)
    settings = {"model": "test_resnet", "pretrained": False, "size": 32, "batch_size": 256, "device": "cpu"}
    tracemalloc.start()
    seconds = timed(kit.embed, kit.Config(data=data, out=folder / f"run{count}", **settings))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([seconds, peak])


def search(count):
    """Seconds, and the largest block that torch allocates."""
    features = np.random.default_rng(0).normal(size=(count, 384)).astype(np.float32)
    seconds = timed(most_alike, features, 6, 0.95)
    with torch.profiler.profile(profile_memory=True) as profile:
        most_alike(features, 6, 0.95)
    return seconds, max(event.self_cpu_memory_usage for event in profile.events()), features.nbytes


def rows(data, repeats):
    with tempfile.TemporaryDirectory() as name:
        few = embedding(Path(name), FEW)
        seconds, memory = embedding(Path(name), MANY) / few
    (short, _, _), (long, largest, own) = search(FEW), search(MANY)
    most, growth = max(own, 4 * CELLS), f"at {MANY:,} images against {FEW:,}"
    return [
        *(five_folds(data, model, size, repeats) for model, size in PROBES),
        (f"Time of kit.embed {growth}", f"{seconds:.1f} times", "at most 11 times", seconds <= 11),
        (f"Memory of kit.embed {growth}", f"{memory:.1f} times", "at most 11 times", memory <= 11),
        (
            f"Time to find duplicates {growth}",
            f"{long / short:.0f} times",
            "100 times, as the pairs",
            long <= 110 * short,
        ),
        (
            f"Largest array in that search, where all pairs would take {4 * MANY**2 / 1e6:,.0f} MB",
            f"{largest / 1e6:.0f} MB",
            "the features, or one block",
            largest <= most,
        ),
    ]
