"""How much of an error to show. Of a user's mistake, only what the user wrote; of kitlib's own fault, everything."""

import dataclasses
import inspect
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable
from types import FrameType

import kitlib
from kitlib import spelling
from kitlib.base.errors import UserError

RECIPE, DEFAULT_RECIPE = "<recipe>", "<default recipe>"  # the file names that their code is compiled under
PACKAGE = kitlib.__path__[0] + os.sep


def describe(error: BaseException) -> str:
    return short_form(error) or "".join(traceback.format_exception(error))


def short_form(error: BaseException) -> str | None:
    """None for an error that needs its traceback: a fault of kitlib, or one that has nothing to do with it."""
    if isinstance(error, UserError):
        return "\n".join([str(error), *getattr(error, "__notes__", [])])
    frames = traceback.extract_tb(error.__traceback__)
    if not frames or not isinstance(error, Exception):
        return None
    if frames[-1].filename == kitlib.__file__ and isinstance(error, AttributeError):
        return str(spelling.unknown("kitlib", str(error.name), kitlib.__all__, "name"))
    involved = [frame for frame in frames if _in_recipe(frame) or _in_kitlib(frame)]
    if not involved:
        return _wrong_name(error)
    blamed = [frame for frame in involved if frame.name != "__getattr__"][-1:]  # that one only passes a name on
    # Where kitlib calls the user's `augment` or `preprocess`, which may be a library's, it adds a note that says so.
    if not any(map(_in_recipe, blamed)) and (_in_kitlib(frames[-1]) or not hasattr(error, "__notes__")):
        return None
    message = _wrong_name(error) or "".join(traceback.format_exception_only(error)).rstrip()
    return "\n".join([*_places(frames), message])


def in_the_recipe(error: BaseException) -> str:
    """The line of the recipe at which this was raised, or nothing."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _in_recipe(frame)]
    return _place(frames[-1]) if frames else ""


def _in_recipe(frame: traceback.FrameSummary) -> bool:
    return frame.filename in (RECIPE, DEFAULT_RECIPE)


def _in_kitlib(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(PACKAGE)


def _places(frames: list[traceback.FrameSummary]) -> list[str]:
    """The recipe's lines, and those of the user's other files that it called."""
    below = itertools.dropwhile(lambda frame: not _in_recipe(frame), frames)
    own = [frame for frame in below if not (_in_library(frame) or _in_kitlib(frame))]
    return list(dict.fromkeys(map(_place, own)))  # each once, in a recursion


def _in_library(frame: traceback.FrameSummary) -> bool:
    return "-packages" in frame.filename or frame.filename.startswith((os.path.dirname(os.__file__), "<frozen"))


def _place(frame: traceback.FrameSummary) -> str:
    names = {RECIPE: "The recipe", DEFAULT_RECIPE: "The default recipe"}
    within = "" if frame.name == "<module>" else f", in {frame.name}"
    return f"{names.get(frame.filename, frame.filename)}, line {frame.lineno}{within}:\n    {frame.line}"


def _wrong_name(error: Exception) -> str | None:
    """Python's complaint about an attribute or an argument of something of kitlib's, with the name that was meant."""
    if isinstance(error, AttributeError) and error.name:
        owner = error.obj if inspect.ismodule(error.obj) or inspect.isclass(error.obj) else type(error.obj)
        if getattr(owner, "__module__", owner.__name__).startswith("kitlib."):
            return str(spelling.unknown(owner.__name__, error.name, dir(error.obj), "attribute"))
    found = re.match(r"([\w.]+?)(?:\.__init__)?\(\) got an unexpected keyword argument '(\w+)'", str(error))
    if isinstance(error, TypeError) and found and (function := _own_function(found[1], _last_frame(error))):
        names = [name for name in inspect.signature(function).parameters if name != "self"]
        settings = [field.name for field in dataclasses.fields(kitlib.Config)]
        if "config" in names and (setting := spelling.closest(found[2], settings)):
            return f"{found[1]} has no argument {found[2]!r}.\nSet it in the settings: kit.Config({setting}=...)."
        return str(spelling.unknown(found[1], found[2], names, "argument"))
    return None


def _last_frame(error: Exception) -> FrameType:
    return list(traceback.walk_tb(error.__traceback__))[-1][0]


def _own_function(qualified: str, caller: FrameType) -> Callable[..., object] | None:
    """Python names the function, but not its module. One of that name which the user defined is not kitlib's."""
    first, *rest = qualified.split(".")
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("kitlib.")]
    for names in (caller.f_locals, caller.f_globals, *modules):
        if callable(found := names.get(first)):
            own = getattr(found, "__module__", "").startswith("kitlib.")
            return (getattr(found, rest[0], None) if rest else found) if own else None
    return None
