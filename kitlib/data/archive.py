"""Pictures inside a zip file. Nothing is unpacked to disk, so a member's name never decides where anything goes."""

import bz2
import os
import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kitlib.data import limits
from kitlib.data.files import index_once, is_junk, read_at
from kitlib.data.source import Source, digest
from kitlib.errors import UserError

LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, then the lengths of the name and of the extra field
ENCRYPTED = 1


def members(zip_path: str | Path) -> list[str]:
    """The files in the archive, sorted, without junk."""
    return sorted(index_once(_directory, zip_path))


def read_member(zip_path: str | Path, name: str) -> bytes:
    return Archive(zip_path, [name]).fetch(0)


def _directory(path: str) -> dict[str, zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
        raise UserError(f"{path} is not a whole zip file ({error}).\nCopy or download it again.") from error
    found: dict[str, zipfile.ZipInfo] = {}
    for entry in entries:
        name = entry.filename.replace("\\", "/")
        if name and not name.endswith("/") and not is_junk(name) and found.setdefault(name, entry).CRC != entry.CRC:
            raise UserError(f"{path} holds two different files named {name}.\nMake the archive again with one of them.")
    return found


class Archive(Source):
    """Members are read by offset, because zipfile lets only one thread read at a time."""

    def __init__(self, zip_path: str | Path, names: Sequence[str]) -> None:
        self.path, self.names = os.fspath(zip_path), list(names)
        directory = index_once(_directory, zip_path)
        try:
            self.entries = [directory[name] for name in self.names]
        except KeyError as error:
            raise UserError(f"{zip_path} holds no file named {error}.\nCheck the name, with its folders.") from None
        self._fingerprint = ""

    def __len__(self) -> int:
        return len(self.names)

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
        return f"{self.path}/{self.names[index]}"

    def fingerprint(self) -> str:
        if not self._fingerprint:
            self._fingerprint = digest(np.array([(entry.CRC, entry.file_size) for entry in self.entries], np.uint64))
        return self._fingerprint
