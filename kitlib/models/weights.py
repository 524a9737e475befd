"""Files of weights: a run's own, those that a user starts from, and a timm model's pretrained ones."""

import argparse
import collections
import contextlib
import dataclasses
import difflib
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
import numpy as np
import safetensors
import safetensors.torch
import timm
import torch
from huggingface_hub.errors import EntryNotFoundError
from timm.models import PretrainedCfg, adapt_input_conv, parse_model_name
from torch import Tensor, nn

from kitlib.base import ranks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import locked, read_json, write_json, write_whole
from kitlib.base.report import say
from kitlib.config import Config
from kitlib.data.tables import listed
from kitlib.host.current import current_host
from kitlib.runs.checkpoint import Damaged, snapshot

Weights = dict[str, Tensor]
VERSION = 1  # of the checksum in a run's own files
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel, torch.optim.swa_utils.AveragedModel)
_HOLDERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model_state", "model", "net", "weights")
# Harmless values that checkpoints often hold beside the weights: timm's arguments, and a score from NumPy.
_SCALAR = np.float64().__reduce__()[0]
_HARMLESS: list[Any] = [argparse.Namespace, _SCALAR, (_SCALAR, "numpy.core.multiarray.scalar"), np.dtype]
_HARMLESS += [np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]

HUB_WEIGHTS, HUB_DESCRIPTION = "model.safetensors", "config.json"
DESCRIPTION, DESCRIPTION_VERSION = "hub-model.json", 1  # a run's copy, since prediction builds the model offline
HUB_SECONDS = 10  # without an answer by then, the internet is taken to be off
# A repository is a stranger's. It describes its model, and does not choose which files are loaded.
_SOURCES = {"url", "file", "state_dict", "hf_hub_id", "hf_hub_filename", "source", "custom_load"}
# How the library transformers names the parts of DINOv2, and how timm does.
_DINOV2_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention.query": "attn.qkv",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


# The parts of a model.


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


# A run's own files, and those from other places.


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
    except Exception as error:  # also for a whole pickled model, which could run code
        raise UserError(
            f"{path} cannot be read as plain weights ({type(error).__name__}).\n"
            "Give a .safetensors file, or one from torch.save(model.state_dict(), path)."
        ) from None
    weights = _tensors_in(content)
    return _from_transformers(weights) if "encoder.layer.0.layer_scale1.lambda1" in weights else weights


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
            f"shape (first: {lacking[0]}; the file begins with {next(iter(weights), None)}).\n"
            "Set model to the one that the file was saved from."
        )
    model.load_state_dict(fitting, strict=False)
    say(f"Starting from {path}." + (f" Not in it, or of another shape, and so new: {listed(left, 4)}." if left else ""))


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


def _from_transformers(weights: Weights) -> Weights:
    """DINOv2 as Kaggle's own model has it. timm joins query, key and value in one layer."""
    renamed = {}
    for name, value in weights.items():
        if ".key." in name or ".value." in name or name.endswith("mask_token"):
            continue
        if ".query." in name:
            value = torch.cat([weights[name.replace("query", part)] for part in ("query", "key", "value")])
        for theirs, timms in _DINOV2_NAMES.items():
            name = name.replace(theirs, timms)
        renamed[name] = value
    return renamed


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


# What a model's name stands for, and where its pretrained weights come from.


class Named(NamedTuple):
    name: str  # timm's, or the repository's with any @revision
    architecture: str
    card: PretrainedCfg
    arguments: dict[str, Any]  # for timm.create_model


def look_up(config: Config) -> Named:
    if not config.model.startswith(("hf-hub:", "hf_hub:")):
        return _listed(config.model)
    repository = parse_model_name(config.model)[1]
    if repository.removeprefix("timm/") in timm.list_pretrained():  # timm's own repositories need no network
        return _listed(repository.removeprefix("timm/"))
    kept = Path(config.out or "", DESCRIPTION)
    stored = read_json(kept, DESCRIPTION_VERSION) if config.out and kept.is_file() else {}
    if stored.get("repository") == repository:
        return _described(repository, stored["description"])
    stored = {"repository": repository, "description": _description(repository)}
    named = _described(repository, stored["description"])
    _keep_with_run(config, lambda: write_json(kept, stored, DESCRIPTION_VERSION))
    return named


def with_pretrained(config: Config, named: Named, build: Callable[..., Any]) -> Any:
    """The model with the weights of the run's own copy, an attached input, the hub's cache, or last the internet."""
    host, kept = current_host(), Path(config.out or "", "pretrained", re.sub("[/@]", "--", named.name) + ".safetensors")
    path = kept if config.out and kept.is_file() else host.weights(named.name)
    passed_over = "" if path else _attached_otherwise(named)
    path = path or _in_hub_cache(named.card.hf_hub_id, HUB_WEIGHTS)
    weights = read_weights(path) if path else _download(named, passed_over + host.how_to_get_weights(named.name))
    if passed_over:
        say(f"The weights of {named.name} come from the hub. {passed_over.strip()}")
    model = _build_from(build, weights, f"{path or 'The download'} does not hold the weights of {config.model}")
    if path != kept:
        _keep_with_run(config, lambda: write_whole(kept, safetensors.torch.save(snapshot(weights))))
    return model


