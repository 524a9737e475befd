"""Mixed precision, and all else that differs between devices. devices.py has the GPU, and xla.py the TPU."""

import contextlib
from typing import Any

import torch

from kitlib.base import ranks
from kitlib.runs.checkpoint import map_tensors
from kitlib.session.dataloader import seed_globals

COMPILE_SECONDS = 180.0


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
        if torch.cuda.is_initialized():  # every GPU: a loop may go there by itself, or use DataParallel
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
