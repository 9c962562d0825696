"""`stoker bench`: measures a model's prefill and decode speed on this machine."""

import random
import time
from typing import Annotated

import msgspec
from typer import Option

import stoker
from stoker.cli import clients, options, terminal

_SAMPLE_TEXT = (
    "The stoker keeps a fire under the boiler by day and night, while ships cross oceans,"
    " trains climb mountains, and 4,096 lamps burn in every quiet harbour town."
)
"""Prompts are drawn at random from this text's tokens."""
_SHORT_PROMPT_TOKENS = 8


class BenchRun(msgspec.Struct, rename="camel"):
    """The speeds that one repetition of the benchmark measured."""

    prompt_tokens_per_second: float
    first_token_seconds: float
    tokens_per_second: float
    total_tokens_per_second: float
    """The combined decode speed of the concurrent streams."""


def bench(
    model: options.Model,
    prompt_tokens: Annotated[int, Option(min=2, help="Tokens in the prompt.")] = 512,
    tokens: Annotated[int, Option(min=2, help="Tokens to generate per answer.")] = 64,
    streams: Annotated[int, Option(min=1, max=128, help="Answers to generate at once.")] = 4,
    runs: Annotated[int, Option(min=1, help="Times to repeat the measurement.")] = 3,
    context: options.ContextSize = None,
    assignments: options.ModelOptions = None,
    as_json: options.Json = False,
    offline: options.Offline = False,
) -> None:
    """Measure a model's prefill and decode speed."""
    model_options = options.parse_model_options(assignments, context_window_size=context)
    with clients.connect_or_spawn(offline=offline) as client:
        info = clients.load_model(client, model, model_options)
        if prompt_tokens + tokens > info.context_size:
            raise stoker.ConfigError(
                f"--prompt-tokens and --tokens add up to more than the context, {info.context_size}"
            )
        if client.status().streams:
            terminal.print_warning("The worker has other work, which will lower these figures.")
        vocabulary = client.tokenize(_SAMPLE_TEXT)[1:]
        _generate(client, vocabulary, _SHORT_PROMPT_TOKENS, 2)  # Warm up.
        results = []
        for number in range(1, runs + 1):
            terminal.print_note(f"Run {number} of {runs}")
            results.append(_measure(client, vocabulary, prompt_tokens, tokens, streams))
    if as_json:
        workload = {"promptTokens": prompt_tokens, "tokens": tokens, "streams": streams}
        return terminal.print_json({"model": info, **workload, "runs": results})
    metrics = [
        (f"prefill {prompt_tokens} tokens", "tokens/s", 1),
        ("first token", "s", 2),
        (f"decode {tokens} tokens", "tokens/s", 1),
        (f"decode {streams} answers at once", "tokens/s", 1),
    ]
    series = zip(*map(msgspec.structs.astuple, results), strict=True)
    rows = [_row(*metric, values) for metric, values in zip(metrics, series, strict=True)]
    memory = terminal.format_bytes(info.memory_bytes)
    terminal.print_line(f"{info.model_id} on {info.device}, in {memory}\n")
    terminal.print_line(terminal.format_table([("TEST", "MEDIAN", "RANGE"), *rows]))


def _measure(
    client: stoker.Client, vocabulary: list[int], prompt_tokens: int, tokens: int, streams: int
) -> BenchRun:
    [single] = _generate(client, vocabulary, prompt_tokens, tokens)
    started = time.perf_counter()
    concurrent = _generate(client, vocabulary, _SHORT_PROMPT_TOKENS, tokens, streams)
    seconds = time.perf_counter() - started
    return BenchRun(
        single.extra.prefill_tokens_per_s,
        single.extra.time_to_first_token_s,
        single.extra.decode_tokens_per_s,
        sum(usage.completion_tokens for usage in concurrent) / seconds,
    )


def _generate(
    client: stoker.Client, vocabulary: list[int], prompt_tokens: int, tokens: int, count: int = 1
) -> list[stoker.Usage]:
    """Random prompts defeat prefix caching, and a high temperature defeats speculative decoding."""
    streams = [
        client.completions.create(
            prompt=random.choices(vocabulary, k=prompt_tokens),
            max_tokens=tokens,
            ignore_eos=True,
            temperature=2,
            stream=True,
            on_token=lambda _: None,  # A callback keeps a stream running while another is read.
        )
        for _ in range(count)
    ]
    usages = [chunk.usage for stream in streams for chunk in stream if chunk.usage]
    if any(usage.completion_tokens < tokens for usage in usages):
        raise stoker.AbortedError("An answer was cut short, so there is nothing to measure")
    return usages


def _row(label: str, unit: str, digits: int, values: tuple[float, ...]) -> tuple[str, ...]:
    from statistics import median

    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, median, max))
    return label, f"{middle} {unit}", f"{low} to {high}"
