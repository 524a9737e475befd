"""Pictures inside a zip file. Nothing is unpacked to disk, so a member's name never decides where anything goes."""

import bz2
import struct
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from kitlib.base.errors import UserError, brief
from kitlib.loading import limits
from kitlib.loading.source import Source, digest, is_junk, read_at

LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, then the lengths of the name and of the extra field
ENCRYPTED = 1


def members(path: str | Path) -> dict[str, zipfile.ZipInfo]:
    """The files in the archive, without junk, under plain names: ./a\\b.jpg is a/b.jpg."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
        raise UserError(f"{path} is not a whole zip file ({brief(error)}).\nCopy or download it again.") from error
    found: dict[str, zipfile.ZipInfo] = {}
    for entry in entries:
        name = "/".join(part for part in entry.filename.replace("\\", "/").split("/") if part not in ("", ".", ".."))
        wanted = name and not entry.filename.endswith(("/", "\\")) and not is_junk(name)
        if wanted and found.setdefault(name, entry).CRC != entry.CRC:
            raise UserError(
                f"{path} holds two different files named {brief(name)}.\nMake the archive again with one of them."
            )
    return found


class Archive(Source):
    """Members are read by offset, because zipfile lets only one thread read at a time."""

    def __init__(self, path: str | Path, entries: Iterable[zipfile.ZipInfo]) -> None:
        self.path, self.entries = path, list(entries)
        self._fingerprint = ""

    def __len__(self) -> int:
        return len(self.entries)

    def fetch(self, index: int) -> bytes:
        entry, name = self.entries[index], self.name(index)
        limits.check_record(name, max(entry.file_size, entry.compress_size))
        limits.check_expansion(name, entry.compress_size, entry.file_size)
        method = entry.compress_type
        if entry.flag_bits & ENCRYPTED or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2):
            raise UserError(
                f"{name} is encrypted, or compressed in a rare way (method {method}).\n"
                "Unpack the archive yourself and give the folder."
            )
        try:
            signature, *skipped = LOCAL_HEADER.unpack(read_at(self.path, entry.header_offset, LOCAL_HEADER.size))
            data = read_at(self.path, entry.header_offset + LOCAL_HEADER.size + sum(skipped), entry.compress_size)
            if method != zipfile.ZIP_STORED:
                inflater = bz2.BZ2Decompressor() if method == zipfile.ZIP_BZIP2 else zlib.decompressobj(-zlib.MAX_WBITS)
                data = inflater.decompress(data, entry.file_size + 1)  # the stated size may be a lie
            if signature == b"PK\3\4" and len(data) == entry.file_size and zlib.crc32(data) == entry.CRC:
                return data
        except (struct.error, zlib.error, OSError, OverflowError):
            pass
        raise UserError(f"{name} does not match its checksum: the archive is damaged.\nCopy or download it again.")

    def name(self, index: int) -> str:
        return f"{self.path}/{brief(self.entries[index].filename)}"

    def fingerprint(self) -> str:
        if not self._fingerprint:
            self._fingerprint = digest(np.array([(entry.CRC, entry.file_size) for entry in self.entries], np.uint64))
        return self._fingerprint
