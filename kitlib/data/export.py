"""Shrunk ordinary files, for any other tool."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from kitlib.base.checks import Location, Size
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole, writing
from kitlib.base.report import tracked
from kitlib.base.threads import READERS, overlapped
from kitlib.data.image_table import VALIDATION, ImageTable, is_soft, stem
from kitlib.loading.prepare import Cache, Shrinker, stream

SUFFIXES = {"jpeg": ".jpg", "png": ".png", "npy": ".npy"}


def export(data: ImageTable, size: Size, out: Location, format: str = "jpeg", workers: int | None = None) -> int:
    """Write class folders, or for other tasks images/ with labels.csv or masks/. Returns the number of images."""
    out, by_class = Path(out), data.schema.kind.one_class and not is_soft(data)
    classes = np.array(_file_names(data.schema.classes), object)
    folders = classes[data.targets] if by_class else np.full(len(data), "images", object)
    if by_class and data.roles is not None and VALIDATION in data.roles:
        folders = np.where(data.roles == VALIDATION, "val/", "train/").astype(object) + folders
    files = _write_images(data, stream(data, size), out, folders, format, workers)
    if data.targets is not None and not by_class:
        table = data.table.assign(**{data.schema.id: files})
        write_whole(out / "labels.csv", table.to_csv(index=False).encode())
    return len(data)


def export_test(data: ImageTable, test: ImageTable, size: Size, out: Path, format: str, workers: int | None) -> Path:
    """After `export` of the training `data`. Returns the folder, where files.csv tells the id of each file."""
    out = Path(out).resolve()
    split = data.roles is not None and VALIDATION in data.roles
    among_classes = data.schema.kind.one_class and not is_soft(data) and not split  # a tool would take it for one more
    folder = out.with_name(f"{out.name}_test") if among_classes else out / "test"
    files = _write_images(test, stream(data, size), folder, np.full(len(test), "", object), format, workers)
    table = pd.concat([files.rename("file"), test.table], axis=1)
    write_whole(folder / "files.csv", table.to_csv(index=False).encode())
    return folder


def _write_images(
    data: ImageTable, training: Cache, out: Path, folders: np.ndarray, format: str, workers: int | None
) -> pd.Series:
    """Each into its folder within `out`, in the form and on the scale of `training`. Returns the files' names."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder.\nChoose a new one, so that nothing is overwritten or mixed in.")
    form = training.form
    if format != "npy" and not form.plain:
        raise UserError(f"{form.like} is {form}, which no {format} file holds.\nExport with --format npy.")
    levels = training.levels if form.deep and format != "npy" else None
    shrinker, classes = Shrinker(data, training.size, form=form), _file_names(data.schema.classes)
    names = _file_names(stem(id).replace("\\", "/").rpartition("/")[2] for id in data.ids)

    def save(pixels: np.ndarray, path: Path, format: str) -> None:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if format == "npy":
                np.save(path, pixels)
            else:
                Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(path, format, quality=95)

    def write(index: int) -> str:
        pixels, masks = shrinker.load(index)
        pixels = levels.to_bytes(pixels) if levels else pixels
        save(pixels, out / folders[index] / (names[index] + SUFFIXES[format]), format)
        if masks is not None:
            for at, label in enumerate(classes):  # a folder for each class, because classes may overlap
                folder = out / "masks" / (label if len(classes) > 1 else "")
                # Where 255 says "not labelled", the class is 1.
                plane = masks[at] + masks[-1] * 255 if data.schema.void else masks[at] * 255
                save(plane, folder / f"{names[index]}.png", "png")
        return names[index] + SUFFIXES[format]

    written = overlapped(write, len(data), READERS if workers is None else max(workers, 1))
    return pd.Series(list(tracked("Exporting", written, len(data))))


def _file_names(texts: Iterable[str]) -> list[str]:
    """Names that stay inside their folder and differ on any file system, whatever the ids and classes hold."""
    names, uses = [], dict[str, int]()
    for text in texts:
        short = text.encode(errors="replace")[:200].decode(errors="ignore")
        name = base = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", short) or "_"
        while name.casefold() in uses:
            uses[base.casefold()] += 1
            name = f"{base}_{uses[base.casefold()]}"
        uses[name.casefold()] = 1
        names.append(name)
    return names
