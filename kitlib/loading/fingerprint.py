"""What tells one function of the user's from another: its source, and the values and files that the source names.

Addresses, line numbers, comments and mount points are left out. So is the inside of most library objects, which is why
a cache is also rechecked on a few images.
"""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import linecache
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from kitlib.base.errors import brief
from kitlib.base.files import is_users_file
from kitlib.loading.scanning import is_junk
from kitlib.loading.source import Source, digest, each_file, fingerprint_files, hash64, stamp_files

DEEPEST = 40  # objects within objects
LOGS = ("", ".log", ".txt")  # suffixes of files that a function more likely writes than reads

_one_at_a_time = threading.RLock()


@dataclasses.dataclass
class Identified:
    """A function, with the fingerprint that it had when it was handed over."""

    function: Callable[[Any], Any]
    identity: str
    exclusive: bool  # it shares an OpenCV object, such as a CLAHE, whose buffers two threads would both write to

    def __call__(self, argument: Any) -> Any:
        with _one_at_a_time if self.exclusive else contextlib.nullcontext():
            return self.function(argument)


def identify(function: Callable[[Any], Any], texts: Mapping[str, str] | None = None) -> Identified:
    """texts: source by file name, for code that Python cannot find by itself, such as a recipe."""
    describer = _Describer(texts or {})
    description = ascii(describer.describe(function))
    names = [name for name in describer.names if os.path.splitext(name)[1] not in LOGS]
    files = _all_of(_files_by_name(names, folders=False))
    return Identified(function, digest(description, fingerprint_files(files)), describer.exclusive)


def fingerprint_items(items: Sequence[Any]) -> str:
    """Of what a function will be given: ids count by their value, files and folders by what they hold."""
    describer = _Describer({})
    description = ascii([describer.describe(item) for item in items])
    return digest(description, fingerprint_files(_all_of(_files_by_name(describer.names, folders=True))))


def _files_by_name(names: Sequence[str], folders: bool) -> dict[str, list[str]]:
    """The files that these texts name. With `folders`, also all the files in a folder that one names."""

    def files(name: str) -> list[str]:
        if folders and name.strip("./") and os.path.isdir(name):
            inside = (path for path in Path(name).rglob("*") if not is_junk(str(path.relative_to(name))))
            return sorted(str(path) for path in inside if path.is_file())
        return [name] if os.path.isfile(name) else []

    here = set(os.listdir())  # one look settles ids, which are seldom files
    paths = [name for name in dict.fromkeys(names) if os.sep in name or name in here]
    return dict(zip(paths, each_file(files, paths), strict=True))


def _all_of(files: dict[str, list[str]]) -> list[str]:
    return [file for found in files.values() for file in found]


class Loaded(Source):
    """The arrays that `load` makes of some items. It reads and decodes in one, so there is nothing to fetch."""

    seekable, loads = False, True

    def __init__(self, items: list[Any], load: Callable[[Any], Any]) -> None:
        self.items, self.function = items, identify(load)
        self._fingerprint = digest("load", self.function.identity, fingerprint_items(items))

    def __len__(self) -> int:
        return len(self.items)

    def fetch(self, index: int) -> bytes:
        return b""

    def name(self, index: int) -> str:
        return f"{brief(self.items[index])} (item {index})"

    def fingerprint(self) -> str:
        return self._fingerprint

    def stamps(self) -> np.ndarray:
        """Of the function, the item, and every file that the item names, in a tuple or through a folder too."""
        describer, described = _Describer({}), []
        for item in self.items:
            describer.names, describer.repeats = [], False
            description = describer.describe(item)
            # An object that an earlier item holds is only referred to, so its value must come from the fingerprint.
            shared = self._fingerprint if describer.repeats else None
            described.append((hash64(self.function.identity, description, shared), describer.names))
        files = _files_by_name([name for _, names in described for name in names], folders=True)
        paths = _all_of(files)
        of_path = dict(zip(paths, stamp_files(paths).tolist(), strict=True))
        of_name = {name: hash64([of_path[path] for path in found]) for name, found in files.items()}
        stamps = [hash64(value, [(name, of_name.get(name)) for name in names]) for value, names in described]
        return np.array(stamps, np.uint64)

    def load(self, index: int) -> np.ndarray:
        try:
            return np.asarray(self.function(self.items[index]))
        except Exception as error:
            error.add_note(f"load raised this on {self.name(index)}")
            raise


