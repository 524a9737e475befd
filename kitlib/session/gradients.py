"""How several processes arrive at the same gradients."""

from typing import Any

import torch
import torch.distributed as dist

from kitlib.session.processes import decision_group


def sum_gradients(parameters: list[torch.Tensor], group: Any) -> None:
    """One all-reduce an optimizer step. With no wrapper round the model, a loop may freeze or skip layers at will."""
    users = torch.tensor([int(parameter.grad is not None) for parameter in parameters])
    dist.all_reduce(users, group=decision_group(dist.group.WORLD))
    gradients = []
    for parameter, count in zip(parameters, users.tolist(), strict=True):
        if count:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
    flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
    dist.all_reduce(flat, group=group)
    for gradient, part in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
        gradient.copy_(part.view(gradient.shape))
