"""The learning rate of a run that was given none. docs/accuracy.md has the measurements behind these numbers."""

from typing import NamedTuple

from torch import nn

from kitlib.config import USUAL_LR, Config
from kitlib.models.weights import body, timm_parts


class Family(NamedTuple):
    name: str
    rate: float  # for STEPS steps of BATCH images


RESNETS = Family("a ResNet or its like", 1.6e-3)
MOBILE = Family("an EfficientNet, a MobileNet or their like", 1.1e-3)
CONVNEXTS = Family("a ConvNeXt", 3e-4)
TRANSFORMERS = Family("a transformer or its like", 1.2e-4)
DINO = Family("a DINO", 1.2e-5)  # it loses what it knows at rates that other transformers are given
STEPS, BATCH = 100, 16
# Beyond these the rate stays as it is, so that it never lies far from one that was measured.
FEWEST_STEPS, MOST_STEPS, LARGEST_BATCH = 10, 3000, 256


def family_of(model: nn.Module) -> Family | None:
    """Told from the model itself, not from the `model` setting, since a recipe may build any."""
    parts = timm_parts(model)
    layers = [layer for part in parts or [model] for layer in part.modules()]
    kinds = [type(layer).__name__.lower() for layer in layers]
    batch_norms = sum(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers)
    if sum("layernorm" in kind or "rmsnorm" in kind for kind in kinds) > batch_norms:
        names = kinds + [part.pretrained_cfg.get("architecture", "") for part in parts]
        if any("dinov" in name for name in names):
            return DINO
        return CONVNEXTS if any("convnext" in name for name in names) else TRANSFORMERS
    if batch_norms:
        depthwise = any(isinstance(layer, nn.Conv2d) and 1 < layer.groups == layer.in_channels for layer in layers)
        return MOBILE if depthwise else RESNETS
    return None


def has_learned(model: nn.Module) -> bool:
    """A new norm layer scales all channels alike, and a trained one does not."""
    scales = (getattr(layer, "weight", None) for layer in body(model))
    return any(isinstance(scale, nn.Parameter) and scale.ndim == 1 and scale.min() < scale.max() for scale in scales)


def choose(model: nn.Module, config: Config, steps: int) -> tuple[float, str]:
    """The peak rate for a fold of `steps` optimizer steps, and why. `model` is as the recipe's build_model left it."""
    family, batch = family_of(model), config.batch_size * config.accumulate
    if config.freeze == 1:
        return USUAL_LR, "only new layers are trained"
    if family is None:
        return USUAL_LR, "the model is of no family that kitlib knows"
    if not (config.weights or has_learned(model)):
        return USUAL_LR, "the model starts from scratch"
    # A longer run has time for smaller moves, and a larger batch has a steadier gradient.
    length = min(max(steps, FEWEST_STEPS), MOST_STEPS) / STEPS
    rate = family.rate * (min(batch, LARGEST_BATCH) / BATCH / length) ** (1 / 3)
    why = f"the model is {family.name}, pretrained, and takes {steps:,} steps of {batch} images"
    return float(f"{min(rate, USUAL_LR):.1e}"), why
