import ast
import json
import re
import subprocess
import sys

import jupytext
import nbformat
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from kaggle_tools import command, write_notebook

from kitlib.base.errors import UserError
from kitlib.kaggle import bundle
from kitlib.kaggle.notebook import Notebook, read_metadata

STARTERS = ("gpu_starter", "tpu_starter")


@pytest.fixture(scope="module")
def bundled(tmp_path_factory):
    out = tmp_path_factory.mktemp("bundled")
    options = ["--user=ada", "--competition=siim-isic-melanoma-classification", "--set=epochs=3", "--set=name=b0 large"]
    assert command(bundle, "--out", out, *options) == 0
    return out


@pytest.mark.parametrize("name", bundle.NOTEBOOKS)
def test_the_pairs_agree_and_hold_no_output(name):
    script, notebook = (jupytext.read(ROOT / "notebooks" / f"{name}.{kind}") for kind in ("py", "ipynb"))
    cells = [[(cell.cell_type, cell.source) for cell in half.cells] for half in (script, notebook)]
    assert cells[0] == cells[1], "run `make notebooks`"
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    assert notebook.metadata.kernelspec.name == "python3"


@pytest.mark.parametrize("name", STARTERS)
def test_a_starters_one_recipe_cell_is_the_default_recipe(name):
    sources = [cell["source"] for cell in Notebook(ROOT / "notebooks" / f"{name}.ipynb").code()]
    default = (ROOT / "kitlib/training/default_recipe.py").read_text()
    assert [source for source in sources if "%%recipe" in source] == ["%%recipe\n" + default.strip()]
    assert sum("kit.Config(" in source for source in sources) == 1


@pytest.mark.parametrize("name", bundle.NOTEBOOKS)
def test_a_bundled_notebook_is_valid_small_private_and_offline(bundled, name):
    notebook, metadata = Notebook(bundled / name), read_metadata(bundled / name)
    nbformat.validate(json.loads(notebook.path.read_text()))
    assert notebook.path.stat().st_size < 1_000_000
    assert notebook.code()[0]["metadata"]["jupyter"]["source_hidden"]
    assert len(notebook.cells) == len(Notebook(ROOT / "notebooks" / f"{name}.ipynb").cells) + 1
    assert metadata["id"] == "ada/" + metadata["title"].replace(" ", "-")
    assert (metadata["is_private"], metadata["enable_internet"]) == (True, False)
    assert (metadata["language"], metadata["kernel_type"]) == ("python", "notebook")
    assert metadata["competition_sources"] == ["siim-isic-melanoma-classification"]
    machine = (False, True, "TpuV5E8") if name == "tpu_starter" else (True, False, "NvidiaTeslaT4")
    assert (metadata["enable_gpu"], metadata["enable_tpu"], metadata["machine_shape"]) == machine
    if name in (*STARTERS, "own_loop", "overnight"):
        assert (notebook.settings()["epochs"], notebook.settings()["name"]) == (3, "b0 large")
        dino = ["metaresearch/dinov2/PyTorch/small/1"] if name == "overnight" else []
        assert metadata["model_sources"] == ["timm/tf-efficientnet/PyTorch/tf-efficientnet-b0/1", *dino]
        assert metadata["kernel_sources"] == []
    else:
        assert "b0 large" not in notebook.code()[2]["source"]
        assert metadata["kernel_sources"] == ["ada/kitlib-gpu-starter"] * (name != "comparison")


def test_a_starter_that_asks_for_gpus_insists_on_them(bundled):
    assert [Notebook(bundled / name).settings()["device"] for name in STARTERS] == ["cuda", "xla"]


def test_another_size_of_the_model_is_attached_or_its_tag_is_named(tmp_path, capsys):
    command(bundle, "gpu_starter", "--out", tmp_path, "--set=model=tf_efficientnet_b3.aa_in1k")
    (source,) = read_metadata(tmp_path / "gpu_starter")["model_sources"]
    assert source.endswith("/tf-efficientnet-b3/1")
    command(bundle, "gpu_starter", "--out", tmp_path, "--set=model=tf_efficientnet_b3")
    assert "It has those of tf_efficientnet_b3.aa_in1k" in capsys.readouterr().out


