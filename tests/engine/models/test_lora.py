"""LoRA adapters, compared with models that have the same deltas merged into their weights."""

import json
import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest

import stoker
from stoker.config import keys
from tests import tiny_models
from tests.engine.decoding.test_prefix_cache import ask_new_worker, long_chat  # noqa: F401
from tests.fake_hub import FakeHub
from tests.http_kit import GatewayProcess
from tests.kit import STOKER, chat, fold, kill, refusal, take

RANK, ALPHA = 4, 8.0
TARGETS = ("blk.0.attn_q.weight", "blk.0.attn_v.weight", "blk.1.ffn_down.weight", "output.weight")
FIXED = {"seed": 1, "max_tokens": 20, "ignore_eos": True}


def write_adapter(path, base, seed=0, *, targets=TARGETS, arch="llama", rank=RANK, edit=None):
    """Write a random adapter for a model, and return the delta of each tensor at scale 1."""
    shapes = {each.name: each.data.shape for each in gguf.GGUFReader(base).tensors}
    out, random, deltas = gguf.GGUFWriter(path, arch), np.random.default_rng(seed), {}
    out.add_type("adapter")
    out.add_string("adapter.type", "lora")
    out.add_float32("adapter.lora.alpha", ALPHA)
    for name in targets:
        rows, columns = shapes.get(name, (8, 8))
        a, b = (
            random.normal(0, 0.2, size).astype("<f4") for size in [(rank, columns), (rows, rank)]
        )
        out.add_tensor(f"{name}.lora_a", a)
        out.add_tensor(f"{name}.lora_b", b)
        deltas[name] = ALPHA / rank * b @ a
    if edit:
        edit(out)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return deltas


def merge(path, base, *scaled_deltas):
    reader = gguf.GGUFReader(shutil.copy(base, path), "r+")
    for tensor in reader.tensors:
        for deltas, scale in scaled_deltas:
            tensor.data[...] += scale * deltas.get(tensor.name, 0)
    reader.data.flush()
    return str(path)


def logprobs(client, model=None):
    answer = client.completions.create(
        model=model, prompt=list(range(40, 90)), max_tokens=1, logprobs=10
    )
    return list(answer.choices[0].logprobs.top_logprobs[0].values())


@pytest.fixture
def base(models):
    return models["dense"]


@pytest.fixture
def adapter(base, tmp_path):
    """The path of an adapter, and the path of the model that has it merged in."""
    deltas = write_adapter(path := tmp_path / "a.gguf", base)
    return str(path), merge(tmp_path / "merged.gguf", base, (deltas, 1))


def test_scaled_adapters_equal_their_merged_deltas(client, base, tmp_path, monkeypatch):
    first, second = (write_adapter(tmp_path / f"{i}.gguf", base, i) for i in (1, 2))
    merged, plain = merge(tmp_path / "m.gguf", base, (first, 1), (second, -0.5)), logprobs(client)
    monkeypatch.chdir(tmp_path)
    info = client.reload(base, lora_adapters=[Path("1.gguf"), {"name": "2.gguf", "scale": -0.5}])
    assert [each.name for each in info.lora_adapters] == [str(tmp_path / f"{i}.gguf") for i in "12"]
    assert logprobs(client) == pytest.approx(logprobs(client, merged), abs=1e-3)
    assert logprobs(client) != pytest.approx(plain, abs=0.1)
    client.reload(base)
    assert logprobs(client) == pytest.approx(plain, abs=1e-3)


def test_an_embedding_model_takes_an_adapter(client, models, tmp_path):
    base = models["embedder"]
    deltas = write_adapter(tmp_path / "a.gguf", base, targets=TARGETS[:2], arch="bert")
    plain, merged = (
        client.embeddings.create(model=each, input="abc").data[0].embedding
        for each in (base, merge(tmp_path / "m.gguf", base, (deltas, 1)))
    )
    client.reload(base, lora_adapters=tmp_path / "a.gguf")
    found = client.embeddings.create(model=base, input="abc").data[0].embedding
    assert found == pytest.approx(merged, abs=2e-3)
    assert found != pytest.approx(plain, abs=2e-2)


