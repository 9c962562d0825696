"""Python functions and types in a conversation, and the approval of tool calls."""

import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import anyio
import pytest

import stoker
from tests.kit import call_to, eventually, is_idle, kill, say, saying
from tests.tiny_models import END

DONE = saying("Done", END)


@dataclass
class Receipt:
    file: str
    deleted: bool


class Disk:
    """Has a tool that records its calls. Its result scripts the model's next answer."""

    def __init__(self, then=DONE):
        self.deleted, self.then = [], then

    def delete(self, file: str) -> str:
        """Delete a file."""
        self.deleted.append(file)
        return self.then


def deleting(*files):
    return saying(*(call_to("delete", file=each) for each in files), END)


def roles(chat):
    return " ".join(each["role"] for each in chat.messages)


def results(chat):
    return [each["content"] for each in chat.messages if each["role"] == "tool"]


def finishes(chunks):
    return [c.finish_reason for chunk in chunks for c in chunk.choices if c.finish_reason]


@pytest.fixture
def disk():
    return Disk()


@pytest.fixture
def chat(obedient, disk):
    return obedient.conversation(tools=iter([disk.delete]), max_tokens=400)


def test_a_turn_runs_its_tools_and_keeps_every_round(obedient, chat, disk):
    assert chat.send(deleting("a", "b")).choices[0].message.content == "Done"
    assert (disk.deleted, roles(chat)) == (["a", "b"], "user assistant tool tool assistant")
    ids = [each["id"] for each in chat.messages[1]["tool_calls"]]
    assert [each["tool_call_id"] for each in chat.messages[2:4]] == ids
    assert finishes(chat.stream(deleting("c"))) == ["tool_calls", "stop"]
    chat.regenerate()
    assert (disk.deleted, chat.messages[-1]["content"]) == (["a", "b", "c"], "Done")
    eventually(lambda: not obedient._connection.calls and is_idle(obedient))


def test_the_model_must_answer_after_max_rounds(chat, disk):
    disk.then = deleting("again")
    assert finishes(chat.stream(deleting("a"), max_rounds=2))[:-1] == ["tool_calls"] * 2
    assert disk.deleted == ["a", "again"]
    assert "tool_calls" not in chat.messages[-1]


def test_each_call_is_approved_and_a_refusal_goes_to_the_model(chat, disk):
    asked, later = [], Future()
    decisions = {"a": True, "b": False, "c": later, "d": f"Keep it. {saying('Kept', END)}"}

    def approve(name, arguments):
        asked.append((name, arguments))
        if arguments["file"] == "c":
            threading.Thread(target=later.set_result, args=[True]).start()
        return decisions[arguments["file"]]

    assert chat.send(deleting(*"abcd"), approve=approve).choices[0].message.content == "Kept"
    assert asked == [("delete", {"file": each}) for each in "abcd"]
    assert disk.deleted == ["a", "c"]
    refusal = "The user refused this call, so it did not run."
    assert results(chat) == [DONE, refusal, DONE, f"{refusal} {decisions['d']}"]


def test_act_asks_for_approval_too(obedient, disk):
    outcome = obedient.act(say(deleting("a")), [disk.delete], approve=lambda *_: DONE)
    assert (disk.deleted, outcome.content) == ([], "Done")


async def approve_async(name, arguments):
    return True


@pytest.mark.parametrize(
    ("approve", "error"),
    [
        (lambda *_: 65536, "must give True"),
        (lambda *_: None, "must give True"),
        (lambda *_: 1 / 0, "division"),
        (approve_async, "async"),
    ],
)
def test_a_faulty_approval_runs_nothing_and_ends_the_turn(chat, disk, approve, error):
    with pytest.raises(Exception, match=error):
        list(chat.stream(deleting("a"), approve=approve))
    assert chat.messages[1:] == [{"role": "assistant", "content": ""}]
    chat.send(DONE)
    assert disk.deleted == []


@pytest.mark.parametrize("how", ["interrupt", "interrupt all", "close", "next turn"])
def test_a_turn_stops_while_it_waits_for_approval(obedient, chat, disk, how):
    waiting, undecided = threading.Event(), Future()

    def approve(_, arguments):
        return arguments["file"] == "a" or waiting.set() or undecided

    stream = chat.stream(deleting("a", "b", "c"), approve=approve)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(finishes, stream)
        assert waiting.wait(20)
        with pytest.raises(stoker.InvalidRequestError, match="still answering"):
            chat.send("Hi")
        with pytest.raises(stoker.InvalidRequestError, match="one reader"):
            next(stream)
        {"interrupt all": obedient.interrupt_generate, "close": stream.close}.get(
            how, stream.interrupt
        )()
        if how == "next turn":
            chat.send(DONE)
        assert reading.result() == ["tool_calls"] + ["abort"] * (how != "close")
    undecided.set_result(True)
    assert roles(chat).startswith("user assistant tool assistant")
    assert (disk.deleted, len(chat.messages[1]["tool_calls"])) == (["a"], 1)
    eventually(lambda: not obedient._connection.calls and is_idle(obedient))


