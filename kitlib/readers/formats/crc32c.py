"""TFRecord's checksum, at NumPy's speed without a compiled package."""

import numpy as np

POLYNOMIAL = 0x82F63B78
# x^209 + x^144 + x^54 + x^39 + x^14 + 1 is a multiple of the polynomial, and stays one when all exponents are doubled.
# So bytes can be dropped from the front of a message if they are XORed into five later places, at these distances
# in units of any power of two bytes.
DISTANCES = (209 - 144, 209 - 54, 209 - 39, 209 - 14, 209)
SHORT = 418  # below this, one byte at a time is quicker than more calls to NumPy


def _table() -> list[int]:
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * POLYNOMIAL
    return table.tolist()


TABLE = _table()


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    if len(data) > SHORT:
        rest = np.frombuffer(data, np.uint8).copy()
        rest[:4] ^= 0xFF  # takes the place of the initial value
        while len(rest) > SHORT:
            unit = 1 << ((len(rest) - 1) // DISTANCES[-1]).bit_length() - 1
            count = min(len(rest) - DISTANCES[-1] * unit, DISTANCES[0] * unit)
            front = rest[:count]
            for distance in DISTANCES:
                place = rest[distance * unit : distance * unit + count]
                place ^= front
            rest = rest[count:]
        crc, data = 0, rest.tobytes()
    for byte in data:
        crc = TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


def masked_crc(data: bytes) -> bytes:
    """The four bytes that a TFRecord file stores for `data`."""
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
