"""Holds and encodes large results without stalling the threads that all callers share.

Another thread would not help: a JSON encoder holds the GIL for a whole call, and the garbage
collector holds it while it visits every live object. So a result is held in few objects, and
encoded in small pieces.
"""

import base64
import copy
import struct
from collections.abc import Iterator
from typing import Any

import anyio.lowlevel
import msgspec
from msgspec import Raw
from msgspec.json import encode

from stoker.core.call import CallConnection
from stoker.core.generation import GenerationCall
from stoker.core.unary import UnaryCall
from stoker_protocol.completions import (
    ChatChoice,
    ChatLogprobs,
    Chunk,
    CompletionBase,
    TextChoice,
    TextLogprobs,
)
from stoker_protocol.embeddings import CreateEmbeddingResponse, Embedding, EmbeddingRequest
from stoker_protocol.messages import Embed, EmbeddingParams
from stoker_protocol.options import ChatOptions

_BLOCK_BYTES = 128 * 2**10
_ITEMS_PER_PIECE = 64
# The structs that can hold long lists. They are encoded field by field, so none of them may rename
# a field, and `_pieces` must know each field that they omit.
_CONTAINERS = (
    CompletionBase,
    ChatChoice,
    ChatLogprobs,
    TextChoice,
    TextLogprobs,
    CreateEmbeddingResponse,
    Embedding,
)


class CompactGeneration(GenerationCall):
    """A generation that keeps each token's logprobs as `Raw` JSON, instead of up to 43 objects."""

    def _on_chunks(self, chunks: list[Chunk]) -> None:
        for logprobs in (choice.logprobs for chunk in chunks for choice in chunk.choices):
            if isinstance(logprobs, ChatLogprobs):
                logprobs.content = _as_json(logprobs.content)
            elif logprobs:
                logprobs.top_logprobs = _as_json(logprobs.top_logprobs)
        super()._on_chunks(chunks)


class CompactEmbedding(UnaryCall[CreateEmbeddingResponse]):
    """An embedding call that keeps each vector as one base64 string, until it is encoded."""

    def __init__(
        self, connection: CallConnection, body: EmbeddingRequest, options: ChatOptions | None
    ) -> None:
        request = copy.copy(body)
        request.encoding_format = "base64"
        params = EmbeddingParams(body.model, options, request=request)
        super().__init__(connection, Embed, params, CreateEmbeddingResponse)
        if body.encoding_format == "float":
            self.finish = _with_packed_vectors


class _PackedVector(str):
    """A base64 vector of little-endian float32, which is encoded as a JSON list of numbers."""

    def unpack(self) -> tuple[float, ...]:
        data = base64.b64decode(self)
        return struct.unpack(f"<{len(data) // 4}f", data)


def arguments_object(arguments: str) -> Raw | None:
    """Return a tool call's arguments to embed in a JSON body, or None if they were cut short."""
    try:
        return msgspec.json.decode(arguments, type=Raw)
    except (msgspec.DecodeError, RecursionError):
        return None


def named_event(data: dict[str, Any]) -> bytes:
    """Return a server-sent event that is named for its data's `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))


async def encode_in_blocks(value: object) -> list[bytes]:
    """Return the value's JSON in blocks, and yield to the event loop after each block."""
    blocks, block = [], bytearray()
    for piece in _pieces(value):
        block += piece
        if len(block) >= _BLOCK_BYTES:
            blocks.append(bytes(block))
            block.clear()
            await anyio.lowlevel.checkpoint()
    return [*blocks, bytes(block)]


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, _CONTAINERS):
        fields = msgspec.structs.asdict(value)
        if fields.get("matched_stop") is None:
            fields.pop("matched_stop", None)
        yield from _pieces(fields)
    elif isinstance(value, dict) and value:
        for i, (name, each) in enumerate(value.items()):
            yield (b"," if i else b"{") + encode(name) + b":"
            yield from _pieces(each)
        yield b"}"
    elif isinstance(value, list) and value:
        yield from _list_pieces(value)
    else:
        yield encode(value.unpack() if isinstance(value, _PackedVector) else value)


def _list_pieces(items: list[object]) -> Iterator[bytes]:
    if isinstance(items[0], (*_CONTAINERS, dict, _PackedVector)):
        for i, each in enumerate(items):
            yield b"," if i else b"["
            yield from _pieces(each)
    else:
        for i in range(0, len(items), _ITEMS_PER_PIECE):
            yield (b"," if i else b"[") + encode(items[i : i + _ITEMS_PER_PIECE])[1:-1]
    yield b"]"


def _as_json(items: list[Any]) -> list[Any]:
    return [Raw(encode(each)) for each in items]


def _with_packed_vectors(result: CreateEmbeddingResponse) -> CreateEmbeddingResponse:
    for each in result.data:
        each.embedding = _PackedVector(each.embedding)
    return result
