"""Loads the binding, multiplies two matrices with it, and prints what it found as JSON.

This runs as a script in its own process, because a build that does not suit the machine can die of
an illegal instruction or abort in the GPU's driver.
"""

import json
import re
import struct
import sys
from ctypes import (
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_void_p,
    pointer,
)
from pathlib import Path
from typing import Any

import llama_cpp
import llama_cpp.mtmd_cpp  # Loads the library for vision models.

_CPU, _GPUS = 0, (1, 2)  # enum ggml_backend_dev_type
_F32, _Q8_0 = 0, 8  # enum ggml_type
_SIZE, _BLOCK_SIZE = 256, 32


class _InitParams(Structure):
    """`struct ggml_init_params`."""

    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


def _call(name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
    function = getattr(llama_cpp.llama_cpp._lib, name)
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def _check_multiplication(device: c_void_p) -> None:
    """Multiply a quantised matrix of ones by a vector of ones, as a model's layer would."""
    backend = _call("ggml_backend_dev_init", device, None)
    context = _call("ggml_init", _InitParams(2**20, None, True))
    weights = _call("ggml_new_tensor_2d", context, _Q8_0, c_int64(_SIZE), c_int64(_SIZE))
    vector = _call("ggml_new_tensor_1d", context, _F32, c_int64(_SIZE))
    product = _call("ggml_mul_mat", context, weights, vector)
    graph = _call("ggml_new_graph", context)
    _call("ggml_build_forward_expand", graph, product)
    _call("ggml_backend_alloc_ctx_tensors", context, backend)
    blocks = (struct.pack("e", 1) + b"\1" * _BLOCK_SIZE) * (_SIZE * _SIZE // _BLOCK_SIZE)
    for tensor, data in ((weights, blocks), (vector, struct.pack("f", 1) * _SIZE)):
        _call("ggml_backend_tensor_set", tensor, data, c_size_t(0), c_size_t(len(data)))
    _call("ggml_backend_graph_compute", backend, graph)
    first = c_float()
    _call("ggml_backend_tensor_get", product, pointer(first), c_size_t(0), c_size_t(4))
    if not abs(first.value - _SIZE) < 1:
        sys.exit(f"a test multiplication gave {first.value} in place of {_SIZE}")


def main() -> None:
    _call("llama_backend_init")
    count = _call("ggml_backend_dev_count", returns=c_size_t)
    devices = [_call("ggml_backend_dev_get", c_size_t(index)) for index in range(count)]
    gpus = [one for one in devices if _call("ggml_backend_dev_type", one, returns=c_int) in _GPUS]
    for device in (_call("ggml_backend_dev_by_type", _CPU), *gpus[:1]):
        _check_multiplication(device)
    names = [_call("ggml_backend_dev_description", gpu, returns=c_char_p) for gpu in gpus]
    system_info = _call("llama_print_system_info", returns=c_char_p).decode()
    report = {
        "gpus": [name.decode() for name in names],
        "features": re.findall(r"(\w+) = 1", system_info),
        "libraries": [path.name for path in Path(llama_cpp.__file__).with_name("lib").iterdir()],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
