"""Clients stream, cancel, stall and vanish while their worker is killed and frozen at random."""

import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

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
    def __init__(self, owner, models, seed, clients=8):
        self.outcomes = Counter()
        self.faults = Counter()
        self._owner, self._seed, self._clients = owner, seed, clients
        self._counting = threading.Lock()
        self._cases = [
            {"model": model, "messages": say("x" * 30 * i), "seed": i, "n": n, "max_tokens": length}
            for model in models
            for i, (n, length) in enumerate([(1, 8), (1, 60), (3, 30), (1, 400)])
        ]
        self._expected = [fold(chat(owner, **case, ignore_eos=True)) for case in self._cases]

    def run(self, kills, requests):
        """Run until there have been this many more of both, and the worker is idle again."""
        kills, requests = self.faults["kill"] + kills, self.outcomes.total() + requests
        done = threading.Event()
        self._seed += 1000
        with ThreadPoolExecutor(self._clients) as pool:
            users = [pool.submit(self._use, self._seed + i, done) for i in range(self._clients)]
            dice = random.Random(self._seed - 1)
            try:
                while self.faults["kill"] < kills or self.outcomes.total() < requests:
                    if done.wait(dice.uniform(0, 1.2)):
                        break
                    if self.faults["kill"] < kills:
                        self._harm(dice)
            finally:
                done.set()
            for user in users:
                user.result()
        eventually(lambda: is_idle(self._owner) and self._owner.status().clients == 1)

    def _harm(self, dice):
        fault = dice.choices(["kill", "freeze", "drain"], [8, 1, 1])[0]
        number = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}[fault]
        with suppress(ProcessLookupError):
            os.kill(self._owner.status().pid, number)
            self.faults[fault] += 1

    def _use(self, seed, done):
        dice = random.Random(seed)
        try:
            with stoker.connect(self._owner.endpoint) as client:
                while not done.is_set():
                    act = dice.choices(list(ACTIONS), list(ACTIONS.values()))[0]
                    self._act(client, act, dice.randrange(len(self._cases)), dice, done)
                    with self._counting:
                        self.outcomes[act] += 1
        finally:
            done.set()

    def _act(self, client, act, index, dice, done):
        case, expected = self._cases[index] | {"ignore_eos": True}, self._expected[index]
        if act == "whole":
            answer = client.chat.completions.create(**case)
            assert {each.index: each.message.content for each in answer.choices} == expected.texts
            assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == expected.usage
        elif act == "vanish":
            with closing(Wire(self._owner.endpoint, linger=100)) as wire:
                wire.send("chatCompletionStreamInit", {"request": case})
                wire.socket.poll(100)
        elif act == "bad":
            with suppress(stoker.InvalidRequestError):
                fold(chat(client, **case, logit_bias={9999: 1}))
                raise AssertionError("A bad request was served")
        else:
            stream = chat(client, **case)
            chunks = take(stream, dice.randrange(expected.usage[1]))
            if act == "close":
                return stream.close()
            if act == "interrupt":
                stream.interrupt()
            if act == "stall":
                done.wait(dice.uniform(0, 0.5))
            answer = fold([*chunks, *stream])
            for i, tokens in answer.tokens.items():
                assert tokens == expected.tokens[i][: len(tokens)]
            assert answer == expected or (
                act == "interrupt" and "abort" in answer.finishes.values()
            )
