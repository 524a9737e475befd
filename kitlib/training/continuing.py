"""Which run goes on: finding it, carrying it into this session's output, and refusing what would change its result."""

import uuid
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib.base import status
from kitlib.base.errors import UserError
from kitlib.base.files import write_json, write_whole
from kitlib.base.host import Host
from kitlib.base.report import say, warn
from kitlib.config import Config, as_given, changed
from kitlib.data.tables import as_text
from kitlib.handover import carrying, choosing
from kitlib.handover.account import Account
from kitlib.runs.source import difference
from kitlib.training import changes
from kitlib.training.recipe import Recipe, default_text
from kitlib.training.run import FOR_PREDICTION, VERSION, Run

# What follows from the data and the settings, and is pinned only once the run has trained on it.
DERIVED = (
    "data.json",
    "folds.ckpt",
    "cache-used.json",
    "rate.json",
    "augment.json",
    "validation.json",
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
    # On Kaggle this run may be a stranger's output, whose code only `resume` may run, after showing it.
    trusted = source is not None or not host.output
    trained = run if run and run.has_trained() else None
    if trained and (objection := changes.objection(trained, config, text, trusted)):
        raise UserError(objection)
    if run is None:
        say(f"Starting the new run {config.name!r} in {out}: no earlier session of it was found.")
        write_json(out / status.OF_RUN, status.NEW, status.VERSION)
    else:
        say(f"{status.going_on(run.name, run.status)}, in {out}.")
    defaults = changes.defaults_for(trained, trusted) if trained else default_text()
    text, before = text or defaults, {}
    Recipe(text, defaults)  # a recipe that cannot even load does not replace the stored one
    if trained:
        files = (out / name for name in ("settings.json", "labels.csv", "recipe.py", "recipe_defaults.py"))
        before = {path: path.read_bytes() for path in (*files, *out.glob("external-*.csv")) if path.exists()}
        text = _take_edits(trained, config, text, before)
        _take_settings(trained, config)
        config = changed(config, lr=trained.given_lr)
    elif run is not None:
        carrying.remove(out, *DERIVED)
    write_whole(out / "recipe_defaults.py", defaults.encode())
    write_whole(out / "recipe.py", text.encode())
    run_id = run.read("settings")["run_id"] if run else uuid.uuid4().hex
    write_json(out / "settings.json", {"run_id": run_id, "config": _storable(config, out)}, VERSION)
    Run(out).note(name=config.name, run_id=run_id, carried=False)
    return before


def _take_settings(run: Run, config: Config) -> None:
    if changes.regroups_batches(run.config, config):
        warn(
            "batch_size and accumulate have changed. Each step sees the same images, but BatchNorm sees other batches."
        )
    if config.epochs > run.config.epochs:
        say(f"Extending the run from {run.config.epochs} to {config.epochs} epochs.")
        run.note(finished_folds=[])


def _take_edits(run: Run, config: Config, text: str, before: dict[Path, bytes]) -> str:
    """Returns the text for recipe.py, which only a recipe that trains may replace."""
    aside, edits = run.folder / FOR_PREDICTION, difference(run.recipe, text)
    if text != run.predicting_recipe:
        carrying.remove(run.folder, "prediction.ckpt")  # a paused prediction starts over
    if edits or aside.exists():
        before[aside] = aside.read_bytes() if aside.exists() else b""
    if edits and not changes.trains_further(run, config):
        say(f"Nothing is left to train, so the edited recipe only predicts:\n{edits}")
        write_whole(aside, text.encode())
        return run.recipe
    if edits:
        say(f"Going on with an edited recipe:\n{edits}")
        write_whole(run.folder / f"recipe_until_session{run.status['sessions']}.py", run.recipe.encode())
    aside.unlink(missing_ok=True)
    return text


def _storable(config: Config, out: Path) -> dict[str, Any]:
    stored = as_given(config)
    if hasattr(config.labels, "to_csv"):
        labels = as_text(pd.DataFrame(config.labels), "The DataFrame")
        write_whole(out / "labels.csv", labels.to_csv(index=False).encode())
    if hasattr(config.labels, "to_csv") or config.labels == str(out / "labels.csv"):
        stored["labels"] = ""
    stored["external"] = config.external and [path if isinstance(path, str) else "" for path in config.external]
    for number, table in enumerate(config.external or ()):
        if not isinstance(table, str):
            text = as_text(pd.DataFrame(table), "The external DataFrame").to_csv(index=False)
            write_whole(out / f"external-{number}.csv", text.encode())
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
    written = ("recipe.py", "labels.csv", "external-[0-9]*.csv", "history.csv", "submission.csv")
    taken = [path.name for name in written for path in out.glob(name)]
    if taken and not (out / status.OF_RUN).exists():
        raise UserError(f"{out} holds a {taken[0]} that the run would overwrite.\nChoose an empty folder as `out`.")
