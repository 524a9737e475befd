"""What a notebook's inputs are, told from the names of their files: data, weights, or what an earlier session left."""

import collections
import contextlib
import re
from pathlib import Path, PurePosixPath

from kitlib.base import listings
from kitlib.base.report import warn
from kitlib.host import status
from kitlib.host.local import is_submission
from kitlib.host.mounts import MAX_ENTRIES, OUTPUT_ZIP, listing, members

Files = list[PurePosixPath]
WEIGHTS = (".safetensors", ".pth", ".pt", ".bin")
CODE = (".py", ".pyc", ".so", ".ipynb")
MOST_OWN_FILES = 100  # in a folder that travels with a run; one with more is data that the notebook has unpacked
# Kaggle Models whose files are known to be these timm weights.
HOSTED = {
    "tf_efficientnet_b0.aa_in1k": "timm/tf-efficientnet/PyTorch/tf-efficientnet-b0/1",
    "tf_efficientnet_b3.aa_in1k": "timm/tf-efficientnet/PyTorch/tf-efficientnet-b3/1",
    "tf_efficientnet_b6.aa_in1k": "timm/tf-efficientnet/PyTorch/tf-efficientnet-b6/1",
    "tf_efficientnet_b7.ra_in1k": "timm/tf-efficientnet/PyTorch/tf-efficientnet-b7/1",
    "vit_small_patch14_dinov2.lvd142m": "metaresearch/dinov2/PyTorch/small/1",
    "vit_small_patch14_dinov2": "metaresearch/dinov2/PyTorch/small/1",  # it has no other tag
}


def runs(files: Files) -> Files:
    present = set(files)
    folders = [file.parent for file in files if file.name == "settings.json"]
    return [folder for folder in folders if all(folder / name in present for name in status.RUN_FILES)]


def sessions(files: Files) -> Files:
    """Folders with checkpoints, other than the folds of a run."""
    folders = dict.fromkeys(file.parent for file in files if re.fullmatch(r"checkpoint-\d+\.ckpt", file.name))
    of_recipes = set(runs(files))
    return [folder for folder in folders if folder.parent not in of_recipes]


def caches(files: Files) -> Files:
    marks = "cache.json", "indexes/kitlib-*.npz", "features-*.ckpt"
    return list(dict.fromkeys(file.parent for file in files if any(map(file.match, marks))))


def own_files(files: Files) -> Files:
    """What the user wrote into an output, outside the folders of runs and caches.

    Code is left behind, since a stranger's file in the working folder could be imported in a library's place.
    """
    managed = {*runs(files), *sessions(files), *caches(files)}
    managed |= {file.parent for file in files if file.name == status.OF_SESSION}
    own = [
        file
        for file in files
        if managed.isdisjoint(file.parents)
        and not any(part.startswith(("__", ".")) for part in file.parts)
        and file.name not in (OUTPUT_ZIP, "custom.css")
        and file.suffix not in CODE
        and not file.match("*blend.json")  # a blend is carried with its runs
        and not is_submission(file)
    ]
    counts = collections.Counter(file.parts[0] for file in own)
    for folder in (name for name, count in counts.items() if count > MOST_OWN_FILES):
        warn(f"The attached folder {folder} has over {MOST_OWN_FILES} files, and is not carried into this output.")
    return [file for file in own if counts[file.parts[0]] <= MOST_OWN_FILES]


def weights(model: str, slug: str, files: Files) -> Files:
    """A file with exactly this timm model's weights. Those of the same network trained another way do not count."""
    from timm.models import get_pretrained_cfg

    names = {_plain(model)}
    if "/" in model:  # a repository of the hub, whose config.json says what the model is
        repository, described = model.partition("@")[0], {file.parent for file in files if file.name == "config.json"}
        names = {_plain(name) for name in (repository, repository.split("/")[1], f"models/{repository}")}
        files = [file for file in files if file.parent in described]
    else:
        with contextlib.suppress(RuntimeError):  # a tag that timm does not know is reported when the model is built
            if known := get_pretrained_cfg(model):
                names |= {_plain(f"{model.split('.')[0]}.{known.tag}"), _plain(Path(str(known.url)).stem)}
    dinov2 = re.fullmatch(r"vit_(small|base|large)_patch14_dinov2(\.lvd142m)?", model)
    if dinov2:  # Meta's own files, from the hub or as a Kaggle Model
        names |= {f"dinov2-{dinov2[1]}", f"dinov2-pytorch-{dinov2[1]}"}
    return [file for file in files if file.suffix in WEIGHTS and names & _weights_names(slug / file)][:1]


def hosted_tag(model: str) -> str | None:
    """The name under which Kaggle hosts this network, which may be pretrained in another way than `model` says."""
    if model in HOSTED:
        return model
    return next((name for name in HOSTED if name.partition(".")[0] == model.partition(".")[0]), None)


def weights_clicks(model: str) -> str:
    hosted = hosted_tag(model)
    if hosted and hosted != model:
        return f'Kaggle has this network with other weights: set model="{hosted}".\n{weights_clicks(hosted)}'
    if model in HOSTED:
        owner, family, _, variation, _ = HOSTED[model].split("/")
        attach = f'search for "{owner}/{family}", press +, choose PyTorch and the variation {variation}'
    elif "/" in model:
        attach = f"add a dataset with the files of {model} in a folder named {model.partition('@')[0].split('/')[1]}"
    else:
        attach = f"add a model or dataset that holds {model}.safetensors, or set weights= to a file that you attached"
    return (
        f"In the notebook's editor: Add Input, {attach}. Then run again.\n"
        "Or switch on Settings > Turn on internet, or set pretrained=False to train from scratch."
    )


def is_data(mount: Path, inputs: Path) -> bool:
    """Whether an input is neither a model nor the output of an earlier session."""
    kind = mount.relative_to(inputs).parts[:-1]
    if kind[:1] in (("competitions",), ("models",)):
        return kind[0] == "competitions"
    files = listing(mount)
    if PurePosixPath(OUTPUT_ZIP) in files:
        files += members(mount / OUTPUT_ZIP)
    if runs(files) or sessions(files) or caches(files):
        return False
    if count := sum(file.suffix in WEIGHTS for file in files):  # a model has few other files, and no labels
        return len(files) > 20 * count or any(file.match("train*.csv") for file in files)
    # Kaggle adds __results__.html and the like to every output, also to an empty one.
    names = (name for name, _ in listings.entries(mount, MAX_ENTRIES))
    return any(not name.startswith(("__", ".")) and name != "custom.css" for name in names)


def _plain(name: str) -> str:
    """Kaggle turns dots and underscores into hyphens."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())


def _weights_names(file: PurePosixPath) -> set[str]:
    """A copy from the Hugging Face hub has the model's name on a folder, not on the file."""
    if file.stem not in ("model", "pytorch_model"):
        return {_plain(file.stem)}
    folders = file.parts[:-1]
    kaggle_model = "-".join(folders[-4:-1])  # model/framework/variation/version
    return {_plain(name) for name in (*folders, kaggle_model)}
