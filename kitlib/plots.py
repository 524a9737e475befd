"""The notebooks' plots: what the model is given, and what it learned."""

import contextlib
import io
import math
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from kitlib.api.embed import features_of
from kitlib.api.places import chosen_run, open_experiment, runs_at
from kitlib.base import checks, report
from kitlib.base.checks import Location
from kitlib.config import Config, changed
from kitlib.data.image_table import ImageTable, class_counts, plain
from kitlib.data.labels import whole
from kitlib.data.schema import Schema
from kitlib.host.current import current_host
from kitlib.loading.augment import for_loader
from kitlib.loading.bands import ChannelStats
from kitlib.loading.limits import Unreadable, cause
from kitlib.loading.loader import Loader
from kitlib.loading.prepare import Cache, stream, with_depth
from kitlib.runs.source import definitions
from kitlib.training.features import most_alike
from kitlib.training.oof import read as read_oof
from kitlib.training.recipe import has_run
from kitlib.training.record import HISTORY
from kitlib.training.run import Run

__all__ = ["balance", "confusion", "curves", "duplicates", "mistakes", "samples"]

COLUMNS = 6
MAX_BARS = 30
MAX_NAMED = 10  # runs with a colour of their own
MAX_SLICES = 9
MAX_CONFUSED = 15  # classes in a confusion matrix
MAX_TARGETS = 6  # columns to predict, each with its own axes
MASKS_COUNTED = 32  # counting masks means decoding them
MAX_REREAD = 200_000  # indexing larger data again could outlast the session's margin
READING_HOOKS = {"table", "load", "mask", "targets"}  # the methods of a Competition or a Task that read the data


@contextlib.contextmanager
def _figure(after_training: bool = False) -> Iterator[None]:
    """Show the figure that is drawn inside, and leave none open."""
    before = set(plt.get_fignums())
    try:
        with plt.rc_context({"text.parse_math": False}):  # a label with dollar signs is no formula
            yield
            if set(plt.get_fignums()) - before:
                _display(plt.gcf())
        if plt.isinteractive():  # the window or widget is now the user's to close
            before = set(plt.get_fignums())
    except Exception as error:
        # An error after training would cost a saved version its whole output, and no plot is worth that.
        if not (after_training and current_host().unattended):
            raise
        report.warn(f"This plot could not be drawn ({type(error).__name__}: {error}).")
    finally:
        for number in set(plt.get_fignums()) - before:
            plt.close(number)


def _display(figure: Figure) -> None:
    """A notebook gets photographs as JPEG: as PNG they would take it past Kaggle's limit of a megabyte."""
    if not ("inline" in plt.get_backend() and any(axes.images for axes in figure.axes)):
        return plt.show()
    from IPython.display import Image, display

    jpeg = io.BytesIO()
    figure.savefig(jpeg, format="jpeg", dpi=90)
    plt.close(figure)
    display(Image(jpeg.getvalue()))


@_figure()
def samples(config: Config, count: int = COLUMNS) -> None:
    """Some training images, each as it is and as three epochs would augment it. Builds no cache.

    config: the settings. The augmentation is the recipe's.
    count: how many images.

    Example: kit.plots.samples(config, count=4)
    """
    experiment = open_experiment(config, current_host())
    data, rows = experiment.data, _spread(len(experiment.data), checks.whole("count", count, 1))
    images = stream(data, experiment.cache_size, experiment.recipe.preprocess, config.slices)
    if not len(rows := _readable(images, rows)):
        return
    grid, levels = _grid(4, len(rows), height=1.8), _levels(images, rows)
    for epoch, line in enumerate(grid):
        augment = for_loader(experiment.recipe.augment if epoch else experiment.recipe.transforms.valid)
        loader = Loader(
            images, len(rows), experiment.config.size, augment, seed=experiment.config.seed, rows=rows, pin=False
        )
        loader.levels = levels
        loader.set_epoch(max(epoch - 1, 0))
        (batch,) = loader
        line[0].set_ylabel(
            f"epoch {epoch}" if epoch else "validation" if experiment.recipe.transforms.valid else "as it is"
        )
        for column, axes in enumerate(line):
            _show(axes, batch.images[column].movedim(-3, -1).numpy(), levels)
            if data.masks is not None and batch.targets is not None:
                _outline(axes, batch.targets[column].numpy())
    for row, axes in zip(rows, grid[0], strict=True):
        axes.set_title(_short(_label(data, row)), fontsize=9)


