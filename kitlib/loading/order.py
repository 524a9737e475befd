"""The order of an epoch and every random draw, as pure functions of a key and a counter.

Nothing has state, so resuming is a seek. The generator is SplitMix64, which does not vary with NumPy's version.
"""

import hashlib

import numpy as np

FEWEST_MIXED, MOST_MIXED = 64, 1024  # blocks whose images are shuffled together


def key(*parts: object) -> np.uint64:
    digest = hashlib.sha256(" ".join(map(str, parts)).encode()).digest()
    return np.uint64(int.from_bytes(digest[:8], "little"))


def bits(keys: np.uint64 | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """64 random bits for each counter. Under one key no two counters get the same."""
    mixed = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + keys
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def uniform(keys: np.uint64 | np.ndarray, counters: np.ndarray) -> np.ndarray:
    return (bits(keys, counters) >> np.uint64(11)) * 2.0**-53


def resample(rows: np.ndarray, weights: np.ndarray, seed: np.uint64) -> np.ndarray:
    """As many rows again, in proportion to their weights. One draw per equal slice of weight keeps the counts even."""
    slices = np.arange(len(rows))
    edges = np.cumsum(weights)
    marks = (slices + uniform(key(seed, "resample"), slices)) * (edges[-1] / len(rows))
    return rows[np.searchsorted(edges, np.minimum(marks, np.nextafter(edges[-1], 0)), side="right")]


def shuffled(rows: np.ndarray, seed: np.uint64) -> np.ndarray:
    return rows[np.argsort(bits(seed, np.arange(len(rows))))]


def shuffled_blocks(rows: np.ndarray, block: int, seed: np.uint64) -> tuple[np.ndarray, np.ndarray, int]:
    """A shuffle for data that exceeds memory: blocks of neighbours in random order, mixed within windows of blocks.

    Returns the order to read in, the order to train in, and a window's length, which bounds how far the two differ.
    """
    rows = np.sort(rows)
    reading = rows[np.argsort(bits(key(seed, "blocks"), rows // block), kind="stable")]
    length = block * int(np.clip(len(rows) // block // 8, FEWEST_MIXED, MOST_MIXED))
    windows = np.array_split(reading, max(1, len(rows) // length))
    training = np.concatenate([shuffled(window, key(seed, number)) for number, window in enumerate(windows)])
    return reading, training, len(windows[0])
