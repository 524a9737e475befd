"""What differs between the CPU, GPUs and several processes, behind one small interface. xla.py adds the TPU."""

import contextlib
import dataclasses
import datetime
import importlib.util
import os
import random
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from kitlib.config import Config
from kitlib.errors import UserError
from kitlib.feed.loader import Batch
from kitlib.training.clock import Paused

T = TypeVar("T")
CLICKS = "On Kaggle, open the notebook's editor and choose Settings > Accelerator > {}, then run it again."
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def has_tpu() -> bool:
    """Looks at installed packages only: importing torch_xla would claim the TPU for this process."""
    installed = all(importlib.util.find_spec(name) for name in ("torch_xla", "libtpu"))
    return installed and os.environ.get("PJRT_DEVICE", "TPU") == "TPU"


def available(kind: str) -> bool:
    if kind == "xla":
        return has_tpu() or bool(os.environ.get("PJRT_DEVICE") == "CPU" and importlib.util.find_spec("torch_xla"))
    return kind != "cuda" or torch.cuda.is_available()


def resolve(kind: str) -> str:
    if kind == "auto":
        return "cuda" if torch.cuda.is_available() else "xla" if has_tpu() else "cpu"
    if not available(kind):
        what, choice = ("GPU", "GPU T4 x2") if kind == "cuda" else ("TPU", "TPU v5e-8")
        raise UserError(
            f'device="{kind}", but this machine has no {what}, or it is switched off.\n'
            f'{CLICKS.format(choice)} To go without it, set device="cpu".'
        )
    return kind


def select(config: Config) -> "Device":
    kind = resolve(config.device)
    if kind == "xla":
        from kitlib.training.xla import Xla

        return Xla(config)
    return Cuda(config) if kind == "cuda" else Device(config)


def join() -> None:
    """Meet the other processes, if torchrun or kitlib's launcher started several."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        # Decisions travel over gloo, so they never wait for a GPU. The others may wait hours for the first's cache.
        dist.init_process_group(
            "gloo",
            init_method=os.environ.get("KITLIB_RENDEZVOUS", "env://"),
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            timeout=datetime.timedelta(hours=24),
        )


def gather(value: T) -> list[T]:
    """Every process's value, in order of rank."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def shared_pause(reason: str | None) -> Paused:
    """For a pause that all have agreed on: the reason of the first process that had one."""
    return Paused(next(filter(None, gather(reason))))


def on_first(work: Callable[[], T]) -> T:
    """Do `work` in the first process while the others wait. All get its result, or its pause."""
    result: Any = None
    if not dist.is_initialized() or dist.get_rank() == 0:
        try:
            result = work()
        except Paused as pause:
            result = pause
    result = gather(result)[0]
    if isinstance(result, Paused):
        raise result
    return result


