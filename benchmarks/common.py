"""What the parts of the benchmark share."""

import contextlib
import io
import statistics
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.data.image_table import ImageTable
from kitlib.data.schema import Schema
from kitlib.loading.source import Source

ROOT = Path(__file__).resolve().parent.parent
Row = tuple[str, str, str, bool]  # name, measured, target, met


class Repeated(Source):
    """A few real pictures, over and over."""

    def __init__(self, pictures, count):
        self.pictures, self.count = pictures, count

    def __len__(self):
        return self.count

    def fetch(self, index):
        return self.pictures[index % len(self.pictures)]

    def name(self, index):
        return f"picture {index}"

    def fingerprint(self):
        return f"{len(self.pictures)} {self.count}"


def dataset(source):
    table = pd.DataFrame({"id": [str(row) for row in range(len(source))]})
    return ImageTable(table, source, Schema("binary", "id", ["label"], ["0", "1"]), np.arange(len(source)) % 2)


def repeated(pictures, count):
    return dataset(Repeated(pictures, count))


def retina(data):
    return sorted((data / "retina" / "train").glob("*.jpg"))


def spread(values, form=".1f"):
    """The median, then the lowest and the highest."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def times(name, ours, theirs, target, form=".1f"):
    """A row for speeds that were measured in turns, from the ratio within each turn."""
    ratios = [first / second for first, second in zip(ours, theirs, strict=True)]
    return name, f"{spread(ratios, form)} times", f"{target} times", statistics.median(ratios) >= target


def quietly():
    return contextlib.redirect_stdout(io.StringIO())
