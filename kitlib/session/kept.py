"""The objects that a loop has asked to keep: how each kind is saved. restoring.py puts them back."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.session.checkpoint import snapshot
from kitlib.session.nested import map_tensors


class Kept:
    def __init__(self, folder: Path) -> None:
        self.folder = folder  # for messages
        self.objects: dict[str, Any] = {}
        self.trainable: dict[str, bool] = {}  # as the loop began

    def add(self, objects: dict[str, Any]) -> None:
        for name, item in objects.items():
            if not (has_state(item) or isinstance(item, (dict, list))):
                raise UserError(
                    f"keep({name}=...) got a {type(item).__name__}, which cannot be restored in place.\nIt needs "
                    f'state_dict and load_state_dict, or a dict round it: notes = {{"{name}": ...}}; keep(notes=notes).'
                )
            if not isinstance(item, (torch.nn.Module, torch.optim.Optimizer)):
                _state_of(item, name)  # fail now rather than at the first save
            if isinstance(item, torch.optim.Optimizer) and not self.holds(item):
                item.zero_grad()  # layers that no optimizer trained so far have summed all their gradients
        self.objects |= objects

    def of_type(self, kind: Any) -> list[Any]:
        return [item for item in self.objects.values() if isinstance(item, kind)]

    def holds(self, wanted: Any) -> bool:
        return any(item is wanted for item in self.objects.values())

    def warn_of_omissions(self, caller: str) -> None:
        """What a kept optimizer shows to exist, and the next session would begin afresh."""
        weights = {id(parameter) for _, parameter in self.parameters()}
        for optimizer in self.of_type(torch.optim.Optimizer):
            if any(id(parameter) not in weights for parameter in parameters_of(optimizer)):
                warn(f"The optimizer trains weights that a pause would lose.\nPass their module to {caller}.keep too.")
            scheduled = any("initial_lr" in group for group in optimizer.param_groups)
            if scheduled and not any(hasattr(item, "optimizer") for item in self.objects.values()):
                warn(f"The learning rate's schedule would begin again after a pause.\nPass it to {caller}.keep too.")

    def drives_training(self, name: str) -> bool:
        """Whether it is an optimizer or a schedule."""
        return isinstance(self.objects[name], torch.optim.Optimizer) or hasattr(self.objects[name], "optimizer")

    def note_trainable(self) -> None:
        self.trainable = {name: parameter.requires_grad for name, parameter in self.parameters()}

    def stored(self) -> dict[str, Any]:
        """A checkpoint's entries. `toggled` are the layers that the loop froze or thawed: no state_dict holds that."""
        now = {name: parameter.requires_grad for name, parameter in self.parameters()}
        return {
            "kept": {name: _state_of(item, name) for name, item in self.objects.items()},
            "toggled": {name: flag for name, flag in now.items() if flag != self.trainable.get(name, flag)},
        }

    def parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        for name, item in self.objects.items():
            if isinstance(item, torch.nn.Module):
                yield from item.named_parameters(name)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_state(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def first_not_finite(weights: dict[str, Any]) -> str | None:
    for key, value in weights.items():
        if not isinstance(value, torch.Tensor) or value.sum().isfinite():  # the sum is the quick look
            continue
        # Other buffers, such as attention masks, may hold infinities on purpose.
        strict = key.endswith(("weight", "bias", "running_mean", "running_var"))
        if not (value.isfinite() if strict else ~value.isnan()).all():
            return key
    return None


def _state_of(item: Any, name: str) -> Any:
    if has_state(item):
        return snapshot(item.state_dict(), name)
    on_device: list[bool] = []  # for each tensor in it, so that a running sum goes back to where it was
    map_tensors(item, lambda tensor: on_device.append(tensor.device.type != "cpu"))
    return {"content": snapshot(item, name), "on_device": on_device}
