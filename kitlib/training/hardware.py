"""The device that a run's settings ask for, and advice when the batch does not suit it."""

import contextlib
import os
from collections.abc import Iterator

import torch

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.config import Config
from kitlib.session import devices
from kitlib.session.devices import Device


def device_for(config: Config) -> Device:
    """Call it before the recipe is loaded, so that flags which the recipe sets have the last word."""
    device = devices.select(config.device, config.precision, config.compile)
    if device.kind == "cuda" and config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if not torch.are_deterministic_algorithms_enabled():  # else perhaps strictly, by the user
            torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    elif device.kind == "cuda" and not (
        torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    ):
        torch.backends.cudnn.benchmark = True
    return device


def process_count(config: Config) -> int:
    """How many processes to start. Under torchrun they are there already."""
    kind = devices.resolve(config.device)
    if "WORLD_SIZE" in os.environ or ranks.world() > 1:
        return 1
    return config.processes or (torch.cuda.device_count() if kind == "cuda" else 1)


@contextlib.contextmanager
def advising_on_batch_size(config: Config, device: Device) -> Iterator[None]:
    size, accumulate = config.batch_size, config.accumulate
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "more than 1 value per channel" in str(error):
            raise UserError(
                f"At batch_size={size} on {device.describe()}, BatchNorm has only one value to learn from.\n"
                "Use a larger batch_size or a larger size."
            ) from error
        if not isinstance(error, torch.OutOfMemoryError) and "RESOURCE_EXHAUSTED" not in str(error):  # XLA's words
            raise
        parts = next((parts for parts in range(2, size + 1) if size % (parts * device.shards) == 0), 0)
        advice = "Use a smaller size or a smaller model."
        if parts:
            advice = f"Set batch_size={size // parts} and accumulate={accumulate * parts}: the same step in parts."
        raise UserError(f"Training on {device.describe()} ran out of memory at batch_size={size}.\n{advice}") from error
