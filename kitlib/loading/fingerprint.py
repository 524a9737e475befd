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
import reprlib
import sys
import sysconfig
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from kitlib.base.errors import UserError
from kitlib.loading.source import STAMP, Source, digest, each_file, fingerprint_files, is_junk, number, stamp_files

DEEPEST = 40  # objects within objects
MISSING = object()
HEAP_TYPE = 1 << 9  # the flag of a class that a `class` statement made
WRITES = ("append", "extend", "add")  # a log that a function only adds to decides nothing
CALLED = ("__call__", "__getitem__")  # the special methods that work on images
LOGS = ("", ".log", ".txt")  # suffixes of files that a function more likely writes than reads
LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), f"{Path(__file__).parent.parent}{os.sep}", "<frozen")

_one_at_a_time = threading.RLock()


@dataclasses.dataclass
class Identified:
    """A function, with the fingerprint that it had when it was handed over."""

    function: Callable[[Any], Any]
    identity: str
    exclusive: bool  # it shares an OpenCV object, such as a CLAHE, whose buffers two threads would both write to
    files: Sequence[str] = ()  # that it names

    def __call__(self, argument: Any) -> Any:
        with _one_at_a_time if self.exclusive else contextlib.nullcontext():
            return self.function(argument)


def identify(function: Callable[[Any], Any], texts: Mapping[str, str] | None = None) -> Identified:
    """texts: source by file name, for code that Python cannot find by itself, such as a recipe."""
    describer = _Describer(texts or {})
    description = ascii(describer.describe(function))
    names = [name for name in describer.names if os.path.splitext(name)[1] not in LOGS]
    files = [file for found in _files_by_name(names, folders=False).values() for file in found]
    return Identified(function, digest(description, fingerprint_files(files)), describer.exclusive, files)


class Items:
    """What a function will be given: ids count by their value, files and folders by what they hold."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.values = np.empty(len(items), np.uint64)
        self.names: list[list[str]] = []
        for index, item in enumerate(items):
            describer = _Describer({})
            self.values[index] = number(describer.describe(item))
            self.names.append(describer.names)
        self.files_by_name = _files_by_name([name for names in self.names for name in names], folders=True)
        self.files = [file for found in self.files_by_name.values() for file in found]

    def fingerprint(self) -> str:
        return digest(self.values, fingerprint_files(self.files))

    def stamps(self, function: Identified) -> np.ndarray:
        """As `Source.stamps`, of what the function makes of each item."""
        shared = number(function.identity, stamp_files(function.files).tolist())
        of_file = dict(zip(self.files, stamp_files(self.files).tolist(), strict=True))
        stamps = np.empty(len(self.values), STAMP)
        for index, (value, names) in enumerate(zip(self.values.tolist(), self.names, strict=True)):
            found = [of_file[file] for name in names for file in self.files_by_name.get(name, ())]
            stamps[index] = number(shared, value, names, found), max((time for _, time in found), default=0)
        return stamps


def fingerprint_items(items: Sequence[Any]) -> str:
    return Items(items).fingerprint()


class Loaded(Source):
    """`load` reads and decodes in one, so it is called where images are decoded, and there is nothing to fetch."""

    seekable, loads = False, True

    def __init__(self, items: list[Any], load: Callable[[Any], Any]) -> None:
        self.items, self.function = items, identify(load)
        self._described = Items(items)
        self._fingerprint = digest("load", self.function.identity, self._described.fingerprint())

    def __len__(self) -> int:
        return len(self.items)

    def fetch(self, index: int) -> bytes:
        return b""

    def name(self, index: int) -> str:
        item = self.items[index]
        item = item.item() if isinstance(item, np.generic) else item
        shown = repr(os.fspath(item)[-200:]) if isinstance(item, (str, os.PathLike)) else reprlib.repr(item)
        return f"{shown} (item {index})"

    def fingerprint(self) -> str:
        return self._fingerprint

    def stamps(self) -> np.ndarray:
        return self._described.stamps(self.function)

    def load(self, index: int) -> np.ndarray:
        try:
            result = self.function(self.items[index])
            values = np.asarray(result)
        except Exception as error:
            raise UserError(
                f"load failed on {self.name(index)}{_place(error)}: {type(error).__name__}: {error}\n"
                "Call it on that item to see why, then mend it or leave the item out."
            ) from error
        if result is None:
            raise UserError(f"load returned None for {self.name(index)}.\nReturn an array. Can that item be read?")
        return values


def _place(error: Exception) -> str:
    """The line of `load` that raised. Errors are gathered from threads, and lose their tracebacks on the way."""
    here = os.path.dirname(__file__)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if os.path.dirname(frame.filename) != here]
    return f", at line {frames[0].lineno} of {os.path.basename(frames[0].filename)}" if frames else ""


def _files_by_name(names: Sequence[str], folders: bool) -> dict[str, list[str]]:
    """The file that each text names, if any. With `folders`, also all the files in a folder that it names."""

    def files(name: str) -> list[str]:
        if os.path.isfile(name):
            return [name]
        if folders and name.strip("./") and os.path.isdir(name):
            inside = (path for path in Path(name).rglob("*") if not is_junk(str(path.relative_to(name))))
            return sorted(str(path) for path in inside if path.is_file())
        return []

    here = set(os.listdir()) if names else set()  # one look settles ids, which are seldom files
    paths = [name for name in dict.fromkeys(names) if os.sep in name or name in here]
    return dict(zip(paths, each_file(files, paths), strict=True))


class _Describer:
    """Turns a value into nested lists of plain values. Of the user's own functions it follows the names."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = texts
        self.names: list[str] = []  # every text that was met, since any may be a path
        self.exclusive = False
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
            case types.FunctionType() if not _is_library_file(value.__code__.co_filename):
                return self._function_parts(value)
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case types.MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [value.fget]
            case type() if _is_own_class(value):
                # What Python adds to a class differs between its versions.
                members = sorted(vars(value).items())
                return [value.__bases__, *(pair for pair in members if pair[0][:2] != "__" or pair[0] in CALLED)]
            case type() | types.ModuleType():
                return [value.__name__]
            case cv2.Algorithm():
                self.exclusive = True
                return [type(value).__name__, *_opencv_settings(value)]
        if _is_own_class(type(value)) or isinstance(value, types.SimpleNamespace):
            return [type(value), object.__getstate__(value)]
        if inspect.isroutine(value) or isinstance(value, np.ufunc):  # such as a function under functools.cache
            return [getattr(value, "__name__", None), getattr(value, "__wrapped__", getattr(value, "__self__", None))]
        with contextlib.suppress(Exception):  # an open HDF5 file or archive, or a part of one
            return [os.fspath(getattr(value, "file", value).filename), getattr(value, "name", None)]
        shown = repr(value)
        return [type(value).__name__, None if " at 0x" in shown or value is os.environ else ascii(shown).encode()]

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        codes = list(_nested(code))
        constants = [item for inner in codes for item in inner.co_consts if not isinstance(item, types.CodeType)]
        self.names += [item for item in constants if isinstance(item, str) and item != function.__doc__]
        names = [name for inner in codes for name in inner.co_names]
        variables = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not set yet
                variables[name] = cell.cell_contents

        text = self.texts.get(code.co_filename) or "".join(linecache.getlines(code.co_filename))
        definitions = _definitions(text, code)
        if definitions:
            source = ascii(_syntax(definitions)).encode()
            reads = sorted({read for node in definitions for read in _reads(node)})
        else:  # typed at a prompt, or made by `exec`
            source = ascii(([inner.co_code for inner in codes], names)).encode()
            reads = [(name,) for name in sorted(variables)]
        outer = [read for read in reads if read[0] in variables and read[0] not in code.co_varnames]
        values = [(read, _narrowed(variables[read[0]], read[1:])) for read in outer]
        return [source, None if definitions else constants, function.__defaults__, function.__kwdefaults__, values]


