"""The fixtures that all tests share: tiny models, real workers, clients and gateways."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import platformdirs
import pytest
from hypothesis import settings

import stoker
from tests import FAULTS, tiny_models
from tests.http_kit import GatewayProcess
from tests.kit import STOKER, Wire, spawn_obedient

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """An empty STOKER_HOME for each test. Its path is short enough for an ipc socket."""
    with tempfile.TemporaryDirectory(prefix="stoker") as folder:
        monkeypatch.setenv("STOKER_HOME", folder)
        monkeypatch.delenv("STOKER_ENDPOINT", raising=False)
        monkeypatch.delenv("STOKER_API_KEY", raising=False)
        yield Path(folder)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The paths of the tiny models, by kind. "slow" and "crashes" need the `faults` fixture."""
    folder = tmp_path_factory.mktemp("models")
    paths = {
        kind: tiny_models.write(folder / f"{kind}.gguf", architecture)
        for kind, architecture in tiny_models.KINDS.items()
    }
    for fault in ("slow", "crashes"):
        paths[fault] = str(shutil.copy(paths["dense"], folder / f"{fault}.gguf"))
    paths["embedder"] = tiny_models.write_embedder(folder / "embedder.gguf")
    (vision := folder / "vision").mkdir()
    paths["vision"] = tiny_models.write(vision / "vision.gguf", **tiny_models.VISION_TOKENS)
    tiny_models.write_projector(vision / "mmproj-vision.gguf")
    return paths


@pytest.fixture(scope="session")
def drafted_models(models, tmp_path_factory):
    """A model of each kind with a draft model of that kind, and one with an MTP head."""
    folder = tmp_path_factory.mktemp("drafts")
    pairs = {
        kind: (models[kind], tiny_models.write_draft(folder / f"draft-{kind}.gguf", architecture))
        for kind, architecture in tiny_models.KINDS.items()
    }
    return pairs | {"mtp": (tiny_models.write_with_mtp_head(folder / "mtp.gguf"), None)}


@pytest.fixture(params=tiny_models.KINDS)
def each_model(request, models):
    return models[request.param]


@pytest.fixture(scope="session")
def real_home():
    """A STOKER_HOME that is kept between runs, so that real models are downloaded once."""
    return platformdirs.user_cache_path("stoker-tests")


@pytest.fixture(scope="session")
def endpoint():
    """The endpoint of a worker that is shared by all tests that do not kill or reconfigure it."""
    with (
        tempfile.TemporaryDirectory(prefix="stoker") as folder,
        stoker.spawn(home=folder, offline=True) as owner,
    ):
        pid = owner.status().pid
        yield owner.endpoint
        assert owner.status().pid == pid, "A test killed the shared worker"


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(cleanup):
    return lambda *args, **keywords: cleanup.enter_context(stoker.connect(*args, **keywords))


@pytest.fixture
def client(connect, endpoint, models):
    """A client of the shared worker, with the dense model loaded."""
    connected = connect(endpoint)
    connected.reload(models["dense"])
    return connected


@pytest.fixture
def open_wire(cleanup):
    return lambda *args, **keywords: cleanup.enter_context(closing(Wire(*args, **keywords)))


@pytest.fixture
def faults(monkeypatch):
    """Installs tests/faults in the workers that start later. Call it to set fault variables."""
    monkeypatch.setenv("PYTHONPATH", str(FAULTS), prepend=os.pathsep)

    def configure(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name.upper(), str(value))

    return configure


@pytest.fixture(scope="module")
def obedient(models):
    """A client whose worker follows `kit.script`. The tests of one file share it."""
    with spawn_obedient() as client:
        client.reload(models["dense"])
        yield client


@pytest.fixture
def spawn(cleanup, models):
    """Starts a private worker with a model loaded, and returns its client."""

    def start(model="dense", config=None, **keywords):
        spawned = stoker.spawn(config=config, **keywords)
        cleanup.enter_context(spawned)
        if model:
            spawned.reload(models.get(model, model))
        return spawned

    return start


@pytest.fixture
def command(cleanup):
    """Starts a `stoker` command in the background."""

    def start(*arguments, **options):
        process = cleanup.enter_context(
            subprocess.Popen([*STOKER, *map(str, arguments)], **options)
        )
        cleanup.callback(process.kill)
        return process

    return start


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def serve(cleanup, models, tmp_path):
    """Starts `stoker serve --http` with the model `tiny`. `toml` is the rest of its config."""

    def start(*flags, toml="", model="dense"):
        entry = f'[[models]]\nmodel_id = "tiny"\nmodel = "{models[model]}"'
        (config := tmp_path / "stoker.toml").write_text(f"{toml}\n{entry}")
        return cleanup.enter_context(closing(GatewayProcess("serve", "--config", config, *flags)))

    return start
