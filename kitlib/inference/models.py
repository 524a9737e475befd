"""Runs' models on images that are decoded once for them all, on every device, and within a time limit."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import multiprocessing
import os
import random
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from kitlib.base import machine, threads
from kitlib.base.checks import Size, pair
from kitlib.base.errors import UserError, brief
from kitlib.base.report import duration, say, warn
from kitlib.config import Config
from kitlib.data.image_table import ImageTable
from kitlib.loading.augment import Pipeline, steps_of
from kitlib.loading.cache import FIRST_FORM
from kitlib.loading.limits import Unreadable, cause
from kitlib.loading.loader import Batch, Filler
from kitlib.loading.prepare import Shrinker, shrink_for_all
from kitlib.models.backbones import Normalise
from kitlib.models.weights import read_own_weights
from kitlib.session.clock import Clock
from kitlib.session.devices import Device
from kitlib.training.experiment import trained_model, trained_task
from kitlib.training.features import encoder_of
from kitlib.training.predictions import Chunk
from kitlib.training.probe import head_of
from kitlib.training.stored import StoredRun

FLIPS = ((), (-1,), (-2,), (-2, -1))  # views 4 to 7 are these, transposed
AHEAD = 2  # batches that are decoded while one is predicted
MOST_THREADS = 32

Plan = dict[int, tuple[int, int]]  # the folds and the views that predict, by the run's place in the ensemble


class GroupBatch(NamedTuple):
    """About a batch of images. They are whole groups, whose images share one answer."""

    groups: range
    rows: np.ndarray
    edges: np.ndarray  # between the groups, among those rows


class Image(NamedTuple):
    pixels: np.ndarray  # a row of a batch, with the channels last
    masks: np.ndarray | None  # the true ones, of a validation image
    shape: tuple[int, ...]  # before the test transform
    original: tuple[int, int]  # the height and width of its file


class Result(NamedTuple):
    """Of one span, by the runs' places."""

    span: GroupBatch
    chunks: dict[int, Chunk]  # a run that can read none of the images has none
    errors: dict[int, Exception]
    unreadable: set[str]  # the causes, each of which names its file


def spans_of(group_of_row: np.ndarray, size: int, start: int = 0) -> list[GroupBatch]:
    """From the group `start` on, as many groups at a time as have `size` images."""
    order, edges = np.argsort(group_of_row, kind="stable"), np.append(0, np.bincount(group_of_row).cumsum())
    spans = []
    while start < len(edges) - 1:
        stop = max(int(edges.searchsorted(edges[start] + size, "right")) - 1, start + 1)
        own = edges[start : stop + 1]
        spans.append(GroupBatch(range(start, stop), order[own[0] : own[-1]], own - own[0]))
        start = stop
    return spans


def require_views(views: int, size: Size) -> None:
    height, width = pair(size)
    if views > 4 and height != width:
        raise UserError(f"tta={views} turns the image, which needs a square size.\nUse at most tta=4.")


