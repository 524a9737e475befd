"""What importing kitlib adds to a notebook's kernel: the %%recipe cell, and short forms of a user's errors."""

import ast
import contextlib
import hashlib
import inspect
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import kitlib
from kitlib.base import tracebacks
from kitlib.base.checks import Location
from kitlib.base.report import say, warn
from kitlib.host.cells import current_shell
from kitlib.runs.source import difference
from kitlib.training import recipe

MAGIC = re.compile(r"\s*%%recipe\b(?!\?)")
SHOWN = "KITLIB_SHOWN"  # in the environment, which a process that trains for this notebook inherits

_exported: dict[str, Any] = {}  # what %%recipe cells have put among the notebook's names


def install() -> None:
    shell = current_shell()
    if shell is None or _magic_first in shell.input_transformers_cleanup:
        return
    warnings.filterwarnings("ignore", "IProgress not found")  # timm's imports want a widget that nothing here uses
    shell.input_transformers_cleanup.insert(0, _magic_first)
    shell.register_magic_function(_run_recipe_cell, "cell", "recipe")
    _shorten_errors(shell)
    _take_up_an_earlier_cell(shell)


def _run_recipe_cell(line: str, cell: str) -> None:
    """Check this cell, and make it the recipe of the next kit.train."""
    recipe.set_cell(cell)  # first, so that a cell that fails is not quietly replaced by an older one
    names = recipe.Recipe(cell).names
    public = {name: value for name, value in names.items() if not name.startswith("_")}
    _exported.update(public)
    current_shell().user_ns.update(public)


def _magic_first(lines: list[str]) -> list[str]:
    """IPython sees %%recipe only in a cell's first line. A comment stays in its place, so no line's number changes."""
    at = next((at for at, line in enumerate(lines) if MAGIC.match(line)), None)
    if at is None:
        return lines
    try:
        ast.parse("".join(lines[:at]))
    except SyntaxError:  # the word stands inside a string, or in another magic's cell
        return lines
    return ["%%recipe\n", *lines[:at], "# %%recipe\n", *lines[at + 1 :]]


def _take_up_an_earlier_cell(shell: Any) -> None:
    """Before kitlib was imported, IPython could only refuse a %%recipe cell."""
    for source in reversed(shell.history_manager.input_hist_raw):
        lines = source.splitlines(keepends=True)
        moved = _magic_first(lines)
        if moved is not lines:
            recipe.set_cell("".join(moved[1:]))
            say("The %%recipe cell was run before kitlib was imported. It is the recipe now.")
            return


def _shorten_errors(shell: Any) -> None:
    """Every way of showing an error leads through `showtraceback`, also that of %%time."""
    usual = shell.showtraceback

    def show(*arguments: Any, **options: Any) -> None:
        error: Any = sys.exception()  # there is none under %tb, which so shows the whole traceback
        text = error and tracebacks.short_form(error)
        if not text:
            return usual(*arguments, **options)
        error._render_traceback_ = text.splitlines
        try:
            return usual(*arguments, **options)
        finally:
            del error._render_traceback_

    shell.showtraceback = show


def say_and_remember(summary: str) -> None:
    """In a notebook, the training cell does not repeat what the cell with kit.inspect shows."""
    say(summary)
    if current_shell() is not None:
        os.environ[SHOWN] = hashlib.sha256(summary.encode()).hexdigest()


def say_unless_shown(summary: str) -> None:
    if os.environ.get(SHOWN) != hashlib.sha256(summary.encode()).hexdigest():
        say(summary)


@contextlib.contextmanager
def shown_once(summary: str) -> Iterator[None]:
    """Within the block, no run repeats this summary of the data."""
    say_unless_shown(summary)
    before = os.environ.get(SHOWN, "")
    os.environ[SHOWN] = hashlib.sha256(summary.encode()).hexdigest()
    try:
        yield
    finally:
        os.environ[SHOWN] = before


def which_recipe(path: Location | None) -> str:
    """`path` is the setting `recipe`."""
    cell = recipe.chosen_text(None)
    if path:
        return f"The recipe is {path}" + (", and not the %%recipe cell." if cell else ".")
    if cell is None:
        return "The recipe is the default one."
    edited = difference(recipe.default_text(), cell)
    return f"The recipe is the %%recipe cell as it last ran, {'with your edits' if edited else 'without edits'}."


def warn_of_an_unseen_recipe() -> None:
    """A kernel knows only the cells that have run, so it cannot tell whether the notebook has a recipe."""
    shell = current_shell()
    if shell is None:
        return
    strays = _defined_outside(shell.user_ns)
    if strays:
        warn(
            f"Training does not use the {', '.join(strays)} that you defined outside the recipe.\n"
            "Put that into the one cell whose first line is %%recipe, and run the cell."
        )
    if recipe.chosen_text(None) is None:
        warn(
            "No %%recipe cell has run in this kernel, so this takes the default recipe.\n"
            "If the notebook has such a cell, stop this one, run that, and then run this again."
        )


def _defined_outside(names: dict[str, Any]) -> list[str]:
    """Parts of a recipe in ordinary cells, as when a cell has lost its line %%recipe."""
    own = {name: value for name, value in names.items() if getattr(value, "__module__", None) == "__main__"}
    strays = [name for name in recipe.HOOKS if inspect.isfunction(own.get(name))]
    bases = (kitlib.Competition, kitlib.Task)
    strays += [name for name, value in own.items() if inspect.isclass(value) and issubclass(value, bases)]
    if "augment" in names and "augment" not in strays and names["augment"] is not _exported.get("augment"):
        strays.append("augment")
    return strays
