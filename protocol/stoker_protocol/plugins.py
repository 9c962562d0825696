"""What a plugin is written against. Its module has `def register(plugins: Registry)`."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from stoker_protocol.completions import ChatCompletion
from stoker_protocol.embeddings import CreateEmbeddingResponse


class LogitProcessor(Protocol):
    """It runs on the decode thread, between steps, so it must be quick."""

    def process_logits(self, logits: Any) -> Any:
        """Change the float32 numpy array in place, or return another."""

    def process_sampled_token(self, token: int) -> None:
        """Also called for each token that is replayed after a crash, or forced by a grammar."""

    def reset_state(self) -> None: ...


class EngineContext(Protocol):
    @property
    def settings(self) -> Mapping[str, Any]:
        """The catalogue entry's."""

    @property
    def state(self) -> dict[Any, Any]:
        """This engine's own, for this client, until the client or the worker goes."""

    async def chat(self, *, model: str, **request: Any) -> ChatCompletion: ...

    async def embed(self, *, model: str, **request: Any) -> CreateEmbeddingResponse: ...


Engine = Callable[[dict[str, Any], EngineContext], Awaitable[Mapping[str, Any]]]
"""Takes a chat request, and returns the one to answer in its place."""


class Registry(Protocol):
    def add_handler(self, name: str, handler: Callable[[Any], object]) -> None:
        """Answer `customRequest`. An async one runs on the event loop, any other on a thread."""

    def add_logit_processor(
        self, factory: Callable[[], LogitProcessor], *, model: str | None = None
    ) -> None:
        """Each choice gets its own, in requests that name `model`, or else in all."""

    def add_engine(self, name: str, engine: Engine) -> None:
        """A catalogue entry uses it by this name. It runs on the event loop, and must not block."""
