"""kit.predict, kit.Predictor, kit.blend and kit.compare, and the submission at the top of the output."""

import contextlib
import dataclasses
import filecmp
import functools
import math
import numbers
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib import metric_names
from kitlib.api.places import absolute, chosen_run, located, relocated, runs_at
from kitlib.base import checks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.base.report import say, warn
from kitlib.config import Config
from kitlib.data.image_table import ImageTable
from kitlib.data.tables import as_text, listed
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.inference import compare as ranking
from kitlib.inference import models
from kitlib.inference.blend import FILE, BlendedRun, SavedBlend, carry_blends, fit, found_blends
from kitlib.inference.ensemble import Ensemble
from kitlib.inference.member import Member, Request, lead_of, members_of
from kitlib.loading.source import Files
from kitlib.runs.quota import DiskQuota
from kitlib.runs.store import RunFolder, carry_others, each_once, furthest, known_runs, runs_folder
from kitlib.session.clock import start_clock
from kitlib.training import hardware
from kitlib.training.recipe import has_run
from kitlib.training.run import Run

SUBMISSION = "submission.csv"


class Blend:
    """Runs with their weights and tuned decisions, as `kit.blend` fits them.

    weights: each run's share, by its name. They sum to 1.
    score: the metric, on rows that the weights and the tuning were not fitted on.
    scores: each run's own score on the same rows, by its name.
    metric: the name of what was scored.
    tuning: the thresholds, cut points or least areas; empty where the metric needs none.
    path: the file that holds the blend.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._saved = path, SavedBlend.read(path)
        self.weights = {part.name: part.weight for part in self._saved.runs}
        self.scores = {part.name: part.score for part in self._saved.runs}
        self.score, self.metric, self.tuning = self._saved.score, self._saved.metric, self._saved.tuning

    def write(self, path: Location = SUBMISSION) -> pd.DataFrame:
        """Write the blend's submission, from the test predictions that its runs have kept, and return it.

        A run that has none for this test data predicts it first.

        path: the file to write.

        Example:
            kit.blend(["a", "b"]).write("submission.csv")
        """
        return _submit(_ensemble(self, request_for(stored=not current_host().scoring), path), path)

    def __repr__(self) -> str:
        table = pd.DataFrame({"weight": self.weights, self.metric: self.scores})
        score = f"The blend's {self.metric} is {self.score:.4f} on {self._saved.rows:,} validation rows."
        return f"{table.round(4).to_string()}\n{score} It is saved in {self.path}."


Runs = Run | Location | Sequence[Run | Location] | Mapping[Run | Location, float] | Blend | None


def predict(
    runs: Runs = None,
    data: Location | None = None,
    out: Location = SUBMISSION,
    sample: Location | None = None,
    *,
    weights: str = "best",
    tta: int | None = None,
    device: str = "auto",
    processes: int | None = None,
    hours: float | None = None,
    raw: bool = False,
) -> pd.DataFrame:
    """Predict the test images with the folds of one run, of several or of a blend, write `out`, and return it.

    runs: a run, its name or its folder; a list, for the plain mean; a dict that gives each a weight; or a blend or its
        file. None takes the best finished run that is here or attached, or the saved blend if it scores better.
    data: the test images. None takes those beside the training data.
    out: the file to write.
    sample: the sample submission. None takes the one beside the data.
    weights: "best" for the weights that the run's score came from, or "last" for those of its last epoch.
    tta: the views of each image that are averaged, from 1 to 8. None does as the run did.
    device: "auto", "cpu", "cuda" or "xla".
    processes: how many devices predict. None is every GPU.
    hours: the time limit, from the kernel's start. Views, folds and runs are dropped if not all of them fit.
    raw: return the probabilities or values, in the columns of `run.predictions`, in place of writing a submission.

    Example:
        kit.predict({"large": 0.7, "small": 0.3}, out="submission.csv", hours=9)
    """
    clock = None if hours is None else start_clock(current_host(), checks.number("hours", hours, 1e-9))
    if clock and clock.left() <= 0 and not current_host().scoring:
        raise UserError(f"hours={hours:g} count from the kernel's start, and are over.\nRaise `hours`, or restart it.")
    request = request_for(data=data, sample=sample, weights=weights, tta=tta, device=device, processes=processes)
    ensemble = _ensemble(runs, request, "The prediction" if raw else out)
    if not raw:
        return _submit(ensemble, out, clock)
    with contextlib.ExitStack() as stack:
        return ensemble.table(ensemble.chunks(clock, stack), ensemble.groups.ids, ensemble.groups.of_id)


def _submit(ensemble: Ensemble, out: Location, clock: Any = None) -> pd.DataFrame:
    ensemble.submit(absolute(out), clock)
    return pd.read_csv(absolute(out), converters={0: str}, keep_default_na=False)


class _Given(Files):
    """Paths and arrays. With `loads`, the arrays stand for what a recipe's `load` returns."""

    def __init__(self, images: Sequence[Any], loads: bool) -> None:
        allowed = np.ndarray if loads else np.ndarray | str | os.PathLike
        if not (isinstance(images, list | tuple) and images and all(isinstance(image, allowed) for image in images)):
            wanted = "the arrays that the recipe's `load` would return" if loads else "paths or NumPy arrays"
            raise UserError(f"A predictor takes a list of {wanted}.\nFor one image, write predictor([image]).")
        self.arrays = {at: image for at, image in enumerate(images) if isinstance(image, np.ndarray)}
        super().__init__([str(at) if at in self.arrays else image for at, image in enumerate(images)])
        self.loads = loads

    def fetch(self, index: int) -> Any:
        return self.arrays[index] if index in self.arrays else super().fetch(index)

    def load(self, index: int) -> np.ndarray | None:
        return self.arrays[index] if self.loads else None

    def fingerprint(self) -> str:
        return ""


