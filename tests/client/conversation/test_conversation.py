"""Conversations: history, interrupts, the sliding window, and saving and loading."""

import codecs
import copy
import json
import os
import signal
import threading
from queue import SimpleQueue

import anyio
import pytest

import stoker
from tests.kit import ENDLESS, eventually, is_idle, only, script, take
from tests.model_families import TOOLS
from tests.tiny_models import END

LETTERS = {"logit_bias": only("abcdefgh"), "max_tokens": 10, "seed": 1}
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def message(role, content):
    return {"role": role, "content": content}


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def content_of(answer):
    return answer.choices[0].message.content


def roles(messages):
    return [each["role"] for each in messages]


def exchanges(count):
    """Return `count` questions and answers. Each pair is 56 tokens for a tiny model."""
    pairs = [(f"question {i:08}", f"an answer {i:08}") for i in range(count)]
    return [m for q, a in pairs for m in (message("user", q), message("assistant", a))]


def prompt_tokens(client, messages, **keywords):
    answer = client.chat.completions.create(messages=messages, max_tokens=1, **keywords)
    return answer.usage.prompt_tokens


def last_prompt(conversation):
    """Return the messages sent for the last answer, in a chat with a system prompt."""
    return conversation.messages[:1] + conversation.messages[1 + len(conversation.dropped) : -1]


@pytest.fixture
def conversation(client):
    return client.conversation("Be brief.", **LETTERS)


@pytest.fixture
def small_client(client, models):
    client.reload(models["dense"], context_window_size=512)
    return client


def test_each_turn_is_answered_with_the_whole_history(client, conversation):
    first = conversation.send("One")
    second = text_of(conversation.stream([{"type": "text", "text": "Two"}], max_tokens=4))
    assert conversation.messages == [
        message("system", "Be brief."),
        message("user", "One"),
        message("assistant", content_of(first)),
        message("user", [{"type": "text", "text": "Two"}]),
        message("assistant", second),
    ]
    assert (len(content_of(first)), len(second)) == (10, 4)
    third = conversation.send("Three")
    direct = client.chat.completions.create(messages=conversation.messages[:-1], **LETTERS)
    assert (content_of(third), third.usage.prompt_tokens) == (
        content_of(direct),
        direct.usage.prompt_tokens,
    )


def test_the_history_shares_no_objects_with_the_app(client):
    given, parts = exchanges(1), [{"type": "text", "text": "Hi"}]
    conversation = client.conversation(messages=given, tools=iter(TOOLS), **LETTERS)
    conversation.send(parts)
    conversation.edit(1, "Changed")
    answer = conversation.send(parts)
    assert (given, parts) == (exchanges(1), [{"type": "text", "text": "Hi"}])
    expected = copy.deepcopy(conversation.messages)
    given[0]["content"] = parts[0]["text"] = conversation.messages[2]["content"][0]["text"] = (
        "Mutated"
    )
    assert conversation.messages == expected
    assert answer.usage.prompt_tokens == prompt_tokens(client, expected[:-1], tools=TOOLS)


def test_an_edit_drops_what_follows_and_regenerate_replaces_the_answer(client):
    conversation = client.conversation(messages=exchanges(3), **LETTERS)
    conversation.edit(-4, "Other")
    asked = [*exchanges(1), message("user", "Other")]
    assert conversation.messages == asked
    first = content_of(conversation.regenerate())
    assert conversation.messages == [*asked, message("assistant", first)]
    assert text_of(conversation.regenerate(stream=True, logit_bias=only("z"))) == "z" * 10
    assert conversation.messages == [*asked, message("assistant", "z" * 10)]


def test_an_interrupted_answer_keeps_its_text(conversation):
    stream = conversation.stream("Go", **ENDLESS)
    chunks = take(stream, 5)
    threading.Thread(target=stream.interrupt).start()
    chunks += stream
    assert chunks[-1].choices[0].finish_reason == "abort"
    assert conversation.messages[-1] == message("assistant", text_of(chunks))


@pytest.mark.parametrize("how", ["close", "drop", "break", "interrupt", "interrupt all"])
def test_an_abandoned_stream_keeps_its_text_and_allows_the_next_turn_at_once(
    client, conversation, how
):
    stream = conversation.stream("Go", **ENDLESS)
    seen = text_of(take(stream, 5))
    match how:
        case "close":
            stream.close()
        case "drop":
            stream = None
        case "break":
            seen += text_of([next(iter(stream))])
        case "interrupt":
            stream.interrupt()
        case "interrupt all":
            client.interrupt_generate()
    conversation.send("Next")
    assert roles(conversation.messages) == ["system", "user", "assistant", "user", "assistant"]
    kept = conversation.messages[2]["content"]
    assert kept.startswith(seen)
    assert how in ("close", "drop") or kept == seen + text_of(stream)
    eventually(lambda: is_idle(client))


