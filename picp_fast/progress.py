"""The progress bar of every long job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def progress_bar(
    title: str, total: int, *, done: int = 0, visible: bool = True
) -> Iterator[Callable[..., None]]:
    """Draws on standard error. Call the result as `update(advance=1)` or `update(status="text")`."""
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description:<10}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=console.Console(stderr=True, quiet=not visible),
        refresh_per_second=2,  # drawing holds the GIL, which stalls the job
        redirect_stdout=False,
        disable=not visible,
    ) as bar:
        yield partial(bar.update, bar.add_task(title, total=total, completed=done, status=""))
