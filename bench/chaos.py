"""The long chaos run, in three parts: `python -m bench.chaos [workers] [leaks] [service]`."""

import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

import stoker
from tests import chaos, tiny_models
from tests.service_chaos import ServiceChaos

SEED = int(os.environ.get("BENCH_SEED", "2"))
KILLS = int(os.environ.get("BENCH_KILLS", "200"))
REQUESTS = int(os.environ.get("BENCH_REQUESTS", "10000"))
SECONDS = float(os.environ.get("BENCH_SECONDS", "300"))
SAMPLES = 5


def footprint(pid: int | None) -> str:
    process = psutil.Process(pid)
    memory = process.memory_info().rss / 2**20
    return f"{memory:.1f} MiB, {process.num_fds()} descriptors, {process.num_threads()} threads"


def run_on_private_worker(models: list[str], kills: int, requests: int) -> chaos.Chaos:
    with stoker.spawn(config=chaos.CONFIG) as client:
        run = chaos.Chaos(client, models, SEED)
        for _ in range(SAMPLES):
            run.run(kills // SAMPLES, requests // SAMPLES)
            print(
                f"{run.faults['kill']} kills, {run.outcomes.total()} requests."
                f" App: {footprint(None)}. Worker: {footprint(client.status().pid)}."
            )
    return run


def run_on_service(folder: Path, models: dict[str, str]) -> ServiceChaos:
    deadline = time.monotonic() + SECONDS
    with ServiceChaos(folder, models, SEED) as run:
        run.run(lambda: time.monotonic() > deadline)
    return run


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        os.environ["STOKER_HOME"], folder = name, Path(name)
        os.environ.pop("STOKER_ENDPOINT", None)
        models = {
            kind: tiny_models.write(folder / f"{kind}.gguf", architecture)
            for kind, architecture in tiny_models.KINDS.items()
        }
        parts = {
            "workers": lambda: run_on_private_worker([*models.values()], KILLS, 0),
            "leaks": lambda: run_on_private_worker([*models.values()], 0, REQUESTS),
            "service": lambda: run_on_service(folder, models),
        }
        for part in sys.argv[1:] or parts:
            began, run = time.monotonic(), parts[part]()
            seconds = time.monotonic() - began
            print(f"{part}: {seconds:.0f} s. {dict(run.faults)} {dict(run.outcomes)}")


if __name__ == "__main__":
    main()
