"""What tells one function of the user's from another: its code, the values that it reads, and the files they name.

Addresses, line numbers, comments and mount points are left out. So is the inside of most library objects, which is why
`comparing.py` also looks at pixels.
"""

import ast
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import os
import symtable
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

import kitlib
from kitlib.base import threads
from kitlib.base.names import global_names
from kitlib.loading.source import digest, fingerprint_files, is_junk

Step = tuple[str, Any]  # (".", attribute) or ("[]", key)

DEEPEST = 60  # objects within objects
MISSING = object()
WRITES = ("append", "extend", "add")  # a log that a function only adds to decides nothing
LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), kitlib.__path__[0] + os.sep, "<frozen")
HEAP_TYPE = 1 << 9  # the flag of a class that a `class` statement made

_one_at_a_time = threading.RLock()


@dataclasses.dataclass
class Identified:
    """A function, with the fingerprint that it had when it was handed over."""

    function: Callable[[Any], Any]
    identity: str
    exclusive: bool  # it shares an OpenCV object, such as a CLAHE, whose buffers two threads would both write to
    released: Any = None  # see `released.py`

    def __call__(self, argument: Any) -> Any:
        with _one_at_a_time if self.exclusive else contextlib.nullcontext():
            return self.function(argument)


def identify(function: Callable[[Any], Any], texts: Mapping[str, str] | None = None) -> Identified:
    """`texts` holds source by file name. Code from there counts by its syntax, which outlasts Python's bytecode."""
    walk = _Walk(NamedFiles(), texts or {})
    return Identified(function, walk.fingerprint(function), walk.exclusive)


def fingerprint_items(items: list[Any]) -> str:
    """Of what a function will be given: ids by their value, files and folders by what they hold."""
    return _Walk(NamedFiles(given=True), {}).fingerprint(items)


class _Walk:
    """Turns whatever a function can reach into nested lists of plain values."""

    def __init__(self, files: "NamedFiles", texts: Mapping[str, str]) -> None:
        self.files = files
        self.trees = {name: ast.parse(text) for name, text in texts.items()}
        self.exclusive = False
        self.seen: dict[int, tuple[int, Any]] = {}  # each object is held, so that no other gets its id
        self.depth = 0

    def fingerprint(self, thing: Any) -> str:
        description = self.describe(thing)
        return hashlib.sha256(ascii((description, self.files.fingerprint())).encode()).hexdigest()

    def describe(self, thing: Any) -> Any:
        if isinstance(thing, enum.Enum):
            return [thing.name, self.describe(thing.value)]
        if isinstance(thing, np.generic):
            thing = thing.item()
        if isinstance(thing, (str, os.PathLike)):
            return self.files.note(os.fsdecode(thing))
        if isinstance(thing, (bytes, int, float, complex, range)) or thing is None:
            return thing
        if isinstance(thing, tuple):  # never noted as seen: whether equal tuples are one object is Python's choice
            return ["tuple", *map(self.describe, thing)]
        if isinstance(thing, (set, frozenset)):
            return ["set", *map(self.describe, sorted(thing, key=repr))]
        if id(thing) in self.seen:
            return ["again", self.seen[id(thing)][0]]
        if self.depth == DEEPEST:
            return "deeper"
        self.seen[id(thing)] = len(self.seen), thing
        self.depth += 1
        description = [self.describe(part) for part in self._parts(thing)]
        self.depth -= 1
        return description

    def _parts(self, thing: Any) -> list[Any]:
        match thing:
            case list():
                return thing
            case dict():
                return list(thing.items())
            case np.memmap() if thing.filename:  # it may be far larger than memory
                return [thing.shape, thing.dtype.str, thing.offset, thing.filename]
            case np.ndarray() if thing.dtype.kind in "OUT":
                return [thing.tolist()]
            case np.ndarray():
                content = np.ascontiguousarray(thing).reshape(-1).view(np.uint8)
                return [thing.shape, thing.dtype.str, hashlib.sha256(content.data).digest()]
            case pd.DataFrame():
                return [thing.index, *((name, column.to_numpy()) for name, column in thing.items())]
            case pd.Series():
                return [thing.index, thing.to_numpy()]
            case pd.Index():
                return [thing.to_numpy()]
            case types.FunctionType() if not _is_library_file(thing.__code__.co_filename):
                return self._function_parts(thing)
            case functools.partial():
                return [thing.func, thing.args, thing.keywords]
            case types.MethodType():
                return [thing.__func__, thing.__self__]
            case types.BuiltinMethodType() if not isinstance(thing.__self__, types.ModuleType):
                return [thing.__name__, thing.__self__]
            case staticmethod() | classmethod():
                return [thing.__func__]
            case property():
                return [thing.fget]
            case functools.cached_property():
                return [thing.func]
            case type() if _is_own_class(thing):
                return [thing.__bases__, *_members(thing)]
            case type() | types.ModuleType():
                return [thing.__name__]
            case types.SimpleNamespace():
                return [vars(thing)]
        if _is_own_class(type(thing)):
            return [type(thing), object.__getstate__(thing)]
        return self._library_parts(thing)

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        for constant in _constants(code):  # a file may be named in the code itself
            if isinstance(constant, str) and constant != function.__doc__:
                self.files.watch(constant)
        tree = self.trees.get(code.co_filename)
        syntax = [_syntax(node) for node in _definitions(tree, code)] if tree else None
        text = ascii(syntax or _bytecode(code)).encode()
        return [text, function.__defaults__, function.__kwdefaults__, *_values_read(function)]

    def _library_parts(self, thing: Any) -> list[Any]:
        """What a library's object shows of itself."""
        kind = type(thing).__name__
        if thing is os.environ:
            return [kind]
        if isinstance(thing, cv2.Algorithm):
            self.exclusive = True
            return [kind, *_opencv_settings(thing)]
        if inspect.isroutine(thing) or isinstance(thing, np.ufunc):
            return [getattr(thing, "__name__", kind), getattr(thing, "__wrapped__", None)]
        if hasattr(type(thing), "detach") and hasattr(type(thing), "numpy"):  # a tensor, whose repr is shortened
            return [thing.detach().cpu().double().numpy()]
        with contextlib.suppress(Exception):  # an open HDF5 file or archive, or a part of one
            return [kind, os.fspath(getattr(thing, "file", thing).filename), getattr(thing, "name", None)]
        shown = repr(thing)
        return [kind, getattr(thing, "__dict__", None) if " at 0x" in shown else shown.encode(errors="replace")]


