"""Shows the progress of downloads, model loads and prefill on standard error."""

import sys
import threading
from typing import TYPE_CHECKING, Self

from stoker.cli import terminal
from stoker.cli.terminal import format_bytes
from stoker_protocol.results import Progress

if TYPE_CHECKING:
    from rich.progress import Progress as Bars
    from rich.progress import TaskID

_SLOW_STAGES = ("download", "import")
_BAR_DELAY_SECONDS = 0.3  # A bar for a shorter wait would only flicker.


class ProgressDisplay:
    """Progress bars on a terminal, and otherwise one line for each slow stage.

    `show` runs on the call's callback thread. After the `with` block, it shows only suspensions.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closed = self._suspended = False
        self._bars: Bars | None = None
        self._tasks: dict[str, TaskID] = {}
        self._announced: set[str] = set()

    def show(self, progress: Progress) -> None:
        slow = progress.stage in _SLOW_STAGES
        with self._lock:
            was_suspended, self._suspended = self._suspended, progress.suspended
            if progress.suspended and not was_suspended:
                # After the block, an answer is being printed, and its line may be open.
                terminal.print_note("\n" * self._closed + f"{progress.text}. Waiting.")
            if self._closed or progress.suspended:
                return
            if terminal.supports_ansi(sys.stderr):
                if slow or self._bars or progress.time_elapsed > _BAR_DELAY_SECONDS:
                    self._draw(progress)
            elif slow and progress.stage not in self._announced:
                self._announced.add(progress.stage)
                terminal.print_note(progress.text)

    def _draw(self, progress: Progress) -> None:
        bars = self._bars = self._bars or start_bars()
        if progress.stage not in self._tasks:
            self._tasks[progress.stage] = bars.add_task(
                terminal.escape_controls(progress.text), size=""
            )
        task, size = self._tasks[progress.stage], ""
        if progress.total and progress.stage in _SLOW_STAGES:
            size = f"{format_bytes(progress.completed or 0)}/{format_bytes(progress.total)}"
            if speed := bars.tasks[task].speed:
                size += f" {format_bytes(speed * progress.total)}/s"
        bars.update(task, total=1, completed=progress.progress, size=size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            if self._bars:
                self._bars.stop()


def start_bars() -> "Bars":
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    console = Console(stderr=True)
    # Leave room for the echo of Ctrl-C. If it wrapped the line, the bar would not be erased.
    console.width -= len(" ^C")
    bars = progress.Progress(
        progress.TextColumn(
            "{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=2)
        ),
        progress.BarColumn(None, table_column=Column(ratio=1)),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[size]}"),
        progress.TimeRemainingColumn(compact=True),
        console=console,
        expand=True,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bars.start()
    return bars
