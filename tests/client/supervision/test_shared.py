"""`stoker.shared()`: its daemon, its idle exit and its disk cache."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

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


def test_the_shared_worker_restarts_after_a_kill_and_exits_when_idle(share, models):
    client = share()
    expected = fold(chat(client, model=models["dense"], **LONG))
    stream = chat(client, model=models["dense"], **LONG)
    chunks = take(stream, 5)
    os.kill(psutil.Process(client.status().pid).ppid(), signal.SIGKILL)  # A stale socket remains.
    assert fold([*chunks, *stream]) == expected
    worker = psutil.Process(client.status().pid)
    daemon = worker.ppid()
    assert "already running" in refusal("serve")
    client.close()
    eventually(lambda: is_gone(worker.pid) and is_gone(daemon))
    assert share().status().pid != worker.pid


def test_a_deleted_socket_is_recreated(share, home):
    pid = share().status().pid
    (home / "run" / "worker.sock").unlink()
    assert share().status().pid == pid


@pytest.mark.parametrize("named", ["", "ipc://~/named.sock"])
def test_shared_uses_a_worker_that_is_already_running(
    share, command, connect, monkeypatch, home, named
):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("STOKER_ENDPOINT", named)
    worker = command("worker")
    assert connect().status().pid == share().status().pid == worker.pid
    assert (home / "named.sock").exists() == bool(named)


def test_shared_reports_why_its_worker_cannot_start(share, home):
    (home / "shared.toml").write_text('plugins = ["absent"]')
    with pytest.raises(stoker.WorkerUnavailableError, match="No module named 'absent'"):
        share().status()


def test_a_protocol_version_mismatch_is_reported(connect, home):
    (home / "run").mkdir()
    context = zmq.Context()
    newer_worker = context.socket(zmq.ROUTER)
    newer_worker.linger = 0
    newer_worker.bind(default_endpoint(home))

    def answer():
        with newer_worker, suppress(zmq.ContextTerminated):
            while True:
                peer, frame = newer_worker.recv_multipart()
                uuid = msgspec.msgpack.decode(frame)["uuid"]
                reply = {"kind": "heartbeat", "uuid": uuid, "content": {"protocol": 2}}
                newer_worker.send_multipart([peer, msgspec.msgpack.encode(reply)])

    (thread := threading.Thread(target=answer)).start()
    try:
        with pytest.raises(stoker.WorkerUnavailableError, match=r"version 2 .* version 1"):
            connect().status()
    finally:
        context.term()
        thread.join()


def state_files(home):
    return sorted(home.rglob("*.state"))


def answer_long_prompt(client, model, word):
    """Answer a prompt that is long enough to be written to disk."""
    return fold(chat(client, say(word * 50), model=model, max_tokens=2, seed=1))


def test_disk_cache_false_writes_nothing_even_if_the_usual_worker_is_running(share, models, home):
    usual = share().status().pid
    client = share(disk_cache=False)
    answer_long_prompt(client, models["dense"], "secret")
    pid = client.status().pid
    assert usual != pid == share(disk_cache=False).status().pid
    psutil.Process(pid).parent().terminate()  # A worker finishes its writes as it stops.
    eventually(lambda: is_gone(pid))
    assert state_files(home) == []
    answer_long_prompt(share(), models["dense"], "public")
    eventually(lambda: state_files(home))


def test_disk_cache_false_is_refused_when_stoker_endpoint_is_set(share, monkeypatch, home):
    monkeypatch.setenv("STOKER_ENDPOINT", f"ipc://{home}/named.sock")
    with pytest.raises(stoker.ConfigError, match="STOKER_ENDPOINT"):
        share(disk_cache=False)


def test_the_cache_can_be_cleared_beside_a_running_worker(share, models, home):
    assert output("cache", "clear").startswith("Deleted 0 files")
    client = share()
    expected = answer_long_prompt(client, models["dense"], "secret")
    [state] = eventually(lambda: state_files(home))
    (home / "cache" / "left.1.partial").write_text("half")
    (home / "cache" / "notes.txt").write_text("mine")
    assert output("cache", "clear").startswith("Deleted 2 files")
    assert [each.name for each in (home / "cache").iterdir()] == ["notes.txt"]
    client.unload()  # The prefix leaves memory, so the worker looks for its file.
    assert answer_long_prompt(client, models["dense"], "secret") == expected
    answer_long_prompt(client, models["dense"], "another")
    eventually(lambda: {*state_files(home)} - {state})
