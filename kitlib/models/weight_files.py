"""The weights that a run writes: plain safetensors files with a checksum."""

import hashlib
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from kitlib.base.files import write_whole
from kitlib.session.checkpoint import Damaged

VERSION = 1


def _digest(weights: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].reshape(-1).view(torch.uint8).numpy().data)
    return f"{VERSION}:{digest.hexdigest()}"


def write_weights(path: Path, weights: dict[str, torch.Tensor]) -> None:
    """A plain safetensors file that any tool loads. Its checksum is in its metadata."""
    write_whole(path, safetensors.torch.save(weights, metadata={"kitlib": _digest(weights)}))


def read_own_weights(path: Path) -> dict[str, torch.Tensor]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            written = (file.metadata() or {}).get("kitlib")  # a file that the user put here has none
            weights = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except (OSError, safetensors.SafetensorError) as error:
        raise Damaged(f"{path} is missing or damaged ({error}).") from error
    if written not in (None, _digest(weights)):
        raise Damaged(f"{path} is damaged: its checksum does not match.")
    return weights
