"""When the reader gives up, it lists the files and prints code that works as far as they allow."""

import ast
import json

import numpy as np
import pandas as pd
import pytest
from laying import lay, pixels
from stand_ins import LAYOUTS

import kitlib as kit
from kitlib.cli import main
from kitlib.data.tables import read_table
from kitlib.readers.finding import tree
from kitlib.readers.skeleton import survey
from kitlib.readers.skeleton.code import Field, template
from kitlib.readers.testset import read_test
from kitlib.training.experiment import read_data


class Plain:
    """All that the skeletons need of kit.Competition."""

    def __init__(self, folder):
        self.folder = folder


def refusal(root):
    with pytest.raises(kit.UserError) as caught:
        read_data(kit.Config(data=root))
    return str(caught.value)


@pytest.fixture
def skeleton(monkeypatch):
    monkeypatch.setattr(kit, "Competition", Plain, raising=False)

    def skeleton(root):
        source, names = refusal(root).partition("(docs/competitions.md):\n")[2], {}
        assert len(source.splitlines()) <= 20
        exec(source, names)
        return names["Data"](root)

    return skeleton


def first_row(root, table="train"):
    return read_table(root / f"{table}.csv").iloc[0]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("planet-amazon", ["train-jpg.tar.7z", "Unpack train-jpg.tar.7z first"]),
        ("birdclef-2024", [".ogg: 48 in train_audio", "1 in test_soundscapes", "{row.filename}", "soundfile.read"]),
    ],
)
def test_what_was_found_is_listed(tmp_path, name, said):
    LAYOUTS[name](tmp_path)
    text = refusal(tmp_path)
    assert [part for part in said if part not in text] == []
    ast.parse(text.partition("(docs/competitions.md):\n")[2])


@pytest.mark.parametrize(
    ("pattern", "parts"),
    [
        ("{split}/{id}_{part}.png", ["blue", "red"]),
        ("{split}_images/{id[0]}/{id[1]}/{id}-{part}.npy", ["a", "b", "c"]),
        ("{split}/{part}/{id}.png", ["flair", "t1"]),
        ("{split}/{site}/{id}.{part}.npz", ["left", "right"]),
    ],
)
def test_a_file_for_each_channel(tmp_path, skeleton, pattern, parts):
    rows = {"train": [("k1x", "north"), ("k2y", "south")], "test": [("m3z", "east")]}
    for split, cells in rows.items():
        lay(
            tmp_path,
            *(pattern.format(split=split, id=id, site=site, part=part) for id, site in cells for part in parts),
        )
    lay(tmp_path, train="Some id,site,y\nk1x,north,0\nk2y,south,1\n", test="Some id,site\nm3z,east\n")
    data = skeleton(tmp_path)
    for split, ((id, site), *_) in rows.items():
        expected = np.dstack([pixels(pattern.format(split=split, id=id, site=site, part=part)) for part in parts])
        assert (data.load(first_row(tmp_path, split), split) == expected).all()


@pytest.mark.parametrize("pattern", ["train/{:05}/scan/Image-{}.png", "train/{}-{}.png"])
def test_any_number_of_files_make_a_stack(tmp_path, skeleton, pattern):
    lay(tmp_path, *(pattern.format(id, at) for id, count in [(107, 12), (208, 3)] for at in range(count)))
    data = skeleton(lay(tmp_path, train="name,ill\n107,yes\n208,no\n"))
    stacks = [data.load(row, "train") for _, row in read_table(tmp_path / "train.csv").iterrows()]
    assert [stack.shape for stack in stacks] == [(8, 256, 256, 1)] * 2
    assert stacks[0][-1, 0, 0, 0] == pixels(pattern.format(107, 11))[0, 0]


def test_pixels_in_one_cell(tmp_path, skeleton):
    lay(tmp_path, train=f"emotion,pixels\n3,{' '.join(['9'] * 63)} 7\n")
    assert skeleton(tmp_path).load(first_row(tmp_path), "train")[7].tolist() == [9] * 7 + [7]


