"""Several training processes: how they meet, decide together and exchange tensors. With one, all of it is free."""

import datetime
import functools
import itertools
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


class GradientSum:
    """Sums gradients over the processes, in one flat all_reduce for each dtype.

    DistributedDataParallel would wrap the model and fix its trainable layers. Here a loop keeps its own module, and
    may freeze, thaw or skip layers at any step, in any process.
    """

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        alike: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
        for parameter in dict.fromkeys(parameters):
            alike.setdefault((parameter.dtype, parameter.device), []).append(parameter)
        self._buffers = [_FlatGradients(members) for members in alike.values()]

    def all_reduce(self, group: Any) -> None:
        for buffer in self._buffers:
            buffer.gather()
            dist.all_reduce(buffer.flat, group=group)
            buffer.hand_back()


class _FlatGradients:
    """One buffer, with a place for each parameter's gradient, and then a flag for each: whether any process has one."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.parameters, sizes = parameters, [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes) + len(sizes))
        *parts, self.flags = self.flat.split([*sizes, len(sizes)])
        self.places = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for part, parameter in zip(parts, parameters, strict=True)
        ]
        self.all_here = torch.ones_like(self.flags)

    def gather(self) -> None:
        gradients = [parameter.grad for parameter in self.parameters]
        here, flags = [gradient is not None for gradient in gradients], self.all_here
        if not all(here):
            torch._foreach_zero_([place for place, used in zip(self.places, here, strict=True) if not used])
            flags = torch.tensor(here, dtype=flags.dtype).to(flags.device, non_blocking=True)
        present = [gradient for gradient in gradients if gradient is not None]
        torch._foreach_copy_([*itertools.compress(self.places, here), self.flags], [*present, flags])

    def hand_back(self) -> None:
        """What no process has used stays without a gradient, so that weight decay leaves it alone."""
        used = [parameter.grad is not None for parameter in self.parameters]
        if not all(used):  # only then is the device waited for
            used = self.flags.tolist()
        for parameter, place in itertools.compress(zip(self.parameters, self.places, strict=True), used):
            parameter.grad = place
