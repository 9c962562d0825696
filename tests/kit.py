"""Shared test support: request builders, stream checks, waits, and a raw protocol client."""

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import msgspec
import psutil
import zmq

import stoker
from tests import FAULTS

STOKER = [sys.executable, "-m", "stoker"]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"ignore_eos": True, "max_tokens": 8000}


def say(text):
    """A conversation of one user message."""
    return [{"role": "user", "content": text}]


def only(characters):
    """A `logit_bias` that restricts a tiny model to these bytes."""
    data = characters.encode() if isinstance(characters, str) else characters
    return dict.fromkeys(data, 100)


class FoldedStream(NamedTuple):
    """A stream's tokens, texts and finish reasons by choice, and its two token counts."""

    tokens: dict
    texts: dict
    finishes: dict
    usage: tuple


def fold(chunks):
    """Collect a stream into one result.

    It checks the stream's shape: one id, one role and finish reason for each choice, and the usage
    in the last chunk only.
    """
    chunks = list(chunks)
    tokens, texts, finishes = {}, {}, {}
    for chunk in chunks:
        assert (chunk.id, chunk.created) == (chunks[0].id, chunks[0].created)
        assert (chunk.usage is not None) == (chunk is chunks[-1])
        for choice in chunk.choices:
            index, delta = choice.index, getattr(choice, "delta", None)
            assert index not in finishes
            assert delta is None or delta.role == (None if index in texts else "assistant")
            texts[index] = texts.get(index, "") + ((delta.content or "") if delta else choice.text)
            tokens.setdefault(index, []).extend(token.id for token in choice.tokens)
            if choice.finish_reason:
                finishes[index] = choice.finish_reason
    usage = chunks[-1].usage
    assert finishes.keys() == texts.keys()
    assert usage.completion_tokens == sum(map(len, tokens.values()))
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return FoldedStream(tokens, texts, finishes, (usage.prompt_tokens, usage.completion_tokens))


def chat(client, messages=HELLO, **keywords):
    return client.chat.completions.create(messages=messages, stream=True, **keywords)


def script(*tokens):
    """Messages that bias a worker with `faults` towards generating these tokens and texts."""
    ids = [i for each in tokens for i in (each.encode() if isinstance(each, str) else [each])]
    return say(f"<<{' '.join(map(str, ids))}>>")


@contextmanager
def spawn_obedient(**variables):
    """Start a worker that follows `script`. No other process gets the fault variables."""
    path = os.pathsep.join(filter(None, [str(FAULTS), os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryDirectory(prefix="stoker") as home, ExitStack() as stack:
        with mock.patch.dict(os.environ, PYTHONPATH=path, **variables):
            client = stack.enter_context(stoker.spawn(home=home, offline=True))
            client.keep_alive()
        yield client


def saying(*tokens):
    """The text of `script`, for a message or a tool's result."""
    return script(*tokens)[0]["content"]


def call_to(name, **arguments):
    """A tool call in the generic syntax."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def take(stream, count):
    return [next(stream) for _ in range(count)]


def eventually(condition, seconds=20):
    """Poll for a condition. Use this only for state in another process that sends no event."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {seconds} s"
        time.sleep(0.01)
    return result


def kill(client, number=signal.SIGKILL):
    os.kill(client.status().pid, number)


def standby_of(client):
    """Wait until the worker's standby is ready, and return its process id."""
    return eventually(lambda: client.status().standby_pid, seconds=50)


def loaded(client):
    """The file stems of the worker's loaded models."""
    return [Path(each.model_id).stem for each in client.status().models]


def is_idle(client):
    status = client.status()
    queue = status.queue
    return (status.streams, queue.running, queue.waiting, queue.paused) == (0, 0, 0, 0)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def refusal(*arguments):
    """Run a command that must fail with one line on standard error, and return that line."""
    done = subprocess.run(
        [*STOKER, *map(str, arguments)], capture_output=True, text=True, timeout=30
    )
    assert done.returncode
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    return done.stderr


class Wire:
    """A raw ZeroMQ client that follows docs/protocol.md and uses none of Stoker's code."""

    def __init__(self, endpoint, encoding="json", **options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        for name, value in {"linger": 0, "rcvtimeo": 20_000, **options}.items():
            setattr(self.socket, name, value)
        self.socket.connect(endpoint)
        self._json = encoding == "json"
        self._uuids = (f"u{i}" for i in itertools.count())
        self.progress = []

    def send(self, kind, content=None, **envelope):
        message = {"kind": kind, "uuid": next(self._uuids), "content": content, **envelope}
        encoded = json.dumps(message).encode() if self._json else msgspec.msgpack.encode(message)
        self.socket.send(encoded)
        return message["uuid"]

    def receive(self):
        """Return the next reply. Progress messages are collected in `progress`."""
        while True:
            frame = self.socket.recv()
            reply = json.loads(frame) if self._json else msgspec.msgpack.decode(frame)
            assert reply.keys() == {"kind", "uuid", "content"}
            if reply["kind"] != "initProgressCallback":
                return reply
            self.progress.append(reply["content"])

    def ask(self, kind, content=None, **envelope):
        uuid = self.send(kind, content, **envelope)
        reply = self.receive()
        assert reply["uuid"] == uuid
        return reply

    def call(self, kind, content=None, **envelope):
        """Send a request that must succeed, and return its result."""
        reply = self.ask(kind, content, **envelope)
        assert reply["kind"] != "throw", reply
        return reply["content"]

    def error(self, kind, content=None, **envelope):
        """Send a request that must fail, and return its error."""
        reply = self.ask(kind, content, **envelope)
        assert reply["kind"] == "throw", reply
        return reply["content"]

    def pull_all(self, stream_id, after=0):
        chunks, done = [], False
        while not done:
            pulled = self.call("nextChunk", {"streamId": stream_id, "after": after + len(chunks)})
            chunks, done = chunks + pulled["chunks"], pulled["done"]
        return chunks

    def close(self):
        self.socket.close()
