"""How a supervisor tells a hung process from a busy one: with each piece of work, a child says when it will be back."""

import os
import struct
from pathlib import Path

from kitlib.session.clock import Clock

# Patience with a piece of work, as a share of the session's limit and at least in seconds: 30 minutes of 9 hours once
# steps have been timed, and 90 before, when indexing a large input or compiling may rightly be silent for long.
TIMED, UNTIMED = (1 / 18, 45), (1 / 6, 120)
SLOWER_THAN_USUAL = 10
MEETING_SECONDS = 300  # for several processes to start and exchange a first tensor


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