def _is_library_file(path: str) -> bool:
    return path.startswith(LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path


def _is_own_class(kind: type) -> bool:
    if kind.__module__ == "builtins":  # so says a class from `exec`, too
        return bool(kind.__flags__ & HEAP_TYPE)
    if kind.__module__ in sys.builtin_module_names:
        return False
    package = sys.modules.get(kind.__module__.partition(".")[0])
    return kind.__module__ == "__main__" or not _is_library_file(getattr(package, "__file__", None) or "")


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """What the user wrote in a class. What Python adds differs between its versions."""
    for name, member in sorted(vars(kind).items()):
        if not name.startswith("__") or _is_own_method(member):
            yield name, member


def _is_own_method(member: Any) -> bool:
    if not isinstance(member, types.FunctionType):
        return False
    from_dataclass = member.__code__.co_qualname.startswith("__create_fn__")
    return not from_dataclass and not _is_library_file(member.__code__.co_filename)


def _opencv_settings(algorithm: Any) -> Iterator[tuple[str, Any]]:
    for name in dir(algorithm):
        if name.startswith("set"):
            with contextlib.suppress(AttributeError, TypeError, cv2.error):  # no getter, or one with arguments
                yield name, getattr(algorithm, "get" + name.removeprefix("set"))()


def _values_read(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals and enclosed variables that a function reads, each with the expression that reads it."""
    variables = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not set yet
            variables[name] = cell.cell_contents
    for name, steps in sorted(set(_reads(function.__code__, function.__code__.co_freevars)), key=repr):
        if name in variables:
            yield name, _narrowed(variables[name], steps)


def _reads(code: types.CodeType, enclosed: tuple[str, ...]) -> Iterator[tuple[str, tuple[Step, ...]]]:
    """Each outer name that the code reads, with the attributes and constant keys that follow it."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for place, each in enumerate(instructions):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME") or (each.opname == "LOAD_DEREF" and each.argval in enclosed):
            yield each.argval, tuple(_steps(iter(instructions[place + 1 :])))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _reads(inner, enclosed)


def _steps(instructions: Iterator[dis.Instruction]) -> Iterator[Step]:
    for each in instructions:
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield ".", each.argval
        elif each.opname == "LOAD_CONST" and isinstance(each.argval, str) and _is_subscript(next(instructions)):
            yield "[]", each.argval
        else:
            return


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def _narrowed(value: Any, steps: tuple[Step, ...]) -> Any:
    """Of `CFG.border` only the border counts, so that `CFG.lr` may change. A method may read all of its object."""
    for kind, name in steps:
        if kind == "[]":
            part = value.get(name, MISSING) if isinstance(value, dict) else MISSING
        elif isinstance(value, (list, set)) and name in WRITES:
            return None
        elif isinstance(value, types.ModuleType):
            is_own = not _is_library_file(vars(value).get("__file__") or "<frozen")
            part = vars(value).get(name, MISSING) if is_own else MISSING
        else:
            part = inspect.getattr_static(value, name, MISSING)
            if hasattr(type(part), "__get__") and not isinstance(part, staticmethod):
                part = MISSING
        if part is MISSING:
            break
        value = part
    return value


def _constants(code: types.CodeType) -> Iterator[Any]:
    for constant in code.co_consts:
        yield from _constants(constant) if isinstance(constant, types.CodeType) else [constant]


def _bytecode(code: types.CodeType) -> list[Any]:
    """The instructions with their arguments spelled out, so that a docstring among the constants shifts nothing."""
    steps: list[Any] = [code.co_varnames, code.co_argcount, code.co_exceptiontable]
    for each in dis.get_instructions(code):
        argument = each.argval
        if isinstance(argument, types.CodeType):
            argument = _bytecode(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif each.opname == "KW_NAMES":  # Python 3.11 does not look these up
            argument = code.co_consts[each.arg or 0]
        steps.append((each.opname, argument))
    return steps


def _definitions(tree: ast.Module, code: types.CodeType) -> Iterator[ast.AST]:
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            if (first, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
                yield node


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


LOGS = ("", ".log", ".txt")  # suffixes of files that a function more likely writes than reads
LONGEST = 4096  # characters of a path
BATCH = 256  # paths that one thread looks at in a row


class NamedFiles:
    """With `given`, the names are the data itself: every file counts, and so does every file in a folder."""

    def __init__(self, given: bool = False) -> None:
        self.given = given
        self.absolute: list[str] = []
        self.candidates: set[str] = set()

    def note(self, text: str) -> str:
        """What stands for a text in a description. An absolute path is kept back, until its mount point is known."""
        self.watch(text)
        if not os.path.isabs(text):
            return text
        self.absolute.append(text)
        return "/"

    def watch(self, text: str) -> None:
        if 0 < len(text) < LONGEST and (self.given or os.path.splitext(text)[1] not in LOGS):
            self.candidates.add(text)

    def fingerprint(self) -> str:
        here = set(os.listdir()) if self.candidates else set()  # one look settles ids, which are seldom files
        names = sorted(name for name in self.candidates if os.sep in name or name in here)
        batches = [names[first : first + BATCH] for first in range(0, len(names), BATCH)]
        found = threads.overlapped(lambda index: list(self._files(batches[index])), len(batches))
        files = [file for batch in found for file in batch]
        return digest(ascii(self._below_the_mount()), fingerprint_files(files) if files else "")

    def _files(self, names: list[str]) -> Iterator[str]:
        for name in names:
            if os.path.isfile(name):
                yield name
            elif self.given and name.strip("./") and os.path.isdir(name):
                inside = (path for path in Path(name).rglob("*") if not is_junk(str(path.relative_to(name))))
                yield from sorted(str(path) for path in inside if path.is_file())

    def _below_the_mount(self) -> list[str]:
        """The absolute paths without the folder that they share. Other text that begins with a slash stays whole."""
        if not self.absolute:
            return []
        shared = os.path.commonpath([os.path.dirname(path.rstrip("/")) or "/" for path in self.absolute])
        return [path.removeprefix(shared) for path in self.absolute] if os.path.isdir(shared) else self.absolute


def recipe_identity(text: str) -> str:
    statements = [(ast.unparse(node), node) for node in ast.parse(text).body]
    wanted: set[str] = {"preprocess"}
    parts: set[str] = set()
    for _ in statements:  # each pass follows the names one step further
        for code, node in statements:
            used, assigned = global_names(symtable.symtable(code, "<recipe>", "exec"))
            if assigned & wanted and not isinstance(node, (ast.Import, ast.ImportFrom)):
                wanted |= used
                parts.add("".join(code.split()))
    return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()


def function_identity(function: Any) -> Any:
    try:
        return getattr(function, "identity", None) or _describe(function, set())
    except (ValueError, RecursionError):  # 0.1.0 failed here too, and so made no cache
        return None


def _describe(thing: Any, seen: set[int]) -> Any:
    """A function's code and the values that it uses, without addresses, file names or line numbers."""
    if isinstance(thing, (np.ndarray, np.generic)):
        return thing.shape, hashlib.sha256(thing.tobytes()).hexdigest()
    if isinstance(thing, (str, bytes, int, float, slice, range)) or thing is None:
        return thing
    if isinstance(thing, (set, frozenset)):
        return sorted(repr(_describe(part, seen)) for part in thing)
    if id(thing) in seen:
        return "recursion"
    parts: Any
    if isinstance(thing, (list, tuple, dict)):
        parts = thing.items() if isinstance(thing, dict) else thing
    elif isinstance(thing, types.CodeType):
        parts = thing.co_code, thing.co_names, thing.co_consts
    elif isinstance(thing, types.FunctionType):
        # Helpers and constants of the function's own module count. Libraries count by name.
        used = [thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__]
        used = [part for part in used if not callable(part) or getattr(part, "__module__", 0) == thing.__module__]
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        parts = thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, used
    elif isinstance(thing, functools.partial):
        parts = thing.func, thing.args, thing.keywords
    elif isinstance(thing, types.MethodType):
        parts = thing.__func__, thing.__self__
    elif hasattr(thing, "__name__"):
        return thing.__name__
    else:
        parts = type(thing), type(thing).__call__, getattr(thing, "__dict__", None)
    return [_describe(part, seen | {id(thing)}) for part in parts]


def _names(code: types.CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names(part)]
    return [*code.co_names, *inner]
