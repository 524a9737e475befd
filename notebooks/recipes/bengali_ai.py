"""Pixels in the rows of Parquet files, and three class columns, each with a head of its own."""

import pandas as pd

import kitlib as kit

SHAPES = {137 * 236: (137, 236), 32 * 48: (32, 48)}  # by the number of pixels: the competition's, and a miniature's
HEADS = ["grapheme_root", "vowel_diacritic", "consonant_diacritic"]

augment = kit.Augment(scale=(0.8, 1.0), rotate=10)  # letters have no mirror image


class Bengali(kit.Competition):
    target, task = HEADS, "multihead"

    def table(self, split):
        shards = [pd.read_parquet(path) for path in sorted(self.folder.glob(f"{split}_image_data_*.parquet"))]
        pixels = pd.concat(shards).set_index("image_id")
        self.images = dict(zip(pixels.index, pixels.to_numpy("uint8"), strict=True))
        return super().table(split)

    def load(self, row, split):
        pixels = self.images[row.image_id]
        return pixels.reshape(SHAPES[len(pixels)])
