import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from kaggle_tools import command, write_notebook

from kitlib.base.errors import UserError
from kitlib.base.files import locked
from kitlib.kaggle import bundle, relay
from kitlib.kaggle.notebook import Notebook

ID = "ada/kitlib-mine"


def run(state, step, **more):
    status = {"state": state, "step": step, "total_steps": 30, "progress": f"step {step}", "run_id": "a"}
    return {"states": ["RUNNING", "COMPLETE"], "status": {**status, "metric": "auc", "score": 0.9, **more}}


class Service:
    def __init__(self, folder):
        self.file, self.folder = folder / "service.json", folder / "mine"
        self.file.write_text(json.dumps({"script": [], "versions": []}))

    def __getitem__(self, key):
        return json.loads(self.file.read_text())[key]

    def update(self, **changes):
        self.file.write_text(json.dumps({**json.loads(self.file.read_text()), **changes}))

    def relay(self, *script, sessions=5):
        self.update(script=self["script"] + list(script))
        return command(relay, self.folder, "--poll-seconds", 0, "--sessions", sessions)

    def pushes(self):
        """What each version attached, and its resume setting."""
        found = []
        for version in self["versions"]:
            (self.folder / "pushed.ipynb").write_text(json.dumps(version["notebook"]))
            resume = Notebook(self.folder / "pushed.ipynb").settings()["resume"]
            found.append((version["metadata"]["kernel_sources"], resume))
        return found


@pytest.fixture(scope="module")
def bundled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundled")
    command(bundle, write_notebook(folder / "mine.ipynb", "config = kit.Config()"), "--out", folder, "--user=ada")
    return folder


@pytest.fixture
def kaggle(bundled, tmp_path, monkeypatch):
    """The stand-in is all that is on PATH, so a real `kaggle` can never be reached."""
    (tmp_path / "bin").mkdir()
    script = tmp_path / "bin/kaggle"
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{Path(__file__).with_name("fake_kaggle.py")}" "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent))
    monkeypatch.setenv("FAKE_KAGGLE", str(tmp_path / "service.json"))
    monkeypatch.setattr(relay, "TRIES", 3)
    shutil.copytree(bundled, tmp_path, dirs_exist_ok=True)
    return Service(tmp_path)


def test_pushes_until_finished_and_attaches_the_last_output_from_the_second_push(kaggle, capsys):
    before = (kaggle.folder / "mine.ipynb").read_bytes()
    assert kaggle.relay(run("paused", 10), run("paused", 20), run("finished", 30)) == 0
    assert kaggle.pushes() == [([], "auto"), ([ID], "require"), ([ID], "require")]
    assert all(version["metadata"]["is_private"] is True for version in kaggle["versions"])
    assert set(kaggle["downloads"]) == {"run/status.json"}
    assert "Finished with auc 0.9000" in capsys.readouterr().out
    assert (kaggle.folder / "mine.ipynb").read_bytes() == before
    assert kaggle.relay() == 0
    assert len(kaggle["versions"]) == 3


def test_the_cap_on_sessions_holds_across_starts(kaggle, capsys):
    assert kaggle.relay(run("paused", 10), run("finished", 30), sessions=1) == 0
    assert kaggle.relay(sessions=1) == 0
    assert len(kaggle["versions"]) == 1
    assert "Not finished after 1 sessions" in capsys.readouterr().out
    assert kaggle.relay(sessions=2) == 0
    assert kaggle.pushes()[1] == ([ID], "require")


def test_the_version_before_is_not_taken_for_the_one_just_pushed(kaggle, capsys):
    assert kaggle.relay(run("paused", 10), {**run("finished", 30), "stale": 3}) == 0
    assert len(kaggle["versions"]) == 2
    assert "Finished" in capsys.readouterr().out


def test_an_earlier_experiments_score_is_not_reported_for_a_push_that_is_late(kaggle, capsys):
    kaggle.update(versions=[run("finished", 30, run_id="earlier")])
    assert kaggle.relay({**run("paused", 10), "stale": 9}) == 1
    assert "did not show up" in capsys.readouterr().out


def test_without_epochs_it_stops_when_the_cache_is_whole_and_then_trains_on_it(kaggle, tmp_path, capsys):
    again = [tmp_path / "mine.ipynb", "--out", tmp_path, "--user=ada"]
    command(bundle, *again, "--set=epochs=0")
    partly, whole = (
        run("paused", 0, progress=f"{count} images cached", cached=count == "all", score=None) for count in (10, "all")
    )
    assert kaggle.relay(partly, whole, run("finished", 30)) == 0
    assert "The cache is built" in capsys.readouterr().out
    command(bundle, *again)
    assert kaggle.relay() == 0
    assert [version["metadata"]["enable_gpu"] for version in kaggle["versions"]] == [False, False, True]
    assert kaggle.pushes()[-1] == ([ID], "require")


def test_words_that_are_no_status_push_nothing(kaggle, monkeypatch):
    def signed_out(line, real=subprocess.run, **options):
        return subprocess.CompletedProcess(line, 0, "Sign in", "") if "status" in line else real(line, **options)

    monkeypatch.setattr(subprocess, "run", signed_out)
    with pytest.raises(UserError, match="keeps failing: Sign in"):
        kaggle.relay(run("finished", 30))
    assert kaggle["versions"] == []


