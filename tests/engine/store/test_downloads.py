"""Downloads that go through a proxy, are retried or are cancelled."""

import select
import socket
import socketserver
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import formatdate

import psutil
import pytest

import stoker
from tests.engine.models.test_models import hub  # noqa: F401
from tests.kit import STOKER, eventually


class Socks5Handler(socketserver.StreamRequestHandler):
    """A SOCKS5 proxy that records the requested port, and always connects to the fake hub."""

    rbufsize = 0

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        self.server.ports.append(int.from_bytes(self.rfile.read(10)[-2:]))
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(self.server.hub) as upstream, suppress(ConnectionError):
            peer_of = {self.connection: upstream, upstream: self.connection}
            while data := (ready := select.select(peer_of, [], [])[0][0]).recv(2**16):
                peer_of[ready].sendall(data)


@pytest.fixture
def fake_hub(request):
    return request.getfixturevalue("hub")


@pytest.mark.parametrize("bypassed", [False, True])
def test_a_pull_goes_through_a_socks_proxy(fake_hub, cleanup, monkeypatch, bypassed):
    proxy = cleanup.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks5Handler))
    proxy.hub, proxy.ports, proxy.daemon_threads = fake_hub.server_address, [], True
    threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
    cleanup.callback(proxy.shutdown)
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.server_address[1]}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1" if bypassed else "")
    assert b"Stored acme/tiny:Q4_K_M" in subprocess.check_output([*STOKER, "pull", "acme/tiny"])
    assert proxy.ports == ([] if bypassed else [fake_hub.server_port] * fake_hub.connections)


@pytest.mark.parametrize("where", ["headers", "body"])
def test_a_stalled_download_stops_is_listed_and_can_be_removed(
    fake_hub, spawn, home, tmp_path, where
):
    client, fake_hub.stall = spawn(None, log_file=tmp_path / "log"), where
    arrived = len(fake_hub.repos["acme/tiny"]["tiny-Q4_K_M.gguf"]) // 2 if where == "body" else 0
    all_arrived = threading.Event()

    def on_progress(progress):
        if progress.completed == arrived:
            all_arrived.set()

    with ThreadPoolExecutor() as pool:
        pull = pool.submit(client.models.pull, "acme/tiny", on_progress=on_progress)
        assert fake_hub.stalled.wait(20)
        assert all_arrived.wait(20)
        client.interrupt_generate()
        assert isinstance(pull.exception(), stoker.AbortedError)
    assert fake_hub.disconnected.wait(20)
    [model] = eventually(lambda: [each for each in client.models.list() if each.size == arrived])
    assert (model.id, model.stored) == ("acme/tiny:Q4_K_M", False)
    assert subprocess.check_output([*STOKER, "ls"]).split()[-1] == b"unfinished"
    client.models.delete(model.id)
    assert (client.models.list(), list(home.rglob("*.partial"))) == ([], [])
    client.close()
    assert "Error" not in (tmp_path / "log").read_text()


NOW = {"Retry-After": "0"}


def test_a_download_continues_after_temporary_errors(fake_hub, spawn):
    fake_hub.drop_after = 200_000
    for errors in fake_hub.errors.values():
        errors += [(429, NOW), (503, NOW), (502, NOW)]
    fake_hub.errors["download"].append((503, {}))
    assert spawn(None).models.pull("acme/tiny").stored
    assert not any(fake_hub.errors.values())


def test_lasting_and_permanent_errors_end_a_download(fake_hub, spawn):
    client = spawn(None)
    for status, attempts in ((503, 6), (403, 1)):
        fake_hub.errors["download"] = [(status, NOW)] * 10
        with pytest.raises(stoker.DownloadError, match=f"HTTP {status}"):
            client.models.pull("acme/tiny")
        assert len(fake_hub.errors["download"]) == 10 - attempts


def test_a_very_long_wait_is_reported_instead(fake_hub, spawn):
    client = spawn(None)
    for headers in (
        {"Retry-After": "3600"},
        {"Retry-After": formatdate(time.time() + 3600, usegmt=True)},
        {"RateLimit": '"resolvers";r=0;t=3600'},
    ):
        fake_hub.errors["download"] = [(429, headers)]
        with pytest.raises(stoker.DownloadError, match="HTTP 429, and asks to try") as refusal:
            client.models.pull("acme/tiny")
        assert refusal.value.details["retry_after"] == pytest.approx(3600, abs=300)


def test_the_wait_that_the_hub_asks_for_is_reported_and_can_be_cancelled(fake_hub, spawn, tmp_path):
    client, waiting = spawn(None, log_file=tmp_path / "log"), threading.Event()
    fake_hub.errors["download"] = [(429, {"Retry-After": "500"})]

    def on_progress(progress):
        if progress.stage == "queue":
            waiting.set()

    with ThreadPoolExecutor() as pool:
        pull = pool.submit(client.models.pull, "acme/tiny", on_progress=on_progress)
        assert waiting.wait(20)
        client.interrupt_generate()
        assert isinstance(pull.exception(), stoker.AbortedError)
    assert fake_hub.downloads == []
    assert client.models.pull("acme/tiny").stored  # The cancelled pull has released its lock.
    client.close()
    assert "HTTP 429. Retrying in 500 s" in (tmp_path / "log").read_text()


def test_a_stalled_download_times_out(fake_hub, spawn):
    client, fake_hub.stall = spawn(None), "body"
    with pytest.raises(stoker.RequestTimeoutError):
        client.models.pull("acme/tiny", timeout=6)  # The child process must start within this.
    assert fake_hub.disconnected.wait(20)


def test_many_concurrent_lookups_use_few_threads(fake_hub, spawn, open_wire, models):
    client, fake_hub.stall = spawn(None), "listing"
    wire, worker = open_wire(client.endpoint), psutil.Process(client.status().pid)
    before = worker.num_threads()
    for number in range(150):
        wire.send("describeModel", {"modelId": "acme/tiny"})
        wire.send("pullModel", {"modelId": f"acme/tiny:Q{number}"})
    assert (fake_hub.stalled.wait(20), wire.call("status")["pid"]) == (True, worker.pid)
    assert client.models.retrieve(models["dense"]).stored
    assert worker.num_threads() < before + 20
    wire.send("interruptGenerate")
    assert [wire.receive()["kind"] for _ in range(301)].count("throw") == 300
    assert wire.call("listModels") == []
