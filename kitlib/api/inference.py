"""kit.predict, kit.Predictor, kit.blend, kit.compare and kit.add_run, and the submission at the top of the output."""

import contextlib
import dataclasses
import filecmp
import functools
import math
import numbers
import os
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib import metric_names
from kitlib.api.places import absolute, chosen_run, located, open_experiment, relocated, runs_at
from kitlib.base import checks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.base.report import say, warn
from kitlib.config import Config, changed
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.inference import added, selection
from kitlib.inference.blend import FILE, Part, SavedBlend, carry_blends, fit, found_blends
from kitlib.inference.compare import comparison
from kitlib.inference.ensemble import Ensemble, Server
from kitlib.inference.member import Member, Request, lead_of
from kitlib.runs.claim import warn_if_not_kept
from kitlib.runs.quota import DiskQuota
from kitlib.runs.store import RunFolder, bring_run, carry_others, each_once, furthest, known_runs, runs_folder
from kitlib.session.clock import start_clock
from kitlib.training import hardware
from kitlib.training.recipe import has_run
from kitlib.training.run import Run

SUBMISSION = "submission.csv"
SHOWN = 6  # numbers of a tuning
NO_RUNS = "The list of runs is empty.\nName at least one, or leave `runs` out."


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
        out = _file_to_write(path)
        _ensemble(self, _request(stored=not current_host().scoring), out).submit(out)  # scoring swaps the images
        return _as_written(out)

    def __repr__(self) -> str:
        rows = [(name, f"{weight:.3f}", self.scores[name]) for name, weight in self.weights.items()]
        if self.tuning:
            rows.append(("blend, untuned", "", self._saved.untuned))
        rows.append(("blend", "", self.score))
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{'':{width}}  weight  {self.metric}"]
        lines += [f"{name:{width}}  {weight:6}  {score:.4f}" for name, weight, score in rows]
        lines.append(f"Scored on {self._saved.rows:,} validation rows, each by a blend that was fitted without it.")
        return "\n".join([*lines, *_tuning_lines(self.tuning), f"It is saved in {self.path}."])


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
    host, out = current_host(), _file_to_write(out)
    clock = None if hours is None else start_clock(host, checks.number("hours", hours, 1e-9))
    if clock and clock.left() <= 0 and not host.scoring:
        raise UserError(f"hours={hours:g} count from the kernel's start, and are over.\nRaise `hours`, or restart it.")
    request = _request(data=data, sample=sample, weights=weights, tta=tta, device=device, processes=processes)
    ensemble = _ensemble(runs, request, "The prediction" if raw else out)
    if raw:
        return ensemble.raw(out, clock)
    ensemble.submit(out, clock)
    return _as_written(out)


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
        request = Request(_as_stored, weights=weights, tta=tta, device=device)
        self._server = Server(_ensemble(runs, request, "The prediction"))

    def __call__(self, images: Sequence[Location | np.ndarray], meta: pd.DataFrame | None = None) -> pd.DataFrame:
        """A row for each image, in the columns of `run.predictions`. Its id is its path, or its place in the list.

        images: paths, or arrays in RGB. For a recipe with a `load`, the arrays that it would return.
        meta: a row for each image, with the columns that the runs' `meta` names.
        """
        if not isinstance(images, list | tuple | pd.Series) or not len(images):
            raise UserError("A predictor takes a list of paths or arrays.\nFor one image, write predictor([image]).")
        return self._server.answer(list(images), meta)


def blend(
    runs: Run | Location | Sequence[Run | Location] | None = None,
    *,
    metric: str | None = None,
    tune: bool = True,
    save: Location | None = None,
) -> Blend:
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
    members = _members_to_blend(runs)
    lead = lead_of(members)
    with hardware.flags_restored():
        fitted = fit(members, lead, metric and metric_names.known("metric", metric), tune)
    quota = DiskQuota(host, lead.run.config.output_gb)
    _carry(path, "", quota)
    at_hand = {str(run.run_id): run.status for run in [*_begun_runs(), *(member.run for member in members)]}
    known = {run_id: found["step"] for run_id, found in at_hand.items()}
    metrics = {run_id: found.get("metric") for run_id, found in at_hand.items()}
    dataclasses.replace(fitted, known=known, metrics=metrics, made=time.time()).write(path)
    result = Blend(path)
    say(repr(result))
    whose = put_best_on_top(quota) if host.output and not host.scoring else None
    if whose:
        say(whose)
    return result


