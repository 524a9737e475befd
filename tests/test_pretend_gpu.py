"""test_cuda.py on the pretend GPUs of pretend_gpu/, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.slow
def test_the_tests_of_cuda_pass_on_pretend_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "pretend_gpu"), prepend=os.pathsep)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", "-k", "not test_real_"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, TESTS / "test_cuda.py"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1], done.stdout + done.stderr
