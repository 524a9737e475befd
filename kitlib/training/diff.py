"""How a session's settings, recipe and data differ from a run's, and storing them where the run can go on with them.

Refusing to go on, choosing the next experiment and `compare` all go by this one diff.
"""

import dataclasses
import uuid
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from kitlib.base import checks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.base.files import write_json, write_whole
from kitlib.base.report import say, warn
from kitlib.config import Config, as_given, seed_of_folds
from kitlib.data.label_sets import MOST_DENSE
from kitlib.data.tables import as_text
from kitlib.host import status
from kitlib.runs import migrate
from kitlib.runs.checkpoint import Damaged, read_state
from kitlib.runs.source import difference, without_methods, without_replaced
from kitlib.runs.store import DERIVED, RENAME, RunFolder
from kitlib.tasks.kinds import MANY_CLASSES
from kitlib.training.experiment import weights_identity
from kitlib.training.recipe import Recipe, default_text, is_default
from kitlib.training.record import FoldRecord
from kitlib.training.split import trained_folds
from kitlib.training.stored import FOR_PREDICTION, StoredRun

# The settings that bear on a result: all that are fixed, and those free ones that are not about paths or the machine.
FIXED = {field.name for field in dataclasses.fields(Config) if not field.metadata["free"]}
ALSO = {"epochs", "folds", "only_folds", "weights", "task", "target", "missing", "channels", "cache_size", "storage"}
# These methods only shape the submission. So does an edit to `table` that passes the check of the training data.
ANSWERING = ("submission", "answers", "table")
REPLACED = ("settings.json", "labels.csv", "external-*.csv", "recipe.py", "recipe_defaults.py", FOR_PREDICTION)
NAMING_THE_METRIC = ("fold*/task.json", "oof.ckpt")

Backup = dict[Path, bytes]  # files as they were, to be put back by a session that gets nowhere


def result_settings(config: Config) -> dict[str, Any]:
    """The settings that bear on a run's result, by name."""
    return {name: value for name, value in as_given(config).items() if name in FIXED | ALSO}


class Change(NamedTuple):
    was: Any
    now: Any
    refused: bool  # the run cannot go on with it
    futile: bool = False  # it can, but a finished run would only report its old score for it


