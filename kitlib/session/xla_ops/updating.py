"""Clipping and AdamW. PyTorch's own take a dozen operations for each parameter, which is most of a step's tracing."""

import functools
import operator
from typing import Any

import torch
from torch_xla.core.xla_builder import Op, Type
from torch_xla.core.xla_op_registry import register

from kitlib.session.xla_ops import USABLE


def clip(parameters: list[torch.Tensor], limit: float) -> None:
    """As `torch.nn.utils.clip_grad_norm_`."""
    if used := [parameter for parameter in parameters if parameter.grad is not None]:
        _, *gradients = CLIP(*(parameter.grad for parameter in used), limit=limit)
        for parameter, gradient in zip(used, gradients, strict=True):
            parameter.grad = gradient


def _clip(*gradients: Op, limit: float) -> Op:
    exact, zero = [gradient.cast(Type.F32) for gradient in gradients], Op.zero(gradients[0].builder(), Type.F32)
    norm = functools.reduce(operator.add, [(part * part).reduce_all(zero, operator.add) for part in exact]).sqrt()
    factor = (norm.scalar_like(limit) / (norm + norm.scalar_like(1e-6))).min(norm.ones_like())
    return Op.tuple(
        [norm, *((part * factor).cast(old.shape().dtype) for part, old in zip(exact, gradients, strict=True))]
    )


class AdamW(torch.optim.AdamW):
    """Its state is that of PyTorch's, so a run moves between devices. Rates and counts reach the graph as data."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if closure or not USABLE or any(group["amsgrad"] or group["maximize"] for group in self.param_groups):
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
        if not (state := self.state[parameter]):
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
        weights, gradient, mean, square = (tensor.cast(Type.F32) for tensor in tensors[at : at + 4])
        mean, square = mean + first * (gradient - mean), square + second * (gradient * gradient - square)
        weights = kept * weights - rate * mean / (square.sqrt() / correction + eps)
        results += [result.cast(tensors[at].shape().dtype) for result in (weights, mean, square)]
    return Op.tuple(results)


CLIP, ADAMW = register("clip", _clip), register("adamw", _adamw)
