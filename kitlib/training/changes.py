"""What keeps a run that has trained from going on under other settings or another recipe. No recipe is run here."""

import dataclasses
from typing import Any

from kitlib.base import compound
from kitlib.base.checks import Location
from kitlib.base.errors import brief
from kitlib.base.host import Host
from kitlib.config import USUAL_LR, Config, seed_of_folds
from kitlib.data.dataset import FIRST_RULES
from kitlib.handover.choosing import RENAME
from kitlib.runs.source import difference, without_methods, without_replaced
from kitlib.session.checkpoint import Damaged, read_state
from kitlib.training.experiment import Experiment
from kitlib.training.recipe import Recipe, default_text, is_default
from kitlib.training.record import FoldRecord
from kitlib.training.run import Run

# They only shape the submission. So does an edit to `table` that passes the check of the training data.
ANSWERING = ("submission", "answers", "table")


def objection(run: Run, config: Config, text: str | None, trusted: bool) -> str | None:
    """Why the run cannot go on like this. Unless it is `trusted`, a default recipe that is not kitlib's is replaced."""
    text = text or defaults_for(run, trusted)
    return (
        _to_settings(run, config) or (not trusted and _to_defaults(run, config, text)) or _to_edits(run, config, text)
    )


def defaults_for(run: Run, trusted: bool) -> str:
    stored = run.text("recipe_defaults.py")
    return stored if trusted or is_default(stored) else default_text()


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
    for index in Experiment(config, Recipe(None), Host(), run).chosen_folds:
        try:
            if not FoldRecord.of(read_state(run.folder / f"fold{index}" / "result.ckpt")).covers(config.epochs):
                return True
        except Damaged:  # or absent
            return True
    return False


def edits_training(run: Run, text: str) -> bool:
    return bool(difference(without_methods(run.recipe, ANSWERING), without_methods(text, ANSWERING)))


def regroups_batches(old: Config, new: Config) -> bool:
    return old.batch_size != new.batch_size and old.batch_size * old.accumulate == new.batch_size * new.accumulate


def other_settings(run: Run, new: Config) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that would change the result. More epochs and folds only add to it."""
    old = run.config
    names = {field.name for field in dataclasses.fields(Config) if not field.metadata["free"]}
    if regroups_batches(old, new):
        names -= {"batch_size", "accumulate"}
    if seed_of_folds(old) == seed_of_folds(new):
        names.remove("fold_seed")
    if new.epochs < old.epochs:
        names.add("epochs")
    if (old.folds, new.folds) != (1, 5):  # a single split is the first of five
        names.add("folds")
    values = {name: (getattr(old, name), getattr(new, name)) for name in sorted(names)}
    if new.lr is USUAL_LR:  # the first release stored that number for a rate that was left out
        released = old.lr == USUAL_LR and run.schema.rules == FIRST_RULES
        values["lr"] = (None if released else run.given_lr, None)
    pinned = run.read("cache-used") if run.has("cache-used") else {}
    if pinned and new.storage != "auto":
        values["storage"] = (pinned["storage"], new.storage)
    if pinned and new.cache_size:
        values["cache_size"] = (compound.size("cache_size", pinned["size"]), new.cache_size)
    return {name: (was, now) for name, (was, now) in values.items() if was != now}


def _to_settings(run: Run, config: Config) -> str | None:
    lines = [f"    {name}: {was!r} then, {now!r} now" for name, (was, now) in other_settings(run, config).items()]
    if not lines:
        return None
    return (
        f"The run {run.name!r} in {run.folder} began with other settings:\n" + "\n".join(lines) + "\n"
        f"To go on with it, set them back, or use `resume` without them. {RENAME}"
    )


def _to_defaults(run: Run, config: Config, text: str) -> str | None:
    """Another default recipe is an edit only where the user's leans on it."""
    stored, now = run.text("recipe_defaults.py"), defaults_for(run, trusted=False)
    edits = difference(without_replaced(stored, text), without_replaced(now, text))
    if not edits or ((unfinished := trains_further(run, config)) and config.accept_edits):
        return None
    accepting = "To go on with this kitlib's, set accept_edits=True. " if unfinished else ""
    return (
        f"The run {run.name!r} holds another default recipe:\n{edits}\n"
        f"To go on with that code, use the resume notebook. {accepting}{RENAME}"
    )


def _to_edits(run: Run, config: Config, text: str) -> str | None:
    if not (edits := difference(run.recipe, text)):
        return None
    refusal = f"The recipe is not the one that the run {run.name!r} began with:\n{edits}\n"
    if trains_further(run, config):
        purpose = "go on from the checkpoint"
    elif not difference(run.predicting_recipe, text):  # accepted in an earlier session
        return None
    elif run.state == "finished" and edits_training(run, text):
        return f"{refusal}That run is finished, so this recipe would train nothing. {RENAME}"
    else:
        purpose = "predict, without training again,"
    return (
        None
        if config.accept_edits
        else f"{refusal}To {purpose} with the edited recipe, set accept_edits=True. {RENAME}"
    )
