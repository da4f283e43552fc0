"""The process's resident memory, in bytes. For Linux with glibc."""

import ctypes
import re
from pathlib import Path

import picp_fast as pf


def reset_peak() -> int:
    """Gives back what the allocators keep, and returns what is left."""
    pf.ops.release_memory()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def peak() -> int:
    return _status("VmHWM")


def _status(line: str) -> int:
    return 1024 * int(re.findall(rf"{line}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
