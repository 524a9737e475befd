"""`kit.backbone`: a model with its pretrained weights, found on this host."""

from typing import Any

from torch import nn

from kitlib.config import Config
from kitlib.host.current import current_host
from kitlib.models import backbones


def backbone(config: Config, outputs: int, *, meta: int = 0, **timm_arguments: Any) -> nn.Module:
    """The timm model that `config` names, with its pretrained weights and a new last layer.

    config: the settings. It takes `config.channels` channels, and with `config.slices` pools a stack's slices.
    outputs: how many numbers the model gives for each image; usually `task.outputs`.
    meta: how many features come beside each image; usually `task.meta_features`. With any, call model(images, meta).
    timm_arguments: go to timm.create_model.

    Example: model = kit.backbone(config, task.outputs, drop_rate=0.2)
    """
    return backbones.backbone(config, outputs, current_host(), meta, timm_arguments)
