"""Push one session after another through the user's `kaggle` command, until the run is finished."""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from kitlib.base import report
from kitlib.base.errors import UserError
from kitlib.base.files import locked, read_json, write_json
from kitlib.kaggle.bundle import NO_USER
from kitlib.kaggle.notebook import METADATA, Notebook, at_least, read_metadata
from kitlib.kaggle.outcome import is_done, made_progress, read_status

TRIES = 10  # polls for which Kaggle may be out of reach, or may still describe the version before a push
BUSY = ("queued", "running", "cancelrequested")
ABSENT = r"\b40[34] |Cannot access kernel"
AGAIN = "start the relay again"
OLDEST_COMMAND = "1.8.4"  # the first with --file-pattern; 1.8.3 also refuses a model's version as a source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, help="one notebook's folder, as bundle wrote it")
    add("--sessions", type=at_least(0, int), default=5, help="push at most this many in all (default 5)")
    add("--poll-seconds", type=at_least(0, float), default=60, help="time between questions to Kaggle (default 60)")


def main(args: argparse.Namespace) -> int:
    relay = Relay(args.folder, args.poll_seconds)
    with locked(args.folder):  # a second relay would push every session twice
        return relay.run(args.sessions)


class Relay:
    """What it knows is kept in the folder's relay.json, so that it can be stopped at any moment."""

    def __init__(self, folder: Path, poll_seconds: float) -> None:
        self.folder, self.poll_seconds, self.file = folder, poll_seconds, folder / "relay.json"
        self.metadata = read_metadata(folder)
        self.id = self.metadata["id"]
        self.address = f"https://www.kaggle.com/code/{self.id}"
        if self.id.startswith(f"{NO_USER}/"):
            raise UserError(f"{folder / METADATA} names no user.\nBundle again with --user YOUR_KAGGLE_USERNAME.")
        if not shutil.which("kaggle"):
            raise UserError("There is no `kaggle` command.\nRun `pip install kaggle` and sign in as its README says.")
        _require_recent_command()
        # run: the status after this relay's last completed session. before: what Kaggle said before the last push.
        self.state: dict[str, Any] = {"id": self.id, "phase": "idle", "pushes": 0, "run": {}, "before": None}
        if self.file.exists() and (stored := read_json(self.file, 1)).get("id") == self.id:
            self.state |= stored

    def run(self, sessions: int) -> int:
        while True:
            if self.state["phase"] != "idle" and (trouble := self.collect()):
                report.say(f"Session {self.state['pushes']} {trouble}\nSee {self.address}. Fix the cause and {AGAIN}.")
                return 1
            run = self.state["run"]
            if is_done(run, Notebook(self.folder).settings()["epochs"]):
                break
            if self.state["pushes"] >= sessions:
                report.say(f"Not finished after {self.state['pushes']} sessions. To go on, raise --sessions.")
                return 0
            self.push()
        if run["state"] == "finished":
            score = f" with {run['metric']} {run['score']:.4f}" if run.get("score") is not None else ""
            report.say(f"Finished{score}: {self.address}\nTo relay another run from here, delete {self.file}.")
        else:
            report.say(f"The cache is built: {self.address}\nTo train on it, bundle with more epochs and {AGAIN}.")
        return 0

    def push(self) -> None:
        before = self._outcome()[0]  # also waits for a session that somebody else started
        notebook, metadata, going_on = Notebook(self.folder), dict(self.metadata), bool(self.state["run"])
        if going_on or before["state"] != "absent":  # a version that does not attach the last one would hide it
            metadata["kernel_sources"] = list(dict.fromkeys([*metadata.get("kernel_sources", []), self.id]))
        if going_on and (notebook.is_starter() or (notebook.is_own_loop() and notebook.takes("resume"))):
            notebook.set("resume", "require")
        with tempfile.TemporaryDirectory() as folder:
            notebook.write(Path(folder, notebook.path.name))
            Path(folder, METADATA).write_text(json.dumps({**metadata, "code_file": notebook.path.name}))
            self._save(phase="pushing", before=before)
            reply = _kaggle("push", "-p", folder)[1]

        # The command exits with 0 also when Kaggle refused the push or dropped a source, so its words decide.
        if "successfully pushed" not in reply:
            if "Kernel push error" in reply:  # after any other failure the push may have arrived
                self._save(phase="idle")
            fix = "Wait until the quota is renewed" if "quota" in reply.lower() else "Fix that"
            raise UserError(f"Kaggle did not take {notebook.path}: {reply}\n{fix} and {AGAIN}.")
        rejected = re.findall(r"not valid \w+ sources.*: (.*)", reply)
        if not going_on and not before["run"]:  # a notebook without a completed version has nothing to attach
            rejected = [sources for sources in rejected if sources != str([self.id])]
        self._save(phase="idle" if rejected else "waiting", pushes=self.state["pushes"] + 1)
        if rejected:
            raise UserError(
                f"Kaggle rejected the inputs {', '.join(rejected)} and started a session without them.\n"
                f"Cancel it at {self.address}, check the sources in {self.folder / METADATA} and {AGAIN}."
            )
        report.say(f"Session {self.state['pushes']} is pushed: {self.address}")
        if not going_on and (models := metadata.get("model_sources")):
            report.say(
                f"`kaggle` does not tell when a model is rejected. See that its inputs hold {', '.join(models)}."
            )

    def collect(self) -> str | None:
        """Wait for the pushed session and record its end. Returns what went wrong, if anything."""
        # The status names no version. An answer is this session's if it was seen at work or differs from the last.
        for _ in range(TRIES):
            outcome, was_busy = self._outcome()
            if arrived := was_busy or outcome != self.state["before"]:
                break
            time.sleep(self.poll_seconds)
        if self.state["phase"] == "pushing":  # the relay was stopped before the push was confirmed
            if not arrived:
                self._save(phase="idle")
                return None
            self.state["pushes"] += 1
        last, run = self.state["run"], outcome["run"]
        if run and not arrived:  # every session that completes changes status.json
            self._save(phase="idle")
            return "did not show up: Kaggle still describes the version before it."
        self._save(phase="idle", run=run or last)
        if outcome["state"] != "complete":
            return f"did not complete: {outcome['words']}"
        if not run:
            return "left no status.json in its output."
        if run["state"] not in ("paused", "finished"):
            return f"failed, and its checkpoint is kept: {run.get('error')}"
        # The folds of a user's own loop are runs of their own, so there only the same name must be the same run.
        comparable = last and (Notebook(self.folder).is_starter() or run.get("name") == last.get("name"))
        if comparable and run.get("run_id") != last.get("run_id"):
            return "began another run instead of going on."
        if run["state"] == "paused" and not made_progress(last, run):
            return "made no progress."
        report.say(f"Session {self.state['pushes']} is complete: the run is {run['state']} at step {run['step']:,}.")
        return None

    def _outcome(self) -> tuple[dict[str, Any], bool]:
        """How the latest version ended, once it has, and whether that had to be waited for."""
        was_busy = False
        while True:
            # Before the first push, a notebook that cannot be seen does not exist yet.
            words = self._ask("status", self.id, answer="has status" + ("" if self.state["pushes"] else f"|{ABSENT}"))
            found = re.search(r'has status "(?:\w+\.)?(\w+)".*', words, re.DOTALL)
            state = found[1].lower().replace("_", "") if found else "absent"
            if state not in BUSY:
                break
            was_busy = True
            time.sleep(self.poll_seconds)
        with tempfile.TemporaryDirectory() as folder:
            if state == "complete":  # only this file: the command reads each one into memory
                self._ask("output", self.id, "-p", folder, "--file-pattern", r"(^|/)(kitlib-)?status\.json$")
            return {"state": state, "words": found[0] if found else words, "run": read_status(Path(folder))}, was_busy

    def _ask(self, *arguments: str, answer: str | None = None) -> str:
        """Try until the command's words match `answer`, or without one until it succeeds."""
        for _ in range(TRIES):
            worked, words = _kaggle(*arguments)
            if re.search(answer, words) if answer else worked:
                return words
            report.warn(f"`kaggle kernels {arguments[0]}` failed: {words}")
            time.sleep(self.poll_seconds)
        raise UserError(f"`kaggle kernels {arguments[0]}` keeps failing: {words}\nOnce it works, {AGAIN}.")

    def _save(self, **changes: Any) -> None:
        self.state.update(changes)
        write_json(self.file, self.state, 1)


def _require_recent_command() -> None:
    words = _run("kaggle", "--version")[1]
    found = re.search(r"^Kaggle (?:API|CLI) (\d+(?:\.\d+)+)", words, re.MULTILINE)
    if not found:  # as when nobody is signed in; the next question fails with its own advice
        report.warn(f"`kaggle --version` names no version, and {OLDEST_COMMAND} or later is needed: {words}")
    elif _numbers(found[1]) < _numbers(OLDEST_COMMAND):
        raise UserError(
            f"The `kaggle` command is version {found[1]}, and the relay needs {OLDEST_COMMAND} or later.\n"
            "Run `pip install --upgrade kaggle`."
        )


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _kaggle(*arguments: str) -> tuple[bool, str]:
    return _run("kaggle", "kernels", *arguments)


def _run(*command: str) -> tuple[bool, str]:
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", stdin=subprocess.DEVNULL, timeout=600)
    except subprocess.TimeoutExpired:
        return False, "no answer in 10 minutes"
    return done.returncode == 0, (done.stdout + done.stderr).strip()
