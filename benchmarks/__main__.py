"""Measure kitlib beside its peers and print each target with its result, as Markdown."""

import argparse
import importlib
import platform
from pathlib import Path

import cv2

from benchmarks.common import ROOT
from kitlib.base import machine

PARTS = {
    "loaders": "loaders.rows",
    "strong": "strong.rows",
    "bands": "bands.rows",
    "launching": "launching.rows",
    "devices": "devices.rows",
    "tracing": "tracing.rows",
    "inputs": "inputs.rows",
    "profile": "cache.profile",
    "building": "cache.building",
    "accelerator": "cache.accelerator",
    "million": "cache.million",
    "growth": "cache.growth",
    "probe": "probe.rows",
    "wide": "wide.memory",
    "training": "training.rows",
    "inference": "inference.rows",
    "own-loop": "own_loop.rows",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="folder that holds retina/train/*.jpg and flowers/<class>/*.jpg")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=5, help="turns for each contender")
    parser.add_argument("--charts", type=Path, default=ROOT / "benchmarks", help="where `loaders` and `strong` draw")
    args = parser.parse_args()
    if args.repeats < 1 or not all((args.data / name).is_dir() for name in ("retina/train", "flowers")):
        parser.error(f"{args.data} must hold retina/train and flowers, and --repeats must be at least 1")

    print(f"{machine.cores()} cores, Python {platform.python_version()}, OpenCV {cv2.__version__}.", end=" ")
    print(f"Median (lowest to highest) of {args.repeats} turns.", flush=True)
    rows = []
    for part in args.parts:
        module, function = PARTS[part].split(".")
        measure = getattr(importlib.import_module(f"benchmarks.{module}"), function)
        rows += measure(args.data, args.repeats, *([args.charts] if part in ("loaders", "strong") else []))
    print("\n| | measured | target | met |\n|---|---|---|---|")
    for name, measured, target, met in rows:
        print(f"| {name} | {measured} | {target} | {'yes' if met else 'NO'} |")


if __name__ == "__main__":
    main()
