"""Measures how much other work slows a client.

The other work is background requests, a flood of streams from another client, a program that keeps
a core busy, and idle prefixes in the KV cache.
"""

import subprocess
import sys
import time
from random import Random

import stoker
from bench import kit, scenarios
from stoker_engine.runtime.host import usable_cores

BACKGROUND, BACKGROUND_TOKENS, FLOOD, IDLE_PREFIXES = 16, 96, 64, 4


def first_token(client: stoker.Client, rng: Random) -> float:
    messages = kit.question(rng)
    return kit.timed_chat(
        client, messages=messages, max_tokens=16, priority="interactive"
    ).time_to_first_token


def beside_background(client: stoker.Client, rng: Random) -> float:
    options = {"max_tokens": BACKGROUND_TOKENS, "ignore_eos": True, "priority": "background"}
    create = client.chat.completions.create
    streams = [
        create(messages=kit.question(rng), stream=True, **options) for _ in range(BACKGROUND)
    ]
    for stream in streams:
        next(stream)
    time.sleep(rng.uniform(0.1, 0.5))
    seconds = first_token(client, rng)
    if any(list(stream)[-1].usage.completion_tokens != BACKGROUND_TOKENS for stream in streams):
        raise RuntimeError("A background request did not finish")
    return seconds


def beside_flood(flooder: stoker.Client, rng: Random) -> tuple[float, float]:
    """Return the tokens/s of one client's single stream, and of each of the flooder's streams."""
    create, flood = flooder.chat.completions.create, kit.Timeline()
    options = {"n": FLOOD, "ignore_eos": True, "on_token": lambda _: flood.mark()}
    with create(messages=kit.question(rng), stream=True, **options) as stream:
        next(stream)
        with stoker.connect(flooder.endpoint) as client:
            single = kit.timed_chat(
                client, model=kit.MODEL, messages=kit.question(rng), max_tokens=32
            )
    return single.rate, flood.rate / FLOOD


def beside_busy_program(client: stoker.Client, rng: Random) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return kit.timed_chat(client, messages=kit.question(rng), max_tokens=32).rate
        finally:
            busy.kill()


def main() -> None:
    kit.print_heading("Sharing")
    rng = Random(0)
    with stoker.spawn() as client, stoker.spawn() as empty:
        for each in (client, empty):
            each.reload(kit.MODEL)
            first_token(each, rng)
        idle, busy = [], []
        for _ in range(kit.ROUNDS):
            idle.append(first_token(client, rng))
            busy.append(beside_background(client, rng))
        print(
            f"First token when idle, s: {kit.summary(idle)}. Beside background: {kit.summary(busy)}"
        )
        kit.check_target("Beside background / idle", kit.ratios(busy, idle), under=3)

        single, flooding = zip(*(beside_flood(client, rng) for _ in range(kit.ROUNDS)), strict=True)
        print(f"Tokens/s beside a flood: {kit.summary(single)}. In it: {kit.summary(flooding)}")

        with stoker.spawn(config={"threads": usable_cores()}) as fixed:
            fixed.reload(kit.MODEL)
            adaptive_rate, fixed_rate = (beside_busy_program(each, rng) for each in (client, fixed))
        print(f"Tokens/s beside a busy program: {adaptive_rate:.3g}")
        print(f"The same with fixed threads: {fixed_rate:.3g}")

        for _ in range(IDLE_PREFIXES):
            kit.timed_chat(client, messages=scenarios.long_chat(rng), max_tokens=1)
        rates = {client: [], empty: []}
        for round_index in range(kit.ROUNDS):
            body = {"messages": kit.question(rng), "max_tokens": 128, "seed": round_index}
            for each in rates:
                rates[each].append(kit.timed_chat(each, **body).rate)
        ratio = kit.summary(kit.ratios(rates[client], rates[empty]))
        print(f"Rate with {IDLE_PREFIXES * kit.LONG_PROMPT} idle tokens / with none: {ratio}")


if __name__ == "__main__":
    main()
