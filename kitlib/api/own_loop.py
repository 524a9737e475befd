"""`kit.Session`: the core, opened on this host, for a loop that kitlib does not own."""

import contextlib
import enum
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import torch

from kitlib.api import hosting
from kitlib.base import checks, ranks, status
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import locked
from kitlib.base.report import say, warn
from kitlib.session import devices, processes
from kitlib.session.checkpoint import Checkpoints
from kitlib.session.clock import Clock, Overdue, Paused
from kitlib.session.core import OUTSIDE_THE_LOOP, Checkpoint, SessionCore, Urgency
from kitlib.session.loops import Loops
from kitlib.session.randomness import seed_at

Model = TypeVar("Model", bound=torch.nn.Module)
open_clock: ContextVar[Clock | None] = ContextVar("open_clock", default=None)  # for kit.cached inside a `with` block


class _Block(enum.Enum):
    """Where the program is, relative to the `with` block."""

    OUTSIDE = enum.auto()
    INSIDE = enum.auto()
    LEFT_EARLY = enum.auto()  # what is in memory may be ahead of the checkpoint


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

    After the block, `paused` tells whether work is left. Inside it, `folder` is the place for files of your own.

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
    ) -> None:
        self.folder, self.paused = Path(checks.path("out", out)).expanduser(), False
        self._wanted: tuple[str, str] | None = (
            devices.resolve(checks.choice("device", device, devices.KINDS)),
            checks.choice("precision", precision, devices.PRECISIONS),
        )
        steps = None if session_steps is None else checks.whole("session_steps", session_steps, 1)
        options: dict[str, Any] = {
            "seed": (checks.whole("seed", seed, 0, 2**32 - 1),),
            "save_minutes": checks.number("save_minutes", save_minutes),
            "clip": checks.number("clip", clip),
        }
        self._host = hosting.current()
        clock = hosting.start_clock(self._host, checks.number("hours", hours, 1e-9), steps=steps)
        processes.join()
        processes.gather(None)  # nobody reads a checkpoint while the first process still writes the last session's
        self._keeper = None
        if checks.choice("resume", resume, ("auto", "require", "never")) != "auto" or self._host.output:
            from kitlib.api.keeping import Keeper

            self._keeper = keeper = Keeper(self.folder, self._host)
            processes.on_first(lambda: keeper.bring(resume))

        self._status = self.folder.absolute() / status.OF_SESSION
        checkpoints = Checkpoints(self.folder.absolute())
        self._core = SessionCore(checkpoints, clock, devices.Device(), caller="session", written=self._saved, **options)
        self._expects_accelerator = device == "auto" and self._host.output is not None
        self._loops = Loops(self._core)
        self._block = _Block.OUTSIDE
        self._held = contextlib.ExitStack()

    def __enter__(self) -> "Session":
        self._require_unspent()
        with contextlib.ExitStack() as held:  # an error here must not leave the folder locked for this kernel
            self._begin(held)
            self._held = held.pop_all()
        self._block = _Block.INSIDE
        return self

    def _require_unspent(self) -> None:
        if self._block == _Block.LEFT_EARLY:
            raise UserError("This kit.Session was used already.\nTo go on, make a new one: `with kit.Session(...)`.")

    def _begin(self, held: contextlib.ExitStack) -> None:
        core, before = self._core, status.read(self._status)
        if ranks.is_first():
            held.enter_context(locked(self.folder))
        if core.found:
            say(f"{status.going_on(str(self.folder), before | {'step': core.state.steps})}.")
        else:
            say(f"Starting a new run in {self.folder}: no earlier session of it was found.")
        if self._keeper:
            held.enter_context(self._keeper.watching())
            if core.found:
                self._keeper.shield()
        core.clock.recall(before.get("durations", {}))
        run_id = before.get("run_id") or uuid.uuid4().hex
        self._note(name=str(self.folder), run_id=run_id, sessions=before["sessions"] + 1, carried=False)
        self._note(state="running", error=None, reason=None)
        if torch.initial_seed() >= 2**32:  # nobody has seeded this process, so its first weights would be chance
            core.device.seed(seed_at(*core.state.seed))

        held.callback(open_clock.reset, open_clock.set(core.clock))
        held.enter_context(core.clock.listening())
        held.enter_context(core.clock.alarm(self._cut_short))
        held.callback(core.sources.close)
        held.callback(core.seed, OUTSIDE_THE_LOOP)  # the next fold begins alike, however much of this one ran
        held.callback(self._loops.forget)

    def _cut_short(self) -> None:
        """Among several processes, only where the next thing that they do together is to agree on a pause."""
        if self._block == _Block.INSIDE and not self._core.saving and (ranks.world() == 1 or self._core.after_batches):
            self._core.pause(Overdue("the session's time is up"))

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
        self._loops.save_break()
        self._note(state="finished")
        self._block = _Block.OUTSIDE

    def _end_early(self, error: BaseException) -> bool:
        """Save what can be saved, and say how it stands. Returns whether the program goes on after the block."""
        core = self._core
        core.raised = None  # its traceback would hold the loop's tensors
        core.clock.begin(None)
        if isinstance(error, Overdue):
            core.agree(Urgency.OVERDUE)
        if core.fallback:
            with contextlib.suppress(UserError):  # on a full disk the first error is the one to show
                core.write(core.fallback)
        if isinstance(error, Paused):
            self._note(state="paused", reason=str(error))
            again = " What came after that is done again." if isinstance(error, Overdue) else ""
            say(f"Paused at step {status.read(self._status)['step']:,}: {error}.{again}")
        else:
            self._note(state="failed" if isinstance(error, Exception) else "paused", error=repr(error))
            if not (self._keeper and self._keeper.swallows(error)):
                return False
        self.paused, local = True, "Run the same code again to go on."
        if not (core.clock.interrupted or core.clock.steps_left == 0):
            local = "To go on, start the program again or restart the kernel: `hours` counts from its start."
        say(status.next_steps(str(self.folder), status.read(self._status), self._host) or local)
        return True

    def place(self, model: Model) -> Model:
        """Put a model on the device, and return it. From now on `batches` puts each batch there too.

        model: any torch module. Make its optimizer afterwards.
        Example: model = session.place(MyModel())
        """
        self._claim_device()
        self._core.place(model)
        return model

    def keep(self, **objects: Any) -> None:
        """Save these with every checkpoint, and restore them in place when the loop over epochs begins.

        objects: each has state_dict and load_state_dict, or is None, or a dict or list of numbers, text and arrays.
        Example: session.keep(model=model, optimizer=optimizer, notes={"best": 0.0})
        """
        self._core.keep(objects)

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left, from 0. A `break` ends this loop for good.

        count: the epochs of all sessions together. A second loop counts on: after epochs(2), epochs(5) gives 2, 3, 4.
        Example: for epoch in session.epochs(10): ...
        """
        self._require_unspent()
        if self._block == _Block.OUTSIDE:
            warn("Outside `with kit.Session(...) as session:`, a pause ends the program like an error.")
        return self._loops.epochs(checks.whole("count", count))

    def batches(self, loader: Any, accumulate: int = 1) -> Iterator[Any]:
        """This epoch's remaining batches. Call it once an epoch.

        loader: a DataLoader over a map-style Dataset, or a kit.Loader, goes on at the next batch with the same random
            draws. One with its own state_dict is asked for it. Any other iterable is read again up to the place.
        accumulate: batches in one optimizer step.
        Example: for x, y in session.batches(loader): ...
        """
        return self._core.batches(loader, accumulate)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Mixed precision, as the device does it best. Example: with session.autocast(): outputs = model(x)"""
        self._claim_device()
        return self._core.device.autocast()

    def step(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer, *followers: Any) -> None:
        """Backward, with scaling, accumulation and clipping. Each update clears the gradients.

        loss: the batch's mean loss.
        optimizer: makes the update.
        followers: stepped after each update: a schedule, an EMA. A further optimizer is treated as the first is.
        Example: session.step(loss, optimizer, schedule)
        """
        self._claim_device()
        self._core.step(loss, optimizer, followers)

    def _claim_device(self) -> None:
        """Not before it is needed: a loop that only wants the clock may drive its accelerator in its own way."""
        if self._wanted:
            device = devices.select(*self._wanted)
            self._core.use(device)
            self._wanted = None
            say(f"Training on {device.describe()} in {device.precision}.")
            if device.kind == "cpu" and self._expects_accelerator:
                warn(f"The accelerator is off, so this trains on the CPU.\n{devices.CLICKS.format('GPU T4 x2')}")

    def _saved(self, checkpoint: Checkpoint) -> None:
        epoch, steps = checkpoint["loop"]["epoch"], checkpoint["loop"]["steps"]
        self._note(step=steps, epoch=epoch, progress=f"step {steps}, epoch {epoch}")
        if self._keeper:
            self._keeper.shield()

    def _note(self, **changes: Any) -> None:
        if ranks.is_first():
            status.note(self._status, durations=self._core.clock.expected, **changes)