def test_clients_share_a_model_only_if_their_adapters_match(spawn, connect, base, adapter):
    owner = spawn(None)
    choices = [None, adapter[0], [{"name": adapter[0], "scale": 2}], [adapter[0]]]
    clients = [connect(owner.endpoint) for _ in choices]
    digests = [
        c.reload(base, lora_adapters=a).digest for c, a in zip(clients, choices, strict=True)
    ]
    answers = [tuple(logprobs(each)) for each in clients * 2]
    assert (len(set(digests)), digests[1]) == (3, digests[3])
    assert [answers[:4].index(pytest.approx(each, abs=1e-3)) for each in answers] == [
        0,
        1,
        2,
        1,
    ] * 2
    assert sorted(each.digest for each in owner.status().models) == sorted(digests[:3])


def test_a_replaced_adapter_replaces_its_copy_of_the_model(spawn, base, adapter, tmp_path):
    client = spawn()
    plain, old = (client.reload(base, lora_adapters=each).digest for each in (None, adapter[0]))
    write_adapter(tmp_path / "new", base, seed=1)
    os.replace(tmp_path / "new", adapter[0])
    new = client.reload(base, lora_adapters=adapter[0]).digest
    assert (new != old, [each.digest for each in client.status().models]) == (True, [plain, new])


def test_an_answer_resumes_only_with_the_same_adapter(spawn, base, adapter):
    client, options = spawn(None), FIXED | {"max_tokens": 900}
    client.reload(base, lora_adapters=adapter[0])
    expected = fold(chat(client, **options))
    chunks = take(stream := chat(client, **options), 1)
    kill(client)
    assert fold([*chunks, *stream]) == expected
    take(stream := chat(client, **options), 1)
    write_adapter(adapter[0], base, seed=1)
    kill(client)
    with pytest.raises(stoker.ModelChangedError):
        list(stream)


def test_the_disk_cache_is_not_shared_between_adapters(ask_new_worker, adapter):  # noqa: F811
    ask_new_worker(long_chat())
    answer, cached = ask_new_worker(long_chat(), lora_adapters=adapter[0])
    again, cached_again = ask_new_worker(long_chat(), lora_adapters=adapter[0])
    assert (again, cached, cached_again > 600) == (answer, 0, True)


def test_an_adapter_is_counted_in_the_memory_plan(spawn, base, tmp_path):
    write_adapter(path := tmp_path / "a.gguf", base, rank=256)
    size, client = sum(each.n_bytes for each in gguf.GGUFReader(path).tensors), spawn(None)
    entry = {"model_id": "tuned", "model": base, "overrides": {"lora_adapters": path}}
    client.set_app_config({"model_list": [entry]})
    plain = client.reload(base)
    planned, tuned = client.models.retrieve("tuned"), client.reload("tuned")
    assert (planned.loaded, planned.plan) == (None, tuned.plan)
    assert tuned.memory_bytes - plain.memory_bytes == size
    client.unload("tuned")
    assert [each.digest for each in client.status().models] == [plain.digest]


def test_an_adapter_is_downloaded_and_cannot_be_deleted_while_pinned(
    spawn, base, adapter, monkeypatch
):
    with closing(FakeHub()) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.repos["acme/lora"] = {"lora-F32.gguf": Path(adapter[0]).read_bytes()}
        hub.repos["acme/peft"] = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"0"}
        client = spawn(None)
        with pytest.raises(stoker.ModelLoadError, match=r"adapter acme/peft.*convert_lora_to_gguf"):
            client.reload(base, lora_adapters="acme/peft")
        client.reload(base, lora_adapters="acme/lora", pinned=True)
    assert logprobs(client) == pytest.approx(logprobs(client, adapter[1]), abs=1e-3)
    with pytest.raises(stoker.InvalidRequestError, match="pinned"):
        client.models.delete("acme/lora")


