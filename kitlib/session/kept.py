"""The objects that a loop has asked to keep: how each kind is saved, and put back in place."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from kitlib.base.errors import UserError
from kitlib.session.checkpoint import load_module, snapshot
from kitlib.session.nested import map_tensors


class Kept:
    def __init__(self, folder: Path) -> None:
        self.folder = folder  # for messages
        self.objects: dict[str, Any] = {}
        self._trainable: dict[str, bool] = {}  # as the loop began

    def add(self, objects: dict[str, Any]) -> None:
        for name, item in objects.items():
            if not (has_state(item) or isinstance(item, (dict, list))):
                raise UserError(
                    f"keep({name}=...) got a {type(item).__name__}, which cannot be restored in place.\nIt needs "
                    f'state_dict and load_state_dict, or a dict round it: notes = {{"{name}": ...}}; keep(notes=notes).'
                )
            if not isinstance(item, (torch.nn.Module, torch.optim.Optimizer)):
                _state_of(item, name)  # fail now rather than at the first save
        self.objects |= objects

    def of_type(self, kind: Any) -> list[Any]:
        return [item for item in self.objects.values() if isinstance(item, kind)]

    def holds(self, wanted: Any) -> bool:
        return any(item is wanted for item in self.objects.values())

    def note_trainable(self) -> None:
        self._trainable = {name: parameter.requires_grad for name, parameter in self._parameters()}

    def stored(self) -> dict[str, Any]:
        """A checkpoint's entries. `toggled` are the layers that the loop froze or thawed: no state_dict holds that."""
        now = {name: parameter.requires_grad for name, parameter in self._parameters()}
        return {
            "kept": {name: _state_of(item, name) for name, item in self.objects.items()},
            "toggled": {name: flag for name, flag in now.items() if flag != self._trainable.get(name, flag)},
        }

    def restore(self, stored: dict[str, Any], objects: dict[str, Any], device: torch.device) -> None:
        # Schedules come last: one that has been lengthened sets its optimizer's rate.
        for name, item in sorted(objects.items(), key=lambda pair: isinstance(pair[1], LRScheduler)):
            try:
                if name in stored["kept"]:
                    _load(item, snapshot(stored["kept"][name]), device)
            except (RuntimeError, ValueError, KeyError) as error:
                raise UserError(
                    f"The checkpoint in {self.folder} does not fit `{name}`: {error}\n"
                    "Build it as it was when the run began, or start a new run."
                ) from error

    def restore_trainable(self, stored: dict[str, Any]) -> None:
        for name, parameter in self._parameters():
            parameter.requires_grad_(stored["toggled"].get(name, parameter.requires_grad))

    def _parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        for name, item in self.objects.items():
            if isinstance(item, torch.nn.Module):
                yield from item.named_parameters(name)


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


def _load(item: Any, state: Any, device: torch.device) -> None:
    if isinstance(item, torch.optim.Optimizer):
        _load_optimizer(item, state)
    elif isinstance(item, torch.nn.Module):
        load_module(item, state)
    elif isinstance(item, LRScheduler):
        from kitlib.session.schedules import load_schedule

        load_schedule(item, state)
    elif has_state(item):
        item.load_state_dict(state)
    else:
        on_device = iter(state["on_device"])
        content = map_tensors(state["content"], lambda tensor: tensor.to(device) if next(on_device) else tensor)
        if _refilled(item, content) is not item:
            raise ValueError(f"it was a {type(content).__name__}")


def _refilled(old: Any, new: Any) -> Any:
    """`new`, inside the dicts and lists of `old` wherever there are some: the user's code still refers to those."""
    if isinstance(old, dict) and isinstance(new, dict):
        content = {key: _refilled(old.get(key), item) for key, item in new.items()}
        old.clear()
        old.update(content)
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = [*map(_refilled, old, new), *new[len(old) :]]
    else:
        return new
    return old


def _load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Its kernels and memory layout belong to this session's device, not to the last one's."""
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=False):
        saved.update({key: group[key] for key in ("fused", "foreach", "capturable") if key in group})
    optimizer.load_state_dict(state)
    vars(optimizer)["_opt_called"] = True  # or a schedule stepped at the epoch's end warns that no step came before
    for parameter, moments in optimizer.state.items():
        for key, value in moments.items():
            if torch.is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
                moments[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
