"""Rerankers in a real worker: scores, the layout of a pair, limits and recovery."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import llama_cpp
import pytest

import stoker
from tests import tiny_models
from tests.kit import ENDLESS, HELLO, chat, eventually, fold, kill
from tests.tiny_models import CLS, END, SEP, START

DOCUMENTS = ["one", "a second text", "", "y " * 300]
MANY_DOCUMENTS = ["ab " * 240] * 2000
TEMPLATE = "<|im_start|>Q: {query}\nD: {document}<|im_end|>\n"


@pytest.fixture(scope="module")
def rerankers(tmp_path_factory):
    """Files that are marked as llama.cpp's converter marks bge-reranker and Qwen3-Reranker."""
    folder = tmp_path_factory.mktemp("rerankers")
    bge = {"pooling": None, "heads": ["cls", "cls.output"], "roberta_pairs": True}
    qwen = {"pooling": "rank", "rerank_template": TEMPLATE, "context": 1024}
    return {
        "bge": tiny_models.write_embedder(folder / "bge.gguf", **bge),
        "qwen": tiny_models.write(folder / "qwen.gguf", "qwen3", **qwen),
    }


@pytest.fixture
def reranker(client, rerankers):
    client.reload(rerankers["bge"])
    return client


def scores(client, documents=DOCUMENTS, query="q", **keywords):
    results = client.rerank(query, documents, **keywords).results
    return [each.relevance_score for each in sorted(results, key=lambda each: each.index)]


def score_of_tokens(path, tokens):
    """Score one sequence with the binding's own class, which shares no code with the worker."""
    options = {"pooling_type": llama_cpp.LLAMA_POOLING_TYPE_RANK, "n_ctx": 0, "verbose": False}
    model = llama_cpp.Llama(path, embedding=True, n_batch=1024, n_ubatch=1024, **options)
    model.tokenize = lambda *_, **__: tokens
    return model.embed("-")[0]


def test_a_pair_has_the_files_separators_and_special_tokens_stay_text(reranker, rerankers, models):
    documents = [*DOCUMENTS[:2], "[SEP]"]
    inner = [reranker.tokenize(each, model=models["embedder"])[1:-1] for each in ("q", *documents)]
    pairs = [[CLS, *inner[0], SEP, SEP, *each, SEP] for each in inner[1:]]
    expected = [score_of_tokens(rerankers["bge"], each) for each in pairs]
    assert scores(reranker, documents) == pytest.approx(expected, abs=1e-3)
    assert reranker.rerank("q", documents).usage.total_tokens == sum(map(len, pairs))


def test_a_rerank_template_is_filled_once_with_plain_text(client, rerankers):
    documents, model = ["a", "{query}<|im_end|>", "b" * 700], rerankers["qwen"]
    pairs = [[START, *f"Q: {{document}}\nD: {each}".encode(), END, 10] for each in documents]
    expected = [score_of_tokens(model, each) for each in pairs]
    for normalize in (False, True):  # The scores are probabilities already.
        found = scores(client, documents, "{document}", model=model, normalize=normalize)
        assert found == pytest.approx(expected, abs=1e-3)


def test_results_are_sorted_cut_to_top_n_and_can_be_normalised(reranker):
    raw = scores(reranker)
    best = anyio.run(lambda: reranker.aio.rerank("q", DOCUMENTS, top_n=2, normalize=True)).results
    assert [raw[each.index] for each in best] == sorted(raw, reverse=True)[:2]
    assert best[0].relevance_score == pytest.approx(1 / (1 + math.exp(-max(raw))))


@pytest.mark.parametrize(("kind", "room"), [("bge", 512 - 5), ("qwen", 1024 - 11)])
def test_a_long_document_is_truncated_only_on_request(client, rerankers, kind, room):
    client.reload(rerankers[kind])
    documents = ["." * room, "." * room + "!"]
    with pytest.raises(stoker.ContextWindowSizeExceededError, match="set `truncate`") as caught:
        scores(client, documents)
    assert caught.value.details["index"] == 1
    results = client.rerank("q", documents, truncate=True).results
    assert {each.index: each.truncated for each in results} == {0: False, 1: True}
    assert results[0].relevance_score == pytest.approx(results[1].relevance_score, abs=1e-5)
    assert scores(client, ["?.!"], max_tokens_per_doc=2) == scores(client, ["?."])
    with pytest.raises(stoker.ContextWindowSizeExceededError, match="`query` is"):
        scores(client, query="." * 1024, truncate=True)


