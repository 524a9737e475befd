"""What follows from a run's settings: its data, folds, tasks, cache and loaders."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from kitlib.base import ranks
from kitlib.base.checks import Location, Size, pair
from kitlib.base.errors import UserError
from kitlib.config import USUAL_LR, Config, changed
from kitlib.data import reader
from kitlib.data.folds import Folds, identical_images, linked
from kitlib.data.formats import kept_in
from kitlib.data.image_table import ImageTable
from kitlib.data.labels import take
from kitlib.data.meta import check_meta
from kitlib.data.reader import Reader, advice
from kitlib.data.schema import Schema
from kitlib.data.tables import column, typed
from kitlib.host.local import Host
from kitlib.loading.augment import Augment, for_loader
from kitlib.loading.cache import PHOTOGRAPHS, Form, described_in
from kitlib.loading.cached import CACHES
from kitlib.loading.loader import Loader
from kitlib.loading.prepare import Builder, Cache, Shrinker, stored_size_for, survey
from kitlib.models.weights import read_own_weights
from kitlib.runs import migrate
from kitlib.runs.checkpoint import Checkpoints
from kitlib.session.clock import Clock
from kitlib.session.devices import Device
from kitlib.session.loop import TrainLoop
from kitlib.session.state import load_module
from kitlib.tasks.kinds import Task, fit_task, make_task
from kitlib.training.recipe import Recipe
from kitlib.training.split import new_split, trained_folds
from kitlib.training.stored import StoredRun


class Experiment:
    """Everything is worked out when first asked for. With a `run`, what it has stored comes first.

    `settings` are as the user gave them. `config` is as a recipe gets them, with what the data settles filled in.
    """

    def __init__(self, settings: Config, recipe: Recipe, host: Host, run: StoredRun | None = None) -> None:
        self.settings, self.recipe, self.host, self.run = settings, recipe, host, run

    @cached_property
    def data(self) -> ImageTable:
        stored = self.run.schema if self.run and self.run.has("data") else None
        with self.keeping_indexes():
            return read_data(self.settings, stored, self.recipe)

    @cached_property
    def test(self) -> ImageTable | None:
        """The test data that the settings name, or that lies beside the training data."""
        given, data = self.settings, self.data
        with self.keeping_indexes():
            return self.recipe.reader(given).test(given.test or data.test, data.schema, given.sample or data.sample)

    def shrinker_for(self, data: ImageTable) -> Shrinker:
        """Gives these images the size, preprocessing and form of the training images."""
        return Shrinker(data, self.cache_size, self.recipe.preprocess, self.surveyed.form)

    def keeping_indexes(self) -> contextlib.AbstractContextManager[None]:
        goes_on = self.run is not None and self.run.has("data")
        return kept_in(self.cache_folder, lambda: self.other_caches, lambda: goes_on)

    @cached_property
    def config(self) -> Config:
        return for_images(changed(self.settings, task=self.data.schema.task), self.surveyed.form)

    def reload(self, run: StoredRun) -> None:
        """Take up what the trainer has pinned in the run: the epochs, the rate, the cache and the folds."""
        self.settings = run.config
        for name in ("config", "pinned", "split"):
            vars(self).pop(name, None)

    def trial(self, **settings: Any) -> "Experiment":
        """A copy on the same data and folds, with no run behind it, for timing some steps."""
        trial = copy.copy(self)
        trial.split, trial.pinned, trial.run = self.split, self.pinned, None
        quick = {"pretrained": False, "weights": None, "accumulate": 1, "save_minutes": math.inf}
        trial.settings = trial.config = changed(self.config, epochs=max(self.config.epochs, 1), **quick, **settings)
        return trial

    @cached_property
    def surveyed(self) -> Shrinker:
        """The form of the images. A run keeps its own."""
        given, preprocess = self.settings, self.recipe.preprocess
        if self.run and self.run.has("data"):
            return Shrinker(self.data, self.cache_size, preprocess, self.run.form)
        folders = [self.cache_folder, *self.other_caches]
        return survey(self.data, self.cache_size, preprocess, folders, given.workers, given.slices)

    @cached_property
    def split(self) -> Folds:
        """A run keeps its own, since another kitlib or scikit-learn may deal the rows differently."""
        if self.run and self.run.has("data"):
            return self.run.split
        return self.new_split()

    def new_split(self, cached_copies: np.ndarray | None = None) -> Folds:
        """Identical images share a fold. Only the cache shows those that are saved in other ways, or made by `load`."""
        keys, copies = identical_images(self.data.source)
        copies = copies if cached_copies is None else linked([copies, cached_copies])
        return new_split(self.data, self.settings, keys, copies)

    @property
    def folds(self) -> np.ndarray:
        """Each row's validation fold."""
        return self.split.folds

    @cached_property
    def chosen_folds(self) -> list[int]:
        return trained_folds(self.settings, self.folds)

    def describe(self) -> str:
        split = self.split
        if self.settings.folds == 1:
            split = dataclasses.replace(split, folds=np.where(np.isin(self.folds, self.chosen_folds), self.folds, -1))
        summary = reader.summarise(self.data, split if self.settings.folds else None)
        return reader.describe(summary)

    def rows(self, fold: int) -> tuple[np.ndarray, np.ndarray]:
        """Those that the fold trains on, and those that it validates."""
        skipped = self.pinned.get("skipped", [])
        training, validation = self.split.training_rows(fold), np.flatnonzero(self.folds == fold)
        return training[~np.isin(training, skipped)], validation[~np.isin(validation, skipped)]

    def steps(self, fold: int) -> int:
        if self.settings.probe:
            return 1  # the fit of its head
        per_step = self.settings.batch_size * self.settings.accumulate
        return math.ceil(len(self.rows(fold)[0]) / per_step) * self.settings.epochs

    def targets(self, rows: np.ndarray) -> Any:
        """None for masks, which come with the batches."""
        return None if self.data.targets is None else take(self.data.targets, rows)

    @cached_property
    def _averaged(self) -> np.ndarray | None:
        return averaging_groups(self.data, self.settings.average_by)

    def score_groups(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self._averaged is None else self._averaged[rows]

    def score(self, task: Task, records: np.ndarray, rows: np.ndarray) -> float:
        """The metric of what `task.record` kept of these rows of the table."""
        return float(self.scoring(task, rows).score(records, self.targets(rows), self.score_groups(rows)))

    def scoring(self, task: Task, rows: np.ndarray) -> Task:
        """`task`, with these rows of the table at hand for a recipe's metric."""
        return task.scoring(lambda: self.typed_table.iloc[rows])

    @cached_property
    def typed_table(self) -> pd.DataFrame:
        return typed(self.data.table, self.data.schema.id)

    def task(self, fold: int) -> Task:
        name = f"fold{fold}/task"
        fitted = self.run.read(name)["fitted"] if self.run and self.run.has(name) else self.fit_task(fold)
        return make_task(self.data.schema, self.config, fitted, self.recipe.metric, self.recipe.task)

    def fit_task(self, fold: int) -> dict[str, Any]:
        """From the table alone, so it is the same before and after any unreadable images are known."""
        return fit_task(self.data, self.split.training_rows(fold), self.config, self.recipe.task)

    def identity(self) -> dict[str, Any]:
        """What has to be the same in every session of a run."""
        given = self.settings
        columns = (*(given.meta or ()), given.group, given.fold_column, given.average_by)
        names = [name for name in columns if isinstance(name, str)]  # `group` may also be False, or the groups
        return {"schema": dataclasses.asdict(self.data.schema), "fingerprint": reader.fingerprint(self.data, names)}

    @cached_property
    def pinned(self) -> dict[str, Any]:
        """The cache's size and encoding, and the rows that are skipped, once a run has trained on them."""
        return self.run.read("cache-used") if self.run and self.run.has("cache-used") else {}

    @cached_property
    def cache_folder(self) -> Path:
        if self.settings.cache:
            return Path(self.settings.cache)
        out, data = Path(self.settings.out or ".").resolve(), Path(self.settings.data or ".").resolve()
        return out / CACHES if out.parent.is_relative_to(data) else out.parent / CACHES

    @cached_property
    def other_caches(self) -> list[Path]:
        earlier = self.run.status.get("cache") if self.run else None
        return self.host.caches() + ([Path(earlier).parent] if earlier and Path(earlier).is_dir() else [])

    @cached_property
    def cache_size(self) -> Size:
        size = self.pinned.get("size") or self.settings.cache_size
        if size:
            return size if isinstance(size, int) else (size[0], size[1])
        usual = stored_size_for(self.settings.size)
        if self.recipe.transforms.valid is not None:  # stored at an exact size, images would reach it squashed
            usual = max(pair(usual))
        if self.settings.cache and isinstance(self.settings.size, int):  # as `kitlib prepare` makes one
            shrinker = Shrinker(self.data, usual, self.recipe.preprocess)
            caches = described_in([self.cache_folder])
            sizes = [cache.size for cache in caches if cache.fingerprint == shrinker.fingerprint(cache.form)]
            enough = [size for size in sizes if isinstance(size, int) and size >= self.settings.size]
            return usual if usual in enough else min(enough, default=usual)
        return usual

    def builder(self, **options: Any) -> Builder:
        options |= {"workers": self.settings.workers, "reuse": self.other_caches}
        return Builder(self.surveyed, self.cache_folder, **options)

    def loaders(self, fold: int, cache: Cache, device: Device, rows: np.ndarray | None = None) -> tuple[Loader, Loader]:
        """For training and for validation, as this process needs them. `rows` stand in for the fold's own, in both."""
        given, task = self.settings, self.task(fold)
        train_rows, validation_rows = self.rows(fold) if rows is None else (rows, rows)
        if given.batch_size % device.shards:
            raise UserError(f"batch_size must be a multiple of {device.shards}, to be shared by {device.describe()}.")
        loader = functools.partial(
            Loader,
            cache,
            batch_size=given.batch_size,
            size=given.size,
            seed=given.seed,
            workers=given.workers,
            meta=task.meta(self.data.table),
            rank=ranks.rank(),
            world=ranks.world(),
            pin=device.kind == "cuda",
        )
        if device.static:  # another shape would be compiled anew
            train_pad = validation_pad = given.batch_size
        else:  # BatchNorm cannot train on one image, so a short last batch gives each process at least two
            train_pad, validation_pad = min(2 * ranks.world(), given.batch_size), ranks.world()
        weights = task.sampling_weights(self.targets(train_rows))
        train = loader(rows=train_rows, pad=train_pad, weights=weights, augment=self.augment(), shuffle=True)
        train.fold, train.block = fold, self.pinned.get("block", cache.block)
        validation = loader(rows=validation_rows, pad=validation_pad, augment=for_loader(self.recipe.transforms.valid))
        train.levels = validation.levels = self.run.levels(fold) if self.run else None
        return train, validation

    def train_loop(self, fold: int, folder: Path, clock: Clock, device: Device, **options: Any) -> TrainLoop:
        given = self.settings
        options |= {"save_minutes": given.save_minutes, "clip": given.clip}
        return TrainLoop(Checkpoints(folder), clock, device, seed=(given.seed, fold), caller="fold", **options)

    def augment(self) -> Any:
        """For the training loader."""
        given = self.recipe.augment
        return for_loader(migrate.augment(self.run.folder, given, Augment) if self.run else given)

    @cached_property
    def default_keep(self) -> str:
        """Which epoch `fold.validate` keeps unless it is told."""
        return "best" if self.settings.patience or (self.run and migrate.keeps_best_epoch(self.run.folder)) else "last"


def for_images(config: Config, form: Form | None) -> Config:
    """As recipes get them: with the channels and slices that a model must take, and a number for `lr`."""
    form = form or PHOTOGRAPHS
    for name, found in ("channels", form.model_channels), ("slices", form.slices):
        if getattr(config, name) not in (None, found):
            raise UserError(f"{name}={getattr(config, name)} does not fit: {form.like} is {form}.\nLeave it out.")
    return changed(config, channels=form.model_channels, slices=form.slices, lr=config.lr or USUAL_LR)


def read_data(given: Config, stored: Schema | None = None, recipe: Recipe | None = None) -> ImageTable:
    data = (recipe.reader(given) if recipe else Reader(given)).training(stored)
    if data.schema.task is None:
        found = advice(given.data or "")
        raise UserError(f"{given.data} has no labels.\nUse class folders, or name a table with `labels`.\n{found}")
    if given.meta:
        check_meta(data, list(given.meta))
    return data


def averaging_groups(data: ImageTable, by: str | None) -> np.ndarray | None:
    """A number for each row, shared by rows whose predictions are averaged: those of one product, or of one `by`."""
    values = data.table[column(data.table, by, "the table")] if by else data.ids
    if not by and data.roles is not None:  # the rows of x_train.npy and x_val.npy are each numbered from 1
        values = values + "/" + data.roles.astype(str)
    numbers, distinct = values.factorize(use_na_sentinel=False)
    return numbers if len(distinct) < len(numbers) else None


def trained_task(run: StoredRun, recipe: Recipe, fold: int) -> Task:
    config = for_images(changed(run.config, task=run.schema.task, pretrained=False, weights=None), run.form)
    return make_task(run.schema, config, run.read(f"fold{fold}/task")["fitted"], recipe.metric, recipe.task)


def trained_model(run: StoredRun, recipe: Recipe, fold: int, which: str) -> torch.nn.Module:
    """A fold's model, built by the run's recipe and filled with the weights that the fold kept."""
    task, file = trained_task(run, recipe, fold), run.weights_file(fold, which)
    model = recipe.build_model(task.config, task)
    try:
        weights = read_own_weights(file)
        weights.pop("n_averaged", None)  # of a model that was validated inside PyTorch's AveragedModel
        load_module(model, weights)
    except RuntimeError as error:
        raise UserError(f"The weights in {file} do not fit the recipe's build_model: {error}") from error
    return model.eval()


def weights_identity(weights: Location | None) -> str | None:
    """Tells the setting `weights` from others, wherever they lie."""
    if not weights:
        return None
    if Path(weights).is_dir():
        return StoredRun(weights).run_id
    if not Path(weights).is_file():
        raise UserError(f"weights={weights!r} does not exist.\nGive a weights file, or the folder of another run.")
    with open(weights, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
