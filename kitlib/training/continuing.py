"""Which run goes on: finding it, carrying it into this session's output, and refusing what would change its result."""

import dataclasses
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib.config import Config
from kitlib.data.table import as_text
from kitlib.errors import UserError
from kitlib.files import write_json, write_whole, writing
from kitlib.kaggle import environment, inputs
from kitlib.report import say, warn
from kitlib.training.recipe import Recipe, default_text, difference
from kitlib.training.run import NEW_STATUS, VERSION, Run

COPYING = ".copying"  # marks a folder while a run is copied into it
RENAME = "For a new experiment, choose another `name` (or `out`)."
# What follows from the data and the settings, and is pinned only once the run has trained on it.
DERIVED = (
    "data.json",
    "folds.ckpt",
    "cache-used.json",
    "start.safetensors",
    "fold*/task.json",
    "fold*/start.safetensors",
)


def attached_runs() -> list[Run]:
    return [Run(folder) for folder in inputs.find_runs()]


def furthest(runs: list[Run]) -> Run:
    """The first among equals. Sessions and steps say how far a run is; names and file times do not."""
    runs = [run for run in runs if run.has_trained()] or runs
    if runs[0].has_trained() and len({run.read("settings")["run_id"] for run in runs}) > 1:
        listing = "".join(f"\n    {run.folder}: {run.state}, step {run.status['step']:,}" for run in runs)
        raise UserError(f"Different runs are named {runs[0].name!r}:{listing}\nRemove the inputs that you do not mean.")
    return max(runs, key=lambda run: (run.status["step"], run.status["sessions"]))


def open_run(config: Config, text: str | None, source: Run | None = None) -> dict[Path, bytes]:
    """Make `config.out`, which the caller has locked, the run with this session's settings and recipe.

    `source` is the run that the user chose to resume. Returns the files as they were, for a session that gets nowhere.
    """
    out = Path(config.out or "")
    run = _carry_forward(config, out, source)
    if run is None:
        say(f"Starting the new run {config.name!r} in {out}: no earlier session of it was found.")
        write_json(out / "status.json", NEW_STATUS, VERSION)
    else:
        status = run.status
        say(f"Going on with the run {run.name!r} in {out}: session {status['sessions'] + 1}, step {status['step']:,}.")
    defaults, before = default_text(), {}
    if run is not None and run.has_trained():
        _check_settings(run, config)
        stored = run.text("recipe_defaults.py")
        # On Kaggle this run may be a stranger's output, whose code only `resume` may run, after showing it.
        if source is None and environment.on_kaggle() and difference(stored, defaults):
            raise UserError(
                f"The run {run.name!r} holds another default recipe:\n{difference(stored, defaults)}\n"
                f"To go on with that code, use the resume notebook. {RENAME}"
            )
        text, defaults = _check_recipe(run, text, config.accept_edits), stored
        files = (out / name for name in ("settings.json", "labels.csv", "recipe.py"))
        before = {path: path.read_bytes() for path in files if path.exists()}
    elif run is not None:
        _remove(out, *DERIVED)
    Recipe(text, defaults)  # a recipe that cannot even load does not replace the stored one
    write_whole(out / "recipe_defaults.py", defaults.encode())
    write_whole(out / "recipe.py", (text or defaults).encode())
    run_id = run.read("settings")["run_id"] if run else uuid.uuid4().hex
    write_json(out / "settings.json", {"run_id": run_id, "config": _storable(config, out)}, VERSION)
    Run(out).note(name=config.name, run_id=run_id)
    return before


def _storable(config: Config, out: Path) -> dict[str, Any]:
    stored = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if hasattr(config.labels, "to_csv"):
        labels = as_text(pd.DataFrame(config.labels), "The DataFrame")
        write_whole(out / "labels.csv", labels.to_csv(index=False).encode())
    if hasattr(config.labels, "to_csv") or config.labels == str(out / "labels.csv"):
        stored["labels"] = ""
    return stored


