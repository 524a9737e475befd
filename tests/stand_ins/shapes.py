"""Competitions on masks and boxes."""

import shutil

import numpy as np

from stand_ins.drawing import SHAPE, TEST, TRAIN, boxes, hexed, jpg, mask, png, rle, scene
from stand_ins.expected import Expected, groups_of, run_lengths
from stand_ins.files import pictures, sample, save, table, zipped


def tgs_salt(root):
    def runs(n):
        return rle(mask(*boxes(n))) if n % 4 else ""

    pictures(root / "train/images", root / "test/images", png, lambda n: scene(n, empty=n % 4 == 0))
    for n in TRAIN:
        save(root / "train/masks" / png(n), mask(*boxes(n) if n % 4 else ()).astype(np.uint16) * 65535)
    table(root / "train.csv", TRAIN, id=hexed, rle_mask=runs)
    table(root / "depths.csv", [*TRAIN, *TEST], id=hexed, z=lambda n: 50 + 7 * n)
    answers = sample(root, "1 1", id=hexed, rle_mask=runs)
    shutil.copytree(root, root / "competition_data")
    zipped(root / "competition_data")
    zipped(root / "train", root / "test", flat=True)
    return Expected(answers, run_lengths())


def severstal(root):
    pictures(root / "train_images", root / "test_images", jpg, lambda n: scene(n, 4, empty=n % 3 == 0))
    faulty = [n for n in TRAIN if n % 3]  # a picture without a defect has no row
    table(
        root / "train.csv",
        faulty,
        ImageId=jpg,
        ClassId=lambda n: n % 4 + 1,
        EncodedPixels=lambda n: rle(mask(*boxes(n))),
    )
    rows = [(n, kind) for n in TEST for kind in range(4)]

    def runs(row):
        return rle(mask(*boxes(row[0]))) if row[0] % 3 and row[0] % 4 == row[1] else ""

    table(root / "sample_submission.csv", TEST, ImageId=jpg, EncodedPixels="1 1536", ClassId=0)  # not the scored form
    answers = table(None, rows, ImageId_ClassId=lambda row: f"{jpg(row[0])}_{row[1] + 1}", EncodedPixels=runs)
    return Expected(answers, run_lengths())


def airbus_ship(root):
    pictures(root / "train_v2", root / "test_v2", jpg, lambda n: scene(n, empty=n % 3 == 0))
    train, test = ([(n, box) for n in numbers for box in (boxes(n) if n % 3 else [None])] for numbers in (TRAIN, TEST))
    columns = dict(ImageId=lambda row: jpg(row[0]), EncodedPixels=lambda row: rle(mask(row[1])) if row[1] else "")
    table(root / "train_ship_segmentations_v2.csv", train, **columns)
    table(root / "sample_submission_v2.csv", TEST, ImageId=jpg, EncodedPixels="1 2")
    answers = table(None, test, **columns)
    return Expected(answers, run_lengths(), row_per_object=True)


def carvana(root):
    def name(n):
        return f"{hexed(n // 4)}_{n % 4 + 1:02}"

    for ending in "", "_hq":
        pictures(root / f"train{ending}", root / f"test{ending}", lambda n: name(n) + ".jpg", scene)
    for n in TRAIN:
        save(root / f"train_masks/{name(n)}_mask.gif", mask(*boxes(n)).astype(np.uint8) * 255)
    zipped(*list(root.iterdir()))
    save(root / "29bb3ece3180_11.jpg", scene(99))
    columns = dict(img=lambda n: name(n) + ".jpg", rle_mask=lambda n: rle(mask(*boxes(n)), "C"))
    table(root / "train_masks.csv.zip", TRAIN, **columns)
    table(root / "metadata.csv.zip", range(12), id=hexed, year=2014, make="Acura", model="TL")
    answers = sample(root, "1 1", file="sample_submission.csv.zip", **columns)
    settings = dict(labels="train_masks.zip")
    return Expected(answers, run_lengths(), settings)


def global_wheat(root):
    pictures(root / "train", root / "test", jpg, scene)
    rows = [(n, box) for n in TRAIN for box in boxes(n)]
    more = dict(width=SHAPE[1], height=SHAPE[0], bbox=lambda row: str(list(map(float, row[1]))))
    table(
        root / "train.csv", rows, image_id=lambda row: hexed(row[0]), **more, source=lambda row: f"usask_{row[0] % 3}"
    )

    def found(n):
        return " ".join("1.0 {} {} {} {}".format(*box) for box in boxes(n))

    answers = sample(root, "1.0 0 0 50 50", image_id=hexed, PredictionString=found)
    return Expected(answers, groups_of(5, "boxes"))
