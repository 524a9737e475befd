"""Any timm model, alone or with a metadata head or a U-Net decoder, and the scale of pixels that it expects."""

import dataclasses
import functools
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from kitlib.base.checks import pair
from kitlib.base.errors import UserError
from kitlib.config import Config
from kitlib.data.schema import kind_of
from kitlib.loading.augment import mean_and_std, normalize_step
from kitlib.loading.augment import normalisation as pipeline_normalisation
from kitlib.loading.bands import ChannelStats
from kitlib.loading.loader import Batch
from kitlib.models.weights import Named, classifier, look_up, timm_parts, with_pretrained
from kitlib.session.devices import Device

WIDTHS = (16, 32, 64, 128)  # of the U-Net decoder's stages, from the finest
UNSAID = 255  # albumentations' own max_pixel_value


def backbone(config: Config, outputs: int, *, meta: int = 0, **timm_arguments: Any) -> nn.Module:
    """The timm model that `config` names, with its pretrained weights and a new last layer.

    config: the settings. It takes `config.channels` channels, and with `config.slices` pools a stack's slices.
    outputs: how many numbers the model gives for each image; usually `task.outputs`.
    meta: how many features come beside each image; usually `task.meta_features`. With any, call model(images, meta).
    timm_arguments: go to timm.create_model.

    Example: model = kit.backbone(config, task.outputs, drop_rate=0.2)
    """
    named = look_up(config)
    if named.card.fixed_input_size:
        timm_arguments.setdefault("img_size", pair(config.size))
    if config.channels not in (None, 3):
        timm_arguments.setdefault("in_chans", config.channels)  # timm adapts a pretrained stem to them
    if kind_of(config.task).masks:
        if config.slices or meta:
            raise UserError(
                "The U-Net takes one image for each row, and neither a stack of slices nor metadata.\n"
                "Let `load` return slices as channels, HxWxC, and leave meta out. Or build your own model."
            )
        encoder = _create(config, named, features_only=True, **timm_arguments)
        return UNet(encoder, outputs, timm_arguments.get("in_chans", 3))
    if meta or config.slices:
        encoder = _create(config, named, num_classes=0, **timm_arguments)
        encoder = OverSlices(encoder) if config.slices else encoder
        return WithMeta(encoder, meta, outputs) if meta else nn.Sequential(encoder, nn.Linear(_width(encoder), outputs))
    model = _create(config, named, num_classes=outputs, **timm_arguments)
    for layer in classifier(model):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            # timm scales EfficientNet's head by the number of classes, so a few classes start with huge logits.
            nn.init.normal_(layer.weight, std=0.01)
    return model


def _create(config: Config, named: Named, **arguments: Any) -> Any:
    build = functools.partial(timm.create_model, named.architecture, **named.arguments | arguments)
    # The user's own weights replace the whole body.
    model: Any = with_pretrained(config, named, build) if config.pretrained and not config.weights else build()
    for layer in model.modules():
        if getattr(layer, "dynamic_img_size", False):  # such a ViT refuses sizes that its patches do not divide
            layer.patch_embed.dynamic_img_pad = True
    return model


class WithMeta(nn.Module):
    """One head over the image's features and a small network's view of the metadata."""

    def __init__(self, encoder: Any, meta: int, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.encoder, self.encoder_width = encoder, _width(encoder)
        self.meta = nn.Sequential(nn.Linear(meta, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.head = nn.Linear(self.encoder_width + width, outputs)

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


class UNet(nn.Module):
    """`encoder` is a timm model made with features_only. The logits have the input's height and width."""

    def __init__(self, encoder: Any, outputs: int, inputs: int = 3) -> None:
        super().__init__()
        self.encoder = encoder
        channels = list(encoder.feature_info.channels())
        self.channels_last = getattr(encoder, "output_fmt", None) == "NHWC"
        # A plain ViT sees nothing finer than its patches, so the outline comes from the image itself.
        self.detail = _block(inputs, WIDTHS[0], stride=2) if encoder.feature_info.reduction()[0] > 4 else None
        if self.detail is not None:
            channels.insert(0, WIDTHS[0])
        self.stages = nn.ModuleList()
        below = channels.pop()
        for level in reversed(range(len(channels))):
            width = WIDTHS[min(level, len(WIDTHS) - 1)]
            self.stages.append(_block(below + channels[level], width))
            below = width
        self.head = nn.Conv2d(below, outputs, 1)
        nn.init.constant_(self.head.bias, -2.0)  # type: ignore[arg-type]  # most pixels are background

    def forward(self, images: Tensor) -> Tensor:
        features = [level.permute(0, 3, 1, 2) if self.channels_last else level for level in self.encoder(images)]
        if self.detail is not None:
            features.insert(0, self.detail(images))
        x = features.pop()
        for stage, skip in zip(self.stages, reversed(features), strict=True):
            x = stage(torch.cat([_resize(x, skip.shape[2:]), skip], dim=1))
        return _resize(self.head(x), images.shape[2:])


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)),
        *(nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)),
    )