def test_a_later_loop_resumes_the_same_answer(conversation):
    stream = conversation.stream("Go", max_tokens=900)
    text = text_of([next(iter(stream))])
    assert conversation.messages[-1]["content"].startswith(text)
    text += text_of(stream)
    assert (len(text), conversation.messages[-1]["content"]) == (900, text)


def test_an_unreferenced_stream_still_adds_its_answer_to_the_history(conversation):
    tokens = SimpleQueue()
    conversation.stream("Go", on_token=tokens.put, max_tokens=600)
    text = "".join(tokens.get(timeout=20).text for _ in range(600))
    assert conversation.messages[-1] == message("assistant", text)


def test_nothing_else_changes_a_conversation_while_it_answers(conversation, tmp_path):
    with conversation.stream("Go", **ENDLESS) as stream:
        seen = text_of(take(stream, 3))
        conversation.save(path := tmp_path / "chat.json")
        assert json.loads(path.read_text())["messages"][-1]["content"].startswith(seen)
        changes = [
            (conversation.send, "Hi"),
            (conversation.regenerate,),
            (conversation.edit, 1, "Hi"),
            (conversation.load, path),
        ]
        for change, *arguments in changes:
            with pytest.raises(stoker.InvalidRequestError, match="still answering"):
                change(*arguments)
    assert roles(conversation.messages) == ["system", "user", "assistant"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda conversation: conversation.send("Hi", temperature=-1), "temperature"),
        (lambda conversation: conversation.send("Hi", n=2), "one answer"),
        (lambda conversation: conversation.send("Hi", extra_body={"n": 2}), "one answer"),
        (lambda conversation: conversation.send("Hi", stream=True), "`stream`"),
        (lambda conversation: conversation.send(), "content"),
        (lambda conversation: conversation.send("\ud800"), "encoded"),
        (lambda conversation: conversation.send("long " * 2000), "context window"),
        (lambda conversation: conversation.send(tool_results={"7": "x"}), "calls are: none"),
        (lambda conversation: list(conversation.stream("Hi", model="./missing.gguf")), "missing"),
        (lambda conversation: conversation.regenerate(model="./missing.gguf"), "missing"),
        (lambda conversation: conversation.edit(2, "Hi"), "no message at 2"),
        (lambda conversation: conversation.edit(0, 7), "content"),
    ],
)
def test_a_refusal_leaves_the_history_as_it_was(client, change, cause):
    conversation = client.conversation(messages=exchanges(1), **LETTERS)
    with pytest.raises(stoker.StokerError, match=cause):
        change(conversation)
    assert conversation.messages == exchanges(1)
    assert content_of(conversation.send("Hi"))


def test_invalid_conversation_arguments_are_refused(client):
    for keywords, cause in [
        ({"overflow": "trim"}, "overflow"),
        ({"on_dropped": 1}, "on_dropped"),
        ({"n": 2}, "one answer"),
        ({"messages": "Hi"}, "messages"),
        ({"system": "A", "messages": [message("system", "B")]}, "system prompt"),
    ]:
        with pytest.raises(stoker.InvalidRequestError, match=cause):
            client.conversation(**keywords)
    with pytest.raises(stoker.InvalidRequestError, match="no message to answer"):
        client.conversation("Be brief.").regenerate()


def test_an_interrupt_before_any_token_keeps_the_question_or_the_old_answer(connect, home):
    conversation = connect(f"ipc://{home}/absent.sock").conversation(messages=exchanges(1))
    conversation.regenerate(stream=True).interrupt()
    stream = conversation.stream("Hi")
    stream.interrupt()
    assert text_of(stream) == ""
    assert conversation.messages == [*exchanges(1), message("user", "Hi"), message("assistant", "")]


def test_an_answer_that_fails_midway_keeps_its_text(client, conversation):
    stream = conversation.stream("Go", **ENDLESS)
    chunks = take(stream, 5)
    client.close()
    with pytest.raises(stoker.AbortedError):
        chunks.extend(stream)
    with pytest.raises(stoker.AbortedError):
        conversation.send("More")
    assert conversation.messages[1:] == [
        message("user", "Go"),
        message("assistant", text_of(chunks)),
    ]


