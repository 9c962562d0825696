import codecs
import copy
import json
import os
import signal
import threading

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


def said(answer):
    return answer.choices[0].message.content


def roles(messages):
    return [each["role"] for each in messages]


def exchanges(count):
    """Each is 56 of a tiny model's tokens."""
    pairs = [(f"question {i:08}", f"an answer {i:08}") for i in range(count)]
    return [m for q, a in pairs for m in (message("user", q), message("assistant", a))]


def prompt_tokens(client, messages, **keywords):
    answer = client.chat.completions.create(messages=messages, max_tokens=1, **keywords)
    return answer.usage.prompt_tokens


def shown(talk):
    """What the model was shown for the last answer, in a chat with a system prompt."""
    return talk.messages[:1] + talk.messages[1 + len(talk.dropped) : -1]


@pytest.fixture
def talk(client):
    return client.conversation("Be brief.", **LETTERS)


@pytest.fixture
def small(client, models):
    client.reload(models["dense"], context_window_size=512)
    return client


def test_each_turn_is_answered_with_the_whole_history(client, talk):
    first = talk.send("One")
    second = text_of(talk.stream([{"type": "text", "text": "Two"}], max_tokens=4))
    assert talk.messages == [
        message("system", "Be brief."),
        message("user", "One"),
        message("assistant", said(first)),
        message("user", [{"type": "text", "text": "Two"}]),
        message("assistant", second),
    ]
    assert (len(said(first)), len(second)) == (10, 4)
    third = talk.send("Three")
    direct = client.chat.completions.create(messages=talk.messages[:-1], **LETTERS)
    assert (said(third), third.usage.prompt_tokens) == (said(direct), direct.usage.prompt_tokens)


def test_the_apps_objects_and_the_history_are_kept_apart(client):
    given, parts = exchanges(1), [{"type": "text", "text": "Hi"}]
    talk = client.conversation(messages=given, tools=iter(TOOLS), **LETTERS)
    talk.send(parts)
    talk.edit(1, "Changed")
    answer = talk.send(parts)
    assert (given, parts) == (exchanges(1), [{"type": "text", "text": "Hi"}])
    expected = copy.deepcopy(talk.messages)
    given[0]["content"] = parts[0]["text"] = talk.messages[2]["content"][0]["text"] = "Meddled"
    assert talk.messages == expected
    assert answer.usage.prompt_tokens == prompt_tokens(client, expected[:-1], tools=TOOLS)


def test_an_edit_drops_what_follows_and_regenerate_replaces_the_answer(client):
    talk = client.conversation(messages=exchanges(3), **LETTERS)
    talk.edit(-4, "Other")
    asked = [*exchanges(1), message("user", "Other")]
    assert talk.messages == asked
    first = said(talk.regenerate())
    assert talk.messages == [*asked, message("assistant", first)]
    assert text_of(talk.regenerate(stream=True, logit_bias=only("z"))) == "z" * 10
    assert talk.messages == [*asked, message("assistant", "z" * 10)]


def test_an_interrupted_answer_keeps_its_text(talk):
    stream = talk.stream("Go", **ENDLESS)
    chunks = take(stream, 5)
    threading.Thread(target=stream.interrupt).start()
    chunks += stream
    assert chunks[-1].choices[0].finish_reason == "abort"
    assert talk.messages[-1] == message("assistant", text_of(chunks))


@pytest.mark.parametrize("how", ["close", "drop", "break", "interrupt", "interrupt all"])
def test_a_stream_that_is_given_up_keeps_its_text_and_makes_way_at_once(client, talk, how):
    stream = talk.stream("Go", **ENDLESS)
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
    talk.send("Next")
    assert roles(talk.messages) == ["system", "user", "assistant", "user", "assistant"]
    kept = talk.messages[2]["content"]
    assert kept.startswith(seen)
    assert how in ("close", "drop") or kept == seen + text_of(stream)
    eventually(lambda: is_idle(client))


def test_a_later_loop_carries_on_with_the_same_answer(talk):
    stream = talk.stream("Go", max_tokens=900)
    text = text_of([next(iter(stream))])
    assert talk.messages[-1]["content"].startswith(text)
    text += text_of(stream)
    assert (len(text), talk.messages[-1]["content"]) == (900, text)


def test_a_stream_that_nobody_keeps_ends_up_in_the_history(talk):
    tokens = []
    talk.stream("Go", on_token=tokens.append, max_tokens=600)
    eventually(lambda: len(tokens) == 600)
    assert talk.messages[-1] == message("assistant", "".join(each.text for each in tokens))


