"""Clients stream, cancel, stall and disconnect while their worker is randomly killed or frozen."""

import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import stoker
from tests.kit import Wire, chat, eventually, fold, is_idle, say, take

CONFIG = {
    "log_level": "SILENT",
    "limits": {"lease_seconds": 2},
    "drain_seconds": 0.2,
    "supervisor": {"immediate_restarts": 10**6, "hang_seconds": 2},
}
ACTIONS = {"stream": 8, "whole": 4, "interrupt": 2, "close": 2, "stall": 2, "vanish": 1, "bad": 1}


class Chaos:
    """Runs random client actions and worker faults, and checks each answer against a clean run."""

    def __init__(self, owner, models, seed, clients=8):
        self.outcomes = Counter()
        self.faults = Counter()
        self._owner, self._seed, self._clients = owner, seed, clients
        self._outcomes_lock = threading.Lock()
        self._cases = [
            {"model": model, "messages": say("x" * 30 * i), "seed": i, "n": n, "max_tokens": length}
            for model in models
            for i, (n, length) in enumerate([(1, 8), (1, 60), (3, 30), (1, 400)])
        ]
        self._expected = [fold(chat(owner, **case, ignore_eos=True)) for case in self._cases]

    def run(self, kills, requests):
        """Run for this many more kills and requests, then wait until the worker is idle."""
        kills, requests = self.faults["kill"] + kills, self.outcomes.total() + requests
        with self.clients() as failed:
            rng = random.Random(self._seed - 1)
            while self.faults["kill"] < kills or self.outcomes.total() < requests:
                if failed.wait(rng.uniform(0, 1.2)):
                    break
                if self.faults["kill"] < kills:
                    self.inject_fault(rng)

    @contextmanager
    def clients(self):
        """Run the clients during the block. The event is set early if one of them fails."""
        done = threading.Event()
        self._seed += 1000
        with ThreadPoolExecutor(self._clients) as pool:
            seeds = range(self._seed, self._seed + self._clients)
            clients = [pool.submit(self._run_client, seed, done) for seed in seeds]
            try:
                yield done
            finally:
                done.set()
                for client in clients:  # A client's failure may be why the block has failed.
                    client.result()
        eventually(lambda: is_idle(self._owner) and self._owner.status().clients == 1)

    def inject_fault(self, rng):
        fault = rng.choices(["kill", "freeze", "drain"], [8, 1, 1])[0]
        signals = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}
        with suppress(ProcessLookupError):
            os.kill(self._owner.status().pid, signals[fault])
            self.faults[fault] += 1

    def _run_client(self, seed, done):
        rng = random.Random(seed)
        try:
            with stoker.connect(self._owner.endpoint) as client:
                while not done.is_set():
                    action = rng.choices(list(ACTIONS), list(ACTIONS.values()))[0]
                    self._perform(client, action, rng.randrange(len(self._cases)), rng, done)
                    with self._outcomes_lock:
                        self.outcomes[action] += 1
        finally:
            done.set()

    def _perform(self, client, action, index, rng, done):
        case, expected = self._cases[index] | {"ignore_eos": True}, self._expected[index]
        if action == "whole":
            answer = client.chat.completions.create(**case)
            assert {each.index: each.message.content for each in answer.choices} == expected.texts
            assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == expected.usage
        elif action == "vanish":
            with closing(Wire(self._owner.endpoint, linger=100)) as wire:
                wire.send("chatCompletionStreamInit", {"request": case})
                wire.socket.poll(100)
        elif action == "bad":
            with suppress(stoker.InvalidRequestError):
                fold(chat(client, **case, logit_bias={9999: 1}))
                raise AssertionError("A bad request was served")
        else:
            stream = chat(client, **case)
            chunks = take(stream, rng.randrange(expected.usage[1]))
            if action == "close":
                return stream.close()
            if action == "interrupt":
                stream.interrupt()
            if action == "stall":
                done.wait(rng.uniform(0, 0.5))
            answer = fold([*chunks, *stream])
            for i, tokens in answer.tokens.items():
                assert tokens == expected.tokens[i][: len(tokens)]
            assert answer == expected or (
                action == "interrupt" and "abort" in answer.finishes.values()
            )
