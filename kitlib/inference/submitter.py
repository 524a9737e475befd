"""A run's own submission: tried out before its first step, and predicted under the session's clock after its last."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from kitlib.base import machine
from kitlib.base.checks import pair
from kitlib.base.errors import UserError
from kitlib.base.report import Progress, warn
from kitlib.base.threads import overlapped
from kitlib.data.image_table import ImageTable
from kitlib.data.reader import NoTestImages
from kitlib.data.tables import Sample, listed
from kitlib.inference import workers
from kitlib.inference.ensemble import Answers, Groups, Writer, copy_sample, filled_in
from kitlib.inference.member import Truth, read_test
from kitlib.inference.models import Feed, RunModels, Unwarp, require_views
from kitlib.inference.workers import Pace, Worker
from kitlib.loading.limits import Unreadable, cause
from kitlib.loading.loader import Batch
from kitlib.loading.pipeline import steps_of
from kitlib.loading.prepare import Shrinker
from kitlib.loading.source import digest, spread
from kitlib.runs.checkpoint import Damaged, read_state, snapshot, write_state
from kitlib.session.clock import Clock, Paused
from kitlib.session.devices import Device
from kitlib.tasks.submission import target_mismatch, warn_of_formulas
from kitlib.training import predictions, room
from kitlib.training.experiment import Experiment
from kitlib.training.predictions import Chunk, Collector
from kitlib.training.run import Run

FEW = 8  # test images that are decoded before training
MANY = 1000  # and once one of the few has failed
PARTIAL, PARTIAL_VERSION = "prediction.ckpt", 2
NOT_FOUND = "no test images were found, although there is {}.\nSet `test` to the folder that holds them."
WITHOUT = "Or set test=False to train without making a submission."


def questions(sample: Sample | None, test: ImageTable | None) -> dict[str, str | None]:
    """Fingerprints of what a run's submission answers, by which it is known for current or stale."""
    # The fingerprint of a recipe's own `load` covers its code, so it would differ for the same files.
    images = test.source.fingerprint() if test and not test.source.loads else None
    return {"sample": digest(sample.cells.to_csv()) if sample else None, "images": images}


