"""From a path and what the user states to the training and the test data.

Every split takes one path: a table and images, from the recipe's Competition or the files, and then encoded labels.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from PIL import Image

from kitlib.base import checks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.base.files import write_whole, writing
from kitlib.base.report import warn
from kitlib.data import discovery, layout, tree
from kitlib.data.competition import Context, defines, open_competition, with_class_settings
from kitlib.data.folds import Folds, Splitter, identical_images, kinship_of, linked
from kitlib.data.image_table import ANY, LABEL, TRAIN_ONLY, VALIDATION, ImageTable, Split, class_counts, plain
from kitlib.data.labels import LabelSets
from kitlib.data.layout import LayoutError
from kitlib.data.schema import MASK_CLASSES, MISSING, RLE_ORDERS, TASKS, Options, Schema
from kitlib.data.tables import column, listed, read_table
from kitlib.data.targets import read_targets
from kitlib.loading.source import digest

TEMPLATE = """\
import numpy as np
import pandas as pd
from PIL import Image
import kitlib as kit

class MyData(kit.Competition):  # keep only what you need
    target = "label"

    def table(self, split):  # a row for each example; split is "train" or "test"
        return pd.read_csv(self.folder / f"{split}.csv", dtype={"id": str})

    def load(self, row, split):  # the pixels of one row
        return np.array(Image.open(self.folder / split / f"{row.id}.png").convert("RGB"))"""


class NoTestImages(UserError):
    """There is a sample, but no test image yet. Some competitions add them only when a notebook is scored."""

    def __init__(self, sample: Path) -> None:
        super().__init__(f"No test images were found for {sample}.\nSet `test` to the folder that holds them.")
        self.sample = sample


def read(
    path: Location,
    labels: Any = None,
    id: str | None = None,
    target: str | Sequence[str] | None = None,
    group: str | Literal[False] | None = None,
    *,
    task: str | None = None,
    classes: Sequence[str | int] | None = None,
    images: Location | None = None,
    external: Any = None,
    missing: str = "error",
    rle_order: str | None = None,
    mask_classes: str | None = None,
) -> ImageTable:
    """Read a folder, archive, table or record file. What is left out is worked out; docs/data.md shows how.

    path: the folder or file with the data.
    labels: the table of labels: a CSV file or a DataFrame.
    id: the column that names each image.
    target: the column or columns to predict.
    group: a column whose rows stay in one fold, such as the patient.
    task: the kind of problem, such as "binary", "multiclass", "multilabel", "regression" or "segmentation".
    classes: the classes in order: grades from low to high, and of two the positive one last.
    images: where the images are, if there are several places.
    external: more data, used in the training folds only.
    missing: "error" refuses rows without a label or a readable image, and "skip" leaves them out. With "empty", an
        image that has no row in a table of run lengths has an empty mask.
    rle_order: the direction of run lengths, "columns" or "rows".
    mask_classes: "each" value in the mask files is a class, or all are "one".

    Example: data = kit.read("images")
    """

    def given(check: Callable[..., Any], name: str, value: Any, *choices: Any) -> Any:
        return None if value is None else check(name, value, *choices)

    options = Options(
        data=path,
        labels=given(checks.table, "labels", labels),
        images=images,
        external=given(checks.paths, "external", external) or (),
        id=given(checks.text, "id", id),
        targets=given(checks.columns, "target", target) or (),
        group=None if group is False else given(checks.text, "group", group),
        task=given(checks.choice, "task", task, TASKS),
        classes=given(checks.classes, "classes", classes) or (),
        rle_order=given(checks.choice, "rle_order", rle_order, RLE_ORDERS),
        mask_classes=given(checks.choice, "mask_classes", mask_classes, MASK_CLASSES),
    )
    return read_training(options.with_missing(checks.choice("missing", missing, MISSING)))


class Reader:
    """A run's training and test data, as its kit.Config and its recipe state them."""

    def __init__(self, config: Any, kind: Any = None, texts: Any = None, own_targets: Any = None) -> None:
        """From the recipe come its `kind` of Competition, its `texts` by file name, and its task's `own_targets`."""
        same = "labels", "images", "sample", "id", "task", "rle_order", "mask_classes"
        self.options = Options(
            data=config.data or "",
            external=config.external or (),
            test=config.test or None,
            targets=tuple(config.target or ()),
            group=config.group if isinstance(config.group, str) else config.average_by,  # scored as one, so one fold
            classes=tuple(map(str, config.classes or ())),
            competition=kind,
            sources=texts or {},
            own_targets=own_targets,
            **{name: getattr(config, name) for name in same},
        ).with_missing(config.missing)

    def defines(self, *names: str) -> bool:
        return defines(self.options, *names)

    def training(self, stored: Schema | None = None) -> ImageTable:
        return read_training(self.options, stored)

    def test(self, path: Location | None, schema: Schema, sample: Location | None) -> ImageTable | None:
        """None if there is neither test data nor a sample. A sample alone raises NoTestImages."""
        test = read_test(self.options, path, schema, sample) if path else None
        if test is None and sample:
            raise NoTestImages(Path(sample))
        for doubt in test.problems if test else ():
            warn(f"Test data: {doubt}")
        return test


