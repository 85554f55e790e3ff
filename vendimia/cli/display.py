"""Progress on standard error, tables on standard output. Users' text is never read as markup."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, is_dataclass
from typing import Any

from vendimia import progress
from vendimia.caching import remove_temporary_folder

LOG_EVERY = 20  # seconds between progress lines when there is no terminal to draw bars on


@contextmanager
def showing_progress() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    open_bars: dict[str, tuple[TaskID, float, float]] = {}  # each bar's id, start time and time of its last log line
    lock = threading.Lock()

    def show(event: progress.Event) -> None:
        if not event.total:
            console.print(event.text)
            return
        with lock:
            now = time.monotonic()
            if event.text not in open_bars:
                open_bars[event.text] = bars.add_task(event.text, total=event.total), now, now
            bar, started, logged = open_bars[event.text]
            bars.update(bar, completed=event.done, total=event.total)
            if event.done >= event.total:
                bars.remove_task(open_bars.pop(event.text)[0])
                if now - started >= 2:
                    console.print(f"{event.text}: {event.total:,} in {now - started:.0f}s", style="dim")
            elif not console.is_terminal and event.done and now - logged >= LOG_EVERY:
                left = (now - started) * (event.total - event.done) / event.done
                console.print(f"{event.text}: {event.done:,}/{event.total:,}, {left:.0f}s left")
                open_bars[event.text] = bar, started, now

    with progress.listening(show), bars if console.is_terminal else nullcontext():
        yield


@contextmanager
def until_interrupted() -> Iterator[None]:
    """End the process after a server. A background thread may be in ONNX Runtime, which aborts if Python shuts down."""
    with suppress(KeyboardInterrupt):
        yield
    sys.stdout.flush()
    remove_temporary_folder()
    os._exit(0)


def print_json(value: object) -> None:
    def plain(each: Any) -> object:
        return asdict(each) if is_dataclass(each) and not isinstance(each, type) else str(each)

    print(json.dumps(value, indent=2, ensure_ascii=False, default=plain))


def print_table(rows: Sequence[Mapping[str, str]], caption: str | None = None) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, caption=caption, caption_justify="left")
    for heading in rows[0]:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row.values()))
    Console(width=None if sys.stdout.isatty() else 200).print(table)
