"""PyTorch's schedules store their length with their state. A run that is given more epochs needs the new one."""

import bisect
import warnings
from typing import Any

LENGTHS = ("total_steps", "_schedule_phases", "T_max", "total_iters", "milestones", "_milestones")


def load_schedule(schedule: Any, state: dict[str, Any]) -> None:
    """Go on at the stored step of the curve that this session has made. Its optimizer is restored already."""
    stretched = _keep_lengths(schedule, state)
    schedule.load_state_dict(state)
    if not stretched:
        return
    current = schedule
    while hasattr(current, "_milestones"):  # one schedule after another
        current = current._schedulers[bisect.bisect_right(current._milestones, current.last_epoch)]
    # Most take each rate from the one before, which lay on the old curve, perhaps at 0.
    closed_form = getattr(current, "_get_closed_form_lr", current.get_lr if hasattr(current, "total_steps") else None)
    if closed_form:
        with warnings.catch_warnings(action="ignore"):  # get_lr expects to be called by step
            schedule._last_lr = closed_form()
        for group, rate in zip(schedule.optimizer.param_groups, schedule._last_lr, strict=True):
            group["lr"] = rate


def _keep_lengths(schedule: Any, state: dict[str, Any]) -> bool:
    """Put the schedule's own lengths into the state. Returns whether any differed."""
    changed = {
        name: getattr(schedule, name) for name in LENGTHS if name in state and state[name] != getattr(schedule, name)
    }
    state |= changed
    parts = zip(getattr(schedule, "_schedulers", ()), state.get("_schedulers", ()), strict=False)
    return any([bool(changed), *(_keep_lengths(part, stored) for part, stored in parts)])
