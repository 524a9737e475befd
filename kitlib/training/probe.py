"""A frozen backbone: the features of each image, a linear head on them, and the images whose features are alike."""

import collections
import contextlib
import copy
import functools
import hashlib
import heapq
import itertools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from kitlib.base import machine
from kitlib.base.checks import pair
from kitlib.base.errors import UserError
from kitlib.base.files import require_version
from kitlib.base.report import Progress, amount, say
from kitlib.config import changed
from kitlib.loading.augment import for_loader
from kitlib.loading.bands import ChannelStats
from kitlib.loading.loader import Batch, Loader
from kitlib.loading.prepare import Cache
from kitlib.models.backbones import Normalise, WithMeta
from kitlib.models.weights import Weights, classifier, load_start
from kitlib.runs.checkpoint import Damaged, read_state, write_state
from kitlib.runs.quota import DiskQuota
from kitlib.session.clock import Clock, Paused
from kitlib.session.devices import Device
from kitlib.tasks.classification import YesOrNo
from kitlib.tasks.task import Task
from kitlib.training.experiment import Experiment

VERSION = 1  # of a file of features
INNER_FOLDS = 3  # of a fold's training rows; they choose the head's regularisation
PENALTIES = 10 ** np.arange(-3, 2.1, 0.5)  # for each row, on features of variance 1
CELLS = 2**22  # in a block of similarities
WITHOUT = "Leave `probe` out."


# Features


def split_head(model: nn.Module) -> tuple[nn.Module, Any]:
    """A copy of the model that stops before its last layer, and that layer of the model itself."""
    if isinstance(model, WithMeta):
        return copy.deepcopy(model.encoder).eval(), model.head
    layers = [layer for layer in classifier(model) or model.modules() if list(layer.parameters(recurse=False))]
    name = next((name for name, layer in model.named_modules() if layer in layers[-1:]), "")
    if not name or not isinstance(layers[-1], nn.Linear | nn.Conv2d) or layers[-1].bias is None:
        raise UserError("The model does not end in a linear layer with a bias.\nChoose another model.")
    encoder = copy.deepcopy(model)
    encoder.set_submodule(name, nn.Identity())
    return encoder.eval(), layers[-1]


