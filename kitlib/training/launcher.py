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
from kitlib.base.report import is_live
from kitlib.base.tracebacks import describe
from kitlib.loading.limits import Unreadable
from kitlib.runs.store import RunFolder
from kitlib.session.clock import Clock
from kitlib.training.hardware import Flags, meet

# These keep their class on the way from a child; the first that fits counts.
ERRORS = {"unreadable": Unreadable, "user": UserError, "interrupt": KeyboardInterrupt}
# A child has hung if it is silent for this share of the session, and ten times as long as that work took before.
# Indexing a large input or compiling may rightly be silent for long.
SILENT_SHARE, SILENT_SECONDS, SLOWER_THAN_USUAL = 1 / 6, 120, 10
MEETING_SECONDS = 300


class Lane(NamedTuple):
    """One of `lanes` runs that train side by side: it gets one GPU, a share of the cores, and its name on each line."""

    number: int
    lanes: int
    name: str


def work_apart(
    module: str, run: RunFolder, clock: Clock, count: int, lock: int | None = None, lane: Lane | None = None
) -> None:
    """Have `module.work(folder, clock, host)` done by `count` child processes, which share the folder's `lock`.

    Their output is shown, and the first one's error raised. None of them outlives this call.
    """
    if torch.cuda.is_initialized():  # PyTorch holds on to the GPU memory that an earlier cell has freed
        gc.collect()
        torch.cuda.empty_cache()
    order = (module, run.folder, clock, run.host, Flags.now(), dict(listings.known))
    children: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="kitlib-") as folder, contextlib.ExitStack() as stack:
        notes = Path(folder)
        (notes / "order").write_bytes(pickle.dumps(order))
        output, into = os.pipe()
        stack.callback(os.close, output)
        stack.callback(_end, children)
        with open(into, "wb") as pipe:
            for rank in range(count):
                child = subprocess.Popen(
                    [sys.executable, "-u", "-m", __name__, notes],
                    env=_environment(rank, count, notes, lane),
                    stdin=subprocess.PIPE,  # closes when this process dies, and the child then follows it
                    stdout=pipe,
                    stderr=pipe,
                    pass_fds=() if lock is None else (lock,),
                    start_new_session=True,  # a terminal's Ctrl-C reaches it once, through this process
                )
                children.append(child)
        codes = _watch(children, output, clock, notes, lane)
        if any(codes) or None in codes:
            raise _cause(codes, notes, clock)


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


def _watch(
    children: list[subprocess.Popen[bytes]], output: int, clock: Clock, notes: Path, lane: Lane | None
) -> list[int | None]:
    """Print what they write until all have ended, one has failed, or they are overdue. Returns their exit statuses."""
    decoder, unfinished, told = codecs.getincrementaldecoder("utf-8")("replace"), "", False
    while True:
        codes = [child.poll() for child in children]  # before reading, so that their last words are shown
        time.sleep(0.05)
        text = decoder.decode(os.read(output, 2**20) if select.select([output], [], [], 0)[0] else b"")
        if lane:  # whole lines, so that they do not mix with another lane's
            *lines, unfinished = (unfinished + text).split("\n")
            text = "".join(f"[{lane.name}] {line}\n" for line in lines)
        print(text, end="", flush=bool(text))
        beats = [path.read_bytes() for path in notes.glob("beat-*")]
        promises = [struct.unpack("d", beat)[0] for beat in beats if beat]
        # The latest counts: the others may wait hours for the first one's cache, and all soon wait for one that hangs.
        if any(codes) or None not in codes or clock.now() > min(max(promises, default=math.inf), clock.kill_at):
            return [child.poll() for child in children]
        # A child that has not beaten yet is still importing, and would die of the signal with a long traceback.
        if clock.interrupted and not told and len(promises) == len(children):
            told = True
            for child in children:
                child.send_signal(signal.SIGINT)


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.communicate()


def _cause(codes: list[int | None], notes: Path, clock: Clock) -> BaseException:
    """The first failure. Those that follow are only the other processes losing their partner."""
    errors = [json.loads(path.read_text()) for path in notes.glob("error-*.json")]
    for rank, code in enumerate(codes):
        if code and all(error["rank"] != rank for error in errors):
            how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            fix = "Set processes=1." if code == -signal.SIGALRM else "If memory ran out, lower batch_size or memory_gb."
            return Failed(f"The training process {rank} {how}.\n{fix}")
    if errors:
        first = min(errors, key=lambda error: error["at"])
        return ERRORS.get(first["kind"], Failed)(first["text"])
    if clock.interrupted:
        return KeyboardInterrupt()
    return Failed("Training hung: it gave no sign of life for too long, and was ended to spare your quota.")


def _start_heartbeat(path: Path, clock: Clock) -> None:
    """Whenever the clock hears of a piece of work, write by when the parent will hear again."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT)

    def beat(work: str | None) -> None:
        usual = clock.expected.get(work or "", clock.expected.get("first step", 0))
        allowance = max(SILENT_SHARE * clock.limit, SILENT_SECONDS, SLOWER_THAN_USUAL * usual)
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
    module, folder, clock, host, flags, listed = pickle.loads((notes / "order").read_bytes())  # from its parent
    listings.known.update(listed)
    flags.apply()
    rank, code = ranks.rank(), 0
    clock.interrupted = False  # the parent sends the signal itself, and a second one would stop at once
    try:
        with clock.listening():
            _start_heartbeat(notes / f"beat-{rank}", clock)
            if ranks.world() > 1:
                signal.alarm(MEETING_SECONDS)  # a link that hangs ends this process
                meet(folder)
                signal.alarm(0)
            importlib.import_module(module).work(folder, clock, host)
    except BaseException as error:
        kind = next((name for name, known in ERRORS.items() if isinstance(error, known)), None)
        note = notes / f"error-{rank}.tmp"
        note.write_text(json.dumps({"rank": rank, "at": time.time(), "kind": kind, "text": describe(error)}))
        note.rename(note.with_suffix(".json"))
        code = 1
    os._exit(code)  # everything is on disk, and a stray thread must not hold the session


if __name__ == "__main__":
    _child(Path(sys.argv[1]))
