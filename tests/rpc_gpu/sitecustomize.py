"""Gives a worker the RPC servers that are listed in a file as its GPUs.

Python runs this at start when its folder is on PYTHONPATH.
"""

import ctypes
import os
from pathlib import Path

if "STOKER_WORKER_SETTINGS" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from stoker_engine.backend.devices import call_ggml

    add_server = ctypes.CDLL(os.environ["RPC_GPU_LIBRARY"]).ggml_backend_rpc_add_server
    add_server.restype = ctypes.c_void_p
    for endpoint in Path(os.environ["RPC_GPU_LIST"]).read_bytes().split():
        call_ggml("ggml_backend_register", None, ctypes.c_void_p(add_server(endpoint)))
