"""Any timm model, alone or with a metadata head or a U-Net decoder, and where its pretrained weights come from."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from kitlib.base.compound import pair
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.base.host import Host
from kitlib.config import Config
from kitlib.data.kinds import kind_of
from kitlib.models import hub
from kitlib.models.hub import Named
from kitlib.models.unet import UNet
from kitlib.models.weights import Weights, body, classifier, read_weights, timm_parts


def backbone(config: Config, outputs: int, host: Host, meta: int, timm_arguments: dict[str, Any]) -> nn.Module:
    """The model that `config` names. With `meta` features it is called as model(images, meta)."""
    named = hub.named(config, host)
    if named.card.fixed_input_size:
        timm_arguments.setdefault("img_size", pair(config.size))
    if config.channels not in (None, 3):
        timm_arguments.setdefault("in_chans", config.channels)  # timm adapts a pretrained stem to them
    if kind_of(config.task).masks:
        if config.slices:
            raise UserError(
                f"The U-Net takes one picture, and each row here is a stack of {config.slices} slices.\n"
                "Let `load` return the slices as channels, HxWxC, or build your own model in the recipe."
            )
        if meta:
            raise UserError("The U-Net takes no metadata.\nLeave meta out, or build your own model in the recipe.")
        encoder = _create(config, named, host, features_only=True, **timm_arguments)
        return UNet(encoder, outputs, timm_arguments.get("in_chans", 3))
    if meta or config.slices:
        encoder = _create(config, named, host, num_classes=0, **timm_arguments)
        encoder = OverSlices(encoder) if config.slices else encoder
        return WithMeta(encoder, meta, outputs) if meta else nn.Sequential(encoder, nn.Linear(_width(encoder), outputs))
    model = _create(config, named, host, num_classes=outputs, **timm_arguments)
    for layer in classifier(model):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            # timm scales EfficientNet's head by the number of classes, so a few classes start with huge logits.
            nn.init.normal_(layer.weight, std=0.01)
    return model


def normalisation(model: nn.Module) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation that the model was pretrained with; ImageNet's for a model that does not say."""
    card: dict[str, Any] = next((part.pretrained_cfg for part in timm_parts(model)), {})
    return tuple(card.get("mean", (0.485, 0.456, 0.406))), tuple(card.get("std", (0.229, 0.224, 0.225)))


class WithMeta(nn.Module):
    """One head over the image's features and a small network's view of the metadata."""

    def __init__(self, encoder: Any, meta: int, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.encoder = encoder
        self.meta = nn.Sequential(nn.Linear(meta, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.head = nn.Linear(_width(encoder) + width, outputs)

    def forward(self, images: Tensor, meta: Tensor | None = None) -> Tensor:
        if meta is None:
            raise UserError("This model takes metadata.\nIn the recipe, call model(batch.images, batch.meta).")
        return self.head(torch.cat([self.encoder(images), self.meta(meta)], dim=1))


class OverSlices(nn.Module):
    """The features of a stack: their mean over its slices, and their maximum, for what shows in only a few."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.num_features = encoder, 2 * _width(encoder)

    def forward(self, stacks: Tensor) -> Tensor:
        features = self.encoder(stacks.flatten(0, 1)).unflatten(0, stacks.shape[:2])
        return torch.cat([features.mean(1), features.amax(1)], dim=1)


def _width(encoder: Any) -> int:
    return getattr(encoder, "head_hidden_size", encoder.num_features)


def _create(config: Config, named: Named, host: Host, **arguments: Any) -> Any:
    create = functools.partial(timm.create_model, named.architecture, **named.arguments | arguments)
    # The user's own weights replace the whole body.
    pretrained = config.pretrained and not config.weights
    model: Any = _pretrained(config, named, host, create) if pretrained else create(pretrained=False)
    for layer in model.modules():
        if getattr(layer, "dynamic_img_size", False):  # such a ViT refuses sizes that its patches do not divide
            layer.patch_embed.dynamic_img_pad = True
    return model


def _pretrained(config: Config, named: Named, host: Host, create: Callable[..., Any]) -> Any:
    kept = Path(config.out or "", "pretrained", re.sub("[/@]", "--", named.name) + ".safetensors")
    path = kept if config.out and kept.is_file() else host.weights(named.name)
    path = path or hub.downloaded(named.card.hf_hub_id, hub.WEIGHTS)
    weights = read_weights(path) if path else _download(named, host)
    model = _create_from(create, weights, f"{path or 'The download'} does not hold the weights of {config.model}")
    if path != kept and hub.is_run(config):
        tensors = {key: value.contiguous().clone() for key, value in weights.items()}
        with hub.writing_turn(config):
            write_whole(kept, safetensors.torch.save(tensors))
    return model


def _create_from(create: Callable[..., Any], weights: Weights, complaint: str) -> Any:
    """timm converts and resizes the weights, but says nothing if they do not match. That is checked here."""
    fix = "Use the file that belongs to this model, or change model."
    seed = torch.get_rng_state()
    try:
        model = create(pretrained=True, pretrained_cfg_overlay={"state_dict": dict(weights), "custom_load": False})
    except (RuntimeError, KeyError) as error:
        create(pretrained=False)  # raises by itself if the weights are not to blame
        raise UserError(f"{complaint} ({' '.join(str(error).split())[:200]}).\n{fix}") from None
    kernels = {id(p) for layer in body(model) for p in layer.parameters(recurse=False) if p.ndim > 1}
    if unsure := {name: p for name, p in model.named_parameters() if id(p) in kernels and name not in weights}:
        with torch.random.fork_rng(devices=[]):  # timm may have renamed them: see whether they are still as drawn
            torch.set_rng_state(seed)
            drawn = create(pretrained=False).state_dict()
        if lacking := [name for name, parameter in unsure.items() if torch.equal(parameter, drawn[name])]:
            raise UserError(f"{complaint}: {len(lacking)} layers are not in it (first: {lacking[0]}).\n{fix}")
    return model


def _download(named: Named, host: Host) -> Weights:
    name, card = named.name, named.card
    if not card.has_weights:
        raise UserError(f"timm has no pretrained weights for {name}.\nChoose another model, or set pretrained=False.")
    try:
        if card.hf_hub_id:
            hub.require_answer(card.hf_hub_id, hub.WEIGHTS)
        with torch.random.fork_rng(devices=[]):  # a new head is the same wherever the weights came from
            return timm.create_model(named.for_download, pretrained=True).state_dict()
    except Exception as error:
        raise UserError(
            f"The pretrained weights of {name} are not attached and could not be downloaded "
            f"({type(error).__name__}).\n{host.how_to_get_weights(name)}"
        ) from error
