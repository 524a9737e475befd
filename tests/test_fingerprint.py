"""An edited `preprocess` or `load` never gets the old pixels, and other edits never cost the cache."""

import json
import linecache
import os
import shutil
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
from feed_helpers import Pictures, builder_for, dataset, flowers

import kitlib as kit
from kitlib.base.errors import UserError
from kitlib.loading.cache import Store, pack
from kitlib.loading.fingerprint import identify
from kitlib.loading.prepare import prepare, stream
from kitlib.training.recipe import Recipe

FIXTURES = Path(__file__).parent / "fixtures"
TEXT = '''
import dataclasses, functools
import cv2
import numpy as np

class CFG:
    lr = 0.001
    border = 1

@dataclasses.dataclass
class Tint:
    amount: int = 3

    def __call__(self, image):
        return image | self.amount

CFG.border = 2
OPTIONS = {"gain": 5, "epochs": 10}
ORDER = [0, 1, 2]
ORDER.reverse()
TABLE = np.arange(256, dtype=np.uint8)
TABLE[255] = 250
clahe = cv2.createCLAHE()
clahe.setClipLimit(2)
tint = Tint(amount=4)

@functools.cache
def margin():
    return len("a b") + len(f"{CFG.border:>{2}}")

def crop(image, left=6):
    if image.shape[0] > 999:
        image = image[::2]
        image = image[1:]
    return image[CFG.border : -margin(), left:]

def preprocess(image):
    """Crop and equalise."""
    planes = [clahe.apply(TABLE[crop(image)[..., plane]]) for plane in ORDER]
    return tint(np.dstack(planes) // OPTIONS["gain"])

def fit(fold):
    print(CFG.lr, OPTIONS["epochs"])
'''
EDITS = [
    ("        image = image[1:]", "    image = image[1:]"),
    ("CFG.border = 2", "CFG.border = 4"),
    ("ORDER.reverse()", "ORDER.sort()"),
    ("TABLE[255] = 250", "TABLE[255] = 251"),
    ('"gain": 5', '"gain": 6'),
    ('"a b"', '"a  b"'),
    ("left=6", "left=7"),
    ("amount=4", "amount=8"),
    ("image | self", "image & self"),
    ("np.dstack", "np.hstack"),
]
HARMLESS = [
    ("import cv2", "import cv2  # a comment\n\n\nimport math"),
    ("lr = 0.001", "lr = 0.002"),
    ('"epochs": 10', '"epochs": 20'),
    ("print(", "repr("),
    ('    """Crop and equalise."""\n', ""),
]


def from_recipe(text):
    return Recipe(text).preprocess


def from_cell(text):
    scope = {"__name__": "notebook"}
    name = f"<cell {hash(text)}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # as IPython keeps a cell
    exec(compile(text, name, "exec"), scope)
    return scope["preprocess"]


def identity(made_by, text):
    return from_recipe(text).identity if made_by is from_recipe else identify(from_cell(text)).identity


@pytest.fixture
def data(shared):
    return dataset(Pictures([cv2.resize(cv2.imread(str(path)), (72, 48)) for path in flowers(shared, 40)]))


def pixels(cache):
    return np.stack([cache.image(row) for row in range(len(cache))])


def stored_bytes(folder):
    return [path.read_bytes() for path in sorted(folder.rglob("i*.bin"))]


@pytest.mark.parametrize("made_by", [from_recipe, from_cell])
@pytest.mark.parametrize("edit", EDITS + HARMLESS)
def test_only_what_decides_the_pixels_changes_the_fingerprint(made_by, edit):
    assert edit[0] in TEXT
    assert (identity(made_by, TEXT.replace(*edit)) == identity(made_by, TEXT)) == (edit in HARMLESS)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_shows_also_without_the_source(edit):
    scopes = {}, {}
    exec(TEXT, scopes[0])
    exec(TEXT.replace(*edit), scopes[1])
    assert identify(scopes[0]["preprocess"]).identity != identify(scopes[1]["preprocess"]).identity


def test_a_recipe_has_this_fingerprint_under_every_python():
    assert from_recipe(TEXT).identity == "6b6d162054e4f94a75bc999a92fd4126"


def test_an_edit_gives_new_pixels_to_a_recipe_to_prepare_and_to_load(data, tmp_path):
    for text in TEXT, TEXT.replace(*EDITS[1]):
        expected = pixels(stream(data, (16, 16), from_cell(text)))
        for made_by in from_recipe, from_cell:
            assert np.array_equal(pixels(prepare(data, (16, 16), tmp_path, preprocess=made_by(text))), expected)
        assert np.array_equal(kit.cached(data.source.pictures, (16, 16), tmp_path, from_cell(text)), expected)


def test_a_value_counts_though_a_list_with_a_longer_name_is_appended_to():
    text = "bands = [0]\ndef preprocess(image):\n    kept_bands = []\n    kept_bands.append(image[..., bands])"
    assert identify(from_cell(text)).identity != identify(from_cell(text.replace("[0]", "[1]"))).identity


def test_a_shared_clahe_is_used_by_one_thread_at_a_time(data, tmp_path):
    clahe, busy, overlaps = cv2.createCLAHE(), threading.Lock(), []

    def preprocess(image):
        alone = busy.acquire(blocking=False)
        overlaps.append(not alone)
        result = clahe.apply(cv2.resize(image[..., 0], (600, 400)))
        if alone:
            busy.release()
        return result

    prepare(data, 16, tmp_path, preprocess=preprocess, workers=4)
    assert overlaps and not any(overlaps)


UNSEEN = "import os\ndef preprocess(image):\n    image[:4, :4] = int(os.environ['CORNER'])\n    return image"


