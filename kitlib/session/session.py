"""`kit.Session`: a clock, checkpoints and mixed precision for a loop that kitlib does not own.

The stepping, saving and restoring are TrainLoop's. This file adds what a program of the user's needs: it may be edited
between two sessions, have several loops over epochs, leave them by `break`, and count in plain variables.
"""

import contextlib
import itertools
import math
import uuid
import weakref
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from kitlib.base import checks, ranks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.report import say, warn
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.runs.checkpoint import Checkpoint, Checkpoints, snapshot
from kitlib.runs.claim import Claim
from kitlib.session import devices, distributed, experiment
from kitlib.session.clock import OUT_OF_TIME, Paused, open_clock, start_clock
from kitlib.session.dataloader import EpochSlice, MicroBatch, SeekableLoader, length_of, seed_at
from kitlib.session.experiment import Description, experiment_folder, experiment_statuses
from kitlib.session.loop import GO_ON, OUTSIDE_THE_LOOP, TrainLoop
from kitlib.session.state import is_plain, is_weights, load_object, save_object

Model = TypeVar("Model", bound=torch.nn.Module)


class Batches:
    """What is left of an epoch, with a length for progress bars."""

    def __init__(self, batches: Generator[Any, None, None], first: int, length: int | None, numbered: bool) -> None:
        self.close, self._first, self._length = batches.close, first, length
        self._items = enumerate(batches, first) if numbered else batches

    def __iter__(self) -> Iterator[Any]:
        return self._items

    def __next__(self) -> Any:
        return next(self._items)

    def __bool__(self) -> bool:  # tqdm asks, also where there is no length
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
        self._out = Path(checks.path("out", out)).expanduser()
        hours, save_minutes = checks.number("hours", hours, 1e-9), checks.number("save_minutes", save_minutes)
        steps = None if session_steps is None else checks.whole("session_steps", session_steps, 1)
        self._seed, clip = checks.whole("seed", seed, 0, 2**32 - 1), checks.number("clip", clip)
        kind = devices.resolve(checks.choice("device", device, devices.KINDS))
        precision = checks.choice("precision", precision, devices.PRECISIONS)
        self._device_to_claim: tuple[str, str] | None = kind, precision
        resume = checks.choice("resume", resume, ("auto", "require", "never"))
        self._if_changed = checks.choice("if_changed", if_changed, ("refuse", "new_run", "go_on"))
        self._settings: dict[str, Description] = {"kit.Session": {("seed",): self._seed, ("clip",): clip}}
        if settings is not None:
            self._settings["settings"] = experiment.describe_settings(settings)

        self.paused, self._host = False, current_host()
        self._accelerator_is_off = device == "auto" and kind == "cpu" and self._host.output is not None
        self._inside = False  # the `with` block
        self._spent = False  # the block was left early, so what is in memory may be ahead of the checkpoint
        self._held = contextlib.ExitStack()  # all that the block's end undoes
        self._lock = contextlib.ExitStack()  # on the folder; apart, because a new experiment takes another
        self._built: dict[str, Description] = {}  # what was kept for the next loop over epochs
        self._initial_values: dict[str, Any] = {}  # kept dicts and lists, before a checkpoint filled them
        self._epochs_here = 0  # begun in this session
        self._reached = 0  # the count of the last loop that came to its end
        self._is_looping = False  # a loop over epochs has not come to its end
        self._at_break: Checkpoint | None = None  # the state in which that loop was left
        self._postponed: tuple[int, str | None] | None = None  # a save or pause that waits for the epoch's first batch
        self._first_source: weakref.ref[Any] | None = None  # of this session's batches

        clock = start_clock(self._host, hours, steps=steps)
        distributed.join()
        distributed.gather(None)  # nobody reads a checkpoint while the first process still writes the last session's
        number = 1
        if if_changed == "new_run":  # every fold follows the newest experiment
            self._open_experiment(1, "never" if resume == "never" else "auto")  # with it come the others
            number = self._newest_experiment()
            if number > 1 and self._status_file.exists():
                self._note(carried=True)
        options: dict[str, Any] = {"seed": (self._seed,), "save_minutes": save_minutes, "clip": clip}
        checkpoints = self._open_experiment(number, resume)
        self._loop = TrainLoop(checkpoints, clock, devices.Device(), caller="session", written=self._saved, **options)
        self._loop.extend = lambda checkpoint: checkpoint | self._record
        self._read_checkpoint()

    def _open_experiment(self, number: int, resume: str) -> Checkpoints:
        """On a host that ends sessions, copy this experiment from an attached output, and carry the other runs."""
        self._number, self.folder = number, experiment_folder(self._out, number)
        self._status_file = self.folder.absolute() / status.OF_SESSION
        self._claim = Claim(self.folder, self._host)
        distributed.on_first(lambda: self._claim.bring(resume))
        distributed.on_first(self._claim.carry_others)
        self._status_before = status.read(self._status_file)
        return Checkpoints(self.folder.absolute())

    def _read_checkpoint(self) -> None:
        # What a session adds to the loop's checkpoints. `built` and `counts` go by the number of the loop over epochs.
        found = self._loop.found or {}
        self._record: dict[str, Any] = {key: found.get(key, {}) for key in ("built", "counts", "data", "best")}
        # Settings are compared only if both this session and the stored run have some.
        stored = self._record["built"].get(0, {})
        self._record["built"][0] = self._settings | stored
        self._compare(0, stored | self._settings)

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
        for name, item in objects.items():
            if item is None or loop.kept.holds(item):
                continue
            if is_weights(item) and not (loop.found and name in loop.found["kept"]):  # a run that has one must go on
                raise UserError(
                    f"keep({name}=...) got a copy of a model's weights, which `{name} = ...` in your loop would not "
                    "change.\nCall session.best(score, model) instead, or keep a dict round the weights."
                )
            if is_plain(item) and not loop.loops_begun:
                self._initial_values[name] = save_object(item, name)
            if self._at_break or not self._is_looping:
                self._built[name] = experiment.describe_object(item, name)
        loop.keep(objects)

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left, from 0. A `break` ends this loop for good.

        count: the epochs of all sessions together. A second loop counts on: after epochs(2), epochs(5) gives 2, 3, 4.
        Example: for epoch in session.epochs(10): ...
        """
        self._require_unspent()
        return self._epochs(checks.whole("count", count))

    def batches(self, loader: Any, accumulate: int = 1, *, numbered: bool = False) -> Batches:
        """This epoch's remaining batches. Call it once an epoch.

        loader: a DataLoader over a map-style Dataset, or a kit.Loader, goes on at the next batch with the same random
            draws. One with its own state_dict is asked for it. Any other iterable is read again up to the place.
        accumulate: batches in one optimizer step.
        numbered: give (i, batch), with i counted from the epoch's start, also after a pause. `len` counts those left.
        Example: for x, y in session.batches(loader): ...
        """
        batches = self._loop.batches(loader, accumulate, self._watch_data)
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
        self._loop.train_step(loss, optimizer, followers)

    def best(self, score: Any, model: torch.nn.Module, *, higher_is_better: bool = True) -> bool:
        """Keep the model's weights if this score is the best of all sessions. Returns whether it is.

        score: a number, such as this epoch's validation score.
        model: the one that scored it.
        higher_is_better: False for a loss or an error.
        Example: session.best(validate(model), model)
        """
        with checks.wanting("score", score, "one number, and then the model: session.best(score, model)"):
            score = float(score)
        before = self._record["best"].get("score", math.nan)
        better = score > before if checks.flag("higher_is_better", higher_is_better) else score < before
        if not (better or math.isnan(before)):  # the first counts even if it is NaN, so that there are weights
            return False
        weights = snapshot(model.state_dict(), "The model")
        self._loop.require_finite("model", weights)
        self._record["best"] = {"score": score, "weights": weights}
        return True

    @property
    def best_score(self) -> float | None:
        """The best that was given to `best` in any session, or None. Example: print(session.best_score)"""
        return self._record["best"].get("score")

    @property
    def best_weights(self) -> dict[str, Any] | None:
        """The weights that scored it, on the CPU, or None. Example: model.load_state_dict(session.best_weights)"""
        return self._record["best"].get("weights")

    def _claim_device(self) -> None:
        """Not before it is needed: a loop that only wants the clock may drive its accelerator in its own way."""
        if self._device_to_claim:
            self._loop.use(devices.select(*self._device_to_claim))
            self._device_to_claim = None

    # The `with` block

    def __enter__(self) -> "Session":
        self._require_unspent()
        loop = self._loop
        with contextlib.ExitStack() as held:  # an error here must not leave the folder locked for this kernel
            held.enter_context(self._lock)
            self._hold_folder()
            if torch.initial_seed() >= 2**32:  # nobody has seeded this process, so its first weights would be chance
                loop.device.seed(seed_at(*loop.state.seed))
            held.callback(open_clock.reset, open_clock.set(loop.clock))
            held.enter_context(loop.clock.listening())
            if ranks.world() == 1:  # of several, one would leave the others waiting
                held.enter_context(loop.clock.alarm(self._cut_short))
            held.callback(self._close)
            self._held = held.pop_all()
        self._inside = True
        return self

    def _require_unspent(self) -> None:
        if self._spent:
            raise UserError("This kit.Session was used already.\nTo go on, make a new one: `with kit.Session(...)`.")

    def _hold_folder(self) -> None:
        loop, before = self._loop, self._status_before
        self._lock.enter_context(self._claim.held())
        if loop.found:
            say(f"{status.going_on(str(self.folder), before | {'step': loop.state.steps})}.")
            self._claim.shield()
        else:
            say(f"Starting a new run in {self.folder}: no earlier session of it was found.")
        # A fold that begins late in a session learns from the others whether an epoch still fits.
        folds = [fold.get("durations", {}) for fold in experiment_statuses(self._out)[self._number]]
        loop.clock.recall({"epoch": max((fold.get("epoch", 0) for fold in folds), default=0)})
        loop.clock.recall(before.get("durations", {}))
        run = {"name": str(self.folder), "run_id": before.get("run_id") or uuid.uuid4().hex}
        self._note(**run, sessions=before["sessions"] + 1, state="running", error=None, reason=None, carried=False)

    def _cut_short(self) -> None:
        if self._inside and not self._loop.saving:
            self._loop.pause(Paused("the session's time is up, and what came after that step is done again"))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self._inside = False
        with self._held:
            if error is not None:
                return self._end_early(error)
            try:
                self._save_break()
                self._note(state="finished")
            except (Paused, Exception) as late:
                if not self._end_early(late):
                    raise
            return False

    def _end_early(self, error: BaseException) -> bool:
        """Save what can be saved, and say how it stands. Returns whether the program goes on after the block."""
        loop = self._loop
        self._spent = True
        loop.raised = None  # its traceback would hold the loop's tensors
        loop.clock.begin(None)
        if loop.fallback:
            with contextlib.suppress(UserError):  # on a full disk the first error is the one to show
                loop.write(loop.fallback)
        if isinstance(error, Paused):
            self._note(state="paused", reason=str(error), durations=loop.clock.expected)
            say(f"Paused at step {status.read(self._status_file)['step']:,}: {error}.")
        else:
            self._note(state="failed" if isinstance(error, Exception) else "paused", error=repr(error))
            if not self._claim.swallows(error):
                return False
        self.paused = True
        clicks = status.next_steps(str(self.folder), status.read(self._status_file), self._host)
        say(clicks or "To go on, run the same code again: in a new kernel if `hours` is used up.")
        return True

    def _close(self) -> None:
        self._is_looping, self._at_break = False, None
        if isinstance(self._loop.source, SeekableLoader):
            self._loop.source.twin = None  # persistent workers end with the last reference to their DataLoader
        self._loop.seed(OUTSIDE_THE_LOOP)  # the next fold begins alike, however much of this one ran

    def _note(self, **changes: Any) -> None:
        if ranks.is_first():
            status.note(self._status_file, **changes)

    def _saved(self, checkpoint: Checkpoint) -> None:
        epoch, step = checkpoint["loop"]["epoch"], checkpoint["loop"]["steps"]
        self._note(step=step, epoch=epoch, progress=f"step {step}, epoch {epoch}", durations=self._loop.clock.expected)
        self._claim.shield()

    # Loops over epochs

    def _epochs(self, count: int) -> Iterator[int]:
        loop, number = self._loop, self._loop.loops_begun + 1
        self._save_break()
        if 0 < count <= self._reached:
            raise UserError(
                f"epochs({count}) trains nothing: it counts from the run's start, and {self._reached} are done.\n"
                "Give a second stage the total of both, and each fold a kit.Session with a folder of its own."
            )
        self._compare(number, self._built, resized=self._record["counts"] != {number: count})
        self._record["counts"][number] = count
        self._built, self._is_looping = {}, True
        if loop.state.broken_loops == number:
            say(f"Nothing was trained: the run in {self.folder} was stopped early, after step {loop.state.steps:,}.")
        elif 0 < count <= loop.state.epoch and loop.state.loop <= number:
            say(f"Nothing was trained: the run in {self.folder} had finished. To train anew, choose another folder.")
        count = 0 if loop.state.broken_loops >= number else count
        try:
            for epoch in loop.epochs(count, before_epoch=self._before_epoch):
                is_whole, began = not loop.state.position, loop.clock.now()
                yield epoch
                if is_whole:
                    loop.clock.learn("epoch", loop.clock.now() - began)
        except GeneratorExit:
            # A `break` or an error: only the block's end tells which, and by then the user may have changed things.
            if self._is_looping and loop.loops_begun == number and not loop.raised:
                with contextlib.suppress(Exception):  # `_save_break` tries again, where an error can be raised
                    self._at_break = self._snapshot_at_break()
            raise
        self._is_looping, self._reached = False, count
        if self._first_source and self._first_source() is not loop.source:  # more epochs may bring yet another loader
            self._record["data"] = {}
        loop.save_checkpoint()
        loop.seed(OUTSIDE_THE_LOOP)

    def _save_break(self) -> None:
        """If the last loop was left by `break`, save that: it is an early stop, and a rerun trains no further."""
        self._loop.repeat_pause()
        if self._is_looping:
            self._loop.save_checkpoint(self._at_break or self._snapshot_at_break())
            self._is_looping, self._at_break = False, None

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
        if not (self._epochs_here or self._device_to_claim):  # only now, since a finished run trains on nothing
            say(f"Training on {loop.device.describe()} in {loop.device.precision}.")
            if self._accelerator_is_off:
                warn(f"The accelerator is off, so this trains on the CPU.\n{devices.CLICKS.format('GPU T4 x2')}")
        reason = clock.objection("epoch start")
        # Counters and sums stay right in an epoch that is not cut. A session that goes on must get somewhere, though.
        must_begin = loop.state.position is not None or (loop.found is not None and not self._epochs_here)
        if not (reason or must_begin) and clock.lacks_time_for_an_epoch():
            reason = OUT_OF_TIME
        batches_follow = loop.source is not None and not self._postponed  # the last epoch asked for them
        due, self._postponed = loop.decide(reason), None
        if due != GO_ON and batches_follow:
            self._postponed, loop.fallback = (due, reason), loop.snapshot()
        elif due != GO_ON:
            loop.carry_out(due, reason)
        elif loop.source is None and self._epochs_here:  # a loop without `batches` can be saved nowhere but here
            loop.fallback = loop.snapshot()
        self._epochs_here += 1
        clock.begin("epoch start")

    # Whether this is still the same experiment

    def _watch_data(self, batches: Iterator[MicroBatch], part: EpochSlice, length: int | None) -> Iterator[MicroBatch]:
        """Compare a session's first loader with the stored run's, and summarize each epoch's first batch."""
        loop, stored = self._loop, self._record["data"]
        if self._first_source is None:
            source = cast(Any, loop.source)
            self._first_source = weakref.ref(source)
            if stored.get("loop") == loop.loops_begun:
                differences = distributed.on_first(lambda: experiment.compare_data(stored, source, part, length))
                self._record["data"] = {} if self._goes_on_despite(differences) else stored
        first = []
        if not part.first:
            if not getattr(loop.source, "is_stateful", False):  # its own state must not get ahead of the checkpoint's
                first = list(itertools.islice(batches, 1))
            summary = experiment.summarize(first[0] if first else None, part, length)
            self._record["data"] = summary | {"loop": loop.loops_begun}
        postponed, self._postponed = self._postponed, None
        if postponed and loop.fallback:
            loop.carry_out(*postponed, loop.fallback | {"data": self._record["data"]})
        return itertools.chain(first, batches)

    def _compare(self, number: int, built: dict[str, Description], resized: bool = False) -> None:
        """What was built for this loop over epochs, or with 0 the settings, before the stored state is restored."""
        loop, stored = self._loop, self._record["built"]
        changes = experiment.compare(stored.get(number, built), built)
        # More epochs make no other experiment, and nor do the lengths that follow from them.
        if self._goes_on_despite([change for change in changes if not (resized and change.is_length)]):
            loop.state.seed = (self._seed,)
        # What is stored under a name may belong to the object that a later loop keeps in its place.
        replaced = {name for later in stored if later > number for name in stored[later]}
        for change in changes:
            if number and loop.found and change.name not in replaced:
                change.apply(loop.found)
        self._record["built"][number] = built

    def _goes_on_despite(self, differences: list[Any]) -> bool:
        """Do as `if_changed` says. Returns whether this run goes on with new values."""
        if not differences:
            return False
        lines = list(dict.fromkeys(map(str, differences)))
        told = "\n    ".join([f"The run in {self.folder} is another experiment than this one:", *lines[:4]])
        if self._if_changed == "refuse":
            raise UserError(
                f'{told}\nFor a new experiment, choose another folder or pass if_changed="new_run" to kit.Session. '
                'To go on with the new values, pass if_changed="go_on".'
            )
        if self._if_changed == "go_on":
            say(f"{told}\nIt goes on with the new values.")
            return True
        self._start_next_experiment(told)
        return False

    def _newest_experiment(self) -> int:
        return distributed.on_first(lambda: max(experiment_statuses(self._out), default=1))

    def _start_next_experiment(self, told: str) -> None:
        loop, number = self._loop, self._newest_experiment() + 1
        say(f"{told}\nIt stays as it is. This experiment is in {experiment_folder(self._out, number)}.")
        self._note(**self._status_before | {"carried": True})
        self._lock.close()
        loop.load_checkpoint(self._open_experiment(number, "auto"))
        self._read_checkpoint()
        if self._inside:
            self._hold_folder()
        if loop.loops_begun:  # the model holds the old run's weights by now, so this program cannot begin anew
            loop.fallback = {"loop": vars(loop.state), "kept": {}, "toggled": {}}  # so that the folder counts as a run
            loop.pause(Paused("the change showed only after the old run was restored, so the next session begins it"))
        for name, before in self._initial_values.items():
            load_object(loop.kept.objects[name], snapshot(before), loop.device.where)
