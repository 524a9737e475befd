"""Running kitlib on a simulated host, or by another kind of clock."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def injected(host=None, clock=None):
    with contextlib.ExitStack() as stack:
        if host:
            stack.enter_context(mock.patch("kitlib.host.current._detect", lambda: host))
        if clock:
            stack.enter_context(mock.patch("kitlib.session.clock.Clock", clock))
        yield
