"""The recipe: the user's code, kept as text and run in a module of its own.

A notebook imports this with kitlib itself, so whatever needs torch or pandas is imported where it is used.
"""

import ast
import builtins
import difflib
import linecache
import os
import symtable
import sys
import types
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.base.tracebacks import DEFAULT_RECIPE, RECIPE, in_the_recipe
from kitlib.config import Config
from kitlib.data.competition import Competition
from kitlib.runs import migrate
from kitlib.runs.source import difference, name_set_by, not_python, parse, quoted_line

if TYPE_CHECKING:
    from kitlib.data.reader import Reader
    from kitlib.tasks.task import Task

T = TypeVar("T")

HOOKS = ("augment", "build_model", "forward", "fit", "preprocess", "metric")

_cell: str | None = None  # the last %%recipe cell that ran in this kernel
_run_here: set[str] = set()  # the texts that this process has run


def default_text() -> str:
    return Path(__file__).with_name("default_recipe.py").read_text(encoding="utf-8")


def is_default(text: str) -> bool:
    """Whether this is a default recipe of kitlib's own, and so safe to run."""
    return any(not difference(known, text) for known in (default_text(), migrate.earlier_default(default_text())))


def set_cell(text: str) -> None:
    global _cell
    _cell = text


def has_run(text: str) -> bool:
    """Whether running it again asks for no new trust, as a saved recipe may be a stranger's."""
    return text in _run_here or any(not difference(text, other) for other in _run_here)


def chosen_text(path: str | os.PathLike[str] | None) -> str | None:
    """The text of the recipe file, else of the %%recipe cell, else None."""
    if path is None:
        return _cell
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"The recipe {path} cannot be read ({error}).\nGive the path of a Python file.") from error


class Recipe:
    """The default recipe runs first and the user's on top of it, so that what one leaves out comes from the other."""

    def __init__(self, text: str | None, defaults: str | None = None) -> None:
        from kitlib.loading.augment import Transforms
        from kitlib.loading.fingerprint import identify

        self.defaults = defaults or default_text()
        self.text = text or self.defaults
        module = sys.modules["kitlib_recipe"] = types.ModuleType("kitlib_recipe")
        self.names = vars(module)
        self.texts = {DEFAULT_RECIPE: self.defaults, RECIPE: self.text}
        for label, source in self.texts.items():
            self._execute(source, label)
        # Found now rather than hours into training, when the line first runs.
        self._used, assigned = _global_names(symtable.symtable(self.text, RECIPE, "exec"))
        unknown = self._used - assigned - self.names.keys() - vars(builtins).keys() - {"__annotations__"}
        if unknown:
            raise _undefined(unknown, self.text)
        _run_here.add(self.text)
        self.transforms = Transforms.of(self.names["augment"])
        self.augment: Any = self.transforms.train
        self.build_model: Callable[..., Any] = self.names["build_model"]
        self.forward: Callable[..., Any] = self.names["forward"]
        self.fit: Callable[..., Any] = self.names["fit"]
        self.metric: Callable[..., Any] | None = self.names.get("metric")
        # Identified for the cache now, before training can change a value that it reads.
        self.preprocess = identify(self.names["preprocess"], self.texts) if self.names.get("preprocess") else None

    def _execute(self, source: str, label: str) -> None:
        linecache.cache[label] = (len(source), None, source.splitlines(True), label)  # for tracebacks
        try:
            exec(compile(parse(source), label, "exec"), self.names)
        except SyntaxError as error:  # such as a `return` outside a function, which parses
            raise not_python(error, source) if error.filename == label else error from None
        except NameError as error:
            raise _undefined({error.name or str(error)}, source) from error
        except UserError as error:
            error.add_note(in_the_recipe(error))
            raise

    def warn_of_misspelt_hooks(self) -> None:
        for statement in parse(self.text).body:
            name = name_set_by(statement)
            found_by_its_base = isinstance(statement, ast.ClassDef) and statement.bases
            if not name or name in HOOKS or name in self._used or found_by_its_base:
                continue
            for meant in difflib.get_close_matches(name.lower(), HOOKS, 1, cutoff=0.85):
                warn(
                    f"The recipe's `{name}` (line {statement.lineno}) has no effect: nothing uses that name.\n"
                    f"For kitlib to use it, make it the recipe's `{meant}`."
                )

    def subclass_of(self, base: type[T]) -> type[T] | None:
        """The recipe's own subclass, whatever its name. Of one that builds on another, the later."""
        classes = {value for value in self.names.values() if isinstance(value, type) and issubclass(value, base)}
        own = [kind for kind in classes if not kind.__module__.startswith("kitlib.")]
        final = [kind for kind in own if not any(other is not kind and issubclass(other, kind) for other in own)]
        if len(final) > 1:
            names = " and ".join(sorted(kind.__name__ for kind in final))
            raise UserError(f"The recipe has several subclasses of kit.{base.__name__}: {names}.\nKeep one.")
        return final[0] if final else None

    @cached_property
    def task(self) -> "type[Task] | None":
        """The recipe's subclass of kit.Task, if it has one."""
        from kitlib.tasks.kinds import check_subclass
        from kitlib.tasks.task import Task

        own = self.subclass_of(Task)
        if own:
            check_subclass(own, self.text)
        return own

    def reader(self, config: Config) -> "Reader":
        """For the data that these settings name, through the recipe's Competition if it has one."""
        from kitlib.data.reader import Reader
        from kitlib.tasks.kinds import own_targets

        return Reader(config, self.subclass_of(Competition), self.texts, own_targets(self.task, config))


def _undefined(names: set[str], text: str) -> UserError:
    uses = [node.lineno for node in ast.walk(parse(text)) if isinstance(node, ast.Name) and node.id in names]
    place = f", in line {min(uses)}:{quoted_line(text, min(uses))}" if uses else "."
    return UserError(
        f"The recipe uses {', '.join(sorted(names))}, which it does not define{place}\n"
        "A recipe runs alone in later sessions: define or import that inside the recipe."
    )


def _global_names(scope: symtable.SymbolTable) -> tuple[set[str], set[str]]:
    """The module-level names that the code reads, and those that it sets."""
    symbols = [symbol for symbol in scope.get_symbols() if symbol.is_global()]
    used = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    assigned = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    for child in scope.get_children():
        more_used, more_assigned = _global_names(child)
        used |= more_used
        assigned |= more_assigned
    return used, assigned
