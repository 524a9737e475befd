"""Several files for each row, as the channels of one image."""

import cv2
import numpy as np

import kitlib as kit

STAINS = "red", "green", "blue", "yellow"


class Proteins(kit.Competition):
    def load(self, row, split):
        files = [f"{self.folder}/{split}/{row.Id}_{stain}.png" for stain in STAINS]
        return np.dstack([cv2.imread(file, cv2.IMREAD_GRAYSCALE) for file in files])
