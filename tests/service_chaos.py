"""The chaos run for a whole service: its supervisor, its gateway and its clients are killed too."""

import json
import random
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice

import msgspec
import openai
import psutil

import stoker
from tests.chaos import Chaos
from tests.http_kit import GatewayClient
from tests.kit import STOKER, chat, eventually, fold, is_gone, say

CONFIG = """
log_level = "SILENT"
drain_seconds = 0.2
limits = { lease_seconds = 2 }
supervisor = { immediate_restarts = 1_000_000, hang_seconds = 5 }
"""
# An app that starts a durable answer, or goes on from a chunk, and prints each chunk.
READER = """
import json, sys, msgspec, stoker
endpoint, request, after = json.loads(sys.argv[1])
with stoker.connect(endpoint) as client:
    if after:
        stream = client.answers.attach(request["durable"], after)
    else:
        stream = client.chat.completions.create(stream=True, **request)
    for chunk in stream:
        print(json.dumps(msgspec.to_builtins(chunk)), flush=True)
"""
FAULTS = {"worker": 6, "supervisor": 2, "suspension": 1}
LENGTH = 400


class Unit:
    """A `stoker` command that is started again after each kill, as a service manager would."""

    def __init__(self, *arguments):
        self._command = [*STOKER, *map(str, arguments)]
        self._process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)

    def restart(self):
        self.close()
        self._process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)

    def close(self):
        assert self._process.poll() is None, f"{self._command} ended by itself"
        children = psutil.Process(self._process.pid).children()
        self._process.kill()
        self._process.wait()
        eventually(lambda: all(is_gone(each.pid) for each in children))


class ServiceChaos(ExitStack):
    """`Chaos` against `stoker serve`, plus durable answers whose reader or gateway is killed.

    It uses the STOKER_HOME of the environment.
    """

    def __init__(self, folder, models, seed):
        super().__init__()
        self._seed, self._models = seed, [*models]
        entries = (f'[[models]]\nmodel_id = "{k}"\nmodel = "{v}"\n' for k, v in models.items())
        (config := folder / "stoker.toml").write_text(CONFIG + "".join(entries))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        with ExitStack() as stack:
            self._service = Unit("serve", "--config", config)
            stack.callback(self._service.close)
            self._owner = stack.enter_context(stoker.connect())
            self._chaos = Chaos(self._owner, self._models, seed, clients=2)
            self.push(stack.pop_all())
        self.faults, self.outcomes = self._chaos.faults, self._chaos.outcomes

    def run(self, is_enough):
        """Inject faults until `is_enough()`, and then check that nothing is left over."""
        rng = random.Random(self._seed)
        with self._chaos.clients() as done, ExitStack() as stack:
            self._gateway = Unit("gateway", "--http", self._address)
            stack.callback(self._gateway.close)
            pool = stack.enter_context(ThreadPoolExecutor())
            stack.callback(done.set)
            readers = [
                pool.submit(self._repeat, read, random.Random(rng.random()), done)
                for read in (self._read_in_apps, self._read_over_http)
            ]
            while not is_enough() and not done.wait(rng.uniform(0, 3)):
                self._inject_fault(rng)
                if rng.random() < 0.7:  # Otherwise the next fault may come during the start.
                    self._wait_for_an_answer(done)
        for each in readers:
            each.result()
        assert self._owner.answers.list() == []

    def _wait_for_an_answer(self, done):
        """Without this, faults on a slow machine could come too fast for anything to finish."""
        count = self.outcomes.total()
        eventually(lambda: self.outcomes.total() > count or done.is_set(), seconds=90)

    def _inject_fault(self, rng):
        fault = rng.choices(list(FAULTS), list(FAULTS.values()))[0]
        if fault == "worker":
            return self._chaos.inject_fault(rng)
        if fault == "supervisor":
            self._service.restart()
        else:
            with self._owner.suspend():
                time.sleep(rng.uniform(0, 0.5))
        self.faults[fault] += 1

    def _repeat(self, read, rng, done):
        def cut():
            """How many items to read before the next kill. None reads to the end."""
            return None if done.is_set() else rng.choice([1, 20, 200, None])

        try:
            while not done.is_set():
                read(rng, cut)
        finally:
            done.set()

    def _read_in_apps(self, rng, cut):
        """Read one durable answer through a series of apps, each of which is killed."""
        case = {
            "model": rng.choice(self._models),
            "messages": say("Go on"),
            "n": rng.choice([1, 2]),
        }
        case |= {"seed": _variant(rng, case["model"]), "max_tokens": LENGTH, "ignore_eos": True}
        name, chunks = uuid.uuid4().hex, []
        while not (chunks and chunks[-1].usage):
            job = json.dumps([self._owner.endpoint, case | {"durable": name}, len(chunks)])
            with subprocess.Popen(
                [sys.executable, "-c", READER, job], stdout=subprocess.PIPE
            ) as app:
                lines = [*islice(app.stdout, cut())]
                app.kill()
            assert lines, "The app failed"
            chunks += [msgspec.json.decode(x, type=stoker.ChatCompletionChunk) for x in lines]
            self.faults["client"] += not chunks[-1].usage
        self._owner.answers.delete(name)
        answer, expected = fold(chunks), fold(chat(self._owner, **case))
        assert answer == expected, (case, answer, expected)
        self.outcomes["durable"] += 1

    def _read_over_http(self, rng, cut):
        """Read one background response, and kill the gateway at random events."""
        sdk = GatewayClient(f"http://{self._address}/v1").sdk(timeout=600)
        model = rng.choice(self._models)
        request = {"model": model, "input": f"Story {_variant(rng, model)}"}
        request |= {"temperature": 0, "max_output_tokens": LENGTH}
        expected, events = _once_up(lambda: sdk.responses.create(**request, store=False)), []
        stream = sdk.responses.create(**request, background=True, stream=True)
        while True:
            with stream:
                events += islice(stream, cut())
                if events[-1].type in ("response.completed", "response.incomplete"):
                    break
                assert events[-1].type not in ("response.failed", "error"), events[-1]
                self._gateway.restart()
            self.faults["gateway"] += 1
            place = {"stream": True, "starting_after": events[-1].sequence_number}
            stream = _once_up(partial(sdk.responses.retrieve, events[0].response.id, **place))
        sdk.responses.delete(events[0].response.id)
        numbers = [each.sequence_number for each in events]
        assert numbers == [*range(len(events))]
        text = "".join(each.delta for each in events if each.type == "response.output_text.delta")
        assert text == events[-1].response.output_text == expected.output_text
        self.outcomes["background"] += 1


def _variant(rng, model):
    """A number that varies a request, except on the sliding-window model.

    llama.cpp rounds that model's GELU to float16, so its logits move by about 1e-5 with the batch.
    Among many different answers, one then meets a near tie and differs with no fault of Stoker's.
    """
    number = rng.randrange(100)
    return 0 if model == "sliding" else number


def _once_up(request):
    """Send a request to a gateway that may not be listening yet."""

    def attempt():
        with suppress(openai.APIConnectionError):
            return request()

    return eventually(attempt, seconds=60)
