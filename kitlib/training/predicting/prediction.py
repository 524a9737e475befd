"""Predictions for a test set of any size: streamed, and averaged over folds, runs, views and a product's pictures."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from kitlib.base.compound import Size, pair
from kitlib.base.errors import UserError, brief
from kitlib.base.progress import Progress
from kitlib.base.report import say, warn
from kitlib.config import Config, changed
from kitlib.feed.dataset import Dataset
from kitlib.loading.loader import Batch, Loader
from kitlib.loading.pipeline import for_loader, steps_of
from kitlib.models.normalise import Normalise
from kitlib.models.weight_files import read_own_weights
from kitlib.models.weights import named_for
from kitlib.session import checkpoint, restoring
from kitlib.session.checkpoint import Checkpoints, Damaged
from kitlib.session.clock import Clock, Paused
from kitlib.session.devices import Device
from kitlib.tasks.contract import Task
from kitlib.tasks.formulas import warn_of_formulas
from kitlib.tasks.kinds import make_task
from kitlib.training.experiment import averaging_groups, for_images
from kitlib.training.predicting import raw
from kitlib.training.predicting.fallback import Fallback, TestImages, require_few, warn_of_fallback
from kitlib.training.predicting.submitting import Submitting
from kitlib.training.predicting.unwarping import Unwarping
from kitlib.training.recipes.recipe import Recipe
from kitlib.training.run import Run

FLIPS = ((), (-1,), (-2,), (-2, -1))  # views 4 to 7 are these, transposed


@torch.no_grad()
def submit(
    runs: list[Run],
    tests: list[Dataset],
    out: Path,
    config: Config,
    device: Device,
    clock: Clock | None = None,
    which: str = "best",
    shares: Sequence[float] | None = None,
) -> None:
    """Each run has its own reading of the same test rows, and counts by its share.

    With a clock, this is a run's own prediction: a pause keeps what is predicted so far, and the run keeps it raw.
    """
    first, data = runs[0], tests[0]
    for run in runs:
        if (run.schema.task, run.schema.classes) != (first.schema.task, first.schema.classes):
            raise UserError(f"{run.folder} and {first.folder} predict different things.\nChoose runs of one task.")
        require_views(config.tta, run.config.size)
    if clock:
        clock.require("first validation")
    models = [_RunModels(run, which, test, config, device) for run, test in zip(runs, tests, strict=True)]
    submitting = Submitting(models[0].folds[0].task, data)
    collector, partial = raw.Collector(raw.room_in(first) if clock else 0), first.folder / "prediction.ckpt"
    results = _Results(models[0].images, submitting.task, first, config, collector)
    if clock:
        with contextlib.suppress(Damaged):  # without a good file, prediction simply starts over
            results.load_state_dict(checkpoint.read_state(partial))

    def keep_time() -> None:
        if clock and (reason := clock.objection("prediction")):
            checkpoint.write_state(partial, checkpoint.snapshot(results.state_dict()))
            first.note(progress=f"{results.images} images predicted")
            raise Paused(reason)

    _stream(models, shares or [1] * len(runs), results, keep_time)
    submitting.write(with_ids(results.table(), data.ids, results.groups), out)
    warn_of_fallback(results.fallback.failed, first.schema.kind.masks)
    if clock:
        partial.unlink(missing_ok=True)
        raw.store(first, results.raw())
    else:  # a run has said it before training
        warn_of_formulas(first.schema, [data.ids], out.name)


@torch.no_grad()
def raw_predictions(run: Run, test: Dataset, config: Config, device: Device, which: str = "best") -> raw.Raw:
    """What the run would keep of this test data."""
    require_views(config.tta, run.config.size)
    models = _RunModels(run, which, test, config, device)
    results = _Results(models.images, models.folds[0].task, run, config, raw.Collector(), tabulates=False)
    _stream([models], [1], results)
    warn_of_fallback(results.fallback.failed, run.schema.kind.masks)
    found = results.raw()
    assert found is not None
    return found


def validation_batches(
    run: Run, fold: int, data: Dataset, rows: np.ndarray, config: Config, device: Device
) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
    """One fold's predictions for these rows of its training data, each batch with its targets."""
    models = _RunModels(run, "best", data, config, device, [fold], len(rows))
    with contextlib.closing(models.batches(rows, 0)) as batches:
        for batch, real in batches:
            if failed := _unreadable([models], batch):
                raise UserError(f"{failed[min(failed)]}\nBring back the data that the run {run.name!r} trained on.")
            assert batch.targets is not None
            with torch.no_grad():
                predictions = _predict([models], [1], ((batch, real),), data, device, {})
            targets = models.in_place(batch.targets, batch)
            targets = targets if targets is batch.targets else targets.round().to(batch.targets.dtype)
            yield predictions, device.whole(targets).cpu().numpy()[:real]


