"""The optimizer step under mixed precision. It reads nothing back from the device."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.session.devices import Device
from kitlib.session.kept import parameters_of


class Stepper:
    def __init__(self, device: Device, clip: float, scaler_state: dict[str, Any]) -> None:
        self.device, self.clip = device, clip
        self.scaler = device.scaler()
        self._scaler_state = scaler_state
        self._updated: list[torch.optim.Optimizer] = []  # in this step
        self.exchanges: dict[Any, Any] = {}  # between processes, as they have agreed in this epoch
        if scaler_state:
            self.scaler.load_state_dict(scaler_state)

    def scaler_state(self) -> dict[str, Any]:
        """A session that does not scale hands on what it found."""
        return self.scaler.state_dict() or self._scaler_state

    def backward(self, loss: torch.Tensor, share: float) -> None:
        # As data rather than as a constant, the share leaves a compiled graph the same.
        (weight,) = self.device.put(torch.tensor([share], dtype=torch.float32))
        self.scaler.scale(loss * weight).backward()

    def update(self, loss: torch.Tensor, share: float, steppers: Sequence[Any], models: list[torch.nn.Module]) -> None:
        """A step's last backward pass, and then a step of the optimizer and of each that follows it."""
        optimizers = [steppers[0], *(item for item in steppers[1:] if isinstance(item, torch.optim.Optimizer))]
        parameters = [parameter for item in optimizers for parameter in parameters_of(item)]
        if ranks.world() > 1:
            from kitlib.session.gradients import summing

            with summing(self.exchanges, parameters, models, self.device.group):
                self.backward(loss, share)
        else:
            self.backward(loss, share)
        if self.clip:
            for item in optimizers:
                self.scaler.unscale_(item)
            self.device.clip(parameters, self.clip)
        for item in optimizers:
            self.scaler.step(item)
            item.zero_grad()
        self.scaler.update()
        self._updated += optimizers
        with warnings.catch_warnings():  # when the scaler skips the first update, the schedule still moves on
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for follower in steppers[1:]:
                if not isinstance(follower, torch.optim.Optimizer):
                    follower.step()

    def clear_stray_gradients(self) -> None:
        """A later loss may reach what an earlier optimizer trains, as a generator's reaches the discriminator."""
        for optimizer in self._updated[:-1]:
            optimizer.zero_grad()
        self._updated.clear()


def require_plain_step(follower: Any, caller: str) -> None:
    try:
        inspect.signature(follower.step).bind()
    except (TypeError, AttributeError):
        raise UserError(
            f"{caller}.step calls step() of the {type(follower).__name__} without arguments, which it does not take.\n"
            f"Leave it out of {caller}.step, and step it yourself."
        ) from None
