import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import picp_fast as pf

pytest.importorskip("triton")

from tests.ops.ahead_of_time import SHARED_MEMORY, TUNED

# The card with the least shared memory, and the one that the tiles were tuned on. `make test-cards` has all.
QUICK = [86, 90]


def compiled(architecture, *works):
    """A row for each kernel, from a new process, since the interpreter cannot compile."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.ahead_of_time", str(architecture), *works]
    output = subprocess.check_output(command, env=environment | {"OMP_NUM_THREADS": "1"}, text=True)
    return [*map(json.loads, output.splitlines())]


def assert_complete_and_within_limits(rows, architecture):
    source = "".join(path.read_text() for path in Path(pf.ops.__file__).parent.rglob("*.py"))
    jitted = re.findall(r"@triton\.jit[^@]*?\ndef (\w+)\(", source)
    never_called = {name for name in jitted if len(re.findall(rf"\b{name}\(", source)) == jitted.count(name)}
    assert len(never_called) > 10
    assert never_called <= {row["kernel"] for row in rows}
    assert max(row["shared"] for row in rows) <= SHARED_MEMORY[architecture] * 1024
    if architecture in TUNED:
        assert [
            row for row in rows if row["spilled"] and row["work"] in ("benchmark_shapes", "other_ops")
        ] == []


@pytest.mark.parametrize("architecture", QUICK)
def test_every_kernel_compiles_and_fits(architecture):
    assert_complete_and_within_limits(compiled(architecture, "other_ops", "largest_tiles"), architecture)


@pytest.mark.large
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_launch_compiles_and_fits(architecture):
    rows = compiled(architecture, "--all", "benchmark_shapes", "other_ops", "largest_tiles", "other_shapes")
    assert_complete_and_within_limits(rows, architecture)