def read_training(options: Options, stored: Schema | None = None) -> ImageTable:
    """The training, validation and external rows. With the `stored` schema of a run, nothing is worked out again."""
    options = with_class_settings(options)
    root = layout.start(options.data, "data")[0]
    is_settled = stored is not None and not options.own_targets  # a task's own targets are made anew
    if stored:
        task = options.task or (stored.task if is_settled else None)
        options = dataclasses.replace(options, stored=stored, task=task)
    sample = layout.resolve(options.sample, "sample") if options.sample else layout.find_sample(root)
    if sample:  # its columns hint at the id and the target
        asked = tuple(read_table(sample, rows=1, strict=not stored).columns)
        options = dataclasses.replace(options, sample=options.sample and sample, asked=asked)

    context = open_competition(options)
    try:
        main = context.split("train")
    except LayoutError as error:
        raise UserError(f"{error}\n{advice(options.data)}") from None
    assert main
    place = main.images.place
    is_lone_file = not (main.images.names or tree.is_folder(place) or layout.split_of(place.name))
    is_alone = defines(options, "load") or is_lone_file or (place == main.root and main.classed)
    found = None if is_alone or defines(options, "mask") else discovery.find_validation(main, options)
    validation, test = [found] if found else [], None if is_alone else discovery.find_test(main)
    if defines(options, "table", "load"):
        test = context.competition.folder
    like = Schema(None, main.id, suffixed=main.suffixed, array_files=main.images.are_array_files)
    external = [_external(extra, main, options, options.test or test, like) for extra in options.external]

    targets = options.targets or _targets_of_layout(main, options)
    if stored and is_settled and main.masks is None:
        targets = targets or tuple(stored.targets)
    data, splits = read_targets([main, *validation, *external], dataclasses.replace(options, targets=targets))
    data.problems += [_left_out(split) for split in splits if len(split.unlisted)]
    data.sample, data.test = layout.find_sample(root), test
    data.schema.array_files = like.array_files
    if defines(options, "load"):  # an edit to it changes the pixels, but it is still the same data
        data.originals = digest("load", *(split.source().fingerprint() for split in external))
    else:
        data.schema.layout = _chosen_layout(main, options)
    if len(splits) > 1:
        roles = [ANY] + [VALIDATION] * len(validation) + [TRAIN_ONLY] * len(external)
        data.roles = np.repeat(roles, [len(split.table) for split in splits]).astype(np.int8)
        is_open = data.schema.kind.one_class and not (options.classes or stored or options.own_targets)
        new = np.setdiff1d(plain(data), plain(data, data.roles == ANY)) if is_open else np.zeros(0, int)
        if len(new):  # they are usually classes of the training data under other names
            names = listed(data.schema.classes[at] for at in new)
            raise UserError(f"The training data lacks the classes {names}.\nRename them, or list all in classes=[...].")
    data.groups = _groups(splits, data, options.group and column(data.table, options.group, main.where))
    return data


def _external(extra: Any, main: Split, options: Options, test: Location | None, like: Schema) -> Split:
    """`extra` is a path, or a DataFrame such as one of pseudo-labels. `like` is how to read the `test` data."""
    own = dataclasses.replace(options, labels=None, images=None, id=None, group=None, asked=(main.id,))
    if isinstance(extra, pd.DataFrame):
        tested = read_test(options, test, like, options.sample) if test else None
        split = discovery.join_external(extra, main, tested, own)
        return dataclasses.replace(split, unlisted=split.unlisted[:0])
    split = discovery.find_training(dataclasses.replace(own, data=layout.resolve(extra, "external")), main)
    split = discovery.as_one_class(split, main)
    return dataclasses.replace(split, where=str(split.root / split.where))


def _chosen_layout(split: Split, options: Options) -> dict[str, str]:
    """What the reader had to choose, as paths from the root. A run stores it, and later sessions keep to it."""
    chosen, place = {}, split.images.place
    is_pixel_table = layout.is_table(place.name)
    if options.images is None and place.is_relative_to(split.root) and not is_pixel_table:
        chosen["images"] = place.relative_to(split.root).as_posix()
    if options.labels is None and not split.own_labels:
        chosen["labels"] = "" if split.where == split.images.where and not is_pixel_table else split.where
    return chosen


