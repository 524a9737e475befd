"""Work in child processes: one per GPU, and always in a saved version, where the notebook must outlive any failure.

Parent and children share a temporary folder. It holds the order, each child's heartbeat, and a failed child's error.
"""

import codecs
import contextlib
import gc
import importlib
import json
import math
import os
import pickle
import select
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import torch

import kitlib
from kitlib.base import listings, ranks
from kitlib.base.errors import Failed, UserError
from kitlib.base.machine import cores
from kitlib.base.report import is_live, warn
from kitlib.base.tracebacks import describe
from kitlib.host.local import Host
from kitlib.loading.limits import Unreadable
from kitlib.runs.store import RunFolder
from kitlib.session.clock import Clock
from kitlib.training.hardware import Flags, meet

# These keep their class on the way from a child; the first that fits counts.
ERRORS = {"unreadable": Unreadable, "user": UserError, "interrupt": KeyboardInterrupt}
# Patience with a piece of work, as a share of the session's limit and at least in seconds: 30 minutes of 9 hours once
# steps have been timed, and 90 before, when indexing a large input or compiling may rightly be silent for long.
TIMED, UNTIMED = (1 / 18, 45), (1 / 6, 120)
SLOWER_THAN_USUAL = 10
MEETING_SECONDS = 300  # for several processes to start and exchange a first tensor


class Hung(Failed):
    """Its heartbeat stopped, long before the session's limit."""


class _NeverMet(Failed):
    """Several processes could not exchange their first tensor."""


class Lane(NamedTuple):
    """One of `lanes` runs that train side by side: it gets one GPU, a share of the cores, and its name on each line."""

    number: int
    lanes: int
    name: str


class Order(NamedTuple):
    """What each child is to do: `module.work(folder, clock, host)`."""

    module: str
    folder: Path
    clock: Clock
    host: Host
    flags: Flags
    patience: float  # multiplies the time that a child may be silent
    lane: Lane | None


def work_apart(
    module: str,
    run: RunFolder,
    clock: Clock,
    count: int,
    lock: int | None = None,
    patience: float = 1,
    lane: Lane | None = None,
) -> None:
    """Have `module.work` done by `count` child processes, which share the folder's `lock`."""
    if torch.cuda.is_initialized():  # PyTorch holds on to the GPU memory that an earlier cell has freed
        gc.collect()
        torch.cuda.empty_cache()
    order = Order(module, run.folder, clock, run.host, Flags.now(), patience, lane)
    try:
        supervise(order, count, lock)
    except _NeverMet as error:
        cause = str(error).strip().splitlines()[-1]
        warn(f"The {count} processes could not exchange a tensor, so this goes on in one process.\n{cause}")
        supervise(order, 1, lock)


def supervise(order: Order, count: int, lock: int | None) -> None:
    """Start the children, show their output, and raise the first one's error. None of them outlives this call."""
    children: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="kitlib-") as folder, contextlib.ExitStack() as stack:
        notes = Path(folder)
        (notes / "order").write_bytes(pickle.dumps((order, dict(listings.known))))
        output, into = os.pipe()
        stack.callback(os.close, output)
        stack.callback(_end, children)
        with open(into, "wb") as pipe:
            for rank in range(count):
                child = subprocess.Popen(
                    [sys.executable, "-u", "-m", __name__, notes],
                    env=_environment(rank, count, notes, order.lane),
                    stdin=subprocess.PIPE,  # closes when this process dies, and the child then follows it
                    stdout=pipe,
                    stderr=pipe,
                    pass_fds=() if lock is None else (lock,),
                    start_new_session=True,  # a terminal's Ctrl-C reaches it once, through this process
                )
                children.append(child)
        codes = _watch(children, _Echo(output, order.lane), order.clock, notes)
        if any(codes) or None in codes:
            error = _cause(codes, notes, order.clock)
            is_about_the_link = isinstance(error, Failed) and order.clock.left() > 0 and not _have_met(notes, count)
            raise _NeverMet(error) if is_about_the_link else error


def _environment(rank: int, count: int, notes: Path, lane: Lane | None) -> dict[str, str]:
    paths = [str(Path(kitlib.__file__).parent.parent), *filter(None, sys.path)]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}
    variables["KITLIB_LIVE"] = "1" if is_live() and not lane else "0"  # two bars cannot share a line
    neighbours = lane.lanes if lane else count
    if neighbours > 1:
        variables.setdefault("OMP_NUM_THREADS", str(max(cores() // neighbours, 1)))
    if lane and torch.cuda.device_count():
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(lane.lanes)))).split(",")
        variables["CUDA_VISIBLE_DEVICES"] = gpus[lane.number % len(gpus)]
    if count > 1:
        variables |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
        variables["KITLIB_RENDEZVOUS"] = (notes / "rendezvous").as_uri()
        if sys.platform == "linux":
            variables.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all are on this machine, whose name may not resolve
    return variables


