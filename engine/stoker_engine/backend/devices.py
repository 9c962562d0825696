"""The GPUs that this build of llama.cpp can use. The binding does not wrap these queries.

Chooses the GPUs for a model, and how many of its layers they have room for.
"""

import ctypes
import os
import re
from dataclasses import dataclass
from typing import Any

from llama_cpp import _ggml, llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.options import ChatOptions

_DISCRETE, _INTEGRATED = 1, 2  # GGML_BACKEND_DEVICE_TYPE_GPU and _IGPU
# A wheel holds copies of ggml under several names, each with its own list of devices. Asking
# through llama.cpp's library finds the one that it uses, except on Windows, which has one copy.
_LIBRARIES: list[Any] = [llama_cpp._lib]
if os.name == "nt":
    _LIBRARIES += [_ggml.libggml, load_shared_library("ggml-base", _ggml.libggml_base_path)]
_VENDORS = {
    "NVIDIA": "CUDA|NVIDIA",
    "AMD": "ROCm|AMD|Radeon",
    "Apple": "MTL|Metal|Apple",
    "Intel": "SYCL|Intel",
}


@dataclass(frozen=True)
class GpuDevice:
    name: str
    description: str
    free_bytes: int
    integrated: bool = False
    address: int = 0

    def __str__(self) -> str:
        return f"{self.name} ({self.description})"


def call_ggml(name: str, returns: Any, *arguments: Any) -> Any:
    function = next(getattr(each, name) for each in _LIBRARIES if hasattr(each, name))
    function.restype = returns
    return function(*arguments)


def find_gpus() -> list[GpuDevice]:
    gpus = []
    for index in range(call_ggml("ggml_backend_dev_count", ctypes.c_size_t)):
        address = call_ggml("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t(index))
        device = ctypes.c_void_p(address)
        kind = call_ggml("ggml_backend_dev_type", ctypes.c_int, device)
        if kind not in (_DISCRETE, _INTEGRATED):
            continue
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        call_ggml("ggml_backend_dev_memory", None, device, ctypes.byref(free), ctypes.byref(total))
        name = call_ggml("ggml_backend_dev_name", ctypes.c_char_p, device).decode()
        description = call_ggml("ggml_backend_dev_description", ctypes.c_char_p, device).decode()
        gpus.append(GpuDevice(name, description, free.value, kind == _INTEGRATED, address))
    return gpus


def vendor(gpus: list[GpuDevice]) -> str:
    if not gpus:
        return ""
    return next(
        (name for name, signs in _VENDORS.items() if re.search(signs, str(gpus[0]))), "other"
    )


def largest_buffer(gpu: GpuDevice) -> int:
    kind = call_ggml("ggml_backend_dev_buffer_type", ctypes.c_void_p, ctypes.c_void_p(gpu.address))
    most: int = call_ggml("ggml_backend_buft_get_max_size", ctypes.c_size_t, ctypes.c_void_p(kind))
    return min(most, gpu.free_bytes)


def gpu_backends() -> list[str]:
    """Those that were compiled in, whether or not they found a device."""
    backends = ("cuda", "hip", "metal", "musa", "sycl", "vulkan")
    files = [file.name for file in _ggml.libggml_base_path.iterdir()]
    return [each for each in backends if any(f"ggml-{each}" in name for name in files)]


def describe(gpus: list[GpuDevice]) -> str:
    return ", ".join(map(str, gpus)) or "CPU"


_RESERVED = 2**30  # On each GPU, for compute buffers and the driver.
_LEAST_CONTEXT = 4096  # Beyond this, a layer on the GPU is worth more than a longer context.
_CONTEXT_SLACK = 1.25


@dataclass(frozen=True)
class ModelShape:
    weight_bytes: int
    layers: int
    """With the output layer."""
    cache_bytes_per_token: int
    trained_context: int = 0


def choose_gpus(found: list[GpuDevice], options: ChatOptions) -> list[GpuDevice]:
    by_name = {gpu.name: gpu for gpu in found}
    if unknown := [name for name in options.devices or [] if name not in by_name]:
        message = f"There is no GPU {unknown[0]!r}. The GPUs are: {', '.join(by_name) or 'none'}"
        raise InvalidRequestError(message, param="devices", available=list(by_name))
    # Like llama.cpp, take an integrated GPU only by name, or where there is no other.
    usual = [gpu for gpu in found if not gpu.integrated] or found
    chosen = [by_name[name] for name in dict.fromkeys(options.devices or ())] or usual
    if options.tensor_split and len(options.tensor_split) != len(chosen):
        message = f"`tensor_split` has {len(options.tensor_split)} shares for {len(chosen)} GPUs"
        raise InvalidRequestError(message, param="tensor_split")
    return chosen


def layers_that_fit(shape: ModelShape, gpus: list[GpuDevice], options: ChatOptions) -> int:
    """A layer takes its weights, and its part of the context's memory."""
    rooms = [max(gpu.free_bytes - _RESERVED, 0) for gpu in gpus]
    room = float(sum(rooms))
    if split := options.tensor_split:  # The GPU that fills first sets the limit.
        room = min(r * sum(split) / share for r, share in zip(rooms, split, strict=True) if share)
    context = (options.context_window_size or _LEAST_CONTEXT) * _CONTEXT_SLACK
    per_layer = (shape.weight_bytes + context * shape.cache_bytes_per_token) / shape.layers
    return min(int(room / per_layer), shape.layers)
