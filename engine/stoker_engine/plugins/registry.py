"""Loads plugins, and confines a plugin's exception to the request that it was serving."""

import asyncio
import importlib
import inspect
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker_engine.plugins import captions
from stoker_engine.runtime.jobs import ThreadQuota
from stoker_engine.runtime.logs import log
from stoker_protocol.errors import ConfigError, InvalidRequestError, PluginError, StokerError
from stoker_protocol.model_names import canonical_name
from stoker_protocol.plugins import Engine, LogitProcessor
from stoker_protocol.settings import PluginSpec

ProcessorFactory = Callable[[], LogitProcessor]


class PluginRegistry:
    """The request handlers, engines and logit processors that plugins have registered."""

    def __init__(
        self, plugins: list[PluginSpec], aliases_of: Callable[[str], Container[str]] = lambda _: ()
    ) -> None:
        self._aliases_of = aliases_of
        self._handlers: dict[str, Callable[[Any], object]] = {}
        self._engines: dict[str, Engine] = {}
        self._factories: list[tuple[ProcessorFactory, str | None]] = []
        captions.register(self)
        for plugin in plugins:
            self._load(plugin)

    def add_handler(self, name: str, handler: Callable[[Any], object]) -> None:
        _add(self._handlers, name, handler)

    def add_logit_processor(self, factory: ProcessorFactory, *, model: str | None = None) -> None:
        self._factories.append((factory, model))

    def add_engine(self, name: str, engine: Engine) -> None:
        _add(self._engines, name, engine)

    async def handle(self, name: str, message: object, threads: ThreadQuota) -> object:
        handler = _find(self._handlers, name, "requestName")
        with as_plugin_error(f"The handler {name}"):
            if inspect.iscoroutinefunction(handler):
                return await handler(message)
            return await threads.run(partial(handler, message))

    def engine(self, name: str) -> Engine:
        engine: Engine = _find(self._engines, name, "engine")
        return engine

    def logit_processors(self, *names: str) -> list[LogitProcessor]:
        """Create a model's processors. `names` are its catalogue ids, followed by its source."""
        aliases = self._aliases_of(names[-1]) if self._factories and names else ()
        return [
            _GuardedProcessor(factory)
            for factory, model in self._factories
            if model is None or model in names or canonical_name(model) in aliases
        ]

    def _load(self, plugin: PluginSpec) -> None:
        if plugin.folder and plugin.folder not in sys.path:
            sys.path.append(plugin.folder)
        _check_not_shadowed(plugin)
        try:
            importlib.import_module(plugin.module).register(self)
        except (Exception, SystemExit) as cause:
            log.info("The plugin %s failed", plugin.module, exc_info=True)
            raise ConfigError(f"The plugin {plugin.module} cannot be loaded: {cause!r}") from None


class _GuardedProcessor:
    """Wraps a plugin's logit processor, checks its output and converts its exceptions."""

    def __init__(self, factory: ProcessorFactory) -> None:
        self._guard = partial(
            as_plugin_error, f"The logit processor {getattr(factory, '__name__', '')}"
        )
        with self._guard():
            self._processor = factory()

    def process_logits(self, logits: NDArray[np.float32]) -> None:
        with self._guard():
            if (changed := self._processor.process_logits(logits)) is not None:
                logits[:] = np.reshape(changed, logits.shape)
            if not np.isfinite(logits.max()):
                raise ValueError("it left no token to choose, or a logit that is not finite")

    def process_sampled_token(self, token: int) -> None:
        with self._guard():
            self._processor.process_sampled_token(token)

    def reset_state(self) -> None:
        with self._guard():
            self._processor.reset_state()


@contextmanager
def as_plugin_error(plugin: str) -> Iterator[None]:
    """Convert any exception but a Stoker error to a `PluginError` that names the plugin."""
    try:
        yield
    except StokerError as error:
        # Passed on, a connection error would tell the client that this worker is stopping.
        if isinstance(error, ConnectionError):
            raise PluginError(f"{plugin} raised {error!r}") from None
        raise
    except BaseException as cause:
        if isinstance(cause, asyncio.CancelledError) and _is_being_cancelled():
            raise
        log.exception("%s failed", plugin)
        raise PluginError(f"{plugin} raised {cause!r}") from None


def _check_not_shadowed(plugin: PluginSpec) -> None:
    """Python would import a module of the same name, such as its own `trace`, in its place."""
    name = plugin.module.partition(".")[0]
    wanted = PathFinder.find_spec(name, [plugin.folder]) if plugin.folder else None
    if not (wanted and wanted.origin and (found := find_spec(name)) and found.origin):
        return
    if Path(found.origin).resolve() != Path(wanted.origin).resolve():
        message = f"The plugin {wanted.origin} has the name of another module ({found.origin})"
        raise ConfigError(f"{message}. Rename it.")


def _is_being_cancelled() -> bool:
    """Whether the current request is being cancelled, as opposed to a task that a plugin awaits."""
    try:
        return bool((task := asyncio.current_task()) and task.cancelling())
    except RuntimeError:  # This thread has no event loop.
        return False


def _add(registered: dict[str, Any], name: str, value: object) -> None:
    if registered.setdefault(name, value) is not value:
        raise ValueError(f"{name!r} is registered twice")


def _find(registered: Mapping[str, Any], name: str, param: str) -> Any:
    if name not in registered:
        message = (
            f"No plugin has the `{param}` {name!r}. There are: {', '.join(registered) or 'none'}"
        )
        raise InvalidRequestError(message, param=param, available=list(registered))
    return registered[name]
