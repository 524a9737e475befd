"""The recipe: the user's code, kept as text and run in a module of its own."""

import ast
import builtins
import difflib
import inspect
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
from kitlib.base.names import global_names
from kitlib.training.recipes.explaining import DEFAULT_RECIPE, RECIPE, in_the_recipe

if TYPE_CHECKING:
    from kitlib.competition.reading import Reader
    from kitlib.config import Config
    from kitlib.tasks.contract import Task

T = TypeVar("T")

CALLED_WITH = {"build_model": ("config", "task"), "forward": ("model", "batch"), "fit": ("fold",)}

_cell: str | None = None  # the last %%recipe cell that ran in this kernel
_run_here: set[str] = set()  # the texts that this process has run


def default_text() -> str:
    return Path(__file__).with_name("default_recipe.py").read_text(encoding="utf-8")


def is_default(text: str) -> bool:
    """Whether this is a default recipe of kitlib's own, and so safe to run. Until 0.3.0 it flipped the images."""
    flipping = default_text().replace("brightness=0.2)", "hflip=0.5, brightness=0.2)")
    return not difference(default_text(), text) or not difference(flipping, text)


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
        from kitlib.loading.pipeline import Transforms

        self.defaults = defaults or default_text()
        self.text = text or self.defaults
        module = sys.modules["kitlib_recipe"] = types.ModuleType("kitlib_recipe")
        self.names = vars(module)
        self.texts = {DEFAULT_RECIPE: self.defaults, RECIPE: self.text}
        for label, source in self.texts.items():
            linecache.cache[label] = (len(source), None, source.splitlines(True), label)  # for tracebacks
            try:
                exec(compile(_parse(source), label, "exec"), self.names)
            except SyntaxError as error:  # such as a `return` outside a function, which parses
                raise _not_python(error, source) if error.filename == label else error from None
            except NameError as error:
                raise _undefined({error.name or str(error)}, source) from error
            except UserError as error:
                if place := in_the_recipe(error):
                    error.add_note(place)
                raise
        used, assigned = global_names(symtable.symtable(self.text, RECIPE, "exec"))
        if unknown := used - assigned - self.names.keys() - vars(builtins).keys() - {"__annotations__"}:
            raise _undefined(unknown, self.text)
        _require_arguments(self.names)
        _run_here.add(self.text)
        self.transforms = Transforms.of(self.names["augment"])
        self.augment: Any = self.transforms.train
        self.build_model: Callable[..., Any] = self.names["build_model"]
        self.forward: Callable[..., Any] = self.names["forward"]
        self.fit: Callable[..., Any] = self.names["fit"]
        self.metric: Callable[..., Any] | None = self.names.get("metric")
        self.preprocess = self._identified(self.names["preprocess"]) if self.names.get("preprocess") else None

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
        from kitlib.tasks.own import hooks, public

        if own := self.subclass_of(public.Task):
            hooks.check(own, self.text)
        return own

    def reader(self, config: "Config") -> "Reader":
        """For the data that these settings name, through the recipe's Competition if it has one."""
        from kitlib.competition.contract import Competition
        from kitlib.competition.reading import Reader
        from kitlib.tasks.own.around import own_targets

        return Reader(config, self.subclass_of(Competition), self.texts, own_targets(self.task, config))

    def _identified(self, preprocess: Callable[..., Any]) -> Callable[..., Any]:
        """Known to the cache as it is now, before training can change a value that it reads."""
        from kitlib.loading import fingerprint
        from kitlib.loading import fingerprint as released

        identified = fingerprint.identify(preprocess, self.texts)
        identified.released = released.recipe_identity(self.text)
        return identified

    @property
    def loader_augment(self) -> Any:
        """`augment` for a Loader whose caller applies any `Normalize` itself, so that the loader need not warn."""
        from kitlib.loading.pipeline import for_loader

        return for_loader(self.augment)


def difference(old: str, new: str) -> str:
    """What differs between two recipes, comments and layout aside; empty if nothing does."""
    lines = difflib.unified_diff(_bare(old), _bare(new), "the run's recipe", "this recipe", n=1, lineterm="")
    return "\n".join(lines)


def without_replaced(defaults: str, text: str) -> str:
    """What still counts of a default recipe beneath this text: not the names that the text sets without using them."""
    own = _parse(text).body
    # `default_fit = fit` keeps the default's function alive. A name inside a function is looked up only later.
    evaluated = [statement for statement in own if not isinstance(statement, (ast.FunctionDef, ast.ClassDef))]
    names = [node for statement in evaluated for node in ast.walk(statement) if isinstance(node, ast.Name)]
    replaced = set(map(_name_set_by, own)) - {name.id for name in names if isinstance(name.ctx, ast.Load)} - {None}
    return "\n".join(ast.unparse(part) for part in _parse(defaults).body if _name_set_by(part) not in replaced)


def _name_set_by(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)]):
            return name
    return None


def _bare(text: str) -> list[str]:
    tree = _parse(text)
    for node in ast.walk(tree):
        documented = isinstance(node, (ast.Module, ast.FunctionDef, ast.ClassDef)) and ast.get_docstring(node)
        if documented:
            node.body = node.body[1:] or [ast.Pass()]  # type: ignore[attr-defined]
    return ast.unparse(tree).splitlines()


def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text, RECIPE)
    except SyntaxError as error:
        raise _not_python(error, text) from None


def _require_arguments(names: dict[str, Any]) -> None:
    for hook, given in CALLED_WITH.items():
        try:
            inspect.signature(names[hook]).bind(*given)
        except TypeError:
            raise UserError(
                f"The recipe's {hook} does not take what kitlib gives it.\nWrite: def {hook}({', '.join(given)}):"
            ) from None


def _not_python(error: SyntaxError, text: str) -> UserError:
    return UserError(f"The recipe's line {error.lineno} is not plain Python ({error.msg}):{_line(text, error.lineno)}")


def _line(text: str, number: int | None) -> str:
    return "".join(f"\n    {line.strip()}" for at, line in enumerate(text.split("\n"), 1) if at == number)


def _undefined(names: set[str], text: str) -> UserError:
    uses = [node.lineno for node in ast.walk(_parse(text)) if isinstance(node, ast.Name) and node.id in names]
    place = f", in line {min(uses)}:{_line(text, min(uses))}" if uses else "."
    return UserError(
        f"The recipe uses {', '.join(sorted(names))}, which it does not define{place}\n"
        "A recipe runs alone in later sessions: define or import that inside the recipe."
    )
