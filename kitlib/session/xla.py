"""The TPU: every chip from one process (SPMD), with batches cut along their first axis."""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch

from kitlib.base.errors import UserError
from kitlib.session.devices import COMPILE_SECONDS, Device

if os.environ.get("PJRT_DEVICE") == "CPU":
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # without a TPU there is no metadata server to ask
# Otherwise every operation that works in place is traced twice, the second time only to check its shapes.
os.environ.setdefault("TORCH_DISABLE_FUNCTIONALIZATION_META_REFERENCE", "1")

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as counters
import torch_xla.distributed.spmd as spmd
import torch_xla.runtime as runtime

from kitlib.session import xla_ops


class Xla(Device):
    kind = "xla"

    def __init__(self, precision: str, compile: bool) -> None:
        super().__init__(precision, compile)
        if self.shards > 1 or precision == "fp16":
            raise UserError('A TPU trains from one process, in bf16 or fp32.\nSet processes=1 and precision="auto".')
        if os.environ.get("PJRT_DEVICE") != "CPU":  # the doctor's graphs then serve training. A CPU cannot reload any
            os.environ.setdefault("XLA_PERSISTENT_CACHE_PATH", str(Path(tempfile.gettempdir(), "kitlib-xla")))
        if xla_ops.USABLE:
            xla_ops.install_batch_norm()
        if not runtime.is_spmd():
            runtime.use_spmd()
        self.where = torch_xla.device()
        self.shards = runtime.global_runtime_device_count()
        self.mesh = spmd.Mesh(np.arange(self.shards), (self.shards,), ("batch",))
        self.static, self.compile_seconds = True, COMPILE_SECONDS
        self.precision = "bf16" if precision == "auto" else precision

    def describe(self) -> str:
        real = runtime.device_type() == "TPU"
        return f"{self.shards} TPU chips" if real else f"{self.shards} virtual XLA devices on the CPU (not a TPU)"

    def place(self, model: torch.nn.Module) -> torch.nn.Module:
        return model.to(self.where)

    def layout(self, model: torch.nn.Module) -> torch.memory_format:
        return torch.contiguous_format  # the compiler chooses its own

    def put_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.dim() or len(tensor) % self.shards:  # such as the boxes of one image
            return self.put(tensor)
        sharding = spmd.ShardingSpec(self.mesh, ("batch", *[None] * (tensor.dim() - 1)))
        return xm.send_cpu_data_to_device([tensor.contiguous()], self.where, sharding)[0]

    def clip(self, parameters: list[torch.Tensor], limit: float) -> None:
        if xla_ops.USABLE:
            xla_ops.clip(parameters, limit)
        else:
            super().clip(parameters, limit)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch_xla.manual_seed(seed)

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        # Gathered inside the graph. Reading a tensor that is still in parts would compile a new graph each time.
        # This is spmd.mark_sharding without its import of JAX, which would be a second claimant to the TPU.
        torch_xla._XLAC._xla_mark_sharding(tensor, self.mesh.get_op_sharding((None,) * tensor.dim()))
        return tensor

    def flush(self) -> None:
        torch_xla.sync()

    def wait(self) -> None:
        torch_xla.sync(wait=True)  # this waits only until the step is dispatched
        xm.wait_device_ops()

    def compilations(self) -> int:
        data = counters.metric_data("CompileTime")
        return data[0] if data else 0
