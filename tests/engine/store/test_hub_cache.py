"""Models whose files huggingface_hub has already put in its cache."""

import shutil
from contextlib import closing
from pathlib import Path

import huggingface_hub
import pytest

import stoker
from tests import tiny_models
from tests.engine.store.test_importer import write_checkpoint
from tests.engine.store.test_store import edit_in_place
from tests.fake_hub import FakeHub
from tests.kit import chat, fold

MODEL = "tiny-Q4_K_M.gguf"


@pytest.fixture
def hub(monkeypatch, models, tmp_path):
    with closing(FakeHub()) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        server.repos["Acme/Tiny"] = server.repos["acme/tiny"] = {
            MODEL: Path(models["dense"]).read_bytes(),
            "tiny-Q8_0.gguf": Path(models["hybrid"]).read_bytes(),
        }
        yield server


@pytest.fixture
def cache(hub, tmp_path):
    """Downloads files of Acme/Tiny into the cache, and returns the path of the first."""

    def download(*names):
        options = {"endpoint": hub.url, "cache_dir": tmp_path / "cache"}
        paths = [huggingface_hub.hf_hub_download("Acme/Tiny", each, **options) for each in names]
        hub.downloads.clear()
        return Path(paths[0])

    return download


def publish(hub, folder):
    """Make a folder's files the repository's only ones, and return their names."""
    hub.repos["acme/tiny"].clear()
    hub.repos["acme/tiny"] |= {each.name: each.read_bytes() for each in sorted(folder.iterdir())}
    return list(hub.repos["acme/tiny"])


def change_times(folder):
    return {each: each.lstat().st_ctime_ns for each in folder.rglob("*")}


def answer(client, model):
    return fold(chat(client, model=model, seed=1, max_tokens=8, ignore_eos=True))


@pytest.mark.parametrize("state", ["online", "newer commit", "offline", "hub down"])
def test_a_cached_file_is_used_in_place_and_never_changed(
    hub, cache, spawn, home, models, tmp_path, state
):
    path, before = cache(MODEL), change_times(tmp_path / "cache")
    if state == "newer commit":
        hub.revisions["main"] = "02" * 20
    if state == "hub down":
        hub.close()
    client = spawn(None, offline=state == "offline")
    assert client.models.retrieve("acme/tiny").download_size == 0
    assert answer(client, "acme/tiny") == answer(client, models["dense"])
    assert [(each.id, each.path) for each in client.models.list()] == [
        ("acme/tiny:Q4_K_M", str(path))
    ]
    assert (hub.downloads, list(home.rglob("*.gguf*"))) == ([], [])
    client.models.delete("acme/tiny")
    assert (client.models.list(), change_times(tmp_path / "cache")) == ([], before)


def test_a_file_that_is_removed_from_the_cache_is_downloaded(hub, cache, spawn, home, tmp_path):
    path, client = cache(MODEL), spawn("acme/tiny")
    expected = answer(client, "acme/tiny")
    shutil.rmtree(tmp_path / "cache")
    assert (answer(client, "acme/tiny"), client.models.list()) == (expected, [])
    offline = spawn(None, offline=True)
    with pytest.raises(stoker.ModelNotFoundError, match=f"{path} has been removed"):
        offline.reload("acme/tiny")
    assert Path(client.models.pull("acme/tiny").path).is_relative_to(home)
    assert (answer(offline, "acme/tiny:Q4_K_M"), hub.downloads) == (expected, [(MODEL, 0)])


@pytest.mark.parametrize("fault", ["damaged", "outdated"])
def test_a_cached_file_that_differs_from_the_hubs_is_not_used(hub, cache, spawn, fault):
    path, files = cache(MODEL), hub.repos["acme/tiny"]
    if fault == "damaged":
        edit_in_place(path, len(files[MODEL]) - 1)
        with pytest.raises(stoker.DownloadError, match="cache is damaged"):
            spawn("acme/tiny", offline=True)
    else:
        hub.revisions["main"], files[MODEL] = "02" * 20, files[MODEL][:-1] + b"\1"
    assert Path(spawn(None).models.pull("acme/tiny").path).read_bytes() == files[MODEL]
    assert path.read_bytes() != files[MODEL]


def test_offline_a_name_selects_only_among_the_cached_files(hub, cache, spawn):
    cache("tiny-Q8_0.gguf")
    offline = spawn(None, offline=True)
    with pytest.raises(stoker.ModelNotFoundError, match="offline"):
        offline.reload("acme/tiny:Q4_K_M")
    offline.reload("acme/tiny:Q8_0")
    assert spawn(None).models.pull("acme/tiny").id == "acme/tiny:Q4_K_M"


def test_only_the_projector_of_a_cached_split_model_is_downloaded(hub, cache, spawn, tmp_path):
    (folder := tmp_path / "repo").mkdir()
    tiny_models.write(folder / "eye-F32.gguf", split=8, **tiny_models.VISION_TOKENS)
    tiny_models.write_projector(folder / "mmproj-F16.gguf")
    *parts, projector = publish(hub, folder)
    cache(*parts)
    client = spawn(None)
    size = (folder / projector).stat().st_size
    assert client.models.retrieve("acme/tiny").download_size == size
    hub.downloads.clear()  # That has read the projector's header.
    assert client.reload("acme/tiny").digest == client.reload(folder / parts[0]).digest
    assert hub.downloads == [(projector, 0)]


@pytest.mark.parametrize("offline", [False, True])
def test_a_checkpoint_is_imported_from_the_cache(hub, cache, spawn, tmp_path, offline):
    (folder := tmp_path / "repo").mkdir()
    write_checkpoint(folder)
    cache(*publish(hub, folder))
    client, before = spawn(None, offline=offline), change_times(tmp_path / "cache")
    assert client.reload("acme/tiny").digest == client.reload(folder).digest
    assert ("model.safetensors", 0) not in hub.downloads
    assert change_times(tmp_path / "cache") == before
    shutil.rmtree(tmp_path / "cache")
    assert client.models.retrieve("acme/tiny").stored
