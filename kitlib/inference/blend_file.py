"""A blend as a file, and how that is found and carried forward."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Self

from kitlib.base.errors import UserError
from kitlib.base.files import read_json, write_json, write_whole
from kitlib.base.report import say, warn
from kitlib.host.local import Host

VERSION, FILE = 1, "blend.json"


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    folder: str  # where the run was; later it is known by its id
    run_id: str
    step: int
    weight: float
    score: float


@dataclasses.dataclass(frozen=True)
class SavedBlend:
    runs: list[Part]
    lead: int  # the run whose task the blend has
    metric: str
    built_in_metric: str  # it decides the form of the answers, also where the recipe's metric scores them
    score: float
    untuned: float
    rows: int
    tuning: dict[str, Any]
    known: dict[str, int]  # the step of each run that was at hand, by its id
    made: float  # seconds since 1970

    def needed(self) -> list[Part]:
        """The runs without which it cannot be applied."""
        return [part for at, part in enumerate(self.runs) if part.weight or at == self.lead]

    def write(self, path: Path) -> None:
        write_json(path, dataclasses.asdict(self, dict_factory=_without_nan), VERSION)

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path, VERSION)
        try:
            content["runs"] = [Part(**_with_nan(part)) for part in content["runs"]]
            saved = cls(**_with_nan(content))
            weights = [part.weight for part in saved.runs]
            if not (min(weights) >= 0 and 0 < sum(weights) < math.inf and 0 <= saved.lead < len(weights)):
                raise ValueError("its weights must be at least 0, and not all 0")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{path} is not a saved blend ({error}).\nMake it again with kit.blend.") from error
        return saved


def _without_nan(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has none, and a metric may be undefined."""
    return {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in fields}


def _with_nan(content: dict[str, Any]) -> dict[str, Any]:
    return {name: math.nan if value is None else value for name, value in content.items()}


def found(host: Host, own: Path) -> dict[Path, SavedBlend]:
    """The latest file of each name, the latest last: in the folder `own`, or at the top of an attached output."""
    tops = [run.folder.parents[len(run.place.parts) - 1] if run.place.parts else run.folder for run in host.runs()]
    blends = {}
    for path in (path for top in dict.fromkeys([*tops, own]) for path in sorted(top.glob(f"*{FILE}"))):
        try:
            blends[path] = SavedBlend.read(path)
        except UserError as error:
            warn(f"A blend is passed over: {error}")
    by_age = sorted(blends, key=lambda path: blends[path].made)
    latest = {path.name: path for path in by_age}
    return {path: blends[path] for path in by_age if latest[path.name] == path}


def carry(host: Host) -> None:
    """This version will hide the one that they come from."""
    if host.output is None or host.scoring:
        return
    for path in found(host, host.output):
        if not (host.output / path.name).exists():
            write_whole(host.output / path.name, path.read_bytes())
            say(f"Carried forward: {path.name}.")
