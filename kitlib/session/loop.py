"""The loop that saves itself and goes on where it stopped. `kit.Session` and a recipe's fold each hold one.

The user's code runs between the yields of `epochs` and `batches`. Before each piece of it, `_before` asks the clock
whether there is time, and saves or pauses. State is saved only between optimizer steps. No random state is stored: the
generators are seeded from the place in the run.

On resuming, the program runs again from its top. The kept objects are restored when the loop over epochs begins. If
the pause fell inside an epoch they are restored once more at its batches, which undoes what the top of that epoch has
just done for the second time.
"""

import contextlib
import dataclasses
import enum
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch.nn import Module
from torch.optim import Optimizer

from kitlib.base import checks, ranks
from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.runs.checkpoint import Checkpoint, Checkpoints, snapshot
from kitlib.session import distributed
from kitlib.session.amp import Stepper, require_plain_step
from kitlib.session.clock import TIME_IS_UP, Clock, Paused
from kitlib.session.dataloader import EpochSlice, MicroBatch, Source, StatefulLoader, length_of, open_source
from kitlib.session.devices import Device
from kitlib.session.seeds import seed_at
from kitlib.session.state import Kept, first_not_finite, is_plain, is_schedule

# The moments of an epoch at which the generators are seeded. Batch n is moment FIRST_BATCH + n.
EPOCH_START, AFTER_BATCHES, FIRST_BATCH = 0, 1, 2
OUTSIDE_THE_LOOP = 2**31 - 1
WARM_AFTER = 2  # steps that may compile or tune, and are timed apart from the others

# Opens what is left of an epoch, given the source, the slice and the loader's length.
Reader = Callable[[Source, EpochSlice, int | None], contextlib.AbstractContextManager[Iterator[MicroBatch]]]


class Urgency(enum.IntEnum):
    GO_ON = 0
    SAVE = 1
    PAUSE = 2
    OVERDUE = 3  # a process was interrupted by the alarm, and is in no state to be saved


class Stop(NamedTuple):
    """All processes have agreed to save, and perhaps to pause after that."""

    pause: Paused | None


@dataclasses.dataclass
class LoopState:
    """How far the loop has got. These are the keys of a checkpoint's "loop"."""

    seed: tuple[int, ...]
    epoch: int = 0
    position: int | None = None  # this epoch's optimizer steps; None until its batches are asked for
    steps: int = 0  # of all epochs
    exhausted: bool = False  # this epoch's batches are all done
    loop: int = 0  # which of the program's loops over epochs this is, from 1; 0 where a checkpoint does not say
    broken_loops: int = 0  # loops over epochs up to this one were left for good, the last by `break`

    @classmethod
    def of(cls, loop: dict[str, Any]) -> "LoopState":
        return cls(**{field.name: loop[field.name] for field in dataclasses.fields(cls) if field.name in loop})


