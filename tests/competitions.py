"""Real images laid out exactly as five Kaggle competitions ship their files, small enough to train on in seconds.

Each function takes the folder of real image sets and an empty folder, and returns a Competition. The labels can be
learnt from the pixels, and the sample submission's rows are shuffled, so constant or misordered predictions fail.
"""

import functools
import io
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

CLOUDS = ["Fish", "Flower", "Gravel", "Sugar"]
CATHETERS = [
    "ETT - Abnormal",
    "ETT - Borderline",
    "ETT - Normal",
    "NGT - Abnormal",
    "NGT - Borderline",
    "NGT - Incompletely Imaged",
    "NGT - Normal",
    "CVC - Abnormal",
    "CVC - Borderline",
    "CVC - Normal",
    "Swan Ganz Catheter Present",
]
SITES = ["torso", "lower extremity", "upper extremity", "head/neck", ""]


@dataclass
class Competition:
    root: Path
    settings: dict  # what a user puts in the settings cell, as keyword arguments of Config
    truth: pd.DataFrame  # the perfect submission: the sample's columns, rows and order, with text ids


def siim_isic(shared, folder, train=96, test=32):
    """Malignant is a sunflower and benign is a rose. JPEG, DICOM and TFRecord copies lie side by side."""
    root, rows = Path(folder), _lesions(shared, 0, train + test)
    for split, own in (("train", rows[:train]), ("test", rows[train:])):
        records = []
        for row in own:
            picture, name = row.pop("picture"), row["image_name"]
            _write(root / "jpeg" / split / f"{name}.jpg", _jpeg(picture))
            _write(root / split / f"{name}.dcm", dicom(picture))
            label = {"target": row["target"]} if split == "train" else {}
            records.append({"image": _jpeg(picture), "image_name": name.encode(), **label})
        _shards(root / "tfrecords", split + "{:02}-{}.tfrec", records)
    pd.DataFrame(rows[:train]).to_csv(root / "train.csv", index=False)
    held = pd.DataFrame(rows[train:])
    held.drop(columns=["diagnosis", "benign_malignant", "target"]).to_csv(root / "test.csv", index=False)
    meta = ["sex", "age_approx", "anatom_site_general_challenge"]
    return _finish(root, held[["image_name", "target"]], 0, group="patient_id", meta=meta, metric="auc")


def siim_isic_external(shared, folder, train=96, test=32, external=32):
    """The same in folder/siim-isic, and an earlier year with other columns in folder/isic-2019."""
    competition = siim_isic(shared, Path(folder) / "siim-isic", train, test)
    root, rows = Path(folder) / "isic-2019", _lesions(shared, train + test, external)
    for row in rows:
        _write(root / "train" / f"{row['image_name']}.jpg", _jpeg(row.pop("picture")))
    table = pd.DataFrame(rows).rename(columns={"image_name": "image", SITE: "anatom_site_general"})
    table[["image", "age_approx", "anatom_site_general", "sex", "target"]].to_csv(root / "train.csv", index=False)
    competition.settings["external"] = str(root)
    return competition