def _targets_of_layout(split: Split, options: Options) -> tuple[str, ...]:
    """The targets that the layout itself names: the class folders, or every column of Roboflow's _classes.csv."""
    if split.classed and split.by_folder and not options.own_targets:
        return (LABEL,)
    if split.where.endswith("/_classes.csv") and split.masks is None and len(split.table.columns) > 2:
        return tuple(split.table.columns.drop([split.id, options.group], errors="ignore"))
    return ()


def _groups(splits: list[Split], data: ImageTable, group: str | None) -> np.ndarray | None:
    """Rows belong together if they share an image, an id or a value of the group column, even through other rows."""
    places, keys = [(split.images.place, split.images.names) for split in splits], []
    for at, split in enumerate(splits):
        if split.images.names:  # train.csv and val.csv may share files
            keys.append(split.found * len(splits) + places.index(places[at]))
        else:
            keys.append(pd.factorize(split.table[split.id])[0] * len(splits) + at)
    same = pd.factorize(np.concatenate(keys))[0].astype(np.int64)
    if not group:
        return same if same.max() + 1 < len(same) else None
    return linked([same, kinship_of(data.table[group].replace("", None))]).astype(np.int64)


def fingerprint(data: ImageTable, columns: Sequence[str] = ()) -> dict[str, str]:
    """What a run must find unchanged in a later session, in parts so that it can say which differs."""

    def checksum(blocks: Iterable[Any]) -> str:
        total = hashlib.sha256()
        for block in blocks:
            total.update(block.tobytes() if isinstance(block, np.ndarray) else block or b"")
        return total.hexdigest()[:16]

    def of_text(cells: Iterable[object]) -> str:
        return checksum(["\0".join(map(str, cells)).encode(errors="surrogateescape")])

    labels = data.targets.blocks() if isinstance(data.targets, LabelSets) else [data.targets]
    return {
        "ids": of_text(data.ids.tolist()),
        "images": of_text([data.originals or data.source.fingerprint()]),
        "labels": of_text([data.masks.fingerprint()]) if data.masks else checksum(labels),
        "classes": of_text([data.schema.task, *data.schema.classes]),
        "groups": checksum([data.groups, b"\0", data.roles]),
    } | {f"column {name}": of_text(data.table[column(data.table, name, "The table")].tolist()) for name in columns}


def read_test(options: Options, path: Location, schema: Schema, sample: Location | None = None) -> ImageTable | None:
    """Read without labels. A sample submission decides which images count, and how their ids are spelled.

    `path` is a folder, a file, a table, or a competition's root. None if the Competition has no test data.
    """
    root, table, place = layout.start(path, "test")
    home = layout.resolve(path, "test")  # a Competition's `folder` is the whole data, also if this is its test part
    if not home.is_dir() or (layout.split_of(home.name) == "test" and not layout.find_sample(home)):
        home = home.parent
    is_own = defines(options, "table", "load", "submission")
    form = layout.resolve(sample, "sample") if sample else None
    if form is None and (is_own or not (table or place)):
        form = layout.find_sample(layout.start(home, "test")[0] if is_own else root)
    samples = [name for name in tree.entries(home)[1] if layout.is_sample(name)]
    is_clear = len({name.partition(".")[0] for name in samples}) == 1 and layout.find_sample(home)
    if samples and not (is_clear or options.sample or defines(options, "submission") or schema.literal):
        raise UserError(f"{home} has no single sample in CSV, but {listed(samples)}.\nSet sample= to one that is.")

    context = open_competition(dataclasses.replace(options, data=home, sample=form), schema)
    may_come_later = not discovery.has_test_files(root)
    try:
        split = context.split("test", path)
        if split is None:
            return None
        if form and may_come_later and defines(options, "load"):
            split.source().load(0)
        data = _sampled_rows(split, context, form)
    except UserError as error:
        if form and may_come_later and (isinstance(error, LayoutError) or defines(options, "table", "load")):
            raise NoTestImages(form) from error
        raise
    is_shared = layout.split_of(split.images.place.name) != "test"  # then the other splits' images have no row here
    if form is None and len(split.unlisted) and not is_shared:
        data.problems.append(_left_out(split))
    data.submission = context.submission if defines(options, "submission") else None
    return data


def _left_out(split: Split) -> str:
    count = f"{len(split.unlisted):,} of {len(split.images):,}"
    return f"{split.images.where}: {count} images have no row in {split.where} and are left out."


