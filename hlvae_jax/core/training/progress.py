"""The progress bar of training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def open_progress_bar(total: int, *, show: bool | None) -> Iterator[Callable[[int, str], None]]:
    """Yield `report_fn(completed, description)`, which updates a bar of `total` steps on stderr.

    With `show=None`, the bar is displayed only on a terminal or in a notebook.
    """
    from rich.console import Console  # slow to import, and only training needs it
    from rich.progress import Progress

    console = Console(stderr=True)
    if show is None:
        show = console.is_terminal or console.is_jupyter
    if not show:
        yield lambda completed, description: None
        return
    with Progress(console=console, refresh_per_second=2, redirect_stdout=False) as bar:
        task_id = bar.add_task("compiling", total=total)

        def report_progress(completed: int, description: str) -> None:
            bar.update(task_id, completed=completed, description=description)

        yield report_progress
