"""Play chains of saved versions against a simulated Kaggle, with a user who makes every slip, and lose nothing.

    python tests/chains.py --chains 1000

Each version is a fork of this process that runs its cells in IPython. As on Kaggle, its output is kept only if no cell
failed. Training runs in that process itself, since starting a child would take fifty times as long.
"""

import argparse
import collections
import contextlib
import gc
import importlib
import io
import itertools
import json
import os
import pkgutil
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import hosting
import hypothesis
import torch
from clocks import Late
from hosts import Simulated
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from IPython.core.interactiveshell import InteractiveShell
from runs import PLAIN_LOOP, results, settings, write_digits
from traitlets.config import Config

import kitlib as kit
from kitlib.base.files import size_of
from kitlib.host.kaggle import OUTPUT_VARIABLE, ROOT_VARIABLE
from kitlib.runs.checkpoint import Checkpoints
from kitlib.runs.quota import GIB
from kitlib.session.clock import Clock

MODEL_BYTES = 4 * 3 * 32 * 32 * 3
NAMES = ("first", "second", "own")  # two runs of a starter, and a loop of the user's own with two folds
CRASH = """
steps = []

def crash():
    steps.append(1)
    if len(steps) == 2 and os.environ["SLIP"] in ("raises", "is killed"):
        1 / 0 if os.environ["SLIP"] == "raises" else os.kill(os.getpid(), 9)
"""
RECIPE = f"""
import os, torch
{CRASH}
def build_model(config, task):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(0.3), torch.nn.Linear(3 * 32 * 32, task.outputs))
{PLAIN_LOOP.replace("# EACH STEP", "crash()")}
"""
STARTER = """
config = kit.Config(name=name, recipe=recipe, size=32, cache_size=(64, 64), batch_size=4, epochs=2, folds=2, workers=0,
                    pretrained=False, device="cpu", seed=len(name), storage=storage, **limits)
run = kit.train(config)
"""
RESUME = "run = kit.resume(name, **limits)"
OWN_LOOP = f"""
{CRASH}
for fold in range(2):
    with kit.Session(f"own/fold{{fold}}", session_steps=limits["session_steps"], save_minutes=0, seed=fold) as session:
        torch.manual_seed(fold)
        model = session.place(torch.nn.Linear(3 * 32 * 32, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        session.keep(model=model, optimizer=optimizer)
        for epoch in session.epochs(2):
            for x in session.batches(torch.utils.data.DataLoader(torch.eye(8, 3 * 32 * 32), 4, shuffle=True)):
                crash()
                session.step((model(x) - torch.rand(3)).square().mean(), optimizer)
            (session.folder / f"epoch{{epoch}}.txt").write_text(repr(model.bias.tolist()))
    if session.paused:
        break
"""


def run_cells(root, cells, slip, cap, **names):
    """As a saved version does. Returns whether it completed."""

    def watch(event, arguments):
        if event in ("os.rename", "os.remove") and size_of(root / "working") > cap:  # when the output is at its largest
            (root / "over the cap").touch()

    os.chdir(root / "working")
    os.environ["SLIP"] = slip
    sys.addaudithook(watch)
    host = Simulated({ROOT_VARIABLE: str(root), "KAGGLE_KERNEL_RUN_TYPE": "Batch", OUTPUT_VARIABLE: str(cap / GIB)})
    shell = InteractiveShell.instance()
    shell.user_ns.update(names)
    with hosting.injected(host, Late if slip == "starts late" else Clock):
        return all(shell.run_cell(cell).success for cell in ["import os, torch, kitlib as kit", *cells])


def saved_steps(output):
    """Of each fold, from the checkpoints and results themselves."""
    from kitlib.runs.checkpoint import read_state

    steps = {}
    for fold in output.glob("*/fold*"):
        if checkpoint := Checkpoints(fold).latest():
            steps[str(fold.relative_to(output))] = checkpoint["loop"]["steps"]
        elif (fold / "result.ckpt").exists():
            steps[str(fold.relative_to(output))] = read_state(fold / "result.ckpt")["steps"]
    return steps


def outcome(output, name):
    if name != "own":
        return results(output / name)
    weights = [Checkpoints(fold).latest()["kept"]["model"]["weight"] for fold in sorted(output.glob("own/fold*"))]
    return [weight.numpy().tobytes() for weight in weights], [
        file.read_text() for file in sorted(output.glob("own/*/*.txt"))
    ]


def began_on_jpeg(run):
    """A new run with little room chooses a compressed cache and keeps to it. Those are other pixels to train on."""
    pinned = run / "cache-used.json"
    return pinned.exists() and json.loads(pinned.read_text())["storage"] == "jpeg"


