"""A run's models on images that are read as they are needed, averaged over folds, views and a group's images."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Generator

import numpy as np
import torch

from kitlib.base.checks import Size, pair
from kitlib.base.errors import UserError, brief
from kitlib.base.report import say, warn
from kitlib.config import Config
from kitlib.data.image_table import ImageTable
from kitlib.inference.ensemble import Chunk
from kitlib.inference.unwarp import Unwarp
from kitlib.loading.cache import Example, Form
from kitlib.loading.limits import LIMIT, Unreadable, cause, most_passed_over
from kitlib.loading.loader import Batch, Loader
from kitlib.loading.pipeline import for_loader, steps_of
from kitlib.loading.prepare import Cache, Preprocess, Shrinker
from kitlib.models.backbones import Normalise
from kitlib.session.devices import Device
from kitlib.training.experiment import trained_model
from kitlib.training.recipe import Recipe
from kitlib.training.run import Run

FLIPS = ((), (-1,), (-2,), (-2, -1))  # views 4 to 7 are these, transposed
NAMED = 10  # unreadable images that a message names


class TestImages(Cache):
    """Decoded on demand. An unreadable one is noted, and a blank image holds its place in the batch."""

    def __init__(self, data: ImageTable, size: Size, preprocess: Preprocess | None, form: Form | None) -> None:
        super().__init__(Shrinker(data, size if isinstance(size, int) else pair(size), preprocess, form))
        self.failed: dict[int, str] = {}  # the cause, by the image's row
        self.originals: dict[int, tuple[int, int]] = {}
        self.shapes: dict[int, tuple[int, ...]] = {}  # as they are handed on

    def example(self, index: int) -> Example:
        try:
            example, self.originals[index] = self.shrinker.shrink(index)[:2]
        except Unreadable as error:
            self.failed[index] = cause(error)
            stack = (self.form.slices,) if self.form.slices else ()
            example = Example(np.zeros((*stack, *pair(self.size), self.form.channels), np.uint8), None)
        self.shapes[index] = example.pixels.shape[-3:]
        return example

    def original(self, index: int) -> tuple[int, int]:
        """Its height and width at full size. It is decoded again only if an earlier session predicted it."""
        if index not in self.originals:
            self.example(index)
        return self.originals[index]


def require_few(failed: dict[int, str], count: int) -> None:
    """`count` is the number of test images that are tried in all."""
    if len(failed) > most_passed_over(count):
        raise Unreadable(
            f"At least {len(failed):,} of {count:,} test images cannot be read:\n{_causes(failed)}\n"
            "Download the test data again, or set `test` (for predict, `data`) to a sound copy. "
            f"A fallback covers up to {LIMIT}."
        )


def _causes(failed: dict[int, str]) -> str:
    lines = [failed[row] for row in sorted(failed)[:NAMED]]
    if len(failed) > NAMED:
        lines.append(f"... and {len(failed) - NAMED:,} more.")
    return "\n".join(lines)


def require_views(views: int, size: Size) -> None:
    height, width = pair(size)
    if views > 4 and height != width:
        raise UserError(f"tta={views} turns the image, which needs a square size.\nUse at most tta=4.")


class FoldModel:
    """One fold's model, with all that it needs to see the test images as it saw the training images."""

    def __init__(self, run: Run, recipe: Recipe, fold: int, which: str, data: ImageTable, device: Device) -> None:
        self.model, self.task = trained_model(run, recipe, fold, which)
        self.task.to(device.where)
        self.forward, self.device = recipe.forward, device
        self.normalise = Normalise(self.model, recipe.augment, device, run.levels(fold))
        self.meta = self.task.meta(data.table)
        device.place(self.model).eval()

    def __call__(self, batch: Batch, views: int) -> torch.Tensor:
        """The mean over the views."""
        meta = None if self.meta is None else self.device.put_rows(torch.from_numpy(self.meta[batch.rows]))
        batch = self.normalise(dataclasses.replace(batch, meta=meta))
        return torch.stack([self._view(batch, view) for view in range(views)]).mean(0)

    def _view(self, batch: Batch, view: int) -> torch.Tensor:
        flips, transposed = FLIPS[view % 4], view >= 4
        images = self.normalise.laid_out(batch.images.mT) if transposed else batch.images
        images = images.flip(flips) if flips else images
        result = self.task.checked_predictions(self.forward(self.model, dataclasses.replace(batch, images=images)))
        if result.dim() == 4:  # a mask turns back
            result = result.flip(flips) if flips else result
            result = result.mT if transposed else result
        return result


