"""How a session's settings, recipe and data differ from a run's, and storing them where the run can go on with them.

Refusing to go on, choosing the next experiment and `compare` all go by this one diff.
"""

import uuid
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.base.report import say
from kitlib.config import Config, as_given, seed_of_folds
from kitlib.data.labels import MOST_DENSE
from kitlib.data.tables import as_text
from kitlib.host import status
from kitlib.runs import migrate
from kitlib.runs.checkpoint import Damaged, read_state
from kitlib.runs.source import difference
from kitlib.runs.store import DERIVED, RENAME, RunFolder
from kitlib.tasks.kinds import MANY_CLASSES
from kitlib.training.experiment import weights_identity
from kitlib.training.recipe import Recipe, default_text, is_default
from kitlib.training.record import FoldRecord
from kitlib.training.split import trained_folds
from kitlib.training.stored import StoredRun

# The settings that bear on a result: all that are fixed, and those free ones that are not about paths or the machine.
FIXED = {name for name, field in Config.__dataclass_fields__.items() if not field.metadata["free"]}
ALSO = {"epochs", "folds", "only_folds", "weights", "task", "target", "missing", "cache_size", "storage"}
OF_THE_METRIC = ("fold*/task.json", "oof.ckpt")
REPLACED = ("settings.json", "labels.csv", "external-*.csv", "recipe*.py", "status.json", *OF_THE_METRIC)

Backup = dict[Path, bytes]  # files as they were, to be put back by a session that gets nowhere


def result_settings(config: Config) -> dict[str, Any]:
    """The settings that bear on a run's result, by name."""
    return {name: value for name, value in as_given(config).items() if name in FIXED | ALSO}


class Diff:
    """A run that has trained, against this session's settings and recipe (None for the default). No recipe is run.

    `as_experiment`, a finished run must also be the result that is asked for, and not merely able to go on.
    A notebook that sweeps asks for the same run again in every session, so `in_sweep` a run is never given more epochs,
    and one that has gone on to five folds still is the single split that it began as.
    """

    def __init__(
        self, run: StoredRun, config: Config, text: str | None, as_experiment: bool = False, in_sweep: bool = False
    ) -> None:
        self.run, self.in_sweep, self.is_strict = run, in_sweep, as_experiment and run.state == "finished"
        self.old, self.new = run.config, run.with_pinned_epochs(config)
        defaults = run.text("recipe_defaults.py")
        self.text = text or (defaults if is_default(defaults) else default_text())  # never a stranger's code
        self.edits = difference(run.recipe, self.text)
        before, now = result_settings(self.old), result_settings(self.new)
        if config.lr is None:  # that fits a run which chose its own
            before["lr"] = migrate.given_lr(run.given_lr, run.schema.photographs)
        self.settings = {name: (before[name], now[name]) for name in sorted(now) if before[name] != now[name]}
        self.refused = {name: change for name, change in self.settings.items() if not self._allows(name, *change)}

    def _allows(self, name: str, was: Any, now: Any) -> bool:
        old, new = self.old, self.new
        match name:
            case "epochs":
                return now > was and not self.in_sweep
            case "budget_hours":  # without it, `epochs` counts again
                return now is None
            case "folds":  # a single split is the first of five
                return (was, now) == (1, 5) or (self.in_sweep and (was, now) == (5, 1))
            case "fold_seed":
                return seed_of_folds(old) == seed_of_folds(new)
            case "batch_size" | "accumulate":
                return old.batch_size * old.accumulate == new.batch_size * new.accumulate and not self.is_strict
            case "metric":
                return self._can_be_scored_again()
            case "weights":  # they may have moved or be gone, since the run has its copy
                began_with = self.run.read("data")["start"]
                if now and Path(now).exists():
                    return weights_identity(now) == began_with
                return bool(began_with) if now else not self.is_strict
        return name not in FIXED | {"cache_size", "storage"}  # the rest shows in the data

    def _can_be_scored_again(self) -> bool:
        """From the stored validation: if that is over, holds whole predictions, and the metric chose no epoch."""
        run, classes = self.run, len(self.run.schema.classes)
        if run.schema.kind.masks or classes > MANY_CLASSES or classes * len(run.split.folds) > MOST_DENSE:
            return False
        records = _finished_folds(run, self.old)
        return bool(records) and not any(record.picks for record in records) and not trains_further(run, self.new)

    def objection(self) -> str | None:
        """Why the run cannot go on like this."""
        run, refused = self.run, dict(self.refused)
        weights = self.new.weights
        if weights and not self._allows("weights", self.old.weights, weights):  # also under the same path
            refused["weights"] = ("other weights", weights)
        if refused:
            lines = "".join(f"    {name}: {was!r} then, {now!r} now\n" for name, (was, now) in refused.items())
            return (
                f"The run {run.name!r} in {run.folder} began with other settings:\n{lines}"
                f"To go on with it, set them back, or use `resume` without them. {RENAME}"
            )
        if self.edits and (self.is_strict or not self.new.accept_edits):
            purpose = "go on" if trains_further(run, self.new) else "only predict, and train nothing,"
            return (
                f"The recipe is not the one that the run {run.name!r} began with:\n{self.edits}\n"
                f"To {purpose} with the edited recipe, set accept_edits=True. {RENAME}"
            )
        return None


