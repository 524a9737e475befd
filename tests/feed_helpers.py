"""Small data sets for the tests of the cache and the loader."""

import threading

import numpy as np
import pandas as pd

from kitlib.data.image_table import ImageTable
from kitlib.data.schema import Schema
from kitlib.loading.prepare import Builder, survey
from kitlib.loading.source import Files, Masks, Source


class Pictures(Source):
    """Arrays in memory. It records what was fetched."""

    def __init__(self, pictures, identity="pictures"):
        self.pictures, self.identity, self.fetched = pictures, identity, []

    def __len__(self):
        return len(self.pictures)

    def fetch(self, index):
        self.fetched.append(index)
        return self.pictures[index]

    def name(self, index):
        return f"picture {index}"

    def fingerprint(self):
        return self.identity


class BrightMasks(Masks):
    """Class c is where channel c is bright, so that a mask can be checked against its warped image."""

    def __init__(self, pictures):
        self.pictures = pictures

    def load(self, index, original, size):
        assert original == size == self.pictures[index].shape[:2]
        return (self.pictures[index] > 127).astype(np.uint8)

    def fingerprint(self):
        return "bright"


def dataset(source, **more):
    source = source if isinstance(source, Source) else Files(source)
    table = pd.DataFrame({"id": [f"{row:03}" for row in range(len(source))]})
    schema = Schema("multiclass", "id", ["label"], ["a", "b", "c"])
    return ImageTable(table, source, schema, **(more or {"targets": np.arange(len(source)) % 3}))


def builder_for(data, size, folder, preprocess=None, **options):
    """As a run makes it, with the budgets and the attached folders that `kit.prepare` has no argument for."""
    return Builder(survey(data, size, preprocess, [folder, *options.get("reuse", ())]), folder, **options)


def flowers(shared, count=20):
    return sorted((shared / "flowers").glob("*/*.jpg"))[:: 800 // count][:count]


def psnr(first, second):
    error = np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-9))


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("kitlib")]
