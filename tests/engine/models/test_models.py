"""Loading, downloading and managing models through a real worker."""

import hashlib
import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import stoker
from stoker_engine.backend import devices
from stoker_engine.backend.native_log import start_backend
from stoker_engine.models.loading import ModelLoader
from stoker_engine.store.files import open_gguf
from stoker_protocol.options import ChatOptions
from tests import tiny_models
from tests.engine.store.test_store import edit_in_place
from tests.fake_hub import COMMIT, FakeHub
from tests.kit import ENDLESS, chat, eventually, fold, is_idle, take

FIXED = {"seed": 1, "max_tokens": 20, "ignore_eos": True}


@pytest.fixture
def hub(monkeypatch, models):
    with closing(FakeHub()) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        server.repos["acme/tiny"] = {
            "README.md": b"",
            "tiny-Q8_0.gguf": Path(models["hybrid"]).read_bytes(),
            "tiny-Q4_K_M.gguf": Path(models["dense"]).read_bytes(),
        }
        yield server


def loaded(client):
    return [each.model_id for each in client.status().models]


def test_a_split_model_answers_like_the_unsplit_one(client, tmp_path):
    first = tiny_models.write(tmp_path / "split.gguf", split=8)
    assert fold(chat(client, model=first, **FIXED)) == fold(chat(client, **FIXED))
    os.remove(first.replace("00001-of", "00002-of"))
    with pytest.raises(stoker.ModelNotFoundError, match="Part 2 of 3"):
        client.reload(first)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"<html>", "not a GGUF file"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:2000], "truncated"),
        (lambda data: data[:-1000], "truncated"),
        (lambda data: data.replace(b"llama", b"vicun"), "unknown model architecture"),
    ],
)
def test_a_damaged_model_fails_with_its_cause_and_other_models_still_work(
    client, models, tmp_path, damage, cause
):
    (path := tmp_path / "bad.gguf").write_bytes(damage(Path(models["dense"]).read_bytes()))
    with pytest.raises(stoker.ModelLoadError, match=f"bad.gguf.*{cause}"):
        client.reload(path)
    assert fold(chat(client, model=models["dense"], **FIXED)).usage[1] == 20


@pytest.mark.parametrize("name", ["/no/such.gguf", "nothing", "acme/absent", "a\0b", "x" * 4000])
def test_a_missing_model_is_not_found(client, name):
    with pytest.raises(stoker.ModelNotFoundError):
        client.reload(name)


def test_the_default_context_is_the_trained_one_up_to_32768(client, tmp_path):
    for trained, expected in ((100, 100), (2**20, 32768)):
        model = tiny_models.write(tmp_path / f"{trained}.gguf", context=trained)
        assert client.reload(model).context_size == expected


