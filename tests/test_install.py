"""kitlib as users install it, run outside the checkout. Its dependencies come from the environment of the tests."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

pytestmark = pytest.mark.slow

PARTS = ["kitlib", "notebooks", "pyproject.toml", "requirements.txt", "README.md", "LICENSE", ".gitignore"]


def run(*command, cwd, library=""):
    variables = {**os.environ, "PYTHONPATH": str(library)}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    source = folder / "source"
    shutil.copytree(ROOT, source, ignore=lambda at, names: set(names) - set(PARTS) if at == str(ROOT) else ())
    for git in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        run("git", *git, cwd=source)
    pip, alone = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run(*pip, "wheel", *alone, source, cwd=folder)
    for name, what in {"wheel": next(folder.glob("*.whl")), "git": f"git+{source.as_uri()}"}.items():
        run(*pip, "install", *alone, "--no-compile", "--target", name, what, cwd=folder)
    shutil.rmtree(source)
    return folder


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_holds_every_module_and_bundles_as_the_checkout_does(installed, tmp_path, kind):
    library = installed / kind
    found = run(sys.executable, "-c", "import kitlib; print(kitlib.__file__)", cwd=tmp_path, library=library)
    assert found.startswith(str(library))
    run(library / "bin/kitlib", "bundle", "--out", "installed", cwd=tmp_path, library=library)
    run(sys.executable, "-m", "kitlib", "bundle", "--out", "checkout", cwd=tmp_path, library=ROOT)
    bundles = [[path.read_bytes() for path in sorted(tmp_path.glob(f"{top}/*/*"))] for top in ("installed", "checkout")]
    assert len(bundles[0]) == 14  # seven notebooks, each with its metadata
    assert bundles[0] == bundles[1]


@pytest.mark.long
def test_the_wheel_runs_the_demo(installed, tmp_path):
    run(installed / "wheel/bin/kitlib", "demo", cwd=tmp_path, library=installed / "wheel")
    status = json.loads((tmp_path / "runs/demo/run/status.json").read_text())
    assert (status["state"], status["sessions"]) == ("finished", 2)
    assert status["score"] > 0.9
    rows = (tmp_path / "runs/demo/run/submission.csv").read_text().splitlines()[1:]
    assert len({row.split(",")[1] for row in rows}) == 10


def test_the_git_install_trains(installed, shared, tmp_path):
    settings = ["--model=test_resnet", "--no-pretrained", "--size=32", "--epochs=1", "--folds=1", "--out=run"]
    run(installed / "git/bin/kitlib", "train", shared / "flowers", *settings, cwd=tmp_path, library=installed / "git")
    assert json.loads((tmp_path / "run/status.json").read_text())["state"] == "finished"
