"""What makes a run one experiment rather than another, as far as a session can see it, and what has changed.

The record is stored in each checkpoint. It has a section for the session's arguments, one for the user's settings, and
one for each model, optimizer and schedule as it was built. A section maps the path of each value to that value. The
data is compared apart from these, by a summary of one batch.
"""

import collections
import contextlib
import dataclasses
import enum
import inspect
import math
import os
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kitlib.base import ranks
from kitlib.base.errors import UserError, brief
from kitlib.runs.checkpoint import Checkpoint
from kitlib.session import distributed
from kitlib.session.dataloader import EpochSlice, MicroBatch, Source, peek
from kitlib.session.state import KERNEL_OPTIONS, LENGTHS, is_schedule, plain_name, save_object, unwrapped

Section = dict[tuple[Any, ...], Any]
Summary = dict[str, Any]
SESSION, SETTINGS = ("kit.Session", 0), ("settings", 0)
KIND = ("kind",)
ABSENT = "absent"
MOST_LINES = 5

# Settings that say how long, where or how fast a run trains, and not what it trains.
_NEUTRAL_SETTING = re.compile(
    r"((n|nb|num|max|total|train|num_train)_?)?epochs?|t_max|total_steps|(.*_)?(n?workers?|devices?|gpus?|gpu_ids?)"
    r"|n_jobs|pin_memory|hours|save_minutes|session_steps|resume|if_changed|(.*_)?(dir|folder|root)",
    re.IGNORECASE,
)
_NO_SETTING = ("params", "param_names", "differentiable", "verbose", "last_epoch", "on_device", *KERNEL_OPTIONS)
_IMAGE_LIBRARIES = ("torch", "torchvision", "albumentations", "cv2", "PIL", "numpy", "timm", "kitlib")

# For each optimizer and schedule: how it was built, and how a session left it. A cell that is run again may bring the
# same object, whose rate has moved since.
_used_before: weakref.WeakKeyDictionary[Any, tuple[Section, Section]] = weakref.WeakKeyDictionary()


class Change(NamedTuple):
    section: tuple[str, int]
    path: tuple[Any, ...]
    old: Any
    new: Any

    def __str__(self) -> str:
        words = [key for key in self.path if isinstance(key, str) and key != "content"]
        name = "it" if self.path == KIND else words[-1]
        return f"{self.section[0]}: {name} was {brief(self.old)}, and is now {brief(self.new)}"

    @property
    def is_length(self) -> bool:
        """Whether it is a value of a schedule that may follow from the number of steps."""
        if self.path[0] not in ("state", "hidden") or "param_groups" in self.path or not self.section[1]:
            return False
        values = self.new if isinstance(self.new, (list, tuple)) else [self.new]
        return any(key in LENGTHS for key in self.path) or all(type(value) is int for value in values)


@dataclasses.dataclass
class Experiment:
    """A program's record grows as it runs. The stored one may reach further, into loops that are yet to come."""

    # By name, and by the number of the loop over epochs that it was built for; 0 is the whole run.
    sections: dict[tuple[str, int], Section] = dataclasses.field(default_factory=dict)
    epochs: list[int] = dataclasses.field(default_factory=list)  # the count of each loop that was begun
    processes: int = 1

    @classmethod
    def begin(cls, seed: int, clip: float, settings: Any) -> "Experiment":
        sections: dict[tuple[str, int], Section] = {SESSION: {("seed",): seed, ("clip",): clip}}
        if settings is not None:
            sections[SETTINGS] = _describe_settings(settings)
        return cls(sections, processes=ranks.world())

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Experiment":
        """Empty for a checkpoint of a kitlib that stored none, so that nothing differs from it."""
        return cls(**checkpoint.get("experiment", {}))

    def add(self, name: str, item: Any) -> None:
        """Record an object that is kept for the next loop over epochs."""
        section = _as_built(item, name)
        if section:
            self.sections[name, len(self.epochs) + 1] = section

    def _changes(self, stored: "Experiment") -> list[Change]:
        """In the settings, and in what was built for the loop that is beginning."""
        loop = len(self.epochs)
        keys = [key for key in (SESSION, SETTINGS) if key in self.sections and key in stored.sections]
        if 0 < loop <= len(stored.epochs):
            keys += [key for key in stored.sections | self.sections if key[1] == loop]
        changes = []
        for key in keys:
            changes += _compare(key, stored.sections.get(key, {}), self.sections.get(key, {}))
        return changes

    def differences(self, stored: "Experiment") -> list[Change]:
        """The changes that make it another experiment. More epochs do not, nor what follows from them."""
        same_length = self.epochs == stored.epochs and len(self.epochs) == 1 and self.processes == stored.processes
        return [change for change in self._changes(stored) if same_length or not change.is_length]

    def take_over(self, stored: "Experiment", checkpoint: Checkpoint | None) -> "Experiment":
        """Write this program's values into the checkpoint that is about to be restored. Returns the new record."""
        loop = len(self.epochs)
        # What is stored under a name may belong to the object that a later loop keeps in its place.
        replaced = {name for name, later in stored.sections if later > loop}
        for change in self._changes(stored):
            name, built_for = change.section
            if checkpoint and built_for and name not in replaced:
                _apply(change, checkpoint)
        others = {key: section for key, section in stored.sections.items() if not 0 < key[1] == loop}
        own = {key: section for key, section in self.sections.items() if key[1] <= loop}
        return Experiment(others | own, self.epochs + stored.epochs[loop:], (self if loop else stored).processes)


