"""What the tests of the Kaggle commands and notebooks share."""

import json

from kitlib.cli import parser


def command(module, *arguments, **stand_ins):
    """Run bundle, rehearse or relay as the command line does."""
    return module.main(parser().parse_args([module.__name__.rpartition(".")[2], *map(str, arguments)]), **stand_ins)


def sets(**settings):
    return [f"--set={name}={value!r}" for name, value in settings.items()]


def write_notebook(path, *sources):
    cells = [
        {"cell_type": "code", "id": f"c{i}", "metadata": {}, "source": source, "outputs": [], "execution_count": None}
        for i, source in enumerate(sources)
    ]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    path.write_text(json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}))
    return path


def outputs(path):
    return [output for cell in json.loads(path.read_text())["cells"] for output in cell.get("outputs", [])]


def shown(path):
    """All the text that an executed notebook shows."""
    return "".join(text_of(output) for output in outputs(path))


def text_of(output):
    if "text" in output:
        return "".join(output["text"])  # a kernel may flush a stream in the middle of a line
    return "".join(output.get("data", {}).get("text/plain") or output.get("evalue", "")) + "\n"


def pictures(path, kinds=("image/png", "image/jpeg")):
    return sum(kind in output.get("data", {}) for output in outputs(path) for kind in kinds)
