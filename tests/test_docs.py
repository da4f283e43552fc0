"""The README and the docs, as a reader follows them: examples run, commands parse and links arrive."""

import re
import shlex
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
import typer

import picp_fast as pf
from picp_fast_cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# These have tests of their own, which run the examples and check what they give.
RUN_ELSEWHERE = {"darcy-files.md", "reproduce.md", "your-files.md"}
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    """Each block's code, after as many empty lines as give errors the page's line numbers."""
    text = page.read_text("utf-8")
    found = (block for block in _BLOCK.finditer(text) if block[1] in languages)
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in found]


def readers_own():
    """What an example may take as given: the reader's own samples, models and functions."""
    physics, x = pf.Diffusion(pf.Channel(0), 1.0), torch.rand(260, 1, 12, 12) + 0.5
    y = physics.solve(x)
    first, second, third = (pf.FNO(1, 1, (4, 4), width=8, dropout=0.1).eval() for _ in range(3))
    return {
        "x": x[:120],
        "y": y[:120],
        "x_calibration": x[140:],
        "y_calibration": y[140:],
        **dict.fromkeys(["x_new", "x_test", "x_now"], x[120:140]),
        **dict.fromkeys(["y_test", "y_now"], y[120:140]),
        **dict.fromkeys(["model", "first"], first),
        **dict.fromkeys(["physics", "my_residual"], physics),
        "second": second,
        "third": third,
        "their_model": import_module("neuralop.models").FNO((4, 4), 1, 1, hidden_channels=8),
        "prediction": 0.9 * y[:120],
        "new_prediction": 0.9 * y[120:140],
        "scores": y.abs(),
        "ratio": lambda x: x.mean((1, 2, 3)),
        "coarse_solver": lambda x, residual: residual / 100,
        "pf": pf,
    }


@pytest.mark.filterwarnings("ignore::UserWarning")  # the samples here are few
@for_each_page
def test_the_python_examples_run_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pf, "train", partial(pf.train, epochs=1))
    names = readers_own()
    for code in blocks(page, "python"):
        example = compile(code, page, "exec")
        if page.name not in RUN_ELSEWHERE:
            exec(example, names)


@for_each_page
def test_the_commands_and_their_options_exist(page):
    commands = typer.main.get_command(app).commands
    text = "".join(blocks(page, "", "sh")).replace("\\\n", "")
    for line in re.findall(r"(?m)(?:^picp|-m picp_fast) (.*)", text):
        name, *arguments = shlex.split(line, comments=True)
        _, left_over, _ = commands[name].make_parser(typer.Context(commands[name])).parse_args(arguments)
        assert not left_over
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"))
    assert set(re.findall(r"(?m)^make ([\w-]+)", text)) <= set(targets)
    assert set(re.findall(r"`make ([\w-]+)", page.read_text("utf-8"))) <= set(targets)


@for_each_page
def test_links_lead_to_files_and_headings(page):
    def prose(page):
        return _BLOCK.sub("", page.read_text("utf-8"))

    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
