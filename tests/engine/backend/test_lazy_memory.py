"""A KV cache in RAM takes memory as it fills."""

import ctypes
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from stoker_engine.backend.context import BatchEntry, LlamaContext
from stoker_engine.backend.devices import call_ggml
from stoker_engine.backend.fitting import ContextShape, Placement
from stoker_engine.backend.lazy_memory import untouched_bytes
from stoker_engine.backend.native_log import start_backend
from stoker_engine.backend.weights import Weights
from stoker_protocol.options import ChatOptions

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="Other systems clear their buffers")


def test_an_empty_cache_is_not_resident_but_counts_as_taken_until_it_is_freed(models):
    start_backend()
    before = untouched_bytes()
    with closing(Weights([Path(models["dense"])], ChatOptions(), Placement())) as weights:
        with closing(LlamaContext(weights, ContextShape(2**17, 4, 32), 1)) as context:
            context.decode([BatchEntry(0, 0, [1] * 32, 1)])
            cache_bytes = context.state_size(0) // 32 * 2**17
            assert untouched_bytes() - before > cache_bytes / 2 > 2**24
        assert untouched_bytes() <= before


@pytest.mark.parametrize("value", [0, 0xFF])
def test_clearing_sets_every_byte_of_a_buffer(value):
    start_backend()
    pointer, size = ctypes.c_void_p, 5 * 2**20 + 64
    kind = pointer(call_ggml("ggml_backend_cpu_buffer_type", pointer))
    buffer = pointer(
        call_ggml("ggml_backend_buft_alloc_buffer", pointer, kind, ctypes.c_size_t(size))
    )
    base = call_ggml("ggml_backend_buffer_get_base", pointer, buffer)
    ctypes.memset(base, 7, size)
    call_ggml("ggml_backend_buffer_clear", None, buffer, value)
    assert ctypes.string_at(base, size).count(value) == size
    call_ggml("ggml_backend_buffer_free", None, buffer)
