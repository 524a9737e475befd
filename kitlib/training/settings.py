"""Putting a session's settings and recipe into its run's folder, unless they would change the run's result."""

import uuid
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib.base.errors import UserError
from kitlib.base.files import write_json, write_whole
from kitlib.base.report import say, warn
from kitlib.config import Config, as_given
from kitlib.data.tables import as_text
from kitlib.host import status
from kitlib.runs.store import DERIVED, RunFolder
from kitlib.training.diff import Diff, trains_further
from kitlib.training.recipe import Recipe, default_text
from kitlib.training.run import FOR_PREDICTION, Run

REPLACED = ("settings.json", "labels.csv", "external-*.csv", "recipe.py", "recipe_defaults.py", FOR_PREDICTION)


def open_run(config: Config, text: str | None, trusted: bool = True) -> dict[Path, bytes]:
    """Make `config.out`, which the caller has claimed, the run with these settings and this recipe.

    Returns the files as they were, to be put back by a session that gets nowhere.
    """
    out = RunFolder(config.out or "")
    diff = Diff(Run(out.folder), config, text, trusted) if out.exists() and out.has_trained() else None
    objection = diff and diff.objection()
    if objection:
        raise UserError(objection)
    if out.exists():
        say(f"{status.going_on(out.name, out.status)}, in {out.folder}.")
    else:
        say(f"Starting the new run {config.name!r} in {out.folder}: no earlier session of it was found.")
        write_json(out.status_file, status.NEW, status.VERSION)
    defaults = diff.defaults if diff else default_text()
    text, before = text or defaults, {}
    Recipe(text, defaults)  # a recipe that cannot even load does not replace the stored one
    if diff:
        before = {path: path.read_bytes() for pattern in REPLACED for path in out.folder.glob(pattern)}
        _take_settings(diff)
        text = _take_edits(diff, before)
    elif out.exists():
        out.remove(*DERIVED)
    stored = _storable(config, out.folder)
    if diff:
        stored["lr"] = diff.run.given_lr  # a rate that kitlib chose stays one, even if it is spelled out now
    run_id = out.run_id if out.exists() else uuid.uuid4().hex
    write_whole(out.folder / "recipe_defaults.py", defaults.encode())
    write_whole(out.folder / "recipe.py", text.encode())
    out.write("settings", {"run_id": run_id, "config": stored})
    out.note(name=config.name, run_id=run_id, carried=False)
    return before


def _take_settings(diff: Diff) -> None:
    if diff.regroups_batches:
        warn(
            "batch_size and accumulate have changed. Each step sees the same images, but BatchNorm sees other batches."
        )
    if diff.new.epochs > diff.old.epochs:
        say(f"Extending the run from {diff.old.epochs} to {diff.new.epochs} epochs.")
        diff.run.note(finished_folds=[])


def _take_edits(diff: Diff, before: dict[Path, bytes]) -> str:
    """Returns the text for recipe.py, which only a recipe that trains may replace."""
    run, aside = diff.run, diff.run.folder / FOR_PREDICTION
    if diff.text != run.predicting_recipe:
        run.remove("prediction.ckpt")  # a paused prediction starts over
    if diff.edits and not trains_further(run, diff.new):
        say(f"Nothing is left to train, so the edited recipe only predicts:\n{diff.edits}")
        before.setdefault(aside, b"")  # an empty one counts as none
        write_whole(aside, diff.text.encode())
        return run.recipe
    if diff.edits:
        say(f"Going on with an edited recipe:\n{diff.edits}")
        write_whole(run.folder / f"recipe_until_session{run.status['sessions']}.py", run.recipe.encode())
    aside.unlink(missing_ok=True)
    return diff.text


def _storable(config: Config, out: Path) -> dict[str, Any]:
    """DataFrames are written beside the settings, where an empty path stands for them."""
    stored = as_given(config)
    if hasattr(config.labels, "to_csv"):
        _write_table(out / "labels.csv", config.labels, "The DataFrame")
    if hasattr(config.labels, "to_csv") or config.labels == str(out / "labels.csv"):
        stored["labels"] = ""
    stored["external"] = config.external and [path if isinstance(path, str) else "" for path in config.external]
    for number, table in enumerate(config.external or ()):
        if not isinstance(table, str):
            _write_table(out / f"external-{number}.csv", table, "The external DataFrame")
    return stored


def _write_table(path: Path, table: Any, where: str) -> None:
    write_whole(path, as_text(pd.DataFrame(table), where).to_csv(index=False).encode())