def test_pixels_in_parquet_shards(tmp_path, skeleton):
    for number in 0, 1:
        pd.DataFrame({"key": [number], "0": 5 + number}).to_parquet(tmp_path / f"train_data_{number}.parquet")
    data = skeleton(lay(tmp_path, train="key,y\n0,0\n1,1\n"))
    assert data.pixels("train").loc["1"].tolist() == [6]


COCO = {
    "images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}],
    "annotations": [{"id": 9, "image_id": 2, "category_id": 7}, {"id": 8, "image_id": 1, "category_id": 3}],
}
RECORDS = [{"image": "a.png", "label": 3}, {"image": "b.png", "label": 7}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.json", json.dumps(COCO)),
        ("train.json", json.dumps(RECORDS)),
        ("meta/train.json", json.dumps({"version": 1, "rows": RECORDS})),
        ("labels.json", json.dumps({"a": 3, "b": 7})),
        ("labels.json", json.dumps({"a": {"label": 3}, "b": {"label": 7}})),
        ("train.jsonl", "\n".join(map(json.dumps, RECORDS))),
        ("train_list.txt", "a.png 3\nb.png 7\n"),
    ],
)
def test_labels_in_json_or_text(tmp_path, skeleton, name, text):
    lay(tmp_path, "train/a.png", "train/b.png", name)
    (tmp_path / name).write_text(text)
    data = kit.read(tmp_path, skeleton(tmp_path).table("train"))
    assert (data.schema.classes, data.targets.tolist()) == (["3", "7"], [0, 1])


def test_the_skeleton_for_a_herbarium_reads_both_splits(tmp_path, skeleton):
    expected = LAYOUTS["herbarium-2022"](tmp_path)
    competition = skeleton(tmp_path)
    data = kit.read(tmp_path, competition.table("train"))
    assert data.schema.classes == ["0", "1", "100", "101", "200", "201"]
    test = read_test(tmp_path, data.schema, rows=competition.table("test"))
    assert test.ids.tolist() == expected.answers.Id.astype(str).tolist()


def test_without_labels_the_table_lists_the_files(tmp_path, skeleton):
    data = skeleton(lay(tmp_path, "train/1.png", "train/2.png", "test/1.png"))
    assert data.table("train").file.tolist() == ["train/1.png", "train/2.png"]
    assert list(data.table("test")) == ["file"]


def test_inspecting_data_without_labels_says_so_and_gives_a_skeleton(tmp_path, capsys):
    lay(tmp_path, "train/1.png", "train/2.png", "test/1.png")
    (tmp_path / "polygons.json").write_text("{}")
    assert main(["inspect", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert "has no labels" in said and "polygons.json" in said and "class Data(kit.Competition)" in said


@pytest.mark.parametrize("odd", ['a"b', "a'b", "a'\"b", "{__import__}", "a\\", "é\u2028b", "class", "a\nb"])
def test_odd_names_stay_text(tmp_path, skeleton, odd):
    names = [f"train {odd}/{id}_{odd}{part}.png" for id in ("k1x", "k2y") for part in "12"]
    pd.DataFrame({odd: ["k1x", "k2y"], "y": [0, 1]}).to_csv(lay(tmp_path, *names) / "train.csv", index=False)
    assert (skeleton(tmp_path).load(first_row(tmp_path), "train") == np.dstack([*map(pixels, names[:2])])).all()


def test_any_text_survives_in_a_template():
    random = np.random.default_rng(0)
    for _ in range(300):
        before, after = ("".join(random.choice(list("a'\"\\{}\n\udc80#N "), random.integers(5))) for _ in "12")
        assert eval(template(before, Field("x"), after), {"x": "-"}) == f"{before}-{after}"
        assert eval(template(before, after)) == before + after


def test_the_look_is_bounded(tmp_path, monkeypatch):
    for number in range(3 * survey.FOLDERS):
        (tmp_path / f"train/{number}").mkdir(parents=True)
        (tmp_path / f"train/{number}/a.xyz").touch()
    limits, entries = [], tree.entries
    monkeypatch.setattr(tree, "entries", lambda folder, limit=None: limits.append(limit) or entries(folder, limit))
    assert survey.describe(survey.look(tmp_path)) == [".xyz: at least 63 in train, such as train/0/a.xyz"]
    assert limits == [survey.ENTRIES] * (survey.FOLDERS + 1)
