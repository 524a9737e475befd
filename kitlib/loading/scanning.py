"""For looking through a data set: which files are images, and reading a large one from start to end."""

import re
from collections.abc import Generator
from pathlib import Path

from kitlib.base.threads import overlapped
from kitlib.loading.source import read_at, stat

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .jp2 .ppm .pgm .pbm .dcm .dicom".split()  # noqa: SIM905
)
# JPEG, PNG, GIF, TIFF, BMP, WebP, AVIF, JPEG 2000 and DICOM
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|BM.{4}\0{4}|RIFF.{4}WEBP|.{4}ftypavi[fs]|.{4}jP  |.{128}DICM", re.DOTALL
)
JUNK = frozenset({"__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini"})
CHUNK_BYTES = 4 << 20


def is_junk(name: str) -> bool:
    """Whether a file name, or any part of a relative path, is hidden or was left by a system or an editor."""
    return any(part in JUNK or part.startswith(".") for part in name.lower().split("/"))


def looks_like_image(head: bytes) -> bool:
    return SIGNATURE.match(head) is not None


def chunks(path: str | Path) -> Generator[bytes, None, None]:
    """A file from start to end, read ahead."""
    starts = range(0, stat(path).st_size, CHUNK_BYTES)
    return overlapped(lambda index: read_at(path, starts[index], CHUNK_BYTES), len(starts))


class Stream:
    """Exact reads from a series of chunks."""

    def __init__(self, parts: Generator[bytes, None, None]) -> None:
        self.parts, self.chunk, self.used = parts, b"", 0

    def read(self, length: int) -> bytes:
        """Fewer than `length` bytes come only at the end."""
        pieces = [self.chunk[self.used : self.used + length]]
        self.used += length
        while self.used > len(self.chunk):
            self.used -= len(self.chunk)
            self.chunk = next(self.parts, b"")
            if not self.chunk:
                self.used = 0
            pieces.append(self.chunk[: self.used])
        return b"".join(pieces)

    def close(self) -> None:
        self.parts.close()
