"""The cells of a target column, as numbers or as classes."""

import re
import unicodedata

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.tables import BLANKS, listed, numbers, stray

FEW = 20  # whole numbers within this span are classes
CLASS_WORDS = frozenset({"id", "class", "category", "label", "labels"})  # in a column's name, so are any others
_TRUTH = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}


def digits(cells: pd.Series) -> pd.Series:
    """With 1 for yes and 0 for no."""
    return cells.map({cell: _TRUTH.get(str(cell).lower(), str(cell)) for cell in pd.unique(cells)})


def values(cells: pd.Series, task: str | None, where: str) -> np.ndarray:
    """As float64, with NaN where there is none."""
    cells = digits(cells)
    found = numbers(cells)
    if found is None:
        odd = stray(cells) or next((cell for cell in cells if numbers(pd.Series([cell])) is None), cells.iloc[0])
        raise UserError(
            f"{where}: {brief(cells.name)} holds {brief(odd)!r}, which is not a plain number.\n"
            f"For {task}, write numbers as in 1234.5, or choose another task."
        )
    found = np.where(np.isfinite(found), found, np.nan)
    if (np.abs(found) > np.finfo(np.float32).max).any():
        largest = cells.iloc[int(np.nanargmax(np.abs(found)))]
        raise UserError(
            f"{where}: {brief(cells.name)} holds {brief(largest)!r}, which is too large to train on.\n"
            "Mend it, or scale the column down."
        )
    return found


def spelling(label: str) -> str:
    """3.0 is the class 3: a column with a blank in it is often saved that way."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def composed(label: str) -> str:
    """The same for an accented letter and for that letter followed by its accent, as macOS names folders."""
    return unicodedata.normalize("NFC", label)


def one_form(labels: list[str], sample: pd.DataFrame) -> dict[str, str]:
    """For each label, the Unicode form that stands for it: the sample submission's, or else the first one met."""
    preferred: list[str] = []
    if not all(label.isascii() for label in labels):
        texts = [*sample.columns, *pd.unique(sample.to_numpy().ravel())]
        preferred = [*texts, *(word for text in texts for word in re.split(r"[ |;,]", text))]
    forms = {composed(label): label for label in reversed([*preferred, *labels])}
    return {label: forms[composed(label)] for label in labels}


def folded(label: str) -> str:
    """What the spellings of one class have in common."""
    return " ".join(composed(spelling(label)).casefold().split())


def in_order(found: list[str], given: tuple[str, ...], name: str, where: str) -> list[str]:
    """The classes that the user gave, as the data spells them."""
    spelled = {folded(label): label for label in found}
    classes = [label if label in found else spelled.get(folded(label), spelling(label)) for label in given]
    if others := [label for label in found if label not in classes]:
        raise UserError(
            f"{where}: {brief(name)} holds {listed(others, 8)}, and `classes` has only {listed(given, 8)}.\n"
            "Add what is missing to `classes`, or mend the labels."
        )
    return classes


def check_classes(name: str, classes: list[str], where: str, problems: list[str], least: int = 2) -> None:
    if not classes:
        raise UserError(
            f"{where}: no row has a label in {brief(name)}.\nFill them in, or set target= to another column."
        )
    if len(classes) < least:
        raise UserError(
            f"{where}: every row has the same {brief(name)}, {listed(classes)}.\nTraining needs two classes."
        )
    folded = pd.Series([" ".join(label.casefold().split()) for label in classes])
    if alike := [label for label, twin in zip(classes, folded.duplicated(keep=False), strict=True) if twin]:
        problems.append(f"{where}: these classes differ only in case or spacing, and are kept apart: {listed(alike)}.")
    if vague := [label for label in classes if label.lower() in BLANKS - {"none"}]:
        problems.append(
            f"{where}: {listed(vague)} in {brief(name)} counts as a class. Clear the cells if it means no label."
        )


def unclear(where: str, name: str, cause: str, *tasks: str) -> UserError:
    choices = " or ".join(f'task="{task}"' for task in tasks)
    return UserError(f"{where}: the task is unclear, because {name} {cause}.\nSet {choices}.")
