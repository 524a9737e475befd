"""Checks of arguments. Each returns the value in its plain form, or raises an error that names the argument."""

import contextlib
import math
import numbers
import os
from collections.abc import Iterator, Sequence
from typing import Any

from kitlib.base.errors import UserError

Location = str | os.PathLike[str]
Size = int | tuple[int, int]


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


def pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def table(name: str, value: Any) -> Any:
    with wanting(name, value, "a CSV file or a DataFrame"):
        return value if hasattr(value, "to_csv") else os.fspath(value)


def paths(name: str, value: Any) -> tuple[Any, ...] | None:
    with wanting(name, value, "a path, a DataFrame, or a list of those"):
        return tuple(table(name, item) for item in ([value] if hasattr(value, "to_csv") else _many(value))) or None


def columns(name: str, value: Any) -> tuple[str, ...] | None:
    with wanting(name, value, "a column or a list of columns"):
        return tuple(only(str, column) for column in _many(value)) or None


def classes(name: str, value: Any) -> tuple[str, ...]:
    with wanting(name, value, 'a list of two or more different classes, in order, as in ["normal", "cancer"]'):
        if isinstance(value, (set, frozenset, dict)) or not all(
            isinstance(item, (str, numbers.Real)) for item in value
        ):
            raise ValueError
        labels = tuple(str(item).strip() for item in _many(value))
        if len(labels) < 2 or len(set(labels) - {""}) < len(labels):
            raise ValueError
        return labels


def wholes(name: str, value: Any) -> tuple[int, ...]:
    with wanting(name, value, "a list of whole numbers from 0"):
        return tuple(sorted(set(_counts(value, 0))))


def size(name: str, value: Any) -> Size:
    with wanting(name, value, "a number of pixels from 8, or (height, width)"):
        sides = _counts(value, 8)
        if len(sides) > 2:
            raise ValueError
        return sides[0] if len(sides) == 1 else (sides[0], sides[1])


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


def _many(value: Any) -> list[Any]:
    return [value] if isinstance(value, (str, os.PathLike, numbers.Number)) else list(value)


def _counts(value: Any, least: int) -> tuple[int, ...]:
    counts = tuple(int(only(numbers.Integral, item)) for item in _many(value))
    if not counts or min(counts) < least:
        raise ValueError
    return counts
