"""The room that this machine has for large data."""

import os
import sys
import tempfile
from pathlib import Path


def memory_bytes() -> int:
    """The size of this machine's physical memory."""
    import psutil

    return psutil.virtual_memory().total


def scratch_folder() -> Path:
    """Where large temporary files go. On Linux /tmp is often in memory itself, and /var/tmp is not."""
    return Path(os.getenv("TMPDIR") or ("/var/tmp" if sys.platform == "linux" else tempfile.gettempdir()))