def cdiscount(shared, folder, train=90, test=30):
    """Three kinds of flower are the categories. A product has 1 to 4 views of one photograph, at 180 x 180."""
    root, kinds = Path(folder), {"sunflowers": 1000010653, "roses": 1000004079, "daisy": 1000018290}
    products = []
    for number in range(train + test):
        kind = list(kinds)[number % 3]
        picture = _flower(shared, kind, number // 3, (200, 200))
        corners = [(10, 10), (0, 0), (20, 20), (0, 20)][: 1 + number % 4]
        views = [{"picture": _jpeg(picture.crop((x, y, x + 180, y + 180)))} for x, y in corners]
        products.append({"_id": number * 7, "imgs": views, "category_id": kinds[kind]})
    unlabelled = [{"_id": product["_id"], "imgs": product["imgs"]} for product in products[train:]]
    for name, own in (("train", products[:train]), ("train_example", products[:5]), ("test", unlabelled)):
        _write(root / f"{name}.bson", b"".join(map(bson, own)))
    names = [(code, "JARDIN - PISCINE", "FLEURS", kind.upper()) for kind, code in kinds.items()]
    columns = ["category_id", "category_level1", "category_level2", "category_level3"]
    pd.DataFrame(names, columns=columns).to_csv(root / "category_names.csv", index=False)
    truth = pd.DataFrame(products[train:])[["_id", "category_id"]].astype(str)
    return _finish(root, truth, 1000010653, metric="accuracy")


def clouds(shared, folder, train=64, test=16, size=(140, 210)):
    """Each class is a box on a dim photograph: three tint it red, green or blue, and one lightens it. They overlap.

    As on Kaggle, masks are submitted at 525 x 350 whatever the images' `size` is.
    """
    root, rows = Path(folder), {"train": [], "test": []}
    random = np.random.RandomState(0)
    tints = np.array([(110, 0, 0), (0, 110, 0), (0, 0, 110), (60, 60, 60)])
    for number in range(train + test):
        split, name = "train" if number < train else "test", f"{number * 2654435761 % 16**7:07x}.jpg"
        pixels = np.asarray(_flower(shared, "tulips", number, size[::-1]).convert("L"))[..., None] // 8 + np.zeros(3)
        for label, tint in zip(CLOUDS, tints, strict=True):
            boxes = np.zeros((14, 21), np.uint8)
            if random.rand() < 0.65:
                top, left = random.randint(0, 7), random.randint(0, 11)
                boxes[top : top + random.randint(6, 9), left : left + random.randint(8, 12)] = 1
            mask, asked = (
                np.asarray(Image.fromarray(boxes).resize(sides, Image.NEAREST)) for sides in (size[::-1], (525, 350))
            )
            pixels = pixels + mask[..., None] * tint
            rows[split].append((f"{name}_{label}", run_lengths(mask if split == "train" else asked)))
        _write(root / f"{split}_images" / name, _jpeg(Image.fromarray(pixels.astype(np.uint8))))
    columns = ["Image_Label", "EncodedPixels"]
    pd.DataFrame(rows["train"], columns=columns).to_csv(root / "train.csv", index=False)
    return _finish(root, pd.DataFrame(rows["test"], columns=columns), "1 1", mask_size=(350, 525))


def ranzcr(shared, folder, side=96):
    """Radiographs, each also mirrored. The ETT, NGT and CVC columns follow three marks: bright, dark, and a stripe.

    The Swan Ganz column is the real projection. The marks look the same in a mirror.
    """
    root, rows = Path(folder), {"train": [], "test": []}
    chest = pd.read_csv(Path(shared) / "chest" / "data.csv", dtype=str)
    held, random = set(chest.patient_id.unique()[::4]), np.random.RandomState(0)
    records = {"train": [], "test": []}
    for number, real in enumerate([*chest.itertuples()] * 2):
        split = "test" if real.patient_id in held else "train"
        pixels = np.asarray(_small(Path(shared) / "chest" / "images" / f"{real.image_id}.png", (side, side), "L"))
        pixels, (bright, dark, stripe), unit = pixels // 2 + 64, random.randint(0, 2, 3), side // 8
        pixels = pixels[:, ::-1].copy() if number >= len(chest) else pixels
        if bright:
            pixels[unit : 3 * unit, 2 * unit : -2 * unit] = 255
        if dark:
            pixels[-3 * unit : -unit, 2 * unit : -2 * unit] = 0
        if stripe:
            pixels[7 * unit // 2 : 9 * unit // 2] = np.arange(side) // unit % 2 * 255
        labels = [bright, bright, 1 - bright, dark, dark, dark, 1 - dark, stripe, stripe, 1 - stripe]
        name = f"1.2.826.0.1.3680043.8.498.{10**37 + number * 982451653**4 % 10**37}"
        rows[split].append([name, *labels, int(real.projection == "ap"), real.patient_id + "a"])
        _write(root / split / f"{name}.jpg", content := _jpeg(Image.fromarray(pixels)))
        known = dict(zip(CATHETERS, rows[split][-1][1:-1], strict=True)) if split == "train" else {}
        records[split].append({"image": content, "StudyInstanceUID": name.encode(), **known})
    tables = {
        split: pd.DataFrame(own, columns=["StudyInstanceUID", *CATHETERS, "PatientID"]) for split, own in rows.items()
    }
    for split, own in records.items():
        _shards(root / f"{split}_tfrecords", "{:02}-{}.tfrec", own)
    tables["train"].to_csv(root / "train.csv", index=False)
    traced = tables["train"][["StudyInstanceUID"]][:20].assign(label="CVC - Normal", data="[[14, 12], [15, 18]]")
    traced.to_csv(root / "train_annotations.csv", index=False)
    return _finish(root, tables["test"].drop(columns="PatientID"), 0, group="PatientID", metric="auc")


ALL = [siim_isic, siim_isic_external, cdiscount, clouds, ranzcr]
SITE = "anatom_site_general_challenge"


# The formats are written here without kitlib, so that its readers are checked against something else.


def run_lengths(mask):
    edges = np.flatnonzero(np.diff(np.concatenate([[0], mask.T.ravel(), [0]]))) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))


