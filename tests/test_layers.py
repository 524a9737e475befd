"""Each layer imports only from those below it, and a loop of your own loads little more than the core."""

import ast
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "kitlib"
# From the bottom, as in docs/architecture.md. Those on one line do not import each other.
LAYERS = [
    "base",
    "session pictures spelling",
    "handover feed",
    "readers metric_names",
    "config",
    "tasks",
    "models competition",
    "training",
    "checkup kaggle",
    "api",
    "plots cli",
    "__main__",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
USES_THE_PUBLIC_NAMES = {"__init__.py", "training/recipes/default_recipe.py"}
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
print(json.dumps({name: getattr(module, "__file__", None) for name, module in sys.modules.items()}))
"""


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("kitlib."))


def test_imports_lead_only_downwards():
    upwards = []
    for file in PACKAGE.rglob("*.py"):
        path = file.relative_to(PACKAGE)
        if path.as_posix() not in USES_THE_PUBLIC_NAMES:
            own = path.parts[0].removesuffix(".py")
            upwards += [
                (str(path), part) for part in imported_parts(file) if part != own and HEIGHT[part] >= HEIGHT[own]
            ]
    assert not upwards


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(file.parent.relative_to(PACKAGE.parent).parts) for file in PACKAGE.rglob("*.py")}
    assert found == set(listed) - {"kitlib.notebooks"}


@pytest.mark.slow
def test_a_loop_of_your_own_loads_only_the_core(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", OWN_LOOP, tmp_path], text=True)
    loaded = json.loads(output.splitlines()[-1])
    assert not {"cv2", "PIL", "timm", "pandas", "sklearn"} & loaded.keys()
    files = [file for name, file in loaded.items() if name.partition(".")[0] == "kitlib"]
    lines = {file: len(Path(file).read_text().splitlines()) for file in files}
    assert sum(lines.values()) <= 2280, lines
