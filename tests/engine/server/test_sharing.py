import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import stoker
from stoker_engine.server.admission import SharedLimit
from stoker_protocol.settings import Limits
from tests.kit import ENDLESS, chat, eventually, fold, is_idle, say, take

LONG = {"seed": 3, "max_tokens": 900, "ignore_eos": True}
APP = """
import stoker, sys
client = stoker.connect(sys.argv[1])
client.set_app_config({"model_list": [{"model_id": "mine", "model": sys.argv[2]}]})
options = dict(model="mine", prompt="a", seed=1, max_tokens=900, ignore_eos=True)
stream = client.completions.create(stream=True, **options)
chunks = [next(stream)]
print(flush=True)
input()
text = "".join(chunk.choices[0].text for chunk in [*chunks, *stream])
assert text == client.completions.create(**options).choices[0].text
"""


def test_a_client_that_pauses_loses_its_lease_and_then_resumes(spawn, models, cleanup):
    client = spawn(config={"limits": {"lease_seconds": 1}})
    arguments = [sys.executable, "-c", APP, client.endpoint, models["dense"]]
    app = cleanup.enter_context(subprocess.Popen(arguments, stdin=-1, stdout=-1))
    cleanup.callback(app.kill)
    app.stdout.readline()
    assert (client.status().clients, client.status().streams) == (2, 1)
    app.send_signal(signal.SIGSTOP)
    eventually(lambda: client.status().clients == 1 and is_idle(client))
    app.send_signal(signal.SIGCONT)
    app.communicate(b"\n", timeout=20)
    assert app.returncode == 0


def test_an_open_request_keeps_a_lease_only_while_its_connection_lives(
    spawn, faults, open_wire, models
):
    faults(seconds_per_step=0.01)
    client = spawn(config={"limits": {"lease_seconds": 1}})
    wire = open_wire(client.endpoint)
    params = {"modelId": models["dense"], "request": {"prompt": "a", **LONG, "max_tokens": 200}}
    assert wire.call("completionNonStreaming", params)["usage"]["completion_tokens"] == 200
    wire.send("completionNonStreaming", params | {"request": {"prompt": "a", **ENDLESS}})
    eventually(lambda: not is_idle(client))
    wire.close()
    eventually(lambda: client.status().clients == 1 and is_idle(client))


def test_readers_that_stop_cost_little_and_hold_up_no_one(spawn):
    client = spawn()
    stalled = [chat(client, **ENDLESS) for _ in range(70)]
    eventually(lambda: client.status().queue.paused == 70)
    assert client.status().counters.completion_tokens < 70 * 300
    assert fold(chat(client, **LONG)).usage[1] == 900
    assert len(take(stalled[0], 1000)) == 1000


def test_no_reply_is_lost_to_a_high_water_mark(open_wire, endpoint, client):
    wire = open_wire(endpoint, rcvhwm=1, rcvbuf=4096, sndhwm=0)
    sent = [wire.send("keepAlive") for _ in range(10_000)]
    assert fold(chat(client, **LONG)).usage[1] == 900
    assert [wire.receive()["uuid"] for _ in sent] == sent


def test_a_full_kv_cache_preempts_and_changes_no_answer(spawn, each_model):
    client = spawn(None)
    client.reload(each_model, context_window_size=256)

    def ask(i):
        return chat(client, say(str(i) * 20), seed=i, ignore_eos=True, on_token=lambda _: None)

    with ThreadPoolExecutor(12) as pool:
        crowded = list(pool.map(fold, [ask(i) for i in range(12)]))
    assert crowded == [fold(ask(i)) for i in range(12)]
    assert {sum(answer.usage) for answer in crowded} == {256}
    # A recurrent model keeps nothing for each token, so its memory never fills.
    assert (client.status().counters.preemptions > 0) == ("recurrent" not in each_model)


def test_each_limit_is_named_in_its_refusal_and_is_released(spawn, connect, models):
    limits = {"max_streams_per_client": 2, "max_queue": 4, "max_frame_bytes": 4096, "max_n": 3}
    client = spawn(config={"limits": limits})
    other = connect(client.endpoint)
    other.reload(models["dense"])
    streams = [chat(client, **ENDLESS) for _ in range(2)]
    take(streams[1], 1)
    for stream, error, name in (
        (chat(client), stoker.OverloadedError, "max_streams_per_client"),
        (chat(other, n=3), stoker.OverloadedError, "max_queue"),
        (chat(other, n=4), stoker.InvalidRequestError, "max_n"),
        (chat(other, say("a" * 5000)), stoker.RequestTooLargeError, "max_frame_bytes"),
    ):
        with pytest.raises(error, match=name):
            list(stream)
    streams[0].close()
    assert fold(chat(client, n=3, max_tokens=1)).usage[1] == 3


@pytest.mark.parametrize("kind", ["completionNonStreaming", "completionStreamInit"])
def test_a_refused_request_is_not_kept(spawn, open_wire, kind):
    client = spawn(None)
    wire, worker = open_wire(client.endpoint), psutil.Process(client.status().pid)
    before = worker.memory_info().rss
    for _ in range(40):
        params = {"modelId": "/missing.gguf", "request": {"prompt": "a" * 10**7}}
        assert wire.error(kind, params)["name"] == "ModelNotFoundError"
    assert worker.memory_info().rss - before < 20 * 10**7


@pytest.mark.parametrize("idle_readers", [1, 16])
def test_unread_streams_leave_room_for_another_client(spawn, open_wire, models, idle_readers):
    client = spawn()
    wire = open_wire(client.endpoint)
    params = {"modelId": models["dense"], "request": {"prompt": "a", "n": 128, **ENDLESS}}
    for i in range(16):
        wire.call("completionStreamInit", params, clientId=str(i % idle_readers))
    assert "max_queue" in wire.error("completionStreamInit", params, clientId="0")["message"]
    assert fold(chat(client, n=2, max_tokens=1)).usage[1] == 2


def test_one_connections_many_clients_leave_room_for_another(spawn, open_wire):
    client = spawn(None, {"limits": {"max_clients": 8}})
    client.status()
    wire = open_wire(client.endpoint)
    kinds = [wire.ask("keepAlive", clientId=str(i))["kind"] for i in range(9)]
    assert kinds == ["heartbeat"] * 7 + ["throw"] * 2
    assert open_wire(client.endpoint).call("status")["clients"] == 9


def test_a_shared_limit_is_never_passed_twice_over():
    limit = SharedLimit(Limits(max_queue=100), "max_queue", "choices")
    limit.acquire("first", 100), limit.acquire("second", 50), limit.acquire("third", 33)
    with pytest.raises(stoker.OverloadedError, match="100 choices"):
        limit.acquire("fourth", 25)


def test_a_large_frame_delays_only_its_own_clients_later_requests(spawn, open_wire):
    wire = open_wire(spawn(None).endpoint, "msgpack")
    messages = [{"role": "user", "content": ""}] * 160_000 + [{"role": "nobody"}]
    large = wire.send("chatCompletionNonStreaming", {"request": {"messages": messages}})
    own, ping = wire.send("status"), wire.send("keepAlive")
    other = wire.send("status", clientId="other")
    assert [wire.receive()["uuid"] for _ in range(4)] == [ping, other, large, own]
