"""A table of numbers for each row as its image, and the shares of the experts' votes as soft labels."""

import numpy as np
import pandas as pd

import kitlib as kit

augment = kit.Augment(scale=(0.9, 1.0))  # a spectrogram's axes have a direction, so nothing is flipped


class Spectrograms(kit.Competition):
    def table(self, split):
        table = super().table(split)
        votes = table.filter(like="_vote")  # none in the test table
        return table.assign(**votes.div(votes.sum(axis=1), axis=0))

    def load(self, row, split):
        power = pd.read_parquet(self.folder / f"{split}_spectrograms/{row.spectrogram_id}.parquet")
        start = int(row.get("spectrogram_label_offset_seconds", 0)) // 2  # a line for every two seconds
        ten_minutes = power.drop(columns="time", errors="ignore")[start : start + 300]
        return np.log1p(ten_minutes.fillna(0).to_numpy("float32")).T
