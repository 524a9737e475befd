"""Work in child processes: one per GPU, and always in a saved version, where the notebook must outlive any failure."""

import codecs
import contextlib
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
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import kitlib
from kitlib.base import listings, ranks
from kitlib.base.errors import Failed, UserError
from kitlib.base.machine import cores
from kitlib.base.report import is_live, warn
from kitlib.base.tracebacks import describe
from kitlib.host.local import Host
from kitlib.loading.unreadable import Unreadable
from kitlib.session.clock import Clock

# These keep their class on the way from a child; the first that fits counts.
ERRORS = {"unreadable": Unreadable, "user": UserError}
# Patience with a piece of work, as a share of the session's limit and at least in seconds: 30 minutes of 9 hours once
# steps have been timed, and 90 before, when indexing a large input or compiling may rightly be silent for long.
TIMED, UNTIMED = (1 / 18, 45), (1 / 6, 120)
SLOWER_THAN_USUAL = 10
MEETING_SECONDS = 300  # for several processes to start and exchange a first tensor


class Hung(Failed):
    """Its heartbeat stopped, long before the session's limit."""


class _NeverMet(Failed):
    """Several processes could not exchange their first tensor."""


class Order(NamedTuple):
    """What each child is to do: `module.work(folder, clock, host)`."""

    module: str
    folder: Path
    clock: Clock
    host: Host
    prepare: Callable[[], None]  # gives a child what its parent has set in its libraries
    meet: Callable[[Path], None]  # raises unless several children can exchange a tensor
    patience: float = 1  # multiplies the time that a child may be silent


class Heartbeat:
    """A file in `folder` for each process. `patience` multiplies every allowance."""

    def __init__(self, folder: Path, clock: Clock, patience: float) -> None:
        self.folder, self.clock, self.patience = folder, clock, patience

    def start(self, rank: int) -> None:
        """In a child: beat whenever the clock hears of a piece of work."""
        file = os.open(self.folder / f"beat-{rank}", os.O_WRONLY | os.O_CREAT)

        def beat(work: str | None) -> None:
            os.pwrite(file, struct.pack("d", self.clock.now() + self.allowance(work)), 0)

        self.clock.on_begin = beat
        beat(None)

    def allowance(self, work: str | None) -> float:
        expected = self.clock.expected
        usual = expected.get(work, expected.get("first step")) if work else None
        share, least = TIMED if usual is not None and "step" in expected else UNTIMED
        return self.patience * max(share * self.clock.limit, least, SLOWER_THAN_USUAL * (usual or 0))

    def due(self) -> float | None:
        """In the supervisor: by when to hear again, or None before the first beat.

        The latest counts: the others may wait hours for the first one's cache, and all soon wait for one that hangs.
        """
        beats = [path.read_bytes() for path in self.folder.glob("beat-*")]
        return max((struct.unpack("d", beat)[0] for beat in beats if beat), default=None)


def supervise(order: Order, processes: int, lock: int | None = None) -> None:
    """Have the work done in child processes, and show their output. None of them outlives this call."""
    try:
        _supervise(order, processes, lock)
    except _NeverMet as error:
        cause = str(error).strip().splitlines()[-1]
        warn(f"The {processes} processes could not exchange a tensor, so this goes on in one process.\n{cause}")
        _supervise(order, 1, lock)


def _supervise(order: Order, processes: int, lock: int | None) -> None:
    children: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="kitlib-") as notes, contextlib.ExitStack() as stack:
        Path(notes, "order").write_bytes(pickle.dumps((order, listings.known)))
        output, into = os.pipe()
        stack.callback(os.close, output)
        stack.callback(_end, children)
        try:
            for rank in range(processes):
                child = subprocess.Popen(
                    [sys.executable, "-u", "-m", __name__, notes],
                    env=_environment(rank, processes, notes),
                    stdin=subprocess.PIPE,  # closes when this process dies, and the child then follows it
                    stdout=into,
                    stderr=into,
                    pass_fds=() if lock is None else (lock,),
                    start_new_session=True,  # a terminal's Ctrl-C reaches it once, through this process
                )
                children.append(child)
        finally:
            os.close(into)
        clock, began, heartbeat = order.clock, order.clock.now(), Heartbeat(Path(notes), order.clock, order.patience)

        def met() -> bool:
            return processes == 1 or len(list(Path(notes).glob("met-*"))) == processes

        def is_late() -> bool:
            due = heartbeat.due() if met() else began + MEETING_SECONDS
            return clock.now() > min(clock.kill_at, due or math.inf)

        codes = _watch(children, output, clock, is_late)
        if any(codes) or None in codes:
            error = _cause(codes, Path(notes), clock)
            raise error if met() or isinstance(error, UserError) or clock.left() <= 0 else _NeverMet(error)


