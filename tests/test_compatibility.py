"""What a release promises: its names and flags stay, and what it stored still opens.

Add to the lists and to tests/fixtures when a release adds something. Never change what is there.
"""

import inspect
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kitlib as kit
from kitlib.api.inference import Blend
from kitlib.cli import parser
from kitlib.training.fold import Fold
from kitlib.training.run import Run

FIXTURES = Path(__file__).parent / "fixtures"
PROMISED = (FIXTURES / "public-names.txt").read_text().splitlines()


def signature(name, item):
    parameters = inspect.signature(item).parameters.values()
    for place, parameter in enumerate(parameter for parameter in parameters if parameter.name != "self"):
        yield (
            f"{name}({parameter.name})"
            if parameter.kind == parameter.KEYWORD_ONLY
            else f"{name}({place}: {parameter.name})"
        )


def public_items():
    for name in kit.__all__:
        yield f"kit.{name}", getattr(kit, name)
    methods = {
        kit.plots: "samples balance curves mistakes confusion duplicates",
        kit.Competition: "table load mask submission",
        kit.Augment: "strong",
        kit.Loader: "set_epoch state_dict load_state_dict",
        kit.Session: "keep epochs batches place autocast step best",
        kit.EMA: "step state_dict load_state_dict",
        Fold: "place keep epochs batches autocast step validate log table",
        Run: "name state status score config recipe history oof predictions model summary",
        Blend: "write",
    }
    for owner, names in methods.items():
        for name in names.split():
            yield f"{owner.__name__.removeprefix('kitlib.')}.{name}", getattr(owner, name)


def public_names():
    for name, item in public_items():
        yield name
        if callable(item) and name not in ("kit.UserError", "kit.Task"):
            yield from signature(name, item)
    for command, sub in parser()._subparsers._group_actions[0].choices.items():
        yield f"kitlib {command}"
        if command not in ("resume", "doctor"):  # they take train's flags
            yield from (
                f"kitlib {command} {flag}" for flag in sub._option_string_actions if flag not in ("-h", "--help")
            )


def test_the_public_names_are_the_promised_ones():
    names = set(public_names())
    assert not set(PROMISED) - names, "a promised name is gone"
    assert not names - set(PROMISED), "list a new name in public-names.txt, if it is one to keep"


@pytest.mark.parametrize("version", sorted(path.name for path in FIXTURES.glob("version-*")))
def test_a_stored_run_and_cache_open_and_go_on(version, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / version))
    assert Run("run").state == "paused"  # fold 0 is finished, and fold 1 is in the middle of an epoch
    run = kit.resume("run")
    assert "Caching" not in capsys.readouterr().out
    assert (run.state, run.status["sessions"]) == ("finished", 2)
    expected = pd.read_csv("expected-oof.csv")
    assert list(run.oof["prediction"].astype(str)) == list(expected["prediction"].astype(str))
    np.testing.assert_allclose(run.oof["loss"], expected["loss"], atol=5e-3)
    assert len(kit.predict(run, "digits.csv", "predictions.csv")) == len(expected)
