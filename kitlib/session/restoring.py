"""Putting a checkpoint's state back into the objects that a loop keeps, in place."""

import collections
from collections.abc import Collection
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from kitlib.base.errors import UserError
from kitlib.session.checkpoint import snapshot
from kitlib.session.kept import Kept, has_state
from kitlib.session.nested import map_tensors
from kitlib.session.schedules import load_schedule


def restore(kept: Kept, names: Collection[str], stored: dict[str, Any], device: torch.device) -> None:
    # Schedules come last: one that has been lengthened sets its optimizer's rate.
    for name in sorted(names, key=lambda name: isinstance(kept.objects[name], LRScheduler)):
        try:
            if name in stored["kept"]:
                _load(kept.objects[name], snapshot(stored["kept"][name]), device)
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(
                f"The checkpoint in {kept.folder} does not fit `{name}`: {error}\n"
                "Build it as it was when the run began, or start a new run."
            ) from error
    if any(isinstance(kept.objects[name], torch.nn.Module) for name in names):
        _toggle(kept, {_unwrapped(name): flag for name, flag in stored["toggled"].items()})


def _toggle(kept: Kept, toggled: dict[str, bool]) -> None:
    for name, parameter in kept.parameters():
        if (flag := toggled.get(_unwrapped(name))) is not None:
            parameter.requires_grad_(flag)
            kept.trainable[name] = not flag  # a cell that is run again brings its model toggled already


def _unwrapped(name: str) -> str:
    """A weight's name without what DataParallel and torch.compile add to it."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def load_module(module: torch.nn.Module, state: dict[str, Any]) -> None:
    """The module may be wrapped in this session and not in the last, or the reverse."""
    own = module.state_dict()
    names = {_unwrapped(name): name for name in own}
    noted = collections.OrderedDict(
        (name if name in own else names.get(_unwrapped(name), name), value) for name, value in state.items()
    )
    vars(noted).update(getattr(own, "__dict__", {}))  # some layers read their version from these notes
    module.load_state_dict(noted)


def _load(item: Any, state: Any, device: torch.device) -> None:
    if isinstance(item, torch.optim.Optimizer):
        _load_optimizer(item, state)
    elif isinstance(item, torch.nn.Module):
        load_module(item, state)
    elif isinstance(item, LRScheduler):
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
