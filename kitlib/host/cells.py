"""Keeping a saved version alive. Kaggle throws away the whole output of one in which any cell raised."""

import sys
from collections.abc import Callable
from typing import Any

from kitlib.base.report import shout


def current_shell() -> Any:
    """The IPython shell that this runs in, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def shield_later_cells(after_each: Callable[[], None]) -> None:
    """From now on an error in a cell is shown loudly, and the notebook goes on with the next cell."""
    shell = current_shell()
    if shell is None or shell._showtraceback is _show:
        return

    def forgive(result: Any) -> None:
        if result is not None:
            result.error_before_exec = result.error_in_exec = None
        after_each()

    shell._showtraceback = _show  # the kernel's own would mark the cell as failed; this is the hook that it uses
    shell.events.register("post_run_cell", forgive)


def _show(kind: type, error: BaseException, lines: list[str]) -> None:
    print("\n".join(lines), file=sys.stderr)
    shout(f"THIS CELL FAILED ({kind.__name__}). The notebook goes on only so that its output is kept.")
