"""The manual's examples run, its links lead somewhere, and its list of settings is the real one."""

import dataclasses
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

import kitlib as kit
from kitlib.cli import parser

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_run(page, digits, tmp_path, monkeypatch):
    for name, label in pd.read_csv(digits / "train.csv", dtype=str).itertuples(index=False):
        (tmp_path / "images" / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(digits / "train" / f"{name}.png", tmp_path / "images" / label)
    shutil.copytree(digits / "test", tmp_path / "unlabelled")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kitlib.training.doctor.UNIT", 0.05)
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_exist(page):
    for block in blocks(page, "sh"):
        for line in re.findall(r"-m kitlib (.*)", block.replace("\\\n", " ")):
            assert parser().parse_args(shlex.split(line, comments=True)).call
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def settings_table():
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for field in dataclasses.fields(kit.Config):
        kind, text = field.metadata["kind"], field.metadata["help"].partition(": auc,")[0]
        choices = f": {', '.join(f'`{word}`' for word in kind)}" if isinstance(kind, tuple) else ""
        default = "" if field.default is None else f"`{field.default}`"
        rows.append(f"| `{field.name}` | {default} | {text[0].upper()}{text[1:]}{choices} |")
    return "\n".join(rows)


def test_the_table_of_settings_is_current():
    assert settings_table() in (ROOT / "docs" / "reference.md").read_text(), f"Paste this:\n{settings_table()}"
