"""Finds the GPUs that llama.cpp can use, and chooses those for a model."""

import ctypes
import os
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from llama_cpp import _ggml, llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.options import ChatOptions

_DISCRETE, _INTEGRATED = 1, 2  # GGML_BACKEND_DEVICE_TYPE_GPU and _IGPU
# A wheel holds several copies of ggml, each with its own list of devices. Looking a function up
# through llama.cpp's library finds the copy that llama.cpp uses. Windows cannot look it up that
# way, but has only one copy.
_LIBRARIES: list[Any] = [llama_cpp._lib]
if os.name == "nt":
    _LIBRARIES += [_ggml.libggml, load_shared_library("ggml-base", _ggml.libggml_base_path)]
_VENDOR_PATTERNS = {
    "NVIDIA": "CUDA|NVIDIA",
    "AMD": "ROCm|AMD|Radeon",
    "Apple": "MTL|Metal|Apple",
    "Intel": "SYCL|Intel",
}


@dataclass(frozen=True)
class GpuDevice:
    """A GPU that llama.cpp can use, with the memory that was free when it was listed."""

    name: str
    description: str
    free_bytes: int
    total_bytes: int
    integrated: bool = False
    buffer_name: str = ""
    """The name under which llama.cpp logs its buffers."""
    address: int = 0
    """The `ggml_backend_dev_t` pointer."""
    bus_id: str = ""
    """The PCI address, if it is known. A build with two backends lists a card once for each."""

    @property
    def is_metal(self) -> bool:
        return self.name.startswith("MTL")

    @property
    def shares_host_memory(self) -> bool:
        """Metal calls its devices discrete, though Apple silicon has one memory for both."""
        return self.integrated or self.is_metal

    def __str__(self) -> str:
        return f"{self.name} ({self.description})"


class _DeviceProperties(ctypes.Structure):
    """The C struct `ggml_backend_dev_props`, with spare room for its list of capabilities."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("memory_free", ctypes.c_size_t),
        ("memory_total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("device_id", ctypes.c_char_p),
        ("caps", ctypes.c_bool * 256),
    )


def call_ggml(name: str, return_type: Any, *arguments: Any) -> Any:
    """Call a ggml function that llama-cpp-python does not wrap."""
    function = next(getattr(each, name) for each in _LIBRARIES if hasattr(each, name))
    function.restype = return_type
    return function(*arguments)


@cache
def cpu_features() -> set[str]:
    """The instruction set extensions that llama.cpp uses. The first call is not thread-safe."""
    return set(re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode()))


_recorded_gpus: list[GpuDevice] | None = None


def use_recorded_gpus(gpus: list[GpuDevice] | None) -> None:
    """Make `find_gpus` return these GPUs, which have no `address`. None ends that.

    Asking CUDA for a GPU's free memory creates a context there, which itself takes hundreds of MB.
    """
    global _recorded_gpus
    _recorded_gpus = gpus


def find_gpus() -> list[GpuDevice]:
    if _recorded_gpus is not None:
        return _recorded_gpus
    gpus, properties = [], _DeviceProperties()
    for index in range(call_ggml("ggml_backend_dev_count", ctypes.c_size_t)):
        address = call_ggml("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t(index))
        device = ctypes.c_void_p(address)
        kind = call_ggml("ggml_backend_dev_type", ctypes.c_int, device)
        if kind not in (_DISCRETE, _INTEGRATED):
            continue
        call_ggml("ggml_backend_dev_get_props", None, device, ctypes.byref(properties))
        buffer_name = call_ggml("ggml_backend_buft_name", ctypes.c_char_p, buffer_type(address))
        gpus.append(
            GpuDevice(
                name=properties.name.decode(),
                description=properties.description.decode(),
                free_bytes=properties.memory_free,
                total_bytes=properties.memory_total,
                integrated=kind == _INTEGRATED,
                buffer_name=buffer_name.decode(),
                address=address,
                bus_id=(properties.device_id or b"").decode(),
            )
        )
    return gpus


def vendor(gpus: list[GpuDevice]) -> str:
    """The vendor of the first GPU, or an empty string if there is no GPU."""
    if not gpus:
        return ""
    names = (name for name, pattern in _VENDOR_PATTERNS.items() if re.search(pattern, str(gpus[0])))
    return next(names, "other")


def largest_buffer(gpu: GpuDevice) -> int:
    """The size in bytes of the largest single buffer that can be allocated on a GPU."""
    if not gpu.address:
        return 0
    limit: int = call_ggml(
        "ggml_backend_buft_get_max_size", ctypes.c_size_t, buffer_type(gpu.address)
    )
    return min(limit, gpu.free_bytes)


def buffer_type(device: int) -> ctypes.c_void_p:
    pointer = ctypes.c_void_p
    return pointer(call_ggml("ggml_backend_dev_buffer_type", pointer, pointer(device)))


def gpu_backends() -> list[str]:
    """The GPU backends that llama.cpp was built with, whether or not they found a device."""
    backends = ("cuda", "hip", "metal", "musa", "sycl", "vulkan")
    files = [file.name for file in _ggml.libggml_base_path.iterdir()]
    return [each for each in backends if any(f"ggml-{each}" in name for name in files)]


def describe(gpus: list[GpuDevice]) -> str:
    return ", ".join(map(str, gpus)) or "CPU"


def choose_gpus(found: list[GpuDevice], options: ChatOptions) -> list[GpuDevice]:
    """Select the GPUs that `options.devices` names, or else the default ones."""
    by_name = {gpu.name: gpu for gpu in found}
    if unknown := [name for name in options.devices or [] if name not in by_name]:
        message = f"There is no GPU {unknown[0]!r}. The GPUs are: {', '.join(by_name) or 'none'}"
        raise InvalidRequestError(message, param="devices", available=list(by_name))
    # As in llama.cpp, an integrated GPU is used only if it is named or there is no discrete GPU.
    by_card: dict[str, GpuDevice] = {}
    for gpu in [gpu for gpu in found if not gpu.integrated] or found:
        by_card.setdefault(gpu.bus_id or gpu.name, gpu)
    default = [*by_card.values()]
    chosen = [by_name[name] for name in dict.fromkeys(options.devices or ())] or default
    if options.tensor_split and len(options.tensor_split) != len(chosen):
        message = f"`tensor_split` has {len(options.tensor_split)} shares for {len(chosen)} GPUs"
        raise InvalidRequestError(message, param="tensor_split")
    return chosen
