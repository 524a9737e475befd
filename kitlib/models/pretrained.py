"""What a model's name stands for, and where its pretrained weights come from.

They are looked for in the run's own copy, among the attached inputs, in the hub's cache, and last on the internet.
"""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
import safetensors.torch
import timm
import torch
from huggingface_hub.errors import EntryNotFoundError
from timm.models import PretrainedCfg, parse_model_name

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.files import locked, read_json, write_json, write_whole
from kitlib.base.report import say
from kitlib.config import Config
from kitlib.host.local import Host
from kitlib.models.weights import Weights, body, read_weights

WEIGHTS, DESCRIPTION = "model.safetensors", "config.json"
KEPT, VERSION = "hub-model.json", 1  # a run's copy of the description, since prediction builds the model offline
SECONDS = 10  # without an answer by then, the internet is taken to be off
# A repository is a stranger's. It describes its model, and does not choose which files are loaded.
_SOURCES = {"url", "file", "state_dict", "hf_hub_id", "hf_hub_filename", "source", "custom_load"}


class Named(NamedTuple):
    name: str  # timm's, or the repository's with any @revision
    architecture: str
    card: PretrainedCfg
    arguments: dict[str, Any]  # for timm.create_model

    @property
    def for_download(self) -> str:
        return f"hf-hub:{self.name}" if "/" in self.name else self.name


def named(config: Config, host: Host) -> Named:
    if not config.model.startswith(("hf-hub:", "hf_hub:")):
        return Named(config.model, config.model, _listed_card(config.model), {})
    repository = parse_model_name(config.model)[1]
    if not re.fullmatch(r"[\w.-]+/[\w.-]+(@[\w./-]+)?", repository):
        raise UserError(f'model={config.model!r} names no repository.\nWrite it as in "hf-hub:timm/resnet18.a1_in1k".')
    name = repository.removeprefix("timm/")
    if name in timm.list_pretrained():  # timm lists its own repositories, which then need no network
        return Named(name, name, _listed_card(name), {})
    kept = Path(config.out or "", KEPT)
    stored = read_json(kept, VERSION) if config.out and kept.is_file() else {}
    if stored.get("repository") == repository:
        return _described(repository, stored["description"])
    description = _description(repository, host)
    result = _described(repository, description)
    if _is_run(config):
        with _writing_turn(config):
            write_json(kept, {"repository": repository, "description": description}, VERSION)
    return result


def create(config: Config, named: Named, host: Host, **arguments: Any) -> Any:
    build = functools.partial(timm.create_model, named.architecture, **named.arguments | arguments)
    # The user's own weights replace the whole body.
    pretrained = config.pretrained and not config.weights
    model: Any = _pretrained(config, named, host, build) if pretrained else build(pretrained=False)
    for layer in model.modules():
        if getattr(layer, "dynamic_img_size", False):  # such a ViT refuses sizes that its patches do not divide
            layer.patch_embed.dynamic_img_pad = True
    return model


def _pretrained(config: Config, named: Named, host: Host, build: Callable[..., Any]) -> Any:
    kept = Path(config.out or "", "pretrained", re.sub("[/@]", "--", named.name) + ".safetensors")
    path = kept if config.out and kept.is_file() else host.weights(named.name)
    passed_over = "" if path else _attached_otherwise(named, host)
    path = path or _downloaded(named.card.hf_hub_id, WEIGHTS)
    weights = read_weights(path) if path else _download(named, passed_over + host.how_to_get_weights(named.name))
    if passed_over:
        say(f"The weights of {named.name} come from the hub. {passed_over.strip()}")
    model = _create_from(build, weights, f"{path or 'The download'} does not hold the weights of {config.model}")
    if path != kept and _is_run(config):
        tensors = {key: value.contiguous().clone() for key, value in weights.items()}
        with _writing_turn(config):
            write_whole(kept, safetensors.torch.save(tensors))
    return model


def _create_from(build: Callable[..., Any], weights: Weights, complaint: str) -> Any:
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


def _attached_otherwise(named: Named, host: Host) -> str:
    """What to say of an attached file for the same network, pretrained in another way than the name stands for."""
    for other in timm.list_pretrained(named.architecture.split(".")[0] + ".*"):
        file = host.weights(other)
        if file:
            return f'The attached {file.name} holds other weights for this network. To use it, set model="{other}".\n'
    return ""


