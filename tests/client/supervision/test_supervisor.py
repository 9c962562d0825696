"""The supervisor of a private worker: restarts, hang detection and cleanup."""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import stoker
from stoker.config.file import SupervisorConfig
from stoker.supervision.supervisor import Backoff
from tests.kit import chat, eventually, fold, is_gone, say, take

SHORT_HANG_TIMEOUT = {"supervisor": {"hang_seconds": 2, "immediate_restarts": 100}}
LONG = {"seed": 3, "max_tokens": 900, "ignore_eos": True}
APP = """
import stoker, sys
client = stoker.spawn(config={"supervisor": {"hang_seconds": 2}})
client.reload(sys.argv[1])
stream = client.completions.create(prompt="a", ignore_eos=True, stream=True)
next(stream)
for _ in sys.stdin:
    print(client.status().pid, flush=True)
"""


@pytest.fixture
def app(models, cleanup):
    process = subprocess.Popen(
        [sys.executable, "-c", APP, models["dense"]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    cleanup.enter_context(process)
    cleanup.callback(process.kill)
    return process


def worker_of(app):
    print(file=app.stdin, flush=True)
    return int(app.stdout.readline())


def test_five_restarts_in_a_minute_are_immediate_and_the_rest_back_off():
    backoff = Backoff(SupervisorConfig())
    delays = [backoff.next_delay(now) for now in (*range(12), 100)]
    assert delays == [0, 0, 0, 0, 0, 0.5, 1, 2, 4, 8, 10, 10, 0]


def test_the_supervisor_gives_up_with_the_last_log_lines(spawn, faults):
    faults(crash_at_start=1)
    client = spawn(None)
    for _ in range(2):
        with pytest.raises(stoker.WorkerUnavailableError, match=r"code 127\.\nlibcuda\.so"):
            client.status()


def test_a_frozen_worker_is_replaced(spawn):
    client = spawn(config=SHORT_HANG_TIMEOUT)
    stream, pid = chat(client, **LONG), client.status().pid
    chunks = take(stream, 5)
    os.kill(pid, signal.SIGSTOP)
    assert fold([*chunks, *stream]) == fold(chat(client, **LONG))
    assert is_gone(pid)


def test_a_decode_loop_that_has_stopped_is_replaced(spawn, faults):
    client = spawn(config=SHORT_HANG_TIMEOUT)
    pid = client.status().pid
    hanging = client.completions.create(prompt="\x02", stream=True)
    eventually(lambda: is_gone(pid))
    hanging.close()
    assert fold(chat(client, **LONG)).usage[1] == 900


@pytest.mark.skipif(sys.platform != "linux", reason="Only there are the threads' states read")
def test_an_overdue_step_is_a_hang_early_only_if_nothing_runs(spawn, faults, home):
    client = spawn(config={"supervisor": {"hang_seconds": 10}}, log_file=home / "log")
    pid = client.status().pid
    client.completions.create(prompt="\x04", max_tokens=1)  # This step computes for 4 s.
    assert client.status().pid == pid
    with client.completions.create(prompt="\x02", stream=True):
        eventually(lambda: is_gone(pid))
    eventually(lambda: re.search(r"no progress for \d s", (home / "log").read_text()))


def test_a_request_that_hangs_the_worker_fails(spawn, faults):
    client = spawn(config=SHORT_HANG_TIMEOUT)
    with pytest.raises(stoker.WorkerCrashedError):
        client.completions.create(prompt="\x02")


def test_a_stalled_worker_is_not_ready(spawn, faults):
    client = spawn(config={"supervisor": {"hang_seconds": 100}})
    assert (before := client.status()).ready
    with client.completions.create(prompt="\x02", stream=True):
        eventually(lambda: not client.status().ready)
    assert client.status().pid == before.pid


def test_waiting_for_the_compute_lock_is_not_a_hang(spawn, faults, models):
    """The embedding holds the lock for longer than `hang_seconds`, as a large batch does."""
    faults(seconds_per_embedding=4)
    client = spawn(config=SHORT_HANG_TIMEOUT)
    pid = client.status().pid
    with ThreadPoolExecutor() as pool:
        embedding = pool.submit(client.embeddings.create, model=models["embedder"], input="a")
        while not embedding.done():
            assert fold(chat(client, max_tokens=5, ignore_eos=True)).usage[1] == 5
        assert embedding.result().data
    assert client.status().pid == pid


def test_a_long_load_and_a_long_prefill_are_not_hangs(spawn, faults, models):
    faults(seconds_per_token=0.003)
    client = spawn(None, SHORT_HANG_TIMEOUT)
    pid = client.status().pid
    answer = fold(chat(client, say("a" * 1000), model=models["slow"], max_tokens=1))
    assert (answer.usage[1], client.status().pid) == (1, pid)


def test_a_long_step_keeps_reporting_progress(spawn, faults):
    faults(seconds_per_token=0.025)
    completed = []
    prompt = {"prompt": [65] * 66, "max_tokens": 1}
    spawn().completions.create(**prompt, on_progress=lambda each: completed.append(each.completed))
    assert (completed[:2], completed[-1]) == ([0, 0], 66)


def test_a_system_suspend_is_not_a_hang(app):
    pid = worker_of(app)
    for each in (app.pid, pid):
        os.kill(each, signal.SIGSTOP)
    time.sleep(3)  # Stay suspended for longer than `hang_seconds`.
    for each in (app.pid, pid):
        os.kill(each, signal.SIGCONT)
    assert [worker_of(app) for _ in range(100)] == [pid] * 100


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("how", ["killed", "exits"])
def test_an_app_leaves_no_worker_behind(app, how, frozen):
    pid = worker_of(app)
    if frozen:
        os.kill(pid, signal.SIGSTOP)
    app.kill() if how == "killed" else app.stdin.close()
    assert app.wait(20) == (-signal.SIGKILL if how == "killed" else 0)
    eventually(lambda: is_gone(pid))


def test_an_app_with_no_worker_exits():
    code = "import stoker; stream = stoker.connect().completions.create(prompt='a', stream=True)"
    assert subprocess.run([sys.executable, "-c", code], timeout=20).returncode == 0