def _carry_forward(config: Config, out: Path, source: Run | None) -> Run | None:
    here = Run(out) if (out / "settings.json").is_file() else None
    if here and here.has_trained() and config.resume == "never":
        raise UserError(
            f'{out} already holds the run {here.name!r}, and resume="never" does not overwrite it.\n{RENAME}'
        )
    if here and here.name != config.name:
        raise UserError(f"{out} holds the run {here.name!r}, not {config.name!r}.\nChoose another `out`.")
    if source and source.folder.resolve() == out.resolve():
        return here
    others = [source] if source else [run for run in attached_runs() if run.name == config.name]
    if others and config.resume == "never":
        warn(f'resume="never", so the attached run {config.name!r} is not continued, and this output will not hold it.')
        others = []
    if here and here.has_trained():
        strangers = [run for run in others if run.read("settings")["run_id"] != here.read("settings")["run_id"]]
        if strangers and source:
            raise UserError(f"{out} already holds another run than {source.folder}.\nChoose another `out`.")
        for run in strangers:
            warn(f"{run.folder} is another run of the same name. The one in {out} goes on.")
        others = [run for run in others if run not in strangers]
    found = [here, *others] if here else others
    if not found and config.resume == "require":
        raise UserError(
            f'resume="require", but no run named {config.name!r} is in {out} or among the inputs.\n'
            "On Kaggle, choose Add Input > Your Work, and attach the notebook whose last version holds it."
        )
    if not here and not (found and (out / COPYING).exists()):
        _require_unused(out)
    best = furthest(found) if found else None
    if best is None or best is here:
        return best
    say(f"Copying the run from {best.folder}.")
    _copy(best.folder, out)
    return Run(out)


def _require_unused(out: Path) -> None:
    if (out / COPYING).exists():
        raise UserError(f"{out} holds a copy of a run that was cut short.\nResume that run again, or delete {out}.")
    if any(out.glob("fold*/*.ckpt")):
        raise UserError(f"{out} has checkpoints but no settings.json.\nRestore that file, or choose another `out`.")
    taken = [name for name in ("recipe.py", "labels.csv", "history.csv", "submission.csv") if (out / name).exists()]
    if taken and not (out / "status.json").exists():
        raise UserError(f"{out} holds a {taken[0]} that the run would overwrite.\nChoose an empty folder as `out`.")


def _copy(source: Path, out: Path) -> None:
    """settings.json comes last, so a copy that was cut short is no run and is made again."""
    write_whole(out / COPYING)
    with writing(out):
        _remove(out, "settings.json", "fold*/*.ckpt", *DERIVED)
        for folder, _, names in os.walk(source):
            target = out / Path(folder).relative_to(source)
            target.mkdir(exist_ok=True)
            for name in names:
                if not name.startswith(".") and target / name != out / "settings.json":
                    shutil.copyfile(Path(folder, name), target / name)  # without the read-only mode of an input
        write_whole(out / "settings.json", (source / "settings.json").read_bytes())
        (out / COPYING).unlink()


def _remove(folder: Path, *patterns: str) -> None:
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        path.unlink()


def _check_settings(run: Run, new: Config) -> None:
    old = run.config
    names = {field.name for field in dataclasses.fields(Config) if not field.metadata["free"]}
    if old.batch_size != new.batch_size and old.batch_size * old.accumulate == new.batch_size * new.accumulate:
        warn(
            "batch_size and accumulate have changed. Each step sees the same images, but BatchNorm sees other batches."
        )
        names -= {"batch_size", "accumulate"}
    if new.epochs < old.epochs:
        names.add("epochs")
    if (old.folds, new.folds) != (1, 5):  # a single split is the first of five
        names.add("folds")
    differences = {name: (getattr(old, name), getattr(new, name)) for name in sorted(names)}
    pinned = run.read("cache-used") if run.has("cache-used") else {}
    if pinned and new.storage != "auto":
        differences["storage"] = (pinned["storage"], new.storage)
    if pinned and new.cache_size:
        differences["cache_size"] = (Config(cache_size=pinned["size"]).cache_size, new.cache_size)
    if lines := [f"    {name}: {was!r} then, {now!r} now" for name, (was, now) in differences.items() if was != now]:
        raise UserError(
            f"The run {run.name!r} in {run.folder} began with other settings:\n" + "\n".join(lines) + "\n"
            f"To go on with it, set them back or use `resume`. {RENAME}"
        )
    if new.epochs > old.epochs:
        say(f"Extending the run from {old.epochs} to {new.epochs} epochs.")


def _check_recipe(run: Run, text: str | None, accepted: bool) -> str:
    text = text or run.text("recipe_defaults.py")
    edits = difference(run.recipe, text)
    if edits and not accepted:
        raise UserError(
            f"The recipe is not the one that the run {run.name!r} began with:\n{edits}\n"
            f"To go on from the checkpoint with the edited recipe, set accept_edits=True. {RENAME}"
        )
    if edits:
        say(f"Going on with an edited recipe:\n{edits}")
        write_whole(run.folder / f"recipe_until_session{run.status['sessions']}.py", run.recipe.encode())
    return text
