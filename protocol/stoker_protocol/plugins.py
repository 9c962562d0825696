"""The plugin interface. A plugin is a module that has `def register(plugins: Registry)`."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from stoker_protocol.completions import ChatCompletion
from stoker_protocol.embeddings import CreateEmbeddingResponse


class LogitProcessor(Protocol):
    """Edits one choice's logits before sampling. It runs in the decode loop, so keep it fast."""

    def process_logits(self, logits: Any) -> Any:
        """Change the float32 numpy array in place, or return another."""

    def process_sampled_token(self, token: int) -> None:
        """Receive each token, including those replayed after a crash or forced by a grammar."""

    def reset_state(self) -> None: ...


class EngineContext(Protocol):
    """What an `Engine` can use: its settings, its state and the worker's models."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """The `settings` of the catalogue entry that uses this engine."""

    @property
    def state(self) -> dict[Any, Any]:
        """This engine's storage for this client. It lasts until the client or worker exits."""

    async def chat(self, *, model: str, **request: Any) -> ChatCompletion: ...

    async def embed(self, *, model: str, **request: Any) -> CreateEmbeddingResponse: ...


Engine = Callable[[dict[str, Any], EngineContext], Awaitable[Mapping[str, Any]]]
"""Takes a chat request, and returns the request for the model to answer instead."""


class Registry(Protocol):
    """Passed to a plugin's `register`, to add handlers, logit processors and engines."""

    def add_handler(self, name: str, handler: Callable[[Any], object]) -> None:
        """Handle a `customRequest`. Async handlers run on the event loop, others on a thread."""

    def add_logit_processor(
        self, factory: Callable[[], LogitProcessor], *, model: str | None = None
    ) -> None:
        """Create a processor for each choice of each request for `model`, or for any model."""

    def add_engine(self, name: str, engine: Engine) -> None:
        """Add an engine for catalogue entries. It runs on the event loop, so it must not block."""
