"""The blocking and async clients, with their callbacks and streams, against a real worker."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from queue import SimpleQueue

import anyio
import pytest

import stoker
from tests.kit import ENDLESS, HELLO, chat, eventually, fold, is_gone, is_idle, take

FIXED = {"seed": 1, "max_tokens": 300, "ignore_eos": True}
backends = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def test_importing_stoker_loads_nothing_heavy():
    code = "import stoker, sys; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "stoker" in loaded
    heavy = {"llama_cpp", "numpy", "typer", "click", "rich", "stoker_engine", "starlette", "anyio"}
    assert not loaded & heavy


def test_on_token_gets_each_token_before_the_call_returns(client):
    tokens, stages = [], []
    answer = client.chat.completions.create(
        messages=HELLO, n=2, on_token=tokens.append, on_progress=stages.append, **FIXED
    )
    for choice in answer.choices:
        assert "".join(t.text for t in tokens if t.index == choice.index) == choice.message.content
    assert (len(tokens), {token.part for token in tokens}) == (600, {"content"})
    assert (stages[-1].stage, stages[-1].progress) == ("prefill", 1)


def test_a_stream_with_on_token_runs_to_its_end_without_a_reference(client):
    tokens = SimpleQueue()
    chat(client, on_token=tokens.put, **FIXED)
    received = [tokens.get(timeout=20).id for _ in range(300)]
    assert received == fold(chat(client, **FIXED)).tokens[0]


def test_a_callback_that_raises_is_logged_and_its_call_continues(client, caplog):
    answer = fold(chat(client, on_token=lambda _: 1 / 0, **FIXED | {"max_tokens": 3}))
    assert answer.usage[1] == 3
    assert "ZeroDivisionError" in caplog.text


def test_a_callback_that_blocks_holds_up_only_its_own_call(client):
    release = threading.Event()
    blocked = chat(client, on_token=lambda _: release.wait(), **FIXED)
    expected = fold(chat(client, on_token=lambda _: None, **FIXED))
    release.set()
    assert fold(blocked) == expected


def test_a_callback_may_call_the_client(client):
    inner = []

    def ask(_):
        inner.append(client.completions.create(prompt="a", max_tokens=1, on_token=inner.append))

    fold(chat(client, on_token=ask, **FIXED | {"max_tokens": 3}))
    assert len(inner) == 6


def test_many_threads_share_a_client(client):
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda _: fold(chat(client, **FIXED)), range(16)))
    assert answers == [answers[0]] * 16


def test_leaving_a_loop_frees_the_worker_and_a_later_loop_resumes(client):
    stream = chat(client, **FIXED)
    chunks = list(islice(stream, 5))
    eventually(lambda: is_idle(client))
    assert fold([*chunks, *stream]) == fold(chat(client, **FIXED))


@pytest.mark.parametrize("end", [lambda streams: streams[0].close(), list.clear])
def test_closing_or_dropping_a_stream_frees_the_worker(client, end):
    streams = [chat(client, **ENDLESS)]
    take(streams[0], 1)
    assert not is_idle(client)
    end(streams)
    eventually(lambda: is_idle(client))
    assert all(list(stream) == [] for stream in streams)


def test_close_ends_open_and_later_calls_and_the_worker(spawn, home):
    client = spawn()
    stream, pid = chat(client, **ENDLESS), client.status().pid
    client.close()
    for call in (lambda: list(stream), client.status, lambda: next(chat(client))):
        with pytest.raises(stoker.AbortedError, match="closed"):
            call()
    assert is_gone(pid)
    assert list((home / "run").iterdir()) == []


def test_a_relative_model_path_is_resolved_in_the_apps_directory(client, models, monkeypatch):
    monkeypatch.chdir(os.path.dirname(models["hybrid"]))
    assert client.reload("hybrid.gguf").model_id == models["hybrid"]


def test_a_timeout_limits_the_time_without_progress(spawn, faults):
    faults(seconds_per_step=0.1)
    client = spawn()
    assert fold(chat(client, timeout=1, **FIXED | {"max_tokens": 15})).usage[1] == 15
    with pytest.raises(stoker.RequestTimeoutError):
        client.completions.create(prompt="\x02", timeout=1)


def test_the_error_for_a_bad_endpoint_names_it():
    with pytest.raises(stoker.ConfigError, match="localhost:80"):
        stoker.connect("localhost:80")


@backends
def test_the_async_client_gives_the_same_answers(client, models, backend):
    answers, tokens = [], []

    async def on_token(token):
        await anyio.lowlevel.checkpoint()
        tokens.append(token.id)

    async def ask():
        stream = await client.aio.chat.completions.create(messages=HELLO, stream=True, **FIXED)
        answers.append(fold([chunk async for chunk in stream]))

    async def main():
        await client.aio.reload(models["dense"])
        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(ask)
        await client.aio.chat.completions.create(
            messages=HELLO, on_token=lambda token: on_token(token), **FIXED
        )
        with pytest.raises(stoker.ModelNotFoundError):
            await client.aio.completions.create(prompt="a", model="missing.gguf")

    anyio.run(main, backend=backend)
    assert answers == [fold(chat(client, **FIXED))] * 4
    assert tokens == answers[0].tokens[0]


@backends
@pytest.mark.parametrize("how", ["cancel a call", "cancel a loop", "break"])
def test_a_task_that_is_cancelled_or_breaks_its_loop_frees_the_worker(client, backend, how):
    create = client.aio.chat.completions.create

    async def main():
        with anyio.CancelScope() as scope:
            if how == "cancel a call":

                async def cancel(_):
                    scope.cancel()

                await create(messages=HELLO, on_token=cancel, n=8, **ENDLESS)
            stream = await create(messages=HELLO, stream=True, **ENDLESS)
            async for _ in stream:
                if how == "break":
                    break
                scope.cancel()
        await anyio.to_thread.run_sync(eventually, lambda: is_idle(client))

    before = client.status().counters.completion_tokens
    anyio.run(main, backend=backend)
    assert client.status().counters.completion_tokens - before < 8000


def test_the_blocking_and_async_clients_have_the_same_methods():
    def methods(client_type):
        return {name for name in vars(client_type) if not name.startswith(("_", "on_worker"))}

    assert methods(stoker.Client) == methods(stoker.AsyncClient)


def test_ending_one_loop_does_not_suspend_a_stream_that_another_loop_reads(client):
    async def main():
        stream = await client.aio.chat.completions.create(messages=HELLO, stream=True, **FIXED)
        peek = aiter(stream)
        chunks = [await anext(peek)]
        async for chunk in stream:
            chunks.append(chunk)
            peek = None
        return fold(chunks)

    before = client.status().counters.requests
    assert anyio.run(main).usage[1] == 300
    assert client.status().counters.requests == before + 1


def test_polling_a_stream_with_a_deadline_does_not_restart_it(spawn, faults, models):
    create = spawn().aio.completions.create

    async def main():
        loop = aiter(await create(model=models["slow"], prompt="a", stream=True))
        for _ in range(40):
            with anyio.move_on_after(0.5):
                return await anext(loop)

    assert anyio.run(main).choices[0].tokens
