"""The objects that a loop keeps: how each kind is saved, and how it is put back in place.

A `state_dict` is not always all of an object's state. What it leaves out, such as an optimizer inside an optimizer or
the sums of a torchmetrics metric, is saved beside it as the object's hidden state.
"""

import bisect
import collections
import functools
import inspect
import random
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kitlib.base.errors import UserError, brief
from kitlib.runs.checkpoint import Checkpoint, map_tensors, snapshot

# Where PyTorch's schedules hold their length. A run that is given more epochs needs the new one.
LENGTHS = ("total_steps", "_schedule_phases", "T_max", "total_iters", "milestones", "_milestones")
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
KERNEL_OPTIONS = ("fused", "foreach", "capturable")  # they belong to this session's device, not to the last one's
OBJECT = "kitlib.object"  # marks the place of an object or a function inside a stored state
_OPTIMIZER_BASICS = ("defaults", "state", "param_groups", "_optimizer_", "_opt_", "_warned", "_zero_", "_step_supp")


class Kept:
    """The objects that were passed to `keep`, by name."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self._trainable: dict[str, bool] = {}  # as the loop began
        self._groups_before: dict[str, list[Any]] = {}  # as the epoch began

    def add(self, objects: dict[str, Any]) -> None:
        for name, item in objects.items():
            if not (has_state(item) or isinstance(item, (dict, list, *GENERATORS))):
                raise UserError(
                    f"keep({name}=...) got a {type(item).__name__}, which cannot be restored in place.\nIt needs "
                    f'state_dict and load_state_dict, or a dict round it: notes = {{"{name}": ...}}; keep(notes=notes).'
                )
            if not isinstance(item, Module):
                save_object(item, name)  # fail now rather than at the first save
            if isinstance(item, Optimizer) and not self.holds(item):
                item.zero_grad()  # layers that no optimizer trained so far have summed all their gradients
        self.objects |= objects

    def of_type(self, kind: Any) -> list[Any]:
        return [item for item in self.objects.values() if isinstance(item, kind)]

    def holds(self, wanted: Any) -> bool:
        return any(item is wanted for item in self.objects.values())

    def parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        for name, item in self.objects.items():
            if isinstance(item, Module):
                yield from item.named_parameters(name)

    def begin_loop(self) -> None:
        self._trainable = {name: parameter.requires_grad for name, parameter in self.parameters()}

    def begin_epoch(self) -> None:
        self._groups_before = self._groups()

    def _groups(self) -> dict[str, list[list[str | None]]]:
        """The names of the weights in each optimizer's groups."""
        names = {id(parameter): plain_name(name) for name, parameter in self.parameters()}
        return {
            name: [[names.get(id(parameter)) for parameter in group["params"]] for group in item.param_groups]
            for name, item in self.objects.items()
            if isinstance(item, Optimizer)
        }

    def require_complete(self, caller: str) -> None:
        """A kept optimizer shows whether there are weights or a schedule that are not kept themselves."""
        has_schedule = any(map(is_schedule, self.objects.values()))
        for name, groups in self._groups().items():
            is_scheduled = hasattr(unwrapped(self.objects[name]).step, "_wrapped_by_lr_sched")  # PyTorch's mark
            if is_scheduled and not has_schedule:
                raise UserError(f"The schedule of `{name}` would be lost in a pause.\nPass it to {caller}.keep too.")
            if any(None in group for group in groups):
                raise UserError(
                    f"`{name}` trains weights that would be lost in a pause.\nPass their module to {caller}.keep too, "
                    "or a torch.nn.ParameterList of them."
                )

    def save(self, in_epoch: bool) -> Checkpoint:
        """A checkpoint's entries. No state_dict holds `groups`, nor the layers that the loop froze or thawed."""
        saved = {name: save_object(item, name) for name, item in self.objects.items()}
        flags = {name: parameter.requires_grad for name, parameter in self.parameters()}
        return {
            "kept": {name: both["state"] for name, both in saved.items()},
            "hidden": {name: both["hidden"] for name, both in saved.items()},
            "toggled": {name: flag for name, flag in flags.items() if flag != self._trainable.get(name, flag)},
            "groups": self._groups(),
            "groups_before": self._groups_before if in_epoch else self._groups(),
        }

    def restore(self, names: Collection[str], checkpoint: Checkpoint, device: torch.device, all_groups: bool) -> None:
        """`all_groups` is false while the top of a paused epoch has yet to run again, and to add its own groups."""
        names = [name for name in names if name in checkpoint["kept"]]
        # Schedules come last: one that has been lengthened sets its optimizer's rate.
        for name in sorted(names, key=lambda name: is_schedule(self.objects[name])):
            item, hidden = self.objects[name], checkpoint.get("hidden", {}).get(name, {})
            try:
                if not isinstance(item, Optimizer) or self._add_groups(name, checkpoint, all_groups):
                    load_object(item, snapshot({"state": checkpoint["kept"][name], "hidden": hidden}), device)
            except (RuntimeError, ValueError, LookupError) as error:
                raise UserError(
                    f"The checkpoint does not fit `{name}`: {brief(' '.join(str(error).split()))}\n"
                    "Build it as it was when the run began, or start a new run."
                ) from None
        toggled = {plain_name(name): flag for name, flag in checkpoint["toggled"].items()}
        for name, parameter in self.parameters():
            if plain_name(name) in toggled and name.partition(".")[0] in names:
                parameter.requires_grad_(toggled[plain_name(name)])
                self._trainable[name] = not parameter.requires_grad  # a cell that is run again brings it toggled

    def _add_groups(self, name: str, checkpoint: Checkpoint, all_groups: bool) -> bool:
        """Add the groups that the loop had added. Returns whether the optimizer is ready for its state."""
        optimizer = self.objects[name]
        groups = checkpoint.get("groups" if all_groups else "groups_before", {}).get(name, [])
        weights = {plain_name(key): parameter for key, parameter in self.parameters()}
        for members in groups[len(optimizer.param_groups) :]:
            optimizer.add_param_group({"params": [weights[member] for member in members]})
        return all_groups or len(optimizer.param_groups) >= len(checkpoint["kept"][name].get("param_groups", ()))