def bson(document):
    body = b""
    for key, value in enumerate(document) if isinstance(document, list) else document.items():
        if isinstance(value, int):
            kind, content = b"\x10", struct.pack("<i", value)
        elif isinstance(value, bytes):
            kind, content = b"\x05", struct.pack("<iB", len(value), 0) + value
        else:
            kind, content = b"\x04" if isinstance(value, list) else b"\x03", bson(value)
        body += kind + str(key).encode() + b"\0" + content
    return struct.pack("<i", len(body) + 5) + body + b"\0"


def tfrecord(records):
    """tf.train.Example records from dicts of bytes and whole numbers."""
    framed = b""
    for record in records:
        features = b""
        for key, value in record.items():
            wrapped = _field(1, _field(1, value)) if isinstance(value, bytes) else _field(3, _field(1, _varint(value)))
            features += _field(1, _field(1, key.encode()) + _field(2, wrapped))
        example = _field(1, features)
        length = struct.pack("<Q", len(example))
        framed += length + _masked_crc(length) + example + _masked_crc(example)
    return framed


def dicom(picture):
    """An uncompressed RGB secondary capture."""

    def element(group, number, kind, value):
        value = struct.pack("<H", value) if kind == b"US" else value + b"\0" * (len(value) % 2)
        length = struct.pack("<xxI", len(value)) if kind == b"OB" else struct.pack("<H", len(value))
        return struct.pack("<HH", group, number) + kind + length + value

    meta = element(2, 2, b"UI", b"1.2.840.10008.5.1.4.1.1.7") + element(2, 0x10, b"UI", b"1.2.840.10008.1.2.1")
    head = bytes(128) + b"DICM" + element(2, 0, b"UL", struct.pack("<I", len(meta))) + meta
    sizes = {6: 0, 0x10: picture.height, 0x11: picture.width, 0x100: 8, 0x101: 8, 0x102: 7, 0x103: 0}
    body = element(0x28, 2, b"US", 3) + element(0x28, 4, b"CS", b"RGB ")
    body += b"".join(element(0x28, number, b"US", value) for number, value in sizes.items())
    return head + body + element(0x7FE0, 0x10, b"OB", picture.tobytes())


def _lesions(shared, first, count):
    rows = []
    for number in range(first, first + count):
        patient, malignant = number // 4, int(number % 3 == 0)
        kind, position = ("sunflowers", number // 3) if malignant else ("roses", number - number // 3 - 1)
        rows.append(
            {
                "image_name": f"ISIC_{number * 7919 + 15719:07}",
                "patient_id": f"IP_{patient * 104729 % 10**7:07}",
                "sex": "" if patient % 11 == 5 else ["male", "female"][patient % 2],
                "age_approx": None if patient % 7 == 3 else 25.0 + 5 * (patient % 10),
                SITE: SITES[number % 5],
                "diagnosis": "melanoma" if malignant else ["unknown", "nevus"][number % 2],
                "benign_malignant": "malignant" if malignant else "benign",
                "target": malignant,
                "picture": _flower(shared, kind, position, (96, 64)),
            }
        )
    return rows


def _finish(root, truth, filler, **settings):
    truth = truth.sample(frac=1, random_state=0).reset_index(drop=True)
    truth.assign(**dict.fromkeys(truth.columns[1:], filler)).to_csv(root / "sample_submission.csv", index=False)
    return Competition(root, {"data": str(root), **settings}, truth)


def _flower(shared, kind, position, size):
    photographs = _photographs(Path(shared) / "flowers" / kind)
    return _small(photographs[position % len(photographs)], size, "RGB")


@functools.cache
def _photographs(folder):
    return sorted(folder.glob("*.jpg"))


@functools.cache
def _small(path, size, mode):
    with Image.open(path) as picture:
        picture.draft(mode, size)
        return ImageOps.fit(picture.convert(mode), size)


def _jpeg(picture):
    picture.save(content := io.BytesIO(), "JPEG", quality=85)
    return content.getvalue()


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _shards(folder, pattern, records):
    for shard in range(2):
        _write(folder / pattern.format(shard, len(records[shard::2])), tfrecord(records[shard::2]))


def _varint(number):
    number = int(number)
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


@functools.cache
def _crc_table():
    table = list(range(256))
    for _ in range(8):
        table = [value >> 1 ^ (0x82F63B78 if value & 1 else 0) for value in table]
    return table


def _masked_crc(content):
    crc, table = 0xFFFFFFFF, _crc_table()
    for byte in content:
        crc = table[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
