"""Where a metric's decisions are best drawn. `tuner_for` says which of these a task and its metric need.

A tuner moves the predictions so that the task's usual decision, at one half or by rounding, becomes the tuned one. So
scores and submissions, a recipe's too, need to know nothing of it.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from kitlib.metric_names import F_BETA, Name, parse
from kitlib.tasks import metrics
from kitlib.tasks.classification import Binary, Heads, Multiclass, YesOrNo, grades_of
from kitlib.tasks.regression import Regression
from kitlib.tasks.segmentation import TINY, Segmentation
from kitlib.tasks.task import Task

Tuning = dict[str, Any]  # as JSON
FEW_POSITIVES = 10  # a label with fewer takes the threshold that suits all labels together
GRID = np.array(sorted(np.arange(1, 20) / 20, key=lambda value: abs(value - 0.5)))  # of equals, the nearest to 0.5 wins
AREA_QUANTILES = np.linspace(0, 0.95, 20)


class Tuner(Protocol):
    def fit(self, predictions: np.ndarray, targets: np.ndarray) -> Tuning: ...

    def apply(self, predictions: np.ndarray, tuning: Tuning) -> np.ndarray: ...


def tuner_for(task: Task) -> Tuner | None:
    """What a blend tunes for the task's built-in metric."""
    metric = parse(task.fitted["metric"])
    if isinstance(task, Segmentation):
        return MaskCuts("global_dice" if task.pools_pixels else task.metric_name)
    if isinstance(task, Heads):
        heads = {column: (task.head_spans[column], tuner_for(head)) for column, head in task.heads.items()}
        return EachHead(heads) if any(tuner for _, tuner in heads.values()) else None
    if isinstance(task, YesOrNo) and metric.family in (F_BETA, "kappa"):
        return Thresholds(metric, two_sided=isinstance(task, Binary))
    if isinstance(task, Multiclass) and metric.family == F_BETA:
        return ClassThresholds(metric) if metric.average in (None, "macro") else None  # the others are the accuracy
    if isinstance(task, Multiclass) and metric.family == "kappa":
        return Grades(grades_of(task.schema)) if 1 < task.width <= metrics.MOST_GRADES else None
    if isinstance(task, Regression) and metric.family == "kappa":
        ends = zip(task.fitted["low"], task.fitted["high"], strict=True)
        grades = task.fitted.get("grades") or [range(round(low), round(high) + 1) for low, high in ends]
        if all(1 < len(own) <= metrics.MOST_GRADES for own in grades):
            return CutPoints([np.array(own) for own in grades])
    return None


class Thresholds(NamedTuple):
    """For yes or no: one for each label where the metric is their mean, and else one for all."""

    metric: Name
    two_sided: bool = False  # whether "no" is a class too, which an averaged F score counts

    def fit(self, predictions: np.ndarray, targets: np.ndarray) -> Tuning:
        targets = targets.reshape(predictions.shape)
        known, true = ~np.isnan(targets), targets >= 0.5
        if self.metric.average == "samples" and predictions.shape[1] > 1:
            scores = [self._by_row((predictions > value) & known, true) for value in GRID]
            return {"thresholds": [float(GRID[np.argmax(scores)])] * predictions.shape[1]}
        thresholds = np.full(predictions.shape[1], self._best(predictions[known], true[known]))
        if self.metric.average != "micro" and len(thresholds) > 1:
            for at in np.flatnonzero(true.sum(axis=0) >= FEW_POSITIVES):
                thresholds[at] = self._best(predictions[known[:, at], at], true[known[:, at], at])
        return {"thresholds": thresholds.tolist()}

    def apply(self, predictions: np.ndarray, tuning: Tuning) -> np.ndarray:
        """A shift of the log odds."""
        thresholds = np.array(tuning["thresholds"], np.float32)
        yes, no = predictions * (1 - thresholds), (1 - predictions) * thresholds
        return yes / (yes + no)

    def _f(self, hits: Any, said: Any, true: Any) -> np.ndarray:
        weight = self.metric.beta**2
        return (1 + weight) * hits / np.maximum(weight * true + said, 1e-9)

    def _by_row(self, said: np.ndarray, true: np.ndarray) -> float:
        return float(self._f((said & true).sum(axis=1), said.sum(axis=1), true.sum(axis=1)).mean())

    def _best(self, chances: np.ndarray, true: np.ndarray) -> float:
        """Midway between the two predictions that the best cut parts."""
        from sklearn.metrics import roc_curve

        if true.all() or not true.any():
            return 0.5
        false_rate, true_rate, least = (part[1:] for part in roc_curve(true, chances, drop_intermediate=False))
        positives, negatives = true.sum(), (~true).sum()
        hits, alarms = true_rate * positives, false_rate * negatives
        said, misses = hits + alarms, positives - hits
        if self.metric.family == "kappa":
            scores = 1 - len(true) * (alarms + misses) / (said * negatives + (len(true) - said) * positives)
        elif self.metric.average and self.two_sided:
            scores = self._two_sided(hits, said, positives, negatives)
        else:
            scores = self._f(hits, said, positives)
        best = int(np.argmax(scores))
        return float(np.clip((least[best] + np.append(least, 0)[best + 1]) / 2, 1e-6, 1 - 1e-6))

    def _two_sided(self, hits: np.ndarray, said: np.ndarray, positives: int, negatives: int) -> np.ndarray:
        refusals = negatives - (said - hits)
        if self.metric.average != "macro":  # then it is the accuracy
            return hits + refusals
        return self._f(hits, said, positives) + self._f(refusals, positives + negatives - said, negatives)