def test_a_killed_worker_changes_nothing_even_after_a_slide(spawn, models):
    client = spawn(None)
    client.reload(models["dense"], context_window_size=2048)
    keywords = LETTERS | {"messages": exchanges(30), "overflow": "slide", "max_tokens": 900}
    uninterrupted, resumed = client.conversation(**keywords), client.conversation(**keywords)
    uninterrupted.send("Go")
    stream = resumed.stream("Go")
    next(stream)
    os.kill(client.status().pid, signal.SIGKILL)
    list(stream)
    assert resumed.messages == uninterrupted.messages
    assert resumed.dropped == uninterrupted.dropped != []


def test_complete_tool_calls_are_kept_and_incomplete_ones_are_dropped(spawn, faults):
    faults()
    conversation = spawn().conversation(tools=TOOLS, seed=1)
    partial_call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Pa'
    text = f"Wait.\n{NOW}\n{partial_call}"
    cut = conversation.send(script(text)[0]["content"], max_tokens=len(text)).choices[0]
    now, weather = cut.message.tool_calls
    assert conversation.messages[-1] == message("assistant", "Wait.") | {
        "tool_calls": [now.model_dump()]
    }
    with pytest.raises(stoker.InvalidRequestError, match=now.id):
        conversation.send(tool_results={weather.id: "Sunny"})

    result = {"hour": script("Noon", END)[0]["content"]}
    assert text_of(conversation.stream(tool_results={now.id: result})) == "Noon"
    assert roles(conversation.messages) == ["user", "assistant", "tool", "assistant"]
    assert json.loads(conversation.messages[2]["content"]) == result

    assert (
        conversation.send(script(partial_call)[0]["content"], max_tokens=len(partial_call))
        .choices[0]
        .message.tool_calls
    )
    assert conversation.messages[-1] == message("assistant", "")


def test_the_window_slides_in_large_steps_and_leaves_room_for_each_answer(small_client):
    reports = []
    keywords = LETTERS | {"max_tokens": 30, "overflow": "slide", "on_dropped": reports.append}
    conversation = small_client.conversation("Be brief.", **keywords)
    for turn in range(24):
        before = len(reports)
        *_, last = conversation.stream(f"Question {turn}")
        assert last.usage.completion_tokens == 30
        assert last.usage.prompt_tokens == prompt_tokens(small_client, last_prompt(conversation))
        assert last_prompt(conversation)[1]["role"] == "user"
        if turn and len(reports) == before:
            assert last.usage.prompt_tokens_details.cached_tokens > last.usage.prompt_tokens - 60
    assert len(conversation.messages) == 49
    assert 3 <= len(reports) <= 7
    assert [each for report in reports for each in report] == conversation.dropped
    assert conversation.dropped == conversation.messages[1 : 1 + len(conversation.dropped)]
    eventually(lambda: is_idle(small_client))


def test_a_history_far_too_long_is_cut_between_tool_exchanges(client, models):
    client.reload(models["dense"], context_window_size=1024)

    def exchange(i):
        call = {"id": f"c{i}", "type": "function", "function": {"name": "now", "arguments": "{}"}}
        return [
            message("user", "Time?"),
            message("assistant", None) | {"tool_calls": [call]},
            message("tool", "Noon") | {"tool_call_id": f"c{i}"},
            message("assistant", "Noon."),
        ]

    given = [each for i in range(200) for each in exchange(i)]
    conversation = client.conversation(
        "Be brief.", messages=given, overflow="slide", ignore_eos=True
    )
    usage = conversation.send("Again?").usage
    assert usage.completion_tokens >= 1024 // 4
    assert usage.prompt_tokens == prompt_tokens(client, last_prompt(conversation))
    assert roles(last_prompt(conversation))[:5] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]


def test_the_current_turn_is_never_dropped(small_client):
    reports = []
    keywords = {"overflow": "slide", "on_dropped": reports.append, "ignore_eos": True}
    conversation = small_client.conversation("Be brief.", messages=exchanges(2), **keywords)
    with pytest.raises(stoker.ContextWindowSizeExceededError):
        conversation.send("x" * 600)
    assert (conversation.messages[1:], conversation.dropped, reports) == (exchanges(2), [], [])
    assert conversation.send("x" * 440).usage.total_tokens == 512
    assert reports == [exchanges(2)]
    conversation.edit(3, "Back again")
    assert conversation.dropped == []


def test_a_saved_conversation_continues_with_the_same_window(small_client, tmp_path):
    path = tmp_path / "chat.json"
    conversation = small_client.conversation(
        "Be brief.", messages=exchanges(20), overflow="slide", **LETTERS
    )
    conversation.send("Hi")
    conversation.save(path)
    loaded = small_client.conversation("Replaced", overflow="slide", **LETTERS).load(path)
    assert loaded.dropped == conversation.dropped != []
    assert loaded.send("More").usage.prompt_tokens == conversation.send("More").usage.prompt_tokens
    assert loaded.messages == conversation.messages
    with pytest.raises(stoker.ContextWindowSizeExceededError):
        small_client.conversation().load(path).send("More")