def has_state(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def is_plain(item: Any) -> bool:
    return isinstance(item, (dict, list)) and not has_state(item)


def is_weights(item: Any) -> bool:
    """Whether it is a model's state_dict, or a copy of one."""
    is_tensors = isinstance(item, dict) and all(map(torch.is_tensor, item.values()))
    return is_tensors and any(str(key).rpartition(".")[2] == "weight" for key in item)


def is_schedule(item: Any) -> bool:
    return hasattr(unwrapped(item), "optimizer") and not isinstance(item, (Optimizer, Module))


def unwrapped(item: Any) -> Any:
    """The optimizer or the schedule inside Accelerate's wrapper, which has no state of its own."""
    if type(item).__module__ in ("accelerate.optimizer", "accelerate.scheduler"):
        return getattr(item, "optimizer" if isinstance(item, Optimizer) else "scheduler")
    return item


def plain_name(name: str) -> str:
    """A weight's name without what DataParallel and torch.compile add to it."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def first_not_finite(weights: dict[str, Any]) -> str | None:
    for key, value in weights.items():
        if not isinstance(value, torch.Tensor) or value.sum().isfinite():  # the sum is the quick look
            continue
        # Other buffers, such as attention masks, may hold infinities on purpose.
        strict = key.endswith(("weight", "bias", "running_mean", "running_var"))
        if not (value.isfinite() if strict else ~value.isnan()).all():
            return key
    return None


def save_object(item: Any, name: str) -> dict[str, Any]:
    """A copy on the CPU of its "state" and its "hidden" state. What cannot be saved is refused, by `name`."""
    item = unwrapped(item)
    if isinstance(item, GENERATORS):
        return {"state": snapshot(_generator_state(item)), "hidden": {}}
    if not has_state(item):
        return {"state": _save_plain(item, name), "hidden": {}}
    state = item.state_dict()
    if isinstance(item, Module):
        return {"state": snapshot(state, name), "hidden": _save_metrics(item, name)}
    hidden = {key: _save_nested(value, f"{name}.{key}") for key, value in _hidden_attributes(item, state).items()}
    return {"state": _save_nested(state, name), "hidden": hidden}


def load_object(item: Any, saved: dict[str, Any], device: torch.device) -> None:
    """Put back what `save_object` returned. Its tensors may become the object's own."""
    item, state, hidden = unwrapped(item), saved["state"], saved["hidden"]
    if isinstance(item, GENERATORS):
        _set_generator_state(item, state)
    elif not has_state(item):
        if _refilled(item, _load_plain(state, device)) is not item:
            raise ValueError(f"it was no {type(item).__name__}")
    elif isinstance(item, Module):
        load_module(item, state)
        _load_metrics(item, hidden, device)
    else:
        state = _load_nested(state, item.state_dict(), device)
        if isinstance(item, Optimizer):
            _load_optimizer(item, state)
        elif isinstance(item, LRScheduler):
            _load_schedule(item, state)
        else:
            item.load_state_dict(state)
        for key, value in hidden.items():
            setattr(item, key, _load_nested(value, getattr(item, key, None), device))


# Dicts, lists and random generators


def _save_plain(value: Any, name: str) -> dict[str, Any]:
    on_device: list[bool] = []  # for each tensor in it, so that a running sum goes back to where it was
    map_tensors(value, lambda tensor: on_device.append(tensor.device.type != "cpu"))
    return {"content": snapshot(value, name), "on_device": on_device}


def _load_plain(saved: dict[str, Any], device: torch.device) -> Any:
    on_device = iter(saved["on_device"])
    return map_tensors(saved["content"], lambda tensor: tensor.to(device) if next(on_device) else tensor)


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


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


# Objects inside objects


def _save_nested(value: Any, name: str) -> Any:
    """A state_dict may hold objects, as a warm-up holds its schedule, and functions, which the program makes anew."""
    if isinstance(value, dict) and any(map(torch.is_tensor, value)):
        raise UserError(f"{name} is a dict by weights, and cannot be saved.\nUse the optimizer's `state` for that.")
    if type(value) in (dict, collections.OrderedDict):
        return {snapshot(key, name): _save_nested(item, f"{name}[{key!r}]") for key, item in value.items()}
    if type(value) is list:
        return [_save_nested(item, name) for item in value]
    if inspect.isroutine(value) or isinstance(value, (functools.partial, torch.nn.Parameter)):
        return {OBJECT: None}
    if has_state(value) or isinstance(value, GENERATORS):
        return {OBJECT: save_object(value, name)}
    return snapshot(value, name)


def _load_nested(saved: Any, own: Any, device: torch.device) -> Any:
    """`saved`, with the objects and functions of `own` in their places."""
    if type(saved) is dict and OBJECT in saved:
        if saved[OBJECT] is not None:
            load_object(own, saved[OBJECT], device)
        return own
    if type(saved) is dict and isinstance(own, dict):
        return {key: _load_nested(item, own.get(key), device) for key, item in saved.items()}
    if type(saved) is list and isinstance(own, list) and len(saved) == len(own):
        return [_load_nested(item, part, device) for item, part in zip(saved, own, strict=True)]
    return saved.to(own.device) if torch.is_tensor(saved) and torch.is_tensor(own) else saved


def _hidden_attributes(item: Any, state: Any) -> dict[str, Any]:
    """Those that its state_dict leaves out. An optimizer's inherited state_dict leaves out all that a subclass adds."""
    attributes = {} if type(item).__module__.startswith("torch.") else getattr(item, "__dict__", {})
    if not isinstance(item, Optimizer):
        return {key: part for key, part in attributes.items() if is_schedule(part) and key not in state}
    inner_states = [part.state for part in attributes.values() if isinstance(part, Optimizer)]
    has_own_state = inner_states and all(attributes.get("state", inner) is not inner for inner in inner_states)
    if has_own_state and type(item).state_dict is not Optimizer.state_dict:  # it may answer with the inner one's alone
        raise UserError(
            f"This {type(item).__name__} has a `state` beside its inner optimizer's, which may not be saved.\n"
            "Let it share that one's `state`, as timm's Lookahead does."
        )
    return {key: part for key, part in attributes.items() if not (key.startswith(_OPTIMIZER_BASICS) or callable(part))}


# Modules


def load_module(module: Module, state: dict[str, Any]) -> None:
    """The module may be wrapped in this session and not in the last, or the reverse."""
    own = module.state_dict()
    names = {plain_name(name): name for name in own}
    noted = collections.OrderedDict(
        (name if name in own else names.get(plain_name(name), name), value) for name, value in state.items()
    )
    vars(noted).update(getattr(own, "__dict__", {}))  # some layers read their version from these notes
    module.load_state_dict(noted)


def _metrics(module: Module) -> dict[str, Any]:
    """The torchmetrics metrics in it. Their running sums are not in any state_dict."""
    return {plain_name(name): part for name, part in module.named_modules() if hasattr(type(part), "update_count")}


def _save_metrics(module: Module, name: str) -> dict[str, Any]:
    groups: list[Any] = [part for part in module.modules() if hasattr(type(part), "compute_groups")]
    for collection in groups:  # of metrics that sum the same, it updates one, and the others only when asked
        collection.values(copy_state=False)
    return {
        key: _save_plain(metric.metric_state | {"_update_count": metric.update_count}, name)
        for key, metric in _metrics(module).items()
    }


def _load_metrics(module: Module, hidden: dict[str, Any], device: torch.device) -> None:
    for key, metric in _metrics(module).items():
        if key in hidden:
            metric._computed = None
            for name, value in _load_plain(hidden[key], device).items():
                setattr(metric, name, map_tensors(value, functools.partial(torch.Tensor.to, device=metric.device)))


# Optimizers and schedules


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    for saved, group in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
        saved.update({key: group[key] for key in KERNEL_OPTIONS if key in group})
    # Loading replaces the groups and the state, which a wrapper shares with its inner optimizer. So the old ones are
    # filled with what was loaded, and put back.
    owners = [vars(part) for part in (optimizer, *vars(optimizer).values()) if isinstance(part, Optimizer)]
    shared = [(owner, key, owner[key]) for owner in owners for key in ("param_groups", "state") if key in owner]
    optimizer.load_state_dict(state)
    for attributes, key, before in shared:
        if attributes[key] is not before:
            attributes[key] = _refilled(before, attributes[key])
    vars(optimizer)["_opt_called"] = True  # or a schedule stepped at the epoch's end warns that no step came before
    for parameter, moments in optimizer.state.items():  # the memory layout, too, is this session's
        for key, value in moments.items():
            if torch.is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
                moments[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _load_schedule(schedule: Any, state: dict[str, Any]) -> None:
    """Go on at the stored step of the curve that this session has made. Its optimizer is restored already."""
    stretched = _keep_lengths(schedule, state)
    schedule.load_state_dict(state)
    if not stretched:
        return
    current = schedule
    while hasattr(current, "_milestones"):  # one schedule after another
        current = current._schedulers[bisect.bisect_right(current._milestones, current.last_epoch)]
    # Most take each rate from the one before, which lay on the old curve, perhaps at 0.
    closed_form = getattr(current, "_get_closed_form_lr", current.get_lr if hasattr(current, "total_steps") else None)
    if closed_form:
        with warnings.catch_warnings(action="ignore"):  # get_lr expects to be called by step
            schedule._last_lr = closed_form()
        for group, rate in zip(schedule.optimizer.param_groups, schedule._last_lr, strict=True):
            group["lr"] = rate


def _keep_lengths(schedule: Any, state: dict[str, Any]) -> bool:
    """Put the schedule's own lengths into the state. Returns whether any differed."""
    changed = {
        name: getattr(schedule, name) for name in LENGTHS if name in state and state[name] != getattr(schedule, name)
    }
    state |= changed
    parts = zip(getattr(schedule, "_schedulers", ()), state.get("_schedulers", ()), strict=False)
    return any([bool(changed), *(_keep_lengths(part, stored) for part, stored in parts)])
