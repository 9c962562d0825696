"""Jina's and Cohere's rerank requests, through a real gateway."""

import json
from contextlib import closing

import pytest

from tests import tiny_models
from tests.http_kit import GatewayProcess, error_of

DOCUMENTS = ["one", "a second text", "three"]


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    path = tmp_path_factory.mktemp("reranker") / "model.gguf"
    return tiny_models.write_embedder(path, pooling=None, heads=["cls", "cls.output"])


@pytest.fixture(scope="module")
def gateway(endpoint, models, reranker):
    arguments = ("gateway", "--connect", endpoint, models["dense"], reranker)
    with closing(GatewayProcess(*arguments)) as served:
        yield served.wait_until_ready()


def rerank(gateway, path="/v1/rerank", **fields):
    response = gateway.fetch(path, {"query": "q", "documents": DOCUMENTS} | fields)
    assert response.status == 200, response.text
    return json.loads(response.text)


def test_the_first_reranker_answers_with_the_native_results(gateway, client, reranker):
    native, answer = client.rerank("q", DOCUMENTS, model=reranker), rerank(gateway, top_n=2)
    assert (answer["model"], answer["usage"]) == (reranker, native.usage.model_dump())
    assert answer["results"] == [
        each.model_dump() | {"document": {"text": DOCUMENTS[each.index]}}
        for each in native.results[:2]
    ]


@pytest.mark.parametrize(
    ("path", "wanted", "returned"),
    [("/rerank", None, True), ("/v1/rerank", False, False), ("/v2/rerank", None, False)],
)
def test_documents_are_returned_as_each_api_does(gateway, path, wanted, returned):
    results = rerank(gateway, path, return_documents=wanted, top_n=None)["results"]
    assert ["document" in each for each in results] == [returned] * 3


def test_an_object_is_ranked_by_its_text_or_its_rank_fields(gateway):
    def only_result(document, **fields):
        return rerank(gateway, documents=[document], **fields)["results"][0]

    document = {"text": "one", "year": 1999, "id": "x"}
    assert only_result(document) == only_result("one") | {"document": document}
    by_fields = only_result(document, rank_fields=["year", "text"])
    assert by_fields["relevance_score"] == only_result("year: 1999\ntext: one")["relevance_score"]


@pytest.mark.parametrize("asks", [{"truncation": True}, {"max_tokens_per_doc": 4096}])
def test_truncation_is_reported(gateway, asks):
    assert rerank(gateway, documents=["a " * 600], **asks)["results"][0]["truncated"]


def test_a_field_without_effect_is_named(gateway):
    body = {"query": "q", "documents": DOCUMENTS, "max_chunks_per_doc": 10}
    assert gateway.fetch("/v1/rerank", body).getheader("x-stoker-ignored") == "max_chunks_per_doc"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"documents": ["a", "a " * 600]}, "documents[1]"),
        ({"documents": [{"title": "a"}]}, "documents[0]"),
        ({"documents": [{"text": "a", "image": "data:,"}]}, "documents[0]"),
        ({"documents": [1]}, "documents[0]"),
        ({"documents": []}, "documents"),
        ({"top_n": 0}, "top_n"),
        ({"query": None}, "query"),
    ],
)
def test_a_bad_request_names_its_field(gateway, fields, param):
    response = gateway.fetch("/v2/rerank", {"query": "q", "documents": DOCUMENTS} | fields)
    assert (response.status, error_of(response)["param"]) == (400, param)