class RunModels:
    """A run's folds on one device. They see the images of `use` as they saw the training images."""

    def __init__(self, run: StoredRun, config: Config, device: Device, folds: list[int], which: str = "best") -> None:
        require_views(config.tta, config.size)
        self.name, self.config, self.device = run.name, config, device
        self.recipe, self.form, self.stored_size = run.load_recipe(), run.form, run.read("cache-used")["size"]
        # The folds of a probe differ only in their heads, unless each began with weights of its own.
        is_shared = config.probe and len(set(map(run.start_weights, folds))) == 1
        whole = trained_model(run, self.recipe, folds[0], which) if is_shared else None
        self.encoder = None if whole is None else device.place(encoder_of(whole))
        self.folds = []
        for fold in folds:
            task = trained_task(run, self.recipe, fold)
            if whole is None:
                model = trained_model(run, self.recipe, fold, which)
            else:
                model = head_of(read_own_weights(run.weights_file(fold, which)), whole, task)
            normalise = Normalise(model if whole is None else whole, self.recipe.augment, device, run.levels(fold))
            self.folds.append((device.place(model).eval(), task.to(device.where), normalise))
        self.task, self.transform, self.whole = task, self.recipe.transforms.test, (len(folds), config.tta)
        # Any fold's levels will do: they only make the filler keep the files' own values.
        self.filler = Filler(run.form or FIRST_FORM, config.size, self.transform, run.levels(folds[0]))
        self.unwarping = functools.lru_cache(1024)(functools.partial(unwarping, self.transform))

    def use(self, data: ImageTable) -> "RunModels":
        size = self.stored_size if isinstance(self.stored_size, int) else pair(self.stored_size)
        self.data, self.shrinker = data, Shrinker(data, size, self.recipe.preprocess, self.form)
        self.meta = [task.meta(data.table) for _, task, _ in self.folds]
        return self

    def predict(self, span: GroupBatch, images: Sequence[Any], folds: int, views: int) -> Chunk | None:
        """The mean for each group, or NaN where none of its images can be read. `images` come from `decode`."""
        for image in images:
            if not isinstance(image, Image | Unreadable):
                raise image
        readable = np.array([isinstance(image, Image) for image in images])
        if not readable.any():
            return None
        rows, found, size = span.rows[readable], list(itertools.compress(images, readable)), self.config.batch_size
        batches = [(rows[start : start + size], found[start : start + size]) for start in range(0, len(rows), size)]
        values = np.concatenate([self.predict_batch(*batch, folds, views) for batch in batches])
        means = np.full((len(span.groups), *values.shape[1:]), np.nan, values.dtype)
        sizes = [(1, 1)] * len(means)
        edges = np.append(0, readable.cumsum())[span.edges]  # between the groups, among the readable images
        for group in np.flatnonzero(np.diff(edges)):
            means[group] = values[edges[group] : edges[group + 1]].mean(0)
            sizes[group] = pair(self.config.mask_size or found[edges[group]].original)
        return Chunk(means, sizes)

    @torch.no_grad()
    def predict_batch(self, rows: np.ndarray, images: list[Image], folds: int, views: int) -> np.ndarray:
        device, real = self.device, len(rows)
        slots = np.arange(self.config.batch_size if device.static else real)  # a TPU compiles anew for each shape
        rows, images = rows[slots % real], [images[slot % real] for slot in slots]
        pixels = torch.from_numpy(np.stack([image.pixels for image in images])).movedim(-1, -3)
        ids = self.data.ids.array.take(rows).tolist()
        batch = device.send(Batch(pixels, None, ids, None, rows, torch.from_numpy(slots < real)))
        for precision in (device.autocast, contextlib.nullcontext):  # what overflows in fp16 is tried in fp32
            features: dict[int, torch.Tensor] = {}
            with precision():
                mean = torch.stack([self._mean_of_views(fold, batch, views, features) for fold in range(folds)]).mean(0)
            mean = device.whole(self.on_whole_image(mean, images))
            device.flush()
            values = mean.cpu().numpy()[:real]
            finite = np.isfinite(values).reshape(real, -1).all(axis=1)
            if finite.all():
                return values
        raise UserError(
            f"{brief(self.data.source.name(int(rows[finite.argmin()])))}: the model's output is NaN or infinite, also "
            "in fp32.\nLook at that image, and in the recipe for a division by zero or the logarithm of one."
        )

    def _mean_of_views(self, fold: int, batch: Batch, views: int, features: dict[int, torch.Tensor]) -> torch.Tensor:
        """`features` holds those of each view, for the folds that share an encoder."""
        (model, task, normalise), meta = self.folds[fold], self.meta[fold]
        meta_rows = None if meta is None else self.device.put_rows(torch.from_numpy(meta[batch.rows]))
        batch, results = normalise(dataclasses.replace(batch, meta=meta_rows)), []
        for view in range(views):
            flips, transposed = FLIPS[view % 4], view >= 4
            images = normalise.laid_out(batch.images.mT) if transposed else batch.images
            images = images.flip(flips) if flips else images
            if self.encoder is None:
                outputs = self.recipe.forward(model, dataclasses.replace(batch, images=images))
            else:
                if view not in features:
                    features[view] = self.encoder(images).flatten(1).float()
                with torch.autocast(self.device.kind, enabled=False):  # as the head was fitted
                    outputs = model(features[view]) if batch.meta is None else model(features[view], batch.meta)
            result = task.checked_predictions(outputs)
            if result.dim() == 4:  # a mask turns back
                result = result.flip(flips) if flips else result
                result = result.mT if transposed else result
            results.append(result)
        return torch.stack(results).mean(0)

    def on_whole_image(self, masks: torch.Tensor, images: Sequence[Image]) -> torch.Tensor:
        """Masks as they lie on the image, wherever the test transform has put that. Other predictions pass."""
        if masks.dim() != 4 or not steps_of(self.transform):
            return masks
        maps = torch.from_numpy(np.stack([self.unwarping(image.shape) for image in images])).to(masks.device)
        grid = torch.nn.functional.affine_grid(maps[..., :3], list(masks.shape), align_corners=False)
        grid = grid.clamp(maps[:, None, None, :, 3], maps[:, None, None, :, 4])  # padding must not blend in
        return torch.nn.functional.grid_sample(masks.float(), grid, padding_mode="border", align_corners=False)