def _is_library_file(path: str) -> bool:
    return path.startswith(LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path


def _is_own_class(kind: type) -> bool:
    if kind.__module__ == "builtins":  # so says a class from `exec`, too
        return bool(kind.__flags__ & HEAP_TYPE)
    if kind.__module__ in sys.builtin_module_names:
        return False
    package = sys.modules.get(kind.__module__.partition(".")[0])
    return kind.__module__ == "__main__" or not _is_library_file(getattr(package, "__file__", None) or "")


def _opencv_settings(algorithm: Any) -> Iterator[tuple[str, Any]]:
    for name in dir(algorithm):
        if name.startswith("set"):
            with contextlib.suppress(AttributeError, TypeError, cv2.error):  # no getter, or one with arguments
                yield name, getattr(algorithm, "get" + name.removeprefix("set"))()


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _definitions(text: str, code: types.CodeType) -> list[ast.AST]:
    """Where the text defines this code. Two lambdas on one line both count."""
    found: list[ast.AST] = []
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, (ast.FunctionDef, ast.Lambda)):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
                if (first, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
                    found.append(node)
    return found


def _reads(node: ast.AST, steps: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Each name in the code with the attributes and constant keys that follow it, such as ("CFG", "border")."""
    match node:
        case ast.Name():
            yield node.id, *steps
        case ast.Attribute(value=owner, attr=step) | ast.Subscript(value=owner, slice=ast.Constant(value=str(step))):
            yield from _reads(owner, (step, *steps))
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _reads(child)


def _narrowed(value: Any, steps: tuple[str, ...]) -> Any:
    """Of `CFG.border` only the border counts, so that `CFG.lr` may change. A method may read all of its object."""
    for step in steps:
        if isinstance(value, (list, set)) and step in WRITES:
            return None
        if isinstance(value, types.ModuleType) and _is_library_file(vars(value).get("__file__") or "<frozen"):
            break
        part = value.get(step, MISSING) if isinstance(value, dict) else inspect.getattr_static(value, step, MISSING)
        is_method = hasattr(type(part), "__get__") and not isinstance(value, (dict, types.ModuleType))
        if part is MISSING or (is_method and not isinstance(part, staticmethod)):
            break
        value = part
    return value


def _syntax(node: Any) -> Any:
    """Unlike `ast.dump` and `ast.unparse`, the same in every Python: newer ones add empty fields and empty strings."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["f", *(_syntax(part) for part in node.values if getattr(part, "value", None) != "")]
    if isinstance(node, list):
        return [_syntax(part) for part in node if not _is_docstring(part)]
    if isinstance(node, ast.AST):
        fields = ((name, _syntax(value)) for name, value in ast.iter_fields(node))
        return [type(node).__name__, *(field for field in fields if field[1] not in (None, []))]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
