"""One loader in a process of its own, timed whenever a line on standard input asks.

Each gives endless shuffled uint8 batches at 224 px with each picture's number, unnormalised, and is tuned as its docs
advise. "crop" is a random crop of 60 to 100% of the area and a flip; "full" adds rotation and brightness, and
"strong" is what winners use.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

BATCH, SIZE, SCALE, DEGREES, BRIGHTNESS = 64, 224, (0.6, 1.0), 15, 0.2
ASPECT = 385 / 256  # kitlib's crops keep the image's shape, so the others are told to
COPIES = 10  # of each picture in a stored set, which then exceeds the processor's caches
LONG = 100  # passes over that set in one epoch, so that no turn includes an epoch's start
CORES = len(os.sched_getaffinity(0))


def small(work):
    return list(np.load(work / "small.npy")) * COPIES


def files(work, kind):
    return json.loads((work / "originals.json").read_text()) if kind == "originals" else sorted(work.glob("*.jpg"))


def counterparts(p=1):
    """What albumentations has for each change that `kit.Augment` takes as a probability, at the same strength."""
    import albumentations as A

    return {
        "hue": A.HueSaturationValue(20, 0, 0, p=p),
        "clahe": A.CLAHE(4, p=p),
        "blur": A.Blur((3, 7), p=p),
        "noise": A.GaussNoise((0.02, 0.06), p=p),
        "distort": A.GridDistortion(5, 0.3, p=p),
    }


def strong_steps(size, varied=False):
    """The counterparts of `Augment.strong`. Winners also choose among `varied` kinds of blur and of distortion."""
    import albumentations as A

    own = counterparts(0.7)
    blurs = [A.MotionBlur(5), A.MedianBlur(5), A.GaussianBlur((3, 5))] if varied else [own["blur"]]
    distortions = [A.OpticalDistortion(), A.ElasticTransform(alpha=3)] if varied else []
    return [
        A.RandomResizedCrop((size, size), SCALE, (ASPECT, ASPECT)),
        A.HorizontalFlip(),
        A.VerticalFlip(),
        A.Rotate(20, p=0.7),
        A.RandomBrightnessContrast(0.2, 0.2, p=0.7),
        A.HueSaturationValue(20, 30, 0, p=0.7),
        A.OneOf([*blurs, own["noise"]], p=0.7),
        A.OneOf([*distortions, counterparts(0.5)["distort"]], p=0.7),
        own["clahe"],
        A.CoarseDropout((1, 1), (0.3, 0.3), (0.3, 0.3), p=0.7),
    ]


def compose(level, varied=False):
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    if level == "strong":
        return A.Compose([*strong_steps(SIZE, varied), ToTensorV2()])
    steps = [A.RandomResizedCrop((SIZE, SIZE), SCALE, (ASPECT, ASPECT)), A.HorizontalFlip()]
    if level == "full":
        steps += [A.Rotate(DEGREES, p=1), A.ColorJitter(BRIGHTNESS, 0, 0, 0, p=1)]
    return A.Compose([*steps, ToTensorV2()])


def augment(level):
    import kitlib as kit

    if level == "strong":
        return kit.Augment.strong(vflip=0.5)
    more = {"rotate": DEGREES, "brightness": BRIGHTNESS} if level == "full" else {}
    return kit.Augment(scale=SCALE, hflip=0.5, **more)


def kitlib(work, level, kind):
    import kitlib as kit
    from benchmarks.common import repeated

    data = repeated(np.load(work / "small.npy"), len(small(work)))
    cache = kit.prepare(data, 256, work / "cache", storage="jpeg" if kind == "jpeg" else "raw")
    changes = compose(level) if kind == "albumentations" else augment(level)
    loader = kit.Loader(cache, BATCH, SIZE, changes, shuffle=True, rows=np.tile(np.arange(len(data)), LONG))
    while True:
        yield from ((batch.images, batch.rows) for batch in loader)


def data_loader(paths, load, batch):
    import torch

    class Pictures(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return load(str(paths[index])), index

    endless = torch.utils.data.RandomSampler(paths, num_samples=10**9)
    return iter(torch.utils.data.DataLoader(Pictures(), batch, sampler=endless, num_workers=CORES))


def albumentations(work, level, kind):
    import cv2

    cv2.setNumThreads(0)
    steps = compose(level, varied=kind == "varied")
    batch = 4 if kind == "originals" else BATCH  # 64 of those would take longer than a turn
    return data_loader(
        files(work, kind), lambda path: steps(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"], batch
    )


def torchvision(work, level, kind):
    from torchvision.io import decode_image
    from torchvision.transforms import InterpolationMode, v2

    steps = [v2.RandomResizedCrop(SIZE, SCALE, (ASPECT, ASPECT)), v2.RandomHorizontalFlip()]
    if level == "full":
        steps += [v2.RandomRotation(DEGREES, InterpolationMode.BILINEAR), v2.ColorJitter(BRIGHTNESS)]
    steps = v2.Compose(steps)
    return data_loader(files(work, kind), lambda path: steps(decode_image(path)), BATCH)


def tf_data(work, level, kind):
    import tensorflow as tf

    pictures = np.load(work / "small.npy")
    shape, stack = tf.constant(pictures.shape[1:3], tf.float32), tf.constant(pictures)

    def change(image, number):
        sides = tf.cast(shape * tf.sqrt(tf.random.uniform([], *SCALE)), tf.int32)
        crop = tf.image.resize(tf.image.random_crop(image, [sides[0], sides[1], 3]), (SIZE, SIZE))
        return tf.image.random_flip_left_right(tf.cast(crop, tf.uint8)), number

    count = len(pictures) * COPIES
    stored = tf.data.Dataset.range(count).map(lambda number: (stack[number % len(pictures)], number)).cache()
    changed = stored.shuffle(count).repeat().map(change, tf.data.AUTOTUNE, deterministic=False)
    return iter(changed.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE))


def dali(work, level, kind):
    from nvidia.dali import fn, pipeline_def

    paths = [str(work / f"dali-{number}.npy") for number in range(len(small(work)))]
    for path, picture in zip(paths, small(work), strict=True):
        np.save(path, picture)

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
    def pipeline():
        images = fn.reinterpret(fn.readers.numpy(files=paths), layout="HWC")  # in order, which tells their numbers
        shape = {"random_area": SCALE, "random_aspect_ratio": (ASPECT - 0.01, ASPECT + 0.01)}
        images = fn.random_resized_crop(images, size=(SIZE, SIZE), antialias=False, **shape)
        return fn.flip(images, horizontal=fn.random.coin_flip())

    running = pipeline()
    for first in itertools.count(0, BATCH):
        yield running.run()[0].as_array(), range(first, first + BATCH)


def ffcv(work, level, kind):
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip, Squeeze, ToTensor
    from ffcv.writer import DatasetWriter

    path, pictures = str(work / "raw.beton"), small(work)
    writer = DatasetWriter(path, {"image": RGBImageField(write_mode="raw"), "label": IntField()}, num_workers=1)
    writer.from_indexed_dataset([(picture, number) for number, picture in enumerate(pictures)])
    crop = RandomResizedCropRGBImageDecoder((SIZE, SIZE), SCALE, (ASPECT, ASPECT))
    steps = {"image": [crop, RandomHorizontalFlip(), ToTensor()], "label": [IntDecoder(), ToTensor(), Squeeze()]}
    rows = np.tile(np.arange(len(pictures)), LONG)
    loader = Loader(path, BATCH, CORES, os_cache=True, order=OrderOption.RANDOM, indices=rows, pipelines=steps)
    while True:
        yield from loader


def serve(library, level, kind, work):
    # Libraries print freely, so the answers get the real standard output to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    batches = globals()[library](Path(work), level, kind)
    images, numbers = [], []
    while len(images) < BATCH:
        batch, labels = next(batches)
        batch = np.asarray(batch).copy()  # some loaders reuse their buffers
        images.extend(batch if batch.shape[-1] == 3 else batch.transpose(0, 2, 3, 1))
        numbers.extend(np.asarray(labels).tolist())
    np.savez(Path(work) / f"{library}-{level}-{kind}.npz", images=images, numbers=numbers)
    print("ready", file=answers)
    for line in sys.stdin:
        for _ in range(2 * CORES):  # what was prefetched does not count
            next(batches)
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < float(line):
            count += sum(len(next(batches)[0]) for _ in range(CORES))  # workers deliver in rounds
        print(count / (time.perf_counter() - started), file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])