class Embedder:
    """One pass of an encoder over a cache. Its result lies in the cache's folder, and so travels with it."""

    def __init__(self, experiment: Experiment, cache: Cache, device: Device, levels: ChannelStats | None) -> None:
        self.experiment, self.cache, self.device, self.levels = experiment, cache, device, levels
        config = experiment.settings
        size = config.batch_size * (4 if device.kind == "cuda" else 1)  # without gradients there is room for more
        view = for_loader(experiment.recipe.transforms.valid)
        options: dict[str, Any] = {"pad": size if device.static else 1, "pin": device.kind == "cuda"}
        self.loader = Loader(cache, size, config.size, view, workers=config.workers, **options)
        self.loader.levels = levels

    def features(self, encoder: nn.Module, clock: Clock) -> np.ndarray:
        """A row for each image, of NaN for one that is skipped. A pause keeps the rows that are done."""
        experiment, rows, name = self.experiment, self.loader.rows, f"features-{self._key(encoder)}.ckpt"
        self.path = experiment.cache_folder / (self.cache.folder.name if self.cache.folder else "features") / name
        parts = [self._stored(name)]
        done = len(parts[0])
        if done < len(rows):
            self._embed(encoder, clock, parts)
        else:
            say(f"Using the stored features of {done:,} images.")
        found = np.concatenate([part for part in parts if len(part)])
        if done < len(rows) or not self.path.is_file():
            self._store([found])
        if len(rows) == len(self.cache):
            return found
        features = np.full((len(self.cache), found.shape[1]), np.nan, np.float32)
        features[rows] = found
        return features

    def _key(self, encoder: nn.Module) -> str:
        """Of all that decides the features: the network, its weights, and the pixels that reach it."""
        config, cache = self.experiment.settings, self.cache
        weights = [zlib.crc32(value.reshape(-1).view(torch.uint8).numpy()) for value in encoder.state_dict().values()]
        normalise = Normalise(encoder, self.experiment.recipe.augment, Device(), self.levels)
        pixels = cache.shrinker.fingerprint(), cache.size, cache.storage, sorted(cache.unreadable)
        view = config.size, self.experiment.recipe.transforms.valid, normalise.scale.tolist(), normalise.shift.tolist()
        digest = hashlib.sha256(repr((repr(encoder), weights, pixels, view)).encode())
        checksums = cache.checksums()  # these show an image that was edited in place
        digest.update(b"" if checksums is None else checksums.tobytes())
        return digest.hexdigest()[:16]

    def _stored(self, name: str) -> np.ndarray:
        """The most that this session or an earlier one has kept."""
        found = [np.zeros((0, 0), np.float32)]
        for folder in self.experiment.cache_folder, *self.experiment.other_caches:
            for path in folder.glob(f"*/{name}"):
                with contextlib.suppress(Damaged):  # then they are made again
                    state = read_state(path)
                    require_version(path, state["version"], VERSION)
                    found.append(state["features"])
        return max(found, key=len)

    def _store(self, parts: list[np.ndarray]) -> None:
        """Nothing else is given up for them."""
        size, parts = sum(part.nbytes for part in parts), [part for part in parts if len(part)]
        quota = DiskQuota(self.experiment.host, self.experiment.settings.output_gb)
        if quota.host.keeps(self.path) and size > quota.free():
            say(f"The features ({amount(size)}) are not kept, because the output has no room for them.")
        elif parts:
            write_state(self.path, {"version": VERSION, "features": np.concatenate(parts)})

    @torch.no_grad()
    def _embed(self, encoder: nn.Module, clock: Clock, parts: list[np.ndarray]) -> None:
        """Adds to `parts`. The GPUs take turns, and a result is read only once each has its next batch to work on."""
        loader, replicas = self.loader, self._replicas(encoder)
        first = len(parts[0]) // loader.batch_size
        parts[0] = parts[0][: first * loader.batch_size]  # another session may have had another batch size
        pending: collections.deque[tuple[Tensor, int]] = collections.deque()

        def collect(leave: int = 0) -> None:
            while len(pending) > leave:
                result, count = pending.popleft()
                parts.append(result.cpu().numpy()[:count].copy())  # a view could keep a whole feature map alive
                if not np.isfinite(parts[-1]).all():
                    raise UserError('The backbone gives numbers that are not finite.\nSet precision="fp32".')

        progress = Progress("Embedding", len(loader), first)
        with contextlib.closing(progress), contextlib.closing(loader.batches_from(0, first)) as batches:
            for number in range(first, len(loader)):
                reason = clock.objection("embedding" if number > first else "first step")
                if reason:
                    collect()
                    self._store(parts)
                    raise Paused(f"{reason}, with {sum(map(len, parts)):,} of {len(loader.rows):,} images embedded")
                batch, (device, model, normalise) = next(batches), replicas[number % len(replicas)]
                count = int(batch.valid.sum())
                batch.images = device.put_rows(batch.images) if len(replicas) == 1 else device.put(batch.images)
                with device.autocast():
                    result = model(normalise(batch).images).flatten(1).float()
                if number == first:
                    _require_memory(len(loader.rows), result.shape[1])
                pending.append((device.whole(result), count))
                device.flush()
                collect(leave=len(replicas))
                progress.update(number + 1)
        collect()
        clock.begin(None)

    def _replicas(self, encoder: nn.Module) -> list[tuple[Device, nn.Module, Normalise]]:
        devices = [self.device]
        if self.device.kind == "cuda":
            count = torch.cuda.device_count()
            for index in range(1, min(self.experiment.settings.processes or count, count)):
                devices.append(copy.copy(self.device))
                devices[-1].where = torch.device("cuda", index)
        models = [encoder, *(copy.deepcopy(encoder) for _ in devices[1:])]
        return [
            (device, device.place(model), Normalise(model, self.experiment.recipe.augment, device, self.levels))
            for device, model in zip(devices, models, strict=True)
        ]


def _require_memory(rows: int, width: int) -> None:
    if 3 * rows * width * 4 > machine.memory():  # float32, and copies of them
        raise UserError(f"{width:,} numbers for each of {rows:,} images do not fit in memory.\nUse fewer rows.")


# Heads


def require_suitable(task: Task) -> None:
    if task.schema.kind.masks:
        raise UserError(f"probe=True gives one answer for each image, and this task has masks.\n{WITHOUT}")
    if "predictions" in task.own_hooks or task.outputs != task.width:
        raise UserError(f"probe=True cannot fit the outputs or predictions of {type(task).__name__}.\n{WITHOUT}")