class Diff:
    """A run that has trained, against this session's settings and recipe. No recipe is run.

    `text` is None for the default recipe. Unless the run is `trusted`, a default recipe in it that no kitlib has
    shipped is replaced by this kitlib's.

    A notebook that sweeps asks for the same run again in every session, so `in_sweep` a run is never given more epochs,
    and one that has gone on to five folds still is the single split that it began as.
    """

    def __init__(self, run: StoredRun, config: Config, text: str | None, trusted: bool, in_sweep: bool = False) -> None:
        self.run, self.in_sweep = run, in_sweep
        self.old, self.new = run.config, run.with_pinned_epochs(config)
        stored = run.text("recipe_defaults.py")
        self.defaults = stored if trusted or is_default(stored) else default_text()
        self.text = text or self.defaults
        self.edits = difference(run.recipe, self.text)
        # Another default recipe is an edit only where the user's leans on it.
        self.default_edits = difference(without_replaced(stored, self.text), without_replaced(self.defaults, self.text))

    @cached_property
    def settings(self) -> dict[str, Change]:
        """Those that differ."""
        before, now = result_settings(self.old), result_settings(self.new)
        changes = {name: self._change(name, before[name], now[name]) for name in sorted(before)}
        return {name: change for name, change in changes.items() if change.was != change.now}

    def _change(self, name: str, was: Any, now: Any) -> Change:
        """Whether the run can go on with this setting, should it differ."""
        match name:
            case "epochs":
                return Change(was, now, now < was or self.in_sweep)
            case "budget_hours":  # without it, `epochs` counts again
                return Change(was, now, now is not None)
            case "folds":  # a single split is the first of five
                return Change(was, now, (was, now) != (1, 5) and not (self.in_sweep and (was, now) == (5, 1)))
            case "fold_seed":
                return Change(was, now, seed_of_folds(self.old) != seed_of_folds(self.new))
            case "batch_size" | "accumulate":
                return Change(was, now, not self.regroups_batches, futile=True)
            case "lr" if now is None:  # leaving it out fits a run that chose its own
                return Change(migrate.given_lr(self.run.given_lr, self.run.schema.photographs), None, True)
            case "metric":
                return Change(was, now, was != now and not self._can_be_scored_again())
            case "storage" | "cache_size":
                return self._change_of_cache(name, was, now)
            case "channels":
                return Change(was, now, False, futile=True)
            case "weights":  # the run has a copy of its own, and `other_weights` compares what a path leads to
                return Change(was, now, False, futile=not now)
        return Change(was, now, name in FIXED)

    def _change_of_cache(self, name: str, was: Any, now: Any) -> Change:
        """What was left to kitlib may be spelled out later, as the run has pinned it."""
        if now not in (None, "auto") and self.run.has("cache-used"):
            used = self.run.read("cache-used")
            pinned = used["storage"] if name == "storage" else checks.size(name, used["size"])
            if pinned != now:
                return Change(pinned, now, True)
        return Change(was, now, False, futile=name == "cache_size")

    def _can_be_scored_again(self) -> bool:
        """From the stored validation: if that is over, holds whole predictions, and the metric chose no epoch."""
        run, classes = self.run, len(self.run.schema.classes)
        if run.schema.kind.masks or classes > MANY_CLASSES or classes * len(run.split.folds) > MOST_DENSE:
            return False
        records = _finished_folds(run, self.old)
        return records is not None and not any(record.picks for record in records) and not self.trains_further

    @cached_property
    def trains_further(self) -> bool:
        return trains_further(self.run, self.new)

    @property
    def regroups_batches(self) -> bool:
        old, new = self.old, self.new
        return old.batch_size != new.batch_size and old.batch_size * old.accumulate == new.batch_size * new.accumulate

    @cached_property
    def other_weights(self) -> bool:
        """Weights that are no longer attached pass, since the run has its copy."""
        given, began_with = self.new.weights, self.run.read("data")["start"]
        if not given or (began_with and not Path(given).exists()):
            return False
        return weights_identity(given) != began_with

    @cached_property
    def edits_training(self) -> bool:
        before, now = (without_methods(text, ANSWERING) for text in (self.run.recipe, self.text))
        return bool(difference(before, now))

    def objection(self, as_experiment: bool = False) -> str | None:
        """Why the run cannot go on like this. `as_experiment`, a finished one must also be the result asked for."""
        run, strict = self.run, as_experiment and self.run.state == "finished"
        changes = self._barring(strict)
        if changes:
            lines = "".join(f"    {name}: {was!r} then, {now!r} now\n" for name, (was, now, *_) in changes.items())
            return (
                f"The run {run.name!r} in {run.folder} began with other settings:\n{lines}"
                f"To go on with it, set them back, or use `resume` without them. {RENAME}"
            )
        accepted = self.new.accept_edits and not (strict and self.edits_training)
        objection = self._objection_to_defaults(accepted) or self._objection_to_edits(accepted)
        if not objection and self.other_weights:
            return (
                f"weights={self.new.weights!r} are not what the run {run.name!r} began with.\n"
                f"To go on with it, set that back. {RENAME}"
            )
        return objection

    def contrast(self) -> str:
        """In a few words, what a finished run has that this session has not."""
        words = [f"{name}={change.was!r}" for name, change in self._barring(strict=True).items()]
        if self.edits:
            words.append("another recipe")
        if self.other_weights:
            words.append("other starting weights")
        return ", ".join(words) or "other data, or another default recipe"

    def _barring(self, strict: bool) -> dict[str, Change]:
        return {name: change for name, change in self.settings.items() if change.refused or (strict and change.futile)}

    def _objection_to_defaults(self, accepted: bool) -> str | None:
        if not self.default_edits or (accepted and self.trains_further):
            return None
        accepting = "To go on with this kitlib's, set accept_edits=True. " if self.trains_further else ""
        return (
            f"The run {self.run.name!r} holds another default recipe:\n{self.default_edits}\n"
            f"To go on with that code, use the resume notebook. {accepting}{RENAME}"
        )

    def _objection_to_edits(self, accepted: bool) -> str | None:
        if not self.edits:
            return None
        refusal = f"The recipe is not the one that the run {self.run.name!r} began with:\n{self.edits}\n"
        if self.trains_further:
            purpose = "go on from the checkpoint"
        elif not difference(self.run.predicting_recipe, self.text):  # accepted in an earlier session
            return None
        elif self.run.state == "finished" and self.edits_training:
            return f"{refusal}That run is finished, so this recipe would train nothing. {RENAME}"
        else:
            purpose = "predict, without training again,"
        return None if accepted else f"{refusal}To {purpose} with the edited recipe, set accept_edits=True. {RENAME}"


def other_data(run: StoredRun, now: dict[str, Any], place: Location | None) -> str | None:
    """The objection to the data at `place`, which has to be read for it: `now` is an experiment's identity."""
    then = run.read("data")
    differs = [part for part, value in then["fingerprint"].items() if now["fingerprint"].get(part) != value]
    for part in ("task", "targets"):
        if then["schema"][part] != now["schema"][part]:
            differs.append(f"{part} ({brief(then['schema'][part])} then, {brief(now['schema'][part])} now)")
    if not differs:
        return None
    return (
        f"{place} is not the data that the run {run.name!r} began with. What differs: "
        f"{', '.join(differs)}.\nBring back that data, or choose another `name` (or `out`) for a new run."
    )


