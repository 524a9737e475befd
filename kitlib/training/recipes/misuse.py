"""Python's own errors, put into words, where the user's code has called kitlib in a way that cannot work."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import kitlib
from kitlib import spelling

KEYWORD = re.compile(r"([\w.]+?)(?:\.__init__)?\(\) got (?:an unexpected|multiple values for) keyword argument '(\w+)'")


def wrong_name(error: Exception, frame: FrameType) -> str | None:
    """For an attribute or an argument that something of kitlib's does not have. `frame` is the one that raised."""
    if isinstance(error, AttributeError) and error.name:
        owner = error.obj if inspect.ismodule(error.obj) or inspect.isclass(error.obj) else type(error.obj)
        if _is_own(owner):
            known = getattr(owner, "__all__", dir(error.obj))
            return str(spelling.unknown(owner.__name__, error.name, known, "attribute"))
    found = KEYWORD.match(str(error)) if isinstance(error, TypeError) else None
    if found and (function := _own_function(found[1], frame)):
        names = [name for name in inspect.signature(function).parameters if name != "self"]
        settings = [field.name for field in dataclasses.fields(kitlib.Config)]
        setting = spelling.closest(found[2], settings)
        if setting and "config" in names and not spelling.closest(found[2], names):
            return f"{found[1]} has no argument {found[2]!r}.\nSet it in the settings: kit.Config({setting}=...)."
        return str(spelling.unknown(found[1], found[2], names, "argument"))
    return None


def wrong_argument(error: Exception, called: FrameType) -> str | None:
    """For a call that failed further inside, having been given the wrong kind of thing. `called` is its frame."""
    name = called.f_code.co_qualname.removesuffix(".__init__")
    function, keyword = _own_function(name, called), KEYWORD.match(str(error))
    for parameter in inspect.signature(function).parameters.values() if function else ():
        if parameter.name not in called.f_locals:
            continue
        value, wanted = called.f_locals[parameter.name], parameter.annotation
        if parameter.kind == parameter.VAR_KEYWORD and keyword and keyword[2] in value:
            return f"{name} passes {keyword[2]!r} on, and it cannot be used: {error}.\nLeave it out, or mend its name."
        # For these classes nothing else can stand in, as a name can for a run or an int for a float.
        exact = isinstance(wanted, type) and wanted.__module__.startswith(("torch", "kitlib.config"))
        if exact and not isinstance(value, wanted):
            given = "None" if value is None else f"a {type(value).__name__}"
            return (
                f"{name} got {given} as `{parameter.name}`.\nGive it a {wanted.__name__}; Shift+Tab shows an example."
            )
    return None


def _own_function(qualified: str, frame: FrameType) -> Callable[..., Any] | None:
    """Python names the function, but not its module. One of that name which the user defined is not kitlib's."""
    first, *rest = qualified.split(".")
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("kitlib.")]
    for names in (frame.f_locals, frame.f_globals, *modules):
        if callable(found := names.get(first)):
            return (getattr(found, rest[0], None) if rest else found) if _is_own(found) else None
    return None


def _is_own(thing: object) -> bool:
    return getattr(inspect.getmodule(thing), "__name__", "").startswith("kitlib.")
