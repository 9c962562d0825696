"""The journal's identities and limits, and what a full disk, damage or a clock jump does to it."""

import resource
import shutil
import sqlite3
import sys
from contextlib import closing

import psutil
import pytest
import zmq

import stoker
from tests.kit import chat, eventually, fold, kill, take

SHORT = {"ignore_eos": True, "max_tokens": 200, "seed": 1}


def run_sql(home, statement):
    with closing(sqlite3.connect(home / "journal" / "answers.sqlite3")) as database, database:
        database.execute(statement)


def names(client):
    return [each.name for each in client.answers.list()]


def test_each_key_has_its_own_answers(command, connect, spawn, models, port):
    server, *keys = ([each.decode() for each in zmq.curve_keypair()] for _ in range(3))
    endpoint, model = f"tcp://127.0.0.1:{port}", models["dense"]
    allowed = [f"--allow={public}" for public, _ in keys]
    command("serve", model, "--bind", endpoint, f"--key={server[1]}", *allowed)
    ann, bob, ann_again = (
        connect(endpoint, key=keys[i][1], server_key=server[0]) for i in (0, 1, 0)
    )
    chunks = list(chat(ann, model=model, durable="a", max_tokens=5))
    assert names(bob) == names(spawn(None)) == []
    for method in (bob.answers.attach, bob.answers.cancel, bob.answers.delete):
        with pytest.raises(stoker.AnswerNotFoundError):
            method("a")
    list(chat(bob, model=model, durable="a", max_tokens=9))
    assert list(ann_again.answers.attach("a")) == chunks


def test_damage_is_an_error_and_spares_the_other_answers(spawn, home, tmp_path):
    client = spawn(log_file=(log := tmp_path / "log"))
    chunks = {name: list(chat(client, durable=name, **SHORT)) for name in "abcd"}
    key = "(SELECT key FROM answers WHERE name = '{}')".format
    reworded = "CAST(replace(chunks, 'assistant', 'assistent') AS BLOB)"
    run_sql(home, f"UPDATE batches SET chunks = {reworded} WHERE answer = {key('a')}")
    run_sql(home, f"DELETE FROM batches WHERE answer = {key('b')} AND first > 0")
    run_sql(home, "UPDATE answers SET entry = x'00' WHERE name = 'c'")
    assert names(client) == ["a", "b", "d"]
    eventually(lambda: "'c', which is damaged" in log.read_text())
    for name in "abc":
        with pytest.raises(stoker.JournalError, match="damaged"):
            list(client.answers.attach(name))
        client.answers.delete(name)
    assert list(client.answers.attach("d")) == chunks["d"]

    run_sql(home, "PRAGMA user_version = 2")
    kill(client)
    with pytest.raises(stoker.JournalError, match="Upgrade"):
        names(client)
    shutil.rmtree(home / "journal")
    (home / "journal").mkdir()
    (home / "journal" / "answers.sqlite3").write_bytes(b"not a database" * 100)
    with pytest.raises(stoker.JournalError, match="delete its folder"):
        chat(client, durable="e")
    assert fold(chat(client, **SHORT)) == fold(chunks["d"])
    shutil.rmtree(home / "journal")
    assert fold(chat(client, durable="e", **SHORT)) == fold(chunks["d"])


@pytest.mark.skipif(sys.platform != "linux", reason="It limits another process's file size")
def test_an_answer_stops_on_a_full_disk_and_goes_on_when_there_is_room(faults, spawn):
    faults(seconds_per_step=0.005)
    client = spawn(config={"cache": {"disk": False}})
    worker, chunks = psutil.Process(client.status().pid), []
    chunks += take(stream := chat(client, durable="a", **SHORT), 5)
    worker.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    with pytest.raises(stoker.JournalError, match="cannot be used"):
        chunks.extend(stream)
    with pytest.raises(stoker.JournalError):
        chat(client, durable="b")
    expected = fold(chat(client, **SHORT))
    worker.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert fold([*chunks, *client.answers.attach("a", len(chunks))]) == expected
    assert names(client) == ["a"]


def test_the_size_limit_evicts_the_oldest_ended_answers(spawn):
    client = spawn(config={"journal": {"max_bytes": 200_000}})
    for name in "abcdef":
        list(chat(client, durable=name, **SHORT))
    kept = names(client)
    assert 1 < len(kept) < 6
    assert "abcdef".endswith("".join(kept))
    with pytest.raises(stoker.JournalError, match=r"journal\.max_bytes"):
        client.completions.create(prompt="a" * 300_000, durable="large")
    assert names(client) == kept
    with pytest.raises(stoker.JournalError, match=r"journal\.max_bytes"):
        list(chat(client, durable="long", **SHORT | {"max_tokens": 2000}))
    assert client.answers.cancel("long").status == "cancelled"


def test_a_clock_jump_expires_only_answers_that_are_not_running(faults, spawn, tmp_path):
    (plugin := tmp_path / "clock.py").write_text(
        "import time\n"
        "def register(plugins, now=time.time):\n"
        "    plugins.add_handler('jump', lambda by: setattr(time, 'time', lambda: now() + by))\n"
    )
    faults(seconds_per_step=0.005)
    client = spawn(plugins=[plugin])
    list(chat(client, durable="ended", max_tokens=2))
    chunks = take(stream := chat(client, durable="running", **SHORT), 5)
    client.custom_request("jump", -(10**8))
    assert names(client) == ["ended", "running"]
    chunks += take(stream, 30)
    client.custom_request("jump", 8 * 86_400)
    assert names(client) == ["running"]
    with pytest.raises(stoker.AnswerNotFoundError, match="expired"):
        client.answers.attach("ended")
    assert fold([*chunks, *stream]) == fold(chat(client, **SHORT))
