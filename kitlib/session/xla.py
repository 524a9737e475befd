"""The TPU: every chip from one process (SPMD), with batches cut along their first axis.

The host traces every operation anew in every step, which can limit the chips. So BatchNorm, clipping and AdamW are
each written here as a single operation of XLA.
"""

import functools
import math
import operator
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kitlib.base.errors import UserError
from kitlib.session.amp import COMPILE_SECONDS, Device

if os.environ.get("PJRT_DEVICE") == "CPU":
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # without a TPU there is no metadata server to ask
# Otherwise every operation that works in place is traced twice, the second time only to check its shapes.
os.environ.setdefault("TORCH_DISABLE_FUNCTIONALIZATION_META_REFERENCE", "1")

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as counters
import torch_xla.distributed.spmd as spmd
import torch_xla.runtime as runtime
from torch_xla.core.xla_builder import Op, Type
from torch_xla.core.xla_op_registry import register


class Xla(Device):
    kind = "xla"

    def __init__(self, precision: str, compile: bool) -> None:
        super().__init__(precision, compile)
        if self.shards > 1 or precision == "fp16":
            raise UserError('A TPU trains from one process, in bf16 or fp32.\nSet processes=1 and precision="auto".')
        if any(os.environ.get(name, "") not in ("", "0") for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")):
            raise UserError("XLA_USE_BF16 or XLA_DOWNCAST_BF16 is set.\nUnset it: kitlib uses bf16 where that is safe.")
        if os.environ.get("PJRT_DEVICE") != "CPU":  # the doctor's graphs then serve training. A CPU cannot reload any
            os.environ.setdefault("XLA_PERSISTENT_CACHE_PATH", str(Path(tempfile.gettempdir(), "kitlib-xla")))
        _install_batch_norm()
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
        used = [parameter for parameter in parameters if parameter.grad is not None]
        if used:
            _, *gradients = CLIP(*(parameter.grad for parameter in used), limit=limit)
            for parameter, gradient in zip(used, gradients, strict=True):
                parameter.grad = gradient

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


# BatchNorm from sums. XLA's own cannot be cut into parts, so each chip would gather the whole batch. Here the
# statistics are still those of the whole batch, and only sums for each channel pass between the chips.


@functools.cache
def _install_batch_norm() -> torch.library.Library:
    """For every tensor on XLA in this process, whichever module asks. It holds while the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm", _batch_norm, "AutogradXLA")
    return library


def _batch_norm(values: Any, weight: Any, bias: Any, mean: Any, var: Any, *options: Any) -> torch.Tensor:
    training, momentum, eps, _ = options
    weight, bias, mean, var = (
        values.new_full((values.shape[1],), neutral) if given is None else given
        for given, neutral in ((weight, 1), (bias, 0), (mean, 0), (var, 1))
    )
    return BatchNorm.apply(values, weight, bias, (mean, var), training, momentum, eps)


class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Any, weight: Any, bias: Any, running: Any, training: bool, momentum: float, eps: float
    ) -> torch.Tensor:
        share = torch.scalar_tensor(momentum, device=values.device)  # as data, since it may change from step to step
        result, mean, var, *moved = FORWARD(values, weight, bias, *running, share, training=training, eps=eps)
        for old, new in zip(running, moved, strict=False):
            old.copy_(new)
        ctx.save_for_backward(values, weight)
        ctx.statistics, ctx.options = (mean, var), {"training": training, "eps": eps}
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable  # a gradient of this gradient is an error
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return *BACKWARD(gradient, *ctx.saved_tensors, *ctx.statistics, **ctx.options), None, None, None, None


def _forward(values: Op, weight: Op, bias: Op, old_mean: Op, old_var: Op, share: Op, training: bool, eps: float) -> Op:
    exact, mean, var, moved = _exact(values), _exact(old_mean), _exact(old_var), []
    if training:
        mean = _mean(exact)
        centred = exact - _spread(mean, values)
        var, count = _mean(centred * centred), _count(values)
        unbiased = var * var.scalar_like(count / max(count - 1, 1))
        for old, new in (old_mean, mean), (old_var, unbiased):
            moved.append(_like(_exact(old) + _exact(share) * (new - _exact(old)), old))
    gain = _exact(weight) * (var + var.scalar_like(eps)).rsqrt()
    result = (exact - _spread(mean, values)) * _spread(gain, values) + _spread(_exact(bias), values)
    return Op.tuple([_like(result, values), mean, var, *moved])


def _backward(gradient: Op, values: Op, weight: Op, mean: Op, var: Op, training: bool, eps: float) -> Op:
    gradient, inverse = _exact(gradient), (var + var.scalar_like(eps)).rsqrt()
    normal = (_exact(values) - _spread(mean, values)) * _spread(inverse, values)
    of_bias, of_weight, count = _mean(gradient), _mean(gradient * normal), mean.scalar_like(_count(values))
    if training:  # the statistics follow the values too
        gradient = gradient - _spread(of_bias, values) - normal * _spread(of_weight, values)
    of_values = gradient * _spread(_exact(weight) * inverse, values)
    return Op.tuple([_like(of_values, values), _like(of_weight * count, weight), _like(of_bias * count, weight)])


FORWARD, BACKWARD = register("batch_norm", _forward), register("batch_norm_backward", _backward)


def _exact(values: Op) -> Op:
    return values.cast(Type.F32)


def _like(values: Op, other: Op) -> Op:
    return values.cast(other.shape().dtype)


def _count(values: Op) -> int:
    """Of the values in one channel."""
    sizes = values.shape().sizes
    return math.prod(sizes) // sizes[1]


def _mean(values: Op) -> Op:
    axes = [0, *range(2, values.shape().rank)]
    total = values.reduce(Op.zero(values.builder(), Type.F32), lambda first, second: first + second, axes)
    return total / total.scalar_like(_count(values))


def _spread(of_channels: Op, values: Op) -> Op:
    return of_channels.broadcast_in_dim(values.shape().sizes, [1])


# Clipping and AdamW. PyTorch's own take a dozen operations for each parameter, which is most of a step's tracing.


def _clip(*gradients: Op, limit: float) -> Op:
    exact, zero = list(map(_exact, gradients)), Op.zero(gradients[0].builder(), Type.F32)
    norm = functools.reduce(operator.add, [(part * part).reduce_all(zero, operator.add) for part in exact]).sqrt()
    factor = (norm.scalar_like(limit) / (norm + norm.scalar_like(1e-6))).min(norm.ones_like())
    return Op.tuple([norm, *(_like(part * factor, old) for part, old in zip(exact, gradients, strict=True))])


class AdamW(torch.optim.AdamW):
    """Its state is that of PyTorch's, so a run moves between devices. Rates and counts reach the graph as data."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if closure or any(group["amsgrad"] or group["maximize"] for group in self.param_groups):
            return super().step(closure)
        for group in self.param_groups:
            by_count: dict[int, list[torch.Tensor]] = {}  # a layer that is sometimes skipped falls behind
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_count.setdefault(self._counted(parameter), []).append(parameter)
            for count, parameters in by_count.items():
                self._update(group, count, parameters)
        return None

    def _counted(self, parameter: torch.Tensor) -> int:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.tensor(0.0)
            # Zeros from the host are data, as the moments will be, so the first step needs no graph of its own.
            for name in "exp_avg", "exp_avg_sq":
                state[name] = torch.zeros(parameter.shape, dtype=parameter.dtype).to(parameter.device)
        state["step"] += 1
        return int(state["step"])

    def _update(self, group: dict[str, Any], count: int, parameters: list[torch.Tensor]) -> None:
        lr, (first, second), states = float(group["lr"]), group["betas"], [self.state[item] for item in parameters]
        numbers = [1 - lr * group["weight_decay"], lr / (1 - first**count), (1 - second**count) ** 0.5]
        numbers += [1 - first, 1 - second, group["eps"]]
        tensors = [
            tensor
            for parameter, state in zip(parameters, states, strict=True)
            for tensor in (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"])
        ]
        results = iter(ADAMW(torch.tensor(numbers).to(parameters[0].device), *tensors))
        for parameter, state in zip(parameters, states, strict=True):
            parameter.copy_(next(results))
            state["exp_avg"], state["exp_avg_sq"] = next(results), next(results)


def _adamw(numbers: Op, *tensors: Op) -> Op:
    kept, rate, correction, first, second, eps = (numbers.slice([at], [at + 1]).reshape([]) for at in range(6))
    results = []
    for at in range(0, len(tensors), 4):
        weights, gradient, mean, square = map(_exact, tensors[at : at + 4])
        mean, square = mean + first * (gradient - mean), square + second * (gradient * gradient - square)
        weights = kept * weights - rate * mean / (square.sqrt() / correction + eps)
        results += [_like(result, tensors[at]) for result in (weights, mean, square)]
    return Op.tuple(results)


CLIP, ADAMW = register("clip", _clip), register("adamw", _adamw)
