"""A folder of DICOM slices for each row, as a stack. Each kind of scan is a channel."""

import cv2
import numpy as np
import pydicom

import kitlib as kit

SCANS = "FLAIR", "T1w", "T1wCE", "T2w"
SLICES, SIDE = 4, 256  # more slices see more of the brain, and each costs as much as an image


def slices(folder):
    """Evenly spread over the scan, without its empty ends."""
    files = sorted(folder.glob("*.dcm"), key=lambda file: int(file.stem.split("-")[-1]))
    chosen = [files[int(share * len(files))] for share in np.linspace(0.3, 0.7, SLICES)]
    planes = [pydicom.dcmread(file).pixel_array.astype(np.float32) for file in chosen]
    return np.stack([cv2.resize(plane, (SIDE, SIDE), interpolation=cv2.INTER_AREA) for plane in planes])


class Brains(kit.Competition):
    def load(self, row, split):  # slices x height x width x channels
        return np.stack([slices(self.folder / split / row.BraTS21ID / scan) for scan in SCANS], axis=-1)
