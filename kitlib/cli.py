"""The command line. Heavy libraries are imported inside the commands, so that --help answers at once."""

import argparse
import contextlib
import dataclasses
import difflib
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

import kitlib as kit
from kitlib.base.errors import Failed, UserError
from kitlib.base.files import write_whole
from kitlib.base.report import say, warn
from kitlib.config import SWITCHED_OFF, Config, seed_of_folds
from kitlib.kaggle import bundle, rehearse, relay

FIELDS = {field.name: field for field in dataclasses.fields(Config)}
READING = (
    "labels",
    "images",
    "id",
    "target",
    "task",
    "classes",
    "group",
    "external",
    "missing",
    "recipe",
    "rle_order",
    "mask_classes",
)

EXPORTING = (*READING, "test", "sample", "workers")
FOLDING = ("folds", "fold_column", "seed", "fold_seed")
DEMO_RECIPE = b"""import kitlib as kit

augment = kit.Augment(scale=(0.8, 1.0), rotate=10)
"""


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, *given: Any, **options: Any) -> Any:
        """Each command refuses unknown words itself, so that it can name the nearest of its own flags."""
        args, unknown = super().parse_known_args(*given, **options)
        if unknown:
            close = difflib.get_close_matches(unknown[0].partition("=")[0], self._option_string_actions, 1)
            self.error(f"{unknown[0]} is not known." + (f" Did you mean {close[0]}?" if close else ""))
        return args, unknown

    def error(self, message: str) -> NoReturn:
        if re.search("required: (data|run)", message):  # a flag that takes a list would swallow it
            message += ". Give it before the flags."
        self.exit(2, f"{self.prog}: {message}\nSee {self.prog} --help.\n")


def _numbers(text: str) -> list[int]:
    return [int(part) for part in text.replace("x", ",").split(",")]


def _named_value(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    with contextlib.suppress(ValueError):  # else it is text
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return name, value


_numbers.__name__ = "list of numbers"  # argparse names the type in its message
ARGUMENTS: dict[str, dict[str, Any]] = {
    "int": {"type": int, "metavar": "N"},
    "float": {"type": float, "metavar": "X"},
    "flag": {"action": argparse.BooleanOptionalAction},
    "size": {"type": _numbers, "metavar": "N|HxW"},
    "ints": {"type": _numbers, "nargs": "+", "metavar": "N"},
    "names": {"nargs": "+", "action": "extend", "metavar": "COLUMN"},
    "classes": {"nargs": "+", "action": "extend", "metavar": "CLASS"},
    "paths": {"nargs": "+", "action": "extend", "metavar": "PATH"},
    "values": {"type": _named_value, "nargs": "+", "action": "extend", "metavar": "NAME=VALUE"},
    "path": {"metavar": "PATH"},
}


def _add_settings(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    for name in names:
        kind, default = FIELDS[name].metadata["kind"], FIELDS[name].default
        options = {"choices": kind} if isinstance(kind, tuple) else ARGUMENTS.get(kind, {})
        text = FIELDS[name].metadata["help"] + ("" if default is None else f" (default: {default})")
        parser.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **options)
        if name in SWITCHED_OFF:
            off: dict[str, Any] = {"dest": name, "action": "store_false", "help": SWITCHED_OFF[name]}
            parser.add_argument(f"--no-{name}", default=argparse.SUPPRESS, **off)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(args).items() if name in FIELDS}
    if "only_folds" in given:
        given["only_folds"] = [fold for folds in given["only_folds"] for fold in folds]
    if "extra" in given:
        given["extra"] = dict(given["extra"])
    return given


def _reader(config: Config) -> Any:
    from kitlib.training.recipe import Recipe, chosen_text

    return Recipe(chosen_text(config.recipe)).reader(config)


def _print_report(args: argparse.Namespace, make: Callable[[], Any]) -> None:
    """With --json, standard output holds the JSON alone."""
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        content = make()
    if args.json:
        print(json.dumps(content, indent=1))


def _demo(args: argparse.Namespace) -> None:
    from kitlib.data.reader import write_practice_data

    run = Path(args.out) / "run"
    say("The demo trains an EfficientNet from scratch on scikit-learn's digits, in two sessions.")
    data = write_practice_data(Path(args.out) / "digits")
    write_whole(recipe := data / "recipe.py", DEMO_RECIPE)
    settings = ["--no-pretrained", "--size=32", "--folds=1", "--epochs=8", f"--recipe={recipe}"]
    for session in (["train", str(data), f"--out={run}", *settings, "--session-steps=100"], ["resume", str(run)]):
        say(f"\n$ python -m kitlib {shlex.join(session)}")
        if code := subprocess.run([sys.executable, "-m", "kitlib", *session]).returncode:
            raise SystemExit(code)


def _inspect(args: argparse.Namespace) -> None:
    from kitlib.data import reader
    from kitlib.data.reader import advice

    def make() -> dict[str, Any]:
        config = Config(**_settings(args))
        # Rows that training would refuse are what this command is there to list.
        data = _reader(dataclasses.replace(config, missing="skip")).training()
        summary = reader.examine(data, config.folds, seed_of_folds(config), config.fold_column, config.group is None)
        say(reader.describe(summary))
        if data.schema.task is None:
            say(advice(config.data or ""))
        return summary

    _print_report(args, make)


