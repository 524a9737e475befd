"""A loader and a model of the user's own, as a patient."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from kitlib.base import machine
from kitlib.base.errors import UserError
from kitlib.checkup.examination import Remedy, Report, unit
from kitlib.checkup.paces import Paces, Workload, pace
from kitlib.config import Config
from kitlib.loading.loader import Batch
from kitlib.session.batches import length_of
from kitlib.session.dataloader import can_seek

SMALLER = 0.7  # of each side


class OwnPatient:
    def __init__(self, loader: Any, model: torch.nn.Module, config: Config) -> None:
        if not isinstance(model, torch.nn.Module) or not any(weight.requires_grad for weight in model.parameters()):
            raise UserError("The model has no weights to train.\nPass a torch.nn.Module that is not wholly frozen.")
        if not length_of(loader):
            raise UserError("The loader is empty or has no length.\nPass one whose len() is its number of batches.")
        self.loader, self.model, self.unit = copy.copy(loader), copy.deepcopy(model).train(), unit(config)
        weight = next(model.parameters())
        self.images = _first_tensor(next(iter(self.loader)), "loader's batch").to(weight.device, weight.dtype)
        images = len(loader) * len(self.images)
        self.workload = Workload(str(weight.device), weight.device.type, [(images, 0)], config.epochs)
        self.details: Report = {}

    def measure(self) -> Paces:
        return Paces(len(self.images), pace(self.loader, 3 * self.unit), self._step(self.images))

    def remedies(self, now: Paces) -> Iterator[Remedy]:
        loader, cores = self.loader, machine.cores()

        def more_workers() -> Paces:
            options: dict[str, Any] = {"batch_sampler": loader.batch_sampler, "collate_fn": loader.collate_fn}
            more = DataLoader(loader.dataset, num_workers=cores, **options)
            return dataclasses.replace(now, loading=pace(more, 3 * self.unit))

        def smaller_images() -> Paces:
            smaller = torch.nn.functional.interpolate(self.images, scale_factor=SMALLER)
            return dataclasses.replace(now, step=self._step(smaller))

        if can_seek(loader) and loader.num_workers < cores:
            yield Remedy("num_workers", f"num_workers={cores}", more_workers)
        sides = " x ".join(str(int(side * SMALLER)) for side in self.images.shape[-2:])
        yield Remedy("size", f"images of {sides}", smaller_images)

    def _step(self, images: torch.Tensor) -> float:
        def steps() -> Iterator[float]:
            while True:
                loss = _first_tensor(self.model(images), "model's output").float().mean()
                loss.backward()
                yield loss.item()

        return pace(steps(), 2 * self.unit).wall


def _first_tensor(item: Any, what: str) -> torch.Tensor:
    item = item.images if isinstance(item, Batch) else item
    while isinstance(item, (dict, list, tuple)) and item:
        item = next(iter(item.values() if isinstance(item, dict) else item))
    if not torch.is_tensor(item):
        raise UserError(f"The {what} begins with a {type(item).__name__}.\nLet it be a tensor, or begin with one.")
    return item
