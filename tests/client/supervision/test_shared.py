import os
import signal
import subprocess
import sys
import threading

import msgspec
import psutil
import pytest
import zmq

import stoker
from stoker.config.paths import default_endpoint
from tests.cli_kit import output
from tests.kit import chat, eventually, fold, is_gone, refusal, say, take

LONG = {"seed": 3, "max_tokens": 600, "ignore_eos": True}
APP = """
import sys, stoker
with stoker.shared(idle_seconds=60) as client:
    client.reload(sys.argv[1])
    print(client.status().pid)
"""


@pytest.fixture
def share(cleanup):
    return lambda **keywords: cleanup.enter_context(stoker.shared(**{"idle_seconds": 1} | keywords))


def test_apps_that_race_share_one_worker_that_outlives_them(share, models):
    command = [sys.executable, "-c", APP, models["dense"]]
    apps = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(10)]
    [pid] = {int(app.communicate()[0]) for app in apps}
    with share() as client:
        status = client.status()
    assert (status.pid, status.counters.loads) == (pid, 1)
    psutil.Process(pid).parent().terminate()
    eventually(lambda: is_gone(pid))


def test_it_heals_after_a_kill_and_goes_when_it_is_idle(share, models):
    client = share()
    expected = fold(chat(client, model=models["dense"], **LONG))
    stream = chat(client, model=models["dense"], **LONG)
    chunks = take(stream, 5)
    os.kill(psutil.Process(client.status().pid).ppid(), signal.SIGKILL)  # It leaves its socket.
    assert fold([*chunks, *stream]) == expected
    worker = psutil.Process(client.status().pid)
    daemon = worker.ppid()
    assert "already running" in refusal("serve")
    client.close()
    eventually(lambda: is_gone(worker.pid) and is_gone(daemon))
    assert share().status().pid != worker.pid


def test_a_socket_that_is_deleted_comes_back(share, home):
    pid = share().status().pid
    (home / "run" / "worker.sock").unlink()
    assert share().status().pid == pid


@pytest.mark.parametrize("named", ["", "ipc://~/named.sock"])
def test_it_uses_a_worker_that_is_running(share, command, connect, monkeypatch, home, named):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("STOKER_ENDPOINT", named)
    worker = command("worker")
    assert connect().status().pid == share().status().pid == worker.pid
    assert (home / "named.sock").exists() == bool(named)


def test_it_says_why_it_cannot_start(share, home):
    (home / "shared.toml").write_text('plugins = ["absent"]')
    with pytest.raises(stoker.WorkerUnavailableError, match="No module named 'absent'"):
        share().status()


def test_another_version_of_the_protocol_is_named(connect, home):
    (home / "run").mkdir()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as future:
        future.linger, done = 0, threading.Event()
        future.bind(default_endpoint(home))

        def answer():
            while not done.is_set():
                if future.poll(20):
                    peer, frame = future.recv_multipart()
                    uuid = msgspec.msgpack.decode(frame)["uuid"]
                    reply = {"kind": "heartbeat", "uuid": uuid, "content": {"protocol": 2}}
                    future.send_multipart([peer, msgspec.msgpack.encode(reply)])

        (thread := threading.Thread(target=answer)).start()
        try:
            with pytest.raises(stoker.WorkerUnavailableError, match=r"version 2 .* version 1"):
                connect().status()
        finally:
            done.set()
            thread.join()


def states(home):
    return sorted(home.rglob("*.state"))


def remember(client, model, word):
    """Answer a prompt that is long enough to be written to disk."""
    return fold(chat(client, say(word * 50), model=model, max_tokens=2, seed=1))


def test_without_the_disk_cache_nothing_is_written_though_a_worker_with_it_runs(
    share, models, home
):
    usual = share().status().pid
    client = share(disk_cache=False)
    remember(client, models["dense"], "secret")
    pid = client.status().pid
    assert usual != pid == share(disk_cache=False).status().pid
    psutil.Process(pid).parent().terminate()  # A worker finishes its writes as it stops.
    eventually(lambda: is_gone(pid))
    assert states(home) == []
    remember(share(), models["dense"], "public")
    eventually(lambda: states(home))


def test_no_disk_cache_cannot_be_promised_for_a_named_worker(share, monkeypatch, home):
    monkeypatch.setenv("STOKER_ENDPOINT", f"ipc://{home}/named.sock")
    with pytest.raises(stoker.ConfigError, match="STOKER_ENDPOINT"):
        share(disk_cache=False)


def test_the_cache_can_be_cleared_beside_a_running_worker(share, models, home):
    assert output("cache", "clear").startswith("Deleted 0 files")
    client = share()
    expected = remember(client, models["dense"], "secret")
    [state] = eventually(lambda: states(home))
    (home / "cache" / "left.1.partial").write_text("half")
    (home / "cache" / "notes.txt").write_text("mine")
    assert output("cache", "clear").startswith("Deleted 2 files")
    assert [each.name for each in (home / "cache").iterdir()] == ["notes.txt"]
    client.unload()  # The prefix leaves memory, so the worker looks for its file.
    assert remember(client, models["dense"], "secret") == expected
    remember(client, models["dense"], "another")
    eventually(lambda: {*states(home)} - {state})