def _prepare(args: argparse.Namespace) -> None:
    from kitlib.training.recipe import Recipe, chosen_text

    config = Config(**_settings(args))
    preprocess = Recipe(chosen_text(config.recipe)).preprocess if config.recipe else None
    options = {"storage": config.storage, "workers": config.workers, "preprocess": preprocess}
    memory = None if config.memory_gb is None else int(config.memory_gb * 2**30)
    cache = kit.prepare(_reader(config).training(), config.size, config.out, memory=memory, **options)
    say(f"{len(cache):,} images are ready. To train on them, add: --cache {config.out}")


def _export(args: argparse.Namespace) -> None:
    from kitlib.data.export import export, export_test

    config = Config(**_settings(args))
    reader, options = _reader(config), (config.size, Path(args.out), args.format, config.workers)
    data = reader.training()
    say(f"Wrote {export(data, *options):,} images to {args.out}.")
    try:
        place = config.test or data.test
        if place and (test := reader.test(place, data.schema, config.sample or data.sample)):
            say(f"Wrote {len(test):,} test images to {export_test(data, test, *options)}.")
    except UserError as error:
        if config.test or config.sample:
            raise
        warn(f"The test images are not all exported, because {error}")


def _train(args: argparse.Namespace) -> None:
    kit.train(Config(**_settings(args)))


def _resume(args: argparse.Namespace) -> None:
    kit.resume(args.run, **_settings(args))


def _predict(args: argparse.Namespace) -> None:
    kit.predict(args.runs, **_settings(args))


def _compare(args: argparse.Namespace) -> None:
    def make() -> list[dict[Any, Any]]:
        table = kit.compare(args.runs)
        say(table.to_string(index=False))
        return table.astype(object).where(table.notna(), None).to_dict("records")  # JSON has no NaN

    _print_report(args, make)


def _blend(args: argparse.Namespace) -> None:
    def make() -> dict[str, Any]:
        save = Path(args.out).absolute().with_suffix(".blend.json")
        blend = kit.blend(args.runs, metric=args.metric, tune=args.tune, save=save)
        blend.write(args.out)
        report = {name: getattr(blend, name) for name in ("weights", "score", "scores", "metric", "tuning")}
        return json.loads(json.dumps(report), parse_constant=lambda _: None)  # JSON has no NaN

    _print_report(args, make)


def _doctor(args: argparse.Namespace) -> None:
    _print_report(args, lambda: kit.doctor(Config(**_settings(args))))


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="kitlib", description="Train image models fast, across sessions.")
    top.add_argument("--version", action="version", version=kit.__version__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, call: Callable[..., Any], text: str, settings: Collection[str] = ()
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(call=call)
        _add_settings(sub, settings)
        return sub

    every = [name for name in FIELDS if name != "data"]
    demo = command("demo", _demo, "the whole job on a built-in sample, over two sessions")
    demo.add_argument("--out", default="runs/demo", help="where to work (default: runs/demo)")
    inspect = command("inspect", _inspect, "say what was understood of the data", (*READING, *FOLDING))
    prepare = command("prepare", _prepare, "build the cache", (*READING, "storage", "memory_gb", "workers"))
    train = command("train", _train, "start the run, or go on with the one in --out", every)
    resume = command("resume", _resume, "go on with a run's own settings and recipe", FIELDS)
    resume.add_argument("run", help="its folder")
    predict = command("predict", _predict, "write predictions", ("sample", "tta", "device"))
    predict.add_argument(
        "runs", nargs="+", metavar="run", help="a run's folder, or a saved blend; several runs are averaged"
    )
    predict.add_argument("--out", default="submission.csv", help="the file to write (default: submission.csv)")
    predict.add_argument("--weights", choices=("best", "last"), default="best", help="of each fold (default: best)")
    compare = command("compare", _compare, "show runs side by side: their scores, and what differs")
    compare.add_argument("runs", nargs="+", metavar="run", help="a run's folder or name, or a folder that holds runs")
    blend = command("blend", _blend, "fit the weights of runs, tune what the metric needs, and write the submission")
    blend.add_argument("runs", nargs="+", metavar="run", help="a run's folder; one alone is only tuned")
    blend.add_argument("--out", default="submission.csv", help="the file to write; the blend is saved beside it")
    blend.add_argument("--metric", help="what to fit for (default: that of the runs)")
    blend.add_argument(
        "--no-tune", dest="tune", action="store_false", help="leave thresholds and cut points as they are"
    )
    doctor = command("doctor", _doctor, "say where the time goes, and forecast the run", every)
    export = command("export", _export, "write shrunk ordinary files in class folders", EXPORTING)
    export.add_argument("--format", choices=("jpeg", "png", "npy"), default="jpeg", help="(default: jpeg)")
    for sub in (inspect, prepare, train, predict, doctor, export):
        sub.add_argument("data", help="folder or file with the data")
    for sub in (inspect, compare, blend, doctor):
        sub.add_argument("--json", action="store_true", help="print JSON")
    for sub in (prepare, export):
        sub.add_argument("--size", default=256, help="the shorter side, or HxW (default: 256)", **ARGUMENTS["size"])
        sub.add_argument("--out", required=True, help="the folder to write")
    bundle.add_arguments(command("bundle", bundle.main, "make self-contained notebooks for Kaggle"))
    rehearse.add_arguments(command("rehearse", rehearse.main, "run a bundled notebook here as Kaggle would"))
    relay.add_arguments(command("relay", relay.main, "push session after session to Kaggle until the run is finished"))
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    args = parser().parse_args(arguments)
    try:
        return args.call(args) or 0
    except (UserError, Failed) as error:  # where a child process raised, the text holds its traceback
        print(error, file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130
