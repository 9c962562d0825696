"""No HTTP caller can hold up another, with slow input, large input or large answers."""

import http.client
import json
import select
import socket
from contextlib import closing, suppress
from urllib.parse import urlsplit

import anyio
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.gateway.encoding import encode_in_blocks
from stoker.gateway.limits import Quota
from stoker_protocol import completions as c
from stoker_protocol.errors import OverloadedError
from tests.http_kit import GatewayProcess, error_of, events
from tests.kit import HELLO, eventually

KEYS = 'http.keys = [{name = "ada", key = "ada"}, {name = "bob", key = "bob"}]\n'
ADA, BOB = ({"authorization": f"Bearer {name}"} for name in ("ada", "bob"))
HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer ada\r\n"
HALF_SENT = HEAD + b"content-length: 100000\r\n\r\n{"


@pytest.fixture
def start_gateway(cleanup, tmp_path):
    def start(toml, **options):
        (config := tmp_path / "gateway.toml").write_text(KEYS + toml)
        return cleanup.enter_context(
            closing(GatewayProcess("gateway", "--config", config, **options))
        )

    return start


@pytest.fixture
def send(cleanup):
    def start(gateway, data):
        url = urlsplit(gateway.url)
        connection = cleanup.enter_context(socket.create_connection((url.hostname, url.port), 20))
        connection.sendall(data)
        return connection

    return start


def response_on(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())["error"]["code"]


def is_closed(connection):
    with suppress(ConnectionError):
        return not connection.recv(1)
    return True


@pytest.mark.parametrize(
    ("limit", "padding", "admitted"), [("max_queue = 8", 0, 6), ("max_queue_bytes = 8000", 1999, 3)]
)
def test_half_sent_requests_use_only_their_own_keys_share(serve, send, limit, padding, admitted):
    gateway = serve(toml=f"{KEYS}limits.{limit}").wait_until_ready()
    held = []
    for count in range(1, admitted + 1):
        held.append(send(gateway, HALF_SENT + b" " * padding))
        eventually(lambda count=count: gateway.metrics(**BOB)["stoker_open_requests",] == count)
    assert response_on(send(gateway, HALF_SENT)) == (429, "rate_limit_exceeded")
    assert gateway.chat(BOB, max_tokens=1, n=2).status == 200
    held.pop().close()
    eventually(lambda: gateway.chat(ADA, max_tokens=1).status == 200)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 40))))
def test_a_quota_keeps_its_limit_and_every_keys_reserve(requests):
    quota, used = Quota(60, "units", "setting", "abc"), dict.fromkeys("abc", 0)
    for caller, amount in requests:
        with suppress(OverloadedError):
            quota.check(caller, amount)
            quota.add(caller, amount)
            used[caller] += amount
    assert sum(max(each, 10) for each in used.values()) <= 60
    for caller in (each for each in used if used[each] < 10):
        quota.check(caller, 10 - used[caller])


def test_headers_and_bodies_have_a_deadline_that_trickling_does_not_extend(start_gateway, send):
    gateway = start_gateway("http.read_timeout_seconds = 0.5")
    silent, refused = send(gateway, b""), send(gateway, HALF_SENT.replace(b"ada", b"eve"))
    assert response_on(refused) == (401, "invalid_api_key")
    refused.sendall(b" ")
    stalled = [send(gateway, HEAD), send(gateway, HALF_SENT)]
    for start in (HEAD + b"x: ", HALF_SENT):
        stalled.append(trickling := send(gateway, start))
        while not select.select([trickling], [], [], 0.15)[0]:
            trickling.sendall(b" ")
    assert [*map(response_on, stalled)] == [(408, "request_timeout")] * 4
    assert all(map(is_closed, [silent, refused, *stalled]))
    assert gateway.metrics(**BOB)["stoker_requests_total", "ada", "request_timeout"] == 2


