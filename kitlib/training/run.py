"""A run as the user gets it: its predictions and models, and how it stands, in words."""

import shlex

import pandas as pd
import torch

from kitlib.base import checks
from kitlib.base.errors import UserError
from kitlib.host.status import next_steps
from kitlib.training import oof, predictions
from kitlib.training.experiment import trained_model
from kitlib.training.stored import StoredRun

FIRST_ROWS = 5  # of the submission, that a run shows


class Run(StoredRun):
    """What `kit.train` returns. It reads its folder anew each time, so it stays true while training goes on."""

    @property
    def oof(self) -> pd.DataFrame | None:
        """A row for each validated image: its id, fold, truth, prediction and loss. None until a fold has finished."""
        return oof.read(self)

    @property
    def predictions(self) -> pd.DataFrame | None:
        """The test set's raw predictions: a row for each id, with the columns of `oof`. None without a submission.

        A cell of a mask holds its probabilities at the model's size, which `np.asarray` unpacks.
        """
        return predictions.table(self)

    def model(self, fold: int = 0, weights: str = "best") -> torch.nn.Module:
        """A fold's trained module, on the CPU and in eval mode. The run's recipe is shown, and builds it.

        fold: the fold's number, from 0.
        weights: "best" for those that the run's score came from, or "last".

        Example:
            torch.save(run.model(0).state_dict(), "fold0.pt")
        """
        folds = self.folds_with(self.weights_file(fold, checks.choice("weights", weights, ("best", "last"))).name)
        if fold not in folds:
            raise UserError(f"The run {self.name!r} has no weights of fold {fold!r}.\nIt has those of {folds}.")
        self.show_recipe()
        return trained_model(self, self.load_recipe(), fold, weights)

    def summary(self) -> str:
        """How the run stands and what to do next, in words. Example: print(run.summary())"""
        return "\n".join(self._finished() if self.state == "finished" else self._unfinished())

    def _finished(self) -> list[str]:
        status, has_folds = self.status, self.read("settings")["config"]["folds"] > 1
        rows = "out-of-fold" if has_folds else "validation"
        score = "" if self.score is None else f", with {rows} {status['metric']} {self.score:.4f}"
        lines = [f"The run {self.name!r} is finished{score}."]
        if status.get("picked_epochs"):
            picked = status["picked_epochs"].items()
            epochs = ", ".join(
                f"epoch {epoch} of fold {fold}" if has_folds else f"epoch {epoch}" for fold, epoch in picked
            )
            lines.append(f"That score was picked as the best of the epochs ({epochs}), so expect a little less.")
        lines += [f"Its recipe was edited after it had trained with {name}." for name in self.earlier_recipes()]
        lines.append(f"Its files are in {self.folder}.")
        own = self.folder / "submission.csv"
        if status.get("no_submission") and not own.is_file():
            lines.append(f"There is no submission, because {status['no_submission']}")
        if self._on_top() or own.is_file():
            lines.append(self._on_top() or f"The submission is {own}.")
        return lines

    def _unfinished(self) -> list[str]:
        status = self.status
        stands = "failed" if self.state == "failed" else f"is {self.state}"
        total = f" of {status['total_steps']:,}" if status["total_steps"] else ""
        score = "" if self.score is None else f", with {status['metric']} {self.score:.4f} so far"
        lines = [f"The run {self.name!r} {stands} at step {self.step:,}{total} in session {status['sessions']}{score}."]
        if self.state == "failed":
            lines.append(status["error"] or "")
            if not self.has_trained():
                return lines
            lines.append("The last checkpoint is intact. To go on from it with a mended recipe, set accept_edits=True.")
        elif status.get("reason"):
            lines.append(f"It stopped because {status['reason']}.")
        return [*lines, self._how_to_go_on()]

    def _how_to_go_on(self) -> str:
        again = "run the same cell again"
        if "session's time" in (self.status.get("reason") or ""):
            again = "raise `hours`, or, as they count from the kernel's start, restart it and run all cells"
        here = f"To go on, {again}.\nFrom a terminal: python -m kitlib resume {shlex.quote(str(self.folder))}"
        return next_steps(self.name, self.status, self.host) or here

    def _on_top(self) -> str | None:
        """On Kaggle, whose submission is at the top of the output. It is the best of all runs."""
        return self.status.get("on_top") if self.host.keeps(self.folder) else None

    def __repr__(self) -> str:
        """As a notebook's last cell, it also shows how the submission begins."""
        lines, on_top = [self.summary()], self._on_top()
        submission = (self.host.output if on_top and self.host.output else self.folder) / "submission.csv"
        if on_top and self.state != "finished":
            lines.append(on_top)
        if submission.is_file() and (on_top or self.state == "finished"):
            rows = pd.read_csv(submission, nrows=FIRST_ROWS, dtype=str, keep_default_na=False)
            lines += ["", rows.to_string(index=False, max_cols=8, max_colwidth=40)]
        return "\n".join(lines)
