"""A submission of another form than the sample's: a row for each image and class."""

import pandas as pd

import kitlib as kit


class Steel(kit.Competition):
    missing = "empty"  # the table lists only the images that have a defect

    def submission(self, predictions, sample):
        rows = [
            (f"{row['ImageId']}_{defect}", row[f"rle_{defect}"])  # the id, and the run lengths of that class's mask
            for _, row in predictions.iterrows()
            for defect in (1, 2, 3, 4)
        ]
        return pd.DataFrame(rows, columns=["ImageId_ClassId", "EncodedPixels"])
