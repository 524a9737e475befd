"""Competitions with one label or number for each picture."""

import json
from pathlib import Path

import pandas as pd
from writers import write_tfrecord

from stand_ins.drawing import SHAPE, TEST, TRAIN, colour, grey, hexed, jpg, parity, png
from stand_ins.expected import CHANCES, NUMBER, SHARES, Expected, one_of
from stand_ins.files import encoded, one_hot, pictures, put, sample, table, zipped


def aerial_cactus(root):
    pictures(root / "train", root / "test", jpg, lambda n: colour(n, 2))
    zipped(root / "train", root / "test")
    table(root / "train.csv", TRAIN, id=jpg, has_cactus=parity)
    return Expected(sample(root, 0.5, id=jpg, has_cactus=parity), CHANCES)


def aptos2019(root):
    pictures(root / "train_images", root / "test_images", png, lambda n: colour(n, 5))
    columns = dict(id_code=hexed, diagnosis=lambda n: n % 5)
    table(root / "train.csv", TRAIN, **columns)
    table(root / "test.csv", TEST, id_code=hexed)
    answers = sample(root, 0, **columns)
    return Expected(answers, one_of(range(5)))


def dog_breed(root):
    breeds = ["affenpinscher", "afghan_hound", "black-and-tan_coonhound", "yorkshire_terrier"]
    pictures(root / "train", root / "test", jpg, lambda n: colour(n, 4))
    table(root / "labels.csv", TRAIN, id=hexed, breed=lambda n: breeds[n % 4])
    answers = sample(root, 0.25, id=hexed, **one_hot(breeds))
    return Expected(answers, SHARES)


def dogs_vs_cats_redux(root):
    def name(n):
        return f"{n - 99}.jpg" if n in TEST else f"{['cat', 'dog'][n % 2]}.{n // 2}.jpg"

    pictures(root / "train", root / "test", name, lambda n: colour(n, 2))
    zipped(root / "train", root / "test")
    answers = sample(root, 0.5, id=lambda n: n - 99, label=parity)
    return Expected(answers, CHANCES)


def histopathologic_cancer(root):
    pictures(root / "train", root / "test", lambda n: hexed(n) + ".tif", lambda n: colour(n, 2))
    table(root / "train_labels.csv", TRAIN, id=hexed, label=parity)
    return Expected(sample(root, 0, id=hexed, label=parity), CHANCES)


def plant_pathology_2020(root):
    def name(n):
        return f"Test_{n - 100}" if n in TEST else f"Train_{n}"

    states = one_hot(["healthy", "multiple_diseases", "rust", "scab"])
    pictures(root / "images", root / "images", lambda n: name(n) + ".jpg", lambda n: colour(n, 4))
    table(root / "train.csv", TRAIN, image_id=name, **states)
    table(root / "test.csv", TEST, image_id=name)
    answers = sample(root, 0.25, image_id=name, **states)
    return Expected(answers, CHANCES)


def cassava(root):
    pictures(root / "train_images", root / "test_images", lambda n: f"{1000015157 + n}.jpg", lambda n: colour(n, 5))
    columns = dict(image_id=lambda n: f"{1000015157 + n}.jpg", label=lambda n: n % 5)
    for split, numbers in ("train", TRAIN), ("test", TEST):
        records = [
            {"image": encoded(colour(n, 5), ".jpg"), "image_name": columns["image_id"](n).encode()}
            | ({"target": n % 5} if split == "train" else {})
            for n in numbers
        ]
        write_tfrecord(root / f"{split}_tfrecords/ld_{split}00-{len(numbers)}.tfrec", records)
    put(root / "label_num_to_disease_map.json", json.dumps({n: f"disease {n}" for n in range(5)}).encode())
    table(root / "train.csv", TRAIN, **columns)
    return Expected(sample(root, 4, **columns), one_of(range(5)))


def leaf_classification(root):
    species = ["Acer_Capillipes", "Acer_Mono", "Quercus_Rubra", "Zelkova_Serrata"]
    kinds = [f"{kind}{at}" for kind in ("margin", "shape", "texture") for at in range(1, 65)]
    features = {kind: lambda n, at=at: (n * 7 + at) % 97 / 512 for at, kind in enumerate(kinds)}
    pictures(root / "images", root / "images", lambda n: f"{n + 1}.jpg", lambda n: grey(n, 4))
    zipped(root / "images")
    table(root / "train.csv.zip", TRAIN, id=lambda n: n + 1, species=lambda n: species[n % 4], **features)
    table(root / "test.csv.zip", TEST, id=lambda n: n + 1, **features)
    answers = sample(root, 0.25, file="sample_submission.csv.zip", id=lambda n: n + 1, **one_hot(species))
    return Expected(answers, SHARES)


