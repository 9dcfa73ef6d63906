import logging
import re
import shlex

import pytest
import torch
from frontend import graphs
from manual import DOCS, run_samples, samples

import hotpass
from hotpass._commands import main

PAGES = [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]


@pytest.mark.parametrize(
    "page",
    [
        "api",
        "executors",
        "explain",
        "float8",
        "loops",
        "migrating",
        "recurrences",
        "troubleshooting",
        "whole-step",
    ],
)
def test_python_samples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])
    model = hotpass.compile(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()))
    try:
        run_samples(f"{page}.md", torch=torch, hotpass=hotpass, model=model, batch=torch.ones(4, 8))
    finally:
        logging.getLogger("hotpass").setLevel(logging.NOTSET)
    assert graphs() > 0


def test_commands_are_well_formed():
    blocks = "".join(code for page in PAGES for _, code in samples(page, "console"))
    commands = re.findall(r"^\$ (?:.* -m )?hotpass (.*)", blocks, re.MULTILINE)
    assert commands
    for command in commands:
        assert main._parser().parse_args(shlex.split(command, comments=True)).run


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings)}

    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for name, anchor in re.findall(r"\]\(([\w./-]*\.md|(?=#))#?([\w-]*)\)", text):
            assert anchor in anchors(page.parent / name if name else page), (page.name, name)
