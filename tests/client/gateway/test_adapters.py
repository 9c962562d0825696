"""An API that is unlike OpenAI's needs only an adapter to be served beside it."""

import json

import anyio
import pytest
from starlette.testclient import TestClient

from stoker.config.file import ApiKey, Config
from stoker.core.connection import Connection
from stoker.gateway import handler
from stoker.gateway.access import ApiKeys
from stoker.gateway.adapter import Adapter, Api
from stoker.gateway.app import APIS, build_app
from stoker.gateway.worker_upstream import WorkerUpstream
from stoker_protocol.codec import validate
from stoker_protocol.errors import AbortedError
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.requests import ChatCompletionRequest
from stoker_protocol.settings import Address
from tests.kit import HELLO, chat, fold

FIXED = {"seed": 1, "max_tokens": 20, "ignore_eos": True}
KEY = {"x-key": "secret"}


class LinesAdapter(Adapter):
    """Streams numbered lines of JSON, with no keep-alive."""

    stream_type = "application/x-ndjson"
    count = 0

    def parse(self, data, limits):
        return validate({"messages": HELLO, **FIXED, **json.loads(data)}, ChatCompletionRequest)

    def response(self, result):
        return {"model": self.model, "text": result.choices[0].message.content}

    def events(self, chunk):
        self.count += 1
        line = {"number": self.count, "text": chunk.choices[0].delta.content}
        return json.dumps(line).encode() + b"\n"

    def keep_alive(self):
        return b""

    def error_event(self, error):
        return json.dumps({"problem": error.status}).encode() + b"\n"


LINES_API = Api(
    prefix="/lines/",
    adapters={"/lines/chat": LinesAdapter},
    error_body=lambda error: {"problem": error.status},
    read_keys=lambda headers: headers.getlist("x-key"),
)


@pytest.fixture
def http(endpoint, models):
    connection = Connection([Address(endpoint)], 30)
    upstream = WorkerUpstream(connection, [CatalogueEntry("tiny", models["dense"])])
    keys, apis = ApiKeys([ApiKey("ada", "secret")]), [*APIS, lambda _: LINES_API]
    app = build_app(upstream, Config(), keys, exposed=False, api_builders=apis)
    with TestClient(app, "http://localhost") as client:
        yield client
    connection.shut_down(AbortedError("The test has ended"))


def test_its_responses_and_streams_have_its_format_and_are_counted(http, client):
    expected = fold(chat(client, **FIXED)).texts[0]
    whole = http.post("/lines/chat", json={}, headers=KEY)
    assert whole.json() == {"model": "tiny", "text": expected}
    stream = http.post("/lines/chat", json={"stream": True}, headers=KEY)
    lines = [*map(json.loads, stream.content.splitlines())]
    assert stream.headers["content-type"] == "application/x-ndjson"
    assert [line["number"] for line in lines] == [*range(1, 21)]
    assert "".join(line["text"] for line in lines) == expected
    metrics = http.get("/metrics", headers={"authorization": "Bearer secret"}).text
    assert 'stoker_completion_tokens_total{client="ada",model="tiny"} 40' in metrics


def test_every_error_under_its_prefix_has_its_format(http):
    for status, path, body, headers in (
        (400, "/lines/chat", {"top_p": 9}, KEY),
        (401, "/lines/chat", {}, {"authorization": "Bearer secret"}),
        (403, "/lines/chat", {}, KEY | {"origin": "https://other.test"}),
        (404, "/lines/chat", {"model": "absent"}, KEY),
        (404, "/lines/absent", {}, KEY),
    ):
        response = http.post(path, json=body, headers=headers)
        assert (response.status_code, response.json()) == (status, {"problem": status})
    assert http.get("/v1/models", headers=KEY).json()["error"]["code"] == "invalid_api_key"


def test_no_keep_alive_follows_the_last_events_to_a_slow_reader(http, monkeypatch):
    monkeypatch.setattr(handler, "_KEEP_ALIVE_SECONDS", 0.001)
    monkeypatch.setattr(LinesAdapter, "keep_alive", lambda _: b"\n")
    app, messages = http.app.middleware_stack, []

    async def slowly_read_app(scope, receive, send):
        async def send_slowly(message):
            messages.append(message)
            if message.get("more_body") is False:
                await anyio.sleep(0.1)
            await send(message)

        await app(scope, receive, send_slowly)

    http.app.middleware_stack = slowly_read_app
    http.post("/lines/chat", json={"stream": True}, headers=KEY)
    assert messages[-1]["more_body"] is False