class RunModels:
    """A run's folds. They share its size and its preprocessing, and so their batches."""

    def __init__(
        self,
        run: Run,
        data: ImageTable,
        config: Config,
        device: Device,
        which: str = "best",
        folds: list[int] | None = None,
    ) -> None:
        require_views(config.tta, run.config.size)
        folds = folds or run.folds_with("result.ckpt")
        if not folds and which == "best":  # its first fold is still training
            folds = run.folds_with("best.safetensors")
        if not folds:
            raise UserError(
                f"The run in {run.folder} has no {which} weights yet.\nResume it until a fold has finished."
            )
        recipe = run.load_recipe()
        self.name, self.size, self.data, self.config, self.device = run.name, run.config.size, data, config, device
        self.folds = {fold: FoldModel(run, recipe, fold, which, data, device) for fold in folds}
        self.task = self.folds[folds[0]].task
        self.images = TestImages(data, run.read("cache-used")["size"], recipe.preprocess, run.form)
        self.levels = run.levels(folds[0])  # any will do: they only make the loader keep the values
        transform = recipe.transforms.test
        self.transform = for_loader(transform)
        self.unwarp = Unwarp(transform) if steps_of(transform) else None

    def batches(self, rows: np.ndarray, start: int = 0) -> Generator[tuple[Batch, int], None, None]:
        """Each on the device, with its count of real rows."""
        device, count = self.device, self.config.batch_size
        pad, pin = count if device.static else 1, device.kind == "cuda"
        workers = self.config.workers
        loader = Loader(self.images, count, self.size, self.transform, workers=workers, rows=rows, pad=pad, pin=pin)
        loader.levels = self.levels
        with contextlib.closing(loader.batches_from(0, start)) as batches:
            for batch in batches:
                yield device.send(batch), int(batch.valid.sum())

    def unreadable(self, batch: Batch) -> dict[int, str]:
        return {row: self.images.failed[row] for row in batch.rows.tolist() if row in self.images.failed}

    @torch.no_grad()
    def predict(self, batch: Batch, real: int) -> np.ndarray:
        """The mean over the folds for the real rows, with NaN for an image that could not be read."""
        unreadable = np.isin(batch.rows[:real], list(self.unreadable(batch)))
        for precision in (self.device.autocast, contextlib.nullcontext):  # what overflows in fp16 is tried in fp32
            with precision():
                mean = torch.stack([model(batch, self.config.tta) for model in self.folds.values()]).mean(0)
                mean = self.on_whole_image(mean, batch)
            mean = self.device.whole(mean)
            self.device.flush()
            values = mean.cpu().numpy()[:real]
            finite = np.isfinite(values).reshape(real, -1).all(axis=1) | unreadable
            if finite.all():
                values[unreadable] = np.nan
                return values
        raise UserError(
            f"{brief(self.data.source.name(int(batch.rows[finite.argmin()])))}: "
            "the model's output is NaN or infinite, also in fp32.\n"
            "Look at that image, and in the recipe for a division by zero or the logarithm of one."
        )

    def on_whole_image(self, values: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Masks as they lie on the image, wherever the test transform has put that."""
        if self.unwarp is None or values.dim() != 4:
            return values
        return self.unwarp(values, [self.images.shapes[row] for row in batch.rows.tolist()])

    def validation_batches(self, rows: np.ndarray) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
        """For models that were given their training data: the predictions for these rows, with their targets."""
        with contextlib.closing(self.batches(rows)) as batches:
            for batch, real in batches:
                failed = self.unreadable(batch)
                if failed:
                    raise UserError(f"{_causes(failed)}\nBring back the data that the run {self.name!r} trained on.")
                assert batch.targets is not None
                targets = self.on_whole_image(batch.targets, batch)
                if targets is not batch.targets:
                    targets = targets.round().to(batch.targets.dtype)
                yield self.predict(batch, real), self.device.whole(targets).cpu().numpy()[:real]


class ModelStream:
    """A run's predictions for each group. The images of a group follow each other, so few have to be held."""

    def __init__(self, models: RunModels, group_of_row: np.ndarray, before_batch: Callable[[], None] | None = None):
        self.models, self.before_batch = models, before_batch
        wanted = np.flatnonzero(group_of_row >= 0)
        self.order = wanted[np.argsort(group_of_row[wanted], kind="stable")]
        self.edges = np.append(0, np.cumsum(np.bincount(group_of_row[wanted])))  # between the groups, in that order
        self.batches_done = 0
        self.held: np.ndarray | None = None  # images that are predicted, but not yet part of a chunk
        self.failed: dict[int, str] = {}
        self._batches: Generator[tuple[Batch, int], None, None] | None = None
        folds = f", folds {list(models.folds)}" if len(models.folds) > 1 else ""
        say(f"Predicting {len(self.order):,} images with {models.name!r}{folds}.")

    @property
    def images_done(self) -> int:
        return min(self.batches_done * self.models.config.batch_size, len(self.order))

    def next_stop(self, start: int) -> int:
        """After the groups that are complete with the batch that completes this one."""
        size = self.models.config.batch_size
        images = math.ceil(self.edges[start + 1] / size) * size
        return int(self.edges.searchsorted(images, "right")) - 1

    def take(self, start: int, stop: int) -> Chunk:
        while self.images_done < self.edges[stop]:
            self._predict_batch()
        assert self.held is not None
        *groups, self.held = np.split(self.held, self.edges[start + 1 : stop + 1] - self.edges[start])
        means = np.full((len(groups), *self.held.shape[1:]), np.nan, self.held.dtype)
        sizes = [(1, 1)] * len(groups)
        for at, values in enumerate(groups):
            readable = ~np.isnan(values.reshape(len(values), -1)[:, 0])
            if not readable.any():
                continue
            means[at] = values[readable].mean(0)
            if values.ndim == 4:
                sizes[at] = self._mask_size(int(self.order[self.edges[start + at] + readable.argmax()]))
        return Chunk(means, sizes)

    def _predict_batch(self) -> None:
        if self._batches is None:
            self._batches = self.models.batches(self.order, self.batches_done)
        batch, real = next(self._batches)
        if self.before_batch:
            self.before_batch()
        self.failed |= self.models.unreadable(batch)
        require_few(self.failed, len(self.order))
        values = self.models.predict(batch, real)
        self.held = values if self.held is None else np.concatenate([self.held, values])
        self.batches_done += 1

    def _mask_size(self, row: int) -> tuple[int, int]:
        size = self.models.config.mask_size
        return pair(size) if size else self.models.images.original(row)

    def close(self) -> None:
        if self._batches:
            self._batches.close()


def warn_of_fallback(failed: dict[int, str], masks: bool) -> None:
    if failed:
        answer = "an empty mask" if masks else "the mean prediction of the other test images"
        warn(
            f"{len(failed):,} of the test images cannot be read. The fallback for an id with no readable image is "
            f"{answer}:\n{_causes(failed)}"
        )