def _environment(rank: int, processes: int, notes: str) -> dict[str, str]:
    paths = [str(Path(kitlib.__file__).parent.parent), *filter(None, sys.path)]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)),
        "KITLIB_LIVE": str(int(is_live())),
    }
    if processes > 1:
        environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
        environment["KITLIB_RENDEZVOUS"] = Path(notes, "rendezvous").as_uri()
        environment.setdefault("OMP_NUM_THREADS", str(max(cores() // processes, 1)))
        if sys.platform == "linux":
            environment.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all are on this machine, whose name may not resolve
    return environment


def _watch(
    children: list[subprocess.Popen[bytes]], output: int, clock: Clock, is_late: Callable[[], bool]
) -> list[int | None]:
    decoder, told = codecs.getincrementaldecoder("utf-8")("replace"), False

    def show(wait: float) -> bool:
        chunk = os.read(output, 2**16) if select.select([output], [], [], wait)[0] else b""
        if chunk:
            print(decoder.decode(chunk), end="", flush=True)
        return bool(chunk)

    while True:
        if not show(0.1):
            time.sleep(0.02)  # a closed pipe is always ready
        codes = [child.poll() for child in children]
        if any(codes) or None not in codes or is_late():
            until = time.monotonic() + 1
            while show(0) and time.monotonic() < until:
                pass
            return [child.poll() for child in children]
        if clock.interrupted and not told:
            told = True
            for child in children:
                child.send_signal(signal.SIGINT)


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.communicate()


def _cause(codes: list[int | None], notes: Path, clock: Clock) -> Exception:
    """The first failure. Those that follow are only the other processes losing their partner."""
    errors = sorted(
        (json.loads(path.read_text()) for path in notes.glob("error-*.json")), key=lambda error: error["at"]
    )
    for rank, code in enumerate(codes):
        if code and all(error["rank"] != rank for error in errors):
            return _ended_abruptly(f"The training process {rank}" if len(codes) > 1 else "The training process", code)
    if errors:
        return ERRORS.get(errors[0]["kind"], Failed)(errors[0]["text"])
    if clock.now() <= clock.kill_at:
        return Hung(
            "Training hung: it gave no sign of life for far longer than its work had taken so far, and was ended to "
            "spare your quota. If it was only slow, go on with the run: the next session waits four times as long."
        )
    return Failed("Training hung, or one piece of work took too long. It was ended just before the session's limit.")


def _ended_abruptly(process: str, code: int) -> Failed:
    if code > 0:
        return Failed(f"{process} exited with status {code}.")
    text = f"{process} was ended by {signal.Signals(-code).name}."
    if code == -signal.SIGKILL:
        text += " That usually means it ran out of memory: lower batch_size or memory_gb."
    return Failed(text)


def _follow_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _child(notes: Path) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # when memory runs out, this process goes, not the notebook
    order, listed = pickle.loads((notes / "order").read_bytes())  # its parent has just written it
    listings.known.update(listed)
    order.prepare()
    rank, code = ranks.rank(), 0
    try:
        with order.clock.listening():
            Heartbeat(notes, order.clock, order.patience).start(rank)
            if ranks.world() > 1:
                order.meet(order.folder)
                (notes / f"met-{rank}").touch()
            importlib.import_module(order.module).work(order.folder, order.clock, order.host)
    except BaseException as error:
        kind = next((name for name, known in ERRORS.items() if isinstance(error, known)), None)
        note = {"rank": rank, "at": time.time(), "kind": kind, "text": describe(error)}
        Path(notes, f"error-{rank}.tmp").write_text(json.dumps(note))
        Path(notes, f"error-{rank}.tmp").rename(Path(notes, f"error-{rank}.json"))
        code = 1
    os._exit(code)  # everything is on disk, and a stray thread must not hold the session


if __name__ == "__main__":
    _child(Path(sys.argv[1]))
