"""kitlib's loader and its peers, in turns, on the retina photographs."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import ROOT, Row, retina, spread, times
from kitlib.loading import decode
from kitlib.loading.cache import JPEG_QUALITY
from kitlib.loading.source import Files

PEERS = ROOT / ".venv-peers" / "bin" / "python"
SECONDS = 0.7  # one turn
LEVELS = {"crop": "crop and flip", "full": "crop, flip, rotation and brightness", "strong": "a winner's augmentation"}
CONTENDERS = {  # library, augmentation, what it reads
    ("kitlib", "crop", "raw"): "kitlib",
    ("ffcv", "crop", "raw"): "FFCV, raw",
    ("dali", "crop", "raw"): "DALI on the CPU, raw",
    ("tf_data", "crop", "raw"): "tf.data with cache()",
    ("albumentations", "crop", "copies"): "albumentations, 256 px JPEGs",
    ("torchvision", "crop", "copies"): "torchvision v2, 256 px JPEGs",
    ("kitlib", "full", "raw"): "kitlib",
    ("albumentations", "full", "copies"): "albumentations, 256 px JPEGs",
    ("kitlib", "full", "jpeg"): "kitlib, compressed cache",
    ("kitlib", "full", "albumentations"): "kitlib with your albumentations",
    ("torchvision", "full", "copies"): "torchvision v2, 256 px JPEGs",
    ("albumentations", "full", "originals"): "albumentations, 12 MP originals",
    ("kitlib", "strong", "raw"): "kitlib",
    ("kitlib", "strong", "albumentations"): "kitlib with your albumentations",
    ("albumentations", "strong", "copies"): "albumentations, 256 px JPEGs",
    ("albumentations", "strong", "varied"): "the same, more kinds of blur and distortion",
}
# albumentations runs beside kitlib, so that the two are compared on one version of OpenCV.
HERE = ("kitlib", "albumentations")


def rows(data: Path, repeats: int, charts: Path) -> list[Row]:
    chosen = [key for key in CONTENDERS if key[0] in HERE or PEERS.exists()]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        work = Path(folder)
        lay_out(data, work)
        processes = {key: stack.enter_context(started(key, work)) for key in chosen}
        for key, process in processes.items():
            answer(key, process, work)
        looks = {key: look(key, work) for key in chosen}
        speeds = {key: [] for key in chosen}
        for _ in range(repeats):
            for key, process in processes.items():
                os.killpg(process.pid, signal.SIGCONT)
                print(SECONDS, file=process.stdin, flush=True)
                speeds[key].append(float(answer(key, process, work)))

    for level, title in LEVELS.items():
        print(f"\n| {title} | images a second | red, green, blue, detail: shares of the source's |\n|---|---|---|")
        for key in (key for key in chosen if key[1] == level):
            print(
                f"| {CONTENDERS[key]} | {spread(speeds[key], ',.0f')} | {', '.join(f'{x:.2f}' for x in looks[key])} |"
            )
    draw(speeds, charts / "speed.png")
    return [comparable(looks), *ratios(speeds)]


def ratios(speeds):
    ours, copies = speeds["kitlib", "full", "raw"], speeds["albumentations", "full", "copies"]
    originals = speeds["albumentations", "full", "originals"]
    yield times("loader against a DataLoader on the 12-megapixel files", ours, originals, 150)
    yield times("loader against albumentations on pre-resized JPEGs", ours, copies, 6)
    for kind in "copies", "varied":
        peer = "albumentations", "strong", kind
        yield times(f"strong against {CONTENDERS[peer]}", speeds["kitlib", "strong", "raw"], speeds[peer], 5)
    name = "loader against the fastest of FFCV, DALI and tf.data"
    if rivals := [key for key in speeds if key[0] in ("ffcv", "dali", "tf_data")]:
        fastest = max(rivals, key=lambda key: statistics.median(speeds[key]))
        yield times(f"{name} ({CONTENDERS[fastest]})", speeds["kitlib", "crop", "raw"], speeds[fastest], 2)
    else:
        yield name, "not run: benchmarks/peers.sh installs them", "2 times", False
    yield times(
        "compressed cache against albumentations on pre-resized JPEGs", speeds["kitlib", "full", "jpeg"], copies, 2
    )
    yield times(
        "your albumentations in kitlib against a DataLoader", speeds["kitlib", "full", "albumentations"], copies, 1
    )


def lay_out(data, work):
    """The same small pictures for everyone: as an array, and as JPEGs of the compressed cache's quality."""
    source = Files(retina(data))
    pictures = [decode.load(source, index, 256) for index in range(len(source))]
    np.save(work / "small.npy", pictures)
    (work / "originals.json").write_text(json.dumps([os.path.abspath(path) for path in source.paths]))
    for number, picture in enumerate(pictures):
        cv2.imwrite(str(work / f"{number:04}.jpg"), picture[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])


