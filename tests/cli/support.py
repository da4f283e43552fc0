import json
import os
import signal
import socket
import sys
from contextlib import contextmanager

import pytest
from torch import distributed
from typer.testing import CliRunner

from picp_fast_cli import app
from tests.support import CONTEXT


def picp(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def picp_json(*arguments):
    result = picp(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=pytest.fail)


def _worker(arguments, environment, log):
    import torch

    import picp_fast as pf

    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    for descriptor, suffix in (1, ".out"), (2, ".err"):
        os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    torch.set_num_threads(1)
    pf.train.__kwdefaults__["checkpoint_seconds"] = 0
    pf.training.data.HELD_BYTES, pf.training.data.PART_BYTES = 0, 10**4
    app(arguments)


@contextmanager
def started(count, logs, *arguments, **environment):
    """Real processes, as torchrun starts them, but around a store that listens on the loopback alone."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    workers = [
        CONTEXT.Process(
            target=_worker, args=([*map(str, arguments)], environment | {"RANK": str(rank)}, logs / str(rank))
        )
        for rank in range(count)
    ]
    try:
        for worker in workers:
            worker.start()
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
        del store


def launched(count, logs, *arguments, **environment):
    """Each process's exit code, standard output and standard error."""
    with started(count, logs, *arguments, **environment) as workers:
        for worker in workers:
            worker.join(120)
        codes = [worker.exitcode for worker in workers]
    return codes, *(
        [(logs / f"{rank}.{kind}").read_text() for rank in range(count)] for kind in ("out", "err")
    )
