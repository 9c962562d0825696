"""The files that a release stored open whole."""

import json
from contextlib import closing
from unittest.mock import ANY

import pytest
import zmq

import stoker
from tests.compatibility.record import read_model, token_ids
from tests.http_kit import GatewayProcess
from tests.kit import HELLO, eventually


def test_the_store_lists_and_runs_its_models_offline(files, recorded, spawn):
    client = spawn(None, offline=True)
    found = {each.id: read_model(client, each.id) for each in client.models.list()}
    for name, expected in recorded("contents")["models"].items():
        assert found.pop(name) == expected | {"digest": ANY}
    assert not found


def test_a_generation_resumes_under_its_released_digest(files, recorded, spawn, open_wire):
    """Version 0.1.0's digest covered only samples of a model, so the digest itself has changed."""
    wire = open_wire(spawn(None, offline=True).endpoint)
    digests = {name: each["digest"] for name, each in recorded("contents")["models"].items()}
    for name, own in digests.items():
        for digest in set(digests.values()):
            params = {"modelId": name, "request": {"prompt": "a"}, "resume": {"digest": digest}}
            if digest == own:
                assert wire.call("completionStreamInit", params)["modelId"] == name
            else:
                assert wire.error("completionStreamInit", params)["name"] == "ModelChangedError"


def test_the_config_and_its_keys_start_a_server(files, connect):
    with closing(GatewayProcess("serve", "--config", files / "stoker.toml")) as site:
        keys = {"key": files / "keys/client.key_secret", "server_key": files / "keys/worker.key"}
        client = connect(f"ipc://{files}/worker.sock", **keys)
        assert client.chat.completions.create(messages=HELLO).usage.completion_tokens == 3
        assert [each.context_size for each in client.status().models] == [512]
        with pytest.raises(stoker.InvalidRequestError, match="max_n"):
            client.chat.completions.create(messages=HELLO, n=3)
        assert site.fetch("/v1/models").status == 401
        assert site.fetch("/v1/models", Authorization="Bearer example-api-key").status == 200


def test_an_address_file_leads_to_its_worker(files, command, connect, port):
    """The recorded worker is gone with its own key, so a new one takes its place in the file."""
    address = json.loads((path := files / "address.json").read_text())
    client_key = zmq.curve_public(address["secret_key"].encode()).decode()
    public, secret = (key.decode() for key in zmq.curve_keypair())
    endpoint = f"tcp://127.0.0.1:{port}"
    worker = command("worker", "--bind", endpoint, f"--key={secret}", f"--allow={client_key}")
    text = path.read_text().replace(address["endpoint"], endpoint)
    path.write_text(text.replace(address["server_key"], public))
    assert connect(f"file://{path}").status().pid == worker.pid


def test_a_new_address_file_has_what_a_released_client_reads(files, command):
    old = json.loads((files / "address.json").read_text())
    command("worker", "--bind", f"file://{files}/new.json")
    eventually((files / "new.json").exists)
    new = json.loads((files / "new.json").read_text())
    assert new.keys() >= old.keys()
    assert new["version"] == old["version"]


def test_a_conversation_loads_and_saves_unchanged(files, recorded, connect):
    expected = recorded("contents")["conversation"]
    client = connect(f"file://{files}/no-worker.json")
    chat = client.conversation(overflow="slide").load(files / "conversation.json")
    assert chat.messages == expected["messages"]
    assert len(chat.dropped) == expected["dropped"]
    chat.save(files / "again.json")
    old, new = (json.loads((files / f"{n}.json").read_bytes()) for n in ("conversation", "again"))
    assert {key: new[key] for key in old} == old


def test_journaled_answers_are_read_and_continued(files, recorded, spawn):
    if not (answers := recorded("contents").get("answers")):
        pytest.skip("This release had no journal")
    client = spawn(None, offline=True)
    assert {each.name: each.status for each in client.answers.list()} == {n: n for n in answers}
    for name, expected in answers.items():
        tokens = token_ids(client.answers.attach(name))
        assert tokens[: len(expected["tokens"])] == expected["tokens"]
        assert len(tokens) == expected["total"]
