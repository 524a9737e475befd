"""Which of several training processes this is. Everything that needs to know asks here."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

_alone = False


def rank() -> int:
    group = _joined()
    return 0 if _alone else group.get_rank() if group else int(os.environ.get("RANK", "0"))


def world() -> int:
    """How many processes there are."""
    group = _joined()
    return 1 if _alone else group.get_world_size() if group else int(os.environ.get("WORLD_SIZE", "1"))


def is_first() -> bool:
    """The first process prints and writes for all."""
    return rank() == 0


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within the block, this process works as if it were the only one, also for other libraries that ask torch."""
    global _alone
    group = sys.modules["torch.distributed"].group
    everyone, group.WORLD, _alone = group.WORLD, None, True
    try:
        yield
    finally:
        group.WORLD, _alone = everyone, False


def _joined() -> Any:
    """torch.distributed, once the processes have met. Until then, the launcher's variables tell."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_initialized() else None