def test_a_file_loads_with_a_bom_crlf_or_utf16(client, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    messages = [message("user", "Grüße 🔥\r\n\udc80")]
    client.conversation(messages=messages).save("~/会話/é.json")
    path = tmp_path / "会話" / "é.json"
    text = path.read_text("utf-8")
    assert json.loads(text) == {"version": 1, "messages": messages, "window_start": 0}
    windows = text.replace("\n", "\r\n")
    for data in (codecs.BOM_UTF8 + windows.encode(), windows.encode("utf-16")):
        path.write_bytes(data)
        assert client.conversation().load("~/会話/é.json").messages == messages


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"version": 1, "messages": [{"ro', "line 1"),
        (b'{"version": 1, "messages": ["\xe9"]}', "utf-8"),
        (b'{"messages": []}', "version"),
        (b'{"version": 2, "turns": []}', "version is 2.*Upgrade"),
        (b'{"version": 1, "messages": [{"role": "bot", "content": ""}]}', r"messages\[0\].role"),
        (b'{"version": 1, "messages": [], "window_start": 3}', "window_start"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_and_nothing_is_lost(client, tmp_path, data, cause):
    (path := tmp_path / "chat.json").write_bytes(data)
    conversation = client.conversation(messages=exchanges(1))
    with pytest.raises(stoker.ConfigError, match=f"chat.json.*{cause}"):
        conversation.load(path)
    assert (conversation.messages, path.read_bytes()) == (exchanges(1), data)


def test_a_save_that_fails_leaves_the_old_file(conversation, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    (path := tmp_path / "chat.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        conversation.save(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_async_conversation_matches_the_blocking_one(small_client, tmp_path, backend):
    reports = []

    async def on_dropped(messages):
        await anyio.lowlevel.checkpoint()
        reports.extend(messages)

    keywords = LETTERS | {"messages": exchanges(20), "overflow": "slide"}
    conversation = small_client.aio.conversation(on_dropped=on_dropped, **keywords)
    blocking = small_client.conversation(**keywords)

    async def main():
        text = text_of([chunk async for chunk in await conversation.stream("One")])
        assert text == content_of(blocking.send("One"))
        await conversation.edit(-2, "Two")
        blocking.edit(-2, "Two")
        assert content_of(await conversation.regenerate()) == content_of(blocking.regenerate())
        await conversation.save(tmp_path / "chat.json")
        loaded = await small_client.aio.conversation().load(tmp_path / "chat.json")
        assert loaded.messages == blocking.messages
        assert reports == blocking.dropped != []

        with anyio.CancelScope() as scope:

            async def cancel(_):
                scope.cancel()

            await conversation.send("Three", on_token=cancel, max_tokens=200)
        assert conversation.messages[-2] == message("user", "Three")
        assert conversation.messages[-1]["content"]
        assert content_of(await conversation.send("Four"))

    anyio.run(main, backend=backend)
    assert {*dir(conversation)} == {*dir(blocking)}


def test_an_apps_own_keys_are_kept_in_the_file_and_out_of_requests(client, tmp_path):
    question = message("user", [{"type": "text", "text": "Hi", "origin": "paste"}]) | {"id": 7}
    answer = message("assistant", "Hello") | {"sources": [{"url": "a.txt", "page": None}]}
    extra_keys = {"title": "Grüße", "tags": ["a"], "pinned": None}
    document = {"version": 1, **extra_keys, "messages": [question, answer], "window_start": 0}
    (path := tmp_path / "chat.json").write_text(json.dumps(document))
    conversation = client.conversation(overflow="slide", **LETTERS).load(path)
    conversation.save(path)
    assert json.loads(path.read_bytes()) == document

    bare = [message("user", "Hi"), message("assistant", "Hello"), message("user", "More")]
    assert conversation.send("More").usage.prompt_tokens == prompt_tokens(client, bare)
    conversation.regenerate()
    conversation.edit(1, "Edited")
    conversation.save(path)
    edited = [question, answer | {"content": "Edited"}]
    assert json.loads(path.read_bytes()) == document | {"messages": edited}
    assert client.conversation(messages=conversation.messages).messages == edited

    client.conversation(messages=bare).save(other := tmp_path / "other.json")
    conversation.load(other).save(other)
    assert "title" not in json.loads(other.read_bytes())
