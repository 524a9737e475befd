"""A probe: a linear head for each fold, on the features of a frozen backbone."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kitlib.base.checks import pair
from kitlib.base.errors import UserError
from kitlib.config import changed
from kitlib.loading.loader import Batch
from kitlib.loading.prepare import Cache
from kitlib.models.backbones import WithMeta
from kitlib.models.weights import Weights, load_start
from kitlib.runs.source import definitions
from kitlib.session.clock import Clock
from kitlib.session.devices import Device
from kitlib.tasks.classification import YesOrNo
from kitlib.tasks.task import Task
from kitlib.training.experiment import Experiment
from kitlib.training.features import Embedder, encoder_of, last_layer, require_memory, seeded
from kitlib.training.stored import StoredRun

INNER_FOLDS = 3  # of a fold's training rows; they choose the head's regularisation
PENALTIES = 10 ** np.arange(-3, 2.1, 0.5)  # for each row, on features of variance 1
WITHOUT = "Leave `probe` out."


class Probe:
    """Fits a run's folds. Those that start from the same weights share one model, and one pass of its backbone."""

    def __init__(self, experiment: Experiment, run: StoredRun) -> None:
        self.experiment, self.run = experiment, run
        self._start: Path | None = None
        self._model: nn.Module | None = None
        self._features: Tensor | None = None
        task = experiment.task(experiment.chosen_folds[0])
        if task.schema.kind.masks:
            raise UserError(f"probe=True gives one answer for each image, and this task has masks.\n{WITHOUT}")
        if "predictions" in task.own_hooks or task.outputs != task.width:
            raise UserError(f"probe=True cannot fit the outputs or predictions of {type(task).__name__}.\n{WITHOUT}")

    def model(self, fold: int) -> nn.Module:
        experiment, start = self.experiment, self.run.start_weights(fold)
        if self._model is None or start != self._start:
            config = changed(experiment.config, pretrained=False) if start else experiment.config
            with seeded(config.seed):
                model = experiment.recipe.build_model(config, experiment.task(fold)).eval()
            if start:
                load_start(model, start)
            self._start, self._model, self._features = start, model, None
        return self._model

    def fit(self, fold: int, cache: Cache, device: Device, clock: Clock) -> tuple[Weights, np.ndarray]:
        """The fold's whole model, and its validation's losses and records."""
        experiment, model, task = self.experiment, self.model(fold), self.experiment.task(fold)
        if self._features is None:
            encoder = encoder_of(model)
            _require_linear(experiment, model, encoder)
            embedder = Embedder(experiment, cache, device, self.run.levels(fold))
            self._features = torch.from_numpy(embedder.features(encoder, clock, _own_code(experiment)))
        clock.require("head")

        blocks, meta = [self._features], task.meta(experiment.data.table)
        if meta is not None:
            model = _with_plain_meta(model, task, experiment.config.seed)
            blocks.append(model.meta(torch.tensor(meta)))
        train_rows, validation_rows = experiment.rows(fold)
        weight, bias = fit_head(task, blocks, experiment.data.targets, train_rows, experiment.split.groups)
        head: Any = model.get_submodule(last_layer(model))
        head.weight.data, head.bias.data = weight.reshape(head.weight.shape).contiguous(), bias

        records = np.zeros((0, 1), np.float32)
        if len(validation_rows):
            outputs = torch.cat([block[validation_rows] for block in blocks], 1) @ weight.T + bias
            truth = torch.tensor(experiment.targets(validation_rows)[:])
            losses = task.validation_losses(outputs, truth)
            records = torch.cat([losses[:, None], task.record(outputs, truth)], 1).numpy()
        return {name: value.contiguous() for name, value in model.state_dict().items()}, records


def _own_code(experiment: Experiment) -> str:
    """The recipe and its `extra` settings, if it builds a model of its own."""
    usual, own = map(definitions, (experiment.recipe.defaults, experiment.recipe.text))
    return "" if own.get("build_model") in (None, usual["build_model"]) else repr((own, experiment.settings.extra))


def head_of(weights: Weights, like: nn.Module, task: Task) -> nn.Module:
    """What follows the encoder in a fold's `weights`, as a model of the features. `like` is any fold's whole model."""
    if isinstance(like, WithMeta):
        features = nn.Identity()
        vars(features)["num_features"] = like.encoder_width
        head: nn.Module = WithMeta(features, task.meta_features, task.outputs)
        head.load_state_dict({name: weights[name] for name in head.state_dict()})
        return head
    weight, bias = (weights[f"{last_layer(like)}.{part}"] for part in ("weight", "bias"))
    head = nn.Linear(weight.shape[1], len(weight))
    head.load_state_dict({"weight": weight.flatten(1), "bias": bias})
    return head


@torch.no_grad()
def _require_linear(experiment: Experiment, model: nn.Module, encoder: nn.Module) -> None:
    """Prediction calls the recipe's `forward`, so that must give just what the head makes of the features."""
    config = experiment.config
    if isinstance(model, WithMeta):
        return
    if not config.meta:
        shape = (1, *filter(None, [config.slices]), config.channels or 3, *pair(config.size))
        images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        outputs = experiment.recipe.forward(model, Batch(images, None, [""], None, np.zeros(1, int), torch.ones(1) > 0))
        head: Any = model.get_submodule(last_layer(model))
        features, weight = encoder(images).flatten(1), head.weight.flatten(1)
        fits = torch.is_tensor(outputs) and (outputs.numel(), features.shape[1]) == weight.shape
        if fits and torch.allclose(outputs.reshape(1, -1), features @ weight.T + head.bias, rtol=1e-3, atol=1e-4):
            return
    raise UserError(
        "probe=True fits the model's last layer, and the recipe's model or forward does not end with that.\n"
        "Let build_model return kit.backbone(config, task.outputs, meta=task.meta_features)."
    )


