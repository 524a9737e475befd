"""Which kind of source serves the loader that the user passed, and what of it a checkpoint holds."""

from collections.abc import Callable
from typing import Any

from kitlib.session.batches import Source
from kitlib.session.checkpoint import snapshot
from kitlib.session.dataloader import Sought, can_seek
from kitlib.session.kept import has_state


class Sources:
    def __init__(self, saved_state: Any, keep_time: Callable[[], None]) -> None:
        self._saved_state, self._keep_time = saved_state, keep_time
        self._loader: Any = None  # of the last epoch
        self._last: Any = None  # its source
        self._has_state = False

    @property
    def used(self) -> bool:
        return self._last is not None

    def open(self, loader: Any) -> Source:
        if loader is not self._loader:
            self._loader, self._last = loader, self._new(loader, self._last)
        return self._last

    def _new(self, loader: Any, last: Any) -> Source:
        self._has_state = has_state(loader) and not hasattr(loader, "portions")
        if hasattr(loader, "portions"):
            return loader
        if can_seek(loader) and not self._has_state:
            return Sought(loader, last)
        from kitlib.session import streams

        if not self._has_state:
            return streams.Replayed(loader, self._keep_time, explain=last is None)
        if self._saved_state is not None:
            loader.load_state_dict(self._saved_state)
            self._saved_state = None
        return streams.Stateful(loader)

    def stored(self) -> dict[str, Any]:
        """A checkpoint's entries. Only a loader that keeps its own place has any."""
        state = self._loader.state_dict() if self._has_state else self._saved_state
        return {} if state is None else {"loader": snapshot(state, "The loader's state_dict")}

    def close(self) -> None:
        """Persistent workers end with the last reference to their DataLoader."""
        if isinstance(self._last, Sought):
            self._last.twin = None
