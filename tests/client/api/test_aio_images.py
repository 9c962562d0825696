"""`client.aio` reads and encodes images off its caller's event loop."""

import threading

import anyio
import pytest
from PIL import Image

import stoker
from tests.kit import say

ONE_TOKEN = {"max_tokens": 1}


class BlockingPath:
    """An image path that blocks its reader until a task on the event loop calls `allow`."""

    def __init__(self, path):
        self.path, self.reading, self.allowed = path, threading.Event(), threading.Event()

    def __fspath__(self):
        assert threading.current_thread() is not threading.main_thread()
        self.reading.set()
        assert self.allowed.wait(20)
        return str(self.path)

    async def allow(self, before_read=lambda: None):
        await anyio.to_thread.run_sync(self.reading.wait, 20)
        before_read()
        self.allowed.set()


@pytest.fixture
def aio(client, models):
    client.reload(models["vision"])
    return client.aio


@pytest.fixture
def image(tmp_path):
    Image.new("RGB", (32, 32), "red").save(path := tmp_path / "red.png")
    return BlockingPath(path)


def run(image, function, backend="asyncio", before_read=lambda: None):
    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(image.allow, before_read)
            return await function()

    return anyio.run(main, backend=backend)


async def act(aio, content):
    def now(): ...

    return (await aio.act(say(content), [now], tool_choice="none", **ONE_TOKEN)).completion


async def edit(aio, content, awaited=False):
    chat = aio.conversation(messages=say("Hi"), **ONE_TOKEN)
    done = chat.edit(0, content)
    if awaited:
        await done
    return await chat.regenerate()


async def stream(aio, content):
    return [chunk async for chunk in await aio.conversation(**ONE_TOKEN).stream(content)][-1]


CALLS = {
    "create": lambda aio, c: aio.chat.completions.create(messages=iter(say(c)), **ONE_TOKEN),
    "extra_body": lambda aio, c: aio.chat.completions.create(
        extra_body={"messages": say(c)} | ONE_TOKEN
    ),
    "act": act,
    "send": lambda aio, c: aio.conversation(**ONE_TOKEN).send(c),
    "stream": stream,
    "conversation": lambda aio, c: aio.conversation(messages=say(c), **ONE_TOKEN).regenerate(),
    "edit": edit,
    "awaited edit": lambda aio, c: edit(aio, c, awaited=True),
}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("call", CALLS)
def test_the_loop_runs_while_an_image_is_read(client, aio, image, call, backend):
    answer = run(image, lambda: CALLS[call](aio, [image, "What?"]), backend)
    assert answer.usage.prompt_tokens == len(client.tokenize(messages=say([image.path, "What?"])))


def test_the_loop_runs_while_tokenize_generate_and_parse_read_an_image(aio, image):
    messages = say([image])
    assert -1 in run(image, lambda: aio.tokenize(messages=messages))
    assert run(image, lambda: aio.generate(messages, logit_bias={97: 100}, **ONE_TOKEN)) == "a"
    parse = aio.chat.completions.parse
    assert run(image, lambda: parse(messages=messages, response_format=bool)) in (True, False)


@pytest.mark.parametrize("call", ["create", "act", "send", "conversation"])
def test_an_interrupt_during_the_encoding_is_not_missed(client, aio, image, call):
    before = client.status().counters.requests
    answer = run(image, lambda: CALLS[call](aio, [image]), before_read=aio.interrupt_generate)
    assert answer.choices[0].finish_reason == "abort"
    assert client.status().counters.requests == before


def test_an_image_that_cannot_be_read_is_reported_by_the_next_call(aio, tmp_path):
    missing = [tmp_path / "missing.png"]

    async def main():
        chat = aio.conversation(messages=say("Hi"), **ONE_TOKEN)
        chat.edit(0, missing)
        with pytest.raises(stoker.InvalidRequestError, match=r"missing\.png"):
            await chat.regenerate()
        assert chat.messages == say("Hi")
        chat = aio.conversation(messages=say(missing))
        for cause in (r"missing\.png", "first messages"):
            with pytest.raises(stoker.InvalidRequestError, match=cause):
                await chat.send("Hi")

    anyio.run(main)
