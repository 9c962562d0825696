"""Failover between several workers' endpoints."""

import os
import shutil
import subprocess

import pytest

import stoker
from stoker.config import keys
from tests.kit import STOKER, chat, eventually, fold, take

LONG = {"seed": 3, "max_tokens": 1200, "ignore_eos": True}
CLIENT = """
import subprocess, sys, stoker
from tests.kit import chat, fold, take
from tests.client.core.test_failover import LONG

key, server_key, second_pid, *endpoints = sys.argv[1:]
for each in endpoints:
    stoker.connect(each, key=key, server_key=server_key).status()
client = stoker.connect(endpoints, key=key, server_key=server_key)
expected, stream, workers = fold(chat(client, **LONG)), chat(client, **LONG), []
chunks = take(stream, 5)
for fault in (["ip", "link", "set", "to0", "down"], ["kill", "-9", second_pid]):
    workers.append(client.status().pid)
    subprocess.run(fault, check=True)
    chunks += take(stream, 400)
assert fold([*chunks, *stream]) == expected
print(*workers, client.status().pid)
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts(cleanup):
    """Network namespaces for a client and three workers, linked only from client to worker."""
    names = [f"stoker-{os.getpid()}-{each}" for each in ("client", 0, 1, 2)]
    try:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        for at, name in enumerate(names[1:]):
            ip(*f"-n {names[0]} link add to{at} type veth peer eth0 netns {name}".split())
            for host, link, end in ((names[0], f"to{at}", 1), (name, "eth0", 2)):
                ip("-n", host, "address", "add", f"10.7.{at}.{end}/24", "dev", link)
                ip("-n", host, "link", "set", link, "up")
    except (OSError, subprocess.CalledProcessError) as cause:
        pytest.skip(f"Network namespaces cannot be made here: {cause}")
    return [[shutil.which("ip"), "netns", "exec", name] for name in names]


def test_an_answer_survives_a_network_partition_and_a_kill(hosts, cleanup, models, tmp_path):
    (server, secret), (allowed, key) = (keys.generate(tmp_path / n) for n in ("server", "client"))
    endpoints, pids = [f"tcp://10.7.{at}.2:5555" for at in range(3)], []
    for host, endpoint in zip(hosts[1:], endpoints, strict=True):
        flags = ["--bind", endpoint, "--key", secret, "--allow", allowed]
        worker = cleanup.enter_context(
            subprocess.Popen([*host, *STOKER, "worker", models["dense"], *flags])
        )
        cleanup.callback(worker.kill)
        pids.append(str(worker.pid))
    command = [*hosts[0], STOKER[0], "-c", CLIENT, key, server, pids[1], *endpoints]
    assert subprocess.check_output(command, text=True).split() == pids


def test_failover_skips_an_absent_worker_and_leaves_a_draining_one(command, connect, models, home):
    endpoints = [f"ipc://{home}/{name}" for name in "abc"]
    workers = {each: command("worker", models["dense"], "--bind", each) for each in endpoints[1:]}
    for each in workers:
        connect(each).status()
    client = connect(endpoints)
    expected, stream = fold(chat(client, **LONG)), chat(client, **LONG)
    chunks, pid = take(stream, 5), client.status().pid
    [used] = [each for each in workers.values() if each.pid == pid]
    used.terminate()
    eventually(lambda: client.status().pid != pid)
    # The client has left, so the worker exits before its 10-second drain limit.
    assert used.wait(8) == 0
    assert fold([*chunks, *stream]) == expected


def test_endpoints_are_validated_at_once_and_all_named_when_none_answers(connect, home):
    for endpoints in ([], [f"ipc://{home}/a", "nonsense"]):
        with pytest.raises(stoker.ConfigError):
            connect(endpoints)
    with pytest.raises(stoker.WorkerUnavailableError, match=r"/a or .*/b"):
        connect([f"ipc://{home}/a", f"ipc://{home}/b"], timeout=0.3).status()