class _Describer:
    """Turns a value into nested lists of plain values. Of the user's own functions it follows the names."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = texts
        self.names: list[str] = []  # every text that was met, since any may be a path
        self.exclusive = False
        self.repeats = False  # whether an object was met again, and so was not described
        self._seen: dict[int, tuple[int, Any]] = {}  # each object is held, so that no other gets its id

    def describe(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, (str, os.PathLike)):
            text = os.fsdecode(value)
            self.names.append(text)
            return os.path.basename(text.rstrip("/")) if os.path.isabs(text) else text
        if value is None or isinstance(value, (bytes, int, float, complex, range)):
            return value
        if id(value) in self._seen:
            self.repeats = True
            return ["again", self._seen[id(value)][0]]
        if depth == DEEPEST:
            return "deeper"
        if not isinstance(value, (tuple, frozenset)):  # whether equal constants are one object is Python's choice
            self._seen[id(value)] = len(self._seen), value
        return [self.describe(part, depth + 1) for part in self._parts(value)]

    def _parts(self, value: Any) -> Sequence[Any]:
        match value:
            case list() | tuple():
                return value
            case dict():
                return list(value.items())
            case set() | frozenset():
                return sorted(value, key=repr)
            case np.memmap() if value.filename:  # it may be far larger than memory
                return [value.shape, value.dtype.str, value.offset, value.filename]
            case np.ndarray() if value.dtype.kind in "OUT":
                return [value.tolist()]
            case np.ndarray():
                return [value.shape, value.dtype.str, hashlib.sha256(value.tobytes()).digest()]
            case pd.DataFrame():
                return [value.index.to_numpy(), *((name, column.to_numpy()) for name, column in value.items())]
            case pd.Series():
                return [value.index.to_numpy(), value.to_numpy()]
            case types.FunctionType() if is_users_file(value.__code__.co_filename):
                return self._function_parts(value)
            case staticmethod() | classmethod():
                return [value.__func__]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case types.MethodType():
                return [value.__func__, value.__self__]
            case type() if _is_own_class(value):
                # What Python adds to a class differs between its versions.
                members = sorted(vars(value).items())
                return [value.__bases__, *(pair for pair in members if pair[0][:2] != "__" or pair[0] == "__call__")]
            case type() | types.ModuleType():
                return [value.__name__]
            case cv2.Algorithm():
                self.exclusive = True
                return [type(value).__name__]
        if _is_own_class(type(value)) or isinstance(value, types.SimpleNamespace):
            return [type(value), object.__getstate__(value)]
        if inspect.isroutine(value) or isinstance(value, np.ufunc):  # such as a function under functools.cache
            return [getattr(value, "__name__", None), getattr(value, "__wrapped__", getattr(value, "__self__", None))]
        shown = repr(value)
        return [type(value).__name__, None if " at 0x" in shown or value is os.environ else ascii(shown).encode()]

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        codes = list(_nested(code))
        constants = [item for inner in codes for item in inner.co_consts if not isinstance(item, types.CodeType)]
        texts = [item for item in constants if isinstance(item, str) and item != function.__doc__]
        self.names += texts
        names = sorted({name for inner in codes for name in inner.co_names})
        variables = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not set yet
                variables[name] = cell.cell_contents
        source = _source(code, self.texts.get(code.co_filename) or "".join(linecache.getlines(code.co_filename)))
        # Code that was typed at a prompt, or made by `exec`, has only its bytecode.
        body = source.encode() or ascii(([inner.co_code for inner in codes], names, constants)).encode()
        # A list that the function adds to is a log, and decides nothing.
        logs = re.findall(r"(?<![\w.])(\w+)\.append\(", source)
        values = [(name, _narrowed(name, value, source)) for name, value in variables.items() if name not in logs]
        return [body, function.__defaults__, function.__kwdefaults__, values]


def _is_own_class(kind: type) -> bool:
    """One from `exec` says that it is built in, but unlike those it was made by a `class` statement."""
    if kind.__module__ in sys.builtin_module_names:
        return kind.__module__ == "builtins" and "__module__" in vars(kind)
    package = sys.modules.get(kind.__module__.partition(".")[0])
    return kind.__module__ == "__main__" or is_users_file(getattr(package, "__file__", None) or "")


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _source(code: types.CodeType, text: str) -> str:
    """Its definition in `text`, without comments, docstring or layout. Two lambdas on one line both count."""
    found = []
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, (ast.FunctionDef, ast.Lambda)):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
                if (first, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
                    if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
                        del node.body[0]
                    found.append(ast.unparse(node))
    return "\n".join(found)


def _narrowed(name: str, value: Any, source: str) -> Any:
    """Of `CFG.border` or `CFG["border"]` only the border counts, so that `CFG.lr` may change."""
    parts = [attribute or key for attribute, key in re.findall(rf"\b{name}\b(?:\.(\w+)|\['(\w+)'\])?", source)]
    is_module = isinstance(value, types.ModuleType)
    if not parts or (is_module and not is_users_file(vars(value).get("__file__") or "<frozen")):
        return value
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if not all(part in held for part in parts):  # it is used whole, or through a method, which may read all of it
        return value
    is_class = isinstance(value, type) and any(isinstance(held[part], classmethod) for part in parts)
    return value if is_class else [(part, held[part]) for part in parts]
