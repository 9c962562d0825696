"""Every spelling of a model's name is that one model."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import zmq

import stoker
from tests import tiny_models
from tests.engine.models.test_models import hub  # noqa: F401
from tests.engine.server.test_conversation_state import LETTERS
from tests.engine.store.test_importer import write_checkpoint
from tests.kit import STOKER, chat, eventually, fold, kill, loaded

pytestmark = pytest.mark.usefixtures("hub")
LONG = [1] * 200


@pytest.fixture(params=["repository", "file", "checkpoint"])
def spellings(request, tmp_path):
    """Gives the names of one model, for a client."""
    (folder := tmp_path / "real").mkdir()
    (link := tmp_path / "link").symlink_to(folder)

    def repository(client):
        path = client.models.pull("acme/tiny").path
        (tmp_path / "mine.gguf").symlink_to(path)
        spelled = ["acme/tiny", "acme/tiny:Q4_K_M", "hf.co/Acme/Tiny@main:q4_k_m"]
        return [*spelled, path, str(tmp_path / "mine.gguf")]

    def file(_):
        first = tiny_models.write(folder / "split.gguf", split=8)
        (tmp_path / "latest.gguf").symlink_to(first)
        second = first.replace("00001-of", "00002-of")
        return [first, second, str(link / Path(first).name), str(tmp_path / "latest.gguf")]

    def checkpoint(_):
        write_checkpoint(folder)
        return [str(folder), f"{folder}:q8_0", f"{link}/", f"{link}:Q8_0"]

    return {each.__name__: each for each in (repository, file, checkpoint)}[request.param]


def test_every_spelling_has_the_loads_options_and_its_one_copy(spawn, spellings, open_wire):
    client = spawn(None)
    names = spellings(client)
    [stored_id] = {client.models.retrieve(each).id for each in names}
    assert client.reload(names[0], context_window_size=64).stored_id == stored_id
    kill(client)
    for name in names:
        with pytest.raises(stoker.ContextWindowSizeExceededError):
            client.completions.create(prompt=LONG, model=name)
        assert client.models.retrieve(name).loaded.context_size == 64
    wire = open_wire(client.endpoint)
    wire.call("reload", {"modelId": names[-1], "chatOpts": {"context_window_size": 32}})
    for name in names:
        asked = {"modelId": name, "request": {"prompt": LONG}}
        assert wire.error("completionNonStreaming", asked)["details"]["limit"] == 32
    assert [each.stored_id for each in client.status().models] == [stored_id]
    assert client.status().counters.loads == 1
    wire.call("closeClient")
    text = client.completions.create(model=names[1], prompt="a", max_tokens=9).choices[0].text
    assert {client.get_message(each) for each in names} == {text}
    for name in names:
        client.reload(names[0], pinned=True)
        client.unload(name)
        assert loaded(client) == []
    kill(client)
    client.tokenize("a", model=names[0], timeout=30)
    assert client.status().models[0].context_size > 64


def test_the_latest_reload_wins_whatever_its_spelling(spawn):
    client = spawn(None)
    client.reload("acme/tiny", context_window_size=64)
    client.reload("acme/tiny:Q8_0", context_window_size=100)  # Another model.
    client.reload("ACME/tiny:Q4_K_M", context_window_size=32)
    with pytest.raises(stoker.ContextWindowSizeExceededError) as refusal:
        client.completions.create(prompt=LONG, model="acme/tiny")
    assert refusal.value.details["limit"] == 32


def test_a_link_that_moves_takes_its_pin_along(spawn, models, tmp_path):
    client, link = spawn(None), tmp_path / "latest.gguf"
    for kind in ("dense", "hybrid"):
        link.unlink(missing_ok=True)
        link.symlink_to(models[kind])
        client.reload(link, pinned=True)
    assert [each.stored_id for each in client.status().models] == [models["hybrid"]]


def test_the_operators_overrides_hold_for_every_spelling(spawn):
    entry = {"model_id": "it", "model": "acme/tiny", "overrides": {"max_tokens": 2}}
    client = spawn(None, {"models": [entry]})
    eventually(lambda: client.status().ready)
    assert fold(chat(client, model="hf.co/acme/tiny:q4_k_m", ignore_eos=True)).usage[1] == 2


def test_a_remote_clients_name_is_never_tried_as_a_path(command, open_wire, models, port):
    endpoint, path = f"tcp://127.0.0.1:{port}", Path(models["dense"])
    (server, server_secret), (public, secret) = zmq.curve_keypair(), zmq.curve_keypair()
    access = [f"--key={server_secret.decode()}", f"--allow={public.decode()}"]
    command("worker", path, "--bind", endpoint, *access)
    wire = open_wire(
        endpoint, curve_serverkey=server, curve_publickey=public, curve_secretkey=secret
    )
    detour = f"{path.parent}/vision/../{path.name}"
    turn = {"input": "Hi", "streamInterval": 0, "genConfig": LETTERS}
    assert wire.error("generate", turn | {"modelId": detour})["name"] == "AccessDeniedError"
    text = wire.call("generate", turn | {"modelId": str(path)})
    assert [wire.call("getMessage", {"modelId": n}) for n in (str(path), detour)] == [text, ""]


def test_the_commands_agree(spawn):
    client = spawn("hf.co/acme/tiny")

    def run(*arguments):
        variables = os.environ | {"STOKER_ENDPOINT": client.endpoint}
        return subprocess.check_output([*STOKER, *arguments], env=variables, text=True)

    name, *_, state = run("ls").splitlines()[1].split()
    assert (name, state) == ("acme/tiny:Q4_K_M", "loaded")
    assert "\nacme/tiny:Q4_K_M " in run("ps")
    assert json.loads(run("show", "--json", "ACME/tiny@main"))["loaded"]["contextSize"] == 8192


def test_a_renamed_model_is_listed_under_its_new_id(serve, connect, tmp_path):
    served, client = serve().wait_until_ready(), connect()
    config = tmp_path / "stoker.toml"
    config.write_text(config.read_text().replace('"tiny"', '"renamed"'))
    served.process.send_signal(signal.SIGHUP)
    eventually(lambda: loaded(client) == ["renamed"])
    assert client.status().counters.loads == 1
