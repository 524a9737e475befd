"""What this process may use. In a container the usual calls report the host."""

import contextlib
import importlib.util
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([count, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def memory() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for (limit,) in limits)])


def has_tpu() -> bool:
    """Looks at installed packages only: importing torch_xla would claim the TPU for this process."""
    installed = all(importlib.util.find_spec(name) for name in ("torch_xla", "libtpu"))
    return installed and os.environ.get("PJRT_DEVICE", "TPU") == "TPU"


def free_disk(folder: Path) -> int:
    """Free bytes where `folder` is, or will be."""
    folder = folder.absolute()
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.path.exists(path))).free


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in the named files, for our control group and each one above it. Version 2 names no controller."""
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            for path in (own := Path(group.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    texts = [(CGROUPS / controller / path / name).read_text() for name in names]
                    yield [int(word) for text in texts for word in text.split()]
