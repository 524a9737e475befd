"""Fast image loading and training that goes on across sessions. These names are the whole public interface."""

import importlib
import os
import sys
from typing import Any

__version__ = "0.3.0"

# Loaded on first use, so that `import kitlib` does not wait for torch.
_PUBLIC = {
    "Config": "config",
    "UserError": "base.errors",
    "Competition": "data.competition",
    "Task": "tasks.task",
    "read": "data.reader",
    "prepare": "loading.prepare",
    "Loader": "loading.loader",
    "Augment": "loading.augment",
    "backbone": "models.backbones",
    "freeze": "models.optim",
    "adapt_batchnorm": "models.optim",
    "adamw": "models.optim",
    "cosine": "models.optim",
    "mix": "models.optim",
    "EMA": "models.optim",
    "Session": "session.session",
    "cached": "loading.cached",
    "inspect": "api.train",
    "train": "api.train",
    "resume": "api.train",
    "sweep": "api.sweep",
    "embed": "api.embed",
    "predict": "api.inference",
    "Predictor": "api.inference",
    "add_run": "api.add_run",
    "blend": "api.inference",
    "compare": "api.inference",
    "find_run": "api.places",
    "doctor": "api.doctor",
    "plots": "plots",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"kitlib has no {name!r}. It has: {', '.join(__all__)}")
    module = importlib.import_module(f"kitlib.{_PUBLIC[name]}")
    return module if name == "plots" else getattr(module, name)


def __dir__() -> list[str]:
    return __all__


os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # importing albumentations would otherwise call the network
if "IPython" in sys.modules:
    importlib.import_module("kitlib.api.kernel").install()