def compare(runs: Run | Location | Iterable[Run | Location] | None = None) -> pd.DataFrame:
    """A row for each run, the best first: its score, how far it is from the best, and the settings that differ.

    Runs are ranked on the validation `rows` that they share. A `difference` within its `uncertainty` may be luck.

    runs: runs, their names or folders, or a folder that holds runs; None is all that are here or attached.

    Example: kit.compare(["first", "first-exp2"])
    """
    chosen = runs_at(runs, current_host())
    if not chosen:
        raise UserError(NO_RUNS)
    return comparison(chosen, _request())


def add_run(
    name: str,
    like: Run | Location | Config | None = None,
    oof: pd.DataFrame | Location | None = None,
    predictions: pd.DataFrame | Location | None = None,
) -> Run:
    """Enter predictions from anywhere as a run, so that they are compared, blended and submitted like any other.

    name: what to call the run. An added run of that name is replaced.
    like: a run with the same data, target and metric, or the `kit.Config` that names them.
    oof: its out-of-fold predictions, as a DataFrame or a CSV file: the ids, and the columns of `run.oof`.
    predictions: those for the test set, in the same form. On a hidden test set, give them again, alone.

    Example:
        kit.add_run("lgbm", like="first", oof=validated, predictions=predicted)
    """
    host = current_host()
    out = absolute(runs_folder(host) / str(Config(name=checks.text("name", name)).name))
    earlier = [run for run in known_runs(host) if run.name == name]
    if not all(run.status.get("added") for run in earlier) or (any(out.glob("*")) and not RunFolder(out).exists()):
        raise UserError(f"The name {name!r} is taken, by a run that has trained or by {out}.\nChoose another.")
    only_test = like is None and oof is None and predictions is not None and bool(earlier)
    if not only_test and (like is None or oof is None):
        raise UserError(f"The run {name!r} needs `like` and `oof`.\nOnce it is added, `predictions` may come alone.")
    quota = DiskQuota(host, Config().output_gb)
    if earlier:
        bring_run(out, name, "auto", None, quota)
    with added.replacing(out):
        if isinstance(like, Config):
            added.write_validation(out, open_experiment(changed(like, name=name, out=out), host), oof, None)
        elif like is not None:
            other = Member(chosen_run(like, host), _request())
            required = pd.Series(other.truth.ids) if other.run.config.folds and other.folds else None
            added.write_validation(out, other.experiment, oof, required)
        run = Run(out, host)
        run.note(sessions=run.status["sessions"] + 1, worked=time.time(), carried=False)
        if predictions is not None:
            added.write_test(Member(run, _request()), predictions)
    _carry(out, name, quota)
    if host.output:
        # While scoring, the other runs would have to predict first. That is left to kit.predict.
        run.note(on_top=None if host.scoring else put_best_on_top(quota, run))
    return run


def _carry(new: Path, name: str, quota: DiskQuota) -> None:
    """The next notebook will see this output alone, so what is attached must travel with what is `new`."""
    host = quota.host
    if host.output and not host.scoring:
        carry_others(new, name, quota)
        carry_blends(host)
        warn_if_not_kept(new, host)


# The submission at the top of the output


def put_best_on_top(quota: DiskQuota, present: Run | None = None) -> str | None:
    """Write what kit.predict() would to where Kaggle looks for a submission. Returns whose it is, if there is one.

    `present` is the run that this session has worked on. Other runs' models predict only while a submission is scored:
    at the end of any other session there is no time for that, and what they have stored serves.
    """
    host = quota.host
    top = Path(host.output or "") / SUBMISSION
    request = _request(stored=not host.scoring, models=host.scoring)
    blends = found_blends(host)
    for tried in [blends, {}] if blends else [{}]:
        try:
            choice = _best(request, tried, present)
            if not (
                choice and choice.ensemble.lead.run.state == "finished" and selection.submits(choice.ensemble.lead)
            ):
                _remove_if_stale(top)
                return None
            _write_on_top(choice.ensemble, top, quota, present)
            return choice.describe(top)
        except Exception as error:  # it may be a recipe's, and must not cost a session's work
            if host.scoring:
                raise
            warn(f"The best submission cannot be written to {top}: {error}\nkit.predict() writes it.")
    if present and present.state == "finished" and (present.folder / SUBMISSION).is_file():
        _copy_on_top(present.folder / SUBMISSION, top, quota)
        return f"{top} is from the run {present.name!r}, which may not be the best."
    return None


