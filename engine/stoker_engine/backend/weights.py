"""Loads a model's weights onto the GPUs and the CPU, and reads its properties."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import Structure, addressof, c_char_p, c_float, c_void_p
from functools import cached_property
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as native

from stoker_engine.backend.devices import call_ggml, cpu_features, describe
from stoker_engine.backend.fitting import Placement
from stoker_engine.backend.gguf_header import read_header, read_string
from stoker_engine.backend.lora import LoadedAdapters
from stoker_engine.backend.model_summary import read_summary
from stoker_engine.backend.native_log import capture_log
from stoker_engine.backend.vocabulary import Vocabulary, accent_overrides, read_metadata
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.options import ChatOptions

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
DOCUMENT_OFFSET_KEY = "stoker.reranker.document_offset"
"""Marks a file whose vocabulary has a second half, with each token's embedding in a document.

BERT tells a query from a document by a token type embedding, but llama.cpp always adds the query's.
"""

_FTYPE_GUESSED = 1024
_FAST_ONLY_IF_REPACKED = {native.GGML_TYPE_Q4_0, native.GGML_TYPE_IQ4_NL, native.GGML_TYPE_MXFP4}
_POOLING_LAST = str(native.LLAMA_POOLING_TYPE_LAST)
_POOLING_RANK = str(native.LLAMA_POOLING_TYPE_RANK)


class _BufferOverride(Structure):
    """The C struct `llama_model_tensor_buft_override`."""

    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


class Weights:
    """A loaded `llama_model`, with its vocabulary and properties."""

    def __init__(
        self,
        paths: Sequence[Path],
        options: ChatOptions,
        placement: Placement,
        on_progress: Callable[[float], bool] = lambda _: True,
        *,
        no_alloc: bool = False,
        overrides: Any = None,
        load_mtp: bool = False,
    ) -> None:
        """Load the model, or with `no_alloc` only its description.

        `on_progress` gets a fraction from 0 to 1, and returns false to abort. `overrides` is an
        array of `llama_model_kv_override`.
        """
        params = native.llama_model_default_params()
        params.progress_callback = native.llama_progress_callback(lambda done, _: on_progress(done))
        params.kv_overrides = overrides = overrides or accent_overrides()
        params.load_mtp, params.use_extra_bufts = load_mtp, _should_repack(paths)
        if no_alloc:
            params.no_alloc, params.load_mode = True, native.LLAMA_LOAD_MODE_NONE
        # llama.cpp keeps pointers into these.
        self._params = (params, overrides, _set_placement(params, placement))
        handle, buffers = _load(paths, params)
        self.handle = handle
        self.is_mapped = buffers == {"CPU_Mapped"}
        """Whether all weights are read straight from the files' pages, which processes share."""
        try:
            if native.llama_model_has_encoder(handle) or native.llama_model_is_diffusion(handle):
                raise ModelLoadError(f"{paths[0]} is not a model that generates text left to right")
            self.details, self.embeds, self.reranks = read_summary(paths)
        except ModelLoadError:
            self.close()
            raise

        self.options, self.placement = options, placement
        self.adapters = LoadedAdapters()
        self.gpu_layers = placement.offloaded
        self.device = describe([gpu for gpu, _ in placement.gpu_layers])
        self.size = native.llama_model_size(handle)
        self.layers = native.llama_model_n_layer(handle) + 1
        """The number of layers, including the output layer."""
        self.mtp_layers = native.llama_model_n_layer_nextn(handle)
        self.chat_template = _read_template(handle, None)
        self.rerank_template = _read_template(handle, b"rerank")
        self.trained_context = native.llama_model_n_ctx_train(handle)
        self.sliding_window = native.llama_model_n_swa(handle)
        self.recurrent = any(
            test(handle) for test in (native.llama_model_is_recurrent, native.llama_model_is_hybrid)
        )
        self.is_float32 = native.llama_model_ftype(handle) & ~_FTYPE_GUESSED == 0
        self.causal = _read_hyperparameter(handle, "attention.causal") != "false"
        pooling = _read_hyperparameter(handle, "pooling_type")
        self.pools_last_token = self.causal and pooling in (_POOLING_LAST, _POOLING_RANK)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.handle)

    @property
    def document_offset(self) -> int:
        """What a reranker adds to the token ids of a document. See `DOCUMENT_OFFSET_KEY`."""
        half = self.vocabulary.size // 2
        return half if read_metadata(self.handle, DOCUMENT_OFFSET_KEY) == str(half) else 0

    @property
    def scores_are_probabilities(self) -> bool:
        """Whether llama.cpp applies a softmax to this reranker's outputs."""
        return read_metadata(self.handle, "general.architecture") in ("qwen3", "qwen3vl")

    @property
    def feed_forward_width(self) -> int:
        """If the layers differ, or have only experts, this is the usual four times the model's."""
        width = _read_hyperparameter(self.handle, "feed_forward_length")
        is_known = width.isdecimal() and int(width) > 0
        return int(width) if is_known else 4 * native.llama_model_n_embd(self.handle)

    def close(self) -> None:
        native.llama_model_free(self.handle)


