"""What differs between devices, behind one small interface. The CPU and GPUs are here, the TPU in xla.py."""

import contextlib
import importlib.util
import os
from typing import Any

import torch
import torch.distributed as dist

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.machine import has_tpu
from kitlib.runs.checkpoint import map_tensors
from kitlib.session.dataloader import seed_globals
from kitlib.session.distributed import PATIENCE

KINDS = ("auto", "cpu", "cuda", "xla")
PRECISIONS = ("auto", "fp32", "fp16", "bf16")
CLICKS = (
    "On Kaggle, open the notebook's editor and choose Settings > Accelerator > {}, then run it again. "
    "Kaggle gives GPUs and TPUs only to an account that is verified by phone."
)
COMPILE_SECONDS = 180.0


def available(kind: str) -> bool:
    if kind == "xla":
        return has_tpu() or bool(os.environ.get("PJRT_DEVICE") == "CPU" and importlib.util.find_spec("torch_xla"))
    return kind != "cuda" or torch.cuda.is_available()


def resolve(kind: str) -> str:
    if kind == "auto":
        if torch.cuda.is_available():
            return "cuda"
        return "xla" if has_tpu() else "cpu"
    if not available(kind):
        what, choice = ("GPU", "GPU T4 x2") if kind == "cuda" else ("TPU", "TPU v5e-8")
        raise UserError(
            f'device="{kind}", but this machine has no {what}, or it is switched off.\n'
            f'{CLICKS.format(choice)} To go without it, set device="cpu".'
        )
    return kind


def select(kind: str = "auto", precision: str = "auto", compile: bool = False) -> "Device":
    kind = resolve(kind)
    if kind == "xla":
        from kitlib.session.xla import Xla

        return Xla(precision, compile)
    if kind == "cuda":
        return Cuda(precision, compile)
    return Device(precision, compile)


class Device:
    """The CPU, in one process or several."""

    kind = "cpu"
    static = False  # whether every batch must have the same shape
    compile_seconds = 0.0  # what to allow for a first step before one was measured
    group: Any = None  # carries tensors between processes

    def __init__(self, precision: str = "auto", compile: bool = False) -> None:
        self.where = torch.device("cpu")
        self.shards = ranks.world()  # a batch is cut into this many equal parts
        self.precision = "fp32" if precision == "auto" else precision
        self.compile = compile
        if compile:
            self.static, self.compile_seconds = True, COMPILE_SECONDS

    def describe(self) -> str:
        return "the CPU" + (f" in {self.shards} processes" if self.shards > 1 else "")

    def place(self, model: torch.nn.Module) -> torch.nn.Module:
        model.to(self.where)
        layout = self.layout(model)
        for parameter in model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=layout)
        if self.compile:
            model.compile()  # in place, so that the weights keep their names
        return model

    def layout(self, model: torch.nn.Module) -> torch.memory_format:
        """Channels-last is faster, but breaks the `x.view(len(x), -1)` of many hand-written models."""
        from_timm = any(hasattr(module, "pretrained_cfg") for module in model.modules())
        return torch.channels_last if from_timm else torch.contiguous_format

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.where, non_blocking=True)

    def put_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Like `put`, for a tensor whose first axis runs over a batch's examples."""
        return self.put(tensor)

    def send(self, batch: Any) -> Any:
        return map_tensors(batch, self.put_rows)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.kind, torch.float16 if self.precision == "fp16" else torch.bfloat16)

    def scaler(self) -> torch.amp.GradScaler:
        """One that does nothing, except in fp16."""
        return torch.amp.GradScaler(self.kind if self.precision == "fp16" else "cpu", enabled=self.precision == "fp16")

    def clip(self, parameters: list[torch.Tensor], limit: float) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, limit)

    def seed(self, seed: int) -> None:
        seed_globals(seed)
        if torch.cuda.is_initialized():  # also for a loop that puts its model there by itself
            torch.cuda.manual_seed_all(seed)

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """Mark a result that the host is going to read."""
        return tensor

    def flush(self) -> None:
        """Run what was queued. Only XLA needs telling."""

    def wait(self) -> None:
        """Return when the device has done all that it was given."""

    def compilations(self) -> int | None:
        return None


class Cuda(Device):
    """A GPU, or one of several."""

    kind = "cuda"

    def __init__(self, precision: str = "auto", compile: bool = False) -> None:
        super().__init__(precision, compile)
        index = int(os.environ.get("LOCAL_RANK", "0"))  # which of this machine's GPUs the launcher meant
        if index >= torch.cuda.device_count():
            raise UserError(f"There are more processes than GPUs.\nSet processes={torch.cuda.device_count()}.")
        self.where = torch.device("cuda", index)
        torch.cuda.set_device(self.where)
        if precision == "auto":  # a T4 claims bf16 too, but only emulates it
            self.precision = "bf16" if torch.cuda.get_device_capability(self.where)[0] >= 8 else "fp16"
        self.copies = torch.cuda.Stream(self.where)
        if self.shards > 1:
            self.group = dist.new_group(backend="nccl", timeout=PATIENCE)

    def describe(self) -> str:
        return f"{self.shards} x {torch.cuda.get_device_name(self.where)}"

    def put_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda:  # the loader has done it
            return self.put(tensor)
        with torch.cuda.stream(self.copies):  # the copy overlaps the step that is still running
            copy = self.put(tensor if tensor.is_pinned() else tensor.pin_memory())
        torch.cuda.current_stream().wait_stream(self.copies)
        copy.record_stream(torch.cuda.current_stream())
        return copy

    def seed(self, seed: int) -> None:
        seed_globals(seed)
        torch.cuda.manual_seed(seed)

    def wait(self) -> None:
        torch.cuda.synchronize(self.where)