class Chain(RuleBasedStateMachine):
    folder: Path
    expected: dict
    counts = collections.Counter()  # noqa: RUF012  (of all chains)

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir=self.folder))
        (self.root / "input").mkdir()
        self.data = shutil.copytree(self.folder / "data", self.root / "input/data")
        self.notebook, self.latest, self.cap, self.steps = "a", None, GIB, {}
        self.both_stay_attached, self.storage = False, "auto"

    @initialize(runs=st.permutations(NAMES), count=st.integers(1, 3), spare=st.none() | st.integers(0, 6))
    def begin(self, runs, count, spare):
        """A tight cap is enough for the runs' work, but not for their cache and all their checkpoints."""
        self.names = runs[:count]
        if spare is not None:
            self.cap = (6 * count + 6 + spare) * MODEL_BYTES

    @rule(
        choice=st.integers(0, 5),
        steps=st.integers(1, 6),
        slip=st.sampled_from(["pauses", "has a failing cell", "starts late", "raises", "is killed"]),
        resuming=st.booleans(),
        moved=st.booleans(),
        notebook=st.sampled_from("ab"),
        both=st.booleans(),
    )
    def save_a_version(self, choice, steps, slip, resuming, moved, notebook, both):
        """`both` notebooks' outputs are attached, or only the latest."""
        name = self.names[choice % len(self.names)]
        self.counts.update({"moved data": moved, "changes of notebook": notebook != self.notebook})
        self.notebook, self.both_stay_attached = notebook, both
        if moved:
            self.data = self.data.rename(self.data.with_name(f"{self.data.name}-moved"))
        begun = any(fold.startswith(f"{name}/") for fold in self.steps)
        cells = [OWN_LOOP if name == "own" else RESUME if resuming and begun else STARTER]
        cells += ["print(run.oof.head().nonsense)"] * (slip == "has a failing cell")
        completed = self.play(cells, name, steps, slip)
        self.counts[f"versions: {slip}"] += 1
        assert completed or slip == "is killed" or not begun, self.log()
        assert completed or slip in ("is killed", "raises"), self.log()

    def play(self, cells, name, steps, slip):
        (self.root / "working").mkdir()
        for notebook in "ab":
            (link := self.root / "input" / notebook).unlink(missing_ok=True)
            if (self.root / notebook).exists() and (notebook == self.latest or self.both_stay_attached):
                link.symlink_to(self.root / notebook)
        if not (child := os.fork()):
            completed = False
            try:
                sys.stdout = sys.stderr = open(self.root / "log", "w", buffering=1)  # noqa: SIM115
                limits = {"session_steps": steps, "output_gb": self.cap / GIB, "save_minutes": 0 if steps else 99}
                names = {"name": name, "limits": limits, "recipe": self.folder / "recipe.py", "storage": self.storage}
                completed = run_cells(self.root, cells, slip, self.cap, **names)
            finally:
                os._exit(not completed)
        completed = os.waitpid(child, 0)[1] == 0
        assert not (self.root / "over the cap").exists() and size_of(self.root / "working") <= self.cap, self.log()
        shutil.rmtree(self.root / "temp", ignore_errors=True)
        if not completed:
            shutil.rmtree(self.root / "working")
            return False
        shutil.rmtree(self.root / self.notebook, ignore_errors=True)
        (self.root / "working").rename(self.root / self.notebook)
        before, self.latest, self.steps = self.steps, self.notebook, saved_steps(self.root / self.notebook)
        assert all(self.steps.get(fold, -1) >= step for fold, step in before.items()), (before, self.steps, self.log())
        self.counts["versions that gave something up"] += "To keep the output under" in self.log()
        return True

    def finish(self, name):
        assert self.play([OWN_LOOP if name == "own" else STARTER], name, None, "none"), self.log()

    def log(self):
        return (self.root / "log").read_text()

    def teardown(self):
        begun = [name for name in NAMES if any(fold.startswith(f"{name}/") for fold in self.steps)]
        for name in begun:
            self.finish(name)
        for name in begun:
            output = self.root / self.latest
            assert outcome(output, name) == self.expected[name, began_on_jpeg(output / name)], name
        self.counts.update({"chains": bool(begun), "runs that ended with the right bytes": len(begun)})
        shutil.rmtree(self.root)


def prepare(folder):
    """The data, each run's uninterrupted result, and a process in which all that a version needs is loaded."""
    torch.set_num_threads(1)
    InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}, InteractiveShell={"xmode": "Minimal"}))
    write_digits(folder / "data", count=24)
    (folder / "recipe.py").write_text(RECIPE)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.chdir(folder):
        os.environ["SLIP"] = "none"
        kit.train(settings(folder / "data", folder / "warm/run", RECIPE, workers=0))
        InteractiveShell.instance().run_cell("1 / 0")
    for module in pkgutil.walk_packages(kit.__path__, "kitlib."):
        if module.name.startswith(("kitlib.api", "kitlib.runs", "kitlib.kaggle")):
            importlib.import_module(module.name)
    gc.freeze()
    Chain.folder, Chain.expected = folder, {}
    for name, storage in itertools.product(NAMES, ("raw", "jpeg")):
        chain = Chain()
        chain.storage = storage
        chain.finish(name)
        Chain.expected[name, storage == "jpeg"] = outcome(chain.root / chain.latest, name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=1000, help="that train something")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        prepare(Path(temporary))
        for seed in range(1000 * args.seed, 1000 * args.seed + 1000):
            if (left := args.chains - Chain.counts["chains"]) <= 0:
                break
            options = {"max_examples": max(left, 5), "stateful_step_count": 5, "deadline": None, "database": None}
            quick = hypothesis.settings(
                **options, phases=["generate"], suppress_health_check=list(hypothesis.HealthCheck)
            )
            run_state_machine_as_test(hypothesis.seed(seed)(Chain), settings=quick)
    print(json.dumps(dict(sorted(Chain.counts.items())), indent=1))
