"""An app with no `__main__` guard, which has the worker use each library that it imports late."""

import asyncio
import os
import signal
import sys

import psutil

import stoker

if sys.argv[1] == "share":
    with stoker.shared() as client:
        print(sys._MEIPASS, client.status().pid)
    sys.exit()

print("started", flush=True)
dense, vision, image, repository, plugin = sys.argv[1:]
HELLO = [{"role": "user", "content": "Hello"}]

with stoker.spawn(plugins=[plugin]) as client:
    create = client.chat.completions.create
    client.reload(dense)
    long = {"messages": HELLO, "seed": 1, "max_tokens": 900, "ignore_eos": True}
    stream, worker = create(**long, stream=True), psutil.Process(client.status().pid)
    assert worker.ppid() == os.getpid()
    chunks = [next(stream)]
    worker.send_signal(signal.SIGKILL)
    chunks += stream
    assert chunks[-1].usage.completion_tokens == 900
    assert client.status().pid != worker.pid

    schema = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"const": 7}}}
    assert create(messages=HELLO, response_format=schema).choices[0].message.content.strip() == "7"
    assert asyncio.run(client.aio.custom_request("echo", "hi")) == "hi"

    assert client.reload(vision).model_type == "VLM"
    picture = {"type": "image_url", "image_url": {"url": image}}
    create(messages=[{"role": "user", "content": [picture]}], max_tokens=1)
    assert client.status().counters.tiles_encoded

    client.reload(repository)
    assert client.completions.create(prompt="a", max_tokens=1).usage.completion_tokens == 1
print("answered")
