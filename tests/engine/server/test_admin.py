"""The requests that only a local client may make: listRequests, cancelRequest and evictModel."""

import json
import threading

import pytest

import stoker
from stoker.config import keys
from tests.cli_kit import cli, document
from tests.kit import ENDLESS, chat, eventually, fold, is_idle, loaded, say, take

STORY = {"request": {"prompt": "a", **ENDLESS}}


@pytest.fixture
def owner(open_wire, endpoint):
    return open_wire(endpoint)


def listed(owner, uuid):
    return [each for each in owner.call("listRequests") if each["id"] == uuid]


def test_the_owner_sees_a_request_without_its_text_and_cancels_it(client, owner, models):
    stream = chat(client, say("my secret"), **ENDLESS)
    chunks = take(stream, 3)
    [seen] = listed(owner, stream.id)
    assert (seen["kind"], seen["modelId"]) == ("chatCompletionStreamInit", models["dense"])
    assert seen["tokens"] >= 3
    assert seen["ageSeconds"] > 0
    assert "secret" not in json.dumps(seen)
    assert owner.call("cancelRequest", {"requestId": stream.id[:10]})["id"] == stream.id
    assert fold([*chunks, *stream]).finishes == {0: "abort"}
    assert not listed(owner, stream.id)
    assert owner.error("cancelRequest", {"requestId": stream.id})["name"] == "StreamNotFoundError"


def test_a_client_that_missed_the_ending_cannot_resume(owner, models):
    story = STORY | {"modelId": models["dense"]}
    accepted = owner.call("completionStreamInit", story, uuid="runaway")
    owner.call("cancelRequest", {"requestId": "runaway"})
    owner.call("closeStream", {"streamId": "runaway"})  # As its expiry would.
    resume = accepted | {"after": 2, "choices": [{"tokens": [97, 98]}]}
    owner.call("completionStreamInit", story | {"resume": resume}, uuid="runaway")
    [last] = owner.pull_all("runaway", after=2)
    assert (last["choices"][0]["finish_reason"], last["usage"]["completion_tokens"]) == ("abort", 2)


def test_requests_with_the_same_uuid_are_told_apart(owner, models):
    story = STORY | {"modelId": models["dense"]}
    for name, uuid in [("ada", "twin"), ("bob", "twin"), ("bob", "twin2")]:
        owner.call("completionStreamInit", story, uuid=uuid, clientId=name)
    refused = owner.error("cancelRequest", {"requestId": "twin"})
    first, _ = refused["details"]["matches"]
    owner.call("cancelRequest", {"requestId": first})
    eventually(lambda: len(listed(owner, "twin")) == 1)
    assert owner.call("cancelRequest", {"requestId": "twin"})["id"] == "twin"
    assert owner.call("cancelRequest", {"requestId": "twin2"})["id"] == "twin2"


def test_other_work_is_listed_and_ends_with_aborted_error(spawn, open_wire, tmp_path):
    (plugin := tmp_path / "stuck.py").write_text(
        "import anyio\n"
        "async def wait(_): await anyio.sleep_forever()\n"
        "def register(plugins): plugins.add_handler('wait', wait)\n"
    )
    client = spawn(None, plugins=[plugin])
    owner = open_wire(client.endpoint)

    def cancel():
        [request] = eventually(lambda: owner.call("listRequests"))
        assert request["kind"] == "customRequest"
        owner.call("cancelRequest", {"requestId": request["id"]})

    (canceller := threading.Thread(target=cancel)).start()
    with pytest.raises(stoker.AbortedError):
        client.custom_request("wait")
    canceller.join()


def test_eviction_frees_a_held_and_pinned_model_once_no_request_uses_it(spawn, open_wire, models):
    client = spawn(None, config={"models": [{"model_id": "tiny", "model": models["dense"]}]})
    owner = open_wire(client.endpoint)
    client.reload("tiny")
    take(stream := chat(client, **ENDLESS), 1)
    assert owner.call("evictModel", {"modelId": "tiny"}) == 1
    fold(chat(client, max_tokens=1))
    assert loaded(client) == ["tiny"]
    stream.close()
    eventually(lambda: is_idle(client) and not loaded(client))
    assert owner.error("evictModel", {"modelId": "tiny"})["name"] == "ModelNotFoundError"

    client.reload("tiny")
    assert owner.call("evictModel", {"modelId": models["dense"]}) == 0
    assert loaded(client) == []


def test_a_remote_client_is_refused(command, open_wire, models, port, home, monkeypatch):
    worker, ada = (keys.generate(home / name) for name in ("worker", "ada"))
    endpoint = f"tcp://127.0.0.1:{port}"
    command("worker", models["dense"], "--bind", endpoint, "--key", worker[1], "--allow", ada[0])
    wire = open_wire(
        endpoint,
        curve_serverkey=keys.read_public(worker[0]).encode(),
        curve_publickey=keys.read_public(ada[0]).encode(),
        curve_secretkey=keys.read_secret(ada[1]).encode(),
    )
    content = {"requestId": "a", "modelId": models["dense"]}
    for kind in ("listRequests", "cancelRequest", "evictModel"):
        assert wire.error(kind, content)["name"] == "AccessDeniedError"

    for name, value in {"ENDPOINT": endpoint, "KEY": ada[1], "SERVER_KEY": worker[0]}.items():
        monkeypatch.setenv(f"STOKER_{name}", str(value))
    assert document("ps")["requests"] is None
    assert cli("cancel", "a").code == 5
