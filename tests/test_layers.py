"""Each layer imports only from those below it, and a loop of your own loads little more than the core."""

import ast
import graphlib
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "kitlib"
# From the bottom, as in docs/architecture.md.
LAYERS = "base host runs session loading data metric_names config tasks models training inference api kaggle plots cli"
HEIGHT = {name: height for height, name in enumerate([*LAYERS.split(), "__main__"])}
USES_THE_PUBLIC_NAMES = {"kitlib", "kitlib.training.default_recipe"}
OWN_LOOP = """
import json, sys, torch
import kitlib as kit

with kit.Session(sys.argv[1]) as session:
    model = session.place(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters())
    session.keep(model=model, optimizer=optimizer)
    for epoch in session.epochs(1):
        for x in session.batches(torch.utils.data.DataLoader(torch.ones(4, 2), 2)):
            with session.autocast():
                loss = model(x).mean()
            session.step(loss, optimizer)

heavy = {"cv2", "PIL", "timm", "pandas", "sklearn"} & sys.modules.keys()
assert not heavy, heavy
kit.cached(sys.argv[2:], 8, sys.argv[1] + "/cache")[0]
print(json.dumps([module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "kitlib"]))
"""


def imports():
    """Each module with those of kitlib that it imports, also inside functions and for types alone."""
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in PACKAGE.rglob("*.py")
    }
    graph = {}
    for module in files.keys() - USES_THE_PUBLIC_NAMES:
        names = set()
        for node in ast.walk(ast.parse(files[module].read_text())):
            if isinstance(node, ast.ImportFrom):
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        graph[module] = names & files.keys() - {"kitlib"}
    return graph


def test_imports_lead_only_downwards():
    def height(module):
        return HEIGHT[module.split(".")[1]]

    assert not [(module, used) for module, all_ in imports().items() for used in all_ if height(used) > height(module)]


def test_no_files_import_each_other():
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) > 50  # a cycle raises, and is named


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(file.parent.relative_to(PACKAGE.parent).parts) for file in PACKAGE.rglob("*.py")}
    assert found == set(listed) - {"kitlib.notebooks"}


@pytest.mark.slow
def test_a_loop_of_your_own_with_a_cache_loads_only_the_core(tmp_path, digits):
    output = subprocess.check_output([sys.executable, "-c", OWN_LOOP, tmp_path, *digits.glob("test/*.png")], text=True)
    lines = {file: len(Path(file).read_text().splitlines()) for file in json.loads(output.splitlines()[-1])}
    assert sum(lines.values()) < 5500, lines
