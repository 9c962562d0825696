"""Handlers that load and unload models, and that manage the model store."""

from collections.abc import Awaitable
from functools import partial
from typing import Any

import anyio

from stoker_engine.runtime.jobs import run_cancellable
from stoker_engine.server.context import RequestContext
from stoker_engine.server.descriptions import describe, describe_stored
from stoker_protocol import messages as m
from stoker_protocol.errors import AccessDeniedError
from stoker_protocol.model_names import canonical_name
from stoker_protocol.options import AppConfig
from stoker_protocol.results import ModelInfo, StoredModel


def reload(context: RequestContext[m.ReloadParams]) -> Awaitable[ModelInfo | list[ModelInfo]]:
    params, session, request = context.params, context.session, context.request
    catalogue = context.server.catalogue
    attempt = session.reloads.begin(params.names)

    def on_answered() -> None:
        if request.error:
            session.reloads.fail(attempt, request.error)
        session.start_deferred(lambda deferred: not deferred.awaits_reload)

    async def load() -> ModelInfo | list[ModelInfo]:
        loaded = []
        for spec in specs:
            context.report = request.progress_callback(spec.name)
            loaded.append(await context.preload(spec, catalogue))
        await anyio.lowlevel.checkpoint_if_cancelled()
        for (name, options), info in zip(params.models, loaded, strict=True):
            if catalogue.is_id(session, name):
                info.aliases = []
            session.record_reload(options, info)
        session.reloads.succeed(attempt, loaded)
        return loaded if isinstance(params.model_id, list) else loaded[0]

    request.on_answered.append(on_answered)
    specs = [catalogue.resolve(session, name, options) for name, options in params.models]
    context.crashes = params.crashes
    context.loading = {
        name for each in specs for name in (each.source, canonical_name(each.source))
    }
    return load()


def unload(context: RequestContext[m.ModelParams | None]) -> None:
    server, session = context.server, context.session
    name = context.params.model_id if context.params else None
    spec = server.catalogue.resolve(session, name, None) if name else None
    source = spec.source if spec else None
    session.stop_loading(source)
    # Several catalogue ids can share a base model, and differ only in their adapters.
    adapters = spec.adapters if spec and server.catalogue.is_id(session, spec.name) else None
    server.pool.unload(session, source, adapters)


async def evict_model(context: RequestContext[m.StoreParams]) -> int:
    name, server = context.params.model_id, context.server
    spec = server.catalogue.resolve_for_operator(name)
    adapters = spec.adapters if name in server.catalogue.entries else None
    return await server.pool.force_unload(name, spec.source, adapters)


def set_catalogue(context: RequestContext[AppConfig]) -> None:
    context.session.catalogue = {entry.model_id: entry for entry in context.params.model_list}
    context.session.engine_states.clear()  # A name in an engine's state may now mean another model.


async def list_models(context: RequestContext[None]) -> list[StoredModel]:
    """A remote client sees only the operator's models."""
    if context.server.remote:
        return [await describe(context, spec) for spec in context.server.catalogue.specs()]
    return await describe_stored(context)


async def describe_model(context: RequestContext[m.StoreParams]) -> StoredModel:
    return await describe(context, context.model)


async def pull_model(context: RequestContext[m.StoreParams]) -> StoredModel:
    _refuse_remote(context, "pull")
    await context.fetch(context.model, refresh=True)
    return await describe(context, context.model)


async def delete_model(context: RequestContext[m.StoreParams]) -> None:
    _refuse_remote(context, "delete")
    pool, threads, source = context.server.pool, context.session.store_threads, context.model.source
    if path := await threads.run(partial(pool.store.stored_path, source)):
        await pool.evict_file(path)
    async with threads.slot():
        await run_cancellable(partial(pool.store.delete, source), context.report)


def _refuse_remote(context: RequestContext[Any], verb: str) -> None:
    if context.server.remote:
        raise AccessDeniedError(f"A remote client may not {verb} a model")