def test_nothing_else_changes_a_conversation_while_it_answers(talk, tmp_path):
    with talk.stream("Go", **ENDLESS) as stream:
        seen = text_of(take(stream, 3))
        talk.save(path := tmp_path / "chat.json")
        assert json.loads(path.read_text())["messages"][-1]["content"].startswith(seen)
        changes = [(talk.send, "Hi"), (talk.regenerate,), (talk.edit, 1, "Hi"), (talk.load, path)]
        for change, *arguments in changes:
            with pytest.raises(stoker.InvalidRequestError, match="still answering"):
                change(*arguments)
    assert roles(talk.messages) == ["system", "user", "assistant"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda talk: talk.send("Hi", temperature=-1), "temperature"),
        (lambda talk: talk.send("Hi", n=2), "one answer"),
        (lambda talk: talk.send("Hi", extra_body={"n": 2}), "one answer"),
        (lambda talk: talk.send("Hi", stream=True), "`stream`"),
        (lambda talk: talk.send(), "content"),
        (lambda talk: talk.send("\ud800"), "encoded"),
        (lambda talk: talk.send("long " * 2000), "context window"),
        (lambda talk: talk.send(tool_results={"7": "x"}), "calls are: none"),
        (lambda talk: list(talk.stream("Hi", model="./missing.gguf")), "missing"),
        (lambda talk: talk.regenerate(model="./missing.gguf"), "missing"),
        (lambda talk: talk.edit(2, "Hi"), "no message at 2"),
        (lambda talk: talk.edit(0, 7), "content"),
    ],
)
def test_a_refusal_leaves_the_history_as_it_was(client, change, cause):
    talk = client.conversation(messages=exchanges(1), **LETTERS)
    with pytest.raises(stoker.StokerError, match=cause):
        change(talk)
    assert talk.messages == exchanges(1)
    assert said(talk.send("Hi"))


def test_a_conversation_that_cannot_work_is_refused(client):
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
    talk = connect(f"ipc://{home}/absent.sock").conversation(messages=exchanges(1))
    talk.regenerate(stream=True).interrupt()
    stream = talk.stream("Hi")
    stream.interrupt()
    assert text_of(stream) == ""
    assert talk.messages == [*exchanges(1), message("user", "Hi"), message("assistant", "")]


def test_an_answer_that_fails_midway_keeps_its_text(client, talk):
    stream = talk.stream("Go", **ENDLESS)
    chunks = take(stream, 5)
    client.close()
    with pytest.raises(stoker.AbortedError):
        chunks.extend(stream)
    with pytest.raises(stoker.AbortedError):
        talk.send("More")
    assert talk.messages[1:] == [message("user", "Go"), message("assistant", text_of(chunks))]


def test_a_killed_worker_changes_nothing_even_after_a_slide(spawn, models):
    client = spawn(None)
    client.reload(models["dense"], context_window_size=2048)
    keywords = LETTERS | {"messages": exchanges(30), "overflow": "slide", "max_tokens": 900}
    calm, troubled = client.conversation(**keywords), client.conversation(**keywords)
    calm.send("Go")
    stream = troubled.stream("Go")
    next(stream)
    os.kill(client.status().pid, signal.SIGKILL)
    list(stream)
    assert troubled.messages == calm.messages
    assert troubled.dropped == calm.dropped != []


def test_finished_calls_are_kept_and_answered_and_unfinished_ones_are_not(spawn, faults):
    faults()
    talk = spawn().conversation(tools=TOOLS, seed=1)
    begun = '<tool_call>\n{"name": "weather", "arguments": {"city": "Pa'
    text = f"Wait.\n{NOW}\n{begun}"
    cut = talk.send(script(text)[0]["content"], max_tokens=len(text)).choices[0]
    now, weather = cut.message.tool_calls
    assert talk.messages[-1] == message("assistant", "Wait.") | {"tool_calls": [now.model_dump()]}
    with pytest.raises(stoker.InvalidRequestError, match=now.id):
        talk.send(tool_results={weather.id: "Sunny"})

    result = {"hour": script("Noon", END)[0]["content"]}
    assert text_of(talk.stream(tool_results={now.id: result})) == "Noon"
    assert roles(talk.messages) == ["user", "assistant", "tool", "assistant"]
    assert json.loads(talk.messages[2]["content"]) == result

    assert (
        talk.send(script(begun)[0]["content"], max_tokens=len(begun)).choices[0].message.tool_calls
    )
    assert talk.messages[-1] == message("assistant", "")


def test_the_window_slides_in_large_steps_and_leaves_room_for_each_answer(small):
    reports = []
    keywords = LETTERS | {"max_tokens": 30, "overflow": "slide", "on_dropped": reports.append}
    talk = small.conversation("Be brief.", **keywords)
    for turn in range(24):
        before = len(reports)
        *_, last = talk.stream(f"Question {turn}")
        assert last.usage.completion_tokens == 30
        assert last.usage.prompt_tokens == prompt_tokens(small, shown(talk))
        assert shown(talk)[1]["role"] == "user"
        if turn and len(reports) == before:
            assert last.usage.prompt_tokens_details.cached_tokens > last.usage.prompt_tokens - 60
    assert len(talk.messages) == 49
    assert 3 <= len(reports) <= 7
    assert [each for report in reports for each in report] == talk.dropped
    assert talk.dropped == talk.messages[1 : 1 + len(talk.dropped)]
    eventually(lambda: is_idle(small))


