"""kit.predict, kit.blend and kit.compare, and the submission at the top of the output."""

import contextlib
import filecmp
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
from kitlib.api.places import absolute, chosen_run, located, relocated, runs_at
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.base.report import say, warn
from kitlib.config import Config
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.host.local import Host
from kitlib.inference import blend_file, selection
from kitlib.inference.blend import fit
from kitlib.inference.blend_file import FILE, Part, SavedBlend
from kitlib.inference.compare import comparison
from kitlib.inference.member import Ensemble, Member, Request, lead_of
from kitlib.runs.claim import warn_if_not_kept
from kitlib.runs.handover import carry_others
from kitlib.runs.quota import DiskQuota
from kitlib.runs.store import RunFolder, furthest, known_runs, runs_folder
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
        host, out = current_host(), _file_to_write(path)
        request = _request(host, stored=not host.scoring)  # scoring swaps the images
        _blend_ensemble(self, request).submit(out)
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


def predict(
    runs: Run | Location | Sequence[Run | Location] | Mapping[Run | Location, float] | Blend | None = None,
    data: Location | None = None,
    out: Location = SUBMISSION,
    sample: Location | None = None,
    *,
    weights: str = "best",
    tta: int | None = None,
    device: str = "auto",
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

    Example:
        kit.predict({"large": 0.7, "small": 0.3}, out="submission.csv")
    """
    host, out = current_host(), _file_to_write(out)
    request = _request(host, data=data, sample=sample, weights=weights, tta=tta, device=device)
    named_blend = _named_blend(runs, host)
    choice = _best(request) if runs is None else None
    if named_blend:
        ensemble = _blend_ensemble(named_blend, request)
    elif choice:
        ensemble = choice.ensemble
        _require_trained(ensemble.lead.run)
        say(choice.describe(out))
    else:  # with no run to choose, this says what is there instead
        ensemble = _given_ensemble(runs, request)
    for member in ensemble.weights:
        if member.run.state != "finished":
            warn(f"The run {member.name!r} is {member.run.state}, not finished. It predicts with what it has so far.")
    ensemble.submit(out)
    return _as_written(out)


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
    members = _members_to_blend(runs, _request(host))
    lead = lead_of(members)
    with hardware.flags_restored():
        fitted = fit(members, lead, metric and metric_names.known("metric", metric), tune)
    account = DiskQuota(host, lead.run.config.output_gb)
    if host.output:  # the inference notebook will see this output alone
        if not host.scoring:
            carry_others(path, "", account)
        warn_if_not_kept(path, host)
        blend_file.carry(host)
    parts = [
        Part(member.name, str(absolute(member.run.folder)), member.run_id, member.run.status["step"], weight, score)
        for member, weight, score in zip(members, fitted.weights, fitted.scores, strict=True)
    ]
    SavedBlend(
        runs=parts,
        lead=members.index(lead),
        metric=fitted.task.metric_name,
        built_in_metric=fitted.task.fitted["metric"],
        score=fitted.score,
        untuned=fitted.untuned,
        rows=fitted.rows,
        tuning=fitted.tuning,
        known={run.read("settings")["run_id"]: run.status["step"] for run in _begun_runs(host)},
        made=time.time(),
    ).write(path)
    result = Blend(path)
    say(repr(result))
    if host.output and not host.scoring:
        whose = put_best_on_top(account)
        if whose:
            say(whose)
    return result


def compare(runs: Run | Location | Iterable[Run | Location] | None = None) -> pd.DataFrame:
    """A row for each run, the best first: its score, and the settings and the parts of the recipe that differ.

    Where scores are of other metrics, data or folds, a warning and the column `note` say so. No recipe is run.

    runs: runs, their names or folders, or a folder that holds runs; None is all that are here or attached.

    Example: kit.compare(["first", "first-exp2"])
    """
    chosen = runs_at(runs, current_host())
    if not chosen:
        raise UserError(NO_RUNS)
    return comparison(chosen)


def put_best_on_top(account: DiskQuota, present: Run | None = None) -> str | None:
    """Write what kit.predict() would to where Kaggle looks for a submission. Returns whose it is, if there is one.

    `present` is the run that this session has worked on. Other runs' models predict only while a submission is scored:
    at the end of any other session there is no time for that, and what they have stored serves.
    """
    host = account.host
    top = Path(host.output or "") / SUBMISSION
    request = _request(host) if host.scoring else _request(host, stored=True, before_models=_refuse_models)
    for with_blends in True, False:
        try:
            choice = _best(request, present, with_blends)
            lead = choice and choice.ensemble.lead
            if not (choice and lead and lead.run.state == "finished" and selection.submits(lead)):
                _remove_if_stale(top)
                return None
            _write_on_top(choice.ensemble, top, account, present)
            return choice.describe(top)
        except Exception as error:  # it may be a recipe's, and must not cost a session's work
            if host.scoring:
                raise
            warn(f"The best submission cannot be written to {top}: {error}\nkit.predict() writes it.")
            if not blend_file.found(host, top.parent):
                break
    if present and present.state == "finished" and (present.folder / SUBMISSION).is_file():
        _copy_on_top(present.folder / SUBMISSION, top, account)
        return f"{top} is from the run {present.name!r}, which may not be the best."
    return None


def _write_on_top(ensemble: Ensemble, top: Path, account: DiskQuota, present: Run | None) -> None:
    run = ensemble.lead.run
    if present and run.folder.resolve() == present.folder.resolve():
        is_current = True
    else:
        asked, answered = present and present.status.get("answers"), run.status.get("answers")
        is_current = not account.host.scoring and not (asked and answered and asked != answered)
    is_own_file = not (ensemble.is_blend or ensemble.metric) and (run.folder / SUBMISSION).is_file()
    if is_own_file and is_current:
        _copy_on_top(run.folder / SUBMISSION, top, account)
        return
    if present and not account.host.scoring and ensemble.lead.needs_recipe and not has_run(run.predicting_recipe):
        raise UserError(f"it needs the recipe of {run.name!r}, and training runs no code from an input.")
    with account.checking_writes():
        ensemble.submit(top)


def _copy_on_top(own: Path, top: Path, account: DiskQuota) -> None:
    """No other run is left out for the sake of a second copy."""
    if own.resolve() == top.resolve():
        return
    if account.make_room(own.stat().st_size, drop_runs=False):
        write_whole(top, own.read_bytes())
    elif account.host.keeps(own):
        shutil.move(own, top)
        say(f"The output has no room for two copies of the submission, so it is moved to {top}.")
    else:
        raise UserError(f"The output has no room for {own}.\n{account.largest()}")


def _remove_if_stale(top: Path) -> None:
    """The copy of a run's file, such as the practice run's, must not pass for the answer. The user's own file stays."""
    originals = [path for path in top.parent.glob(f"*/*{SUBMISSION}") if status.is_run(path.parent)]
    if top.is_file() and any(filecmp.cmp(top, path, shallow=False) for path in originals):
        top.unlink()


def _refuse_models(config: Config) -> None:
    raise UserError(f"the run {config.name!r} has kept no predictions for this test data.")


def _request(host: Host, **asked: Any) -> Request:
    warned: list[Config] = []

    def locate(run: Run) -> Config:
        return located(run.config if asked.get("data") else relocated(run.config, host), host)

    def warn_once(config: Config) -> None:
        if not warned:
            hardware.warn_of_an_idle_accelerator(config, "predicts", bool(host.output))
        warned.append(config)

    return Request(host, locate, **{"before_models": warn_once, **asked})


def _begun_runs(host: Host) -> list[Run]:
    """The furthest copy of each run that has read its data, here or attached."""
    copies: dict[str | None, list[RunFolder]] = {}
    for copy in known_runs(host):
        copies.setdefault(copy.run_id, []).append(copy)
    runs = [Run(furthest(same).folder, host) for same in copies.values()]
    return [run for run in runs if run.folds_with("task.json")]


def _best(request: Request, present: Run | None = None, with_blends: bool = True) -> selection.Choice | None:
    """None if no run has begun."""
    host = request.host
    blends = blend_file.found(host, runs_folder(host)) if with_blends else {}
    runs = _begun_runs(host)
    if present and present.folds_with("task.json"):  # it may lie outside the output
        runs.insert(0, present)
    for path, saved in blends.items():  # and so may the runs of a blend
        with contextlib.suppress(UserError):
            runs += [_run_of(part, path, host) for part in saved.needed()]
    members: dict[str, Member] = {}
    for run in runs:
        try:
            member = Member(run, request)
            members.setdefault(member.run_id, member)
        except UserError as error:
            warn(f"A run is passed over: {error}")
    return selection.choose(list(members.values()), blends) if members else None


def _given_ensemble(runs: Any, request: Request) -> Ensemble:
    if isinstance(runs, Mapping):
        shares = _shares(runs)
    elif isinstance(runs, Iterable) and not isinstance(runs, str):
        shares = [(run, 1.0) for run in runs]
    else:
        shares = [(runs, 1.0)]
    if not shares:
        raise UserError(NO_RUNS)
    weights = {}
    for given, share in shares:
        run = chosen_run(given, request.host)
        _require_trained(run)
        weights[Member(run, request)] = share
    return Ensemble(weights, lead_of(list(weights)))


def _require_trained(run: Run) -> None:
    if not run.has_trained() and not run.folds_with("*.safetensors"):
        raise UserError(f"The run in {run.folder} has not trained yet.\nResume it until a fold has finished.")


def _shares(weights: Mapping[Any, Any]) -> list[tuple[Any, float]]:
    """Without the runs whose weight is 0."""
    for run, weight in weights.items():
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            name = run.name if isinstance(run, Run) else str(run)
            raise UserError(f"The weight of {name!r} is {weight!r}.\nGive each run a number of at least 0.")
    if not any(weights.values()):
        raise UserError("No run has a weight above 0.\nGive at least one run a weight.")
    return [(run, float(weight)) for run, weight in weights.items() if weight]


def _named_blend(runs: Any, host: Host) -> Blend | None:
    if isinstance(runs, list | tuple) and len(runs) == 1:
        runs = runs[0]
    if isinstance(runs, Blend):
        return runs
    if not (isinstance(runs, str | os.PathLike) and str(runs).endswith(".json")) or Path(runs).is_dir():
        return None
    path = host.locate(Path(runs).expanduser())
    if path.is_file():
        return Blend(path)
    for path in blend_file.found(host, runs_folder(host)):
        if path.name == str(runs):
            return Blend(path)
    raise UserError(f"{runs} is not here or among the inputs.\nAttach the output that kit.blend saved it in.")


def _blend_ensemble(blend: Blend, request: Request) -> Ensemble:
    members = {}
    for part in blend._saved.needed():
        run = _run_of(part, blend.path, request.host)
        step = run.status["step"]
        if step != part.step:
            warn(f"The run {part.name!r} is at step {step:,}, and was blended at {part.step:,}. Call kit.blend again.")
        members[part.run_id] = Member(run, request, part.name)
    say(f"Applying {selection.describe_blend(blend._saved, blend.path)}.")
    return selection.ensemble_of(blend._saved, members)


def _run_of(part: Part, path: Path, host: Host) -> Run:
    """The copy that the blend in `path` was fitted on, or else the furthest."""
    folders = (path.parent / Path(part.folder).name, host.locate(Path(part.folder)))
    copies = [*(RunFolder(folder) for folder in folders if status.is_run(folder)), *known_runs(host)]
    copies = [copy for copy in copies if copy.run_id == part.run_id]
    if not copies:
        raise UserError(
            f"{path} needs the run {part.name!r}, which is not in {part.folder} or among the inputs.\n"
            "Attach the output that holds it, or blend the runs that are here."
        )
    best = next((copy for copy in copies if copy.step == part.step), furthest(copies))
    return Run(best.folder, host)


def _members_to_blend(given: Any, request: Request) -> list[Member]:
    if isinstance(given, Mapping):
        raise UserError("A blend fits its own weights.\nGive a list of runs, or pass these weights to kit.predict.")
    runs = []
    for run in runs_at(given, request.host):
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
    names = [run.name for run in runs]
    members = [Member(run, request, run.name if names.count(run.name) == 1 else str(run.folder)) for run in runs]
    if given is not None:
        return members
    candidates = selection.Candidates(members)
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
