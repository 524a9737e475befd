"""What a recipe would ignore in silence, told from its text before any time is spent."""

import ast
import dataclasses
import difflib
from collections.abc import Iterator

from kitlib.base.report import warn
from kitlib.config import Config, as_given
from kitlib.loading.pipeline import steps_of
from kitlib.training.recipes.recipe import Recipe
from kitlib.training.recipes.recipe_uses import Uses

# The settings that act only through the recipe: the uses that show that one does, and how to let it.
THROUGH_THE_RECIPE = {
    "lr": ("config.lr", "give the optimizer lr=fold.config.lr"),
    "weight_decay": ("config.weight_decay", "give the optimizer weight_decay=fold.config.weight_decay"),
    "mixup": ("config.mixup", "add batch = kit.mix(batch, fold.task, mixup=fold.config.mixup)"),
    "cutmix": ("config.cutmix", "add batch = kit.mix(batch, fold.task, cutmix=fold.config.cutmix)"),
    "ema": ("config.ema", "make a kit.EMA(model, fold.config.ema), and use it as the default fit does"),
    "freeze": ("config.freeze", "call kit.freeze(model, fold.config.freeze) before fold.place"),
    "model": ("config.model kit.backbone", "let build_model return kit.backbone(config, task.outputs)"),
    "meta": ("batch.meta", "let forward pass batch.meta to the model"),
    "label_smoothing": ("config.label_smoothing task.smoothing task.loss", "use fold.task.loss"),
    "balance": ("config.balance task.loss", "use fold.task.loss"),
    "accumulate": ("config.accumulate fold.step", "step with fold.step(loss, optimizer)"),
    "clip": ("config.clip fold.step", "step with fold.step(loss, optimizer)"),
    "patience": ("config.patience fold.validate", "call fold.validate(model) in each epoch"),
}
HOOKS = {
    "augment": "aug augs augmentation augmentations transform transforms tfms train_aug train_augment train_transform "
    "train_transforms train_tfms get_transforms get_train_transforms data_transforms",
    "build_model": "model net make_model create_model get_model load_model model_fn build build_net",
    "forward": "forward_pass predict",
    "fit": "train train_fold train_model train_loop train_one_epoch train_epoch training_step run_fold loop",
    "preprocess": "preprocessing preprocess_image",
    "metric": "score metrics metric_fn compute_metric compute_metrics evaluate",
}
NO_HOOKS = {
    'Put it into augment = {"train": ..., "valid": ...}': " ".join(
        f"{start}{split}_{word}"
        for start in ("", "get_")
        for split in ("val", "valid", "validation", "test", "eval")
        for word in ("aug", "augment", "transform", "transforms", "tfms")
    ),
    "Call it in fit, or make it the loss of a kit.Task": "loss loss_fn loss_func loss_function criterion",
    "Use it in fit": "optimizer get_optimizer build_optimizer make_optimizer configure_optimizers scheduler schedule "
    "get_scheduler sampler validate validation_step on_epoch_end callbacks",
    "Make it a method of a kit.Competition": "load load_image table mask submission postprocess",
}


def warn_of_the_ignored(recipe: Recipe, config: Config) -> None:
    uses = Uses(recipe)
    for text in (*_unread_settings(uses, config), *_false_hooks(recipe), *_unlike_images(recipe), *_no_step(uses)):
        warn(text)


def _unread_settings(uses: Uses, config: Config) -> Iterator[str]:
    usual, given = as_given(Config()), as_given(config)
    # The loader samples by itself, and the recipe may name the very model.
    harmless = {"balance": "sampling", "clip": 0, "model": config.model if config.model in uses.constants else None}
    for name, (signs, fix) in THROUGH_THE_RECIPE.items():
        if given[name] not in (usual[name], harmless.get(name)) and uses.none_of(*signs.split()):
            yield (
                f"{name}={given[name]!r} has no effect, because the recipe never uses it.\n"
                f"In the recipe, {fix}. Or leave the setting out."
            )
    # The dict may also be used whole, as in Loss(**config.extra).
    mentions = sum(isinstance(node, ast.Attribute) and node.attr == "extra" for node in uses.nodes)
    if uses.sees_all_of("config") and mentions == sum(map(_reads_one_extra, uses.nodes)):
        for name in (name for name in config.extra if name not in uses.constants):
            yield (
                f"extra[{name!r}] has no effect, because the recipe never uses it.\n"
                f"In the recipe, read it as fold.config.extra[{name!r}]. Or leave it out."
            )


def _reads_one_extra(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(ast.Attribute(attr="extra"), ast.Constant()):
            return True
        case ast.Call(ast.Attribute(ast.Attribute(attr="extra"), "get"), [ast.Constant(), *_]):
            return True
    return False


def _false_hooks(recipe: Recipe) -> Iterator[str]:
    """Names that the recipe sets and never uses, and that it may expect kitlib to use."""
    tree = ast.parse(recipe.text)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    if used & {"globals", "eval"}:
        return
    for name, line in {name: line for statement in tree.body for name, line in _set_by(statement)}.items():
        value = recipe.names.get(name)
        found_by_type = isinstance(value, type) and any(base.__module__.startswith("kitlib.") for base in value.__mro__)
        if name not in used and name not in HOOKS and not found_by_type and (advice := _advice(name)):
            yield f"The recipe's `{name}` (line {line}) has no effect: nothing uses that name.\n{advice}."


def _set_by(statement: ast.stmt) -> list[tuple[str, int]]:
    match statement:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
            return [(name, statement.lineno)]
    return []


def _advice(name: str) -> str | None:
    plain = name.lower()
    for advice, others in NO_HOOKS.items():
        if plain in others.split():
            return advice
    meant = [hook for hook, others in HOOKS.items() if plain in others.split()]
    if meant := meant or difflib.get_close_matches(plain, HOOKS, 1, cutoff=0.85):
        return f"For kitlib to use it, make it the recipe's `{meant[0]}`"
    if plain in (field.name for field in dataclasses.fields(Config)):
        return f"It is a setting: write kit.Config({plain}=...)"
    return None


def _unlike_images(recipe: Recipe) -> Iterator[str]:
    train, valid, _ = recipe.transforms
    kinds = {type(step).__name__ for step in steps_of(train) if step.p == 1}
    if "LongestMaxSize" in kinds and kinds & {"PadIfNeeded", "Pad"} and valid is None:
        yield (
            "augment pads the training images, while validation and test images are squashed to `size`.\n"
            'Write augment = {"train": ..., "valid": A.Compose([A.LongestMaxSize(...), A.PadIfNeeded(...)])}.'
        )
    if by_chance := [step for step in steps_of(valid) if 0 < step.p < 1]:
        yield (
            f'augment["valid"] applies {type(by_chance[0]).__name__} to only some images, by chance.\n'
            "Give it p=1, or remove it."
        )


def _no_step(uses: Uses) -> Iterator[str]:
    if uses.none_of("fold.step", "loss.backward", "autograd.grad") and "loss" in uses.attributes:
        yield "The recipe computes a loss and never steps.\nIn its loop over batches, call fold.step(loss, optimizer)."