class Predictor:
    """Models that are loaded once and then answer a few images at a time, as an inference server needs.

    runs: as for `kit.predict`. None takes what that would.
    weights: "best" for the weights that the run's score came from, or "last" for those of its last epoch.
    tta: the views of each image that are averaged, from 1 to 8. None does as the run did.
    device: "auto", "cpu", "cuda" or "xla".

    Example:
        predictor = kit.Predictor(["large", "small"])
        probabilities = predictor(["test/a.jpg", "test/b.jpg"])
    """

    def __init__(self, runs: Runs = None, *, weights: str = "best", tta: int | None = None, device: str = "auto"):
        # It is given its images, so the runs' data need not be attached.
        request = dataclasses.replace(
            request_for(weights=weights, tta=tta, device=device), locate=lambda run: run.config
        )
        self._ensemble = _ensemble(runs, request, "The prediction")
        with hardware.flags_restored():
            self._models = dict(enumerate(member.models() for member in self._ensemble.members))
        self._loads = [run.recipe.reader(run.config).defines("load") for run in self._models.values()]

    def __call__(self, images: Sequence[Location | np.ndarray], meta: pd.DataFrame | None = None) -> pd.DataFrame:
        """A row for each image, in the columns of `run.predictions`. Its id is its path, or its place in the list.

        images: paths, or arrays in RGB. For a recipe with a `load`, the arrays that it would return.
        meta: a row for each image, with the columns that the runs' `meta` names.
        """
        for run, loads in zip(self._models.values(), self._loads, strict=True):
            source, schema = _Given(images, loads), run.task.schema
            if run.config.meta and (meta is None or len(meta) != len(images)):
                raise UserError(f"The run {run.name!r} also reads {listed(run.config.meta)}.\nGive `meta`, a row each.")
            table = pd.DataFrame({schema.id: source.paths})
            run.use(ImageTable(table if meta is None else as_text(meta, "meta").assign(**table), source, schema))
        rows = np.arange(len(images))
        workers = 0 if len(images) == 1 else run.config.workers
        (result,) = models.predict_spans(self._models, models.spans_of(rows, len(rows)), workers)
        if result.unreadable:
            raise UserError(f"{min(result.unreadable)}\nGive a sound image file, or its pixels as an array.")
        return self._ensemble.table([self._ensemble.mean(result)], source.paths, rows)


