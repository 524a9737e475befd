"""A fold's trained model, built by the run's recipe and filled with the weights that the fold kept."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.config import changed
from kitlib.models.weights import named_for, read_own_weights
from kitlib.runs.checkpoint import Checkpoints, Damaged
from kitlib.session import state as restoring
from kitlib.tasks.kinds import make_task
from kitlib.tasks.task import Task
from kitlib.training.experiment import for_images
from kitlib.training.recipe import Recipe

if TYPE_CHECKING:
    from kitlib.training.run import Run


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
