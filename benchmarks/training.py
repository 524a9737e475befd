"""What the loader costs a real training epoch, and how well the doctor forecasts a run."""

import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import kitlib as kit
from benchmarks.common import quietly, spread
from kitlib.session.dataloader import MicroBatch
from kitlib.training.experiment import Experiment

SETTINGS = {"pretrained": False, "folds": 1, "device": "cpu"}


class Repeating:
    """A loader that costs nothing: its first batch, again and again."""

    def __init__(self, loader):
        self.loader, self.batch = loader, next(iter(loader))

    def __getattr__(self, name):
        return getattr(self.loader, name)

    def __len__(self):
        return len(self.loader)

    def batches_from(self, epoch, first):
        return (self.batch for _ in range(first, len(self)))

    def micro_batches(self, stretch):
        return (MicroBatch(batch, 1.0, updates=True) for batch in self.batches_from(stretch.epoch, stretch.first))


def epoch_seconds(config, from_memory):
    """Of the second epoch. From memory, every step and every validation batch gets one batch that is already made."""
    real = Experiment.loaders
    replacement = (lambda *given: tuple(map(Repeating, real(*given)))) if from_memory else real
    with mock.patch.object(Experiment, "loaders", replacement):
        return kit.train(config).history["seconds"].iloc[1]


def rows(data: Path, repeats: int):
    overheads, errors = [], []
    with tempfile.TemporaryDirectory() as folder, quietly():
        for turn in range(repeats):
            # 80 images to train on and 20 to validate, in whole batches, so that both sides do the same arithmetic.
            retina = {"data": data / "retina", "target": "Retinopathy grade", "batch_size": 20, "epochs": 2}
            seconds = {
                from_memory: epoch_seconds(
                    kit.Config(out=f"{folder}/{turn}{from_memory}", **retina, **SETTINGS), from_memory
                )
                for from_memory in ((False, True) if turn % 2 else (True, False))
            }
            overheads.append(100 * (seconds[False] / seconds[True] - 1))

            config = kit.Config(
                data=data / "flowers", out=f"{folder}/forecast{turn}/run", size=96, epochs=3, **SETTINGS
            )
            forecast, began = kit.doctor(config)["total_seconds"], time.perf_counter()
            kit.train(config)
            errors.append(100 * (forecast / (time.perf_counter() - began) - 1))
    return [
        (
            "a training epoch against a batch in memory",
            f"{spread(overheads, '+.1f')}%",
            "within 5%",
            statistics.median(overheads) <= 5,
        ),
        (
            "the doctor's forecast of total time",
            f"{spread(errors, '+.1f')}%",
            "within 15%",
            statistics.median(map(abs, errors)) <= 15,
        ),
    ]
