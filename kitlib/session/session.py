"""The loop behind `kit.Session`, for a program that kitlib does not own.

Such a program may have several loops over epochs, leave them by `break`, and be edited between two sessions. So this
loop also knows its experiment, keeps the best weights, and pauses between epochs where it can.
"""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from kitlib.base.errors import UserError
from kitlib.base.report import say
from kitlib.runs.checkpoint import Checkpoint, Checkpoints, snapshot
from kitlib.session import distributed
from kitlib.session.clock import OUT_OF_TIME, Clock
from kitlib.session.dataloader import EpochSlice, MicroBatch, SeekableLoader, Source, StatefulLoader, peek
from kitlib.session.devices import Device
from kitlib.session.experiment import (
    SESSION,
    Experiment,
    Section,
    apply_change,
    compare_data,
    describe_object,
    summarize_data,
)
from kitlib.session.loop import OUTSIDE_THE_LOOP, TrainLoop, Urgency
from kitlib.session.state import has_state, load_object, plain_name, save_object

# For each optimizer and schedule: how it was built, and how a session left it. A cell that is run again may bring the
# same object, whose rate has moved since.
_used_before: weakref.WeakKeyDictionary[Any, tuple[Section, Section]] = weakref.WeakKeyDictionary()


class SessionLoop(TrainLoop):
    """`changed` is told how the program differs from the stored run, and whether it has already seen that run's state.

    It may raise, or open another folder with `load_checkpoint`. Otherwise the run goes on with the new values.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        clock: Clock,
        experiment: Experiment,
        changed: Callable[[list[Any], bool], None],
        **options: Any,
    ) -> None:
        self.experiment = experiment  # as this program has built it so far
        self._changed = changed
        self._notes: dict[str, Any] = {}  # the kept dicts and lists, as they were before a checkpoint filled them
        self._reached = 0  # the count of the last loop that came to its end
        self._open_loop: int | None = None  # the number of a loop that has not come to its end
        self._at_break: Checkpoint | None = None
        self._postponed: Urgency = Urgency.GO_ON  # a save or a pause that waits for the epoch's first batch
        self._reason: str | None = None  # for that pause
        self._epoch_began: float | None = None  # None for an epoch that an earlier session began
        self._epochs_here = 0  # begun in this session
        self.on_training: Callable[[], None] = lambda: None  # called before each epoch
        super().__init__(checkpoints, clock, Device(), caller="session", **options)

    def load_checkpoint(self, checkpoints: Checkpoints) -> None:
        super().load_checkpoint(checkpoints)
        found = self.found or {}
        self._resumed = bool(found)
        self._stored = Experiment.of(found)  # of the whole run
        self.best: dict[str, Any] | None = found.get("best")
        self._data: dict[str, Any] | None = found.get("data")  # the summary of the last epoch that was begun
        self._data_unchecked = self._data is not None
        for name, before in self._notes.items():
            load_object(self.kept.objects[name], snapshot(before), self.device.where)

    def snapshot(self) -> Checkpoint:
        return super().snapshot() | {"experiment": vars(self._stored), "data": self._data, "best": self.best}

    def keep(self, objects: dict[str, Any]) -> None:
        for name, item in objects.items():
            self._refuse_copied_weights(name, item, self.kept.objects | objects)
            is_new = item is not None and not self.kept.holds(item)
            if is_new and not self.loops_begun and isinstance(item, (dict, list)):
                self._notes[name] = save_object(item, name)
            if is_new and not self._in_an_epoch() and (section := _as_built(item, name)):
                self.experiment.sections[name, self.loops_begun + 1] = section
        super().keep(objects)

    def _in_an_epoch(self) -> bool:
        return self._open_loop is not None and self._at_break is None

    def _refuse_copied_weights(self, name: str, item: Any, others: dict[str, Any]) -> None:
        if not (isinstance(item, dict) and item) or has_state(item) or (self.found and name in self.found["kept"]):
            return
        names = {plain_name(str(key)) for key in item}
        models = [other for other in others.values() if isinstance(other, torch.nn.Module)]
        if hasattr(item, "_metadata") or any(names == set(map(plain_name, model.state_dict())) for model in models):
            raise UserError(
                f"keep({name}=...) got a copy of a model's weights. After `{name} = ...` in your loop, this first copy "
                "would still be the one that is saved.\nCall session.best(score, model) after each validation, and "
                "read session.best_weights. For weights that you change in place, keep a dict round them."
            )

    def offer_best(self, score: float, model: Any, higher_is_better: bool) -> bool:
        before = self.best["score"] if self.best else math.nan
        better = score > before if higher_is_better else score < before
        if not (better or math.isnan(before)):
            return False
        weights = snapshot(model.state_dict(), "The model")
        self.require_finite("model", weights)
        self.best = {"score": score, "weights": weights}
        return True

    def close(self) -> None:
        self._open_loop = self._at_break = None
        self.seed(OUTSIDE_THE_LOOP)  # the next fold begins alike, however much of this one ran
        if isinstance(self._source, SeekableLoader):
            self._source.close()
        for name, item in self.kept.objects.items():
            if isinstance(item, torch.nn.Module) or not _can_remember(item) or item not in _used_before:
                continue
            with contextlib.suppress(UserError):  # the error that ends this session is the one to show
                _used_before[item] = _used_before[item][0], describe_object(item, name) or {}

    # Loops over epochs

    def epochs(self, count: int, stop: Callable[[], bool] = lambda: False) -> Iterator[int]:
        self.save_break()
        self.experiment.epochs.append(count)
        self.check_experiment()
        self._open_loop = number = self.loops_begun + 1
        broken = self.state.broken_loops >= number
        self._explain_idleness(count, number)
        try:
            yield from super().epochs(0 if broken else count, stop)
        except GeneratorExit:
            # A `break` or an error: only the block's end tells which, and by then the user may have changed things.
            if self._open_loop == number and not self.raised:
                with contextlib.suppress(Exception):
                    self._at_break = self._snapshot_at_break()
            raise
        self._open_loop, self._reached = None, 0 if broken else count
        self.agree(Urgency.GO_ON)
        self.save_checkpoint()
        self.seed(OUTSIDE_THE_LOOP)

    def _explain_idleness(self, count: int, number: int) -> None:
        state, run = self.state, f"the run in {self.checkpoints.folder}"
        if state.broken_loops == number:
            say(f"Nothing was trained: {run} was stopped early, after step {state.steps:,}.")
        elif 0 < count <= self._reached:
            raise UserError(
                f"epochs({count}) trains nothing: it counts from the run's start, and {self._reached} are done.\n"
                "Give a second stage the total of both, and each fold a kit.Session with a folder of its own."
            )
        elif 0 < count <= state.epoch and state.loop <= number:
            say(f"Nothing was trained: {run} had finished its {count} epochs. To train anew, choose another folder.")

    def save_break(self) -> None:
        """If the last loop was left by `break`, save that."""
        self.repeat_pause()
        if self._open_loop:
            self.agree(Urgency.GO_ON)
            self.save_checkpoint(self._at_break or self._snapshot_at_break())
            self._open_loop = self._at_break = None

    def _snapshot_at_break(self) -> Checkpoint:
        if self.asked_for_batches:
            self.end_epoch()
        self.state.broken_loops = self.loops_begun
        return self.snapshot()

    # Between epochs

    def _before_epoch(self) -> None:
        """A save or a pause that is due here waits for the epoch's first batch, and stores the state from here.

        A loader may change from epoch to epoch, so only that batch can tell the next session if it has the same data.
        """
        self.repeat_pause()
        self.on_training()
        can_wait = self._source is not None and not self._postponed
        self._reason = self.clock.objection("epoch start")
        # Counters and sums stay right in an epoch that is not cut. A session that goes on must get somewhere, though.
        may_idle = self.state.position is None and (self._epochs_here or not self._resumed)
        if not self._reason and may_idle and self.clock.lacks_time_for_an_epoch():
            self._reason = OUT_OF_TIME
        self._postponed = self._decide(self._reason)
        if self._postponed and not can_wait:
            self._save_or_pause()
        elif self._postponed or (self._source is None and self._epochs_here):
            self.fallback = self.snapshot()  # a loop without `batches` can be saved nowhere but here
        self._epochs_here += 1
        self._epoch_began = None if self.state.position or self.state.exhausted else self.clock.now()
        self.clock.begin("epoch start")

    def _save_or_pause(self, taken: Checkpoint | None = None) -> None:
        urgency, self._postponed = self._postponed, Urgency.GO_ON
        self.save_checkpoint(taken)
        if urgency == Urgency.PAUSE:
            self.pause(distributed.shared_pause(self._reason))

    def end_epoch(self) -> None:
        super().end_epoch()
        if self._epoch_began is not None:
            self.clock.learn("epoch", self.clock.now() - self._epoch_began)

    # Whether this is still the same experiment

    def check_experiment(self) -> None:
        """Compare what is known of the program with the stored run, before that run's state is restored."""
        differences = self.experiment.differences(self._stored)
        if differences:
            self._changed(differences, self.loops_begun > 0)
        for change in self.experiment.changes(self._stored):
            name, stage = change.section
            if change.section == SESSION:
                self.state.seed = self._seed
            # What is stored under the name may belong to the object that a later loop keeps in its place.
            elif (
                stage
                and self.found
                and not any(key > change.section and key[0] == name for key in self._stored.sections)
            ):
                apply_change(change, self.found)
        self._stored = self.experiment.after(self._stored)

    @contextlib.contextmanager
    def _reading(self, source: Source, part: EpochSlice, length: int | None) -> Iterator[Iterator[MicroBatch]]:
        """Check the data once against the stored run's, and summarize each epoch's first batch as it passes."""
        if self._data_unchecked and self._data and self._data["loop"] == self.loops_begun:
            self._check_data(self._data, source, part, length)
        self._data_unchecked = False
        with contextlib.closing(source.micro_batches(part)) as micro_batches:
            first = []
            if not part.first:
                if not isinstance(source, StatefulLoader):  # its own state must not get ahead of the checkpoint's
                    first = list(itertools.islice(micro_batches, 1))
                self._note_data(summarize_data(first[0].batch if first else None, length, part.accumulate))
            if self._postponed and self.fallback:
                self._save_or_pause(self.fallback | {"data": self._data})
            yield _chain(first, micro_batches)
        # More epochs will be compared with this last one. That is fair only if the data was the same in the one before.
        if part.epoch + 1 == self.experiment.epochs[-1] and self._data and self._data["before"]:
            self.clock.begin(None)
            varies = self._data["varies"] or bool(_differences(self._data["before"], source, part, length))
            self._data = self._data | {"varies": varies, "before": None}

    def _note_data(self, summary: dict[str, Any]) -> None:
        summary |= {"loop": self.loops_begun, "epoch": self.state.epoch, "varies": False, "before": None}
        last = self._data
        if last and last["loop"] == self.loops_begun:
            summary["varies"] = last["varies"] or last["batches"] != summary["batches"]
            summary["before"] = last["before"] if last["epoch"] == self.state.epoch else last | {"before": None}
        self._data = summary

    def _check_data(self, stored: dict[str, Any], source: Source, part: EpochSlice, length: int | None) -> None:
        if stored["varies"] and stored["epoch"] != part.epoch:
            return
        differences = distributed.on_first(lambda: _differences(stored, source, part, length))
        if differences:
            self._changed(differences, True)
            self._data = None


