import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

import stoker
from tests import tiny_models
from tests.kit import ENDLESS, chat, eventually, fold, is_idle, kill

TEXTS = ["one", "a second text", "x" * 99 + " " + "y " * 300]
MANY = ["ab " * 250] * 1000


def vectors(client, texts=TEXTS, **keywords):
    return np.array([e.embedding for e in client.embeddings.create(input=texts, **keywords).data])


@pytest.fixture
def embedding(client, models):
    client.reload(models["embedder"])
    return client


def test_a_batch_gives_what_each_text_does_alone_in_every_form(embedding, models):
    batch = vectors(embedding)
    assert np.linalg.norm(batch, axis=1) == pytest.approx(1)
    assert batch[0] @ batch[1] < 0.99
    assert np.vstack([vectors(embedding, t) for t in TEXTS]) == pytest.approx(batch, abs=1e-3)
    tokens = [embedding.tokenize(each, model=models["embedder"]) for each in TEXTS]
    assert vectors(embedding, tokens) == pytest.approx(batch)
    short = batch[:, :8] / np.linalg.norm(batch[:, :8], axis=1, keepdims=True)
    assert vectors(embedding, dimensions=8) == pytest.approx(short, abs=1e-6)
    packed = embedding.embeddings.create(input=TEXTS, encoding_format="base64")
    assert np.frombuffer(base64.b64decode(packed.data[1].embedding), "<f4") == pytest.approx(
        batch[1]
    )
    assert packed.usage.prompt_tokens == sum(len(t.replace(" ", "")) + 2 for t in TEXTS)
    assert fold(chat(embedding, max_tokens=1)).usage == (24, 1)  # Each type has its own default.


def test_the_pooling_is_the_models_own_or_else_the_mean(client, tmp_path):
    def pooled(pooling):
        return vectors(
            client, model=tiny_models.write_embedder(tmp_path / f"{pooling}.gguf", pooling=pooling)
        )

    assert pooled("none") == pytest.approx(pooled("mean"), abs=1e-5)
    assert pooled("cls") != pytest.approx(pooled("mean"), abs=1e-2)


def test_a_text_that_is_too_long_is_named_unless_it_may_be_cut(embedding):
    texts = ["a", "b " * 600]
    with pytest.raises(stoker.ContextWindowSizeExceededError, match=r"input\[1\]") as refused:
        vectors(embedding, texts)
    assert (refused.value.details["index"], refused.value.details["limit"]) == (1, 512)
    cut = vectors(embedding, texts[1], truncate=True)
    assert cut == pytest.approx(vectors(embedding, "b " * 510))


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
def test_bad_input_is_refused(embedding, keywords, cause):
    with pytest.raises(stoker.InvalidRequestError, match=cause):
        embedding.embeddings.create(**keywords)


def test_a_model_does_only_its_own_work_unless_the_catalogue_says_so(client, models):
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


@pytest.mark.parametrize(
    ("marks", "cause"),
    [
        ({"pooling": "rank"}, "pooling type `rank`"),
        ({"pooling": None, "heads": ["cls", "cls.output"]}, "cls.output.weight"),
        ({"pooling": "mean", "heads": ["cls.output"], "labels": ["no", "yes"]}, "cls.output"),
        ({"pooling": "cls", "heads": ["cls"]}, "cls.weight"),
        ({"pooling": None, "labels": ["LABEL_0"]}, "classifier labels"),
    ],
)
def test_a_reranker_is_refused_however_it_is_marked(client, tmp_path, marks, cause):
    path = tiny_models.write_embedder(tmp_path / "model.gguf", **marks)
    with pytest.raises(stoker.ModelLoadError, match=f"is a reranker.*{cause}"):
        vectors(client, model=path)


def test_an_embedder_with_a_placeholder_label_is_no_reranker(embedding, tmp_path):
    path = tiny_models.write_embedder(tmp_path / "model.gguf", labels=["LABEL_0"])
    assert vectors(embedding, model=path) == pytest.approx(vectors(embedding))


def test_a_rerankers_checkpoint_is_refused(client, tmp_path):
    config = {"architectures": ["BertForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(stoker.ModelLoadError, match=r"is a reranker.*BertForSequence"):
        client.reload(tmp_path)


def test_a_cancel_stops_the_computing(spawn):
    client = spawn("embedder")
    worker = psutil.Process(client.status().pid)

    def seconds_for(texts, **keywords):
        before = sum(worker.cpu_times()[:2])
        with suppress(stoker.AbortedError):
            vectors(client, texts, **keywords)
        client.unload()  # The model leaves only once its computing has ended.
        eventually(lambda: not client.status().models)
        return sum(worker.cpu_times()[:2]) - before

    def stop(progress):
        if progress.stage == "prefill":
            client.interrupt_generate()

    cancelled = seconds_for(MANY * 2, on_progress=stop)
    assert cancelled < seconds_for(MANY[:500])


def test_a_large_batch_lets_a_chat_run_and_can_be_stopped(spawn, models):
    client, progress = spawn(), []
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(
            vectors, client, MANY * 2, model=models["embedder"], on_progress=progress.append
        )
        eventually(lambda: any(each.stage == "prefill" for each in progress))
        assert fold(chat(client, **ENDLESS | {"max_tokens": 50})).finishes == {0: "length"}
        client.interrupt_generate()
        with pytest.raises(stoker.AbortedError):
            batch.result()
    client.unload()
    eventually(lambda: is_idle(client) and not client.status().models)


def test_it_survives_a_crash(spawn):
    client, pids = spawn("embedder"), []

    def kill_once(_):
        if not pids:
            pids.append(client.status().pid)
            kill(client)

    assert len(vectors(client, MANY[:200], on_progress=kill_once)) == 200
    assert client.status().pid != pids[0]


def test_over_http(serve, embedding, models):
    served = serve(models["embedder"])
    # The SDK asks for base64, which its own strict mode refuses.
    answer = served.sdk(_strict_response_validation=False).embeddings.create(
        model=models["embedder"], input=TEXTS
    )
    assert np.array([each.embedding for each in answer.data]) == pytest.approx(vectors(embedding))
    assert served.wait_until_ready().fetch("/v1/embeddings", {"input": "a"}).status == 200
    assert served.fetch("/v1/embeddings", {"input": "a " * 600}).status == 400
