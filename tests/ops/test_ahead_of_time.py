import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import picp_fast as pf

pytest.importorskip("triton")

SHARED_MEMORY = {
    80: 163 * 1024,
    90: 227 * 1024,
}  # the most that a block may have, from CUDA's programming guide


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """What was compiled for each architecture, in new processes, since the interpreter cannot compile."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    logs = {architecture: tmp_path_factory.mktemp("cubins") / "log" for architecture in SHARED_MEMORY}
    workers = []
    for architecture, log in logs.items():
        with log.open("w") as file:
            command = [sys.executable, "-m", "tests.ops.ahead_of_time", str(architecture)]
            workers.append(subprocess.Popen(command, env=environment | {"OMP_NUM_THREADS": "1"}, stdout=file))
    assert [worker.wait() for worker in workers] == [0, 0]
    return {
        architecture: [*map(json.loads, log.read_text().splitlines())] for architecture, log in logs.items()
    }


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_kernel_compiles(compiled, architecture):
    source = "".join(path.read_text() for path in Path(pf.ops.__file__).parent.rglob("*.py"))
    jitted = re.findall(r"@triton\.jit[^@]*?\ndef (\w+)\(", source)
    kernels = {
        name for name in jitted if len(re.findall(rf"\b{name}\(", source)) == jitted.count(name)
    }  # not called
    assert len(kernels) > 10
    assert kernels <= {row["kernel"] for row in compiled[architecture]}


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_kernels_fit_in_shared_memory(compiled, architecture):
    assert [row for row in compiled[architecture] if row["shared"] > SHARED_MEMORY[architecture]] == []


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_main_configurations_do_not_spill(compiled, architecture):
    assert [row for row in compiled[architecture] if row["main"] and row["spilled"]] == []