def blend(runs: Runs = None, *, metric: str | None = None, tune: bool = True, save: Location | None = None) -> Blend:
    """Fit the weights of several runs on their validation rows, tune what the metric needs, and save the result.

    A blend that does not beat its best run becomes that run.

    runs: runs, their names or their folders, or rows of `kit.compare`. None takes all finished ones for the sample's
        target, here or attached. One alone is only tuned.
    metric: a built-in metric's name, such as "kappa". None is that of the runs.
    tune: whether to tune thresholds for F scores, cut points for kappa, and the threshold and least area of masks.
    save: the file for the blend, whose name ends in blend.json. None is blend.json in runs/, or in Kaggle's output.

    Example:
        blend = kit.blend(["resnet", "convnext", "vit"])
        blend.write("submission.csv")
    """
    host = current_host()
    path = absolute(save or runs_folder(host) / FILE)
    if not path.name.endswith(FILE):
        raise UserError(f"save={str(save)!r} would not be found again.\nLet its name end in {FILE}, as in wide.{FILE}.")
    named, request = runs_at(runs, host), request_for()
    members = [Member(run, request) for run in named if run.state == "finished" and run.score is not None]
    if isinstance(runs, Mapping) or not members or (runs is not None and len(members) < len(named)):
        raise UserError(
            "A blend fits its own weights, and needs finished runs that have a score.\n"
            'Give a list of such runs, or weights of your own, as in kit.predict({"a": 0.7, "b": 0.3}).'
        )
    if runs is None:
        chosen = ranking.prefer(ranking.candidates(members), lambda member: not ranking.is_screen(member))
        members = [member for member in members if member in ranking.prefer(chosen, ranking.submits)]
    with hardware.flags_restored():
        fitted = fit(members, metric and metric_names.known("metric", metric), tune)
    quota = DiskQuota(host, members[0].run.config.output_gb)
    carry_inputs(path, "", quota)
    known = {str(run.run_id): run.status.get("metric") for run in [*each_once(known_runs(host)), *named]}
    dataclasses.replace(fitted, known=known, made=time.time()).write(path)
    say(repr(Blend(path)))
    if host.output and not host.scoring:
        say(put_best_on_top(quota) or "There is no submission.")
    return Blend(path)


def compare(runs: Runs = None) -> pd.DataFrame:
    """A row for each run, the best first: its score, how far it is from the best, and the settings that differ.

    Runs are ranked on the validation `rows` that they share. A `difference` within its `uncertainty` may be luck.

    runs: runs, their names or folders, or a folder that holds runs; None is all that are here or attached.

    Example: kit.compare(["first", "first-exp2"])
    """
    chosen = runs_at(runs, current_host())
    if not chosen:
        raise UserError("The list of runs is empty.\nName at least one, or leave `runs` out.")
    return ranking.comparison(chosen, request_for())


def carry_inputs(new: Path, name: str, quota: DiskQuota) -> None:
    """The next notebook will see this output alone, so what is attached must travel with what is `new`."""
    if quota.host.output and not quota.host.scoring:
        carry_others(new, name, quota)
        carry_blends(quota.host)


def put_best_on_top(quota: DiskQuota, present: Run | None = None) -> str | None:
    """Write what kit.predict() would to where Kaggle looks for a submission. Returns whose it is, if there is one.

    `present` is the run that this session has worked on. Other runs' models predict only while a submission is scored:
    at the end of any other session there is no time for that, and what they have stored serves.
    """
    host = quota.host
    top = Path(host.output or "") / SUBMISSION
    try:
        ensemble, whose = _best(request_for(stored=not host.scoring, models=host.scoring), present) or (None, "")
        if ensemble and ensemble.lead.run.state == "finished" and ranking.submits(ensemble.lead):
            with quota.checking_writes():
                _write_on_top(ensemble, top, present, quota)
            return f"{top} is from {whose}."
    except Exception as error:  # it may be a recipe's, and must not cost a session's work
        if host.scoring:
            raise
        warn(f"The best submission cannot be written to {top}: {error}\nkit.predict() writes it.")
    # The copy of a run's file, such as the practice run's, must not pass for the answer. The user's own file stays.
    originals = [path for path in top.parent.glob(f"*/*{SUBMISSION}") if status.is_run(path.parent)]
    if top.is_file() and any(filecmp.cmp(top, path, shallow=False) for path in originals):
        top.unlink()
    return None


