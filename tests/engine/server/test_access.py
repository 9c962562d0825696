import os
import signal
import stat
import subprocess
from pathlib import Path

import pytest

import stoker
from stoker.config import keys
from tests.kit import chat, fold, refusal, say, take

FIXED = {"seed": 1, "max_tokens": 900, "ignore_eos": True}


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_the_default_endpoint_is_for_this_user_and_one_worker(command, connect, home):
    command("worker")
    pid = (client := connect()).status().pid
    socket = Path(client.endpoint.removeprefix("ipc://"))
    assert (socket.parent, mode(socket.parent), mode(socket)) == (home / "run", 0o700, 0o600)
    assert "already running" in refusal("worker")
    assert connect().status().pid == pid


def test_a_very_long_home_works_and_is_private_too(spawn, connect, tmp_path):
    client = spawn(home=tmp_path / ("é" * 100))
    address = Path(client.endpoint.removeprefix("file://"))
    assert mode(address) == 0o600
    stream = chat(client, **FIXED)
    chunks = take(stream, 1)
    os.kill(client.status().pid, signal.SIGKILL)
    assert fold([*chunks, *stream]) == fold(chat(client, **FIXED))
    with pytest.raises((stoker.AccessDeniedError, stoker.WorkerUnavailableError), match="key"):
        connect(address.read_text().split('"')[3]).status(timeout=1)


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "[::]"])
def test_binding_beyond_loopback_needs_keys(host, port):
    assert "--insecure" in refusal("worker", "--bind", f"tcp://{host}:{port}")


def test_only_allowed_keys_get_in_and_only_to_the_catalogue(command, connect, models, port, home):
    for name in ("worker", "clients/ada", "clients/bob", "stranger"):
        assert command("keygen", home / name).wait() == 0
    assert mode(home / "worker.key_secret") == 0o600
    assert "exists already" in refusal("keygen", home / "worker")
    endpoint = f"tcp://127.0.0.1:{port}"
    access = ["--key", home / "worker.key_secret", "--allow", home / "clients"]
    worker = command("worker", models["dense"], "--bind", endpoint, *access, stderr=subprocess.PIPE)

    def connect_as(name, server="worker"):
        return connect(endpoint, key=home / f"{name}.key_secret", server_key=home / f"{server}.key")

    ada = connect_as("clients/ada")
    assert fold(chat(ada, **FIXED)).usage[1] == 900
    ada.set_app_config({"model_list": [{"model_id": "mine", "model": models["hybrid"]}]})
    for model in (models["hybrid"], "mine", "acme/tiny"):
        with pytest.raises(stoker.AccessDeniedError, match="operator"):
            ada.reload(model)
    with pytest.raises(stoker.AccessDeniedError, match="operator"):
        ada.reload(models["dense"], context_window_size=100_000)
    with pytest.raises(stoker.AccessDeniedError, match="does not allow"):
        connect_as("stranger").status()
    for outsider in (connect(endpoint), connect_as("clients/bob", server="stranger")):
        with pytest.raises((stoker.AccessDeniedError, stoker.WorkerUnavailableError), match="key"):
            outsider.status(timeout=1)
    worker.terminate()
    assert (worker.wait(20), worker.stderr.read()) == (0, b"")


def test_a_client_id_is_scoped_to_its_key(command, open_wire, models, port, home):
    files = {name: keys.generate(home / name) for name in ("worker", "ada", "bob")}
    access = ["--key", files["worker"][1], "--allow", files["ada"][0], "--allow", files["bob"][0]]
    command("worker", models["dense"], "--bind", f"tcp://127.0.0.1:{port}", *access)
    ada, bob = (
        open_wire(
            f"tcp://127.0.0.1:{port}",
            curve_serverkey=keys.read_public(files["worker"][0]).encode(),
            curve_publickey=keys.read_public(files[name][0]).encode(),
            curve_secretkey=keys.read_secret(files[name][1]).encode(),
        )
        for name in ("ada", "bob")
    )
    ada.call("completionStreamInit", {"request": {"prompt": "a"}}, uuid="a", clientId="same")
    pull = {"streamId": "a", "after": 0}
    assert bob.error("nextChunk", pull, clientId="same")["name"] == "StreamNotFoundError"
    assert ada.call("nextChunk", pull, clientId="same")["chunks"]


def test_prompts_stay_out_of_the_log(spawn, tmp_path):
    client = spawn(log_file=tmp_path / "log")
    client.set_log_level("TRACE")
    stream = chat(client, say("my secret"), stop="my secret", max_tokens=5)
    fold(stream)
    with pytest.raises(stoker.InvalidRequestError):
        fold(chat(client, say("my secret" * 1000)))
    client.close()
    log = (tmp_path / "log").read_text()
    assert stream.id in log
    assert "secret" not in log


def test_no_client_silences_the_level_that_an_operator_chose(spawn, tmp_path):
    client = spawn(config={"log_level": "INFO"}, log_file=tmp_path / "log")
    client.set_log_level("SILENT")
    fold(stream := chat(client, max_tokens=1))
    client.close()
    assert stream.id in (tmp_path / "log").read_text()
