"""A frozen backbone's features of each image, and the images whose features are alike."""

import collections
import contextlib
import copy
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
from kitlib.base.errors import UserError
from kitlib.base.report import Progress, amount, say
from kitlib.loading.augment import for_loader
from kitlib.loading.bands import ChannelStats
from kitlib.loading.loader import Loader
from kitlib.loading.prepare import Cache
from kitlib.models.backbones import Normalise, WithMeta
from kitlib.models.weights import classifier
from kitlib.runs.checkpoint import Damaged, read_state, write_state
from kitlib.runs.quota import DiskQuota
from kitlib.session.clock import Clock, Paused
from kitlib.session.devices import Device
from kitlib.training.experiment import Experiment

VERSION = 1  # of a file of features
CELLS = 2**22  # in a block of similarities


def last_layer(model: nn.Module) -> str:
    """The name of the linear layer that gives the model's outputs."""
    layers = [layer for layer in classifier(model) or model.modules() if list(layer.parameters(recurse=False))]
    name = next((name for name, layer in model.named_modules() if layer in layers[-1:]), "")
    if not name or not isinstance(layers[-1], nn.Linear | nn.Conv2d) or layers[-1].bias is None:
        raise UserError("The model does not end in a linear layer with a bias.\nChoose another model.")
    return name


def encoder_of(model: nn.Module) -> nn.Module:
    """A copy of the model that stops before its last layer."""
    if isinstance(model, WithMeta):
        return copy.deepcopy(model.encoder).eval()
    encoder = copy.deepcopy(model)
    encoder.set_submodule(last_layer(model), nn.Identity())
    return encoder.eval()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Layers that are not pretrained are the same in every session, and the user's own draws are left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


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

    def features(self, encoder: nn.Module, clock: Clock, code: str = "") -> np.ndarray:
        """A row for each image, of NaN for one that is skipped. A pause keeps the rows that are done.

        `code` has built an encoder of the user's own, whose layers and weights do not show all that it computes.
        """
        experiment, rows, name = self.experiment, self.loader.rows, f"features-{self._key(encoder, code)}.ckpt"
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

    def _key(self, encoder: nn.Module, code: str) -> str:
        """Of all that decides the features: the network, its weights, and the pixels that reach it."""
        config, cache = self.experiment.settings, self.cache
        weights = [zlib.crc32(value.reshape(-1).view(torch.uint8).numpy()) for value in encoder.state_dict().values()]
        normalise = Normalise(encoder, self.experiment.recipe.augment, Device(), self.levels)
        pixels = cache.shrinker.fingerprint(), cache.size, cache.storage, sorted(cache.unreadable)
        view = config.size, self.experiment.recipe.transforms.valid, normalise.scale.tolist(), normalise.shift.tolist()
        digest = hashlib.sha256(repr((repr(encoder) + code, weights, pixels, view)).encode())
        checksums = cache.checksums()  # these show an image that was edited in place
        digest.update(b"" if checksums is None else checksums.tobytes())
        return digest.hexdigest()[:16]

    def _stored(self, name: str) -> np.ndarray:
        """The most that this session or an earlier one has kept."""
        found = [np.zeros((0, 0), np.float32)]
        for folder in self.experiment.cache_folder, *self.experiment.other_caches:
            for path in folder.glob(f"*/{name}"):
                with contextlib.suppress(Damaged):  # then they are made again
                    state = read_state(path, VERSION)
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
                    require_memory(len(loader.rows), result.shape[1])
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


def require_memory(rows: int, width: int) -> None:
    if 3 * rows * width * 4 > machine.memory():  # float32, and copies of them
        raise UserError(f"{width:,} numbers for each of {rows:,} images do not fit in memory.\nUse fewer rows.")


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