def test_a_second_relay_in_the_folder_pushes_nothing(kaggle, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with locked(kaggle.folder), pytest.raises(UserError, match="in use by another process"):
        kaggle.relay(run("finished", 30))
    assert kaggle["versions"] == []


def test_a_rejected_source_stops_the_relay_although_the_command_succeeds(kaggle):
    with pytest.raises(UserError, match=r"rejected the inputs \['ada/kitlib-mine'\] and started a session"):
        kaggle.relay(run("paused", 10), {"rejects": {"kernel": [ID]}, "states": ["CANCEL_ACKNOWLEDGED"]})
    assert kaggle.relay(run("finished", 30)) == 0
    assert kaggle.pushes()[-1] == ([ID], "require")


def test_spent_quota_stops_the_relay_and_costs_no_session(kaggle):
    with pytest.raises(UserError, match=r"quota of 30.00 hours reached.\nWait until the quota is renewed"):
        kaggle.relay(run("paused", 10), {"error": "Maximum weekly GPU quota of 30.00 hours reached."})
    assert kaggle.relay(run("finished", 30), sessions=2) == 0
    assert kaggle.pushes() == [([], "auto"), ([ID], "require")]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (run("failed", 12, error="ZeroDivisionError"), "failed, and its checkpoint is kept: ZeroDivisionError"),
        ({"states": ["RUNNING", "ERROR"]}, "tried to allocate more memory"),
        ({"states": ["COMPLETE"]}, "left no status.json"),
        (run("paused", 10), "made no progress"),
        ({**run("paused", 10, sessions=2), "states": ["COMPLETE"]}, "made no progress"),
        (run("paused", 3, run_id="b"), "began another run"),
    ],
)
def test_a_bad_session_stops_the_relay(kaggle, capsys, second, message):
    assert kaggle.relay(run("paused", 10), second) == 1
    assert message in capsys.readouterr().out
    assert len(kaggle["versions"]) == 2


@pytest.mark.parametrize("moment", ["before the push", "after the push", "while waiting"])
def test_can_be_stopped_and_started_again(kaggle, monkeypatch, moment):
    real, calls = subprocess.run, []

    def interrupted(line, **options):
        calls.extend(line)
        if calls.count("push") == 2 and (moment != "while waiting" or "status" in line):
            if moment == "after the push":
                real(line, **options)
            raise KeyboardInterrupt
        return real(line, **options)

    monkeypatch.setattr(subprocess, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kaggle.relay(run("paused", 10), run("finished", 30))
    monkeypatch.setattr(subprocess, "run", real)
    assert kaggle.relay() == 0
    assert kaggle.pushes() == [([], "auto"), ([ID], "require")]
    assert json.loads((kaggle.folder / "relay.json").read_text())["pushes"] == 2


def test_a_run_begun_in_the_browser_is_waited_for_and_not_hidden(kaggle):
    kaggle.update(versions=[run("paused", 10)])
    assert kaggle.relay(run("finished", 30)) == 0
    assert kaggle["versions"][1]["metadata"]["kernel_sources"] == [ID]


def test_a_first_session_that_raised_can_be_pushed_again(kaggle):
    assert kaggle.relay({"states": ["ERROR"]}) == 1
    assert kaggle.relay(run("finished", 30)) == 0


def test_a_short_outage_passes_and_a_long_one_pushes_nothing(kaggle):
    kaggle.update(outages=5)
    with pytest.raises(UserError, match="keeps failing"):
        kaggle.relay(run("finished", 30))
    assert kaggle["versions"] == []
    assert kaggle.relay() == 0


@pytest.mark.parametrize("version", ["1.8.3", "1.7.4.5"])
def test_a_command_that_is_too_old_pushes_nothing(kaggle, monkeypatch, version):
    monkeypatch.setenv("FAKE_VERSION", f"Kaggle API {version}")
    with pytest.raises(UserError, match=rf"version {version}, and the relay needs 1\.8\.4"):
        kaggle.relay(run("finished", 30))
    assert kaggle["versions"] == []
    monkeypatch.setenv("FAKE_VERSION", "Kaggle API 1.8.4")
    assert kaggle.relay() == 0


def test_the_own_loop_notebook_is_relayed_from_fold_to_fold(kaggle, tmp_path, capsys):
    command(bundle, "own_loop", "--out", tmp_path, "--user=ada")
    kaggle.folder = tmp_path / "own_loop"
    second = {"name": "first/fold1", "run_id": "b"}
    assert (
        kaggle.relay(run("paused", 9, name="first/fold0"), run("paused", 3, **second), run("finished", 30, **second))
        == 0
    )
    assert kaggle.pushes() == [([], "auto"), *[(["ada/kitlib-own-loop"], "require")] * 2]
    assert capsys.readouterr().out.count("inputs hold timm/tf-efficientnet/PyTorch/") == 1


def test_says_what_is_missing(kaggle, tmp_path):
    with pytest.raises(UserError, match=r"kernel-metadata\.json is missing"):
        command(relay, tmp_path)
    (tmp_path / "bin/kaggle").unlink()
    with pytest.raises(UserError, match="no `kaggle` command"):
        kaggle.relay()
    command(bundle, tmp_path / "mine.ipynb", "--out", tmp_path, "--user", bundle.NO_USER)
    with pytest.raises(UserError, match="--user"):
        kaggle.relay()
