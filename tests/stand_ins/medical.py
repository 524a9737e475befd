"""Competitions on medical images."""

import numpy as np

from stand_ins.drawing import COLOURS, TEST, TRAIN, boxes, colour, grey, hexed, is_scored, mask, parity
from stand_ins.expected import CHANCES, Expected, one_of
from stand_ins.files import encoded, pictures, put, pyramid, sample, save, table


def isic_2024(root):
    import h5py

    name = "ISIC_{:07}".format
    for split, numbers in ("train", TRAIN), ("test", TEST):
        with h5py.File(root / f"{split}-image.hdf5", "w") as file:
            for n in numbers:
                file[name(n)] = np.void(encoded(colour(n, 2), ".jpg"))
    for n in TRAIN:  # the test pictures are in the HDF5 file only
        save(root / f"train-image/image/{name(n)}.jpg", colour(n, 2))
    more = dict(patient_id=lambda n: f"IP_{n // 4:07}", age_approx=lambda n: 30 + n % 7 * 5, sex="male")
    table(
        root / "train-metadata.csv",
        TRAIN,
        isic_id=name,
        target=parity,
        **more,
        iddx_1=lambda n: ["Benign", "Malignant"][n % 2],
    )
    table(root / "test-metadata.csv", TEST, isic_id=name, **more)
    answers = sample(root, 0.3, isic_id=name, target=parity)
    return Expected(answers, CHANCES)


def rsna_breast(root):
    patient, side, cancer = lambda n: 10006 + n // 4, lambda n: "LR"[n // 2 % 2], lambda n: n // 2 % 3 // 2

    def name(n):
        return f"{patient(n)}/{462822612 + n}.dcm"

    pictures(root / "train_images", root / "test_images", name, lambda n: grey(2 * n + cancer(n), 2))
    more = dict(site_id=2, patient_id=patient, image_id=lambda n: 462822612 + n, laterality=side)
    more |= dict(view=lambda n: ["CC", "MLO"][n % 2], age=lambda n: 50 + n // 4, implant=0, machine_id=29)
    table(root / "train.csv", TRAIN, **more, cancer=cancer, biopsy=cancer, BIRADS="", difficult_negative_case=False)

    def breast(n):
        return f"{patient(n)}_{side(n)}"

    table(root / "test.csv", TEST, **more, prediction_id=breast)
    answers = sample(root, 0.021168, TEST[::2], prediction_id=breast, cancer=cancer)
    return Expected(answers, CHANCES)


def rsna_miccai(root):
    for n in *TRAIN, *TEST:
        for scan in "FLAIR", "T1w", "T1wCE", "T2w":
            for at in 1, 2:
                save(root / f"{'test' if n in TEST else 'train'}/{n:05}/{scan}/Image-{at}.dcm", grey(n, 2))
    columns = dict(BraTS21ID="{:05}".format, MGMT_value=parity)
    table(root / "train_labels.csv", TRAIN, **columns)
    answers = sample(root, 0.5, **columns)
    return Expected(answers, CHANCES)


def panda(root):
    for n in *TRAIN, *(TEST if is_scored() else ()):  # three levels; one slide has a real slide's size
        sides = (20480, 5120, 1280) if n == 5 else (1024, 768, 640)
        put(
            root / f"{'test' if n in TEST else 'train'}_images/{hexed(n)}.tiff",
            pyramid(COLOURS[n % 6].astype(np.uint8), sides),
        )
    for n in TRAIN[:-2]:
        save(root / f"train_label_masks/{hexed(n)}_mask.tiff", mask(*boxes(n)).astype(np.uint8))
    source, grade = lambda n: ["karolinska", "radboud"][n // 6 % 2], lambda n: n % 6

    def gleason(n):
        return ["0+0", "3+3", "3+4", "4+3", "4+4", "4+5"][n % 6]

    table(root / "train.csv", TRAIN, image_id=hexed, data_provider=source, isup_grade=grade, gleason_score=gleason)
    table(root / "test.csv", TEST, image_id=hexed, data_provider=source)
    answers, form = sample(root, 0, image_id=hexed, isup_grade=grade), one_of(range(6))
    return Expected(answers, form)