def test_the_library_cell_unpacks_every_module_outside_the_output(bundled, tmp_path):
    (tmp_path / "working").mkdir()
    code = Notebook(bundled / "resume").code()[0]["source"] + "\nprint(kitlib.__path__[0])"
    options = {"cwd": tmp_path / "working", "env": {"TMPDIR": str(tmp_path)}, "text": True}
    unpacked = tmp_path / subprocess.check_output([sys.executable, "-S", "-"], input=code, **options).strip()
    assert unpacked.is_relative_to(tmp_path)
    assert not list((tmp_path / "working").iterdir())
    modules = [{path.relative_to(top) for path in top.rglob("*.py")} for top in (unpacked, ROOT / "kitlib")]
    assert modules[0] == modules[1]


def test_the_library_cell_has_short_lines_and_replaces_that_of_the_first_release(tmp_path):
    released = '# kitlib 0.1.0 (MIT licence), packed so that nothing needs installing.\nb64decode("' + "A" * 999 + '")'
    command(bundle, write_notebook(tmp_path / "old.ipynb", released, "import kitlib"), "--out", tmp_path)
    library, own = (cell["source"] for cell in Notebook(tmp_path / "old").code())
    assert own == "import kitlib"
    assert max(map(len, library.splitlines())) <= 120
    assert len(library) < 600_000  # the rest of the megabyte is the user's


def test_bundling_needs_only_the_standard_library(bundled, tmp_path):
    """The workflow that publishes the notebooks installs nothing. -S hides every installed package."""
    subprocess.run([sys.executable, "-S", "-m", "kitlib", "bundle", "--out", tmp_path], cwd=ROOT, check=True)
    assert {path.stem for path in tmp_path.glob("*/*.ipynb")} == set(bundle.NOTEBOOKS)
    assert Notebook(tmp_path / "resume").encode() == Notebook(bundled / "resume").encode()


def test_own_loop_gets_the_settings_that_it_has_and_the_others_are_named(tmp_path, capsys):
    command(bundle, "--out", tmp_path, "--set=mixup=0.2", "--set=meta=sex", "--set=pretrained=False")
    assert "own_loop has no setting 'mixup'" in capsys.readouterr().out
    settings = Notebook(tmp_path / "own_loop").settings()
    assert (settings["mixup"], settings["meta"], settings["pretrained"]) == (0, ["sex"], False)
    assert read_metadata(tmp_path / "own_loop")["model_sources"] == []


def test_bundling_again_replaces_the_library_and_gives_the_same_bytes(tmp_path):
    command(bundle, "resume", "--out", tmp_path / "once")
    command(bundle, tmp_path / "once/resume", "--out", tmp_path / "twice")
    assert len({(tmp_path / out / "resume/resume.ipynb").read_bytes() for out in ("once", "twice")}) == 1