def _download(named: Named, advice: str) -> Weights:
    name, card = named.name, named.card
    if not card.has_weights:
        raise UserError(f"timm has no pretrained weights for {name}.\nChoose another model, or set pretrained=False.")
    try:
        if card.hf_hub_id:
            _require_answer(card.hf_hub_id, WEIGHTS)
        with torch.random.fork_rng(devices=[]):  # a new head is the same wherever the weights came from
            return timm.create_model(named.for_download, pretrained=True).state_dict()
    except Exception as error:
        raise UserError(
            f"The pretrained weights of {name} are not attached and could not be downloaded "
            f"({type(error).__name__}).\n{advice}"
        ) from error


def _is_run(config: Config) -> bool:
    """Whether `out` is a run that this process writes to."""
    return bool(config.out) and Path(config.out or "", "settings.json").exists() and ranks.is_first()


def _writing_turn(config: Config) -> contextlib.AbstractContextManager[int]:
    """Folds that train side by side may each build a model that the run does not hold yet."""
    return locked(Path(config.out or "", "pretrained"), waiting=lambda: None)


def _downloaded(repository: str | None, file: str) -> Path | None:
    name, _, revision = (repository or "").partition("@")
    path = name and hub.try_to_load_from_cache(name, file, revision=revision or None)
    return Path(path) if path and isinstance(path, str) else None


def _require_answer(repository: str, file: str) -> None:
    """One short question, since a download itself tries again and again."""
    name, _, revision = repository.partition("@")
    with contextlib.suppress(EntryNotFoundError):
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision or None), timeout=SECONDS)


def _listed_card(name: str) -> PretrainedCfg:
    architecture = name.split(".")[0]
    try:
        if timm.is_model(architecture):
            return timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError:  # the architecture is known, and the tag after the dot is not
        pass
    close = timm.list_pretrained(f"{architecture}.*")[:5] or difflib.get_close_matches(name, timm.list_models())
    close = [f"hf-hub:{name}"] if "/" in name else close
    hint = f"Did you mean {', '.join(close)}?" if close else "timm.list_models() lists them."
    raise UserError(f"model={name!r} is not a model of timm {timm.__version__}.\n{hint}")


def _description(repository: str, host: Host) -> Any:
    attached = host.weights(repository)
    path = attached.with_name(DESCRIPTION) if attached else _downloaded(repository, DESCRIPTION)
    name, _, revision = repository.partition("@")
    try:
        if path is None:
            _require_answer(repository, DESCRIPTION)
            path = Path(hub.hf_hub_download(name, DESCRIPTION, revision=revision or None))
        return json.loads(path.read_bytes())
    except Exception as error:
        raise UserError(
            f"The {DESCRIPTION} of {repository} could not be {'read' if path else 'downloaded'} "
            f"({type(error).__name__}).\nCheck the name, and connect to the internet. On Kaggle, you can instead "
            f"attach the repository's {DESCRIPTION} and {WEIGHTS} in a folder named {Path(name).name}."
        ) from error


def _described(repository: str, description: Any) -> Named:
    """timm's own call for this asks the hub each time, and lets the description say which file is loaded."""
    architecture = description.get("architecture") if isinstance(description, dict) else None
    if not (isinstance(architecture, str) and re.fullmatch(r"[\w.]+", architecture) and timm.is_model(architecture)):
        raise UserError(
            f"{repository} holds no model of timm {timm.__version__}: its {DESCRIPTION} names no such architecture.\n"
            "Choose a repository of the library timm, or build the model in the recipe's build_model."
        )
    said = description.get("pretrained_cfg", {}) | description  # older repositories have it all at the top
    wanted = {field.name for field in dataclasses.fields(PretrainedCfg)} - _SOURCES
    card = PretrainedCfg(hf_hub_id=repository, **{name: said[name] for name in wanted if said.get(name) is not None})
    own = inspect.signature(timm.create_model).parameters
    arguments = {name: value for name, value in (description.get("model_args") or {}).items() if name not in own}
    return Named(repository, architecture, card, arguments | {"pretrained_cfg": card})
