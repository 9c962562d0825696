"""The worker's part of `stoker serve --check`: it checks the plugins and the models' headers."""

from contextlib import closing
from pathlib import Path

from stoker_engine.backend.fitting import Placement
from stoker_engine.backend.lora import inspect_adapter
from stoker_engine.backend.native_log import start_backend
from stoker_engine.backend.weights import Weights
from stoker_engine.plugins.registry import PluginRegistry
from stoker_engine.prompt.template_check import check_template
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.store.integrity import Integrity
from stoker_engine.store.store import Store
from stoker_protocol.errors import StokerError
from stoker_protocol.settings import WorkerSettings


def check_settings(settings: WorkerSettings) -> str | None:
    """Return the first error that would stop a worker with these settings, if there is one."""
    start_backend()
    store = Store(Path(settings.home), offline=settings.offline)
    try:
        plugins = PluginRegistry(settings.plugins)
        for spec in Catalogue(settings.models, remote=False).specs():
            if spec.integrity:
                Integrity.parse(spec.integrity)
            if spec.options.chat_template:
                check_template(spec.options.chat_template)
            if spec.engine_spec:
                plugins.engine(spec.engine_spec.engine)
            adapters = store.stored_adapters(spec.adapters)
            store.stored_draft(spec.draft_model)
            if store.may_download(spec.source):
                continue
            if path := store.describe(spec.source).path:
                files = spec.stored_files(store, Path(path))
                spec.loader(files).check_drafter()
                paths = files.paths
                with closing(Weights(paths, spec.options, Placement(), no_alloc=True)) as weights:
                    for adapter in adapters:
                        inspect_adapter(weights.handle, adapter.path)
    except StokerError as error:
        return error.message
    return None