def fit_folds(
    experiment: Experiment, folds: list[int], cache: Cache, device: Device, clock: Clock
) -> Iterator[tuple[int, Weights, np.ndarray]]:
    """Each fold's whole model, and its validation's losses and records."""
    run, model, embedded = experiment.run, None, None
    assert run is not None
    embedder = Embedder(experiment, cache, device, run.levels(folds[0]))
    for fold in folds:
        task, start = experiment.task(fold), run.start_weights(fold)
        if model is None or start != embedded:  # the folds of another run each have a backbone of their own
            config = changed(experiment.config, pretrained=False) if start else experiment.config
            with seeded(config.seed):
                model = experiment.recipe.build_model(config, task).eval()
            if start:
                load_start(model, start)
            encoder, head = split_head(model)
            _require_linear(experiment, model, encoder, head)
            features, embedded = torch.from_numpy(embedder.features(encoder, clock)), start
            del encoder  # it may hold a GPU's memory
        clock.require("head")
        blocks, meta = [features], task.meta(experiment.data.table)
        if meta is not None:
            model = _with_plain_meta(model, task, experiment.config.seed)
            head = model.head
            blocks.append(model.meta(torch.tensor(meta)))
        train_rows, validation_rows = experiment.rows(fold)
        weight, bias = fit_head(task, blocks, experiment.data.targets, train_rows, experiment.split.groups)
        head.weight.data, head.bias.data = weight.reshape(head.weight.shape).contiguous(), bias
        records = np.zeros((0, 1), np.float32)
        if len(validation_rows):
            outputs = torch.cat([block[validation_rows] for block in blocks], 1) @ weight.T + bias
            truth = torch.tensor(experiment.targets(validation_rows)[:])
            losses = task.validation_losses(outputs, truth)
            records = torch.cat([losses[:, None], task.record(outputs, truth)], 1).numpy()
        yield fold, {name: value.contiguous() for name, value in model.state_dict().items()}, records


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Layers that are not pretrained are the same in every session, and the user's own draws are left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@torch.no_grad()
def _require_linear(experiment: Experiment, model: nn.Module, encoder: nn.Module, head: Any) -> None:
    """Prediction calls the recipe's `forward`, so that must give just what the head makes of the features."""
    config = experiment.config
    if isinstance(model, WithMeta):
        return
    if not config.meta:
        shape = (1, *filter(None, [config.slices]), config.channels or 3, *pair(config.size))
        images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        outputs = experiment.recipe.forward(model, Batch(images, None, [""], None, np.zeros(1, int), torch.ones(1) > 0))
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

    _require_memory(len(rows), task.width)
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


# Duplicates


def most_alike(features: np.ndarray, count: int, least: float) -> tuple[list[tuple[float, int, int]], list[np.ndarray]]:
    """The `count` best pairs (their similarity and rows), and the sets of rows that a similarity of `least` links.

    Similarity is the cosine of the centred features. Only one block of all the pairs is in memory at a time.
    """
    points = torch.tensor(features).sub_(torch.tensor(np.nanmean(features, axis=0))).nan_to_num_()
    points /= points.norm(dim=1, keepdim=True).clamp(min=1e-12)
    pairs: list[tuple[float, int, int]] = []
    side, labels = math.isqrt(CELLS), np.arange(len(points))
    for top, left in itertools.combinations_with_replacement(range(0, len(points), side), 2):
        block = points[top : top + side] @ points[left : left + side].T
        if top == left:  # each pair once, and no image with itself
            block.masked_fill_(torch.ones_like(block, dtype=torch.bool).tril_(), -2)
        highest = block.amax(1)
        rows = highest.topk(min(count, len(block))).indices  # the best pairs lie in the rows with the best ones
        values, places = block[rows].flatten().topk(min(count, len(rows) * block.shape[1]))
        firsts, seconds = top + rows[places // block.shape[1]], left + places % block.shape[1]
        pairs = heapq.nlargest(count, [*pairs, *zip(values.tolist(), firsts.tolist(), seconds.tolist(), strict=True)])
        if highest.max() >= least:
            firsts, seconds = (block >= least).nonzero().numpy().T
            links = np.ones(len(firsts), bool), (labels[top + firsts], labels[left + seconds])
            labels = connected_components(coo_array(links, shape=(len(labels),) * 2), directed=False)[1][labels]
    groups = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
    return [best for best in pairs if best[0] > -2], [group for group in groups if len(group) > 1]
