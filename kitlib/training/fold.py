"""What a recipe's `fit` gets: one fold's batches, optimizer step and validation."""

import contextlib
import inspect
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from kitlib.config import changed
from kitlib.errors import UserError
from kitlib.feed.cache import Cache
from kitlib.feed.loader import Batch
from kitlib.report import Progress, duration, say, warn
from kitlib.training.checkpoint import snapshot, write_weights
from kitlib.training.clock import Clock
from kitlib.training.devices import Device, gather, shared_pause
from kitlib.training.job import Job
from kitlib.training.normalise import Normalise
from kitlib.training.session import Loop
from kitlib.training.weights import load_start, unwrap

READ_SECONDS = 5  # between reads from the device, each of which makes it wait


class Fold(Loop):
    def __init__(
        self, job: Job, index: int, cache: Cache, clock: Clock, device: Device, saved: Callable[[dict[str, Any]], None]
    ) -> None:
        """`saved` is told the loop's state whenever a checkpoint holds it."""
        assert job.run is not None
        self._folder = job.run.folder / f"fold{index}"
        super().__init__(self._folder, clock, device, (job.config.seed, index))
        self.index, self._job, self._tell = index, job, saved
        self._start = job.run.start_weights(index)
        self.config = changed(job.config, pretrained=False) if self._start else job.config
        self.task = job.task(index)
        self.task.to(device.where)
        self._train, self._validation = job.loaders(index, self.task, cache, device)
        self.steps_per_epoch = math.ceil(len(self._train) / self.config.accumulate)
        self.total_steps = self.steps_per_epoch * self.config.epochs
        if not self._saved:
            self._state |= {"history": [], "best": None, "stale": 0, "sums": _no_sums(), "validated": None}
        self._state["done"] = None
        self._partial: dict[tuple[int, int], list[np.ndarray]] = self._saved.get("partial", {}) if self._saved else {}
        self._scaler = device.scaler()
        self._model: torch.nn.Module | None = None
        self._last: torch.nn.Module | None = None  # the model that was validated last
        self._before_validation: dict[str, Any] | None = None
        self._validations = self._backwards = 0
        self._validation_is_warm = False
        self._compiled: list[int] = []
        self._losses = device.put(torch.zeros(2))  # their sum over real rows, and the count of those that overflowed
        self._lap = time.monotonic()
        self._seed(2**31 - 1, epoch=0)  # code before the loop draws the same in every session

    def place(self, model: torch.nn.Module) -> torch.nn.Module:
        """Put a model on the device. The first one placed gets the starting weights, and decides the normalisation."""
        if self._model is None:
            if self._start and not self._saved:
                load_start(model, self._start)
            self._model, self._normalise = model, Normalise(model, self._job.recipe.augment, self._device)
        self._device.place(model)
        self._device.share(model.state_dict().values())
        return model

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Mixed precision, as the device does it best."""
        return self._device.autocast()

    def epochs(self) -> Iterator[int]:
        """The numbers of the epochs that are left."""
        if self._model is None or not any(isinstance(item, torch.nn.Module) for item in self._kept.values()):
            raise UserError("The model is not ready.\nCall fold.place(model) and fold.keep(model=...) before the loop.")
        if self._scaler.is_enabled() and self._saved and self._saved["scaler"]:
            self._scaler.load_state_dict(self._saved["scaler"])
        self._lap = time.monotonic()
        return self._epochs(self.config.epochs)

    def batches(self) -> Iterator[Batch]:
        """This epoch's remaining batches, on the device and normalised."""
        size, accumulate, total = self.config.batch_size, self.config.accumulate, len(self._train.rows)
        label = f"Fold {self.index}, epoch {self._state['epoch'] + 1} of {self.config.epochs}"
        progress = Progress(label, len(self._train), (self._state["position"] or 0) * accumulate)
        note, read_at = "", 0.0
        with contextlib.closing(progress), contextlib.closing(self._device.feed(self._train)) as batches:
            for number in self._steps(self._train, accumulate):
                if progress.due():
                    if time.monotonic() - read_at > READ_SECONDS and self._state["sums"]["rows"]:
                        note, read_at = f"loss {self._mean_loss():.4f}", time.monotonic()
                    progress.update(number, note)
                asked = time.monotonic()
                batch, rows = next(batches)
                self._state["sums"]["wait"] += time.monotonic() - asked
                # This batch's share of its optimizer step: right also for a short last group and for padded ranks.
                self._rows, first = rows, number - number % accumulate
                self._share = rows / min(accumulate * size, total - first * size)
                self.task.valid, backwards = batch.valid.float(), self._backwards
                yield self._normalise(batch)
                if self._device.world > 1 and self._backwards == backwards:
                    raise UserError("A batch passed without fold.step.\nSeveral processes share their gradients there.")
        self.task.valid = None
        self._before_validation = self._snapshot()  # what a pause inside validation saves

    def step(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer, *followers: Any) -> None:
        """Backward. After each group of batches: one update, then `step()` of each follower (a schedule, an EMA)."""
        followers = tuple(item for item in followers if item is not None)
        for item in (optimizer, *followers):
            if not any(item is kept for kept in self._kept.values()):
                raise UserError(f"The {type(item).__name__} would be lost in a pause.\nPass it to fold.keep as well.")
        for item in () if self._backwards else followers:
            try:
                inspect.signature(item.step).bind()
            except (TypeError, AttributeError):
                raise UserError(
                    f"fold.step calls step() of the {type(item).__name__} without arguments, which it does not take.\n"
                    "Leave it out of fold.step, and step it yourself."
                ) from None
        if loss.device.type != self._device.kind:
            raise UserError(f"The loss is on {loss.device}, not on {self._device.describe()}.\nUse fold.place(model).")
        self._backwards += 1
        # As data rather than as constants, these numbers leave a compiled graph the same.
        rows, share = self._device.put(torch.tensor([self._rows, self._share], dtype=torch.float32))
        value = loss.detach().float()
        finite = value.isfinite()
        self._losses = self._losses + torch.stack([torch.where(finite, value, 0.0), (~finite).float()]) * rows
        self._state["sums"]["rows"] += self._rows
        self._scaler.scale(loss * share).backward()
        if not self._updates:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._device.sum_gradients(parameters)
        if self.config.clip:
            self._scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, self.config.clip)
        self._scaler.step(optimizer)
        self._scaler.update()
        optimizer.zero_grad()
        with warnings.catch_warnings():  # when the scaler skips the first update, the schedule still moves on
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for follower in followers:
                follower.step()

    def validate(self, model: torch.nn.Module) -> float:
        """Score the model on this fold's validation rows, and keep its weights if they are the best so far."""
        modes, valid = [(module, module.training) for module in model.modules()], self.task.valid
        self._last, self.task.valid = model, None
        self._device.share(model.buffers())
        model.eval()
        try:
            records = self._records(model)
        finally:
            self.task.valid = valid
            for module, training in modes:
                module.training = training
        self._seed(2**31 + self._state["steps"])  # the same draws follow, however much of the validation ran here
        rows = self._validation.rows
        score = float(self.task.score(records[:, 1:], self._job.targets(rows), self._job.score_groups(rows)))
        loss = float(records[:, 0].mean(dtype=np.float64))
        self._state["validated"] = {"val_loss": loss, "score": score}
        # Where the score is undefined, as for a fold without a rare class, the loss decides.
        merit = -loss if math.isnan(score) else score if self.task.higher_is_better else -score
        best = self._state["best"]
        if best is None or math.isnan(best["merit"]) or (merit, -loss) > (best["merit"], -best["loss"]):
            weights = snapshot(unwrap(model).state_dict())
            self._require_finite("model", weights)
            if best is None or merit != best["merit"]:
                self._state["stale"] = -1
            self._state["best"] = {"merit": merit, "loss": loss, "score": score, "records": records, "weights": weights}
        return score

    @torch.no_grad()
    def _records(self, model: torch.nn.Module) -> np.ndarray:
        """Each validation row's loss and record. A pause keeps those done, so validation may outlast a session."""
        loader, size = self._validation, self.config.batch_size
        done: list[np.ndarray] = []
        if self._before_validation:
            self._validations += 1
            done = self._partial.setdefault((self._validations, size), [])
        loader.load_state_dict({**loader.state_dict(), "epoch": 0, "position": len(done)})
        pending: list[torch.Tensor] = []
        progress = Progress(f"Fold {self.index}, validation", len(loader), len(done))

        def collect() -> None:
            for parts in zip(*gather([part.cpu().numpy() for part in pending]), strict=True):
                done.append(np.concatenate(parts))
            pending.clear()

        def check(work: str) -> None:
            reason = self._clock.objection(work)
            # Without a state to return to, as in the middle of an epoch, only the time limit stops a validation.
            if self._device.agree(bool(reason) and (bool(self._before_validation) or self._clock.left() < 0)):
                collect()
                if self._before_validation:
                    self._write({**self._before_validation, "partial": snapshot(self._partial)})
                raise shared_pause(reason)

        with contextlib.closing(progress), contextlib.closing(self._device.feed(loader)) as batches:
            for number in range(len(done), len(loader)):
                check("validation" if self._validation_is_warm else "first validation")
                self._validation_is_warm = True
                batch = self._normalise(next(batches)[0])
                assert batch.targets is not None
                with self.autocast():
                    outputs = self._job.recipe.forward(model, batch)
                losses, record = self.task.losses(outputs, batch.targets), self.task.record(outputs, batch.targets)
                pending.append(self._device.whole(torch.cat([losses[:, None], record], 1)))
                del outputs, losses, record, batch
                self._device.flush()
                if len(pending) == 64:
                    collect()
                progress.update(number + 1)
            collect()
            check("scoring")
        return np.concatenate(done)[: len(loader.rows)]  # padding comes last

    def _mean_loss(self) -> float:
        sums = self._state["sums"]
        return (sums["loss"] + float(self._losses.cpu()[0])) / (sums["all_rows"] + sums["rows"])

    def _drain(self) -> None:
        """Move the running figures from every process's device into the state."""
        sums = self._state["sums"]
        self._device.flush()
        for (loss, overflowed), rows in gather((self._losses.cpu().tolist(), sums["rows"])):
            sums["loss"] += loss
            sums["overflowed"] += overflowed
            sums["all_rows"] += rows
        sums["rows"] = 0
        self._losses = self._device.put(torch.zeros(2))
        sums["seconds"] += time.monotonic() - self._lap
        self._lap = time.monotonic()
        if sums["overflowed"] and not self._scaler.is_enabled():  # a scaler skips the update, and training goes on
            raise self._diverged("the loss is NaN or infinite")

    def _snapshot(self) -> dict[str, Any]:
        self._drain()
        return {**super()._snapshot(), "scaler": self._scaler.state_dict(), "partial": snapshot(self._partial)}

    def _write(self, state: dict[str, Any], final: bool = False) -> None:
        super()._write(state, final)
        if self._device.rank == 0:
            self._tell({**state["loop"], "partial": sum(map(len, state["partial"].values()))})

    def _stopped_early(self) -> bool:
        return 0 < self.config.patience <= self._state["stale"]

    def _end_epoch(self) -> None:
        self._drain()
        state, sums = self._state, self._state["sums"]
        optimizers = [item for item in self._kept.values() if isinstance(item, torch.optim.Optimizer)]
        if 0 < sums["overflowed"] == sums["all_rows"]:
            raise self._diverged("the loss is NaN or infinite at every step")
        rates = gather([float(group["lr"]) for item in optimizers for group in item.param_groups])
        if any(own != rates[0] for own in rates):
            raise UserError(
                "The processes have different learning rates, so their models have drifted apart.\n"
                "Each sees its own training loss: drive the schedule by the score of fold.validate instead."
            )
        row = {
            "fold": self.index,
            "epoch": state["epoch"],
            "step": state["steps"],
            "train_loss": sums["loss"] / (sums["all_rows"] - sums["overflowed"]) if sums["all_rows"] else math.nan,
            **(state["validated"] or {"val_loss": math.nan, "score": math.nan}),
            "lr": rates[0][0] if optimizers else math.nan,
            "seconds": round(sums["seconds"], 3),
            "data_wait": round(sums["wait"] / sums["seconds"], 4),
        }
        state["history"].append(row)
        state["stale"] += state["validated"] is not None
        left = sums["seconds"] * (self.config.epochs - state["epoch"] - 1)
        say(
            f"Fold {self.index}, epoch {state['epoch'] + 1} of {self.config.epochs}: loss {row['train_loss']:.4f}"
            + (f", val loss {row['val_loss']:.4f}, {self.task.metric} {row['score']:.4f}" if state["validated"] else "")
            + f" ({duration(sums['seconds'])}, {row['data_wait']:.0%} waiting for data"
            + (f", {duration(left)} left in this fold)" if left else ")")
        )
        self._watch_compilations()
        state.update(sums=_no_sums(), validated=None)
        self._partial, self._before_validation, self._validations = {}, None, 0
        super()._end_epoch()

    def _watch_compilations(self) -> None:
        count = self._device.compilations()
        if count is not None:
            self._compiled.append(count)
            say(f"XLA has compiled {count} graphs.")
            if len(self._compiled) >= 3 and self._compiled[-3] < self._compiled[-2] < count:
                warn(
                    "XLA compiles new graphs in every epoch, which is very slow. Look in the recipe for shapes that "
                    "change, an `if` on a tensor, or `.item()`."
                )

    def _finish(self) -> None:
        """After `fit` has returned: the last weights, and then a checkpoint that is marked as done."""
        if not self._started or self._model is None:
            raise UserError("The recipe's fit returned without training.\nIt needs a loop over fold.epochs().")
        if self._entered:  # the recipe broke out of the loop
            self._end_epoch()
        early = self._stopped_early() or self._state["epoch"] < self.config.epochs
        self._before_validation = None
        if self._state["best"] is None:
            say("The recipe never called fold.validate, so its last model is validated now.")
            self.validate(self._model)
        self._clock.begin("save")
        self._partial = {}
        self._state["done"] = math.inf if early else self.config.epochs  # more epochs than this reopen the fold
        state = self._snapshot()
        if self._device.rank == 0:
            write_weights(self._folder / "last.safetensors", snapshot(unwrap(self._last or self._model).state_dict()))
        self._write(state, final=True)


def _no_sums() -> dict[str, float]:
    """An epoch's running figures. `rows` are this process's since the last drain; the rest are those of all."""
    return dict.fromkeys(("loss", "overflowed", "all_rows", "rows", "seconds", "wait"), 0.0)
