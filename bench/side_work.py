"""Measures a stream's speed while the worker computes embeddings, an image or an import."""

import time
from collections.abc import Callable
from random import Random

from PIL import Image

import stoker
from bench import kit

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
IMPORTED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q5_0"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def embed(client: stoker.Client, rng: Random) -> None:
    words = kit.passage(rng, 20_000).split()
    texts = [" ".join(words[at : at + 50]) for at in range(0, 200 * 50, 50)]
    client.embeddings.create(model=EMBEDDING_MODEL, input=texts, truncate=True)


def encode_image(client: stoker.Client, rng: Random) -> None:
    image = Image.frombytes("RGB", (64, 64), rng.randbytes(3 * 64 * 64))
    messages = [{"role": "user", "content": [image, "What is this?"]}]
    client.chat.completions.create(model=VISION_MODEL, messages=messages, max_tokens=1)


def import_model(client: stoker.Client, _: Random) -> None:
    """Nothing else uses this quantisation, so it can be imported anew each time."""
    client.models.pull(IMPORTED_MODEL)
    client.models.delete(IMPORTED_MODEL)


def measure(client: stoker.Client, work: Callable[[stoker.Client, Random], None]) -> None:
    alone, beside, pauses, relative_rates = [], [], [], []
    for round_index in range(kit.ROUNDS):
        rng = Random(round_index)
        began = time.perf_counter()
        work(client, rng)
        alone.append(time.perf_counter() - began)
        usual_rate = kit.timed_chat(client, messages=kit.question(rng), max_tokens=64).rate
        timeline = kit.Timeline()
        with client.chat.completions.create(
            messages=kit.question(rng),
            stream=True,
            ignore_eos=True,
            on_token=lambda _, timeline=timeline: timeline.mark(),
        ):
            work(client, rng)
        beside.append(time.perf_counter() - timeline.began)
        pauses.append(timeline.longest_gap)
        relative_rates.append(timeline.rate / usual_rate)
    print(f"{work.__name__}: {kit.summary(alone)} s alone, {kit.summary(beside)} s beside a stream")
    print(f"  The stream's relative speed: {kit.summary(relative_rates)}")
    print(f"  Its longest pause, s: {kit.summary(pauses)}")


def main() -> None:
    kit.print_heading("Other work during a stream")
    with stoker.spawn() as client:
        client.reload(
            [VISION_MODEL, EMBEDDING_MODEL, kit.MODEL],
            chat_opts=[{"image_max_tokens": 64}, None, None],
        )
        for work in (embed, encode_image, import_model):
            measure(client, work)


if __name__ == "__main__":
    main()
