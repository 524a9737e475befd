import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kitlib.base.errors import UserError
from kitlib.data.folds import Splitter
from kitlib.data.image_table import TRAIN_ONLY, VALIDATION, ImageTable
from kitlib.data.reader import read
from kitlib.data.schema import Schema


def dataset(targets, task="multiclass", groups=None, roles=None, **columns):
    table = pd.DataFrame({"id": np.arange(len(targets)), **columns})
    groups, roles = (None if values is None else np.array(values) for values in (groups, roles))
    return ImageTable(table, None, Schema(task, "id"), np.array(targets), groups=groups, roles=roles)


def spread(folds, rows):
    return np.ptp(np.bincount(folds[rows], minlength=folds.max() + 1))


@given(st.lists(st.integers(0, 5), min_size=6, max_size=60), st.integers(2, 6), st.integers(0, 2**32 - 1))
def test_every_class_is_spread_evenly(targets, count, seed):
    data = dataset(targets)
    folds = Splitter(data).assign(count, seed)
    assert folds.dtype == np.int8 and set(folds) == set(range(count)) and spread(folds, slice(None)) <= 1
    assert all(spread(folds, data.targets == label) <= 1 for label in set(targets))
    assert (folds == Splitter(data).assign(count, seed)).all()


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12), st.booleans()), min_size=1, max_size=50),
    st.integers(2, 5),
)
def test_groups_stay_whole_no_fold_is_empty_and_external_rows_are_never_validated(rows, count):
    targets, groups, external = map(np.array, zip(*rows, (0, 0, False), strict=True))
    data = dataset(targets, groups=groups, roles=external * TRAIN_ONLY)
    if len(set(groups[~external])) < count:
        with pytest.raises(UserError, match=f"groups cannot make {count} folds"):
            Splitter(data).assign(count, 0)
        return
    folds = Splitter(data).assign(count, 0)
    assert (folds[external] == -1).all() and set(folds[~external]) == set(range(count))
    assert pd.Series(folds[~external]).groupby(groups[~external]).nunique().max() == 1


def test_real_patients_get_the_same_folds_under_every_library_version(shared):
    data = read(shared / "chest", target="projection", group="patient_id")
    folds = Splitter(data).assign(5, 0)
    assert data.table.assign(fold=folds).groupby("patient_id").fold.nunique().max() == 1
    assert spread(folds, data.targets == 1) <= 2 and spread(folds, data.targets == 0) <= 2
    assert "".join(map(str, folds[::4])) == "204020000224431134440241322333"
    assert (folds != Splitter(data).assign(5, 1)).any()


def test_rare_labels_masks_and_extreme_values_reach_every_fold():
    hot = np.zeros((100, 3), np.float32)
    hot[:70, 0], hot[60:65, 1], hot[90:95, 2] = 1, 1, 1
    masks = dataset(hot, "segmentation")
    masks.targets, masks.present = None, hot > 0
    for data in (dataset(hot, "multilabel"), masks):
        folds = Splitter(data).assign(5, 0)
        assert sorted(folds[60:65]) == sorted(folds[90:95]) == [0, 1, 2, 3, 4]
    folds = Splitter(dataset(np.exp(np.arange(100) / 9)[:, None], "regression")).assign(5, 0)
    assert sorted(folds[:5]) == sorted(folds[-5:]) == [0, 1, 2, 3, 4]


def test_many_products_in_thousands_of_classes():
    random = np.random.RandomState(0)
    groups = np.repeat(np.arange(200_000), random.randint(1, 5, 200_000))
    labels = random.zipf(1.3, 200_000) % 5270
    folds = Splitter(dataset(labels[groups], groups=groups)).assign(5, 0)
    of_product = folds[np.unique(groups, return_index=True)[1]]
    assert (of_product[groups] == folds).all()
    assert np.ptp(pd.crosstab(labels, of_product).to_numpy(), axis=1).max() <= 1


def test_one_fold_is_the_given_split_or_a_fifth():
    given = dataset([0, 1] * 5, roles=[0] * 6 + [VALIDATION] * 3 + [TRAIN_ONLY])
    assert Splitter(given).assign(1, 0).tolist() == [-1] * 6 + [0] * 3 + [-1]
    plain = dataset([0, 1] * 10)
    assert (Splitter(plain).assign(1, 0) == Splitter(plain).assign(5, 0)).all()
    assert sorted(Splitter(dataset([0, 1, 0])).assign(1, 0)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "0", "-1", "2.0"], [1, 0, -1, 2]),
        (["10", "2", "1", ""], [2, 1, 0, -1]),
        (["train", "Valid", "train", "train"], [-1, 0, -1, -1]),
        (["train", "test", "train", "train"], [-1, 0, -1, -1]),
        (["train", "1", "0", "train"], [-1, 1, 0, -1]),
    ],
)
def test_the_users_column(cells, expected):
    assert Splitter(dataset([0, 1, 0, 1], Fold=cells)).assign(5, 0, "fold").tolist() == expected


@pytest.mark.parametrize(("name", "expected"), [("is_valid", [0, -1, 0, -1]), ("is_train", [-1, 0, -1, 0])])
def test_a_column_of_true_and_false_means_what_its_name_says(name, expected):
    assert Splitter(dataset([0, 0, 1, 1], **{name: ["True", "False"] * 2})).assign(5, 0, name).tolist() == expected


def test_a_column_that_cannot_be_folds_is_refused():
    with pytest.raises(UserError, match="cannot be folds"):
        Splitter(dataset([0, 1], fold=["0", "0"])).assign(5, 0, "fold")
    with pytest.raises(UserError, match="only train and val"):
        Splitter(dataset([0, 1, 0], fold=["train", "val", "test"])).assign(5, 0, "fold")
