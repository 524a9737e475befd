"""Run a bundled notebook on this machine as Kaggle would, session after session."""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from time import time
from typing import Any

from kitlib.base import checks, report
from kitlib.base.errors import UserError
from kitlib.base.files import locked, size_of, write_whole, writing
from kitlib.host.kaggle import HOURS_VARIABLE, OUTPUT_VARIABLE, REHEARSAL_ROOT, ROOT_VARIABLE
from kitlib.host.mounts import OUTPUT_ZIP
from kitlib.kaggle.notebook import Notebook, add_set_argument, at_least
from kitlib.kaggle.outcome import is_done, made_progress, read_status

Execute = Callable[[Path], str | None]  # runs a notebook, and returns why its output is lost, if it is

LAST_OUTPUT = "notebooks/you/last-output"
ZIP_FILES = 500  # an output of more files is attached as one zip

# Every Python process of a session starts with this. It shows mistakes; it does not contain hostile code.
SITECUSTOMIZE = f"""\
import errno, importlib.machinery, multiprocessing, os, socket, sys
root, offline = os.environ["{ROOT_VARIABLE}"], "HF_HUB_OFFLINE" in os.environ

class NotInstalled:
    def find_spec(name, path=None, target=None):
        if name == "kitlib":
            found = importlib.machinery.PathFinder.find_spec(name)
            if not (found and found.origin and found.origin.startswith(root)):
                raise ModuleNotFoundError("No module named 'kitlib'. Kaggle has none: use `kitlib bundle`.", name=name)

def audit(event, args):
    if event in ("os.mkdir", "os.remove") or event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
        if os.path.abspath(str(args[0])).startswith(root + "/input/"):
            raise OSError(errno.EROFS, "Read-only file system", args[0])
    elif event == "socket.getaddrinfo" and offline:
        if args[0] not in (None, "", "localhost", "127.0.0.1", "::1", socket.gethostname()):
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

# A DataLoader's workers hand over batches through a socket, whose path may have 107 bytes. TMPDIR here can be longer.
multiprocessing.current_process()._config["tempdir"] = "/tmp"
sys.meta_path.insert(0, NotInstalled)
sys.addaudithook(audit)
if "ipykernel_launcher" in sys.orig_argv:
    open(root + "/started", "w").close()
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("notebook", type=Path, help="a bundled notebook, or its folder")
    add("--input", action="append", default=[], metavar="[NAME=]PATH", help="attach this as /kaggle/input/NAME")
    add("--out", type=Path, default=Path("runs/rehearsal"), help="keeps the sessions; a later call goes on from them")
    add("--sessions", type=at_least(1, int), default=10, help="run at most this many (default 10)")
    add("--hours", type=float, help="kill a session at this limit, and tell the run so (default: its setting)")
    add("--internet", action="store_true", help="switch the internet on")
    add("--scoring", action="store_true", help="run as when a submission is scored")
    add_set_argument(parser)


def main(args: argparse.Namespace, execute: Execute | None = None, now: Callable[[], float] = time) -> int:
    """`execute` stands in for a kernel, and `now` for the clock of its limit."""
    if not all(map(importlib.util.find_spec, ("papermill", "ipykernel"))):
        raise UserError("rehearse runs notebooks with papermill, as Kaggle does.\nRun: pip install papermill ipykernel")
    notebook, inputs, out = Notebook(args.notebook), _inputs(args.input), args.out.expanduser().resolve()
    if odd := re.search(r"""['"\\{}:\n]""", str(out)):  # this path goes into the notebook's code and PYTHONPATH
        raise UserError(f"--out {out} holds the character {odd[0]}.\nChoose a folder with a plainer path.")
    hours: dict[str, Any] = {} if args.hours is None else {"hours": checks.number("hours", args.hours, 1e-9)}
    if notebook.settings()["device"] == "cuda" and "device" not in dict(args.set):
        report.say("On Kaggle this notebook stops if it gets no GPU. The rehearsal takes what this machine has.")
        notebook.set("device", "auto")
    for name, value in [*args.set, *(hours.items() if notebook.takes("hours") else ())]:
        notebook.set(name, value)
    root, limits = out / REHEARSAL_ROOT, notebook.settings() | hours
    for cell in notebook.code():
        cell["source"] = re.sub(r"(?<![\w.])/kaggle(?=/(input|working|temp)\b)", str(root), cell["source"])

    variables = _environment(root, args) | {OUTPUT_VARIABLE: str(limits["output_gb"])}
    execute = execute or functools.partial(_execute, root=root, variables=variables, limits=limits, now=now)
    before: dict[str, Any] = {}
    with locked(out):
        for _ in range(args.sessions):
            status = _session(notebook, root, inputs, execute)
            if status is None or status.get("state") in ("failed", "running"):
                return 1
            if not status or is_done(status, limits["epochs"]):
                return 0
            if not made_progress(before, status):
                report.say("=== That session made no progress, so the run would never end. Give it more hours.")
                return 1
            before = status
    report.say("=== The run is not finished. The same command goes on with it.")
    return 0


def _session(notebook: Notebook, root: Path, inputs: dict[str, Path], execute: Execute) -> dict[str, Any] | None:
    """Run one saved version beside `root`. Returns its run's status, or None if its output is lost."""
    out, started = root.parent, time()
    numbers = sorted(int(found[1]) for name in os.listdir(out) if (found := re.fullmatch(r"session-(\d+)", name)))
    session = out / f"session-{max(numbers, default=0) + 1}"
    outputs = [output for number in reversed(numbers) if (output := out / f"session-{number}/output").is_dir()]
    # On Kaggle the inference notebook is another one, whose output does not hide the run.
    last = next(filter(read_status, outputs), outputs[0] if outputs else None)
    report.say(f"=== {session.name}: {notebook.path.name}, with {last or 'no earlier output'} attached")
    try:
        with writing(root):
            _lay_out(root, inputs, last)
        notebook.write(session / "notebook.ipynb")
        if lost := execute(session / "notebook.ipynb"):
            report.say(f"=== {session.name} {lost}. On Kaggle its output would be lost. See {session}/notebook.ipynb")
            return None
        (root / "working").rename(session / "output")
    finally:
        shutil.rmtree(root, ignore_errors=True)
    status = read_status(session / "output")
    state = f"the run is {status['state']}" if status else "it holds no run"
    report.say(f"=== {session.name} completed in {report.duration(time() - started)}; {state}: {session}")
    return status


def _inputs(given: list[str]) -> dict[str, Path]:
    inputs = list(map(_input, given))
    for outer, inner in itertools.permutations([*(name for name, _ in inputs), LAST_OUTPUT], 2):
        if Path(inner).is_relative_to(outer):  # one would hide the other, or be linked into the user's folder
            raise UserError(f"The input {inner} would lie inside the input {outer}.\nName them as --input NAME=PATH.")
    return dict(inputs)


def _input(text: str) -> tuple[str, Path]:
    name, _, source = ("", "", text) if Path(text).exists() else text.rpartition("=")
    path = Path(source).expanduser().resolve()
    if not path.exists():
        raise UserError(f"--input {source} does not exist.\nGive the folder or file to attach.")
    if name.startswith("/") or ".." in Path(name).parts:
        raise UserError(f"--input {text}: the name lies outside /kaggle/input.\nUse one such as competitions/my-slug.")
    return (f"{name or path.stem}/{path.name}" if path.is_file() else name or path.name), path


def _lay_out(root: Path, inputs: dict[str, Path], last: Path | None) -> None:
    shutil.rmtree(root, ignore_errors=True)
    for name in ("input", "working", "tmp"):
        (root / name).mkdir(parents=True)
    if last and sum(len(names) for _, _, names in os.walk(last)) > ZIP_FILES:
        last = Path(shutil.make_archive(str(root / "zipped" / Path(OUTPUT_ZIP).stem), "zip", last)).parent
    for name, path in {**inputs, **({LAST_OUTPUT: last} if last else {})}.items():
        (root / "input" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "input" / name).symlink_to(path)
    write_whole(root / "site/sitecustomize.py", SITECUSTOMIZE.encode())
    argv = [sys.executable, "-m", "ipykernel_launcher", "--log-level=ERROR", "-f", "{connection_file}"]
    kernel = {"argv": argv, "language": "python", "display_name": "Python 3"}
    write_whole(root / "site/kernels/python3/kernel.json", json.dumps(kernel).encode())


def _environment(root: Path, args: argparse.Namespace) -> dict[str, str]:
    """Without this machine's downloaded weights, plot settings or Kaggle account."""
    dropped = ("KAGGLE_", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HUGGINGFACE_HUB_CACHE", "MPLBACKEND", "KITLIB_LIVE")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    variables |= {ROOT_VARIABLE: str(root), "KAGGLE_KERNEL_RUN_TYPE": "Batch"}
    variables |= dict.fromkeys(("PYTHONPATH", "JUPYTER_PATH", "IPYTHONDIR"), str(root / "site"))
    variables |= dict.fromkeys(("TMPDIR", "HF_HOME", "TORCH_HOME"), str(root / "tmp"))
    variables |= {HOURS_VARIABLE: repr(args.hours)} if args.hours else {}  # also for a notebook without settings
    variables |= {"KAGGLE_IS_COMPETITION_RERUN": "1"} if args.scoring else {}
    return variables | ({} if args.internet and not args.scoring else {"HF_HUB_OFFLINE": "1"})


def _execute(
    notebook: Path, root: Path, variables: dict[str, str], limits: dict[str, Any], now: Callable[[], float]
) -> str | None:
    """Run the notebook in place. Returns why Kaggle would not keep its output, if so."""
    quiet = ["--no-progress-bar", "--log-level=ERROR", "--stdout-file=-", "--stderr-file=-"]
    papermill = "import sys, papermill.cli; sys.tracebacklimit = 0; papermill.cli.papermill()"  # only the cell's error
    command = [sys.executable, "-u", "-c", papermill, str(notebook), str(notebook), *quiet]
    process = subprocess.Popen(command, cwd=root / "working", env=variables, stdin=subprocess.DEVNULL)
    started, seconds = root / "started", limits["hours"] * 3600  # the limit counts from the start of the kernel
    try:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
            for folder, limit in (("working", limits["output_gb"]), ("temp", limits["scratch_gb"])):
                if size_of(root / folder) > limit * 2**30:
                    return f"wrote more than {limit:g} GiB to /kaggle/{folder}"
            if process.returncode is not None:
                return "did not complete" if process.returncode else None
            if started.exists() and now() >= started.stat().st_mtime + seconds:
                return f"was killed at the limit of {report.duration(seconds)}"
    finally:
        if process.poll() is None:
            _kill_family(process.pid)
            process.wait()


def _kill_family(pid: int) -> None:
    """The kernel and its children lead process groups of their own. Without /proc, the kernel follows its parent."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
        with contextlib.suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)
