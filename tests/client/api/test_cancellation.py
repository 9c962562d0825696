"""Stopping `act`: by an interrupt, by closing the client, and by cancelling its task."""

import asyncio
import threading

import anyio
import pytest

import stoker
from tests.kit import ENDLESS, HELLO, eventually, is_idle, script, spawn_obedient
from tests.tiny_models import END

CALL = '<tool_call>\n{"name": "%s", "arguments": {}}\n</tool_call>'
TWO_CALLS = script(CALL % "first", CALL % "second", END)


@pytest.fixture(scope="module")
def scripted_endpoint():
    with spawn_obedient(SECONDS_PER_STEP="0.002") as owner:
        yield owner.endpoint


@pytest.fixture
def client(connect, scripted_endpoint, models):
    (connected := connect(scripted_endpoint)).reload(models["dense"])
    return connected


@pytest.fixture(params=["sync", "asyncio", "trio"])
def act(request, client):
    if request.param == "sync":
        return client.act
    return lambda *arguments: anyio.run(client.aio.act, *arguments, backend=request.param)


def requests(client):
    return client.status().counters.requests


@pytest.mark.parametrize("interrupting_tool", ["first", "second"])
def test_an_interrupt_during_a_tool_starts_no_other_tool_or_round(client, act, interrupting_tool):
    ran, before = [], requests(client)

    def record(name):
        ran.append(name)
        if name == interrupting_tool:
            client.interrupt_generate()

    def first():
        record("first")

    def second():
        record("second")

    outcome = act(TWO_CALLS, [first, second])
    assert (ran[-1], requests(client) - before) == (interrupting_tool, 1)
    assert (outcome.completion.choices[0].finish_reason, outcome.limit_reached) == ("abort", False)
    _, answer, *results = outcome.messages
    assert [call["function"]["name"] for call in answer["tool_calls"]] == ran
    assert [each["tool_call_id"] for each in results] == [c["id"] for c in answer["tool_calls"]]


def test_an_interrupt_at_a_rounds_last_token_runs_no_tool(client):
    ran = []

    def first():
        ran.append("first")

    def on_token(token):
        if token.id == END:
            client.interrupt_generate()

    outcome = client.act(script(CALL % "first", END), [first], on_token=on_token)
    assert (ran, outcome.completion.choices[0].finish_reason) == ([], "abort")
    assert "tool_calls" not in outcome.messages[-1]


def test_closing_the_client_during_a_tool_runs_no_further_tool(client, act):
    ran = []

    def first():
        client.close()

    def second():
        ran.append("second")

    with pytest.raises(stoker.AbortedError):
        act(TWO_CALLS, [first, second])
    assert ran == []


@pytest.mark.parametrize("how", ["asyncio", "trio", "task"])
def test_cancelling_act_cancels_the_running_tools_client_call_and_runs_no_further_tool(client, how):
    ran, generating, ended = [], threading.Event(), threading.Event()

    def first():
        try:
            client.chat.completions.create(
                messages=HELLO, on_token=lambda _: generating.set(), **ENDLESS
            )
        except stoker.AbortedError:
            ended.set()

    async def second():
        ran.append("second")

    async def cancel_scope():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.aio.act, TWO_CALLS, [first, second])
            await anyio.to_thread.run_sync(generating.wait)
            tasks.cancel_scope.cancel()

    async def cancel_task():
        task = asyncio.create_task(client.aio.act(TWO_CALLS, [first, second]))
        await asyncio.to_thread(generating.wait)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_task()) if how == "task" else anyio.run(cancel_scope, backend=how)
    assert ended.wait(20)
    eventually(lambda: is_idle(client))
    assert ran == []
