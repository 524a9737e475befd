"""Several training processes: how they meet, decide together and exchange tensors. With one, all of it is free."""

import datetime
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kitlib.base import ranks
from kitlib.session.clock import Paused

T = TypeVar("T")
PATIENCE = datetime.timedelta(hours=24)  # the others may wait hours for the first one's cache


def join() -> None:
    """Meet the other processes, if torchrun or kitlib's launcher started several."""
    if ranks.world() > 1 and not dist.is_initialized():
        meeting = os.environ.get("KITLIB_RENDEZVOUS", "env://")
        dist.init_process_group("gloo", meeting, PATIENCE, world_size=ranks.world(), rank=ranks.rank())


@functools.cache
def decision_group(everyone: Any) -> Any:
    """Decisions travel over gloo, so that they never wait for a GPU. The user may have begun with NCCL alone."""
    return dist.new_group(backend="gloo", timeout=PATIENCE) if dist.get_backend(everyone) == "nccl" else everyone


def gather(value: T) -> list[T]:
    """Every process's value, in order of rank."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * ranks.world()
    dist.all_gather_object(values, value, decision_group(dist.group.WORLD))
    return values


def agree(urgency: int) -> int:
    """The highest urgency that any process has, so that all save and stop together."""
    if not dist.is_initialized():
        return urgency
    shared = torch.tensor([urgency], dtype=torch.int64)
    dist.all_reduce(shared, dist.ReduceOp.MAX, decision_group(dist.group.WORLD))
    return int(shared)


def shared_pause(reason: str | None) -> Paused:
    """For a pause that all have agreed on: the reason of the first process that had one."""
    return Paused(next(filter(None, gather(reason))))


def on_first(work: Callable[[], T]) -> T:
    """Do `work` in the first process while the others wait. All get its result, or its pause."""
    result: Any = None
    if ranks.is_first():
        try:
            result = work()
        except Paused as pause:
            result = pause
    result = gather(result)[0]
    if isinstance(result, Paused):
        raise result
    return result


def share(tensors: Iterable[torch.Tensor], group: Any) -> None:
    """Give every process the first one's values."""
    for tensor in tensors if dist.is_initialized() else ():
        dense = tensor.detach().contiguous()
        dist.broadcast(dense, 0, group)
        tensor.detach().copy_(dense)
