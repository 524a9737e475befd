"""What makes a run one experiment rather than another, as far as a session can see it, and where the next one goes.

Each checkpoint describes the settings, each model, optimizer and schedule as it was built, and one batch of the data. A
description maps the path of each value to that value.
"""

import collections
import dataclasses
import enum
import inspect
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
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.runs.checkpoint import Checkpoint
from kitlib.session.dataloader import BatchSource, EpochSlice, MicroBatch, peek
from kitlib.session.state import KERNEL_OPTIONS, LENGTHS, is_schedule, plain_name, save_object, unwrapped

Description = dict[tuple[Any, ...], Any]
KIND = ("kind",)

# Settings that say how long, where or how fast a run trains, and not what it trains.
_NEUTRAL_SETTING = re.compile(
    r"((n|nb|num|max|total|train|num_train)_?)?epochs?|t_max|total_steps|(.*_)?(n?workers?|devices?|gpus?|gpu_ids?)"
    r"|n_jobs|pin_memory|hours|save_minutes|session_steps|resume|if_changed|(.*_)?(dir|folder|root)",
    re.IGNORECASE,
)
_NO_SETTING = ("params", "param_names", "differentiable", "verbose", "last_epoch", "on_device", *KERNEL_OPTIONS)
_IMAGE_LIBRARIES = ("torch", "torchvision", "albumentations", "cv2", "PIL", "numpy", "timm", "kitlib")
_FOLD = re.compile(r"fold[-_ =]?\d+|^f?\d{1,2}(?=$|-exp)", re.IGNORECASE)  # as in fold0, b0_fold_1, f2 and 3
# A cell that is run again may bring the same optimizer or schedule, whose rate has moved since it was built.
_as_built: weakref.WeakKeyDictionary[Any, Description] = weakref.WeakKeyDictionary()


class Change(NamedTuple):
    name: str
    path: tuple[Any, ...]
    old: Any
    new: Any

    def __str__(self) -> str:
        words = [key for key in self.path if isinstance(key, str)]
        return f"{self.name}: {words[-1]} was {brief(self.old)}, and is now {brief(self.new)}"

    @property
    def is_length(self) -> bool:
        """Whether it is a value of a schedule that may follow from the number of steps."""
        values = self.new if isinstance(self.new, (list, tuple)) else [self.new]
        is_count = any(key in LENGTHS for key in self.path) or all(type(value) is int for value in values)
        return is_count and self.path[0] in ("state", "hidden") and "param_groups" not in self.path

    def apply(self, checkpoint: Checkpoint) -> None:
        """Write the new value into the checkpoint that is about to be restored. Schedules keep their own lengths."""
        if self.path == KIND:  # another optimizer or schedule begins afresh
            checkpoint["kept"].pop(self.name, None)
        elif self.path[0] in ("state", "hidden") and not any(key in LENGTHS for key in self.path):
            *parents, last = self.path
            holder = {"state": checkpoint["kept"][self.name], "hidden": checkpoint["hidden"][self.name]}
            for key in parents:
                holder = holder[key]
            holder[last] = self.new
            if last == "initial_lr" and self.old:  # the schedule goes on from the same point of the new curve
                holder["lr"] *= self.new / self.old


def compare(stored: dict[str, Description], built: dict[str, Description]) -> list[Change]:
    changes = []
    for name in stored | built:
        old, new = stored.get(name, {}), built.get(name, {})
        if old.get(KIND) != new.get(KIND):
            paths: list[Any] = [KIND]
        elif new.get(KIND) in (None, "a model"):
            paths = list(old | new)
        else:  # another version of a library may add options to an optimizer or a schedule
            paths = [path for path in new if path in old]
        changes += [Change(name, path, old.get(path, "absent"), new.get(path, "absent")) for path in paths]
    # The texts are alike where both are NaN.
    return [change for change in changes if change.old != change.new and repr(change.old) != repr(change.new)]


def describe_settings(settings: Any, prefix: str = "") -> Description:
    if not isinstance(settings, Mapping):
        members = {name: getattr(settings, name, None) for name in dir(settings) if not name.startswith("_")}
        settings = {name: value for name, value in members.items() if not inspect.isroutine(value)}
        if not (settings or prefix):
            raise UserError("settings= holds no values.\nGive a dict, a dataclass or a class of them.")
    description: Description = {}
    for name, value in settings.items():
        is_class = isinstance(value, type) and not any(map(inspect.isroutine, vars(value).values()))  # and so no loss
        is_group = isinstance(value, Mapping) or dataclasses.is_dataclass(value) or "Namespace" in type(value).__name__
        if is_class or is_group:
            description |= describe_settings(value, f"{prefix}{name}.")
        elif not (_NEUTRAL_SETTING.fullmatch(str(name)) or isinstance(value, torch.device)):
            description[(f"{prefix}{name}",)] = _setting(value, str(name).lower().endswith("path"))
    return description


