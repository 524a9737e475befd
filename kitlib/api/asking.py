"""What a prediction is asked for: which test data, and with which of a run's settings."""

import dataclasses
from pathlib import Path

import pandas as pd

from kitlib.api.locating import absolute, located, relocated, sample_beside
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.host import Host
from kitlib.base.report import warn
from kitlib.competition.reading import Reader
from kitlib.config import Config, changed
from kitlib.feed.dataset import Dataset
from kitlib.training.run import Run


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of kit.predict. None is as the run had it."""

    host: Host
    data: Location | None = None
    sample: Location | None = None
    weights: str = "best"
    tta: int | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        if self.weights not in ("best", "last"):
            raise UserError(f'weights={self.weights!r} is not known.\nUse "best" or "last".')

    def config(self, run: Run) -> Config:
        config = located(run.config if self.data else relocated(run.config, self.host), self.host)
        precision = "fp32" if config.precision == "fp32" else "auto"  # a run that asked for fp32 may overflow in less
        tta = config.tta if self.tta is None else self.tta
        return changed(config, device=self.device, precision=precision, compile=False, tta=tta)

    def test(self, run: Run, reader: Reader) -> Dataset:
        """`reader` has the settings from `config`."""
        config = reader.config
        path = self.host.locate(Path(self.data or config.test or config.data or "").expanduser())
        sample: Location | None
        if self.sample:
            sample = self.host.locate(Path(self.sample))
        elif self.data:
            sample = sample_beside(path, None)
        else:  # the one that training followed
            sample = config.sample or sample_beside(path, config.data)
        if not (sample or config.test) and _has_only_training_images(path, run, reader):
            if not self.data:
                raise UserError(
                    f"No test images were found in {path}, so there is nothing to submit.\n"
                    "Attach the test data, or set `data` to the images to predict."
                )
            warn(f"{path} has no test images, so its training images are predicted. That is no submission.")
        test = reader.test(path, run.schema, sample)
        if test is None:
            raise UserError(
                f"The recipe of {run.name!r} finds no test data in {path}.\nLet its table list the test rows."
            )
        return test


def _has_only_training_images(path: Path, run: Run, reader: Reader) -> bool:
    """Whether `path` is the run's own data, and training finds no test images in it."""
    if absolute(path) != absolute(reader.config.data or ""):
        return False
    try:
        return reader.training(run.schema.rules).test is None
    except UserError:  # the training data is no longer there
        return False


def file_to_write(out: Location) -> Path:
    if (path := Path(out).expanduser()).is_dir():
        raise UserError(f"out={str(path)!r} is a folder.\nGive a file, such as submission.csv.")
    return path


def as_written(submission: Path) -> pd.DataFrame:
    return pd.read_csv(submission, converters={0: str}, keep_default_na=False)
