"""Which of several training processes this is. Everything that needs to know asks here."""

import os
import sys
from typing import Any


def rank() -> int:
    group = _joined()
    return group.get_rank() if group else int(os.environ.get("RANK", "0"))


def world() -> int:
    """How many processes there are."""
    group = _joined()
    return group.get_world_size() if group else int(os.environ.get("WORLD_SIZE", "1"))


def is_first() -> bool:
    """The first process prints and writes for all."""
    return rank() == 0


def _joined() -> Any:
    """torch.distributed, once the processes have met. Until then, the launcher's variables tell."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_initialized() else None
