"""Kaggle competitions in miniature: their file names, columns and submission forms, with synthetic pictures.

The layouts are model-written from public descriptions, and were not compared with Kaggle's own files. Each function
fills an empty folder as Kaggle fills the input while a submission is scored, and returns what a right result is.
Correct one where a source shows it to be wrong, never to make it easier.
"""

import inspect

from stand_ins import medical, one_label, several_labels, shapes, signals

LAYOUTS = {
    name.replace("_", "-"): function
    for module in (one_label, several_labels, medical, signals, shapes)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__ == module.__name__
}
