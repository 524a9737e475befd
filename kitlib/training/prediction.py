"""Predictions for a test set of any size: streamed, and averaged over folds, runs, views and a product's pictures."""

import contextlib
import dataclasses
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from kitlib.config import Config, Location, Size, changed, pair
from kitlib.data.dataset import Dataset, Schema
from kitlib.data.decode import decode
from kitlib.data.table import column, read_table
from kitlib.errors import UserError
from kitlib.feed.build import stream
from kitlib.feed.loader import Batch, Loader
from kitlib.report import Progress, say, warn
from kitlib.training.checkpoint import (
    Checkpoints,
    Damaged,
    load_module,
    read_own_weights,
    read_state,
    snapshot,
    write_state,
)
from kitlib.training.clock import Clock, Paused
from kitlib.training.devices import Device
from kitlib.training.job import averaging_groups
from kitlib.training.normalise import Normalise
from kitlib.training.recipe import Recipe
from kitlib.training.run import Run
from kitlib.training.submission import write_submission
from kitlib.training.tasks import Task, make_task

FLIPS = ((), (3,), (2,), (2, 3))  # views 4 to 7 are these, transposed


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


class _Member:
    """One fold's model, with all that it needs to see the test images as it saw the training images."""

    def __init__(self, run: Run, recipe: Recipe, fold: int, which: str, data: Dataset, device: Device) -> None:
        config = changed(run.config, task=run.schema.task, pretrained=False, weights=None)
        self.task = make_task(run.schema, config, run.read(f"fold{fold}/task")["fitted"], recipe.metric)
        self.task.to(device.where)
        self.model, self.forward, self.device = recipe.build_model(config, self.task), recipe.forward, device
        try:
            load_module(self.model, weights_of(run, fold, which))
        except RuntimeError as error:
            raise UserError(
                f"The weights of {run.folder / f'fold{fold}'} do not fit the recipe's build_model: {error}\n"
                "Let build_model return the very model that fit validates."
            ) from error
        self.normalise = Normalise(self.model, recipe.augment, device)
        self.meta = self.task.meta(data.table)
        device.place(self.model).eval()

    def __call__(self, batch: Batch, views: int) -> torch.Tensor:
        meta = None if self.meta is None else self.device.put_rows(torch.from_numpy(self.meta[batch.rows]))
        batch, results = self.normalise(dataclasses.replace(batch, meta=meta)), []
        for view in range(views):
            images = batch.images.transpose(2, 3) if view >= 4 else batch.images
            images = images.flip(FLIPS[view % 4]) if view % 4 else images
            with self.device.autocast():
                outputs = self.forward(self.model, dataclasses.replace(batch, images=images))
            result = self.task.predictions(outputs)
            if result.dim() == 4:  # a mask turns back
                result = result.flip(FLIPS[view % 4]) if view % 4 else result
                result = result.transpose(2, 3) if view >= 4 else result
            results.append(result)
        return torch.stack(results).mean(0)


def _members(run: Run, which: str, data: Dataset, device: Device) -> tuple[Recipe, list[_Member]]:
    folds = run.folds_with("result.ckpt") or (run.folds_with("best.safetensors") if which == "best" else [])
    if not folds:
        raise UserError(f"The run in {run.folder} has no {which} weights yet.\nResume it until a fold has finished.")
    recipe = run.load_recipe()
    say(f"Predicting {len(data):,} images with the {which} weights of {run.name!r}, folds {folds}.")
    return recipe, [_Member(run, recipe, fold, which, data, device) for fold in folds]


def _averaged(members: list[list[_Member]], batches: tuple[tuple[Batch, int], ...], views: int) -> np.ndarray:
    """Each run counts the same, however many folds it has."""
    total: Any = None
    for models, (batch, _) in zip(members, batches, strict=True):
        result = torch.stack([model(batch, views) for model in models]).mean(0)
        if total is not None and result.shape != total.shape:  # masks from runs of different sizes
            result = torch.nn.functional.interpolate(result, total.shape[2:], mode="bilinear")
        total = result if total is None else total + result
    device = members[0][0].device
    total = device.whole(total / len(members))
    device.flush()
    return total.cpu().numpy()[: batches[0][1]]


