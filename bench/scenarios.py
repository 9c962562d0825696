"""The scenarios of `bench.race`. Each returns one measurement, and leaves the server idle."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

from bench import kit
from bench.servers import Server

SECONDS_TO_SETTLE = 2.5
"""How long Stoker takes to start its standby, or to save a KV cache, after it has answered."""
_ALLOW_EOS = {"ignore_eos": False, "max_tokens": 600}


def one_client(server: Server, rng: Random) -> float:
    return server.ask(messages=kit.question(rng), max_tokens=128, seed=rng.getrandbits(30)).rate


def many_clients(server: Server, rng: Random, clients: int = 8, tokens: int = 96) -> float:
    bodies = [{"messages": kit.question(rng), "seed": rng.getrandbits(30)} for _ in range(clients)]
    return kit.total_rate(ask_concurrently(server, bodies, tokens))


def thirty_two_clients(server: Server, rng: Random) -> float:
    return many_clients(server, rng, clients=32, tokens=48)


def deep_chats(server: Server, rng: Random) -> float:
    """Return the combined rate of four chats, each with 1,000 tokens of its own in the KV cache."""
    bodies = [{"messages": long_chat(rng, 1000), "seed": rng.getrandbits(30)} for _ in range(4)]
    ask_concurrently(server, bodies, 1)
    return kit.total_rate(ask_concurrently(server, bodies, 96))


def shared_prompt(server: Server, rng: Random) -> float:
    """Return the seconds to answer eight requests that share one uncached system prompt."""
    system = {"role": "system", "content": kit.passage(rng, 1000)}
    timelines = ask_concurrently(
        server, [{"messages": [system, *kit.question(rng)]} for _ in range(8)], 8
    )
    return max(each.tokens[-1] for each in timelines) - min(each.began for each in timelines)


def worst_pause(server: Server, rng: Random) -> float:
    """Return a stream's longest gap between tokens while a long prompt is prefilled."""
    question, long, sent = kit.question(rng), long_chat(rng), []
    with ThreadPoolExecutor() as pool:

        def until(timeline: kit.Timeline) -> bool:
            if not sent and len(timeline.tokens) >= 10:
                sent.append(pool.submit(server.ask, messages=long, max_tokens=1))
            return bool(sent) and sent[0].done()

        return server.ask(until, messages=question, max_tokens=1500).longest_gap


def question_behind(server: Server, rng: Random) -> float:
    """Return a short question's time to first token during a long prompt's prefill."""
    with ThreadPoolExecutor() as pool:
        pool.submit(server.ask, messages=long_chat(rng), max_tokens=1)
        time.sleep(rng.uniform(0.3, 1))
        return server.ask(messages=kit.question(rng), max_tokens=4).time_to_first_token


def after_hang_up(server: Server, rng: Random) -> float:
    """Return the time to first token after another client disconnects during a long prefill."""
    with closing(server.send(messages=long_chat(rng), max_tokens=16)):
        time.sleep(rng.uniform(0.3, 1))
    return server.ask(messages=kit.question(rng), max_tokens=4).time_to_first_token


def copying(server: Server, rng: Random) -> float:
    """Return the rate of an answer that copies its prompt, which suits speculative decoding."""
    text = kit.passage(rng, 250)
    opening = " ".join(text.split()[:8])
    prompt = f"Text:\n{text}\n\nThe same text again:\n{opening}"
    return server.ask(prompt=prompt, max_tokens=200, temperature=0).rate


def repeated_output(server: Server, rng: Random) -> float:
    """Return the rate of an answer that repeats this client's last one, as an agent's calls do."""
    question = kit.question(rng)
    server.ask(messages=question, max_tokens=96, temperature=0)
    return server.ask(messages=question, max_tokens=96, temperature=0).rate


def form(server: Server, rng: Random) -> float:
    """Return the seconds to generate a JSON object whose schema forces most of its tokens."""
    words = [word for word in kit.passage(rng, 400).lower().split() if word.isalpha()]
    fields = {f"mentions_{'_'.join(rng.sample(words, 4))}": {"type": "boolean"} for _ in range(12)}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    named = {"name": "form", "schema": schema | {"additionalProperties": False}}
    response_format = {"type": "json_schema", "json_schema": named}
    timeline = server.ask(messages=kit.question(rng), response_format=response_format, **_ALLOW_EOS)
    assert json.loads(timeline.text).keys() == fields.keys()
    return timeline.tokens[-1] - timeline.began


def prefill(server: Server, rng: Random) -> float:
    return kit.LONG_PROMPT / server.ask(messages=long_chat(rng), max_tokens=4).time_to_first_token


def cold_start(server: Server, rng: Random) -> float:
    """Return the seconds from starting the server to a first token, with its files in memory."""
    server.stop()
    began = time.perf_counter()
    server.start()
    return server.ask(messages=kit.question(rng), max_tokens=2).tokens[0] - began


def memory(server: Server, rng: Random) -> float:
    """Return the peak MiB of all a new server's processes, over eight short answers at once."""
    server.stop()
    server.start()
    many_clients(server, rng, tokens=16)
    time.sleep(SECONDS_TO_SETTLE)
    return server.measure_peak_bytes() / 2**20


def restart(server: Server, rng: Random) -> float:
    return restart_after(server, rng, long_chat(rng))[1]


def restart_after(server: Server, rng: Random, chat: list[dict[str, str]]) -> tuple[float, float]:
    """Return the chat's time to first token, and the time from a restart to its next answer."""
    first = server.ask(messages=chat, max_tokens=24)
    chat = [*chat, {"role": "assistant", "content": first.text}, *kit.question(rng)]
    server.stop()
    began = time.perf_counter()
    server.start()
    return first.time_to_first_token, server.ask(messages=chat, max_tokens=4).tokens[0] - began


def long_chat(rng: Random, tokens: int = kit.LONG_PROMPT) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{kit.passage(rng, tokens)}\n\nSummarise this."}]


def ask_concurrently(
    server: Server, bodies: list[dict[str, object]], tokens: int
) -> list[kit.Timeline]:
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: server.ask(**body, max_tokens=tokens), bodies))