def _keep_with_run(config: Config, write: Callable[[], None]) -> None:
    """Only where `out` is a run. Folds that train side by side may each build a model, and so take turns."""
    if config.out and Path(config.out, "settings.json").exists() and ranks.is_first():
        with locked(Path(config.out, "pretrained"), waiting=lambda: None):
            write()


def _build_from(build: Callable[..., Any], weights: Weights, complaint: str) -> Any:
    """timm converts and resizes the weights, but says nothing if they do not match. That is checked here."""
    fix = "Use the file that belongs to this model, or change model."
    seed = torch.get_rng_state()
    try:
        model = build(pretrained=True, pretrained_cfg_overlay={"state_dict": dict(weights), "custom_load": False})
    except (RuntimeError, KeyError) as error:
        build(pretrained=False)  # raises by itself if the weights are not to blame
        raise UserError(f"{complaint} ({' '.join(str(error).split())[:200]}).\n{fix}") from None
    kernels = {id(p) for layer in body(model) for p in layer.parameters(recurse=False) if p.ndim > 1}
    unsure = {name: p for name, p in model.named_parameters() if id(p) in kernels and name not in weights}
    if unsure:
        with torch.random.fork_rng(devices=[]):  # timm may have renamed them: see whether they are still as drawn
            torch.set_rng_state(seed)
            drawn = build(pretrained=False).state_dict()
        lacking = [name for name, parameter in unsure.items() if torch.equal(parameter, drawn[name])]
        if lacking:
            raise UserError(f"{complaint}: {len(lacking)} layers are not in it (first: {lacking[0]}).\n{fix}")
    return model


def _attached_otherwise(named: Named) -> str:
    """What to say of an attached file for the same network, pretrained in another way than the name stands for."""
    for other in timm.list_pretrained(named.architecture.split(".")[0] + ".*"):
        file = current_host().weights(other)
        if file:
            return f'The attached {file.name} holds other weights for this network. To use it, set model="{other}".\n'
    return ""


def _download(named: Named, advice: str) -> Weights:
    name, card = named.name, named.card
    try:
        if card.hf_hub_id:
            _require_answer(card.hf_hub_id, HUB_WEIGHTS)
        with torch.random.fork_rng(devices=[]):  # a new head is the same wherever the weights came from
            return timm.create_model(f"hf-hub:{name}" if "/" in name else name, pretrained=True).state_dict()
    except Exception as error:
        raise UserError(
            f"The pretrained weights of {name} are not attached and could not be downloaded "
            f"({type(error).__name__}).\n{advice}"
        ) from error


def _in_hub_cache(repository: str | None, file: str) -> Path | None:
    name, _, revision = (repository or "").partition("@")
    path = name and hub.try_to_load_from_cache(name, file, revision=revision or None)
    return Path(path) if path and isinstance(path, str) else None


def _require_answer(repository: str, file: str) -> None:
    """One short question, since a download itself tries again and again."""
    name, _, revision = repository.partition("@")
    with contextlib.suppress(EntryNotFoundError):
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision or None), timeout=HUB_SECONDS)


def _listed(name: str) -> Named:
    with contextlib.suppress(RuntimeError):  # timm knows the architecture, and not the tag after the dot
        if timm.is_model(name):
            return Named(name, name, timm.get_pretrained_cfg(name) or PretrainedCfg(), {})
    close = difflib.get_close_matches(name, timm.list_pretrained() if "." in name else timm.list_models())
    hint = f"Did you mean {', '.join(close)}?" if close else 'A repository of the hub is written "hf-hub:owner/name".'
    raise UserError(f"model={name!r} is not a model of timm {timm.__version__}.\n{hint}")


def _description(repository: str) -> Any:
    attached = current_host().weights(repository)
    path = attached.with_name(HUB_DESCRIPTION) if attached else _in_hub_cache(repository, HUB_DESCRIPTION)
    name, _, revision = repository.partition("@")
    try:
        if path is None:
            _require_answer(repository, HUB_DESCRIPTION)
            path = Path(hub.hf_hub_download(name, HUB_DESCRIPTION, revision=revision or None))
        return json.loads(path.read_bytes())
    except Exception as error:
        raise UserError(
            f"The config.json of {repository} could not be downloaded or read "
            f"({type(error).__name__}).\nCheck the name, and connect to the internet. On Kaggle, you can instead "
            f"attach the repository's config.json and model.safetensors in a folder named {Path(name).name}."
        ) from error


def _described(repository: str, description: Any) -> Named:
    """timm's own call for this asks the hub each time, and lets the description say which file is loaded."""
    architecture = description.get("architecture") if isinstance(description, dict) else None
    if not (isinstance(architecture, str) and re.fullmatch(r"[\w.]+", architecture) and timm.is_model(architecture)):
        raise UserError(
            f"{repository} holds no model of timm {timm.__version__}: its config.json names no such architecture.\n"
            "Choose a repository of the library timm, or build the model in the recipe's build_model."
        )
    said = description.get("pretrained_cfg", {}) | description  # older repositories have it all at the top
    wanted = {field.name for field in dataclasses.fields(PretrainedCfg)} - _SOURCES
    card = PretrainedCfg(hf_hub_id=repository, **{name: said[name] for name in wanted if said.get(name) is not None})
    own = inspect.signature(timm.create_model).parameters
    arguments = {name: value for name, value in (description.get("model_args") or {}).items() if name not in own}
    return Named(repository, architecture, card, arguments | {"pretrained_cfg": card})