class Submitter:
    """Making one raises whatever would stop the submission after hours of training."""

    def __init__(self, experiment: Experiment, run: Run) -> None:
        self.experiment, self.run, self.out = experiment, run, run.folder / "submission.csv"
        self.test: ImageTable | None = None
        self.sample: Sample | None = None
        self.absent: NoTestImages | None = None  # they exist only while a submission is scored
        problem = None if experiment.settings.test is False else self._open_test()
        if problem:
            warn(f"There will be no submission, because {problem}")
        ids = [data.ids for data in (experiment.data, self.test) if data]
        warn_of_formulas(experiment.data.schema, ids, "oof.csv and the submission")
        answers = questions(self.sample, self.test) if self.test or self.absent else None
        now = time.time()
        run.note(no_submission=problem, answers=answers, began=run.status.get("began", now), worked=now)

    def _open_test(self) -> str | None:
        """Returns why there will be no submission, where the user may expect one."""
        given, host = self.experiment.settings, self.experiment.host
        try:
            return self._try_out()
        except NoTestImages as absent:
            if host.scoring or (given.test and not host.output):
                raise
            self._require_target(absent)
            if not host.output:
                return NOT_FOUND.format(absent.sample)
            warn(f"There are no test images until a submission is scored, so {absent.sample.name} will be written.")
            self.absent = absent
            return None
        except UserError as error:
            # A run that an earlier release began in spite of its sample goes on as it began.
            began_without = self.run.has_trained() and self.run.status.get("no_submission")
            if began_without and not (given.test or given.sample or host.scoring):
                return f"the test data beside the training data cannot be used:\n{error}"
            error.args = (f"{error}\n{WITHOUT}",)
            raise

    def _try_out(self) -> str | None:
        experiment = self.experiment
        given, data = experiment.settings, experiment.data
        path, sample = given.test or data.test, given.sample or data.sample
        with experiment.keeping_indexes():
            test = read_test(experiment.recipe.reader(given), path, data.schema, sample)
        if test is None:
            return None
        self._decode_some(test)
        self._submit_blanks(test)
        for doubt in test.problems:
            warn(f"Test data: {doubt}")
        self.test = test
        return None

    def _require_target(self, absent: NoTestImages) -> None:
        experiment = self.experiment
        try:
            self.sample = Sample.read(absent.sample)
            assert self.sample
            columns = experiment.task(experiment.chosen_folds[0]).fitted.get("columns", [])
            own = experiment.recipe.task or experiment.recipe.reader(experiment.settings).defines("submission")
            mismatch = None if own else target_mismatch(experiment.data.schema, self.sample, columns)
        except UserError as error:
            mismatch = str(error)
        if mismatch:
            raise UserError(f"{mismatch}\n{WITHOUT}") from None

    def _decode_some(self, test: ImageTable) -> None:
        experiment = self.experiment
        shrinker = Shrinker(test, experiment.cache_size, experiment.recipe.preprocess, experiment.surveyed.form)
        transform = experiment.recipe.transforms.test
        unwarp = Unwarp(transform) if test.schema.kind.masks and steps_of(transform) else None
        unreadable: set[str] = set()

        def decode(row: int) -> tuple[int, ...] | str:
            try:
                return shrinker.load(row).pixels.shape[-3:]
            except Unreadable as error:
                return cause(error)

        def try_rows(rows: list[int]) -> None:
            for outcome in overlapped(lambda at: decode(rows[at]), len(rows), machine.cores()):
                if isinstance(outcome, str):
                    unreadable.add(outcome)
                    workers.require_few(unreadable, min(len(test), MANY))
                elif unwarp:
                    unwarp.map(outcome)

        try_rows(spread(len(test), FEW))
        if unreadable:  # a stray file, or one of many?
            try_rows(spread(len(test), MANY))
            problem = f"at least {len(unreadable):,} of its images cannot be read, and will get a fallback."
            test.problems.append(f"{problem} {min(unreadable)}")

    def _submit_blanks(self, test: ImageTable) -> None:
        experiment, given = self.experiment, self.experiment.settings
        require_views(given.tta, given.size)
        groups = Groups(test, given.average_by)
        writer = Writer(experiment.task(experiment.chosen_folds[0]), test, groups)
        task, self.sample = writer.task, writer.sample
        task.meta(test.table)
        blank = task.blank() if task.knows_blank() else self._untrained_prediction(test)
        if blank is None:
            return
        submission = writer.submission(task.table(blank).iloc[np.zeros(groups.count, int)])
        if self.sample and list(map(str, submission)) != list(self.sample.cells):
            test.problems.append(
                f"the recipe's submission has the columns {listed(submission, 4)}, "
                f"and {self.sample.name} has {listed(self.sample.cells, 4)}."
            )

    @torch.no_grad()
    def _untrained_prediction(self, test: ImageTable) -> np.ndarray | None:
        """Only the model can tell the shape of a recipe's own predictions. None if it does not run on the CPU."""
        experiment = self.experiment
        config, task = experiment.config, experiment.task(experiment.chosen_folds[0])
        model, meta = room.first_model(experiment, pretrained=False).eval(), task.meta(test.table[:1])
        stack = [config.slices] if config.slices else []
        images = torch.ones(1, *stack, config.channels or 3, *pair(config.size))
        meta_rows = None if meta is None else torch.from_numpy(meta)
        batch = Batch(images, None, [test.ids.iloc[0]], meta_rows, np.zeros(1, int), torch.ones(1, dtype=torch.bool))
        try:
            return task.checked_predictions(experiment.recipe.forward(model, batch)).nan_to_num().cpu().numpy()
        except RuntimeError:  # a fault of any other cause shows at the first step
            return None

    def set_aside_earlier(self) -> None:
        """Before more training. With no test data now, the old submission would pass for its result."""
        if self.test is None and self.absent is None and self.out.is_file():
            kept = self.out.replace(self.out.with_name("earlier_submission.csv"))
            warn(f"The run trains further, and there is no test data now. Its submission is renamed to {kept.name}.")

    def finish(self, device: Device, clock: Clock) -> None:
        """Write the submission, and what a blend needs."""
        if self.test:
            self._predict(self.test, device, clock)
        elif self.absent:
            copy_sample(self.absent.sample, self.out)
        if self.experiment.settings.folds:
            Truth.of_folds(self.experiment, self.run.folds_with("result.ckpt")).store(self.run)

    def _predict(self, test: ImageTable, device: Device, clock: Clock) -> None:
        """A pause keeps what is predicted so far."""
        run, config, folds = self.run, self.experiment.settings, self.run.folds_with("result.ckpt")
        clock.require("first validation")
        groups = Groups(test, config.average_by)
        feed = Feed(RunModels(run, config, device, folds), test, groups.of_row)
        task = feed.models.folds[0].task
        writer, collector, unreadable = Writer(task, test, groups), Collector(predictions.room_in(run)), set[str]()
        # Scoring swaps the images for a hidden set, perhaps under the same names.
        images, columns = test.source.fingerprint(), list(writer.columns(Chunk(task.blank())))
        key = digest(repr((images, run.step, run.recipe, config.tta, config.batch_size, config.mask_size, columns)))
        earlier = self._partial(key)
        if earlier:
            writer.answers, collector = Answers(**earlier["answers"]), Collector(**earlier["raw"])
            unreadable.update(earlier["unreadable"])

        def chunks(worker: Worker) -> Iterator[tuple[range, Chunk | None]]:
            spans = workers.batches(feed.edges, config.batch_size, writer.answers.done)
            results = workers.in_order(spans, worker, Pace([{0: feed.models.effort}], [run.name], None))
            for _ in spans:
                reason = clock.objection("prediction")
                if reason:
                    state = {"answers": vars(writer.answers), "raw": vars(collector), "unreadable": sorted(unreadable)}
                    write_state(run.folder / PARTIAL, snapshot({"version": PARTIAL_VERSION, "key": key, **state}))
                    run.note(progress=f"{feed.edges[writer.answers.done]} images predicted")
                    raise Paused(reason)
                result = next(results)
                if result.errors:
                    raise result.errors[0]
                unreadable.update(result.unreadable)
                workers.require_few(unreadable, len(test))
                yield result.groups, result.chunks[0]

        feed.announce(run.name, folds)
        progress = Progress("Predicting", groups.count, writer.answers.done)
        with contextlib.closing(Worker({0: feed}, config.workers)) as worker, contextlib.closing(progress):
            for chunk in filled_in(chunks(worker)):
                writer.add(chunk)
                collector.add(chunk)
                progress.update(writer.answers.done)
        writer.write(self.out)
        workers.warn_of_fallback(unreadable, test.schema.kind.masks)
        (run.folder / PARTIAL).unlink(missing_ok=True)
        usual, fits = task.without_recipe() is not None, collector.size <= collector.room
        predictions.store(run, collector.raw(groups.unique_ids.tolist(), groups.of_id, usual, images) if fits else None)

    def _partial(self, key: str) -> dict[str, Any] | None:
        """Without a file that fits, prediction simply starts over."""
        try:
            state = read_state(self.run.folder / PARTIAL)
        except Damaged:  # or absent
            return None
        return state if (state.get("version"), state["key"]) == (PARTIAL_VERSION, key) else None
