"""A recipe's run, as the user gets it: its settings, recipe, results and models, and how it stands."""

import ast
import dataclasses
import difflib
import io
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.base.report import say
from kitlib.config import Config
from kitlib.data.dataset import Schema
from kitlib.data.folds import Split
from kitlib.host import status
from kitlib.host.local import Host
from kitlib.loading.form import Form
from kitlib.loading.normalize import Levels
from kitlib.runs.checkpoint import read_state, write_state
from kitlib.runs.store import RunFolder
from kitlib.training import oof, predictions
from kitlib.training.recipe import Recipe, default_text, is_default
from kitlib.training.record import HISTORY

FIRST_ROWS = 5  # of the submission, that a run shows
FOR_PREDICTION = "recipe_for_prediction.py"  # an edit that was accepted when nothing was left to train


class Run(RunFolder):
    """Reads the folder anew each time, so it stays true while training goes on."""

    def __init__(self, folder: Location, host: Host | None = None) -> None:
        super().__init__(folder, host)
        if not self.exists():
            raise UserError(f"{self.folder} holds no run: it has no settings.json.\nGive the folder that was `out`.")

    @property
    def config(self) -> Config:
        """The settings of its last session, with the learning rate that it trains at."""
        stored = self.read("settings")["config"]
        if unknown := stored.keys() - {field.name for field in dataclasses.fields(Config)}:
            raise UserError(f"{self.folder} has unknown settings: {', '.join(sorted(unknown))}.\nUse a newer kitlib.")
        if stored["labels"] == "":  # they were a DataFrame
            stored["labels"] = self.folder / "labels.csv"
        stored["external"] = [path or self._external_table(at) for at, path in enumerate(stored["external"] or ())]
        if stored["lr"] is None and (self.has("rate") or self.has_trained()):
            stored["lr"] = self.read("rate")["lr"]
        return Config(**{**stored, "out": self.folder})

    def _external_table(self, number: int) -> pd.DataFrame:
        return pd.read_csv(io.StringIO(self.text(f"external-{number}.csv")), dtype=str, keep_default_na=False)

    @property
    def given_lr(self) -> float | None:
        """None if the rate was left to kitlib. `config.lr` is the one that the run trains at."""
        return self.read("settings")["config"]["lr"]

    @property
    def recipe(self) -> str:
        """The text of its recipe."""
        return self.text("recipe.py")

    @property
    def predicting_recipe(self) -> str:
        """The text that runs now. `recipe` is the one that trained."""
        return ((self.folder / FOR_PREDICTION).is_file() and self.text(FOR_PREDICTION)) or self.recipe

    def earlier_recipes(self) -> list[str]:
        """The files of other recipes that trained a part of the run."""
        names = sorted(path.name for path in self.folder.glob("recipe_until_session*.py"))
        return [name for name in names if self.text(name) != self.recipe]

    def show_recipe(self, shown: set[str] | None = None) -> None:
        """A saved recipe is code, so what is not the default is shown before it runs, but for what is in `shown`."""
        shown = set() if shown is None else shown
        for name in ("recipe_defaults.py", "recipe.py" if self.predicting_recipe == self.recipe else FOR_PREDICTION):
            text = self.text(name)
            parts = [] if is_default(text) else [part for part in _unlike_default(text) if part not in shown]
            shown.update(parts)
            if parts:
                code = "\n".join(parts)
                say(f"{self.folder / name} is about to run. It differs from the default recipe in this:\n\n{code}\n")

    def load_recipe(self) -> Recipe:
        """Runs the stored code, on the default recipe that the run began with."""
        return Recipe(self.predicting_recipe, self.text("recipe_defaults.py"))

    @property
    def schema(self) -> Schema:
        return Schema(**self.read("data")["schema"])

    @property
    def form(self) -> Form | None:
        """Of its images. None under the first rules, which read anything as a photograph."""
        stored = self.read("data").get("form")
        return stored and Form(**stored)

    def levels(self, fold: int) -> Levels | None:
        """What that fold fitted on its training rows. None for photographs."""
        if self.form is None or self.form.photographic:
            return None
        return Levels.from_stored(self.read(f"fold{fold}/levels"))

    @property
    def history(self) -> pd.DataFrame:
        """A row for each epoch of each fold, with the losses, the score, the learning rate and the seconds."""
        path = self.folder / "history.csv"
        return pd.read_csv(path) if path.is_file() else pd.DataFrame(columns=HISTORY)

    @property
    def oof(self) -> pd.DataFrame | None:
        """A row for each validated image: its id, fold, truth, prediction and loss. None until a fold has finished."""
        return oof.read(self)

    @property
    def predictions(self) -> pd.DataFrame | None:
        """The test set's raw predictions: a row for each id, with the columns of `oof`. None without a submission.

        A cell of a mask holds its probabilities at the model's size, which `np.asarray` unpacks.
        """
        return predictions.table(self)

    def model(self, fold: int = 0, weights: str = "best") -> torch.nn.Module:
        """A fold's trained module, on the CPU and in eval mode. The run's recipe is shown, and builds it.

        fold: the fold's number, from 0.
        weights: "best" for those that the run's score came from, or "last".

        Example:
            torch.save(run.model(0).state_dict(), "fold0.pt")
        """
        from kitlib.training.trained import trained_model  # it imports timm

        if weights not in ("best", "last"):
            raise UserError(f'weights={weights!r} is not known.\nUse "best" or "last".')
        if fold not in (folds := self.folds_with(f"{weights}.safetensors")):
            fix = f"Choose among {folds}." if folds else "Resume it until a fold has finished."
            raise UserError(f"The run {self.name!r} has no weights of fold {fold!r}. {fix}")
        self.show_recipe()
        return trained_model(self, self.load_recipe(), fold, weights)[0]

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        write_whole(self.folder / name, table.to_csv(index=False, lineterminator="\n").encode())

    @property
    def split(self) -> Split:
        """Known once the run has read its data."""
        return Split.from_stored(read_state(self.folder / "folds.ckpt"))

    def store_split(self, split: Split) -> None:
        write_state(self.folder / "folds.ckpt", split.stored())

    def stored_folds(self) -> np.ndarray | None:
        return self.split.folds if self.has("data") else None

    def start_weights(self, fold: int) -> Path | None:
        found = (self.folder / f"fold{fold}" / "start.safetensors", self.folder / "start.safetensors")
        return next((path for path in found if path.is_file()), None)

    def summary(self) -> str:
        """How the run stands and what to do next, in words. Example: print(run.summary())"""
        now = self.status
        score = None if now.get("score") is None else f"{now['metric']} {now['score']:.4f}"
        lines = self._finished(now, score) if now["state"] == "finished" else self._unfinished(now, score)
        return "\n".join(lines)

    def _finished(self, now: dict[str, Any], score: str | None) -> list[str]:
        rows = "out-of-fold" if self.read("settings")["config"]["folds"] > 1 else "validation"
        with_score = f", with {rows} {score}" if score else ""
        lines = [f"The run {self.name!r} is finished{with_score}."]
        if now.get("picked_epochs"):
            lines.append(self._picked(now["picked_epochs"]))
        if self.earlier_recipes():
            earlier = " and ".join(self.earlier_recipes())
            lines.append(f"Its recipe was edited midway, so {earlier} trained a part of it.")
        if self.predicting_recipe != self.recipe:
            lines.append(f"recipe.py trained it. The edits in {FOR_PREDICTION} trained nothing, and only predict.")
        lines.append(f"Its files are in {self.folder}.")
        if now.get("no_submission") and not (self.folder / "submission.csv").is_file():
            lines.append(f"There is no submission, because {now['no_submission']}")
        if self.submission_note():
            lines.append(self.submission_note())
        return lines

    def _unfinished(self, now: dict[str, Any], score: str | None) -> list[str]:
        stands = "failed" if now["state"] == "failed" else f"is {now['state']}"
        steps = f"step {now['step']:,}" + (f" of {now['total_steps']:,}" if now["total_steps"] else "")
        so_far = f", with {score} so far" if score else ""
        lines = [f"The run {self.name!r} {stands} at {steps} in session {now['sessions']}{so_far}."]
        if now["state"] == "failed":
            lines.append(now["error"] or "")
            if not self.has_trained():
                return lines
            lines.append(
                "The last checkpoint is intact. To go on from it with a mended recipe, edit that where the run began "
                "(the starter's cell, or the file), and set accept_edits=True there."
            )
        elif now["state"] == "paused" and now.get("reason"):
            lines.append(f"It stopped because {now['reason']}.")
        return [*lines, self._how_to_go_on(now)]

    def _picked(self, epochs: dict[str, int]) -> str:
        several = self.read("settings")["config"]["folds"] > 1
        which = [f"epoch {epoch} of fold {fold}" if several else f"epoch {epoch}" for fold, epoch in epochs.items()]
        return (
            f"That score was picked as the best of the epochs ({', '.join(which)}), "
            "so expect a little less on unseen images."
        )

    def _how_to_go_on(self, now: dict[str, Any]) -> str:
        out_of_time = now["state"] == "paused" and "session's time" in (now.get("reason") or "")
        clicks = status.next_steps(self.name, now, self.host)
        if clicks and self.host.interactive and not out_of_time:
            return f"To go on here, run the training cell again.\n{clicks}"
        if clicks:
            return clicks
        restart = "raise `hours`, or, as they count from the kernel's start, restart it and run all cells"
        again = restart if out_of_time else "run the same cell again"
        return f"To go on, {again}.\nFrom a terminal: python -m kitlib resume {shlex.quote(str(self.folder))}"

    def submission_note(self) -> str:
        """Whose submission is handed in. On Kaggle that is the one at the top of the output, the best of all runs."""
        own = self.folder / "submission.csv"
        if self.host.keeps(self.folder) and self.status.get("on_top"):
            return self.status["on_top"]
        return f"The submission is {own}." if self.state == "finished" and own.is_file() else ""

    def __repr__(self) -> str:
        """As a notebook's last cell, it also shows how the submission begins."""
        note = self.submission_note()
        on_top = self.host.output and note == self.status.get("on_top")
        file = Path(self.host.output or "") / "submission.csv" if on_top else self.folder / "submission.csv"
        if not (note and file.is_file()):
            return self.summary()
        rows = pd.read_csv(file, nrows=FIRST_ROWS, dtype=str, keep_default_na=False)
        lines = [self.summary()] if self.state == "finished" else [self.summary(), note]
        return "\n".join([*lines, "", rows.to_string(index=False, max_cols=8, max_colwidth=40)])


def _unlike_default(text: str) -> list[str]:
    """The statements that the default recipe does not have. Of a function that is edited, the lines that differ."""
    usual = ast.parse(default_text()).body
    known = {ast.unparse(statement) for statement in usual}
    functions = {
        statement.name: ast.unparse(statement) for statement in usual if isinstance(statement, ast.FunctionDef)
    }
    parts = []
    for statement in ast.parse(text).body:
        code = ast.unparse(statement)
        if code in known:
            continue
        if isinstance(statement, ast.FunctionDef) and statement.name in functions:
            diff = difflib.unified_diff(functions[statement.name].splitlines(), code.splitlines(), n=1, lineterm="")
            edits = "\n".join([f"In {statement.name}:", *list(diff)[3:]])
            code = min(code, edits, key=len)
        parts.append(code)
    return parts
