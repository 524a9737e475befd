"""What a recipe's subclass of `kit.Task` may define. Anything else that would pass unnoticed is refused."""

import difflib
import inspect
import re
from typing import Any

from torch import nn

from kitlib.base.errors import UserError
from kitlib.tasks.contract import Task
from kitlib.tasks.own import public

METHODS = {
    "targets": ("table",),
    "losses": ("outputs", "targets"),
    "loss": ("outputs", "targets"),
    "predictions": ("outputs",),
    "metric": ("targets", "predictions"),
    "answers": ("predictions",),
}
VALUES = ("outputs", "higher_is_better")
_OTHER_WORDS = {"criterion": "losses", "score": "metric", "evaluate": "metric", "submission": "answers"}


def members(own: type[Task]) -> dict[str, Any]:
    """What the recipe's classes define."""
    classes = [kind for kind in reversed(own.__mro__) if kind not in public.Task.__mro__]
    return {name: value for kind in classes for name, value in vars(kind).items() if not name.startswith("__")}


def check(own: type[Task], text: str) -> None:
    """`text` is the recipe, which may call a method itself."""
    defined = members(own)
    functions = {name: value for name, value in defined.items() if inspect.isfunction(value)}
    used = {*re.findall(r"\.(\w+)", text), *(name for one in functions.values() for name in one.__code__.co_names)}
    for name, value in defined.items():
        if name in METHODS:
            _require_callable(own, name, value)
        elif name not in (*VALUES, *used) and not name.startswith("_") and (meant := _meant(name)):
            raise UserError(
                f"kitlib would never use {own.__name__}.{name}.\n"
                f"Name it {meant!r}, or begin its name with _ if it is a helper of your own."
            )
    try:
        inspect.signature(own).bind(None, None, None, None)
    except TypeError:
        raise _lost_arguments(own) from None


def check_made(own: type[Task], task: Task, built_in: Task) -> None:
    if not hasattr(task, "fitted"):
        raise _lost_arguments(own)
    defined = members(own)
    if taken := sorted(set(defined) & set(dir(built_in)) - {*METHODS, *VALUES}):
        raise UserError(
            f"{own.__name__}.{taken[0]} has a name that kitlib uses itself.\n"
            f"Rename it. What a task may define is: {', '.join((*METHODS, *VALUES))}."
        )
    for name, value in (defined | vars(task)).items():
        parameters = value.parameters() if isinstance(value, nn.Module) else [value]
        if any(isinstance(one, nn.Parameter) and one.requires_grad for one in parameters):
            raise UserError(
                f"{own.__name__}.{name} has weights, which a task neither trains nor saves.\n"
                "Make it a part of the model, and let the model return what the loss needs."
            )


def _meant(name: str) -> str | None:
    hooks = [*METHODS, *VALUES]
    if "loss" in name:
        return "losses"
    within = [hook for hook in hooks if hook.removesuffix("s") in name and hook != "loss"]
    return _OTHER_WORDS.get(name) or next(iter(within or difflib.get_close_matches(name, hooks, 1, 0.7)), None)


def _require_callable(own: type[Task], name: str, value: Any) -> None:
    fix = f"Write: def {name}(self, {', '.join(METHODS[name])}):"
    if not isinstance(value, staticmethod) and not callable(value):
        raise UserError(f"{own.__name__}.{name} is not a method.\n{fix}")
    signature = inspect.signature(getattr(object.__new__(own), name))
    for more in range(2 if name == "metric" else 1):  # a metric may ask for the table's rows
        try:
            signature.bind(*METHODS[name], *[None] * more)
            return
        except TypeError:
            continue
    raise UserError(f"{own.__name__}.{name} does not take what kitlib gives it.\n{fix}")


def _lost_arguments(own: type[Task]) -> UserError:
    return UserError(
        f"{own.__name__}.__init__ does not pass its arguments on.\n"
        "Write def __init__(self, *arguments), and begin it with super().__init__(*arguments)."
    )
