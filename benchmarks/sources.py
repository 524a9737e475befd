"""Decoding and indexing, with OpenCV on one thread: python benchmarks/sources.py FOLDER_OF_LARGE_JPEGS"""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from kitlib.data import formats
from kitlib.data.formats import read_bson, read_tfrecords
from kitlib.loading.decode import decode
from kitlib.loading.pixels import shrink
from tests.writers import bson_document, example, framed


def seconds(work, *arguments):
    """The median of three trials."""
    trials = []
    for _ in range(3):
        start = time.perf_counter()
        work(*arguments)
        trials.append(time.perf_counter() - start)
    return np.median(trials)


def plain(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)


def full(data):
    return shrink(plain(data), 256)[..., ::-1]


def reduced(data):
    return shrink(decode(data, "", 256).pixels, 256)


def main(folder):
    cv2.setNumThreads(0)
    formats.REMEMBERED_BYTES = sys.maxsize  # every trial indexes afresh
    photos = [path.read_bytes() for path in sorted(Path(folder).glob("*.jpg"))[:20]]
    slow, fast = (np.mean([seconds(way, data) for data in photos]) for way in (full, reduced))
    psnr = min(cv2.PSNR(full(data), reduced(data)) for data in photos)
    print(
        f"to 256 px: {fast * 1e3:.1f} ms, full decode {slow * 1e3:.1f} ms, {slow / fast:.1f}x, at least {psnr:.1f} dB"
    )

    small = cv2.imencode(".jpg", shrink(plain(photos[0]), (180, 180)))[1].tobytes()
    ours = seconds(lambda: [decode(small, "", 180).original for _ in range(1000)])
    theirs = seconds(lambda: [plain(small).shape for _ in range(1000)])
    print(f"180 px JPEG: {ours:.3f} ms, bare cv2.imdecode {theirs:.3f} ms")

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "data"
        for image, count in (photos[0], 500), (small, 10_000):
            path.write_bytes(framed(example({"image": image, "id": "a", "label": 1})) * count)
            rate = count / seconds(read_tfrecords, [path])
            print(f"TFRecord of {len(image) / 1e3:.0f} kB: {rate:,.0f} records/s, {rate * len(image) / 1e6:.0f} MB/s")
        path.write_bytes(bson_document({"_id": 1, "category_id": 2, "imgs": [{"picture": small}] * 2}) * 20_000)
        rate = 40_000 / seconds(read_bson, path)
        print(f"BSON of {len(small) / 1e3:.0f} kB: {rate:,.0f} pictures/s, {rate * len(small) / 1e6:.0f} MB/s")


if __name__ == "__main__":
    main(sys.argv[1])