@_figure()
def balance(config: Config) -> None:
    """How many images each class has, or how the values to predict are spread.

    config: the settings that name the data.

    Example: kit.plots.balance(config)
    """
    data = open_experiment(config, current_host()).data
    classes, label = data.schema.classes, "images"
    if data.targets is None:
        images, rows = stream(data, 128), _spread(len(data), MASKS_COUNTED)
        if not len(rows := _readable(images, rows)):
            return
        counts = np.sum([np.any(images.mask(row), axis=(0, 1)) for row in rows], axis=0)
        counts = counts[: len(classes)]  # a last plane may mark what is not labelled
        label = f"images with such a mask, of {len(rows)} looked at"
    elif data.schema.kind.numbers:
        _, axes = plt.subplots(figsize=(8, 3), layout="constrained")
        axes.hist(data.targets, bins=MAX_BARS, label=classes)
        axes.set(xlabel="value to predict", ylabel=label)
        axes.legend()
        return
    else:
        counts = class_counts(data)
    shown = np.arange(len(classes))
    if len(classes) > MAX_BARS:
        shown = np.argsort(-counts, kind="stable")[np.r_[: MAX_BARS // 2, -MAX_BARS // 2 : 0]]
        label += f" (the commonest and the rarest of {len(classes):,} classes)"
    _bars(pd.Series(counts, classes).iloc[shown], "{:,.0f}", xlabel=label, ylabel="class", xmargin=0.1)


def _bars(values: pd.Series, form: str, **options: Any) -> None:
    _, axes = plt.subplots(figsize=(8, 1 + 0.25 * len(values)), layout="constrained")
    bars = axes.barh(range(len(values)), values, tick_label=[_short(name, 40) for name in values.index])
    axes.bar_label(bars, fmt=form, padding=3)
    axes.set(**options)
    axes.invert_yaxis()


@_figure(after_training=True)
def curves(run: Run | Location | Iterable[Run | Location] | pd.DataFrame) -> None:
    """The losses and the score after each epoch: a colour for each fold, or with several runs for each run.

    run: a run, its name or its folder; or several, as a list or as the table that `kit.compare` gives.

    Example: kit.plots.curves(kit.compare())
    """
    runs = runs_at(run, current_host())
    begun = [one for one in runs if not one.history.empty]
    if not begun:
        return report.say("The curves begin when the first epoch is complete.")
    return _curves_of_runs(begun) if len(runs) > 1 else _curves_of_folds(begun[0])


def _curves_of_folds(run: Run) -> None:
    """After the loss and the score, each figure of `fold.log` has its own axes."""
    history, folds = run.history, run.config.folds
    titles = {"score": f"validation {run.status.get('metric') or 'score'}"} if folds else {}
    titles |= {name: name for name in history if name not in HISTORY}
    lines = len(titles) // 2 + 1
    losses, *others = plt.subplots(lines, 2, figsize=(11, 3.5 * lines), layout="constrained")[1].flat
    for number, (fold, rows) in enumerate(history.groupby("fold")):
        epochs, colour = np.arange(len(rows)) + 1, f"C{number}"
        losses.plot(epochs, rows["train_loss"], ".--", color=colour, label="" if number else "training")
        if folds:
            losses.plot(epochs, rows["val_loss"], "o-", color=colour, label="" if number else "validation")
        for name, axes in zip(titles, others, strict=False):
            alone = "validation" if name == "score" else "logged"
            axes.plot(epochs, rows[name], "o-", color=colour, label=f"fold {fold}" if folds > 1 else alone)
    for axes, title in zip((losses, *others), ("loss", *titles.values()), strict=False):
        _by_epoch(axes, title)
        axes.legend()
    for axes in others[len(titles) :]:
        axes.remove()


def _curves_of_runs(runs: list[Run]) -> None:
    """Each run's mean over its folds. Each metric has its own axes."""
    scores = [f"validation {run.status.get('metric') or 'score'}" for run in runs]
    titles = ["training loss", "validation loss", *dict.fromkeys(scores)]
    figure, row = plt.subplots(1, len(titles), figsize=(1.5 + 3.3 * len(titles), 3.5), layout="constrained")
    panels, named = dict(zip(titles, row, strict=True)), []
    for number, (run, metric) in enumerate(zip(runs, scores, strict=True)):
        history = run.history
        means = history.groupby(history.groupby("fold").cumcount() + 1)[["train_loss", "val_loss", "score"]].mean()
        style: dict[str, Any] = {"color": f"C{number}"} if number < MAX_NAMED else {"color": "0.8", "zorder": 1}
        for title, column in zip((*titles[:2], metric), means, strict=True):
            (line,) = panels[title].plot(means.index, means[column], ".-", **style)
        if number <= MAX_NAMED:  # matplotlib hides a label that begins with an underscore
            named.append((line, f" {_short(run.name)}" if number < MAX_NAMED else f" {len(runs) - MAX_NAMED} more"))
    for title, axes in panels.items():
        _by_epoch(axes, title)
    figure.legend(*zip(*named, strict=True), loc="outside right upper")


def _by_epoch(axes: Any, title: str) -> None:
    axes.set(title=title, xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)


@_figure(after_training=True)
def confusion(run: Run | Location) -> None:
    """Which classes are taken for which, with a score for each class, once the run is finished.

    Labels and masks get a score each, and numbers are drawn against their true values.

    run: what `kit.train` returned, or a run's name or folder.

    Example: kit.plots.confusion(run)
    """
    run = chosen_run(run, current_host())
    oof = _validated(run, "scores of the classes")
    if oof is None:
        return None
    kind, answers = run.schema.kind, oof.iloc[:, 2:].drop(columns="loss")
    if kind.masks:
        scores = answers.drop(columns=answers.filter(regex="^pixels_")).astype(float).mean()
        return _score_bars(scores, "mean over the validation images")
    # Each column of the truth, such as `target` or `target_age`, beside its prediction.
    partners = {column: column.replace("target", "prediction", 1) for column in answers.filter(regex="^target")}
    pairs = {column: answers[[column, said]].dropna() for column, said in partners.items() if said in answers}
    if not pairs:
        return report.say("This run's task gives answers of its own kind. They are in run.oof.")
    if kind.labels:
        return _score_bars(_label_scores(answers, run.schema), "F1")
    shown = list(pairs.items())[:MAX_TARGETS]
    grid = plt.subplots(len(shown), squeeze=False, figsize=(7.5, 5.5 * len(shown)), layout="constrained")[1]
    for axes, (column, pair) in zip(grid.flat, shown, strict=True):
        true, said = pair.iloc[:, 0], pair.iloc[:, 1]
        axes.set_title(column.partition("_")[2], loc="left")
        if kind.numbers:
            axes.scatter(true, said, s=8, alpha=0.5)
            axes.axline((true.mean(), true.mean()), slope=1, color="0.5")
            axes.set(xlabel="true", ylabel="predicted")
        else:
            true, said = (names.astype(str).map(whole) for names in (true, said))  # beside a blank, 3 is read as 3.0
            _confusion_matrix(axes, true, said, run.schema.classes)
    return None


def _confusion_matrix(axes: Any, true: pd.Series, said: pd.Series, order: list[str]) -> None:
    """Of many classes, those with the most mistakes."""
    present = {*true, *said}
    classes = [name for name in order if name in present] + sorted(present - set(order))
    scores = pd.Series(metrics.f1_score(true, said, labels=classes, average=None, zero_division=0), classes)
    wrong = true[true != said].value_counts().reindex(classes, fill_value=0)
    worst = wrong.nlargest(MAX_CONFUSED).index
    shown = [name for name in classes if name in worst]
    counts = metrics.confusion_matrix(true, said, labels=shown)
    shares = counts / true.value_counts().reindex(shown, fill_value=1).to_numpy()[:, None]
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column + 0.5, row + 0.5, count or "", ha="center", va="center", color=colour, fontsize=9)
    centres = np.arange(len(shown)) + 0.5
    axes.set_xticks(centres, [_short(name) for name in shown], rotation=45, ha="right")
    axes.set_yticks(centres, [f"{_short(name)}, F1 {scores[name]:.2f}" for name in shown])
    axes.set(xlabel="predicted", ylabel="true")
    axes.invert_yaxis()
    if len(shown) < len(classes):
        axes.set_title(f"The {len(shown)} of {len(classes):,} classes with the most mistakes", loc="right")


def _label_scores(answers: pd.DataFrame, schema: Schema) -> pd.Series:
    """The F1 of each label that occurs, over the rows in which it is known."""
    encoder = MultiLabelBinarizer(classes=schema.classes, sparse_output=True)
    true, said = (
        encoder.fit_transform(_labels_in(cell, schema) for cell in answers[column]).tocsc()
        for column in ("target", "prediction")
    )
    for column, name in enumerate(schema.classes):
        if f"true_{name}" in answers:  # there only if some labels are missing or soft
            cells = slice(*said.indptr[column : column + 2])
            said.data[cells] *= answers[f"true_{name}"].notna().to_numpy()[said.indices[cells]]
    said.eliminate_zeros()
    scores = metrics.f1_score(true, said, average=None, zero_division=np.nan)
    return pd.Series(scores, schema.classes).dropna()


def _labels_in(cell: Any, schema: Schema) -> set[str]:
    return set(str(cell).split(schema.separator or "|")) - {""}


def _score_bars(scores: pd.Series, label: str) -> None:
    if len(scores) > MAX_BARS:
        label += f" (the lowest of {len(scores):,})"
        scores = scores.nsmallest(MAX_BARS)
    _bars(scores, "{:.2f}", xlabel=label, xlim=(0, 1.08))


def _validated(run: Run, what: str) -> pd.DataFrame | None:
    """The out-of-fold table, or a line that says why there is none."""
    if not run.config.folds:
        report.say("This run trained on all rows, so it has no validation images to show.")
        return None
    # A paused session has no time left to read the images.
    oof = read_oof(run) if run.state == "finished" else None
    if oof is None:
        report.say(f"The {what} are shown when the run is finished.")
    return oof


@_figure(after_training=True)
def mistakes(run: Run, count: int = 2 * COLUMNS) -> None:
    """The validation images with the highest loss, once the run is finished.

    run: what `kit.train` returned, or a run's name or folder.
    count: how many images.

    Example: kit.plots.mistakes(run, count=18)
    """
    run = chosen_run(run, current_host())
    oof = _validated(run, "worst mistakes")
    if oof is None:
        return None
    if current_host().unattended and len(oof) > MAX_REREAD:
        return report.say("The worst mistakes are the rows of run.oof with the highest loss.")
    needed = any(name.partition(".")[2] in READING_HOOKS for name in definitions(run.recipe))
    if needed and not has_run(run.recipe):  # it may be a stranger's code
        return report.say(
            "This run's images are read by its recipe, and a plot never runs a saved one. Run that recipe's cell "
            "first, or look at the rows of run.oof with the highest loss."
        )
    data = open_experiment(changed(run.config, recipe=run.folder / "recipe.py" if needed else None), run.host).data
    worst = oof.nlargest(checks.whole("count", count, 1), "loss")
    ids, all_ids = oof.iloc[:, 0], data.ids.reset_index(drop=True).drop(run.read("cache-used").get("skipped", []))
    rows = all_ids[all_ids.isin(worst.iloc[:, 0])]
    cells = _grid(-(-len(worst) // COLUMNS), COLUMNS, height=2.6).ravel()
    images = stream(data, 256, slices=run.config.slices)
    levels = _levels(images, rows.index.to_numpy())
    for axes, (position, entry) in zip(cells, worst.iterrows(), strict=False):
        name = ids[position]
        row = int(rows.index[rows == name][(ids.loc[:position] == name).sum() - 1])  # a product has several images
        pixels, masks = images.example(row)
        _show(axes, pixels, levels)
        if masks is not None:
            _outline(axes, masks)
        axes.set_title(_verdict(entry.iloc[2:], data.schema), fontsize=9)
        axes.set_xlabel(name if len(name) <= 26 else f"...{name[-23:]}", fontsize=7)
    for axes in cells[len(worst) :]:
        axes.set_visible(False)


def _verdict(entry: pd.Series, schema: Schema) -> str:
    """A row of oof.csv, without its id and fold, in words."""
    lines: dict[str, Any] = {"is": entry.filter(regex="^target"), "said": entry.filter(regex="^prediction")}
    if schema.kind.masks:
        lines = {name: [round(score, 2)] for name, score in entry.drop("loss").astype(float).nsmallest(3).items()}
    elif schema.kind.labels:
        true, said = (_labels_in(cell.iloc[0], schema) for cell in lines.values())
        unknown = {name.removeprefix("true_") for name in entry.index[entry.isna()]}
        lines = {"missed": sorted(true - said), "added": sorted(said - true - unknown)}
    words = {key: [f"{v:.4g}" if isinstance(v, float) else str(v) for v in values] for key, values in lines.items()}
    return "\n".join(_short(f"{key} {', '.join(values) or 'nothing'}") for key, values in words.items())


def _label(data: ImageTable, row: int) -> str:
    if data.targets is None:
        return str(data.ids.iloc[row])
    target, classes = plain(data, np.array([row]))[:][0], data.schema.classes
    if data.schema.kind.numbers:
        return ", ".join(f"{value:.4g}" for value in target)
    return classes[target] if target.ndim == 0 else ", ".join(np.array(classes)[target >= 0.5]) or "no label"


def _short(text: str, width: int = 24) -> str:
    return textwrap.fill(text, width, max_lines=2, placeholder="...")


def duplicates(config: Config, count: int = COLUMNS, similarity: float = 0.95) -> list[list[str]]:
    """The training images that look most alike, in pairs. Returns the ids of each set of look-alikes, for `group`.

    config: the settings. Images are compared by the features of `model`, as `kit.embed` gives them.
    count: how many pairs are shown. Those in different folds, or with different labels, are marked in red.
    similarity: from 0 to 1. Images that are at least this alike are returned together.

    Example: config.group = kit.plots.duplicates(config)
    """
    count, similarity = checks.whole("count", count, 1), checks.number("similarity", similarity, 1e-9, 1)
    experiment = open_experiment(config, current_host())
    data, folds, features = experiment.data, experiment.folds, features_of(experiment)
    pairs, sets = most_alike(features, count, similarity)
    pairs = [pair for pair in pairs if np.isfinite(features[list(pair[1:])]).all()]  # a skipped image has NaN
    groups = [data.ids.iloc[rows].unique().tolist() for rows in sets]
    groups = [ids for ids in groups if len(ids) > 1]  # the images of one id share a fold anyway
    split = sum(len(set(folds[rows])) > 1 for rows in sets)
    report.say(f"Sets of images that are at least {similarity:g} alike: {len(groups):,}. Across folds: {split:,}.")
    if isinstance(config.group, str):  # the result is going to take that column's place
        report.say(f"The sets of rows with the same {config.group} are returned too, so that they stay in one fold.")
        groups += [ids for ids in data.ids.groupby(data.groups).agg(list) if len(ids) > 1]
    if not pairs:
        return groups
    images = Cache(experiment.surveyed)
    with _figure():
        levels = _levels(images, np.array([pair[1] for pair in pairs]))
        for column, (value, *rows) in zip(_grid(2, len(pairs), height=2.3).T, pairs, strict=True):
            marks = ["different folds"] if folds[rows[0]] != folds[rows[1]] else []
            if data.targets is not None and _label(data, rows[0]) != _label(data, rows[1]):
                marks.append("different labels")
            column[0].set_title(
                "\n".join([f"{value:.3f} alike", *marks]), fontsize=9, color="red" if marks else "black"
            )
            for axes, row in zip(column, rows, strict=True):
                _show(axes, images.example(row).pixels, levels)
                axes.set_xlabel(f"{_short(str(data.ids.iloc[row]))}\n{_short(_label(data, row))}", fontsize=8)
    return groups


def _spread(length: int, count: int) -> np.ndarray:
    """Rows from all over the table, which is often sorted by class."""
    return np.unique(np.linspace(0, length - 1, count).round().astype(np.int64))


def _readable(images: Cache, rows: np.ndarray) -> np.ndarray:
    """Whether an unreadable image stops the notebook is for training to say, which keeps its cache."""
    kept = []
    for row in rows.tolist():
        try:
            images.example(row)
            kept.append(row)
        except Unreadable as error:
            report.warn(f"{cause(error)} It is left out of this plot.")
    return np.array(kept, np.int64)


def _grid(rows: int, columns: int, height: float) -> np.ndarray:
    size, bare = (1.8 * columns, height * rows), {"xticks": (), "yticks": ()}
    return plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained", subplot_kw=bare)[1]


def _levels(images: Cache, rows: np.ndarray) -> ChannelStats | None:
    return None if images.form.photographic else images.levels_of(rows)


def _show(axes: Any, pixels: np.ndarray, levels: ChannelStats | None) -> None:
    """Grey or colour as it is, other channels side by side, and of a stack some slices side by side."""
    pixels = np.atleast_3d(pixels) if levels is None else levels.to_bytes(pixels)
    if pixels.ndim == 4:
        tiles = with_depth(pixels, min(len(pixels), MAX_SLICES))
        tiles = tiles if tiles.shape[3] == 3 else tiles.mean(axis=3, keepdims=True)
    else:
        tiles = pixels[None] if pixels.shape[2] == 3 else np.moveaxis(pixels, 2, 0)[..., None]
    across = math.ceil(math.sqrt(len(tiles)))
    tiles = np.concatenate([tiles, np.full_like(tiles, 255)[: -len(tiles) % across]])
    sheet = np.vstack([np.hstack(line) for line in tiles.reshape(-1, across, *tiles.shape[1:])])
    axes.imshow(sheet, cmap="gray", vmin=0, vmax=255)


def _outline(axes: Any, masks: np.ndarray) -> None:
    for number, mask in enumerate(masks):
        if mask.min() != mask.max():
            axes.contour(mask, levels=[0.5], colors=f"C{(number + 9) % 10}", linewidths=1.5)
