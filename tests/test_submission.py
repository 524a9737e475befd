import numpy as np
import pytest
from test_tasks import task_for

from kitlib import UserError
from kitlib.data.schema import Schema
from kitlib.data.tables import Sample
from kitlib.tasks.submission import as_submitted, write_submission


@pytest.fixture
def submit(tmp_path):
    """The lines written for a sample whose lines are given apart by semicolons."""

    def submit(task, predictions, sample, ids=("a", "b"), targets=("label",)):
        table = task.table(np.array(predictions, np.float32))
        table.insert(0, "id", list(ids))
        if sample:
            (tmp_path / "sample.csv").write_text(sample.replace(";", "\n") + "\n")
        schema = Schema(task.name, "id", list(targets), task.classes, task.schema.separator)
        form = Sample.read(sample and tmp_path / "sample.csv")
        write_submission(tmp_path / "out.csv", as_submitted(task, schema, table, form))
        return ";".join((tmp_path / "out.csv").read_text().splitlines())

    return submit


@pytest.mark.parametrize(
    ("classes", "metric", "sample", "expected"),
    [
        ("01", "auc", "image_name,target;b,0;a,0", "image_name,target;b,0.75;a,0.25"),
        ("01", "accuracy", "id,label;b,0;a,0", "id,label;b,1;a,0"),
        ("01", "accuracy", "id,label;b,0.5;a,0.5", "id,label;b,0.75;a,0.25"),
        ("01", "auc", "label,id;0,b;0,a", "label,id;0.75,b;0.25,a"),
        ("01", "auc", "id,label;b,;a,", "id,label;b,0.75;a,0.25"),
        (["cat", "dog"], "auc", "id,label;b,cat;a,cat", "id,label;b,dog;a,cat"),
        (["cat", "dog"], "accuracy", "id,label;b,0;a,0", "id,label;b,1;a,0"),
        (["cat", "dog"], "auc", "id,dog,cat;b,0,0;a,0,0", "id,dog,cat;b,0.75,0.25;a,0.25,0.75"),
        (["cat", "dog"], "auc", "id,cat;b,0;a,0", "id,cat;b,0.25;a,0.75"),
        (["cat", "dog"], "auc", None, "id,label,prob_dog;a,cat,0.25;b,dog,0.75"),
    ],
)
def test_binary_gives_probabilities_or_labels_as_sample_and_metric_imply(submit, classes, metric, sample, expected):
    assert submit(task_for("binary", classes, [0, 1], metric=metric), [[0.25], [0.75]], sample) == expected


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("_id,category_id;b,2;a,2", "_id,category_id;b,007;a,10"),
        ("id,10,2,007;b,0,0,0;a,0,0,0", "id,10,2,007;b,0.0,0.25,0.75;a,1.0,0.0,0.0"),
        ("id,c2,c007,c10;b,0,0,0;a,0,0,0", "id,c2,c007,c10;b,0.25,0.75,0.0;a,0.0,0.0,1.0"),
    ],
)
def test_multiclass_gives_a_label_or_a_column_for_each_class(submit, sample, expected):
    assert submit(task_for("multiclass", ["2", "007", "10"], [0]), [[0, 0, 1], [0.25, 0.75, 0]], sample) == expected


def test_multilabel_gives_columns_or_labels_in_one_cell(submit):
    chances, columns = [[0.75, 0.625], [0.25, 0]], "id,y,x - 1;b,0,0;a,0,0"
    task = task_for("multilabel", ["x - 1", "y"], [[0, 0]])
    assert submit(task, chances, columns) == "id,y,x - 1;b,0.0,0.25;a,0.625,0.75"
    task = task_for("multilabel", ["x - 1", "y"], [[0, 0]], metric="f1")
    assert submit(task, chances, columns) == "id,y,x - 1;b,0,0;a,1,1"
    task = task_for("multilabel", ["x - 1", "y"], [[0, 1]], metric="f1")  # every training image has a label
    assert submit(task, chances, columns) == "id,y,x - 1;b,0,1;a,1,1"
    task = task_for("multilabel", ["rust", "scab"], [[0, 0]], separator=" ")
    assert submit(task, chances, "image,labels;b,rust;a,rust") == "image,labels;b,;a,rust scab"