def _differences(stored: dict[str, Any], source: Source, part: EpochSlice, length: int | None) -> list[str]:
    """Load the batch that was summarized again. What differs from one load to the next is chance, and no change."""

    def summary() -> dict[str, Any]:
        first = peek(source, part._replace(epoch=stored["epoch"]))
        return summarize_data(first.batch if first else None, length, part.accumulate)

    now = summary()
    lines = compare_data(stored, now)
    for _ in range(2):
        chance = compare_data(now, summary()) if lines else {}
        lines = {key: line for key, line in lines.items() if key not in chance}
    return list(lines.values())


def _chain(first: list[MicroBatch], rest: Iterator[MicroBatch]) -> Generator[MicroBatch, None, None]:
    """Like itertools.chain, but the first batch is let go once it has been used."""
    while first:
        yield first.pop()
    yield from rest


def _can_remember(item: Any) -> bool:
    return type(item).__hash__ is not None and hasattr(item, "__weakref__")


def _as_built(item: Any, name: str) -> Section | None:
    now = describe_object(item, name)
    if now is None or isinstance(item, torch.nn.Module) or not _can_remember(item):
        return now
    built, left = _used_before.get(item, (now, now))
    edited = {path: value for path, value in now.items() if path in built and left.get(path, value) != value}
    _used_before[item] = built | edited, now
    return built | edited