def test_a_session_that_only_builds_the_cache_asks_for_no_accelerator(tmp_path):
    (tmp_path / "mine.py").write_text("augment = None\n")
    command(bundle, "gpu_starter", "--out", tmp_path, "--set=epochs=0", "--recipe", tmp_path / "mine.py")
    metadata = read_metadata(tmp_path / "gpu_starter")
    assert (metadata["enable_gpu"], metadata["enable_tpu"], metadata["machine_shape"]) == (False, False, "")
    assert "%%recipe\naugment = None" in [cell["source"] for cell in Notebook(tmp_path / "gpu_starter").code()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set=epoch=3", "Did you mean 'epochs'"),
        ("--set=epochs=many", "whole number"),
        ("--set=lr=print(1)", "a number"),
        ("--set=only_folds=[3]", "with folds=1"),
        ("gpu_starter inference --set=epochs=3", "does not train, and has no setting 'epochs'"),
        ("inference --set=tta=many", "whole number"),
        ("own_loop --set=mixup=0.2", "has no setting 'mixup'.\nIts settings are: name, data"),
        ("own_loop --set=pretrained=false", "is text, but .* has pretrained=True"),
        ("--dataset=flowers", "OWNER/SLUG"),
        ("--competition=https://www.kaggle.com/c/digits", "names no competition"),
        ("--user=ada/first", "names no user"),
        ("--recipe=nowhere.py", "cannot be read as Python"),
        ("--recipe=binary.py", "cannot be read as Python"),
        ("--recipe=broken.py", "line 1"),
        ("resume --recipe=broken.py", "is for a starter"),
        ("starter", "cannot be read as a notebook"),
        ("untyped.ipynb", "cannot be read as a notebook"),
    ],
)
def test_mistakes_are_found_before_anything_is_written(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "binary.py").write_bytes(b"\xff\xfe")
    (tmp_path / "broken.py").write_text("def fit(:")
    (tmp_path / "untyped.ipynb").write_text('{"cells": [{"source": ""}]}')
    with pytest.raises(UserError, match=message):
        command(bundle, *arguments.split(), "--out", "out")
    assert not (tmp_path / "out").exists()


def test_a_notebook_over_kaggles_size_limit_is_refused(tmp_path):
    with pytest.raises(UserError, match="1 MB"):
        command(bundle, write_notebook(tmp_path / "large.ipynb", "# " + "x" * 10**6), "--out", tmp_path)


@given(st.text(), st.sampled_from(["target", "group", "id"]))
def test_a_setting_stays_a_literal_and_the_rest_of_the_cell_stays(tmp_path_factory, value, name):
    cell = "%time x = 'é'\nconfig = kit.Config(name='größe', target=None,  # keep (this)\n  group=f(1, 2))\nprint(x)"
    notebook = Notebook(write_notebook(tmp_path_factory.getbasetemp() / "settings.ipynb", "config = load()", cell))
    notebook.set(name, value)
    assert (notebook.settings()[name], notebook.settings()["name"]) == (value, "größe")
    assert "# keep (this)" in notebook.cells[1]["source"]
    assert notebook.cells[0]["source"] == "config = load()"


# Kaggle/docker-python's lists for both images, and what those packages themselves require.
ON_BOTH_IMAGES = {"albumentations", "cv2", "huggingface_hub", "IPython", "matplotlib", "numpy", "pandas", "PIL"}
ON_BOTH_IMAGES |= {"safetensors", "scipy", "sklearn", "timm", "torch", "torchvision", "tqdm", "charset_normalizer"}
# One of the images lacks these, so they are imported only when needed, which the last test holds.
OPTIONAL = {"pydicom", "SimpleITK", "torch_xla", "numba", "tifffile", "h5py", "pyarrow"}


def test_kitlib_imports_nothing_that_kaggles_images_lack():
    removed_in_python_3_13 = {"cgi", "chunk", "crypt", "distutils", "imghdr", "imp", "pipes", "sndhdr", "uu", "xdrlib"}
    allowed = (sys.stdlib_module_names - removed_in_python_3_13) | ON_BOTH_IMAGES | OPTIONAL | {"kitlib"}
    for file in (ROOT / "kitlib").rglob("*.py"):
        text, part = file.read_text(), file.relative_to(ROOT / "kitlib").as_posix()
        nodes = list(ast.walk(ast.parse(text)))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        names += re.findall(r'import_module\("([\w.]+)"', text)
        assert not {name.split(".")[0] for name in names} - allowed, part


@pytest.mark.slow
def test_the_library_loads_without_what_only_one_image_has():
    code = f"""
import pkgutil, sys, importlib
sys.modules.update(dict.fromkeys({[*OPTIONAL, "pymongo", "bson", "jupytext", "kaggle"]}))
import kitlib
for module in pkgutil.walk_packages(kitlib.__path__, "kitlib."):
    if module.name.rpartition(".")[2] not in ("__main__", "xla", "compiled_warp", "dicom"):
        importlib.import_module(module.name)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
