"""`picp check`."""

import json
from dataclasses import asdict

import typer

from picp_fast._utils import private
from picp_fast._utils.files import for_json
from picp_fast.check import TOLERANCE, Result, check_kernels
from picp_fast_cli.job import REPORT_VERSION
from picp_fast_cli.machine import choose_device

_ROW = "{:<36}{:<8}{:<11}{:>8}{:>10}  {}"
_HEADER = _ROW.format("op", "device", "backend", "error", "speed-up", "").rstrip()


def check(devices: list[str] | None, as_json: bool) -> None:
    """Print each op's result as it finishes, and fail unless all passed."""
    results: list[Result] = []
    for result in check_kernels([*map(choose_device, devices)] if devices else None):
        if not as_json:
            typer.echo(_row(result) if results else f"{_HEADER}\n{_row(result)}")
        results.append(result)
    failed, missing = sum(not result.passed for result in results), sorted(private.MISSING)
    if as_json:
        rows = [asdict(r) | {"device": str(r.device), "passed": r.passed} for r in results]
        report = {"version": REPORT_VERSION, "passed": not failed, "results": rows, "missing": missing}
        typer.echo(json.dumps(for_json(report)))
    else:
        typer.echo(f"Errors are relative, and may be {TOLERANCE:g}. Speed-ups are over the portable path.")
        if missing:
            typer.echo(f"This torch lacks {', '.join(missing)}, which costs speed.")
    if failed:
        raise RuntimeError(f"{failed} of {len(results)} checks failed")


def _row(result: Result) -> str:
    speedup = "" if result.speedup is None else f"{result.speedup:.1f}x"
    verdict = "ok" if result.passed else " ".join(["FAILED", *(result.failure or "").splitlines()[:1]])
    return _ROW.format(result.op, str(result.device), result.backend, f"{result.error:.0e}", speedup, verdict)