class ClassThresholds(NamedTuple):
    """For one class of several: the one that is furthest over its threshold wins.

    The thresholds are one power of the classes' shares, as a free one for each would learn the rows by heart.
    """

    metric: Name

    def fit(self, predictions: np.ndarray, targets: np.ndarray) -> Tuning:
        labels = targets if targets.ndim == 1 else targets.argmax(axis=1)
        counts = np.bincount(labels, minlength=predictions.shape[1]) + 1
        choices = [counts**power / (counts**power).sum() for power in (0.0, 0.25, -0.25, 0.5, -0.5, 0.75, 1.0)]
        scores = [metrics.f_beta(self.metric, labels, (predictions / choice).argmax(axis=1)) for choice in choices]
        return {"thresholds": choices[int(np.argmax(scores))].tolist()}

    def apply(self, predictions: np.ndarray, tuning: Tuning) -> np.ndarray:
        moved = predictions / np.array(tuning["thresholds"], np.float32)
        return moved / moved.sum(axis=1, keepdims=True)


class CutPoints(NamedTuple):
    """For quadratic kappa of values: where each grade ends."""

    grades: list[np.ndarray]  # of each column, from low to high

    def fit(self, predictions: np.ndarray, targets: np.ndarray) -> Tuning:
        return {"cuts": list(map(_cuts, predictions.T, targets.reshape(predictions.shape).T, self.grades))}

    def apply(self, predictions: np.ndarray, tuning: Tuning) -> np.ndarray:
        """Each cut point moves to midway between its two grades, where the nearest grade changes."""
        moved = []
        for values, cuts, grades in zip(predictions.T, tuning["cuts"], self.grades, strict=True):
            stops = [cuts[0] - 0.5, *cuts, cuts[-1] + 0.5]
            moved.append(np.interp(values, stops, [grades[0], *_midway(grades), grades[-1]]))
        return np.column_stack(moved).astype(np.float32)


class Grades(NamedTuple):
    """For quadratic kappa of classes: cut points on the expected grade."""

    grades: np.ndarray  # the value of each class

    def fit(self, predictions: np.ndarray, targets: np.ndarray) -> Tuning:
        classes = targets if targets.ndim == 1 else targets.argmax(axis=1)
        return CutPoints([np.sort(self.grades)]).fit(predictions @ self.grades[:, None], self.grades[classes])

    def apply(self, predictions: np.ndarray, tuning: Tuning) -> np.ndarray:
        """The two nearest grades share all the probability."""
        rising = np.sort(self.grades)
        moved = CutPoints([rising]).apply(predictions @ self.grades[:, None], tuning)
        rank = np.interp(moved, rising, np.arange(len(rising)))
        return (1 - np.abs(rank - rising.searchsorted(self.grades))).clip(min=0).astype(np.float32)


def _midway(grades: np.ndarray) -> np.ndarray:
    return (grades[:-1] + grades[1:]) / 2


