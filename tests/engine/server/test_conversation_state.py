"""`generate`, the raw sequence, and the small request kinds, in Python and on the wire."""

import asyncio
import re
from types import SimpleNamespace

import anyio
import pytest

import stoker
from stoker_engine.server.handlers.conversation import TextProgressSender
from tests.kit import HELLO, chat, fold, kill, only, say
from tests.model_families import TOOLS
from tests.tiny_models import END

LETTERS = {"logit_bias": only("abc"), "seed": 1, "max_tokens": 5}
STATS = r"prefill: (\d+\.\d{4}) tokens/sec, decoding: (\d+\.\d{4}) tokens/sec"


def second_turn(client, first):
    messages = [*say("One"), {"role": "assistant", "content": first}, *say("Two")]
    return fold(chat(client, messages, **LETTERS)).texts[0]


def rates(text):
    return [float(each) for each in re.fullmatch(STATS, text).groups()]


def test_generate_continues_its_chat_through_a_crash(spawn):
    client, steps = spawn(), []
    first = client.generate("One", steps.append, 2, **LETTERS)
    assert [(each.step, each.current_message) for each in steps] == [(2, first[:2]), (4, first[:4])]
    kill(client)
    assert client.get_message() == first
    assert all(rates(client.runtime_stats_text()))
    assert client.generate("Two", **LETTERS) == second_turn(client, first)
    client.reset_chat()
    assert (client.get_message(), rates(client.runtime_stats_text())) == ("", [0, 0])
    assert anyio.run(lambda: client.aio.generate("One", **LETTERS)) == first


def test_generate_on_the_wire_is_each_clients_own(client, open_wire, endpoint, models):
    wire, other = open_wire(endpoint), open_wire(endpoint)
    wire.call("reload", {"modelId": models["dense"]})
    wire.send("generate", {"input": "One", "streamInterval": 4, "genConfig": LETTERS})
    progress, first = wire.receive(), wire.receive()["content"]
    assert progress["kind"] == "generateProgressCallback"
    assert progress["content"] == {"step": 4, "currentMessage": first[:4]}
    assert (wire.call("getMessage"), other.call("getMessage")) == (first, "")
    other.call("resetChat", {"keepStats": False})
    quietly = {"streamInterval": 0, "genConfig": LETTERS}
    assert wire.call("generate", {"input": "Two", **quietly}) == second_turn(client, first)
    wire.call("resetChat", {"keepStats": True})
    assert all(rates(wire.call("runtimeStatsText", {"modelId": models["dense"]})))
    assert wire.call("generate", {"input": "One", **quietly}) == first
    assert wire.call("generate", {"input": {"messages": say("One")}, **quietly}) == first


def test_the_raw_sequence_follows_a_completion_through_a_crash(spawn, each_model):
    client, tokens = spawn(None), []
    client.reload(each_model, temperature=0, ignore_eos=True)
    expected = fold(client.completions.create(prompt=[5, 6, 7], max_tokens=6, stream=True))
    for step in range(6):
        if step == 3:
            kill(client)
        tokens.append(client.forward_tokens_and_sample(tokens[-1:] or [5, 6, 7], not tokens))
    assert tokens == expected.tokens[0]


def test_a_wrong_position_or_token_leaves_the_raw_sequence_alone(open_wire, endpoint, models):
    wire, kind = open_wire(endpoint), "forwardTokensAndSample"
    wire.call("reload", {"modelId": models["dense"]})
    wire.call(kind, {"inputIds": [1, 2], "isPrefill": True})
    assert wire.error(kind, {"inputIds": [3], "position": 5})["name"] == "StateLostError"
    assert wire.error(kind, {"inputIds": [999]})["name"] == "InvalidRequestError"
    assert 0 <= wire.call(kind, {"inputIds": [3], "position": 2}) <= END
    wire.call("resetChat")
    assert wire.error(kind, {"inputIds": [3], "position": 3})["details"] == {"position": 0}


def test_a_generate_in_flight_does_not_undo_a_reset(client):
    expected = client.generate("One", **LETTERS)
    client.generate("Two", lambda _: client.reset_chat(), 5, **LETTERS)
    assert (client.get_message(), rates(client.runtime_stats_text())) == ("", [0, 0])
    assert client.generate("One", **LETTERS) == expected


def test_a_forward_in_flight_does_not_undo_a_reset(client, models):
    client.reload(models["dense"], temperature=0, ignore_eos=True)
    expected = client.forward_tokens_and_sample([5])

    async def race():
        await asyncio.gather(
            client.aio.forward_tokens_and_sample([9, 8, 7] * 50), client.aio.reset_chat()
        )

    asyncio.run(race())
    assert client.forward_tokens_and_sample([5]) == expected


def test_work_in_flight_does_not_undo_a_reset_on_the_wire(open_wire, endpoint, models):
    wire, turn = open_wire(endpoint), {"input": "One", "streamInterval": 0, "genConfig": LETTERS}
    wire.call("reload", {"modelId": models["dense"]})
    wire.send("generate", turn)
    wire.send("forwardTokensAndSample", {"inputIds": [1, 2]})
    wire.send("resetChat")
    replies = {each["uuid"]: each["content"] for each in (wire.receive() for _ in range(3))}
    assert (wire.call("getMessage"), rates(wire.call("runtimeStatsText"))) == ("", [0, 0])
    assert wire.call("generate", turn) == replies["u1"]
    lost = wire.error("forwardTokensAndSample", {"inputIds": [3], "position": 2})
    assert lost["details"] == {"position": 0}


def test_the_progress_of_a_long_text_takes_linear_space():
    sent, token = [], SimpleNamespace(text="x" * 100, part="content")
    progress = TextProgressSender("u", 1, lambda each: sent.append(each.content))
    for _ in range(5000):
        progress.add(SimpleNamespace(choices=[SimpleNamespace(tokens=[token])]))
    assert [each.step for each in sent[:160]] == [*range(1, 161)]
    assert all(each.current_message == token.text * each.step for each in sent)
    assert sum(len(each.current_message) for each in sent) <= 5000 * 2**14


def test_tokens_agree_with_usage_and_come_back_as_text(client, open_wire, endpoint, models):
    tokens = client.tokenize(messages=HELLO, tools=TOOLS)
    assert len(tokens) == fold(chat(client, tools=TOOLS, max_tokens=1)).usage[0]
    wire, model = open_wire(endpoint), {"modelId": models["dense"]}
    assert wire.call("tokenize", {"messages": HELLO, "tools": TOOLS, **model}) == tokens
    for text in (" the é<|im_end|>", ""):
        assert wire.call("detokenize", {"tokens": client.tokenize(text), **model}) == text
    words = client.tokenize("Ab, c", model=models["embedder"])
    assert client.detokenize(words, model=models["embedder"]) == "ab, c"
    with pytest.raises(stoker.InvalidRequestError, match="token id -1"):
        client.detokenize([-1])
    with pytest.raises(stoker.InvalidRequestError, match="Give one of"):
        client.tokenize()


def test_the_device_is_described_with_no_model(connect, endpoint):
    client = connect(endpoint)
    assert (client.get_gpu_vendor() == "") == (client.status().device == "CPU")
    assert 2**20 < client.get_max_storage_buffer_binding_size() < 2**53
