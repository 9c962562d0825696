"""Keeps a large answer from stalling the I/O thread and the event loop, which all callers share.

A codec holds the GIL for a whole call, and so does the garbage collector for all live objects, so
another thread would not help. Instead, an answer is held compactly, and encoded in small pieces.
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

from stoker.core.call import Line
from stoker.core.generation import Generation
from stoker.core.tasks import Task
from stoker_protocol.completions import (
    Answer,
    ChatChoice,
    ChatLogprobs,
    Chunk,
    TextChoice,
    TextLogprobs,
)
from stoker_protocol.embeddings import CreateEmbeddingResponse, Embedding, EmbeddingRequest
from stoker_protocol.messages import Embed, EmbeddingParams
from stoker_protocol.options import ChatOptions

_BLOCK_BYTES = 128 * 2**10
_ITEMS_PER_PIECE = 64
# The objects that hold an answer's long lists. None of them omits or renames a field.
_CONTAINERS = (
    Answer,
    ChatChoice,
    ChatLogprobs,
    TextChoice,
    TextLogprobs,
    CreateEmbeddingResponse,
    Embedding,
)


class CompactGeneration(Generation):
    """Keeps each token's logprobs as JSON text, in place of up to 43 objects."""

    def _take(self, chunks: list[Chunk]) -> None:
        for logprobs in (choice.logprobs for chunk in chunks for choice in chunk.choices):
            if isinstance(logprobs, ChatLogprobs):
                logprobs.content = _as_json(logprobs.content)
            elif logprobs:
                logprobs.top_logprobs = _as_json(logprobs.top_logprobs)
        super()._take(chunks)


class CompactEmbedding(Task[CreateEmbeddingResponse]):
    """Fetches each vector as one base64 string, even if the caller has asked for numbers."""

    def __init__(self, line: Line, body: EmbeddingRequest, options: ChatOptions | None) -> None:
        request = copy.copy(body)
        request.encoding_format = "base64"
        params = EmbeddingParams(body.model, options, request=request)
        super().__init__(line, Embed, params, CreateEmbeddingResponse)
        if body.encoding_format == "float":
            self.finish = _with_packed_vectors


class _PackedVector(str):
    """Little-endian float32 in base64, which is written out as a list of numbers."""

    def unpack(self) -> tuple[float, ...]:
        data = base64.b64decode(self)
        return struct.unpack(f"<{len(data) // 4}f", data)


async def encode_in_blocks(answer: object) -> list[bytes]:
    """Return the answer's JSON, and let other requests run after each block of it."""
    blocks, block = [], bytearray()
    for piece in _pieces(answer):
        block += piece
        if len(block) >= _BLOCK_BYTES:
            blocks.append(bytes(block))
            block.clear()
            await anyio.lowlevel.checkpoint()
    return [*blocks, bytes(block)]


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, _CONTAINERS):
        yield from _pieces(msgspec.structs.asdict(value))
    elif isinstance(value, dict) and value:
        for at, (name, each) in enumerate(value.items()):
            yield (b"," if at else b"{") + encode(name) + b":"
            yield from _pieces(each)
        yield b"}"
    elif isinstance(value, list) and value:
        yield from _list_pieces(value)
    else:
        yield encode(value.unpack() if isinstance(value, _PackedVector) else value)


def _list_pieces(items: list[object]) -> Iterator[bytes]:
    if isinstance(items[0], _CONTAINERS):
        for at, each in enumerate(items):
            yield b"," if at else b"["
            yield from _pieces(each)
    else:
        for at in range(0, len(items), _ITEMS_PER_PIECE):
            yield (b"," if at else b"[") + encode(items[at : at + _ITEMS_PER_PIECE])[1:-1]
    yield b"]"


def _as_json(items: list[Any]) -> list[Any]:
    return [Raw(encode(each)) for each in items]


def _with_packed_vectors(answer: CreateEmbeddingResponse) -> CreateEmbeddingResponse:
    for each in answer.data:
        each.embedding = _PackedVector(each.embedding)
    return answer
