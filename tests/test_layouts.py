"""Finding the files: arrays, HDF5, labels in names, shared folders, and layouts that must not pass in silence."""

import numpy as np
import pandas as pd
import pytest
from writers import encoded

import kitlib as kit
from kitlib.feed.dataset import Schema
from kitlib.readers.testset import read_test


@pytest.fixture
def lay(tmp_path):
    """lay(names..., train="csv text") puts a different small picture, or other content, at each name."""
    laid = []

    def lay(*names, **tables):
        for name in names:
            laid.append(name)
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            pixels = np.full((4, 6), len(laid), np.uint8)
            if name.endswith(".npy"):
                np.save(tmp_path / name, pixels)
            else:
                (tmp_path / name).write_bytes(encoded(pixels))
        for name, text in tables.items():
            (tmp_path / f"{name}.csv").write_text(text)
        return tmp_path

    return lay


def files(data, root):
    return [data.source.name(at).removeprefix(f"{root}/") for at in range(len(data))]


# A test table of the user's own


@pytest.mark.parametrize("above", ["", "test/", "{root}/test/"])
def test_rows_stand_in_for_the_test_table(lay, above):
    root = lay("train/0/a.png", "test/0/a.png", "test/0/b.png", test="x\ny\n", sample_submission="Id,y\n1,0\n0,0\n")
    paths = [above.format(root=root) + name for name in ("0/b.png", "0/a.png")]
    rows = pd.DataFrame({"number": [0, 1], "file": paths, "licence": 0})
    test = read_test(root, Schema("binary", "file"), rows=rows)
    assert test.ids.tolist() == ["0", "1"]
    assert files(test, root) == ["test/0/b.png", "test/0/a.png"]


def test_a_sample_whose_ids_fit_two_columns_is_refused(lay):
    root = lay("test/a.png", "test/b.png", sample_submission="Id,y\n1,0\n0,0\n", test="file,p,q\na,0,1\nb,1,0\n")
    with pytest.raises(kit.UserError, match=r"several columns of test\.csv: p, q"):
        read_test(root, Schema("binary", "file"))