def _write_on_top(ensemble: Ensemble, top: Path, quota: DiskQuota, present: Run | None) -> None:
    run, scoring = ensemble.lead.run, quota.host.scoring
    is_present = present is not None and run.folder.resolve() == present.folder.resolve()
    asked, answered = present and present.status.get("answers"), run.status.get("answers")
    is_stale = not is_present and (scoring or (asked and answered and asked != answered))
    if (run.folder / SUBMISSION).is_file() and not (is_stale or ensemble.is_blend or ensemble.metric):
        _copy_on_top(run.folder / SUBMISSION, top, quota)
    elif present and not scoring and ensemble.lead.needs_recipe and not has_run(run.recipe):
        raise UserError(f"it needs the recipe of {run.name!r}, and training runs no code from an input.")
    else:
        with quota.checking_writes():
            ensemble.submit(top)


def _copy_on_top(own: Path, top: Path, quota: DiskQuota) -> None:
    """No other run is left out for the sake of a second copy."""
    if own.resolve() == top.resolve():
        return
    if quota.make_room(own.stat().st_size, drop_runs=False):
        write_whole(top, own.read_bytes())
    elif quota.host.keeps(own):
        shutil.move(own, top)
        say(f"The output has no room for two copies of the submission, so it is moved to {top}.")
    else:
        raise UserError(f"The output has no room for {own}.\n{quota.largest()}")


def _remove_if_stale(top: Path) -> None:
    """The copy of a run's file, such as the practice run's, must not pass for the answer. The user's own file stays."""
    originals = [path for path in top.parent.glob(f"*/*{SUBMISSION}") if status.is_run(path.parent)]
    if top.is_file() and any(filecmp.cmp(top, path, shallow=False) for path in originals):
        top.unlink()


# From what the user names to runs


def _request(**asked: Any) -> Request:
    return Request(functools.partial(_on_this_machine, relocate=not asked.get("data")), **asked)


def _on_this_machine(run: Run, relocate: bool) -> Config:
    host = current_host()
    return located(relocated(run.config, host) if relocate else run.config, host)


def _as_stored(run: Run) -> Config:
    return run.config


def _ensemble(runs: Any, request: Request, result: object) -> Ensemble:
    """Of whatever `kit.predict` takes. `result` names what is made, for saying whose it is."""
    named = _named_blend(runs)
    choice = _best(request, found_blends(current_host())) if runs is None else None
    if named:
        ensemble = _blend_ensemble(named, request)
    elif choice:
        ensemble = choice.ensemble
        _require_trained(ensemble.lead.run)
        say(choice.describe(result))
    else:  # with no run to choose, this says what is there instead
        weights = {Member(run, request): share for run, share in _shares(runs)}
        ensemble = Ensemble(weights, lead_of(list(weights)))
    for member in ensemble.weights:
        if member.run.state != "finished":
            warn(f"The run {member.name!r} is {member.run.state}, not finished. It predicts with what it has so far.")
    return ensemble


def _begun_runs() -> list[Run]:
    """The furthest copy of each run that has read its data, here or attached."""
    host = current_host()
    return [Run(run.folder, host) for run in each_once(known_runs(host)) if run.folds_with("task.json")]


def _best(request: Request, blends: dict[Path, SavedBlend], present: Run | None = None) -> selection.Choice | None:
    """None if no run has begun."""
    runs = _begun_runs()
    if present and present.folds_with("task.json"):  # it may lie outside the output
        runs.insert(0, present)
    for path, saved in blends.items():  # and so may the runs of a blend
        with contextlib.suppress(UserError):
            runs += [_run_of(part, path) for part in saved.needed()]
    members: dict[str, Member] = {}
    for run in runs:
        try:
            member = Member(run, request)
            members.setdefault(member.run_id, member)
        except UserError as error:
            warn(f"A run is passed over: {error}")
    return selection.choose(list(members.values()), blends) if members else None


def _shares(given: Any) -> list[tuple[Run, float]]:
    """From a run, a list or a dict. Runs whose weight is 0 are left out."""
    if isinstance(given, Mapping):
        for run, weight in given.items():
            if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
                name = run.name if isinstance(run, Run) else str(run)
                raise UserError(f"The weight of {name!r} is {weight!r}.\nGive each run a number of at least 0.")
        if not any(given.values()):
            raise UserError("No run has a weight above 0.\nGive at least one run a weight.")
        shares = [(run, float(weight)) for run, weight in given.items() if weight]
    elif isinstance(given, Iterable) and not isinstance(given, str):
        shares = [(run, 1.0) for run in (given["folder"] if isinstance(given, pd.DataFrame) else given)]
    else:
        shares = [(given, 1.0)]
    if not shares:
        raise UserError(NO_RUNS)
    return [(_require_trained(chosen_run(run, current_host())), share) for run, share in shares]


