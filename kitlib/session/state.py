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
from kitlib.base.report import warn
from kitlib.runs.checkpoint import Checkpoint, map_tensors, snapshot
from kitlib.session.seeds import GENERATORS

# Where PyTorch's schedules hold their length. A run that is given more epochs needs the new one.
LENGTHS = ("total_steps", "_schedule_phases", "T_max", "total_iters", "milestones", "_milestones")
KERNEL_OPTIONS = ("fused", "foreach", "capturable")  # they belong to this session's device, not to the last one's
OBJECT = "kitlib.object"  # marks the place of an object or a function inside a stored state
_OPTIMIZER_BASICS = ("defaults", "param_groups", "_optimizer_", "_opt_called", "_warned", "_zero_grad", "_step_supp")


class Kept:
    """The objects that were passed to `keep`, by name."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self._trainable: dict[str, bool] = {}  # as the loop began
        self._groups_before: dict[str, int] = {}  # each optimizer's number of groups as the epoch began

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

    def _optimizers(self) -> dict[str, Optimizer]:
        return {name: item for name, item in self.objects.items() if isinstance(item, Optimizer)}

    def begin_loop(self) -> None:
        self._trainable = {name: parameter.requires_grad for name, parameter in self.parameters()}

    def begin_epoch(self) -> None:
        self._groups_before = {name: len(item.param_groups) for name, item in self._optimizers().items()}

    def check_for_omissions(self, caller: str) -> None:
        """A kept optimizer shows whether there is a module or a schedule that is not kept itself."""
        weights = {id(parameter) for _, parameter in self.parameters()}
        for optimizer in self.of_type(Optimizer):
            is_scheduled = hasattr(unwrapped(optimizer).step, "_wrapped_by_lr_sched")  # PyTorch's schedules mark it
            if is_scheduled and not any(map(is_schedule, self.objects.values())):
                raise UserError(
                    f"The learning rate's schedule would begin again after a pause.\nPass it to {caller}.keep too."
                )
            # No error, since a weight may stand alone, as a learned temperature does.
            if any(id(parameter) not in weights for parameter in parameters_of(optimizer)):
                warn(
                    "The optimizer trains weights of a module that is not kept. They are saved, but its BatchNorm "
                    f"statistics are not.\nPass that module to {caller}.keep too."
                )

    def save(self, in_epoch: bool) -> Checkpoint:
        """A checkpoint's entries. `toggled` are the layers that the loop froze or thawed: no state_dict holds that."""
        saved = {name: save_object(item, name) for name, item in self.objects.items()}
        flags = {name: parameter.requires_grad for name, parameter in self.parameters()}
        return {
            "kept": {name: both["state"] for name, both in saved.items()},
            "hidden": {name: both["hidden"] for name, both in saved.items() if both["hidden"]},
            "toggled": {name: flag for name, flag in flags.items() if flag != self._trainable.get(name, flag)},
            "groups": self._save_groups(),
            "groups_before": dict(self._groups_before) if in_epoch else {},
        }

    def _save_groups(self) -> dict[str, list[list[Any]]]:
        """The members of each optimizer's groups: a weight's name, or the weight itself if no kept module holds it."""
        names = {id(parameter): plain_name(name) for name, parameter in self.parameters()}
        return {
            name: [[names.get(id(item)) or snapshot(item) for item in group["params"]] for group in kept.param_groups]
            for name, kept in self._optimizers().items()
        }

    def restore(self, names: Collection[str], checkpoint: Checkpoint, device: torch.device, whole: bool = True) -> None:
        """`whole` is false while the top of a paused epoch has yet to run again, and may add the groups that it did."""
        names = [name for name in names if name in checkpoint["kept"]]
        # Schedules come last: one that has been lengthened sets its optimizer's rate.
        for name in sorted(names, key=lambda name: is_schedule(self.objects[name])):
            item, hidden = self.objects[name], checkpoint.get("hidden", {}).get(name, {})
            try:
                if not isinstance(item, Optimizer) or self._restore_groups(name, checkpoint, whole):
                    load_object(item, snapshot({"state": checkpoint["kept"][name], "hidden": hidden}), device)
            except (RuntimeError, ValueError, LookupError) as error:
                raise UserError(
                    f"The checkpoint does not fit `{name}`: {brief(' '.join(str(error).split()))}\n"
                    "Build it as it was when the run began, or start a new run."
                ) from None
        if any(isinstance(self.objects[name], Module) for name in names):
            self._toggle({plain_name(name): flag for name, flag in checkpoint["toggled"].items()})

    def _restore_groups(self, name: str, checkpoint: Checkpoint, whole: bool) -> bool:
        """Add the groups that the loop had added. Returns whether the optimizer is ready for its state."""
        optimizer, groups = self.objects[name], checkpoint.get("groups", {}).get(name, [])
        weights = {plain_name(key): parameter for key, parameter in self.parameters()}
        count = len(groups) if whole else checkpoint.get("groups_before", {}).get(name, len(groups))
        for members in groups[len(optimizer.param_groups) : count]:
            if not all(isinstance(member, str) for member in members):
                raise ValueError("a group was added to it with weights of a module that was not kept")
            optimizer.add_param_group({"params": [weights[member] for member in members]})
        for group, members in zip(optimizer.param_groups, groups, strict=False):
            for parameter, member in zip(group["params"], members, strict=False):
                if torch.is_tensor(member):
                    parameter.detach().copy_(member)
        return whole or len(optimizer.param_groups) >= len(checkpoint["kept"][name].get("param_groups", ()))

    def _toggle(self, toggled: dict[str, bool]) -> None:
        for name, parameter in self.parameters():
            flag = toggled.get(plain_name(name))
            if flag is not None:
                parameter.requires_grad_(flag)
                self._trainable[name] = not flag  # a cell that is run again brings its model toggled already


