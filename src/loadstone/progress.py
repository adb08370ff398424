"""Progress bars, on standard error and only on a terminal."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from loadstone.errors import printable

Advance = Callable[[int], None]

_REDRAW_SECONDS = 0.1

# A terminal has room for one live bar: nested and concurrent ones stay silent.
_terminal = threading.Lock()


@contextmanager
def progress(
    description: str, total: int | None, *, unit: Literal["bytes", "items"] = "items"
) -> Iterator[Advance]:
    """Yield a function that moves the bar forward by an amount."""
    if not (sys.stderr and sys.stderr.isatty() and _terminal.acquire(blocking=False)):
        yield lambda amount: None
        return
    try:
        from rich import progress as bars
        from rich.console import Console

        with bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.DownloadColumn() if unit == "bytes" else bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,  # its thread would keep workers from being forked
            transient=True,
            redirect_stdout=False,
        ) as bar:
            task, drawn = bar.add_task(printable(description), total=total), 0.0

            def advance(amount: int) -> None:
                nonlocal drawn
                bar.advance(task, amount)
                if time.monotonic() - drawn > _REDRAW_SECONDS:
                    drawn = time.monotonic()
                    bar.refresh()

            yield advance
    finally:
        _terminal.release()