def _require_trained(run: Run) -> Run:
    if not run.has_trained() and not run.folds_with("*.safetensors"):
        raise UserError(f"The run in {run.folder} has not trained yet.\nResume it until a fold has finished.")
    return run


def _named_blend(runs: Any) -> Blend | None:
    if isinstance(runs, list | tuple) and len(runs) == 1:
        runs = runs[0]
    if isinstance(runs, Blend):
        return runs
    if not (isinstance(runs, str | os.PathLike) and str(runs).endswith(".json")) or Path(runs).is_dir():
        return None
    host = current_host()
    path = host.locate(Path(runs).expanduser())
    found = [path] if path.is_file() else [path for path in found_blends(host) if path.name == str(runs)]
    if not found:
        raise UserError(f"{runs} is not here or among the inputs.\nAttach the output that kit.blend saved it in.")
    return Blend(found[0])


def _blend_ensemble(blend: Blend, request: Request) -> Ensemble:
    members = {}
    for part in blend._saved.needed():
        run = _run_of(part, blend.path)
        if run.step != part.step:
            warn(f"The run {part.name!r} has changed since it was blended. Call kit.blend again.")
        members[part.run_id] = Member(run, request, part.name)
    say(f"Applying {blend._saved.describe(blend.path)}.")
    return selection.ensemble_of(blend._saved, members)


def _run_of(part: Part, path: Path) -> Run:
    """The copy that the blend in `path` was fitted on, or else the furthest."""
    host = current_host()
    folders = (path.parent / Path(part.folder).name, host.locate(Path(part.folder)))
    copies = [*(RunFolder(folder) for folder in folders if status.is_run(folder)), *known_runs(host)]
    copies = [copy for copy in copies if copy.run_id == part.run_id]
    if not copies:
        raise UserError(
            f"{path} needs the run {part.name!r}, which is not in {part.folder} or among the inputs.\n"
            "Attach the output that holds it, or blend the runs that are here."
        )
    return Run(furthest([copy for copy in copies if copy.step == part.step] or copies).folder, host)


def _members_to_blend(given: Any) -> list[Member]:
    if isinstance(given, Mapping):
        raise UserError("A blend fits its own weights.\nGive a list of runs, or pass these weights to kit.predict.")
    runs = []
    for run in runs_at(given, current_host()):
        if run.state == "finished" and run.config.folds:
            runs.append(run)
            continue
        cause = f"it is {run.state}" if run.state != "finished" else "it trained on all rows, and validated none"
        if given is not None:
            raise UserError(
                f"The run {run.name!r} cannot be blended: {cause}.\nLeave it out, or give the weights yourself, as "
                'in kit.predict({"a": 0.7, "b": 0.3}).'
            )
        say(f"The run {run.name!r} is left out of the blend: {cause}.")
    if not runs:
        raise UserError("There is no finished run to blend.\nFinish one, or name its folder in `runs`.")
    names, request = [run.name for run in runs], _request()
    members = [Member(run, request, run.name if names.count(run.name) == 1 else str(run.folder)) for run in runs]
    if given is not None:
        return members
    candidates = selection.Candidates(members)
    candidates.prefer(lambda member: not selection.is_screen(member), "only some folds")
    candidates.prefer(lambda member: not member.is_added or selection.submits(member), "no test predictions")
    if candidates.passed_over:
        say(f"Left out of the blend: {candidates.left_out()}.")
    return [member for member in members if member in candidates.members]


def _tuning_lines(tuning: dict[str, Any], of_head: str = "") -> list[str]:
    lines = []
    for name, values in tuning.items():
        if isinstance(values, dict):
            lines += _tuning_lines(values, f" of {name}")
            continue
        shown = [f"{number:.3g}" for number in np.ravel(np.hstack(values))]
        if len(shown) > SHOWN:
            shown[SHOWN:] = ["..."]
        lines.append(f"Tuned {name.replace('_', ' ')}{of_head}: {', '.join(shown)}")
    return lines


def _file_to_write(out: Location) -> Path:
    path = Path(out).expanduser()
    if path.is_dir():
        raise UserError(f"out={str(path)!r} is a folder.\nGive a file, such as submission.csv.")
    return path


def _as_written(submission: Path) -> pd.DataFrame:
    return pd.read_csv(submission, converters={0: str}, keep_default_na=False)
