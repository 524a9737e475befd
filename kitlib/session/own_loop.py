"""`kit.Session`: the training loop, opened in a folder on this host, for a program that kitlib does not own."""

import contextlib
import enum
import uuid
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from kitlib.base import checks, ranks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.report import say, warn
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.runs.checkpoint import Checkpoint, Checkpoints
from kitlib.runs.claim import Claim
from kitlib.session import devices, distributed
from kitlib.session.clock import Overdue, Paused, open_clock, start_clock
from kitlib.session.dataloader import length_of
from kitlib.session.experiment import SESSION, SETTINGS, Experiment, describe_settings, listing
from kitlib.session.loop import Urgency
from kitlib.session.seeds import seed_at
from kitlib.session.series import Series
from kitlib.session.session import SessionLoop

Model = TypeVar("Model", bound=torch.nn.Module)


class _Block(enum.Enum):
    """Where the program is, relative to the `with` block."""

    OUTSIDE = enum.auto()
    INSIDE = enum.auto()
    LEFT_EARLY = enum.auto()  # what is in memory may be ahead of the checkpoint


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
        self.folder, self.paused = Path(checks.path("out", out)).expanduser(), False
        self._wanted: tuple[str, str] | None = (
            devices.resolve(checks.choice("device", device, devices.KINDS)),
            checks.choice("precision", precision, devices.PRECISIONS),
        )
        steps = None if session_steps is None else checks.whole("session_steps", session_steps, 1)
        seed, clip = checks.whole("seed", seed, 0, 2**32 - 1), checks.number("clip", clip)
        save_minutes = checks.number("save_minutes", save_minutes)
        self._resume = checks.choice("resume", resume, ("auto", "require", "never"))
        self._if_changed = checks.choice("if_changed", if_changed, ("refuse", "new_run", "go_on"))
        experiment = Experiment({SESSION: {("seed",): seed, ("clip",): clip}}, processes=ranks.world())
        if settings is not None:
            experiment.sections[SETTINGS] = describe_settings(settings)
        self._host = current_host()
        self._expects_accelerator = device == "auto" and self._host.output is not None
        self._device_line: str | None = None  # said when the first epoch begins, since a finished run trains on nothing
        self._block = _Block.OUTSIDE
        self._held, self._held_folder = contextlib.ExitStack(), contextlib.ExitStack()
        clock = start_clock(self._host, checks.number("hours", hours, 1e-9), steps=steps)

        distributed.join()
        distributed.gather(None)  # nobody reads a checkpoint while the first process still writes the last session's
        self._series, self._number = Series(self.folder, self._host.output), 1
        if if_changed == "new_run" and resume != "never":
            self._bring("auto")  # with it come the other experiments of the series
            self._number = distributed.on_first(self._series.current)
            if self._number > 1 and self._status.exists():
                distributed.on_first(lambda: status.note(self._status, carried=True))
            self.folder = self._series.folder(self._number)
        self._bring(resume)
        self._loop = SessionLoop(
            Checkpoints(self.folder.absolute()),
            clock,
            experiment,
            self._changed,
            seed=(seed,),
            save_minutes=save_minutes,
            clip=clip,
            written=self._saved,
        )
        self._loop.on_training = self._say_device
        self._loop.check_experiment()

    def _bring(self, resume: str) -> None:
        """On a host that ends sessions, copy the folder from an attached output."""
        self._status = self.folder.absolute() / status.OF_SESSION
        self._claim = Claim(self.folder, self._host)
        distributed.on_first(lambda: self._claim.bring(resume))
        distributed.on_first(self._claim.carry_others)

    def __enter__(self) -> "Session":
        self._require_unspent()
        loop = self._loop
        with contextlib.ExitStack() as held:  # an error here must not leave the folder locked for this kernel
            held.enter_context(self._held_folder)
            self._hold_folder()
            if torch.initial_seed() >= 2**32:  # nobody has seeded this process, so its first weights would be chance
                loop.device.seed(seed_at(*loop.state.seed))
            held.callback(open_clock.reset, open_clock.set(loop.clock))
            held.enter_context(loop.clock.listening())
            held.enter_context(loop.clock.alarm(self._cut_short))
            held.callback(loop.close)
            self._held = held.pop_all()
        self._block = _Block.INSIDE
        return self

    def _require_unspent(self) -> None:
        if self._block == _Block.LEFT_EARLY:
            raise UserError("This kit.Session was used already.\nTo go on, make a new one: `with kit.Session(...)`.")

    def _hold_folder(self) -> None:
        loop = self._loop
        self._status_before = before = status.read(self._status)
        self._held_folder.enter_context(self._claim.held())
        if loop.found:
            say(f"{status.going_on(str(self.folder), before | {'step': loop.state.steps})}.")
            self._claim.shield()
        else:
            say(f"Starting a new run in {self.folder}: no earlier session of it was found.")
        if self._series.has_folds:  # a fold that begins late in a session learns from the others if an epoch still fits
            others = [found for number, found in self._series.statuses() if number == self._number]
            loop.clock.recall(
                {"epoch": max((found.get("durations", {}).get("epoch", 0) for found in others), default=0)}
            )
        loop.clock.recall(before.get("durations", {}))
        self._note(
            name=str(self.folder),
            run_id=before.get("run_id") or uuid.uuid4().hex,
            sessions=before["sessions"] + 1,
            state="running",
            error=None,
            reason=None,
            carried=False,
        )
        if self._if_changed == "new_run":
            self._note(chosen=self._series.choice(self._number))

    def _changed(self, differences: list[Any], restored: bool) -> None:
        """Act on `if_changed`. Once the old run's state is `restored`, this program cannot begin anew."""
        told = f"The run in {self.folder} is another experiment than this one:\n{listing(differences)}\n"
        if self._if_changed == "refuse":
            raise _Refused(
                f'{told}For a new experiment, choose another folder or pass if_changed="new_run" to kit.Session. '
                'To go on with the new values, pass if_changed="go_on".'
            )
        if self._if_changed == "go_on":
            say(f"Going on with new values:\n{listing(differences)}")
        elif restored:
            number = distributed.on_first(self._series.numbers)[0] + 1
            following = self._series.folder(number)
            self._note(chosen=self._series.choice(number), progress=f"followed by {following}")
            say(f"{told}This showed only after its state was restored.")
            self._loop.pause(_Superseded(f"the next session starts the new experiment, in {following}"))
        else:
            self._move_to(distributed.on_first(self._fitting_experiment), told)

    def _fitting_experiment(self) -> int:
        """An earlier one that was built as this program is, or else the next."""
        numbers = self._series.numbers()
        for number in numbers:
            stored = Experiment.of(Checkpoints(self._series.folder(number)).latest())
            if stored.sections and not self._loop.experiment.differences(stored):
                return number
        return numbers[0] + 1

    def _move_to(self, number: int, told: str) -> None:
        folder, inside = self._series.folder(number), self._block == _Block.INSIDE
        say(f"{told}It stays as it is. This experiment is in {folder}.")
        if ranks.is_first():
            before = self._status_before if inside else status.read(self._status)
            status.note(self._status, **before | {"carried": True})
        self._held_folder.close()
        self.folder, self._number = folder, number
        self._bring(self._resume)
        self._loop.load_checkpoint(Checkpoints(folder.absolute()))
        if inside:
            self._hold_folder()

    def _cut_short(self) -> None:
        """Among several processes, only where the next thing that they do together is to agree on a pause."""
        if self._block == _Block.INSIDE and not self._loop.saving and (ranks.world() == 1 or self._loop.after_batches):
            self._loop.pause(Overdue("the session's time is up"))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self._block = _Block.LEFT_EARLY  # unless it finishes below
        with self._held:
            if error is not None:
                return self._end_early(error)
            try:
                self._finish()
            except (Paused, Exception) as late:
                if not self._end_early(late):
                    raise
            return False

    def _finish(self) -> None:
        self._loop.save_break()
        self._note(state="finished")
        self._block = _Block.OUTSIDE

    def _end_early(self, error: BaseException) -> bool:
        """Save what can be saved, and say how it stands. Returns whether the program goes on after the block."""
        loop = self._loop
        loop.raised = None  # its traceback would hold the loop's tensors
        loop.clock.begin(None)
        if isinstance(error, Overdue):
            loop.agree(Urgency.OVERDUE)
        if loop.fallback:
            with contextlib.suppress(UserError):  # on a full disk the first error is the one to show
                loop.write(loop.fallback)
        if isinstance(error, _Refused) and not self._host.unattended:  # else only the status tells of the failure
            if ranks.is_first():
                status.note(self._status, **self._status_before)
            return False
        if isinstance(error, Paused):
            self._note(state="paused", reason=str(error))
            again = " What came after that is done again." if isinstance(error, Overdue) else ""
            say(f"Paused at step {status.read(self._status)['step']:,}: {error}.{again}")
        else:
            self._note(state="failed" if isinstance(error, Exception) else "paused", error=repr(error))
            if not self._claim.swallows(error):
                return False
        self.paused, local = True, "Run the same code again to go on."
        if not (loop.clock.interrupted or loop.clock.steps_left == 0 or isinstance(error, _Superseded)):
            local = "To go on, start the program again or restart the kernel: `hours` counts from its start."
        if isinstance(error, _Superseded):
            say(self._host.how_to_go_on() or local)
        else:
            say(status.next_steps(str(self.folder), status.read(self._status), self._host) or local)
        return True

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
        self._loop.keep(objects)

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left, from 0. A `break` ends this loop for good.

        count: the epochs of all sessions together. A second loop counts on: after epochs(2), epochs(5) gives 2, 3, 4.
        Example: for epoch in session.epochs(10): ...
        """
        self._require_unspent()
        if self._block == _Block.OUTSIDE:
            warn("Outside `with kit.Session(...) as session:`, a pause ends the program like an error.")
        return self._loop.epochs(checks.whole("count", count))

    def batches(self, loader: Any, accumulate: int = 1, *, numbered: bool = False) -> Batches:
        """This epoch's remaining batches. Call it once an epoch.

        loader: a DataLoader over a map-style Dataset, or a kit.Loader, goes on at the next batch with the same random
            draws. One with its own state_dict is asked for it. Any other iterable is read again up to the place.
        accumulate: batches in one optimizer step.
        numbered: give (i, batch), with i counted from the epoch's start, also after a pause. `len` counts those left.
        Example: for x, y in session.batches(loader): ...
        """
        batches, state, length = self._loop.batches(loader, accumulate), self._loop.state, length_of(loader)
        first = length if state.exhausted and length else (state.position or 0) * accumulate
        return Batches(batches, first, length, checks.flag("numbered", numbered))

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
        return self._loop.offer_best(score, model, checks.flag("higher_is_better", higher_is_better))

    @property
    def best_score(self) -> float | None:
        """The best that was given to `best` in any session, or None. Example: print(session.best_score)"""
        return self._loop.best["score"] if self._loop.best else None

    @property
    def best_weights(self) -> dict[str, Any] | None:
        """The weights that scored it, on the CPU, or None. Example: model.load_state_dict(session.best_weights)"""
        return self._loop.best["weights"] if self._loop.best else None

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

    def _claim_device(self) -> None:
        """Not before it is needed: a loop that only wants the clock may drive its accelerator in its own way."""
        if self._wanted:
            device = devices.select(*self._wanted)
            self._loop.use(device)
            self._wanted = None
            self._device_line = f"Training on {device.describe()} in {device.precision}."
            if self._loop.loops_begun:
                self._say_device()

    def _say_device(self) -> None:
        if self._device_line:
            say(self._device_line)
            self._device_line = None
            if self._loop.device.kind == "cpu" and self._expects_accelerator:
                warn(f"The accelerator is off, so this trains on the CPU.\n{devices.CLICKS.format('GPU T4 x2')}")

    def _saved(self, checkpoint: Checkpoint) -> None:
        epoch, steps = checkpoint["loop"]["epoch"], checkpoint["loop"]["steps"]
        self._note(step=steps, epoch=epoch, progress=f"step {steps}, epoch {epoch}")
        self._claim.shield()

    def _note(self, **changes: Any) -> None:
        if ranks.is_first():
            status.note(self._status, durations=self._loop.clock.expected, **changes)
