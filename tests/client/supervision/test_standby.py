"""The standby worker: its take-over after a crash, and the hand-over for a reload or an upgrade."""

import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

import stoker
from stoker.config import keys
from tests.http_kit import events
from tests.kit import chat, eventually, fold, is_gone, kill, standby_of, take

LONG = {"seed": 3, "max_tokens": 900, "ignore_eos": True}
PLUGIN = """
import time

def register(registry):
    registry.add_handler("version", lambda seconds: time.sleep(seconds or 0) or {})
"""


def mapped_files(pid):
    return {each.path for each in psutil.Process(pid).memory_maps()}


@contextmanager
def under_load(gateway):
    """Stream answers over HTTP during the block, and check that each is whole."""
    request, done = LONG | {"max_tokens": 200, "stream": True}, []

    def text():
        return "".join(e["choices"][0]["delta"]["content"] for e in events(gateway.chat(**request)))

    expected = text()
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda _: {text() for _ in iter(lambda: bool(done), True)}, range(2))
        try:
            yield
        finally:
            done.append(True)
        assert set().union(*answers) == {expected}


@pytest.mark.skipif(sys.platform != "linux", reason="Only there does a standby load models")
def test_the_standby_follows_the_models_takes_over_and_is_replaced(spawn, models):
    client = spawn(standby=True, config={"supervisor": {"immediate_restarts": 100}})
    expected, standby = fold(chat(client, **LONG)), standby_of(client)
    eventually(lambda: models["dense"] in mapped_files(standby))
    client.reload(models["vision"])  # Its projector's weights are not mapped, so they need a copy.
    client.reload(models["hybrid"])
    eventually(lambda: models["hybrid"] in mapped_files(standby))
    assert models["vision"] not in mapped_files(standby)
    client.unload(models["hybrid"])
    eventually(lambda: models["hybrid"] not in mapped_files(standby))
    client.reload(models["dense"])
    for number in (signal.SIGKILL, signal.SIGSTOP):
        standby = standby_of(client)
        chunks = take(stream := chat(client, **LONG), 5)
        kill(client, number)
        assert fold([*chunks, *stream]) == expected
        assert client.status().pid == standby
    os.kill(killed := standby_of(client), signal.SIGKILL)
    last = eventually(lambda: (pid := client.status().standby_pid) != killed and pid)
    client.close()
    assert is_gone(last)


def test_a_request_that_crashes_each_standby_fails_alone(spawn, faults):
    client = spawn(standby=True)
    expected = fold(chat(client, **LONG))
    standby_of(client)
    chunks = take(stream := chat(client, **LONG), 5)
    with pytest.raises(stoker.WorkerCrashedError):
        client.completions.create(prompt="\x01")
    assert fold([*chunks, *stream]) == expected


def test_the_shared_worker_can_have_a_standby_which_ends_with_it():
    with stoker.shared(standby=True, idle_seconds=1) as client:
        standby = standby_of(client)
    eventually(lambda: is_gone(standby))
    with pytest.raises(stoker.ConfigError, match="`standby` must be True or False"):
        stoker.spawn(standby="no")


@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
def test_the_endpoint_accepts_connections_between_two_workers(command, connect, home, port, scheme):
    path = str(home / "worker.sock")
    endpoint = f"ipc://{path}" if scheme == "ipc" else f"tcp://127.0.0.1:{port}"
    command("serve", "--bind", endpoint)
    standby, active = standby_of(client := connect(endpoint)), client.status().pid
    os.kill(standby, signal.SIGSTOP)
    os.kill(active, signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(active))
    with socket.socket(socket.AF_UNIX if scheme == "ipc" else socket.AF_INET) as raw:
        raw.connect(path if scheme == "ipc" else ("127.0.0.1", port))
        os.kill(standby, signal.SIGCONT)
        assert raw.recv(1) == b"\xff"  # ZeroMQ's greeting.


def test_a_key_that_is_revoked_stays_revoked_after_a_take_over(command, connect, tmp_path, port):
    server, ada, bob = (keys.generate(tmp_path / name) for name in ("server", "ada", "bob"))
    endpoint, config = f"tcp://127.0.0.1:{port}", tmp_path / "stoker.toml"
    head = f'bind = "{endpoint}"\nkey = "{server[1]}"\n'
    config.write_text(f'{head}allow = ["{ada[0]}", "{bob[0]}"]')
    service = command("serve", "--config", config)
    kept, revoked = (connect(endpoint, key=each[1], server_key=server[0]) for each in (ada, bob))
    standby_of(kept)
    config.write_text(f'{head}allow = ["{ada[0]}"]')
    service.send_signal(signal.SIGHUP)
    with pytest.raises(stoker.AccessDeniedError):
        eventually(lambda: not revoked.status())
    kill(kept)
    assert kept.status().pid
    with pytest.raises(stoker.AccessDeniedError):
        revoked.status()


@pytest.mark.parametrize("flag", ["--standby", "--no-standby"])
def test_an_upgrade_and_a_reload_fail_no_request(serve, connect, tmp_path, flag):
    (plugin := tmp_path / "versioned.py").write_text(PLUGIN.format(1))
    gateway, client = serve(flag, toml=f'plugins = ["{plugin}"]').wait_until_ready(), connect()
    config = tmp_path / "stoker.toml"
    text, first = config.read_text(), client.status().pid
    if flag == "--standby":
        standby_of(client)
    with under_load(gateway):
        plugin.write_text(PLUGIN.format(22))
        gateway.process.send_signal(signal.SIGUSR2)
        assert client.custom_request("version", 4) == 1  # The old worker waits for this call.
        upgraded = eventually(lambda: (pid := client.status().pid) != first and pid)
        assert client.custom_request("version") == 22

        gateway.reload(config, f"limits.max_n = 2\n{text}")
        eventually(lambda: (status := client.status()).ready and status.pid != upgraded)
        assert gateway.chat(n=3, max_tokens=1).status == 400

        (broken := tmp_path / "broken.py").write_text("raise ValueError('typo')")
        gateway.reload(config, text.replace(str(plugin), str(broken)))
        gateway.logged("the earlier settings apply again")
        assert client.custom_request("version") == 22
        assert gateway.chat(n=3, max_tokens=1).status == 400