@pytest.mark.parametrize(
    ("options", "damage", "cause"),
    [
        ({"arch": "gemma3"}, None, "architecture gemma3, not llama"),
        ({"targets": ["blk.9.attn_q.weight"]}, None, "does not exist in base model"),
        ({"targets": []}, None, "no LoRA tensors"),
        ({"edit": lambda out: out.add_uint32("adapter.lora.alpha", 8)}, None, "not a float32"),
        ({"edit": lambda out: out.add_uint32("adapter.type", 1)}, None, "not a LoRA adapter"),
        (
            {"edit": lambda o: o.add_array("adapter.alora.invocation_tokens", [1])},
            None,
            "activated",
        ),
        ({}, lambda data: data[:-100], "truncated or damaged"),
        ({}, lambda data: data[:100], "truncated or damaged"),
        ({}, lambda data: b"<html>", "not a GGUF file"),
    ],
)
def test_a_damaged_or_foreign_adapter_is_refused(client, base, tmp_path, options, damage, cause):
    write_adapter(path := tmp_path / "bad.gguf", base, **options)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(stoker.ModelLoadError, match=f"LoRA adapter {path}.*{cause}"):
        client.reload(base, lora_adapters=path)


def test_other_mistakes_name_their_cause(client, base, adapter, tmp_path):
    wider = tiny_models.write(tmp_path / "wider.gguf", ffn=256)
    for model, given, cause in (
        (wider, adapter[0], "incorrect shape"),
        (base, base, "not a LoRA adapter"),
        (base, tmp_path, "convert_lora_to_gguf"),
        (base, tmp_path / "absent.gguf", "LoRA adapter.*does not exist"),
        (base, [{"name": adapter[0], "scale": float("nan")}], "scale"),
        (adapter[0], None, "name this file in `lora_adapters`"),
    ):
        with pytest.raises(stoker.StokerError, match=cause):
            client.reload(model, lora_adapters=given)


def test_ignored_tensors_are_reported(client, base, tmp_path):
    def add_norm(out):
        out.add_tensor("output_norm.weight", np.ones(tiny_models.WIDTH, "<f4"))

    write_adapter(path := tmp_path / "a.gguf", base, edit=add_norm)
    assert "ignores the norm tensors" in client.reload(base, lora_adapters=path).warnings[0]


def test_the_command_line_takes_an_adapter(base, adapter, tmp_path):
    def run(model, *flags):
        command = [
            *STOKER,
            "run",
            model,
            "Hi",
            "-o",
            "temperature=0",
            "-o",
            "max_tokens=12",
            *flags,
        ]
        return subprocess.check_output(command, cwd=tmp_path, stdin=subprocess.DEVNULL)

    assert run(base, "-o", "lora_adapters=a.gguf") == run(adapter[1]) != run(base)


def test_only_the_operator_chooses_a_served_models_adapters(
    connect, client, base, adapter, tmp_path, port
):
    for name in ("worker", "ada"):
        keys.generate(tmp_path / name)
    (config := tmp_path / "stoker.toml").write_text(f"""
        bind = "tcp://127.0.0.1:{port}"
        key = "worker.key_secret"
        allow = ["ada.key"]
        [[models]]
        model_id = "tuned"
        model = "{base}"
        overrides.lora_adapters = [{{ name = "a.gguf" }}]
        [[models]]
        model_id = "plain"
        model = "{base}"
    """)
    expected = {"tuned": logprobs(client, adapter[1]), "plain": logprobs(client, base)}
    with closing(GatewayProcess("serve", "--config", config)) as site:
        site.wait_until_ready()
        access = {"key": tmp_path / "ada.key_secret", "server_key": tmp_path / "worker.key"}
        ada = connect(f"tcp://127.0.0.1:{port}", **access)
        for name, values in expected.items():
            body = {"model": name, "prompt": list(range(40, 90)), "max_tokens": 1, "logprobs": 10}
            [choice] = json.loads(site.fetch("/v1/completions", body).text)["choices"]
            for found in (logprobs(ada, name), [*choice["logprobs"]["top_logprobs"][0].values()]):
                assert found == pytest.approx(values, abs=1e-3)
        assert logprobs(ada, base) == pytest.approx(expected["plain"], abs=1e-3)
        for name, given in (("plain", adapter[0]), (base, "absent.gguf"), ("tuned", [])):
            with pytest.raises(stoker.AccessDeniedError, match="may choose the adapters"):
                ada.reload(name, lora_adapters=given)
        assert [each.lora_adapters for each in ada.status().models] == [[], []]
    write_adapter(adapter[0], base, arch="gemma3")
    assert "architecture gemma3" in refusal("serve", "--check", "--config", config)