def other_data(run: StoredRun, now: dict[str, Any], place: Location | None) -> str | None:
    """The objection to the data at `place`, which has to be read for it: `now` is an experiment's identity."""
    then = run.read("data")
    differs = [part for part, value in then["fingerprint"].items() if now["fingerprint"].get(part) != value]
    differs += [part for part in ("task", "targets") if then["schema"][part] != now["schema"][part]]
    if not differs:
        return None
    return (
        f"{place} is not the data that the run {run.name!r} began with. What differs: "
        f"{', '.join(differs)}.\nBring back that data, or choose another `name` (or `out`) for a new run."
    )


def has_work_left(run: StoredRun, config: Config) -> bool:
    """Whether a session with these settings would train."""
    return config.epochs > 0 and (not run.has_trained() or trains_further(run, config))


def trains_further(run: StoredRun, config: Config) -> bool:
    """Whether these settings leave any fold to train."""
    return not _finished_folds(run, run.with_pinned_epochs(config))


def _finished_folds(run: StoredRun, config: Config) -> list[FoldRecord]:
    """The records of the folds that these settings train, or none if any of them is unfinished."""
    folds = trained_folds(config, run.split.folds)
    try:
        records = [FoldRecord.of(read_state(run.folder / f"fold{fold}" / "result.ckpt")) for fold in folds]
    except Damaged:  # or absent
        return []
    return records if all(record.covers(config.epochs) for record in records) else []


def open_run(config: Config, text: str | None, trusted: bool = True) -> Backup:
    """Make `config.out`, which the caller has claimed, the run with these settings and this recipe, or refuse.

    Unless the run is `trusted`, none of its own code may run.
    """
    out, stored, defaults, backup = RunFolder(config.out or ""), as_given(config), default_text(), {}
    if out.status.get("added"):
        raise UserError(f"{out.folder} holds predictions from kit.add_run, and no model.\nChoose another `name`.")
    if out.exists() and out.has_trained():
        diff, defaults = Diff(StoredRun(out.folder), config, text), out.text("recipe_defaults.py")
        objection = diff.objection()
        if not (trusted or is_default(defaults)):
            objection = f"The run {out.name!r} holds another default recipe.\nGo on in the resume notebook. {RENAME}"
        if objection:
            raise UserError(objection)
        text = diff.text
        Recipe(text, defaults)  # a recipe that cannot even load does not replace the stored one
        backup = {path: path.read_bytes() for pattern in REPLACED for path in out.folder.glob(pattern)}
        stored["lr"] = diff.run.given_lr  # a rate that kitlib chose stays one, even if it is spelled out now
        _take_changes(diff)
    elif out.exists():
        out.remove(*DERIVED)
    if out.exists():
        say(f"{status.going_on(out.name, out.status)}, in {out.folder}.")
    else:
        say(f"Starting the new run {config.name!r} in {out.folder}: no earlier session of it was found.")
        out.note(**status.NEW)
    run_id = out.run_id if out.exists() else uuid.uuid4().hex
    write_whole(out.folder / "recipe_defaults.py", defaults.encode())
    write_whole(out.folder / "recipe.py", (text or defaults).encode())
    out.remove(migrate.FOR_PREDICTION)
    out.write("settings", {"run_id": run_id, "config": stored | store_tables(config, out.folder)})
    out.note(name=config.name, run_id=run_id, carried=False)
    return backup


def _take_changes(diff: Diff) -> None:
    run = diff.run
    if "epochs" in diff.settings:
        say(f"Extending the run from {diff.old.epochs} to {diff.new.epochs} epochs.")
        run.note(finished_folds=[])
    if "metric" in diff.settings:
        say("Only the metric has changed, so the run is scored again. Its history keeps the old one.")
        run.remove(*OF_THE_METRIC, "prediction.ckpt")  # the trainer writes them anew
    if diff.edits:
        say(f"Going on with an edited recipe:\n{diff.edits}")
    if difference(run.text("recipe.py"), diff.text):
        write_whole(run.folder / f"recipe_until_session{run.status['sessions']}.py", run.text("recipe.py").encode())


def store_tables(config: Config, out: Path) -> dict[str, Any]:
    """Write DataFrames beside the settings. Returns `labels` and `external`, with an empty path for each."""

    def store(table: Any, name: str) -> str | None:
        if not hasattr(table, "to_csv"):
            return "" if table == str(out / name) else table
        write_whole(out / name, as_text(pd.DataFrame(table), "The DataFrame").to_csv(index=False).encode())
        return ""

    external = [store(table, f"external-{at}.csv") for at, table in enumerate(config.external or ())]
    return {"labels": store(config.labels, "labels.csv"), "external": external or None}
