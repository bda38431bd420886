"""What the commands print and write. Nothing here reads its text as markup."""

import contextlib
import json
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

PLOT_SUFFIXES = (".png", ".svg", ".pdf")

Report = dict[str, Any]


class Failure(RuntimeError):
    """A command could not finish. Its message is all that the user needs."""


def check_outputs(*, data: Path | None = None, plot: Path | None = None) -> None:
    """Refuse, before any time is spent, a path that could not take the results."""
    if plot is not None and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"{plot}: a plot's name must end in one of {', '.join(PLOT_SUFFIXES)}")
    if data is not None and plot is not None and data.resolve() == plot.resolve():
        raise ValueError(f"{plot}: the data and the plot need a file each")
    for path in filter(None, (data, plot)):
        try:
            existed = os.path.lexists(path)
            path.open("a").close()
            if not existed:
                path.unlink()
        except OSError as error:
            raise ValueError(f"{path}: cannot be written: {error.strerror}") from error


def publish(
    report: Report,
    show: Callable[[Report], None],
    draw: Callable[[Report, Path], None],
    data: Path | None,
    plot: Path | None,
) -> None:
    """Print, write and draw the report. Each is tried even if another fails, as on a full disk."""
    with contextlib.ExitStack() as in_reverse:
        if plot:
            in_reverse.callback(draw, report, plot)
        if data:
            in_reverse.callback(lambda: data.write_text(json.dumps(report, indent=1) + "\n"))
        show(report)


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 0
) -> None:
    """Print a Markdown table, whose first `text_columns` are aligned left. No figure is ever cut to fit."""
    table = Table(box=box.MARKDOWN)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False, width=1000)
    with console.capture() as captured:
        console.print(table)
    print(f"\n{title}\n\n{captured.get().strip()}", flush=True)


def size_text(size: float) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return f"{size:.0f} B"


@contextlib.contextmanager
def progress_bar(title: str, visible: bool = True) -> Iterator[Callable[..., None]]:
    """Yield a function that takes `description`, `completed`, `total` or `advance`. It needs a terminal."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not (visible and console.is_terminal),
    ) as progress:
        task = progress.add_task(title, total=None)
        yield lambda **changes: progress.update(task, **changes)


@contextlib.contextmanager
def plot_grid(path: Path, title: str, rows: int, columns: int) -> Iterator[Any]:
    """Yield a `rows` by `columns` array of axes, then save them under one title and one legend."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):
        figure = Figure(figsize=(max(4.2 * columns, 8), 3.2 * rows + 1), layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False)
        lines = {
            label: line
            for axes in figure.axes
            for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(
            list(lines.values()), list(lines), loc="outside lower center", ncols=2 * max(columns, 2)
        )
        # matplotlib's own wrapping would read the text as mathematics.
        width = round(9 * figure.get_figwidth())
        figure.suptitle("\n".join(textwrap.fill(line, width) for line in title.splitlines()))
        figure.savefig(path, dpi=110)