class Device:
    """The CPU, in one process or several."""

    kind = "cpu"
    static = False  # whether every batch must have the same shape
    compile_seconds = 0.0  # what to allow for a first step before one was measured
    group: Any = None  # carries tensors between processes

    def __init__(self, config: Config) -> None:
        self.config = config
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.shards = self.world  # a batch is cut into this many equal parts
        self.where = torch.device("cpu")
        self.precision = "fp32" if config.precision == "auto" else config.precision
        if config.compile:
            self.static, self.compile_seconds = True, 180.0

    def describe(self) -> str:
        return "the CPU" + (f" in {self.world} processes" if self.world > 1 else "")

    def place(self, model: torch.nn.Module) -> torch.nn.Module:
        model.to(self.where)
        layout = self.layout(model)
        for parameter in model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=layout)
        if self.config.compile:
            model.compile()  # in place, so that the weights keep their names
        return model

    def layout(self, model: torch.nn.Module) -> torch.memory_format:
        """Channels-last is faster, but breaks the `x.view(len(x), -1)` of many hand-written models."""
        from_timm = any(hasattr(module, "pretrained_cfg") for module in model.modules())
        return torch.channels_last if from_timm else torch.contiguous_format

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.where, non_blocking=True)

    def send(self, batch: Batch) -> Batch:
        parts: dict[str, Any] = {
            name: self.put_rows(part) for name, part in vars(batch).items() if torch.is_tensor(part)
        }
        return dataclasses.replace(batch, **parts)

    def put_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.put(tensor)

    def feed(self, batches: Iterable[Batch]) -> Generator[tuple[Batch, int], None, None]:
        """Each batch on the device, with its count of real rows. The next is already on its way."""
        ahead = None
        for batch in batches:
            sent = self.send(batch), int(batch.valid.sum())
            if ahead:
                yield ahead
            ahead = sent
        if ahead:
            yield ahead

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.kind, DTYPES[self.precision])

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.kind if self.precision == "fp16" else "cpu", enabled=self.precision == "fp16")

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """Mark a result that the host is going to read."""
        return tensor

    def flush(self) -> None:
        """Run what was queued. Only XLA needs telling."""

    def compilations(self) -> int | None:
        return None

    @contextlib.contextmanager
    def advising_on_batch_size(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if "more than 1 value per channel" in str(error):
                raise UserError(
                    f"At batch_size={self.config.batch_size} on {self.describe()}, BatchNorm has only one value to "
                    "learn from.\nUse a larger batch_size or a larger size."
                ) from error
            if not isinstance(error, torch.OutOfMemoryError) and "RESOURCE_EXHAUSTED" not in str(error):  # XLA's words
                raise
            size, accumulate = self.config.batch_size, self.config.accumulate
            parts = next((parts for parts in range(2, size + 1) if size % (parts * self.shards) == 0), 0)
            advice = "Use a smaller size or a smaller model."
            if parts:
                advice = f"Set batch_size={size // parts} and accumulate={accumulate * parts}: the same step in parts."
            raise UserError(
                f"Training on {self.describe()} ran out of memory at batch_size={size}.\n{advice}"
            ) from error

    def agree(self, urgency: int) -> int:
        """The highest urgency that any process has, so that all save and stop together."""
        if self.world > 1:
            dist.all_reduce(shared := torch.tensor([urgency]), dist.ReduceOp.MAX)
            return int(shared)
        return urgency

    def share(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give every process the first one's values."""
        for tensor in tensors if self.world > 1 else ():
            dist.broadcast(flat := tensor.detach().contiguous(), 0, self.group)
            tensor.detach().copy_(flat)

    def sum_gradients(self, parameters: list[torch.Tensor]) -> None:
        """One all-reduce an optimizer step. With no wrapper, a recipe may freeze or skip layers at any time."""
        if self.world == 1:
            return
        dist.all_reduce(used := torch.tensor([int(parameter.grad is not None) for parameter in parameters]))
        grads = []
        for parameter, count in zip(parameters, used.tolist(), strict=True):
            if count:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                grads.append(parameter.grad)
        dist.all_reduce(flat := torch.cat([grad.reshape(-1) for grad in grads]), group=self.group)
        for grad, part in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(part.view(grad.shape))


class Cuda(Device):
    kind = "cuda"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        index = int(os.environ.get("LOCAL_RANK", "0"))
        if index >= torch.cuda.device_count():
            raise UserError(f"There are more processes than GPUs.\nSet processes={torch.cuda.device_count()}.")
        self.where = torch.device("cuda", index)
        torch.cuda.set_device(self.where)
        if config.precision == "auto":  # a T4 claims bf16 too, but only emulates it
            self.precision = "bf16" if torch.cuda.get_device_capability(self.where)[0] >= 8 else "fp16"
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(config.deterministic, warn_only=True)
        torch.backends.cudnn.deterministic = config.deterministic
        torch.backends.cudnn.benchmark = not config.deterministic
        self.copies = torch.cuda.Stream(self.where)
        if self.world > 1:
            self.group = dist.new_group(backend="nccl")

    def describe(self) -> str:
        return f"{self.world} x {torch.cuda.get_device_name(self.where)}"

    def put_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(self.copies):  # the copy overlaps the step that is still running
            copy = self.put(tensor if tensor.is_pinned() else tensor.pin_memory())
        torch.cuda.current_stream().wait_stream(self.copies)
        copy.record_stream(torch.cuda.current_stream())
        return copy

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.cuda.manual_seed(seed)
