"""How kitlib 0.1.0 identified a `preprocess`, kept only to find the caches that it named so. Never change it.

These identities miss many edits, so such a cache is taken only after its pixels have been compared.
"""

import ast
import functools
import hashlib
import symtable
import types
from typing import Any

import numpy as np

from kitlib.base.names import global_names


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
