"""A conversation that was saved during a durable answer picks it up when it is loaded."""

import json

import anyio
import pytest

import stoker
from tests.kit import ENDLESS, eventually, fold, only, take

LONG = {"ignore_eos": True, "max_tokens": 400, "seed": 3, "logit_bias": only("abc ")}


@pytest.fixture
def saved(client, connect, endpoint, models, tmp_path):
    """A file that a client saved early in an answer, and the messages that it should lead to."""
    (reference := client.conversation(**LONG)).send("Hi")
    with connect(endpoint) as first:
        conversation = first.conversation(model=models["dense"], durable="chat", **LONG)
        stream = conversation.stream("Hi")
        take(stream, 3)
    conversation.save(path := tmp_path / "chat.json")
    assert len(conversation.messages[-1]["content"]) < 400
    return path, reference.messages


def test_loading_completes_the_history_by_itself(client, saved):
    path, expected = saved
    conversation = client.conversation(**LONG).load(path)
    eventually(lambda: conversation.messages == expected)
    conversation.save(path)
    assert json.loads(path.read_text()) == {"version": 1, "messages": expected, "window_start": 0}
    assert fold(conversation.resume()).texts == {0: expected[-1]["content"]}
    assert conversation.pending_answer is None
    with pytest.raises(stoker.InvalidRequestError, match="no pending answer"):
        conversation.resume()
    conversation.send("More", max_tokens=1)
    assert conversation.messages[:2] == expected


def test_the_async_form_resumes_too(client, saved):
    path, expected = saved

    async def main():
        conversation = await client.aio.conversation().load(path)
        assert conversation.pending_answer.startswith("chat/")
        chunks = [chunk async for chunk in await conversation.resume()]
        assert fold(chunks).texts == {0: expected[-1]["content"]}
        assert conversation.messages == expected

    anyio.run(main)


def test_the_saved_part_is_kept_if_the_name_now_means_another_answer(client, saved):
    document = json.loads((path := saved[0]).read_text())
    client.answers.delete(name := document["messages"][-1].pop("stoker_pending_answer")["name"])
    client.completions.create(prompt="Another", max_tokens=1, durable=name)
    conversation = client.conversation().load(path)
    with pytest.raises(stoker.AnswerNotFoundError):
        list(conversation.resume())
    assert (conversation.messages, conversation.pending_answer) == (document["messages"], None)


def test_the_next_turn_cancels_an_answer_that_was_left(client):
    conversation = client.conversation(durable="left")
    conversation.stream("Hi", **ENDLESS).close()
    name = conversation.pending_answer
    conversation.send("Never mind", max_tokens=2)
    eventually(lambda: client.answers.retrieve(name).status == "cancelled")
    assert conversation.pending_answer is None


def test_the_window_slides_under_one_name(client, models):
    client.reload(models["dense"], context_window_size=512)
    options = {"overflow": "slide", **LONG, "max_tokens": 100}
    plain, durable = client.conversation(**options), client.conversation(durable="s", **options)
    for length in (100, 100, 30, 300):
        assert durable.send("x" * length).choices == plain.send("x" * length).choices
    assert durable.dropped == plain.dropped != []
