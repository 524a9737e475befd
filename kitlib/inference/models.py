"""A run's models on images that are read as they are needed, averaged over folds, views and a group's images."""

import contextlib
import copy
import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from kitlib.base import machine
from kitlib.base.checks import Size, pair
from kitlib.base.errors import UserError, brief
from kitlib.base.report import say
from kitlib.base.threads import overlapped
from kitlib.config import Config
from kitlib.data.image_table import ImageTable
from kitlib.loading.cache import FIRST_FORM, Shrunk
from kitlib.loading.loader import Batch, Filler
from kitlib.loading.pipeline import Pipeline, steps_of
from kitlib.loading.prepare import Shrinker, shrink_for_all
from kitlib.models.backbones import Normalise
from kitlib.session.devices import Device
from kitlib.training.experiment import trained_model
from kitlib.training.predictions import Chunk
from kitlib.training.run import Run

FLIPS = ((), (-1,), (-2,), (-2, -1))  # views 4 to 7 are these, transposed
UNWARP_FIX = 'For masks, give augment["valid"] only steps that resize and pad, such as LongestMaxSize and PadIfNeeded.'


class Effort(NamedTuple):
    """How much of a run predicts: its first so many folds, each on so many views."""

    folds: int
    views: int


class Image(NamedTuple):
    """One image as a run's models take it."""

    pixels: np.ndarray  # a row of a batch, with the channels last
    masks: np.ndarray | None  # the true ones, of a validation image
    shape: tuple[int, ...]  # before the test transform
    original: tuple[int, int]  # the height and width of its file


def require_views(views: int, size: Size) -> None:
    height, width = pair(size)
    if views > 4 and height != width:
        raise UserError(f"tta={views} turns the image, which needs a square size.\nUse at most tta=4.")


class FoldModel:
    """One fold's model, which sees the test images as it saw the training images."""

    def __init__(self, run: Run, recipe: Any, fold: int, which: str, device: Device) -> None:
        self.model, self.task = trained_model(run, recipe, fold, which)
        self.task.to(device.where)
        self.forward = recipe.forward
        self.normalise = Normalise(self.model, recipe.augment, device, run.levels(fold))
        device.place(self.model).eval()

    def __call__(self, batch: Batch, views: int) -> torch.Tensor:
        batch = self.normalise(batch)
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
    """A run's folds on one device. They share its size and its preprocessing, and so their batches."""

    def __init__(self, run: Run, config: Config, device: Device, folds: list[int], which: str = "best") -> None:
        require_views(config.tta, config.size)
        if not folds:
            raise UserError(
                f"The run in {run.folder} has no {which} weights yet.\nResume it until a fold has finished."
            )
        recipe = run.load_recipe()
        self.config, self.device = config, device
        self.folds = [FoldModel(run, recipe, fold, which, device) for fold in folds]
        self.effort = Effort(len(folds), config.tta)
        stored_size = run.read("cache-used")["size"]
        self.stored_size: Size = stored_size if isinstance(stored_size, int) else pair(stored_size)
        self.preprocess, self.form = recipe.preprocess, run.form
        transform = recipe.transforms.test
        # Any fold's levels will do: they only make the filler keep the files' own values.
        self.filler = Filler(run.form or FIRST_FORM, config.size, transform, run.levels(folds[0]))
        self.unwarp = Unwarp(transform) if steps_of(transform) else None