def _stream(
    models: "list[_RunModels]", shares: Sequence[float], results: "_Results", before: Callable[[], None] = lambda: None
) -> None:
    with contextlib.ExitStack() as stack:
        feeds = [stack.enter_context(contextlib.closing(run.batches(results.order, results.batches))) for run in models]
        progress = stack.enter_context(contextlib.closing(Progress("Predicting", len(results.data), results.images)))
        for batches in zip(*feeds, strict=True):
            before()
            failed = _unreadable(models, batches[0][0])
            results.add(_predict(models, shares, batches, results.data, models[0].device, failed), failed)
            progress.update(results.images)


def trained_model(run: Run, recipe: Recipe, fold: int, which: str) -> tuple[torch.nn.Module, Task]:
    config = for_images(changed(run.config, task=run.schema.task, pretrained=False, weights=None), run.form)
    task = make_task(run.schema, config, run.read(f"fold{fold}/task")["fitted"], recipe.metric, recipe.task)
    model = recipe.build_model(config, task)
    try:
        restoring.load_module(model, named_for(model, weights_of(run, fold, which)))
    except RuntimeError as error:
        raise UserError(
            f"The weights of {run.folder / f'fold{fold}'} do not fit the recipe's build_model: {error}\n"
            "Let build_model return the very model that fit validates."
        ) from error
    return model.eval(), task


def weights_of(run: Run, fold: int, which: str = "best") -> dict[str, torch.Tensor]:
    folder = run.folder / f"fold{fold}"
    try:
        return read_own_weights(folder / f"{which}.safetensors")
    except Damaged as error:
        state = Checkpoints(folder).latest() if which == "best" else None
        if not (state and state["loop"]["best"]):
            raise Damaged(f'{error}\nUse an earlier copy of the run, or weights="best".') from error
        warn(f"{error} Using the copy in the fold's checkpoint.")
        return state["loop"]["best"]["weights"]


class _FoldModel:
    """One fold's model, with all that it needs to see the test images as it saw the training images."""

    def __init__(self, run: Run, recipe: Recipe, fold: int, which: str, data: Dataset, device: Device) -> None:
        self.model, self.task = trained_model(run, recipe, fold, which)
        self.task.to(device.where)
        self.forward, self.device = recipe.forward, device
        self.normalise = Normalise(self.model, recipe.augment, device, run.levels(fold))
        self.meta = self.task.meta(data.table)
        device.place(self.model).eval()

    def __call__(self, batch: Batch, views: int) -> torch.Tensor:
        """The mean over the views."""
        meta = None if self.meta is None else self.device.put_rows(torch.from_numpy(self.meta[batch.rows]))
        batch, results = self.normalise(dataclasses.replace(batch, meta=meta)), []
        for view in range(views):
            images = self.normalise.laid_out(batch.images.mT) if view >= 4 else batch.images
            images = images.flip(FLIPS[view % 4]) if view % 4 else images
            result = self.task.predictions(self.forward(self.model, dataclasses.replace(batch, images=images)))
            if result.dim() == 4:  # a mask turns back
                result = result.flip(FLIPS[view % 4]) if view % 4 else result
                result = result.mT if view >= 4 else result
            results.append(result)
        return torch.stack(results).mean(0)


