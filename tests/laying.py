"""Tiny data sets, written from the names of their files."""

import io
import zlib

import numpy as np
import pandas as pd
from writers import encoded

import kitlib as kit
from kitlib.data import reader
from kitlib.data.image_table import Options


def pixels(name):
    """A picture of its own for each name."""
    return np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (5, 6), np.uint8)


def content(name):
    buffer = io.BytesIO()
    if name.endswith(".npy"):
        np.save(buffer, pixels(name))
    elif name.endswith(".npz"):
        np.savez(buffer, pixels(name))
    elif name.endswith(".parquet"):
        pd.DataFrame(pixels(name)).add_prefix("c").to_parquet(buffer)
    return buffer.getvalue() or encoded(pixels(name))


def lay(root, *names, **tables):
    """A picture at each name, and a CSV file for each keyword."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content(name))
    for name, text in tables.items():
        (root / f"{name}.csv").write_text(text)
    return root


def files(data, root):
    return [data.source.name(at).removeprefix(f"{root}/") for at in range(len(data))]


def names(data):
    return [data.schema.classes[at] for at in data.targets]


def read_again(root, schema, **options):
    """As a later session of the run that stored this schema."""
    return reader.read_training(Options(data=root, **options), schema)


def read_test(path, schema, sample=None, like=None, rows=None):
    """`like` is the setting `images`, and `rows` the test table of a Competition."""
    own = None if rows is None else type("Own", (kit.Competition,), {"table": lambda self, split: rows})
    return reader.read_test(Options(images=like, competition=own), path, schema, sample)
