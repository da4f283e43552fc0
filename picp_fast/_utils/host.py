"""The room that this machine has for large data."""

import os
from pathlib import Path


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def scratch_folder() -> Path:
    """/tmp is often in memory itself, and /var/tmp is meant for large files."""
    return Path(os.getenv("TMPDIR") or "/var/tmp")