class TrainLoop:
    """`caller` is the user's name for its holder, for messages. `written` is told of each checkpoint that is saved."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        clock: Clock,
        device: Device,
        *,
        seed: tuple[int, ...],
        save_minutes: float,
        clip: float,
        caller: str,
        written: Callable[[Checkpoint], None] = lambda checkpoint: None,
    ) -> None:
        self.clock, self.device = clock, device
        self._seed, self._save_seconds, self._clip, self._caller = seed, save_minutes * 60, clip, caller
        self._written = written
        self.extend: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint  # adds the holder's entries
        self.kept = Kept()
        self.placed: list[Module] = []

        self.loops_begun = 0  # over epochs, in this session
        self.asked_for_batches = False  # in this epoch
        self.source: Source | None = None  # reads the last loader that was passed to `batches`
        self.saving = False  # a file is being written, which the alarm must not interrupt
        self.fallback: Checkpoint | None = None  # a state to save if the user's code is cut short before the next one
        self.raised: Paused | None = None  # remembered, because a bare `except` may swallow it
        self._saved_at = clock.now()
        self._steps_here = 0  # in this session
        self._free_steps = 0  # that several processes have agreed to take before they decide anything again
        self._loader: Any = None
        self._micro_batch: MicroBatch | None = None  # the one that the user's loop holds
        self._stepped = False  # on that batch
        self._open_batches: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self.load_checkpoint(checkpoints)

    def load_checkpoint(self, checkpoints: Checkpoints) -> None:
        """Go on from the newest in this folder, if any. The kept objects get their state when the loop begins."""
        self.checkpoints = checkpoints
        self.found = checkpoints.latest()  # let go once all is restored
        found = self.found or {}
        self.state = LoopState.of(found.get("loop", {"seed": self._seed}))
        self.stepper = Stepper(self.device, self._clip, found.get("scaler", {}))
        self._loader_state = found.get("loader")  # until a loader takes it
        self._unsaved = not self.found  # whether the state may differ from the last checkpoint

    def use(self, device: Device) -> None:
        """Change the device, before the first step."""
        self.device = device
        self.stepper = Stepper(device, self._clip, self.stepper.scaler_state())

    def place(self, model: Module) -> Module:
        self.device.place(model)
        distributed.share(model.state_dict().values(), self.device.group)
        self.placed.append(model)
        return model

    def keep(self, objects: dict[str, Any]) -> None:
        objects = {name: item for name, item in objects.items() if item is not None}
        replaced = {name for name, item in objects.items() if self.kept.objects.get(name, item) is not item}
        self.kept.add(objects)
        if self.loops_begun:  # what is stored under a replaced name may be its predecessor's state
            self._restore([name for name in objects if name not in replaced])
        else:  # notes may be read before the loop. The rest waits: a schedule that is yet to be made changes the rate
            self._restore([name for name, item in objects.items() if is_plain(item)])

    def seed(self, moment: int, epoch: int | None = None) -> None:
        epoch = self.state.epoch if epoch is None else epoch
        self.device.seed(seed_at(*self.state.seed, epoch, moment, ranks.rank()))

    # Epochs

    def epochs(
        self, count: int, stop: Callable[[], bool] = lambda: False, before_epoch: Callable[[], None] | None = None
    ) -> Iterator[int]:
        """`before_epoch` saves or pauses between epochs, for a holder that has its own rule for that."""
        if not self.kept.objects:
            raise UserError("Nothing would be saved.\nCall keep(model=..., optimizer=...) before the loop over epochs.")
        self._begin_loop(idle=self.state.epoch >= count)
        while self.state.epoch < count and not stop():
            if before_epoch:
                before_epoch()
            else:
                self._before("epoch start")
            self._unsaved = True
            self.kept.begin_epoch()
            self.seed(EPOCH_START)
            yield self.state.epoch
            self.end_epoch()
        if self.state.loop == self.loops_begun and self.state.position is None:
            self.found = None  # it is from this loop's end, and must not undo what the code after the loop does

    def _begin_loop(self, idle: bool) -> None:
        if not self.loops_begun:
            self.kept.begin_loop()
        self.loops_begun += 1
        if idle and self.state.loop > self.loops_begun:  # a later stage was saved, with optimizers of its own
            objects = self.kept.objects.items()
            self._restore([name for name, item in objects if not (isinstance(item, Optimizer) or is_schedule(item))])
            return
        self._restore(self.kept.objects, whole=self.state.position is None)
        if self.state.loop or not idle:  # a checkpoint that names no loop may belong to any that follows
            self.state.loop = self.loops_begun

    def end_epoch(self) -> None:
        self.repeat_pause()
        self.leave_batches()
        if not self.asked_for_batches:
            self.fallback = None
        self.state = dataclasses.replace(self.state, epoch=self.state.epoch + 1, position=None, exhausted=False)
        self.asked_for_batches = False
        self.found = None

    # Batches

    def batches(self, loader: Any, accumulate: int, read: Reader | None = None) -> Generator[Any, None, None]:
        """`read` is for a holder that looks at the data as it passes."""
        batches = self._batches(loader, checks.whole("accumulate", accumulate, 1), read or _read)
        self._open_batches = weakref.ref(batches)  # weak, so that a `break` ends it and its workers at once
        return batches

    def leave_batches(self) -> None:
        """End a batch loop that was left by `break` while something, such as a progress bar, still holds it."""
        batches = self._open_batches()
        if batches:
            batches.close()

    def _batches(self, loader: Any, accumulate: int, read: Reader) -> Generator[Any, None, None]:
        if self.asked_for_batches or not self.loops_begun:
            raise UserError("batches() was called outside epochs(), or twice in one.\nCall it once in each epoch.")
        self.asked_for_batches = True
        self._finish_restoring()
        source, length = self._open(loader), length_of(loader)
        self.state.position = self.state.position or 0
        part = EpochSlice(self.state.seed, self.state.epoch, self.state.position * accumulate, accumulate)
        with read(source, part, length) as micro_batches:
            if not self.state.exhausted:
                yield from self._hand_out(micro_batches, part, length)
            if not self.state.position:
                raise UserError(
                    f"The loader gave no batch in epoch {self.state.epoch + 1}, so nothing would be trained.\nWith "
                    "drop_last=True, lower batch_size to the number of rows or less. Make a generator anew each epoch."
                )
        self.state.exhausted = True
        for model in self.placed:  # each process has BatchNorm statistics of its own, and all must validate alike
            distributed.share(model.buffers(), self.device.group)
        self._before("epoch end")
        self.seed(AFTER_BATCHES)
        self.fallback = self.snapshot()

    def _open(self, loader: Any) -> Source:
        if self.source is None or loader is not self._loader:
            self._loader, self.source = loader, open_source(loader, self.source, self._keep_time_while_replaying)
            if isinstance(self.source, StatefulLoader) and self._loader_state is not None:
                loader.load_state_dict(self._loader_state)
            self._loader_state = None
        return self.source

    def _hand_out(self, micro_batches: Iterator[MicroBatch], part: EpochSlice, length: int | None) -> Iterator[Any]:
        between_steps = True
        for number in itertools.count(part.first):
            left = math.inf if length is None else length - number
            if between_steps and left > 0:
                # Rather pause before the last step than after it: code after the loop may read what the loop has set.
                last = left <= part.accumulate and self._steps_here > 0
                self._before("step" if self._steps_here >= WARM_AFTER else "first step", "epoch end" if last else None)
            micro_batch = next(micro_batches, None)
            if micro_batch is None:
                return
            batch = self.device.send(micro_batch.batch) if self.placed else micro_batch.batch
            self.seed(FIRST_BATCH + number)
            self._micro_batch, self._stepped = micro_batch, False
            try:
                yield batch
            except GeneratorExit:  # the loop was left by `break`
                if self._stepped and micro_batch.updates:
                    self._count_step()
                else:
                    self.stepper.abandon_step(self.kept.of_type(Optimizer))
                raise
            finally:
                self._micro_batch = None
            if ranks.world() > 1 and not (self._stepped or self._wrapped_in_ddp()):
                raise UserError(
                    f"A batch passed without {self._caller}.step.\nSeveral processes share their gradients there."
                )
            self.device.flush()
            between_steps = micro_batch.updates
            if micro_batch.updates:
                self._count_step()
            if micro_batch.exhausts:
                return

    @property
    def after_batches(self) -> bool:
        """Whether the code between the batch loop and the epoch's end is running. `fallback` is the state before it."""
        return self.asked_for_batches and self.state.exhausted and self.fallback is not None

    # Steps

    def step(self, loss: torch.Tensor, optimizer: Optimizer, followers: tuple[Any, ...]) -> None:
        followers = tuple(follower for follower in followers if follower is not None)
        self._check_step(loss, optimizer, followers)
        micro_batch = self._micro_batch or MicroBatch(None, 1 / ranks.world(), updates=True)
        self._stepped = True
        self.stepper.train_step(loss, micro_batch.share, micro_batch.updates, optimizer, followers)
        if self.source is None:  # the loop has batches of its own
            self.device.flush()
            self._count_step()

    def _check_step(self, loss: torch.Tensor, optimizer: Optimizer, followers: tuple[Any, ...]) -> None:
        caller = self._caller
        for item in (optimizer, *followers):
            if not self.kept.holds(item):
                raise UserError(f"The {type(item).__name__} would be lost in a pause.\nPass it to {caller}.keep too.")
        if not self._steps_here:
            for follower in followers:
                require_plain_step(follower, caller)
        if loss.device.type != self.device.kind:
            raise UserError(
                f"The loss is on {loss.device}, not on {self.device.describe()}.\nUse {caller}.place(model)."
            )
        if ranks.world() > 1 and not (self.placed or self._wrapped_in_ddp()):
            raise UserError(f"Each process may have begun with other weights.\nUse {caller}.place(model).")

    def _wrapped_in_ddp(self) -> bool:
        return bool(self.kept.of_type(torch.nn.parallel.DistributedDataParallel))

    def _count_step(self) -> None:
        self.stepper.end_step()
        if self.state.position is not None:
            self.state.position += 1
        self.state.steps += 1
        self._steps_here += 1
        self.clock.count_step()

    # When to save and to pause

    def _before(self, work: str, then: str | None = None) -> None:
        """Save if it is due. Pause unless there is time for `work` and `then`. All processes do the same."""
        self.repeat_pause()
        plain_step = work == "step" and not then
        if plain_step and self._free_steps:
            self._free_steps -= 1
            self.clock.begin(work)
            return
        stop = self.decide(self.clock.objection(work, then), ahead=plain_step)
        if stop:
            self.carry_out(stop)
            self.clock.begin(work)

    def decide(self, reason_to_pause: str | None, ahead: bool = False) -> Stop | None:
        """With `ahead`, several processes also settle how many steps may follow without another decision."""
        until_save = self._saved_at + self._save_seconds - self.clock.now()
        if reason_to_pause:
            urgency = self.agree(Urgency.PAUSE)
        elif until_save <= 0:
            urgency = self.agree(Urgency.SAVE)
        else:
            free_steps = self.clock.safe_steps(until_save) if ahead and ranks.world() > 1 else 0
            urgency = self.agree(Urgency.GO_ON, free_steps)
        if urgency == Urgency.GO_ON:
            return None
        return Stop(distributed.shared_pause(reason_to_pause) if urgency == Urgency.PAUSE else None)

    def agree(self, urgency: Urgency, free_steps: int = 0) -> Urgency:
        # One maximum tells both: the highest urgency, or without any, the fewest free steps as a negative number.
        highest = distributed.agree(urgency or -free_steps)
        self._free_steps = max(-highest, 0)
        if highest == Urgency.OVERDUE and urgency != Urgency.OVERDUE:
            self.pause(Paused(TIME_IS_UP))
        return Urgency(max(highest, 0))

    def carry_out(self, stop: Stop, taken: Checkpoint | None = None) -> None:
        self.save_checkpoint(taken)
        if stop.pause:
            self.pause(stop.pause)

    def pause(self, pause: Paused) -> NoReturn:
        self.raised = pause
        raise pause

    def repeat_pause(self) -> None:
        """After a swallowed pause nothing more may be trained or saved: some of the work in between was skipped."""
        if self.raised:
            raise self.raised

    def _keep_time_while_replaying(self) -> None:
        reason = self.clock.objection("replay")
        if reason:
            self.pause(Paused(reason))

    # Checkpoints

    def save_checkpoint(self, taken: Checkpoint | None = None) -> None:
        """Write a snapshot that was `taken`, or else the present state, unless the last checkpoint holds it."""
        if taken or self._unsaved:
            self.clock.begin("save")
            self.write(taken or self.snapshot())
            self.clock.begin(None)
            self.fallback = None
            self._unsaved = self.asked_for_batches

    def snapshot(self) -> Checkpoint:
        """A copy of all state on the CPU. Weights that have diverged are refused, and so replace no good ones."""
        self.device.flush()
        checkpoint = {
            "loop": dataclasses.asdict(self.state),
            "scaler": self.stepper.scaler_state(),
            **self.kept.save(in_epoch=self.state.position is not None),
        }
        if isinstance(self.source, StatefulLoader):
            checkpoint["loader"] = snapshot(self._loader.state_dict(), "The loader's state_dict")
        elif self._loader_state is not None:
            checkpoint["loader"] = self._loader_state
        checkpoint = self.extend(checkpoint)
        for name, item in self.kept.objects.items():
            if isinstance(item, Module):
                self.require_finite(name, checkpoint["kept"][name])
        return checkpoint

    def write(self, checkpoint: Checkpoint, final: bool = False) -> None:
        self.saving = True
        try:
            if ranks.is_first():
                self.checkpoints.save(checkpoint, keep_previous=not final)
                self._written(checkpoint)
        finally:
            self.saving = False
        self._saved_at = self.clock.now()

    def _restore(self, names: Collection[str], whole: bool = True) -> None:
        if self.found:
            self.kept.restore(names, self.found, self.device.where, whole)

    def _finish_restoring(self) -> None:
        if self.state.position is not None:  # again, to undo what the top of the epoch has just repeated
            self._restore(self.kept.objects)
        odd = self.found["kept"].keys() ^ self.kept.objects.keys() if self.found else ()
        if odd:
            warn(f"{', '.join(sorted(odd))}: in the checkpoint or in keep(), but not in both, and so not restored.")
        if not self.state.steps:
            self.kept.check_for_omissions(self._caller)
        self.found = None

    def require_finite(self, name: str, weights: dict[str, Any]) -> None:
        key = first_not_finite(weights)
        if key:
            raise self.diverged(f"{name}.{key} holds NaN or infinity")

    def diverged(self, what: str) -> UserError:
        return UserError(
            f"Training diverged in epoch {self.state.epoch + 1}: {what}. This state was not saved, and the last "
            'checkpoint is intact.\nIf fp16 overflowed, go on with precision="fp32". Otherwise check the loss and the '
            "targets, or start a new run with a lower lr."
        )


def _read(source: Source, part: EpochSlice, length: int | None) -> contextlib.closing[Any]:
    return contextlib.closing(source.micro_batches(part))
