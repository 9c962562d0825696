"""What each server is put through. Each scenario returns one figure, and leaves it idle."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

from bench import kit
from bench.servers import Server

_MAY_END = {"ignore_eos": False, "logit_bias": {}, "max_tokens": 600}


def one_client(server: Server, dice: Random) -> float:
    return server.ask(messages=kit.question(dice), max_tokens=128, seed=dice.getrandbits(30)).rate


def many_clients(server: Server, dice: Random, clients: int = 8, tokens: int = 96) -> float:
    bodies = [
        {"messages": kit.question(dice), "seed": dice.getrandbits(30)} for _ in range(clients)
    ]
    return kit.total_rate(together(server, bodies, tokens))


def shared_prompt(server: Server, dice: Random) -> float:
    system = {"role": "system", "content": kit.passage(dice, 1000)}
    timelines = together(server, [{"messages": [system, *kit.question(dice)]} for _ in range(8)], 8)
    return max(each.tokens[-1] for each in timelines) - min(each.began for each in timelines)


def worst_pause(server: Server, dice: Random) -> float:
    question, long, sent = kit.question(dice), long_chat(dice), []
    with ThreadPoolExecutor() as pool:

        def until(timeline: kit.Timeline) -> bool:
            if not sent and len(timeline.tokens) >= 10:
                sent.append(pool.submit(server.ask, messages=long, max_tokens=1))
            return bool(sent) and sent[0].done()

        return server.ask(until, messages=question, max_tokens=1500).worst_gap


def question_behind(server: Server, dice: Random) -> float:
    with ThreadPoolExecutor() as pool:
        pool.submit(server.ask, messages=long_chat(dice), max_tokens=1)
        time.sleep(dice.uniform(0.3, 1))
        return server.ask(messages=kit.question(dice), max_tokens=4).first_token


def after_hang_up(server: Server, dice: Random) -> float:
    with closing(server.send(messages=long_chat(dice), max_tokens=16)):
        time.sleep(dice.uniform(0.3, 1))
    return server.ask(messages=kit.question(dice), max_tokens=4).first_token


def copying(server: Server, dice: Random) -> float:
    text = kit.passage(dice, 250)
    opening = " ".join(text.split()[:8])
    prompt = f"Text:\n{text}\n\nThe same text again:\n{opening}"
    return server.ask(prompt=prompt, max_tokens=200, temperature=0).rate


def form(server: Server, dice: Random) -> float:
    words = [word for word in kit.passage(dice, 400).lower().split() if word.isalpha()]
    fields = {f"mentions_{'_'.join(dice.sample(words, 4))}": {"type": "boolean"} for _ in range(12)}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    named = {"name": "form", "schema": schema | {"additionalProperties": False}}
    wanted = {"type": "json_schema", "json_schema": named}
    timeline = server.ask(messages=kit.question(dice), response_format=wanted, **_MAY_END)
    assert json.loads(timeline.text).keys() == fields.keys()
    return timeline.tokens[-1] - timeline.began


def prefill(server: Server, dice: Random) -> float:
    return kit.LONG_PROMPT / server.ask(messages=long_chat(dice), max_tokens=4).first_token


def restart(server: Server, dice: Random) -> float:
    return restart_after(server, dice, long_chat(dice))[1]


def restart_after(server: Server, dice: Random, chat: list[dict[str, str]]) -> tuple[float, float]:
    """Seconds to this chat's first token, and from a restart to that of its next turn."""
    first = server.ask(messages=chat, max_tokens=24)
    chat = [*chat, {"role": "assistant", "content": first.text}, *kit.question(dice)]
    server.stop()
    began = time.perf_counter()
    server.start()
    return first.first_token, server.ask(messages=chat, max_tokens=4).tokens[0] - began


def long_chat(dice: Random, tokens: int = kit.LONG_PROMPT) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{kit.passage(dice, tokens)}\n\nSummarise this."}]


def together(server: Server, bodies: list[dict[str, object]], tokens: int) -> list[kit.Timeline]:
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: server.ask(**body, max_tokens=tokens), bodies))
