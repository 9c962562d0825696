"""Shows a call's progress on standard error: bars on a terminal, and a line a stage elsewhere."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bars

from stoker_protocol.results import Progress

_SLOW_STAGES = ("download", "import")


class ProgressDisplay:
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[size]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {}

    def show(self, progress: Progress) -> None:
        if progress.stage not in self._tasks:
            self._tasks[progress.stage] = self._bars.add_task(progress.text, total=1, size="")
            if self._bars.disable and progress.stage in _SLOW_STAGES:
                self._console.print(progress.text, markup=False, soft_wrap=True)
        size = ""
        if progress.total and progress.stage in _SLOW_STAGES:
            size = f"{(progress.completed or 0) / 1e6:,.0f} of {progress.total / 1e6:,.0f} MB"
        self._bars.update(self._tasks[progress.stage], completed=progress.progress, size=size)

    def __enter__(self) -> Self:
        if not self._bars.disable:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()
