"""The settings of a run. Every field is also a command-line flag."""

import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from kitlib import metric_names
from kitlib.base import checks, spelling
from kitlib.base.checks import Location, Size
from kitlib.base.errors import UserError
from kitlib.data.schema import MASK_CLASSES, MISSING, RLE_ORDERS, TASKS
from kitlib.loading.limits import checked_size

METRICS = metric_names.spelled(metric_names.FAMILIES)
USUAL_LR = 2e-3  # what a recipe gets for an `lr` that was left out, until one is chosen for its model
# The settings that take False, and what that means.
SWITCHED_OFF = {"group": "split rows singly, although a column looks like a patient", "test": "make no submission"}
FOREMOST = (
    "data",
    "target",
    "group",
    "meta",
    "metric",
    "model",
    "size",
    "batch_size",
    "epochs",
    "lr",
    "folds",
    "hours",
)


def _setting(default: Any, kind: str | tuple[str, ...], text: str, *, free: bool = False, **bounds: float) -> Any:
    """`kind` names a check below or lists the choices. A `free` setting may change between sessions."""
    return dataclasses.field(default=default, metadata={"kind": kind, "help": text, "free": free, "bounds": bounds})


@spelling.suggesting
@dataclasses.dataclass(kw_only=True, slots=True)
class Config:
    """What to train on, how, and for how long in this session."""

    # The data. Paths are free to change because a run compares the data itself.
    data: Location | None = _setting(None, "path", "folder or file with the training data", free=True)
    labels: Any = _setting(None, "table", "table of labels: a CSV file, or a DataFrame in Python", free=True)
    images: Location | None = _setting(None, "path", "where the images are, if there are several places", free=True)
    id: str | None = _setting(None, "text", "column that names the image", free=True)
    target: str | Sequence[str] | None = _setting(None, "names", "column or columns to predict", free=True)
    task: str | None = _setting(None, TASKS, "kind of problem; worked out when left out", free=True)
    classes: Sequence[str | int] | None = _setting(
        None, "classes", "the classes in order: grades from low to high, and of two the positive one last", free=True
    )
    group: str | Sequence[Sequence[str]] | Literal[False] | None = _setting(
        None,
        "groups",
        "column, or lists of ids, whose rows share a fold; a patient column when left out; none if False",
    )
    meta: str | Sequence[str] | None = _setting(None, "names", "columns given to the model beside the image")
    external: Any = _setting(
        None, "paths", "more data, for the training folds only: paths, or DataFrames in Python", free=True
    )
    missing: str = _setting(
        "error",
        MISSING,
        "skip rows that lack a label or an image, or take absent run lengths as empty",
        free=True,
    )
    rle_order: str | None = _setting(None, RLE_ORDERS, "direction of run lengths; worked out when left out")
    mask_classes: str | None = _setting(None, MASK_CLASSES, "in mask files, each value is a class, or all are one")
    test: Location | Literal[False] | None = _setting(
        None, "path", "data to predict; found beside the data when left out; False makes no submission", free=True
    )
    sample: Location | None = _setting(None, "path", "sample submission whose form to follow", free=True)

    # The model and its training.
    model: str = _setting("tf_efficientnet_b0.aa_in1k", "text", "any timm model")
    pretrained: bool = _setting(True, "flag", "start from the model's pretrained weights")
    weights: Location | None = _setting(None, "path", "start from this weights file, or this run's folds", free=True)
    probe: bool = _setting(False, "flag", "freeze the backbone, embed each image once, and fit a head for each fold")
    size: Size = _setting(224, "size", "the model's input in pixels: a side, or height and width")
    channels: int | None = _setting(
        None, "int", "bands in the model's input; worked out from the data", free=True, low=1
    )
    slices: int | None = _setting(None, "int", "taken from each stack; worked out when left out", low=1, high=4096)
    batch_size: int = _setting(32, "int", "images in a batch, over all devices together", low=1)
    accumulate: int = _setting(1, "int", "batches in one optimizer step", low=1)
    epochs: int = _setting(10, "int", "passes over the data; 0 only builds the cache", free=True, low=0)
    budget_hours: float | None = _setting(
        None, "float", "in place of epochs: as many as let the whole run take this long; chosen once", low=1e-9
    )
    lr: float | None = _setting(
        None, "float", "peak learning rate; chosen for the model and the run when left out", low=1e-12
    )
    weight_decay: float = _setting(0.01, "float", "AdamW's weight decay", low=0)
    clip: float = _setting(1.0, "float", "largest gradient norm; 0 turns clipping off", low=0)
    label_smoothing: float = _setting(0.0, "float", "share of each label spread over all classes", low=0, high=1)
    mixup: float = _setting(0.0, "float", "mixup's alpha; 0 is off", low=0)
    cutmix: float = _setting(0.0, "float", "cutmix's alpha; 0 is off", low=0)
    ema: float = _setting(0.0, "float", "decay of a moving average of the weights; 0 is off", low=0, high=0.999999)
    balance: str = _setting("none", ("none", "weights", "sampling"), "how to make up for rare classes")
    freeze: float = _setting(0.0, "float", "share of the lower layers that is not trained", low=0, high=1)
    patience: int = _setting(0, "int", "end a fold after this many epochs without a better score; 0 is off", low=0)
    seed: int = _setting(0, "int", "seed of the folds, the order and every random draw", low=0, high=2**32 - 1)
    recipe: Location | None = _setting(None, "path", "Python file with your own model, augmentation or loop", free=True)
    extra: dict[str, Any] = _setting(None, "values", "settings of your own, by name, for the recipe to read")

    # Validation and prediction.
    folds: int = _setting(
        5, "int", "number of folds; 1 is a single split, 0 trains on all rows", free=True, low=0, high=100
    )
    only_folds: Sequence[int] | None = _setting(None, "ints", "train only these folds, counted from 0", free=True)
    fold_seed: int | None = _setting(
        None, "int", "seed of the folds; follows seed when left out", low=0, high=2**32 - 1
    )
    fold_column: str | None = _setting(None, "text", "column that already holds each row's fold")
    metric: str | None = _setting(None, "metric", f"the score; chosen for the task when left out: {METRICS}")
    average_by: str | None = _setting(None, "text", "average predictions over rows that share this column")
    tta: int = _setting(1, "int", "flipped views averaged for each test image", free=True, low=1, high=8)
    mask_size: Size | None = _setting(None, "size", "submitted masks in pixels; as the image when left out", free=True)

    # The run and this session.
    name: str | None = _setting(None, "text", "tells this experiment from others", free=True)
    out: Location | None = _setting(None, "path", "the run's folder", free=True)
    resume: str = _setting("auto", ("auto", "require", "never"), "whether to go on with an earlier run", free=True)
    if_changed: str = _setting(
        "refuse", ("refuse", "new_run"), "what to do if a finished run had other settings or another recipe", free=True
    )
    accept_edits: bool = _setting(False, "flag", "go on although the recipe was edited", free=True)
    hours: float = _setting(9.0, "float", "this session's time limit, from the kernel's start", free=True, low=1e-9)
    margin_minutes: float = _setting(10.0, "float", "minutes to stop early; at most a tenth of hours", free=True, low=0)
    save_minutes: float = _setting(5.0, "float", "minutes between checkpoints", free=True, low=0)
    session_steps: int | None = _setting(None, "int", "pause after this many optimizer steps", free=True, low=1)

    # The machine.
    device: str = _setting("auto", ("auto", "cpu", "cuda", "xla"), "where to train; xla is the TPU", free=True)
    processes: int | None = _setting(None, "int", "training processes; one per GPU when left out", free=True, low=1)
    precision: str = _setting("auto", ("auto", "fp32", "fp16", "bf16"), "type used by the forward pass", free=True)
    compile: bool = _setting(False, "flag", "use torch.compile", free=True)
    deterministic: bool = _setting(False, "flag", "on CUDA, give up some speed to repeat bit for bit", free=True)
    workers: int | None = _setting(None, "int", "loader workers; one per core when left out", free=True, low=0)
    cache: Location | None = _setting(None, "path", "folder for caches; beside the run when left out", free=True)
    cache_size: Size | None = _setting(None, "size", "stored images in pixels; follows size when left out", free=True)
    storage: str = _setting("auto", ("auto", "raw", "jpeg", "source"), "how the cache holds its images", free=True)
    memory_gb: float | None = _setting(None, "float", "memory for the cache; measured when left out", free=True, low=0)
    output_gb: float = _setting(20.0, "float", "what Kaggle keeps of a session's output", free=True, low=0)
    scratch_gb: float = _setting(55.0, "float", "what Kaggle allows in scratch space", free=True, low=0)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                setattr(self, field.name, _checked(field, value))
        self.extra = self.extra or {}
        checked_size("size", self.size)
        if self.name is not None and not re.fullmatch(r"\w[\w .+-]*", self.name):
            raise UserError(f"name={self.name!r} cannot name a folder.\nUse letters, digits, spaces and . _ + -")
        if self.folds == 0 and (self.patience or self.only_folds not in (None, (0,))):
            name = "patience" if self.patience else "only_folds"
            raise UserError(f"folds=0 trains one model on all rows, and validates none.\nLeave `{name}` out.")
        if self.folds and self.only_folds and not self.fold_column and max(self.only_folds) >= self.folds:
            raise UserError(f"only_folds={self.only_folds} with folds={self.folds}.\nUse 0 to {self.folds - 1}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if not (hasattr(self, "__dict__") or hasattr(Config, name)):  # a user's subclass may hold more
            raise spelling.unknown("kit.Config", name, self.__dataclass_fields__)
        object.__setattr__(self, name, value)


def _document() -> None:
    """Shift+Tab shows the signature first, so there too the foremost settings lead, each with its meaning."""
    fields, texts = Config.__dataclass_fields__, {}
    for name in dict.fromkeys([*FOREMOST, *fields]):
        kind, text = fields[name].metadata["kind"], fields[name].metadata["help"]
        texts[name] = f"{text} ({', '.join(kind)})" if isinstance(kind, tuple) else text
    lines = [f"{name}: {text}" for name, text in texts.items()]
    example = 'Example: config = kit.Config(data="images", model="resnet18", size=224, epochs=10, folds=1)'
    lines.insert(len(FOREMOST), f"\n{example}\n\nThe other settings:\n")
    Config.__doc__ = "\n".join([f"{Config.__doc__}\n", *lines])
    signature = inspect.signature(Config.__init__)
    itself = signature.parameters["self"]
    explained = [signature.parameters[name].replace(annotation=text) for name, text in texts.items()]
    Config.__init__.__signature__ = signature.replace(parameters=[itself, *explained])  # type: ignore[attr-defined]


_document()


def as_given(config: Config) -> dict[str, Any]:
    """Each setting's value. Unlike `dataclasses.asdict`, it copies no table."""
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


def seed_of_folds(config: Config) -> int:
    return config.seed if config.fold_seed is None else config.fold_seed


def changed(config: Config, **changes: Any) -> Config:
    """A validated copy with other values."""
    names = [field.name for field in dataclasses.fields(Config)]
    for name in changes.keys() - names:
        raise spelling.unknown("kit.Config", name, names)
    return dataclasses.replace(config, **changes)


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    kind = field.metadata["kind"]
    if value is False and field.name in SWITCHED_OFF:
        return value
    if isinstance(kind, tuple):
        return checks.choice(field.name, value, kind)
    return _CHECKS[kind](field.name, value, **field.metadata["bounds"])


def _groups(name: str, value: Any) -> str | tuple[tuple[str, ...], ...] | None:
    with checks.wanting(name, value, 'a column, or lists of ids, as in [["a1", "b7"], ["c2", "c9"]]'):
        if isinstance(value, str):
            return value
        if not all(isinstance(ids, (list, tuple)) for ids in value):
            raise TypeError
        return tuple(tuple(map(str, ids)) for ids in value if ids) or None


def _named_values(name: str, value: Any) -> dict[str, Any]:
    """As they come back from JSON, so that the first session sees what later ones do."""
    with checks.wanting(name, value, 'a dict of numbers, text, flags and lists of those, as in {"margin": 0.3}'):
        return json.loads(json.dumps(_plain(checks.only(dict, value)), allow_nan=False))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):  # JSON would turn other keys into text
        return {checks.only(str, key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


_CHECKS: dict[str, Callable[..., Any]] = {
    "text": checks.text,
    "flag": checks.flag,
    "int": checks.whole,
    "float": checks.number,
    "path": checks.path,
    "table": checks.table,
    "paths": checks.paths,
    "names": checks.columns,
    "classes": checks.classes,
    "groups": _groups,
    "ints": checks.wholes,
    "values": _named_values,
    "size": checks.size,
    "metric": metric_names.known,
}
