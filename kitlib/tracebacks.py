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
from typing import Any

import kitlib
from kitlib.base import spelling
from kitlib.base.errors import UserError

RECIPE, DEFAULT_RECIPE = "<recipe>", "<default recipe>"  # the file names that their code is compiled under
INTERRUPTED = "Interrupted. What was saved is kept: run the same again to go on from there."
PACKAGE = kitlib.__path__[0] + os.sep
KEYWORD = re.compile(r"([\w.]+?)(?:\.__init__)?\(\) got (?:an unexpected|multiple values for) keyword argument '(\w+)'")


def describe(error: BaseException) -> str:
    return short_form(error) or "".join(traceback.format_exception(error))


def short_form(error: BaseException) -> str | None:
    """None for an error that needs its traceback: a fault of kitlib, or one that has nothing to do with it."""
    if isinstance(error, UserError):
        return "\n".join([str(error), *getattr(error, "__notes__", [])])
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, KeyboardInterrupt) and any(map(_in_kitlib, frames)):
        return "\n".join([*_places(frames)[-1:], INTERRUPTED])
    if not frames or not isinstance(error, Exception):
        return None
    if frames[-1].filename == kitlib.__file__ and isinstance(error, AttributeError):
        return str(spelling.unknown("kitlib", str(error.name), kitlib.__all__, "name"))
    message = _blame(error, frames)
    return message and "\n".join([*_places(frames), message])


def _blame(error: Exception, frames: traceback.StackSummary) -> str | None:
    """What to say if the mistake is the user's. That depends on whose code ran last, other libraries aside."""
    running = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    as_it_is = "".join(traceback.format_exception_only(error)).rstrip()
    # kitlib's `__getattr__` and `__getattribute__` methods only pass a name on.
    inside = [_in_kitlib(frame) and not frame.name.startswith("__getattr") for frame in frames]
    last = max((at for at, frame in enumerate(frames) if inside[at] or _in_recipe(frame)), default=None)
    if last is None:
        return _wrong_name(error, running[-1])
    if _in_recipe(frames[last]):
        return _wrong_name(error, running[-1]) or as_it_is
    # Where kitlib calls the user's `augment` or `preprocess`, which may be a library's, it adds a note that says so.
    if hasattr(error, "__notes__") and not inside[-1]:
        return as_it_is
    callers = [at for at, frame in enumerate(frames[:last]) if not (_in_kitlib(frame) or _in_library(frame))]
    return _wrong_argument(error, running[callers[-1] + 1]) if callers else None


def in_the_recipe(error: BaseException) -> str:
    """The line of the recipe at which this was raised, or nothing."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _in_recipe(frame)]
    return _place(frames[-1]) if frames else ""


def _in_recipe(frame: traceback.FrameSummary) -> bool:
    return frame.filename in (RECIPE, DEFAULT_RECIPE)


def _in_kitlib(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(PACKAGE)


def _places(frames: list[traceback.FrameSummary]) -> list[str]:
    """The recipe's lines, and those of other code of the user's that was called from there or from kitlib."""
    below = itertools.dropwhile(lambda frame: not (_in_recipe(frame) or _in_kitlib(frame)), frames)
    own = [frame for frame in below if not (_in_library(frame) or _in_kitlib(frame))]
    return list(dict.fromkeys(map(_place, own)))  # each once, in a recursion


def _in_library(frame: traceback.FrameSummary) -> bool:
    return "-packages" in frame.filename or frame.filename.startswith((os.path.dirname(os.__file__), "<frozen"))


def _place(frame: traceback.FrameSummary) -> str:
    names = {RECIPE: "The recipe", DEFAULT_RECIPE: "The default recipe"}
    within = "" if frame.name == "<module>" else f", in {frame.name}"
    return f"{names.get(frame.filename, frame.filename)}, line {frame.lineno}{within}:\n    {frame.line}"


def _wrong_name(error: Exception, frame: FrameType) -> str | None:
    """For an attribute or an argument that something of kitlib's does not have. `frame` is the one that raised."""
    if isinstance(error, AttributeError) and error.name:
        owner = error.obj if inspect.ismodule(error.obj) or inspect.isclass(error.obj) else type(error.obj)
        if _is_own(owner):
            known = getattr(owner, "__all__", dir(error.obj))
            return str(spelling.unknown(owner.__name__, error.name, known, "attribute"))
    found = KEYWORD.match(str(error)) if isinstance(error, TypeError) else None
    function = _own_function(found[1], frame) if found else None
    if found and function:
        names = [name for name in inspect.signature(function).parameters if name != "self"]
        settings = [field.name for field in dataclasses.fields(kitlib.Config)]
        setting = spelling.closest(found[2], settings)
        if setting and "config" in names and not spelling.closest(found[2], names):
            return f"{found[1]} has no argument {found[2]!r}.\nSet it in the settings: kit.Config({setting}=...)."
        return str(spelling.unknown(found[1], found[2], names, "argument"))
    return None


def _wrong_argument(error: Exception, called: FrameType) -> str | None:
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
        found = names.get(first)
        if callable(found):
            return (getattr(found, rest[0], None) if rest else found) if _is_own(found) else None
    return None


def _is_own(thing: object) -> bool:
    return getattr(inspect.getmodule(thing), "__name__", "").startswith("kitlib.")