def _with_plain_meta(model: Any, task: Task, seed: int) -> WithMeta:
    """Its small network is not trained, so it only spreads the columns out, without losing any."""
    with seeded(seed):
        model = WithMeta(model.encoder, task.meta_features, task.outputs).requires_grad_(False)
        for layer in model.meta[::2]:
            nn.init.orthogonal_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def fit_head(
    task: Task, blocks: list[Tensor], targets: Any, rows: np.ndarray, groups: np.ndarray | None
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a ridge regression on these rows alone, scaled to give probabilities where there are any.

    Ridge has a closed form, and decides about as well as a logistic regression that takes hundreds of steps.
    """
    inputs = torch.cat([block[rows] for block in blocks], 1)
    centre, variances = inputs.mean(0), inputs.var(0, correction=0).split([block.shape[1] for block in blocks])
    # One spread for the image and one for the metadata. One for each feature would magnify those that never vary.
    spread = torch.cat([part.mean().sqrt().clamp(min=1e-6).expand(len(part)) for part in variances])
    inputs = inputs.sub_(centre).div_(spread)

    require_memory(len(rows), task.width)
    wanted = torch.tensor(task.ideal(targets[rows]))
    wanted = task.outputs_for(wanted) if task.schema.kind.numbers else wanted
    mean, known_share = wanted.nanmean(0).nan_to_num(), (~wanted.isnan()).float().mean(0).clamp(min=1e-9)
    wanted = (wanted - mean).nan_to_num() / known_share  # the known targets stand in for the others

    parts = _inner_folds(rows, groups)
    order = np.concatenate(parts)
    grams = [inputs[part].T @ inputs[part] for part in parts]
    moments = [inputs[part].T @ wanted[part] for part in parts]
    gram, moment = sum(grams), sum(moments)

    def held_out(at: int) -> Tensor:
        """What each inner fold gets from a fit on the others, under one of the penalties."""
        fits = (_ridge(gram - own, moment - moments[k], PENALTIES[at] * len(rows)) for k, own in enumerate(grams))
        return torch.cat([inputs[part] @ fit for part, fit in zip(parts, fits, strict=True)])

    @functools.cache
    def error(at: int) -> float:
        return float((held_out(at) - wanted[order]).square().mean().nan_to_num(torch.inf))

    # The error has one valley, so a walk downhill from the usual penalty spares most of the fits.
    best = int(np.abs(PENALTIES - 1).argmin())
    for step in -1, 1:
        while 0 <= best + step < len(PENALTIES) and error(best + step) < error(best):
            best += step
    scale, bias = torch.ones(1), mean
    if not task.schema.kind.numbers:
        scale, bias = _calibrate(task, held_out(best), mean, targets[rows[order]])
    weight = (_ridge(gram, moment, PENALTIES[best] * len(rows)) * scale).T / spread
    return weight, bias - weight @ centre


def _inner_folds(rows: np.ndarray, groups: np.ndarray | None) -> list[np.ndarray]:
    """Positions in `rows`. A group stays whole, or its look-alikes would vote for learning by heart."""
    random = np.random.default_rng(0)
    units = np.unique(rows if groups is None else groups[rows], return_inverse=True)[1]
    units = units if units.max() else np.arange(len(rows))  # a single group cannot be held out
    folds = random.permutation(units.max() + 1)[units] % INNER_FOLDS
    return [np.flatnonzero(folds == fold) for fold in np.unique(folds)]


def _ridge(gram: Any, moment: Any, penalty: float) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(gram + penalty * torch.eye(len(gram)))
    return torch.full_like(moment, torch.nan) if failed else torch.cholesky_solve(moment, factor)


def _calibrate(task: Task, held_out: Tensor, shares: Tensor, targets: Any) -> tuple[Tensor, Tensor]:
    """The scale and bias that turn held-out fits into the logits with the lowest loss, as the task defines that."""
    each = isinstance(task, YesOrNo)  # classes that exclude each other share one scale
    unit = (held_out.square().mean(0) if each else held_out.square().mean()[None]).sqrt().clamp(min=1e-6)
    usual = task.outputs_for(shares.clamp(1e-5, 1 - 1e-5)).float()
    drawn = task.sampling_weights(targets)
    counts = None if drawn is None else torch.tensor(drawn / drawn.mean()).float()
    truth = torch.tensor(targets)
    log_scale, shift = torch.zeros_like(unit, requires_grad=True), torch.zeros_like(usual, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_scale, shift], max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = held_out / unit * log_scale.exp() + usual + shift
        # A slight pull, without which classes that are told apart perfectly would get infinite logits.
        pull = (log_scale.square().sum() + shift.square().sum() / 10) / len(truth)
        value = task.step_loss(logits, truth, counts) * len(unit) + pull
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return log_scale.detach().exp() / unit, usual + shift.detach()
