"""Checks of single arguments. Each returns the value in its plain form, or raises an error that names the argument."""

import contextlib
import math
import numbers
import os
from collections.abc import Iterator, Sequence
from typing import Any

from kitlib.base.errors import UserError

Location = str | os.PathLike[str]


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        raise UserError(f"{name}={value!r} is not known.\nUse one of: {', '.join(choices)}.")
    return value


def text(name: str, value: Any) -> str:
    with wanting(name, value, "text in quotes"):
        return only(str, value)


def flag(name: str, value: Any) -> bool:
    with wanting(name, value, "True or False"):
        return only(bool, value)


def whole(name: str, value: Any, low: float = 0, high: float = math.inf) -> int:
    return int(_within(name, value, numbers.Integral, "a whole number", low, high))


def number(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    return float(_within(name, value, numbers.Real, "a number", low, high))


def path(name: str, value: Any) -> str:
    with wanting(name, value, "a path"):
        return os.fspath(value)


@contextlib.contextmanager
def wanting(name: str, value: Any, wanted: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError):
        raise UserError(f"{name}={value!r} cannot be used.\nGive {wanted}.") from None


def _within(name: str, value: Any, kind: type, wanted: str, low: float, high: float) -> Any:
    with wanting(name, value, wanted):
        only(kind, value)
    if not low <= value <= high:
        floor = "above 0" if 0 < low < 1e-6 else f"from {low}"
        ceiling = "" if high == math.inf else f" to {high}"
        raise UserError(f"{name}={value!r} is out of range.\nGive {wanted} {floor}{ceiling}.")
    return value


def only(kind: type, value: Any) -> Any:
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise TypeError
    return value
