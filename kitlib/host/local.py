"""What kitlib needs to know of the place where it runs."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple


class Attached(NamedTuple):
    """A folder that an earlier session left, now among this one's inputs."""

    place: PurePosixPath  # where it lay in that session's output
    folder: Path  # where it is now; read-only


def is_submission(file: PurePath) -> bool:
    """One from an earlier session must never pass for this session's."""
    return "submission" in file.name.lower()


class Host:
    """Your own machine: it has no inputs, no limits, and files stay. kaggle.py describes Kaggle."""

    output: Path | None = None  # where a host that ends sessions keeps files; all else is gone afterwards
    output_gb = math.inf  # if the output holds more, none of it is kept
    hours = math.inf  # a session is killed after these
    tpu_hours = math.inf
    unattended = False  # nobody watches, and the output is kept only if the program ends without an error
    interactive = False  # the session ends when idle, and its output cannot be attached to the next
    scoring = False  # a submission is being scored, on hidden test files

    @property
    def shields_errors(self) -> bool:
        """Whether an error after trained work is shown rather than raised, so that the output is kept."""
        return self.unattended and not self.scoring

    @property
    def trains_apart(self) -> bool:
        """Whether to train in a child process, so that a crash or a hang does not take the output with it."""
        return self.unattended

    def scratch(self) -> Path:
        """Space that does not count as output."""
        return Path(tempfile.gettempdir())

    def session_start(self, process_start: float) -> float:
        """When the time limit began to count."""
        return process_start

    def keeps(self, path: Path) -> bool:
        return self.output is not None and path.resolve().is_relative_to(self.output.resolve())

    def runs(self) -> list[Attached]:
        """The folders of recipes' runs among the inputs."""
        return []

    def sessions(self, wanted: PurePosixPath | None = None) -> list[Attached]:
        """The folders of `kit.Session` among the inputs. One at the `wanted` place is found at any depth."""
        return []

    def files_beside(self, run: Path) -> list[Attached]:
        """The user's own files in the attached output that holds this run's folder, other than submissions."""
        return []

    def caches(self) -> list[Path]:
        """Folders among the inputs that hold caches."""
        return []

    def weights(self, model: str) -> Path | None:
        """An attached file with the pretrained weights of this timm model."""
        return None

    def data(self) -> Path | None:
        """The one input that can be the training data."""
        return None

    def locate(self, path: Path) -> Path:
        """Where an input is now, given a path that was right in some session."""
        return path

    def shield_later_cells(self, after_each: Callable[[], None]) -> None:
        """Where it `shields_errors`: from now on a notebook goes on after a cell that fails."""

    def how_to_get_weights(self, model: str) -> str:
        return "Connect to the internet, set weights= to a file of them, or set pretrained=False to train from scratch."

    def how_to_go_on(self) -> str | None:
        """The steps that start the next session, where running the same code again is not enough."""
        return None