def unwarping(transform: Any, shape: tuple[int, ...]) -> np.ndarray:
    """2x5: the matrix from a place in an image to that in the pipeline's output, both from -1 to 1, and two limits.

    It is found by sending the pixels' coordinates through the pipeline, as a mask.
    """

    def coordinates(size: tuple[int, ...]) -> np.ndarray:
        y, x = np.meshgrid(*((2 * np.arange(side) + 1) / side - 1 for side in size), indexing="ij")
        return np.dstack([x, y, np.ones(size)]).astype(np.float32)

    compose, outputs = copy.deepcopy(Pipeline(transform).compose), []
    for step in steps_of(compose):
        if hasattr(step, "border_mode"):  # mirrored padding would pass for the image
            step.border_mode, step.fill_mask = cv2.BORDER_CONSTANT, 0
        step.mask_interpolation = cv2.INTER_NEAREST
    image = np.zeros((*shape[:2], 3 if shape[2:] in ((), (1,)) else shape[2]), np.uint8)  # as the loader passes it
    for seed in range(4):
        compose.set_random_state(np.random.default_rng(seed), random.Random(seed))
        outputs.append(compose(image=image, mask=coordinates(shape[:2]))["mask"])
    moved, output = outputs[0], coordinates(outputs[0].shape[:2])[..., :2]
    inside = np.argwhere(moved[..., 2] == 1)
    sample = tuple(inside[np.random.default_rng(0).integers(len(inside), size=1024)].T)
    matrix = np.linalg.lstsq(moved[sample], output[sample], rcond=None)[0]
    corners = np.array([[-1, -1, 1], [-1, 1, 1], [1, -1, 1], [1, 1, 1]]) @ matrix
    error = max(np.abs(moved[sample] @ matrix - output[sample]).max(), np.abs(corners).max() - 1)
    is_random = not all(np.array_equal(moved, other) for other in outputs)
    if is_random or error > 2 / min(moved.shape[:2]) + 2 / min(shape[:2]):  # a pixel of each, for rounding
        raise UserError(
            "The test transform crops or bends an image, or moves it at random, so its mask cannot be predicted.\n"
            'For masks, give augment["valid"] only steps that resize and pad, such as LongestMaxSize and PadIfNeeded.'
        )
    return np.vstack([matrix, output[tuple(inside.min(0))], output[tuple(inside.max(0))]]).T.astype(np.float32)


def decode(runs: Sequence[RunModels], row: int) -> list[Any]:
    """An `Image` for each of these runs of one source, or the error that it raised."""
    try:
        each = zip(runs, shrink_for_all([run.shrinker for run in runs], row), strict=True)
        return [Image(*run.filler(one.example, row), one.example.pixels.shape[-3:], one.original) for run, one in each]
    except Exception as error:  # it may be the fault of one run alone, such as of its `preprocess`
        return [error] if len(runs) == 1 else [decode([run], row)[0] for run in runs]