@contextlib.contextmanager
def started(key, work):
    command = [sys.executable if key[0] in HERE else PEERS, "-m", "benchmarks.contenders", *key, work]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "NO_ALBUMENTATIONS_UPDATE": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("OMP_NUM_THREADS", None)  # FFCV's threads are OpenMP's
    with (
        open(work / f"{'-'.join(key)}.log", "w") as log,
        subprocess.Popen(command, cwd=ROOT, env=environment, stderr=log, process_group=0, **pipes) as process,
    ):
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def answer(key, process, work):
    """The contender's next line. It is then frozen, so that its prefetching takes nothing from the next one's turn."""
    line = process.stdout.readline()
    if not line:
        sys.exit(f"{CONTENDERS[key]} failed:\n{(work / ('-'.join(key) + '.log')).read_text()[-3000:]}")
    os.killpg(process.pid, signal.SIGSTOP)
    return line


def look(key, work):
    """Colour and fine detail of a contender's pictures, each relative to the picture that it was made from."""

    def measures(image):
        return [*image.mean((0, 1)), np.abs(cv2.Laplacian(cv2.blur(image, (3, 3)), cv2.CV_32F)).mean()]

    made, sources = np.load(work / f"{'-'.join(key)}.npz"), np.load(work / "small.npy")
    assert made["images"].shape[1:] == (224, 224, 3) and made["images"].dtype == np.uint8, key
    whole = [cv2.resize(sources[n % len(sources)], (224, 224), interpolation=cv2.INTER_AREA) for n in made["numbers"]]
    return np.sum([measures(image) for image in made["images"]], 0) / np.sum([measures(image) for image in whole], 0)


def comparable(looks):
    worst = max(abs(look / looks["kitlib", key[1], "raw"] - 1).max() for key, look in looks.items())
    return (
        "colour and detail of every loader's pictures against kitlib's",
        f"within {worst:.0%}",
        "within 20%",
        worst < 0.2,
    )


def draw(speeds, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), dpi=130, layout="constrained")
    for axes, (level, title) in zip(
        figure.subplots(3, sharex=True, height_ratios=(3, 3, 2)), LEVELS.items(), strict=True
    ):
        medians = {key: statistics.median(values) for key, values in speeds.items() if key[1] == level}
        keys = sorted(medians, key=medians.get)
        errors = np.transpose([(medians[key] - min(speeds[key]), max(speeds[key]) - medians[key]) for key in keys])
        colours = ["#1f77b4" if key[0] == "kitlib" else "#b8bcc2" for key in keys]
        bars = axes.barh([CONTENDERS[key] for key in keys], [medians[key] for key in keys], xerr=errors, color=colours)
        axes.bar_label(bars, [f"{medians[key]:,.0f}" for key in keys], padding=4)
        axes.set_title(title.capitalize(), loc="left", fontsize=11, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    cores = len(os.sched_getaffinity(0))
    axes.set_xlabel(f"images a second at 224 px: median and range, {cores} cores, OpenCV {cv2.__version__}")
    figure.savefig(path)
