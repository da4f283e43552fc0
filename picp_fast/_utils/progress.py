"""The progress bar of every long job."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

LOG_SECONDS = 30


@contextmanager
def progress_bar(
    title: str, total: int | None, *, done: int = 0, visible: bool = True
) -> Iterator[Callable[..., None]]:
    """Draws on standard error. Call the result as `update(advance=1)` or `update(status="text")`."""
    if not visible:
        yield lambda **_: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description:<11}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=console.Console(stderr=True),
        refresh_per_second=2,  # drawing holds the GIL, which stalls the job
        redirect_stdout=False,
    ) as bar:
        task, logged_at = bar.add_task(title, total=total, completed=done, status=""), time.monotonic()

        def update(**changes: Any) -> None:
            nonlocal logged_at
            bar.update(task, **changes)
            # In a log file, rich draws only the last state.
            if time.monotonic() - logged_at > LOG_SECONDS and not bar.console.is_terminal:
                bar.console.print(bar.get_renderable())
                logged_at = time.monotonic()

        yield update
