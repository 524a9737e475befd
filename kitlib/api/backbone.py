"""`kit.backbone`: a model with its pretrained weights, found on this host."""

from typing import Any

from torch import nn

from kitlib.api import hosting
from kitlib.config import Config
from kitlib.models import backbones


def backbone(config: Config, outputs: int, *, meta: int = 0, **timm_arguments: Any) -> nn.Module:
    """The timm model that `config` names, with `outputs` outputs. Further arguments go to timm.create_model.

    It takes `config.channels` channels. With `config.slices` it encodes each slice of a stack and pools them.
    With `meta` features it is called as model(images, meta).
    Example: kit.backbone(config, task.outputs, drop_rate=0.2).
    """
    return backbones.backbone(config, outputs, hosting.current(), meta, timm_arguments)
