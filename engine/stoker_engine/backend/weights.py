"""Loads a model's weights onto the GPUs and the CPU, and reads its properties."""

import ctypes
import os
import re
import statistics
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char_p, c_float, c_void_p
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as native

from stoker_engine.backend.devices import (
    ModelShape,
    call_ggml,
    choose_gpus,
    describe,
    find_gpus,
    gpu_backends,
    layers_that_fit,
)
from stoker_engine.backend.native_log import CapturedLog, capture_log
from stoker_engine.backend.vocabulary import Vocabulary, accent_overrides, read_metadata
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.options import ChatOptions

_FTYPE_GUESSED = 1024
_BYTES_PER_VALUE = {"f32": 4, "f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}
_CLASSIFIER_TENSORS = ("cls.weight", "cls.output.weight")
# Embedding models of these architectures have one of those tensors too, as a projection or as a
# leftover from pretraining.
_TENSOR_IN_EMBEDDERS = {
    "modern-bert": "cls.weight",
    "neo-bert": "cls.weight",
    "qwen35": "cls.output.weight",
}


class Weights:
    """A loaded `llama_model`, with its vocabulary and properties."""

    def __init__(
        self, paths: Sequence[Path], options: ChatOptions, on_progress: Callable[[float], bool]
    ) -> None:
        """Load the model. `on_progress` gets a fraction from 0 to 1, and returns false to abort."""
        gpus = choose_gpus(find_gpus(), options)
        params = native.llama_model_default_params()
        params.progress_callback = native.llama_progress_callback(lambda done, _: on_progress(done))
        params.n_gpu_layers = -1 if options.gpu_layers is None else options.gpu_layers
        if gpus and options.gpu_layers is None:
            params.n_gpu_layers = layers_that_fit(read_shape(paths, options), gpus, options)
        devices = (c_void_p * (len(gpus) + 1))(*(gpu.address for gpu in gpus))
        if options.devices or options.tensor_split:
            params.devices = addressof(devices)
        if options.tensor_split:
            params.tensor_split = (c_float * native.llama_max_devices())(*options.tensor_split)
        params.kv_overrides = overrides = accent_overrides()
        handle, captured = _load(paths, params)
        self.handle, self.options = handle, options
        self._params = (params, devices, overrides)  # llama.cpp keeps pointers into these.
        if native.llama_model_has_encoder(handle) or native.llama_model_is_diffusion(handle):
            self.close()
            raise ModelLoadError(f"{paths[0]} is not a model that generates text left to right")
        try:
            _refuse_classifier(handle, paths)
        except ModelLoadError:
            self.close()
            raise

        offloaded = re.search(r"offloaded (\d+)/\d+ layers to GPU", captured.text)
        self.gpu_layers = int(offloaded[1]) if offloaded and gpus else 0
        self.size = native.llama_model_size(handle)
        self.layers = native.llama_model_n_layer(handle) + 1
        used = [
            gpu for gpu in gpus if re.search(rf"\s{gpu.name}\S* model buffer size", captured.text)
        ]
        self.device = describe(used)
        self.has_gpu = bool(gpus)

        self.vocabulary = Vocabulary(handle)
        template = native.llama_model_chat_template(handle, None)
        self.chat_template = template.decode(errors="replace") if template else None
        self.trained_context = native.llama_model_n_ctx_train(handle)
        self.sliding_window = native.llama_model_n_swa(handle)
        self.recurrent = any(
            test(handle) for test in (native.llama_model_is_recurrent, native.llama_model_is_hybrid)
        )
        self.is_float32 = native.llama_model_ftype(handle) & ~_FTYPE_GUESSED == 0
        self.embeds = _is_embedding_model(handle)
        mapped = re.findall(r"CPU_Mapped model buffer size = +([\d.]+) MiB", captured.text)
        self.mapped_bytes = int(sum(map(float, mapped)) * 2**20)

    def why_no_gpu(self, gpu_layers: int | None) -> str | None:
        """Explain why no layer is on a GPU. None if one is, or if the caller wants no GPU."""
        wanted = bool(gpu_backends()) if gpu_layers is None else gpu_layers != 0
        if not wanted or self.gpu_layers:
            return None
        if self.has_gpu:
            cpu_only = self.options.gpu_layers == 0
            return "this model is loaded without one" if cpu_only else "its memory is full"
        return "none was found" if gpu_backends() else "llama.cpp was built without GPU support"

    def close(self) -> None:
        native.llama_model_free(self.handle)


def _load(paths: Sequence[Path], params: Any) -> tuple[native.llama_model_p, CapturedLog]:
    names: Any = (c_char_p * len(paths))(*map(os.fsencode, paths))
    with capture_log() as captured:
        handle = native.llama_model_load_from_splits(names, len(paths), params)
    if handle:
        return handle, captured
    reason = captured.reason.removeprefix("error loading model: ")
    if re.search("failed to read|file bounds|end of file|remaining", reason):
        reason = f"the file is truncated or damaged ({reason})"
    elif "alloc" in reason and find_gpus():
        reason += ". A lower `gpu_layers` may fit"
    raise ModelLoadError(f"Cannot load {paths[0]}: {reason}")


def read_shape(paths: Sequence[Path], options: ChatOptions) -> ModelShape:
    """Read a model's dimensions without loading its weights."""
    params = native.llama_model_default_params()
    params.no_alloc, params.load_mode, params.n_gpu_layers = True, native.LLAMA_LOAD_MODE_NONE, 0
    handle, captured = _load(paths, params)
    layers, weight_bytes = native.llama_model_n_layer(handle), native.llama_model_size(handle)
    trained, embeds = native.llama_model_n_ctx_train(handle), _is_embedding_model(handle)
    native.llama_model_free(handle)
    # llama.cpp logs the width of a token's keys and values: one number, or one for each layer.
    listed = re.findall(r"n_embd_[kv]_gqa += (.*)", captured.text)
    widths = [statistics.mean(map(int, re.findall(r"\d+", each))) for each in listed]
    per_token = sum(widths) * layers * _BYTES_PER_VALUE[options.kv_cache_type or "f16"]
    return ModelShape(weight_bytes, layers + 1, 0 if embeds else int(per_token), trained)


def _refuse_classifier(handle: native.llama_model_p, paths: Sequence[Path]) -> None:
    """Raise if the model is a reranker or classifier.

    Converters mark these in different ways, and most leave the pooling type unset.
    """
    architecture = read_metadata(handle, "general.architecture")
    pooling = read_metadata(handle, f"{architecture}.pooling_type")
    has_labels = bool(native.llama_model_cls_label(handle, 0))
    ambiguous = None if has_labels else _TENSOR_IN_EMBEDDERS.get(architecture)
    tensors = [each for each in _CLASSIFIER_TENSORS if each != ambiguous]
    if pooling == str(native.LLAMA_POOLING_TYPE_RANK):
        evidence = "the pooling type `rank`"
    elif (has_labels or _is_embedding_model(handle)) and (found := find_tensors(paths, tensors)):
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
    architecture = read_metadata(handle, "general.architecture")
    has_pooling = read_metadata(handle, f"{architecture}.pooling_type") not in ("", "0")
    return has_pooling or read_metadata(handle, f"{architecture}.attention.causal") == "false"


class _GgufInitParams(ctypes.Structure):
    """The C struct `gguf_init_params`."""

    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def find_tensors(paths: Sequence[Path], names: Sequence[str]) -> set[str]:
    """Return the `names` that are tensors in any of the files. Only the headers are read."""
    found = set()
    for path in paths:
        arguments = (os.fsencode(path), _GgufInitParams(True, None))
        header = ctypes.c_void_p(call_ggml("gguf_init_from_file", ctypes.c_void_p, *arguments))
        if not header:
            raise ModelLoadError(f"Cannot read the header of {path}")
        for name in names:
            if call_ggml("gguf_find_tensor", ctypes.c_int64, header, name.encode()) >= 0:
                found.add(name)
        call_ggml("gguf_free", None, header)
    return found
