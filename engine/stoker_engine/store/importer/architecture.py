"""What the importer needs to know about a family of models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from gguf import GGUFWriter

from stoker_engine.store.importer.checkpoint import Array, Checkpoint


@dataclass(frozen=True)
class Tensor:
    """A tensor of the GGUF file. It is read only when it is written, to keep one in memory."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Array]
    exact: bool = False  # llama.cpp adds or convolves it, which it cannot do once quantised.


class Contents(Protocol):
    """What goes in one GGUF file."""

    gguf_name: str

    def write_metadata(self, writer: GGUFWriter) -> None: ...

    def tensors(self) -> Iterator[Tensor]: ...


class Architecture(Contents, Protocol):
    projector: Contents | None

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Read the config, and refuse what cannot be converted. The weights may not be there."""
