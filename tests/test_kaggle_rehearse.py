"""The rehearsal itself, with notebooks that do not train."""

import json
import os
import time
from pathlib import Path

import pytest
from kaggle_tools import command, shown, write_notebook

from kitlib.base.errors import UserError
from kitlib.kaggle import bundle, rehearse

PROBE = """
import glob, json, os, subprocess, sys
from pathlib import Path
from kitlib.host.current import current_host

def refused(action):
    try:
        action()
    except OSError:
        return True

child = lambda **more: subprocess.run([sys.executable, "-c", "import kitlib"], env=os.environ | more).returncode
library = os.path.dirname(os.path.dirname(sys.modules["kitlib"].__file__))
seen = {
    "working": os.listdir("/kaggle/working"),
    "batch": current_host().unattended,
    "data": open("/kaggle/input/competitions/toy/train.csv").read(),
    "read-only": refused(lambda: open("/kaggle/input/competitions/toy/new.txt", "w")),
    "offline": refused(lambda: sys.audit("socket.getaddrinfo", "hub.invalid", 443, 0, 0, 0)),  # the event alone
    "installed": child() == 0,
    "children": child(PYTHONPATH=library + os.pathsep + os.environ["PYTHONPATH"]) == 0,
    "zipped": bool(glob.glob("/kaggle/input/notebooks/*/*/_output_.zip")),
}
step = sum(json.loads((run.folder / "status.json").read_text())["step"] for run in current_host().runs()) + 1
os.mkdir("run")
Path("run/recipe_defaults.py").touch()
Path("run/settings.json").write_text(json.dumps(seen))
Path("run/status.json").write_text(json.dumps({"state": "paused", "step": step, "progress": str(min(step, 1))}))
print("step", step)
"""


@pytest.mark.slow
def test_sessions_see_what_they_would_on_kaggle_and_stop_without_progress(tmp_path, monkeypatch, capfd):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.csv").write_text("id,target")
    command(bundle, write_notebook(tmp_path / "probe.ipynb", PROBE), "--out", tmp_path)
    monkeypatch.setattr(rehearse, "ZIP_FILES", 1)
    out = tmp_path / "out"
    assert command(rehearse, tmp_path / "probe", "--out", out, "--input", f"competitions/toy={tmp_path}/data") == 1
    log = capfd.readouterr().out
    assert "step 2" in log
    assert "That session made no progress" in log
    assert sorted(os.listdir(out)) == ["session-1", "session-2"]
    assert os.listdir(out / "session-2/output") == ["run"]
    assert os.listdir(tmp_path / "data") == ["train.csv"]
    assert json.loads((out / "session-2/output/run/settings.json").read_text()) == {
        "working": [],
        "batch": True,
        "data": "id,target",
        "read-only": True,
        "offline": True,
        "installed": False,
        "children": True,
        "zipped": True,
    }


@pytest.mark.slow
def test_a_notebook_without_the_library_fails_and_leaves_no_output(tmp_path):
    assert command(rehearse, write_notebook(tmp_path / "bare.ipynb", "import kitlib"), "--out", tmp_path) == 1
    assert "kitlib bundle" in shown(tmp_path / "session-1/notebook.ipynb")
    assert not (tmp_path / "session-1/output").exists()


@pytest.mark.slow
def test_too_much_output_is_lost(tmp_path, capsys):
    cells = ["settings = dict(output_gb=1e-6)", "open('large', 'wb').write(bytes(2000))"]
    assert command(rehearse, write_notebook(tmp_path / "large.ipynb", *cells), "--out", tmp_path) == 1
    assert "wrote more than 1e-06 GiB to /kaggle/working" in capsys.readouterr().out
    assert not (tmp_path / "session-1/output").exists()


@pytest.mark.slow
def test_the_limit_kills_the_kernel_and_its_children_without_warning(tmp_path, capsys):
    pids = tmp_path / "pids"
    cell = f"""
import os, subprocess
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
open("pids", "w").write(f"{{os.getpid()}} {{child.pid}}")
os.rename("pids", "{pids}")
child.wait()
"""
    notebook = write_notebook(tmp_path / "slow.ipynb", cell)
    assert (
        command(rehearse, notebook, "--out", tmp_path, "--hours", 1, now=lambda: time.time() + 3600 * pids.exists())
        == 1
    )
    assert "was killed at the limit of 60 min" in capsys.readouterr().out
    assert not (tmp_path / "session-1/output").exists()
    psutil = pytest.importorskip("psutil")
    left = [psutil.Process(int(pid)) for pid in pids.read_text().split() if Path("/proc", pid).exists()]
    assert all(process.status() == "zombie" for process in psutil.wait_procs(left, timeout=3)[1])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--input=nowhere", "does not exist"),
        ("--input=../up=.", "outside /kaggle/input"),
        ("--input=notebooks=.", "inside the input"),
        ("--input=data=. --input=data=..", "inside the input"),
        ("--out=ada's", "holds the character '"),
    ],
)
def test_a_mistake_is_refused_before_a_session(tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        command(rehearse, write_notebook(tmp_path / "empty.ipynb"), *given.split(), execute=pytest.fail)
    assert os.listdir(tmp_path) == ["empty.ipynb"]


@pytest.fixture
def sessions(tmp_path):
    """Rehearses without a kernel. Each session leaves the next of these statuses; returns what each had attached."""

    def sessions(*statuses, settings=""):
        def execute(notebook):
            root = tmp_path / rehearse.REHEARSAL_ROOT
            last = root / "input" / rehearse.LAST_OUTPUT
            attached.append(last.resolve().parent.name if last.exists() else None)
            if status := statuses[len(attached) - 1]:
                (root / "working/status.json").write_text(
                    json.dumps({"state": "paused", "progress": status, "cached": "all" in status})
                )

        attached = []
        notebook = write_notebook(tmp_path / "starter.ipynb", f"config = kit.Config({settings})")
        assert command(rehearse, notebook, "--out", tmp_path, "--sessions", len(statuses), execute=execute) == 0
        return attached

    return sessions


@pytest.mark.parametrize(("epochs", "count"), [(0, 2), (1, 3)])
def test_without_epochs_it_stops_when_the_cache_is_whole(sessions, epochs, count):
    assert len(sessions("10 images cached", "all images cached", "step 1", settings=f"epochs={epochs}")) == count


def test_an_output_without_a_run_does_not_hide_the_run(sessions, tmp_path):
    (tmp_path / "session-1 copy 2").mkdir()
    assert sessions("step 1", "step 2") == [None, "session-1"]
    assert sessions(None) == sessions(None) == ["session-2"]
