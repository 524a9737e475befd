"""A GPU, or one of several."""

import os

import torch
import torch.distributed as dist

from kitlib.base.errors import UserError
from kitlib.session.devices import Device
from kitlib.session.processes import PATIENCE
from kitlib.session.randomness import seed_globals


class Cuda(Device):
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
