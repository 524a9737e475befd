"""The built-in sample: the handwritten digits that ship with scikit-learn, laid out as a small competition.

They are the UCI "Optical Recognition of Handwritten Digits" data, by E. Alpaydin and C. Kaynak.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from kitlib.base.files import write_whole, writing

SIDE = 32
TEST_EVERY = 6


def write_practice_data(folder: str | Path) -> Path:
    """Write the sample, unless it is there already. The id digit_0042 is image 42 of `load_digits`."""
    folder = Path(folder)
    last = folder / "sample_submission.csv"
    if last.exists() and (folder / "train.csv").exists():
        return folder
    from sklearn.datasets import load_digits

    digits = load_digits()
    rows = {"train": ["id,digit\n"], "test": ["id,digit\n"]}
    for index, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        split, name = "train" if index % TEST_EVERY else "test", f"digit_{index:04}"
        image = Image.fromarray(np.round(ink * 255 / 16).astype(np.uint8))
        with writing(folder):
            (folder / split).mkdir(parents=True, exist_ok=True)
            image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).save(folder / split / f"{name}.png")
        rows[split].append(f"{name},{digit if split == 'train' else 0}\n")
    write_whole(folder / "train.csv", "".join(rows["train"]).encode())
    write_whole(last, "".join(rows["test"]).encode())
    return folder
