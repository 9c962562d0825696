"""Fitting, on models and GPUs of real sizes, and measuring, on real files."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker_engine.backend.devices import GpuDevice
from stoker_engine.backend.fitting import (
    ContextCost,
    ContextShape,
    FreeMemory,
    LayerWeights,
    ModelSizes,
    Placement,
    fit_model,
    usable_bytes,
)
from stoker_engine.backend.measuring import measure_model
from stoker_engine.backend.native_log import start_backend
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.options import ChatOptions
from tests import tiny_models

MIB, GIB = 2**20, 2**30


def model(layers, dense, experts=0, per_token=4096, window=0, **rest):
    """`dense` and `experts` are one layer's MiB. With a window, five layers in six slide."""

    def measure(placement, shape):
        in_window = min(shape.cells, window * shape.slots + shape.batch)
        cells = [in_window if window and i % 6 < 5 else shape.cells for i in range(layers)]
        compute = {gpu.name: shape.batch * MIB // 2 for gpu, _ in placement.gpu_layers}
        return ContextCost([count * per_token for count in cells] + [0], compute)

    weights = [LayerWeights(dense * MIB, experts * MIB)] * layers + [LayerWeights(400 * MIB)]
    return ModelSizes(weights, 300 * MIB, measure, 131072, sliding_window=window, **rest)


DENSE_8B, DENSE_32B = model(32, 125), model(64, 290)
WINDOWED_27B = model(62, 245, per_token=8192, window=1024)
EXPERTS_120B = model(36, 30, experts=1620, per_token=2048, window=128)


def cards(*sizes, name="CUDA"):
    return [GpuDevice(f"{name}{i}", "", int(s * GIB), int(s * GIB)) for i, s in enumerate(sizes)]


def plan(sizes, gpus, host=64, **options):
    return fit_model(sizes, FreeMemory(gpus, host * GIB), ChatOptions(**options)).plan


def layers(fitted):
    return [use.layers for use in fitted.devices]


def test_with_room_a_model_gets_its_whole_context_and_large_batches():
    fitted = plan(DENSE_8B, cards(24))
    assert (layers(fitted), fitted.context_size, fitted.max_batch) == ([33, 0], 32768, 2048)


def test_the_context_shrinks_to_a_useful_size_before_any_layer_is_given_up():
    fitted = plan(DENSE_8B, cards(8))
    assert (layers(fitted), 16384 < fitted.context_size < 20480) == ([33, 0], True)
    fitted = plan(DENSE_8B, cards(5.5))
    assert (layers(fitted), 8192 <= fitted.context_size < 10240) == ([26, 7], True)


def test_a_split_model_gets_larger_batches_if_they_cost_few_layers():
    assert [plan(DENSE_32B, cards(size)).max_batch for size in (2, 5, 16)] == [512, 1024, 2048]


def test_a_windowed_model_fits_by_having_fewer_slots():
    fitted = plan(WINDOWED_27B, cards(23))
    assert (layers(fitted), fitted.context_size, fitted.slots) == ([63, 0], 32768, 8)


def test_experts_move_to_ram_and_attention_stays():
    fitted = plan(EXPERTS_120B, cards(24))
    assert (layers(fitted), fitted.cpu_expert_layers, fitted.max_batch) == ([37, 0], 24, 2048)
    assert plan(EXPERTS_120B, cards(24), cpu_expert_layers=30).cpu_expert_layers == 30
    assert layers(plan(EXPERTS_120B, cards(24), cpu_expert_layers=0)) == [14, 23]
    with pytest.raises(ModelLoadError, match="does not fit in RAM"):
        plan(EXPERTS_120B, cards(24), host=32)


def test_unified_memory_is_counted_once():
    assert layers(plan(DENSE_32B, cards(11), host=14))[0] > 20
    with pytest.raises(ModelLoadError, match="does not fit in RAM"):
        plan(DENSE_32B, cards(11, name="MTL"), host=14)


def test_a_projector_takes_room_from_the_layers():
    with_projector = model(64, 290, projector_bytes=GIB)
    assert layers(plan(DENSE_32B, cards(16)))[0] - layers(plan(with_projector, cards(16)))[0] == 5


def test_several_gpus_share_by_free_memory_or_as_told():
    assert layers(plan(DENSE_32B, cards(24, 8))) == [51, 14, 0]
    assert layers(plan(DENSE_8B, cards(24, 24), tensor_split=[2, 1])) == [22, 11, 0]
    assert [use.device for use in plan(DENSE_8B, cards(24, 8), tensor_split=[0, 1]).devices] == [
        "CUDA1",
        "CPU",
    ]


@pytest.mark.parametrize("sizes", [(24, 0.3), (24, 0.6), (0.6, 24), (24, 1), (1, 24, 0)])
def test_a_nearly_full_gpu_does_not_push_layers_off_the_others(sizes):
    assert layers(plan(model(64, 270, projector_bytes=GIB // 2), cards(*sizes)))[-1] == 0


@given(st.sampled_from([DENSE_8B, DENSE_32B]), st.floats(4, 24), st.floats(0, 8), st.booleans())
def test_another_gpu_never_costs_more_than_the_larger_batch_that_it_allows(
    sizes, first, second, is_second_first
):
    both = cards(second, first) if is_second_first else cards(first, second)
    alone, together = plan(sizes, cards(first)), plan(sizes, both)
    assert layers(together)[-1] <= layers(alone)[-1] or together.max_batch > alone.max_batch


def test_a_120b_model_runs_on_a_small_card_with_64_gb_of_ram():
    assert layers(plan(EXPERTS_120B, cards(8), host=57)) == [37, 0]


def test_metal_needs_no_copy_of_tied_embeddings():
    tied = model(32, 125, tied_output_bytes=300 * MIB)
    on_cuda, on_metal = (plan(tied, cards(24, name=name)).devices for name in ("CUDA", "MTL"))
    assert [on_cuda[-1].weight_bytes, on_metal[-1].weight_bytes] == [300 * MIB, 0]


def test_embeddings_that_stay_on_disk_need_ram_only_with_an_integrated_gpu():
    lazy = model(32, 125, lazy_bytes=40 * GIB)
    assert layers(plan(lazy, cards(24), host=16)) == [33, 0]
    with pytest.raises(ModelLoadError, match="does not fit in RAM"):
        plan(lazy, [GpuDevice("Vulkan0", "", 12 * GIB, 12 * GIB, integrated=True)], host=16)


@given(
    st.sampled_from([DENSE_8B, DENSE_32B, WINDOWED_27B, EXPERTS_120B]),
    st.lists(st.floats(0, 48), max_size=3),
    st.sampled_from([None, 300, 8192, 50_000]),
)
def test_every_plan_fits_and_has_a_useful_context(sizes, memories, requested):
    gpus = {gpu.name: gpu for gpu in cards(*memories)}
    fitted = plan(sizes, [*gpus.values()], host=256, context_window_size=requested)
    assert fitted.context_size == requested if requested else fitted.context_size >= 8192
    assert sum(layers(fitted)) == len(sizes.layers)
    assert all(use.total_bytes <= usable_bytes(gpus[use.device]) for use in fitted.devices[:-1])


def test_without_a_gpu_the_default_context_is_lowered_and_a_chosen_one_is_refused():
    assert 2048 < plan(DENSE_8B, [], host=5.6).context_size < 4096
    with pytest.raises(ModelLoadError, match="8000 tokens does not fit in RAM"):
        plan(DENSE_8B, [], host=5.6, context_window_size=8000)


@pytest.mark.parametrize(
    ("kind", "mebibytes"),
    [("dense", [4, 4, 0]), ("sliding", [0.375, 0.375, 0]), ("hybrid", [0, 4, 0])],
)
def test_each_layers_kv_cache_is_measured(models, kind, mebibytes):
    start_backend()
    with measure_model([Path(models[kind])], None, ChatOptions(), embeds=False) as sizes:
        cost = sizes.measure_context(Placement(), ContextShape(8192, 8, 512))
    assert [each / MIB for each in cost.by_layer] == pytest.approx(mebibytes, abs=0.011)
    weights = sizes.input_bytes + sum(layer.dense for layer in sizes.layers)
    assert weights == pytest.approx(Path(models[kind]).stat().st_size, rel=0.02)


@pytest.mark.parametrize(
    ("kind", "limit", "batch"),
    [("idefics3", 900, 512), ("gemma4v", None, 1120), ("gemma4v", 600, 600)],
)
def test_a_batch_holds_a_whole_non_causal_image(models, tmp_path, kind, limit, batch):
    start_backend()
    projector = Path(tiny_models.write_projector(tmp_path / "mmproj.gguf", kind))
    options = ChatOptions(image_max_tokens=limit)
    with measure_model([Path(models["dense"])], projector, options, embeds=False) as sizes:
        assert fit_model(sizes, FreeMemory([], GIB), options).plan.max_batch == batch
