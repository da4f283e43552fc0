"""The README and the docs, as a reader follows them: examples run, commands parse and links arrive."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

import picp_fast as pf
from picp_fast.physics import STORABLE
from picp_fast_cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# These have tests of their own, which run the examples and check what they give.
RUN_ELSEWHERE = {"reproduce.md", "rollouts.md", "tutorial.md", "your-files.md"}
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def blocks(page, *languages):
    """Each block's code, after as many empty lines as give errors the page's line numbers."""
    text = page.read_text("utf-8")
    found = (block for block in _BLOCK.finditer(text) if block[1] in languages)
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in found]


@pytest.fixture(autouse=True)
def _examples_leave_no_storable_class():
    yield
    for name in [name for name, kind in STORABLE.items() if kind.__module__ == __name__]:
        del STORABLE[name]


@for_each_page
def test_the_python_examples_run_from_top_to_bottom_with_nothing_given(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, names = pf.train, {"__name__": __name__}
    monkeypatch.setattr(pf, "train", lambda *data, **options: train(*data, **options | {"epochs": 1}))
    for code in blocks(page, "python"):
        example = compile(code, page, "exec")
        if page.name not in RUN_ELSEWHERE:
            exec(example, names)


def test_the_tutorial_prints_what_it_shows_and_draws_its_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(str(ROOT / "docs" / "figures" / "tutorial.py"))
    shown, printed = script["PAGE"].read_text("utf-8"), script["run"]()
    number = re.compile(r"(\d+\.?\d*)(%?)")
    assert number.sub("", printed) == number.sub("", shown)
    # Training rounds differently on each processor.
    for (ours, is_share), (theirs, _) in zip(number.findall(printed), number.findall(shown), strict=True):
        assert float(ours) == pytest.approx(float(theirs), **{"abs": 3} if is_share else {"rel": 0.1})
    assert {path.name for path in Path().glob("*.png")} == {
        "band.png",
        *re.findall(r"figures/(.*?)\)", shown),
    }


def test_the_api_reference_has_every_public_name():
    pages = "".join(page.read_text("utf-8") for page in PAGES if page.parent.name == "api")
    listed = set(re.findall(r"(?m)^::: picp_fast\.(.*)", pages))
    assert {*pf.__all__, *(f"ops.{name}" for name in pf.ops.__all__)} - listed == {"ops", "ops.backend"}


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
