"""What the user states about the data, and what is predicted from it. This loads only the standard library."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kitlib.base.checks import Location

RLE_ORDERS = ("columns", "rows")
MASK_CLASSES = ("each", "one")
MISSING = ("error", "skip", "empty")
NO_CLASS = -1  # of a head whose class is not known; among floats, that is NaN
# A recipe's own way to its targets. It gets the table, and the built-in way from a table to an array.
OwnTargets = Callable[[Any, Callable[[Any], Any]], Any]


class Kind(NamedTuple):
    """What the data of a task holds. Other code asks this, and compares no names of tasks."""

    one_class: bool = False  # each row is of one class
    labels: bool = False  # each row has any number of labels
    numbers: bool = False
    masks: bool = False
    heads: bool = False  # each row is of one class in each of several columns


KINDS = {
    "binary": Kind(one_class=True),
    "multiclass": Kind(one_class=True),
    "multihead": Kind(heads=True),
    "multilabel": Kind(labels=True),
    "regression": Kind(numbers=True),
    "segmentation": Kind(masks=True),
}
TASKS = tuple(KINDS)


def kind_of(task: str | None) -> Kind:
    """Data without labels holds none of these."""
    return Kind() if task is None else KINDS[task]


@dataclass
class Schema:
    """What is predicted. A run stores it as JSON, so that the class order is the same in prediction."""

    task: str | None  # one of TASKS; None without labels
    id: str  # the id column of the table
    targets: list[str] = field(default_factory=list)  # the target columns
    classes: list[str] = field(default_factory=list)  # in output order; for regression, the target columns
    separator: str | None = None  # between several labels in one cell
    suffixed: bool = True  # whether ids end in the file's extension
    array_files: bool = False  # whether a .npy file holds one image, not a whole split
    # The `labels` and `images` that the reader chose where the settings left them out. "" is for no table.
    layout: dict[str, str] = field(default_factory=dict)
    # Segmentation.
    void: bool = False  # whether masks have a last plane, after those of the classes, for pixels that are not labelled
    rle_order: str = "columns"  # one of RLE_ORDERS
    rle_relative: bool = False  # whether each run's start counts from the end of the last
    rle_empty: str = ""  # the cell of an empty mask
    row_per_object: bool = False  # in the submission
    heads: list[list[str]] = field(default_factory=list)  # the classes of each target column, where each has its own
    ordered: bool = False  # whether the order of the classes is known: from `classes`, or from a column's name
    # Only runs/migrate.py sets these, for the runs of earlier releases.
    literal: bool = False  # whether each file is an image and each spelling of a label a class
    photographs: bool = False  # whether all pixels are reduced to 8-bit grey or RGB
    plain_labels: bool = False  # whether every label is taken as hard and known, so that -1 is a number
    listed_only: bool = False  # whether images without a row of run lengths are left out, not taken as empty

    @property
    def kind(self) -> Kind:
        return kind_of(self.task)


@dataclass(frozen=True)
class Options:
    """What the settings, the recipe and an earlier session state about the data. The rest is worked out."""

    data: Location = ""
    labels: Any = None
    images: Location | None = None
    external: Sequence[Any] = ()
    test: Location | None = None
    sample: Location | None = None
    id: str | None = None
    targets: tuple[str, ...] = ()
    group: str | None = None
    task: str | None = None
    classes: tuple[str, ...] = ()
    missing: str = "error"  # or "skip"
    unlisted_empty: bool = False  # whether an image without a row of run lengths has an empty mask
    rle_order: str | None = None
    mask_classes: str | None = None
    asked: tuple[str, ...] = ()  # the sample's columns, of which the first is the likeliest name for the id
    # From the recipe.
    competition: Any = None  # its subclass of kit.Competition
    sources: Mapping[str, str] = field(default_factory=dict)  # its text, by file name
    own_targets: OwnTargets | None = None
    # From the run that goes on.
    stored: Schema | None = None

    @property
    def literal(self) -> bool:
        return self.stored is not None and self.stored.literal

    def with_missing(self, setting: str) -> "Options":
        """Under "empty", a row without its image is an error all the same."""
        return replace(self, missing="skip" if setting == "skip" else "error", unlisted_empty=setting == "empty")


# What a column's name says: which class `is_cancer` asks for, and that `cancer_prob` asks for the same thing.

_NO_AND_YES = {"no": "yes", "n": "y", "false": "true", "negative": "positive", "absent": "present"}
_NEGATIONS = {"not", "no", "non", "without", "free"}
_FILLERS = {"is", "has", "with", "of", "p", "prob", "probability", "score", "pred", "prediction", "predicted"}


def _meaning(name: str) -> tuple[set[str], bool]:
    """Its telling words in the singular, and whether they are negated."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    telling = set(words) - _NEGATIONS - _FILLERS
    return {word.removesuffix("s") for word in telling}, bool(_NEGATIONS & set(words))


def same_subject(column: str, other: str) -> bool:
    subject = _meaning(column)[0]
    return column.casefold() == other.casefold() or (bool(subject) and subject == _meaning(other)[0])


def are_numbers(classes: Sequence[str]) -> bool:
    return all(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", name) for name in classes)


def yes_of(classes: Sequence[str]) -> int | None:
    """Of two classes such as no and yes, or 0 and 1, the position of the yes."""
    if are_numbers(classes):
        return int(float(classes[1]) > float(classes[0]))
    first, second = (name.casefold() for name in classes)
    if _NO_AND_YES.get(first) == second:
        return 1
    return 0 if _NO_AND_YES.get(second) == first else None


def named_class(column: str, classes: Sequence[str], target: str) -> int | None:
    """Of two classes of the column `target`, the position of the one whose probability `column` holds, by its name."""
    (asked, negated), yes = _meaning(column), yes_of(classes)
    if yes is not None:
        return 1 - yes if same_subject(column, target) and negated != _meaning(target)[1] else None
    meanings = [_meaning(name) for name in classes]
    named = [at for at, (words, _) in enumerate(meanings) if words and words <= asked]
    alike = [at for at in named if meanings[at][1] == negated]
    if len(alike) == 1:  # also cancer beside no_cancer
        return alike[0]
    return 1 - named[0] if len(named) == 1 else None


def positive_class(classes: Sequence[str], target: str, asked: Sequence[str]) -> int | None:
    """The position of the positive one of two classes. `asked` are the sample's columns after its id."""
    if yes_of(classes) is not None:
        return yes_of(classes)
    named = {named_class(column, classes, target) for column in asked} - {None}
    return named.pop() if len(named) == 1 else named_class(target, classes, target)