def _sampled_rows(split: Split, context: Context, sample: Path | None) -> ImageTable:
    fills_sample = defines(context.options, "submission")  # then its ids need not name images
    if sample and not (fills_sample and defines(context.options, "table")):
        try:
            asked = read_table(sample, numbered=True)[context.sample_key]
            return discovery.as_table(split, context.schema, sample, asked)
        except UserError:
            if not fills_sample:
                raise
    return discovery.as_table(split, context.schema, sample, None)


def advice(data: Location) -> str:
    """The files that were found, and a kit.Competition to start from."""
    root = layout.start(data, "data")[0]
    lines = ["These files were found:"]
    for folder, files in list(layout.glances(root))[:12]:
        lines.append(f"    {layout.short(folder, root)}/: {listed(files, 12 if folder == root else 3)}")
    lines.append('If the folders here are classes, set images=".". If file names start with one, set target="label".')
    lines.append("For a layout that kitlib does not know, start from this in the recipe (docs/data.md):")
    return "\n".join([*lines, "", TEMPLATE])


def examine(
    data: ImageTable, folds: int = 5, seed: int = 0, column: str | None = None, find_patients: bool = True
) -> dict[str, Any]:
    """The summary with the folds that training would make."""
    splitter = Splitter(data, identical_images(data.source, load=True)[1], find_patients)
    return summarise(data, splitter.split(splitter.assign(folds, seed, column)) if data.schema.task and folds else None)


def summarise(data: ImageTable, split: Folds | None = None) -> dict[str, Any]:
    """A summary that JSON can hold."""
    schema, groups = data.schema, split.groups if split else data.groups
    roles = [0] * 3 if data.roles is None else np.bincount(data.roles, minlength=3).tolist()
    counts = None if schema.kind.numbers else class_counts(data)  # None for mask files too
    classes = {name: None if counts is None else int(counts[at]) for at, name in enumerate(schema.classes)}
    return {
        "images": len(data),
        "first": data.source.name(0),
        "task": schema.task,
        "id": schema.id,
        "targets": schema.targets,
        "classes": {} if schema.kind.numbers else classes,
        "groups": None if groups is None else int(groups.max()) + 1,
        "external": int(roles[TRAIN_ONLY]),
        "validation": int(roles[VALIDATION]),
        "folds": split and np.bincount(split.folds[split.folds >= 0]).tolist(),
        "test": data.test and str(data.test),
        "sample": data.sample and str(data.sample),
        "notes": data.notes + (split.notes if split else []),
        "problems": list(data.problems),
    }


def describe(summary: dict[str, Any]) -> str:
    kinds = {"groups": "in {:,} groups", "validation": "{:,} for validation", "external": "{:,} external"}
    counts = [f"{summary['images']:,}", *(text.format(summary[key]) for key, text in kinds.items() if summary[key])]
    classes = [name if count is None else f"{brief(name)} ({count:,})" for name, count in summary["classes"].items()]
    sizes = [f"{size:,}" for size in summary["folds"] or ()]
    lines = {
        "Images": f"{', '.join(counts)} (first: {brief(summary['first'])})",
        "Task": summary["task"] or "none, because there are no labels",
        "Id": brief(summary["id"]),
        "Target": listed(summary["targets"], 12),
        "Classes": classes and f"{len(classes):,}: {listed(classes, 12)}",
        "Folds" if len(sizes) > 1 else "Split": sizes and f"{listed(sizes)} images for validation",
        "Test": summary["test"],
        "Sample": summary["sample"],
    }
    shown = [f"{label + ':':<9}{text}" for label, text in lines.items() if text]
    return "\n".join(shown + summary["notes"] + [f"Warning: {problem}" for problem in summary["problems"]])


def write_practice_data(folder: str | Path) -> Path:
    """scikit-learn's digits as a small competition: UCI's handwritten digits, by E. Alpaydin and C. Kaynak."""
    folder = Path(folder)
    if (folder / "sample_submission.csv").exists() and (folder / "train.csv").exists():
        return folder
    from sklearn.datasets import load_digits

    rows = {"train": "id,digit\n", "test": "id,digit\n"}
    for index, (ink, digit) in enumerate(zip(*load_digits(return_X_y=True), strict=True)):
        split, name = "train" if index % 6 else "test", f"digit_{index:04}"
        image = Image.fromarray(np.round(ink.reshape(8, 8) * 255 / 16).astype(np.uint8))
        with writing(folder):
            (folder / split).mkdir(parents=True, exist_ok=True)
            image.resize((32, 32), Image.Resampling.BILINEAR).save(folder / split / f"{name}.png")
        rows[split] += f"{name},{digit if split == 'train' else 0}\n"
    write_whole(folder / "train.csv", rows["train"].encode())
    write_whole(folder / "sample_submission.csv", rows["test"].encode())
    return folder
