"""kit.compare."""

from collections.abc import Iterable

import pandas as pd

from kitlib.api import hosting
from kitlib.api.locating import runs_at
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.training import comparing
from kitlib.training.run import Run


def compare(runs: Run | Location | Iterable[Run | Location] | None = None) -> pd.DataFrame:
    """A row for each run, the best first: its score, and the settings and the parts of the recipe that differ.

    Where scores are of other metrics, data or folds, a warning and the column `note` say so. No recipe is run.

    runs: runs, their names or folders, or a folder that holds runs; None is all that are here or attached.

    Example: kit.compare(["first", "first-exp2"])
    """
    if not (chosen := runs_at(runs, hosting.current())):
        raise UserError("The list of runs is empty.\nName at least one, or leave `runs` out.")
    return comparing.table(chosen)