def has_state(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def is_plain(item: Any) -> bool:
    return isinstance(item, (dict, list)) and not has_state(item)


def is_copy_of_weights(item: Any, others: dict[str, Any]) -> bool:
    """Whether it is a state_dict, or has the keys of that of a module among the others."""
    if not (is_plain(item) and isinstance(item, dict) and item):
        return False
    names = {plain_name(str(key)) for key in item}
    modules = [other for other in others.values() if isinstance(other, Module)]
    return hasattr(item, "_metadata") or any(names == set(map(plain_name, module.state_dict())) for module in modules)


def is_schedule(item: Any) -> bool:
    return hasattr(unwrapped(item), "optimizer") and not isinstance(item, (Optimizer, Module))


def unwrapped(item: Any) -> Any:
    """The optimizer or the schedule inside Accelerate's wrapper, which has no state of its own."""
    if type(item).__module__ in ("accelerate.optimizer", "accelerate.scheduler"):
        return getattr(item, "optimizer" if isinstance(item, Optimizer) else "scheduler")
    return item


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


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
    try:
        state = item.state_dict()
    except AttributeError as error:  # a wrapper that skipped its base class's __init__
        raise UserError(
            f"{name}.state_dict() fails ({error}), so it cannot be saved.\nGive it one that works."
        ) from None
    if isinstance(item, Module):
        return {"state": snapshot(state, name), "hidden": _save_metrics(item, name)}
    hidden = {key: _save_attribute(item, value, f"{name}.{key}") for key, value in _hidden_attributes(item, state)}
    return {"state": _save_nested(state, name), "hidden": hidden}


def load_object(item: Any, saved: dict[str, Any], device: torch.device) -> None:
    """Put back what `save_object` returned. Its tensors may become the object's own."""
    item, state, hidden = unwrapped(item), saved["state"], saved["hidden"]
    if isinstance(item, GENERATORS):
        _set_generator_state(item, state)
    elif not has_state(item):
        content = _load_plain(state, device)
        if _refilled(item, content) is not item:
            raise ValueError(f"it was a {type(content).__name__}")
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
            _load_attribute(item, key, value, device)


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
    if type(value) in (dict, collections.OrderedDict):
        return {snapshot(key, name): _save_nested(item, f"{name}[{key!r}]") for key, item in value.items()}
    if type(value) is list:
        return [_save_nested(item, name) for item in value]
    if inspect.isroutine(value) or isinstance(value, (functools.partial, Optimizer)):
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
    return saved


def _hidden_attributes(item: Any, state: Any) -> Iterator[tuple[str, Any]]:
    """Those that its state_dict leaves out. An optimizer's inherited state_dict leaves out all that a subclass adds."""
    if type(item).__module__.startswith(("torch.", "kitlib.")):
        return
    inner = _inner_optimizers(item)
    for key, value in getattr(item, "__dict__", {}).items():
        if not isinstance(item, Optimizer):
            hidden = has_state(value) and is_schedule(value) and not (isinstance(state, dict) and key in state)
        elif key == "state":  # a wrapper may answer state_dict with its inner optimizer's alone
            hidden = bool(inner) and all(value is not optimizer.state for optimizer in inner)
        else:
            hidden = not (key.startswith(_OPTIMIZER_BASICS) or callable(value))
        if hidden:
            yield key, value


def _inner_optimizers(item: Any) -> list[Optimizer]:
    values = getattr(item, "__dict__", {}).values()
    parts = [part for value in values for part in (value if isinstance(value, (list, tuple)) else [value])]
    return [part for part in parts if isinstance(part, Optimizer)]


def _save_attribute(owner: Any, value: Any, name: str) -> dict[str, Any]:
    parts = value if isinstance(value, (list, tuple)) and value else [value]
    if all(has_state(part) or isinstance(part, GENERATORS) for part in parts):
        return {"objects": [save_object(part, name) for part in parts]}
    if all(isinstance(part, torch.nn.Parameter) for part in parts):
        return {}  # the model's own
    if isinstance(value, dict) and any(map(torch.is_tensor, value)):
        by_number = {number: value[key] for number, key in enumerate(parameters_of(owner)) if key in value}
        return {"by_parameter": _save_plain(by_number, name)}
    return _save_plain(value, name)


def _load_attribute(owner: Any, key: str, saved: dict[str, Any], device: torch.device) -> None:
    own = getattr(owner, key, None)
    if "objects" in saved:
        for part, state in zip(own if isinstance(own, (list, tuple)) else [own], saved["objects"], strict=True):
            load_object(part, state, device)
    elif "by_parameter" in saved:
        parameters = parameters_of(owner)
        content = {parameters[number]: item for number, item in _load_plain(saved["by_parameter"], device).items()}
        setattr(owner, key, _refilled(own, content))
    elif saved:
        setattr(owner, key, _refilled(own, _load_plain(saved, device)))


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
    shared = [
        (vars(owner), key, vars(owner)[key])
        for owner in (optimizer, *_inner_optimizers(optimizer))
        for key in ("param_groups", "state")
        if key in vars(owner)
    ]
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
