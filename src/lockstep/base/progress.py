"""Draws progress bars on standard error when it is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. A total of None is not known."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        progress.console.show_cursor()  # a worker that is killed could not bring it back
        task = progress.add_task(label, total=total, completed=done)
        yield lambda amount: progress.advance(task, amount)
