"""Competitions on many channels, arrays and sound."""

import numpy as np
import pandas as pd

from stand_ins.drawing import SHAPE, TEST, TRAIN, grey, hexed, is_scored, parity, song, tagged, tags
from stand_ins.expected import CHANCES, SHARES, Expected, some_of
from stand_ins.files import one_hot, pictures, put, record, sample, save, table


def human_protein_atlas(root):
    names = [0, 16, 25]
    for n in *TRAIN, *TEST:
        for stain, plane in zip(
            ("green", "blue", "yellow", "red"), (*tagged(n).transpose(2, 0, 1), grey(n, 2)), strict=True
        ):
            save(root / f"{'test' if n in TEST else 'train'}/{hexed(n, 8)}-bb99-11e8_{stain}.png", plane)

    def name(n):
        return f"{hexed(n, 8)}-bb99-11e8"

    table(root / "train.csv", TRAIN, Id=name, Target=lambda n: tags(n, names))
    answers = sample(root, 0, Id=name, Predicted=lambda n: tags(n, names))
    return Expected(answers, some_of(names))


def seti(root):
    def draw(n):
        return (grey(n, 2, (6, *SHAPE)) / 64 - 2).astype(np.float16)

    pictures(root / "train", root / "test", lambda n: f"{hexed(n, 1)}/{hexed(n)}.npy", draw)
    table(root / "train_labels.csv", TRAIN, id=hexed, target=parity)
    answers = sample(root, 0.5, id=hexed, target=parity)
    return Expected(answers, CHANCES)


def hms_brain_activity(root):
    kinds = one_hot([f"{kind}_vote" for kind in ("seizure", "lpd", "gpd", "lrda", "grda", "other")])
    for n in *TRAIN, *TEST:
        split = "test" if n in TEST else "train"
        for folder, number in ("spectrograms", 353733 + n), ("eegs", 1628180742 + n):
            (root / f"{split}_{folder}").mkdir(exist_ok=True)
            pd.DataFrame(grey(n, 6) / 9).add_prefix("LL_").to_parquet(root / f"{split}_{folder}/{number}.parquet")
    more = dict(eeg_id=lambda n: 1628180742 + n, spectrogram_id=lambda n: 353733 + n, patient_id=lambda n: n // 4)
    votes = {name: lambda n, chosen=chosen: 3 * chosen(n) for name, chosen in kinds.items()}
    table(root / "train.csv", TRAIN, **more, expert_consensus=lambda n: list(kinds)[n % 6][:-5].upper(), **votes)
    table(root / "test.csv", TEST, **more)
    answers = sample(root, 1 / 6, eeg_id=more["eeg_id"], **kinds)
    return Expected(answers, SHARES)


def birdclef_2024(root):
    birds = ["asbfly", "ashdro1", "barswa", "zitcis1"]

    def name(n):
        return f"{birds[n % 4]}/XC{134896 + n}.ogg"

    for n in TRAIN:
        record(root / "train_audio" / name(n), song(n, 4))
    put(root / "test_soundscapes/readme.txt", b"This folder is filled when a submission is scored.")
    if is_scored():
        record(root / "test_soundscapes/soundscape_1446779.ogg", np.concatenate([song(n, 4) for n in TEST]))
    table(
        root / "train_metadata.csv", TRAIN, primary_label=lambda n: birds[n % 4], secondary_labels="[]", filename=name
    )
    answers = sample(root, 0.25, row_id=lambda n: f"soundscape_1446779_{5 * (n - 99)}", **one_hot(birds))
    return Expected(answers, CHANCES)
