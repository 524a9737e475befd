"""Stored state: nested plain values and tensors, with a checksum, on no particular device, and never pickled."""

import collections
import copy
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from kitlib.base.errors import UserError
from kitlib.base.files import require_version, write_whole
from kitlib.base.report import warn

Checkpoint = dict[str, Any]  # as it is stored; docs/architecture.md lists its keys

MAGIC, VERSION = b"kitlib\r\n", 1
_CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple, "set": set}


class Damaged(UserError):
    """The file is not what was written."""


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of the same shape and types, with each tensor changed. What holds none is passed on as it is."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_tensors(item, change) for item in value))
    if isinstance(value, (list, tuple)):
        return type(value)(map_tensors(item, change) for item in value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(item, change)
        return changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: map_tensors(getattr(value, name), change) for name in fields})
    return value


def snapshot(value: Any, where: str = "state") -> Any:
    """A copy on the CPU that later training cannot change."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).contiguous()
    if isinstance(value, dict):
        copied = {snapshot(key, where): snapshot(item, f"{where}[{key!r}]") for key, item in value.items()}
        return collections.Counter(copied) if isinstance(value, collections.Counter) else copied
    for kind in _CONTAINERS.values():
        if isinstance(value, kind):
            return kind(snapshot(item, where) for item in value)  # type: ignore[attr-defined]
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return value.copy()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise UserError(
        f"{where} holds a {type(value).__name__}, which cannot be saved without pickling.\n"
        "Let it hold only tensors, arrays, numbers, text, lists and dicts."
    )


def _flatten(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """JSON in which each container is [kind, content]. Tensors and the bytes of arrays are put into `tensors`."""
    if isinstance(value, torch.Tensor):
        name = str(len(tensors))
        tensors[name] = value
        return ["tensor", name]
    if isinstance(value, (np.ndarray, np.generic)):
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, _flatten(raw, tensors), value.dtype.str, value.shape]
    if isinstance(value, dict):
        items = [[_flatten(key, tensors), _flatten(item, tensors)] for key, item in value.items()]
        return ["counter" if isinstance(value, collections.Counter) else "dict", items]
    if isinstance(value, (list, tuple, set)):
        return [type(value).__name__, [_flatten(item, tensors) for item in value]]
    return value


def _rebuild(node: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if not isinstance(node, list):
        return node
    kind, content = node[:2]
    if kind == "tensor":
        return tensors[content].clone()
    if kind in ("array", "scalar"):
        array = np.frombuffer(_rebuild(content, tensors).numpy(), node[2]).reshape(node[3])
        return array if kind == "array" else array[()]
    if kind in ("dict", "counter"):
        items = {_rebuild(key, tensors): _rebuild(item, tensors) for key, item in content}
        return items if kind == "dict" else collections.Counter(items)
    return _CONTAINERS[kind](_rebuild(item, tensors) for item in content)


def write_state(path: Path, state: dict[str, Any]) -> None:
    """`state` is a snapshot. The file is the magic, a SHA-256 of the rest, and a safetensors file."""
    tensors: dict[str, torch.Tensor] = {}
    tree = json.dumps({"version": VERSION, "state": _flatten(state, tensors)}).encode()
    body = safetensors.torch.save({**tensors, "tree": torch.frombuffer(bytearray(tree), dtype=torch.uint8)})
    write_whole(path, MAGIC, hashlib.sha256(body).digest(), body)


def read_state(path: Path, version: int | None = None) -> dict[str, Any]:
    """`version` is the newest that is known, of a state that carries one of its own."""
    try:
        with open(path, "rb") as file:
            head, body = file.read(len(MAGIC) + 32), file.read()
    except OSError as error:
        raise Damaged(f"{path} cannot be read ({error.strerror}).") from error
    if head != MAGIC + hashlib.sha256(body).digest():
        raise Damaged(f"{path} is damaged: it is cut off, or its checksum does not match.")
    tensors = safetensors.torch.load(body)
    tree = json.loads(tensors["tree"].numpy().tobytes())
    require_version(path, tree["version"], VERSION)
    state = _rebuild(tree["state"], tensors)
    if version:
        require_version(path, state["version"], version)
    return state


class Checkpoints:
    """The numbered checkpoints in a folder. The newest has the last good one beside it, to fall back on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._good: Path | None = None

    def numbered(self) -> list[tuple[int, Path]]:
        """The newest first."""
        matches = (re.fullmatch(r"checkpoint-(\d+)\.ckpt", path.name) for path in self.folder.glob("*.ckpt"))
        return sorted(((int(match[1]), self.folder / match[0]) for match in matches if match), reverse=True)

    def latest(self) -> Checkpoint | None:
        damage = []
        for _, path in self.numbered():
            try:
                state = read_state(path)
            except Damaged as error:
                damage.append(str(error))
                continue
            if damage:
                warn(f"{' '.join(damage)} Going on from {path.name}, the last good one.")
            self._good = path
            return state
        if damage:
            raise Damaged(
                "\n".join(damage) + "\nNo good checkpoint is left. Use an earlier copy of the run (on Kaggle, an "
                f"earlier version's output), or delete {self.folder} to train this part again from its start."
            )
        return None

    def save(self, state: Checkpoint, keep_previous: bool = True) -> None:
        """Older files go only once the new one is whole."""
        older = self.numbered()
        path = self.folder / f"checkpoint-{older[0][0] + 1 if older else 1}.ckpt"
        write_state(path, state)
        for _, old in older:
            if old != self._good or not keep_previous:
                old.unlink(missing_ok=True)  # a full output may have given it up
        self._good = path
