"""Terminal output that the commands and benchmarks share. All text is literal, never markup."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from sparsesync.control.errors import printable

ShowStatus = Callable[[str], None]

MAX_CELL_LENGTH = 300


@contextmanager
def progress() -> Iterator[ShowStatus]:
    """Yield a function that says what is going on: a live line on a terminal, else a log."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        yield lambda text: console.print(f"... {printable(text)}")
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # Printed lines go above the live one, unless standard output is not the terminal.
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=Console().is_terminal,
    ) as live:
        task = live.add_task("")
        yield lambda text: live.update(task, description=printable(text))


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: bool = False
) -> list[str]:
    """Lines that are never wrapped. With `numeric`, columns after the first align to the right."""
    lines = [[printable(cell, MAX_CELL_LENGTH) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    align = str.rjust if numeric else str.ljust
    return [
        "  ".join([first.ljust(widths[0]), *map(align, others, widths[1:])]).rstrip()
        for first, *others in lines
    ]


def size(nbytes: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= factor:
            return f"{number(nbytes / factor)} {unit}"
    return f"{nbytes:.0f} B"


def duration(seconds: float) -> str:
    for unit, factor in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= factor:
            return f"{number(seconds / factor)} {unit}"
    return f"{number(seconds * 1e6)} µs"


def number(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