def test_a_history_far_too_long_is_cut_between_tool_exchanges(small):
    def exchange(i):
        call = {"id": f"c{i}", "type": "function", "function": {"name": "now", "arguments": "{}"}}
        return [
            message("user", "Time?"),
            message("assistant", None) | {"tool_calls": [call]},
            message("tool", "Noon") | {"tool_call_id": f"c{i}"},
            message("assistant", "Noon."),
        ]

    given = [each for i in range(200) for each in exchange(i)]
    talk = small.conversation("Be brief.", messages=given, overflow="slide", ignore_eos=True)
    usage = talk.send("Again?").usage
    assert usage.completion_tokens >= 512 // 4
    assert usage.prompt_tokens == prompt_tokens(small, shown(talk))
    assert roles(shown(talk))[:5] == ["system", "user", "assistant", "tool", "assistant"]


def test_the_current_turn_is_never_dropped(small):
    reports = []
    keywords = {"overflow": "slide", "on_dropped": reports.append, "ignore_eos": True}
    talk = small.conversation("Be brief.", messages=exchanges(2), **keywords)
    with pytest.raises(stoker.ContextWindowSizeExceededError):
        talk.send("x" * 600)
    assert (talk.messages[1:], talk.dropped, reports) == (exchanges(2), [], [])
    assert talk.send("x" * 440).usage.total_tokens == 512
    assert reports == [exchanges(2)]
    talk.edit(3, "Back again")
    assert talk.dropped == []


def test_a_saved_conversation_carries_on_with_the_same_window(small, tmp_path):
    path = tmp_path / "chat.json"
    talk = small.conversation("Be brief.", messages=exchanges(20), overflow="slide", **LETTERS)
    talk.send("Hi")
    talk.save(path)
    loaded = small.conversation("Replaced", overflow="slide", **LETTERS).load(path)
    assert loaded.dropped == talk.dropped != []
    assert loaded.send("More").usage.prompt_tokens == talk.send("More").usage.prompt_tokens
    assert loaded.messages == talk.messages
    with pytest.raises(stoker.ContextWindowSizeExceededError):
        small.conversation().load(path).send("More")


def test_a_file_reads_the_same_however_an_editor_saved_it(client, tmp_path, monkeypatch):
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
    talk = client.conversation(messages=exchanges(1))
    with pytest.raises(stoker.ConfigError, match=f"chat.json.*{cause}"):
        talk.load(path)
    assert (talk.messages, path.read_bytes()) == (exchanges(1), data)


def test_a_save_that_fails_leaves_the_old_file(talk, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    (path := tmp_path / "chat.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        talk.save(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_awaitable_face_does_the_same(small, tmp_path, backend):
    reports = []

    async def on_dropped(messages):
        await anyio.lowlevel.checkpoint()
        reports.extend(messages)

    keywords = LETTERS | {"messages": exchanges(20), "overflow": "slide"}
    talk = small.aio.conversation(on_dropped=on_dropped, **keywords)
    twin = small.conversation(**keywords)

    async def main():
        text = text_of([chunk async for chunk in await talk.stream("One")])
        assert text == said(twin.send("One"))
        await talk.edit(-2, "Two")
        twin.edit(-2, "Two")
        assert said(await talk.regenerate()) == said(twin.regenerate())
        await talk.save(tmp_path / "chat.json")
        loaded = await small.aio.conversation().load(tmp_path / "chat.json")
        assert loaded.messages == twin.messages
        assert reports == twin.dropped != []

        with anyio.CancelScope() as scope:

            async def cancel(_):
                scope.cancel()

            await talk.send("Three", on_token=cancel, max_tokens=200)
        assert talk.messages[-2] == message("user", "Three")
        assert talk.messages[-1]["content"]
        assert said(await talk.send("Four"))

    anyio.run(main, backend=backend)
    assert {*dir(talk)} == {*dir(twin)}


def test_an_apps_own_keys_are_kept_in_the_file_and_out_of_requests(client, tmp_path):
    question = message("user", [{"type": "text", "text": "Hi", "origin": "paste"}]) | {"id": 7}
    answer = message("assistant", "Hello") | {"sources": [{"url": "a.txt", "page": None}]}
    own = {"title": "Grüße", "tags": ["a"], "pinned": None}
    document = {"version": 1, **own, "messages": [question, answer], "window_start": 0}
    (path := tmp_path / "chat.json").write_text(json.dumps(document))
    talk = client.conversation(overflow="slide", **LETTERS).load(path)
    talk.save(path)
    assert json.loads(path.read_bytes()) == document

    bare = [message("user", "Hi"), message("assistant", "Hello"), message("user", "More")]
    assert talk.send("More").usage.prompt_tokens == prompt_tokens(client, bare)
    talk.regenerate()
    talk.edit(1, "Edited")
    talk.save(path)
    edited = [question, answer | {"content": "Edited"}]
    assert json.loads(path.read_bytes()) == document | {"messages": edited}
    assert client.conversation(messages=talk.messages).messages == edited

    client.conversation(messages=bare).save(other := tmp_path / "other.json")
    talk.load(other).save(other)
    assert "title" not in json.loads(other.read_bytes())
