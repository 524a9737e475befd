"""Where a metric's decisions are best drawn: thresholds, cut points between grades, and the least area of a mask.

Tuning moves the predictions so that the task's usual decision, at one half or by rounding, becomes the tuned one. So
scores and submissions, a recipe's too, need to know nothing of it.
"""

from typing import Any

import numpy as np

from kitlib.metric_names import F_BETA, parse
from kitlib.tasks import metrics
from kitlib.tasks.classification import Multiclass, grades_of
from kitlib.tasks.segmentation import TINY
from kitlib.tasks.task import Task

Tuning = dict[str, Any]  # as JSON
FEW_POSITIVES = 10  # a label with fewer takes the threshold that suits all labels together
GRID = sorted((step / 20 for step in range(1, 20)), key=lambda value: abs(value - 0.5))  # of equals, the first wins


def tuner_for(task: Task) -> "Tuner | None":
    """None where the task's built-in metric makes no decisions, or has too many grades."""
    family = parse(task.fitted["metric"]).family
    if family == "kappa" and not task.heads and any(not 1 < len(own) <= metrics.MOST_GRADES for own in _grades(task)):
        return None
    return Tuner(task) if task.schema.kind.masks or family in (F_BETA, "kappa") else None


class Tuner:
    def __init__(self, task: Any) -> None:
        self.task, self.metric = task, parse(task.fitted["metric"])

    def fit(self, predictions: np.ndarray, targets: np.ndarray) -> Tuning:
        task, tuning = self.task, {}
        if task.heads:
            for (name, span), column in zip(task.head_spans.items(), targets.T, strict=True):
                tuner, known = tuner_for(task.heads[name]), column >= 0
                if tuner and known.any():
                    tuning[name] = tuner.fit(predictions[known, span], column[known])
            return tuning
        if task.schema.kind.masks:
            truth = task.ideal(targets)
            best = [_mask_cut(task.metric_name, predictions[:, at], truth[:, at]) for at in range(task.width)]
            return {"thresholds": [pair[0] for pair in best], "least_areas": [pair[1] for pair in best]}
        if task.schema.kind.numbers:
            return {"cuts": list(map(_cuts, predictions.T, targets.T, _grades(task)))}
        if isinstance(task, Multiclass) and self.metric.family == "kappa":  # on the expected grade
            values = grades_of(task.schema)
            return {"cuts": [_cuts(predictions @ values, values[task.ideal(targets).argmax(1)], np.sort(values))]}
        return {"thresholds": self._thresholds(predictions, targets).tolist()}

    def _thresholds(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        from sklearn.metrics import precision_recall_curve

        task, truth = self.task, self.task.ideal(targets)
        if isinstance(task, Multiclass):  # one power of the classes' shares: a free one for each would learn by heart
            counts = truth.sum(axis=0) + 1
            choices = [counts**power / (counts**power).sum() for power in (0.0, 0.25, -0.25, 0.5, -0.5, 0.75, 1.0)]
        else:  # one for all labels; those of a rare one lie among the highest predictions
            highest = np.quantile(predictions, 1 - np.geomspace(0.001, 0.9, 40)).clip(1e-6, 1 - 1e-6)
            choices = [np.full(task.width, value) for value in (*GRID, *highest)]
        moved = (self.apply(predictions, {"thresholds": choice}).astype(np.float64) for choice in choices)
        best = choices[np.nan_to_num([task.score(task.records_of(own), targets) for own in moved]).argmax()]
        if task.schema.kind.labels and self.metric.average in (None, "macro"):  # the mean over labels: each has its own
            for at in np.flatnonzero((truth >= 0.5).sum(axis=0) >= FEW_POSITIVES):
                known, weight = ~np.isnan(truth[:, at]), self.metric.beta**2
                precision, recall, least = precision_recall_curve(truth[known, at] >= 0.5, predictions[known, at])
                cut = np.argmax((precision * recall / (weight * precision + recall).clip(1e-9))[:-1])
                best[at] = np.clip((least[cut] + (least[cut - 1] if cut else 0)) / 2, 1e-6, 1 - 1e-6)
        return best

    def apply(self, predictions: np.ndarray, tuning: Tuning) -> np.ndarray:
        task = self.task
        if task.heads:
            moved = predictions.copy()
            for name, own in tuning.items():
                moved[:, task.head_spans[name]] = Tuner(task.heads[name]).apply(moved[:, task.head_spans[name]], own)
            return moved
        if task.schema.kind.numbers:
            return np.column_stack(list(map(_regraded, predictions.T, tuning["cuts"], _grades(task))))
        if "cuts" in tuning:  # of classes: the two nearest grades share all the probability
            values, (rising,) = grades_of(task.schema), _grades(task)
            rank = np.interp(_regraded(predictions @ values, tuning["cuts"][0], rising), rising, np.arange(len(rising)))
            return (1 - np.abs(rank[:, None] - rising.searchsorted(values))).clip(min=0).astype(np.float32)
        thresholds = np.array(tuning["thresholds"], np.float32)
        if task.schema.kind.masks:
            large = (predictions > thresholds[:, None, None]).mean(axis=(2, 3)) >= np.array(tuning["least_areas"])
            return (predictions - thresholds[:, None, None] + 0.5).clip(0, 1) * large[..., None, None]
        if isinstance(task, Multiclass):  # the class that is furthest over its threshold wins
            return predictions / thresholds / (predictions / thresholds).sum(axis=1, keepdims=True)
        yes, no = predictions * (1 - thresholds), (1 - predictions) * thresholds  # a shift of the log odds
        return yes / (yes + no)


def _grades(task: Task) -> list[np.ndarray]:
    """Of each column, from low to high."""
    if not task.schema.kind.numbers:
        return [np.sort(grades_of(task.schema))]
    ends = zip(task.fitted["low"], task.fitted["high"], strict=True)
    return list(map(np.array, task.fitted.get("grades") or [range(round(low), round(high) + 1) for low, high in ends]))


def _regraded(values: np.ndarray, cuts: list[float], grades: np.ndarray) -> np.ndarray:
    """Each cut point moves to midway between its two grades, where the nearest grade changes."""
    stops = [cuts[0] - 0.5, *cuts, cuts[-1] + 0.5]
    return np.interp(values, stops, [grades[0], *_midway(grades), grades[-1]]).astype(np.float32)


def _midway(grades: np.ndarray) -> np.ndarray:
    return (grades[:-1] + grades[1:]) / 2


def _cuts(values: np.ndarray, truth: np.ndarray, grades: np.ndarray) -> list[float]:
    """Kappa is a staircase in the cuts, and its best step is noise, so the steps are blurred."""
    from scipy.optimize import minimize

    values, truth = values[~np.isnan(truth)].astype(np.float64), truth[~np.isnan(truth)].astype(np.float64)
    if len(values) < 2 or not values.std() or not truth.std():
        return _midway(grades).tolist()
    truth, grades = truth - grades[0], grades - grades[0]
    standard, blur = (values - values.mean()) / values.std(), 0.5 * len(values) ** -0.2
    # Kappa is highest where the predictions spread as widely as the grades do.
    start = (_midway(grades) - truth.mean()) / truth.std()

    def disagreement(cuts: np.ndarray) -> float:
        """1 - kappa, and a pull towards the start that fades as the rows grow."""
        over = metrics.sigmoid((standard[:, None] - np.sort(cuts)) / blur)  # the chance of being above each cut
        said, squared = over @ np.diff(grades), np.mean(over @ np.diff(grades**2)) + np.mean(truth**2)
        ratio = (squared - 2 * np.mean(said * truth)) / (squared - 2 * said.mean() * truth.mean())
        return ratio + 2 * np.sum((cuts - start) ** 2) / len(values)

    cuts = np.sort(minimize(disagreement, start, method="L-BFGS-B").x)
    cuts += 1e-4 * np.arange(len(cuts))  # no two are equal
    return (values.mean() + values.std() * cuts).tolist()


def _mask_cut(metric: str, chances: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """One class's threshold, and the share of the image below which its mask is left empty."""
    scores, labelled, true = {}, ~np.isnan(truth), truth > 0
    for threshold in GRID:
        said = chances > threshold
        shares = said.mean(axis=(1, 2))
        hits, areas, wanted = (np.count_nonzero(mask, axis=(1, 2)) for mask in (said & true, said & labelled, true))
        for least in 0.0, *(np.quantile(shares[shares > 0], np.linspace(0, 0.95, 20)) if shares.any() else []):
            common, pixels = hits * (shares >= least), areas * (shares >= least) + wanted
            if metric == "global_dice":
                common, pixels = common.sum(), pixels.sum()
            dice = (2 * common + TINY) / (pixels + TINY)
            scores[threshold, float(least)] = np.mean(dice / (2 - dice) if metric == "iou" else dice)
    return max(scores, key=lambda pair: scores[pair])
