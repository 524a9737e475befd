"""From a table of predictions to the submission: in the sample's form, or as the recipe's Competition has it."""

import copy
from pathlib import Path

import pandas as pd

from kitlib.base.report import say
from kitlib.data.tables import Sample
from kitlib.feed.dataset import Dataset
from kitlib.tasks.contract import Task
from kitlib.tasks.submission import as_submitted, task_for, write_submission

MOST_CLASSES = 10_000  # whose probabilities a Competition's `submission` is given; more do not fit in memory


class Submitting:
    """`task` tabulates the predictions as the submission needs them."""

    def __init__(self, task: Task, test: Dataset) -> None:
        self.test, self.sample = test, Sample.read(test.sample, test.questions)
        if test.submission and task.width <= MOST_CLASSES:
            self.task = copy.copy(task)
            self.task.each_class = True
        else:
            self.task = task_for(task, test.schema, test.ids, self.sample)

    def __call__(self, table: pd.DataFrame) -> pd.DataFrame:
        own, table = self.test.submission, self.task.answered(table)
        return own(table, self.sample, self._filled) if own else self._filled(table, self.sample)

    def write(self, table: pd.DataFrame, out: Path) -> None:
        write_submission(out, self(table))
        form = self.test.sample if not self.test.submission else None
        say(f"Wrote {out}" + (f", in the form of {form}." if form else "."))

    def _filled(self, table: pd.DataFrame, sample: Sample | None) -> pd.DataFrame:
        return as_submitted(self.task, self.test.schema, table, sample)
