"""Stoker on a real Ray Serve cluster."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil
import pytest

import stoker
from tests import FAULTS
from tests.http_kit import events
from tests.kit import HELLO, eventually, is_idle, say
from tests.ray_kit import cluster, replica_states

pytestmark = [pytest.mark.ray, pytest.mark.timeout(300)]

FIXED = {"seed": 1, "max_tokens": 60, "ignore_eos": True, "stream": True}
QUICK = {"upscale_delay_s": 0, "downscale_delay_s": 3, "metrics_interval_s": 0.5}
SCALING = QUICK | {
    "look_back_period_s": 1,
    "min_replicas": 1,
    "max_replicas": 2,
    "target_ongoing_requests": 2,
}


@pytest.fixture(scope="module")
def ingress(models):
    config = {
        "models": [{"model_id": name, "model": models[name]} for name in ("dense", "embedder")]
    }
    path = [str(FAULTS), *filter(None, [os.getenv("PYTHONPATH")])]
    slow = {"PYTHONPATH": os.pathsep.join(path), "SECONDS_PER_STEP": "0.01"}
    scaling = {"name": "Replica", "autoscaling_config": SCALING}
    arguments = {"config": config | {"drain_seconds": 1, "limits": {"max_queue": 40}}, "streams": 8}
    with cluster(arguments, [scaling], **slow) as ingress:
        ingress.home = Path(os.environ["STOKER_HOME"])
        yield ingress


def text_of(lines):
    return "".join(each["choices"][0]["delta"]["content"] for each in lines)


@contextmanager
def steady_load(ingress, clients):
    """Repeat one request from `clients[0]` threads, and check that every answer is the same."""
    expected, done = text_of(events(ingress.chat(**FIXED))), []

    def keep_asking(client):
        while not done and client < clients[0]:
            assert text_of(events(ingress.chat(**FIXED))) == expected

    with ThreadPoolExecutor(clients[0]) as pool:
        asking = pool.map(keep_asking, range(clients[0]))
        try:
            yield
        finally:
            done.append(True)
        list(asking)


@contextmanager
def worker_clients(ingress):
    """Yield a client of each replica's worker."""
    with ExitStack() as stack:
        folders = [
            each
            for each in ingress.home.glob("run/*/worker.json")
            if psutil.pid_exists(int(each.parent.name.split("-")[1]))
        ]
        yield [stack.enter_context(stoker.connect(f"file://{each}")) for each in folders]


def test_the_ingress_has_the_gateways_routes(ingress):
    assert [each.id for each in ingress.sdk().models.list()] == ["dense", "embedder"]
    assert (
        ingress.chat(max_tokens=2).status
        == ingress.fetch("/v1/embeddings", {"input": "a"}).status
        == 200
    )
    assert (ingress.chat(model="absent").status, ingress.chat(messages=say("a" * 9000)).status) == (
        404,
        400,
    )
    assert ingress.metrics()["stoker_requests_total", "anonymous", "ok"] == 2
    assert ("stoker_worker_up",) not in ingress.metrics()


def test_a_disconnect_cancels_the_request(ingress):
    body = {"messages": say("Hi"), "n": 8, **FIXED, "max_tokens": 8000}
    with worker_clients(ingress) as [worker]:
        with closing(ingress.open("/v1/chat/completions", body)):
            eventually(lambda: worker.status().streams)
        eventually(lambda: is_idle(worker))


def test_a_reader_that_stops_pauses_its_stream(ingress):
    body = {
        "messages": HELLO,
        **FIXED,
        "max_tokens": 8000,
        "n": 32,
        "logprobs": True,
        "top_logprobs": 20,
    }
    with (
        worker_clients(ingress) as [worker],
        closing(ingress.direct.open("/v1/chat/completions", body)),
    ):
        eventually(lambda: is_paused(worker), 60)


def is_paused(worker):
    before = worker.status().counters.completion_tokens
    time.sleep(1)
    status = worker.status()
    return status.queue.paused == 32 and status.counters.completion_tokens == before


def test_it_scales_to_two_and_back_and_a_stream_outlives_its_replica(ingress):
    long, clients = FIXED | {"max_tokens": 500}, [12]
    expected = text_of(events(ingress.chat(**long)))
    with steady_load(ingress, clients):
        eventually(lambda: replica_states() == {"RUNNING": 2}, 120)
        with worker_clients(ingress) as both:
            # The steady_load is one conversation, which overflows its replica.
            eventually(lambda: sum(each.status().counters.requests > 0 for each in both) == 2)
            clients[0] = 4
            eventually(lambda: sum(each.status().streams for each in both) <= 4)
            for topic in range(8):
                chat = say(f"{topic}" * 99)
                for turn in range(3):
                    usage = json.loads(ingress.chat(messages=chat, max_tokens=1).text)["usage"]
                    assert (usage["prompt_tokens_details"]["cached_tokens"] > 99) == (turn > 0)
                    chat += [{"role": "assistant", "content": "Yes"}, *say("More")]
            with closing(
                ingress.open("/v1/chat/completions", {"messages": HELLO, **long})
            ) as connection:
                response = connection.getresponse()
                first = response.readline()
                busiest = max((each.status() for each in both), key=lambda status: status.streams)
                psutil.Process(busiest.pid).parent().kill()
                response.text = (first + response.read()).decode()
        assert text_of(events(response)) == expected
        assert ingress.metrics()["stoker_worker_restarts_total",] == 1
        eventually(lambda: replica_states() == {"RUNNING": 2}, 120)
        clients[0] = 1
        eventually(lambda: replica_states() == {"RUNNING": 1}, 120)


def test_a_flood_gets_a_429(ingress):
    body = {"messages": HELLO, **FIXED, "max_tokens": 8000}
    with ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(closing(ingress.open("/v1/chat/completions", body)))
        eventually(lambda: ingress.metrics()["stoker_open_requests",] == 40)
        refused = ingress.chat()
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    eventually(lambda: ingress.metrics()["stoker_open_requests",] == 0)
