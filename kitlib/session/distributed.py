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
    if dist.is_initialized():
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0, group)
            tensor.detach().copy_(dense)


def sum_gradients(parameters: list[torch.Tensor], group: Any) -> None:
    """Sum over the processes, in one flat all_reduce for each dtype.

    DistributedDataParallel would wrap the model and fix its trainable layers. Here a loop keeps its own module, and
    may freeze, thaw or skip layers at any step, in any process.
    """
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
    for parameter in dict.fromkeys(parameters):
        by_dtype.setdefault(parameter.dtype, []).append(parameter)
    for dtype, members in by_dtype.items():
        used = [item.grad is not None for item in members]
        gradients = [torch.zeros_like(item) if item.grad is None else item.grad for item in members]
        flags = torch.tensor(used, dtype=dtype).to(members[0].device, non_blocking=True)
        flat = torch._utils._flatten_dense_tensors([*gradients, flags])
        dist.all_reduce(flat, group=group)
        *sums, flags = torch._utils._unflatten_dense_tensors(flat, [*gradients, flags])
        torch._foreach_copy_(gradients, sums)
        if not all(used):  # only then is the device waited for
            # What no process has used stays without a gradient, so that weight decay leaves it alone.
            for parameter, gradient, users in zip(members, gradients, flags.tolist(), strict=True):
                parameter.grad = gradient if users else None
