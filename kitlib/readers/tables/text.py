"""A table's bytes as text."""

import re
from pathlib import Path

import charset_normalizer

from kitlib.base.errors import UserError

# For each answer of the detector, its name and its codec. Latin-1 is read as Windows-1252, as browsers read it.
ENCODINGS = {"utf_8": ("UTF-8", "utf-8-sig"), "utf_16": ("UTF-16", "utf-16"), "latin_1": ("Windows-1252", "cp1252")}
# What É, Ü or ß of Windows-1252 spell in UTF-8 when a quotation mark or a no-break space follows them.
UTF8_BY_CHANCE = re.compile(r"[\u0180-\u036f\u0400-\u07ff]")


def table_text(content: bytes, path: Path, notes: list[str]) -> str:
    """The text with plain line ends. An encoding other than UTF-8 is named in `notes`."""
    # A few labels are no prose to judge a language by. With a sample of no bytes, the first encoding that fits wins.
    matches = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=0, cp_isolation=list(ENCODINGS), preemptive_behaviour=False
    )
    name, codec = ENCODINGS[matches[0].encoding]
    text = content.decode(codec, errors="replace")
    if "\0" in text:
        raise UserError(f"{path} is not a text table.\nSave it as CSV (UTF-8), or pass a DataFrame as labels.")
    if codec == "cp1252":
        _refuse_damaged_utf8(content, path)
    if codec != "utf-8-sig":
        notes.append(f"{path.name} is read as {name}. If its letters come out wrong, save it as CSV (UTF-8).")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _refuse_damaged_utf8(content: bytes, path: Path) -> None:
    """One stray byte makes a table of UTF-8 fit only Windows-1252, which would garble all its other letters."""
    text = content.decode(errors="replace")
    runs = re.findall(r"[^\0-\x7f\ufffd]+", text)
    sound = sum(len(run) for run in runs if not UTF8_BY_CHANCE.fullmatch(run))
    if sound < text.count("\ufffd"):
        return
    try:
        content.decode()
    except UnicodeDecodeError as error:
        lines = content[: error.start + 1].splitlines()
        before = lines[-1][:-1].decode("utf-8-sig")
        place = f"after {before[-30:]!r}" if before else "at its start"
        raise UserError(
            f"{path} is UTF-8, but line {len(lines):,} has a stray byte (0x{content[error.start]:02X}) {place}.\n"
            "Type that character again or delete it, and save the table as CSV (UTF-8). Labels that you cannot edit "
            'can be passed as labels=pd.read_csv(path, dtype=str, na_filter=False, encoding_errors="replace").'
        ) from None