class _Echo:
    """Prints what the children write, since a notebook shows only what its own process prints."""

    def __init__(self, pipe: int, lane: Lane | None) -> None:
        self.pipe, self.lane = pipe, lane
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.unfinished = ""

    def show(self, wait: float) -> bool:
        """Returns whether anything came within `wait` seconds."""
        chunk = os.read(self.pipe, 2**16) if select.select([self.pipe], [], [], wait)[0] else b""
        text = self.decoder.decode(chunk)
        if self.lane:  # whole lines, so that they do not mix with another lane's
            *lines, self.unfinished = (self.unfinished + text).split("\n")
            text = "".join(f"[{self.lane.name}] {line}\n" for line in lines)
        if text:
            print(text, end="", flush=True)
        return bool(chunk)


def _watch(children: list[subprocess.Popen[bytes]], echo: _Echo, clock: Clock, notes: Path) -> list[int | None]:
    """Until all have ended, one has failed, or they are overdue. Returns each one's exit status, if it has one."""
    began, told = clock.now(), False
    while True:
        if not echo.show(0.1):
            time.sleep(0.02)  # a closed pipe is always ready
        beats = [path.read_bytes() for path in notes.glob("beat-*")]
        promises = [struct.unpack("d", beat)[0] for beat in beats if beat]
        # The latest counts: the others may wait hours for the first one's cache, and all soon wait for one that hangs.
        due = max(promises, default=math.inf) if _have_met(notes, len(children)) else began + MEETING_SECONDS
        codes = [child.poll() for child in children]
        if any(codes) or None not in codes or clock.now() > min(due, clock.kill_at):
            break
        # A child that has not beaten yet is still importing, and would die of the signal with a long traceback.
        if clock.interrupted and not told and len(promises) == len(children):
            told = True
            for child in children:
                child.send_signal(signal.SIGINT)
    until = time.monotonic() + 1
    while echo.show(0) and time.monotonic() < until:
        pass
    return [child.poll() for child in children]


def _have_met(notes: Path, count: int) -> bool:
    return count == 1 or len(list(notes.glob("met-*"))) == count


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.communicate()


def _cause(codes: list[int | None], notes: Path, clock: Clock) -> BaseException:
    """The first failure. Those that follow are only the other processes losing their partner."""
    errors = [json.loads(path.read_text()) for path in notes.glob("error-*.json")]
    for rank, code in enumerate(codes):
        if not code or any(error["rank"] == rank for error in errors):
            continue
        process = f"The training process {rank}" if len(codes) > 1 else "The training process"
        if code > 0:
            return Failed(f"{process} exited with status {code}.")
        text = f"{process} was ended by {signal.Signals(-code).name}."
        if code == -signal.SIGKILL:
            text += " That usually means it ran out of memory: lower batch_size or memory_gb."
        return Failed(text)
    if errors:
        first = min(errors, key=lambda error: error["at"])
        return ERRORS.get(first["kind"], Failed)(first["text"])
    if clock.now() <= clock.kill_at:
        return Hung(
            "Training hung: it gave no sign of life for far longer than its work had taken so far, and was ended to "
            "spare your quota. If it was only slow, go on with the run: the next session waits four times as long."
        )
    if clock.interrupted:
        return KeyboardInterrupt()
    return Failed("Training hung, or one piece of work took too long. It was ended just before the session's limit.")


def _start_heartbeat(path: Path, clock: Clock, patience: float) -> None:
    """Whenever the clock hears of a piece of work, write by when the parent will hear again."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT)

    def beat(work: str | None) -> None:
        usual = clock.expected.get(work, clock.expected.get("first step")) if work else None
        share, least = TIMED if usual is not None and "step" in clock.expected else UNTIMED
        allowance = patience * max(share * clock.limit, least, SLOWER_THAN_USUAL * (usual or 0))
        os.pwrite(file, struct.pack("d", clock.now() + allowance), 0)

    clock.on_begin = beat
    beat(None)


def _follow_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _child(notes: Path) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # when memory runs out, this process goes, not the notebook
    order, listed = pickle.loads((notes / "order").read_bytes())  # its parent has just written it
    listings.known.update(listed)
    order.flags.apply()
    rank, code = ranks.rank(), 0
    order.clock.interrupted = False  # the parent sends the signal itself, and a second one would stop at once
    try:
        with order.clock.listening():
            _start_heartbeat(notes / f"beat-{rank}", order.clock, order.patience)
            if ranks.world() > 1:
                meet(order.folder)
                (notes / f"met-{rank}").touch()
            importlib.import_module(order.module).work(order.folder, order.clock, order.host)
    except BaseException as error:
        kind = next((name for name, known in ERRORS.items() if isinstance(error, known)), None)
        note = notes / f"error-{rank}.tmp"
        note.write_text(json.dumps({"rank": rank, "at": time.time(), "kind": kind, "text": describe(error)}))
        note.rename(note.with_suffix(".json"))
        code = 1
    os._exit(code)  # everything is on disk, and a stray thread must not hold the session


if __name__ == "__main__":
    _child(Path(sys.argv[1]))
