"""What would stop the submission, found before the first step rather than after the last."""

import numpy as np
import torch

from kitlib.base import machine
from kitlib.base.compound import pair
from kitlib.base.errors import UserError
from kitlib.base.threads import overlapped
from kitlib.data.tables import listed
from kitlib.feed.dataset import Dataset
from kitlib.loading.loader import Batch
from kitlib.loading.pipeline import steps_of
from kitlib.loading.source import spread
from kitlib.readers import testset
from kitlib.training import room
from kitlib.training.experiment import Experiment, averaging_groups
from kitlib.training.predicting import fallback
from kitlib.training.predicting.prediction import require_views, with_ids
from kitlib.training.predicting.submitting import Submitting
from kitlib.training.predicting.unwarping import Unwarping

FEW = 8  # test images that are decoded
MANY = 1000  # test images that are decoded once one of the few has failed


def read_test(experiment: Experiment) -> tuple[Dataset | None, str | None]:
    """The test data, or else why there will be no submission, if the user may expect one."""
    given, data = experiment.settings, experiment.data
    path, sample = given.test or data.test, given.sample or data.sample
    if not path:
        if given.sample:
            raise UserError(f"sample={given.sample!r} is set, but no test data was found.\nSet `test` as well.")
        hint = data.sample or testset.named_test(given.data or "", data.schema)
        problem = f"no test images were found, although there is {hint}.\nSet `test` to the folder that holds them."
        return None, problem if hint else None
    try:
        with experiment.keeping_indexes():
            test = experiment.recipe.reader(given).test(path, data.schema, sample)
        if test is None:
            return None, f"the recipe's table has no test data, although there is {sample}." if sample else None
        _decode_some(experiment, test)
        _submit_blanks(experiment, test)
    except UserError as error:
        if given.test or given.sample or given.tta > 1 or experiment.host.scoring:
            raise
        return None, f"the test data beside the training data cannot be used:\n{error}"
    return test, None


def _decode_some(experiment: Experiment, test: Dataset) -> None:
    images = fallback.TestImages(test, experiment.cache_size, experiment.recipe.preprocess, experiment.surveyed.form)

    def decode(rows: list[int]) -> None:
        for _ in overlapped(lambda at: images.example(rows[at]), len(rows), machine.cores()):
            fallback.require_few(dict(images.failed), min(len(test), MANY))

    decode(spread(len(test), FEW))
    if test.schema.kind.masks and steps_of(transform := experiment.recipe.transforms.test):
        for shape in set(images.shapes.values()):
            Unwarping(transform).map(shape)
    if images.failed:  # a stray file, or one of many?
        decode(spread(len(test), MANY))
        test.problems.append(
            f"at least {len(images.failed):,} of its images cannot be read, and will get a fallback. "
            + images.failed[min(images.failed)]
        )


def _submit_blanks(experiment: Experiment, test: Dataset) -> None:
    given = experiment.settings
    submitting = Submitting(experiment.task(experiment.chosen_folds[0]), test)
    task, sample = submitting.task, submitting.sample
    require_views(given.tta, given.size)
    task.meta(test.table)
    averaging_groups(test, given.average_by)
    blank = task.blank() if task.knows_blank() else _untrained_prediction(experiment, test)
    if blank is None:
        return
    table = with_ids(task.table(blank), test.ids, np.zeros(len(test), int))
    submission = submitting(table)  # refuses a sample with an id or a column that cannot be filled
    if sample and list(map(str, submission)) != list(sample.cells):
        test.problems.append(
            f"the recipe's submission has the columns {listed(submission, 4)}, "
            f"and {sample.name} has {listed(sample.cells, 4)}."
        )


@torch.no_grad()
def _untrained_prediction(experiment: Experiment, test: Dataset) -> np.ndarray | None:
    """Only the model can tell the shape of a recipe's own predictions. None if it does not run on the CPU."""
    config, task = experiment.config, experiment.task(experiment.chosen_folds[0])
    model, meta = room.first_model(experiment, pretrained=False).eval(), task.meta(test.table[:1])
    stack = [config.slices] if config.slices else []
    images = torch.ones(1, *stack, config.channels or 3, *pair(config.size))
    meta_rows = None if meta is None else torch.from_numpy(meta)
    batch = Batch(images, None, [test.ids.iloc[0]], meta_rows, np.zeros(1, int), torch.ones(1, dtype=torch.bool))
    try:
        return task.predictions(experiment.recipe.forward(model, batch)).nan_to_num().cpu().numpy()
    except RuntimeError:  # a fault of any other cause shows at the first step
        return None
