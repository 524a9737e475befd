"""A winner's augmentation at 384 px, and how strong each change is beside its albumentations counterpart."""

import tempfile
import time
from pathlib import Path

import albumentations as A
import cv2
import numpy as np
from sklearn.datasets import load_sample_image

import kitlib as kit
from benchmarks import contenders
from benchmarks.common import Row, quietly, repeated, retina, spread, times
from kitlib.loading import decode
from kitlib.loading.cache import JPEG_QUALITY
from kitlib.loading.prepare import stream
from kitlib.loading.source import Files

SIZE, STORED, BATCH, BATCHES = 384, 439, 16, 16
SHOWN = 4  # draws of each change in the picture


def views(pictures, augment, each):
    loader = kit.Loader(stream(repeated(pictures, each * len(pictures)), 999), 10**6, pictures[0].shape[:2], augment)
    return next(iter(loader)).images.permute(0, 2, 3, 1).numpy()


def strengths(pictures, each):
    """For each change, kitlib's and albumentations' root mean square difference from the pictures, in grey levels."""
    plain = views(pictures, None, each).astype(np.float32)
    return {
        name: [
            float(np.square(views(pictures, augment, each) - plain).mean() ** 0.5)
            for augment in (kit.Augment(**{name: 1}), A.Compose([step]))
        ]
        for name, step in contenders.counterparts().items()
    }


def draw(picture, path):
    from matplotlib.figure import Figure

    steps = contenders.counterparts()
    figure = Figure(figsize=(9, 6), dpi=110, layout="constrained")
    for (name, step), row in zip(steps.items(), figure.subplots(len(steps), 2), strict=True):
        both = {f"kit.Augment({name}=1)": kit.Augment(**{name: 1}), f"A.{type(step).__name__}": A.Compose([step])}
        for axes, (title, augment) in zip(row, both.items(), strict=True):
            axes.imshow(np.hstack(list(views([picture], augment, SHOWN))))
            axes.set_title(title, fontsize=9, loc="left")
            axes.axis("off")
    figure.savefig(path, pil_kwargs={"quality": 90})


def peer(paths, varied):
    steps = A.Compose(contenders.strong_steps(SIZE, varied))
    return contenders.data_loader(
        paths, lambda path: steps(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"], BATCH
    )


def speed(batches):
    for _ in range(2 * contenders.CORES):  # what was prefetched does not count
        next(batches)
    began = time.perf_counter()
    for _ in range(BATCHES):
        next(batches)
    seconds = time.perf_counter() - began
    time.sleep(0.7)  # its prefetching would take from the next turn
    return BATCH * BATCHES / seconds


def rows(data: Path, repeats: int, charts: Path) -> list[Row]:
    cv2.setNumThreads(1)
    draw(
        cv2.resize(load_sample_image("china.jpg")[:, :427], (224, 224), interpolation=cv2.INTER_AREA),
        charts / "augment.jpg",
    )
    flowers = Files(sorted((data / "flowers").glob("*/*.jpg"))[::16])
    print("\n| change in grey levels | kitlib | albumentations |\n|---|---|---|")
    for name, both in strengths([decode.load(flowers, at, (224, 224)) for at in range(len(flowers))], 6).items():
        print(f"| {name} | {both[0]:.1f} | {both[1]:.1f} |")

    source = Files(retina(data))
    pictures = [decode.load(source, index, STORED) for index in range(len(source))]
    with tempfile.TemporaryDirectory() as folder, quietly():
        paths = [f"{folder}/{number}.jpg" for number in range(len(pictures))]
        for path, picture in zip(paths, pictures, strict=True):
            cv2.imwrite(path, picture[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
        cache = kit.prepare(repeated(pictures, 5 * len(pictures)), STORED, Path(folder, "cache"))
        endless = np.tile(np.arange(len(cache)), 1000)
        loaders = [peer(paths, varied) for varied in (False, True)]
        loaders.append(iter(kit.Loader(cache, BATCH, SIZE, contenders.augment("strong"), shuffle=True, rows=endless)))
        same, varied, ours = zip(*[[speed(loader) for loader in loaders] for _ in range(repeats)], strict=True)
    print(f"\nAt {SIZE} px, images a second: {' against '.join(spread(each, ',.0f') for each in (ours, same, varied))}")
    return [
        times(f"strong at {SIZE} px against albumentations", ours, same, 5),
        times("the same, more kinds of blur and distortion", ours, varied, 5),
    ]
