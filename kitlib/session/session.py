"""`kit.Session`: a clock, checkpoints and mixed precision for a loop that kitlib does not own.

The stepping, saving and restoring are TrainLoop's. This file adds what a program of the user's needs: it may be edited
between two sessions, have several loops over epochs, leave them by `break`, and count in plain variables.
"""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from kitlib.base import checks, ranks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.report import say, warn
from kitlib.host.current import current_host
from kitlib.runs.checkpoint import Checkpoint, Checkpoints, snapshot
from kitlib.session import devices, distributed
from kitlib.session.clock import OUT_OF_TIME, TIME_IS_UP, Overdue, Paused, open_clock, start_clock
from kitlib.session.dataloader import EpochSlice, MicroBatch, SeekableLoader, Source, StatefulLoader, length_of
from kitlib.session.experiment import DataCheck, Experiment, listing, remember_use
from kitlib.session.folder import SessionFolder
from kitlib.session.loop import OUTSIDE_THE_LOOP, Stop, TrainLoop, Urgency
from kitlib.session.seeds import seed_at
from kitlib.session.state import is_copy_of_weights, is_plain, load_object, save_object

Model = TypeVar("Model", bound=torch.nn.Module)


class _Refused(UserError):
    """The program is another experiment than the stored run, which was not touched."""


class _Superseded(Paused):
    """The stored run is left as it is, and the next session starts another."""


class Batches:
    """What is left of an epoch, with a length for progress bars."""

    def __init__(self, batches: Generator[Any, None, None], first: int, length: int | None, numbered: bool) -> None:
        self.close, self._first, self._length = batches.close, first, length
        self._items = enumerate(batches, first) if numbered else batches

    def __iter__(self) -> Iterator[Any]:
        return self._items

    def __next__(self) -> Any:
        return next(self._items)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loader has no length")
        return max(self._length - self._first, 0)