def test_regression_is_rounded_only_for_a_metric_on_grades(submit):
    values, sample = [[1.25], [7]], "id,grade;b,0;a,0"
    assert submit(task_for("regression", "y", [[0], [4]]), values, sample) == "id,grade;b,7.0;a,1.25"
    assert submit(task_for("regression", "y", [[0], [4]], metric="kappa"), values, sample) == "id,grade;b,4;a,1"
    task = task_for("regression", "xy", [[0, 0]])
    assert submit(task, [[1, 2], [3, 4]], "id,y,x;b,0,0;a,0,0") == "id,y,x;b,4.0,3.0;a,2.0,1.0"


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (
            "Image_Label,EncodedPixels;b_1.jpg_Red_Fish,1 1;a.jpg_Fish,1 1;a.jpg_Red_Fish,1 1;b_1.jpg_Fish,1 1",
            "Image_Label,EncodedPixels;b_1.jpg_Red_Fish,1 4;a.jpg_Fish,3 1;a.jpg_Red_Fish,;b_1.jpg_Fish,",
        ),
        ("id,rle,class;b_1,,Red_Fish;a,,Fish", "id,rle,class;b_1,1 4,Red_Fish;a,3 1,Fish"),
        ("id,Fish,Red_Fish;b_1,,;a,,", "id,Fish,Red_Fish;b_1,,1 4;a,3 1,"),
    ],
)
def test_masks_go_to_the_row_of_their_image_and_class(submit, sample, expected):
    masks = np.zeros((2, 2, 2, 2))
    masks[0, 0, 0, 1] = masks[1, 1] = 1
    ids = ["a.jpg", "b_1.jpg"] if ".jpg" in sample else ["a", "b_1"]
    assert submit(task_for("segmentation", ["Fish", "Red_Fish"]), masks, sample, ids) == expected


def test_a_mask_row_needs_a_class_only_when_there_are_several(submit):
    sample = "img,rle;b,1 1;a,1 1"
    assert submit(task_for("segmentation", "x"), np.ones((2, 1, 2, 2)), sample) == "img,rle;b,1 4;a,1 4"
    with pytest.raises(UserError, match="which class"):
        submit(task_for("segmentation", "xy"), np.ones((2, 2, 2, 2)), sample)


def test_ids_stay_text(submit):
    ids = ["007", "7", "1e5", "None", "NA", "1234567890123456789", "1.2.826.0"]
    sample = "id,y;" + ";".join(f"{name},0" for name in ids[::-1])
    written = submit(task_for("regression", "y", [[0]]), np.arange(7)[:, None], sample, ids)
    assert written.split(";")[1:] == [f"{name},{n}.0" for n, name in enumerate(ids)][::-1]


def test_an_id_without_a_prediction_is_an_error_and_writes_nothing(submit, tmp_path):
    with pytest.raises(UserError, match=r"sample.csv: 1 of 2 ids have no prediction \(first: c, row 3\)"):
        submit(task_for("regression", "y", [[0]]), [[1], [2]], "id,y;a,0;c,0")
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("kind", ["multilabel", "regression", "multiclass"])
def test_a_sample_may_ask_for_only_some_of_what_the_run_learned(submit, kind):
    classes, values = ["biopsy", "cancer", "invasive"], [[0.625, 0.25, 0.125], [0, 0.75, 0.25]]
    task = task_for(kind, classes, [0] if kind == "multiclass" else [[0, 0, 0]])
    assert submit(task, values, "id,cancer;b,0;a,0", targets=classes) == "id,cancer;b,0.75;a,0.25"
    with pytest.raises(UserError, match="columns biopsy, Cancer_, and the run predicts biopsy, cancer, invasive"):
        submit(task, values, "id,biopsy,Cancer_;b,0,0;a,0,0", targets=classes)


def test_a_class_with_the_name_of_the_label_column_is_still_a_label(submit):
    task = task_for("multiclass", ["bottle", "cap", "label"], [0])
    assert submit(task, np.eye(3)[1:], "id,label;b,cap;a,cap") == "id,label;b,label;a,cap"


def test_a_row_for_each_image_and_label_is_filled(submit):
    task, chances = task_for("multilabel", ["any", "epidural"], [[0, 0]]), [[0.75, 0.625], [0.25, 0]]
    sample = "ID,Label;ID_b_epidural,0.5;ID_b_any,0.5;ID_a_epidural,0.5;ID_a_any,0.5"
    expected = "ID,Label;ID_b_epidural,0.0;ID_b_any,0.25;ID_a_epidural,0.625;ID_a_any,0.75"
    assert submit(task, chances, sample, ["ID_a", "ID_b"]) == expected


def test_an_images_own_id_may_end_like_a_class(submit):
    sample, ids = "id,y;b_1,0;a_1,0", ["a_1", "b_1"]
    assert submit(task_for("binary", "01", [0, 1]), [[0.25], [0.75]], sample, ids) == "id,y;b_1,0.75;a_1,0.25"
    assert submit(task_for("segmentation", "1"), np.ones((2, 1, 2, 2)), sample, ids) == "id,y;b_1,1 4;a_1,1 4"


def test_what_the_sample_leaves_open_is_said(submit, capsys):
    assert submit(task_for("multiclass", "xyz", [0]), np.eye(3)[:2], "id,other,label;b,5,x") == "id,other,label;b,5,y"
    assert "does not predict other" in capsys.readouterr().err
    assert submit(task_for("multilabel", "xy", [[0, 1]]), np.eye(2), "id,target;a,0;b,0") == "id,target;a,x;b,y"
    with pytest.raises(UserError, match="a label does not fit there"):
        submit(task_for("multilabel", "xy", [[0, 1]]), np.eye(2), "id,target;a,0.5;b,0.5")