class _RunModels:
    """A run's folds. They share its size and its preprocessing, and so their batches."""

    def __init__(
        self,
        run: Run,
        which: str,
        data: Dataset,
        config: Config,
        device: Device,
        folds: list[int] | None = None,
        count: int | None = None,
    ) -> None:
        folds = folds or run.folds_with("result.ckpt") or run.folds_with("best.safetensors") * (which == "best")
        if not folds:
            raise UserError(
                f"The run in {run.folder} has no {which} weights yet.\nResume it until a fold has finished."
            )
        recipe = run.load_recipe()
        of_folds = f", folds {folds}" if run.config.folds > 1 else ""
        say(f"Predicting {count or len(data):,} images with the {which} weights of {run.name!r}{of_folds}.")
        self.folds = [_FoldModel(run, recipe, fold, which, data, device) for fold in folds]
        self.images = TestImages(data, run.read("cache-used")["size"], recipe.preprocess, run.form)
        self.levels = run.levels(folds[0])  # any will do: they only make the loader keep the values
        self.size, self.config, self.device = run.config.size, config, device
        transform = recipe.transforms.test
        self.transform, self.unwarping = for_loader(transform), Unwarping(transform) if steps_of(transform) else None

    def batches(self, rows: np.ndarray, start: int) -> Generator[tuple[Batch, int], None, None]:
        """Each on the device, with its count of real rows."""
        device, count = self.device, self.config.batch_size
        pad, pin = count if device.static else 1, device.kind == "cuda"
        workers = self.config.workers
        loader = Loader(self.images, count, self.size, self.transform, workers=workers, rows=rows, pad=pad, pin=pin)
        loader.levels = self.levels
        with contextlib.closing(loader.batches_from(0, start)) as batches:
            for batch in batches:
                yield device.send(batch), int(batch.valid.sum())

    def __call__(self, batch: Batch) -> torch.Tensor:
        return self.in_place(torch.stack([model(batch, self.config.tta) for model in self.folds]).mean(0), batch)

    def in_place(self, values: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Masks as they lie on the whole image, wherever the test transform has put that."""
        if self.unwarping is None or values.dim() != 4:
            return values
        return self.unwarping(values, [self.images.shapes[row] for row in batch.rows.tolist()])


def _unreadable(models: list[_RunModels], batch: Batch) -> dict[int, str]:
    return {row: run.images.failed[row] for run in models for row in batch.rows.tolist() if row in run.images.failed}


def _predict(
    models: list[_RunModels],
    shares: Sequence[float],
    batches: tuple[tuple[Batch, int], ...],
    data: Dataset,
    device: Device,
    failed: dict[int, str],
) -> np.ndarray:
    """The same images in each run's batch, with NaN for those that `failed`."""
    for precision in (device.autocast, contextlib.nullcontext):  # what overflows in fp16 gets a second try in fp32
        with precision():
            first, *others = (
                share * run(batch) for run, share, (batch, _) in zip(models, shares, batches, strict=True)
            )
        for result in others:
            if result.shape != first.shape:  # masks from runs of different sizes
                result = torch.nn.functional.interpolate(result, first.shape[2:], mode="bilinear")
            first = first + result
        mean, (batch, real) = device.whole(first / sum(shares)), batches[0]
        device.flush()
        values = mean.cpu().numpy()[:real]
        blank = np.isin(batch.rows[:real], list(failed))
        finite = np.isfinite(values).reshape(real, -1).all(axis=1) | blank
        if finite.all():
            values[blank] = np.nan
            return values
    raise UserError(
        f"{brief(data.source.name(int(batch.rows[finite.argmin()])))}: "
        "the model's output is NaN or infinite, also in fp32.\n"
        "Look at that image, and in the recipe for a division by zero or the logarithm of one."
    )


class _Results:
    """The predictions so far. A group's pictures follow each other, so only its mean is kept, as a row of a table."""

    def __init__(
        self, images: TestImages, task: Task, run: Run, config: Config, collector: raw.Collector, tabulates: bool = True
    ) -> None:
        data = images.data
        self.collector, self.tabulates = collector, tabulates
        self.data, self.original, self.task, self.config = data, images.original, task, config
        groups = averaging_groups(data, config.average_by)
        self.groups = np.arange(len(data)) if groups is None else groups
        self.order = np.argsort(self.groups, kind="stable")
        self.edges = np.append(0, np.cumsum(np.bincount(self.groups)))  # between the groups, in that order
        model = run.status["step"], run.recipe
        key = data.source.fingerprint(), model, config.tta, config.batch_size, config.mask_size
        self.key = hashlib.sha256(repr(key).encode()).hexdigest()
        self.batches = 0
        self.held: np.ndarray | None = None  # the pictures of a group that goes on in the next batch
        self.tables: list[dict[str, list[Any]]] = []
        self.fallback = Fallback()

    @property
    def images(self) -> int:
        return min(self.batches * self.config.batch_size, len(self.data))

    def add(self, values: np.ndarray, failed: dict[int, str]) -> None:
        self.fallback.failed |= failed
        require_few(self.fallback.failed, len(self.data))
        self.batches += 1
        values = values if self.held is None else np.concatenate([self.held, values])
        start = self.images - len(values)
        edges = self.edges[self.edges.searchsorted(start) : self.edges.searchsorted(self.images, "right")]
        *complete, self.held = np.split(values, edges[1:] - start)
        if not complete:
            return
        means, sizes = np.zeros((len(complete), *values.shape[1:]), values.dtype), [(1, 1)] * len(complete)
        answered = np.zeros(len(complete), bool)
        for at, (part, edge) in enumerate(zip(complete, edges.tolist(), strict=False)):
            readable = ~np.isnan(part.reshape(len(part), -1)[:, 0])
            if not readable.any():
                self.fallback.waiting.append(int(self.groups[self.order[edge]]))
                continue
            means[at], answered[at] = part[readable].mean(0), True
            if values.ndim == 4:
                sizes[at] = self._mask_size(int(self.order[edge + readable.argmax()]))
        self.fallback.learn(means[answered])
        self.collector.add(means, sizes)
        if self.tabulates:
            self.tables.append(self.task.table(means, sizes).to_dict("list"))

    def _mask_size(self, row: int) -> tuple[int, int]:
        return pair(self.config.mask_size) if self.config.mask_size else self.original(row)

    def table(self) -> pd.DataFrame:
        columns = {name: [cell for part in self.tables for cell in part[name]] for name in self.tables[0]}
        for name, (cell,) in self._fallback_row().to_dict("list").items():
            for group in self.fallback.waiting:
                columns[name][group] = cell
        return pd.DataFrame(columns)

    def raw(self) -> raw.Raw | None:
        fallback = dict.fromkeys(self.fallback.waiting, self.fallback.prediction(self.task.blank())[0])
        return self.collector.finish(self.data, self.groups, fallback, self.task.without_recipe() is not None)

    def state_dict(self) -> dict[str, Any]:
        progress = {
            "batches": self.batches,
            "held": self.held,
            "tables": self.tables,
            "raw": self.collector.state_dict(),
        }
        return {"key": self.key, **progress, "fallback": self.fallback.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """That of other images is ignored: scoring swaps them for a hidden set, perhaps under the same names."""
        same = state["key"] == self.key and "raw" in state
        if same and all(list(part) == self._columns() for part in state["tables"][:1]):
            self.collector.load_state_dict(state["raw"])
            self.batches, self.held, self.tables = state["batches"], state["held"], state["tables"]
            self.fallback.load_state_dict(state.get("fallback", {}))

    def _columns(self) -> list[str]:
        """They depend on the sample, which may be another than in the last session."""
        return list(self._fallback_row())

    def _fallback_row(self) -> pd.DataFrame:
        return self.task.table(self.fallback.prediction(self.task.blank()))


def require_views(views: int, size: Size) -> None:
    if views > 4 and len(set(pair(size))) > 1:
        raise UserError(f"tta={views} turns the image, which needs a square size.\nUse at most tta=4.")


def with_ids(table: pd.DataFrame, ids: pd.Series, groups: np.ndarray) -> pd.DataFrame:
    """From one row a group to one row an id."""
    first = ~ids.duplicated().to_numpy()
    table = table.iloc[groups[first]].reset_index(drop=True)
    table.insert(0, ids.name, ids[first].to_numpy(), allow_duplicates=True)
    return table
