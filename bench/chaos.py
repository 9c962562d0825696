"""The long chaos run: 200 worker kills, then 10,000 requests on one worker to check for leaks."""

import tempfile
import time
from pathlib import Path

import psutil

import stoker
from tests import chaos, tiny_models

KILLS, REQUESTS, SAMPLES = 200, 10_000, 5


def footprint(pid: int | None) -> str:
    process = psutil.Process(pid)
    memory = process.memory_info().rss / 2**20
    return f"{memory:.1f} MiB, {process.num_fds()} descriptors, {process.num_threads()} threads"


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        stoker.spawn(home=folder, config=chaos.CONFIG) as client,
    ):
        kinds = tiny_models.KINDS.values()
        models = [tiny_models.write(Path(folder) / f"{kind}.gguf", kind) for kind in kinds]
        run, began = chaos.Chaos(client, models, seed=2), time.monotonic()
        for kills, requests in [(KILLS, 0)] * SAMPLES + [(0, REQUESTS)] * SAMPLES:
            run.run(kills // SAMPLES, requests // SAMPLES)
            print(
                f"{run.faults['kill']} kills, {run.outcomes.total()} requests."
                f" App: {footprint(None)}. Worker: {footprint(client.status().pid)}."
            )
    print(f"{time.monotonic() - began:.0f} s. {dict(run.faults)} {dict(run.outcomes)}")


if __name__ == "__main__":
    main()
