"""A loop that saves itself and goes on where it stopped. `Session` offers it to any code; `Fold` builds on it."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kitlib.base.checks import Location
from kitlib.config import Config
from kitlib.errors import UserError
from kitlib.feed.loader import Batch, Loader
from kitlib.files import locked
from kitlib.kaggle import environment
from kitlib.report import say, warn
from kitlib.training.checkpoint import Checkpoints, load_module, snapshot
from kitlib.training.clock import Clock, Paused, process_start
from kitlib.training.devices import Device, has_tpu, shared_pause

GO_ON, SAVE, PAUSE = 0, 1, 2


def start_clock(config: Config) -> Clock:
    hours, most = config.hours, environment.TPU_HOURS if has_tpu() else environment.HOURS
    if environment.on_kaggle() and hours > most:
        warn(f"hours={hours:g}, but Kaggle ends this session after {most:g}. The run pauses before that.")
        hours = most
    return Clock(hours, config.margin_minutes, environment.session_start(process_start()), config.session_steps)


def _load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Its kernels and memory layout belong to this session's device, not to the last one's."""
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=False):
        saved.update({key: group[key] for key in ("fused", "foreach", "capturable") if key in group})
    optimizer.load_state_dict(state)
    vars(optimizer)["_opt_called"] = True  # or a schedule stepped at the epoch's end warns that no step came before
    for parameter, moments in optimizer.state.items():
        for key, value in moments.items():
            if torch.is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
                moments[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


class Loop:
    def __init__(self, folder: Path, clock: Clock, device: Device, seed: tuple[int, ...]) -> None:
        self._checkpoints, self._clock, self._device = Checkpoints(folder), clock, device
        self._saved = self._checkpoints.latest()
        self._saved_at = time.monotonic()
        self._kept: dict[str, Any] = {}
        self._started = self._entered = False
        self._warm = 0  # steps taken since this object was made
        # `position` counts this epoch's optimizer steps, and is None until its batches are asked for.
        self._state: dict[str, Any] = {"seed": seed, "epoch": 0, "position": None, "steps": 0}
        if self._saved:
            self._state = self._saved["loop"]

    def keep(self, **objects: Any) -> None:
        """Save these with every checkpoint, and restore them on resume. None is skipped."""
        objects = {name: item for name, item in objects.items() if item is not None}
        for name, item in objects.items():
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise UserError(
                    f"keep({name}=...) got a {type(item).__name__}.\nIt needs state_dict and load_state_dict."
                )
            if not isinstance(item, (torch.nn.Module, torch.optim.Optimizer)):
                snapshot(item.state_dict(), name)  # fail now rather than at the first save
        self._kept |= objects
        if self._started:
            self._restore(objects)

    def _restore(self, objects: dict[str, Any]) -> None:
        if self._saved is None:
            return
        for name, item in objects.items():
            if name not in self._saved["kept"]:
                continue
            state = snapshot(self._saved["kept"][name])
            try:
                if isinstance(item, torch.optim.Optimizer):
                    _load_optimizer(item, state)
                elif isinstance(item, torch.nn.Module):
                    load_module(item, state)
                else:
                    item.load_state_dict(state)
            except (RuntimeError, ValueError, KeyError) as error:
                raise UserError(
                    f"The checkpoint in {self._checkpoints.folder} does not fit `{name}`: {error}\n"
                    "Build it as it was when the run began, or start a new run."
                ) from error
        for name, parameter in self._parameters():
            parameter.requires_grad_(self._saved["toggled"].get(name, parameter.requires_grad))

    def _parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        for name, item in self._kept.items():
            yield from item.named_parameters(name) if isinstance(item, torch.nn.Module) else ()

    def _seed(self, moment: int, epoch: int | None = None) -> None:
        """Random state follows from the place in the run, so none is stored and any device can go on."""
        place = [*self._state["seed"], self._state["epoch"] if epoch is None else epoch, moment, self._device.rank]
        self._device.seed(int(np.random.SeedSequence(place).generate_state(1)[0]))

    def _epochs(self, count: int) -> Iterator[int]:
        if not self._kept:
            raise UserError("Nothing would be saved.\nCall keep(model=..., optimizer=...) before the loop over epochs.")
        self._started = True
        self._trainable = {name: parameter.requires_grad for name, parameter in self._parameters()}
        self._restore(self._kept)
        first = self._state["epoch"]
        while self._state["epoch"] < count and not self._stopped_early():
            if self._state["epoch"] > first:
                self._boundary("epoch start")
            self._seed(0)
            yield self._state["epoch"]
            self._end_epoch()

    def _stopped_early(self) -> bool:
        return False

    def _end_epoch(self) -> None:
        self._state.update(epoch=self._state["epoch"] + 1, position=None)
        self._entered = False

    def _steps(self, loader: Loader, accumulate: int) -> Iterator[int]:
        """Seek the loader, then yield the number of each batch that is left. Saves only between optimizer steps."""
        if self._entered or not self._started:
            raise UserError("batches() was called outside epochs(), or twice in one.\nCall it once in each epoch.")
        self._entered = True
        state = self._state
        if self._saved and state["position"] is not None:
            self._restore(self._kept)  # again, to undo whatever the code at the top of the epoch has just repeated
        if self._saved and (odd := self._saved["kept"].keys() ^ self._kept.keys()):
            warn(f"{', '.join(sorted(odd))}: in the checkpoint or in keep(), but not in both, and so not restored.")
        self._saved = None
        state["position"] = state["position"] or 0
        first = min(state["position"] * accumulate, len(loader))
        loader.load_state_dict({**loader.state_dict(), "epoch": state["epoch"], "position": first})
        for number in range(first, len(loader)):
            if number % accumulate == 0:
                self._boundary("step" if self._warm >= 2 else "first step")
            self._seed(2 + number)
            self._updates = (number + 1) % accumulate == 0 or number + 1 == len(loader)  # this batch ends its group
            yield number
            self._device.flush()
            if self._updates:
                state["position"] += 1
                state["steps"] += 1
                self._warm += 1
                if self._clock.steps_left is not None:
                    self._clock.steps_left -= 1
        self._boundary("epoch end")
        self._seed(1)

    def _boundary(self, work: str) -> None:
        reason = self._clock.objection(work)
        due = time.monotonic() - self._saved_at >= self._device.config.save_minutes * 60
        urgency = self._device.agree(PAUSE if reason else SAVE if due else GO_ON)
        if urgency != GO_ON:
            self._clock.begin("save")
            self._write(self._snapshot())
            self._clock.begin(None if urgency == PAUSE else work)
        if urgency == PAUSE:
            raise shared_pause(reason)

    def _snapshot(self) -> dict[str, Any]:
        self._device.flush()
        kept = {name: snapshot(item.state_dict(), name) for name, item in self._kept.items()}
        for name, item in self._kept.items():
            if isinstance(item, torch.nn.Module):
                self._require_finite(name, kept[name])
        # Layers that the loop has frozen or thawed since it began: no state_dict holds that.
        now = {name: parameter.requires_grad for name, parameter in self._parameters()}
        toggled = {name: flag for name, flag in now.items() if flag != self._trainable.get(name, flag)}
        # The best weights are a snapshot already, and are replaced rather than changed.
        loop = {key: item if key == "best" else snapshot(item) for key, item in self._state.items()}
        return {"loop": loop, "kept": kept, "toggled": toggled}

    def _require_finite(self, name: str, weights: dict[str, Any]) -> None:
        for key, value in weights.items():
            if not isinstance(value, torch.Tensor) or value.sum().isfinite():  # the sum is the quick look
                continue
            # Other buffers, such as attention masks, may hold infinities on purpose.
            strict = key.endswith(("weight", "bias", "running_mean", "running_var"))
            if not (value.isfinite() if strict else ~value.isnan()).all():
                raise self._diverged(f"{name}.{key} holds NaN or infinity")

    def _diverged(self, what: str) -> UserError:
        return UserError(
            f"Training diverged in epoch {self._state['epoch'] + 1}: {what}. This state was not saved, and the last "
            'checkpoint is intact.\nIf fp16 overflowed, go on with precision="fp32". Otherwise check the loss and the '
            "targets, or start a new run with a lower lr."
        )

    def _write(self, state: dict[str, Any], final: bool = False) -> None:
        if self._device.rank == 0:
            self._checkpoints.save(state, keep_previous=not final)
        self._saved_at = time.monotonic()


class _AnyDevice(Device):
    def seed(self, seed: int) -> None:
        super().seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


class Session(Loop):
    """The clock and the checkpoints for a loop of your own. A pause leaves the `with` block and sets `paused`."""

    def __init__(
        self,
        out: Location,
        *,
        hours: float = 9.0,
        save_minutes: float = 5.0,
        session_steps: int | None = None,
        seed: int = 0,
    ) -> None:
        config = Config(hours=hours, save_minutes=save_minutes, session_steps=session_steps, seed=seed)
        super().__init__(Path(out), start_clock(config), _AnyDevice(config), (seed,))
        self.paused = False
        self._held = contextlib.ExitStack()

    def __enter__(self) -> "Session":
        self._held.enter_context(locked(self._checkpoints.folder))
        self._held.enter_context(self._clock.listening())
        where = f"epoch {self._state['epoch'] + 1}, step {self._state['steps']}"
        say(f"{self._checkpoints.folder}: " + (f"going on at {where}." if self._saved else "a new run."))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._held.close()
        self.paused = isinstance(error, Paused)
        if self.paused:
            say(f"Paused at step {self._state['steps']}: {error}. Run the same code again to go on.")
        return self.paused

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left."""
        yield from self._epochs(count)
        self._write(self._snapshot())

    def batches(self, loader: Loader, accumulate: int = 1) -> Iterator[Batch]:
        """This epoch's remaining batches. State is saved only after each `accumulate` of them."""
        if not isinstance(loader, Loader):
            raise UserError(f"A {type(loader).__name__} cannot go on in the middle of an epoch.\nPass a kit.Loader.")
        with contextlib.ExitStack() as stack:
            batches = None
            for _ in self._steps(loader, accumulate):
                batches = batches or stack.enter_context(contextlib.closing(iter(loader)))
                yield next(batches)
