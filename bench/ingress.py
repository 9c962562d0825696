"""What the Ray ingress and Ray's proxy cost: CPU for each token, and memory for each stream.

A tiny model, slowed to a real one's pace, stands in for the GPU.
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

PACED, HELD = 32, 500
_SECONDS = 8
_TITLES = {"Stoker's ingress": "default:Ingress", "Ray's proxy": "ProxyActor"}


def find(title: str) -> psutil.Process:
    family = psutil.Process().children(recursive=True)
    return next(each for each in family if title in " ".join(each.cmdline()))


def read(site: GatewayClient, client: int, counts: list[int], stop: threading.Event) -> None:
    body = {"messages": say(str(client)), "stream": True, "ignore_eos": True}
    with closing(site.open("/v1/chat/completions", body)) as connection:
        connection.sock.settimeout(600)
        for line in connection.getresponse():
            counts[client] += line.startswith(b"data")
            if stop.is_set():
                return


def cpu(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure_rate(site: GatewayClient, parts: dict[str, psutil.Process]) -> None:
    counts, stop, rates = [0] * PACED, threading.Event(), {name: [] for name in parts}
    with ThreadPoolExecutor(PACED) as pool:
        for client in range(PACED):
            pool.submit(read, site, client, counts, stop)
        eventually(lambda: all(counts), 60)
        for _ in range(kit.ROUNDS):
            tokens, used = sum(counts), {name: cpu(each) for name, each in parts.items()}
            time.sleep(_SECONDS)
            tokens = sum(counts) - tokens
            for name, each in parts.items():
                rates[name].append(tokens / (cpu(each) - used[name]))
        stop.set()
    print(f"{PACED} streams of {tokens / PACED / _SECONDS:.0f} tokens/s each")
    for name, each in rates.items():
        print(f"{name}, tokens/s per core: {kit.spread(each)}")


def measure_memory(site: GatewayClient, parts: dict[str, psutil.Process]) -> None:
    before = {name: each.memory_info().rss for name, each in parts.items()}
    body = {"messages": say("a" * 4000), "stream": True, "ignore_eos": True}
    connections = [site.open("/v1/chat/completions", body) for _ in range(HELD)]
    eventually(lambda: site.metrics()["stoker_open_requests",] == HELD, 120)
    time.sleep(_SECONDS)
    for name, each in parts.items():
        print(
            f"{name}, KiB per stream: {(each.memory_info().rss - before[name]) / HELD / 1024:.0f}"
        )
    for each in connections:
        each.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.write(Path(folder, "tiny.gguf"))
        config = {"limits": {"max_streams_per_client": 1024}, "speculation": False}
        arguments = {"model": model, "streams": 1024, "config": config}
        faults = str(Path(tiny_models.__file__).with_name("faults"))
        with cluster(arguments, PYTHONPATH=faults, SECONDS_PER_STEP="0.015") as site:
            parts = {name: find(title) for name, title in _TITLES.items()}
            print("Through Ray's proxy:")
            measure_rate(site, parts)
            print("At the ingress's own port:")
            measure_rate(site.direct, dict([next(iter(parts.items()))]))
            measure_memory(site, parts)


if __name__ == "__main__":
    main()
