"""Tables with a row for each image and target, stray quotes, and a row of totals."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from laying import read_test
from PIL import Image

import kitlib as kit
from kitlib.data.schema import Schema
from kitlib.data.tables import read_table
from kitlib.training.experiment import read_data

IMAGES, TESTS, PARTS = ["im_1", "im_2", "im_3", "im_4"], ["t_1", "t_2"], ["dry_mass_g", "height"]
VALUES = [[0.5, 10.5], [1.5, 11.5], [2.5, 12.5], [3.5, 13.5]]


def write(root, names=IMAGES, **tables):
    for folder, own in ("train", names), ("test", TESTS):
        (root / folder).mkdir(exist_ok=True)
        for name in own:
            Image.new("RGB", (8, 8)).save(root / folder / f"{name}.png")
    for name, lines in tables.items():
        (root / f"{name}.csv").write_text("\n".join(lines) + "\n")
    return root


def long(header, line, images=IMAGES):
    rows = [(image, part, VALUES[at][place]) for place, part in enumerate(PARTS) for at, image in enumerate(images)]
    return [header, *(line.format(image=i, part=p, value=v, n=900 + n) for n, (i, p, v) in enumerate(rows))]


def as_stored(root, task, id, target):
    return read_data(kit.Config(data=root, target=target), Schema(task, id, [target], literal=True))


PLAIN = long("image,what,y", "{image},{part},{value}")
KEYED = long("key,image,site,what,target", "{image}__{part},train/{image}.png,x,{part},{value}")
FORMS = {
    "in the id": {"train": long("ID,Label", "{image}_{part},{value}")},
    "in the id, after two underscores": {"train": long("ID,Label", "{image}__{part},{value}")},
    "a row twice": {"train": [*long("ID,Label", "{image}_{part},{value}"), "im_1_height,10.5"]},
    "with a key": {"train": KEYED},
    "the sample's columns": {"train": PLAIN, "sample_submission": ["image,height,dry_mass_g", "t_1,0,0"]},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_long_table_is_read_with_a_row_for_each_image(tmp_path, form):
    data = kit.read(write(tmp_path, **FORMS[form]))
    assert (data.schema.task, data.schema.classes, data.targets.tolist()) == ("regression", PARTS, VALUES)
    assert [data.source.name(at)[-8:-4] for at in range(len(data))] == IMAGES


def test_target_names_the_column_of_values_or_some_of_the_targets(tmp_path):
    write(tmp_path, train=KEYED)
    assert kit.read(tmp_path, target="target", group="site").targets.tolist() == VALUES
    assert kit.read(tmp_path, target="height").targets.tolist() == [row[1:] for row in VALUES]


def test_a_released_run_keeps_its_row_for_each_value(tmp_path):
    data = as_stored(
        write(tmp_path, train=KEYED, sample_submission=["key,target", "t_1__height,0"]), "regression", "image", "target"
    )
    assert (data.schema.id, data.schema.classes, len(data)) == ("image", ["target"], 8)


def test_annotators_and_labels_with_a_measure_are_no_targets(tmp_path):
    assert len(kit.read(write(tmp_path, train=PLAIN), target="y", task="multiclass")) == 8
    rows = ["image,label,area", "im_1,a,1.5", "im_1,b,2.5", "im_2,a,3.5", "im_3,b,4.5", "im_4,b,5.5"]
    write(tmp_path, train=rows, sample_submission=["image,a,b", "t_1,0,0"])
    assert kit.read(tmp_path, task="multiclass").schema.targets == ["label"]


def test_two_values_for_one_target_are_refused(tmp_path):
    write(tmp_path, train=[*FORMS["in the id"]["train"], "im_1_height,7"])
    with pytest.raises(kit.UserError, match=r"two values for one target.*im_1"):
        kit.read(tmp_path)


def test_each_test_image_is_predicted_once(tmp_path):
    schema = kit.read(write(tmp_path, train=KEYED)).schema
    write(tmp_path, sample_submission=long("id,said", "{image}__{part},0", TESTS))
    assert read_test(tmp_path, schema).ids.tolist() == TESTS
    write(
        tmp_path,
        test=long("n,image,what", "{n},{image},{part}", TESTS),
        sample_submission=["row,said", "903,0", "901,0"],
    )
    test = read_test(tmp_path, schema)
    assert test.ids.tolist() == ["t_2"]
    assert test.questions.loc[["903", "901"]].to_numpy().tolist() == [["t_2", "height"], ["t_2", "dry_mass_g"]]


ROWS = ["im_1,rose,1", "im_2,iris,2", "im_3,rose,3", "im_4,iris,4"]


@pytest.mark.parametrize(
    "edits",
    [
        {1: 'im_2,"iris,2'},
        {0: 'im_1,"rose,1', 2: 'im_3,rose",3'},
        {0: 'im_1,"rose,1', 2: 'im_3,"rose,3'},
        {1: 'im_2,",2', 2: 'im_3,",3'},
        {1: '"im_2,iris,2', 3: 'im_4,iris,4"'},
        {1: 'im_2,iris,"2', 2: 'im_3",rose,3'},
    ],
)
def test_a_stray_quote_is_refused(tmp_path, edits):
    write(tmp_path, train=["id,label,n", *(edits.get(at, row) for at, row in enumerate(ROWS))])
    with pytest.raises(kit.UserError, match=r"train.csv(: a stray quote| is not a regular table)"):
        kit.read(tmp_path, target="label")


def test_a_stored_run_keeps_the_rows_that_it_began_with(tmp_path):
    write(tmp_path, train=["id,label,n", 'im_1,"rose,1', 'im_2,iris",2', *ROWS[2:]])
    assert read_table(tmp_path / "train.csv", strict=False)["id"].tolist() == ["im_1", "im_3", "im_4"]


PROSE = st.lists(st.sampled_from(["seen", " twice", "\n", '5" wide', " 12"]), max_size=6).map("".join)


@given(st.lists(st.tuples(PROSE, PROSE), min_size=1, max_size=4), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_quoted_line_breaks_and_quotes_are_read(tmp_path_factory, notes, quoting):
    rows = [[f"im_{at}", f"a{one}.", f"b{other}."] for at, (one, other) in enumerate(notes)]
    csv.writer(text := io.StringIO(), quoting=quoting).writerows([["id", "first\nnote", "second"], *rows])
    (path := tmp_path_factory.getbasetemp() / "notes.csv").write_text(text.getvalue())
    assert read_table(path).to_numpy().tolist() == rows


@pytest.mark.parametrize("total", ["Total,,10", "Grand total:,,", ",SUM,10", ",,10"])
@pytest.mark.parametrize("folder", ["", "train/"])
def test_a_total_is_named_or_skipped(tmp_path, total, folder):
    write(tmp_path, train=["id,label,n", *(folder + row for row in ROWS), total])
    with pytest.raises(kit.UserError, match=r"train.csv: 1 of 5 ids have no image .* row 6"):
        kit.read(tmp_path, target="label")
    data = kit.read(tmp_path, target="label", missing="skip")
    assert (len(data), data.schema.classes) == (4, ["iris", "rose"])
    assert "row 6" in data.problems[0]


def test_an_image_or_a_class_may_be_called_total(tmp_path):
    write(tmp_path, [*IMAGES, "total"], train=["id,label,n", *ROWS, "total,rose,10"])
    assert kit.read(tmp_path, target="label").ids.iloc[-1] == "total"
    labels = pd.DataFrame({"label": ["none", "partial", "total"], "id": IMAGES[:3]})
    assert kit.read(tmp_path, labels=labels).targets.tolist() == [0, 1, 2]


def test_a_total_beside_an_array_is_refused(tmp_path):
    np.save(tmp_path / "train.npy", np.zeros((4, 8, 8), np.uint8))
    (tmp_path / "train.csv").write_text("\n".join(["id,label,n", *ROWS, "Total,,10"]))
    with pytest.raises(kit.UserError, match=r"has 5 rows for 4 images"):
        kit.read(tmp_path, target="label")
