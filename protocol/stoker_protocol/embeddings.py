"""OpenAI's embeddings: the request and the response."""

from typing import TYPE_CHECKING, Generic, Literal

from msgspec import Struct

from stoker_protocol.completions import ResponseStruct
from stoker_protocol.options import Name, Positive, Priority
from stoker_protocol.requests import Texts, split_texts

MAX_INPUTS = 2048

if TYPE_CHECKING:  # `typing.TypeVar` has `default` only from Python 3.13.
    from typing_extensions import TypeVar

    Vector = TypeVar("Vector", bound=list[float] | str, covariant=True, default=list[float] | str)
else:
    from typing import TypeVar

    Vector = TypeVar("Vector", bound=list[float] | str)


class EmbeddingRequest(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The body of an embeddings request."""

    input: Texts
    model: Name | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    truncate: bool = False
    priority: Priority | None = None

    def __post_init__(self) -> None:
        if (count := len(self.inputs)) > MAX_INPUTS:
            raise ValueError(f"`input` has {count} items, and the limit is {MAX_INPUTS}")

    @property
    def inputs(self) -> list[str | list[int]]:
        return split_texts(self.input, "input")


class Embedding(ResponseStruct, Generic[Vector]):
    """The vector for one input."""

    index: int
    embedding: Vector
    """With `base64`, little-endian float32."""
    object: Literal["embedding"] = "embedding"


class EmbeddingUsage(ResponseStruct):
    """The token counts of an embeddings request."""

    prompt_tokens: int
    total_tokens: int


class CreateEmbeddingResponse(ResponseStruct, Generic[Vector]):
    """The response to an embeddings request."""

    model: str
    data: list[Embedding[Vector]]
    usage: EmbeddingUsage
    object: Literal["list"] = "list"