def digit_recognizer(root):
    for split, numbers in ("train", TRAIN), ("test", TEST):
        frame = pd.DataFrame([grey(n, 3, (784,)) for n in numbers]).add_prefix("pixel")
        if split == "train":
            frame.insert(0, "label", [n % 3 for n in numbers])
        frame.to_csv(root / f"{split}.csv", index=False)
    answers = sample(root, 0, ImageId=lambda n: n - 99, Label=lambda n: n % 3)
    return Expected(answers, one_of(range(3)))


def plant_seedlings(root):
    species = ["Black-grass", "Common wheat", "Maize", "Sugar beet"]

    def name(n):
        return ("" if n in TEST else species[n % 4] + "/") + png(n)

    pictures(root / "train", root / "test", name, lambda n: colour(n, 4))
    answers = table(None, TEST, file=png, species=lambda n: species[n % 4])
    answers.assign(species="Sugar beet").to_csv(root / "sample_submission.csv", index=False)
    return Expected(answers, one_of(species))


def iwildcam_2019(root):
    kinds = [0, 1, 8, 22]
    pictures(root / "train_images", root / "test_images", jpg, lambda n: colour(n, 4))
    zipped(root / "train_images", root / "test_images", flat=True)
    columns = dict(
        date_captured=lambda n: f"2011-05-13 23:{n % 60:02}:18", file_name=jpg, frame_num=lambda n: 1 + n % 3
    )
    columns |= dict(id=hexed, location=lambda n: n // 6, rights_holder="Somebody", seq_id=lambda n: hexed(900 + n // 3))
    columns |= dict(seq_num_frames=3, width=SHAPE[1], height=SHAPE[0])
    table(root / "train.csv", TRAIN, category_id=lambda n: kinds[n % 4], **columns)
    table(root / "test.csv", TEST, **columns)
    answers = sample(root, 0, Id=hexed, Predicted=lambda n: kinds[n % 4])
    settings = dict(target="category_id")
    return Expected(answers, one_of(kinds), settings)


def herbarium_2022(root):
    kinds = [0, 1, 100, 101, 200, 201]  # the two folders are the hundreds and the rest of the class

    def name(n):
        kind = kinds[n % 6]
        return f"000/test-{n - 100:06}.jpg" if n in TEST else f"{kind // 100:03}/{kind % 100:02}/{kind:05}__{n:03}.jpg"

    pictures(root / "train_images", root / "test_images", name, lambda n: colour(n, 6))
    train = {
        "images": [{"image_id": Path(name(n)).stem, "file_name": name(n), "license": 0} for n in TRAIN],
        "annotations": [{"image_id": Path(name(n)).stem, "category_id": kinds[n % 6], "genus_id": 1} for n in TRAIN],
        "categories": [{"category_id": kind, "scientificName": f"Plant {kind}"} for kind in kinds],
    }
    test = [{"image_id": str(n - 100), "file_name": name(n), "license": 0} for n in TEST]
    put(root / "train_metadata.json", json.dumps(train).encode())
    put(root / "test_metadata.json", json.dumps(test).encode())
    answers = sample(root, 0, Id=lambda n: n - 100, Predicted=lambda n: kinds[n % 6])
    return Expected(answers, one_of(kinds))


def tpu_getting_started(root):
    for side in 192, 224, 331, 512:
        for split, numbers in ("train", TRAIN[:36]), ("val", TRAIN[36:]), ("test", TEST):
            records = [
                {"id": hexed(n, 9).encode(), "image": encoded(colour(n, 4), ".jpg")}
                | ({} if split == "test" else {"class": n % 4 * 30})
                for n in numbers
            ]
            for shard in range(2):
                name = f"{shard:02}-{side}x{side}-{len(numbers) // 2}.tfrec"
                write_tfrecord(root / f"tfrecords-jpeg-{side}x{side}" / split / name, records[shard::2])
    answers = sample(root, 0, id=lambda n: hexed(n, 9), label=lambda n: n % 4 * 30)
    settings = dict(images="tfrecords-jpeg-224x224/train")
    form = one_of([0, 30, 60, 90])
    return Expected(answers, form, settings)


def petfinder_pawpularity(root):
    traits = ["Subject Focus", "Eyes", "Face", "Near", "Action", "Accessory", "Group", "Collage", "Human", "Blur"]
    traits = {name: lambda n, at=at: int(hexed(n)[at], 16) % 2 for at, name in enumerate(traits)}
    pictures(root / "train", root / "test", jpg, lambda n: colour(n, 4))

    def score(n):
        return 5 + n % 4 * 30 + n % 5

    table(root / "train.csv", TRAIN, Id=hexed, **traits, Pawpularity=score)
    table(root / "test.csv", TEST, Id=hexed, **traits)
    answers = sample(root, 67.75, Id=hexed, Pawpularity=score)
    settings = dict(task="regression")
    return Expected(answers, NUMBER, settings)
