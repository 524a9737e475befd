import contextlib
import os
from pathlib import Path

import hosting
import pytest
from hypothesis import settings

# Nothing in the tests may look for an update, a TPU or a metadata server.
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", CPU_NUM_DEVICES="8")
os.environ.setdefault("MPLBACKEND", "Agg")

ROOT = Path(__file__).resolve().parent.parent
# For the processes that tests start. What is there already may be other versions of some libraries.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The folder of real images. Tests that need it skip without it, except in the full check."""
    folder = Path(os.environ.get("KITLIB_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        if os.environ.get("KITLIB_REQUIRE_DATA"):
            pytest.fail(f"{folder} is missing")
        pytest.skip("needs the real image sets; set KITLIB_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """A tiny competition that needs no outside data. Do not change it: copy it."""
    from runs import write_digits

    return write_digits(tmp_path_factory.mktemp("digits"))


@pytest.fixture
def inject():
    """inject(host=..., clock=...) holds for the rest of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **parts: stack.enter_context(hosting.injected(**parts))


@pytest.fixture
def manual_clock(inject, monkeypatch):
    from clocks import Manual

    monkeypatch.setenv("HOURS_SPENT", "0")
    inject(clock=Manual)
    return Manual


@pytest.fixture
def manual_timer(tmp_path, monkeypatch):
    """What the doctor times lasts as long as it says with `clocks.take`, however busy this machine is."""
    from clocks import Timer

    (tmp_path / "timer").touch()
    monkeypatch.setenv("TIMER_FILE", str(tmp_path / "timer"))
    timer = Timer()
    monkeypatch.setattr("kitlib.training.doctor.time", timer)


@pytest.fixture
def notebook(tmp_path, digits, inject, monkeypatch):
    """The first saved version of a notebook on a simulated Kaggle."""
    from hosts import Notebook

    return Notebook(tmp_path / "kaggle", digits, inject, monkeypatch)
