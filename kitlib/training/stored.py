"""What a recipe's run has stored, as training and inference read it. `Run` adds what only the user asks for."""

import io
from pathlib import Path

import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.base.report import say
from kitlib.config import Config, changed
from kitlib.data.folds import Folds
from kitlib.data.image_table import Schema
from kitlib.host.local import Host
from kitlib.loading.bands import ChannelStats
from kitlib.loading.cache import Form
from kitlib.runs import migrate, source
from kitlib.runs.checkpoint import read_state, write_state
from kitlib.runs.store import RunFolder
from kitlib.tasks import kinds
from kitlib.tasks.task import Task
from kitlib.training.recipe import Recipe, default_text, is_default
from kitlib.training.record import HISTORY


class StoredRun(RunFolder):
    """Reads the folder anew each time, so it stays true while training goes on."""

    def __init__(self, folder: Location, host: Host | None = None) -> None:
        super().__init__(folder, host)
        if not self.exists():
            raise UserError(f"{self.folder} holds no run: it has no settings.json.\nGive the folder that was `out`.")

    @property
    def config(self) -> Config:
        """The settings of its last session, with the learning rate and the epochs that it trains at."""
        stored = self.read("settings")["config"]  # a setting that is newer than the run gets its default
        # An empty path stands for a DataFrame, which is stored beside the settings.
        if stored["labels"] == "":
            stored["labels"] = self.folder / "labels.csv"
        stored["external"] = [path or self._external_table(at) for at, path in enumerate(stored["external"] or ())]
        if stored["lr"] is None and not stored.get("probe") and (self.has("rate") or self.has_trained()):
            stored["lr"] = self.read("rate")["lr"]
        return self.with_pinned_epochs(Config(**{**stored, "out": self.folder}))

    def _external_table(self, number: int) -> pd.DataFrame:
        return pd.read_csv(io.StringIO(self.text(f"external-{number}.csv")), dtype=str, keep_default_na=False)

    def with_pinned_epochs(self, config: Config) -> Config:
        """`budget_hours` chooses the epochs once, before the first step."""
        if config.budget_hours and self.has("budget"):
            return changed(config, epochs=self.read("budget")["epochs"])
        return config

    @property
    def given_lr(self) -> float | None:
        """None if the rate was left to kitlib. `config.lr` is the one that the run trains at."""
        return self.read("settings")["config"]["lr"]

    @property
    def score(self) -> float | None:
        """The metric on its validation rows, of all finished folds together. None until it has validated."""
        return self.status.get("score")

    @property
    def recipe(self) -> str:
        """The text of its recipe."""
        return self.text(migrate.recipe_file(self.folder))

    def earlier_recipes(self) -> list[str]:
        """The files of other recipes that trained a part of the run."""
        names = sorted(path.name for path in self.folder.glob("recipe_until_session*.py"))
        return [name for name in names if self.text(name) != self.recipe]

    def show_recipe(self, shown: set[str] | None = None) -> None:
        """A saved recipe is code, so what is not the default is shown before it runs. `shown` spares repeats."""
        shown = set() if shown is None else shown
        for name in ("recipe_defaults.py", migrate.recipe_file(self.folder)):
            text = self.text(name)
            additions = [] if is_default(text) else source.additions(default_text(), text)
            parts = [part for part in additions if part not in shown]
            shown.update(parts)
            if parts:
                code = "\n".join(parts)
                say(f"{self.folder / name} is about to run. It differs from the default recipe in this:\n\n{code}\n")

    def load_recipe(self) -> Recipe:
        """Runs the stored code, on the default recipe that the run began with."""
        return Recipe(self.recipe, self.text("recipe_defaults.py"))

    @property
    def schema(self) -> Schema:
        return Schema(**self.read("data")["schema"])

    @property
    def form(self) -> Form | None:
        """Of its images. None for a run of 0.1.0, which read anything as a photograph."""
        stored = self.read("data").get("form")
        return stored and Form(**stored)

    def levels(self, fold: int) -> ChannelStats | None:
        """What that fold fitted on its training rows. None for photographs."""
        if self.form is None or self.form.photographic:
            return None
        return ChannelStats.from_stored(self.read(f"fold{fold}/levels"))

    @property
    def history(self) -> pd.DataFrame:
        """A row for each epoch of each fold, with the losses, the score, the learning rate and the seconds."""
        path = self.folder / "history.csv"
        return pd.read_csv(path) if path.is_file() else pd.DataFrame(columns=HISTORY)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        write_whole(self.folder / name, table.to_csv(index=False, lineterminator="\n").encode())

    @property
    def split(self) -> Folds:
        """Known once the run has read its data."""
        return Folds(**read_state(self.folder / "folds.ckpt"))

    def store_split(self, split: Folds) -> None:
        write_state(self.folder / "folds.ckpt", vars(split))

    def start_weights(self, fold: int) -> Path | None:
        found = (self.folder / f"fold{fold}" / "start.safetensors", self.folder / "start.safetensors")
        return next((path for path in found if path.is_file()), None)

    def weights_file(self, fold: int, which: str) -> Path:
        """`which` is "best" or "last". A probe has one set of weights, which is both."""
        is_probe = self.read("settings")["config"].get("probe")
        return self.folder / f"fold{fold}" / f"{'best' if is_probe else which}.safetensors"

    def task(self, fold: int, kind: type[Task] | None = None, metric: str | None = None) -> Task:
        """A built-in one, so no recipe is run: of this `kind`, or the one that takes whole predictions."""
        schema, fitted = self.schema, self.read(f"fold{fold}/task")["fitted"]
        fitted["metric"] = metric or fitted["metric"]
        return (kind or kinds.BUILT_IN[schema.task])(schema, changed(self.config, task=schema.task), fitted)
