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

from stoker_engine.backend.devices import call_ggml, describe
from stoker_engine.backend.fitting import Placement
from stoker_engine.backend.gguf_header import read_string, read_tensor_sizes
from stoker_engine.backend.lora import LoadedAdapters
from stoker_engine.backend.native_log import capture_log
from stoker_engine.backend.vocabulary import Vocabulary, accent_overrides, read_metadata
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.options import ChatOptions

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"

_FTYPE_GUESSED = 1024
_CLASSIFIER_TENSORS = ("cls.weight", "cls.output.weight")
# Embedding models of these architectures have one of those tensors too, as a projection or as a
# leftover from pretraining.
_TENSOR_IN_EMBEDDERS = {
    "modern-bert": "cls.weight",
    "neo-bert": "cls.weight",
    "qwen35": "cls.output.weight",
}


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
    ) -> None:
        """Load the model, or with `no_alloc` only its description.

        `on_progress` gets a fraction from 0 to 1, and returns false to abort. `overrides` is an
        array of `llama_model_kv_override`.
        """
        params = native.llama_model_default_params()
        params.progress_callback = native.llama_progress_callback(lambda done, _: on_progress(done))
        params.kv_overrides = overrides = overrides or accent_overrides()
        if no_alloc:
            params.no_alloc, params.load_mode = True, native.LLAMA_LOAD_MODE_NONE
        # llama.cpp keeps pointers into these.
        self._params = (params, overrides, _set_placement(params, placement))
        self.handle = handle = _load(paths, params)
        try:
            if native.llama_model_has_encoder(handle) or native.llama_model_is_diffusion(handle):
                raise ModelLoadError(f"{paths[0]} is not a model that generates text left to right")
            _refuse_classifier(handle, paths)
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
        template = native.llama_model_chat_template(handle, None)
        self.chat_template = template.decode(errors="replace") if template else None
        self.trained_context = native.llama_model_n_ctx_train(handle)
        self.sliding_window = native.llama_model_n_swa(handle)
        self.recurrent = any(
            test(handle) for test in (native.llama_model_is_recurrent, native.llama_model_is_hybrid)
        )
        self.is_float32 = native.llama_model_ftype(handle) & ~_FTYPE_GUESSED == 0
        self.embeds = _is_embedding_model(handle)
        self.causal = _read_hyperparameter(handle, "attention.causal") != "false"
        pooling = _read_hyperparameter(handle, "pooling_type")
        self.pools_last_token = self.causal and pooling == str(native.LLAMA_POOLING_TYPE_LAST)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.handle)

    @property
    def feed_forward_width(self) -> int:
        """If the layers differ, or have only experts, this is the usual four times the model's."""
        width = _read_hyperparameter(self.handle, "feed_forward_length")
        is_known = width.isdecimal() and int(width) > 0
        return int(width) if is_known else 4 * native.llama_model_n_embd(self.handle)

    def close(self) -> None:
        native.llama_model_free(self.handle)


def _set_placement(params: Any, placement: Placement) -> object:
    """Write a placement into the model's parameters, and return the arrays that they point to."""
    counts = [count for _, count in placement.gpu_layers]
    if counts:  # llama.cpp counts the multi-token prediction layers, though it does not load them.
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


def _load(paths: Sequence[Path], params: Any) -> native.llama_model_p:
    names: Any = (c_char_p * len(paths))(*map(os.fsencode, paths))
    with capture_log() as captured:
        handle: native.llama_model_p | None = native.llama_model_load_from_splits(
            names, len(paths), params
        )
    if handle:
        return handle
    reason = captured.reason.removeprefix("error loading model: ")
    if re.search("failed to read|file bounds|end of file|remaining", reason):
        reason = f"the file is truncated or damaged ({reason})"
    with suppress(ModelLoadError):
        if read_string(paths[0], "general.type") == "adapter":
            reason = "it is an adapter. Load its base model, and name this file in `lora_adapters`."
    raise ModelLoadError(f"Cannot load {paths[0]}: {reason}", **captured.details)


def _refuse_classifier(handle: native.llama_model_p, paths: Sequence[Path]) -> None:
    """Raise if the model is a reranker or classifier.

    Converters mark these in different ways, and most leave the pooling type unset.
    """
    architecture = read_metadata(handle, "general.architecture")
    pooling = _read_hyperparameter(handle, "pooling_type")
    has_labels = bool(native.llama_model_cls_label(handle, 0))
    ambiguous = None if has_labels else _TENSOR_IN_EMBEDDERS.get(architecture)
    tensors = [each for each in _CLASSIFIER_TENSORS if each != ambiguous]
    if pooling == str(native.LLAMA_POOLING_TYPE_RANK):
        evidence = "the pooling type `rank`"
    elif (has_labels or _is_embedding_model(handle)) and (
        found := read_tensor_sizes(paths).keys() & tensors
    ):
        evidence = f"the classifier tensor `{min(found)}`"
    elif has_labels and pooling in ("", "0"):  # An embedding model may have a dummy label.
        evidence = "classifier labels"
    else:
        return
    raise ModelLoadError(
        f"{paths[0]} is a reranker or classifier: it has {evidence}. Such a model gives scores, not"
        " embeddings or text, and Stoker cannot serve it."
    )


def _is_embedding_model(handle: native.llama_model_p) -> bool:
    has_pooling = _read_hyperparameter(handle, "pooling_type") not in ("", "0")
    return has_pooling or _read_hyperparameter(handle, "attention.causal") == "false"


def _read_hyperparameter(handle: native.llama_model_p, key: str) -> str:
    return read_metadata(handle, f"{read_metadata(handle, 'general.architecture')}.{key}")
