"""Continuing an answer, and a conversation's system prompt, excerpts and metadata."""

import json

import anyio
import pytest

import stoker
from tests import model_families
from tests.client.conversation.test_conversation import (
    LETTERS,
    content_of,
    exchanges,
    message,
    prompt_tokens,
    text_of,
)
from tests.kit import ENDLESS, only, take

CONTINUE = {"continue_final_message": True}


def test_a_stopped_answer_continues_in_the_same_message(client):
    greedy = LETTERS | {"temperature": 0}
    chat = client.conversation(**greedy)
    stream = chat.stream("Go", **ENDLESS)
    take(stream, 5)
    stream.interrupt()
    chat.annotate(-1, {"liked": True})
    rest = text_of(chat.stream(**CONTINUE))
    whole = chat.messages[1]["content"]
    assert chat.messages[1:] == [message("assistant", whole) | {"metadata": {"liked": True}}]
    assert (len(rest), whole[-10:]) == (10, rest)
    assert whole == content_of(client.conversation(**greedy).send("Go", max_tokens=len(whole)))


def test_an_answer_continues_from_its_reasoning_or_from_nothing(client, tmp_path):
    client.reload(model_families.write(tmp_path, "Hermes", "<think>")[0])
    chat = client.conversation(messages=[message("user", "Hi"), message("assistant", "")])
    chat.send(logit_bias=only("a"), max_tokens=3, **CONTINUE)
    chat.send(logit_bias=only("b"), max_tokens=2, **CONTINUE)
    assert chat.messages[1:] == [message("assistant", "") | {"reasoning_content": "aaabb"}]


def test_a_continued_durable_answer_is_picked_up_with_its_start(client, tmp_path):
    start = message("assistant", "Start ") | {"metadata": {"id": 7}}
    chat = client.conversation(messages=[message("user", "Hi"), start], **LETTERS)
    stream = chat.stream(durable=tmp_path.name, max_tokens=900, **CONTINUE)
    text = text_of(take(stream, 3))
    chat.save(tmp_path / "chat.json")
    text += text_of(stream)
    loaded = client.conversation().load(tmp_path / "chat.json")
    assert text_of(loaded.resume()) == text
    assert loaded.messages[1:] == chat.messages[1:] == [start | {"content": f"Start {text}"}]


def test_the_system_prompt_changes_without_moving_the_window(client, models, tmp_path):
    client.reload(models["dense"], context_window_size=512)
    chat = client.conversation(messages=exchanges(20), overflow="slide", **LETTERS)
    chat.send("Hi")
    before, dropped = chat.messages, chat.dropped
    for system in ("Be brief.", "Be terse, please.", None, None):
        chat.system = system
        assert (chat.system, chat.dropped) == (system, dropped)
        assert chat.messages == [message("system", system)] * bool(system) + before
        sent = [each for each in chat.messages[:-1] if each not in dropped]
        assert chat.regenerate().usage.prompt_tokens == prompt_tokens(client, sent)
        before[-1] = chat.messages[-1]
        chat.save(tmp_path / "chat.json")
        assert chat.load(tmp_path / "chat.json").system == system


def test_excerpts_reach_one_turn_and_stay_out_of_the_history(client, tmp_path):
    chat = client.conversation(**LETTERS)
    with_excerpts = prompt_tokens(client, [message("user", "First text\n\nSecond\n\nWhy?")])
    assert (
        chat.send("Why?", excerpts=iter(["First text", "Second"])).usage.prompt_tokens
        == with_excerpts
    )
    assert chat.regenerate().usage.prompt_tokens == with_excerpts
    assert chat.send(**CONTINUE).usage.prompt_tokens == with_excerpts + 10
    assert chat.regenerate(excerpts="First text").usage.prompt_tokens == with_excerpts - 8
    chat.save(tmp_path / "chat.json")
    assert "First" not in (tmp_path / "chat.json").read_text()
    assert chat.send("Next").usage.prompt_tokens == prompt_tokens(client, chat.messages[:-1])

    parts = chat.send([{"type": "text", "text": "And?"}], excerpts="Third").usage.prompt_tokens
    assert parts >= prompt_tokens(client, chat.messages[:-1]) + len("Third\n\n")
    chat.edit(-2, "Other")
    assert chat.regenerate().usage.prompt_tokens == prompt_tokens(client, chat.messages[:-1])


def test_metadata_is_saved_and_never_sent(client, tmp_path):
    chat = client.conversation(**LETTERS)
    stream = chat.stream("Hi", **ENDLESS)
    next(stream)
    chat.metadata.update(title="Grüße", version=7)
    chat.annotate(0, given := {"role": "draft", "tags": ["a"]})
    chat.annotate(0, {"id": 1})
    chat.annotate(-1, {"sources": ("a.txt",)})
    given["tags"].append("b")
    stream.close()
    usage = chat.send("More").usage
    bare = [message(each["role"], each["content"]) for each in chat.messages[:-1]]
    assert usage.prompt_tokens == prompt_tokens(client, bare)

    chat.save(path := tmp_path / "chat.json")
    assert json.loads(path.read_bytes())["version"] == 1
    loaded = client.conversation().load(path)
    assert loaded.metadata == {"title": "Grüße", "version": 7}
    expected = [{"role": "draft", "tags": ["a"], "id": 1}, {"sources": ["a.txt"]}, None, None]
    assert [each.get("metadata") for each in loaded.messages] == expected
    loaded.metadata.clear()
    loaded.save(path)
    assert chat.load(path).metadata == {}


def test_metadata_that_json_cannot_hold_leaves_the_old_file(client, tmp_path):
    (path := tmp_path / "chat.json").write_text("old")
    (chat := client.conversation()).metadata["data"] = b"bytes"
    with pytest.raises(stoker.InvalidRequestError, match="metadata"):
        chat.save(path)
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda chat: chat.send(**CONTINUE), "Only an answer"),
        (lambda chat: chat.send("Hi", **CONTINUE), "takes no content"),
        (lambda chat: chat.regenerate(**CONTINUE), "belongs to `send`"),
        (lambda chat: chat.send("Hi", excerpts=[7]), r"excerpts\[0\]"),
        (lambda chat: setattr(chat, "system", 7), "content"),
        (lambda chat: chat.annotate(1, {}), "no message at 1"),
        (lambda chat: chat.annotate(0, ["a"]), "metadata"),
        (lambda chat: chat.annotate(0, {"score": float("nan")}), "metadata"),
    ],
)
def test_a_refused_change_leaves_the_history_as_it_was(client, change, cause):
    chat = client.conversation(messages=[message("user", "Hi")])
    with pytest.raises(stoker.InvalidRequestError, match=cause):
        change(chat)
    assert chat.messages == [message("user", "Hi")]


def test_the_async_conversation_has_them_too(client):
    async def main():
        chat = client.aio.conversation("Old", **LETTERS)
        await chat.send("Hi", excerpts="Text")
        chat.system, chat.metadata["title"] = "New", "Title"
        chat.annotate(1, {"id": 1})
        await chat.send(**CONTINUE)
        return chat

    chat = anyio.run(main)
    assert chat.messages[:2] == [
        message("system", "New"),
        message("user", "Hi") | {"metadata": {"id": 1}},
    ]
    assert (len(chat.messages[2]["content"]), chat.metadata) == (20, {"title": "Title"})