@torch.no_grad()
def submit(
    runs: list[Run],
    data: Dataset,
    out: Path,
    sample: Location | None,
    device: Device,
    clock: Clock | None = None,
    which: str = "best",
) -> None:
    """With a clock, a pause keeps what is predicted so far in the run's folder."""
    config, schema = device.config, runs[0].schema
    for run in runs:
        if (run.schema.task, run.schema.classes) != (schema.task, schema.classes):
            raise UserError(f"{run.folder} and {runs[0].folder} predict different things.\nChoose runs of one task.")
        _require_views(config.tta, run.config.size)
    if clock:
        clock.require("first validation")
    recipes, members = zip(*(_members(run, which, data, device) for run in runs), strict=True)
    groups = averaging_groups(data, config.average_by)
    groups = np.arange(len(data)) if groups is None else groups
    order = np.argsort(groups, kind="stable")  # a group's pictures follow each other, so nothing is held for long
    counts, size = np.bincount(groups), config.batch_size
    firsts = order[np.cumsum(counts) - counts]

    partial = runs[0].folder / "prediction.ckpt"
    key = [data.source.fingerprint(), runs[0].status["step"], config.tta, size, str(config.mask_size)]
    state: dict[str, Any] = {
        "key": hashlib.sha256(repr(key).encode()).hexdigest(),
        "batches": 0,
        "held": None,
        "tables": [],
    }
    with contextlib.suppress(Damaged):  # without a good file, prediction simply starts over
        state = stored if clock and (stored := read_state(partial))["key"] == state["key"] else state
    finished = sum(len(next(iter(table.values()))) for table in state["tables"])

    def batches(run: Run, recipe: Recipe) -> Iterator[tuple[Batch, int]]:
        cache = stream(data, Config(size=run.read("cache-used")["size"]).size, recipe.preprocess)
        options: dict[str, Any] = {
            "workers": config.workers,
            "rows": order,
            "pad": size if device.static else 1,
            "pin": device.kind == "cuda",
        }
        loader = Loader(cache, size, run.config.size, **options)
        loader.load_state_dict({**loader.state_dict(), "position": state["batches"]})
        return stack.enter_context(contextlib.closing(device.feed(loader)))

    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(contextlib.closing(Progress("Predicting", len(data), state["batches"] * size)))
        for step in zip(*map(batches, runs, recipes), strict=True):
            if clock and (reason := clock.objection("prediction")):
                write_state(partial, snapshot(state))
                runs[0].note(progress=f"{state['batches'] * size} images predicted")
                raise Paused(reason)
            values = _averaged(list(members), step, config.tta)
            held = values if state["held"] is None else np.concatenate([state["held"], values])
            ends = np.cumsum(counts[finished : finished + len(held)])
            ends = ends[ends <= len(held)]
            if len(ends):
                means = np.stack([part.mean(0) for part in np.split(held[: ends[-1]], ends[:-1])])
                sizes = _mask_sizes(data, firsts[finished : finished + len(ends)], config) if means.ndim == 4 else None
                state["tables"].append(members[0][0].task.table(means, sizes).to_dict("list"))
                held, finished = held[ends[-1] :], finished + len(ends)
            state.update(held=held, batches=state["batches"] + 1)
            progress.update(min(state["batches"] * size, len(data)))

    table = pd.DataFrame(
        {name: [cell for part in state["tables"] for cell in part[name]] for name in state["tables"][0]}
    )
    table = _with_ids(table, data, groups, config.average_by, sample)
    write_submission(out, members[0][0].task, schema, table, Path(sample) if sample else None)
    say(f"Wrote {out}" + (f", in the form of {sample}." if sample else "."))
    if clock:
        partial.unlink(missing_ok=True)


def dry_run(task: Task, schema: Schema, data: Dataset, sample: Location | None, config: Config) -> None:
    """Write a submission of zeros and throw it away, so that a sample that cannot be filled shows before training."""
    _require_views(config.tta, config.size)
    masks = task.name == "segmentation"
    values = np.zeros((1, task.outputs, 1, 1) if masks else (1, task.outputs), np.float32)
    table = task.table(task.predictions(torch.from_numpy(values)).numpy(), [(1, 1)] if masks else None)
    table = _with_ids(table, data, np.zeros(len(data), int), config.average_by, sample)
    with tempfile.TemporaryDirectory() as folder:
        write_submission(Path(folder, "submission.csv"), task, schema, table, Path(sample) if sample else None)


def _require_views(views: int, size: Size) -> None:
    if views > 4 and len(set(pair(size))) > 1:
        raise UserError(f"tta={views} turns the image, which needs a square size.\nUse at most tta=4.")


def _mask_sizes(data: Dataset, rows: np.ndarray, config: Config) -> list[tuple[int, int]]:
    if config.mask_size:
        return [pair(config.mask_size)] * len(rows)
    return [decode(data.source.fetch(row), data.source.name(row), 32).original for row in rows.tolist()]


def _with_ids(
    table: pd.DataFrame, data: Dataset, groups: np.ndarray, by: str | None, sample: Location | None
) -> pd.DataFrame:
    """From one row a group to one row an id. A sample submission that lists the groups themselves keeps them."""
    ids = data.ids
    if by and sample and (name := column(data.table, by, "the test table")) == read_table(Path(sample)).columns[0]:
        ids = data.table[name].astype(str)
    first = ~ids.duplicated().to_numpy()
    table = table.iloc[groups[first]].reset_index(drop=True)
    table.insert(0, ids.name, ids[first].to_numpy(), allow_duplicates=True)
    return table
