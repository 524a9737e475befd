"""kit.blend, and applying a saved blend."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib import metric_names
from kitlib.api import hosting
from kitlib.api.asking import Request, as_written, file_to_write
from kitlib.api.guard import warn_of_an_idle_accelerator
from kitlib.api.locating import absolute, known_runs, runs_at, runs_folder
from kitlib.base import status
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.host import Host
from kitlib.base.report import say, warn
from kitlib.competition.reading import Reader
from kitlib.feed.dataset import Dataset
from kitlib.handover import carrying, choosing
from kitlib.handover.account import Account
from kitlib.training import hardware
from kitlib.training.blending import applying, evidence, fitting, saved, scoring
from kitlib.training.blending.member import Member, lead_of
from kitlib.training.blending.saved import FILE, Part, Saved
from kitlib.training.predicting import raw
from kitlib.training.run import Run

SHOWN = 6  # numbers of a tuning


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
        self.path, self._saved = path, Saved.read(path)
        self.weights = {part.name: part.weight for part in self._saved.runs}
        self.scores = {part.name: part.score for part in self._saved.runs}
        self.score, self.metric, self.tuning = self._saved.score, self._saved.metric, self._saved.tuning

    def write(self, path: Location = "submission.csv") -> pd.DataFrame:
        """Write the blend's submission, from the test predictions that its runs have kept, and return it.

        A run that has none for this test data predicts it first.

        path: the file to write.

        Example:
            kit.blend(["a", "b"]).write("submission.csv")
        """
        host = hosting.current()
        return submit(self, Request(host), file_to_write(path), stored=not host.scoring)  # scoring swaps the images

    def __repr__(self) -> str:
        rows = [(name, f"{weight:.3f}", self.scores[name]) for name, weight in self.weights.items()]
        rows += [("blend, untuned", "", self._saved.untuned)] * bool(self.tuning) + [("blend", "", self.score)]
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{'':{width}}  weight  {self.metric}"]
        lines += [f"{name:{width}}  {weight:6}  {score:.4f}" for name, weight, score in rows]
        lines.append(f"Scored on {self._saved.rows:,} validation rows, each by a blend that was fitted without it.")
        return "\n".join([*lines, *_tuned(self.tuning), f"It is saved in {self.path}."])


def blend(
    runs: Run | Location | Sequence[Run | Location] | None = None,
    *,
    metric: str | None = None,
    tune: bool = True,
    save: Location | None = None,
) -> Blend:
    """Fit the weights of several runs on their validation rows, tune what the metric needs, and save the result.

    runs: runs, their names or their folders, or rows of `kit.compare`. None takes all finished ones, here or attached.
        One alone is only tuned.
    metric: a built-in metric's name, such as "kappa". None is that of the runs.
    tune: whether to tune thresholds for F scores, cut points for kappa, and the threshold and least area of masks.
    save: the file for the blend, whose name ends in blend.json. None is blend.json in runs/, or in Kaggle's output.

    Example:
        blend = kit.blend(["resnet", "convnext", "vit"])
        blend.write("submission.csv")
    """
    host = hosting.current()
    path = absolute(save or runs_folder(host) / FILE)
    if not path.name.endswith(FILE):
        raise UserError(f"save={str(save)!r} would not be found again.\nLet its name end in {FILE}, as in wide.{FILE}.")
    members = _members(runs, host)
    lead = lead_of(members)
    chosen = scoring.choose(members, lead, metric and metric_names.known("metric", metric))
    with hardware.flags_restored():
        found = evidence.gather(members, lead, chosen.task)
    say(f"Fitting a blend for {chosen.task.metric} on {len(found.units):,} validation rows.")
    fitted = fitting.fit(found, chosen.tuner if tune else None, chosen.higher_is_better)
    parts = [
        Part(member.name, str(absolute(member.run.folder)), member.run_id, member.run.status["step"], weight, score)
        for member, weight, score in zip(members, fitted.weights, fitted.scores, strict=True)
    ]
    if host.output:  # the inference notebook will see this output alone
        carrying.carry_others(Account(host, lead.run.config.output_gb), path, "")
        carrying.warn_if_not_kept(path, host)
        saved.carry(host)
    Saved(
        runs=parts,
        lead=members.index(lead),
        metric=chosen.task.metric,
        built_in_metric=chosen.task.fitted["metric"],
        score=fitted.score,
        untuned=fitted.untuned,
        rows=len(found.units),
        tuning=fitted.tuning,
        known=_steps(host),
        made=time.time(),
    ).write(path)
    say(repr(result := Blend(path)))
    return result


def _members(given: Any, host: Host) -> list[Member]:
    if isinstance(given, Mapping):
        raise UserError("A blend fits its own weights.\nGive a list of runs, or pass these weights to kit.predict.")
    runs = []
    for run in runs_at(given, host):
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
    return [
        Member(run.name if names.count(run.name) == 1 else str(run.folder), run, Request(host).config) for run in runs
    ]


def _steps(host: Host) -> dict[str, int]:
    runs = sorted((run for run in known_runs(host) if run.trained), key=lambda run: run.step)
    return {str(run.run_id): run.step for run in runs}


def _tuned(tuning: dict[str, Any], prefix: str = "") -> list[str]:
    lines = []
    for name, values in tuning.items():
        if isinstance(values, dict):
            lines += _tuned(values, f" of {name}")
        else:
            numbers = [f"{number:.3g}" for number in np.ravel(np.hstack(values))]
            shown = ", ".join(numbers[:SHOWN] + ["..."] * (len(numbers) > SHOWN))
            lines.append(f"Tuned {name.replace('_', ' ')}{prefix}: {shown}")
    return lines


def meant(runs: Any, host: Host) -> Blend | None:
    """The blend that kit.predict is given. With no `runs`, the latest saved one, unless a run has trained since."""
    if isinstance(runs, Blend):
        return runs
    if isinstance(runs, list | tuple) and len(runs) == 1:
        runs = runs[0]
    if isinstance(runs, str | os.PathLike) and str(runs).endswith(".json") and not Path(runs).is_dir():
        path = host.locate(Path(runs).expanduser())
        path = path if path.is_file() else saved.found(host, runs_folder(host)).get(str(runs), path)
        if not path.is_file():
            raise UserError(f"{runs} is not here or among the inputs.\nAttach the output that kit.blend saved it in.")
        return Blend(path)
    if runs is None and (files := saved.found(host, runs_folder(host))):
        latest = Blend(list(files.values())[-1])
        if _steps(host).items() <= latest._saved.known.items():
            return latest
        warn(
            f"{latest.path} is not used, because a run has trained since it was made.\n"
            f"Call kit.blend again, or set runs={latest.path.name!r} to use it as it is."
        )
    return None


def submit(blend: Blend, request: Request, out: Path, stored: bool = False) -> pd.DataFrame:
    """With `stored`, the predictions that the runs have kept are used where they are of this test data."""
    content = blend._saved
    leading = content.runs[content.lead]
    members = {part: _found(part, blend.path, request) for part in content.runs if part.weight or part is leading}
    weights, lead = {member: part.weight for part, member in members.items() if part.weight}, members[leading]
    say(
        f"Applying {blend.path}: " + ", ".join(f"{weight:.3f} of {one.name!r}" for one, weight in weights.items()) + "."
    )
    test, raws = _test(lead, request), {}
    for problem in test.problems:
        warn(f"Test data: {problem}")
    for member in weights:
        kept = raw.read(member.run) if stored else None
        # A recipe's rows have a fingerprint of their own, which only that recipe could give again.
        comparable = member is lead or not (member.truth.own_test or lead.truth.own_test)
        same_ids = kept and set(kept.ids) >= set(test.ids)
        if not (kept and same_ids) or (comparable and kept.images != test.source.fingerprint()):
            kept = _predicted(member, test if member is lead else _test(member, request), request)
        raws[member] = kept
    applying.submit(content, lead, weights, raws, test, out)
    return as_written(out)


def _found(part: Part, path: Path, request: Request) -> Member:
    host = request.host
    folders = (path.parent / Path(part.folder).name, host.locate(Path(part.folder)))
    copies = [*(choosing.of_run(folder) for folder in folders if status.is_run(folder)), *known_runs(host)]
    copies = [copy for copy in copies if copy.run_id == part.run_id]
    if not copies:
        raise UserError(
            f"{path} needs the run {part.name!r}, which is not in {part.folder} or among the inputs.\n"
            "Attach the output that holds it, or blend the runs that are here."
        )
    best = next((copy for copy in copies if copy.step == part.step), choosing.furthest(copies))
    if best.step != part.step:
        warn(f"The run {part.name!r} is at step {best.step:,}, and was blended at {part.step:,}. Call kit.blend again.")
    return Member(part.name, Run(best.folder, host), request.config)


def _test(member: Member, request: Request) -> Dataset:
    reader = member.recipe.reader(member.config) if member.truth.own_test else Reader(member.config)
    return request.test(member.run, reader)


def _predicted(member: Member, test: Dataset, request: Request) -> raw.Raw:
    from kitlib.training.predicting.prediction import raw_predictions  # it imports timm

    member.recipe  # noqa: B018  (shown before its models are built)
    warn_of_an_idle_accelerator(member.config, "predicts", bool(request.host.output))
    with hardware.flags_restored():
        device = hardware.device_for(member.config, [member.run])
        return raw_predictions(member.run, test, member.config, device, request.weights)
