from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest
import torch

import picp_fast as pf
from picp_fast.scenarios import SCENARIOS, cache

DARCY = SCENARIOS["darcy"]


@dataclass
class Counted:
    blocks: int = field(default=0, repr=False)

    def __call__(self, *arguments):
        self.blocks += 1
        return DARCY.draw(*arguments)


@pytest.fixture
def scenario():
    return replace(DARCY, draw=Counted())


def generate(scenario, folder, count=40, **options):
    return torch.cat(scenario.generate(count, **{"resolution": 4, "cache": folder} | options))


def test_blocks_are_drawn_once_and_a_larger_count_extends_them(scenario, tmp_path):
    ticks = []
    generate(scenario, tmp_path, 3)
    fields = generate(scenario, tmp_path, on_field=lambda: ticks.append(1))
    assert torch.equal(fields, generate(DARCY, None))
    assert torch.equal(fields, generate(scenario, tmp_path))
    assert (scenario.draw.blocks, len(ticks)) == (2, 40)


def test_whatever_changes_the_fields_changes_the_folder(scenario, tmp_path, monkeypatch):
    for options in {}, {"seed": 1}, {"resolution": 5}:
        generate(scenario, tmp_path, 1, **options)
    generate(replace(scenario, physics=pf.Diffusion()), tmp_path, 1)
    monkeypatch.setattr(cache, "_code", lambda: "edited")
    generate(scenario, tmp_path, 1)
    assert scenario.draw.blocks == len(list(tmp_path.iterdir())) == 5


def test_other_kernels_count_as_other_code(tmp_path, monkeypatch):
    kernels = SimpleNamespace(submodule_search_locations=[tmp_path])
    before = cache._code.__wrapped__()
    monkeypatch.setattr(cache, "find_spec", lambda name: None)
    without = cache._code.__wrapped__()
    monkeypatch.setattr(cache, "find_spec", lambda name: kernels)
    (tmp_path / "baseline.so").write_bytes(b"another solver")
    assert len({before, without, cache._code.__wrapped__()}) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, other: content[:-9],
        lambda content, other: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content, other: content.replace(b'"version":"1"', b'"version":"2"'),
        lambda content, other: other,
    ],
    ids=["cut", "one bit", "newer", "another block"],
)
def test_a_damaged_block_is_drawn_again(scenario, tmp_path, damage):
    expected, (first, second) = generate(scenario, tmp_path), sorted(tmp_path.glob("*/*"))
    first.write_bytes(damage(first.read_bytes(), second.read_bytes()))
    assert all(torch.equal(generate(scenario, tmp_path), expected) for _ in range(2))
    assert scenario.draw.blocks == 3


def test_a_folder_that_cannot_be_written_loses_nothing(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="not cached") as caught:
        assert torch.equal(generate(DARCY, tmp_path / "file"), generate(DARCY, None))
    assert len(caught) == 1