class Session:
    """Mixed precision, a clock and checkpoints for your own loop. Run the same code again, and it goes on.

    out: the run's folder. On Kaggle it is found among the inputs and carried forward, with all that is in it.
    hours: this session's time limit, counted from the kernel's start. Before it, the `with` block is left.
    save_minutes: minutes between checkpoints.
    session_steps: pause after this many optimizer steps.
    seed: decides the order of the batches and every random draw inside the loop.
    clip: the largest gradient norm in `step`; 0 is off.
    device: "auto", "cpu", "cuda" or "xla", where `place` puts the model.
    precision: "auto", "fp32", "fp16" or "bf16", for `autocast`.
    resume: "auto"; "require" makes a new run an error; "never" ignores attached runs.
    settings: your own values, as a dict, a dataclass or a class. They are compared with the stored run's, as the
        models, optimizers, schedules, seed and data are. Epochs, workers, devices and folders may change.
    if_changed: on a difference, "refuse"; "new_run" starts the next experiment, in a folder beside this one; "go_on"
        takes the new values.

    After the block, `paused` tells whether work is left. `folder` is the place for files of your own.

    Example:
        with kit.Session("exp1", hours=9) as session:
            model = session.place(MyModel())
            optimizer = torch.optim.AdamW(model.parameters())
            session.keep(model=model, optimizer=optimizer)
            for epoch in session.epochs(10):
                for x, y in session.batches(loader):
                    with session.autocast():
                        loss = criterion(model(x), y)
                    session.step(loss, optimizer)
    """

    def __init__(
        self,
        out: Location,
        *,
        hours: float = 9.0,
        save_minutes: float = 5.0,
        session_steps: int | None = None,
        seed: int = 0,
        clip: float = 0.0,
        device: str = "auto",
        precision: str = "auto",
        resume: str = "auto",
        settings: Any = None,
        if_changed: str = "refuse",
    ) -> None:
        out = Path(checks.path("out", out)).expanduser()
        hours, save_minutes = checks.number("hours", hours, 1e-9), checks.number("save_minutes", save_minutes)
        steps = None if session_steps is None else checks.whole("session_steps", session_steps, 1)
        self._seed, clip = checks.whole("seed", seed, 0, 2**32 - 1), checks.number("clip", clip)
        kind = devices.resolve(checks.choice("device", device, devices.KINDS))
        precision = checks.choice("precision", precision, devices.PRECISIONS)
        resume = checks.choice("resume", resume, ("auto", "require", "never"))
        self._if_changed = checks.choice("if_changed", if_changed, ("refuse", "new_run", "go_on"))
        self._experiment = Experiment.begin(self._seed, clip, settings)  # as far as this program has built it

        self.paused = False
        self._host = current_host()
        self._inside = False  # the `with` block
        self._spent = False  # the block was left early, so what is in memory may be ahead of the checkpoint
        self._held = contextlib.ExitStack()
        self._unclaimed: tuple[str, str] | None = (kind, precision)
        self._expects_accelerator = device == "auto" and self._host.output is not None
        self._device_said = False
        self._notes: dict[str, Any] = {}  # the kept dicts and lists, as they were before a checkpoint filled them
        self._epochs_here = 0  # begun in this session
        self._reached = 0  # the count of the last loop that came to its end
        self._open_loop: int | None = None  # the number of a loop that has not come to its end
        self._at_break: Checkpoint | None = None  # the state in which that loop was left
        self._postponed: Stop | None = None  # a save or a pause that waits for the epoch's first batch

        clock = start_clock(self._host, hours, steps=steps)
        distributed.join()
        distributed.gather(None)  # nobody reads a checkpoint while the first process still writes the last session's
        self._folder = SessionFolder(out, resume, if_changed == "new_run", clock)
        self.folder = self._folder.path
        self._loop = TrainLoop(
            Checkpoints(self.folder.absolute()),
            clock,
            devices.Device(),
            seed=(self._seed,),
            save_minutes=save_minutes,
            clip=clip,
            caller="session",
            written=self._note_checkpoint,
        )
        self._loop.extend = self._extend_checkpoint
        self._read_checkpoint()
        self._check_experiment()

    def _read_checkpoint(self) -> None:
        """The entries that a session adds to the loop's."""
        found = self._loop.found or {}
        self._stored = Experiment.of(found)  # of the whole run
        self._data = DataCheck(**found.get("data", {}))
        self._best: dict[str, Any] = found.get("best", {})

    def _extend_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint | {"experiment": vars(self._stored), "data": self._data.stored(), "best": self._best}

    def _note_checkpoint(self, checkpoint: Checkpoint) -> None:
        epoch, steps = checkpoint["loop"]["epoch"], checkpoint["loop"]["steps"]
        self._folder.note(step=steps, epoch=epoch, progress=f"step {steps}, epoch {epoch}")
        self._folder.claim.shield()

    # What the user's loop calls

    def place(self, model: Model) -> Model:
        """Put a model on the device, and return it. From now on `batches` puts each batch there too.

        model: any torch module. Make its optimizer afterwards.
        Example: model = session.place(MyModel())
        """
        self._claim_device()
        self._loop.place(model)
        return model

    def keep(self, **objects: Any) -> None:
        """Save these with every checkpoint, and restore them in place when the loop over epochs begins.

        objects: each has state_dict and load_state_dict, or is a random generator, None, or a dict or list of
            numbers, text and arrays.
        Example: session.keep(model=model, optimizer=optimizer, notes={"best": 0.0})
        """
        loop = self._loop
        between_loops = self._open_loop is None or self._at_break is not None
        for name, item in objects.items():
            if item is None or loop.kept.holds(item):
                continue
            is_stored = loop.found is not None and name in loop.found["kept"]  # such a run must be able to go on
            if is_copy_of_weights(item, loop.kept.objects | objects) and not is_stored:
                raise UserError(
                    f"keep({name}=...) got a copy of a model's weights. After `{name} = ...` in your loop, this first "
                    "copy would still be the one that is saved.\nCall session.best(score, model) after validating, and "
                    "read session.best_weights. For weights that you change in place, keep a dict round them."
                )
            if is_plain(item) and not loop.loops_begun:
                self._notes[name] = save_object(item, name)
            if between_loops:
                self._experiment.add(name, item)
        loop.keep(objects)

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left, from 0. A `break` ends this loop for good.

        count: the epochs of all sessions together. A second loop counts on: after epochs(2), epochs(5) gives 2, 3, 4.
        Example: for epoch in session.epochs(10): ...
        """
        self._require_unspent()
        if not self._inside:
            warn("Outside `with kit.Session(...) as session:`, a pause ends the program like an error.")
        return self._epochs(checks.whole("count", count))

    def batches(self, loader: Any, accumulate: int = 1, *, numbered: bool = False) -> Batches:
        """This epoch's remaining batches. Call it once an epoch.

        loader: a DataLoader over a map-style Dataset, or a kit.Loader, goes on at the next batch with the same random
            draws. One with its own state_dict is asked for it. Any other iterable is read again up to the place.
        accumulate: batches in one optimizer step.
        numbered: give (i, batch), with i counted from the epoch's start, also after a pause. `len` counts those left.
        Example: for x, y in session.batches(loader): ...
        """
        batches = self._loop.batches(loader, accumulate, self._read_batches)
        state, length = self._loop.state, length_of(loader)
        first = length if state.exhausted and length else (state.position or 0) * accumulate
        return Batches(batches, first, length, checks.flag("numbered", numbered))

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Mixed precision, as the device does it best. Example: with session.autocast(): outputs = model(x)"""
        self._claim_device()
        return self._loop.device.autocast()

    def step(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer, *followers: Any) -> None:
        """Backward, with scaling, accumulation and clipping. Each update clears the gradients.

        loss: the batch's mean loss.
        optimizer: makes the update.
        followers: stepped after each update: a schedule, an EMA. A further optimizer is treated as the first is.
        Example: session.step(loss, optimizer, schedule)
        """
        self._claim_device()
        self._loop.step(loss, optimizer, followers)

    def best(self, score: Any, model: torch.nn.Module, *, higher_is_better: bool = True) -> bool:
        """Keep the model's weights if this score is the best of all sessions. Returns whether it is.

        score: a number, such as this epoch's validation score.
        model: the one that scored it.
        higher_is_better: False for a loss or an error.
        Example: session.best(validate(model), model)
        """
        with checks.wanting("score", score, "one number, and then the model: session.best(score, model)"):
            score = float(score)
        if not hasattr(model, "state_dict"):
            raise UserError(f"best() got a {type(model).__name__} as its model.\nPass the model itself.")
        before = self._best.get("score", math.nan)
        better = score > before if checks.flag("higher_is_better", higher_is_better) else score < before
        if not (better or math.isnan(before)):
            return False
        weights = snapshot(model.state_dict(), "The model")
        self._loop.require_finite("model", weights)
        self._best = {"score": score, "weights": weights}
        return True

    @property
    def best_score(self) -> float | None:
        """The best that was given to `best` in any session, or None. Example: print(session.best_score)"""
        return self._best.get("score")

    @property
    def best_weights(self) -> dict[str, Any] | None:
        """The weights that scored it, on the CPU, or None. Example: model.load_state_dict(session.best_weights)"""
        return self._best.get("weights")

    # The `with` block

    def __enter__(self) -> "Session":
        self._require_unspent()
        loop = self._loop
        with contextlib.ExitStack() as held:  # an error here must not leave the folder locked for this kernel
            held.callback(self._folder.release)
            self._folder.hold(loop.state.steps if loop.found else None)
            if torch.initial_seed() >= 2**32:  # nobody has seeded this process, so its first weights would be chance
                loop.device.seed(seed_at(*loop.state.seed))
            held.callback(open_clock.reset, open_clock.set(loop.clock))
            held.enter_context(loop.clock.listening())
            held.enter_context(loop.clock.alarm(self._cut_short))
            held.callback(self._close)
            self._held = held.pop_all()
        self._inside = True
        return self

    def _require_unspent(self) -> None:
        if self._spent:
            raise UserError("This kit.Session was used already.\nTo go on, make a new one: `with kit.Session(...)`.")

    def _cut_short(self) -> None:
        """Among several processes, only where the next thing that they do together is to agree on a pause."""
        loop = self._loop
        if self._inside and not loop.saving and (ranks.world() == 1 or loop.after_batches):
            loop.pause(Overdue(TIME_IS_UP))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self._inside = False
        with self._held:
            if error is not None:
                return self._end_early(error)
            try:
                self._save_break()
                self._folder.note(state="finished")
            except (Paused, Exception) as late:
                if not self._end_early(late):
                    raise
            return False

    def _end_early(self, error: BaseException) -> bool:
        """Save what can be saved, and say how it stands. Returns whether the program goes on after the block."""
        loop, folder = self._loop, self._folder
        self._spent = True
        loop.raised = None  # its traceback would hold the loop's tensors
        loop.clock.begin(None)
        if isinstance(error, Overdue):
            loop.agree(Urgency.OVERDUE)
        if loop.fallback:
            with contextlib.suppress(UserError):  # on a full disk the first error is the one to show
                loop.write(loop.fallback)
        if isinstance(error, _Refused) and not self._host.unattended:  # else only the status tells of the failure
            folder.undo_notes()
            return False
        if isinstance(error, Paused):
            folder.note(state="paused", reason=str(error))
            again = " What came after that is done again." if isinstance(error, Overdue) else ""
            say(f"Paused at step {folder.status()['step']:,}: {error}.{again}")
        else:
            folder.note(state="failed" if isinstance(error, Exception) else "paused", error=repr(error))
            if not folder.claim.swallows(error):
                return False
        self.paused = True
        say(self._how_to_go_on(error))
        return True

    def _how_to_go_on(self, error: BaseException) -> str:
        run_again, clock = "Run the same code again to go on.", self._loop.clock
        if isinstance(error, _Superseded):
            return self._host.how_to_go_on() or run_again
        if not (clock.interrupted or clock.steps_left == 0):
            run_again = "To go on, start the program again or restart the kernel: `hours` counts from its start."
        return self._folder.next_steps() or run_again

    def _close(self) -> None:
        loop = self._loop
        self._open_loop = self._at_break = self._postponed = None
        loop.seed(OUTSIDE_THE_LOOP)  # the next fold begins alike, however much of this one ran
        if isinstance(loop.source, SeekableLoader):
            loop.source.close()
        remember_use(loop.kept.objects)

    # Loops over epochs

    def _epochs(self, count: int) -> Iterator[int]:
        loop = self._loop
        self._save_break()
        self._experiment.epochs.append(count)
        self._check_experiment()
        self._open_loop = number = loop.loops_begun + 1
        self._explain_idleness(count, number)
        if loop.state.broken_loops >= number:
            count = 0
        try:
            for epoch in loop.epochs(count, before_epoch=self._before_epoch):
                is_whole, began = not loop.state.position, loop.clock.now()
                yield epoch
                if is_whole:
                    loop.clock.learn("epoch", loop.clock.now() - began)
        except GeneratorExit:
            # A `break` or an error: only the block's end tells which, and by then the user may have changed things.
            if self._open_loop == number and not loop.raised:
                with contextlib.suppress(Exception):  # `_save_break` tries again, where an error can be raised
                    self._at_break = self._snapshot_at_break()
            raise
        self._open_loop, self._reached = None, count
        loop.agree(Urgency.GO_ON)  # the alarm may have stopped another process
        loop.save_checkpoint()
        loop.seed(OUTSIDE_THE_LOOP)

    def _explain_idleness(self, count: int, number: int) -> None:
        state, run = self._loop.state, f"the run in {self.folder}"
        if state.broken_loops == number:
            say(f"Nothing was trained: {run} was stopped early, after step {state.steps:,}.")
        elif 0 < count <= self._reached:
            raise UserError(
                f"epochs({count}) trains nothing: it counts from the run's start, and {self._reached} are done.\n"
                "Give a second stage the total of both, and each fold a kit.Session with a folder of its own."
            )
        elif 0 < count <= state.epoch and state.loop <= number:
            say(f"Nothing was trained: {run} had finished its {count} epochs. To train anew, choose another folder.")

    def _save_break(self) -> None:
        """If the last loop was left by `break`, save that: it is an early stop, and a rerun trains no further."""
        self._loop.repeat_pause()
        if self._open_loop:
            self._loop.agree(Urgency.GO_ON)
            self._loop.save_checkpoint(self._at_break or self._snapshot_at_break())
            self._open_loop = self._at_break = None

    def _snapshot_at_break(self) -> Checkpoint:
        loop = self._loop
        if loop.asked_for_batches:
            loop.end_epoch()
        loop.state.broken_loops = loop.loops_begun
        return loop.snapshot()

    def _before_epoch(self) -> None:
        """A save or a pause that is due here stores the state from here, but waits for the epoch's first batch.

        A loader may change from epoch to epoch, so only that batch can tell the next session if it has the same data.
        """
        loop, clock = self._loop, self._loop.clock
        loop.repeat_pause()
        self._say_device()
        reason = clock.objection("epoch start")
        # Counters and sums stay right in an epoch that is not cut. A session that goes on must get somewhere, though.
        must_begin = loop.state.position is not None or (loop.found is not None and not self._epochs_here)
        if not (reason or must_begin) and clock.lacks_time_for_an_epoch():
            reason = OUT_OF_TIME
        batches_follow = loop.source is not None and not self._postponed  # the last epoch asked for them
        stop = loop.decide(reason)
        self._postponed = stop if batches_follow else None
        if stop and not batches_follow:
            loop.carry_out(stop)
        elif stop or (loop.source is None and self._epochs_here):  # a loop without `batches` is saved only here
            loop.fallback = loop.snapshot()
        self._epochs_here += 1
        clock.begin("epoch start")

    @contextlib.contextmanager
    def _read_batches(self, source: Source, part: EpochSlice, length: int | None) -> Iterator[Iterator[MicroBatch]]:
        """Compare the data with the stored run's, and summarize the epoch's first batch as it passes."""
        loop = self._loop
        differences = self._data.differences(loop.loops_begun, source, part, length)
        if differences:
            self._act_on(differences)
        with contextlib.closing(source.micro_batches(part)) as micro_batches:
            first = []
            if not part.first:
                if not isinstance(source, StatefulLoader):  # its own state must not get ahead of the checkpoint's
                    first = list(itertools.islice(micro_batches, 1))
                self._data.note(loop.loops_begun, first[0] if first else None, part, length)
            stop, self._postponed = self._postponed, None
            if stop and loop.fallback:
                loop.carry_out(stop, loop.fallback | {"data": self._data.stored()})
            yield _put_back(first, micro_batches)
        if part.epoch + 1 == self._experiment.epochs[-1]:
            loop.clock.begin(None)  # what follows is no part of the last step
            self._data.end_loop(source, part, length)

    # Whether this is still the same experiment

    def _check_experiment(self) -> None:
        """Compare what is known of the program with the stored run, before that run's state is restored."""
        differences = self._experiment.differences(self._stored)
        if differences:
            self._act_on(differences)
            self._loop.state.seed = (self._seed,)
        self._stored = self._experiment.take_over(self._stored, self._loop.found)

    def _act_on(self, differences: list[Any]) -> None:
        """Do as `if_changed` says. If this returns, the program goes on, perhaps in another folder."""
        told = f"The run in {self.folder} is another experiment than this one:\n{listing(differences)}\n"
        if self._if_changed == "refuse":
            raise _Refused(
                f'{told}For a new experiment, choose another folder or pass if_changed="new_run" to kit.Session. '
                'To go on with the new values, pass if_changed="go_on".'
            )
        if self._if_changed == "go_on":
            say(f"Going on with new values:\n{listing(differences)}")
        elif self._loop.loops_begun:  # the model holds the old run's weights by now, so this program cannot begin anew
            number = distributed.on_first(self._folder.numbers)[0] + 1
            following = self._folder.path_of(number)
            self._folder.choose(number)
            self._folder.note(progress=f"followed by {following}")
            say(f"{told}This showed only after its state was restored.")
            self._loop.pause(_Superseded(f"the next session starts the new experiment, in {following}"))
        else:
            number = distributed.on_first(self._fitting_experiment)
            say(f"{told}It stays as it is. This experiment is in {self._folder.path_of(number)}.")
            self._move_to(number)

    def _fitting_experiment(self) -> int:
        """An earlier one that was built as this program is, or else the next."""
        numbers = self._folder.numbers()
        for number in numbers:
            stored = Experiment.of(Checkpoints(self._folder.path_of(number)).latest() or {})
            if stored.sections and not self._experiment.differences(stored):
                return number
        return numbers[0] + 1

    def _move_to(self, number: int) -> None:
        loop = self._loop
        self._folder.move_to(number)
        self.folder = self._folder.path
        loop.load_checkpoint(Checkpoints(self.folder.absolute()))
        self._read_checkpoint()
        for name, before in self._notes.items():
            load_object(loop.kept.objects[name], snapshot(before), loop.device.where)
        if self._inside:
            self._folder.hold(loop.state.steps if loop.found else None)

    # The device

    def _claim_device(self) -> None:
        """Not before it is needed: a loop that only wants the clock may drive its accelerator in its own way."""
        if self._unclaimed:
            self._loop.use(devices.select(*self._unclaimed))
            self._unclaimed = None
            if self._epochs_here:
                self._say_device()

    def _say_device(self) -> None:
        """Only once an epoch begins, since a finished run trains on nothing."""
        if self._unclaimed or self._device_said:
            return
        self._device_said, device = True, self._loop.device
        say(f"Training on {device.describe()} in {device.precision}.")
        if device.kind == "cpu" and self._expects_accelerator:
            warn(f"The accelerator is off, so this trains on the CPU.\n{devices.CLICKS.format('GPU T4 x2')}")


def _put_back(first: list[MicroBatch], rest: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
    """Like itertools.chain, but the first batch is let go once it has been used."""
    while first:
        yield first.pop()
    yield from rest
