"""Write notebooks that carry kitlib inside them, to import into Kaggle or push there."""

import argparse
import ast
import base64
import io
import json
import lzma
import os
import re
import zipfile
from pathlib import Path
from typing import Any

import kitlib
from kitlib.base import report
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.host.inputs import HOSTED, hosted_tag
from kitlib.kaggle.notebook import METADATA, Notebook, add_set_argument

PACKAGE = Path(kitlib.__file__).parent
NOTEBOOKS = ("gpu_starter", "tpu_starter", "overnight", "own_loop", "resume", "inference", "comparison")
MAX_BYTES = 1_000_000  # the most that Kaggle accepts
GPU, TPU = "NvidiaTeslaT4", "TpuV5E8"
NO_USER = "your-username"

# Real files, outside the output: child processes import them, and tracebacks show their lines.
LIBRARY = """\
# kitlib {version} (MIT licence), packed so that nothing needs installing. There is nothing to edit here.
# The letters below are kitlib's {count} Python files, compressed. This cell only unpacks them into a temporary folder,
# so that `import kitlib` works with the internet off. To read the source, run this cell, and then in a new one:
#     print(kitlib.__path__[0])    shows the folder with all the files
#     kitlib.Session??             shows the source of one part
import base64, io, lzma, sys, tempfile, zipfile
_packed = '''
{packed}'''
sys.path.insert(0, tempfile.mkdtemp(prefix="kitlib-"))
zipfile.ZipFile(io.BytesIO(lzma.decompress(base64.b64decode(_packed)))).extractall(sys.path[0])
del _packed
import kitlib  # from here on, a recipe cell is understood"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("notebooks", nargs="*", metavar="NOTEBOOK", help=f"{', '.join(NOTEBOOKS)} (the default), or your own .ipynb")
    add("--out", type=Path, required=True, help="gets a folder for each notebook")
    add("--user", default=os.environ.get("KAGGLE_USERNAME") or NO_USER, help="your Kaggle username, needed to push")
    add("--competition", action="append", default=[], metavar="SLUG", help="attach this competition's data")
    add("--dataset", action="append", default=[], metavar="OWNER/SLUG", help="attach this dataset")
    add("--recipe", type=Path, help="Python file to put in the starters' recipe cell")
    add_set_argument(parser)


def main(args: argparse.Namespace) -> int:
    _check_names(args)
    notebooks = [Notebook(_source(name)) for name in args.notebooks or NOTEBOOKS]
    if args.recipe and not any(notebook.is_starter() for notebook in notebooks):
        raise UserError("--recipe is for a starter: the others have no recipe cell.\nLeave it out.")
    for notebook in notebooks:  # all are checked before the first is written
        _apply_settings(notebook, args)
        notebook.check()
        if notebook.is_starter() and _machine(notebook) == GPU:
            notebook.set("device", "cuda")  # Kaggle silently gives some accounts a CPU, where it would train for hours
        if args.recipe and notebook.is_starter():
            _set_recipe(notebook, args.recipe)
    library = _library_cell()  # it takes a second, so mistakes are told first
    for notebook in notebooks:
        _embed(notebook, library)
        if (size := len(notebook.encode())) >= MAX_BYTES:
            raise UserError(f"{notebook.path} would have {size:,} bytes, and Kaggle takes 1 MB.\nRemove pasted data.")
    for notebook in notebooks:
        notebook.write(path := args.out / notebook.path.stem / notebook.path.name)
        write_whole(path.with_name(METADATA), json.dumps(_metadata(notebook, args), indent=1).encode() + b"\n")
        report.say(f"{path} ({path.stat().st_size // 1000} kB)")
    report.say("On Kaggle: Create > Notebook, then File > Import Notebook.")
    if args.user == NO_USER:
        report.say("To push them with `kaggle` or `kitlib relay` instead, bundle with --user YOUR_KAGGLE_USERNAME.")
    return 0


def _apply_settings(notebook: Notebook, args: argparse.Namespace) -> None:
    """Unless notebooks are named, the settings are for those that begin a run. The others take theirs from the run."""
    for setting, value in args.set:
        if args.notebooks or notebook.is_starter() or (notebook.is_own_loop() and notebook.takes(setting)):
            notebook.set(setting, value)
        elif notebook.is_own_loop():
            report.say(f"{notebook.path.stem} has no setting {setting!r}, so only the starters get it.")


def _check_names(args: argparse.Namespace) -> None:
    """Kaggle drops an input that it does not know, and starts the session without it."""
    for flag, names, pattern, form in (
        ("user", [args.user], r"[\w.-]+", "your username"),
        ("competition", args.competition, r"[\w.-]+", "its SLUG"),
        ("dataset", args.dataset, r"[\w.-]+/[\w.-]+(/\d+)?", "OWNER/SLUG"),
    ):
        for name in names:
            if not re.fullmatch(pattern, name):
                raise UserError(f"--{flag} {name} names no {flag}.\nGive only {form}, as in the address on Kaggle.")


def _source(name: str) -> Path:
    if name not in NOTEBOOKS:
        return Path(name)
    installed = PACKAGE / "notebooks"  # a wheel holds the repository's notebooks/ here
    return (installed if installed.is_dir() else PACKAGE.parent / "notebooks") / f"{name}.ipynb"


def _library_cell() -> dict[str, Any]:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for file in sorted(PACKAGE.rglob("*.py")):
            part = file.relative_to(PACKAGE)
            if part.parts[0] != "notebooks":  # a bare ZipInfo has a fixed date, so bundles repeat byte for byte
                archive.writestr(zipfile.ZipInfo(f"kitlib/{part.as_posix()}"), file.read_bytes())
    lines = base64.encodebytes(lzma.compress(packed.getvalue())).decode()  # as one stream, the files take half the room
    source = LIBRARY.format(version=kitlib.__version__, count=len(archive.namelist()), packed=lines)
    hidden = {"_kg_hide-input": True, "jupyter": {"source_hidden": True}}
    return {"cell_type": "code", "metadata": hidden, "source": source}


def _embed(notebook: Notebook, library: dict[str, Any]) -> None:
    """Put the library before the first code, in place of an older copy, and clear all outputs."""
    cells = notebook.cells
    cells[:] = [cell for cell in cells if not re.match(r"# kitlib \S+ \(MIT licence\), packed", cell["source"])]
    cells.insert(next((i for i, cell in enumerate(cells) if cell["cell_type"] == "code"), 0), dict(library))
    for number, cell in enumerate(cells):
        cell["id"] = f"cell-{number}"
    for cell in notebook.code():
        cell.update(outputs=[], execution_count=None)
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}  # papermill needs one
    notebook.content.update(metadata={"kernelspec": kernel}, nbformat=4, nbformat_minor=5)


def _set_recipe(notebook: Notebook, recipe: Path) -> None:
    cells = [cell for cell in notebook.code() if cell["source"].startswith("%%recipe")]
    try:
        ast.parse(text := recipe.read_text(encoding="utf-8-sig").rstrip())
    except (OSError, ValueError, SyntaxError) as error:
        raise UserError(f"{recipe} cannot be read as Python ({error}).\nGive --recipe your recipe's file.") from error
    if len(cells) != 1:
        raise UserError(f"{notebook.path} has {len(cells)} cells that begin with %%recipe.\n--recipe needs just one.")
    cells[0]["source"] = "%%recipe\n" + (text or "# the default recipe")  # IPython refuses an empty cell


def _metadata(notebook: Notebook, args: argparse.Namespace) -> dict[str, Any]:
    slug = "kitlib-" + re.sub(r"[^a-z0-9]+", "-", notebook.path.stem.lower()).strip("-")
    machine = _machine(notebook)
    return {
        "id": f"{args.user}/{slug}",
        "title": slug.replace("-", " "),  # Kaggle derives the slug from the title
        "code_file": notebook.path.name,
        "language": "python",
        "kernel_type": "notebook",
        "is_private": True,
        "enable_gpu": machine == GPU,
        "enable_tpu": machine == TPU,
        "enable_internet": False,
        "machine_shape": machine,
        "dataset_sources": args.dataset,
        "competition_sources": args.competition,
        "kernel_sources": [f"{args.user}/kitlib-gpu-starter"] if notebook.path.stem in ("resume", "inference") else [],
        "model_sources": _model_sources(notebook),
    }


def _machine(notebook: Notebook) -> str:
    settings = notebook.settings()
    if settings["device"] == "cpu" or settings["epochs"] == 0:  # building the cache should cost no quota
        return ""
    return TPU if settings["device"] == "xla" else GPU


def _model_sources(notebook: Notebook) -> list[str]:
    """The Kaggle Models with the weights of the models that the notebook names, in its settings or in a sweep."""
    settings = notebook.settings()
    names_a_model = notebook.is_starter() or (notebook.is_own_loop() and notebook.takes("model"))
    if not (names_a_model and settings["pretrained"]):
        return []
    hosted = hosted_tag(settings["model"])
    if hosted and hosted != settings["model"]:
        report.say(f"Kaggle has no weights for {settings['model']}, so none are attached. It has those of {hosted}.")
    named = {settings["model"], *notebook.texts()}
    return list(dict.fromkeys(source for name, source in HOSTED.items() if name in named))
