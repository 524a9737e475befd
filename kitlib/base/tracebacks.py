"""How much of an error to show. Of a user's mistake, only what the user wrote; of kitlib's own fault, everything."""

import inspect
import itertools
import traceback
from traceback import FrameSummary

from kitlib.base import spelling
from kitlib.base.errors import Failed, UserError
from kitlib.base.files import PACKAGE, is_users_file

RECIPE, DEFAULT_RECIPE = "<recipe>", "<default recipe>"  # the file names that their code is compiled under
INTERRUPTED = "Interrupted. What was saved is kept: run the same again to go on from there."


def describe(error: BaseException) -> str:
    return short_form(error) or "".join(traceback.format_exception(error))


def short_form(error: BaseException) -> str | None:
    """None for an error that needs its traceback: a fault of kitlib, or one that has nothing to do with it."""
    if isinstance(error, (UserError, Failed)):  # a child process has put its own error into words already
        return "\n".join([str(error), *getattr(error, "__notes__", [])])
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, KeyboardInterrupt) and any(map(_in_kitlib, frames)):
        return "\n".join([*_places(frames)[-1:], INTERRUPTED])
    if not isinstance(error, Exception):
        return None
    message = _users_mistake(error, frames)
    if message is None:
        return None
    return "\n".join([*_places(frames), message])


def in_the_recipe(error: BaseException) -> str:
    """The line of the recipe at which this was raised, or nothing."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _in_recipe(frame)]
    return _place(frames[-1]) if frames else ""


def _users_mistake(error: Exception, frames: list[FrameSummary]) -> str | None:
    """What to say if the mistake is the user's. That depends on whose code ran last, other libraries aside."""
    # kitlib's `__getattr__` and `__getattribute__` methods only pass a name on.
    frames = [frame for frame in frames if not (_in_kitlib(frame) and frame.name.startswith("__getattr"))]
    ours = [frame for frame in frames if _in_kitlib(frame) or _in_recipe(frame)]
    as_python_says = "".join(traceback.format_exception_only(error)).rstrip()
    if not ours:
        return _wrong_attribute(error)
    if _in_recipe(ours[-1]):
        return _wrong_attribute(error) or as_python_says
    # Where kitlib calls the user's `augment` or `preprocess`, which may be a library's, it adds a note that says so.
    if hasattr(error, "__notes__") and not _in_kitlib(frames[-1]):
        return as_python_says
    return None


def _wrong_attribute(error: Exception) -> str | None:
    """For a name that one of kitlib's modules or objects does not have."""
    if not (isinstance(error, AttributeError) and error.name):
        return None
    owner = error.obj if inspect.ismodule(error.obj) or inspect.isclass(error.obj) else type(error.obj)
    module = inspect.getmodule(owner)
    if module is None or module.__name__.partition(".")[0] != "kitlib":
        return None
    known = getattr(owner, "__all__", dir(error.obj))
    return str(spelling.unknown(owner.__name__, error.name, known, "attribute"))


def _places(frames: list[FrameSummary]) -> list[str]:
    """The recipe's lines, and those of other code of the user's that was called from there or from kitlib."""
    below = itertools.dropwhile(lambda frame: not (_in_recipe(frame) or _in_kitlib(frame)), frames)
    own = [frame for frame in below if is_users_file(frame.filename)]
    return list(dict.fromkeys(map(_place, own)))  # each once, in a recursion


def _place(frame: FrameSummary) -> str:
    names = {RECIPE: "The recipe", DEFAULT_RECIPE: "The default recipe"}
    within = "" if frame.name == "<module>" else f", in {frame.name}"
    return f"{names.get(frame.filename, frame.filename)}, line {frame.lineno}{within}:\n    {frame.line}"


def _in_recipe(frame: FrameSummary) -> bool:
    return frame.filename in (RECIPE, DEFAULT_RECIPE)


def _in_kitlib(frame: FrameSummary) -> bool:
    return frame.filename.startswith(PACKAGE)