def _write_on_top(ensemble: Ensemble, top: Path, present: Run | None, quota: DiskQuota) -> None:
    run, scoring = ensemble.lead.run, current_host().scoring
    is_present = present is not None and run.run_id == present.run_id
    asked, answered = present and present.status.get("answers"), run.status.get("answers")
    is_stale = not is_present and (scoring or (asked and answered and asked != answered))
    own = run.folder / SUBMISSION
    if own.is_file() and not (is_stale or ensemble.metric):  # a blend has a metric
        if quota.make_room(own.stat().st_size, drop_runs=False) or not quota.host.keeps(own):
            write_whole(top, own.read_bytes())
        else:  # there is room for only one copy, and this is the one that Kaggle takes
            own.replace(top)
    elif present and not scoring and ensemble.lead.needs_recipe and not has_run(run.recipe):
        raise UserError(f"it needs the recipe of {run.name!r}, and training runs no code from an input.")
    else:
        ensemble.submit(top)


def request_for(**asked: Any) -> Request:
    checks.choice("weights", asked.get("weights", "best"), ("best", "last"))
    return Request(functools.partial(_on_this_machine, relocate=not asked.get("data")), **asked)


def _on_this_machine(run: Run, relocate: bool) -> Config:
    return located(relocated(run.config, current_host()) if relocate else run.config, current_host())


def _ensemble(runs: Any, request: Request, result: object) -> Ensemble:
    """Of whatever `kit.predict` takes. `result` names what is made, for saying whose it is."""
    host = current_host()
    only = runs[0] if isinstance(runs, list | tuple) and len(runs) == 1 else runs
    choice = _best(request) if runs is None else None
    if isinstance(only, Blend) or str(only).endswith(".json"):
        path = only.path if isinstance(only, Blend) else host.locate(Path(only).expanduser())
        path = path if path.is_file() else next((one for one in found_blends(host) if one.name == str(only)), path)
        saved = SavedBlend.read(path)
        members = {part.run_id: Member(_run_of(part, path), request) for part in saved.needed()}
        choice = saved.ensemble(members), saved.describe(path)
    if choice:
        say(f"{result} is from {choice[1]}.")
        return choice[0]
    if not isinstance(runs, Mapping):  # with no run to choose, this says what is there instead
        runs = dict.fromkeys(runs_at(runs, host), 1.0)
    are_numbers = all(isinstance(one, numbers.Real) and 0 <= float(one) < math.inf for one in runs.values())
    if not (are_numbers and any(runs.values())):
        raise UserError(f"The runs' weights are {list(runs.values())}.\nName some runs, with weights of at least 0.")
    weights = {Member(chosen_run(run, host), request): float(weight) for run, weight in runs.items() if weight}
    return Ensemble(weights, lead_of(list(weights)))


def _best(request: Request, present: Run | None = None) -> tuple[Ensemble, str] | None:
    """None if no run has begun."""
    host = current_host()
    blends = found_blends(host)
    # The present run may lie outside the output, and so may those of a blend.
    runs = [*filter(None, [present]), *(Run(run.folder, host) for run in each_once(known_runs(host)))]
    for path, saved in blends.items():
        with contextlib.suppress(UserError):
            runs += [_run_of(part, path) for part in saved.needed()]
    members = {member.run_id: member for member in reversed(members_of(runs, request))}
    return ranking.choose(list(members.values()), blends) if members else None


def _run_of(part: BlendedRun, path: Path) -> Run:
    """The copy that the blend in `path` was fitted on."""
    host = current_host()
    folders = (path.parent / Path(part.folder).name, host.locate(Path(part.folder)))
    copies = [*(RunFolder(folder) for folder in folders if status.is_run(folder)), *known_runs(host)]
    copies = [copy for copy in copies if (copy.run_id, copy.step) == (part.run_id, part.step)]
    if not copies:
        raise UserError(
            f"{path} needs the run {part.name!r}, which has changed, or is not in {part.folder} or among the inputs.\n"
            "Attach the output that holds it, or call kit.blend again."
        )
    return Run(furthest(copies).folder, host)
