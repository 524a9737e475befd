"""Checks of arguments that hold several values: sizes, tables and lists. They work like those of checks.py."""

import numbers
import os
from typing import Any

from kitlib.base.checks import only, wanting

Size = int | tuple[int, int]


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


def _many(value: Any) -> list[Any]:
    return [value] if isinstance(value, (str, os.PathLike, numbers.Number)) else list(value)


def _counts(value: Any, least: int) -> tuple[int, ...]:
    counts = tuple(int(only(numbers.Integral, item)) for item in _many(value))
    if not counts or min(counts) < least:
        raise ValueError
    return counts
