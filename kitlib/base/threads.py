"""Work that runs ahead in threads and comes back in order."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import cv2

Item = TypeVar("Item")
Result = TypeVar("Result")
READERS = 16  # network storage is slow per file and fast in parallel


def quiet_opencv() -> None:
    """Our threads fill the cores already. OpenCV has no such setting per thread, so this holds for the process."""
    if cv2.getNumThreads() > 1:
        cv2.setNumThreads(1)


@contextlib.contextmanager
def pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that end with the block. Work that has not begun by then is dropped."""
    quiet_opencv()
    executor = ThreadPoolExecutor(threads, "kitlib")
    try:
        yield executor
    finally:
        # Not waiting in `shutdown`: the garbage collector may close a dropped iterator on one of these very threads.
        executor.shutdown(wait=False, cancel_futures=True)
        with contextlib.suppress(RuntimeError):
            executor.shutdown()


def is_worker() -> bool:
    return threading.current_thread().name.startswith("kitlib")


def ahead(
    executor: ThreadPoolExecutor, work: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Generator[Future[Result], None, None]:
    """Like `executor.map`, but never more than `depth` items ahead, so that memory stays flat."""
    return early((executor.submit(work, item) for item in items), depth)


def early(items: Iterator[Item], depth: int) -> Generator[Item, None, None]:
    """The same items, each taken from its source `depth` places before its turn."""
    waiting = deque(itertools.islice(items, depth))
    while waiting:
        waiting.extend(itertools.islice(items, 1))
        yield waiting.popleft()


def overlapped(work: Callable[[int], Result], count: int, threads: int = READERS) -> Generator[Result, None, None]:
    """work(0), work(1) and so on, in order, from threads of their own."""
    with pool(threads) as executor:
        for future in ahead(executor, work, range(count), threads):
            yield future.result()
