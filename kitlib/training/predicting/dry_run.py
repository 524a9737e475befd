"""What would stop the submission, found before the first step rather than after the last."""

import numpy as np

from kitlib.base import machine
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.threads import overlapped
from kitlib.feed.dataset import Dataset
from kitlib.pictures.disk import spread
from kitlib.readers import testset
from kitlib.readers.sample import Sample
from kitlib.tasks.submission import as_submitted, task_for
from kitlib.training.experiment import Experiment, averaging_groups
from kitlib.training.predicting import fallback
from kitlib.training.predicting.prediction import require_views, with_ids

FEW = 8  # test images that are decoded
MANY = 1000  # test images that are decoded once one of the few has failed


def read_test(experiment: Experiment) -> tuple[Dataset | None, Location | None, str | None]:
    """The test data and its sample, or else why there will be no submission, if the user may expect one."""
    given, data = experiment.settings, experiment.data
    path, sample = given.test or data.test, given.sample or data.sample
    if not path:
        if given.sample:
            raise UserError(f"sample={given.sample!r} is set, but no test data was found.\nSet `test` as well.")
        hint = data.sample or testset.named_test(given.data or "", data.schema)
        problem = f"no test images were found, although there is {hint}.\nSet `test` to the folder that holds them."
        return None, None, problem if hint else None
    try:
        test = testset.read_test(path, data.schema, sample, given.images)
        _decode_some(experiment, test)
        _submit_zeros(experiment, test, Sample.read(sample))
    except UserError as error:
        if given.test or given.sample or given.tta > 1 or experiment.host.scoring:
            raise
        return None, None, f"the test data beside the training data cannot be used:\n{error}"
    return test, sample, None


def _decode_some(experiment: Experiment, test: Dataset) -> None:
    images = fallback.TestImages(test, experiment.cache_size, experiment.recipe.preprocess)

    def decode(rows: list[int]) -> None:
        for _ in overlapped(lambda at: images.example(rows[at]), len(rows), machine.cores()):
            fallback.require_few(dict(images.failed), min(len(test), MANY))

    decode(spread(len(test), FEW))
    if images.failed:  # a stray file, or one of many?
        decode(spread(len(test), MANY))
        test.problems.append(
            f"at least {len(images.failed):,} of its images cannot be read, and will get a fallback. "
            + images.failed[min(images.failed)]
        )


def _submit_zeros(experiment: Experiment, test: Dataset, sample: Sample | None) -> None:
    given, schema = experiment.settings, experiment.data.schema
    task = task_for(experiment.task(experiment.chosen_folds[0]), schema, test.ids, sample)
    require_views(given.tta, given.size)
    task.meta(test.table)
    averaging_groups(test, given.average_by)
    table = with_ids(task.table(task.blank()), test.ids, np.zeros(len(test), int))
    as_submitted(task, schema, table, sample)  # refuses a sample with an id or a column that cannot be filled
