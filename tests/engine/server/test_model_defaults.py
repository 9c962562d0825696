"""A request that names no model gets that of the last `reload`, or the reason why it failed."""

import asyncio
from pathlib import Path

import pytest

import stoker
from tests.kit import HELLO, chat, fold, kill

CHAT = {"request": {"messages": HELLO, "max_tokens": 1}}


@pytest.fixture
def damaged(models, tmp_path):
    (path := tmp_path / "damaged.gguf").write_bytes(Path(models["dense"]).read_bytes()[:-999])
    return str(path)


def answering(client):
    return client.chat.completions.create(messages=HELLO, max_tokens=1).model


def together(*calls):
    async def gather():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gather())


def replies(wire, count):
    return {each["uuid"]: each["content"] for each in (wire.receive() for _ in range(count))}


def test_a_failed_load_fails_later_requests_on_any_worker(spawn, models, damaged):
    client = spawn()
    client.reload(models["embedder"])
    with pytest.raises(stoker.ModelLoadError):
        client.reload(damaged)
    for _ in range(2):
        for ask in (
            lambda: fold(chat(client)),
            lambda: client.generate("Hi"),
            lambda: client.tokenize("Hi"),
            lambda: client.forward_tokens_and_sample([1]),
            lambda: client.embeddings.create(input="Hi"),
            lambda: client.conversation().send("Hi"),
        ):
            with pytest.raises(stoker.ModelLoadError, match=r"`reload` failed.*truncated"):
                ask()
        assert fold(chat(client, model=models["dense"], max_tokens=1))
        kill(client)
    client.reload(models["embedder"])
    with pytest.raises(stoker.ModelLoadError, match="truncated"):
        answering(client)
    client.reload(models["hybrid"])
    assert answering(client) == models["hybrid"]
    assert client.embeddings.create(input="Hi").model == models["embedder"]


def test_a_chat_waits_for_the_load_before_it(client, models, damaged):
    def after(model, **options):
        ask = client.aio.chat.completions.create(messages=HELLO, max_tokens=1)
        return together(client.aio.reload(model, **options), ask)[1]

    assert after(models["hybrid"]).model == models["hybrid"]
    assert after(models["embedder"]).model == models["hybrid"]
    assert after(models["dense"], context_window_size=9).details["limit"] == 9
    assert "truncated" in after(damaged).message


def test_the_last_load_sent_wins_and_a_cancelled_one_changes_nothing(spawn, faults, models):
    client = spawn(None)
    together(client.aio.reload(models["slow"]), client.aio.reload(models["dense"]))
    assert answering(client) == models["dense"]
    client.unload()
    waiting = []

    def interrupt(_):
        waiting.append(chat(client))
        client.interrupt_generate()

    with pytest.raises(stoker.AbortedError):
        client.reload(models["slow"], on_progress=interrupt)
    assert fold(waiting[0]).finishes == {0: "abort"}
    assert answering(client) == models["dense"]


def test_on_the_wire(open_wire, endpoint, models, damaged):
    wire = open_wire(endpoint)
    wire.call("reload", {"modelId": models["dense"]})
    for model in (models["hybrid"], damaged):
        wire.send("reload", {"modelId": model})
        asked = wire.send("chatCompletionNonStreaming", CHAT)
        answer = replies(wire, 2)[asked]
        assert "truncated" in answer["message"] if model == damaged else answer["model"] == model
    assert wire.error("chatCompletionStreamInit", CHAT)["name"] == "ModelLoadError"


def test_a_request_that_waits_for_a_load_is_listed_and_can_be_stopped(
    spawn, faults, open_wire, models
):
    wire = open_wire(spawn(None).endpoint)
    wire.send("reload", {"modelId": models["slow"]})
    asked = wire.send("chatCompletionNonStreaming", CHAT)
    assert {each["modelId"] for each in wire.call("listRequests")[1:]} == {models["slow"]}
    wire.send("interruptGenerate", {"streamId": asked})
    assert replies(wire, 2)[asked]["choices"][0]["finish_reason"] == "abort"
