import pytest
from typer.testing import CliRunner

from bench.paper import Results
from bench.paper.__main__ import app


@pytest.fixture(scope="session")
def command():
    return lambda *arguments: CliRunner().invoke(app, [*map(str, arguments)])


@pytest.fixture(scope="session")
def smoke_folder(tmp_path_factory, command):
    out = tmp_path_factory.mktemp("paper")
    result = command("smoke", "--out", out)
    assert result.exit_code == 0, result.exception
    return out


@pytest.fixture(scope="session")
def smoke(smoke_folder):
    return Results.load(smoke_folder / "smoke" / "results.json")
