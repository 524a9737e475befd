"""How often saved versions of the GPU starter read their input, counted in the kernel and in every child process."""

import json
import os
import struct
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pandas as pd

from benchmarks.common import Row, quietly
from kitlib.base.listings import SETTLED_SECONDS
from kitlib.cli import main
from kitlib.data.formats import REMEMBERED_BYTES
from kitlib.kaggle import rehearse
from kitlib.training.run import Run

# Every Python of a session runs this. Only a scan reads a chunk of 4 MiB from a BSON file's start.
WATCHER = """
import json, os, sys

def note(event, arguments):
    if event == "os.scandir" or event == "os.listdir":
        kind, path = "listing", arguments[0]
    elif event == "open" and str(arguments[0]).endswith(".bson"):
        read = sys._getframe(1).f_locals
        kind, path = "scan" if (read.get("offset"), read.get("length")) == (0, 4 << 20) else "read", arguments[0]
    else:
        return
    if isinstance(path, (str, os.PathLike)):
        with open(os.environ["READS"], "a") as file:
            print(json.dumps([kind, os.path.realpath(path)]), file=file)

sys.addaudithook(note)
"""
QUICK = {"model": "test_efficientnet", "pretrained": False, "size": 32, "epochs": 1, "batch_size": 8, "device": "cpu"}
QUICK |= {"session_steps": 2, "hours": 0.05}


def write_products(pictures, folder):
    """A train.bson that is just large enough to count as large: each picture has zeros after its end."""

    def document(*fields):
        return struct.pack("<i", 5 + sum(map(len, fields))) + b"".join(fields) + b"\0"

    products = []
    for number, path in enumerate(pictures):
        picture = path.read_bytes().ljust(REMEMBERED_BYTES // len(pictures) + 1, b"\0")
        image = document(b"\x05picture\0" + struct.pack("<iB", len(picture), 0) + picture)
        numbers = b"\x10_id\0" + struct.pack("<i", number), b"\x10category_id\0" + struct.pack("<i", number % 2)
        products.append(document(*numbers, b"\x04imgs\0" + document(b"\x030\0" + image)))
    folder.mkdir()
    (folder / "train.bson").write_bytes(b"".join(products))
    return folder


def reads(data, folder, *settings):
    """A table for each of two saved versions, with the kind and the path of every read."""
    time.sleep(SETTLED_SECONDS)
    sets = [f"--set={name}={value}" for name, value in QUICK.items()] + [f"--set={setting}" for setting in settings]
    session = ["rehearse", f"{folder}/gpu_starter", f"--out={folder}/out", "--sessions=1"]
    tables = []
    with mock.patch.object(rehearse, "SITECUSTOMIZE", rehearse.SITECUSTOMIZE + WATCHER), quietly() as said:
        main(["bundle", "gpu_starter", f"--out={folder}", *sets])
        for number in 1, 2:
            with mock.patch.dict(os.environ, READS=str(log := folder / f"reads-{number}")):
                main([*session, f"--input=datasets/you/data={data}"])
            if Run(folder / f"out/session-{number}/output/first").status["step"] != 2 * number:
                sys.exit(said.getvalue())
            tables.append(pd.DataFrame(map(json.loads, log.read_text().splitlines()), columns=["kind", "path"]))
    return tables


def most_listings(table, data):
    """Of any one folder of the data."""
    return table[(table["kind"] == "listing") & table["path"].str.startswith(str(data))].value_counts("path").max()


def rows(data: Path, repeats: int) -> list[Row]:
    flowers = (data / "flowers").resolve()
    with tempfile.TemporaryDirectory() as name:
        products = write_products(sorted(flowers.glob("*/*.jpg"))[::16], Path(name, "products"))
        scans = [sum(table["kind"] == "scan") for table in reads(products, Path(name, "bson"), "processes=2")]
        listings = [most_listings(table, flowers) for table in reads(flowers, Path(name, "folders"), "processes=2")]
    return [
        ("scans of a large BSON file in two sessions", f"{scans[0]}, then {scans[1]}", "1, then 0", scans == [1, 0]),
        ("listings of a folder in two sessions", f"{listings[0]}, then {listings[1]}", "at most 2", max(listings) <= 2),
    ]