def listing(changes: list[Any]) -> str:
    lines = list(dict.fromkeys(map(str, changes)))
    if len(lines) > MOST_LINES:
        lines[MOST_LINES - 1 :] = [f"and {len(lines) - MOST_LINES + 1:,} more differences"]
    return "\n".join(f"    {line}" for line in lines)


def _compare(name: tuple[str, int], old: Section, new: Section) -> list[Change]:
    """Of an optimizer or a schedule, only what both have: another version of its library may add options."""
    if old.get(KIND) != new.get(KIND):
        return [Change(name, KIND, old.get(KIND, ABSENT), new.get(KIND, ABSENT))]
    paths = list(old | new) if new.get(KIND) in (None, "a model") else [path for path in new if path in old]
    pairs = ((path, old.get(path, ABSENT), new.get(path, ABSENT)) for path in paths)
    return [Change(name, path, was, now) for path, was, now in pairs if was != now and repr(was) != repr(now)]


# The user's settings


def _describe_settings(settings: Any) -> Section:
    if _members(settings) is None:
        raise UserError(f"settings={brief(settings)} cannot be used.\nGive a dict, a dataclass or a class of values.")
    return dict(_flat_settings(settings, ""))


def _flat_settings(settings: Any, prefix: str) -> Iterator[tuple[tuple[str], Any]]:
    for name, value in (_members(settings) or {}).items():
        if _NEUTRAL_SETTING.fullmatch(str(name)) or isinstance(value, torch.device):
            continue
        if isinstance(value, Mapping) or (_members(value) and _holds_settings(value) and prefix.count(".") < 4):
            yield from _flat_settings(value, f"{prefix}{name}.")
        else:
            yield (f"{prefix}{name}",), _setting(value, named_as_path=str(name).lower().endswith("path"))


def _holds_settings(value: Any) -> bool:
    """Whether it is a group of settings, rather than something that they choose, such as a loss or a transform."""
    if isinstance(value, type):
        return not any(map(inspect.isroutine, vars(value).values()))
    return dataclasses.is_dataclass(value) or type(value).__name__.endswith("Namespace")


def _members(settings: Any) -> Mapping[Any, Any] | None:
    if isinstance(settings, Mapping):
        return settings
    if not (hasattr(settings, "__dict__") or dataclasses.is_dataclass(settings) or hasattr(settings, "_fields")):
        return None
    members = {name: getattr(settings, name, None) for name in dir(settings) if not name.startswith("_")}
    return {name: value for name, value in members.items() if not inspect.isroutine(value)}


