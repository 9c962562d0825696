"""GPU selection and layer offloading. The tests marked `gpu` need a GPU: `make test-gpu`."""

import os
import signal

import pytest

import stoker
from stoker_engine.backend.devices import GpuDevice, choose_gpus, find_gpus
from stoker_engine.backend.native_log import start_backend
from stoker_protocol.options import ChatOptions
from tests import tiny_models
from tests.kit import chat, eventually, fold, take

FIXED = {"seed": 1, "max_tokens": 30, "ignore_eos": True}


def logprobs(client):
    answer = client.completions.create(prompt="Hello" * 30, logprobs=5, max_tokens=1)
    return list(answer.choices[0].logprobs.top_logprobs[0].values())


def test_devices_are_chosen_by_name(client, models):
    found = [GpuDevice("CUDA0", "", 1, 1), GpuDevice("Vulkan1", "", 1, 1, integrated=True)]
    assert choose_gpus(found, ChatOptions()) == found[:1]
    assert choose_gpus(found, ChatOptions(devices=["Vulkan1"])) == found[1:]
    with pytest.raises(stoker.InvalidRequestError, match="no GPU 'Voodoo2'"):
        client.reload(models["dense"], devices=["Voodoo2"])
    with pytest.raises(stoker.InvalidRequestError, match="16 shares"):
        client.reload(models["dense"], tensor_split=[1] * 16)


def test_a_card_that_two_backends_list_is_used_once():
    names = {"CUDA0": "0000:01:00.0", "Vulkan0": "0000:01:00.0", "Vulkan1": "0000:02:00.0"}
    found = [GpuDevice(name, "", 1, 1, bus_id=bus_id) for name, bus_id in names.items()]
    assert [gpu.name for gpu in choose_gpus(found, ChatOptions())] == ["CUDA0", "Vulkan1"]
    assert choose_gpus(found, ChatOptions(devices=["Vulkan0"])) == found[1:2]


def test_cache_types_and_flash_attention_take_effect(spawn, models):
    client, errors = spawn(), []
    exact = logprobs(client)
    for options in (
        {"flash_attention": True},
        {"kv_cache_type": "q8_0"},
        {"kv_cache_type": "q4_0"},
    ):
        client.reload(models["dense"], **options)
        errors.append(max(abs(a - b) for a, b in zip(logprobs(client), exact, strict=True)))
    assert 0 < errors[0] < errors[1] < errors[2] < 0.5
    with pytest.raises(stoker.InvalidRequestError, match="needs `flash_attention`"):
        client.reload(models["dense"], kv_cache_type="q8_0", flash_attention=False)


@pytest.mark.gpu
def test_every_layer_is_offloaded_and_agrees_with_the_cpu(spawn, each_model):
    with spawn(None) as client:
        assert client.reload(each_model, gpu_layers=0).device == "CPU"
        on_cpu = logprobs(client)
    info = (client := spawn(None)).reload(each_model)
    assert (info.gpu_layers, info.device != "CPU", info.warnings) == (3, True, [])
    assert logprobs(client) == pytest.approx(on_cpu, abs=0.02)


@pytest.mark.gpu
def test_an_answer_on_the_gpu_resumes_after_a_kill(spawn, each_model):
    client, options = spawn(each_model), FIXED | {"max_tokens": 600}
    chunks = take(stream := chat(client, **options), 5)
    os.kill(client.status().pid, signal.SIGKILL)
    assert fold([*chunks, *stream]).usage[1] == 600
    assert client.status().models[0].gpu_layers == 3


@pytest.mark.gpu
def test_unloading_returns_the_gpus_memory(spawn, tmp_path):
    def free():
        return sum(gpu.free_bytes for gpu in find_gpus())

    start_backend()
    large = tiny_models.write(tmp_path / "large.gguf", ffn=2**17)  # 192 MiB of weights.
    client = spawn()
    fold(chat(client, **FIXED))  # This makes the driver allocate its own memory.
    before = free()
    client.reload(large)
    taken = before - free()
    assert taken > 192 * 2**20
    client.unload(large)
    eventually(lambda: before - free() < taken / 4)
