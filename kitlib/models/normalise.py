"""From the loader's pixels to what a model expects, on the device. Training and prediction share it."""

import dataclasses
from typing import Any

import numpy as np
import torch

from kitlib.loading import pipeline
from kitlib.loading.loader import Batch
from kitlib.loading.normalize import Levels
from kitlib.models.backbones import normalisation
from kitlib.session.devices import Device

UNSAID = 255  # albumentations' own max_pixel_value


class Normalise:
    """Photographs get the pretrained model's mean and deviation, and other data those of its `levels`."""

    def __init__(self, model: torch.nn.Module, augment: Any, device: Device, levels: Levels | None = None) -> None:
        self.layout, self.limits = device.layout(model), None
        if levels is None:
            mean, std = map(_per_channel, pipeline.normalisation(augment) or normalisation(model))
            self.scale, self.shift = device.put(1 / (255 * std)), device.put(-mean / std)
        else:
            centre, spread = _centre_and_spread(levels, pipeline.normalize_step(augment))
            self.scale, self.shift = device.put(_per_channel(1 / spread)), device.put(_per_channel(-centre / spread))
            self.limits = [device.put(_per_channel((limit - centre) / spread)) for limit in levels.limits]

    def __call__(self, batch: Batch) -> Batch:
        images = batch.images.flatten(0, -4)  # the slices of stacks, one after another
        if self.limits is None:
            images = images.to(torch.float32, memory_format=self.layout).mul_(self.scale).add_(self.shift)
        else:  # never in place: the folds of a prediction share their batch
            images = (images * self.scale).add_(self.shift).nan_to_num_().clamp_(*self.limits)
            images = images.contiguous(memory_format=self.layout)
        return dataclasses.replace(batch, images=images.unflatten(0, batch.images.shape[:-3]))

    def laid_out(self, images: torch.Tensor) -> torch.Tensor:
        return images.flatten(0, -4).contiguous(memory_format=self.layout).unflatten(0, images.shape[:-3])


def _centre_and_spread(levels: Levels, step: Any) -> tuple[np.ndarray, np.ndarray]:
    """In the files' own values. A pipeline's `Normalize` means those too, if it says where they end."""
    if step is None:
        return levels.mean, levels.std
    mean, std = pipeline.mean_and_std(step, 3 if len(levels.mean) == 1 else len(levels.mean))
    start, width = levels.window if step.max_pixel_value == UNSAID else (0, step.max_pixel_value)
    return start + mean * width, std * width


def _per_channel(values: Any) -> torch.Tensor:
    """Grey gets three, and so comes out as three channels."""
    values = np.broadcast_to(values, 3 if np.size(values) == 1 else np.size(values))
    return torch.tensor(values.tolist(), dtype=torch.float32).view(1, -1, 1, 1)
