"""What a worker tells of a model before any download, compared with what a load then finds."""

import os
import queue
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import stoker
from stoker_engine.store.preview import copy_header
from stoker_engine.store.store import Store
from tests import tiny_models
from tests.cli_kit import output
from tests.engine.store.test_importer import write_checkpoint
from tests.engine.store.test_importer_bert import classifier, folder, update_json  # noqa: F401
from tests.fake_hub import FakeHub
from tests.kit import chat, eventually, fold, loaded


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A fake hub, and a client of a worker that downloads from it."""
    with closing(FakeHub()) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", hub.url)
        with stoker.spawn(home=tmp_path_factory.mktemp("home")) as client:
            yield hub, client


def files_of(path):
    return {each.name: each.read_bytes() for each in Path(path).iterdir() if each.is_file()}


def facts(model):
    return model.model_type, model.capabilities, model.details, model.plan


def assert_foretold(client, name):
    before = client.models.retrieve(name)
    assert (before.stored, before.fits, before.load_error) == (False, True, None)
    after = client.models.pull(name)
    assert (before.size, before.quantizations) == (after.size, after.quantizations)
    assert facts(before) == facts(after) == facts(client.reload(name))
    client.unload()
    [listed] = [each for each in client.models.list() if each.id == after.id]
    assert (listed.model_type, listed.details) == (after.model_type, after.details)
    return before


def test_a_gguf_model_is_described_from_its_header(served, models, tmp_path):
    hub, client = served
    template = "{% for m in messages %}{{ m.content }}{% endfor %}<think>"
    large = tiny_models.write(
        tmp_path / "m.gguf", ffn=4096, template=template, **tiny_models.VISION_TOKENS
    )
    projector = Path(models["vision"]).with_name("mmproj-vision.gguf").read_bytes()
    hub.repos["acme/eye"] = {
        "eye-Q4_K_M.gguf": Path(large).read_bytes(),
        "eye-Q8_0.gguf": b"",
        "mmproj-F16.gguf": projector,
    }
    hub.sent_bytes = 0
    client.models.retrieve("acme/eye")
    assert hub.sent_bytes < os.path.getsize(large) / 10
    model = assert_foretold(client, "acme/eye")
    assert (model.model_type, model.quantizations) == ("VLM", ["Q4_K_M", "Q8_0"])
    assert model.capabilities == ["completion", "chat", "tools", "reasoning", "vision"]


def test_a_rerankers_import_is_described_with_its_doubled_vocabulary(served, request):
    (hub, client), source = served, request.getfixturevalue("classifier")
    update_json(source / "config.json", id2label={"0": "LABEL_0"})
    hub.repos["acme/ranker"] = files_of(source)
    model = assert_foretold(client, "acme/ranker")
    assert (model.model_type, model.capabilities) == ("reranker", ["rerank"])
    assert "Q4_K_M" in model.quantizations
    assert client.models.retrieve(f"{source}:Q4_K_M").details.quantization == "Q4_K_M"


def unknown_architecture(models, _):
    return {"m.gguf": Path(models["dense"]).read_bytes().replace(b"llama", b"alpac")}


def truncated(models, _):
    return {"m.gguf": Path(models["dense"]).read_bytes()[:-1000]}


def unknown_checkpoint(_, source):
    write_checkpoint(source, architectures=["AlpacaForCausalLM"])
    return files_of(source)


def unknown_tensor(_, source):
    write_checkpoint(source)
    files = files_of(source)
    weights = files["model.safetensors"].replace(b"up_proj", b"up_what")
    return files | {"model.safetensors": weights}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (unknown_architecture, "unknown model architecture"),
        (truncated, "truncated or damaged"),
        (unknown_checkpoint, "architecture AlpacaForCausalLM"),
        (unknown_tensor, "up_what"),
    ],
)
def test_what_a_pull_or_a_load_refuses_does_not_fit(served, models, tmp_path, make, cause):
    (hub, client), name = served, f"acme/{make.__name__}"
    hub.repos[name] = make(models, tmp_path)
    model = client.models.retrieve(name)
    assert (model.fits, model.plan, cause in model.load_error) == (False, None, True)
    assert "stoker-preview" not in model.load_error
    with pytest.raises(stoker.ModelLoadError, match=cause):
        client.reload(name)


def test_show_gives_the_facts_or_the_refusal(served, models, tmp_path, monkeypatch):
    hub, client = served
    monkeypatch.setenv("STOKER_ENDPOINT", client.endpoint)
    hub.repos["acme/shown"] = {"m-Q8_0.gguf": Path(models["embedder"]).read_bytes()}
    hub.repos["acme/refused"] = unknown_checkpoint(models, tmp_path)
    rows = [line.split() for line in output("show", "acme/shown").splitlines()]
    for row in (
        "type embedding",
        "trained context 512",
        "quantizations Q8_0",
        "fits in memory yes",
    ):
        assert row.split() in rows
    refused = output("show", "acme/refused")
    assert ("cannot load" in refused, "fits" in refused) == (True, False)


def test_a_model_that_the_disk_cannot_hold_does_not_fit(monkeypatch, tmp_path):
    write_checkpoint(tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with Store(tmp_path / "home", offline=True).preview(str(tmp_path), print) as preview:
        assert "disk space" in preview.model.load_error
    assert not preview.path.exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<html>" * 9, "not a GGUF file"),
        (b"GGUF\1\0\0\0" + bytes(40), "version 1"),
        (b"GGUF\3\0\0\0" + bytes(8) + b"\1" + bytes(7) + b"\xff" * 30, "ends within its header"),
        (b"GGUF\3\0\0\0" + bytes(8) + b"\1" + bytes(15) + b"\x63" + bytes(30), "the type 99"),
    ],
)
def test_a_bad_header_is_refused_with_its_cause(tmp_path, data, cause):
    with pytest.raises(stoker.ModelLoadError, match=cause):
        copy_header("m.gguf", len(data), lambda at, n: data[at : at + n], tmp_path / "m.gguf")


def test_a_pull_runs_beside_chats_in_a_child_whose_death_fails_only_the_pull(served, models):
    (hub, client), progress = served, queue.Queue()
    hub.repos["acme/slow"] = {"m.gguf": Path(models["dense"]).read_bytes() + bytes(2**24)}
    client.reload(models["dense"])
    worker, hub.stall = psutil.Process(client.status().pid), "body"
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(client.models.pull, "acme/slow", on_progress=progress.put)
        eventually(lambda: progress.get(timeout=30).completed)
        [child] = worker.children()
        assert child.nice() >= 10
        assert fold(chat(client, max_tokens=5, ignore_eos=True)).usage[1] == 5
        child.kill()
        assert isinstance(pull.exception(), stoker.DownloadError)
    hub.stall = None
    assert client.models.pull("acme/slow").stored
    assert (loaded(client), client.status().pid) == (["dense"], worker.pid)
