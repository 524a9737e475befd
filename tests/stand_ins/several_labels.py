"""Competitions with several labels or numbers for each picture, or with ranked answers."""

import io
import shutil
import tarfile

import pandas as pd

from stand_ins.drawing import TEST, TRAIN, colour, grey, hexed, jpg, tagged, tags
from stand_ins.expected import NUMBER, WITH_CONFIDENCE, Expected, one_of, some_of, top_five
from stand_ins.files import pictures, sample, save, seven_zip, table


def plant_pathology_2021(root):
    names = ["scab", "frog_eye_leaf_spot", "complex"]
    pictures(root / "train_images", root / "test_images", jpg, tagged)
    columns = dict(image=jpg, labels=lambda n: tags(n, names))
    table(root / "train.csv", TRAIN, **columns)
    answers = sample(root, "healthy", **columns)
    return Expected(answers, some_of(names))


def planet_amazon(root):
    names = ["primary", "clear", "water"]

    def name(n):
        return f"train_{n}" if n in TRAIN else f"test_{n - 100}" if n < 106 else f"file_{n - 106}"

    for folder, numbers in ("train-jpg", TRAIN), ("test-jpg", TEST[:6]), ("test-jpg-additional", TEST[6:]):
        for n in numbers:
            save(root / folder / f"{name(n)}.jpg", tagged(n))
        with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
            archive.add(root / folder, folder)
        seven_zip(root / f"{folder}.tar.7z", f"{folder}.tar", stream.getvalue())
        shutil.rmtree(root / folder)
    columns = dict(image_name=name, tags=lambda n: tags(n, names))
    table(root / "train_v2.csv.zip", TRAIN, **columns)
    answers = sample(root, "primary clear water", file="sample_submission_v2.csv.zip", **columns)
    return Expected(answers, some_of(names))


def csiro_biomass(root):
    parts = ["Dry_Clover_g", "Dry_Dead_g", "Dry_Green_g", "Dry_Total_g", "GDM_g"]
    pictures(root / "train", root / "test", "ID10{:08}.jpg".format, lambda n: colour(n, 4))
    train, test = ([(n, at) for n in numbers for at in range(5)] for numbers in (TRAIN, TEST))
    key, grams = lambda row: f"ID10{row[0]:08}__{parts[row[1]]}", lambda row: 3.25 + row[0] % 4 * 9 + row[1] * 25

    def path(row):
        return f"{'test' if row[0] in TEST else 'train'}/ID10{row[0]:08}.jpg"

    more = dict(Sampling_Date="2015/9/4", State="Tas", Species="Ryegrass", Pre_GSHH_NDVI=0.62, Height_Ave_cm=4.67)
    table(
        root / "train.csv",
        train,
        sample_id=key,
        image_path=path,
        **more,
        target_name=lambda row: parts[row[1]],
        target=grams,
    )
    table(root / "test.csv", test, sample_id=key, image_path=path, target_name=lambda row: parts[row[1]])
    answers = sample(root, 0.0, test, sample_id=key, target=grams)
    return Expected(answers, NUMBER, dict(target="target"))


def bengali_ai(root):
    parts = {"consonant_diacritic": 2, "grapheme_root": 6, "vowel_diacritic": 3}

    def name(n):
        return f"Test_{n - 100}" if n in TEST else f"Train_{n}"

    for split, numbers in ("train", TRAIN), ("test", TEST):
        for shard in range(2):
            frame = pd.DataFrame([grey(n, 6).ravel() for n in numbers[shard::2]]).rename(columns=str)
            frame.insert(0, "image_id", list(map(name, numbers[shard::2])))
            frame.to_parquet(root / f"{split}_image_data_{shard}.parquet")
    labels = {part: lambda n, count=count: n % count for part, count in parts.items()}
    table(root / "train.csv", TRAIN, image_id=name, **labels, grapheme=lambda n: chr(0x995 + n % 6))
    table(
        root / "class_map.csv", range(6), component_type="grapheme_root", label=int, component=lambda n: chr(0x995 + n)
    )
    rows, key = [(n, part) for n in TEST for part in parts], lambda row: f"{name(row[0])}_{row[1]}"
    table(root / "test.csv", rows, row_id=key, image_id=lambda row: name(row[0]), component=lambda row: row[1])
    answers = sample(root, 0, rows, row_id=key, target=lambda row: row[0] % parts[row[1]])
    return Expected(answers, one_of(range(6)))


def humpback_whale(root):
    whales = ["new_whale", *(f"w_{hexed(n, 7)}" for n in range(5))]
    pictures(root / "train", root / "test", jpg, lambda n: colour(n, 6))
    columns = dict(Image=jpg, Id=lambda n: whales[n % 6])
    table(root / "train.csv", TRAIN, **columns)
    answers = sample(root, " ".join(whales[:5]), **columns)
    return Expected(answers, top_five(whales))


def landmark_recognition_2021(root):
    places = [1, 7, 137790, 203092]
    pictures(root / "train", root / "test", lambda n: "/".join([*hexed(n, 3), jpg(n)]), lambda n: colour(n, 4))
    table(root / "train.csv", TRAIN, id=hexed, landmark_id=lambda n: places[n % 4])
    answers = sample(root, "137790 0.1", id=hexed, landmarks=lambda n: f"{places[n % 4]} 1.0")
    return Expected(answers, WITH_CONFIDENCE)
