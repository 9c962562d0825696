"""Suspension: the worker frees its device, and every request waits and then goes on."""

import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

import stoker
from stoker.config import keys
from tests.cli_kit import cli, document, output
from tests.kit import (
    HELLO,
    chat,
    eventually,
    fold,
    is_gone,
    kill,
    loaded,
    refusal,
    standby_of,
    take,
)

FIXED = {"seed": 1, "max_tokens": 900, "ignore_eos": True}


class Notices:
    """An `on_progress` callback that collects what a call is told about a suspension."""

    def __init__(self):
        self.seen = []
        self._changed = threading.Condition()

    def __call__(self, progress):
        with self._changed:
            self.seen += [progress] * progress.suspended
            self._changed.notify_all()

    def wait_for(self, count):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.seen) >= count, 30)


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as pool:
        yield pool


def reasons(client):
    return [each.reason for each in client.status().suspensions]


def test_work_in_flight_and_new_work_wait_past_their_timeouts_and_go_on(
    faults, threads, spawn, connect, models
):
    faults(seconds_per_step=0.002, seconds_per_embedding=0.5)
    client, notices = spawn(), [Notices() for _ in range(4)]
    borrower, before = connect(client.endpoint), client.status()
    embed = {"model": models["embedder"], "input": "a"}
    stream = chat(client, **FIXED, timeout=1.5, on_progress=notices[0])
    first = take(stream, 3)
    chat(client, **FIXED, durable="unread").close()
    waiting = [
        threads.submit(list, stream),
        threads.submit(connect(client.endpoint).reload, models["slow"], on_progress=notices[1]),
        threads.submit(client.embeddings.create, **embed, on_progress=notices[2]),
    ]
    with borrower.suspend("a game"):
        assert is_gone(before.pid)
        whole = {"messages": HELLO, "max_tokens": 5, "ignore_eos": True, "timeout": 1.5}
        waiting += [threads.submit(client.chat.completions.create, **whole, on_progress=notices[3])]
        for each in notices:
            each.wait_for(8)  # These take two seconds.
        status = client.status()
        assert (status.models, status.ready, status.counters.loads) == ([], False, 0)
        assert (status.device, reasons(client)) == (before.device, ["a game"])
        assert "suspended" in client.models.retrieve(models["dense"]).load_error
    rest, info, embedding, answer = (each.result() for each in waiting)
    assert (
        fold(first + rest) == fold(client.answers.attach("unread")) == fold(chat(client, **FIXED))
    )
    assert (info.model_id, answer.usage.completion_tokens) == (models["slow"], 5)
    assert embedding.data == client.embeddings.create(**embed).data
    told = {(each.stage, each.text) for call in notices for each in call.seen}
    assert told == {("queue", "The worker is suspended for a game")}
    assert (client.status().pid, client.status().ready) == (status.pid, True)


def test_the_worker_waits_for_every_borrower_and_a_restart_changes_nothing(spawn, connect):
    client = spawn(standby=True)
    standby = standby_of(client)
    first, second = (connect(client.endpoint) for _ in range(2))
    hold = first.suspend("one")
    assert is_gone(standby)  # It had the model loaded too.
    pid = client.status().pid
    second.suspend("two")
    assert client.status().pid == pid
    kill(client)
    eventually(lambda: client.status().pid != pid)
    assert (reasons(client), client.status().counters.loads) == (["one", "two"], 0)
    hold.resume()
    hold.resume()
    assert reasons(client) == ["two"]
    second.close()
    assert fold(chat(client, max_tokens=3, ignore_eos=True)).usage[1] == 3

    # A suspension that someone else has ended does not come back with the next worker.
    with first.suspend("three"):
        first.status()  # Its request to hold the suspension has now arrived, and cannot renew it.
        assert [each.reason for each in client.resume()] == ["three"]
        first.status()
        kill(client)
        assert fold(chat(client, max_tokens=3, ignore_eos=True)).usage[1] == 3
        assert first.status().suspensions == []


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_async_hold_ends_with_its_block_even_if_that_is_cancelled(spawn, backend):
    client = spawn(None)

    async def main():
        with anyio.CancelScope() as scope:
            async with client.aio.suspend("outer"):
                inner = await client.aio.suspend("inner")
                assert reasons(client) == ["outer", "inner"]
                await inner.resume()
                assert reasons(client) == ["outer"]
                scope.cancel()
                await anyio.sleep_forever()
        assert await client.aio.resume() == []

    anyio.run(main, backend=backend)