def trains_further(run: StoredRun, config: Config) -> bool:
    """Whether these settings leave any fold to train."""
    return _finished_folds(run, run.with_pinned_epochs(config)) is None


def _finished_folds(run: StoredRun, config: Config) -> list[FoldRecord] | None:
    """The records of the folds that these settings train, or None if any of them is unfinished."""
    folds = trained_folds(config, run.split.folds)
    try:
        records = [FoldRecord.of(read_state(run.folder / f"fold{fold}" / "result.ckpt")) for fold in folds]
    except Damaged:  # or absent
        return None
    return records if all(record.covers(config.epochs) for record in records) else None


def open_run(config: Config, text: str | None, trusted: bool = True) -> Backup:
    """Make `config.out`, which the caller has claimed, the run with these settings and this recipe, or refuse."""
    out, diff = RunFolder(config.out or ""), None
    out.require_trainable()
    if out.exists() and out.has_trained():
        diff = Diff(StoredRun(out.folder), config, text, trusted)
        objection = diff.objection()
        if objection:
            raise UserError(objection)
    if out.exists():
        say(f"{status.going_on(out.name, out.status)}, in {out.folder}.")
    else:
        say(f"Starting the new run {config.name!r} in {out.folder}: no earlier session of it was found.")
        write_json(out.status_file, status.NEW, status.VERSION)
    defaults = diff.defaults if diff else default_text()
    text, backup = text or defaults, {}
    Recipe(text, defaults)  # a recipe that cannot even load does not replace the stored one
    stored = as_given(config)
    if diff:
        backup = _backup(out, REPLACED)
        _take_settings(diff, backup)
        text = _take_edits(diff, backup)
        stored["lr"] = diff.run.given_lr  # a rate that kitlib chose stays one, even if it is spelled out now
    elif out.exists():
        out.remove(*DERIVED)
    stored |= store_tables(config, out.folder)
    run_id = out.run_id if out.exists() else uuid.uuid4().hex
    write_whole(out.folder / "recipe_defaults.py", defaults.encode())
    write_whole(out.folder / "recipe.py", text.encode())
    out.write("settings", {"run_id": run_id, "config": stored})
    out.note(name=config.name, run_id=run_id, carried=False)
    return backup


def _backup(run: RunFolder, patterns: tuple[str, ...]) -> Backup:
    return {path: path.read_bytes() for pattern in patterns for path in run.folder.glob(pattern)}


def _take_settings(diff: Diff, backup: Backup) -> None:
    run = diff.run
    if diff.regroups_batches:
        warn("batch_size and accumulate have changed. Each step has the same images, but BatchNorm sees other batches.")
    if diff.new.epochs > diff.old.epochs:
        say(f"Extending the run from {diff.old.epochs} to {diff.new.epochs} epochs.")
        run.note(finished_folds=[])
    if "metric" in diff.settings:
        say("Only the metric has changed, so the run is scored again and not trained again.")
        backup |= _backup(run, NAMING_THE_METRIC)
        run.remove(*NAMING_THE_METRIC, "prediction.ckpt")  # the trainer writes them anew
        run.note(history_metric=run.status.get("history_metric") or run.status.get("metric"))


def _take_edits(diff: Diff, backup: Backup) -> str:
    """Returns the text for recipe.py, which only a recipe that trains may replace."""
    run, aside = diff.run, diff.run.folder / FOR_PREDICTION
    if diff.text != run.predicting_recipe:
        run.remove("prediction.ckpt")  # a paused prediction starts over
    if diff.edits and not diff.trains_further:
        say(f"Nothing is left to train, so the edited recipe only predicts:\n{diff.edits}")
        backup.setdefault(aside, b"")  # an empty one counts as none
        write_whole(aside, diff.text.encode())
        return run.recipe
    if diff.edits:
        say(f"Going on with an edited recipe:\n{diff.edits}")
        write_whole(run.folder / f"recipe_until_session{run.status['sessions']}.py", run.recipe.encode())
    aside.unlink(missing_ok=True)
    return diff.text


def store_tables(config: Config, out: Path) -> dict[str, Any]:
    """Write DataFrames beside the settings. Returns `labels` and `external`, with an empty path for each."""

    def store(table: Any, name: str, described: str) -> str | None:
        if not hasattr(table, "to_csv"):
            return "" if table == str(out / name) else table
        write_whole(out / name, as_text(pd.DataFrame(table), described).to_csv(index=False).encode())
        return ""

    external = enumerate(config.external or ())
    return {
        "labels": store(config.labels, "labels.csv", "The DataFrame"),
        "external": [store(table, f"external-{at}.csv", "The external DataFrame") for at, table in external] or None,
    }
