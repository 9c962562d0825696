"""`stoker batch`: answers a file of requests, and goes on where an earlier run stopped."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import stoker
from stoker.cli import clients, options, progress, terminal
from stoker.core.logs import start_logging
from stoker_protocol.results import describe_suspensions
from stoker_protocol.settings import Limits

if TYPE_CHECKING:
    from stoker.batch.output import BatchOutput

_REFRESH_SECONDS = 0.2


def batch(
    model: options.Model,
    file: Annotated[Path, Argument(help="Requests in the JSON Lines of OpenAI's Batch API.")],
    output_path: Annotated[
        Path, Option("--output", metavar="FILE", help="Where to add the answers.")
    ],
    parallel: Annotated[
        int, Option(metavar="COUNT", min=1, max=256, help="How many requests are open at once.")
    ] = 16,
    context: options.ContextSize = None,
    assignments: options.ModelOptions = None,
    offline: options.Offline = False,
) -> None:
    """Answer a file of requests in the background. Run it again to go on where it stopped."""
    import anyio

    from stoker.batch.output import open_output
    from stoker.batch.requests import BatchRequests
    from stoker.batch.runner import BatchRunner

    model_options = options.parse_model_options(assignments, context_window_size=context)
    start_logging("INFO" if terminal.is_debugging() else "WARN", "text")
    with ExitStack() as stack:
        requests = stack.enter_context(closing(BatchRequests(file)))
        requests.read()
        output = stack.enter_context(open_output(output_path))
        output.recover(requests)
        if output.answered:
            terminal.print_note(f"{output.answered} of {requests.count} are answered already.")
        client = stack.enter_context(clients.connect_or_spawn(offline=offline))
        entry, info = clients.load_entry(client, model, model_options)
        output.set_model(info.digest)
        limits = Limits(max_frame_bytes=client.keep_alive().max_frame_bytes)
        runner = BatchRunner(client._connection, entry, limits)
        stack.enter_context(_show_progress(client, output, requests.count))
        anyio.run(runner.run, requests.unanswered(), output, parallel)
    terminal.print_line(f"Answered {terminal.format_count(output.answered, 'request')}")
    if output.failed:
        terminal.print_warning(f"{output.failed} failed. Each has its error in {output_path}.")


@contextmanager
def _show_progress(client: stoker.Client, output: "BatchOutput", total: int) -> Iterator[None]:
    """Keep a bar up to date on a terminal, and say when the worker is suspended."""
    bars = progress.start_bars() if terminal.supports_ansi(sys.stderr) else None
    task = bars.add_task("", total=total, completed=output.answered, size="") if bars else None
    done = threading.Event()

    def refresh() -> None:
        last_text = ""
        while True:
            suspensions = client._connection.suspensions
            text = describe_suspensions(suspensions) if suspensions else "Answering"
            if bars and task is not None:
                count = f"{output.answered}/{total}" + f", {output.failed} failed" * bool(
                    output.failed
                )
                bars.update(task, description=text, completed=output.answered, size=count)
            elif suspensions and text != last_text:
                terminal.print_note(f"{text}. Waiting.")
            last_text = text
            if done.wait(_REFRESH_SECONDS):
                return

    (thread := threading.Thread(target=refresh, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if bars:
            bars.stop()
