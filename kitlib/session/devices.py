"""Choosing the device, and the GPU."""

import importlib.util
import os

import torch
import torch.distributed as dist

from kitlib.base.errors import UserError
from kitlib.base.machine import has_tpu
from kitlib.session.amp import Device
from kitlib.session.distributed import PATIENCE

KINDS = ("auto", "cpu", "cuda", "xla")
PRECISIONS = ("auto", "fp32", "fp16", "bf16")
CLICKS = (
    "On Kaggle, open the notebook's editor and choose Settings > Accelerator > {}, then run it again. "
    "Kaggle gives GPUs and TPUs only to an account that is verified by phone."
)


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


def select(kind: str = "auto", precision: str = "auto", compile: bool = False) -> Device:
    kind = resolve(kind)
    if kind == "xla":
        from kitlib.session.xla import Xla

        return Xla(precision, compile)
    if kind == "cuda":
        return Cuda(precision, compile)
    return Device(precision, compile)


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

    def wait(self) -> None:
        torch.cuda.synchronize(self.where)
