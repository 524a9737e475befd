"""Which run goes on: finding it, carrying it into this session's output, and refusing what would change its result."""

import dataclasses
import uuid
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib.base import compound, status
from kitlib.base.errors import UserError
from kitlib.base.files import write_json, write_whole
from kitlib.base.host import Host
from kitlib.base.report import say, warn
from kitlib.config import USUAL_LR, Config, as_given, changed
from kitlib.feed.dataset import FIRST_RULES
from kitlib.handover import carrying, choosing
from kitlib.handover.account import Account
from kitlib.handover.choosing import RENAME
from kitlib.readers.table import as_text
from kitlib.training.recipe import Recipe, default_text, difference, without_replaced
from kitlib.training.run import VERSION, Run

# What follows from the data and the settings, and is pinned only once the run has trained on it.
DERIVED = (
    "data.json",
    "folds.ckpt",
    "cache-used.json",
    "rate.json",
    "start.safetensors",
    "fold*/task.json",
    "fold*/levels.json",
    "fold*/start.safetensors",
)


def open_run(config: Config, text: str | None, host: Host, source: Run | None = None) -> dict[Path, bytes]:
    """Make `config.out`, which the caller has locked, the run with this session's settings and recipe.

    `source` is the run that the user chose to resume. Returns the files as they were, for a session that gets nowhere.
    """
    out = Path(config.out or "")
    run = _carry_forward(config, host, source)
    if run is None:
        say(f"Starting the new run {config.name!r} in {out}: no earlier session of it was found.")
        write_json(out / status.OF_RUN, status.NEW, status.VERSION)
    else:
        say(f"{status.going_on(run.name, run.status)}, in {out}.")
    defaults, before = default_text(), {}
    if run is not None and run.has_trained():
        _check_settings(run, config)
        config = changed(config, lr=run.given_lr)
        stored = run.text("recipe_defaults.py")
        # On Kaggle this run may be a stranger's output, whose code only `resume` may run, after showing it.
        if source is None and host.output:
            _check_defaults(run, stored, text, config.accept_edits)
            text = text or defaults
        else:
            defaults = stored
        text = _check_recipe(run, text, config.accept_edits)
        if config.epochs > run.config.epochs:
            say(f"Extending the run from {run.config.epochs} to {config.epochs} epochs.")
            run.note(finished_folds=[])
        files = (out / name for name in ("settings.json", "labels.csv", "recipe.py", "recipe_defaults.py"))
        before = {path: path.read_bytes() for path in files if path.exists()}
    elif run is not None:
        carrying.remove(out, *DERIVED)
    Recipe(text, defaults)  # a recipe that cannot even load does not replace the stored one
    write_whole(out / "recipe_defaults.py", defaults.encode())
    write_whole(out / "recipe.py", (text or defaults).encode())
    run_id = run.read("settings")["run_id"] if run else uuid.uuid4().hex
    write_json(out / "settings.json", {"run_id": run_id, "config": _storable(config, out)}, VERSION)
    Run(out).note(name=config.name, run_id=run_id, carried=False)
    return before


def _storable(config: Config, out: Path) -> dict[str, Any]:
    stored = as_given(config)
    if hasattr(config.labels, "to_csv"):
        labels = as_text(pd.DataFrame(config.labels), "The DataFrame")
        write_whole(out / "labels.csv", labels.to_csv(index=False).encode())
    if hasattr(config.labels, "to_csv") or config.labels == str(out / "labels.csv"):
        stored["labels"] = ""
    return stored


def _carry_forward(config: Config, host: Host, source: Run | None) -> Run | None:
    out, name = Path(config.out or ""), config.name or ""
    here = choosing.of_run(out) if (out / "settings.json").is_file() else None
    if here and here.name != name and not (here.trained and config.resume == "never"):
        raise UserError(f"{out} holds the run {here.name!r}, not {name!r}.\nChoose another `out`.")
    if source:
        others = [] if source.folder.resolve() == out.resolve() else [choosing.of_run(source.folder)]
        if here and here.trained and any(other.run_id != here.run_id for other in others):
            raise UserError(f"{out} already holds another run than {source.folder}.\nChoose another `out`.")
    else:
        others = [run for run in carrying.attached_runs(host, name) if run.name == name]
    best = choosing.going_on(name, out, here, others, config.resume)
    if not here and not (best and (out / carrying.COPYING).exists()):
        _require_unused(out)
    if best and best is not here:
        say(f"Copying the run from {best.folder}.")
        account = Account(host, config.output_gb, out)
        carrying.copy_run(best.folder, out, account, stale=("settings.json", "fold*/*.ckpt", *DERIVED))
    return Run(out, host) if best else None


def _require_unused(out: Path) -> None:
    carrying.require_whole(out)
    if any(out.glob("fold*/*.ckpt")):
        raise UserError(f"{out} has checkpoints but no settings.json.\nRestore that file, or choose another `out`.")
    taken = [name for name in ("recipe.py", "labels.csv", "history.csv", "submission.csv") if (out / name).exists()]
    if taken and not (out / status.OF_RUN).exists():
        raise UserError(f"{out} holds a {taken[0]} that the run would overwrite.\nChoose an empty folder as `out`.")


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
    if new.lr is USUAL_LR:  # the first release stored that number for a rate that was left out
        released = old.lr == USUAL_LR and run.schema.rules == FIRST_RULES
        differences["lr"] = (None if released else run.given_lr, None)
    pinned = run.read("cache-used") if run.has("cache-used") else {}
    if pinned and new.storage != "auto":
        differences["storage"] = (pinned["storage"], new.storage)
    if pinned and new.cache_size:
        differences["cache_size"] = (compound.size("cache_size", pinned["size"]), new.cache_size)
    if lines := [f"    {name}: {was!r} then, {now!r} now" for name, (was, now) in differences.items() if was != now]:
        raise UserError(
            f"The run {run.name!r} in {run.folder} began with other settings:\n" + "\n".join(lines) + "\n"
            f"To go on with it, set them back or use `resume`. {RENAME}"
        )


def _check_defaults(run: Run, stored: str, text: str | None, accepted: bool) -> None:
    """This kitlib's default recipe takes the place of the run's. That is an edit only where the user's leans on it."""
    edits = difference(without_replaced(stored, text or ""), without_replaced(default_text(), text or ""))
    if edits and not accepted:
        raise UserError(
            f"The run {run.name!r} holds another default recipe:\n{edits}\nTo go on with that code, use the resume "
            f"notebook. To go on with this kitlib's, set accept_edits=True. {RENAME}"
        )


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
