"""Streams three answers at once with asyncio. Continuous batching decodes them together."""

import asyncio
import sys

import stoker

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


async def describe(client: stoker.AsyncClient, animal: str) -> None:
    messages = [{"role": "user", "content": f"Describe a {animal} in one sentence."}]
    stream = await client.chat.completions.create(messages=messages, max_tokens=60, stream=True)
    text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    print(f"{animal}: {text}")


async def main() -> None:
    async with stoker.spawn().aio as client, asyncio.TaskGroup() as tasks:
        await client.reload(MODEL)
        for animal in ("heron", "fox", "whale"):
            tasks.create_task(describe(client, animal))


asyncio.run(main())
