"""How several processes arrive at the same gradients: summed in a few buckets, each sent while backward goes on.

No wrapper is put round the model, so a loop keeps its own module and may freeze or skip layers. DDP's reducer would
take a device operation for every parameter; this takes two for each bucket.
"""

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from kitlib.session import processes

# Where buckets end, as shares of all gradients. Nothing overlaps the last one, so it is small.
ENDS = (0.5, 0.9)


class Bucket:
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

    def send(self, group: Any) -> Any:
        gradients = [parameter.grad for parameter in self.parameters]
        flags = self.all_here
        if not all(here := [gradient is not None for gradient in gradients]):
            torch._foreach_zero_([place for place, used in zip(self.places, here, strict=True) if not used])
            flags = torch.tensor(here, dtype=flags.dtype).to(flags.device, non_blocking=True)
        present = [gradient for gradient in gradients if gradient is not None]
        torch._foreach_copy_([*itertools.compress(self.places, here), self.flags], [*present, flags])
        return dist.all_reduce(self.flat, group=group, async_op=True)

    def hand_over(self) -> None:
        """What no process has used stays without a gradient, so that weight decay leaves it alone."""
        used = [parameter.grad is not None for parameter in self.parameters]
        if not all(used):  # only then is the device waited for
            used = self.flags.tolist()
        for parameter, place in itertools.compress(zip(self.parameters, self.places, strict=True), used):
            parameter.grad = place


class Exchange:
    """For the parameters of one step's optimizers. Those of `models` are taken to get gradients from last to first."""

    def __init__(self, parameters: list[torch.Tensor], models: Sequence[torch.nn.Module], group: Any) -> None:
        self.group, self.parameters = group, parameters
        # A recipe may choose by chance what to freeze, and each process has draws of its own.
        trainable = map(any, zip(*processes.gather([item.requires_grad for item in parameters]), strict=True))
        order = {id(item): place for place, item in enumerate(p for model in models for p in model.parameters())}
        chosen = sorted(itertools.compress(parameters, trainable), key=lambda item: -order.get(id(item), -1))
        self.buckets = _buckets(chosen)
        self.bucket_of = {id(item): number for number, bucket in enumerate(self.buckets) for item in bucket.parameters}
        self.frozen = [item for item in parameters if id(item) not in self.bucket_of]

    def is_outdated(self) -> bool:
        """Any process may thaw a layer by itself, so an optimizer that holds frozen ones costs a decision a step."""
        return bool(self.frozen and processes.agree(any(item.requires_grad for item in self.frozen)))

    @contextlib.contextmanager
    def summing(self, overlap: bool) -> Iterator[None]:
        """Every process sends the buckets in the same order."""
        missing = [sum(item.requires_grad for item in bucket.parameters) for bucket in self.buckets]
        arrived: list[int] = []
        sent: list[Any] = []

        def arrive(parameter: torch.Tensor) -> None:
            arrived.append(id(parameter))
            missing[self.bucket_of[id(parameter)]] -= 1
            while len(sent) < len(self.buckets) and missing[len(sent)] <= 0:
                sent.append(self.buckets[len(sent)].send(self.group))

        with contextlib.ExitStack() as hooks:
            for parameter in self.parameters if overlap else ():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(arrive))
            yield
        self._finish(sent)
        if len(set(arrived)) < len(arrived):  # a shared weight under reentrant checkpointing: some came too late
            self._finish([])
        for bucket in self.buckets:
            bucket.hand_over()

    def _finish(self, sent: list[Any]) -> None:
        for work in [*sent, *(bucket.send(self.group) for bucket in self.buckets[len(sent) :])]:
            work.wait()  # on a GPU, only its stream waits


def summing(
    known: dict[Any, Exchange], parameters: list[torch.Tensor], models: Sequence[torch.nn.Module], group: Any
) -> contextlib.AbstractContextManager[None]:
    """Round a backward pass. The processes agree on an exchange when it is not `known`, or a layer has thawed."""
    key = tuple(map(id, parameters))
    if key not in known or known[key].is_outdated():
        known[key] = Exchange(list(dict.fromkeys(parameters)), models, group)
    wrapped = any(isinstance(model, torch.nn.parallel.DistributedDataParallel) for model in models)
    return known[key].summing(overlap=not wrapped)  # DDP is at work on the gradients until backward ends


def _buckets(parameters: list[torch.Tensor]) -> list[Bucket]:
    reached = list(itertools.accumulate(parameter.numel() for parameter in parameters))
    members: dict[tuple[Any, ...], list[torch.Tensor]] = {}
    for parameter, end in zip(parameters, reached, strict=True):
        part = bisect.bisect(ENDS, (end - parameter.numel()) / max(reached[-1], 1))
        members.setdefault((part, parameter.dtype, parameter.device), []).append(parameter)
    return [Bucket(same) for same in members.values()]
