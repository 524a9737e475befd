"""The one place that asks where kitlib is running."""

import os

from kitlib.host.local import Host


def current_host() -> Host:
    return _detect()  # the tests put a simulated host in its place


def _detect() -> Host:
    if not os.environ.get("KAGGLE_KERNEL_RUN_TYPE"):
        return Host()
    from kitlib.host.kaggle import Kaggle  # late, so that a loop on your own machine does not load it

    return Kaggle(os.environ)
