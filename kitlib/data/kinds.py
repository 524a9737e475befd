"""The tasks by name, and what each one's data holds. Other code asks that, and compares no names."""

from typing import NamedTuple


class Kind(NamedTuple):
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
