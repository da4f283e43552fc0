"""How a command ends when it does not succeed: one line, an exit code, and no litter."""

import io
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

# What bad input, a full disk or a lack of memory raise. Anything else is a fault, and keeps its traceback.
EXPECTED = ValueError, TypeError, OSError, RuntimeError, ImportError, FloatingPointError, MemoryError


def one_line(error: BaseException) -> str:
    """The message and its notes. Only a formula keeps its own lines, so that the mark under it stays put."""
    text = str(error) if isinstance(error, EXPECTED) else repr(error)
    lines = [text] if re.search(r"(?m)^ *\^+$", text) else text.splitlines()
    notes = [f"({note})" for note in getattr(error, "__notes__", ())]
    return " ".join([*lines, *notes]) or type(error).__name__


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Warnings take one line too. SIGTERM unwinds as Ctrl-C does, so that partial files are removed."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot take α
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        yield
    except EXPECTED as error:
        typer.echo(f"Error: {one_line(error)}", err=True)
        raise typer.Exit(1) from error
    finally:
        signal.signal(signal.SIGTERM, handler)
        warnings.formatwarning = format_warning