def _resize(x: Tensor, size: torch.Size) -> Tensor:
    if x.device.type != "xla":
        return functional.interpolate(x, size, mode="bilinear")
    # The same as two matrix products: XLA does not have the gradient of interpolate on every device.
    return _blend(x.shape[2], size[0], x) @ x @ _blend(x.shape[3], size[1], x).T


def _blend(old: int, new: int, like: Tensor) -> Tensor:
    centres = ((torch.arange(new, device=like.device) + 0.5) * (old / new) - 0.5).clamp(0, old - 1)
    return (1 - (centres[:, None] - torch.arange(old, device=like.device)).abs()).clamp(min=0).to(like.dtype)


def normalisation(model: nn.Module) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation that the model was pretrained with; ImageNet's for a model that does not say."""
    card: dict[str, Any] = next((part.pretrained_cfg for part in timm_parts(model)), {})
    return tuple(card.get("mean", (0.485, 0.456, 0.406))), tuple(card.get("std", (0.229, 0.224, 0.225)))


class Normalise:
    """Photographs get the pretrained model's mean and deviation, and other data those of its `levels`."""

    def __init__(
        self, model: torch.nn.Module, augment: Any, device: Device, levels: ChannelStats | None = None
    ) -> None:
        self.layout, self.limits = device.layout(model), None
        if levels is None:
            mean, std = map(_per_channel, pipeline_normalisation(augment) or normalisation(model))
            self.scale, self.shift = device.put(1 / (255 * std)), device.put(-mean / std)
        else:
            centre, spread = _centre_and_spread(levels, normalize_step(augment))
            self.scale, self.shift = device.put(_per_channel(1 / spread)), device.put(_per_channel(-centre / spread))
            self.limits = [device.put(_per_channel((limit - centre) / spread)) for limit in levels.limits]

    def __call__(self, batch: Batch) -> Batch:
        images = batch.images.flatten(0, -4)  # the slices of stacks, one after another
        if self.limits is None:
            images = images.to(torch.float32, memory_format=self.layout).mul_(self.scale).add_(self.shift)
        else:  # never in place: the folds of a prediction share their batch
            images = (images * self.scale).add_(self.shift).nan_to_num_().clamp_(*self.limits)
            images = images.contiguous(memory_format=self.layout)
        return dataclasses.replace(batch, images=images.unflatten(0, batch.images.shape[:-3]))

    def laid_out(self, images: torch.Tensor) -> torch.Tensor:
        return images.flatten(0, -4).contiguous(memory_format=self.layout).unflatten(0, images.shape[:-3])


def _centre_and_spread(levels: ChannelStats, step: Any) -> tuple[np.ndarray, np.ndarray]:
    """In the files' own values. A pipeline's `Normalize` means those too, if it says where they end."""
    if step is None:
        return levels.mean, levels.std
    mean, std = mean_and_std(step, 3 if len(levels.mean) == 1 else len(levels.mean))
    start, width = levels.window if step.max_pixel_value == UNSAID else (0, step.max_pixel_value)
    return start + mean * width, std * width


def _per_channel(values: Any) -> torch.Tensor:
    """Grey gets three, and so comes out as three channels."""
    values = np.broadcast_to(values, 3 if np.size(values) == 1 else np.size(values))
    return torch.tensor(values.tolist(), dtype=torch.float32).view(1, -1, 1, 1)
