"""Labels in a JSON file. kitlib finds the images by the table's column of file names."""

import json

import pandas as pd

import kitlib as kit


class Herbarium(kit.Competition):
    def table(self, split):
        content = json.loads((self.folder / f"{split}_metadata.json").read_bytes())
        if split == "test":  # the sample submission calls the image's number "Id"
            return pd.DataFrame(content)[["file_name", "image_id"]].rename(columns={"image_id": "Id"})
        images, annotations = pd.DataFrame(content["images"]), pd.DataFrame(content["annotations"])
        return images.merge(annotations, on="image_id")[["file_name", "category_id"]]