class Feed:
    """A run's models on one table of images. `groups` has each row's group, or -1 for a row that is not asked for."""

    def __init__(self, models: RunModels, data: ImageTable, groups: np.ndarray) -> None:
        self.models, self.data = models, data
        self.shrinker = Shrinker(data, models.stored_size, models.preprocess, models.form)
        self.meta = [fold.task.meta(data.table) for fold in models.folds]
        wanted = np.flatnonzero(groups >= 0)
        self.order = wanted[np.argsort(groups[wanted], kind="stable")]  # the images of a group follow each other
        self.edges = np.append(0, np.cumsum(np.bincount(groups[wanted])))  # between the groups, in that order

    def announce(self, name: str, folds: list[int]) -> None:
        which = f", folds {folds}" if len(folds) > 1 else ""
        say(f"Predicting {len(self.order):,} images with {name!r}{which}.")

    def rows(self, groups: range) -> np.ndarray:
        return self.order[self.edges[groups.start] : self.edges[groups.stop]]

    def image(self, shrunk: Shrunk, row: int) -> Image:
        pixels, masks = self.models.filler(shrunk.example, row)
        return Image(pixels, masks, shrunk.example.pixels.shape[-3:], shrunk.original)

    def predict(self, groups: range, images: Sequence[Image | None], effort: Effort) -> Chunk | None:
        """`images` are those of `rows(groups)`, with None for one that cannot be read. None if none can."""
        readable = np.array([image is not None for image in images])
        found = [image for image in images if image is not None]
        if not found:
            return None
        rows, size = self.rows(groups)[readable], self.models.config.batch_size
        starts = range(0, len(rows), size)
        values = np.concatenate([self._batch(rows[at : at + size], found[at : at + size], effort) for at in starts])

        # Where each group begins and ends among the readable images.
        edges = np.append(0, readable.cumsum())[self.edges[groups.start : groups.stop + 1] - self.edges[groups.start]]
        means = np.full((len(groups), *values.shape[1:]), np.nan, values.dtype)
        sizes = [(1, 1)] * len(groups)
        mask_size = self.models.config.mask_size
        for group in np.flatnonzero(np.diff(edges)):
            first, end = edges[group], edges[group + 1]
            means[group] = values[first] if end == first + 1 else values[first:end].mean(0)
            sizes[group] = pair(mask_size) if mask_size else found[first].original
        return Chunk(means, sizes)

    @torch.no_grad()
    def _batch(self, rows: np.ndarray, images: list[Image], effort: Effort) -> np.ndarray:
        """The mean over the folds and the views, for each image."""
        models, device, real = self.models, self.models.device, len(rows)
        slots = np.arange(models.config.batch_size if device.static else real)  # a TPU compiles anew for each shape
        rows, images = rows[slots % real], [images[slot % real] for slot in slots]
        pixels = torch.from_numpy(np.stack([image.pixels for image in images])).movedim(-1, -3)
        ids = self.data.ids.array.take(rows).tolist()
        batch = device.send(Batch(pixels, None, ids, None, rows, torch.from_numpy(slots < real)))
        metas = [None if meta is None else device.put_rows(torch.from_numpy(meta[rows])) for meta in self.meta]
        folds = list(zip(models.folds, metas, strict=True))[: effort.folds]
        for precision in (device.autocast, contextlib.nullcontext):  # what overflows in fp16 is tried in fp32
            with precision():
                each = [fold(dataclasses.replace(batch, meta=meta), effort.views) for fold, meta in folds]
                mean = self._on_whole_image(torch.stack(each).mean(0), images)
            mean = device.whole(mean)
            device.flush()
            values = mean.cpu().numpy()[:real]
            finite = np.isfinite(values).reshape(real, -1).all(axis=1)
            if finite.all():
                return values
        raise UserError(
            f"{brief(self.data.source.name(int(rows[finite.argmin()])))}: the model's output is NaN or infinite, also "
            "in fp32.\nLook at that image, and in the recipe for a division by zero or the logarithm of one."
        )

    def _on_whole_image(self, values: torch.Tensor, images: list[Image]) -> torch.Tensor:
        """Masks as they lie on the image, wherever the test transform has put that."""
        if self.models.unwarp is None or values.dim() != 4:
            return values
        return self.models.unwarp(values, [image.shape for image in images])

    def validate(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """For rows of the training data, batch by batch: the first fold's predictions, and any true masks."""

        def decode(at: int) -> Image:
            return self.image(shrink_for_all([self.shrinker], int(rows[at]))[0], int(rows[at]))

        size, workers = self.models.config.batch_size, self.models.config.workers
        threads = machine.cores() if workers is None else max(workers, 1)
        with contextlib.closing(overlapped(decode, len(rows), threads)) as decoded:
            for start in range(0, len(rows), size):
                images = list(itertools.islice(decoded, size))
                values = self._batch(rows[start : start + size], images, Effort(1, 1))
                planes = [image.masks for image in images if image.masks is not None]
                masks = self._on_whole_image(torch.from_numpy(np.stack(planes)), images) if planes else None
                yield values, None if masks is None else masks.round().byte().numpy()

    def decode_with(self, others: Sequence["Feed"], row: int) -> list[Image | Exception]:
        """One row for this feed and for others of the same images, read and decoded once. An error is returned."""
        feeds = [self, *others]
        try:
            shrunk = shrink_for_all([feed.shrinker for feed in feeds], row)
            return [feed.image(own, row) for feed, own in zip(feeds, shrunk, strict=True)]
        except Exception as error:
            if others:  # it may be the fault of one run alone, such as of its `preprocess`
                return [feed.decode_with((), row)[0] for feed in feeds]
            return [error]


class Unwarp:
    """Puts a mask that was predicted on a padded or turned image back where the image's own pixels are.

    Where a pipeline puts each pixel is found by sending the pixels' coordinates through it, as a mask.
    """

    POINTS = 1024  # to which the map is fitted

    def __init__(self, transform: Any) -> None:
        self.compose = copy.deepcopy(Pipeline(transform).compose)
        for step in steps_of(self.compose):
            if hasattr(step, "border_mode"):  # mirrored padding would pass for the image
                step.border_mode, step.fill_mask = cv2.BORDER_CONSTANT, 0
            step.mask_interpolation = cv2.INTER_NEAREST
        self.maps: dict[tuple[int, ...], np.ndarray] = {}

    def __call__(self, masks: torch.Tensor, shapes: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """`shapes` are those of the images that went into the pipeline. The masks keep their size."""
        maps = torch.from_numpy(np.stack([self.map(shape) for shape in shapes])).to(masks.device)
        with torch.autocast(masks.device.type, enabled=False):  # half precision cannot tell one pixel from the next
            grid = torch.nn.functional.affine_grid(maps[..., :3], list(masks.shape), align_corners=False)
            grid = grid.clamp(maps[:, None, None, :, 3], maps[:, None, None, :, 4])  # padding must not blend in
            return torch.nn.functional.grid_sample(masks.float(), grid, padding_mode="border", align_corners=False)

    def map(self, shape: tuple[int, ...]) -> np.ndarray:
        """2x5: the matrix from a place in the image to that in the output, both from -1 to 1, and the two limits."""
        if shape not in self.maps:
            self.maps[shape] = self._fitted(shape)
        return self.maps[shape]

    def _fitted(self, shape: tuple[int, ...]) -> np.ndarray:
        moved = self._moved(shape, seed=0)
        if not all(np.array_equal(moved, self._moved(shape, seed)) for seed in (1, 2, 3)):
            raise UserError(
                f"The test transform moves pixels at random, so a predicted mask has no place.\n{UNWARP_FIX}"
            )
        inside = np.argwhere(moved[..., 2] == 1)
        rows, columns = inside[np.random.default_rng(0).integers(len(inside), size=self.POINTS)].T
        output = _coordinates(moved.shape[:2])[..., :2]
        origins, places = moved[rows, columns], output[rows, columns]
        matrix = np.linalg.lstsq(origins, places, rcond=None)[0]
        pixel = 2 / min(moved.shape[:2]) + 2 / min(shape[:2])  # one of each, for rounding
        corners = np.array([[-1, -1, 1], [-1, 1, 1], [1, -1, 1], [1, 1, 1]]) @ matrix
        if np.abs(origins @ matrix - places).max() > pixel or np.abs(corners).max() > 1 + pixel:
            raise UserError(
                f"The test transform crops or bends an image of {shape[0]}x{shape[1]} pixels, so its whole mask "
                f"cannot be predicted.\n{UNWARP_FIX}"
            )
        limits = output[tuple(inside.min(0))], output[tuple(inside.max(0))]
        return np.vstack([matrix, *limits]).T.astype(np.float32)

    def _moved(self, shape: tuple[int, ...], seed: int) -> np.ndarray:
        self.compose.set_random_state(np.random.default_rng(seed), random.Random(seed))
        channels = 3 if shape[2:] in ((), (1,)) else shape[2]  # as the loader passes them
        return self.compose(image=np.zeros((*shape[:2], channels), np.uint8), mask=_coordinates(shape[:2]))["mask"]


def _coordinates(size: tuple[int, ...]) -> np.ndarray:
    """x, y and 1 for the centre of each pixel."""
    y, x = np.meshgrid(*((2 * np.arange(side) + 1) / side - 1 for side in size), indexing="ij")
    return np.dstack([x, y, np.ones(size)]).astype(np.float32)