def test_a_steady_upload_and_a_long_answer_may_outlast_the_deadline(serve, send, faults):
    faults(seconds_per_step=0.02)
    gateway = serve(toml="http.read_timeout_seconds = 1").wait_until_ready()
    blocks = [b" " * 2**14] * 8 + [b'{"prompt": "a", "max_tokens": 70, "ignore_eos": true}']
    connection = send(gateway, HEAD + b"content-length: %d\r\n\r\n" % sum(map(len, blocks)))
    for block in blocks:
        assert not select.select([connection], [], [], 0.2)[0]
        connection.sendall(block)
    assert connection.recv(12) == b"HTTP/1.1 200"


def test_headers_pipelines_and_quoted_input_are_bounded(start_gateway, send):
    gateway = start_gateway("")
    assert gateway.fetch("/health", cookie="a" * 50_000).status == 200
    assert response_on(send(gateway, HEAD + b"x: " + b"a" * 66_000)) == (431, "headers_too_large")
    pipelined = send(gateway, b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n" * 1000)
    assert is_closed(pipelined)
    refused = gateway.chat(BOB, priority="a" * 2**20)
    assert (refused.status, len(refused.text) < 20_000) == (400, True)
    assert "aaa...aaa" in error_of(refused)["message"]


def test_a_chat_of_too_many_messages_is_refused_without_a_worker(start_gateway):
    body = b'{"messages": [%s]}' % b",".join([b'{"role":"assistant"}'] * 550_000)
    refused = start_gateway("").fetch("/v1/chat/completions", body, **BOB)
    assert (refused.status, error_of(refused)["code"]) == (413, "request_too_large")
    assert "500000 objects, arrays and keys" in error_of(refused)["message"]


def test_idle_connections_cannot_use_up_the_file_descriptors(start_gateway, send):
    resource = pytest.importorskip("resource")
    gateway = start_gateway(
        "", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    )
    idle = []
    for _ in range(150):
        idle.append(send(gateway, HEAD))
        assert gateway.fetch("/health").status == 200
    assert is_closed(idle[0])


def test_a_large_answer_is_encoded_in_small_blocks():
    alternatives = [c.TopLogprob("é", -0.5, [195, 169])] * 20
    logprobs = c.ChatLogprobs([c.TokenLogprob("a", -1.0, [97], alternatives)] * 3000)
    choices = [c.ChatChoice(i, c.ChatMessage("assistant", "a"), "stop", logprobs) for i in (0, 1)]
    answer = c.ChatCompletion("id", 1, "tiny", choices, c.Usage.of(1, 2))
    blocks = anyio.run(encode_in_blocks, answer)
    assert b"".join(blocks) == msgspec.json.encode(answer)
    assert max(map(len, blocks)) < 2**18 < sum(map(len, blocks)) // 10


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_logprobs_over_http_equal_the_native_ones(serve, connect, path):
    gateway, native, chat = serve().wait_until_ready(), connect(), "chat" in path
    ask = {"seed": 1, "max_tokens": 150, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    ask |= {"messages": HELLO} if chat else {"prompt": "a"}

    def alternatives(answers):
        """Each token's 20 logprobs, which differ from run to run in their last digits."""
        for answer in answers:
            logprobs = answer["choices"][0]["logprobs"]
            for each in logprobs["content" if chat else "top_logprobs"]:
                yield from (
                    (top["logprob"] for top in each["top_logprobs"]) if chat else each.values()
                )

    made = (native.chat.completions if chat else native.completions).create(**ask).model_dump()
    expected = pytest.approx([*alternatives([made])], abs=1e-3)
    assert [*alternatives([json.loads(gateway.fetch(path, ask).text)])] == expected
    assert [*alternatives(events(gateway.fetch(path, ask | {"stream": True})))] == expected


def test_the_largest_batch_of_embeddings_over_http_equals_the_native_one(serve, connect):
    gateway, texts = serve(model="embedder").wait_until_ready(), [f"text {i}" for i in range(2048)]
    for encoding in ("float", "base64"):
        ask = {"input": texts, "encoding_format": encoding, "model": "tiny"}
        expected = json.loads(connect().embeddings.create(**ask).model_dump_json())
        assert json.loads(gateway.fetch("/v1/embeddings", ask).text) == expected
