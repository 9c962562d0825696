"""Fitting and offloading on a device with little memory: `make test-rpc-gpu`."""

import os
import socket
import subprocess
from contextlib import closing

import pytest

import stoker
from tests import rpc_gpu, tiny_models
from tests.engine.models.test_lora import logprobs as top_logprobs
from tests.engine.models.test_lora import merge, write_adapter
from tests.kit import STOKER, chat, eventually, fold, say, take

pytestmark = pytest.mark.rpc_gpu

MIB, LAYERS = 2**20, 12
FIXED = {"seed": 1, "max_tokens": 24, "ignore_eos": True}
# Each has about 3 MiB of weights in a layer. The mixture of experts has 6 MiB.
SHAPES = {
    "dense": {"arch": "llama", "ffn": 4096},
    "sliding": {"arch": "gemma3", "ffn": 8192},
    "hybrid": {"arch": "lfm2", "ffn": 4096},
    "experts": {"arch": "llama", "ffn": 512, "experts": 16},
    "mtp": {"arch": "llama", "ffn": 4096, "mtp_layers": 1},
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    return {
        kind: tiny_models.write(folder / f"{kind}.gguf", layers=LAYERS, context=32768, **shape)
        for kind, shape in SHAPES.items()
    }


@pytest.fixture(scope="module")
def programs():
    return rpc_gpu.build()


@pytest.fixture
def add_gpu(programs, cleanup, monkeypatch, tmp_path):
    """Start a GPU of this many MiB. Workers that start later have it."""
    (library, server), listing = programs, tmp_path / "gpus"

    def start(mebibytes, reported=None):
        sizes = (mebibytes * MIB, (reported or mebibytes) * MIB)
        gpu = cleanup.enter_context(closing(rpc_gpu.RpcGpu(server, tmp_path, *sizes)))
        with listing.open("a") as file:
            print(gpu.endpoint, file=file)
        monkeypatch.setenv("PYTHONPATH", str(rpc_gpu.FOLDER), prepend=os.pathsep)
        monkeypatch.setenv("RPC_GPU_LIBRARY", str(library))
        monkeypatch.setenv("RPC_GPU_LIST", str(listing))
        return gpu

    return start


def answers(client):
    """A long prompt, and then another that shares most of it, with their log probabilities."""
    prompts = [[3, *b"abcdefg" * 100, *ending] for ending in (b"one", b"and another")]
    choices = [client.completions.create(prompt=p, logprobs=0, **FIXED).choices[0] for p in prompts]
    logprobs = [each for choice in choices for each in choice.logprobs.token_logprobs]
    return [choice.text for choice in choices], logprobs


def assert_answers_as_on_the_cpu(client, model):
    texts, logprobs = answers(client)
    client.unload()
    assert client.reload(model, gpu_layers=0).device == "CPU"
    cpu_texts, cpu_logprobs = answers(client)
    assert (texts, logprobs) == (cpu_texts, pytest.approx(cpu_logprobs, abs=1e-3))


def assert_used_as_planned(gpu, use):
    assert gpu.used_bytes == pytest.approx(use.total_bytes, rel=0.02)


@pytest.mark.parametrize("kind", ["dense", "sliding", "hybrid"])
def test_a_model_that_does_not_fit_gives_up_layers_and_keeps_a_useful_context(
    add_gpu, spawn, large, kind
):
    gpu, client = add_gpu(128), spawn(None)
    planned = client.models.retrieve(large[kind]).plan
    assert gpu.used_bytes == 0
    info = client.reload(large[kind])
    assert (info.plan, info.context_size >= 8192) == (planned, True)
    assert 2 < info.gpu_layers <= LAYERS
    assert f"Only {info.gpu_layers} of 13 layers are on the GPU." in info.warnings
    assert_used_as_planned(gpu, info.plan.devices[0])
    assert gpu.used_bytes > 100 * MIB  # Of the 112 that are left beside the margin.
    assert_answers_as_on_the_cpu(client, large[kind])


def test_experts_go_to_ram_before_any_attention_does(add_gpu, spawn, large):
    gpu, client = add_gpu(160), spawn(None)
    info = client.reload(large["experts"])
    assert (info.gpu_layers, info.context_size >= 8192) == (LAYERS + 1, True)
    assert 0 < (count := info.plan.cpu_expert_layers) < LAYERS
    assert f"The experts of {count} of 12 layers are in RAM." in info.warnings
    assert_used_as_planned(gpu, info.plan.devices[0])
    assert gpu.used_bytes > (140 - 7) * MIB  # One more layer's experts would not fit.
    assert_answers_as_on_the_cpu(client, large["experts"])


def test_the_experts_in_ram_can_be_chosen(add_gpu, spawn, large):
    gpu, client, weights = add_gpu(1024), spawn(None), {}
    for count in (0, 5, -1):
        info = client.reload(large["experts"], cpu_expert_layers=count, context_window_size=512)
        weights[info.plan.cpu_expert_layers] = info.plan.devices[0].weight_bytes
        assert info.warnings == []
        assert_used_as_planned(gpu, info.plan.devices[0])
        client.unload()
        eventually(lambda: gpu.used_bytes == 0)
    assert (weights[0] - weights[5], weights[0] - weights[12]) == (30 * MIB, 72 * MIB)


def test_a_model_that_just_fits_keeps_every_layer_and_a_shorter_context(add_gpu, spawn, large):
    add_gpu(200)
    info = spawn(None).reload(large["dense"])
    assert (info.gpu_layers, 8192 <= info.context_size < 32768) == (LAYERS + 1, True)
    assert info.warnings == [
        f"The context is lowered to {info.context_size} tokens, to fit in memory."
    ]


def test_a_chosen_context_costs_layers_and_chosen_layers_are_refused(add_gpu, spawn, large):
    add_gpu(200)
    client = spawn(None)
    info = client.reload(large["dense"], context_window_size=16384)
    assert (info.context_size, 0 < info.gpu_layers < LAYERS) == (16384, True)
    with pytest.raises(stoker.ModelLoadError, match=r"does not fit in RPC0.*`gpu_layers` unset"):
        client.reload(large["dense"], context_window_size=16384, gpu_layers=-1)


def test_a_sliding_window_model_gets_its_whole_context_where_a_dense_one_cannot(
    add_gpu, spawn, large
):
    add_gpu(400)
    client = spawn(None)
    dense, sliding = (client.models.retrieve(large[kind]).plan for kind in ("dense", "sliding"))
    assert dense.context_size < sliding.context_size == 32768
    assert sliding.devices[0].context_bytes < 32768 * 512 * LAYERS / 3


def test_multi_token_prediction_layers_leave_no_layer_on_the_cpu(add_gpu, spawn, large):
    gpu, client = add_gpu(400), spawn(None)
    info = client.reload(large["mtp"], context_window_size=1024)
    assert [use.layers for use in info.plan.devices] == [LAYERS + 1, 0]
    assert_used_as_planned(gpu, info.plan.devices[0])


def test_two_gpus_are_each_filled(add_gpu, spawn, large):
    gpus, client = [add_gpu(96), add_gpu(112)], spawn(None)
    info = client.reload(large["dense"])
    assert [use.device for use in info.plan.devices] == ["RPC0", "RPC1", "CPU"]
    for gpu, use in zip(gpus, info.plan.devices, strict=False):
        assert_used_as_planned(gpu, use)
    assert_answers_as_on_the_cpu(client, large["dense"])


def test_a_projector_is_counted_and_runs_on_the_gpu(add_gpu, spawn, models):
    gpu, client = add_gpu(64), spawn(None)
    info = client.reload(models["vision"], context_window_size=512)
    files = os.scandir(os.path.dirname(models["vision"]))
    planned = sum(use.weight_bytes for use in info.plan.devices)
    assert planned == pytest.approx(sum(file.stat().st_size for file in files), rel=0.02)
    assert_used_as_planned(gpu, info.plan.devices[0])


def test_a_draft_model_is_counted_and_stays_whole_on_the_gpu(add_gpu, spawn, large, models):
    gpu, client = add_gpu(184), spawn(None)
    info = client.reload(large["dense"], draft_model=models["dense"])
    assert 2 < info.gpu_layers < LAYERS
    assert_used_as_planned(gpu, info.plan.devices[0])
    assert_answers_as_on_the_cpu(client, large["dense"])


@pytest.mark.parametrize(("mebibytes", "has_head"), [(1024, True), (96, False)])
def test_an_mtp_head_is_loaded_only_if_every_layer_fits_too(
    add_gpu, spawn, tmp_path, mebibytes, has_head
):
    model = tiny_models.write_with_mtp_head(tmp_path / "model.gguf", layers=LAYERS, ffn=4096)
    gpu, client = add_gpu(mebibytes), spawn(None)
    info = client.reload(model)
    assert (info.plan.mtp, info.gpu_layers == LAYERS + 1) == (has_head, has_head)
    assert_used_as_planned(gpu, info.plan.devices[0])
    assert_answers_as_on_the_cpu(client, model)


def test_an_adapter_is_counted_and_applied_on_both_sides_of_a_split(
    add_gpu, spawn, large, tmp_path
):
    gpu, client, base = add_gpu(128), spawn(None), large["dense"]
    targets = [f"blk.{index}.ffn_down.weight" for index in range(LAYERS)]
    deltas = write_adapter(adapter := tmp_path / "a.gguf", base, targets=targets, rank=32)
    info = client.reload(base, lora_adapters=[{"name": str(adapter), "scale": 0.1}])
    assert 2 < info.gpu_layers < LAYERS
    assert_used_as_planned(gpu, info.plan.devices[0])
    adapted = top_logprobs(client)
    client.reload(merge(tmp_path / "merged.gguf", base, (deltas, 0.1)), gpu_layers=0)
    assert adapted == pytest.approx(top_logprobs(client), abs=1e-3)


@pytest.mark.parametrize("gpu_layers", [None, 2])
def test_an_embedder_gives_the_same_vectors_as_on_the_cpu(add_gpu, spawn, models, gpu_layers):
    gpu, client = add_gpu(256), spawn(None)

    def vectors():
        answer = client.embeddings.create(input=["one", "and another one"])
        return [number for each in answer.data for number in each.embedding]

    info = client.reload(models["embedder"], gpu_layers=gpu_layers)
    assert info.gpu_layers == (gpu_layers or 3)
    on_gpu = vectors()
    assert_used_as_planned(gpu, info.plan.devices[0])
    assert client.reload(models["embedder"], gpu_layers=0).device == "CPU"
    assert on_gpu == pytest.approx(vectors(), abs=1e-3)


def test_a_failed_allocation_is_retried_with_fewer_layers(add_gpu, spawn, large, tmp_path):
    add_gpu(128, reported=200)
    client = spawn(None, log_file=tmp_path / "log")
    info = client.reload(large["dense"])
    assert (0 < info.gpu_layers < LAYERS, info.context_size >= 8192) == (True, True)
    assert "Trying again with less GPU memory" in (tmp_path / "log").read_text()
    assert_answers_as_on_the_cpu(client, large["dense"])


def test_a_second_model_evicts_the_first_and_gets_the_whole_gpu(add_gpu, spawn, large):
    add_gpu(128)
    client = spawn(None)
    alone = client.models.retrieve(large["hybrid"]).plan
    client.reload(large["dense"])
    assert client.models.retrieve(large["hybrid"]).plan.devices[0].layers == alone.devices[0].layers
    assert client.reload(large["hybrid"]).plan == alone
    assert [each.model_id for each in client.status().models] == [large["hybrid"]]


def test_an_answer_goes_on_on_the_cpu_when_its_gpu_is_lost(add_gpu, spawn, large, tmp_path):
    gpu, client = add_gpu(128), spawn(None)
    assert client.reload(large["dense"]).gpu_layers
    keywords = FIXED | {"max_tokens": 300}
    chunks = take(stream := chat(client, say("Go on"), **keywords), 5)
    (tmp_path / "gpus").write_text("")
    gpu.close()
    resumed = fold([*chunks, *stream])
    assert client.status().models[0].device == "CPU"
    assert resumed == fold(chat(client, say("Go on"), **keywords))


def test_a_larger_context_gets_the_gpu_memory_of_its_pinned_copy(add_gpu, spawn, connect, large):
    gpu, client = add_gpu(200), spawn(None)
    alone = client.reload(large["dense"], context_window_size=16384).plan
    client.unload()
    lowered = client.reload(large["dense"], pinned=True).context_size
    assert connect(client.endpoint).reload(large["dense"], context_window_size=16384).plan == alone
    assert_used_as_planned(gpu, alone.devices[0])
    loads = client.status().counters.loads
    assert client.reload(large["dense"], pinned=True).context_size == lowered < 16384
    assert client.status().counters.loads == loads


def test_a_suspension_frees_the_gpu_in_mid_answer(add_gpu, spawn, large):
    gpu, client = add_gpu(128), spawn(None)
    plan, budget = client.reload(large["dense"]).plan, client.status().memory_budget
    keywords = FIXED | {"max_tokens": 300}
    chunks = take(stream := chat(client, say("Go on"), **keywords), 5)
    assert_used_as_planned(gpu, plan.devices[0])
    with client.suspend():
        assert gpu.used_bytes == 0
        # The server takes one connection at a time, so a worker that asked it anything would hang.
        with socket.create_connection(("127.0.0.1", gpu.port)):
            status = client.status()
            assert (status.device.startswith("RPC0"), status.memory_budget) == (True, budget)
            assert client.models.retrieve(large["dense"]).plan is None
            assert client.get_gpu_vendor() == "other"
    assert fold([*chunks, *stream]) == fold(chat(client, say("Go on"), **keywords))
    assert [each.plan for each in client.status().models] == [plan]


def test_show_says_what_goes_where(add_gpu, large):
    add_gpu(160)
    shown = subprocess.check_output([*STOKER, "show", large["experts"]], text=True)
    rows = dict(map(str.strip, line.split("  ", 1)) for line in shown.splitlines())
    assert int(rows["context"]) >= 8192
    assert rows["on RPC0"].startswith("13 layers, ")
    assert rows["on CPU"].startswith("0 layers, ")
    assert rows["experts in RAM"].endswith(" layers")