def test_the_default_context_is_lowered_to_fit_and_a_chosen_one_is_refused(models, monkeypatch):
    start_backend()
    memory = psutil.virtual_memory()._replace(available=4 * 2**20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    files = open_gguf(Path(models["dense"]))
    with closing(ModelLoader(files, ChatOptions(gpu_layers=0)).load()) as model:
        assert 2048 <= model.context_size < 4096  # A token takes 1 KiB.
    with pytest.raises(stoker.ModelLoadError, match="8000 tokens does not fit"):
        ModelLoader(files, ChatOptions(gpu_layers=0, context_window_size=8000)).load()


def test_an_impossible_context_is_refused_with_its_size(client, models):
    with pytest.raises(stoker.ModelLoadError, match=r"does not fit.*needs 2048.00 GiB"):
        client.reload(models["dense"], context_window_size=2**31 - 1)


def test_the_device_is_reported_with_a_warning_if_a_gpu_was_wanted(client, models):
    start_backend()
    info = client.reload(models["dense"], gpu_layers=-1)
    if devices.find_gpus():
        assert (info.device != "CPU", info.gpu_layers > 0, info.warnings) == (True, True, [])
    else:
        assert (info.device, info.gpu_layers) == ("CPU", 0)
        assert "A GPU was wanted" in info.warnings[0]


def test_requests_that_wait_for_one_model_share_its_load(spawn, faults, models, tmp_path):
    client = spawn("dense", {"log_level": "INFO"}, log_file=tmp_path / "log")
    reports = [[] for _ in range(4)]
    streams = [chat(client, model=models["slow"], on_progress=e.append, **FIXED) for e in reports]
    assert fold(chat(client, **FIXED)).usage[1] == 20
    assert loaded(client) == [models["dense"]]
    for stream, progress in zip(streams, reports, strict=True):
        assert fold(stream).usage[1] == 20
        assert "load" in {each.stage for each in progress}
    client.reload(models["slow"], context_window_size=512, temperature=0)
    client.close()
    assert (tmp_path / "log").read_text().count(f"Loaded {models['slow']}") == 1


def test_an_unloaded_model_is_evicted_when_its_last_request_ends(spawn, connect, models):
    client = spawn()
    other = connect(client.endpoint)
    stream = chat(other, model=models["dense"], **ENDLESS)
    take(stream, 1)
    client.unload()
    other.unload()
    take(stream, 300)
    stream.close()
    eventually(lambda: loaded(client) == [])
    assert fold(chat(client, **FIXED)).usage[1] == 20


def test_a_model_that_differs_in_one_byte_is_another_model(spawn, models, tmp_path):
    path = Path(tiny_models.write_embedder(tmp_path / "large.gguf", context=30_000))
    client = spawn(None)
    first = client.reload(path, context_window_size=64).digest
    edit_in_place(path, 2**20 + 7)
    second = client.reload(path, context_window_size=64).digest
    assert (first != second, [each.digest for each in client.status().models]) == (True, [second])
    edit_in_place(path, 2**20 + 7)  # The worker detects this edit without a reload.
    client.embeddings.create(input="a")
    assert [each.digest for each in client.status().models] == [first]


def test_a_second_copy_has_the_digest_of_the_current_file(spawn, connect, models, tmp_path):
    path = shutil.copy(models["dense"], tmp_path / "a.gguf")
    client = spawn(None)
    client.reload(path, context_window_size=256)
    expected = client.reload(models["hybrid"]).digest
    os.replace(shutil.copy(models["hybrid"], tmp_path / "new"), path)
    fold(chat(connect(client.endpoint), model=str(path), **FIXED))
    assert [each.digest for each in client.status().models] == [expected, expected]


def test_a_repository_is_downloaded_once_with_progress(spawn, hub, models):
    client, reports = spawn(None), []
    info = client.reload("hf.co/acme/tiny", on_progress=reports.append)
    assert info.digest == client.reload(models["dense"]).digest
    last = [each for each in reports if each.stage == "download"][-1]
    assert (last.progress, last.completed) == (1, os.path.getsize(models["dense"]))
    assert client.reload("acme/tiny:q8_0").digest == client.reload(models["hybrid"]).digest
    assert spawn(None, offline=True).reload("acme/tiny:Q4_K_M").digest == info.digest
    assert hub.downloads == [("tiny-Q4_K_M.gguf", 0), ("tiny-Q8_0.gguf", 0)]


def test_a_split_download_resumes_where_its_connection_dropped(spawn, hub, tmp_path):
    tiny_models.write(tmp_path / "big-F32.gguf", split=8)
    hub.repos["acme/big"] = {f"F32/{each.name}": each.read_bytes() for each in tmp_path.iterdir()}
    hub.drop_after = 100_000
    assert fold(chat(spawn("acme/big"), **FIXED)).usage[1] == 20
    assert ("F32/big-F32-00001-of-00003.gguf", 100_000) in hub.downloads


def test_hub_errors_name_their_cause(spawn, hub):
    client = spawn(None)
    for name, cause in (
        ("acme/tiny:Q2_K", "It has: Q4_K_M, Q8_0"),
        ("acme/tiny@v9", "no revision v9"),
        ("acme/absent", "has no acme/absent"),
    ):
        with pytest.raises(stoker.ModelNotFoundError, match=cause):
            client.reload(name)
    hub.damage = True
    with pytest.raises(stoker.DownloadError, match="damaged"):
        client.reload("acme/tiny")
    hub.damage = False
    assert client.reload("acme/tiny").context_size == 8192
    hub.close()
    with pytest.raises(stoker.DownloadError, match="Cannot download acme/tiny"):
        client.reload("acme/tiny:Q8_0")


def test_a_store_of_format_1_opens_and_a_newer_one_is_refused(spawn, home, models):
    repo = home / "models" / "hub" / "acme" / "tiny"
    (repo / COMMIT).mkdir(parents=True)
    (repo / COMMIT / "a.gguf").symlink_to(models["dense"])
    reference = {"version": 1, "id": "acme/tiny:A", "commit": COMMIT, "files": ["a.gguf"]}
    (repo / "main@.json").write_text(json.dumps(reference))
    (repo / "main@Q8_0.json").write_text(json.dumps({"version": 2}))
    client = spawn("Acme/Tiny", offline=True)
    with pytest.raises(stoker.ModelLoadError, match="newer Stoker"):
        client.reload("acme/tiny:Q8_0")


def test_a_client_can_describe_pull_list_and_delete_a_model(hub, spawn, models, open_wire):
    client, progress = spawn(None), []
    described = client.models.retrieve("acme/tiny")
    assert (described.size, described.stored, described.fits) == (
        os.path.getsize(models["dense"]),
        False,
        True,
    )
    assert client.models.list() == []
    assert client.models.pull("acme/tiny", on_progress=progress.append).stored
    assert (progress[-1].stage, loaded(client)) == ("download", [])
    assert [each["id"] for each in open_wire(client.endpoint).call("listModels")] == [described.id]
    with chat(client, model="acme/tiny", **ENDLESS) as stream:
        take(stream, 1)
        with pytest.raises(stoker.InvalidRequestError, match="in use"):
            client.models.delete(described.id)
    eventually(lambda: is_idle(client))
    client.models.delete(described.id)
    assert (client.models.list(), loaded(client)) == ([], [])


def test_a_delete_whose_reply_is_lost_in_a_crash_succeeds(hub, faults, spawn):
    faults(crash_after_delete=1)
    client = spawn()
    client.completions.create(prompt="a", max_tokens=1, durable="report")
    stored = client.models.pull("acme/tiny")
    for resource, name in [(client.answers, "report"), (client.models, stored.id)]:
        worker = client.status().worker_id
        resource.delete(name)
        assert resource.list() == []
        assert client.status().worker_id != worker
        with pytest.raises(LookupError):
            resource.delete(name)


def test_a_catalogue_is_limited_in_size_and_depth(client, models):
    chain = [{"model_id": f"m{i}", "model": f"m{i + 1}"} for i in range(9_999)]
    chain.append({"model_id": "m9999", "model": models["dense"]})
    with pytest.raises(stoker.InvalidRequestError, match="10000"):
        client.set_app_config({"model_list": [*chain, {"model_id": "more", "model": "m0"}]})
    client.set_app_config({"model_list": chain})
    assert fold(chat(client, model="m9968", **FIXED)) == fold(chat(client, **FIXED))
    with pytest.raises(stoker.InvalidRequestError, match="more than 32 catalogue entries"):
        client.reload("m0")


def test_a_catalogue_entrys_integrity_and_type_are_checked(client, models):
    digest = hashlib.sha256(Path(models["dense"]).read_bytes()).hexdigest()
    overrides = {"right": {"integrity": digest}, "wrong": {"integrity": "0" * 64}}
    overrides["wrong_type"] = {"model_type": "VLM"}
    entries = [
        {"model_id": name, "model": models["dense"], **each} for name, each in overrides.items()
    ]
    client.set_app_config({"model_list": entries})
    assert fold(chat(client, model="right", **FIXED))
    with pytest.raises(stoker.DownloadError, match=digest):
        fold(chat(client, model="wrong"))
    with pytest.raises(stoker.ModelLoadError, match="not VLM"):
        client.reload("wrong_type")
