"""Handlers that load and unload models, and that manage the model store."""

from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from stoker_engine.models.facts import read_facts
from stoker_engine.pool.budget import MemoryEstimate
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.runtime.jobs import ProgressCallback, run_cancellable
from stoker_engine.server.context import RequestContext
from stoker_engine.store.files import open_gguf, split_names
from stoker_engine.store.preview import Preview
from stoker_protocol import messages as m
from stoker_protocol.errors import AccessDeniedError, StokerError
from stoker_protocol.model_names import canonical_name
from stoker_protocol.options import AppConfig
from stoker_protocol.results import ModelInfo, StoredModel, describe_suspensions

# A list of models plans no loads, and estimates each KV cache as a tenth of the weights.
_MEMORY_PER_WEIGHT_BYTE = 1.1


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
    pool, threads = context.server.pool, context.session.store_threads
    if context.server.remote:
        return [await _describe(context, spec) for spec in context.server.catalogue.specs()]
    models = await threads.run(pool.store.list_models)
    for model in models:
        model.fits = pool.can_fit(_estimate_memory(model.size + model.download_size))
        path = await threads.run(partial(_inspect_listed, model))
        model.loaded = pool.describe_file(path) if path else None
    return models


async def describe_model(context: RequestContext[m.StoreParams]) -> StoredModel:
    return await _describe(context, context.model)


async def pull_model(context: RequestContext[m.StoreParams]) -> StoredModel:
    _refuse_remote(context, "pull")
    await context.fetch(context.model, refresh=True)
    return await _describe(context, context.model)


async def delete_model(context: RequestContext[m.StoreParams]) -> None:
    _refuse_remote(context, "delete")
    pool, threads, source = context.server.pool, context.session.store_threads, context.model.source
    if path := await threads.run(partial(pool.store.stored_path, source)):
        await pool.evict_file(path)
    async with threads.slot():
        await run_cancellable(partial(pool.store.delete, source), context.report)


async def _describe(context: RequestContext[Any], spec: ModelSpec) -> StoredModel:
    server = context.server
    with ExitStack() as previews:

        def inspect(report: ProgressCallback) -> tuple[Preview, Path | None]:
            preview = previews.enter_context(server.pool.store.preview(spec.source, report))
            _add_facts(preview, spec)
            return preview, _real_path(preview.model)

        async with context.session.store_threads.slot():
            preview, path = await run_cancellable(inspect, lambda *_: None)
            model = preview.model
            model.loaded = server.pool.describe_file(path, spec.adapters) if path else None
            if model.loaded and not model.load_error:
                model.plan = model.loaded.plan
            elif server.suspensions.active and not model.load_error:  # A plan would use the GPUs.
                model.load_error = describe_suspensions(server.suspensions.active)
                return _for_client(context, spec, model)
            elif preview.path and not model.load_error:
                with _recording_refusal(preview):
                    model.plan = await server.pool.plan_load(spec, preview.path, preview.projector)
    model.fits = model.plan is not None
    if server.remote:
        model.load_error = None  # It may name the worker's files.
    return _for_client(context, spec, model)


def _for_client(context: RequestContext[Any], spec: ModelSpec, model: StoredModel) -> StoredModel:
    if context.server.remote:
        model.id, model.path, model.quantizations = spec.name, None, []
    return model


def _add_facts(preview: Preview, spec: ModelSpec) -> None:
    model, template = preview.model, spec.options.chat_template
    if preview.path:
        with _recording_refusal(preview):
            paths, vision = open_gguf(preview.path).paths, preview.projector is not None
            facts = read_facts(paths, vision=vision, embeds=spec.embeds, template=template)
            model.model_type, model.details, model.capabilities = facts
            spec.check_type(facts.type)


def _inspect_listed(model: StoredModel) -> Path | None:
    """Add the facts that are quick to read, and return the model's resolved path."""
    if model.path:
        path = Path(model.path)
        try:
            paths = [path.with_name(name) for name in split_names(path.name)]
            facts = read_facts(paths, vision=model.vision, with_capabilities=False)
            model.model_type, model.details = facts.type, facts.details
        except (StokerError, OSError) as error:
            model.fits, model.load_error = False, str(error)
    return _real_path(model)


@contextmanager
def _recording_refusal(preview: Preview) -> Iterator[None]:
    """Make an error the model's `load_error`, which names the model in place of a preview."""
    model = preview.model
    try:
        yield
    except StokerError as error:
        model.load_error = error.message
        if preview.path and not model.stored:
            for path in (preview.path.resolve(), preview.path):
                model.load_error = model.load_error.replace(str(path), model.id)


def _refuse_remote(context: RequestContext[Any], verb: str) -> None:
    if context.server.remote:
        raise AccessDeniedError(f"A remote client may not {verb} a model")


def _real_path(model: StoredModel) -> Path | None:
    return Path(model.path).resolve() if model.path else None


def _estimate_memory(weight_bytes: int) -> MemoryEstimate:
    size = int(weight_bytes * _MEMORY_PER_WEIGHT_BYTE)
    return MemoryEstimate(size, size)
