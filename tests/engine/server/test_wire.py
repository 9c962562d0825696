import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.kit import ENDLESS, HELLO, eventually, only

FIXED = {"seed": 1, "max_tokens": 5, "ignore_eos": True}
KINDS = {"chatCompletion": {"messages": HELLO}, "completion": {"prompt": "Hello"}}


@pytest.fixture(params=["json", "msgpack"])
def wire(request, open_wire, endpoint):
    return open_wire(endpoint, request.param)


def text_of(choice):
    return (
        choice["text"]
        if "text" in choice
        else choice.get("delta", choice.get("message"))["content"]
    )


def test_keep_alive_gets_a_heartbeat(wire):
    reply = wire.ask("keepAlive", somethingNew=1)
    assert reply["kind"] == "heartbeat"
    assert reply["content"] == {
        "workerId": wire.call("status")["workerId"],
        "protocol": 1,
        "leaseSeconds": 30,
        "maxFrameBytes": 16 * 2**20,
    }


def test_reload_reports_progress_and_what_it_loaded(wire, models):
    loaded = wire.call("reload", {"modelId": models["dense"]})
    assert loaded["contextSize"] == 8192
    assert {"digest", "device", "gpuLayers"} <= loaded.keys()
    last = wire.progress[-1]
    assert (last["stage"], last["progress"], last["modelId"]) == ("load", 1, models["dense"])
    assert {"timeElapsed", "text"} <= last.keys()
    assert wire.call("setLogLevel", "WARN") is None
    assert wire.call("unload") is wire.call("unload") is None


@pytest.mark.parametrize("kind", KINDS)
def test_the_three_ways_to_generate_agree(wire, models, kind):
    params = {"modelId": models["dense"], "request": KINDS[kind] | FIXED}
    whole = wire.call(f"{kind}NonStreaming", params)

    accepted = wire.call(f"{kind}StreamInit", params, uuid="a")
    assert {"seed", "created", "digest", "contextSize"} <= accepted.keys()
    pulled = wire.pull_all("a")

    wire.call(f"{kind}StreamInit", params)
    singly = list(iter(lambda: wire.call(f"{kind}StreamNextChunk"), None))

    for chunks in (pulled, singly):
        assert "".join(text_of(c["choices"][0]) for c in chunks) == text_of(whole["choices"][0])
        assert chunks[0]["choices"][0]["tokens"][0].keys() == {"id", "text", "part"}
        assert chunks[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_init_pull_and_close_are_safe_to_repeat(wire, models):
    params = {"modelId": models["dense"], "request": {"prompt": "a", **ENDLESS}}
    first = wire.call("completionStreamInit", params, uuid="a")
    once = wire.call("nextChunk", {"streamId": "a", "after": 0})["chunks"]
    assert wire.call("completionStreamInit", params, uuid="a") == first
    assert wire.call("nextChunk", {"streamId": "a", "after": 0})["chunks"][: len(once)] == once
    assert "`after`" in wire.error("nextChunk", {"streamId": "a", "after": 9999})["message"]
    for _ in range(2):
        assert wire.call("closeStream", {"streamId": "a"}) is None
    assert wire.error("nextChunk", {"streamId": "a", "after": 0})["name"] == "StreamNotFoundError"


def test_one_client_cannot_touch_anothers_stream(wire, open_wire, endpoint, models):
    params = {"modelId": models["dense"], "request": {"prompt": "a", **FIXED, "max_tokens": 400}}
    wire.call("completionStreamInit", params, uuid="a")
    for other, envelope in ((open_wire(endpoint), {}), (wire, {"clientId": "another"})):
        refusal = other.error("nextChunk", {"streamId": "a", "after": 0}, **envelope)
        assert refusal["name"] == "StreamNotFoundError"
        other.call("interruptGenerate", {"streamId": "a"}, **envelope)
        other.call("interruptGenerate", None, **envelope)
        other.call("closeStream", {"streamId": "a"}, **envelope)
        other.call("unload", {"modelId": models["dense"]}, **envelope)
    assert wire.pull_all("a")[-1]["usage"]["completion_tokens"] == 400


def test_an_unstreamed_request_can_be_interrupted(wire, open_wire, endpoint, models):
    watcher = open_wire(endpoint)
    params = {"modelId": models["dense"], "request": {"prompt": "a", "n": 4, **ENDLESS}}
    uuid = wire.send("completionNonStreaming", params)
    eventually(lambda: watcher.call("status")["queue"]["running"])
    wire.send("interruptGenerate", {"streamId": uuid})
    replies = {reply["uuid"]: reply["content"] for reply in (wire.receive(), wire.receive())}
    assert [each["finish_reason"] for each in replies[uuid]["choices"]] == ["abort"] * 4


@pytest.mark.parametrize("frames", [[b""], [b"\xc1\xff"], [b"{"], [b"[1]"], [b"\x81"], [b"{}"] * 2])
def test_an_undecodable_frame_gets_a_json_throw(open_wire, endpoint, frames):
    wire = open_wire(endpoint)
    wire.socket.send_multipart(frames)
    reply = json.loads(wire.socket.recv())
    assert (reply["kind"], reply["uuid"]) == ("throw", "")
    assert reply["content"]["name"] == "InvalidRequestError"
    assert wire.call("status")["pid"]


@pytest.mark.parametrize(
    ("kind", "content", "cause"),
    [
        ("launch", None, "Unknown request kind 'launch'"),
        ("reload", None, "content"),
        ("reload", {"modelId": "a", "chatOpts": {"gpu": 1}}, "`gpu`"),
        ("setLogLevel", "LOUD", "LOUD"),
        ("completionStreamInit", {"request": {"prompt": "a", "top_p": 2}}, "top_p"),
        ("completionStreamInit", {"request": {"prompt": "a"}}, "No model is named"),
    ],
)
def test_a_bad_request_gets_a_throw_that_names_the_cause(wire, kind, content, cause):
    thrown = wire.error(kind, content)
    assert thrown.keys() == {"name", "message", "details"}
    assert cause in thrown["message"]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 2**53 - 1), cut=st.floats(0, 1), n=st.integers(1, 3))
