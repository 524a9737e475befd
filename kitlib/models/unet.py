"""A small U-Net decoder over any timm encoder, at any input size."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTHS = (16, 32, 64, 128)  # of the decoder's stages, from the finest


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
