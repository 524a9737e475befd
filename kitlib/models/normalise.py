"""From the loader's uint8 pixels to what a model expects, on the device. Training and prediction share it."""

import dataclasses
from typing import Any

import torch

from kitlib.feed.loader import Batch
from kitlib.feed.pipeline import normalisation as pasted_normalisation
from kitlib.models.backbones import normalisation
from kitlib.session.devices import Device


class Normalise:
    def __init__(self, model: torch.nn.Module, augment: Any, device: Device) -> None:
        mean, std = (
            torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)
            for values in pasted_normalisation(augment) or normalisation(model)
        )
        self.scale, self.shift = device.put(1 / (255 * std)), device.put(-mean / std)
        self.layout = device.layout(model)

    def __call__(self, batch: Batch) -> Batch:
        images = batch.images.to(torch.float32, memory_format=self.layout)
        return dataclasses.replace(batch, images=images.mul_(self.scale).add_(self.shift))