def test_replay_from_any_cut_gives_the_rest(open_wire, endpoint, each_model, seed, cut, n):
    wire = open_wire(endpoint)
    request = {
        "messages": HELLO,
        "seed": seed,
        "n": n,
        "max_tokens": 50,
        "stop": ["aab", "éb"],
        "logit_bias": only("abcé"),
        "frequency_penalty": 0.1,
        "repetition_penalty": 1.1,
        "stream_options": {"include_usage": True},
    }
    params = {"modelId": each_model, "request": request}
    accepted = wire.call("chatCompletionStreamInit", params, uuid="a")
    chunks = wire.pull_all("a")
    wire.call("closeStream", {"streamId": "a"})

    def choices(some, index):
        return [each for chunk in some for each in chunk["choices"] if each["index"] == index]

    after = int(cut * (len(chunks) - 1))
    so_far = [
        {
            "tokens": [token["id"] for each in given for token in each["tokens"]],
            "finished": any(each["finish_reason"] for each in given),
        }
        for given in (choices(chunks[:after], index) for index in range(n))
    ]
    resume = {**accepted, "after": after, "choices": so_far}
    wire.call("chatCompletionStreamInit", {**params, "resume": resume}, uuid="a")
    rest = wire.pull_all("a", after)
    for index in range(n):
        assert choices(rest, index) == choices(chunks[after:], index)
    assert (rest[-1]["id"], rest[-1]["created"]) == (chunks[-1]["id"], chunks[-1]["created"])
    assert rest[-1]["usage"]["total_tokens"] == chunks[-1]["usage"]["total_tokens"]


@pytest.mark.parametrize(
    ("resume", "name"),
    [
        ({"digest": "another"}, "ModelChangedError"),
        ({"choices": [{"tokens": [9999]}]}, "InvalidRequestError"),
        ({"choices": [{"tokens": [1] * 6}]}, "InvalidRequestError"),
        ({"choices": [{"tokens": []}] * 2}, "InvalidRequestError"),
        ({"crashes": 3}, "WorkerCrashedError"),
    ],
)
def test_a_resume_that_cannot_be_is_refused(wire, models, resume, name):
    params = {"modelId": models["dense"], "request": {"prompt": "a", **FIXED}, "resume": resume}
    assert wire.error("completionStreamInit", params)["name"] == name


def test_a_pull_can_gather_chunks_but_never_delays_the_first(spawn, faults, open_wire):
    faults(seconds_per_step=0.05)
    client = spawn()
    wire, model = open_wire(client.endpoint), client.status().models[0].model_id
    params = {"modelId": model, "request": {"prompt": "a", **ENDLESS}}
    wire.call("completionStreamInit", params, uuid="a")
    pull = {"streamId": "a", "gatherSeconds": 1}
    first = len(wire.call("nextChunk", pull | {"after": 0})["chunks"])
    assert first < 5 < len(wire.call("nextChunk", pull | {"after": first})["chunks"]) < 32
