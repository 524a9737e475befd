"""A Kaggle to inject, whose saved versions train in the test's own process."""

import shutil

from runs import plain, settings

from kitlib.host.kaggle import OUTPUT_VARIABLE, ROOT_VARIABLE, Kaggle
from kitlib.runs.quota import GIB


class Simulated(Kaggle):
    trains_apart = False


class Notebook:
    """Version after version in `root`, with the data attached as a competition."""

    def __init__(self, root, data, inject, monkeypatch):
        self.root, self.working, self.inject, self.monkeypatch = root, root / "working", inject, monkeypatch
        self.data = shutil.copytree(data, root / "input/competitions/digits")
        self.begin()

    def begin(self, cap=20 * GIB, kind="Batch", **variables):
        self.working.mkdir(exist_ok=True)
        self.monkeypatch.chdir(self.working)
        variables |= {ROOT_VARIABLE: str(self.root), "KAGGLE_KERNEL_RUN_TYPE": kind, OUTPUT_VARIABLE: str(cap / GIB)}
        self.inject(host=Simulated(variables))

    def next_version(self, slug="last", zipped=False, **options):
        """The output so far becomes the input `slug`, in place of an older one."""
        attached = self.root / "input/notebooks/ada" / slug
        shutil.rmtree(attached, ignore_errors=True)
        attached.parent.mkdir(parents=True, exist_ok=True)
        if zipped:
            shutil.make_archive(str(attached / "_output_"), "zip", self.working)
            shutil.rmtree(self.working)
        else:
            self.working.rename(attached)
        self.begin(**options)
        return attached

    def config(self, name="first", recipe=None, **changes):
        config = settings(None, self.root / name, recipe or plain(), name=name, **changes)
        config.out = None
        return config
