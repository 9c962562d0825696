"""Embedding models in a real worker: vectors, limits, cancellation and recovery."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

import stoker
from tests import tiny_models
from tests.kit import ENDLESS, chat, eventually, fold, is_idle, kill

TEXTS = ["one", "a second text", "x" * 99 + " " + "y " * 300]
MANY_TEXTS = ["ab " * 250] * 1000


def vectors(client, texts=TEXTS, **keywords):
    return np.array([e.embedding for e in client.embeddings.create(input=texts, **keywords).data])


@pytest.fixture
def embedder(client, models):
    client.reload(models["embedder"])
    return client


def test_batched_single_tokenised_and_encoded_inputs_give_the_same_vectors(embedder, models):
    batch = vectors(embedder)
    assert np.linalg.norm(batch, axis=1) == pytest.approx(1)
    assert batch[0] @ batch[1] < 0.99
    assert np.vstack([vectors(embedder, t) for t in TEXTS]) == pytest.approx(batch, abs=1e-3)
    tokens = [embedder.tokenize(each, model=models["embedder"]) for each in TEXTS]
    assert vectors(embedder, tokens) == pytest.approx(batch)
    short = batch[:, :8] / np.linalg.norm(batch[:, :8], axis=1, keepdims=True)
    assert vectors(embedder, dimensions=8) == pytest.approx(short, abs=1e-6)
    packed = embedder.embeddings.create(input=TEXTS, encoding_format="base64")
    assert np.frombuffer(base64.b64decode(packed.data[1].embedding), "<f4") == pytest.approx(
        batch[1]
    )
    assert packed.usage.prompt_tokens == sum(len(t.replace(" ", "")) + 2 for t in TEXTS)
    assert fold(chat(embedder, max_tokens=1)).usage == (24, 1)  # Chats keep their default model.


def test_pooling_follows_the_model_and_defaults_to_the_mean(client, tmp_path):
    def pooled(pooling):
        return vectors(
            client, model=tiny_models.write_embedder(tmp_path / f"{pooling}.gguf", pooling=pooling)
        )

    assert pooled("none") == pytest.approx(pooled("mean"), abs=1e-5)
    assert pooled("cls") != pytest.approx(pooled("mean"), abs=1e-2)


def test_a_text_that_is_too_long_is_refused_unless_truncate_is_set(embedder):
    texts = ["a", "b " * 600]
    with pytest.raises(stoker.ContextWindowSizeExceededError, match=r"input\[1\]") as refused:
        vectors(embedder, texts)
    assert (refused.value.details["index"], refused.value.details["limit"]) == (1, 512)
    truncated = vectors(embedder, texts[1], truncate=True)
    assert truncated == pytest.approx(vectors(embedder, "b " * 510))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"input": ["a", ""]}, r"input\[1\]` is empty"),
        ({"input": []}, "length"),
        ({"input": [[1], [999]]}, "token id 999.*check_embedding_ctx_length=False"),
        ({"input": ["a", 1]}, "mixes"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": "a", "dimensions": 65}, "have 64"),
    ],
)
def test_bad_input_is_refused(embedder, keywords, cause):
    with pytest.raises(stoker.InvalidRequestError, match=cause):
        embedder.embeddings.create(**keywords)


def test_a_model_serves_only_its_own_type_unless_the_catalogue_overrides_it(client, models):
    with pytest.raises(stoker.InvalidRequestError, match="not an embedding model"):
        vectors(client, model=models["dense"])
    with pytest.raises(stoker.InvalidRequestError, match="cannot generate"):
        fold(chat(client, model=models["embedder"]))
    with pytest.raises(stoker.ModelLoadError, match="512 positions"):
        client.reload(models["embedder"], context_window_size=600)
    entry = {"model_id": "it", "model": models["dense"], "model_type": "embedding"}
    client.set_app_config({"model_list": [entry]})
    assert vectors(client, ["b", "a"], model="it")[1] == pytest.approx(
        vectors(client, "a", model="it")[0], abs=1e-3
    )
    client.unload("it")


def test_an_embedding_model_with_a_dummy_label_is_accepted(embedder, tmp_path):
    path = tiny_models.write_embedder(tmp_path / "model.gguf", labels=["LABEL_0"])
    assert vectors(embedder, model=path) == pytest.approx(vectors(embedder))


def test_a_cancel_stops_the_computation(spawn):
    client = spawn("embedder")
    worker = psutil.Process(client.status().pid)

    def cpu_seconds_for(texts, **keywords):
        before = sum(worker.cpu_times()[:2])
        with suppress(stoker.AbortedError):
            vectors(client, texts, **keywords)
        client.unload()  # The model is evicted only when its computation has ended.
        eventually(lambda: not client.status().models)
        return sum(worker.cpu_times()[:2]) - before

    def stop(progress):
        if progress.stage == "prefill":
            client.interrupt_generate()

    cancelled = cpu_seconds_for(MANY_TEXTS * 2, on_progress=stop)
    assert cancelled < cpu_seconds_for(MANY_TEXTS[:500])


def test_a_large_batch_lets_a_chat_run_and_can_be_stopped(spawn, models):
    client, computing = spawn(), threading.Event()

    def on_progress(progress):
        if progress.stage == "prefill":
            computing.set()

    with ThreadPoolExecutor() as pool:
        batch = pool.submit(
            vectors, client, MANY_TEXTS * 2, model=models["embedder"], on_progress=on_progress
        )
        assert computing.wait(20)
        assert fold(chat(client, **ENDLESS | {"max_tokens": 50})).finishes == {0: "length"}
        client.interrupt_generate()
        with pytest.raises(stoker.AbortedError):
            batch.result()
    client.unload()
    eventually(lambda: is_idle(client) and not client.status().models)


def test_an_embedding_request_survives_a_worker_crash(spawn):
    client, pids = spawn("embedder"), []

    def kill_once(_):
        if not pids:
            pids.append(client.status().pid)
            kill(client)

    assert len(vectors(client, MANY_TEXTS[:200], on_progress=kill_once)) == 200
    assert client.status().pid != pids[0]


def test_the_gateway_serves_embeddings(serve, embedder, models):
    served = serve(models["embedder"])
    # The SDK asks for base64, which its own strict mode refuses.
    answer = served.sdk(_strict_response_validation=False).embeddings.create(
        model=models["embedder"], input=TEXTS
    )
    assert np.array([each.embedding for each in answer.data]) == pytest.approx(vectors(embedder))
    assert served.wait_until_ready().fetch("/v1/embeddings", {"input": "a"}).status == 200
    assert served.fetch("/v1/embeddings", {"input": "a " * 600}).status == 400


def test_any_context_size_can_be_chosen(spawn, models):
    client = spawn(None)
    for size in (1, 100, 511):
        assert client.reload(models["embedder"], context_window_size=size).context_size == size
    assert len(client.embeddings.create(input="a" * 509).data) == 1
