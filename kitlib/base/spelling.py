"""What a user meant by a name that does not exist."""

import difflib
import functools
import inspect
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from kitlib.base.errors import UserError

T = TypeVar("T")

# What other libraries and public notebooks call these, where the spelling alone would not tell.
OTHER_NAMES = {
    "lr": "learning_rate learn_rate rate init_lr base_lr peak_lr",
    "size": "img_size image_size input_size imgsz resolution resize height width",
    "batch_size": "bs train_bs",
    "accumulate": "grad_accum gradient_accumulation_steps accumulate_grad_batches accumulation_steps",
    "weight_decay": "wd l2",
    "clip": "grad_norm gradient_clip_val",
    "model": "arch architecture backbone encoder net",
    "target": "label label_col label_column y",
    "data": "path root dataset folder directory",
    "out": "output output_dir save_dir",
    "folds": "splits kfold cv k",
    "only_folds": "trn_fold selected_folds",
    "seed": "random_state",
    "patience": "early_stopping early_stop",
    "precision": "amp fp16 mixed_precision",
    "device": "accelerator gpu gpus tpu cuda",
    "hours": "time time_limit timeout",
    "metric": "scoring",
    "balance": "class_weight class_weights oversample",
    "weights": "checkpoint ckpt",
    "rotate": "degrees angle rotation",
    "hflip": "flip fliplr mirror horizontal_flip flip_horizontal",
    "vflip": "flipud vertical_flip flip_vertical",
    "scale": "zoom crop",
    "shift": "translate translation",
    "distort": "distortion elastic grid_distortion",
    "cutout": "erase erasing random_erasing coarse_dropout",
}


def closest(name: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `name` most likely stands for."""
    by_lower = {word.lower(): word for word in known}
    bare = re.sub(r"^(num|n|nb|max|use)_|_(range|limit|prob|p)$", "", name.lower())
    translated = [own for own, others in OTHER_NAMES.items() if bare in others.split()]
    similar = difflib.get_close_matches(bare, by_lower, 1, cutoff=0.75)
    contained = [word for word in bare.split("_") if word in by_lower]  # as in model_name
    begun = [word for word in by_lower if len(bare) > 2 and word.startswith(bare)]
    candidates = [bare, *translated, *similar, *contained, *begun]
    return next((by_lower[word] for word in candidates if word in by_lower), None)


def unknown(owner: str, name: str, known: Iterable[str], kind: str = "setting") -> UserError:
    known = [word for word in known if not word.startswith("_")]
    meant = closest(name, known)
    advice = f"Did you mean {meant!r}?" if meant else f"It has: {', '.join(known) or 'none'}."
    return UserError(f"{owner} has no {kind} {name!r}.\n{advice}")


def suggesting(settings: type[T]) -> type[T]:
    """Make a class that takes only named arguments answer a wrong name with the right one."""
    original, owner = settings.__init__, f"kit.{settings.__name__}"
    names = list(inspect.signature(settings).parameters)

    @functools.wraps(original)
    def checked(self: T, *unnamed: Any, **values: Any) -> None:
        if unnamed:
            raise UserError(f"{owner} takes its settings by name.\nWrite them as in {owner}({names[0]}=...).")
        for name in values:
            if name not in names:
                raise unknown(owner, name, names)
        original(self, **values)

    settings.__init__ = checked  # type: ignore[assignment, method-assign]
    return settings
