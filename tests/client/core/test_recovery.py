"""Recovery from worker crashes, restarts and lost connections, with real workers."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue

import pytest

import stoker
from tests import tiny_models
from tests.kit import ENDLESS, HELLO, chat, eventually, fold, is_gone, is_idle, kill, only, take

# Longer than the worker's and the client's read-ahead together, so that a kill interrupts it.
LONG = {"seed": 3, "max_tokens": 900, "ignore_eos": True, "frequency_penalty": 0.1}
NO_BACKOFF = {"supervisor": {"immediate_restarts": 100}}


def test_a_killed_worker_changes_no_token(spawn, each_model):
    client = spawn(each_model)
    expected = fold(chat(client, n=2, **LONG))
    stream, chunks, workers = chat(client, n=2, **LONG), [], set()
    for count in (1, 700):
        chunks += take(stream, count)
        workers.add(client.status().worker_id)
        kill(client)
    assert fold([*chunks, *stream]) == expected
    assert len(workers | {client.status().worker_id}) == 3


def test_an_unstreamed_call_with_no_seed_resumes_too(spawn):
    client, tokens = spawn(), []

    def on_token(token):
        tokens.append(token)
        if len(tokens) == 10:
            kill(client)

    answer = client.completions.create(
        prompt="a",
        n=3,
        logit_bias=only("abé"),
        logprobs=0,
        on_token=on_token,
        **LONG | {"seed": None},
    )
    assert answer.usage.completion_tokens == len(tokens) == 2700
    for choice in answer.choices:
        data = bytes(token.id for token in tokens if token.index == choice.index)
        assert choice.text == data.removesuffix(b"\xc3").decode(errors="replace")
        assert len(choice.logprobs.tokens) == 900


def test_the_model_options_catalogue_and_log_level_are_restored(spawn, models, tmp_path):
    client, events = spawn(None, log_file=tmp_path / "log"), SimpleQueue()
    client.on_worker_lost(lambda: events.put("lost"))
    client.on_worker_back(lambda: events.put("back"))
    client.on_worker_back(lambda: events.put("unsubscribed"))()
    client.set_app_config({"model_list": [{"model_id": "mine", "model": models["hybrid"]}]})
    client.reload("mine", context_window_size=64, ignore_eos=True)
    client.set_log_level("INFO")
    kill(client)
    assert [events.get(timeout=20) for _ in range(2)] == ["lost", "back"]
    [model] = eventually(lambda: client.status().models)
    assert (model.model_id, model.context_size) == ("mine", 64)
    assert sum(fold(chat(client)).usage) == 64
    eventually(lambda: "INFO Loaded mine" in (tmp_path / "log").read_text())
    assert events.empty()

    client.unload()
    kill(client)
    assert fold(chat(client, model=models["dense"], max_tokens=1)).usage[1] == 1
    assert [each.model_id for each in client.status().models] == [models["dense"]]


def test_a_stream_survives_external_restarts_and_a_drain_does_not_count_as_a_crash(
    command, connect, models, faults, home
):
    (config := home / "stoker.toml").write_text("drain_seconds = 0")
    worker = command("worker", "--config", config)
    client, loading = connect(), threading.Semaphore(0)

    def on_progress(progress):
        if (progress.stage, progress.progress) == ("load", 0):
            loading.release()

    stream = chat(client, model=models["slow"], on_progress=on_progress, **LONG)
    for _ in range(3):
        assert loading.acquire(timeout=20)
        worker.terminate()
        assert worker.wait(10) == 0
        while loading.acquire(blocking=False):
            pass
        worker = command("worker", "--config", config)
    assert fold(stream) == fold(chat(client, model=models["dense"], **LONG))


class TcpProxy:
    """A TCP proxy between a client and its worker, whose connections can be cut."""

    def __init__(self, port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with suppress(OSError), source:
            while data := source.recv(65536):
                target.sendall(data)

    def cut(self):
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._sockets.append(self._listener)
        self.cut()
        self._listener.close()


def test_a_dropped_tcp_connection_attaches_to_the_live_stream(
    command, connect, models, port, cleanup
):
    command("worker", models["dense"], "--bind", f"tcp://127.0.0.1:{port}")
    expected = fold(chat(connect(f"tcp://127.0.0.1:{port}"), **LONG))
    cleanup.callback((proxy := TcpProxy(port)).close)
    client = connect(proxy.endpoint)
    stream, chunks = chat(client, **LONG), []
    for _ in range(5):
        chunks += take(stream, 120)
        proxy.cut()
    assert fold([*chunks, *stream]) == expected
    assert client.status().counters.requests == 2


def test_a_stream_does_not_resume_on_a_model_file_that_has_changed(spawn, tmp_path):
    client = spawn(tiny_models.write(tmp_path / "model.gguf"))
    stream = chat(client, **ENDLESS)
    take(stream, 1)
    os.replace(tiny_models.write(tmp_path / "other.gguf", seed=1), tmp_path / "model.gguf")
    kill(client)
    with pytest.raises(stoker.ModelChangedError):
        list(stream)


def test_with_no_worker_a_call_fails_at_its_timeout(connect):
    for call in (
        lambda: connect(timeout=0.2).status(),
        lambda: connect().chat.completions.create(messages=HELLO, timeout=0.2),
    ):
        with pytest.raises(stoker.WorkerUnavailableError, match=r"worker\.sock for 0\.2 s"):
            call()


def test_a_frozen_worker_is_reported_as_unavailable(command, connect):
    command("worker")
    kill(client := connect(), signal.SIGSTOP)
    with pytest.raises(stoker.WorkerUnavailableError):
        client.status(timeout=1)


@pytest.mark.parametrize("poison", ["\x01", "\x03"], ids=["at once", "in mid-answer"])
def test_a_request_that_kills_the_worker_fails_alone(spawn, connect, faults, models, poison):
    faults(seconds_per_step=0.002)
    client = spawn(config=NO_BACKOFF)
    expected = fold(chat(client, **LONG))
    losses = []
    client.on_worker_lost(lambda: losses.append(1))
    users = [client, connect(client.endpoint), connect(client.endpoint)]
    with ThreadPoolExecutor() as pool:
        other_answers = [pool.submit(fold, chat(u, model=models["dense"], **LONG)) for u in users]
        with pytest.raises(stoker.WorkerCrashedError):
            client.completions.create(prompt=poison, **LONG)
        # Progress resets the crash count, so there can be more than 3.
        assert 3 <= len(losses) <= 10
        assert [each.result() for each in other_answers] == [expected] * 3
    eventually(lambda: is_idle(client))


def test_a_request_whose_drafts_kill_the_worker_finishes_without_them(spawn, faults):
    faults(seconds_per_step=0.01)
    client = spawn(config=NO_BACKOFF)
    losses = []
    client.on_worker_lost(lambda: losses.append(1))
    repetitive = {"prompt": "\x05", "logit_bias": {97: 100}, "max_tokens": 60}
    assert client.completions.create(**repetitive).choices[0].text == "a" * 60
    assert eventually(lambda: losses) == [1]


def test_a_model_that_crashes_the_worker_while_loading_fails_alone(spawn, faults, models):
    faults(seconds_per_step=0.002)
    client = spawn(config=NO_BACKOFF)
    with ThreadPoolExecutor() as pool:
        other_answer = pool.submit(fold, chat(client, **LONG))
        with pytest.raises(stoker.WorkerCrashedError):
            client.reload(models["crashes"])
        with pytest.raises(stoker.WorkerCrashedError):
            fold(chat(client, model=models["crashes"]))
        assert other_answer.result() == fold(chat(client, model=models["dense"], **LONG))


@pytest.mark.parametrize("name", ["path", "catalogue id", "operator's default"])
def test_later_settings_do_not_change_an_open_stream(spawn, models, name):
    client = spawn(None, {"models": [{"model_id": "first", "model": models["dense"]}]})
    entry = {"model_id": "mine", "model": models["dense"], "overrides": {"top_k": 5}}
    client.set_app_config({"model_list": [entry]})
    model = {"path": models["dense"], "catalogue id": "mine"}.get(name)
    expected = fold(chat(client, model=model, **LONG))
    chunks = list(islice(stream := chat(client, model=model, **LONG), 5))
    client.set_app_config({"model_list": []})
    client.reload(models["hybrid" if model is None else "dense"], temperature=0)
    chunks += stream
    assert (fold(chunks), len({chunk.model for chunk in chunks})) == (expected, 1)


def crash(client):
    """End the worker as a fault in llama.cpp would, and wait for the next one."""
    pid = client.status().pid
    os.kill(pid, signal.SIGABRT)
    eventually(lambda: is_gone(pid))
    client.status()


def test_a_request_that_must_run_alone_waits_for_a_load_in_progress(
    spawn, faults, open_wire, models
):
    crash(client := spawn(None))
    wire = open_wire(client.endpoint)
    load = wire.send("reload", {"modelId": models["slow"]})
    eventually(lambda: wire.call("status") and wire.progress)
    params = {"modelId": models["dense"], "request": {"prompt": "a"}, "resume": {"crashes": 2}}
    suspect = wire.send("completionStreamInit", params)
    assert [wire.receive()["uuid"] for _ in range(2)] == [load, suspect]


@pytest.mark.parametrize("crashed", [False, True])
def test_a_requests_crash_count_pauses_others_only_after_a_real_crash(
    spawn, faults, open_wire, models, crashed
):
    faults(seconds_per_token=0.002)
    client = spawn()
    if crashed:
        crash(client)
    fold(chat(client, max_tokens=1))
    request = {"prompt": [65] * 2000, "max_tokens": 1}
    params = {"modelId": models["dense"], "request": request, "resume": {"crashes": 2}}
    open_wire(client.endpoint).call("completionStreamInit", params)
    fold(chat(client, max_tokens=1))
    assert client.status().streams == (0 if crashed else 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("supervised", [True, False], ids=["supervised", "unsupervised"])
def test_a_worker_killed_from_outside_does_not_count_as_a_requests_crash(
    spawn, command, connect, faults, models, number, supervised
):
    config = {"supervisor": {"immediate_restarts": 100, "hang_seconds": 2}}
    worker = None if supervised else command("worker")
    client = spawn(None, config) if supervised else connect()
    loading = threading.Semaphore(0)

    def on_progress(progress):
        if (progress.stage, progress.progress) == ("load", 0):
            loading.release()

    stream = chat(client, model=models["slow"], on_progress=on_progress, **LONG)
    for _ in range(4):
        assert loading.acquire(timeout=20)
        os.kill(pid := client.status().pid, number)
        if worker:
            worker.kill()
        eventually(lambda: is_gone(pid))
        while loading.acquire(blocking=False):
            pass
        worker = worker and command("worker")
    assert fold(stream) == fold(chat(client, model=models["dense"], **LONG))


def test_an_unsupervised_workers_crashes_count_against_the_request(
    command, connect, faults, models
):
    stream = connect().completions.create(model=models["dense"], prompt="\x01", stream=True)
    assert [command("worker").wait(30) for _ in range(3)] == [-signal.SIGABRT] * 3
    command("worker")
    with pytest.raises(stoker.WorkerCrashedError):
        next(stream)
