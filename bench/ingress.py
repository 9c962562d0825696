"""Measures the CPU per token and the memory per stream of the Ray ingress and of Ray's proxy.

A tiny model, slowed to a real model's token rate, takes the place of a GPU.
"""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil

from bench import kit
from tests import tiny_models
from tests.http_kit import GatewayClient
from tests.kit import eventually, say
from tests.ray_kit import cluster

RATE_STREAMS, MEMORY_STREAMS = 32, 500
_SECONDS = 8
_PROCESS_TITLES = {"Stoker's ingress": "default:Ingress", "Ray's proxy": "ProxyActor"}


def find_process(title: str) -> psutil.Process:
    descendants = psutil.Process().children(recursive=True)
    return next(each for each in descendants if title in " ".join(each.cmdline()))


def count_events(
    gateway: GatewayClient, client: int, counts: list[int], stop: threading.Event
) -> None:
    body = {"messages": say(str(client)), "stream": True, "ignore_eos": True}
    with closing(gateway.open("/v1/chat/completions", body)) as connection:
        connection.sock.settimeout(600)
        for line in connection.getresponse():
            counts[client] += line.startswith(b"data")
            if stop.is_set():
                return


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure_rate(gateway: GatewayClient, processes: dict[str, psutil.Process]) -> None:
    counts, stop, rates = [0] * RATE_STREAMS, threading.Event(), {name: [] for name in processes}
    with ThreadPoolExecutor(RATE_STREAMS) as pool:
        for client in range(RATE_STREAMS):
            pool.submit(count_events, gateway, client, counts, stop)
        eventually(lambda: all(counts), 60)
        for _ in range(kit.ROUNDS):
            tokens = sum(counts)
            used = {name: cpu_seconds(each) for name, each in processes.items()}
            time.sleep(_SECONDS)
            tokens = sum(counts) - tokens
            for name, each in processes.items():
                rates[name].append(tokens / (cpu_seconds(each) - used[name]))
        stop.set()
    print(f"{RATE_STREAMS} streams of {tokens / RATE_STREAMS / _SECONDS:.0f} tokens/s each")
    for name, each in rates.items():
        print(f"{name}, tokens/s per core: {kit.summary(each)}")


def measure_memory(gateway: GatewayClient, processes: dict[str, psutil.Process]) -> None:
    before = {name: each.memory_info().rss for name, each in processes.items()}
    body = {"messages": say("a" * 4000), "stream": True, "ignore_eos": True}
    connections = [gateway.open("/v1/chat/completions", body) for _ in range(MEMORY_STREAMS)]
    eventually(lambda: gateway.metrics()["stoker_open_requests",] == MEMORY_STREAMS, 120)
    time.sleep(_SECONDS)
    for name, each in processes.items():
        growth = each.memory_info().rss - before[name]
        print(f"{name}, KiB per stream: {growth / MEMORY_STREAMS / 1024:.0f}")
    for each in connections:
        each.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.write(Path(folder, "tiny.gguf"))
        config = {"limits": {"max_streams_per_client": 1024}, "speculation": False}
        arguments = {"model": model, "streams": 1024, "config": config}
        faults = str(Path(tiny_models.__file__).with_name("faults"))
        with cluster(arguments, PYTHONPATH=faults, SECONDS_PER_STEP="0.015") as gateway:
            processes = {name: find_process(title) for name, title in _PROCESS_TITLES.items()}
            print("Through Ray's proxy:")
            measure_rate(gateway, processes)
            print("At the ingress's own port:")
            measure_rate(gateway.direct, dict([next(iter(processes.items()))]))
            measure_memory(gateway, processes)


if __name__ == "__main__":
    main()
