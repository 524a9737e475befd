"""How some settings, a recipe and data differ from those of a run. No recipe is run here.

Refusing to go on, choosing the next experiment and `compare` all go by this.
"""

import dataclasses
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from kitlib.base import checks
from kitlib.base.checks import Location
from kitlib.base.errors import brief
from kitlib.config import Config, seed_of_folds
from kitlib.runs import migrate
from kitlib.runs.checkpoint import Damaged, read_state
from kitlib.runs.source import difference, without_methods, without_replaced
from kitlib.runs.store import RENAME
from kitlib.training.experiment import weights_identity
from kitlib.training.recipe import default_text, is_default
from kitlib.training.record import FoldRecord
from kitlib.training.run import Run
from kitlib.training.split import trained_folds

# The settings that bear on a result: all that are fixed, and those free ones that are not about paths or the machine.
FIXED = {field.name for field in dataclasses.fields(Config) if not field.metadata["free"]}
ALSO = {"epochs", "folds", "only_folds", "weights", "task", "target", "missing", "channels", "cache_size", "storage"}
# They only shape the submission. So does an edit to `table` that passes the check of the training data.
ANSWERING = ("submission", "answers", "table")


def result_settings(config: Config) -> dict[str, Any]:
    """The settings that bear on a run's result, by name."""
    names = [field.name for field in dataclasses.fields(Config)]
    return {name: getattr(config, name) for name in names if name in FIXED | ALSO}


class Change(NamedTuple):
    was: Any
    now: Any
    refused: bool  # the run cannot go on with it
    futile: bool = False  # it can, but a finished run would only report its old score for it


class Diff:
    """A run that has trained, against this session's settings and recipe. `text` is None for the default recipe.

    Unless the run is `trusted`, a default recipe in it that no kitlib has shipped is replaced by this kitlib's.
    """

    def __init__(self, run: Run, config: Config, text: str | None, trusted: bool) -> None:
        self.run, self.old, self.new = run, run.config, config
        stored = run.text("recipe_defaults.py")
        self.defaults = stored if trusted or is_default(stored) else default_text()
        self.text = text or self.defaults
        self.edits = difference(run.recipe, self.text)
        # Another default recipe is an edit only where the user's leans on it.
        self.default_edits = difference(without_replaced(stored, self.text), without_replaced(self.defaults, self.text))

    @cached_property
    def settings(self) -> dict[str, Change]:
        before, now = result_settings(self.old), result_settings(self.new)
        changes = {name: self._change(name, before[name], now[name]) for name in sorted(before)}
        return {name: change for name, change in changes.items() if change.was != change.now or change.refused}

    def _change(self, name: str, was: Any, now: Any) -> Change:
        old, new, run = self.old, self.new, self.run
        match name:
            case "epochs":
                return Change(was, now, now < was)
            case "folds":  # a single split is the first of five
                return Change(was, now, was != now and (was, now) != (1, 5))
            case "fold_seed":
                return Change(was, now, was != now and seed_of_folds(old) != seed_of_folds(new))
            case "batch_size" | "accumulate":
                return Change(was, now, was != now and not self.regroups_batches, futile=True)
            case "lr" if now is None:
                given = None if migrate.may_have_left_lr_out(was, run.schema.rules) else run.given_lr
                return Change(given, None, given is not None)
            case "storage" | "cache_size":
                return self._change_of_cache(name, was, now)
            case "channels":
                return Change(was, now, False, futile=True)
            case "weights":  # the run has a copy of its own, and `other_weights` compares what a path leads to
                return Change(was, now, False, futile=not now)
        return Change(was, now, was != now and name in FIXED)

    def _change_of_cache(self, name: str, was: Any, now: Any) -> Change:
        """What was left to kitlib may be spelled out later, as the run has pinned it."""
        if now not in (None, "auto") and self.run.has("cache-used"):
            used = self.run.read("cache-used")
            pinned = used["storage"] if name == "storage" else checks.size(name, used["size"])
            if pinned != now:
                return Change(pinned, now, True)
        return Change(was, now, False, futile=name == "cache_size")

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
        objection = self._to_defaults(accepted) or self._to_edits(accepted)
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

    def _to_defaults(self, accepted: bool) -> str | None:
        if not self.default_edits:
            return None
        unfinished = trains_further(self.run, self.new)
        if unfinished and accepted:
            return None
        accepting = "To go on with this kitlib's, set accept_edits=True. " if unfinished else ""
        return (
            f"The run {self.run.name!r} holds another default recipe:\n{self.default_edits}\n"
            f"To go on with that code, use the resume notebook. {accepting}{RENAME}"
        )

    def _to_edits(self, accepted: bool) -> str | None:
        run = self.run
        if not self.edits:
            return None
        refusal = f"The recipe is not the one that the run {run.name!r} began with:\n{self.edits}\n"
        if trains_further(run, self.new):
            purpose = "go on from the checkpoint"
        elif not difference(run.predicting_recipe, self.text):  # accepted in an earlier session
            return None
        elif run.state == "finished" and self.edits_training:
            return f"{refusal}That run is finished, so this recipe would train nothing. {RENAME}"
        else:
            purpose = "predict, without training again,"
        return None if accepted else f"{refusal}To {purpose} with the edited recipe, set accept_edits=True. {RENAME}"


def other_data(run: Run, now: dict[str, Any], place: Location | None) -> str | None:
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


def trains_further(run: Run, config: Config) -> bool:
    """Whether these settings leave any fold to train."""
    for index in trained_folds(config, run.split.folds):
        try:
            if not FoldRecord.of(read_state(run.folder / f"fold{index}" / "result.ckpt")).covers(config.epochs):
                return True
        except Damaged:  # or absent
            return True
    return False
