"""Settings that were given, and that the recipe did not read while it ran."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from kitlib.base.report import warn
from kitlib.config import Config, as_given
from kitlib.loading.loader import Batch

# The settings that act only through the recipe, and how it lets them.
THROUGH_THE_RECIPE = {
    "lr": "give the optimizer lr=fold.config.lr",
    "weight_decay": "give the optimizer weight_decay=fold.config.weight_decay",
    "mixup": "add batch = kit.mix(batch, fold.task, mixup=fold.config.mixup)",
    "cutmix": "add batch = kit.mix(batch, fold.task, cutmix=fold.config.cutmix)",
    "ema": "make a kit.EMA(model, fold.config.ema), and use it as the default fit does",
    "freeze": "call kit.freeze(model, fold.config.freeze) before fold.place",
    "model": "let build_model return kit.backbone(config, task.outputs)",
    "meta": "let forward pass batch.meta to the model",
    "label_smoothing": "use fold.task.loss",
    "balance": "use fold.task.loss",
    "accumulate": "step with fold.step(loss, optimizer)",
    "clip": "step with fold.step(loss, optimizer)",
    "patience": "call fold.validate(model) in each epoch",
}


class _NotesReads:
    """Adds the name of each attribute that is read to the set `_read`, once it has one."""

    def __getattribute__(self, name: str) -> Any:
        read = object.__getattribute__(self, "__dict__").get("_read")
        if read is not None:
            read.add(name)
        return super().__getattribute__(name)


class FoldConfig(_NotesReads, Config):
    """The settings, as a recipe gets them."""


class FoldBatch(_NotesReads, Batch):
    """A validation batch, as the recipe's `forward` gets it."""


class _Extra(dict[str, Any]):
    """`config.extra`, which notes the keys that are asked for. Going through it asks for all."""

    def __init__(self, *values: Any) -> None:
        super().__init__(*values)
        self.unread = set(super().keys())

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401  (this is `get`)

    def __iter__(self) -> Iterator[str]:
        self.unread.clear()
        return super().__iter__()

    def items(self) -> Any:
        self.unread.clear()
        return super().items()

    def values(self) -> Any:
        self.unread.clear()
        return super().values()


class Reads:
    """Hands a recipe its settings. The fold adds to `names` those that its own methods apply."""

    def __init__(self, config: Config) -> None:
        self.names: set[str] = set()
        self._extra = _Extra(config.extra)
        self.config = FoldConfig(**{field.name: getattr(config, field.name) for field in dataclasses.fields(Config)})
        self.config.extra = self._extra
        vars(self.config)["_read"] = self.names

    def batch(self, batch: Batch) -> Batch:
        watched = FoldBatch(**vars(batch))
        vars(watched)["_read"] = self.names
        return watched

    def warn_of_unread(self, given: Config, unless: Collection[str] = ()) -> None:
        """`given` are the settings as the user gave them."""
        usual, values = as_given(Config()), as_given(given)
        harmless = {"balance": "sampling", "clip": 0}  # the loader samples by itself, and 0 asks for nothing
        for name, fix in THROUGH_THE_RECIPE.items():
            if name not in self.names and name not in unless and values[name] not in (usual[name], harmless.get(name)):
                _warn(f"{name}={values[name]!r}", fix)
        for key in sorted(self._extra.unread):
            _warn(f"extra[{key!r}]", f"read it as fold.config.extra[{key!r}]")


def _warn(setting: str, fix: str) -> None:
    warn(f"{setting} has no effect so far: the recipe has not read it.\nIn the recipe, {fix}. Or leave it out.")
