"""`stoker run`: one answer, on standard output."""

import os
import sys
from itertools import chain
from typing import Annotated

from typer import Argument, Option

import stoker
from stoker import places
from stoker.cli import options

_SECONDS_TO_FIND_A_WORKER = 1.0


def run(
    model: Annotated[str, Argument(help="A .gguf file, a checkpoint or owner/repo[:QUANT].")],
    prompt: Annotated[str, Argument(help="What to ask.")],
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    temperature: Annotated[float | None, Option(help="0 takes the likeliest token.")] = None,
    max_tokens: Annotated[int | None, Option(help="The longest answer, in tokens.")] = None,
    seed: Annotated[int | None, Option(help="Makes the answer repeatable.")] = None,
    offline: options.Offline = False,
) -> None:
    """Answer one prompt, with the running worker or else a private one."""
    messages = [{"role": "system", "content": system}] if system is not None else []
    messages.append({"role": "user", "content": prompt})
    with _find_worker(offline=offline) as client:
        from stoker.cli.progress import ProgressDisplay  # No other command should wait for rich.

        with ProgressDisplay() as display:
            stream = client.chat.completions.create(
                model=model,
                messages=messages,
                stream=True,
                temperature=temperature,
                max_tokens=max_tokens,
                seed=seed,
                on_progress=display.show,
            )
            first = next(stream)
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        for chunk in chain([first], stream):
            print(chunk.choices[0].delta.content or "", end="", flush=True)
        print(flush=True)
        if chunk.choices[0].finish_reason == "length" and max_tokens is None:
            print("warning: The answer ends here because the context is full.", file=sys.stderr)


def _find_worker(*, offline: bool) -> stoker.Client:
    if os.environ.get("STOKER_ENDPOINT"):
        return stoker.connect()
    endpoint = places.default_endpoint(places.find_home())
    if not offline and os.path.exists(endpoint.partition("://")[2]):
        client = stoker.connect(endpoint)
        try:
            client.keep_alive(timeout=_SECONDS_TO_FIND_A_WORKER)
        except stoker.StokerError:
            client.close()
        else:
            return client
    return stoker.spawn(offline=offline)