def _should_repack(paths: Sequence[Path]) -> bool:
    """Whether llama.cpp should copy the CPU's weights into an interleaved layout.

    With AVX-512 VNNI, its tiled kernel multiplies K-quants faster as they are. They then stay
    mapped, which halves their memory and makes a load instant. Other CPUs keep the default.
    """
    if "AVX512_VNNI" not in cpu_features() or "AMX_INT8" in cpu_features():
        return True
    with suppress(ModelLoadError):  # The load will say what is wrong with the file.
        types = {kind for path in paths for kind in read_header(path).parameters_by_type}
        return bool(types & _FAST_ONLY_IF_REPACKED)
    return True


def _set_placement(params: Any, placement: Placement) -> object:
    """Write a placement into the model's parameters, and return the arrays that they point to."""
    counts = [count for _, count in placement.gpu_layers]
    if counts:  # llama.cpp counts the multi-token prediction layers, even if it does not load them.
        counts[-1] += placement.mtp_layers
    devices = (c_void_p * (len(counts) + 1))(*(gpu.address for gpu, _ in placement.gpu_layers))
    params.devices, params.n_gpu_layers = addressof(devices), sum(counts)
    params.tensor_split = split = (c_float * native.llama_max_devices())(*counts)
    overrides = (_BufferOverride * 2)()  # An empty entry terminates the array.
    if placement.cpu_expert_layers:
        layers = "|".join(map(str, range(placement.cpu_expert_layers)))
        overrides[0].pattern = rf"^blk\.({layers}){EXPERT_TENSORS}".encode()
        overrides[0].buffer_type = call_ggml("ggml_backend_cpu_buffer_type", c_void_p)
        params.tensor_buft_overrides = addressof(overrides)
    return devices, split, overrides


def _load(paths: Sequence[Path], params: Any) -> tuple[native.llama_model_p, set[str]]:
    """Return the model, and the types of the buffers that hold its weights."""
    names: Any = (c_char_p * len(paths))(*map(os.fsencode, paths))
    with capture_log() as captured:
        handle: native.llama_model_p | None = native.llama_model_load_from_splits(
            names, len(paths), params
        )
    if handle:
        return handle, set(re.findall(r"(\S+) model buffer size", captured.text))
    reason = captured.reason.removeprefix("error loading model: ")
    if re.search("failed to read|file bounds|end of file|remaining", reason):
        reason = f"the file is truncated or damaged ({reason})"
    with suppress(ModelLoadError):
        if read_string(paths[0], "general.type") == "adapter":
            reason = "it is an adapter. Load its base model, and name this file in `lora_adapters`."
    raise ModelLoadError(f"Cannot load {paths[0]}: {reason}", **captured.details)


def _read_template(handle: native.llama_model_p, name: bytes | None) -> str | None:
    template = native.llama_model_chat_template(handle, name)
    return template.decode(errors="replace") if template else None


def _read_hyperparameter(handle: native.llama_model_p, key: str) -> str:
    return read_metadata(handle, f"{read_metadata(handle, 'general.architecture')}.{key}")
