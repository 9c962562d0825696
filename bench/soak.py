"""The kill soak: 2,000 kills of a worker that has a standby, while clients check every answer."""

import os
import random
import signal
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import stoker
from tests import chaos, tiny_models
from tests.kit import eventually

KILLS = int(os.environ.get("BENCH_KILLS", "2000"))
SEED = int(os.environ.get("BENCH_SEED", "0"))
SECONDS = float(os.environ.get("BENCH_SECONDS", "inf"))
CONFIG = {"log_level": "ERROR", "supervisor": {"immediate_restarts": 10**6}}


def kill_next(client: stoker.Client, rng: random.Random) -> bool:
    """Kill a worker that has answers open. Return whether its standby was ready."""
    waits = rng.random() < 0.5  # Otherwise the standby is still starting, or there is none.

    def victim() -> stoker.Status | None:
        status = client.status()
        return status if status.streams and (status.standby_pid or not waits) else None

    status = eventually(victim, seconds=60)
    time.sleep(rng.uniform(0, 0.05))
    os.kill(status.pid, signal.SIGKILL)
    eventually(lambda: client.status().pid != status.pid, seconds=60)
    return bool(status.standby_pid)


def main() -> None:
    with (
        # A busy worker waits five seconds for its standby, which would make this run take hours.
        patch("stoker.supervision.standby._MAX_SECONDS_TO_START", 0),
        tempfile.TemporaryDirectory() as folder,
        stoker.spawn(home=folder, config=CONFIG, standby=True) as client,
    ):
        kinds = tiny_models.KINDS.values()
        models = [tiny_models.write(Path(folder) / f"{kind}.gguf", kind) for kind in kinds]
        run, rng = chaos.Chaos(client, models, SEED, clients=4), random.Random(SEED)
        deadline, take_overs = time.monotonic() + SECONDS, []
        with run.clients() as failed:
            while len(take_overs) < KILLS and time.monotonic() < deadline and not failed.is_set():
                take_overs.append(kill_next(client, rng))
                if len(take_overs) % 100 == 0:
                    print(f"{len(take_overs)} kills, {run.outcomes.total()} requests", flush=True)
    print(
        f"{len(take_overs)} kills, {sum(take_overs)} with a standby ready."
        f" {run.outcomes.total()} requests, all as in a clean run: {dict(run.outcomes)}"
    )


if __name__ == "__main__":
    main()
