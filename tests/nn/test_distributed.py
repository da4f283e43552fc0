import os
import subprocess
import sys

import torch

import picp_fast as pf
from tests.adapters.support import Block
from tests.nn.support import small_fno

WORKER = """
import os, sys, torch
from torch import distributed
rank, folder = int(sys.argv[1]), sys.argv[2]
distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
model, x = torch.load(f"{folder}/job.pt", weights_only=False)
wrapped = torch.nn.parallel.DistributedDataParallel(model)
for _ in range(2):
    model.zero_grad()
    wrapped(x.chunk(2)[rank]).square().mean().backward()
torch.save([p.grad for p in model.parameters()], f"{folder}/{rank}.pt")
distributed.barrier()
os._exit(0)  # gloo's threads sometimes abort in the interpreter's shutdown, with a plain torch model too
"""


def test_two_processes_match_one(tmp_path):
    """Our own model, pickled, and then an accelerated one."""
    model = torch.nn.Sequential(small_fno(), torch.nn.Conv2d(3, 4, 1), pf.accelerate(Block(), strict=True))
    x = torch.randn(4, 2, 8, 8)
    torch.save((model, x), tmp_path / "job.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, rank, tmp_path], env=environment) for rank in "01"
    ]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    model(x).square().mean().backward()
    for parameter, gradient in zip(model.parameters(), torch.load(tmp_path / "1.pt"), strict=True):
        assert (gradient - parameter.grad).norm() < 1e-5 * parameter.grad.norm()
