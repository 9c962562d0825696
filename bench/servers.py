"""Starts the servers that are compared, and times streamed OpenAI requests to them."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import psutil

from bench import kit
from bench.llama_server import find_program

# llama-server's defaults, sent to every server so that all do the same work.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
STOKER, DEFAULT = "Stoker", "llama-server"
NP8, NP32, TUNED = "-np 8", "-np 32", "tuned"


class Server:
    """A server process on a free loopback port, with its own temporary `STOKER_HOME`."""

    def __init__(self, name: str, command: list[object]) -> None:
        """`{port}` in the command is replaced by the port."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.name = name
        self.peak_bytes = 0
        self._command = [str(each).replace("{port}", str(self.port)) for each in command]
        self._home = tempfile.TemporaryDirectory(prefix="stoker")
        self.endpoint = f"ipc://{self._home.name}/run/worker.sock"
        self.start()

    def start(self) -> None:
        environment = os.environ | {"STOKER_HOME": self._home.name}
        log = Path(self._home.name) / "log"
        with log.open("w") as output:
            self._process = psutil.Popen(
                self._command, env=environment, stdout=output, stderr=output
            )
        while self._process.poll() is None:
            with suppress(OSError), closing(self._connect()) as connection:
                connection.request("GET", "/health")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.02)
        raise RuntimeError(f"{self.name} did not start:\n{log.read_text()}")

    def measure_peak_bytes(self) -> int:
        """The peak memory of the server and its children. Mapped files count only once."""
        processes = [self._process, *self._process.children(recursive=True)]
        peaks, mapped = zip(*map(_peak_and_mapped_bytes, processes), strict=True)
        return sum(peaks) - sum(mapped) + max(mapped)

    def stop(self) -> None:
        self.peak_bytes = max(self.peak_bytes, self.measure_peak_bytes())
        self._process.terminate()
        try:
            self._process.wait(30)
        except (subprocess.TimeoutExpired, psutil.TimeoutExpired):
            self._process.kill()

    def close(self) -> None:
        self.stop()
        self._home.cleanup()

    def send(self, **body: object) -> http.client.HTTPConnection:
        path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        connection = self._connect()
        text = json.dumps({**SAMPLING, "ignore_eos": True, "stream": True, **body})
        connection.request("POST", path, text, {"content-type": "application/json"})
        return connection

    def ask(
        self, until: Callable[[kit.Timeline], object] | None = None, **body: object
    ) -> kit.Timeline:
        """Send a request and time each token. Disconnect as soon as `until` returns true."""
        timeline = kit.Timeline()
        with closing(self.send(**body)) as connection, connection.getresponse() as response:
            timeline.status = response.status
            if response.status not in (200, 429):
                raise RuntimeError(f"{self.name}: {response.read().decode()}")
            for line in response:
                for choice in json.loads(line[6:])["choices"] if line[:7] == b"data: {" else ():
                    if text := choice.get("text") or choice.get("delta", {}).get("content"):
                        timeline.mark(text)
                    timeline.finished |= bool(choice.get("finish_reason"))
                if until and until(timeline):
                    break
        return timeline

    def _connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=1800)


def start(name: str, *flags: object) -> Server:
    model = kit.model_path()
    if name == STOKER:
        command = [sys.executable, "-m", "stoker", "serve", model, "--http", "127.0.0.1:{port}"]
    else:
        command = [find_program(DEFAULT), "-m", model, "--port", "{port}"]
        command += {
            DEFAULT: [],
            # Each slot gets an eighth of the context, which must hold a long prompt and its answer.
            NP8: ["-np", 8, "-c", 8 * (kit.LONG_PROMPT + 548)],
            NP32: ["-np", 32, "-c", 8192],
            TUNED: ["-np", 8, "-kvu", "-b", 64, "-ub", 64, "--spec-type", "ngram-simple"],
        }[name]
    return Server(name, [*command, *flags])


def _peak_and_mapped_bytes(process: psutil.Process) -> tuple[int, int]:
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return tuple(int(status.split(key)[1].split()[0]) * 1024 for key in ("VmHWM:", "RssFile:"))
    return process.memory_info().rss, 0
