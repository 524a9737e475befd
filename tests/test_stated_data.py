"""What the files state is read or asked about, also where it is spelled or placed unusually."""

import numpy as np
import pandas as pd
import pytest
from laying import lay
from PIL import Image

import kitlib as kit

IDS = [f"i{number}" for number in range(12)]
PARTS = [f"part_{at // 6}/{name}.png" for at, name in enumerate(IDS)]
TABLE = pd.DataFrame({"image": IDS, "dx": ["nv", "mel", "bkl"] * 4})


def draw(root, *names, top=0):
    mask = np.zeros((5, 6), np.uint8)
    mask[top, 1:4] = 255
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(root / name)


def areas(data):
    return sorted(int(data.masks.load(row, (5, 6), (5, 6)).sum()) for row in range(len(data)))


def labelled(root, **columns):
    text = pd.DataFrame({"id": IDS, **columns}).to_csv(index=False)
    return lay(root, *(f"train/{name}.png" for name in IDS), train=text)


@pytest.mark.parametrize("name", ["info.parquet", "csv/info.csv", "labels/info.csv"])
def test_a_table_that_names_the_images_is_asked_about_and_read(tmp_path, name):
    path = lay(tmp_path, *PARTS) / name
    path.parent.mkdir(exist_ok=True)
    (TABLE.to_parquet if name.endswith("parquet") else TABLE.to_csv)(path, index=False)
    with pytest.raises(kit.UserError, match="in dx"):
        kit.read(tmp_path)
    assert kit.read(tmp_path, target="dx").schema.classes == ["bkl", "mel", "nv"]


@pytest.mark.parametrize("name", ["data.json", "list.txt", "diagnoses.xlsx", "part_0/info.csv"])
def test_another_file_that_describes_the_images_is_asked_about(tmp_path, name):
    (lay(tmp_path, *PARTS) / name).write_text(TABLE.to_json() if name.endswith("json") else TABLE.to_csv(index=False))
    with pytest.raises(kit.UserError, match="describe"):
        kit.read(tmp_path)
    assert kit.read(tmp_path, target="label").schema.classes == ["part_0", "part_1"]


def test_a_licence_that_lists_the_images_is_no_table(tmp_path):
    (lay(tmp_path, *PARTS) / "LICENSE.txt").write_text("\n".join(f"{name} CC-BY" for name in PARTS))
    assert len(kit.read(tmp_path)) == 12


@pytest.mark.parametrize("folder", ["Testing", "test1", "Test Images", "validation", "unlabeled"])
def test_a_folder_that_is_called_as_a_split_is_not_taken_for_a_class(tmp_path, folder):
    with pytest.raises(kit.UserError, match=f"{folder} may be no class"):
        kit.read(lay(tmp_path, "cat/a.png", "dog/b.png", f"{folder}/c.png"))


def test_each_class_folder_may_hold_images_and_masks(tmp_path):
    lay(tmp_path, *(f"{label}/images/{name}.png" for label in "ab" for name in IDS))
    draw(tmp_path, *(f"{label}/masks/{name}.png" for label in "ab" for name in IDS))
    assert len(kit.read(tmp_path, target="label")) == 24
    assert areas(kit.read(tmp_path, task="segmentation")) == [3] * 24


@pytest.mark.parametrize("folder", ["images", "masks"])
@pytest.mark.parametrize(("first", "second"), [("_seg", "_1"), ("_Mask", "_2"), ("_masks", " (1)")])
def test_a_numbered_second_mask_is_joined(tmp_path, folder, first, second):
    lay(tmp_path, *(f"images/{name}.png" for name in IDS))
    draw(tmp_path, *(f"{folder}/{name}{first}.png" for name in IDS))
    draw(tmp_path, f"{folder}/i7{first}{second}.png", top=3)
    assert areas(kit.read(tmp_path, task="segmentation")) == [3] * 11 + [6]


@pytest.mark.parametrize(("first", "second"), [("", "_1"), ("_mask", "_b")])
def test_any_other_second_mask_is_asked_about(tmp_path, first, second):
    lay(tmp_path, *(f"images/{name}.png" for name in IDS))
    draw(tmp_path, *(f"masks/{name}{first}.png" for name in IDS))
    draw(tmp_path, f"masks/i7{first}{second}.png", top=3)
    with pytest.raises(kit.UserError, match=f"i7{first}{second} a second mask"):
        kit.read(tmp_path)
    assert areas(kit.read(tmp_path, mask_classes="one")) == [3] * 11 + [6]


@pytest.mark.parametrize(
    ("cells", "masks"), [(["6 2 11 2 16 2"] * 12, True), (["1 2", "3 5 9 12 25 27", "1 3"] * 4, False)]
)
def test_short_run_lengths_are_told_from_lists_of_classes(tmp_path, cells, masks):
    assert kit.read(labelled(tmp_path, annotation=cells), rle_order="columns").schema.kind.masks == masks


def test_words_are_no_run_lengths(tmp_path):
    with pytest.raises(kit.UserError, match="'cat' is no mask"):
        kit.read(labelled(tmp_path, label=["cat", "dog"] * 6), task="segmentation", rle_order="columns")


def test_words_may_be_joined_in_several_ways(tmp_path):
    labels = ["sea lion"] * 4 + ["sea_lion", "Sea-Lion", "N.A", "dog\N{ZERO WIDTH SPACE}"] + ["dog"] * 4
    assert kit.read(labelled(tmp_path, label=labels), missing="skip").schema.classes == ["dog", "sea lion"]