def _setting(value: Any, is_path: bool) -> Any:
    """A plain value that is the same in every session. Of a path that is only the name of its file."""
    value = value.tolist() if isinstance(value, (np.ndarray, np.generic, torch.Tensor)) else value
    if isinstance(value, os.PathLike) or (isinstance(value, str) and (is_path or value.startswith(("/", "./", "../")))):
        return Path(value).name if Path(value).suffix and not os.path.isdir(value) else "a folder"
    if isinstance(value, (list, tuple, set)):
        return [_setting(item, is_path) for item in (sorted(value, key=str) if isinstance(value, set) else value)]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return value.name if isinstance(value, enum.Enum) else getattr(value, "__name__", type(value).__name__)


def describe_object(item: Any, name: str) -> Description:
    """A model's shapes, or the settings of an optimizer or a schedule. Other objects are not compared."""
    item = unwrapped(item)
    if isinstance(item, torch.nn.Module):
        weights = {key: value for key, value in item.named_parameters() if not torch.nn.parameter.is_lazy(value)}
        shapes = {(f"the shape of {plain_name(key)}",): tuple(value.shape) for key, value in weights.items()}
        return {KIND: "a model", **shapes} if shapes else {}
    if not (isinstance(item, torch.optim.Optimizer) or is_schedule(item)):
        return {}
    sizes = [len(group["params"]) for group in getattr(item, "param_groups", ())]
    kind = f"{type(item).__name__} over {sizes} tensors" if sizes else type(item).__name__
    return _as_built.setdefault(item, {KIND: kind, **dict(_flat_state(save_object(item, name), ()))})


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


# The data


def summarize(first: MicroBatch | None, part: EpochSlice, length: int | None) -> dict[str, Any]:
    """A few numbers from an epoch's first batch. Other rows, labels, sizes or augmentation change them."""
    tensors = [tensor for tensor in _tensors_in(first.batch if first else None) if tensor.numel()]
    return {
        "epoch": part.epoch,
        "sizes": f"{length} batches, accumulate={part.accumulate}",
        "tensors": [(tuple(tensor.shape), _moments(tensor)) for tensor in tensors],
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
    stride = (tensor.numel() // 4096) | 1  # odd, so that it does not fall on the same column of every row
    sample = tensor.detach().to_dense().reshape(-1)[::stride].cpu().double().nan_to_num(0, 0, 0).numpy()
    weights = np.random.RandomState(0).standard_normal((4, len(sample))) / len(sample) ** 0.5
    return [float(sample.std()), float(sample.mean()), *(weights * (sample - sample.mean())).sum(1).tolist()]


def compare_data(stored: dict[str, Any], source: BatchSource, part: EpochSlice, length: int | None) -> list[str]:
    """Load the batch that was summarized again, under the same seed. Returns a line for each difference."""
    if stored["processes"] != ranks.world():  # each of them sees another part of a batch
        return []
    part = part._replace(epoch=stored["epoch"])
    now = summarize(peek(source, part), part, length)
    if stored["sizes"] != now["sizes"]:
        return [f"data: an epoch had {stored['sizes']}, and now has {now['sizes']}"]
    changed = _changed_tensors(stored, now)
    for _ in range(2):  # what differs from one load to the next is chance, and no change
        if changed:
            changed -= _changed_tensors(now, summarize(peek(source, part), part, length))
    return [f"data: tensor {index + 1} of a batch has other rows, labels, sizes or augmentation" for index in changed]


def _changed_tensors(old: dict[str, Any], new: dict[str, Any]) -> set[int]:
    # Another version of a library may draw other augmentations. Another processor may round pixels differently.
    updated = any(was and new["versions"].get(name) not in ("", was) for name, was in old["versions"].items())
    changed = set()
    for index, ((shape, was), (new_shape, now)) in enumerate(zip(old["tensors"], new["tensors"], strict=False)):
        is_image = len(shape) > 2
        tolerance = (0.03 if is_image else 1e-4) * was[0] + 1e-6 * max(map(abs, was))
        if shape != new_shape or not ((is_image and updated) or np.allclose(was, now, rtol=0, atol=tolerance)):
            changed.add(index)
    return changed


# The experiments of one name, each with all its folds: exp/fold0, exp/fold1, then exp-exp2/fold0 and so on


def _is_top(folder: Path) -> bool:
    return folder.resolve() in (Path.cwd(), (current_host().output or Path.cwd()).resolve())


def _root(out: Path) -> Path:
    """The folder that takes an experiment's number."""
    return out.parent if _FOLD.match(out.name) and not _is_top(out.parent) else out


def experiment_folder(out: Path, number: int) -> Path:
    if number > 1 and _is_top(out):
        raise UserError(f'The next experiment has no place beside {out}.\nName a folder: kit.Session("exp").')
    return Path(f"{_root(out)}-exp{number}", out.relative_to(_root(out))) if number > 1 else out


def experiment_statuses(out: Path) -> dict[int, list[dict[str, Any]]]:
    """Of all folds, by their experiment's number."""
    root, found = _root(out), collections.defaultdict(list)
    for folder in root.parent.glob("*"):
        own, other = (_FOLD.sub("fold", path.name) if root == out else path.name for path in (root, folder))
        match = re.fullmatch(re.escape(own) + r"(?:-exp(\d+))?", other)
        if match:
            for file in folder.glob(status.OF_SESSION if root == out else f"*/{status.OF_SESSION}"):
                found[int(match[1] or 1)].append(status.read(file))
    return found
