"""The optimizer step under mixed precision, with accumulation and clipping. It reads nothing back from the device."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.session.devices import Device
from kitlib.session.distributed import sum_gradients
from kitlib.session.state import parameters_of, unwrapped


class Stepper:
    def __init__(self, device: Device, clip: float, scaler_state: dict[str, Any]) -> None:
        self.device, self.clip = device, clip
        self.scaler = device.scaler()
        self._scaler_state = scaler_state
        self._updated: list[Optimizer] = []  # in this step
        self._accumulated: dict[torch.Tensor, torch.Tensor] = {}  # each parameter's gradient from earlier batches
        if scaler_state:
            self.scaler.load_state_dict(scaler_state)

    def scaler_state(self) -> dict[str, Any]:
        """A session that does not scale hands on what it found."""
        return self.scaler.state_dict() or self._scaler_state

    def train_step(
        self, loss: torch.Tensor, share: float, update: bool, optimizer: Optimizer, followers: Sequence[Any]
    ) -> None:
        """Backward from `share` of the loss. With `update`, then step the optimizers and all that follows them."""
        optimizers = [optimizer, *(item for item in followers if isinstance(item, Optimizer))]
        parameters = [parameter for item in optimizers for parameter in parameters_of(item)]
        self._put_back(parameters)
        # As data rather than as a constant, the share leaves a compiled graph the same.
        (weight,) = self.device.put(torch.tensor([share], dtype=torch.float32))
        self.scaler.scale(loss * weight).backward()
        if not update:
            self._set_aside(parameters)
            return
        if ranks.world() > 1:
            sum_gradients(parameters, self.device.group)
        self._update(optimizers, parameters)
        for follower in followers:
            if not isinstance(follower, Optimizer):
                follower.step()

    def _set_aside(self, parameters: list[torch.Tensor]) -> None:
        """Between the batches of one step, gradients wait where a leftover `zero_grad()` cannot clear them."""
        for parameter in parameters:
            if parameter.grad is not None:
                self._accumulated[parameter], parameter.grad = parameter.grad, None

    def _put_back(self, parameters: list[torch.Tensor]) -> None:
        if not self._accumulated:
            return
        for parameter in parameters:
            earlier = self._accumulated.pop(parameter, None)
            if earlier is not None:  # the loop may have called backward itself since then
                parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)

    def _update(self, optimizers: list[Any], parameters: list[torch.Tensor]) -> None:
        if self.clip:
            for optimizer in optimizers:
                self.scaler.unscale_(optimizer)
            self.device.clip(parameters, self.clip)
        for optimizer in optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
            # The scaler may skip the first update. The schedule moves on all the same, and need not warn of that.
            vars(unwrapped(optimizer))["_opt_called"] = True
        self.scaler.update()
        self._updated += optimizers

    def end_step(self) -> None:
        """A later loss may reach what an earlier optimizer trains, as a generator's reaches the discriminator."""
        for optimizer in self._updated[:-1]:
            optimizer.zero_grad()
        self._updated.clear()

    def abandon_step(self, optimizers: list[Optimizer]) -> None:
        """No checkpoint holds the gradients of half a step, so no session may use them."""
        self._accumulated.clear()
        for optimizer in optimizers:
            optimizer.zero_grad()


def require_plain_step(follower: Any, caller: str) -> None:
    try:
        inspect.signature(follower.step).bind()
    except (TypeError, AttributeError):
        raise UserError(
            f"{caller}.step calls step() of the {type(follower).__name__} without arguments, which it does not take.\n"
            f"Leave it out of {caller}.step, and step it yourself."
        ) from None
