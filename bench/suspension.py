"""Measures how soon a worker in mid-answer frees its memory, and goes on after it has resumed."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

import stoker
from bench import kit, recovery


def wait_for_exit(process: psutil.Process) -> float:
    """The kernel and the GPU driver have freed a process's memory by the time that it is reaped."""
    with suppress(psutil.NoSuchProcess):
        while process.is_running():
            time.sleep(0.002)
    return time.perf_counter()


def measure(client: stoker.Client, messages: list[dict[str, str]]) -> tuple[float, float, float]:
    """Return the seconds until the memory is free, until `suspend` returns, and from resuming."""
    stream = client.chat.completions.create(
        messages=messages, max_tokens=600, ignore_eos=True, stream=True
    )
    timeline, worker = kit.Timeline(), psutil.Process(client.status().pid)
    next(stream)
    with ThreadPoolExecutor() as threads, stream:
        exited, began = threads.submit(wait_for_exit, worker), time.perf_counter()
        with client.suspend():
            returned = time.perf_counter()
            reader = threads.submit(read_until, stream, timeline, returned + 0.5)
            time.sleep(0.5)  # Let the chunks that were sent before the suspension be read.
        reader.result()
    return exited.result() - began, returned - began, timeline.tokens[-1] - returned - 0.5


def read_until(stream: stoker.Stream[object], timeline: kit.Timeline, moment: float) -> None:
    """Read up to the first chunk that arrives after this moment."""
    while not timeline.tokens or timeline.tokens[-1] < moment:
        next(stream)
        timeline.mark()


def main() -> None:
    kit.print_heading("Suspension")
    rng, rounds, kills = random.Random(0), [], []
    config = {"log_level": "ERROR", "supervisor": {"immediate_restarts": 1000}}
    with stoker.spawn(config=config) as client:
        client.reload(kit.MODEL)
        for _ in range(kit.ROUNDS):
            rounds.append(measure(client, kit.question(rng)))
            kills.append(recovery.longest_gap(client, kit.question(rng), signal.SIGKILL, rng))
    freed, returned, resumed = map(list, zip(*rounds, strict=True))
    kit.check_target("Until the worker's memory is free, s", freed, under=1)
    print(f"Until `suspend` returns, s: {kit.summary(returned)}")
    print(f"From `resume` to the next token, s: {kit.summary(resumed)}")
    print(f"That, over the pause after a kill: {kit.summary(kit.ratios(resumed, kills))}")


if __name__ == "__main__":
    main()
