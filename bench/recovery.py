"""Measures the pause in a stream when its worker is killed or frozen, and what a standby costs."""

import os
import random
import signal
import time

import psutil

import stoker
from bench import kit, scenarios

LONG_CHAT = int(os.environ.get("BENCH_LONG_CHAT", "8000"))
TOKENS = 60
CONFIG = {"log_level": "ERROR", "supervisor": {"immediate_restarts": 1000}}


def wait_for_standby(client: stoker.Client) -> psutil.Process:
    while not (pid := client.status().standby_pid):
        time.sleep(0.1)
    return psutil.Process(pid)


def longest_gap(
    client: stoker.Client, messages: list[dict[str, str]], fault: int, rng: random.Random
) -> float:
    """The fault comes at a random token, because the pause depends on the last checkpoint's age."""
    timeline, pid, fault_at = kit.Timeline(), client.status().pid, rng.randrange(20, 40)
    for _ in client.chat.completions.create(
        messages=messages, max_tokens=TOKENS, ignore_eos=True, stream=True
    ):
        timeline.mark()
        if len(timeline.tokens) == fault_at:
            os.kill(pid, fault)
    if len(timeline.tokens) != TOKENS or client.status().pid == pid:
        raise RuntimeError("The answer did not resume on a new worker")
    return timeline.longest_gap


def measure_pauses(standby: stoker.Client, plain: stoker.Client, rng: random.Random) -> None:
    def pause(messages: list[dict[str, str]], fault: int = signal.SIGKILL) -> float:
        wait_for_standby(standby)
        return longest_gap(standby, messages, fault, rng)

    quick, slow = [], []
    for _ in range(kit.ROUNDS):
        quick.append(pause(kit.question(rng)))
        wait_for_standby(standby)
        slow.append(longest_gap(plain, kit.question(rng), signal.SIGKILL, rng))
    kit.check_target("Pause after a kill, short prompt, s", quick, under=0.2)
    print(f"The same without a standby, s: {kit.summary(slow)}")
    frozen = [pause(kit.question(rng), signal.SIGSTOP) for _ in range(kit.ROUNDS)]
    kit.check_target("Pause after SIGSTOP, s", frozen, under=3)
    chat = scenarios.long_chat(rng, LONG_CHAT)  # Its prefill is slow, so all rounds share it.
    gaps = [pause(chat) for _ in range(kit.ROUNDS)]
    kit.check_target(f"Pause after a kill, {LONG_CHAT:,}-token chat, s", gaps, under=1)


def measure_costs(standby: stoker.Client, plain: stoker.Client, rng: random.Random) -> None:
    def rate(client: stoker.Client) -> float:
        return kit.timed_chat(client, messages=kit.question(rng), max_tokens=128).rate

    memory = wait_for_standby(standby).memory_full_info().uss / 1e6
    kit.check_target("The standby's own memory, MB", [memory], under=100)
    steady, starting = [], []
    for _ in range(kit.ROUNDS):
        process = wait_for_standby(standby)
        baseline = rate(plain)
        steady.append(rate(standby) / baseline)
        children = set(psutil.Process().children())
        process.kill()
        while set(psutil.Process().children()) <= children:  # The next standby has not started.
            time.sleep(0.01)
        starting.append(rate(standby) / baseline)
    kit.check_target("A stream's speed with a standby, to that without", steady, at_least=0.95)
    print(f"The same while a standby starts: {kit.summary(starting)}")


def main() -> None:
    kit.print_heading("Recovery")
    rng = random.Random(0)
    with stoker.spawn(config=CONFIG, standby=True) as standby, stoker.spawn(config=CONFIG) as plain:
        for client in (standby, plain):
            client.reload(kit.MODEL)
        measure_costs(standby, plain, rng)
        measure_pauses(standby, plain, rng)


if __name__ == "__main__":
    main()
