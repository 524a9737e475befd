"""How much of an error to show. Of a user's mistake, only what the user wrote; of kitlib's own fault, everything."""

import itertools
import os
import traceback

import kitlib
from kitlib import spelling
from kitlib.base.errors import UserError
from kitlib.training.recipes import misuse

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
    message = _blame(error, frames)
    return message and "\n".join([*_places(frames), message])


def _blame(error: Exception, frames: traceback.StackSummary) -> str | None:
    """What to say if the mistake is the user's. That depends on whose code ran last, other libraries aside."""
    running = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    as_it_is = "".join(traceback.format_exception_only(error)).rstrip()
    # kitlib's `__getattr__` methods only pass a name on.
    inside = [_in_kitlib(frame) and frame.name != "__getattr__" for frame in frames]
    last = max((at for at, frame in enumerate(frames) if inside[at] or _in_recipe(frame)), default=None)
    if last is None:
        return misuse.wrong_name(error, running[-1])
    if _in_recipe(frames[last]):
        return misuse.wrong_name(error, running[-1]) or as_it_is
    # Where kitlib calls the user's `augment` or `preprocess`, which may be a library's, it adds a note that says so.
    if hasattr(error, "__notes__") and not inside[-1]:
        return as_it_is
    callers = [at for at, frame in enumerate(frames[:last]) if not (_in_kitlib(frame) or _in_library(frame))]
    return misuse.wrong_argument(error, running[callers[-1] + 1]) if callers else None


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
