"""Jina's and Cohere's rerank APIs. One response suits the clients of both."""

from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stoker.gateway.adapter import Api, StokerRequest, StokerResult, UnstreamedAdapter
from stoker.gateway.openai import error_body
from stoker.gateway.upstream import Upstream
from stoker_protocol.codec import decode_json, validate
from stoker_protocol.embeddings import MAX_INPUTS
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.rerank import RerankRequest, RerankResponse
from stoker_protocol.settings import Limits

_Document = str | dict[str, Any]


def build_api(_: Upstream) -> Api:
    adapters = {
        "/v1/rerank": partial(RerankAdapter, return_documents=True),
        "/rerank": partial(RerankAdapter, return_documents=True),
        "/v2/rerank": partial(RerankAdapter, return_documents=False),
    }
    return Api(
        "/v1/rerank", adapters, error_body, claims=lambda scope: scope.get("path") in adapters
    )


class _HttpFields(Struct):
    """The fields that the native request lacks, or has in a narrower form."""

    documents: Annotated[list[_Document], Meta(max_length=MAX_INPUTS)]
    rank_fields: Annotated[list[str], Meta(max_length=64)] = []
    return_documents: bool | None = None
    truncation: bool = False


class RerankAdapter(UnstreamedAdapter):
    """Reduces each document to its text, and repeats the documents in the results."""

    def __init__(self, request_id: str, *, return_documents: bool) -> None:
        super().__init__(request_id)
        self._return_documents = return_documents
        self._documents: list[_Document] = []

    def parse(self, data: bytes, limits: Limits) -> StokerRequest:
        body, native_names = decode_json(data, limits), RerankRequest.__struct_fields__
        fields = self.read_object(body, _HttpFields, inert=(*native_names, "user"))
        self._documents = fields.documents
        if fields.return_documents is not None:
            self._return_documents = fields.return_documents
        texts = [_text(each, fields.rank_fields, at) for at, each in enumerate(fields.documents)]
        native = {name: body[name] for name in native_names if body.get(name) is not None}
        return validate(
            {"truncate": fields.truncation} | native | {"documents": texts}, RerankRequest
        )

    def response(self, result: StokerResult) -> object:
        assert isinstance(result, RerankResponse)
        results = [each.model_dump() for each in result.results]
        for each in results if self._return_documents else ():
            document = self._documents[each["index"]]
            each["document"] = {"text": document} if isinstance(document, str) else document
        return {
            "id": self.request_id,
            "object": "list",
            "model": self.model,
            "results": results,
            "usage": result.usage,
            "meta": {"tokens": {"input_tokens": result.usage.prompt_tokens}},
        }


def _text(document: _Document, rank_fields: list[str], index: int) -> str:
    """Return the text to score. Several fields are written as `name: value` lines."""
    if isinstance(document, str):
        return document
    param = f"documents[{index}]"
    if document.get("image"):
        raise InvalidRequestError(f"`{param}` has an image, and only text is ranked", param=param)
    names = [*dict.fromkeys(rank_fields or ["text"])]
    texts = {name: _as_text(document[name]) for name in names if document.get(name) is not None}
    if not texts:
        raise InvalidRequestError(f"`{param}` needs the field `{names[0]}`", param=param)
    if len(names) == 1:
        return texts[names[0]]
    return "\n".join(f"{name}: {text}" for name, text in texts.items())


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
