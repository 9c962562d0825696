"""What a standby does until it takes over: it keeps the active worker's models loaded."""

from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

import anyio
import msgspec

from stoker_engine.backend.fitting import HOST
from stoker_engine.backend.lazy_memory import install_lazy_buffers
from stoker_engine.backend.native_log import start_backend
from stoker_engine.models.model import GenerativeModel
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.pool.pool import ModelPool
from stoker_engine.runtime.logs import log
from stoker_engine.server.context import ServerState
from stoker_protocol.codec import validate
from stoker_protocol.errors import StokerError
from stoker_protocol.options import ChatOptions, ModelType
from stoker_protocol.requests import ChatCompletionRequest


class MirroredModel(msgspec.Struct):
    """A model of the active worker, with what a standby needs to load the same."""

    name: str
    source: str
    options: ChatOptions
    type: ModelType | None
    remote: bool
    context_size: int


def describe_mirror(server: ServerState) -> bytes:
    """List the models that a standby should load, as JSON.

    By default, those are the models that cost a second process next to no memory. On a machine with
    a GPU there are none, because just asking a driver for the free memory can take some of it.
    """
    loads_all = server.settings.standby_loads_all
    models = [
        MirroredModel(
            entry.name,
            entry.spec.source,
            msgspec.structs.replace(entry.spec.load_options, chat_template=None),
            entry.spec.type,
            entry.spec.remote,
            entry.model.context_size,
        )
        for entry in server.pool.entries
        if loads_all or entry.model.is_shareable
    ]
    return msgspec.json.encode(models)


class PoolMirror:
    """A model pool that follows the active worker's."""

    def __init__(self, create_pool: Callable[[], ModelPool]) -> None:
        self._create_pool = create_pool
        self._pool: ModelPool | None = None
        self._held: dict[bytes, AsyncExitStack] = {}
        """Holds each model as a request would, by its description. That is its owner too."""
        self._lock = anyio.Lock()

    async def follow(self, mirror: bytes) -> None:
        """Load and unload models, to match a list from `describe_mirror`."""
        models: list[MirroredModel] = []
        with suppress(msgspec.DecodeError):  # In an upgrade, the list is from another version.
            models = msgspec.json.decode(mirror, type=list[MirroredModel])
        wanted = {msgspec.json.encode(each): each for each in models}
        async with self._lock:
            for key in self._held.keys() - wanted.keys():
                await self._unload(key)
            for key in [each for each in wanted if each not in self._held]:
                try:
                    await self._load(key, wanted[key])
                except StokerError as error:
                    log.info("The standby has not loaded %s: %s", wanted[key].name, error)

    def take_pool(self) -> ModelPool:
        """Return the pool for the server to use. The old worker's memory is free by now."""
        if self._pool:
            uses = (use for entry in self._pool.entries for use in entry.model.plan.devices)
            self._pool.budget.measure(sum(use.total_bytes for use in uses if use.device != HOST))
        self._pool = self._pool or self._create_pool()
        return self._pool

    async def release(self) -> None:
        """Leave the models to the pool's usual rules of eviction."""
        async with self._lock:
            for key, held in self._held.items():
                await held.aclose()
                assert self._pool
                self._pool.release_owner(key)

    async def _load(self, key: bytes, mirrored: MirroredModel) -> None:
        if self._pool is None:
            start_backend()  # This comes late, because it may take memory on a GPU.
            if buffers := install_lazy_buffers():
                buffers.allows_huge_pages = False
            self._pool = self._create_pool()
        pool = self._pool
        options = mirrored.options
        spec = ModelSpec(
            mirrored.name, mirrored.source, options, options, mirrored.type, remote=mirrored.remote
        )
        files = await pool.fetch(spec, _ignore_progress, refresh=False)
        held = self._held[key] = AsyncExitStack()
        model = await held.enter_async_context(pool.use(spec, files, key, _ignore_progress))
        if model.context_size < mirrored.context_size:
            # The active worker's memory was in the way, so a load after the take-over gets more.
            return await self._unload(key)
        if isinstance(model, GenerativeModel):
            await anyio.to_thread.run_sync(_build_a_prompt, model)

    async def _unload(self, key: bytes) -> None:
        assert self._pool
        await self._held.pop(key).aclose()
        self._pool.unload(key, None)


def _build_a_prompt(model: GenerativeModel) -> None:
    """The first prompt compiles and probes the chat template, which would slow a take-over."""
    chat = validate({"messages": [{"role": "user", "content": "Hello"}]}, ChatCompletionRequest)
    with suppress(StokerError):  # The model has no chat template that works.
        next(model.prompt_builder.build(chat, 0, model.context_size, ""))


def _ignore_progress(*_: object) -> None:
    pass