def test_an_approval_that_comes_after_an_interrupt_runs_nothing(obedient, chat, disk):
    answer = chat.send(deleting("a"), approve=lambda *_: obedient.interrupt_generate() or True)
    assert (answer.choices[0].finish_reason, disk.deleted) == ("abort", [])
    assert roles(chat) == "user assistant"


def test_leaving_the_loop_before_the_tools_run_leaves_no_call_unanswered(chat, disk):
    for chunk in chat.stream(deleting("a")):
        if chunk.usage:
            break
    chat.send(DONE)
    assert (disk.deleted, roles(chat)) == ([], "user assistant user assistant")
    assert "tool_calls" not in chat.messages[1]


def test_a_result_is_kept_if_the_next_round_fails(chat, disk):
    disk.then = "long " * 2000
    with pytest.raises(stoker.ContextWindowSizeExceededError):
        chat.send(deleting("a"))
    assert (roles(chat), results(chat)) == ("user assistant tool assistant", [disk.then])
    with pytest.raises(stoker.ContextWindowSizeExceededError):
        chat.send("More")
    assert roles(chat) == "user assistant tool assistant"


def test_a_save_during_a_tool_says_that_it_started(obedient, tmp_path):
    def delete(file: str):
        chat.save(tmp_path / "chat.json")
        raise OSError(DONE)

    chat = obedient.conversation(tools=[delete])
    chat.send(deleting("a"))
    assert results(chat) == [f"Error: OSError: {DONE}"]
    assert "started" in results(chat.load(tmp_path / "chat.json"))[0]


def test_a_crash_runs_no_tool_twice(spawn, faults, disk):
    faults()
    client = spawn()
    chat = client.conversation(tools=[disk.delete], approve=lambda *_: kill(client) or True)
    assert chat.send(deleting("a")).choices[0].message.content == "Done"
    assert disk.deleted == ["a"]


def test_a_class_as_the_format_gives_an_object_after_the_tools(chat, disk):
    text = '{"file": "a", "deleted": true}'
    disk.then = saying(text, END)
    assert chat.send(deleting("a"), response_format=Receipt) == Receipt("a", True)
    first, *_, last = chat.stream(deleting("b"), response_format=Receipt)
    assert (first.data, last.done, last.value) == ({}, True, Receipt("a", True))
    assert chat.regenerate(response_format=Receipt) == last.value
    assert (disk.deleted, json.loads(chat.messages[-1]["content"])) == (["a", "b"], last.data)


def test_an_object_that_was_cut_short_can_be_continued(obedient):
    chat = obedient.conversation(response_format=tuple[bool, bool, bool], seed=1)
    with pytest.raises(stoker.InvalidAnswerError):
        chat.send("Hi", max_tokens=8)
    with pytest.raises(stoker.InvalidAnswerError):
        list(chat.stream(continue_final_message=True, max_tokens=2))
    assert list(chat.send(continue_final_message=True)) == json.loads(chat.messages[1]["content"])


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_async_conversation_awaits_tools_and_approval(obedient, disk, backend):
    async def delete(file: str):
        await anyio.lowlevel.checkpoint()
        return disk.delete(file)

    async def main():
        chat = obedient.aio.conversation(tools=[delete], approve=approve_async)
        assert (await chat.send(deleting("a"))).choices[0].message.content == "Done"
        stream = await chat.stream(deleting("b"), tools=[disk.delete])
        assert finishes([each async for each in stream]) == ["tool_calls", "stop"]
        with anyio.CancelScope() as scope:

            async def never(*_):
                scope.cancel()
                await anyio.sleep_forever()

            await chat.send(deleting("c"), approve=never)
        assert await chat.send(saying("[1]", END), response_format=list[int], tools=None) == [1]
        assert disk.deleted == ["a", "b"]

    anyio.run(main, backend=backend)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"tools": len}, "must be a list"),
        ({"tools": [Disk().delete, {"type": "function"}]}, "named Python functions"),
        ({"tools": [{"type": "function"}], "approve": print}, "needs `tools` that are functions"),
        ({"tools": [{"type": "function"}], "response_format": Receipt}, "must be functions"),
        ({"approve": True}, "`approve` must be a function"),
        ({"max_rounds": 0}, "max_rounds"),
        ({"durable": "name"}, "durable"),
        ({"response_format": threading.Thread}, "JSON cannot hold"),
    ],
)
def test_bad_tools_are_refused_and_change_nothing(chat, keywords, cause):
    with pytest.raises(stoker.InvalidRequestError, match=cause):
        chat.send("Hi", **keywords)
    assert chat.messages == []
