"""A request that is sent again under its uuid runs once, and a flood takes few threads."""

import psutil
import pytest

from tests.engine.server.test_conversation_state import LETTERS, second_turn
from tests.kit import eventually

PLUGIN = """
import itertools, threading

def register(plugins):
    calls, gate = itertools.count(1), threading.Event()

    async def open_gate(_):
        gate.set()

    plugins.add_handler("count", lambda _: next(calls))
    plugins.add_handler("wait", lambda _: gate.wait())
    plugins.add_handler("open", open_gate)
"""


@pytest.fixture
def wire(open_wire, endpoint, models):
    opened = open_wire(endpoint)
    opened.call("reload", {"modelId": models["dense"]})
    return opened


@pytest.fixture
def extended(spawn, tmp_path):
    (plugin := tmp_path / "counting.py").write_text(PLUGIN)
    return spawn(None, {"plugins": [str(plugin)]})


def thrice(wire, kind, content):
    """Send it twice at once, and again after it has ended. Return the one reply."""
    for _ in range(2):
        wire.send(kind, content, uuid="same")
    replies = [wire.receive(), wire.receive(), wire.ask(kind, content, uuid="same")]
    assert replies == [{"kind": "return", "uuid": "same", "content": replies[0]["content"]}] * 3
    return replies[0]["content"]


def test_generate_adds_one_turn(client, wire):
    quietly = {"streamInterval": 0, "genConfig": LETTERS}
    before = client.status().counters.requests
    first = thrice(wire, "generate", {"input": "One", **quietly})
    assert client.status().counters.requests == before + 1
    second = wire.call("generate", {"input": "Two", **quietly}, uuid="same")
    assert second == second_turn(client, first)


@pytest.mark.parametrize("position", [None, 1])
def test_a_forward_adds_its_tokens_once(wire, position):
    kind = "forwardTokensAndSample"
    wire.call(kind, {"inputIds": [1]})
    thrice(wire, kind, {"inputIds": [2, 3], "position": position})
    assert wire.error(kind, {"inputIds": [4], "position": 99})["details"] == {"position": 3}


def test_a_repeat_on_a_new_connection_gets_the_reply(open_wire, endpoint, models, client):
    turn = {"input": "One", "streamInterval": 0, "modelId": models["dense"]}
    turn["genConfig"] = {"max_tokens": 50, "ignore_eos": True}
    first, second = open_wire(endpoint), open_wire(endpoint)
    text = first.call("generate", turn, uuid="turn", clientId="returning")
    assert second.call("generate", turn, uuid="turn", clientId="returning") == text


def test_a_repeated_reset_does_not_clear_what_came_after_it(wire):
    wire.call("resetChat", uuid="reset")
    wire.call("forwardTokensAndSample", {"inputIds": [1, 2]})
    wire.call("resetChat", uuid="reset")
    lost = wire.error("forwardTokensAndSample", {"inputIds": [3], "position": 99})
    assert lost["details"] == {"position": 2}


def test_only_the_latest_repeats_wait_for_the_reply(extended, open_wire):
    wire = open_wire(extended.endpoint)
    for _ in range(20):
        wire.send("customRequest", {"requestName": "wait"}, uuid="same")
    assert [wire.receive()["content"]["name"] for _ in range(16)] == ["AbortedError"] * 16
    extended.custom_request("open", None)
    assert [wire.receive()["content"] for _ in range(4)] == [True] * 4


def test_a_handler_runs_once(extended, open_wire):
    wire = open_wire(extended.endpoint)
    assert thrice(wire, "customRequest", {"requestName": "count"}) == 1
    assert wire.call("customRequest", {"requestName": "count"}) == 2


def test_blocked_handlers_take_few_threads_and_hold_up_no_other_client(extended, open_wire):
    wire, worker = open_wire(extended.endpoint), psutil.Process(extended.status().pid)
    before = worker.num_threads()
    for _ in range(3):  # A cancelled handler keeps its thread, and so its place.
        for _ in range(100):
            wire.send("customRequest", {"requestName": "wait"})
        eventually(lambda: worker.num_threads() >= before + 64)
        wire.send("interruptGenerate")
        assert [wire.receive()["kind"] for _ in range(101)].count("throw") == 100
    assert extended.custom_request("count", None) == 1
    assert worker.num_threads() <= before + 66
    extended.custom_request("open", None)
    assert wire.call("customRequest", {"requestName": "count"}) == 2