def _cuts(values: np.ndarray, truth: np.ndarray, grades: np.ndarray) -> list[float]:
    """Kappa is a staircase in the cuts, and its best step is noise, so the steps are blurred."""
    from scipy.optimize import minimize
    from scipy.special import expit

    values, truth = values[~np.isnan(truth)].astype(np.float64), truth[~np.isnan(truth)].astype(np.float64)
    if len(values) < 2 or not values.std() or not truth.std():
        return _midway(grades).tolist()
    truth, grades = truth - grades[0], grades - grades[0]
    standard, blur = (values - values.mean()) / values.std(), 0.5 * len(values) ** -0.2
    # Kappa is highest where the predictions spread as widely as the grades do.
    start = (_midway(grades) - truth.mean()) / truth.std()

    def disagreement(cuts: np.ndarray) -> float:
        """1 - kappa, and a pull towards the start that fades as the rows grow."""
        over = expit((standard[:, None] - np.sort(cuts)) / blur)  # the chance of being above each cut
        said, squared = over @ np.diff(grades), np.mean(over @ np.diff(grades**2)) + np.mean(truth**2)
        ratio = (squared - 2 * np.mean(said * truth)) / (squared - 2 * said.mean() * truth.mean())
        return ratio + 2 * np.sum((cuts - start) ** 2) / len(values)

    cuts = np.sort(minimize(disagreement, start, method="L-BFGS-B").x)
    cuts += 1e-4 * np.arange(len(cuts))  # no two are equal
    return (values.mean() + values.std() * cuts).tolist()


class EachHead(NamedTuple):
    heads: dict[str, tuple[slice, Tuner | None]]  # its columns, and its tuner

    def fit(self, predictions: np.ndarray, targets: np.ndarray) -> Tuning:
        known = targets >= 0
        return {
            name: tuner.fit(predictions[known[:, at], span], targets[known[:, at], at])
            for at, (name, (span, tuner)) in enumerate(self.heads.items())
            if tuner and known[:, at].any()
        }

    def apply(self, predictions: np.ndarray, tuning: Tuning) -> np.ndarray:
        moved = predictions.copy()
        for name, (span, tuner) in self.heads.items():
            if tuner and name in tuning:
                moved[:, span] = tuner.apply(predictions[:, span], tuning[name])
        return moved


class MaskCuts(NamedTuple):
    """For each class a threshold, and the share of the image below which a mask is left empty."""

    metric: str

    def fit(self, predictions: np.ndarray, targets: np.ndarray) -> Tuning:
        """A plane of `targets` beyond those of the classes marks pixels that are not labelled."""
        classes = predictions.shape[1]
        labelled = targets[:, classes] == 0 if targets.shape[1] > classes else np.ones_like(targets[:, 0], bool)
        best = [self._best(predictions[:, at], targets[:, at] > 0, labelled) for at in range(classes)]
        return {"thresholds": [pair[0] for pair in best], "least_areas": [pair[1] for pair in best]}

    def apply(self, predictions: np.ndarray, tuning: Tuning) -> np.ndarray:
        thresholds = np.array(tuning["thresholds"], np.float32)[:, None, None]
        large = (predictions > thresholds).mean(axis=(2, 3)) >= np.array(tuning["least_areas"])
        return (predictions - thresholds + 0.5).clip(0, 1) * large[..., None, None]

    def _best(self, chances: np.ndarray, true: np.ndarray, labelled: np.ndarray) -> tuple[float, float]:
        scores, wanted = {}, (true & labelled).sum(axis=(1, 2))[:, None]
        for threshold in GRID.tolist():
            said = chances > threshold
            shares = said.mean(axis=(1, 2))
            said &= labelled
            hits, areas = (np.count_nonzero(mask, axis=(1, 2))[:, None] for mask in (said & true, said))
            least = np.append(0, np.quantile(shares[shares > 0], AREA_QUANTILES) if shares.any() else [])
            kept = shares[:, None] >= least
            for area, score in zip(least.tolist(), self._score(hits * kept, areas * kept + wanted), strict=True):
                scores[threshold, area] = score
        return max(scores, key=lambda pair: scores[pair])

    def _score(self, common: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """From each image's common pixels, and those of both its masks added."""
        if self.metric == "global_dice":
            common, pixels = common.sum(axis=0, keepdims=True), pixels.sum(axis=0, keepdims=True)
        dice = (2 * common + TINY) / (pixels + TINY)
        return (dice / (2 - dice) if self.metric == "iou" else dice).mean(axis=0)
