"""BatchNorm from sums. XLA's own operation cannot be cut into parts, so each chip would gather the whole batch.

The statistics are still those of the whole batch, and only sums for each channel pass between the chips.
"""

import functools
import math
from typing import Any

import torch
from torch_xla.core.xla_builder import Op, Type
from torch_xla.core.xla_op_registry import register


@functools.cache
def install() -> torch.library.Library:
    """For every tensor on XLA in this process, whichever module asks. It holds while the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm", _batch_norm, "AutogradXLA")
    return library


def _batch_norm(
    values: torch.Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> torch.Tensor:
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
        ctx.save_for_backward(values, weight, bias)
        ctx.statistics, ctx.options = (mean, var), {"training": training, "eps": eps}
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        inputs, unused = ctx.saved_tensors, (None,) * 4
        if not torch.is_grad_enabled():
            return *BACKWARD(*gradients, *inputs[:2], *ctx.statistics, **ctx.options), *unused
        # A gradient of this gradient is wanted, so autograd has to see the arithmetic.
        inputs = [item if item.requires_grad else item.detach().requires_grad_() for item in inputs]
        result = _traced(*inputs, *ctx.statistics, **ctx.options)
        return *torch.autograd.grad(result, inputs, gradients, create_graph=True), *unused


def _traced(values: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, eps: float) -> torch.Tensor:
    exact, axes = values.float().movedim(1, -1), list(range(values.dim() - 1))
    if training:
        mean = exact.mean(axes)
        var = (exact - mean).square().mean(axes)
    return ((exact - mean) * (var + eps).rsqrt() * weight + bias).movedim(-1, 1).to(values.dtype)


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
