"""Runs test functions in real processes, which are forked from one that has loaded torch."""

import os
import pickle
import sys
from datetime import timedelta

import torch
from torch import distributed

from tests.support import CONTEXT


def _member(function, rank, size, folder, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", timedelta(seconds=60)
    distributed.init_process_group("gloo", store, timeout, world_size=size, rank=rank)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(function(rank, size, *arguments)))
    distributed.barrier()


def in_group(size, folder, function, *arguments):
    """Each rank's result of `function(rank, size, *arguments)`, or None if it died."""
    folder.mkdir()
    members = [
        CONTEXT.Process(target=_member, args=(function, r, size, folder, arguments)) for r in range(size)
    ]
    try:
        for member in members:
            member.start()
        for member in members:
            member.join(120)
    finally:
        for member in members:
            member.kill()
    paths = [folder / f"{rank}.pickle" for rank in range(size)]
    return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
