"""The worker's part of `stoker serve --check`: its plugins, and its models short of a load."""

from pathlib import Path

from stoker_engine.backend.native_log import start_backend
from stoker_engine.backend.weights import shape_of
from stoker_engine.plugins.registry import Plugins
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.store.files import open_gguf
from stoker_engine.store.integrity import Integrity
from stoker_engine.store.store import Store
from stoker_protocol.errors import StokerError
from stoker_protocol.settings import WorkerSettings


def find_fault(settings: WorkerSettings) -> str | None:
    start_backend()
    store = Store(Path(settings.home), offline=settings.offline)
    try:
        plugins = Plugins(settings.plugins)
        for wanted in Catalogue(settings.models, remote=False).offered():
            if wanted.integrity:
                Integrity.parse(wanted.integrity)
            if wanted.composition:
                plugins.engine(wanted.composition.engine)
            if store.may_download(wanted.source):
                continue
            if path := store.describe(wanted.source).path:
                shape_of(open_gguf(Path(path)).paths, wanted.options)
    except StokerError as error:
        return error.message
    return None
