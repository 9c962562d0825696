"""`stoker bench`: how fast a model is on this machine."""

import random
import time
from typing import Annotated

import msgspec
from typer import Option

import stoker
from stoker.cli import clients, loading, options, terminal

_WORDS = (
    "The stoker keeps a fire under the boiler by day and night, while ships cross oceans,"
    " trains climb mountains, and 4,096 lamps burn in every quiet harbour town."
)
_SHORT_PROMPT = 8


class Run(msgspec.Struct, rename="camel"):
    prompt_tokens_per_second: float
    first_token_seconds: float
    tokens_per_second: float
    total_tokens_per_second: float
    """Of all the streams at once."""


def bench(
    model: clients.Model,
    prompt_tokens: Annotated[int, Option(min=2, help="The prompt's length.")] = 512,
    tokens: Annotated[int, Option(min=2, help="Each answer's length.")] = 64,
    streams: Annotated[int, Option(min=1, max=128, help="Answers to make at once.")] = 4,
    runs: Annotated[int, Option(min=1, help="How often to repeat it.")] = 3,
    context: loading.Context = None,
    settings: loading.Settings = None,
    as_json: terminal.Json = False,
    offline: options.Offline = False,
) -> None:
    """Measure how fast a model reads and writes."""
    chosen = loading.read_options(settings, context_window_size=context)
    with clients.any_worker(offline=offline) as client:
        info = loading.load(client, model, chosen)
        if prompt_tokens + tokens > info.context_size:
            raise stoker.ConfigError(
                f"--prompt-tokens and --tokens add up to more than the context, {info.context_size}"
            )
        if client.status().streams:
            terminal.warn("The worker has other work, which will lower these figures.")
        vocabulary = client.tokenize(_WORDS)[1:]
        _generate(client, vocabulary, _SHORT_PROMPT, 2)  # To warm up.
        measured = []
        for number in range(1, runs + 1):
            terminal.note(f"Run {number} of {runs}")
            measured.append(_measure(client, vocabulary, prompt_tokens, tokens, streams))
    if as_json:
        shape = {"promptTokens": prompt_tokens, "tokens": tokens, "streams": streams}
        return terminal.say_json({"model": info, **shape, "runs": measured})
    labels = [
        (f"read a prompt of {prompt_tokens}", "tokens/s", 1),
        ("first token", "s", 2),
        (f"write {tokens} tokens", "tokens/s", 1),
        (f"write {streams} answers at once", "tokens/s", 1),
    ]
    figures = zip(*map(msgspec.structs.astuple, measured), strict=True)
    rows = [_row(*label, each) for label, each in zip(labels, figures, strict=True)]
    terminal.say(f"{info.model_id} on {info.device}, in {terminal.size(info.memory_bytes)}\n")
    terminal.say(terminal.columns([("TEST", "MEDIAN", "RANGE"), *rows]))


def _measure(
    client: stoker.Client, vocabulary: list[int], prompt_tokens: int, tokens: int, streams: int
) -> Run:
    [alone] = _generate(client, vocabulary, prompt_tokens, tokens)
    began = time.perf_counter()
    together = _generate(client, vocabulary, _SHORT_PROMPT, tokens, streams)
    total = sum(each.completion_tokens for each in together) / (time.perf_counter() - began)
    timed = alone.extra
    return Run(
        timed.prefill_tokens_per_s, timed.time_to_first_token_s, timed.decode_tokens_per_s, total
    )


def _generate(
    client: stoker.Client, vocabulary: list[int], prompt_tokens: int, tokens: int, count: int = 1
) -> list[stoker.Usage]:
    """Random prompts and hot sampling leave nothing for the cache to recall or drafts to guess."""
    streams = [
        client.completions.create(
            prompt=random.choices(vocabulary, k=prompt_tokens),
            max_tokens=tokens,
            ignore_eos=True,
            temperature=2,
            stream=True,
            on_token=lambda _: None,  # With this, a stream runs on while another is being read.
        )
        for _ in range(count)
    ]
    usages = [chunk.usage for stream in streams for chunk in stream if chunk.usage]
    if any(each.completion_tokens < tokens for each in usages):
        raise stoker.AbortedError("An answer was cut short, so there is nothing to measure")
    return usages


def _row(label: str, unit: str, digits: int, values: tuple[float, ...]) -> tuple[str, ...]:
    from statistics import median

    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, median, max))
    return label, f"{middle} {unit}", f"{low} to {high}"