def _setting(value: Any, named_as_path: bool = False) -> Any:
    """A plain value that is the same in every session. Of a path that is only the name of its file."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        return _setting(value.tolist())
    looks_like_path = isinstance(value, str) and (named_as_path or value.startswith(("/", "./", "../", "~")))
    if isinstance(value, os.PathLike) or looks_like_path:
        path = Path(value)
        return f".../{path.name}" if path.suffix and not os.path.isdir(path) else "a folder"
    if isinstance(value, Mapping):
        return {str(key): _setting(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [_setting(item, named_as_path) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(_setting, value), key=repr)
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    return getattr(value, "__name__", type(value).__name__)


# Models, optimizers and schedules


def _as_built(item: Any, name: str) -> Section | None:
    """Its description from before any session used it, but with what the user has edited since."""
    now = _describe_object(item, name)
    if now is None or isinstance(item, torch.nn.Module):
        return now
    try:
        built, left = _used_before.get(item, (now, now))
    except TypeError:  # it cannot be hashed
        return now
    edited = {path: value for path, value in now.items() if path in built and left.get(path, value) != value}
    _used_before[item] = built | edited, now
    return built | edited


def remember_use(objects: dict[str, Any]) -> None:
    """Note how a session leaves its optimizers and schedules."""
    for name, item in objects.items():
        # KeyError and TypeError: it is neither. UserError: the error that ends this session is the one to show.
        with contextlib.suppress(KeyError, TypeError, UserError):
            _used_before[item] = _used_before[item][0], _describe_object(item, name) or {}


def _describe_object(item: Any, name: str) -> Section | None:
    """A model's shapes, or the settings of an optimizer or a schedule. Other objects are not compared."""
    item = unwrapped(item)
    if isinstance(item, torch.nn.Module):
        tensors = {key: value for key, value in item.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
        shapes = {
            (f"the shape of {plain_name(key)}",): None if torch.nn.parameter.is_lazy(value) else tuple(value.shape)
            for key, value in tensors.items()
        }
        return {KIND: "a model", **shapes} if shapes else None
    if isinstance(item, torch.optim.Optimizer):
        sizes = "+".join(str(len(group["params"])) for group in item.param_groups)
        kind = f"{type(item).__name__} over {sizes} tensors"
    elif is_schedule(item):
        kind = type(item).__name__
    else:
        return None
    return {KIND: kind, **dict(_flat_state(save_object(item, name), ()))}


def _flat_state(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dict) and not isinstance(value, collections.Counter):
        for key, item in value.items():
            private = str(key).startswith("_") and key not in ("_schedulers", *LENGTHS)
            scheduled = key == "lr" and "initial_lr" in value
            moments = key == "state" and "param_groups" in value
            if not (key in _NO_SETTING or private or scheduled or moments):
                yield from _flat_state(item, (*path, key))
    elif isinstance(value, (list, tuple)) and any(isinstance(item, (dict, list, torch.Tensor)) for item in value):
        for index, item in enumerate(value):
            yield from _flat_state(item, (*path, index))
    elif not isinstance(value, (torch.Tensor, np.ndarray)):
        yield path, value


def _apply(change: Change, checkpoint: Checkpoint) -> None:
    name = change.section[0]
    if name not in checkpoint["kept"] or change.path[0] not in ("kind", "state", "hidden"):
        return
    if change.path == KIND:  # another optimizer or schedule begins afresh
        checkpoint["kept"].pop(name)
        return
    if any(key in LENGTHS for key in change.path):  # these are always taken from the schedule as it was built
        return
    *parents, last = change.path
    holder = {"state": checkpoint["kept"][name], "hidden": checkpoint["hidden"].get(name)}
    for key in parents:
        holder = holder[key]
    holder[last] = change.new
    if last == "initial_lr" and change.old:  # the schedule goes on from the same point of the new curve
        holder["lr"] *= change.new / change.old


# The data


class DataCheck:
    """Holds summaries of the first batch of a loop's `first` epoch, and of its `latest`.

    The next session loads the latest's batch again, under the same seed, and compares.
    """

    def __init__(self, loop: int = 0, first: Summary | None = None, latest: Summary | None = None) -> None:
        self._loop, self._first, self._latest = loop, first, latest
        self._checked = False  # in this session

    def stored(self) -> dict[str, Any]:
        return {"loop": self._loop, "first": self._first, "latest": self._latest}

    def differences(self, loop: int, source: Source, part: EpochSlice, length: int | None) -> list[str]:
        """How this loader differs from the stored run's. Only a session's first one is compared."""
        stored, checked = self._latest, self._checked
        self._checked = True
        if checked or stored is None or loop != self._loop:
            return []
        lines = distributed.on_first(lambda: _load_and_compare(stored, source, part, length))
        if lines:  # if the run goes on all the same, they describe it no longer
            self._first = self._latest = None
        return lines

    def note(self, loop: int, first_batch: MicroBatch | None, part: EpochSlice, length: int | None) -> None:
        self._latest = _summarize(first_batch, part, length)
        if loop != self._loop or self._first is None:
            self._loop, self._first = loop, self._latest

    def end_loop(self, source: Source, part: EpochSlice, length: int | None) -> None:
        """More epochs would be compared with this last one. That is unfair if the data changes with the epoch."""
        first = self._first
        if first and first["epoch"] != part.epoch and _load_and_compare(first, source, part, length):
            self._latest = None


def _load_and_compare(stored: Summary, source: Source, part: EpochSlice, length: int | None) -> list[str]:
    part = part._replace(epoch=stored["epoch"])
    now = _summarize(peek(source, part), part, length)
    lines = _compare_data(stored, now)
    for _ in range(2):  # what differs from one load to the next is chance, and no change
        if lines:
            chance = _compare_data(now, _summarize(peek(source, part), part, length))
            lines = {key: line for key, line in lines.items() if key not in chance}
    return list(lines.values())


def _summarize(first_batch: MicroBatch | None, part: EpochSlice, length: int | None) -> Summary:
    """A few numbers from an epoch's first batch. Other rows, labels, sizes or augmentation change them."""
    tensors = list(_tensors_in(first_batch.batch)) if first_batch else []
    return {
        "epoch": part.epoch,
        "batches": length,
        "accumulate": part.accumulate,
        "shapes": [tuple(tensor.shape) for tensor in tensors],
        "values": [_moments(tensor) for tensor in tensors],
        "processes": ranks.world(),
        "versions": {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in _IMAGE_LIBRARIES},
    }


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Text is left out: it is mostly paths, which may differ from session to session."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (np.ndarray, np.number, int, float)) and np.asarray(value).dtype.kind in "biuf":
        yield torch.from_numpy(np.array(value, np.float32))
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def _moments(tensor: torch.Tensor) -> list[float]:
    """The deviation, the mean, and sums under fixed random weights, which tell a flip or another order."""
    if not tensor.numel() or tensor.layout != torch.strided or tensor.is_complex():
        return [0.0]
    stride = tensor.numel() // 4096 | 1  # odd, so that it does not fall on the same column of every row
    sample = tensor.detach().reshape(-1)[::stride].cpu().double().nan_to_num(0, 0, 0).numpy()
    weights = np.random.RandomState(0).standard_normal((4, len(sample))) / math.sqrt(len(sample))
    return [float(sample.std()), float(sample.mean()), *(weights * (sample - sample.mean())).sum(1).tolist()]


def _compare_data(old: Summary, new: Summary) -> dict[Any, str]:
    """A line for each part that differs."""
    if old["processes"] != new["processes"]:  # each of them sees another part of a batch
        return {}
    labels = {"batches": "the number of batches in an epoch", "accumulate": "accumulate"}
    lines: dict[Any, str] = {
        key: f"data: {label} was {old[key]}, and is now {new[key]}"
        for key, label in labels.items()
        if old[key] != new[key]
    }
    if not (old["shapes"] and new["shapes"]):
        return lines
    if old["shapes"] != new["shapes"]:
        lines["shapes"] = f"data: a batch's shapes were {brief(old['shapes'])}, and are now {brief(new['shapes'])}"
        return lines
    # Another version of a library may draw other augmentations. Another processor may round pixels differently.
    updated = any(was and new["versions"].get(name) not in ("", was) for name, was in old["versions"].items())
    for index, (shape, was, now) in enumerate(zip(new["shapes"], old["values"], new["values"], strict=True)):
        is_image = len(shape) > 2
        tolerance = (0.03 if is_image else 1e-4) * was[0] + 1e-6 * max(map(abs, was))
        if not (is_image and updated) and not np.allclose(was, now, rtol=0, atol=tolerance):
            cause = "other rows, images or augmentation" if is_image else "other rows or labels"
            lines[index] = f"data: the tensor of shape {shape} in a batch holds other values ({cause})"
    return lines
