"""How a stream fares while the worker encodes an image, or a large batch of embeddings."""

import time
from collections.abc import Callable
from random import Random

from PIL import Image

import stoker
from bench import kit

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SEER = "HuggingFaceTB/SmolVLM-256M-Instruct"


def embed(client: stoker.Client, dice: Random) -> None:
    words = kit.passage(dice, 20_000).split()
    texts = [" ".join(words[at : at + 50]) for at in range(0, 200 * 50, 50)]
    client.embeddings.create(model=EMBEDDER, input=texts, truncate=True)


def look(client: stoker.Client, dice: Random) -> None:
    image = Image.frombytes("RGB", (64, 64), dice.randbytes(3 * 64 * 64))
    messages = [{"role": "user", "content": [image, "What is this?"]}]
    client.chat.completions.create(model=SEER, messages=messages, max_tokens=1)


def measure(client: stoker.Client, work: Callable[[stoker.Client, Random], None]) -> None:
    alone, beside, pauses, shares = [], [], [], []
    for turn in range(kit.ROUNDS):
        dice = Random(turn)
        began = time.perf_counter()
        work(client, dice)
        alone.append(time.perf_counter() - began)
        usual = kit.timed_chat(client, messages=kit.question(dice), max_tokens=64).rate
        timeline = kit.Timeline()
        with client.chat.completions.create(
            messages=kit.question(dice),
            stream=True,
            ignore_eos=True,
            on_token=lambda _, timeline=timeline: timeline.mark(),
        ):
            work(client, dice)
        beside.append(time.perf_counter() - timeline.began)
        pauses.append(timeline.worst_gap)
        shares.append(timeline.rate / usual)
    print(f"{work.__name__}: {kit.spread(alone)} s alone, {kit.spread(beside)} s beside a stream")
    print(f"  The stream's speed, of its usual: {kit.spread(shares)}")
    print(f"  Its worst pause, s: {kit.spread(pauses)}")


def main() -> None:
    kit.heading("Side work")
    with stoker.spawn() as client:
        client.reload([SEER, EMBEDDER, kit.MODEL], chat_opts=[{"image_max_tokens": 64}, None, None])
        for work in (embed, look):
            measure(client, work)


if __name__ == "__main__":
    main()