def stop_at_20(done, total, kept):
    if done >= 20:
        raise TimeoutError


@pytest.mark.parametrize("storage", ["raw", "jpeg"])
@pytest.mark.parametrize("made_by", [from_recipe, from_cell])
def test_a_change_that_only_pixels_show_gets_a_new_cache(data, tmp_path, monkeypatch, made_by, storage):
    def builder(folder, **options):
        return builder_for(data, 32, tmp_path / folder, made_by(UNSEEN), storage=storage, **options)

    monkeypatch.setenv("CORNER", "0")
    builder("old").build()
    with pytest.raises(TimeoutError):
        builder("half", tick=stop_at_20).build()
    monkeypatch.setenv("CORNER", "255")
    assert builder("new", reuse=[tmp_path / "old"]).build().image(1)[0, 0].min() > 200
    for folder in "old", "half":
        before = stored_bytes(next((tmp_path / folder).iterdir()))
        cache = builder(folder).build()
        assert pixels(cache)[:, 0, 0].min() > 200 and builder(folder).build().folder == cache.folder
        assert stored_bytes(min((tmp_path / folder).iterdir())) == before


def test_a_random_preprocess_is_said_and_keeps_its_cache(data, tmp_path, capsys):
    text = "import random\ndef preprocess(image): return image // 2 + random.randrange(128)"
    first = pixels(prepare(data, (16, 16), tmp_path, preprocess=from_recipe(text)))
    assert np.array_equal(pixels(prepare(data, (16, 16), tmp_path, preprocess=from_recipe(text))), first)
    assert capsys.readouterr().err.count("Move that to `augment`") == 2


def test_a_preprocess_that_gives_other_pixels_in_threads_is_refused(data, tmp_path):
    def preprocess(image):
        return image if threading.current_thread() is threading.main_thread() else 255 - image

    with pytest.raises(UserError, match="several threads"):
        prepare(data, 16, tmp_path, preprocess=preprocess)


class Released:
    """A copy of a cache that kitlib 0.1.0 wrote."""

    def __init__(self, made_by, folder):
        fixture, self.made_by = FIXTURES / "preprocess-0.1.0", made_by
        part = "recipe" if made_by is from_recipe else "python-3.11"
        self.folder = shutil.copytree(fixture / part, folder)
        self.text, self.data = (fixture / "recipe.txt").read_text(), kit.read(FIXTURES / "version-1/digits.csv")
        self.bytes = stored_bytes(folder)

    def build(self, folder=None, edit=("", ""), **options):
        preprocess = self.made_by(self.text.replace(*edit))
        return builder_for(self.data, 8, folder or self.folder, preprocess, **options).build()


@pytest.fixture(params=[from_recipe, from_cell])
def released(request, tmp_path):
    return Released(request.param, tmp_path / "released")


def test_a_released_cache_is_found_and_carried_over(released, tmp_path, capsys):
    released.build(tmp_path / "next", reuse=[released.folder])
    capsys.readouterr()
    released.build()
    released.build()
    assert capsys.readouterr() == ("", "")
    assert stored_bytes(released.folder) == stored_bytes(tmp_path / "next") == released.bytes


def test_a_half_built_released_cache_goes_on_in_place(released):
    os.truncate(next(released.folder.glob("*/index.bin")), 400)
    released.build()
    assert stored_bytes(released.folder) == released.bytes


def test_an_edit_that_the_released_name_missed_gets_a_new_cache(released):
    edit = "CFG.border = 2", "CFG.border = 4"
    expected = stream(released.data, 8, from_cell(released.text.replace(*edit)))
    assert np.array_equal(pixels(released.build(edit=edit)), pixels(expected))


def test_once_opened_a_released_cache_is_left_after_an_edit_that_its_pixels_do_not_show(released):
    edit = "CFG.border = 2", "import numpy\nCFG.border = numpy.array(2)"
    assert released.build().folder != released.build(edit=edit).folder


def test_a_released_cache_that_threads_spoiled_is_kept_with_a_warning_until_an_edit(data, tmp_path, capsys):
    text = "import cv2\nclahe = cv2.createCLAHE(2, (2, 2))\ndef preprocess(image): return clahe.apply(image[..., 0])"
    sound, folder = stream(data, 32, from_recipe(text)), tmp_path / "32-raw-0123456789abcdef"
    folder.mkdir()
    examples = [sound.example(row if row % 2 else 0) for row in range(len(data))]
    with Store(folder, "raw").appending() as append:
        append([(pack(example, "raw"), (0, 0, 0, 0)) for example in examples])
    described = {"version": 1, "fingerprint": "of 0.1.0", "images": len(data), "size": 32, "storage": "raw"}
    (folder / "cache.json").write_text(json.dumps(described))
    edited = from_recipe(text + "\nclahe.setClipLimit(8)")
    assert prepare(data, 32, tmp_path, preprocess=edited).folder != folder
    assert prepare(data, 32, tmp_path, preprocess=from_recipe(text)).folder == folder
    assert "an earlier kitlib" in capsys.readouterr().err
    for _ in range(2):  # carried over, then opened where it was carried to
        builder = builder_for(data, 32, tmp_path / "next", from_recipe(text), reuse=[tmp_path])
        builder.follow_released_cache()
        carried = builder.build()
    assert stored_bytes(carried.folder) == stored_bytes(folder)


def test_another_kitlib_does_not_cost_the_cache_of_a_preprocess_that_calls_it(monkeypatch):
    text = "from kitlib.base.errors import brief\ndef preprocess(image):\n    print(brief(image))\n    return image"
    before = Recipe(text).preprocess.identity
    monkeypatch.setattr("kitlib.base.errors.LONGEST_QUOTE", 7)
    assert Recipe(text).preprocess.identity == before
