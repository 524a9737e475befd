"""Sound as spectrograms, with test rows that are five-second pieces of long recordings."""

import numpy as np
import pandas as pd
import soundfile
from scipy import signal

import kitlib as kit

RATE, SECONDS = 32_000, 5

augment = kit.Augment(brightness=0.1)  # a crop or a flip would change the pitch or the tune


class Birds(kit.Competition):
    def table(self, split):
        if split == "train":
            table = super().table(split)
            return pd.DataFrame({"row_id": table.filename, "primary_label": table.primary_label})
        return super().table(split)  # the sample's ids, such as soundscape_1446779_10

    def load(self, row, split):
        file, end = self.folder / "train_audio" / row.row_id, SECONDS
        if split == "test":
            name, end = row.row_id.rsplit("_", 1)
            file = self.folder / "test_soundscapes" / f"{name}.ogg"
        sound, _ = soundfile.read(file, SECONDS * RATE, start=(int(end) - SECONDS) * RATE, fill_value=0)
        power = signal.spectrogram(sound, RATE, nperseg=512)[2]
        return np.log(power + 1e-12).astype(np.float32)
