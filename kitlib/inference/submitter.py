"""A run's own submission: tried out before its first step, and predicted under the session's clock after its last."""

import contextlib
import hashlib
import time

import numpy as np
import torch

from kitlib.base import machine
from kitlib.base.checks import pair
from kitlib.base.errors import UserError
from kitlib.base.report import Progress, warn
from kitlib.base.threads import overlapped
from kitlib.data import testset
from kitlib.data.image_table import ImageTable
from kitlib.data.reader import NoTestImages
from kitlib.data.tables import Sample, listed
from kitlib.inference import truth
from kitlib.inference.ensemble import Groups, Writer, chunks
from kitlib.inference.member import copy_sample, read_test
from kitlib.inference.predict import ModelStream, RunModels, TestImages, require_few, require_views, warn_of_fallback
from kitlib.inference.unwarp import Unwarp
from kitlib.loading.loader import Batch
from kitlib.loading.pipeline import steps_of
from kitlib.loading.source import digest, spread
from kitlib.runs import checkpoint
from kitlib.runs.checkpoint import Damaged
from kitlib.session.clock import Clock, Paused
from kitlib.session.devices import Device
from kitlib.tasks.submission import target_mismatch, warn_of_formulas
from kitlib.training import predictions, room
from kitlib.training.experiment import Experiment
from kitlib.training.run import Run

FEW = 8  # test images that are decoded before training
MANY = 1000  # and once one of the few has failed
PARTIAL, PARTIAL_VERSION = "prediction.ckpt", 1
NOT_FOUND = "no test images were found, although there is {}.\nSet `test` to the folder that holds them."
WITHOUT = "Or set test=False to train without making a submission."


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
        now = time.time()
        run.note(no_submission=problem, answers=self._questions(), began=run.status.get("began", now), worked=now)

    def _open_test(self) -> str | None:
        """Returns why there will be no submission, where the user may expect one."""
        given, host = self.experiment.settings, self.experiment.host
        # A run that an earlier release began in spite of its sample goes on as it began.
        began_without = self.run.has_trained() and self.run.status.get("no_submission")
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
            if began_without and not (given.test or given.sample or host.scoring):
                return f"the test data beside the training data cannot be used:\n{error}"
            error.args = (f"{error}\n{WITHOUT}",)
            raise

    def _try_out(self) -> str | None:
        experiment = self.experiment
        given, data = experiment.settings, experiment.data
        path, sample = given.test or data.test, given.sample or data.sample
        test = None
        if path or sample:
            with experiment.keeping_indexes():
                test = read_test(experiment.recipe.reader(given), path, data.schema, sample)
        if test is None:
            hint = None if path else testset.named_test(given.data or "", data.schema)
            return NOT_FOUND.format(hint) if hint else None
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
        images = TestImages(test, experiment.cache_size, experiment.recipe.preprocess, experiment.surveyed.form)

        def decode(rows: list[int]) -> None:
            for _ in overlapped(lambda at: images.example(rows[at]), len(rows), machine.cores()):
                require_few(dict(images.failed), min(len(test), MANY))

        decode(spread(len(test), FEW))
        transform = experiment.recipe.transforms.test
        if test.schema.kind.masks and steps_of(transform):
            for shape in set(images.shapes.values()):
                Unwarp(transform).map(shape)
        if images.failed:  # a stray file, or one of many?
            decode(spread(len(test), MANY))
            test.problems.append(
                f"at least {len(images.failed):,} of its images cannot be read, and will get a fallback. "
                + images.failed[min(images.failed)]
            )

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

    def _questions(self) -> dict[str, str | None] | None:
        """Fingerprints of what this run's submission answers, by which it is known for current or stale."""
        if not (self.test or self.absent):
            return None
        sample = digest(self.sample.cells.to_csv()) if self.sample else None
        # The fingerprint of a recipe's own `load` covers its code, so it would differ for the same files.
        own = self.experiment.recipe.reader(self.experiment.settings).defines("load")
        return {"sample": sample, "images": self.test.source.fingerprint() if self.test and not own else None}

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
            truth.store(self.experiment, self.run)

    def _predict(self, test: ImageTable, device: Device, clock: Clock) -> None:
        """A pause keeps what is predicted so far."""
        run, config = self.run, self.experiment.settings
        clock.require("first validation")
        models, groups = RunModels(run, test, config, device), Groups(test, config.average_by)
        writer, collector = Writer(models.task, test, groups), predictions.Collector(predictions.room_in(run))
        # Scoring swaps the images for a hidden set, perhaps under the same names.
        model = run.status["step"], run.recipe
        asked = test.source.fingerprint(), model, config.tta, config.batch_size, config.mask_size
        key = hashlib.sha256(repr(asked).encode()).hexdigest()

        def keep_time() -> None:
            reason = clock.objection("prediction")
            if reason:
                self._save_partial(key, stream, writer, collector)
                run.note(progress=f"{stream.images_done} images predicted")
                raise Paused(reason)

        stream = ModelStream(models, groups.of_row, keep_time)
        self._load_partial(key, stream, writer, collector)
        progress = Progress("Predicting", len(test), stream.images_done)
        with contextlib.closing(stream), contextlib.closing(progress):
            for (chunk,) in chunks([stream], groups.count, writer.done):
                writer.add(chunk)
                collector.add(np.nan_to_num(chunk.values), chunk.sizes or ())
                progress.update(stream.images_done)
        writer.write(self.out)
        warn_of_fallback(stream.failed, test.schema.kind.masks)
        (run.folder / PARTIAL).unlink(missing_ok=True)
        fallback = {group: writer.fallback()[0] for group in writer.waiting}
        usual = models.task.without_recipe() is not None
        predictions.store(run, collector.finish(test, groups.of_row, fallback, usual))

    def _save_partial(self, key: str, stream: ModelStream, writer: Writer, collector: predictions.Collector) -> None:
        state = {
            "version": PARTIAL_VERSION,
            "key": key,
            "batches": stream.batches_done,
            "held": stream.held,
            "tables": writer.tables,
            "raw": collector.state_dict(),
            "fallback": {
                "failed": stream.failed,
                "waiting": writer.waiting,
                "total": writer.total,
                "count": writer.count,
            },
        }
        checkpoint.write_state(self.run.folder / PARTIAL, checkpoint.snapshot(state))

    def _load_partial(self, key: str, stream: ModelStream, writer: Writer, collector: predictions.Collector) -> None:
        """Without a file that fits, prediction simply starts over."""
        try:
            state = checkpoint.read_state(self.run.folder / PARTIAL)
        except Damaged:  # or absent
            return
        fits = state.get("version", 1) == PARTIAL_VERSION and state["key"] == key and "raw" in state
        if fits and writer.restore(state["tables"], state["fallback"]):
            collector.load_state_dict(state["raw"])
            stream.batches_done, stream.held = state["batches"], state["held"]
            stream.failed = state["fallback"]["failed"]
