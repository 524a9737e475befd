"""Images by position, whatever holds them, with their fingerprints and the random order in which they are taken.

Inputs may be on a network, so reads overlap.
"""

import hashlib
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from kitlib.base.errors import UserError
from kitlib.base.threads import READERS, overlapped
from kitlib.loading import limits

Result = TypeVar("Result")

CHECKSUM_PIECE = 4096  # bytes
GLIMPSE_BYTES = 16 << 10
# A fingerprint reads everything up to these amounts. Beyond them it reads pieces of some of the files.
WHOLE_FILES, WHOLE_BYTES = 4096, 128 << 20
SAMPLED_FILES, SAMPLED_PIECES, PIECE_BYTES = 256, 512, 32 << 10


def digest(*parts: str | bytes | np.ndarray) -> str:
    """A fingerprint of the parts and of where one ends and the next begins."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            part = part.encode(errors="surrogatepass")
        total.update(hashlib.sha256(part if isinstance(part, bytes) else np.ascontiguousarray(part).data).digest())
    return total.hexdigest()[:32]


def hash64(*parts: object) -> int:
    """64 bits that stand for some plain values."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest())


def random_key(*parts: object) -> np.uint64:
    """A seed for `random_bits`. The order of a paused run's batches depends on this very hash."""
    hashed = hashlib.sha256(" ".join(map(str, parts)).encode()).digest()
    return np.uint64(int.from_bytes(hashed[:8], "little"))


def random_bits(keys: np.uint64 | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """64 random bits for each counter. It has no state, so resuming is a seek, and it is SplitMix64, so NumPy's
    version plays no part.
    """
    mixed = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + keys
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def uniform(keys: np.uint64 | np.ndarray, counters: np.ndarray) -> np.ndarray:
    return (random_bits(keys, counters) >> np.uint64(11)) * 2.0**-53


def shuffled(rows: np.ndarray, seed: np.uint64) -> np.ndarray:
    return rows[np.argsort(random_bits(seed, np.arange(len(rows))))]


def checksum(payload: bytes | np.ndarray) -> int:
    """Of an image's file, or 0 if it has none. A CRC is quick, and the piece from the middle keeps millions apart."""
    if not isinstance(payload, bytes) or not payload:
        return 0
    middle = len(payload) // 2
    piece = hashlib.blake2b(payload[middle : middle + CHECKSUM_PIECE], digest_size=4).digest()
    return int.from_bytes(piece) << 32 | zlib.crc32(payload)


class Source(ABC):
    """Reading and decoding are apart, so that many slow reads can overlap. Both are safe to call from threads."""

    seekable = True  # whether reading in a shuffled order is cheap
    loads = False  # whether any of its images come from a function of the user's

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, index: int) -> bytes | np.ndarray:
        """The image as it is stored, encoded bytes, or an array of pixels."""

    def glimpse(self, index: int) -> bytes | np.ndarray:
        """Something that identical images share and others seldom do, as cheaply as the format allows."""
        return self.fetch(index)

    def load(self, index: int) -> np.ndarray | None:
        """What the user's function gives for this image. None for one that is fetched and decoded."""
        return None

    def span(self, index: int) -> tuple[float, float] | None:
        """The least and greatest value of the array that holds this image, so that all come to 8 bits alike."""
        return None

    @abstractmethod
    def name(self, index: int) -> str:
        """Where the image is, for messages."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the images or their order, but not with the mount point or modification times."""

    def stamps(self) -> np.ndarray:
        """64 bits for each image, known without reading it. Images with the same stamp, in any source, are the same."""
        return random_bits(random_key(self.fingerprint()), np.arange(len(self)))


class Masks(ABC):
    """Segmentation targets, in the order of their source."""

    @abstractmethod
    def load(self, index: int, original: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        """A uint8 array of 0 and 1, `size` x classes, for an image whose upright (height, width) is `original`."""

    @abstractmethod
    def fingerprint(self) -> str: ...


def unreadable(path: str | Path, error: OSError) -> UserError:
    return UserError(f"{path} cannot be read ({error.strerror or error}).\nCheck that the data is attached and whole.")


def stat(path: str | Path) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from error


def read_at(path: str | Path, offset: int, length: int) -> bytes:
    """Up to `length` bytes. No file stays open, so a data set may have any number of shards."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)
    except OSError as error:
        raise unreadable(path, error) from error


def spread(count: int, most: int) -> list[int]:
    """At most `most` positions below `count`, evenly spaced, with the first and the last."""
    return [step * (count - 1) // max(min(count, most) - 1, 1) for step in range(min(count, most))]


def each_file(work: Callable[[str], Result], paths: Sequence[str]) -> Iterator[Result]:
    """For quick work, such as asking for a size. The paths are dealt out in batches, so that the waits overlap."""
    batch = min(256, len(paths) // READERS + 1)
    starts = range(0, len(paths), batch)
    for results in overlapped(lambda at: list(map(work, paths[starts[at] : starts[at] + batch])), len(starts)):
        yield from results


def stamp_files(paths: Sequence[str]) -> np.ndarray:
    return np.fromiter(each_file(_stamp, paths), np.uint64, len(paths))


def _stamp(path: str) -> int:
    try:
        found = os.stat(path)
    except OSError:  # whoever wants its image reports it
        return hash64(path)
    # Any write changes ctime, also where a program sets the modification time back.
    return hash64(path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _or_zero(measure: Callable[[], int]) -> int:
    """A file that cannot be opened counts as empty. Whoever wants its image reports it, or skips it."""
    try:
        return measure()
    except UserError as error:
        if isinstance(error.__cause__, (FileNotFoundError, PermissionError)):  # a fault of the network would not recur
            return 0
        raise


def fingerprint_files(paths: Sequence[str]) -> str:
    """Every file's name and size, and as much content as is cheap."""
    sizes = list(each_file(lambda path: _or_zero(lambda: stat(path).st_size), paths))
    if len(paths) <= WHOLE_FILES and sum(sizes) <= WHOLE_BYTES:
        pieces = [(path, 0, size) for path, size in zip(paths, sizes, strict=True)]
    else:
        chosen = spread(len(paths), SAMPLED_FILES)
        pieces = [
            (paths[index], piece * PIECE_BYTES, PIECE_BYTES)
            for index in chosen
            for piece in spread(-(-sizes[index] // PIECE_BYTES), SAMPLED_PIECES // len(chosen))
        ]
    checksums = list(overlapped(lambda at: _or_zero(lambda: zlib.crc32(read_at(*pieces[at]))), len(pieces)))
    return digest("/".join(map(os.path.basename, paths)), np.array(sizes + checksums, np.int64))


class Files(Source):
    def __init__(self, paths: Sequence[str | Path]) -> None:
        self.paths = [os.fspath(path) for path in paths]
        self._fingerprint = ""

    def __len__(self) -> int:
        return len(self.paths)

    def fetch(self, index: int) -> bytes:
        path = self.paths[index]
        try:
            with open(path, "rb", buffering=0) as file:
                limits.check_record(path, os.fstat(file.fileno()).st_size)
                return file.readall()
        except OSError as error:
            raise unreadable(path, error) from error

    def glimpse(self, index: int) -> bytes:
        """The file's size and a piece from its middle, past any header."""
        size = stat(self.paths[index]).st_size
        piece = read_at(self.paths[index], size // 2, GLIMPSE_BYTES)
        return piece and piece + size.to_bytes(8)

    def name(self, index: int) -> str:
        return self.paths[index]

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or fingerprint_files(self.paths)
        return self._fingerprint

    def stamps(self) -> np.ndarray:
        return stamp_files(self.paths)
