"""`kit.embed`: a backbone's features of each image, for models of your own and for finding duplicates."""

from pathlib import Path

import numpy as np
import torch

from kitlib.api.places import open_experiment
from kitlib.base import checks, machine, threads
from kitlib.base.errors import UserError
from kitlib.config import Config, changed
from kitlib.host.current import current_host
from kitlib.loading.limits import Unreadable
from kitlib.loading.prepare import Cache
from kitlib.models.backbones import backbone
from kitlib.models.weights import load_start
from kitlib.runs.quota import DiskQuota
from kitlib.session import devices
from kitlib.session.clock import Clock, Paused, start_clock
from kitlib.training.experiment import Experiment
from kitlib.training.features import Embedder, encoder_of, seeded
from kitlib.training.room import Room


def embed(config: Config, split: str = "train") -> np.ndarray:
    """The backbone's features, as a float array with a row for each row of the table. They are kept for later use.

    config: the settings. `model`, `weights` and `size` decide the features; nothing is trained or augmented.
    split: "train", or "test" for the test images in the sample submission's order.

    Example: features = kit.embed(config)
    """
    return features_of(open_experiment(config, current_host()), checks.choice("split", split, ("train", "test")))


def features_of(experiment: Experiment, split: str = "train") -> np.ndarray:
    config, host = experiment.config, experiment.host
    quota, clock = DiskQuota(host, config.output_gb), start_clock(host, config.hours, config.margin_minutes)
    if config.weights and Path(config.weights).is_dir():
        file = Path(config.weights, "fold0", "best.safetensors")
        raise UserError(f'Features come from one backbone, and a run has one for each fold.\nSet weights="{file}".')
    with seeded(config.seed):
        model = backbone(changed(config, task=None), 1)
    if config.weights:
        load_start(model, config.weights)
    kind = devices.resolve(config.device)
    if kind == "xla" and config.device == "auto" and host.trains_apart:
        kind = "cpu"  # a notebook that has touched the TPU could not hand it to the process that trains
    device = devices.select(kind, config.precision)
    try:
        with clock.listening():
            cache = _test_images(experiment) if split == "test" else _training_images(experiment, quota, clock)
            levels = None
            if not cache.form.photographic:  # test images are put on the scale of the training images
                levels = (cache if split == "train" else Cache(experiment.surveyed)).levels
            return Embedder(experiment, cache, device, levels).features(encoder_of(model), clock)
    except Paused as pause:
        if host.shields_errors:  # the version must complete, or the part that is done would be lost
            host.shield_later_cells(quota.settle)
        how = host.how_to_go_on() or "Run it again, in a new session or with more `hours`, to go on from there."
        raise UserError(f"Embedding has paused: {pause}.\n{how}") from None
    finally:
        torch.cuda.empty_cache()  # training may follow, in a process of its own


def _training_images(experiment: Experiment, quota: DiskQuota, clock: Clock) -> Cache:
    limits = Room(experiment, quota, model_bytes=0, left=[]).for_cache()
    return experiment.builder(tick=lambda done, total, kept: clock.require("cache"), **limits).build()


def _test_images(experiment: Experiment) -> Cache:
    """They are seen once, so they are not stored."""
    test = experiment.test
    if test is None:
        raise UserError('split="test" needs test images, and none were found.\nSet `test` to their folder.')
    images = Cache(experiment.shrinker_for(test))

    def look_at(row: int) -> None:
        try:
            images.example(row)
        except Unreadable as error:
            images.unreadable[row] = str(error)

    if experiment.settings.missing == "skip":
        list(threads.overlapped(look_at, len(images), machine.cores()))
    return images