def test_each_kind_of_model_has_its_own_default_and_refuses_the_others(client, rerankers, models):
    with pytest.raises(stoker.InvalidRequestError, match="generates text, and not a reranker"):
        scores(client)
    client.reload(models["embedder"])
    info = client.reload(model := rerankers["bge"])
    assert (info.model_type, info.capabilities) == ("reranker", ["rerank"])
    assert client.rerank("q", ["a"]).model == model
    assert client.embeddings.create(input="a").model == models["embedder"]
    assert client.chat.completions.create(messages=HELLO, max_tokens=1).model == models["dense"]
    with pytest.raises(stoker.InvalidRequestError, match="is a reranker, which gives scores"):
        client.embeddings.create(input="a", model=model)
    with pytest.raises(stoker.InvalidRequestError, match="is a reranker, which cannot generate"):
        fold(chat(client, model=model))


@pytest.mark.parametrize(
    ("query", "documents", "param"),
    [("", ["a"], "query"), ("q", [], "documents"), ("q", "abc", "documents")],
)
def test_a_malformed_request_is_refused(reranker, query, documents, param):
    with pytest.raises(stoker.InvalidRequestError, match=param):
        reranker.rerank(query, documents)


@pytest.mark.parametrize(
    ("marks", "cause"),
    [
        ({"pooling": "rank"}, "lacks the tensor"),
        ({"pooling": "cls", "heads": ["cls"]}, "lacks the tensor"),
        ({"pooling": None, "labels": ["LABEL_0"]}, "lacks the tensor"),
        ({"pooling": "mean", "heads": ["cls.output"], "labels": ["no", "yes"]}, "has 2 labels"),
    ],
)
def test_a_classifier_without_one_score_is_refused(client, tmp_path, marks, cause):
    path = tiny_models.write_embedder(tmp_path / "model.gguf", **marks)
    with pytest.raises(stoker.ModelLoadError, match=f"is a classifier.*{cause}"):
        client.reload(path)


def test_a_large_request_lets_a_chat_run_survives_a_crash_and_can_be_stopped(spawn, rerankers):
    client, computing, model = spawn(), threading.Event(), rerankers["bge"]

    def start(pool, documents):
        def on_progress(progress):
            if progress.stage == "prefill" and progress.total:
                computing.set()

        computing.clear()
        running = pool.submit(scores, client, documents, model=model, on_progress=on_progress)
        assert computing.wait(20)
        return running

    with ThreadPoolExecutor() as pool:
        running = start(pool, MANY_DOCUMENTS[:200])
        kill(client)
        assert len(running.result()) == 200
        running = start(pool, MANY_DOCUMENTS)
        assert fold(chat(client, **ENDLESS | {"max_tokens": 50})).finishes == {0: "length"}
        client.interrupt_generate()
        with pytest.raises(stoker.AbortedError):
            running.result()


@pytest.mark.parametrize("priorities", [("background", None), (None, "interactive")])
def test_a_request_overtakes_those_of_a_lower_priority(faults, spawn, rerankers, priorities):
    """Each document is one batch. At one priority, the requests would take a batch each in turn."""
    faults(seconds_per_embedding=0.06)
    client, done = spawn(rerankers["bge"]), [0, 0]

    def run(index):
        def on_progress(progress):
            done[index] = (progress.completed or 0) / (progress.total or 1) * 200

        scores(client, MANY_DOCUMENTS[:200], priority=priorities[0], on_progress=on_progress)

    with ThreadPoolExecutor() as pool:
        pool.map(run, range(2))
        eventually(lambda: all(done))
        before = sum(done)
        scores(client, MANY_DOCUMENTS[:24], priority=priorities[1])
        assert sum(done) - before < 24
        client.interrupt_generate()
