"""Eviction, pinning and time slices as the clients of a real worker see them."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import stoker
from tests.kit import ENDLESS, chat, eventually, fold, kill, loaded, take


@pytest.fixture
def copies(models, tmp_path):
    return [str(shutil.copy(models["dense"], tmp_path / f"{name}.gguf")) for name in "abc"]


@pytest.fixture
def size(client, models):
    return client.reload(models["dense"]).memory_bytes


def test_the_least_recently_used_model_is_evicted_and_pins_survive_a_restart(spawn, copies, size):
    client, (a, b, c) = spawn(None, {"pool": {"max_bytes": int(2.5 * size)}}), copies
    assert [each.model_id for each in client.reload([a, b])] == [a, b]
    fold(chat(client, model=a, max_tokens=1))
    client.reload(c, pinned=True)
    assert loaded(client) == ["a", "c"]
    for each in (a, b):
        fold(chat(client, model=each, max_tokens=1))
    assert loaded(client) == ["c", "b"]
    client.reload([a], chat_opts=[{"context_window_size": 512}])
    kill(client)
    eventually(lambda: loaded(client) == ["c", "a"])
    assert client.status().models[1].context_size == 512


def test_an_idle_model_expires_unless_it_is_pinned(spawn, copies):
    client = spawn(None, {"pool": {"ttl_seconds": 0.1}})
    client.reload(copies, chat_opts=[{"pinned": True}, {"ttl_seconds": 999}, None])
    eventually(lambda: loaded(client) == ["a", "b"])
    assert fold(chat(client, max_tokens=1)).usage == (24, 1)


def test_a_model_that_cannot_fit_is_refused_with_the_sizes(spawn, copies, size):
    client = spawn(None, {"pool": {"max_bytes": size // 4}})
    assert "lowered" in client.reload(copies[0], pinned=True).warnings[0]
    assert client.status().models[0].memory_bytes <= size // 4
    with pytest.raises(stoker.ModelLoadError, match=r"needs [\d.]+ MiB.*budget.*pinned") as refused:
        client.reload(copies[1])
    assert refused.value.details["limit"] == size // 4
    assert not client.models.retrieve(copies[1]).fits
    client.unload()
    assert client.models.retrieve(copies[1]).fits
    with pytest.raises(stoker.ModelLoadError, match="does not fit"):
        client.reload(copies[1], context_window_size=8192)


def test_a_load_waits_for_a_stream_and_not_for_failed_or_cancelled_requests(spawn, copies, connect):
    client, (a, b, _) = spawn(None, {"pool": {"max_models": 1}}), copies
    other, stages, queued = connect(client.endpoint), [], threading.Event()

    def on_progress(progress):
        stages.append(progress.stage)
        if progress.stage == "queue":
            queued.set()

    stream = chat(client, model=a, on_token=id, **ENDLESS | {"n": 16})
    take(stream, 1)
    with pytest.raises(stoker.ContextWindowSizeExceededError):
        client.completions.create(model=a, prompt="x" * 9000)
    cancelled = chat(other, model=b, on_progress=lambda _: other.interrupt_generate())
    assert fold(cancelled).finishes == {0: "abort"}
    waiting = chat(other, model=b, max_tokens=1, on_progress=on_progress)
    assert queued.wait(20)
    assert take(stream, 500)
    assert (loaded(client), "load" in stages) == (["a"], False)
    stream.close()
    assert fold(waiting).usage == (24, 1)
    assert loaded(client) == ["b"]


def test_clients_that_alternate_between_models_cause_few_loads(spawn, copies, connect):
    owner = spawn(None, {"pool": {"max_models": 1}})

    def send_requests(model):
        client = connect(owner.endpoint)
        return [fold(chat(client, model=model, max_tokens=3)) for _ in range(40)]

    with ThreadPoolExecutor() as pool:
        assert all(pool.map(send_requests, copies[:2]))
    assert owner.status().counters.loads <= 10


def test_a_model_that_is_always_busy_is_drained_for_another(spawn, copies, connect):
    owner, done = spawn(None, {"pool": {"max_models": 1}}), []

    def keep_busy(_):
        while not done:
            fold(chat(owner, model=copies[0], max_tokens=60, ignore_eos=True))

    with ThreadPoolExecutor() as pool:
        busy = pool.map(keep_busy, range(3))
        eventually(lambda: loaded(owner))
        done.append(connect(owner.endpoint).reload(copies[1]))
        list(busy)
    assert done[0].model_id == copies[1]


def test_an_unread_stream_releases_its_model_and_is_replayed_later(spawn, copies):
    client, (a, b, _) = spawn(None, {"pool": {"max_models": 1}}), copies
    keywords = ENDLESS | {"model": a, "seed": 1, "max_tokens": 600}
    expected, stream = fold(chat(client, **keywords)), chat(client, **keywords)
    chunks = take(stream, 1)
    assert fold(chat(client, model=b, max_tokens=1))
    assert fold([*chunks, *stream]) == expected


def test_a_quantised_cache_is_not_shared_and_a_request_keeps_a_pin(spawn, connect, models):
    client = spawn(None, {"pool": {"ttl_seconds": 0}})
    client.reload(models["dense"], kv_cache_type="q8_0", flash_attention=True, pinned=True)
    client.set_app_config({"model_list": [{"model_id": "it", "model": models["vision"]}]})
    client.reload(models["vision"], pinned=True)
    fold(chat(client, model="it", max_tokens=1))
    connect(client.endpoint).reload(models["dense"], ttl_seconds=0.1)
    assert client.status().counters.loads == 3
    eventually(lambda: len(loaded(client)) == 2)
    assert "vision" in loaded(client)
