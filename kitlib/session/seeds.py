"""Random state follows from the place in the run. None is stored, so any device and any worker can go on."""

import functools
import itertools
import random
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

# A search looks at no more than these. What is larger is data rather than a transform.
MOST_ITEMS, MOST_OBJECTS = 256, 20_000
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PLAIN = (str, bytes, int, float, np.ndarray, np.generic, torch.Tensor, type(None))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def seed_at(*place: int) -> int:
    return int(np.random.SeedSequence(place).generate_state(1)[0])


def seed_globals(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class Generators:
    """The generators that some objects draw from: the global ones, and those that they hold or their code names."""

    def __init__(self, *owners: Any) -> None:
        self.own = list(_search(owners))

    def seed(self, *place: int) -> None:
        first, *others = np.random.SeedSequence(place).generate_state(1 + len(self.own)).tolist()
        seed_globals(first)
        for generator, seed in zip(self.own, others, strict=True):
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            elif isinstance(generator, (np.random.RandomState, random.Random)):
                generator.seed(seed)
            else:  # albumentations' set_random_seed would give all the steps of a pipeline the same draws
                generator.set_random_state(np.random.default_rng(seed), random.Random(seed))


def _search(owners: Iterable[Any]) -> Iterator[Any]:
    """Nearest first, in an order that is the same in every process."""
    queue, seen = list(owners), set()
    for item in itertools.islice(queue, MOST_OBJECTS):  # grows while it is read
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, GENERATORS) or hasattr(type(item), "set_random_state"):
                yield item
            else:
                queue += [part for part in _parts(item) if not isinstance(part, _PLAIN)]


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, (list, tuple, dict)):
        return itertools.islice(item.values() if isinstance(item, dict) else item, MOST_ITEMS)
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, (types.MethodType, types.BuiltinMethodType)):
        return item.__self__, getattr(item, "__func__", None)
    if isinstance(item, (staticmethod, classmethod)):
        return [item.__func__]
    if isinstance(item, types.FunctionType):
        return _named_by(item) if _is_users(item.__module__) else ()
    if isinstance(item, types.ModuleType):
        return vars(item).values() if _is_users(item.__name__) else ()
    if isinstance(item, type):
        return [*vars(item).values(), *item.__bases__] if _is_users(item.__module__) else ()
    return [*getattr(item, "__dict__", {}).values(), type(item)]


def _named_by(function: types.FunctionType) -> list[Any]:
    """Its defaults, its closure and the globals that it uses, such as a `transform` from another cell."""
    codes, names = [function.__code__], list[str]()
    for code in codes:  # grows while it is read
        names += code.co_names
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    return [function.__defaults__, function.__kwdefaults__, *cells, *map(function.__globals__.get, names)]


def _is_users(module: str) -> bool:
    """Whether it is a notebook or a file of the user's, rather than an installed library."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = "-packages" in path or path.startswith(_STANDARD_LIBRARY) or module in sys.builtin_module_names
    return not installed and module.partition(".")[0] != "kitlib"
