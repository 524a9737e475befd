"""One session's work on a run: check the data, get the cache, train the folds, record them, predict."""

import gc
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from kitlib.base.checks import Location
from kitlib.config import changed
from kitlib.data import testset
from kitlib.data.dataset import Dataset
from kitlib.errors import UserError
from kitlib.feed.build import stored_sizes
from kitlib.feed.cache import Cache
from kitlib.kaggle import environment
from kitlib.report import duration, say, warn
from kitlib.training import devices, prediction, start_weights
from kitlib.training.checkpoint import (
    Checkpoints,
    Damaged,
    read_own_weights,
    read_state,
    write_state,
    write_weights,
)
from kitlib.training.clock import Clock, Paused
from kitlib.training.devices import on_first
from kitlib.training.fold import Fold
from kitlib.training.job import Job
from kitlib.training.run import HISTORY, Run


def work(folder: Path, clock: Clock) -> None:
    """Leaves the run paused or finished, or raises."""
    engine = Engine(Run(folder), clock)
    try:
        with engine.device.advising_on_batch_size():
            engine.work()
        engine.note(state="finished", reason=None)
    except Paused as pause:
        engine.note(state="paused", reason=str(pause))


class Engine:
    def __init__(self, run: Run, clock: Clock) -> None:
        self.run, self.clock = run, clock
        self.job = Job(run.config, run.load_recipe(), run)
        self.device = devices.select(self.job.settings)
        self.folds: dict[int, dict[str, Any]] = {}  # each fold's stored state, as far as it is known
        status = run.status
        first_steps = dict.fromkeys(
            ("first step", "first validation"), min(self.device.compile_seconds, clock.limit / 10)
        )
        clock.recall(status["durations"] if status.get("device") == self.device.kind else first_steps)

    def note(self, **changes: Any) -> None:
        if self.device.rank == 0:
            learned = {"device": self.device.kind, "durations": self.clock.expected}
            self.run.note(**learned, compilations=self.device.compilations(), **changes)

    def work(self) -> None:
        job = self.job
        say(
            f"Training on {self.device.describe()} in {self.device.precision}, "
            f"with {duration(max(self.clock.left(), 0))} left in this session."
        )
        job.data  # noqa: B018  (every process reads it, side by side)
        on_first(self.check_data)
        test, sample = self.read_test() if self.device.rank == 0 else (None, None)  # now, not after hours of training
        left = on_first(self.take_stock)
        # A finished run, too, hands its cache on to the next experiment.
        hands_on = environment.on_kaggle() and not environment.scoring()
        if left or (hands_on and job.cache_size in stored_sizes(job.data, job.other_caches, job.recipe.preprocess)):
            cache = self.cache()
        if job.config.epochs == 0:
            raise Paused("epochs=0 only builds the cache")
        if left and test is None and self.device.rank == 0:
            self.set_aside_submission()
        for index in left:
            self.train(index, cache)
        if self.device.rank == 0:
            self.write_oof()
            if test is not None:
                prediction.submit([self.run], test, self.run.folder / "submission.csv", sample, self.device, self.clock)

    def check_data(self) -> None:
        job, run = self.job, self.run
        now = job.identity()
        if not run.has("data"):
            say(job.describe())
            run.store_folds(job.folds)
            run.write("data", {**now, "start": start_weights.identity(job.settings.weights)})
        then = run.read("data")
        differs = [part for part, value in then["fingerprint"].items() if now["fingerprint"].get(part) != value]
        for part in ("task", "targets"):
            if then["schema"][part] != now["schema"][part]:
                differs.append(f"{part} ({then['schema'][part]} then, {now['schema'][part]} now)")
        if differs:
            raise UserError(
                f"{job.settings.data} is not the data that the run {run.name!r} began with. What differs: "
                f"{', '.join(differs)}.\nBring back that data, or choose another `name` (or `out`) for a new run."
            )
        start_weights.store(job, run, then["start"])
        for index in job.chosen_folds:
            if not run.has(f"fold{index}/task"):
                run.write(f"fold{index}/task", {"fitted": job.fit_task(index)})

    def read_test(self) -> tuple[Dataset | None, Location | None]:
        given, data = self.job.settings, self.job.data
        path, sample = given.test or data.test, given.sample or data.sample
        if not path:
            if given.sample:
                raise UserError(f"sample={given.sample!r} is set, but no test data was found.\nSet `test` as well.")
            return None, None
        try:
            test = testset.read_test(path, data.schema, sample, given.images)
            prediction.dry_run(self.job.task(self.job.chosen_folds[0]), data.schema, test, sample, given)
        except UserError as error:
            if given.test or given.sample or given.tta > 1 or environment.scoring():
                raise
            warn(
                f"There will be no submission, because the test data beside the training data cannot be used:\n{error}"
            )
            return None, None
        for problem in test.problems:
            warn(f"Test data: {problem}")
        return test, sample

    def set_aside_submission(self) -> None:
        """Without test data, the one from before this training would pass for its result."""
        if (old := self.run.folder / "submission.csv").is_file():
            kept = old.replace(old.with_name("earlier_submission.csv"))
            warn(f"The run trains further, and there is no test data now. Its submission is renamed to {kept.name}.")

    def take_stock(self) -> list[int]:
        """The folds that are left to train."""
        for index in self.run.folds_with("*.ckpt"):
            folder = self.run.folder / f"fold{index}"
            if (folder / "result.ckpt").exists():
                try:
                    read_own_weights(folder / "best.safetensors")
                    self.folds[index] = read_state(folder / "result.ckpt")
                except Damaged as error:
                    warn(f"{error} It is made again from the fold's checkpoint.")
            if not self.is_done(index):
                state = Checkpoints(folder).latest()
                if state is None:
                    raise UserError(f"{folder} has lost its checkpoint.\nUse an earlier copy of the run.")
                self.publish(index, state["loop"])
        self.report()
        return [index for index in self.job.chosen_folds if not self.is_done(index)]

    def is_done(self, index: int) -> bool:
        return index in self.folds and (self.folds[index]["done"] or -1) >= self.job.config.epochs

    def cache(self) -> Cache:
        job = self.job
        budgets = on_first(lambda: job.budgets(self.model_bytes()))
        began: list[tuple[float, int]] = []

        def tick(done: int, total: int, kept: bool) -> None:
            if not began:
                began.append((time.monotonic(), done))
            spent = time.monotonic() - began[0][0]
            needed = spent / max(done - began[0][1], 1) * total
            if not kept and spent > min(30, self.clock.limit / 20) and needed > self.clock.limit:
                raise UserError(
                    f"This run could never make progress: its cache is too large for the output, and building it takes "
                    f'{duration(needed)}, more than a session.\nSet a smaller cache_size, or storage="source".'
                )
            if reason := self.clock.objection("cache"):
                self.note(**({"progress": f"{done} images cached"} if kept else {}))
                raise Paused(f"{reason}, with {done:,} of {total:,} images cached")

        built: list[Cache] = []
        on_first(lambda: built.append(job.builder(tick=tick, **budgets).build()))
        self.clock.begin(None)
        cache = built[0] if built else job.builder(verify=False, **budgets).build()
        if not job.pinned:
            job.pinned = devices.gather({"size": job.cache_size, "storage": cache.storage, "block": cache.block})[0]
            on_first(lambda: self.run.write("cache-used", job.pinned))
            self.note(progress="all images cached")
        self.note(cache=cache.folder and str(cache.folder.resolve()))
        return cache

    def model_bytes(self) -> int:
        """Building the model before the cache also finds a wrong name or missing weights early."""
        known, job = self.run.status.get("model_bytes"), self.job
        if not (known and self.run.has_trained()):
            index = job.chosen_folds[0]
            pretrained = job.config.pretrained and job.config.epochs > 0 and not self.run.start_weights(index)
            model = job.recipe.build_model(changed(job.config, pretrained=pretrained), job.task(index))
            known = sum(tensor.nbytes for tensor in model.state_dict().values() if torch.is_tensor(tensor))
            self.note(model_bytes=known)
        return known

    def train(self, index: int, cache: Cache) -> None:
        if self.device.agree(bool(reason := self.clock.objection("fold start"))):
            raise devices.shared_pause(reason)
        fold = Fold(self.job, index, cache, self.clock, self.device, lambda state: self.publish(index, state))
        try:
            self.job.recipe.fit(fold)
            fold._finish()
        finally:
            del fold
            if self.device.kind != "cpu":
                gc.collect()  # optimizers and schedules refer to each other, and hold device memory until this
        if self.device.rank == 0 and index != self.job.chosen_folds[-1]:
            self.write_oof()

    def publish(self, index: int, state: dict[str, Any]) -> None:
        """Write the files that follow from a checkpoint. A kill in between loses nothing: they are written again."""
        folder, best = self.run.folder / f"fold{index}", state["best"]
        if best and (index not in self.folds or (self.folds[index]["best"] or {}).get("loss") != best["loss"]):
            write_weights(folder / "best.safetensors", best["weights"])
        self.folds[index] = {**state, "best": best and {**best, "weights": None}}
        if state["done"] is not None:
            write_state(folder / "result.ckpt", self.folds[index])
        self.report(
            progress=f"fold {index}, step {state['steps']}, epoch {state['epoch']}, {state.get('partial', 0)} validated"
        )

    def report(self, **changes: Any) -> None:
        rows = [row for _, state in sorted(self.folds.items()) for row in state["history"]]
        self.run.write_table("history.csv", pd.DataFrame(rows, columns=HISTORY))
        scores = [state["best"]["score"] for state in self.folds.values() if state["best"]]
        if scores:  # until write_oof has the score of all rows together
            changes |= {"metric": self.job.task(min(self.folds)).metric, "score": float(np.mean(scores))}
        step = sum(state["steps"] for state in self.folds.values())
        self.note(step=step, total_steps=sum(map(self.job.steps, {*self.job.chosen_folds, *self.folds})), **changes)

    def write_oof(self) -> None:
        job, parts, records = self.job, [], []
        finished = [index for index, state in sorted(self.folds.items()) if state["done"] is not None]
        for index in finished:
            rows, best = job.rows(index)[1], self.folds[index]["best"]["records"]
            part = job.task(index).oof(best[:, 1:], job.targets(rows)).set_axis(rows).assign(loss=best[:, 0])
            part.insert(0, "fold", index, allow_duplicates=True)
            part.insert(0, job.data.schema.id, job.data.ids.to_numpy()[rows], allow_duplicates=True)
            parts.append(part)
            records.append(best[:, 1:])
        table = pd.concat(parts)
        self.run.write_table("oof.csv", table.sort_index())
        task, rows = job.task(finished[0]), table.index.to_numpy()
        score = task.score(np.concatenate(records), job.targets(rows), job.score_groups(rows))
        self.note(metric=task.metric, score=float(score))
