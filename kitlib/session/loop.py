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
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any, NoReturn

import torch
from torch.nn import Module
from torch.optim import Optimizer

from kitlib.base import checks, ranks
from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.runs.checkpoint import Checkpoint, Checkpoints, snapshot
from kitlib.session import distributed
from kitlib.session.clock import Clock, Paused
from kitlib.session.dataloader import BatchSource, EpochSlice, MicroBatch, length_of, open_source, seed_at
from kitlib.session.devices import Device
from kitlib.session.state import Kept, first_not_finite, is_plain, is_schedule, unwrapped

# The moments of an epoch at which the generators are seeded. Batch n is moment FIRST_BATCH + n.
EPOCH_START, AFTER_BATCHES, FIRST_BATCH = 0, 1, 2
OUTSIDE_THE_LOOP = 2**31 - 1
WARM_AFTER = 2  # steps that may compile or tune, and are timed apart from the others
GO_ON, SAVE, PAUSE = 0, 1, 2  # what is due; among several processes the highest counts
Watch = Callable[[Iterator[MicroBatch], EpochSlice, int | None], Iterator[MicroBatch]]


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
        self.source: BatchSource | None = None  # reads the last loader that was passed to `batches`
        self.saving = False  # a file is being written, which the alarm must not interrupt
        self.fallback: Checkpoint | None = None  # a state to save if the user's code is cut short before the next one
        self.raised: Paused | None = None  # remembered, because a bare `except` may swallow it
        self._saved_at = clock.now()
        self._steps_here = 0  # in this session
        self._free_steps = 0  # that several processes have agreed to take before they decide anything again
        self._loader: Any = None
        self._micro_batch: MicroBatch | None = None  # the one that the user's loop holds
        self._stepped: list[Optimizer] = []  # those that were given a loss on that batch
        self._accumulated: dict[torch.Tensor, torch.Tensor] = {}  # each weight's gradient from this step's batches
        self._open_batches: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self.load_checkpoint(checkpoints)

    def load_checkpoint(self, checkpoints: Checkpoints) -> None:
        """Go on from the newest in this folder, if any. The kept objects get their state when the loop begins."""
        self.checkpoints = checkpoints
        self.found = checkpoints.latest()  # the checkpoint to go on from; None again once all is restored
        found = self.found or {}
        self.state = LoopState.of(found.get("loop", {"seed": self._seed}))
        self._scaler_state = found.get("scaler", {})  # a session that does not scale hands it on
        self.use(self.device)
        self._loader_state = found.get("loader")  # until a loader takes it
        self._unsaved = not self.found  # whether the state may differ from the last checkpoint

    def use(self, device: Device) -> None:
        """Change the device, before the first step."""
        self.device, self.scaler = device, device.scaler()
        if self._scaler_state:
            self.scaler.load_state_dict(self._scaler_state)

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
        """`idle`: this loop has no epoch left to train."""
        if not self.loops_begun:
            self.kept.begin_loop()
        self.loops_begun += 1
        if idle and self.state.loop > self.loops_begun:  # a later stage was saved, with optimizers of its own
            objects = self.kept.objects.items()
            self._restore([name for name, item in objects if not (isinstance(item, Optimizer) or is_schedule(item))])
            return
        self._restore(self.kept.objects, all_groups=self.state.position is None)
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

    def batches(self, loader: Any, accumulate: int, watch: Watch | None = None) -> Generator[Any, None, None]:
        """`watch` may look at the data before the first step. It gets the loader's length too, and returns the data."""
        batches = self._batches(loader, checks.whole("accumulate", accumulate, 1), watch)
        self._open_batches = weakref.ref(batches)  # weak, so that a `break` ends it and its workers at once
        return batches

    def leave_batches(self) -> None:
        """End a batch loop that was left by `break` while something, such as a progress bar, still holds it."""
        batches = self._open_batches()
        if batches:
            batches.close()

    def _batches(self, loader: Any, accumulate: int, watch: Watch | None) -> Generator[Any, None, None]:
        if self.asked_for_batches or not self.loops_begun:
            raise UserError("batches() was called outside epochs(), or twice in one.\nCall it once in each epoch.")
        self.asked_for_batches = True
        self._finish_restoring()
        source, length = self._open(loader), length_of(loader)
        self.state.position = self.state.position or 0
        part = EpochSlice(self.state.seed, self.state.epoch, self.state.position * accumulate, accumulate)
        with contextlib.closing(source.micro_batches(part)) as opened:
            micro_batches = watch(opened, part, length) if watch else opened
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

    def _open(self, loader: Any) -> BatchSource:
        if self.source is None or loader is not self._loader:
            self._loader, self.source = loader, open_source(loader, self.source)
            if getattr(self.source, "is_stateful", False) and self._loader_state is not None:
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
            self._micro_batch, self._stepped = micro_batch, []
            try:
                yield batch
            except GeneratorExit:  # the loop was left by `break`
                if self._stepped and micro_batch.updates:
                    self._count_step()
                else:  # no checkpoint holds the gradients of half a step, so no session may use them
                    self._accumulated.clear()
                    for optimizer in self.kept.of_type(Optimizer):
                        optimizer.zero_grad()
                raise
            finally:
                self._micro_batch = None
            stay_in_sync = ranks.world() == 1 or (self.placed and self._stepped)
            if not (stay_in_sync or self.kept.of_type(torch.nn.parallel.DistributedDataParallel)):
                raise UserError(f"The processes would drift apart.\nUse {self._caller}.place and {self._caller}.step.")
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

    # The optimizer step. It reads nothing back from the device

    def train_step(self, loss: torch.Tensor, optimizer: Optimizer, followers: tuple[Any, ...]) -> None:
        """Backward under mixed precision. After a step's last batch, the optimizers update and the others follow."""
        followers = tuple(follower for follower in followers if follower is not None)
        for item in optimizer, *followers:
            if not self.kept.holds(item):
                raise UserError(f"The {type(item).__name__} would be lost in a pause.\nPass it to {self._caller}.keep.")
        if loss.device.type != self.device.kind:
            raise UserError(f"The loss is on {loss.device}, not {self.device.where}.\nUse {self._caller}.place(model).")
        optimizers = [optimizer, *(item for item in followers if isinstance(item, Optimizer))]
        parameters = [weight for item in optimizers for group in item.param_groups for weight in group["params"]]
        micro_batch = self._micro_batch or MicroBatch(None, 1 / ranks.world(), updates=True)
        self._backward(loss, micro_batch, parameters)
        if micro_batch.updates:
            self._update(optimizers, parameters, followers)
        if self._micro_batch:
            for earlier in self._stepped:  # this loss may reach their weights, as a generator's does a discriminator's
                earlier.zero_grad()
            self._stepped += optimizers
        if self.source is None:  # the loop has batches of its own
            self.device.flush()
            self._count_step()

    def _backward(self, loss: torch.Tensor, micro_batch: MicroBatch, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            earlier = self._accumulated.pop(parameter, None)
            if earlier is not None:  # the loop may have called backward itself since then
                parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)
        # As data rather than as a constant, the share leaves a compiled graph the same.
        (share,) = self.device.put(torch.tensor([micro_batch.share], dtype=torch.float32))
        self.scaler.scale(loss * share).backward()
        if not micro_batch.updates:  # the gradients wait where a leftover `zero_grad()` cannot clear them
            for parameter in parameters:
                if parameter.grad is not None:
                    self._accumulated[parameter], parameter.grad = parameter.grad, None

    def _update(self, optimizers: list[Optimizer], parameters: list[torch.Tensor], followers: tuple[Any, ...]) -> None:
        if ranks.world() > 1:
            distributed.sum_gradients(parameters, self.device.group)
        if self._clip:
            for optimizer in optimizers:
                self.scaler.unscale_(optimizer)
            self.device.clip(parameters, self._clip)
        for optimizer in optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
            # The scaler may skip the first update. The schedule moves on all the same, and need not warn of that.
            vars(unwrapped(optimizer))["_opt_called"] = True
        self.scaler.update()
        for follower in followers:
            if follower not in optimizers:
                follower.step()

    def _count_step(self) -> None:
        self._accumulated.clear()  # left if the loop skipped the step's last batch, and no checkpoint would hold them
        if self.state.position is not None:
            self.state.position += 1
        self.state.steps += 1
        self._steps_here += 1
        self.clock.count_step()

    # When to save and to pause

    def _before(self, work: str, then: str | None = None) -> None:
        """Save if it is due. Pause unless there is time for `work` and `then`. All processes do the same."""
        self.repeat_pause()
        is_plain_step = work == "step" and not then
        if is_plain_step and self._free_steps:
            self._free_steps -= 1
            self.clock.begin(work)
            return
        reason = self.clock.objection(work, then)
        due = self.decide(reason, ahead=is_plain_step and ranks.world() > 1)
        if due != GO_ON:
            self.carry_out(due, reason)
            self.clock.begin(work)

    def decide(self, reason_to_pause: str | None, ahead: bool = False) -> int:
        """What is due. With `ahead` the processes also settle how many steps may follow before they meet again."""
        until_save = self._saved_at + self._save_seconds - self.clock.now()
        due = PAUSE if reason_to_pause else SAVE if until_save <= 0 else GO_ON
        # One maximum tells both: the most that is due or, if nothing is, the fewest free steps as a negative number.
        highest = distributed.agree(-self.clock.free_steps(until_save) if ahead and due == GO_ON else due)
        self._free_steps = max(-highest, 0)
        return max(highest, GO_ON)

    def carry_out(self, due: int, reason_to_pause: str | None, taken: Checkpoint | None = None) -> None:
        self.save_checkpoint(taken)
        if due == PAUSE:
            self.pause(distributed.shared_pause(reason_to_pause))

    def pause(self, pause: Paused) -> NoReturn:
        self.raised = pause
        raise pause

    def repeat_pause(self) -> None:
        """After a swallowed pause nothing more may be trained or saved: some of the work in between was skipped."""
        if self.raised:
            raise self.raised

    # Checkpoints

    def save_checkpoint(self, taken: Checkpoint | None = None) -> None:
        """Write a snapshot that was `taken`, or else the present state, unless the last checkpoint holds it."""
        if taken or self._unsaved:
            self.clock.begin("save")
            self.write(taken or self.snapshot())
            self.clock.begin(None)
            self.fallback = None
            self._unsaved = self.asked_for_batches  # amid an epoch, the state is about to change again

    def snapshot(self) -> Checkpoint:
        """A copy of all state on the CPU. Weights that have diverged are refused, and so replace no good ones."""
        self.device.flush()
        checkpoint = {
            "loop": dataclasses.asdict(self.state),
            "scaler": self.scaler.state_dict() or self._scaler_state,
            **self.kept.save(in_epoch=self.state.position is not None),
        }
        if getattr(self.source, "is_stateful", False):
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

    def _restore(self, names: Collection[str], all_groups: bool = True) -> None:
        if self.found:
            self.kept.restore(names, self.found, self.device.where, all_groups)

    def _finish_restoring(self) -> None:
        if self.state.position is not None:  # again, to undo what the top of the epoch has just repeated
            self._restore(self.kept.objects)
        unmatched = self.found["kept"].keys() ^ self.kept.objects.keys() if self.found else ()
        if unmatched and self.state.steps:
            warn(
                f"{', '.join(sorted(unmatched))}: in the checkpoint or in keep(), but not in both, and so not restored."
            )
        if not self.state.steps:  # a run that is under way must be able to go on
            self.kept.require_complete(self._caller)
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
