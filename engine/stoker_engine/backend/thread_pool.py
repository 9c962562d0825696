"""A persistent pool of CPU threads for one llama.cpp context."""

import ctypes
from typing import Any

from stoker_engine.backend.devices import call_ggml

_CPU_DEVICE = 0  # GGML_BACKEND_DEVICE_TYPE_CPU
_PARAMS_BYTES = 4096  # More than `ggml_threadpool_params` takes.


class ThreadPool:
    """Without one, a build that lacks OpenMP starts and joins its threads in every step."""

    def __init__(self, context: Any, threads: int) -> None:
        params = ctypes.create_string_buffer(_PARAMS_BYTES)
        call_ggml("ggml_threadpool_params_init", None, params, threads)
        self._handle = ctypes.c_void_p(_cpu_function("ggml_threadpool_new")(params))
        call_ggml("llama_attach_threadpool", None, ctypes.c_void_p(context), self._handle, None)

    def close(self) -> None:
        """Call this after the context has been freed."""
        _cpu_function("ggml_threadpool_free")(self._handle)


def _cpu_function(name: str) -> Any:
    """The CPU backend may be a library of its own, so its functions are looked up through ggml."""
    pointer = ctypes.c_void_p
    device = pointer(call_ggml("ggml_backend_dev_by_type", pointer, _CPU_DEVICE))
    registry = pointer(call_ggml("ggml_backend_dev_backend_reg", pointer, device))
    address = call_ggml("ggml_backend_reg_get_proc_address", pointer, registry, name.encode())
    return ctypes.CFUNCTYPE(pointer, pointer)(address)
