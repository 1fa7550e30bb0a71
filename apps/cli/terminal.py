"""Progress on standard error, and tables on standard output."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from hfi.apps.escaping import escape_unprintable


def create_progress_bar() -> Progress:
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # rows that are piped must stay on standard output
        disable=not sys.stderr.isatty(),
    )


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_unprintable(str(cell))) for cell in row))
    if table.row_count:
        print(f"\n{title}")
        Console(width=1000).print(table)  # wide enough that no cell is truncated
