"""Describes models for a client, without downloading or loading their weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from stoker_engine.backend.model_summary import read_summary
from stoker_engine.models.facts import model_type, read_capabilities
from stoker_engine.pool.budget import MemoryEstimate
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.runtime.jobs import ProgressCallback, run_cancellable
from stoker_engine.server.context import RequestContext
from stoker_engine.store.files import open_gguf, split_names
from stoker_engine.store.preview import Preview
from stoker_protocol.errors import ModelLoadError, StokerError
from stoker_protocol.results import StoredModel, describe_suspensions

# A list of models plans no loads, and estimates each KV cache as a tenth of the weights.
_MEMORY_PER_WEIGHT_BYTE = 1.1


async def describe_stored(context: RequestContext[Any]) -> list[StoredModel]:
    """List the store, with what each model's header says of it."""
    pool, threads = context.server.pool, context.session.store_threads
    models = await threads.run(pool.store.list_models)
    for model in models:
        path = await threads.run(partial(_add_summary, model))
        size = int((model.size + model.download_size) * _MEMORY_PER_WEIGHT_BYTE)
        model.fits = not model.load_error and pool.can_fit(MemoryEstimate(size, size))
        model.loaded = pool.describe_file(path) if path else None
    return models


async def describe(context: RequestContext[Any], spec: ModelSpec) -> StoredModel:
    """Describe one model as a load would find it, or say why a load would fail."""
    server = context.server
    with ExitStack() as previews:

        def inspect(report: ProgressCallback) -> tuple[Preview, Path | None]:
            preview = previews.enter_context(server.pool.store.preview(spec.source, report))
            _add_facts(preview, spec)
            return preview, Path(preview.model.path).resolve() if preview.model.path else None

        async with context.session.store_threads.slot():
            preview, path = await run_cancellable(inspect, lambda *_: None)
            model = preview.model
            model.loaded = server.pool.describe_file(path, spec.adapters) if path else None
            if model.load_error or not preview.path:
                model.fits = False
            elif model.loaded:
                model.fits, model.plan = True, model.loaded.plan
            elif suspensions := server.suspensions.active:  # A plan would use the GPUs.
                model.load_error = describe_suspensions(suspensions)
            else:
                with _recording_refusal(preview):
                    model.plan = await server.pool.plan_load(spec, preview.path, preview.projector)
                model.fits = model.plan is not None
    if server.remote:
        model.id, model.path, model.quantizations = spec.name, None, []
        if model.fits is False:  # A refusal may name the worker's files.
            model.load_error = None
    return model


def _add_summary(model: StoredModel) -> Path | None:
    """Add a listed model's type and details, and return its resolved path."""
    if not model.path:
        return None
    path = Path(model.path)
    try:
        summary = read_summary([path.with_name(name) for name in split_names(path.name)])
        model.model_type, model.details = model_type(summary, vision=model.vision), summary.details
    except ModelLoadError as error:
        model.load_error = error.message
    return path.resolve()


def _add_facts(preview: Preview, spec: ModelSpec) -> None:
    model = preview.model
    if preview.path:
        with _recording_refusal(preview):
            paths = open_gguf(preview.path).paths
            summary = read_summary(paths)
            kind = model_type(summary, vision=model.vision, embeds=spec.embeds)
            model.model_type, model.details = kind, summary.details
            model.capabilities = read_capabilities(paths, kind, spec.options.chat_template)
            spec.check_type(kind)


@contextmanager
def _recording_refusal(preview: Preview) -> Iterator[None]:
    """Make an error the model's `load_error`, which names the model in place of its preview."""
    model = preview.model
    try:
        yield
    except StokerError as error:
        model.load_error = error.message
        if preview.path and not model.stored:
            for path in (preview.path.resolve(), preview.path):
                model.load_error = model.load_error.replace(str(path), model.id)
