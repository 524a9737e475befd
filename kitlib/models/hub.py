"""What a model's name stands for: an entry of timm's own list, or with `hf-hub:` a repository that describes one."""

import contextlib
import dataclasses
import difflib
import inspect
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
import timm
from huggingface_hub.errors import EntryNotFoundError
from timm.models import PretrainedCfg

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.files import locked, read_json, write_json
from kitlib.base.host import Host
from kitlib.config import Config

PREFIX = re.compile("hf[-_]hub:")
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
    if not PREFIX.match(config.model):
        return Named(config.model, config.model, _listed_card(config.model), {})
    repository = PREFIX.sub("", config.model, 1)
    if not re.fullmatch(r"[\w.-]+/[\w.-]+(@[\w./-]+)?", repository):
        raise UserError(f'model={config.model!r} names no repository.\nWrite it as in "hf-hub:timm/resnet18.a1_in1k".')
    with contextlib.suppress(UserError):  # timm lists its own repositories, which then need no network
        if (card := _listed_card(name := repository.removeprefix("timm/"))).hf_hub_id == repository:
            return Named(name, name, card, {})
    kept = Path(config.out or "", KEPT)
    stored = read_json(kept, VERSION) if config.out and kept.is_file() else {}
    if stored.get("repository") == repository:
        return _described(repository, stored["description"])
    description = _description(repository, host)
    result = _described(repository, description)
    if is_run(config):
        with writing_turn(config):
            write_json(kept, {"repository": repository, "description": description}, VERSION)
    return result


def is_run(config: Config) -> bool:
    """Whether `out` is a run that this process writes to."""
    return bool(config.out) and Path(config.out or "", "settings.json").exists() and ranks.is_first()


def writing_turn(config: Config) -> contextlib.AbstractContextManager[int]:
    """Folds that train side by side may each build a model that the run does not hold yet."""
    return locked(Path(config.out or "", "pretrained"), waiting=lambda: None)


def downloaded(repository: str | None, file: str) -> Path | None:
    name, _, revision = (repository or "").partition("@")
    path = name and hub.try_to_load_from_cache(name, file, revision=revision or None)
    return Path(path) if path and isinstance(path, str) else None


def require_answer(repository: str, file: str) -> None:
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
    path = attached.with_name(DESCRIPTION) if attached else downloaded(repository, DESCRIPTION)
    name, _, revision = repository.partition("@")
    try:
        if path is None:
            require_answer(repository, DESCRIPTION)
            path = Path(hub.hf_hub_download(name, DESCRIPTION, revision=revision or None))
        return json.loads(path.read_bytes())
    except Exception as error:
        raise UserError(
            f"The {DESCRIPTION} of {repository} could not be {'read' if path else 'downloaded'} "
            f"({type(error).__name__}).\nCheck the name, and connect to the internet. On Kaggle, you can instead "
            f"attach the repository's {DESCRIPTION} and {WEIGHTS} in a folder named {Path(name).name}."
        ) from error


def _described(repository: str, description: Any) -> Named:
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