class Pacer:
    """Measures the batches, and chooses the fullest plan with which the rest still fits in the time."""

    def __init__(self, runs: dict[int, RunModels], worth: Sequence[tuple[float, float]], clock: Clock) -> None:
        """`worth` has each run's weight and its score. Views go first, and then the least useful folds and runs."""
        self.runs, self.clock, self.level = runs, clock, 0
        plan = {at: run.whole for at, run in runs.items()}
        self.plans = [plan]
        while any(views > 1 for _, views in plan.values()):
            plan = {at: (folds, max(views // 2, 1)) for at, (folds, views) in plan.items()}
            self.plans.append(plan)
        while sum(folds for folds, _ in plan.values()) > 1:
            # A mean of k folds has 1/k of one fold's noise, which counts by the square of the run's weight.
            use = {at: (worth[at][0] ** 2 / max(k * (k - 1), 1), worth[at][1]) for at, (k, _) in plan.items()}
            least = min(use, key=use.__getitem__)
            plan = plan | {least: (plan[least][0] - 1, 1)}
            plan = {at: kept for at, kept in plan.items() if kept[0]}
            self.plans.append(plan)
        self.seconds: dict[int, float] = {}  # of one pass of each run's model, as last measured
        self.began, self.batches, self.in_models, self.said = clock.now(), 0, 0.0, -1

    def note_pass(self, at: int, seconds: float, passes: int) -> None:
        self.seconds[at] = (self.seconds.get(at, seconds / passes) + seconds / passes) / 2
        self.in_models += seconds

    def note_batch(self, done: int, to_do: int) -> None:
        """Decides about once a minute, so that one slow read drops nothing."""
        self.batches += 1
        spent, left = self.clock.now() - self.began, self.clock.left()
        warms_up = done <= 2 and spent < left / 10  # the first batches also start the devices
        is_due = not warms_up and spent >= min(60, left / 50)
        waiting = (spent - self.in_models) / self.batches
        each = [sum(self.seconds.get(at, 0) * math.prod(plan[at]) for at in plan) for plan in self.plans]
        needed = [to_do * (waiting + in_models) for in_models in each]
        if self.said < 0 and (is_due or done == 4):
            self.said = 0
            say(f"The rest will take about {duration(needed[0])}, and {duration(max(left, 0))} are left.")
        if is_due and to_do:
            self.level = next((at for at, seconds in enumerate(needed) if seconds < 0.9 * left), len(needed) - 1)
        if self.level > max(self.said, 0):
            self.said = self.level
            warn(f"To end in time, the rest is predicted without {', '.join(self._dropped())}.")
        self.seconds = {} if warms_up else self.seconds
        if warms_up or is_due:
            self.began, self.batches, self.in_models = self.clock.now(), 0, 0.0

    def _dropped(self) -> Iterator[str]:
        for at, whole in self.plans[0].items():
            name, kept = self.runs[at].name, self.plans[self.level].get(at)
            if kept is None:
                yield f"the run {name!r}"
            for what, now, before in zip(("folds", "views"), kept or whole, whole, strict=True):
                if now < before:
                    yield f"{before - now} of the {before} {what} of {name!r}"


def predict_spans(
    runs: dict[int, RunModels], spans: Sequence[GroupBatch], workers: int | None, pace: Pacer | None = None
) -> Generator[Result, None, None]:
    """On one device, until the time is over. With `workers=0` the images are decoded in this thread."""
    sharing: dict[str, list[int]] = {}
    for at, run in runs.items():
        source = run.data.source  # the fingerprint of a recipe's `load` covers its code
        sharing.setdefault(source.fingerprint() if source.loads else source.name(0), []).append(at)

    def decode_row(row: int) -> dict[int, Any]:
        each = (zip(places, decode([runs[at] for at in places], row), strict=True) for places in sharing.values())
        return dict(itertools.chain(*each))

    count = min(2 * machine.cores(), MOST_THREADS) if workers is None else workers  # they also wait for reads
    with threads.pool(max(count, 1)) as pool:
        spread: Callable[..., Iterator[Any]] = pool.map if count else map
        begun = threads.early((spread(decode_row, span.rows.tolist()) for span in spans), AHEAD)
        for done, (span, rows) in enumerate(zip(spans, map(list, begun), strict=True), 1):
            unreadable = {cause(image) for row in rows for image in row.values() if isinstance(image, Unreadable)}
            result = Result(span, {}, {}, unreadable)
            plan = pace.plans[pace.level] if pace else {at: run.whole for at, run in runs.items()}
            for at, (folds, views) in plan.items():
                began = pace.clock.now() if pace else 0.0
                try:
                    chunk = runs[at].predict(span, [row[at] for row in rows], folds, views)
                    result.chunks.update({at: chunk} if chunk else {})
                except Exception as error:
                    result.errors[at] = error
                if pace:
                    pace.note_pass(at, pace.clock.now() - began, folds * views)
            yield result
            if pace:
                pace.note_batch(done, len(spans) - done)
                if pace.clock.left() <= 0:
                    return


@contextlib.contextmanager
def on_another_device(work: Any, number: int, count: int, clock: Clock | None) -> Iterator[Iterator[Result]]:
    """The results of `work(number, first_span)`, from a process of its own. If that fails, this one does the rest."""
    ours, theirs = multiprocessing.Pipe()
    paths = [os.path.dirname(os.path.dirname(os.path.dirname(__file__))), *filter(None, sys.path)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "LOCAL_RANK": str(number)}  # the latter chooses its GPU
    env["OMP_NUM_THREADS"] = str(max(machine.cores() // count, 1))
    command = [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
    with theirs:  # what the process prints would only repeat this one's words
        child = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, pass_fds=[theirs.fileno()])

    def results() -> Iterator[Result]:
        received = 0
        with contextlib.suppress(EOFError, OSError):
            while ours.poll(max(clock.left(), 0) if clock else None):
                yield ours.recv()
                received += 1
        if not clock or clock.left() > 0:
            warn("The process for another device has failed, so the first device does its share.")
            yield from work(number, received)

    with child, ours:
        try:
            with contextlib.suppress(OSError):
                ours.send((work, number))
            yield results()
        finally:
            child.kill()


def serve(descriptor: int) -> None:
    """The process of another device. It ends with its parent, because the pipe then closes."""
    connection = Connection(descriptor)
    work, number = connection.recv()  # from its own parent
    for result in work(number, 0):
        errors = {at: UserError(f"{type(error).__name__}: {error}") for at, error in result.errors.items()}
        connection.send(result._replace(errors=errors))