def test_the_commands_suspend_a_worker_that_has_no_supervisor(command, connect, models, home):
    assert cli("suspend", "--", sys.executable, "-c", "exit(3)").code == 3  # No worker runs yet.
    worker, client = command("worker", models["dense"]), connect()
    eventually(lambda: client.status().ready)
    assert "Suspended" in output("suspend", "--reason", "tea")
    assert (client.status().pid, loaded(client)) == (worker.pid, [])
    assert ["state", "suspended"] in [line.split() for line in output("ps").splitlines()]
    [listed] = document("ps")["suspensions"]
    assert (listed["reason"], listed["held"]) == ("tea", False)

    # The program's own flags are not Stoker's, and its end leaves the other suspension in effect.
    ran = cli("suspend", "--", sys.executable, "-m", "stoker", "ps", "--json")
    assert [each["reason"] for each in json.loads(ran.out)["suspensions"]] == [
        "tea",
        Path(sys.executable).name,
    ]
    assert "not a program" in refusal("suspend", "--", "no-such-program")
    assert "one line" in refusal("suspend", "--reason", "two\nlines")
    assert "0 suspensions match" in refusal("resume", "z")
    assert output("resume", listed["id"][:8]) == "Resumed.\n"
    eventually(lambda: client.status().ready)
    assert (loaded(client), list((home / "run").glob("*.suspended"))) == (["dense"], [])
    assert "not suspended" in output("resume")


def test_a_borrower_that_dies_or_freezes_loses_its_hold(spawn, command, monkeypatch):
    client = spawn(config={"limits": {"lease_seconds": 1}})
    monkeypatch.setenv("STOKER_ENDPOINT", client.endpoint)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    borrower = command("suspend", "--", sys.executable, "-uc", "print(); input()", **pipes)
    borrower.stdout.readline()
    assert len(reasons(client)) == 1
    borrower.send_signal(signal.SIGSTOP)
    eventually(lambda: loaded(client))
    borrower.send_signal(signal.SIGCONT)
    eventually(lambda: reasons(client) and not loaded(client))
    borrower.kill()
    assert fold(chat(client, max_tokens=3, ignore_eos=True)).usage[1] == 3


def test_http_callers_wait_and_are_told_why(serve, connect, threads):
    gateway = serve(toml="[http]\nworker_timeout_seconds = 5").wait_until_ready()
    body = {"messages": HELLO, "max_tokens": 5, "ignore_eos": True}
    with connect().suspend("a game"):
        whole = threads.submit(gateway.chat, **body)
        stream = gateway.open("/v1/chat/completions", body | {"stream": True}).getresponse()
        assert stream.readline() == b": The worker is suspended for a game\n"
        ready = gateway.fetch("/ready")
        assert (ready.status, "is suspended" in ready.text) == (503, True)
        assert json.loads(gateway.fetch("/health").text) == {"status": "alive", "suspended": True}
        assert gateway.metrics()["stoker_worker_suspended",] == 1
    assert stream.read().endswith(b"data: [DONE]\n\n")
    assert json.loads(whole.result().text)["usage"]["completion_tokens"] == 5
    assert gateway.wait_until_ready().metrics()["stoker_worker_suspended",] == 0


def test_a_client_with_another_worker_goes_on_there(spawn, connect, endpoint, models):
    owner = spawn(None)
    client = connect([owner.endpoint, endpoint])
    first = take(stream := chat(client, model=models["dense"], **FIXED), 3)
    with pytest.raises(stoker.InvalidRequestError, match="endpoint alone"):
        client.suspend()
    with owner.suspend():
        expected = fold(chat(connect(endpoint), model=models["dense"], **FIXED))
        assert fold([*first, *stream]) == expected
        late = connect([owner.endpoint, endpoint])
        assert fold(chat(late, model=models["dense"], **FIXED)) == expected


def test_on_a_shared_server_only_an_operator_suspends(command, connect, models, port, home):
    files = {name: keys.generate(home / name) for name in ("worker", "ada", "root")}
    endpoint = f"tcp://127.0.0.1:{port}"
    access = ["--key", files["worker"][1], "--allow", files["ada"][0]]
    server = command("serve", "--bind", endpoint, *access, "--operator", files["root"][0])
    ada, root = (
        connect(endpoint, key=files[name][1], server_key=files["worker"][0])
        for name in ("ada", "root")
    )
    with pytest.raises(stoker.AccessDeniedError, match="--operator"):
        ada.suspend()
    with root.suspend("backup"):
        with pytest.raises(stoker.AccessDeniedError, match="--operator"):
            ada.resume()
        assert reasons(ada) == ["backup"]
        Path(files["root"][0]).unlink()  # A revoked key loses its hold.
        server.send_signal(signal.SIGHUP)
        eventually(lambda: not reasons(ada))


def test_a_suspension_that_cannot_be_recorded_or_read_is_reported(spawn, tmp_path):
    client = spawn(log_file=tmp_path / "log")
    pid, path = client.status().pid, Path(f"{client.endpoint.partition('://')[2]}.suspended")
    path.mkdir()
    with pytest.raises(stoker.InternalError, match=r"Cannot write to .*\.suspended"):
        client.suspend()
    assert (client.status().pid, reasons(client)) == (pid, [])
    path.rmdir()
    path.write_bytes(b'{"version": 1, "suspensions": [{"id\xff')
    kill(client)
    assert fold(chat(client, max_tokens=3, ignore_eos=True)).usage[1] == 3
    eventually(lambda: "cannot be read" in (tmp_path / "log").read_text())
