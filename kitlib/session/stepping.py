"""The optimizer step under mixed precision. It reads nothing back from the device."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from kitlib.base.errors import UserError
from kitlib.session import processes
from kitlib.session.devices import Device


class Stepper:
    def __init__(self, device: Device, clip: float, scaler_state: dict[str, Any]) -> None:
        self.device, self.clip = device, clip
        self.scaler = device.scaler()
        self._scaler_state = scaler_state
        if scaler_state:
            self.scaler.load_state_dict(scaler_state)

    def scaler_state(self) -> dict[str, Any]:
        """A session that does not scale hands on what it found."""
        return self.scaler.state_dict() or self._scaler_state

    def backward(self, loss: torch.Tensor, share: float) -> None:
        # As data rather than as a constant, the share leaves a compiled graph the same.
        (weight,) = self.device.put(torch.tensor([share], dtype=torch.float32))
        self.scaler.scale(loss * weight).backward()

    def update(self, optimizer: torch.optim.Optimizer, followers: Sequence[Any]) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        processes.sum_gradients(parameters, self.device.group)
        if self.clip:
            self.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, self.clip)
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()
        with warnings.catch_warnings():  # when the scaler skips the first update, the schedule still moves on
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for follower in followers:
                follower.step()


def require_plain_step(follower: Any, caller: str) -> None:
    try:
        inspect.signature(follower.step).bind()
    except (TypeError, AttributeError):
        raise UserError(
            f"{caller}.step calls step() of the {type(follower).__name__} without arguments, which it does not take.\n"
            f"Leave it out of {caller}.step, and step it yourself."
        ) from None
