"""Images in archives that kitlib does not open, and a test set in two of them."""

import subprocess
import tempfile
import threading
from pathlib import Path

import cv2

import kitlib as kit

one_at_a_time = threading.Lock()  # `load` runs on all cores


class Planet(kit.Competition):
    files = None

    def load(self, row, split):
        with one_at_a_time:
            self.files = self.files or self.unpack(split)  # only now: a session that finds the cache needs few images
        return cv2.imread(self.files[row.image_name], cv2.IMREAD_COLOR_RGB)

    def unpack(self, split):
        self.scratch = tempfile.TemporaryDirectory()
        folder = Path(self.scratch.name)
        for archive in self.folder.glob(f"{split}-jpg*.tar.7z"):
            for layer in archive, folder / archive.stem:  # CMake, which Kaggle's image has, opens both .7z and .tar
                subprocess.run(["cmake", "-E", "tar", "xf", layer], cwd=folder, check=True)
        return {path.stem: str(path) for path in folder.rglob("*.jpg")}
