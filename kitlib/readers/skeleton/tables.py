"""The skeleton's `table`: from a JSON or text file that holds the labels, or else from the files' names."""

import contextlib
import json
from pathlib import Path
from typing import Any

from kitlib.base.errors import UserError
from kitlib.readers.finding import layout, tree
from kitlib.readers.labelling import implied
from kitlib.readers.skeleton.code import Method, literal, template
from kitlib.readers.skeleton.survey import suffix

PARSED_BYTES = 32 << 20  # a longer JSON file is taken to be in COCO's form
_PANDAS = "import pandas as pd"
_COCO = {"images": [{"id": 0, "file_name": ""}], "annotations": [{"image_id": 0, "category_id": 0}]}


def from_documents(root: Path) -> Method | None:
    train, test = (
        [path for path in implied.documents(root, split) if suffix(path.name) != ".xml"] for split in ("train", "test")
    )
    if not train:
        return None
    method = Method(imports={_PANDAS})
    if test := [path for path in test if path not in train]:
        lines = _reading(method, root, test[0])
    else:
        lines = ["return super().table(split)"]
    method.lines += ['if split == "test":', *(f"    {line}" for line in lines), *_reading(method, root, train[0])]
    return method


def from_files(root: Path, file: str) -> Method:
    method = Method(imports={_PANDAS})
    top, slash, _ = file.partition("/")
    folder = f"(self.folder / {template(*method.by_split(root, top))})" if slash else "self.folder"
    method.lines += [
        f"files = sorted({folder}.rglob({literal('*' + suffix(file))}))",
        'rows = pd.DataFrame({"file": [str(path.relative_to(self.folder)) for path in files]})',
        'if split == "train":',
        '    rows["label"] = [path.parent.name for path in files]  # change this to where the labels are',
        "return rows",
    ]
    return method


def _reading(method: Method, root: Path, file: Path) -> list[str]:
    path = f"self.folder / {literal(file.relative_to(root).as_posix())}"
    if suffix(file.name) == ".jsonl":
        return [f"return pd.read_json({path}, lines=True, dtype=False)"]
    if suffix(file.name) == ".txt":
        first = tree.read_bytes(file, 1000).partition(b"\n")[0]
        separator = '","' if b"," in first else r'r"\s+"'
        names = ["file", "label", *(f"more_{at}" for at in range(2, 9))][: len(first.replace(b",", b" ").split()) or 1]
        return [f"return pd.read_csv({path}, sep={separator}, names={json.dumps(names)}, dtype=str)"]
    method.imports.add("import json")
    return [f"data = json.loads(({path}).read_text())", *_rows(_parsed(file))]


def _parsed(file: Path) -> Any:
    with contextlib.suppress(ValueError, RecursionError, UserError):
        if len(content := tree.read_bytes(file, PARSED_BYTES)) < PARSED_BYTES:
            return json.loads(content)
        return [] if content.lstrip().startswith(b"[") else _COCO
    return []


def _rows(data: Any) -> list[str]:
    """The lines that make a table of `data`."""
    if not isinstance(data, dict):
        return ["return pd.DataFrame(data)"]
    records = {
        key: rows[0] for key, rows in data.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    }
    if "images" in records and "image_id" in records.get("annotations", ()):
        images = 'pd.DataFrame(data["images"])'
        if "image_id" not in records["images"]:
            images += '.rename(columns={"id": "image_id"})'
        usual = ["file_name", "category_id"]
        kept = f"[{json.dumps(usual)}]" if set(usual) <= {*records["images"], *records["annotations"]} else ""
        return [f"images = {images}", f'return images.merge(pd.DataFrame(data["annotations"]), on="image_id"){kept}']
    if len(records) > layout.MANY:  # each image has a list of its own, such as its polygons
        return ['return pd.DataFrame({"file": list(data), "parts": list(data.values())})  # for `mask`, or for labels']
    if records:
        key = "images" if "images" in records else max(records, key=lambda key: len(data[key]))
        return [f"return pd.DataFrame(data[{literal(key[:100])}])"]
    if all(isinstance(value, dict) for value in data.values()):
        return ['return pd.DataFrame.from_dict(data, orient="index").rename_axis("file")']
    return ['return pd.DataFrame(list(data.items()), columns=["file", "label"])']
