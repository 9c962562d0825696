"""Downloads through a proxy, and downloads that are cancelled."""

import select
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

import stoker
from tests.engine.models.test_models import hub  # noqa: F401
from tests.kit import STOKER, eventually


class Socks5(socketserver.StreamRequestHandler):
    """Leads to the mock hub, whatever it is asked for, and notes the port that was asked for."""

    rbufsize = 0

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        self.server.ports.append(int.from_bytes(self.rfile.read(10)[-2:]))
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(self.server.hub) as onward, suppress(ConnectionError):
            other = {self.connection: onward, onward: self.connection}
            while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)


@pytest.fixture
def mock(request):
    return request.getfixturevalue("hub")


@pytest.mark.parametrize("bypassed", [False, True])
def test_a_pull_goes_through_a_socks_proxy(mock, cleanup, monkeypatch, bypassed):
    proxy = cleanup.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks5))
    proxy.hub, proxy.ports, proxy.daemon_threads = mock.server_address, [], True
    threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
    cleanup.callback(proxy.shutdown)
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.server_address[1]}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1" if bypassed else "")
    assert b"Stored acme/tiny:Q4_K_M" in subprocess.check_output([*STOKER, "pull", "acme/tiny"])
    assert proxy.ports == ([] if bypassed else [mock.server_port] * mock.connections)


@pytest.mark.parametrize("where", ["headers", "body"])
def test_a_stalled_download_stops_is_listed_and_can_be_removed(mock, spawn, home, tmp_path, where):
    client, mock.stall = spawn(None, log_file=tmp_path / "log"), where
    arrived = len(mock.repos["acme/tiny"]["tiny-Q4_K_M.gguf"]) // 2 if where == "body" else 0
    heard = []
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(client.models.pull, "acme/tiny", on_progress=heard.append)
        assert mock.stalled.wait(20)
        eventually(lambda: heard and heard[-1].completed == arrived)
        client.interrupt_generate()
        assert isinstance(pull.exception(), stoker.AbortedError)
    assert mock.hung_up.wait(20)
    [model] = eventually(lambda: [each for each in client.models.list() if each.size == arrived])
    assert (model.id, model.stored) == ("acme/tiny:Q4_K_M", False)
    assert subprocess.check_output([*STOKER, "ls"]).split()[-1] == b"unfinished"
    client.models.delete(model.id)
    assert (client.models.list(), list(home.rglob("*.partial"))) == ([], [])
    client.close()
    assert "Error" not in (tmp_path / "log").read_text()


def test_a_stalled_download_times_out(mock, spawn):
    client, mock.stall = spawn(None), "body"
    client.models.retrieve("acme/tiny")  # The worker imports the hub's client.
    with pytest.raises(stoker.RequestTimeoutError):
        client.models.pull("acme/tiny", timeout=2)
    assert mock.hung_up.wait(20)


def test_a_flood_of_lookups_takes_few_threads(mock, spawn, open_wire, models):
    client, mock.stall = spawn(None), "listing"
    wire, worker = open_wire(client.endpoint), psutil.Process(client.status().pid)
    before = worker.num_threads()
    for number in range(150):
        wire.send("describeModel", {"modelId": "acme/tiny"})
        wire.send("pullModel", {"modelId": f"acme/tiny:Q{number}"})
    assert (mock.stalled.wait(20), wire.call("status")["pid"]) == (True, worker.pid)
    assert client.models.retrieve(models["dense"]).stored
    assert worker.num_threads() < before + 20
    wire.send("interruptGenerate")
    assert [wire.receive()["kind"] for _ in range(301)].count("throw") == 300
    assert wire.call("listModels") == []
