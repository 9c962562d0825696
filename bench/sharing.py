"""What other work costs a client: background work, a flood, a busy program, idle prefixes."""

import subprocess
import sys
import time
from random import Random

import stoker
from bench import kit, scenarios
from stoker_engine.runtime.host import usable_cores

BACKGROUND, BACKGROUND_TOKENS, FLOOD, IDLE_PREFIXES = 16, 96, 64, 4


def first_token(client: stoker.Client, dice: Random) -> float:
    messages = kit.question(dice)
    return kit.timed_chat(
        client, messages=messages, max_tokens=16, priority="interactive"
    ).first_token


def beside_background(client: stoker.Client, dice: Random) -> float:
    options = {"max_tokens": BACKGROUND_TOKENS, "ignore_eos": True, "priority": "background"}
    create = client.chat.completions.create
    streams = [
        create(messages=kit.question(dice), stream=True, **options) for _ in range(BACKGROUND)
    ]
    for stream in streams:
        next(stream)
    time.sleep(dice.uniform(0.1, 0.5))
    seconds = first_token(client, dice)
    if any(list(stream)[-1].usage.completion_tokens != BACKGROUND_TOKENS for stream in streams):
        raise RuntimeError("The background did not finish")
    return seconds


def beside_flood(flooder: stoker.Client, dice: Random) -> tuple[float, float]:
    """Tokens/s of one client's single stream, and of each of another's many."""
    create, flood = flooder.chat.completions.create, kit.Timeline()
    options = {"n": FLOOD, "ignore_eos": True, "on_token": lambda _: flood.mark()}
    with create(messages=kit.question(dice), stream=True, **options) as stream:
        next(stream)
        with stoker.connect(flooder.endpoint) as client:
            single = kit.timed_chat(
                client, model=kit.MODEL, messages=kit.question(dice), max_tokens=32
            )
    return single.rate, flood.rate / FLOOD


def beside_busy_program(client: stoker.Client, dice: Random) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return kit.timed_chat(client, messages=kit.question(dice), max_tokens=32).rate
        finally:
            busy.kill()


def main() -> None:
    kit.heading("Sharing")
    dice = Random(0)
    with stoker.spawn() as client, stoker.spawn() as empty:
        for each in (client, empty):
            each.reload(kit.MODEL)
            first_token(each, dice)
        idle, busy = [], []
        for _ in range(kit.ROUNDS):
            idle.append(first_token(client, dice))
            busy.append(beside_background(client, dice))
        print(
            f"First token when idle, s: {kit.spread(idle)}. Beside background: {kit.spread(busy)}"
        )
        kit.verdict("Beside background / idle", kit.ratios(busy, idle), under=3)

        single, each = zip(*(beside_flood(client, dice) for _ in range(kit.ROUNDS)), strict=True)
        print(f"Tokens/s beside a flood: {kit.spread(single)}. In it: {kit.spread(each)}")

        with stoker.spawn(config={"threads": usable_cores()}) as fixed:
            fixed.reload(kit.MODEL)
            ours, theirs = (beside_busy_program(each, dice) for each in (client, fixed))
        print(f"Tokens/s beside a busy program: {ours:.3g}. With fixed threads: {theirs:.3g}")

        for _ in range(IDLE_PREFIXES):
            kit.timed_chat(client, messages=scenarios.long_chat(dice), max_tokens=1)
        rates = {client: [], empty: []}
        for turn in range(kit.ROUNDS):
            body = {"messages": kit.question(dice), "max_tokens": 128, "seed": turn}
            for each in rates:
                rates[each].append(kit.timed_chat(each, **body).rate)
        ratio = kit.spread(kit.ratios(rates[client], rates[empty]))
        print(f"Rate with {IDLE_PREFIXES * kit.LONG_PROMPT} idle tokens / with none: {ratio}")


if __name__ == "__main__":
    main()
