"""Calling a Competition's methods, so that what goes wrong in one names its place in the recipe."""

import difflib
import inspect
import linecache
import traceback
from typing import Any

from kitlib.base.errors import UserError, brief
from kitlib.competition.contract import HOOKS, Competition

RECIPE = "<recipe>"  # the file name that its code is compiled under


def defines(kind: type[Competition] | None, hook: str) -> bool:
    return kind is not None and getattr(kind, hook) is not getattr(Competition, hook)


def check(kind: type[Competition]) -> None:
    """Refuse a class with a method that would never be called, or could not be."""
    own = [name for name in dir(kind) if not name.startswith("_") and name not in HOOKS]
    called = {name for _, method in inspect.getmembers(kind, inspect.isfunction) for name in method.__code__.co_names}
    unused = [name for name in own if inspect.isfunction(getattr(kind, name)) and name not in called]
    absent = [hook for hook in HOOKS if not defines(kind, hook)]
    for name in unused:
        if meant := [hook for hook in absent if hook in name] or difflib.get_close_matches(name, absent, 1):
            raise UserError(
                f"kitlib would never call {kind.__name__}.{name}.\n"
                f"Name it {meant[0]!r}, or begin its name with _ if it is a helper of your own."
            )
    if len(absent) == len(HOOKS):
        raise UserError(f"{kind.__name__} changes nothing.\nGive it at least one of: {', '.join(HOOKS)}.")
    for hook in HOOKS:
        wanted = list(inspect.signature(getattr(Competition, hook)).parameters)
        try:
            inspect.signature(getattr(kind.__new__(kind), hook)).bind(*wanted[1:])
        except TypeError:
            raise UserError(
                f"{kind.__name__}.{hook} does not take what kitlib gives it.\nWrite: def {hook}({', '.join(wanted)}):"
            ) from None


def call(
    function: Any, *arguments: Any, name: str, on: str = "", hint: str = "", raised: type[UserError] = UserError
) -> Any:
    """The error is a line of cause and a line of advice, because those of many rows are listed together."""
    try:
        return function(*arguments)
    except Exception as error:
        cause, _, advice = str(error).strip().partition("\n")
        if not isinstance(error, UserError):
            cause, advice = f"{type(error).__name__}: {cause[:300]}", ""
        advice = advice or f"Mend that line. {hint or 'To try it in a cell: ' + _example(name)}"
        kind = UserError if isinstance(error, MemoryError) else raised  # no fault of the row's
        raise kind(f"{name} failed{on and ' on ' + on}{_place(error)}: {cause}\n{advice}") from error


def returned(name: str, value: Any, wanted: str, on: str = "") -> str:
    found = "None" if value is None else f"a {brief(type(value).__name__)}"
    return f"{name} returned {found}{on and ' for ' + on}.\nReturn {wanted}."


def _place(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == RECIPE]
    if not frames:
        return ""
    number = frames[-1].lineno or 0
    return f", at line {number} of the recipe, `{linecache.getline(RECIPE, number).strip()[:160]}`"


def _example(name: str) -> str:
    kind, _, method = name.partition(".")
    return f"data = {kind}(FOLDER)" + {
        "load": '; data.load(data.table("train").iloc[0], "train")',
        "mask": '; data.mask(data.table("train").iloc[0])',
    }.get(method, f"; data.{method}" if method else "")
