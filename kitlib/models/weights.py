"""Files of weights, a run's own and those from other places, and which part of a model they are for."""

import argparse
import collections
import contextlib
import hashlib
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from timm.models import adapt_input_conv
from torch import Tensor, nn

from kitlib.base import report
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.data.tables import listed
from kitlib.runs.checkpoint import Damaged

Weights = dict[str, Tensor]
VERSION = 1  # of the checksum in a run's own files
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel, torch.optim.swa_utils.AveragedModel)
_HOLDERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model_state", "model", "net", "weights")
# Harmless values that checkpoints often hold beside the weights: timm's arguments, and a score from NumPy.
_SCALAR = np.float64().__reduce__()[0]
_HARMLESS: list[Any] = [argparse.Namespace, _SCALAR, (_SCALAR, "numpy.core.multiarray.scalar"), np.dtype]
_HARMLESS += [np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]


def unwrap(model: Any) -> Any:
    """The model inside torch.compile and PyTorch's other wrappers."""
    while isinstance(model, _WRAPPERS) or hasattr(model, "_orig_mod"):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    return model


def timm_parts(model: nn.Module) -> list[Any]:
    """The timm models within a model, which may be the model itself."""
    model = unwrap(model)
    if hasattr(model, "pretrained_cfg") and type(model).__name__ != "FeatureGetterNet":  # that one only wraps
        return [model]
    return [part for child in model.children() for part in timm_parts(child)]


def classifier(part: Any) -> list[nn.Module]:
    heads = part.get_classifier() if hasattr(part, "get_classifier") else ()
    return [layer for head in (heads if isinstance(heads, tuple) else [heads]) if head for layer in head.modules()]


def body(model: nn.Module) -> list[nn.Module]:
    """The layers that pretrained weights are for, lowest first. Without a timm part, all but the last."""
    parts = timm_parts(model)
    heads = {layer for part in parts for layer in classifier(part)}
    layers = [layer for part in parts or [model] for layer in part.modules() if list(layer.parameters(recurse=False))]
    return [layer for layer in layers if layer not in heads] if parts else layers[:-1]


def write_weights(path: Path, weights: Weights) -> None:
    """A plain safetensors file that any tool loads. Its checksum is in its metadata."""
    write_whole(path, safetensors.torch.save(weights, metadata={"kitlib": _digest(weights)}))


def read_own_weights(path: Path) -> Weights:
    try:
        with safetensors.safe_open(path, "pt") as file:
            written = (file.metadata() or {}).get("kitlib")  # a file that the user put here has none
            weights = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except (OSError, safetensors.SafetensorError) as error:
        raise Damaged(f"{path} is missing or damaged ({error}).") from error
    if written not in (None, _digest(weights)):
        raise Damaged(f"{path} is damaged: its checksum does not match.")
    return weights


def read_weights(path: Location) -> Weights:
    """The tensors of a safetensors or PyTorch file, under plain names. No code in the file is run."""
    try:
        with open(path, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            content: Any = safetensors.torch.load_file(path)
        else:
            with torch.serialization.safe_globals(_HARMLESS):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}).\nGive a .safetensors, .pth or .pt file.") from None
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds something other than plain weights, and loading it could run code.\n"
            "Save the weights alone, with torch.save(model.state_dict(), path)."
        ) from None
    except Exception as error:
        raise UserError(f"{path} is damaged or is no weights file ({error}).\nCopy or download it again.") from None
    weights = _tensors_in(content)
    if not weights:
        raise UserError(f"{path} holds no weights.\nSave them with torch.save(model.state_dict(), path).")
    return weights


def load_start(model: nn.Module, path: Location) -> None:
    """Start `model` from a file. Its whole body must be there; a head that does not fit stays as it is."""
    model, weights = unwrap(model), read_weights(path)
    own = model.state_dict(keep_vars=True)
    found = {id(own[name]): value for name, value in _match(model, weights).items()}
    for part in timm_parts(model):
        tensors = part.state_dict(keep_vars=True)
        for name, value in _resized(part, _match(part, weights)).items():
            if name in tensors and (id(tensors[name]) not in found or found[id(tensors[name])].shape != value.shape):
                found[id(tensors[name])] = value
    fitting = {name: _with_channels(found[id(old)], old) for name, old in own.items() if id(old) in found}
    fitting = {name: value for name, value in fitting.items() if value.shape == own[name].shape}
    left = [name for name in own if name not in fitting and not name.endswith("num_batches_tracked")]
    needed = {id(parameter) for layer in body(model) for parameter in layer.parameters(recurse=False)}
    lacking = [name for name in left if id(own[name]) in needed or not fitting]
    if lacking:
        raise UserError(
            f"{path} does not fit the model: {len(lacking)} of its {len(own)} tensors are absent or have another "
            f"shape (first: {lacking[0]}; the file begins with {next(iter(weights))}).\n"
            "Set model to the one that the file was saved from."
        )
    model.load_state_dict(fitting, strict=False)
    note = f" Not in it, or of another shape, and so new: {listed(left, 4)}." if left else ""
    unused = len(weights) - len(found)
    report.say(f"Starting from {Path(path)}.{note}" + (f" {unused} of its tensors are not used." if unused > 0 else ""))


def named_for(model: nn.Module, weights: Weights) -> Weights:
    """The weights under this model's names, whichever of the two was inside a wrapper."""
    own = model.state_dict().keys()
    if weights.keys() == own:
        return weights
    names = {_plain(name): name for name in own}
    return {names.get(_plain(name), name): value for name, value in weights.items() if name != "n_averaged"}


def _digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].reshape(-1).view(torch.uint8).numpy().data)
    return f"{VERSION}:{digest.hexdigest()}"


def _plain(name: str) -> str:
    name = name.replace("_orig_mod.", "")
    while name.startswith("module."):
        name = name.removeprefix("module.")
    return name


def _tensors_in(content: Any) -> Weights:
    """A training script's checkpoint holds them under a key of its own."""
    if not isinstance(content, dict):
        return {}
    for key in _HOLDERS:
        if isinstance(content.get(key), dict):
            return _tensors_in(content[key])
    return {_plain(key): value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}


def _match(model: nn.Module, weights: Weights) -> Weights:
    """The file's tensors under the model's names, after the prefix (such as `backbone.`) that matches the most."""
    names = {name.replace("_", "."): name for name in model.state_dict()}  # timm's encoders flatten a.0 into a_0
    by_prefix: dict[str, Weights] = collections.defaultdict(dict)
    for key, value in weights.items():
        words = key.split(".")
        for cut in range(len(words)):
            name = names.get(".".join(words[cut:]).replace("_", "."))
            if name:
                by_prefix[".".join(words[:cut])][name] = value
    return max(by_prefix.values(), key=len, default={})


def _with_channels(kernel: Tensor, like: Tensor) -> Tensor:
    """A stem for RGB, adapted to the model's channels as timm adapts its own pretrained weights."""
    if kernel.ndim == like.ndim == 4 and kernel.shape == (len(like), 3, *like.shape[2:]):
        return adapt_input_conv(like.shape[1], kernel)
    return kernel


def _resized(part: Any, weights: Weights) -> Weights:
    """Fit a transformer's position tables to another image size, as timm does for its own pretrained weights."""
    own = part.state_dict()
    convert = getattr(sys.modules[type(part).__module__], "checkpoint_filter_fn", None)
    if convert and any("pos" in name and value.shape != own[name].shape for name, value in weights.items()):
        with contextlib.suppress(RuntimeError, KeyError):  # then it is another model, which the caller reports
            return convert(dict(weights), part)
    return weights
